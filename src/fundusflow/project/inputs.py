"""Check a config against the files that it names, and detect changes to a cohort's files."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from fundusflow.cohort.listing import hash_image_directory
from fundusflow.cohort.sources import (
    find_missing_columns,
    flatten_eye_columns,
    list_configured_columns,
    read_sheet_source,
)
from fundusflow.config.cohort import CohortConfig, TimingConfig
from fundusflow.config.labels import Column
from fundusflow.config.project import ProjectConfig
from fundusflow.config.studies.base import NetworkStudyConfig
from fundusflow.core.errors import UserError, raise_problems
from fundusflow.core.files import find_write_problem, hash_file, hash_values

TIMER_REVIEW_FILES = ("review.html", "doubtful.csv", "sample.csv", "accuracy.csv")


def check_inputs(config: ProjectConfig, config_path: Path) -> None:
    """Raise UserError before the run starts if a directory, file or sheet column is missing."""
    raise_problems(find_input_problems(config), config_path)


def find_input_problems(config: ProjectConfig) -> list[str]:
    """Return a message for each input that is missing, or that the run would overwrite."""
    problems = [text for name in config.cohorts for text in _find_cohort_problems(config, name)]
    for key, directory in (("output", config.output), ("cache", config.cache)):
        if write_problem := find_write_problem(directory):
            problems.append(f"{key}: {write_problem} Name another directory.")
    studies_directory = (config.output / "studies").resolve()
    for key, path in config.list_input_files().items():
        if not path.is_file():
            problems.append(f"{key}: there is no file {path}. Correct the path.")
        elif path.resolve().is_relative_to(studies_directory):
            problems.append(f"{key}: a run may delete {path}. Name a copy outside the results.")
    return problems


def find_overwritten_sheets(timing: TimingConfig, outputs: Iterable[Path]) -> Iterator[str]:
    """Yield a message if the `corrections` or `checked` sheet is one of `outputs`."""
    output_paths = {path.resolve() for path in outputs}
    for key, path in (("corrections", timing.corrections), ("checked", timing.checked)):
        if path and path.resolve() in output_paths:
            yield f"{key}: this run would write over {path}. Name a copy of it."


def _find_cohort_problems(config: ProjectConfig, name: str) -> Iterator[str]:
    cohort, directory = config.cohorts[name], config.get_cohort_directory(name)
    review_files = [directory / "timers" / file_name for file_name in TIMER_REVIEW_FILES]
    for problem in find_overwritten_sheets(
        cohort.timing, [directory / "timestamps.csv", *review_files]
    ):
        yield f"cohorts.{name}.timing.{problem}"
    if cohort.phantom:
        return
    if not cohort.image_directory.is_dir():
        yield (
            f"cohorts.{name}.images: there is no directory {cohort.image_directory.absolute()}. "
            "Correct the path; a relative one starts at the config file."
        )
        return
    images_csv = directory / "images.csv"
    if cohort.sheet and cohort.sheet.resolve() == images_csv.resolve():
        yield f"cohorts.{name}.sheet: this run would write over {images_csv}. Name a copy of it."
    try:
        yield from _find_column_problems(config, name)
    except UserError as error:
        yield f"cohorts.{name}: {error}"


def _find_column_problems(config: ProjectConfig, name: str) -> Iterator[str]:
    cohort = config.cohorts[name]
    required_columns = _list_required_columns(config, name)
    external_columns = _list_external_columns(config, name)
    headers = flatten_eye_columns(required_columns | external_columns).values()
    source = read_sheet_source(cohort, headers)
    yield from find_missing_columns(source, cohort, required_columns)
    for problem in find_missing_columns(source, cohort, external_columns):
        yield (
            f"{problem} A study's conditions hold in its test cohort '{name}' too, unless "
            "`test_cohort_ignores` lists their names."
        )


def _list_required_columns(config: ProjectConfig, name: str) -> dict[str, Column]:
    """Return the sheet columns that the cohort and its studies read, keyed by their setting."""
    cohort = config.cohorts[name]
    columns: dict[str, Column] = {
        f"cohorts.{name}.{key}": column for key, column in list_configured_columns(cohort).items()
    }
    if cohort.timing.column is not None:
        columns[f"cohorts.{name}.timing.column"] = cohort.timing.column
    for study_name, study in config.select_studies(name).items():
        study_columns = study.list_sheet_columns().items()
        columns |= {f"studies.{study_name}.{key}": column for key, column in study_columns}
    return columns


def _list_external_columns(config: ProjectConfig, name: str) -> dict[str, Column]:
    """Return the columns in the conditions of the studies whose `test_cohort` is `name`."""
    return {
        f"studies.{study_name}.{key}": column
        for study_name, study in config.studies.items()
        if isinstance(study, NetworkStudyConfig) and study.test_cohort == name
        for key, column in study.get_external_eligibility(None).list_sheet_columns().items()
    }


def hash_cohort_inputs(cohort: CohortConfig, skipped_directories: list[Path]) -> str:
    """Return a hash that changes with any image or sheet of `cohort`.

    Snakemake does not look inside an input directory. A phantom's files are a rule's outputs, which
    it does track.
    """
    if cohort.phantom:
        return ""
    sheet_paths = [cohort.sheet] if cohort.sheet else []
    if cohort.layout and (source := read_sheet_source(cohort)):
        sheet_paths = source.files
    directory_hash = hash_image_directory(cohort.image_directory, skipped_directories)
    return hash_values(directory_hash, list(map(hash_file, sheet_paths)))
