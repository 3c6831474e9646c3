"""`fundusflow check`."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from fundusflow.cli.arguments import DEFAULT_CONFIG_PATH, sanitize_terminal_text
from fundusflow.cohort.preview import CohortPreview, CohortSurvey, Finding
from fundusflow.config.project import ProjectConfig
from fundusflow.core.errors import UserError, raise_problems
from fundusflow.core.records import read_record
from fundusflow.project.inputs import find_input_problems
from fundusflow.project.loading import load_config
from fundusflow.runtime.engine import WorkflowJob, execute_workflow, list_pending_jobs
from fundusflow.runtime.environments import get_environment_prefix, run_step
from fundusflow.runtime.estimate import Machine, estimate_rules, format_duration
from fundusflow.runtime.machine import choose_device, count_cpus, has_bfloat16_instructions
from fundusflow.runtime.session import pop_job_problems

MAX_LISTED_FINDINGS = 20  # per problem and action
MAX_LISTED_FRAME_SIZES = 4
MIN_LISTED_RULE_SECONDS = 10


def check_project(
    config_path: Annotated[
        Path, typer.Option("--configfile", help="The config to check.")
    ] = DEFAULT_CONFIG_PATH,
    cores: Annotated[int | None, typer.Option(min=1, help="How many cores to use.")] = None,
    list_all: Annotated[
        bool, typer.Option("--all", help="List every finding, however many.")
    ] = False,
) -> None:
    """Ingest and audit the cohorts; print every problem, and the planned jobs with a rough time."""
    config = load_config(config_path)
    core_count, finding_limit = cores or count_cpus(), None if list_all else MAX_LISTED_FINDINGS
    # Users' text is never markup.
    console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    if problems := find_input_problems(config):  # the workflow would not start
        for name in config.cohorts:
            problems += _survey_cohort(console, name, config, core_count, finding_limit)
        raise_problems(problems, config_path)

    get_environment_prefix("analysis")
    with console.status("Reading the images."):
        previews, problems = _preview_cohorts(config, config_path, core_count)
    for name in config.cohorts:
        if preview := previews.get(name):
            _print_cohort(console, name, preview, config.get_cohort_directory(name), finding_limit)
            problems += [f"Cohort '{name}': {error}" for error in preview.errors]
        else:  # the failed step has reported the survey's errors
            _survey_cohort(console, name, config, core_count, finding_limit)
    raise_problems(problems, config_path)

    jobs = list_pending_jobs(config_path, core_count=core_count)
    _print_plan(console, jobs, config, previews, core_count)
    if not config.studies:
        console.print(f"{config_path} has no study yet, so a run only describes the cohort.")


def _preview_cohorts(
    config: ProjectConfig, config_path: Path, core_count: int
) -> tuple[dict[str, CohortPreview], list[str]]:
    """Run ingest. Return the preview of each cohort that passed it, and the others' errors."""
    paths = {n: config.get_cohort_directory(n) / "work" / "preview.json" for n in config.cohorts}
    log_directory = config.cache / "logs"
    pop_job_problems(log_directory)
    options = ["--cores", str(core_count), "--keep-going", "--no-hooks"]
    result = execute_workflow(config_path, *options, *map(str, paths.values()))
    problems = pop_job_problems(log_directory)
    if result.exit_status and not problems:
        raise UserError(f"The images could not be read:\n{result.output_tail}")
    # After a failed job, the preview on disk is that of an earlier run.
    failed_cohorts = {job.wildcards.get("cohort") for job in result.failed_jobs}
    previews = {
        name: read_record(CohortPreview, path)
        for name, path in paths.items()
        if path.exists() and name not in failed_cohorts
    }
    return previews, problems


def _survey_cohort(
    console: Console, name: str, config: ProjectConfig, core_count: int, finding_limit: int | None
) -> list[str]:
    """Print the findings of a cohort that cannot be ingested, and return its cells' errors."""
    cohort = config.cohorts[name]
    if cohort.phantom or not cohort.image_directory.is_dir():
        return []
    survey = CohortSurvey()
    status_text = "There are problems. Reading the images for more; Ctrl-C shows them now."
    # However this ends, the problems that are already known must be shown.
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        suppress(KeyboardInterrupt, SystemExit, UserError),
    ):
        survey_path = Path(temporary_directory, "survey.json")
        with console.status(status_text):
            run_step(
                "analysis",
                "steps.preview:survey_cohort",
                output={"survey": survey_path},
                cache_directory=config.cache,  # so that no image is read twice
                thread_count=core_count,
                cohort=cohort,
                skipped_directories=[config.output, config.cache],
            )
        survey = read_record(CohortSurvey, survey_path)
    if survey.findings:
        console.print(f"\nCohort '{name}', as far as it can be read", style="bold")
        _print_findings(console, survey.findings, finding_limit)
        console.print()
    return [f"cohorts.{name}: {error}" for error in survey.errors]


def _print_cohort(
    console: Console, name: str, preview: CohortPreview, directory: Path, finding_limit: int | None
) -> None:
    console.print(f"\nCohort '{name}'", style="bold")
    frame_sizes = [f"{count:,} of {size}" for size, count in preview.frame_size_counts.items()]
    if len(frame_sizes) > MAX_LISTED_FRAME_SIZES:
        listed_count = MAX_LISTED_FRAME_SIZES - 1
        frame_sizes[listed_count:] = [f"{len(frame_sizes) - listed_count:,} other sizes"]
    image_count = _format_count(preview.file_count, "image")
    console.print(f"Found {image_count}: {', '.join(frame_sizes) or 'none read'}.")
    unit_counts = [_format_count(count, unit) for unit, count in preview.unit_counts.items()]
    console.print(f"Usable: {', '.join(unit_counts)}.")

    cohort_warnings = [f for f in preview.findings if f.action == "warning" and not f.image]
    findings = [finding for finding in preview.findings if finding not in cohort_warnings]
    _print_findings(console, findings, finding_limit)
    console.print(
        f"\nFindings: {directory / 'audit.csv'}" if findings else "No image has a problem."
    )
    for warning in [*preview.warnings, *(finding.detail for finding in cohort_warnings)]:
        console.print(f"Warning: {sanitize_terminal_text(warning)}", style="yellow")
    for table in preview.tables:
        _print_table(console, table.title, table.header, table.rows)


def _print_findings(console: Console, findings: Sequence[Finding], limit: int | None) -> None:
    groups = defaultdict(list)
    for finding in findings:
        groups[finding.problem, finding.action].append(finding)
    for (problem, action), group in groups.items():
        heading = f"{sanitize_terminal_text(problem)}: {len(group):,}, {action}"
        console.print(f"\n{heading}", style="yellow")
        for finding in group[:limit]:
            image_names = " and ".join(filter(None, (finding.image, finding.other_image)))
            line = ": ".join(filter(None, (image_names, finding.detail)))
            console.print(f"  {sanitize_terminal_text(line)}")
        if limit and len(group) > limit:
            console.print(f"  and {len(group) - limit:,} more, which --all lists")


def _print_plan(
    console: Console,
    jobs: Sequence[WorkflowJob],
    config: ProjectConfig,
    previews: dict[str, CohortPreview],
    core_count: int,
) -> None:
    if not jobs:
        console.print("\nThe results are up to date.")
        return
    core_gflops = max(preview.core_gflops for preview in previews.values())
    machine = Machine(choose_device(config), core_count, core_gflops, has_bfloat16_instructions())
    cohort_sizes = {name: preview.size for name, preview in previews.items()}
    estimates = estimate_rules(jobs, config, cohort_sizes, machine)
    estimates.sort(key=lambda estimate: -estimate.seconds)
    rows = [
        [rule, str(job_count), format_duration(seconds)]
        for rule, job_count, seconds in estimates
        if seconds >= MIN_LISTED_RULE_SECONDS
    ]
    if omitted_estimates := estimates[len(rows) :]:
        job_count = sum(estimate.job_count for estimate in omitted_estimates)
        duration = format_duration(sum(estimate.seconds for estimate in omitted_estimates))
        rows.append([_format_count(len(omitted_estimates), "brief rule"), str(job_count), duration])
    _print_table(console, "Planned jobs", ["Rule", "Jobs", "Time"], rows)
    hardware = _format_count(core_count, "core") + " and a GPU" * (machine.device == "cuda")
    total_duration = format_duration(sum(estimate.seconds for estimate in estimates))
    console.print(
        f"{_format_count(len(jobs), 'job')}: roughly {total_duration} on {hardware}. "
        "Downloads add to that, and cached work shortens it.\nNext: fundusflow run"
    )


def _print_table(
    console: Console, title: str, header: Sequence[str], rows: Sequence[Sequence[str]]
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, heading in enumerate(header):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(sanitize_terminal_text, row))
    console.print(f"\n{title}", style="bold")
    console.print(table, soft_wrap=False)


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
