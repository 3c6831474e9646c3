"""The steps that produce a cohort's section of the report: its tables, text and figures."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import pandas as pd

from fundusflow.cohort.contact_sheet import (
    MASK_EXAMPLES,
    build_contact_sheet,
    select_example_images,
)
from fundusflow.cohort.describe import (
    build_agreement_table,
    build_cohort_table,
    describe_audit_methods,
    describe_flow,
)
from fundusflow.cohort.flow import has_patient_ids
from fundusflow.cohort.metadata import CohortMetadata
from fundusflow.cohort.splits import partition_by_given_split, partition_by_study_split
from fundusflow.config.cohort import AuditConfig, FeatureConfig
from fundusflow.config.project import StyleConfig
from fundusflow.core.cache import Cache
from fundusflow.core.job import Job
from fundusflow.core.records import read_record, validate_settings
from fundusflow.core.tables import read_table, select_included_images, write_table
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.redaction import find_redaction_boxes
from fundusflow.imaging.scan import THUMBNAIL_SIDE
from fundusflow.radiomics.tables import describe_feature_methods
from fundusflow.report.figures import mark_synthetic, write_figures
from fundusflow.report.rendering import render_directory
from fundusflow.report.shared_figures import build_flow_figure
from fundusflow.report.shared_tables import build_audit_table, build_flow_table
from fundusflow.report.tables import ReportText, Table, write_tables
from fundusflow.timing.review import describe_timing_methods

PRIVATE_SHEET_DPI = 200


@validate_settings
def render_cohort_tables(
    job: Job, *, audit: AuditConfig, study_labels: dict[str, list[str]], style: StyleConfig
) -> None:
    """Write the cohort's tables and text. `study_labels` has the label names of each study."""
    metadata = read_record(CohortMetadata, job.input["metadata"])
    images = select_included_images(read_table(job.input["images"]))
    flow = read_table(job.input["flow"])
    with render_directory(style, job.output["tables"]):
        partitioned_images = partition_by_given_split(images)
        tables = [build_cohort_table(partitioned_images, metadata.labels, "cohort", "The cohort")]
        tables += _build_study_tables(job, images, metadata, study_labels)
        if metadata.agreement:
            tables.append(build_agreement_table(metadata.agreement))
        tables.append(build_flow_table(flow, has_patient_ids=metadata.has_patient_ids))
        tables.append(build_audit_table(read_table(job.input["findings"])))
        summary = describe_flow(flow, has_patient_ids=metadata.has_patient_ids)
        text = ReportText([summary], metadata.warnings, list(_describe_methods(job, audit)))
        write_tables(tables, text, job.output["tables"], synthetic=job.synthetic)


def _build_study_tables(
    job: Job, images: pd.DataFrame, metadata: CohortMetadata, study_labels: dict[str, list[str]]
) -> Iterator[Table]:
    """Yield Table 1 as each study splits the cohort."""
    # These files are in `<study>/work/`.
    split_paths = {path.parents[1].name: path for path in job.inputs.get("splits", [])}
    phase_paths = {path.parents[1].name: path for path in job.inputs.get("phases", [])}
    for study_name, label_names in study_labels.items():
        splits = read_table(split_paths[study_name])
        phases = read_table(phase_paths[study_name]) if study_name in phase_paths else None
        yield build_cohort_table(
            partition_by_study_split(images, splits, phases),
            {name: metadata.labels[name] for name in label_names},
            f"cohort_{study_name}",
            f"The cohort as split in the study '{study_name}'",
        )


def _describe_methods(job: Job, audit: AuditConfig) -> Iterator[str]:
    """Yield a paragraph for the audit, the timestamps and each feature table."""
    yield describe_audit_methods(audit)
    if "timers" in job.input:
        yield describe_timing_methods(read_table(job.input["timers"]))
    for path in job.inputs.get("features", []):
        yield describe_feature_methods(path.stem, read_record(FeatureConfig, path))


@validate_settings
def select_mask_examples(job: Job, *, image_directory: Path) -> None:
    """Select the contact sheets' thumbnails, and find the boxes that the shared sheet redacts."""
    examples = select_example_images(select_included_images(read_table(job.input["images"])))
    shards = (read_table(path, ["image", "thumbnail"]) for path in job.inputs["scans"])
    thumbnails = pd.concat(shard[shard["image"].isin(examples["image"])] for shard in shards)
    examples = examples.merge(thumbnails, on="image")
    images = ImageSet(examples, image_directory)
    cache = Cache(job.cache, find_redaction_boxes, THUMBNAIL_SIDE)
    redaction_boxes = [
        cache.get_json(key, partial(find_redaction_boxes, path, geometry, THUMBNAIL_SIDE))
        for key, path, geometry in zip(
            images.list_content_keys(), images.list_paths(), images.list_geometries(), strict=True
        )
    ]
    examples["redaction_boxes"] = [json.dumps(boxes) for boxes in redaction_boxes]
    write_table(examples[MASK_EXAMPLES.names], job.output["examples"], MASK_EXAMPLES)


@validate_settings
def render_cohort_figures(job: Job, *, style: StyleConfig) -> None:
    """Render the flow diagram and the shared contact sheet, and the private sheet `masks.png`."""
    images = select_included_images(read_table(job.input["images"]))
    flow, examples = read_table(job.input["flow"]), read_table(job.input["examples"])
    with render_directory(style, job.output["figures"]):
        plots = [
            build_flow_figure(flow, has_patient_ids=has_patient_ids(images)),
            build_contact_sheet(examples, private=False),
        ]
        write_figures(plots, job.output["figures"], synthetic=job.synthetic)
        private_figure = build_contact_sheet(examples, private=True).figure
        if job.synthetic:
            mark_synthetic(private_figure)
        private_figure.savefig(job.output["masks"], dpi=PRIVATE_SHEET_DPI)
