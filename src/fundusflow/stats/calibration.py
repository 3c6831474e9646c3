"""From a network's logits to calibrated probabilities, a grade and a referral decision.

Temperature scaling divides logits by one scalar, which changes confidence but no prediction
(Guo et al., ICML 2017). `logits` have shape (example_count, class_count) throughout, and `y_true`
holds class indices. Every `fit_*` function expects validation examples.
"""

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from fundusflow.config.training import Calibration, DecisionRule
from fundusflow.core.records import Record

MIN_EXAMPLES = 10
TEMPERATURE_BOUNDS = (0.05, 50.0)
RELIABILITY_BIN_COUNT = 10
# A temperature below 1 needs this many errors: a few easy validation patients would otherwise push
# every probability towards 0 or 1.
MIN_ERRORS_TO_SHARPEN = 10
MAX_STRETCH = 1.5  # a model that needs more is too inaccurate for more extreme grades to help


class GradeStretch(Record):
    """The transform `centre + stretch * (grade - centre)` of expected grades."""

    centre: float = 0.0
    stretch: float = 1.0


IDENTITY_STRETCH = GradeStretch()


def fit_temperature(logits: np.ndarray, y_true: np.ndarray, default: float = 1.0) -> float:
    """Return the divisor of `logits` that minimises the log loss.

    Returns `default` for under MIN_EXAMPLES examples, or if none is misclassified, since the
    optimum would then be a temperature near zero.
    """
    if len(y_true) < MIN_EXAMPLES or (logits.argmax(axis=1) == y_true).all():
        return default

    def compute_loss(log_temperature: float) -> float:
        return float(compute_log_losses(logits / np.exp(log_temperature), y_true).mean())

    optimum = minimize_scalar(compute_loss, bounds=np.log(TEMPERATURE_BOUNDS), method="bounded")
    return float(np.exp(optimum.x))


def fit_calibration(
    logits: np.ndarray, y_true: np.ndarray, class_weights: np.ndarray
) -> Calibration:
    """Undo the prior shift that training with `class_weights` causes, then fit a temperature."""
    offsets = -np.log(class_weights)
    temperature = fit_temperature(logits + offsets, y_true) if len(y_true) else 1.0
    if ((logits + offsets).argmax(axis=1) != y_true).sum() < MIN_ERRORS_TO_SHARPEN:
        temperature = max(temperature, 1.0)
    return Calibration(offsets=offsets.tolist(), temperature=temperature)


def apply_calibration(logits: np.ndarray, calibration: Calibration | None) -> np.ndarray:
    """Return the calibrated `logits`, or `logits` itself if `calibration` is None."""
    if calibration is None or not len(logits):
        return logits
    return np.asarray((logits + calibration.offsets) / calibration.temperature)


def compute_log_losses(logits: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    """Return each example's negative log-likelihood, in nats."""
    return np.asarray(-log_softmax(logits, axis=1)[np.arange(len(y_true)), y_true])


def compute_brier_scores(logits: np.ndarray, y_true: np.ndarray) -> np.ndarray:
    """Return each example's squared error summed over the classes, from 0 to 2."""
    errors = softmax(logits, axis=1) - np.eye(logits.shape[1])[y_true]
    return np.asarray((errors**2).sum(axis=1))


def compute_reliability_bins(logits: np.ndarray, y_true: np.ndarray) -> pd.DataFrame:
    """Return `confidence`, `accuracy` and `count` in each non-empty bin of the top probability."""
    confidence = softmax(logits, axis=1).max(axis=1)
    examples = pd.DataFrame({"confidence": confidence, "accuracy": logits.argmax(axis=1) == y_true})
    bin_index = (confidence * RELIABILITY_BIN_COUNT).astype(int)
    bins = examples.groupby(np.minimum(bin_index, RELIABILITY_BIN_COUNT - 1))
    return bins.mean().assign(count=bins.size()).reset_index(drop=True)


def compute_calibration_error(reliability_bins: pd.DataFrame) -> float:
    """Return the expected calibration error of a table from `compute_reliability_bins`."""
    errors = abs(reliability_bins["accuracy"] - reliability_bins["confidence"])
    return float(np.average(errors, weights=reliability_bins["count"]))


def compute_expected_grades(logits: np.ndarray) -> np.ndarray:
    """Return each example's probability-weighted mean class index."""
    return np.asarray(softmax(logits, axis=1) @ np.arange(logits.shape[1]))


def fit_grade_stretch(logits: np.ndarray, y_true: np.ndarray) -> GradeStretch:
    """Fit the stretch that gives expected grades the standard deviation of `y_true`.

    Expected grades shrink towards the mean, and so miss both healthy and severely diseased eyes.
    Quadratic kappa, 2 cov / (var + var + bias²), is greatest where the two variances are equal.
    """
    if len(y_true) < MIN_EXAMPLES or not (expected_sd := compute_expected_grades(logits).std()):
        return IDENTITY_STRETCH
    stretch = np.clip(y_true.std() / expected_sd, 1, MAX_STRETCH)
    return GradeStretch(centre=float(y_true.mean()), stretch=float(stretch))


def predict_classes(
    logits: np.ndarray,
    decision_rule: DecisionRule,
    grade_stretch: GradeStretch | pd.DataFrame = IDENTITY_STRETCH,
) -> np.ndarray:
    """Return each example's class index under `decision_rule`.

    `likeliest` is the argmax, `expected` rounds the expected grade, and `stretched` applies
    `grade_stretch` before rounding. A data frame gives a `centre` and a `stretch` per example.
    """
    if not len(logits):
        return np.empty(0, int)
    if decision_rule == "likeliest":
        return np.asarray(logits.argmax(axis=1))
    grades = compute_expected_grades(logits)
    if decision_rule == "stretched":
        centre, stretch = np.asarray(grade_stretch.centre), np.asarray(grade_stretch.stretch)
        grades = (centre + stretch * (grades - centre)).clip(0, logits.shape[1] - 1)
    return np.asarray(np.rint(grades), int)


def average_exam_logits(logits: np.ndarray, exam_ids: np.ndarray) -> np.ndarray:
    """Replace each photographic field's logits with the mean over the fields of its exam."""
    return np.asarray(pd.DataFrame(logits).groupby(exam_ids).transform("mean"))


def compute_disease_scores(logits: np.ndarray, lowest_positive: int) -> np.ndarray:
    """Return each example's probability of the class `lowest_positive` or a higher one."""
    return np.asarray(softmax(logits, axis=1)[:, lowest_positive:].sum(axis=1))


def find_threshold_at_sensitivity(
    scores: np.ndarray, patient_ids: np.ndarray, sensitivity: float
) -> float:
    """Return a threshold that new positive images should reach at the rate `sensitivity`.

    `scores` are of the positive images of n patients, and each patient has equal weight. A fraction
    (n + 1)/n × `sensitivity` must reach the threshold, since the plain quantile of a small sample
    is too high. With too few patients for that, the threshold is at most 1 - `sensitivity`.
    """
    if not len(scores):
        return float("nan")
    _, patient_index, image_counts = np.unique(patient_ids, return_inverse=True, return_counts=True)
    order = np.argsort(-scores)
    cumulative_weights = np.cumsum(1 / image_counts[patient_index][order])
    is_sufficient = cumulative_weights >= sensitivity * (len(image_counts) + 1) - 1e-9
    if not is_sufficient.any():
        return float(min(scores.min(), 1 - sensitivity))
    return float(scores[order][is_sufficient][0])
