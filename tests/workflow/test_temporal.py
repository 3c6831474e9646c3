"""The temporal study through the command, on effects that the phantom plants."""

import shutil

import numpy as np
import pandas as pd
import pytest
import yaml
from safetensors.numpy import load_file

from aptos_shaped import build_download
from fundusflow.core.files import read_json
from fundusflow.studies.temporal.sample import read_schedule
from projects import run_fundusflow

pytestmark = pytest.mark.slow

SMALL_BACKBONE = {"model": "convnext_atto.d2_in1k", "size": 64}


def edit_config(project, modify_config):
    config = yaml.safe_load((project / "config.yaml").read_text("utf-8"))
    modify_config(config)
    (project / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")


def read_macro_auc(project, table_name, key_column):
    rows = pd.read_csv(project / f"results/studies/time/tables/{table_name}.csv")
    return rows[rows["metric"] == "auc"].set_index(key_column)


def read_joint_gain(project):
    return read_macro_auc(project, "differences", "contrast").loc["gru_joint - frame_finetuned"]


def test_sequence_model_gains_on_evolving_lesions(tmp_path):
    run_fundusflow(tmp_path, "init", ".", "--example", "phantom-temporal")
    run_fundusflow(tmp_path, "run")
    gain = read_joint_gain(tmp_path)
    assert gain["estimate"] >= 0.05
    assert gain["low"] > 0
    assert read_macro_auc(tmp_path, "arms", "arm")["low"]["times_only"] < 0.5


def test_sequence_model_has_no_gain_on_static_lesions(tmp_path):
    def make_lesions_static(config):
        config["cohorts"]["films"]["phantom"]["evolving"] = False
        config["studies"]["time"]["arms"] = ["frame_finetuned", "gru_joint"]

    run_fundusflow(tmp_path, "init", ".", "--example", "phantom-temporal")
    edit_config(tmp_path, make_lesions_static)
    run_fundusflow(tmp_path, "run")
    gain = read_joint_gain(tmp_path)
    assert gain["estimate"] < 0.05
    assert gain["low"] <= 0


def test_run_with_calibrated_phases_two_labels_test_cohort_and_default_backbone(tmp_path):
    class_counts, arms = {"hyperfluorescence": 5, "fovea": 2}, ["phase_frozen", "gru_joint"]

    def extend_config(config):
        phantom, study = config["cohorts"]["films"]["phantom"], config["studies"]["time"]
        phantom["patients"] = 36
        config["cohorts"]["other"] = {"phantom": phantom | {"patients": 5, "seed": 1}}
        config["shards"] = 1
        study["phases"] = {"scheme": "calibrated", "backbone": SMALL_BACKBONE, "resamples": 20}
        study |= {"label": list(class_counts), "arms": arms}
        study |= {"test_cohort": "other", "subgroups": ["Sex"]}
        study |= {"backbone": {"size": 42}, "splits": {"folds": 2}, "resamples": 100}
        study |= {"head_training": {"epochs": 3}, "training": {"epochs": 1, "seeds": 1}}

    run_fundusflow(tmp_path, "init", ".", "--example", "phantom-temporal")
    edit_config(tmp_path, extend_config)
    run_fundusflow(tmp_path, "run", "--cores", "1")
    study_directory = tmp_path / "results/studies/time"

    calibration = pd.read_parquet(study_directory / "calibration/cuts.parquet")
    boundaries = calibration.groupby("fold")["seconds"].agg(list)
    assert boundaries[0] != boundaries[1]
    for path in study_directory.glob("models/*/*/seed0/*/model.json"):
        metadata = read_json(path)
        assert metadata["sequence"]["windows"]["Recirculation"] == boundaries[metadata["fold"]]
    frames = pd.read_csv(study_directory / "frames.csv")
    phases = frames.merge(pd.read_csv(study_directory / "phases.csv"), on=["image_id", "fold"])
    assert len(phases) == len(frames)
    assert (phases["phase_x"] == phases["phase_y"]).all()

    predictions = pd.read_parquet(study_directory / "predictions.parquet")
    assert (predictions["logits"].map(len) == predictions["task"].map(class_counts)).all()
    exam_counts = predictions.groupby(["split", "cohort", "task", "arm"]).size()
    assert exam_counts["test", "films"].tolist() == [72] * 4
    assert exam_counts["external", "other"].tolist() == [2 * 10] * 4  # by both folds' models
    scores = pd.read_csv(study_directory / "tables/arms.csv").query("metric == 'auc'")
    assert scores["estimate"].between(0, 1).tolist() == [True] * 8
    for label in class_counts:
        for name in (f"arms_{label}", f"roc_{label}_external", f"filmstrip_{label}"):
            assert (study_directory / f"figures/{name}.png").exists()

    [pretrained_path] = tmp_path.glob("fundusflow-cache/weights/*dinov2*")
    tensor_name = "blocks.0.attn.qkv.weight"
    tuned_state = load_file(
        study_directory / "models/gru_joint/fovea/seed0/model1/model.safetensors"
    )
    update = tuned_state[f"backbone.{tensor_name}"] - load_file(pretrained_path)[tensor_name]
    assert 0 < abs(update).max() < 1e-3


def test_paper_example_runs_on_aptos_layout(tmp_path, real_data):
    schedule_path = real_data / "aptos2023" / "temporal_hyperftype.json"

    def reduce_cost(config):
        study = config["studies"]["temporal"]
        study |= {"backbone": SMALL_BACKBONE, "head_training": {"epochs": 3}, "resamples": 200}
        study["phases"] |= {"backbone": SMALL_BACKBONE, "resamples": 20}
        study["training"] |= {"epochs": 1, "seeds": 1}
        study["label"] = "HyperF_Type"

    def use_schedule(config):
        config["studies"]["temporal"] |= {"schedule": schedule_path.name, "arms": ["gru_joint"]}

    expected_seconds = build_download(schedule_path, tmp_path / "aptos", 40)
    run_fundusflow(tmp_path, "init", ".", "--example", "temporal", "--images", "aptos")
    edit_config(tmp_path, reduce_cost)
    run_fundusflow(tmp_path, "run")
    study_directory = tmp_path / "results/studies/temporal"
    images = pd.read_csv(tmp_path / "results/cohorts/aptos/images.csv", index_col="image_id")
    frames = pd.read_csv(study_directory / "frames.csv")
    paths = frames["image_id"].map(images["image"])
    np.testing.assert_allclose(frames["seconds"], expected_seconds[paths], atol=0.01)
    assert set(paths.str.split("/").str[2]) == set(expected_seconds.index.str.split("/").str[2])
    assert frames.groupby("exam").size().agg(["min", "max"]).tolist() == [1, 12]
    scores = pd.read_csv(study_directory / "tables/arms.csv").dropna(subset="estimate")
    assert scores["arm"].nunique() == 11

    shutil.copy(schedule_path, tmp_path)
    edit_config(tmp_path, use_schedule)
    run_fundusflow(tmp_path, "run")
    frames = pd.read_csv(study_directory / "frames.csv")
    paths = frames["image_id"].map(images["image"]).str.removeprefix("Train/Train/").str.lower()
    schedule = read_schedule(schedule_path).loc[paths]
    assert frames[["split", "seconds"]].to_numpy().tolist() == schedule.to_numpy().tolist()
    published = pd.read_csv(study_directory / "tables/published.csv").set_index(["arm", "class"])
    assert published["published"]["gru_joint", "macro"] == 0.87
    assert 0 <= published["estimate"]["gru_joint", "macro"] <= 1
