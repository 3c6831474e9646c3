"""Snakemake as a subprocess: its command line, and the jobs that it reports.

Jobs are read from the events of `snakemake_logger_plugin_fundusflow`, never from the log's text.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fundusflow.core.errors import UserError
from fundusflow.core.files import BUNDLE_DIRECTORY
from fundusflow.runtime.bootstrap import (
    SHELL_SAFE_PATH_PATTERN,
    ensure_environment,
    get_shell_safe_path,
    get_tool_home,
)
from fundusflow.runtime.profiles import build_overrides, resolve_profile_names

DEFAULT_TARGET = "all"
OUTPUT_TAIL_LENGTH = 3000
# Every trigger but the software environment.
CONTENT_TRIGGERS = ("mtime", "params", "input", "code")
# With one of these options, Snakemake builds no environment in the default location.
NO_BUILD_OPTIONS = (
    *("-n", "--dry", "-t", "--touch", "-h", "--help", "-v", "--version", "--unlock", "--lint"),
    *("-l", "--list", "-S", "--summary", "-D", "--detailed-summary", "--report", "--conda-prefix"),
    *("--dag", "--rulegraph", "--filegraph", "--d3dag", "--delete-", "--cleanup-"),
)


@dataclass(frozen=True)
class WorkflowJob:
    """One job of a rule."""

    rule: str
    wildcards: dict[str, str]


@dataclass(frozen=True)
class WorkflowResult:
    """The outcome of one Snakemake invocation."""

    exit_status: int
    output_tail: str  # the end of the log, to show after a failure
    planned_counts: dict[str, int]  # the job count of each rule; empty if no plan was reported
    jobs: list[WorkflowJob]
    failed_jobs: list[WorkflowJob]


def ensure_conda() -> Path:
    """Return a directory that holds only the locked `conda` command, building it if necessary."""
    return ensure_environment(BUNDLE_DIRECTORY / "environment.yaml") / "condabin"


def get_conda_prefix() -> Path:
    """Return the directory in which Snakemake keeps the rules' environments."""
    prefix = os.environ.get("SNAKEMAKE_CONDA_PREFIX")
    return get_shell_safe_path(Path(prefix)) if prefix else get_tool_home() / "envs"


def build_snakemake_command(snakefile: Path) -> list[str]:
    """Return the command that runs `snakefile`, and put a usable conda on the PATH."""
    conda_path = shutil.which("conda")
    if not (conda_path and SHELL_SAFE_PATH_PATTERN.fullmatch(str(Path(conda_path).parents[1]))):
        os.environ["PATH"] = f"{ensure_conda()}{os.pathsep}{os.environ['PATH']}"
    command = [sys.executable, "-P", "-m", "snakemake", "--snakefile", str(snakefile)]
    return [*command, "--use-conda", "--conda-prefix", str(get_conda_prefix())]


def build_workflow_command(config_path: Path, *arguments: str) -> list[str]:
    """Return the command that runs the workflow. Later `arguments` override earlier ones."""
    tokens = resolve_profile_names(arguments)
    return [
        *build_snakemake_command(BUNDLE_DIRECTORY / "Snakefile"),
        *("--configfile", str(config_path)),
        *(() if "--profile" in tokens else ("--cores", "all")),
        "--rerun-incomplete",  # also under a project's own workflow profile
        *tokens,
        *build_overrides(tokens),
    ]


def builds_environments(arguments: Sequence[str]) -> bool:
    """Return whether Snakemake would build missing environments in `get_conda_prefix()`."""
    return not any(argument.startswith(NO_BUILD_OPTIONS) for argument in arguments)


def execute_workflow(config_path: Path, *arguments: str) -> WorkflowResult:
    """Run the workflow with its output captured, and return the jobs that it reported."""
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as event_file:
        logger_options = ["--logger", "fundusflow", "--logger-fundusflow-path", event_file.name]
        # This replaces a profile's `quiet`, with which a dry run may stop before its first job.
        logger_options += ["--quiet", "host", "--nocolor"]
        process = subprocess.run(
            build_workflow_command(config_path, *logger_options, *arguments),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        # A full disk can truncate the last line.
        events = [json.loads(line) for line in event_file if line.endswith(b"\n")]
    jobs = {
        event["jobid"]: WorkflowJob(event["rule_name"], event["wildcards"] or {})
        for event in events
        if event["event"] == "job_info"
    }
    failed_ids = {event["jobid"] for event in events if event["event"] == "job_error"}
    planned_counts: dict[str, int] = next(
        (event["stats"] for event in events if event.get("stats")), {}
    )
    return WorkflowResult(
        exit_status=process.returncode,
        output_tail=process.stdout[-OUTPUT_TAIL_LENGTH:],
        planned_counts={rule: count for rule, count in planned_counts.items() if rule != "total"},
        jobs=list(jobs.values()),
        failed_jobs=[job for job_id, job in jobs.items() if job_id in failed_ids],
    )


def list_pending_jobs(
    config_path: Path,
    *,
    device: str | None = None,
    core_count: int | None = None,
    ignore_environments: bool = False,
) -> list[WorkflowJob]:
    """Return the jobs that a run would execute, or raise UserError if the plan is incomplete.

    `device` overrides the config's. With `ignore_environments`, a changed conda environment makes
    no job pending.
    """
    # The forced target is in every complete plan, so silence never counts as "up to date".
    arguments = ["--forcerun", DEFAULT_TARGET, "--dry-run"]
    arguments += ["--cores", str(core_count)] if core_count else []
    arguments += ["--config", f"device={device}"] if device else []
    arguments += ["--rerun-triggers", *CONTENT_TRIGGERS] if ignore_environments else []
    result = execute_workflow(config_path, *arguments)
    job_counts = Counter(job.rule for job in result.jobs)
    if (
        result.exit_status
        or DEFAULT_TARGET not in job_counts
        or job_counts != result.planned_counts
    ):
        raise UserError(f"Snakemake reported no complete plan of the jobs:\n{result.output_tail}")
    return [job for job in result.jobs if job.rule != DEFAULT_TARGET]
