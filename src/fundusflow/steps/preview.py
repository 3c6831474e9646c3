"""The steps of `fundusflow check`. They write JSON, since the command has no pandas."""

import time
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fundusflow.cohort.audit import audit_images, merge_findings
from fundusflow.cohort.flow import has_patient_ids
from fundusflow.cohort.index import build_partial_index
from fundusflow.cohort.ingest import scan_rows
from fundusflow.cohort.metadata import CohortMetadata
from fundusflow.cohort.preview import CohortPreview, CohortSurvey, CountTable, Finding
from fundusflow.cohort.selection import select_eligible_images
from fundusflow.cohort.sheets import ProblemLog
from fundusflow.cohort.splits import (
    build_splits,
    group_by_partition,
    partition_by_given_split,
    partition_by_study_split,
)
from fundusflow.config.cohort import CohortConfig
from fundusflow.config.labels import DateOrder, Label
from fundusflow.config.studies import StudyConfig
from fundusflow.config.studies.base import NetworkStudyConfig
from fundusflow.core.errors import UserError
from fundusflow.core.job import Job
from fundusflow.core.records import read_record, validate_settings, write_record
from fundusflow.core.tables import AUDIT, read_table, select_included_images
from fundusflow.steps.ingest import AuditVerdict

UNGRADED_INDEX = -1
BENCHMARK_MATRIX_SIDE, BENCHMARK_REPEATS = 512, 10


@validate_settings
def preview_cohort(
    job: Job, *, studies: dict[str, StudyConfig], date_order: DateOrder | None, seed: int
) -> None:
    """Summarise an audited cohort, and the split of each of its `studies` that trains networks."""
    all_images = read_table(job.input["images"])
    images = select_included_images(all_images)
    metadata = read_record(CohortMetadata, job.input["metadata"])
    rejection_reason = read_record(AuditVerdict, job.input["verdict"]).rejection_reason
    errors = [rejection_reason] if rejection_reason else []
    warnings: list[str] = []
    tables = [
        _build_count_table(partition_by_given_split(images), name, label, f"Label '{name}'")
        for name, label in metadata.labels.items()
    ]
    for study_name, study in studies.items():
        if images.empty or not isinstance(study, NetworkStudyConfig):
            continue
        try:
            units = _partition_study(all_images, study, date_order, seed)
        except UserError as error:
            errors.append(f"studies.{study_name}: {error}")
            continue
        for name in study.labels:
            label = metadata.labels[name]
            title = (
                f"Study '{study_name}', label '{name}', before exclusions by time, factor or visit"
            )
            tables.append(_build_count_table(units, name, label, title))
            messages = _find_absent_classes(units, name, label)
            warnings += [f"studies.{study_name}: {message}" for message in messages]
    decoded_images = all_images[all_images["width"] > 0]
    sizes = decoded_images["width"].astype(str) + " × " + decoded_images["height"].astype(str)
    unit_names = ("patient", "eye", "exam", "image") if has_patient_ids(images) else ("image",)
    preview = CohortPreview(
        file_count=len(all_images),
        frame_size_counts=sizes.value_counts().to_dict(),
        unit_counts={unit: images[unit].nunique() for unit in unit_names},
        size=metadata.size,
        findings=_list_findings(read_table(job.input["findings"])),
        errors=errors,
        warnings=warnings,
        tables=tables,
        core_gflops=_measure_core_gflops(),
    )
    write_record(preview, job.output["preview"])


@validate_settings
def survey_cohort(job: Job, *, cohort: CohortConfig, skipped_directories: list[str]) -> None:
    """Find the further problems of a cohort that cannot be ingested yet.

    Labels are not compared between images, since they may be unresolved.
    """
    problems, findings = ProblemLog(), []
    with problems.capture_errors():
        rows = build_partial_index(cohort.get_source(), skipped_directories, problems)
        scans = scan_rows(
            rows,
            cohort.image_directory,
            timer_boxes=cohort.timing.box,
            cache=job.cache,
            thread_count=job.threads,
        )
        _, image_findings = audit_images(rows, scans, {}, cohort.audit)
        sheet_findings = pd.DataFrame(problems.findings, columns=AUDIT.names, dtype="str")
        findings = _list_findings(merge_findings(sheet_findings, image_findings))
    survey = CohortSurvey(errors=list(dict.fromkeys(problems.errors)), findings=findings)
    write_record(survey, job.output["survey"])


def _list_findings(findings: pd.DataFrame) -> list[Finding]:
    return [Finding(**row) for row in findings.to_dict("records")]


def _partition_study(
    images: pd.DataFrame, study: NetworkStudyConfig, date_order: DateOrder | None, seed: int
) -> pd.DataFrame:
    """Return the study's eligible images with `partition`, which is "" for a custom split."""
    eligibility = study.get_eligibility(date_order)
    units = select_included_images(select_eligible_images(images, eligibility, study.labels))
    if not study.uses_standard_splits():
        return units.assign(partition="")
    strata = units[f"label.{study.labels[0]}"].fillna(UNGRADED_INDEX)
    return partition_by_study_split(units, build_splits(units, strata, study.splits, seed))


def _build_count_table(
    images: pd.DataFrame, label_name: str, label: Label, title: str
) -> CountTable:
    """Count patients and images by class and partition."""
    column, partitions = f"label.{label_name}", group_by_partition(images)
    classes = dict(enumerate(label.classes))
    if images[column].isna().any():
        classes[UNGRADED_INDEX] = "Not graded"
    rows = []
    for class_index, class_name in classes.items():
        subsets = [
            partition[partition[column].fillna(UNGRADED_INDEX) == class_index]
            for partition in partitions.values()
        ]
        rows.append([class_name, *map(_format_counts, subsets)])
    rows.append(["All", *map(_format_counts, partitions.values())])
    return CountTable(title=title, header=["Patients / images", *partitions], rows=rows)


def _format_counts(images: pd.DataFrame) -> str:
    return f"{images['patient'].nunique():,} / {len(images):,}"


def _find_absent_classes(images: pd.DataFrame, label_name: str, label: Label) -> Iterator[str]:
    """Yield a message for each class that has patients, but not in every partition."""
    counts = pd.crosstab(images[f"label.{label_name}"], images["partition"].astype(str))
    for class_index, row in counts.iterrows():
        if (row == 0).any():
            partition_names = ", ".join(row.index[row == 0])
            yield f"'{label.classes[class_index]}' has no patient in {partition_names}."


def _measure_core_gflops() -> float:
    """Measure the speed of float32 matrix multiplication, which dominates a network's time."""
    matrix = np.ones((BENCHMARK_MATRIX_SIDE, BENCHMARK_MATRIX_SIDE), np.float32)
    min_seconds = float("inf")
    for _ in range(BENCHMARK_REPEATS):
        start_time = time.perf_counter()
        matrix @ matrix
        min_seconds = min(min_seconds, time.perf_counter() - start_time)
    return 2 * BENCHMARK_MATRIX_SIDE**3 / min_seconds / 1e9
