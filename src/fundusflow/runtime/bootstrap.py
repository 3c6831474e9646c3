"""Build a conda environment on a machine that has only Python.

Run as a script on an environment file, it builds the environment if necessary and prints its
prefix. It runs on the system's Python (3.9 or newer), so it uses only the standard library until it
has created a temporary virtual environment.
"""

from __future__ import annotations

import asyncio
import fcntl
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import venv
from contextlib import suppress
from pathlib import Path
from typing import Any

CHANNEL_URL = "https://conda.anaconda.org/conda-forge"
# The tests import these rules' libraries and Snakemake in one process.
DEV_COMPONENTS = ("../environment", "analysis", "torch-cpu", "r", "pyfeats")
NETWORK_REQUIRED_MESSAGE = (
    "That needs access to conda-forge and PyPI. For a machine without it, run `fundusflow prepare` "
    "once while connected."
)
# Snakemake and R put an environment's path in shell commands unquoted, and the length of a
# shebang line is limited.
SHELL_SAFE_PATH_PATTERN = re.compile(r"[\w./+@-]{1,90}", re.ASCII)
LINK_DIRECTORY = Path(f"/var/tmp/fundusflow-{os.getuid()}")


def get_tool_home() -> Path:
    """Return the directory of shared environments and weights. It holds no patient data."""
    cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return get_shell_safe_path(Path(os.environ.get("FUNDUSFLOW_HOME") or cache_home / "fundusflow"))


def get_shell_safe_path(directory: Path) -> Path:
    """Return `directory`, or a link to it if its path is not shell-safe, creating that link."""
    directory = Path(os.path.abspath(directory.expanduser()))
    if SHELL_SAFE_PATH_PATTERN.fullmatch(str(directory)):
        return directory
    link = LINK_DIRECTORY / hashlib.sha256(bytes(directory)).hexdigest()[:12]
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        LINK_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
        # Anyone who can write to the link directory controls which programs run.
        status = LINK_DIRECTORY.lstat()
        if status.st_uid == os.getuid() and not status.st_mode & 0o022:
            with suppress(FileExistsError):
                link.symlink_to(directory)
            return link
    sys.exit(
        f"fundusflow: conda cannot work in {directory}, and no link to it could be made in "
        f"{LINK_DIRECTORY}. Set FUNDUSFLOW_HOME to a short path without spaces or non-Latin "
        "letters."
    )


def list_component_files(environment_file: Path) -> list[Path]:
    """Return the environment files whose union defines `environment_file`."""
    component_names = DEV_COMPONENTS if environment_file.stem == "dev" else ()
    return [
        *(environment_file.parent / f"{name}.yaml" for name in component_names),
        environment_file,
    ]


def get_pin_file(environment_file: Path) -> Path:
    """Return the file that pins the conda packages of `environment_file`."""
    return environment_file.with_suffix(".linux-64.pin.txt")


def get_post_deploy_script(environment_file: Path) -> Path:
    """Return the script that installs the pinned pip packages of `environment_file`."""
    return environment_file.with_suffix(".post-deploy.sh")


def read_requirements(environment_file: Path) -> tuple[list[str], list[str]]:
    """Return the conda specs and the pip specs of `environment_file`."""
    import yaml

    documents = [
        yaml.safe_load(file.read_bytes()) for file in list_component_files(environment_file)
    ]
    entries = [entry for document in documents for entry in document["dependencies"]]
    pip_specs = [spec for entry in entries if isinstance(entry, dict) for spec in entry["pip"]]
    return [entry for entry in entries if isinstance(entry, str)], pip_specs


def read_pinned_records(environment_file: Path) -> list[Any]:
    """Return the pinned conda packages of `environment_file`, as rattler records."""
    import rattler

    build_type: Any = getattr(rattler, "BuildString", str)  # Python 3.9 gets an older rattler
    records = []
    for line in get_pin_file(environment_file).read_text().partition("@EXPLICIT")[2].split():
        url, sha256 = line.split("#")
        subdir, file_name = url.split("/")[-2:]
        name, version, build = (
            file_name.removesuffix(".tar.bz2").removesuffix(".conda").rsplit("-", 2)
        )
        package = rattler.PackageRecord(
            name, version, build_type(build), 0, subdir, sha256=bytes.fromhex(sha256)
        )
        records.append(rattler.RepoDataRecord(package, file_name, url, CHANNEL_URL))
    return records


def ensure_environment(environment_file: Path) -> Path:
    """Return the prefix of the environment, building it first if necessary."""
    files = [
        *list_component_files(environment_file),
        get_pin_file(environment_file),
        get_post_deploy_script(environment_file),
    ]
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
    prefix = get_tool_home() / "tools" / digest
    completion_marker = prefix / ".finished"
    if completion_marker.exists():
        return prefix
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{prefix}.lock", "w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not completion_marker.exists():
                _build_environment(prefix, environment_file)
                completion_marker.touch()
    except OSError as error:
        sys.exit(f"fundusflow: Cannot build {prefix}: {error}. Set FUNDUSFLOW_HOME to change it.")
    except subprocess.CalledProcessError:
        sys.exit(
            f"fundusflow: Could not build {prefix} (the cause is above). {NETWORK_REQUIRED_MESSAGE}"
        )
    return prefix


def _build_environment(prefix: Path, environment_file: Path) -> None:
    print(f"Building an environment in {prefix} (once; a minute or two).", file=sys.stderr)
    shutil.rmtree(prefix, ignore_errors=True)
    with tempfile.TemporaryDirectory() as temporary_directory:
        venv.create(temporary_directory, with_pip=True, symlinks=True)
        python = f"{temporary_directory}/bin/python"
        _run_command(python, "-m", "pip", "install", "-qq", "py-rattler<0.31", "pyyaml")
        _run_command(python, "-I", __file__, "--install", str(prefix), str(environment_file))
    # rattler leaves bytecode to the first import, which may lack write permission. Every job starts
    # conda, which takes twice as long without it.
    compile_arguments = ["-I", "-W", "ignore", "-m", "compileall", "-qq", "-x", "/tests?/"]
    subprocess.run([prefix / "bin/python", *compile_arguments, *prefix.glob("lib/python3.??")])


def _run_command(*command: str) -> None:
    subprocess.run(command, check=True, stdout=sys.stderr)


async def _install_packages(prefix: Path, environment_file: Path) -> None:
    import rattler

    if (sys.platform, platform.machine()) == ("linux", "x86_64"):
        await rattler.install(read_pinned_records(environment_file), prefix, show_progress=False)
    else:
        conda_specs, pip_specs = read_requirements(environment_file)
        virtual_packages = rattler.VirtualPackage.detect()
        records = await rattler.solve([CHANNEL_URL], conda_specs, virtual_packages=virtual_packages)
        await rattler.install(records, prefix, show_progress=False)
        _run_command(f"{prefix}/bin/python", "-I", "-m", "pip", "install", "-qq", *pip_specs)
    (prefix / ".condarc").write_text("channels: [conda-forge]\nchannel_priority: strict\n")
    _run_command(
        "env", f"CONDA_PREFIX={prefix}", "bash", str(get_post_deploy_script(environment_file))
    )


if __name__ == "__main__":
    if sys.argv[1] == "--install":
        asyncio.run(_install_packages(Path(sys.argv[2]), Path(sys.argv[3])))
        sys.stdout.flush()
        os._exit(0)  # rattler's worker threads can crash an orderly interpreter shutdown
    print(ensure_environment(Path(sys.argv[1])))
