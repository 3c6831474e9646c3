import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.metrics import brier_score_loss, cohen_kappa_score, log_loss

from fundusflow.config.training import Calibration
from fundusflow.models.postprocessing import compute_class_weights
from fundusflow.stats.calibration import (
    GradeStretch,
    apply_calibration,
    compute_brier_scores,
    compute_calibration_error,
    compute_log_losses,
    compute_reliability_bins,
    find_threshold_at_sensitivity,
    fit_calibration,
    fit_grade_stretch,
    fit_temperature,
    predict_classes,
)

rng = np.random.default_rng(0)
CALIBRATED_LOGITS = 2 * rng.normal(size=(5000, 4))
# The Gumbel-max trick samples from the softmax of the logits.
Y_TRUE = (CALIBRATED_LOGITS + rng.gumbel(size=CALIBRATED_LOGITS.shape)).argmax(axis=1)


@pytest.mark.parametrize("temperature", [0.4, 1, 3])
def test_fit_temperature_recovers_simulated_value(temperature):
    actual = fit_temperature(temperature * CALIBRATED_LOGITS, Y_TRUE)
    assert actual == pytest.approx(temperature, rel=0.05)


def test_fit_temperature_returns_default_without_errors_or_enough_examples():
    assert fit_temperature(CALIBRATED_LOGITS, CALIBRATED_LOGITS.argmax(axis=1)) == 1
    assert fit_temperature(CALIBRATED_LOGITS[:9], Y_TRUE[:9], default=2) == 2


def test_log_loss_and_brier_score_match_scikit_learn():
    probabilities = softmax(CALIBRATED_LOGITS, axis=1)
    log_losses = compute_log_losses(CALIBRATED_LOGITS, Y_TRUE)
    assert log_losses.mean() == pytest.approx(log_loss(Y_TRUE, probabilities))
    brier_scores = compute_brier_scores(CALIBRATED_LOGITS, Y_TRUE)
    assert brier_scores.mean() == pytest.approx(brier_score_loss(Y_TRUE, probabilities))


def test_calibration_error_is_count_weighted_mean_over_bins():
    logits = np.log([[0.95, 0.05]] * 10 + [[0.35, 0.65]] * 30)
    bins = compute_reliability_bins(logits, np.array([0] * 5 + [1] * 35))
    assert compute_calibration_error(bins) == pytest.approx(0.45 / 4 + 0.35 * 3 / 4)
    assert compute_calibration_error(compute_reliability_bins(CALIBRATED_LOGITS, Y_TRUE)) < 0.03


@pytest.mark.parametrize("patient_count", [3, 12, 60])
def test_threshold_achieves_target_sensitivity_on_new_patients(patient_count):
    rng, patient_ids = np.random.default_rng(patient_count), np.arange(patient_count)
    thresholds = [
        find_threshold_at_sensitivity(rng.random(patient_count), patient_ids, 0.9)
        for _ in range(2000)
    ]
    assert 0.895 < 1 - np.mean(thresholds) < 0.94  # scores are uniform


@pytest.mark.parametrize(("error_count", "expected"), [(1, 1), (10, 1 / np.log(15))])
def test_temperature_below_one_requires_enough_errors(error_count, expected):
    logits = np.tile([1.0, 0.0], (16 * error_count, 1))
    y_true = np.tile([0] * 15 + [1], error_count)
    calibration = fit_calibration(logits, y_true, np.ones(2))
    assert calibration.temperature == pytest.approx(expected, rel=1e-3)


def test_calibration_corrects_class_weights_and_overconfidence():
    rng = np.random.default_rng(0)
    true_logits = rng.normal([1.5, 0, -1], 1.5, (4000, 3))
    y_true = (true_logits + rng.gumbel(size=true_logits.shape)).argmax(axis=1)
    loss_weights = compute_class_weights(y_true, 1)
    model_logits = 2 * true_logits + np.log(loss_weights)
    actual = apply_calibration(model_logits, fit_calibration(model_logits, y_true, loss_weights))
    np.testing.assert_allclose(actual, true_logits, rtol=0.06, atol=1e-9)


def test_fitted_stretch_maximises_quadratic_kappa():
    rng, priors = np.random.default_rng(0), np.array([0.45, 0.1, 0.2, 0.18, 0.07])
    y_true = rng.choice(5, 40_000, p=priors)
    observations = y_true + rng.normal(size=len(y_true))
    logits = np.log(priors) - (observations[:, None] - np.arange(5)) ** 2 / 2  # the exact posterior
    grade_stretch = fit_grade_stretch(logits[:5000], y_true[:5000])

    def compute_test_kappa(decision_rule, **changes):
        y_pred = predict_classes(logits[5000:], decision_rule, grade_stretch.replace(**changes))
        return cohen_kappa_score(y_true[5000:], y_pred, weights="quadratic")

    grid_kappas = [
        compute_test_kappa("stretched", stretch=stretch) for stretch in np.arange(0.8, 2, 0.05)
    ]
    actual = compute_test_kappa("stretched")
    assert actual > max(grid_kappas) - 0.003
    assert actual > max(compute_test_kappa("expected"), compute_test_kappa("likeliest")) + 0.005


def test_stretch_is_identity_for_few_or_identical_rows():
    logits = np.random.default_rng(0).normal(size=(40, 3))
    for validation_logits in (logits[:0], logits[:9], np.zeros((40, 3))):
        grade_stretch = fit_grade_stretch(validation_logits, np.arange(len(validation_logits)) % 3)
        actual = predict_classes(logits, "stretched", grade_stretch)
        assert (actual == predict_classes(logits, "expected")).all()


def test_predict_classes_accepts_one_stretch_per_row():
    logits = np.log([[0.1, 0.4, 0.5]] * 2)  # an expected grade of 1.4
    grade_stretches = pd.DataFrame({"centre": 1.0, "stretch": [1.0, 1.5]})
    assert predict_classes(logits, "stretched", grade_stretches).tolist() == [1, 2]


def test_records_keep_model_json_keys():
    calibration = {"offsets": [0.5, -0.5], "temperature": 2.0}
    assert Calibration.model_validate(calibration).to_json() == calibration
    assert GradeStretch().to_json() == {"centre": 0.0, "stretch": 1.0}
