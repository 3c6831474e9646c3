"""The rules' conda environments: building them, and running a single step in one."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fundusflow.core.errors import UserError
from fundusflow.core.files import (
    BUNDLE_DIRECTORY,
    PACKAGE_DIRECTORY,
    hash_values,
    write_atomically,
)
from fundusflow.core.records import convert_to_json
from fundusflow.runtime.bootstrap import NETWORK_REQUIRED_MESSAGE
from fundusflow.runtime.engine import build_snakemake_command, get_conda_prefix
from fundusflow.runtime.launch import StepCall
from fundusflow.runtime.machine import count_cpus

LAUNCHER_PATH = PACKAGE_DIRECTORY / "runtime" / "launch.py"


def get_environment_file(name: str) -> str:
    """Return the path of the YAML file that defines the environment `name`."""
    return str(BUNDLE_DIRECTORY / "envs" / f"{name}.yaml")


def get_environment_prefix(name: str) -> Path:
    """Return the directory of the environment `name`, building it first if necessary.

    Asking Snakemake takes seconds, so its answer is stored beside the environments.
    """
    definition_paths = sorted((BUNDLE_DIRECTORY / "envs").glob(f"{name}.*"))
    digest = hash_values([path.read_text() for path in definition_paths])
    pointer_path = get_conda_prefix() / f"{name}-{digest}.txt"
    if not _is_built(pointer_path):
        print(f"Setting up the '{name}' environment (once; up to a few minutes).", file=sys.stderr)
        pointer_path.parent.mkdir(parents=True, exist_ok=True)
        # Snakemake would delete, as incomplete, an environment that another project is building.
        with pointer_path.with_suffix(".lock").open("w") as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
            if not _is_built(pointer_path):
                _build_environment(name, pointer_path)
    return Path(pointer_path.read_text())


def run_step(
    environment: str,
    function: str,
    *,
    input: Mapping[str, Path] | None = None,
    output: Mapping[str, Path],
    cache_directory: Path | None = None,
    thread_count: int | None = None,
    **settings: object,
) -> None:
    """Call the step `function` ("package.module:name") in `environment`, as a rule does.

    Without a `cache_directory`, nothing derived from the images is left behind. If the step fails,
    it prints the reason and this raises SystemExit.
    """
    bin_directory = get_environment_prefix(environment) / "bin"
    input_paths = {name: str(path) for name, path in (input or {}).items()}
    with tempfile.TemporaryDirectory() as temporary_directory:  # only its owner can read it
        call = StepCall(
            function=f"fundusflow.{function}",
            settings={name: convert_to_json(value) for name, value in settings.items()},
            fixed_threads=None,
            synthetic=False,
            input=input_paths,
            inputs={name: [path] for name, path in input_paths.items()},
            output={name: str(path) for name, path in output.items()},
            wildcards={},
            cache=str(cache_directory or temporary_directory),
        )
        call_path = Path(temporary_directory, "call.json")
        call_path.write_text(json.dumps(call))
        command = [str(bin_directory / "python"), "-I", str(LAUNCHER_PATH), str(call_path)]
        command += [str(thread_count or count_cpus()), f"{temporary_directory}/log"]
        search_path = f"{bin_directory}{os.pathsep}{os.environ['PATH']}"
        process = subprocess.run(command, env=os.environ | {"PATH": search_path})
    if process.returncode:
        sys.exit(process.returncode)


def _is_built(pointer_path: Path) -> bool:
    return pointer_path.exists() and Path(pointer_path.read_text(), "bin").is_dir()


def _build_environment(name: str, pointer_path: Path) -> None:
    """Have Snakemake build the environment `name`, and write its directory to `pointer_path`."""
    command = build_snakemake_command(BUNDLE_DIRECTORY / "workflow" / "environment.smk")
    command += ["--cores", "1", "--config", f"name={name}"]
    # Offline, conda would pause between each of its many attempts.
    variables = {"CONDA_REMOTE_BACKOFF_FACTOR": "0", **os.environ}
    variables.pop("SNAKEMAKE_PROFILE", None)
    with tempfile.TemporaryDirectory() as working_directory:
        process = subprocess.run(
            command,
            cwd=working_directory,
            env=variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if process.returncode:
            print(process.stdout, file=sys.stderr)
            raise UserError(
                f"Could not build the '{name}' environment (the cause is above). "
                f"{NETWORK_REQUIRED_MESSAGE}"
            )
        with write_atomically(pointer_path) as temporary_path:
            shutil.copyfile(Path(working_directory, "prefix.txt"), temporary_path)
