"""Run one step of the workflow: `python -I launch.py CALL_FILE THREADS LOG [ATTEMPT]`.

The call is read from a private file, because its settings can hold record numbers and a command
line is visible to every user of the machine. The package is loaded by path, so a job sees our code
and its own environment and nothing else. This file also runs under pyradiomics' Python 3.9.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import logging
import os
import resource
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
)
# Marker files beside a job's log: the message of a user error, and a job that has not exited.
PROBLEM_SUFFIX, RUNNING_SUFFIX = ".problem", ".running"
USER_ERROR_STATUS = 2


class StepCall(TypedDict):
    """The content of a call file."""

    function: str  # as in "fundusflow.steps.studies:plan_study"
    settings: dict[str, object]
    fixed_threads: int | None  # the libraries' thread count; None uses the job's
    synthetic: bool
    input: dict[str, str]
    inputs: dict[str, list[str]]
    output: dict[str, str]
    wildcards: dict[str, str]
    cache: str


def _load_package() -> None:
    package_directory = Path(__file__).parents[1]
    spec = importlib.util.spec_from_file_location("fundusflow", package_directory / "__init__.py")
    assert spec and spec.loader
    sys.modules["fundusflow"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["fundusflow"])


def _capture_output(log_path: Path) -> logging.Logger:
    """Redirect all output to `log_path`, and copy the package's log messages to the terminal."""
    terminal = os.fdopen(os.dup(2), "w", encoding="utf-8")
    log_path.parent.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    logger = logging.getLogger("fundusflow")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    for stream in (terminal, sys.stderr):
        logger.addHandler(logging.StreamHandler(stream))
    return logger


def _format_usage() -> str:
    """Return the job's CPU time and peak memory, including child processes such as Tesseract."""
    usages = list(map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)))
    cpu_seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
    peak_mb = max(usage.ru_maxrss for usage in usages) >> 10
    return f"used {cpu_seconds:.1f} CPU seconds and {peak_mb} MB."


def _limit_library_threads(thread_count: int, core_count: int) -> None:
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, str(thread_count)))
    os.environ["MKL_DYNAMIC"] = "FALSE"  # or MKL stops at the number of physical cores
    if thread_count > core_count:  # a spinning thread would block the one that it waits for
        os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
    # PyTorch's CPU convolution deadlocks if it gets fewer threads than it requested.
    for name in ("OMP_THREAD_LIMIT", "OMP_DYNAMIC"):
        os.environ.pop(name, None)
    # Steps distribute images over threads themselves.
    os.environ["OPENCV_FOR_THREADS_NUM"] = "1"


def _call_step(call: StepCall, thread_count: int) -> None:
    from fundusflow.core.job import Job
    from fundusflow.core.parallel import set_parent_death_signal

    set_parent_death_signal()
    job = Job(
        input={name: Path(path) for name, path in call["input"].items()},
        inputs={name: [Path(path) for path in paths] for name, paths in call["inputs"].items()},
        output={name: Path(path) for name, path in call["output"].items()},
        wildcards=call["wildcards"],
        cache=Path(call["cache"]),
        threads=thread_count,
        synthetic=call["synthetic"],
    )
    module_name, _, function_name = call["function"].partition(":")
    getattr(importlib.import_module(module_name), function_name)(job, **call["settings"])
    print(f"{call['function']}: {_format_usage()}", flush=True)


def main(call_path: str, threads: str, log_path: str, attempt: str = "1") -> int:
    """Run the call in `call_path`. Return 0, 2 after a user error, or 1 after any other."""
    call: StepCall = json.loads(Path(call_path).read_bytes())
    _limit_library_threads(call["fixed_threads"] or int(threads), int(threads))
    logger = _capture_output(Path(log_path))
    _load_package()
    from fundusflow.core.errors import DISK_FULL_MESSAGE, format_user_error

    problem_path, running_path = Path(log_path + PROBLEM_SUFFIX), Path(log_path + RUNNING_SUFFIX)
    if int(attempt) > 1 and problem_path.exists():  # a retry would fail in the same way
        logger.error("fundusflow: %s", problem_path.read_text("utf-8") or DISK_FULL_MESSAGE)
        return USER_ERROR_STATUS
    try:
        problem_path.unlink(missing_ok=True)
        running_path.touch()
        _call_step(call, int(threads))
    except Exception as error:
        if message := format_user_error(error):
            logger.error("fundusflow: %s", message)
            with suppress(OSError):
                problem_path.write_text(message, "utf-8")
            return USER_ERROR_STATUS
        logger.error(traceback.format_exc())
        return 1
    finally:
        running_path.unlink(missing_ok=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
