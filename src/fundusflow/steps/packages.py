"""The package versions of an environment. It runs in each one, so also under Python 3.9."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import NamedTuple

from fundusflow.core.files import read_json, write_atomically, write_json
from fundusflow.core.job import Job


class CondaPackage(NamedTuple):
    """An entry of an environment's `conda-meta`."""

    name: str
    version: str
    build: str
    files: list[str]


def list_packages(job: Job) -> None:
    """Write the versions of the current environment's packages, and a conda file that pins them."""
    conda_packages = _read_conda_packages(Path(sys.prefix))
    python_packages = list(distributions())
    pip_versions = _get_versions(_select_pip_packages(python_packages, conda_packages))
    # Where pip replaced a conda package, conda's record is stale and Python imports pip's.
    versions = _get_versions(python_packages)
    versions |= {package.name: package.version for package in conda_packages} | pip_versions
    write_json(dict(sorted(versions.items())), job.output["packages"])
    with write_atomically(job.output["lock"]) as temporary_path:
        temporary_path.write_text(_format_environment_file(conda_packages, pip_versions), "utf-8")


def read_package_versions(paths: list[Path], snakemake_version: str) -> dict[str, dict[str, str]]:
    """Read the outputs of `list_packages`, and return versions by environment and package."""
    versions = {path.stem: read_json(path) for path in paths}
    return {"driver": {"snakemake": snakemake_version}, **versions}


def _read_conda_packages(prefix: Path) -> list[CondaPackage]:
    records = map(read_json, sorted((prefix / "conda-meta").glob("*.json")))
    return [
        CondaPackage(record["name"], record["version"], record["build"], record.get("files", []))
        for record in records
    ]


def _get_versions(packages: Iterable[Distribution]) -> dict[str, str]:
    return {package.metadata["Name"].lower(): package.version for package in packages}


def _select_pip_packages(
    python_packages: list[Distribution], conda_packages: list[CondaPackage]
) -> list[Distribution]:
    """Return the packages that pip installed. Some conda packages also name pip as installer."""
    conda_directories = {
        Path(file).parent.name.lower() for package in conda_packages for file in package.files
    }
    return [
        package
        for package in python_packages
        if (package.read_text("INSTALLER") or "").strip() == "pip"
        and _get_dist_info_name(package) not in conda_directories
    ]


def _get_dist_info_name(package: Distribution) -> str:
    name = package.metadata["Name"].lower().replace("-", "_").replace(".", "_")
    return f"{name}-{package.version}.dist-info"


def _format_environment_file(
    conda_packages: list[CondaPackage], pip_versions: dict[str, str]
) -> str:
    """Return a conda environment file. It has no URL, which could name a mirror or hold a token."""
    lines = ["channels:", "  - conda-forge", "dependencies:"]
    lines += [f"  - {package.name}={package.version}={package.build}" for package in conda_packages]
    if pins := sorted(f"{name}=={version}" for name, version in pip_versions.items()):
        lines.append(f"  - pip: {json.dumps(pins)}")
    return "\n".join(lines) + "\n"
