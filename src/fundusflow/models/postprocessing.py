"""What follows a network's logits: its grades, out-of-distribution detection and model selection.

Whatever is fitted or selected here sees no test patient. This module does not import torch.
"""

from typing import Literal

import numpy as np
import pandas as pd

from fundusflow.cohort.scales import find_lowest_positive_class
from fundusflow.config.labels import Label
from fundusflow.config.training import GradingConfig, ModelSelection
from fundusflow.core.tables import (
    ALL_LEVELS,
    BOOLEAN,
    INTEGER,
    NUMBER,
    PREDICTIONS,
    REFIT_FOLD,
    TEXT,
    TableSchema,
)
from fundusflow.models.metadata import (
    ModelKey,
    OodStatistics,
    OperatingPoint,
    Postprocessing,
)
from fundusflow.stats.calibration import (
    IDENTITY_STRETCH,
    GradeStretch,
    apply_calibration,
    compute_disease_scores,
    find_threshold_at_sensitivity,
    fit_calibration,
    fit_grade_stretch,
    predict_classes,
)
from fundusflow.stats.metrics import compute_classification_metrics

OOD_SAMPLE_SIZE = 64  # training images; only each channel's mean and deviation are estimated
# In root-mean-square standard deviations. Photographs from other fundus cameras lie near 1.5.
MIN_OOD_LIMIT = 2.3
MIN_CHROMA = 4  # grey levels between a pixel's strongest and weakest channel

NO_POSTPROCESSING = Postprocessing(calibration=None, decision="likeliest", operating_point=None)

# One row per model and epoch. `kept` marks the epoch whose weights were saved.
HISTORY = TableSchema(
    {"epoch": INTEGER, "train_loss": NUMBER},
    optional={
        "validation_loss": NUMBER,  # these two where there are validation patients
        "validation_accuracy": NUMBER,
        "kept": BOOLEAN,
        **dict.fromkeys(("arm", "task", "trained_on"), TEXT),
        **dict.fromkeys(("fold", "seed"), INTEGER),
        "phase": TEXT,  # for a model of exams
    },
)


def compute_class_weights(labels: np.ndarray, balance: float, class_count: int = 0) -> np.ndarray:
    """Return each class's count to the power of -`balance`, scaled to a mean of 1 on `labels`."""
    class_weights = np.maximum(np.bincount(labels, minlength=class_count), 1.0) ** -balance
    return np.asarray(class_weights / class_weights[labels].mean())


def fit_postprocessing(
    assignments: pd.DataFrame,
    logits: np.ndarray,
    label: Label,
    balance: float,
    config: GradingConfig | None,
) -> Postprocessing:
    """Fit the calibration, the decision rule and the referral threshold on the validation rows.

    `logits` has one row per validation or test row of `assignments`. A `config` of None fits
    nothing.
    """
    if config is None:
        return NO_POSTPROCESSING
    class_count, is_training = len(label.classes), assignments["split"] == "train"
    is_validation = (assignments["split"][~is_training] == "validation").to_numpy()
    validation_rows = assignments[~is_training][is_validation]
    logits = logits.reshape(-1, class_count)[is_validation]
    y_true = validation_rows["truth"].to_numpy(int)

    calibration = None
    if config.calibrate:
        training_labels = assignments["truth"][is_training].to_numpy(int)
        class_weights = compute_class_weights(training_labels, balance, class_count)
        calibration = fit_calibration(logits, y_true, class_weights)
        logits = apply_calibration(logits, calibration)
    decision = config.decision if label.is_severity_scale else "likeliest"
    stretch = fit_grade_stretch(logits, y_true) if decision == "stretched" else IDENTITY_STRETCH

    operating_point = None
    lowest_positive = find_lowest_positive_class(label, config.refer_from)
    if lowest_positive is not None and (is_positive := y_true >= lowest_positive).any():
        scores = compute_disease_scores(logits, lowest_positive)[is_positive]
        patient_ids = validation_rows["patient"].to_numpy()[is_positive]
        operating_point = OperatingPoint(
            lowest_positive=lowest_positive,
            sensitivity=config.sensitivity,
            threshold=find_threshold_at_sensitivity(scores, patient_ids, config.sensitivity),
        )
    return Postprocessing(
        calibration=calibration, decision=decision, operating_point=operating_point, **vars(stretch)
    )


def calibrate_logits(logits: np.ndarray, postprocessing: Postprocessing) -> np.ndarray:
    """Apply a model's calibration, if it has one, to its raw `logits`."""
    return apply_calibration(logits, postprocessing.calibration)


def predict_postprocessed_classes(logits: np.ndarray, postprocessing: Postprocessing) -> np.ndarray:
    """Return the class index for each row of calibrated `logits`, by the model's decision rule."""
    stretch = GradeStretch(**_get_stretch_parameters(postprocessing))
    return predict_classes(logits, postprocessing.decision, stretch)


def build_prediction_rows(
    assignments: pd.DataFrame,
    logits: np.ndarray,
    cohort: str,
    arm: str,
    seed: int,
    postprocessing: Postprocessing = NO_POSTPROCESSING,
    unit: Literal["image", "exam"] = "image",
) -> pd.DataFrame:
    """Return one model's PREDICTIONS rows.

    `assignments` has one row per `unit`, and calibrated `logits` one for each that is not in the
    training split. Exams have no `predicted` column, since theirs is the most probable class.
    """
    rows = assignments[assignments["split"] != "train"]
    rows = rows.assign(unit=unit, unit_id=rows["exam" if unit == "exam" else "image_id"])
    rows = rows.assign(cohort=cohort, arm=arm, seed=seed, logits=list(logits))[PREDICTIONS.names]
    if unit == "exam":
        return rows
    class_indices = predict_postprocessed_classes(logits, postprocessing)
    return rows.assign(predicted=class_indices, **_get_stretch_parameters(postprocessing))


def fit_ood_statistics(pixels: np.ndarray, activations: np.ndarray) -> OodStatistics:
    """Summarise a sample of training images, from their pixels and middle-layer `activations`."""
    mean, std = activations.mean(axis=0), activations.std(axis=0)
    # A channel that barely varied in training must not decide alone.
    std = np.maximum(std, 0.5 * np.median(std) + 1e-6)
    statistics = OodStatistics(
        mean=mean.tolist(),
        std=std.tolist(),
        limit=MIN_OOD_LIMIT,
        colour=sorted(set(_detect_colour(pixels).tolist())),
    )
    # A small sample underestimates the deviation; this is the ratio for a new normal observation.
    sample_size = len(activations)
    correction = np.sqrt((sample_size + 1) / max(sample_size - 3, 1))
    max_distance = _compute_distances(activations, statistics).max()
    return statistics.replace(limit=float(correction * max(MIN_OOD_LIMIT, max_distance)))


def detect_out_of_distribution(
    pixels: np.ndarray, activations: np.ndarray, statistics: OodStatistics
) -> np.ndarray:
    """Return, for each image, the reason why it must get no grade, or "".

    A model gives a confident grade to any input. Two checks reject what it should not grade: colour
    against grey, and the distance of the mean `activations` from those of the training images.
    """
    is_colour = _detect_colour(pixels)
    is_other_mode = ~np.isin(is_colour, statistics.colour)
    is_outlier = _compute_distances(activations, statistics) > statistics.limit
    return np.select(
        [is_other_mode & is_colour, is_other_mode, is_outlier],
        [
            "in colour, but the model was trained on grey images",
            "grey, but the model was trained on colour images",
            "unlike the training images",
        ],
        "",
    )


def select_best_model(
    history: pd.DataFrame, predictions: pd.DataFrame, selection: ModelSelection
) -> pd.Series:
    """Return the HISTORY row of the model to use as `models/final`.

    Models trained on all levels precede the others, and a control is chosen only if no other arm
    ran. The arm with the best mean validation score wins, or in a tie the default arm. Its refitted
    model is chosen, or else its best-scoring one.
    """
    models = history[history["kept"] & (history["task"] == selection.task)]
    if (is_pooled := models["trained_on"] == ALL_LEVELS).any():
        models = models[is_pooled]
    if selection.metric == "auc":
        models = models.assign(score=_compute_validation_aucs(models, predictions))
    else:  # there may be no validation patients
        models = models.assign(score=models.get("validation_accuracy", 0))
    sort_keys = {
        "is_candidate": ~models["arm"].isin(selection.control_arms),
        "arm_score": models.groupby("arm")["score"].transform("mean"),
        "is_default": models["arm"] == selection.default_arm,
        "is_refitted": models["fold"] == REFIT_FOLD,
        "score": models["score"],
    }
    ranking = models.assign(**sort_keys).sort_values([*sort_keys], ascending=False, kind="stable")
    return ranking.iloc[0]


def _compute_validation_aucs(models: pd.DataFrame, predictions: pd.DataFrame) -> list[float]:
    """Return each model's macro AUC on its validation rows, or NaN if it has none."""
    key_columns = list(ModelKey._fields)
    groups = dict(iter(predictions[predictions["split"] == "validation"].groupby(key_columns)))

    def compute_auc(rows: pd.DataFrame) -> float:
        metrics = compute_classification_metrics(rows, resample_count=0, seed=0)
        return float(metrics.set_index("metric")["estimate"]["auc"])

    keys = models[key_columns].itertuples(index=False, name=None)
    return [compute_auc(groups[key]) if key in groups else np.nan for key in keys]


def _get_stretch_parameters(postprocessing: Postprocessing) -> dict[str, float]:
    return postprocessing.model_dump(include={"centre", "stretch"}, exclude_none=True)


def _compute_distances(activations: np.ndarray, statistics: OodStatistics) -> np.ndarray:
    z_scores = (activations - statistics.mean) / statistics.std
    return np.asarray(np.sqrt(np.mean(z_scores**2, axis=1)))


def _detect_colour(pixels: np.ndarray) -> np.ndarray:
    return np.asarray(np.ptp(pixels[:, ::4, ::4], axis=3).mean(axis=(1, 2)) > MIN_CHROMA)
