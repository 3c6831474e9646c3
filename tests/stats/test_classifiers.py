import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fundusflow.cohort.splits import assign_folds
from fundusflow.stats.classifiers import (
    compute_null_accuracies,
    compute_permutation_p_value,
    fit_predict_multinomial,
    permute_labels,
    predict_out_of_fold,
)

PATIENT_IDS = pd.Series(np.repeat(np.arange(45), 2))
STAGES = PATIENT_IDS.to_numpy() % 3
FOLDS = assign_folds(PATIENT_IDS, pd.Series(STAGES), 3, 0)


@pytest.mark.parametrize(("row_count", "feature_count"), [(150, 52), (30, 52), (400, 1)])
def test_probabilities_match_scikit_learn(row_count, feature_count):
    rng = np.random.default_rng(0)
    label_sets = rng.permuted(np.tile(np.arange(row_count) % 5, (3, 1)), axis=1)
    factors = rng.normal(size=(row_count, 3)) + 0.5 * label_sets[0, :, None]
    x = factors @ rng.normal(size=(3, feature_count))
    x += rng.normal(0, 0.1, (row_count, feature_count))
    x *= 10 ** rng.uniform(-4, 4, feature_count)
    for y, logits in zip(label_sets, fit_predict_multinomial(x, label_sets, x, 5), strict=True):
        model = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-9, max_iter=5000))
        np.testing.assert_allclose(np.exp(logits), model.fit(x, y).predict_proba(x), atol=0.005)


def test_class_without_training_rows_has_zero_probability():
    x = np.random.default_rng(0).normal(size=(90, 4))
    assert np.exp(fit_predict_multinomial(x, STAGES[None], x, 4))[0, :, 3].max() < 1e-6


def test_fold_predictions_do_not_depend_on_fold_labels():
    features = np.random.default_rng(0).normal(size=(90, 4))
    label_sets = np.stack([STAGES, np.where(FOLDS == 0, 0, STAGES)])
    original_logits, modified_logits = predict_out_of_fold(features, label_sets, FOLDS, 3)
    np.testing.assert_allclose(original_logits[FOLDS == 0], modified_logits[FOLDS == 0])
    assert not np.allclose(original_logits[FOLDS == 1], modified_logits[FOLDS == 1])


def test_labels_are_permuted_at_patient_level():
    label_sets = permute_labels(STAGES, PATIENT_IDS, FOLDS, 50, 0)
    assert (label_sets[:, ::2] == label_sets[:, 1::2]).all()
    assert (np.sort(label_sets) == np.sort(STAGES)).all()
    assert (label_sets == STAGES).mean() == pytest.approx(1 / 3, abs=0.05)


def test_permutation_p_value_is_uniform_under_null_and_minimal_under_signal():
    def simulate_p_value(seed, effect_size):
        rng = np.random.default_rng(seed)
        noise = 2 * rng.normal(size=(45, 3))[PATIENT_IDS] + rng.normal(size=(90, 3))
        features = noise + effect_size * STAGES[:, None]
        label_sets = np.r_[STAGES[None], permute_labels(STAGES, PATIENT_IDS, FOLDS, 39, seed)]
        accuracies = compute_null_accuracies(features, label_sets, FOLDS, 3)
        return compute_permutation_p_value(accuracies[0], accuracies[1:])

    assert 0.38 < np.mean([simulate_p_value(seed, 0) for seed in range(40)]) < 0.68
    assert simulate_p_value(0, 5) == 1 / 40
