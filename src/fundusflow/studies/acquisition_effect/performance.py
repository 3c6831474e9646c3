"""Each model's metrics and calibration at each level, and the differences between models.

A `scores` table is from `load_scores`. All statistics share one set of `bootstrap_weights`, so
their replicates are paired.
"""

from itertools import combinations

import numpy as np
import pandas as pd

from fundusflow.core.tables import ALL_LEVELS
from fundusflow.stats.accuracy import ALPHA, expand_confidence_level
from fundusflow.stats.bootstrap import (
    compute_mean_replicates,
    compute_percentile_interval,
    summarise_replicates,
)
from fundusflow.stats.calibration import (
    compute_brier_scores,
    compute_calibration_error,
    compute_log_losses,
    compute_reliability_bins,
    fit_temperature,
)
from fundusflow.stats.metrics import (
    METRICS,
    compute_class_replicates,
    compute_confusion_matrix,
    compute_macro_replicates,
    summarise_metrics,
)
from fundusflow.studies.acquisition_effect.design import iterate_levels
from fundusflow.studies.base import ResultTables, StudyResults

CLASS_METRICS = ("precision", "recall", "specificity", "f1", "auc")
COMPARED_METRICS = ("accuracy", "f1", "auc")
SCALINGS = ("none", "single", "by_level")
NETWORK_KEYS = ["fold", "seed"]

LevelReplicates = dict[str, np.ndarray]  # by level, of shape (resample_count + 1, metric_count)


def add_metrics(
    results: StudyResults,
    test_scores: pd.DataFrame,
    bootstrap_weights: pd.DataFrame,
    classes: list[str],
    **keys: object,
) -> LevelReplicates:
    """Add one model's `metrics`, `class_metrics` and `confusion`, and return the replicates."""
    replicates = {}
    class_pairs = pd.MultiIndex.from_product([classes, classes], names=["truth", "predicted"])
    for level, rows in iterate_levels(test_scores):
        class_replicates = compute_class_replicates(rows, bootstrap_weights)
        replicates[level] = compute_macro_replicates(class_replicates)
        image_counts = class_replicates["support"][0].round().astype(int)
        class_metrics = pd.concat(
            pd.DataFrame(
                {
                    "grade": classes,
                    "images": image_counts,
                    "metric": metric,
                    **summarise_replicates(class_replicates[metric]),
                }
            )
            for metric in CLASS_METRICS
        )
        metrics = summarise_metrics(replicates[level], rows["patient"].nunique())
        confusion_counts = compute_confusion_matrix(rows).ravel()
        tables = {
            "metrics": metrics.assign(images=image_counts.sum()),
            "class_metrics": class_metrics[class_metrics["images"] > 0],
            "confusion": class_pairs.to_frame(index=False).assign(images=confusion_counts),
        }
        results.add_tables(tables, **keys, level=level)
    return replicates


def compare_arms(
    arm_replicates: dict[str, LevelReplicates], test_scores: pd.DataFrame
) -> ResultTables:
    """Return the table `arms` of paired differences between arms, unless there is only one arm.

    It has rows for each level, for all levels, and for the first level minus the last.
    """
    arm_pairs, tables = list(combinations(arm_replicates, 2)), []
    patient_counts = {
        level: rows["patient"].nunique() for level, rows in iterate_levels(test_scores)
    }
    first_level, *_, last_level, _ = patient_counts
    level_contrast = f"{first_level} − {last_level}"
    patient_counts[level_contrast] = min(patient_counts[first_level], patient_counts[last_level])
    for first_arm, second_arm in arm_pairs:
        differences = {
            level: replicates - arm_replicates[second_arm][level]
            for level, replicates in arm_replicates[first_arm].items()
        }
        differences[level_contrast] = differences[first_level] - differences[last_level]
        for level, replicates in differences.items():
            table = pd.DataFrame(
                {"first": first_arm, "second": second_arm, "level": level, "metric": METRICS}
            )
            table = table.assign(patients=patient_counts[level], estimate=replicates[0])
            for prefix, alpha in (("", ALPHA), ("family_", ALPHA / len(arm_pairs))):
                confidence_level = float(expand_confidence_level(1 - alpha, patient_counts[level]))
                limits = compute_percentile_interval(replicates[1:], confidence_level)
                table[f"{prefix}low"], table[f"{prefix}high"] = limits
            tables.append(table[table["metric"].isin(COMPARED_METRICS)])
    return {"arms": pd.concat(tables)} if tables else {}


def compute_transfer_matrix(
    test_scores: pd.DataFrame, bootstrap_weights: pd.DataFrame, levels: list[str]
) -> pd.DataFrame:
    """Return one arm's accuracy in percent, with one row per training level and test level."""
    cells = []
    for train_level in [*levels, ALL_LEVELS]:
        model_scores = test_scores[test_scores["trained_on"] == train_level]
        for test_level, rows in model_scores.groupby("level", observed=True):
            replicates = 100 * compute_mean_replicates(
                rows["correct"], rows["patient"], bootstrap_weights
            )
            cells.append(
                {
                    "train_level": train_level,
                    "test_level": test_level,
                    **summarise_replicates(replicates),
                }
            )
    return pd.DataFrame(cells)


def fit_temperatures(scores: pd.DataFrame, *, has_level_models: bool) -> pd.DataFrame:
    """Fit the temperatures of each fold, seed and level to that network's validation patients.

    A level that cannot be fitted takes the `single` temperature of all levels, which in turn falls
    back to 1. With `has_level_models`, no network spans the levels, so `single` is always 1.
    """
    fits = []
    for (fold, seed), network_scores in scores.groupby(NETWORK_KEYS):
        validation_scores = network_scores[network_scores["split"] == "validation"]
        single_temperature = (
            np.nan if has_level_models else _fit_score_temperature(validation_scores)
        )
        for level in network_scores["level"].drop_duplicates().sort_values():
            rows = validation_scores[validation_scores["level"] == level]
            fits.append(
                (fold, seed, level, len(rows), single_temperature, _fit_score_temperature(rows))
            )
    table = pd.DataFrame(fits, columns=[*NETWORK_KEYS, "level", "images", "single", "by_level"])
    single_temperatures = table["single"].fillna(1.0)
    return table.assign(
        single=single_temperatures,
        by_level=table["by_level"].fillna(single_temperatures),
        fitted=table["by_level"].notna(),
    )


def _fit_score_temperature(scores: pd.DataFrame) -> float:
    if scores.empty:
        return np.nan
    return fit_temperature(np.stack(scores["logits"]), scores["truth"].to_numpy(), default=np.nan)


def evaluate_temperature_scaling(
    scores: pd.DataFrame, bootstrap_weights: pd.DataFrame, *, has_level_models: bool
) -> ResultTables:
    """Return one model's `temperatures`, and its `confidence` and `reliability` on test images."""
    temperatures = fit_temperatures(scores, has_level_models=has_level_models)
    scalings = [name for name in SCALINGS if not (has_level_models and name == "single")]
    if (temperatures["by_level"] == 1).all():
        scalings = ["none"]
    # Each scaling has a column of that name with its temperatures.
    test_scores = scores[scores["split"] == "test"].merge(temperatures, on=[*NETWORK_KEYS, "level"])
    level_dtype = scores["level"].dtype
    test_scores = test_scores.assign(none=1.0, level=test_scores["level"].astype(level_dtype))
    summaries, reliability_tables = [], []
    for level, rows in iterate_levels(test_scores):
        logits, labels, loss_replicates = np.stack(rows["logits"]), rows["truth"].to_numpy(), {}
        for scaling in scalings:
            scaled_logits = logits / rows[[scaling]].to_numpy()
            bins = compute_reliability_bins(scaled_logits, labels)
            losses = compute_log_losses(scaled_logits, labels)
            loss_replicates[scaling] = compute_mean_replicates(
                losses, rows["patient"], bootstrap_weights
            )
            mixes_temperatures = level == ALL_LEVELS and scaling == "by_level"
            summary: dict[str, object] = {
                "level": level,
                "scaling": scaling,
                "ece": compute_calibration_error(bins),
                "temperature": np.nan if mixes_temperatures else rows[scaling].median(),
                "brier": compute_brier_scores(scaled_logits, labels).mean(),
                "log_loss": loss_replicates[scaling][0],
            }
            for reference in list(loss_replicates)[:-1]:
                change = summarise_replicates(loss_replicates[scaling] - loss_replicates[reference])
                summary |= {f"from_{reference}_{name}": value for name, value in change.items()}
            summaries.append(summary)
            reliability_tables.append(bins.assign(level=level, scaling=scaling))
    return {
        "confidence": pd.DataFrame(summaries),
        "reliability": pd.concat(reliability_tables),
        "temperatures": temperatures,
    }
