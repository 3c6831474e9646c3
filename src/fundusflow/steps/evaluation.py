"""Evaluation steps for any study: its external cohort, and its metrics within subgroups."""

import pandas as pd

from fundusflow.cohort.flow import count_flow, exclude_images
from fundusflow.cohort.grouping import NOT_RECORDED, group_column
from fundusflow.cohort.metadata import CohortMetadata
from fundusflow.cohort.selection import build_units, check_images_remain, select_eligible_images
from fundusflow.config.labels import Eligibility
from fundusflow.config.studies.base import SubgroupConfig
from fundusflow.core.errors import UserError
from fundusflow.core.job import Job
from fundusflow.core.records import read_record, validate_settings
from fundusflow.core.tables import (
    ALL_LEVELS,
    FLOW,
    TEXT,
    UNITS,
    TableSchema,
    read_table,
    select_images_by_id,
    select_included_images,
    write_result_tables,
    write_table,
)
from fundusflow.stats.metrics import (
    SUBGROUP_METRICS,
    compute_classification_metrics,
    compute_subgroup_metrics,
)
from fundusflow.steps.studies import prefix_errors

# One row per image or exam, and subgroup column.
SUBGROUPS = TableSchema(dict.fromkeys(("unit_id", "eye", "column", "group"), TEXT))
ARM_KEYS = ["task", "arm", "trained_on"]


@validate_settings
def select_external(
    job: Job, *, labels: list[str], test_cohort: str, eligibility: Eligibility
) -> None:
    """Select the test cohort's eligible images, without any patient of the training cohort."""
    with prefix_errors(job.wildcards["study"]):
        _check_classes_match(job, labels, test_cohort)
        images = _select_eligible(read_table(job.input["images"]), eligibility, labels, test_cohort)
        is_duplicate = images["image_id"].isin(read_table(job.input["training_images"])["image_id"])
        is_training_patient = images["group"].isin(images["group"][is_duplicate])
        images = exclude_images(images, is_training_patient, "patient is in the training cohort")
        _check_graded_images_remain(select_included_images(images), labels[0], test_cohort)
    write_table(build_units(images, labels, []), job.output["units"], UNITS)
    write_table(count_flow(images, "Usable images"), job.output["flow"], FLOW)


def _check_classes_match(job: Job, labels: list[str], test_cohort: str) -> None:
    training_labels = read_record(CohortMetadata, job.input["training_metadata"]).labels
    test_labels = read_record(CohortMetadata, job.input["metadata"]).labels
    for name in labels:
        training_classes, test_classes = training_labels[name].classes, test_labels[name].classes
        if training_classes != test_classes:
            raise UserError(
                f"the label '{name}' has the classes {training_classes} in training, but "
                f"{test_classes} in '{test_cohort}'. Give both cohorts one `scale`."
            )


def _select_eligible(
    images: pd.DataFrame, eligibility: Eligibility, labels: list[str], test_cohort: str
) -> pd.DataFrame:
    hint = (
        f"This is in the test cohort '{test_cohort}'. If a condition is not meant for that "
        "cohort, list its name in the study's `test_cohort_ignores`."
    )
    try:
        images = select_eligible_images(images, eligibility, labels)
    except UserError as error:
        raise UserError(f"{error}\n{hint}") from None
    check_images_remain(images, hint)
    return images


def _check_graded_images_remain(images: pd.DataFrame, primary_label: str, test_cohort: str) -> None:
    if images.empty:
        raise UserError(
            f"the test cohort '{test_cohort}' has no graded patient who is not in the training "
            "cohort too. Name another `test_cohort`."
        )
    if images[f"label.{primary_label}"].isna().all():
        raise UserError(
            f"no image of the test cohort '{test_cohort}' has a grade for '{primary_label}', which "
            "is the final model's label. Put a label that it has first in the study's `label`."
        )


@validate_settings
def analyse_external(job: Job, *, resample_count: int, seed: int) -> None:
    """Compute each arm's metrics on the test cohort, as the mean over its models."""
    arm_tables = []
    for key, rows in read_table(job.input["predictions"]).groupby(ARM_KEYS, sort=False):
        model_indices = rows.groupby(["fold", "seed"]).ngroup()
        repeats = rows.assign(seed=model_indices)
        arm_tables.append(
            compute_classification_metrics(repeats, resample_count, seed).assign(
                **dict(zip(ARM_KEYS, key, strict=True)),
                models=model_indices.nunique(),
                patients=rows["patient"].nunique(),
                units=rows["unit_id"].nunique(),
            )
        )
    tables = {"metrics": pd.concat(arm_tables), "flow": read_table(job.input["flow"])}
    write_result_tables(tables, job.output["data"], synthetic=job.synthetic)


@validate_settings
def assign_subgroups(job: Job, *, subgroups: list[SubgroupConfig]) -> None:
    """Assign each of a study's images and exams to a group of each subgroup column."""
    image_ids = read_table(job.input["units"])["image_id"]
    images = select_images_by_id(read_table(job.input["images"]), image_ids)
    column_tables = [_assign_groups(images, subgroup) for subgroup in subgroups]
    table = pd.concat(column_tables) if column_tables else pd.DataFrame(columns=SUBGROUPS.names)
    write_table(table, job.output["groups"], SUBGROUPS, synthetic=job.synthetic)


def _assign_groups(images: pd.DataFrame, subgroup: SubgroupConfig) -> pd.DataFrame:
    groups = group_column(images, subgroup.column, subgroup.cuts or [])
    groups = groups.cat.add_categories(NOT_RECORDED).fillna(NOT_RECORDED)
    rows = images.assign(column=subgroup.column, group=groups)
    # An exam whose images differ, as they may in quality, is in each of their groups.
    units = pd.concat([rows.assign(unit_id=rows[column]) for column in ("image_id", "exam")])
    return units[SUBGROUPS.names].drop_duplicates().sort_values("group").astype("str")


@validate_settings
def score_subgroups(job: Job, *, resample_count: int, seed: int) -> None:
    """Compute the metrics of a study's stored predictions within each subgroup."""
    predictions, groups = read_table(job.input["predictions"]), read_table(job.input["groups"])
    assignments = read_table(job.input["assignments"])
    if "level" in assignments:  # a model of one level is scored on that level's images only
        levels = assignments[["image_id", "fold", "level"]].drop_duplicates()
        rows = predictions.merge(levels.rename(columns={"image_id": "unit_id"}))
        is_pooled_model = rows["trained_on"] == ALL_LEVELS
        predictions = rows[is_pooled_model | (rows["trained_on"] == rows["level"])]
    metrics = compute_subgroup_metrics(predictions, groups, resample_count, seed)
    write_table(metrics, job.output["metrics"], SUBGROUP_METRICS, synthetic=job.synthetic)
