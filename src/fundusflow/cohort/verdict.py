"""The audit's verdict on a whole cohort: its warnings, and whether the run may continue.

One warning is for a shortcut: a label that the image size or the camera predicts.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from fundusflow.cohort.audit import AUDIT_EXCLUSIONS, FILE_PROBLEMS
from fundusflow.core.tables import select_included_images

TOLERATED_INVALID_FILE_COUNT = 3  # this many never stop a run, however small the cohort
MAX_DISTINCT_SIZES = 20  # with more, sizes are binned by area
MAX_SIZE_BINS = 8
SHORTCUT_ALPHA = 0.01
MIN_ACCURACY_GAIN = 0.1  # in balanced accuracy, over chance
MIN_CLASS_SIZE = 3
NO_PATIENT_IDS_WARNING = (
    "There are no patient IDs, so each file counts as a patient, and only duplicates are held in "
    "one split. If others share a patient, accuracy is overstated and intervals are too narrow."
)
NO_SIDES_WARNING = (
    "No eye is given, so each patient counts as one eye, and grades within an exam were not "
    "checked against each other."
)


@dataclass(frozen=True)
class Shortcut:
    """A label that can be predicted without the retina."""

    label_name: str
    predictor: str  # "image size" or "camera"
    balanced_accuracy: float
    chance_accuracy: float


def find_rejection_reason(images: pd.DataFrame, max_invalid_fraction: float) -> str:
    """Return why the cohort cannot be used, or "" if it can."""
    reason_counts = images["excluded"].value_counts()
    invalid_counts = reason_counts[reason_counts.index.isin(FILE_PROBLEMS)]
    invalid_count = invalid_counts.sum()
    eligible_count = int(images["excluded"].isin(["", *AUDIT_EXCLUSIONS]).sum())
    if "" not in reason_counts:
        return f"No image is usable ({_format_counts(reason_counts)})."
    tolerated_count = TOLERATED_INVALID_FILE_COUNT if max_invalid_fraction else 0
    if invalid_count > max(max_invalid_fraction * eligible_count, tolerated_count):
        return (
            f"{invalid_count:,} of {eligible_count:,} images "
            f"({invalid_count / eligible_count:.0%}) are bad: {_format_counts(invalid_counts)}. "
            f"The limit is {100 * max_invalid_fraction:g}%. Copy or export them again, or raise "
            "`audit.max_bad_share` to continue without them."
        )
    return ""


def _format_counts(reason_counts: pd.Series) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in reason_counts.items())


def list_cohort_warnings(images: pd.DataFrame, label_names: Iterable[str]) -> list[tuple[str, str]]:
    """Return each cohort-level problem's name, with a message that has no private data."""
    images, warnings = select_included_images(images), []
    if (images["patient_id"] == "").any():
        warnings.append(("no patient IDs", NO_PATIENT_IDS_WARNING))
    elif len(images) > images["patient"].nunique() and (images["side"] == "").all():
        warnings.append(("no eye given", NO_SIDES_WARNING))
    for shortcut in find_shortcuts(images, label_names):
        message = (
            f"The label '{shortcut.label_name}' can be told from the {shortcut.predictor} alone "
            f"(balanced accuracy {shortcut.balanced_accuracy:.0%}, against "
            f"{shortcut.chance_accuracy:.0%} by chance). A model may learn how the images were "
            "taken in place of the disease."
        )
        warnings.append((f"label follows {shortcut.predictor}", message))
    return warnings


def find_shortcuts(images: pd.DataFrame, label_names: Iterable[str]) -> list[Shortcut]:
    """Return each label that the image size or the camera predicts significantly above chance.

    One image represents each split group, so that the test's observations are independent.
    """
    shortcuts = []
    for name in label_names:
        graded_images = images.dropna(subset=f"label.{name}")
        sample = graded_images.sort_values("image_id").drop_duplicates("group")
        predictors = {"image size": _categorize_sizes(sample), "camera": sample["camera"]}
        for predictor, values in predictors.items():
            counts = pd.crosstab(values, sample[f"label.{name}"]).to_numpy(float)
            counts = counts[:, counts.sum(axis=0) >= MIN_CLASS_SIZE]
            counts = counts[counts.any(axis=1)]
            if min(counts.shape) < 2:
                continue
            accuracy, chance_accuracy = _compute_balanced_accuracy(counts), 1 / counts.shape[1]
            if (
                accuracy >= chance_accuracy + MIN_ACCURACY_GAIN
                and _compute_chi_squared_p_value(counts) < SHORTCUT_ALPHA
            ):
                shortcuts.append(Shortcut(name, predictor, accuracy, chance_accuracy))
    return shortcuts


def _categorize_sizes(images: pd.DataFrame) -> pd.Series:
    """Return each exact size or, if the images were cropped individually, a bin of areas."""
    sizes = images["width"] * 2**20 + images["height"]
    if sizes.nunique() <= min(MAX_DISTINCT_SIZES, max(2, len(sizes) // 4)):
        return sizes
    bin_count = min(MAX_SIZE_BINS, max(2, len(sizes) // 10))
    return np.ceil((images["width"] * images["height"]).rank(pct=True) * bin_count)


def _compute_balanced_accuracy(counts: np.ndarray) -> float:
    """Return the leave-one-out balanced accuracy of predicting a count's column from its row."""
    class_totals = counts.sum(axis=0)
    recalls = []
    for column, class_total in enumerate(class_totals):
        likelihoods = (counts[:, column] - 1) / (class_total - 1)
        best_other_likelihoods = np.delete(counts / class_totals, column, axis=1).max(axis=1)
        recalls.append(counts[likelihoods > best_other_likelihoods, column].sum() / class_total)
    return float(np.mean(recalls))


def _compute_chi_squared_p_value(counts: np.ndarray) -> float:
    """Run Pearson's test of independence. Importing scipy.stats would cost more than the audit."""
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    degrees_of_freedom = (counts.shape[0] - 1) * (counts.shape[1] - 1)
    return float(chdtrc(degrees_of_freedom, ((counts - expected) ** 2 / expected).sum()))
