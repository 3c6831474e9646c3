from collections import Counter

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import balanced_accuracy_score, f1_score

from fundusflow.phases.validation import (
    classify_drift,
    cross_validate_boundaries,
    iterate_inner_folds,
    probe_schemes,
    summarise_separability,
)
from fundusflow.stats.bootstrap import sample_bootstrap_weights
from fundusflow.synthetic.angiograms import simulate_embeddings


def validate_all_frames(embeddings, frames, clinical_boundaries=(135, 390)):
    training_mask = np.ones(len(frames), bool)
    references = {"clinical": clinical_boundaries}
    return cross_validate_boundaries(embeddings, frames, [training_mask], references, 200, seed=0)


def test_step_changes_give_steps_verdict_and_highest_separability():
    tables = validate_all_frames(*simulate_embeddings())
    assert classify_drift(tables["drift"]) == "steps"
    references = tables["separability"].query("scheme != 'calibrated' and measure == 'pillai'")
    assert list(references["scheme"]) == ["clinical", "equal count"]
    assert (references["lead_low"] > 0).all()


def test_smooth_drift_gives_smooth_verdict():
    tables = validate_all_frames(*simulate_embeddings(transition="smooth"))
    assert classify_drift(tables["drift"]) == "smooth"


def test_noise_has_chance_separability_on_held_out_patients():
    tables = validate_all_frames(*simulate_embeddings(60, 10, dimension_count=200, mean_shift=0))
    assert classify_drift(tables["drift"]) == "unchanging"
    scores = tables["separability"].set_index(["scheme", "measure"])["estimate"]["calibrated"]
    assert scores["pillai"] < 0.1
    assert scores["balanced_accuracy"] == pytest.approx(1 / 3, abs=0.07)


def test_scheme_with_empty_phase_is_not_scored():
    tables = validate_all_frames(*simulate_embeddings(40), clinical_boundaries=(100, 5000))
    separability = tables["separability"]
    is_clinical = separability["scheme"] == "clinical"
    assert (separability["estimate"].isna() == is_clinical).all()
    assert ((separability["reason"] != "") == is_clinical).all()


def test_separability_matches_scikit_learn_and_pillai_formula():
    embeddings, frames = simulate_embeddings(60, 10, 6)
    fold = next(iterate_inner_folds(embeddings, frames, seed=0))
    assert not set(fold.train_frames["patient"]) & set(fold.test_frames["patient"])
    y_train = np.digitize(fold.train_frames["seconds"], fold.boundaries)
    y_true = np.digitize(fold.test_frames["seconds"], fold.boundaries)
    probe = LinearDiscriminantAnalysis("lsqr", "auto", [1 / 3] * 3).fit(fold.train_vectors, y_train)
    y_pred = probe.predict(fold.test_vectors)
    log_odds = pd.DataFrame(fold.test_vectors @ (probe.coef_[1:] - probe.coef_[0]).T)
    between_covariance = log_odds.groupby(y_true).transform("mean").cov()
    expected = [
        np.trace(np.linalg.solve(log_odds.cov(), between_covariance)),
        balanced_accuracy_score(y_true, y_pred),
        f1_score(y_true, y_pred, average="macro"),
    ]
    predictions = probe_schemes(fold, {}).assign(repeat=0)
    table = summarise_separability(predictions, sample_bootstrap_weights(frames["patient"], 20, 0))
    np.testing.assert_allclose(table["estimate"][:3], expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("mean_shift", [1, 3])
def test_smooth_drift_has_low_false_positive_rate(mean_shift):
    verdict_counts = Counter()
    for seed in range(30):
        tables = validate_all_frames(*simulate_embeddings(60, 10, 32, "smooth", mean_shift, seed))
        verdict_counts[classify_drift(tables["drift"])] += 1
    print(mean_shift, verdict_counts)
    assert verdict_counts["steps"] <= 2
