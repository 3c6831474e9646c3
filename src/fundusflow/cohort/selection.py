"""Select a study's images from a cohort, and reduce them to units without private columns."""

from collections.abc import Sequence

import pandas as pd

from fundusflow.cohort.eligibility import apply_conditions
from fundusflow.cohort.flow import exclude_images
from fundusflow.cohort.grouping import get_sheet_column
from fundusflow.config.labels import Eligibility
from fundusflow.core.errors import UserError
from fundusflow.core.tables import UNITS, select_included_images

# The end of a sentence whose subject is a cohort.
TIMED_EXAM_REQUIREMENT = (
    "needs graded angiograms with the time since injection; see that cohort's timestamps.csv."
)


def select_eligible_images(
    images: pd.DataFrame, eligibility: Eligibility, label_names: Sequence[str]
) -> pd.DataFrame:
    """Return the cohort's included images, with a reason on the ineligible and unlabelled ones."""
    return exclude_unlabelled_images(apply_eligibility(images, eligibility), label_names)


def apply_eligibility(images: pd.DataFrame, eligibility: Eligibility) -> pd.DataFrame:
    """Return the cohort's included images, with a reason on those that fail `eligibility`.

    `images` must be the whole cohort, so that a patient's first visit counts as first even if its
    images were excluded.
    """
    return apply_conditions(images, eligibility)[images["excluded"] == ""]


def exclude_unlabelled_images(images: pd.DataFrame, label_names: Sequence[str]) -> pd.DataFrame:
    """Exclude the images that have none of the labels in `label_names`."""
    is_unlabelled = images[[f"label.{name}" for name in label_names]].isna().all(axis=1)
    return exclude_images(images, is_unlabelled, "no grade")


def propagate_exam_grades(images: pd.DataFrame, label_names: Sequence[str]) -> pd.DataFrame:
    """Give every frame of an exam the grade that any of its included frames has.

    Raises UserError if an exam's frames have different grades.
    """
    for name in label_names:
        column = f"label.{name}"
        exam_grades = images[column].where(images["excluded"] == "").groupby(images["exam"])
        if conflict_count := (exam_grades.nunique() > 1).sum():
            raise UserError(
                f"the study grades whole exams, but the frames of {conflict_count} differ in "
                f"'{name}'. If they are of both eyes or of several visits, name the cohort's "
                "`columns.eye` or `columns.visit`."
            )
        images = images.assign(**{column: exam_grades.transform("first")})
    return images


def apply_timestamps(images: pd.DataFrame, timestamps: pd.DataFrame) -> pd.DataFrame:
    """Add `seconds` from the TIMESTAMPS table, and exclude the images without a valid time."""
    times = timestamps.set_index("image").reindex(images["image"]).set_axis(images.index)
    reasons = times["excluded"].fillna("no valid time")
    return exclude_images(images.assign(seconds=times["seconds"]), reasons != "", reasons)


def check_images_remain(images: pd.DataFrame, hint: str = "") -> None:
    """Raise UserError, with the count of each reason and then `hint`, if all are excluded."""
    if select_included_images(images).empty:
        reason_counts = images["excluded"].value_counts().items()
        reasons = "; ".join(f"{reason}: {count}" for reason, count in reason_counts)
        raise UserError(f"the study has no images left ({reasons}). {hint}".strip())


def build_units(
    images: pd.DataFrame, label_names: Sequence[str], sheet_columns: Sequence[str]
) -> pd.DataFrame:
    """Return the UNITS table of the included images, with these labels and `sheet.` columns.

    Rows are sorted by `image_id`, a content hash, so that their order reveals nothing.
    """
    images = select_included_images(images).sort_values("image_id", ignore_index=True)
    units = images[[*UNITS.names, "orientation", *(f"label.{name}" for name in label_names)]]
    cells = {f"sheet.{name}": get_sheet_column(images, name) for name in sheet_columns}
    return units.assign(**cells)
