"""The change in features and in predicted stage between two visits of the same eyes."""

import numpy as np
import pandas as pd
from scipy.stats import wilcoxon
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score

from fundusflow.stats.association import (
    add_bonferroni_columns,
    compute_rank_sum_test,
    has_variation,
)
from fundusflow.stats.bootstrap import bootstrap_mean, compute_percentile_interval
from fundusflow.stats.classifiers import fit_predict_multinomial, standardise_features


def compare_visits(
    first_visit: pd.DataFrame,
    second_visit: pd.DataFrame,
    patient_ids: pd.Series,
    resample_count: int,
    seed: int,
) -> pd.DataFrame:
    """Return one test per feature, from two tables with one row per eye.

    `p_published` is the rank-sum test, which ignores the pairing. `p` is the signed-rank test of
    each patient's mean difference. `change` is the mean of those, in SDs of the first visit.
    """
    rows = []
    for name in first_visit:
        is_paired = first_visit[name].notna() & second_visit[name].notna()
        first_values, second_values = first_visit[name][is_paired], second_visit[name][is_paired]
        changes = (second_values - first_values).groupby(patient_ids[is_paired]).mean()
        row = {"feature": name, "eyes": is_paired.sum(), "patients": len(changes), "reason": ""}
        if not has_variation(np.r_[first_values, second_values]):
            row["reason"] = "constant" if is_paired.any() else "no eye has both values"
        else:
            _, row["p_published"] = compute_rank_sum_test(
                first_values.to_numpy(), second_values.to_numpy()
            )
            row["p"] = wilcoxon(changes, correction=True).pvalue if changes.any() else 1.0
            first_sd = first_values.std() if has_variation(first_values.to_numpy()) else np.nan
            changes = changes / first_sd
            row["change"] = changes.mean()
            replicates = bootstrap_mean(changes, resample_count, seed)
            row["low"], row["high"] = compute_percentile_interval(replicates)
        rows.append(row)
    columns = ["feature", "eyes", "patients", "change", "low", "high", "p_published", "p", "reason"]
    return add_bonferroni_columns(pd.DataFrame(rows).reindex(columns=columns))


def summarise_stage_change(
    first_probabilities: np.ndarray,
    second_probabilities: np.ndarray,
    patient_ids: pd.Series,
    resample_count: int,
    seed: int,
) -> pd.DataFrame:
    """Return the mean predicted stage, counted from 1, at two visits, and its change.

    The probabilities have shape (eye_count, class_count). The published CI resamples eyes, and the
    other resamples patients. The expected stage weights each stage by its probability, so it
    changes before the most probable stage does.
    """
    first_stages = first_probabilities.argmax(axis=1) + 1
    second_stages = second_probabilities.argmax(axis=1) + 1
    class_indices = np.arange(first_probabilities.shape[1])
    measures = {
        "first": first_stages,
        "second": second_stages,
        "change": second_stages - first_stages,
        "expected": (second_probabilities - first_probabilities) @ class_indices,
    }
    rows = []
    for measure, stages in measures.items():
        values = pd.Series(stages, dtype=float)
        eye_limits, patient_limits = (
            compute_percentile_interval(bootstrap_mean(values, resample_count, seed, cluster_ids))
            for cluster_ids in (None, patient_ids)
        )
        rows.append((measure, values.mean(), *eye_limits, *patient_limits))
    columns = ["measure", "mean", "low_published", "high_published", "low", "high"]
    return pd.DataFrame(rows, columns=columns)


def score_stage_regression(
    features: np.ndarray, stages: np.ndarray, folds: np.ndarray
) -> pd.DataFrame:
    """Return each fold's `train` and `test` R² for least squares of `stages` on all features."""
    rows = []
    for fold in np.unique(folds):
        is_test = folds == fold
        x_train, x_test = standardise_features(features[~is_test], features[is_test])
        y_train, y_test = stages[~is_test], stages[is_test]
        model = LinearRegression().fit(x_train, y_train)
        rows.append(
            [
                r2_score(y, model.predict(x)) if has_variation(y * 1.0) else np.nan
                for x, y in ((x_train, y_train), (x_test, y_test))
            ]
        )
    return pd.DataFrame(rows, columns=["train", "test"])


def score_visit_classifier(
    first_visit: np.ndarray, second_visit: np.ndarray, eye_folds: np.ndarray
) -> pd.DataFrame:
    """Return each fold's `train` and `test` accuracy in classifying a visit as first or second.

    `first_visit` and `second_visit` have shape (eye_count, feature_count).
    """
    features, folds = np.r_[first_visit, second_visit], np.tile(eye_folds, 2)
    y_true = np.repeat([0, 1], len(first_visit))
    rows = []
    for fold in np.unique(folds):
        is_test = folds == fold
        [logits] = fit_predict_multinomial(features[~is_test], y_true[None, ~is_test], features, 2)
        is_correct = logits.argmax(axis=1) == y_true
        rows.append((is_correct[~is_test].mean(), is_correct[is_test].mean()))
    return pd.DataFrame(rows, columns=["train", "test"])
