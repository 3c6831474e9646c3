"""The steps that ingest a cohort: index, scan, audit and accept."""

import shutil
from pathlib import Path

import pandas as pd

from fundusflow.cohort.audit import AUDIT_EXCLUSIONS, audit_images, merge_findings
from fundusflow.cohort.flow import count_flow
from fundusflow.cohort.index import INDEX_ROWS
from fundusflow.cohort.index import index_cohort as build_cohort_index
from fundusflow.cohort.ingest import SCANS, scan_rows
from fundusflow.cohort.metadata import CohortMetadata, CohortSize, SheetMetadata
from fundusflow.cohort.splits import resolve_given_roles
from fundusflow.cohort.verdict import find_rejection_reason, list_cohort_warnings
from fundusflow.config.cohort import AuditConfig, SourceConfig, TimerBoxes
from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_values, write_atomically
from fundusflow.core.job import Job
from fundusflow.core.records import Record, read_record, validate_settings, write_record
from fundusflow.core.tables import (
    AUDIT,
    FLOW,
    IMAGES,
    read_table,
    read_tables,
    select_included_images,
    write_csv,
    write_table,
)

AUDITED_SCAN_COLUMNS = [name for name in SCANS.names if name != "thumbnail"]


class AuditVerdict(Record):
    """The content of a cohort's `work/verdict.json`."""

    rejection_reason: str  # empty if the cohort can be used


@validate_settings
def index_cohort(
    job: Job, *, source: SourceConfig, skipped_directories: list[str], inputs_hash: str
) -> None:
    """List the cohort's files outside `skipped_directories`, and join them to its sheet.

    `inputs_hash` is not read. It changes with those files, which makes the workflow rerun the step.
    """
    cohort_index = build_cohort_index(source, skipped_directories)
    write_table(cohort_index.rows, job.output["rows"], INDEX_ROWS)
    write_table(cohort_index.findings, job.output["findings"], AUDIT)
    write_record(cohort_index.build_metadata(), job.output["metadata"])


@validate_settings
def scan_images(
    job: Job, *, image_directory: Path, shard_count: int, timer_boxes: TimerBoxes | None = None
) -> None:
    """Hash and scan one shard of the cohort's files."""
    rows = read_table(job.input["rows"], ["image", "excluded"])
    scans = scan_rows(
        rows.loc[job.get_shard_mask(rows["image"], shard_count)],
        image_directory,
        timer_boxes=timer_boxes,
        cache=job.cache,
        thread_count=job.threads,
        shard=f"{job.wildcards.get('cohort', '')}/{job.wildcards['shard']}",
    )
    write_table(scans, job.output["scans"], SCANS)


@validate_settings
def audit_cohort(job: Job, *, config: AuditConfig) -> None:
    """Gather the scans into the `images` table, and write the audit's findings and verdict."""
    sheet_metadata = read_record(SheetMetadata, job.input["metadata"])
    images, image_findings = audit_images(
        read_table(job.input["rows"]),
        read_tables(job.inputs["scans"], AUDITED_SCAN_COLUMNS),
        sheet_metadata.labels,
        config,
    )
    warnings = list_cohort_warnings(images, sheet_metadata.labels)
    cohort_findings = pd.DataFrame(
        [("", problem, "", "warning", message) for problem, message in warnings],
        columns=AUDIT.names,
    )
    sheet_findings = read_table(job.input["findings"])
    findings = pd.concat([cohort_findings, merge_findings(sheet_findings, image_findings)])

    write_table(images, job.output["images"], IMAGES, synthetic=job.synthetic)
    write_table(findings, job.output["findings"], AUDIT)
    # The stored table has the schema's column order and types.
    image_key = read_table(job.output["images"]).drop(columns="field")
    write_csv(image_key, job.output["images_csv"], synthetic=job.synthetic)
    write_csv(findings, job.output["audit_csv"], synthetic=job.synthetic)
    write_table(count_flow(images, "Image files", AUDIT_EXCLUSIONS), job.output["flow"], FLOW)
    verdict = AuditVerdict(rejection_reason=find_rejection_reason(images, config.max_bad_share))
    write_record(verdict, job.output["verdict"])
    all_warnings = [*sheet_metadata.warnings, *(message for _, message in warnings)]
    metadata = CohortMetadata(
        **vars(sheet_metadata.replace(warnings=all_warnings)),
        file_count=len(images),
        images_hash=hash_values(sorted(images["image_id"])),
        size=_measure_cohort_size(select_included_images(images)),
    )
    write_record(metadata, job.output["metadata"])


def _measure_cohort_size(images: pd.DataFrame) -> CohortSize:
    given_roles = resolve_given_roles(images) if len(images) else None
    return CohortSize(
        images=len(images),
        exams=images["exam"].nunique(),
        megapixels=(images["width"] * images["height"]).sum() / max(len(images), 1) / 1e6,
        given_test_fraction=0 if given_roles is None else (given_roles == "test").mean(),
    )


def accept_cohort(job: Job) -> None:
    """Copy the audited `images` table for later stages, or raise UserError if it was rejected.

    Snakemake deletes a failed job's outputs. As a separate step, a rejection leaves `audit.csv`.
    """
    if reason := read_record(AuditVerdict, job.input["verdict"]).rejection_reason:
        cohort_name, audit_path = job.wildcards["cohort"], job.input["audit_csv"]
        raise UserError(f"Cohort '{cohort_name}': {reason} {audit_path} names each file.")
    with write_atomically(job.output["images"]) as temporary_path:
        shutil.copyfile(job.input["images"], temporary_path)
