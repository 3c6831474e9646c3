import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score, roc_auc_score

from fundusflow.stats.agreement import (
    adjust_holm,
    compare_paired_accuracy,
    compute_agreement_metrics,
    compute_mcnemar_p_value,
    compute_pabak,
    compute_treatment_rates,
    count_urgencies,
    estimate_class_probabilities,
)
from fundusflow.stats.bootstrap import sample_bootstrap_weights
from fundusflow.stats.calibration import predict_classes
from fundusflow.studies.staging.analysis import compute_soft_score, compute_split_accuracies

# Takahashi et al. 2017, Table 2: photographs by prognosis class and Davis grade.
PUBLISHED_COUNTS = np.array([
    [2479, 1289, 333, 344], [0, 5, 1, 6], [1, 2, 14, 3], [1, 1, 0, 4], [0, 0, 0, 0],
    [0, 0, 0, 2], [0, 0, 0, 4], [0, 0, 0, 2], [0, 0, 7, 9], [0, 0, 40, 68], [0, 1, 5, 25],
    [0, 0, 9, 20], [3, 0, 0, 7], [0, 0, 1, 15], [0, 0, 0, 8],
])  # fmt: skip


@pytest.mark.parametrize(
    ("correct_count", "image_count", "class_count", "expected"),
    [(402, 496, 4, 0.7473), (362, 496, 4, 0.6398), (381, 496, 4, 0.6909),
     (209, 224, 15, 0.9283), (207, 224, 15, 0.9187), (215, 224, 15, 0.9570)],
)  # fmt: skip
def test_pabak_matches_published_values(correct_count, image_count, class_count, expected):
    actual = compute_pabak(correct_count / image_count, class_count)
    assert actual == pytest.approx(expected, abs=5e-5)


def test_median_holdout_has_wilson_interval():
    predictions = pd.concat(
        pd.DataFrame({"predicted": (np.arange(496) >= correct_count).astype(int), "fold": fold})
        for fold, correct_count in enumerate([410, 381, 402])
    ).assign(model="AI1", truth=0, seed=0)
    [table] = compute_split_accuracies(predictions.reset_index(drop=True), 4)
    [median_row] = table[table["median"]].itertuples()
    assert (median_row.fold, median_row.correct) == (2, 402)
    assert (median_row.low, median_row.high) == pytest.approx((0.698, 0.790), abs=5e-4)


def test_davis_baseline_matches_published_values():
    assert PUBLISHED_COUNTS.sum(axis=0).tolist() == [2484, 1298, 410, 517]
    cell_indices = np.indices(PUBLISHED_COUNTS.shape).reshape(2, -1)
    y_true, grades = np.repeat(cell_indices, PUBLISHED_COUNTS.ravel(), axis=1)
    probabilities = estimate_class_probabilities(grades, y_true, 4, 15)[grades]
    predictions = pd.DataFrame({"truth": y_true, "logits": list(np.log(probabilities + 1e-300))})
    assert compute_soft_score(predictions) == pytest.approx(0.9068, abs=5e-5)
    accuracy = np.mean(probabilities.argmax(axis=1) == y_true)
    assert (accuracy, compute_pabak(accuracy, 15)) == pytest.approx((0.9439, 0.9399), abs=5e-5)


def test_paired_t_test_is_less_conservative_than_exact_mcnemar():
    first_is_correct, second_is_correct = np.ones(224, bool), np.ones(224, bool)
    second_is_correct[:7], first_is_correct[7] = False, False
    patient_ids = pd.Series(range(224))
    result = compare_paired_accuracy(first_is_correct, second_is_correct, patient_ids, 4000, 0)
    assert (result["p_t"], result["p_mcnemar"]) == pytest.approx((0.0336, 0.0703), abs=5e-5)
    assert result["p_patients"] == pytest.approx(0.0703, abs=0.01)  # McNemar's test by sampling
    assert result["estimate"] == pytest.approx(6 / 224)
    assert compute_mcnemar_p_value(0, 0) == 1


def test_patient_level_test_is_not_significant_for_one_discordant_patient():
    patient_ids, second_is_correct = pd.Series(np.arange(200) // 20), np.arange(200) >= 20
    result = compare_paired_accuracy(np.ones(200, bool), second_is_correct, patient_ids, 200, 0)
    assert result["p_mcnemar"] < 1e-5
    assert result["p_patients"] == 1


def test_holm_adjustment_matches_reference_values():
    actual = adjust_holm(np.array([0.04, 0.01, 0.03, 0.5]))
    np.testing.assert_allclose(actual, [0.09, 0.04, 0.09, 0.5])


def test_treatment_rates_use_separate_denominators():
    y_true, y_pred = np.array([[0, 0, 0, 0, 3, 7, 8, 14], [0, 0, 9, 2, 0, 9, 8, 0]])
    rates = compute_treatment_rates(count_urgencies(y_true, y_pred)).set_index("rate")
    assert rates[["count", "of"]].to_numpy().tolist() == [[2, 4], [2, 4], [1, 4], [1, 3], [2, 4]]
    assert rates.loc["false_positive_rate", "low"] == pytest.approx(1 - 0.975**0.25)


def test_agreement_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    y_true = rng.choice(5, 300, p=[0.5, 0.2, 0.19, 0.1, 0.01])
    logits = -abs(np.arange(5) - y_true[:, None]) + rng.normal(0, 1, (300, 5))
    y_pred = predict_classes(logits, "expected")
    predictions = pd.DataFrame(
        {"truth": y_true, "logits": list(logits), "patient": np.arange(300) // 3}
    ).assign(predicted=y_pred, seed=0)
    bootstrap_weights = sample_bootstrap_weights(predictions["patient"], 200, 0)
    table = compute_agreement_metrics(predictions, 5, bootstrap_weights, is_ordinal=True)
    accuracy = np.mean(y_true == y_pred)
    expected = [
        accuracy,
        (5 * accuracy - 1) / 4,
        cohen_kappa_score(y_true, y_pred),
        cohen_kappa_score(y_true, y_pred, weights="quadratic"),
        balanced_accuracy_score(y_true, y_pred),
        roc_auc_score(y_true, softmax(logits, axis=1), multi_class="ovr"),
    ]
    np.testing.assert_allclose(table["estimate"], expected, rtol=1e-6)
    assert table["estimate"].between(table["low"], table["high"]).all()
