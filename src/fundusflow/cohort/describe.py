"""A cohort's descriptive tables and text: Table 1 by split and phase, and grader agreement."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pandas as pd

from fundusflow.cohort.flow import has_patient_ids
from fundusflow.cohort.metadata import GraderAgreement
from fundusflow.cohort.splits import group_by_partition
from fundusflow.config.cohort import AuditConfig
from fundusflow.config.labels import Label
from fundusflow.report.formatting import format_number
from fundusflow.report.tables import Table

UNIT_COLUMNS = {"Patients": "patient", "Eyes": "eye", "Exams": "exam", "Images": "image_id"}
SEX_NAMES = {"F": "Female", "M": "Male"}
NOT_GRADED = "Not graded"


class _Statistics(NamedTuple):
    """One cell of Table 1: a count with an optional percentage, or a mean and SD."""

    frequency: float = math.nan
    percent: float = math.nan
    mean: float = math.nan
    sd: float = math.nan


STATISTIC_COLUMNS = ["count", "percent", "mean", "sd"]
TableRow = tuple[str, str, _Statistics]  # the block's heading, the row's heading, and the cell


def build_cohort_table(
    images: pd.DataFrame, labels: Mapping[str, Label], name: str, title: str
) -> Table:
    """Build Table 1, with a column for all `images` and one for each value of their `partition`.

    If they have a categorical `phase`, grades are also counted within each phase.
    """
    partitions = group_by_partition(images)
    cells = [
        (block, row, column, statistics)
        for column, partition in partitions.items()
        for block, row, statistics in _iterate_rows(partition, images, labels)
    ]
    data = pd.DataFrame(
        [(block, row, column, *statistics) for block, row, column, statistics in cells],
        columns=["block", "row", "column", *STATISTIC_COLUMNS],
    )
    texts = pd.Series([_format_cell(statistics) for *_, statistics in cells])
    display = data[data["column"] == "All"][["block", "row"]].reset_index(drop=True)
    for column in partitions:
        display[column] = texts[data["column"] == column].to_numpy()
    note = "An exam is one eye at one visit."
    if not has_patient_ids(images):
        note = "There are no patient IDs, so patients and eyes cannot be counted."
    note += " Age is at the first visit." if images["age"].notna().any() else ""
    display = display.rename(columns={"row": "Characteristic"})
    return Table(name, title, data.astype({"count": "Int64"}), display, note, block_column="block")


def _iterate_rows(
    partition: pd.DataFrame, images: pd.DataFrame, labels: Mapping[str, Label]
) -> Iterator[TableRow]:
    """Yield the column of one `partition`. All `images` decide which rows there are."""
    unit_columns = UNIT_COLUMNS if has_patient_ids(images) else {"Images": "image_id"}
    for heading, column in unit_columns.items():
        yield "", heading, _Statistics(partition[column].nunique())
    all_patients, patients = _summarise_patients(images), _summarise_patients(partition)
    if all_patients["age"].notna().any():
        ages = patients["age"]
        yield "", "Age, years: mean (SD)", _Statistics(mean=ages.mean(), sd=ages.std())
        if all_patients["age"].isna().any():
            yield "", "Age not recorded, patients", _Statistics(ages.isna().sum())
    if all_patients["sex"].notna().any():
        missing_name = "Other or not recorded" if all_patients["sex"].isna().any() else None
        yield from _count_categories("Sex, patients (%)", patients["sex"], SEX_NAMES, missing_name)
    for name, label in labels.items():
        column, classes = f"label.{name}", dict(enumerate(label.classes))
        if label.per_exam and images["exam"].duplicated().any():
            exam_grades = partition[column].groupby(partition["exam"]).max()
            has_ungraded_exams = images[column].groupby(images["exam"]).max().isna().any()
            missing_name = NOT_GRADED if has_ungraded_exams else None
            yield from _count_categories(f"{name}, exams (%)", exam_grades, classes, missing_name)
        block = f"{name}, images (%)"
        missing_name = NOT_GRADED if images[column].isna().any() else None
        yield from _count_categories(block, partition[column], classes, missing_name)
        if isinstance(images.dtypes.get("phase"), pd.CategoricalDtype):
            for phase, grades in partition[column].groupby(partition["phase"], observed=False):
                yield from _count_categories(f"{block}: {phase}", grades, classes, missing_name)


def _summarise_patients(images: pd.DataFrame) -> pd.DataFrame:
    """Return each patient's `sex`, and `age` at the first visit."""
    images = images.assign(sex=images["sex"].where(images["sex"].isin(SEX_NAMES)))
    return images.groupby("patient").agg(age=("age", "min"), sex=("sex", "first"))


def _count_categories(
    block: str,
    values: pd.Series,
    names: Mapping[str, str] | Mapping[int, str],
    missing_name: str | None,
) -> Iterator[TableRow]:
    """Yield a row for each value in `names`, and one for NaN if it has a `missing_name`."""
    value_counts = values.value_counts()
    counts = {name: value_counts.get(value, 0) for value, name in names.items()}
    if missing_name:
        counts[missing_name] = values.isna().sum()
    for name, count in counts.items():
        yield block, name, _Statistics(count, 100 * count / max(len(values), 1))


def _format_cell(statistics: _Statistics) -> str:
    count, percent, mean, sd = map(float, statistics)
    if math.isnan(count):
        return f"{format_number(mean, 1)} ({format_number(sd, 1)})"
    if math.isnan(percent):
        return format_number(count, 0)
    return f"{format_number(count, 0)} ({format_number(percent, 1)})"


def build_agreement_table(agreements: Mapping[str, GraderAgreement]) -> Table:
    """Build the table of inter-grader agreement, with one row per label."""
    data = pd.DataFrame({"label": name, **values.to_json()} for name, values in agreements.items())
    display = pd.DataFrame(
        {
            "Label": data["label"],
            "Graders": data["graders"],
            "Graded by all": data["subjects"],
            "Fleiss' κ": data["kappa"].map(format_number),
            "All agree, %": [format_number(percent, 1) for percent in data["percent_agreement"]],
            "Pairs agree, %": [format_number(percent, 1) for percent in data["percent_pairwise"]],
        }
    )
    return Table("agreement", "Agreement between graders", data, display)


def describe_flow(flow: pd.DataFrame, *, has_patient_ids: bool) -> str:
    """Return a sentence with the counts before and after all exclusions of the FLOW table."""
    first_row, last_row = flow.iloc[0], flow.iloc[-1]
    summary = f"{last_row['images']:,} of {first_row['images']:,} images are usable"
    if has_patient_ids:
        summary += f", from {last_row['eyes']:,} eyes of {last_row['patients']:,} patients"
    return f"{summary}."


def describe_audit_methods(config: AuditConfig) -> str:
    """Return the paragraph of the methods section that describes the audit."""
    conflict_action = "kept" if config.conflicts == "keep" else "excluded"
    return (
        "Every image was decoded in full, and unreadable, truncated and blank images were "
        "excluded. Duplicates were detected by identical pixels, or by a correlation of at least "
        f"{config.similarity:g} between band-pass-filtered 64 × 64 thumbnails of the retina. "
        "Patients who shared an image were assigned to the same split. Duplicates and exams with "
        f"conflicting labels were {conflict_action}."
    )
