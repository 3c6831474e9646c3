"""The arms' scores and paired contrasts, and the verdicts that follow from them."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import average_precision_score, f1_score, roc_auc_score

from fundusflow.config.training import SEQUENCE_ARCHITECTURES
from fundusflow.studies.temporal.analysis import score_arms
from fundusflow.studies.temporal.arms import (
    ARM_TITLES,
    FROZEN_GAIN,
    INTERACTION,
    JOINT_GAIN,
    ORDER_EFFECT,
    select_macro_auc,
)
from fundusflow.studies.temporal.text import (
    Estimate,
    describe_findings,
    evaluate_adaptation_hypothesis,
    evaluate_hypotheses,
    evaluate_order_hypothesis,
)

EXAM_COUNT = 120
Y_TRUE = np.arange(EXAM_COUNT) % 3
CLASSES = list("abc")
MARGIN = 0.02
POSITIVE_EFFECT = Estimate(0.1, 0.05, 0.15)
NULL_EFFECT = Estimate(0, -0.01, 0.01)
UNCERTAIN_EFFECT = Estimate(0.03, -0.05, 0.1)


def simulate_predictions(signal_by_arm, class_count=3):
    """Return arms with two seeds and common noise, which differ in the strength of the signal."""
    noise = np.random.default_rng(0).normal(size=(2, EXAM_COUNT, class_count))
    exam_ids, one_hot = np.arange(EXAM_COUNT), np.eye(class_count)[Y_TRUE]
    exams = pd.DataFrame({"unit_id": exam_ids, "patient": exam_ids // 2, "truth": Y_TRUE})
    exams = exams.assign(task="t", fold=0, split="test")
    return pd.concat(
        exams.assign(arm=arm, seed=seed, logits=list(noise[seed] + signal * one_hot))
        for arm, signal in signal_by_arm.items()
        for seed in (0, 1)
    )


def compute_probabilities(predictions):
    return softmax(np.stack(predictions["logits"]), axis=1)


def score_scope(predictions):
    """Return `metrics` and `differences`, as `analyse_study` stores them."""
    tables = score_arms(predictions, CLASSES, 100, 0)
    scope = {"task": "t", "split": "test", "cohort": "c"}
    return tables["metrics"].assign(**scope), tables["differences"].assign(**scope)


def list_warnings(signal_by_arm):
    metrics, differences = score_scope(simulate_predictions(signal_by_arm))
    verdicts = evaluate_hypotheses(metrics, differences, MARGIN)
    return describe_findings(metrics, differences, verdicts).warnings


def test_every_architecture_has_a_title():
    assert list(ARM_TITLES) == list(SEQUENCE_ARCHITECTURES)


def test_scores_equal_scikit_learn_averaged_over_seeds():
    predictions = simulate_predictions({"gru_joint": 1})
    metrics = score_arms(predictions, CLASSES, 100, 0)["metrics"].set_index(["metric", "class"])
    probabilities = [compute_probabilities(rows) for _, rows in predictions.groupby("seed")]
    one_hot = np.eye(3)[Y_TRUE]
    reference_functions = {
        "auc": lambda y_score: roc_auc_score(one_hot, y_score, average=None),
        "average_precision": lambda y_score: average_precision_score(
            one_hot, y_score, average=None
        ),
        "f1": lambda y_score: f1_score(Y_TRUE, y_score.argmax(axis=1), average=None),
    }
    for metric, compute_reference in reference_functions.items():
        expected = np.mean(list(map(compute_reference, probabilities)), axis=0)
        np.testing.assert_allclose(metrics.loc[metric, "estimate"], [expected.mean(), *expected])


def test_auc_of_fold_priors_is_one_half():
    predictions = simulate_predictions({"times_only": 0})
    folds = predictions["patient"] % 2
    y_true = predictions["truth"].mask(predictions["patient"] < 20, folds)
    log_priors = [np.log(np.bincount(y_true[folds != fold])) for fold in (0, 1)]
    predictions = predictions.assign(
        fold=folds, truth=y_true, logits=[log_priors[fold] for fold in folds]
    )
    pooled_auc = roc_auc_score(y_true, compute_probabilities(predictions), multi_class="ovr")
    assert pooled_auc < 0.45
    metrics = score_arms(predictions, CLASSES, 100, 0)["metrics"].query("metric == 'auc'")
    np.testing.assert_allclose(metrics[["estimate", "low", "high"]], 0.5)


def test_folds_are_weighted_by_pair_count():
    predictions = simulate_predictions({"gru_joint": 1}).query("seed == 0")
    predictions = predictions.assign(fold=(predictions["patient"] < 20).astype(int))
    tables, fold_aucs, pair_counts = score_arms(predictions, CLASSES, 0, 0), [], []
    for _, rows in predictions.groupby("fold"):
        is_positive = rows["truth"] == 0
        fold_aucs.append(roc_auc_score(is_positive, compute_probabilities(rows)[:, 0]))
        pair_counts.append(is_positive.sum() * (~is_positive).sum())
    expected_auc = np.average(fold_aucs, weights=pair_counts)
    estimates = tables["metrics"].set_index(["metric", "class"])["estimate"]
    assert estimates["auc", "a"] == pytest.approx(expected_auc)
    curve = tables["roc"][tables["roc"]["class"] == "a"]
    area = np.trapezoid(curve["sensitivity"], curve["false_positive_rate"])
    assert area == pytest.approx(expected_auc, abs=0.005)


def test_differences_are_paired():
    signal_by_arm = {"gru_joint": 1.1, "frame_finetuned": 1, "gru_frozen": 1, "frame_frozen": 1}
    tables = score_arms(simulate_predictions(signal_by_arm), CLASSES, 200, 0)
    scores = select_macro_auc(tables["metrics"]).set_index("arm")
    contrasts = select_macro_auc(tables["differences"]).set_index("contrast")
    low, high = scores.loc["gru_joint", ["low", "high"]]
    assert low < scores["estimate"]["frame_finetuned"] < high
    assert contrasts["low"][JOINT_GAIN] > 0
    assert contrasts.loc[FROZEN_GAIN, ["low", "high"]].tolist() == [0, 0]
    assert contrasts["estimate"][INTERACTION] == pytest.approx(contrasts["estimate"][JOINT_GAIN])


def test_resample_without_rare_class_does_not_widen_macro_interval():
    predictions = simulate_predictions({"gru_joint": 30}, class_count=4)
    # The fourth class has one exam, which is always misclassified.
    predictions["truth"] = predictions["truth"].mask(predictions["unit_id"] == 0, 3)
    metrics = score_arms(predictions, list("abcd"), 200, 0)["metrics"]
    metrics = metrics.set_index(["metric", "class"])
    assert metrics["estimate"]["f1", "d"] == 0
    assert metrics["high"]["f1", "macro"] <= 0.75


def test_class_absent_from_test_set_is_na_with_reason():
    predictions = simulate_predictions({"gru_joint": 1, "frame_finetuned": 0}, class_count=4)
    tables = score_arms(predictions, list("abcd"), 100, 0)
    for table in (tables["metrics"], tables["differences"]):
        assert (table["estimate"].isna() == (table["class"] == "d")).all()
        assert set(table["reason"][table["class"] == "d"]) == {"no test exam is of the class d"}
    assert set(tables["roc"]["class"]) == set(CLASSES)


@pytest.mark.parametrize(
    ("contrasts", "expected_verdict"),
    [
        ({JOINT_GAIN: POSITIVE_EFFECT, ORDER_EFFECT: POSITIVE_EFFECT}, "supported"),
        ({JOINT_GAIN: POSITIVE_EFFECT, ORDER_EFFECT: UNCERTAIN_EFFECT}, "partly supported"),
        ({JOINT_GAIN: POSITIVE_EFFECT}, "partly supported"),
        ({JOINT_GAIN: NULL_EFFECT, ORDER_EFFECT: POSITIVE_EFFECT}, "not supported"),
        ({JOINT_GAIN: UNCERTAIN_EFFECT}, "inconclusive"),
        ({JOINT_GAIN: Estimate(np.nan, np.nan, np.nan)}, "inconclusive"),
        ({}, "not tested"),
    ],
)
def test_order_verdict_follows_contrasts(contrasts, expected_verdict):
    assert evaluate_order_hypothesis(contrasts, MARGIN).verdict == expected_verdict


@pytest.mark.parametrize(
    ("joint_gain", "frozen_gain", "interaction", "expected_verdict"),
    [
        (POSITIVE_EFFECT, NULL_EFFECT, POSITIVE_EFFECT, "supported"),
        (POSITIVE_EFFECT, UNCERTAIN_EFFECT, UNCERTAIN_EFFECT, "inconclusive"),
        (POSITIVE_EFFECT, POSITIVE_EFFECT, POSITIVE_EFFECT, "partly supported"),
        (POSITIVE_EFFECT, POSITIVE_EFFECT, NULL_EFFECT, "not supported"),
        (NULL_EFFECT, NULL_EFFECT, POSITIVE_EFFECT, "inconclusive"),
    ],
)
def test_adaptation_verdict_follows_contrasts(
    joint_gain, frozen_gain, interaction, expected_verdict
):
    contrasts = {JOINT_GAIN: joint_gain, FROZEN_GAIN: frozen_gain, INTERACTION: interaction}
    assert evaluate_adaptation_hypothesis(contrasts).verdict == expected_verdict


def test_warnings_name_predictive_schedule_and_arm_below_baseline():
    schedule_warning, arm_warning = list_warnings(
        {"times_only": 1, "gru_joint": 2, "frame_finetuned": 0.5}
    )
    assert "schedule partly predicts the label" in schedule_warning
    assert "Last frame, fine-tuned" in arm_warning
    assert "Joint" not in arm_warning


def test_arm_must_exceed_chance_as_well_as_baseline():
    [warning] = list_warnings({"times_only": -2, "gru_joint": 0})
    assert "Joint GRU" in warning


@pytest.mark.parametrize(
    ("patient_count", "expected_verdict"), [(9, "inconclusive"), (10, "supported")]
)
def test_verdict_requires_ten_patients(patient_count, expected_verdict):
    predictions = simulate_predictions({"gru_joint": 9, "gru_shuffled": 0, "frame_finetuned": 0})
    metrics, differences = score_scope(predictions[predictions["patient"] < patient_count])
    assert evaluate_hypotheses(metrics, differences, MARGIN)["verdict"][0] == expected_verdict
