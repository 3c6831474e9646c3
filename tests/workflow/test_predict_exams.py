"""`fundusflow predict` with the models of a small temporal study."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from projects import run_fundusflow

pytestmark = pytest.mark.slow

CONFIG = """
cohorts:
  angiograms: {phantom: {modality: hyperfluorescence, patients: 8, frames: 4, size: 256}}
studies:
  time:
    kind: temporal
    cohort: angiograms
    label: hyperfluorescence
    phases: {scheme: [110, 400], calibrate: false}
    splits: {folds: 1, test: 0.3}
    arms: [gru_frozen, gru_shuffled]
    backbone: {model: convnext_atto.d2_in1k, size: 64}
    head_training: {epochs: 3}
    training: {epochs: 1, seeds: 1}
"""


def test_predict_reproduces_stored_probabilities(tmp_path):
    (tmp_path / "config.yaml").write_text(CONFIG)
    run_fundusflow(tmp_path, "run")
    study, cohort = tmp_path / "results/studies/time", tmp_path / "results/cohorts/angiograms"
    exams = pd.read_parquet(cohort / "work/images.parquet").set_index("image")["exam"]
    predictions = pd.read_parquet(study / "predictions.parquet").set_index(["arm", "unit_id"])
    weights_option = ["--weights", "fundusflow-cache/weights/convnext_atto.d2_in1k.safetensors"]
    for arm, model, options in (
        ("gru_frozen", "final", []),
        ("gru_frozen", "gru_frozen/hyperfluorescence/seed0/model1", weights_option),
        ("gru_shuffled", "gru_shuffled/hyperfluorescence/seed0/model1", []),
    ):
        paths = study / "models" / model, cohort / "phantom/images"
        run_fundusflow(tmp_path, "predict", *paths, "--output", "g.csv", *options)
        probabilities = pd.read_csv(tmp_path / "g.csv", index_col="image").filter(like="p_")
        stored_logits = predictions.loc[arm, "logits"]
        np.testing.assert_allclose(
            probabilities.groupby(exams).first().loc[stored_logits.index],
            softmax(np.stack(stored_logits), axis=1),
            atol=1e-6,
        )
