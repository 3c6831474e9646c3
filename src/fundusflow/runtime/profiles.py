"""Snakemake's command line and profiles, read by their documented rules.

A Snakefile is parsed before the executor is chosen, and cannot set resource limits. So the options
that decide these are read here, and `profiles/default` supplies the limits. Snakemake imports this
module through that profile on every start, so it loads no config class.
"""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fundusflow.core.files import BUNDLE_DIRECTORY
from fundusflow.runtime.machine import get_machine_limits

PROFILE_DIRECTORY = BUNDLE_DIRECTORY / "workflow" / "profiles"
PROFILE_NAME_PATTERN = re.compile(r"(?:profile|config)(?:\.v(?P<major_version>\d+)\+)?\.yaml")
SNAKEMAKE_MAJOR_VERSION = 9
LOCAL_EXECUTORS = ("local", "dryrun", "touch")
# Snakemake does not look inside an output directory, so it would miss a deleted or edited figure.
RENDERING_TARGET = "figures"
RENDERING_RULES = (
    "render_cohort_tables",
    "render_cohort_figures",
    "render_tables",
    "render_figures",
)
# Each scheduling round starts a timer that triggers another round after this timespan. With the
# default of one second, a local run would reschedule once per second for every finished job.
LOCAL_JOB_RATE = "1000000/1h"


@dataclass(frozen=True)
class RunOptions:
    """The options of one Snakemake invocation, after its profiles are merged."""

    executor: str
    resources: dict[str, str]
    default_resources: dict[str, str]
    config_overrides: dict[str, str]
    config_paths: list[Path]

    @property
    def is_cluster(self) -> bool:
        """Whether jobs are submitted to other machines."""
        return self.executor not in LOCAL_EXECUTORS

    @property
    def gpu_limit(self) -> int | None:
        """The `gpu` resource, if one is set."""
        value = self.resources.get("gpu", "")
        return int(value) if value.isdigit() else None

    @property
    def gpu_partition(self) -> str | None:
        """The SLURM partition for jobs that request a GPU, if one is set."""
        return self.default_resources.get("gpu_partition", "").strip("'\"") or None


def read_run_options(arguments: Sequence[str]) -> RunOptions:
    """Parse Snakemake's `arguments`. Each option replaces that top-level key of the profiles."""
    namespace = _parse_arguments(arguments)
    names = namespace.profile or [os.environ.get("SNAKEMAKE_PROFILE", "none")]
    profile_paths = [find_profile(name) for name in names if name != "none"]
    profile_paths.append(_find_workflow_profile(namespace.workflow_profile or "default"))
    options: dict[str, object] = {}
    for path in filter(None, profile_paths):
        options |= _read_profile(path)
    options |= {k.replace("_", "-"): v for k, v in vars(namespace).items() if v is not None}
    return RunOptions(
        executor=str(options.get("executor") or "local"),
        resources=_parse_assignments(options.get("resources")),
        default_resources=_parse_assignments(options.get("default-resources")),
        config_overrides=_parse_assignments(options.get("config")),
        config_paths=namespace.configfile,
    )


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    parser.add_argument("--profile", action="append")
    parser.add_argument("--workflow-profile")
    parser.add_argument("--executor", "-e")
    parser.add_argument("--resources", nargs="*")
    parser.add_argument("--default-resources", nargs="*")
    parser.add_argument("--config", "-C", nargs="*")
    parser.add_argument("--configfile", "--configfiles", nargs="*", type=Path, default=[])
    parser.add_argument("--forcerun", "-R", nargs="*")
    try:
        return parser.parse_known_args(arguments)[0]
    except argparse.ArgumentError:  # Snakemake reports it
        return parser.parse_args([])


def find_profile(name: str) -> Path | None:
    """Return the file of the user's or the site's profile `name`, if there is one."""
    from platformdirs import AppDirs

    app_directories = AppDirs("snakemake", "snakemake")
    for parent in (".", app_directories.user_config_dir, app_directories.site_config_dir):
        if path := _select_profile_file(Path(parent, name)):
            return path
    return None


def resolve_profile_names(arguments: Sequence[str]) -> list[str]:
    """Replace each bundled profile's name with its path, unless the user has one of that name."""
    tokens: list[str] = []
    for argument in arguments:
        for token in argument.split("=", 1) if argument.startswith("--profile=") else [argument]:
            is_bundled = tokens[-1:] == ["--profile"] and token in os.listdir(PROFILE_DIRECTORY)
            use_bundled = is_bundled and find_profile(token) is None
            tokens.append(str(PROFILE_DIRECTORY / token) if use_bundled else token)
    return tokens


def limit_resources(options: RunOptions) -> dict[str, str]:
    """Return the run's `resources`, capped by this machine's. Snakemake's default is no limit."""
    resources = dict(options.resources)
    for name, limit in get_machine_limits().items():
        if (value := resources.get(name, "0")).isdigit():
            resources[name] = str(min(limit, int(value) or limit))
    return resources


def build_workflow_profile(arguments: Sequence[str]) -> dict[str, object]:
    """Return the options that `profiles/default` computes for the command line `arguments`."""
    options = read_run_options(arguments)
    profile: dict[str, object] = {}
    if not options.is_cluster:
        profile["resources"] = [f"{k}={v}" for k, v in limit_resources(options).items()]
        profile["max-jobs-per-timespan"] = LOCAL_JOB_RATE
    if RENDERING_TARGET in arguments:
        profile["forcerun"] = list(RENDERING_RULES)
    return profile


def build_overrides(arguments: Sequence[str]) -> list[str]:
    """Return the options to append to `arguments`, so that those of `profiles/default` still hold.

    An option on the command line replaces that profile's, and so does a project's own profile.
    """
    options, namespace = read_run_options(arguments), _parse_arguments(arguments)
    overrides = []
    if RENDERING_TARGET in arguments:
        overrides += ["--forcerun", *(namespace.forcerun or []), *RENDERING_RULES]
    profile_name = namespace.workflow_profile or "default"
    is_replaced = profile_name == "none" or _find_workflow_profile(profile_name) is not None
    if not options.is_cluster and (is_replaced or namespace.resources is not None):
        limits = limit_resources(options)
        limits |= {"gpu": "0"} if options.gpu_limit == 0 else {}  # which selects the CPU
        overrides += ["--resources", *(f"{name}={limit}" for name, limit in limits.items())]
    return overrides


def _find_workflow_profile(name: str) -> Path | None:
    """Return the project's own workflow profile, which replaces the bundled one."""
    candidates = [] if name == "none" else [Path(name), Path("profiles", name)]
    path = next(filter(None, map(_select_profile_file, candidates)), None)
    # The bundled one is derived from these options, in whichever checkout it lies.
    return None if path is None or build_workflow_profile.__name__ in path.read_text() else path


def _select_profile_file(path: Path) -> Path | None:
    """Return `path` if it is a file, or else the profile in it for the newest supported version."""
    if not path.is_dir():
        return path if path.is_file() else None
    matches = filter(None, map(PROFILE_NAME_PATTERN.fullmatch, os.listdir(path)))
    versions = {match[0]: int(match["major_version"] or 0) for match in matches}
    names = [name for name, version in versions.items() if version <= SNAKEMAKE_MAJOR_VERSION]
    return path / max(names, key=versions.__getitem__) if names else None


@cache
def _read_profile(path: Path) -> dict[str, object]:
    import yte

    try:
        with path.open() as file:
            return dict(yte.process_yaml(file, require_use_yte=True))
    except Exception:  # a template can raise anything, and Snakemake reports it
        return {}


def _parse_assignments(value: object) -> dict[str, str]:
    """Parse a mapping, a list of `key=value` strings, or one such string."""
    if isinstance(value, dict):
        return {str(key): str(item) for key, item in value.items()}
    entries = value if isinstance(value, list) else [value] if value else []
    return dict(str(entry).partition("=")[::2] for entry in entries)
