"""Agreement of predicted grades with the reference standard.

This covers kappa statistics, paired comparisons of two graders on the same images, and the
treatment errors that the confusion matrix of a prognosis implies.
"""

import numpy as np
import pandas as pd
from scipy import stats
from scipy.sparse import csr_array

from fundusflow.stats.bootstrap import (
    MAX_BLOCK_ELEMENTS,
    divide_or_nan,
    sample_bootstrap_weights,
    summarise_replicates,
)
from fundusflow.stats.metrics import (
    average_classes,
    compute_class_replicates,
    compute_macro_replicates,
)

AGREEMENT_METRICS = ("accuracy", "pabak", "kappa", "quadratic_kappa", "balanced_accuracy", "auc")

# The 15 prognosis classes need no treatment, treatment at the next visit, or treatment now.
URGENCIES = ("None", "Next visit", "Current visit")
URGENCY_BY_CLASS = np.array([0] + 7 * [1] + 7 * [2])
ANY_URGENCY, ANY_TREATMENT = [0, 1, 2], [1, 2]
# Each rate's numerator and denominator, as (true, predicted) urgencies.
TREATMENT_RATES = {
    "false_negative_rate": ((ANY_TREATMENT, [0]), (ANY_TREATMENT, ANY_URGENCY)),
    "false_omission_rate": ((ANY_TREATMENT, [0]), (ANY_URGENCY, [0])),
    "false_positive_rate": (([0], [2]), ([0], ANY_URGENCY)),
    "false_discovery_rate": (([0], [2]), (ANY_URGENCY, [2])),
    "treatment_sensitivity": ((ANY_TREATMENT, ANY_TREATMENT), (ANY_TREATMENT, ANY_URGENCY)),
}


def compute_pabak[Proportion: (float, np.ndarray)](
    accuracy: Proportion, class_count: int
) -> Proportion:
    """Return prevalence- and bias-adjusted kappa. `class_count` includes unobserved classes."""
    pabak: Proportion = (class_count * accuracy - 1) / (class_count - 1)
    return pabak


def compute_kappa(confusion_counts: np.ndarray, quadratic: bool = False) -> np.ndarray:
    """Return Cohen's kappa of (..., true, predicted) counts; NaN if chance agreement is perfect."""
    grades = np.arange(confusion_counts.shape[-1])
    distance = abs(grades[:, None] - grades)
    cost = distance**2 if quadratic else distance > 0
    true_counts, predicted_counts = confusion_counts.sum(axis=-1), confusion_counts.sum(axis=-2)
    expected_cost = np.einsum("...i,ij,...j", true_counts, cost, predicted_counts)
    observed_cost = (confusion_counts * cost).sum(axis=(-2, -1))
    total_count = confusion_counts.sum(axis=(-2, -1))
    kappa: np.ndarray = 1 - divide_or_nan(observed_cost * total_count, expected_cost)
    return kappa


def compute_confusion_replicates(
    predictions: pd.DataFrame, class_count: int, bootstrap_weights: pd.DataFrame
) -> np.ndarray:
    """Return a confusion matrix per column of `bootstrap_weights`: (replicate, true, predicted)."""
    y_true, y_pred = predictions["truth"].to_numpy(int), predictions["predicted"].to_numpy(int)
    patient_index = bootstrap_weights.index.get_indexer(predictions["patient"])
    patient_counts = csr_array(
        (np.ones(len(predictions)), (y_true * class_count + y_pred, patient_index)),
        (class_count**2, len(bootstrap_weights)),
    )
    cell_counts: np.ndarray = patient_counts @ bootstrap_weights.to_numpy()
    return cell_counts.T.reshape(-1, class_count, class_count)


def compute_agreement_metrics(
    predictions: pd.DataFrame, class_count: int, bootstrap_weights: pd.DataFrame, is_ordinal: bool
) -> pd.DataFrame:
    """Return `metric, estimate, low, high, reason`, as means over the values of the column `seed`.

    `predictions` has `patient`, `truth`, `predicted` and `logits`, which is null for a grader who
    gives only a grade. Quadratic kappa is included only if `is_ordinal`.
    """
    seed_replicates = []
    for _, seed_rows in predictions.groupby("seed"):
        counts = compute_confusion_replicates(seed_rows, class_count, bootstrap_weights)
        true_positives, support = np.diagonal(counts, axis1=1, axis2=2), counts.sum(axis=2)
        accuracy = divide_or_nan(true_positives.sum(axis=1), support.sum(axis=1))
        metric_replicates = [
            accuracy,
            compute_pabak(accuracy, class_count),
            compute_kappa(counts),
            compute_kappa(counts, quadratic=True),
            average_classes(divide_or_nan(true_positives, support)),
        ]
        seed_replicates.append(np.stack(metric_replicates, axis=1))
    has_logits = predictions["logits"].notna().all()
    auc = np.nan * accuracy
    if has_logits:
        class_replicates = compute_class_replicates(predictions, bootstrap_weights)
        auc = compute_macro_replicates(class_replicates)[:, -1]
    summary = summarise_replicates(np.column_stack([np.mean(seed_replicates, axis=0), auc]))
    table = pd.DataFrame({"metric": AGREEMENT_METRICS, **summary, "reason": ""})
    table.loc[table["estimate"].isna(), "reason"] = "only one class occurs"
    if not has_logits:
        table.loc[table["metric"] == "auc", "reason"] = "a bare grade has no AUC"
    return table if is_ordinal else table[table["metric"] != "quadratic_kappa"]


def compare_paired_accuracy(
    first_is_correct: np.ndarray,
    second_is_correct: np.ndarray,
    patient_ids: pd.Series,
    resample_count: int,
    seed: int,
) -> dict[str, float]:
    """Return the first grader's accuracy minus the second's, with its CI and three p-values.

    `p_t` and `p_mcnemar` treat images as independent. `p_patients` is a patient-level test.
    """
    differences = first_is_correct.astype(float) - second_is_correct
    weight_matrix = sample_bootstrap_weights(patient_ids, resample_count, seed).to_numpy()
    patient_groups = pd.Series(differences).groupby(patient_ids.to_numpy())
    patient_sums, image_counts = patient_groups.sum().to_numpy(), patient_groups.size().to_numpy()
    replicates = divide_or_nan(patient_sums @ weight_matrix, image_counts @ weight_matrix)
    only_first_count, only_second_count = int((differences > 0).sum()), int((differences < 0).sum())
    return {
        "images": len(differences),
        **{name: float(value) for name, value in summarise_replicates(replicates).items()},
        "only_first": only_first_count,
        "only_second": only_second_count,
        "p_t": compute_paired_t_p_value(differences),
        "p_mcnemar": compute_mcnemar_p_value(only_first_count, only_second_count),
        "p_patients": compute_sign_flip_p_value(patient_sums, 5 * resample_count, seed),
    }


def compute_paired_t_p_value(differences: np.ndarray) -> float:
    """Return the two-sided p-value of a paired t-test; 1 if all `differences` are zero."""
    if len(differences) < 2 or np.ptp(differences) == 0:
        return 1.0 if not differences.any() else float("nan")
    return float(stats.ttest_1samp(differences, 0).pvalue)


def compute_mcnemar_p_value(only_first_count: int, only_second_count: int) -> float:
    """Return the two-sided p-value of McNemar's exact test, from the two discordant counts."""
    discordant_count = only_first_count + only_second_count
    tail = stats.binom.cdf(min(only_first_count, only_second_count), discordant_count, 0.5)
    return min(1.0, 2 * float(tail))


def compute_sign_flip_p_value(patient_sums: np.ndarray, permutation_count: int, seed: int) -> float:
    """Return the two-sided p-value of a sign-flip test of each patient's summed differences.

    The test is valid with several images per patient.
    """
    patient_sums, rng = patient_sums[patient_sums != 0], np.random.default_rng(seed)
    block_size, extreme_count = max(1, MAX_BLOCK_ELEMENTS // max(1, len(patient_sums))), 0
    for start in range(0, permutation_count, block_size):
        shape = (min(block_size, permutation_count - start), len(patient_sums))
        signs = rng.choice([-1.0, 1.0], shape)
        extreme_count += int((abs(signs @ patient_sums) >= abs(patient_sums.sum()) - 1e-9).sum())
    return (1 + extreme_count) / (1 + permutation_count)


def adjust_holm(p_values: np.ndarray) -> np.ndarray:
    """Return the Holm-adjusted `p_values`, in their original order."""
    order = np.argsort(p_values)
    step_down_values = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.asarray(np.minimum(1, step_down_values)[np.argsort(order)])


def estimate_class_probabilities(
    grades: np.ndarray, y_true: np.ndarray, grade_count: int, class_count: int
) -> np.ndarray:
    """Estimate P(class | grade) from training rows, as (grade_count, class_count).

    This is the baseline for a prognosis. A grade without rows gets P(class).
    """
    counts = np.zeros((grade_count, class_count))
    np.add.at(counts, (grades, y_true), 1)
    counts[counts.sum(axis=1) == 0] = counts.sum(axis=0)
    return np.asarray(counts / counts.sum(axis=1, keepdims=True))


def count_urgencies(y_true: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
    """Return the (true, predicted) confusion matrix of URGENCIES, from prognosis classes."""
    cell_index = 3 * URGENCY_BY_CLASS[y_true] + URGENCY_BY_CLASS[y_pred]
    return np.bincount(cell_index, minlength=9).reshape(3, 3)


def compute_treatment_rates(urgency_counts: np.ndarray) -> pd.DataFrame:
    """Return each of TREATMENT_RATES with its counts and exact CI; NaN if its denominator is 0."""
    rows = []
    for name, cells in TREATMENT_RATES.items():
        numerator, denominator = (int(urgency_counts[np.ix_(*cell)].sum()) for cell in cells)
        estimate, limits = np.nan, (np.nan, np.nan)
        if denominator:
            estimate = numerator / denominator
            limits = stats.binomtest(numerator, denominator).proportion_ci()
        rows.append((name, numerator, denominator, estimate, *limits))
    return pd.DataFrame(rows, columns=["rate", "count", "of", "estimate", "low", "high"])
