"""A small staging study on the four-field phantom, and predictions from its final model."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.special import softmax
from skimage import data
from sklearn.metrics import cohen_kappa_score

from projects import run_fundusflow

CONFIG = """
cohorts:
  clinic: {phantom: {modality: four_fields, patients: 20, size: 256}}
  elsewhere: {phantom: {modality: four_fields, patients: 4, size: 256, seed: 1}}
studies:
  stage:
    kind: staging
    cohort: clinic
    test_cohort: elsewhere
    label: grade
    baseline_label: grade_single_field
    splits: {folds: 2}
    resamples: 100
    backbones: {Atto: {model: convnext_atto.d2_in1k, size: 128, frozen_stages: 2}}
    training: {epochs: 4, augment: false, mirror_views: false, learning_rate: 0.0005}
"""
PROBABILITY_COLUMNS = ["p_NDR", "p_SDR", "p_PPDR", "p_PDR"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    project = tmp_path_factory.mktemp("staging")
    (project / "config.yaml").write_text(CONFIG)
    run_fundusflow(project, "run")
    return project / "results"


def test_metrics_match_the_stored_predictions(results):
    study = results / "studies/stage"
    test_rows = pd.read_parquet(study / "predictions.parquet").query("split == 'test'")
    assert len(test_rows) == test_rows["unit_id"].nunique() == 160
    metrics = pd.read_csv(study / "tables/metrics.csv").set_index(["model", "level", "metric"])
    kappa = cohen_kappa_score(test_rows["truth"], test_rows["predicted"], weights="quadratic")
    assert metrics["estimate"]["Atto", "image", "quadratic_kappa"] == pytest.approx(kappa)
    assert kappa > 0.6
    assert metrics["units"]["Atto", "eye", "accuracy"] == 40
    # A single field misses the lesions that were planted outside it.
    assert 0.6 < metrics["estimate"]["From grade_single_field", "image", "accuracy"] < 1


def test_external_metrics_are_those_of_the_final_model(results):
    study = results / "studies/stage"
    final_model = json.loads((study / "models/final/model.json").read_text())
    rows = pd.read_parquet(study / "predictions.parquet").query("split == 'external'")
    rows = rows[rows["fold"] == final_model["fold"]]
    table = pd.read_csv(study / "tables/external_final.csv").set_index(["level", "metric"])
    kappa = cohen_kappa_score(
        rows["truth"], rows["predicted"], labels=range(4), weights="quadratic"
    )
    assert table["estimate"]["image", "quadratic_kappa"] == pytest.approx(kappa)
    assert table["units"]["image", "accuracy"] == len(rows) == 32


def test_copied_model_reproduces_the_stored_probabilities(results, tmp_path):
    shutil.copytree(results / "studies/stage/models/final", tmp_path / "my model")
    phantom_directory = results / "cohorts/elsewhere/phantom"
    options = ["--output", "out.csv", "--sheet", phantom_directory / "sheet.csv"]
    run_fundusflow(tmp_path, "predict", "my model", phantom_directory / "images", *options)
    grades = pd.read_csv(tmp_path / "out.csv")
    grades = grades.merge(
        pd.read_csv(results / "cohorts/elsewhere/images.csv")[["image", "image_id"]]
    )
    predictions = pd.read_parquet(results / "studies/stage/predictions.parquet")
    predictions = predictions.query("split == 'external' and fold == -1").set_index("unit_id")
    predictions = predictions.loc[grades["image_id"]]
    assert len(grades) == 32 and (grades["status"] == "ok").all()
    np.testing.assert_allclose(
        grades[PROBABILITY_COLUMNS], softmax(np.stack(predictions["logits"]), axis=1), atol=1e-5
    )
    sheet_codes = np.array(["ndr", "sdr", "ppdr", "pdr"])[predictions["predicted"]]
    assert grades["predicted"].tolist() == sheet_codes.tolist()
    assert grades.groupby("exam")["exam_predicted"].nunique().tolist() == [1] * 8
    assert "not a medical device" in (tmp_path / "my model/MODEL_CARD.md").read_text()


def test_out_of_distribution_images_are_not_graded(results, phantom, tmp_path):
    image_directory = tmp_path / "new"
    image_directory.mkdir()
    shutil.copy(
        next((results / "cohorts/elsewhere").rglob("*central.jpg")), image_directory / "fundus.jpg"
    )
    shutil.copy(phantom[0] / "images" / phantom[1]["File"][2], image_directory / "angiogram.jpg")
    Image.new("RGB", (300, 300)).save(image_directory / "blank.png")
    Image.fromarray(data.chelsea()).save(image_directory / "cat.png")
    (image_directory / "broken.jpg").write_text("not an image")
    run_fundusflow(
        tmp_path,
        "predict",
        results / "studies/stage/models/final",
        image_directory,
        "--output",
        "g.csv",
    )
    grades = pd.read_csv(tmp_path / "g.csv", index_col="image")
    assert grades["status"].to_dict() == {
        "angiogram.jpg": "grey, but the model was trained on colour images",
        "blank.png": "blank",
        "broken.jpg": "unreadable",
        "cat.png": "unlike the training images",
        "fundus.jpg": "ok",
    }
    assert grades[["predicted", *PROBABILITY_COLUMNS]].dropna(how="all").index.tolist() == [
        "fundus.jpg"
    ]


def test_directory_without_a_model_is_rejected(tmp_path):
    output = run_fundusflow(
        tmp_path, "predict", ".", ".", "--output", "g.csv", expect_success=False
    )
    assert "is not a saved model" in output and "Traceback" not in output
