"""The staging study's steps under unusual settings, on random images and tiny networks."""

import numpy as np
import pandas as pd
import pytest
import timm
from PIL import Image
from safetensors.torch import save_file

from fundusflow.cohort.scales import derive_label
from fundusflow.config.labels import Label, LabelConfig
from fundusflow.core.errors import UserError
from fundusflow.core.files import read_json
from fundusflow.core.tables import IMAGES, read_table, write_table
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.retina import RetinaGeometry
from fundusflow.models.predictor import load_predictor
from fundusflow.steps.training import select_final_model, train_network
from fundusflow.studies.staging.layer_maps import map_layers
from studies.stages import StudyRunner, build_study_config

LABELS = {
    name: Label(classes=classes, codes=classes, scale=scale, ordinal=is_ordinal)
    for name, classes, scale, is_ordinal in [
        ("grade", ["NDR", "SDR", "PPDR", "PDR"], "davis", True),
        ("_disease", ["no / $none", "yes"], "own", True),
        ("category", ["a", "b", "c"], "own", False),
    ]
}
RANDOM_BACKBONE = {"size": 32, "pretrained": False}
FROZEN_BACKBONE = {"model": "test_convnext", "size": 32, "frozen_stages": 4, "pooling": "avgmax"}
TRAINING = {"epochs": 1, "augment": False, "mirror_views": False, "precision": "full"}


def write_cohort(runner, has_patient_ids):
    """Write 24 patients: 0 to 11 have two images of each eye, and the others one."""
    rng, rows = np.random.default_rng(0), []
    geometry = RetinaGeometry(32, 32, [(0, 0), (31, 0), (31, 31), (0, 31)], []).to_json()
    for index in range(24):
        for view in ("L1", "R1", "L2", "R2")[: 4 if index < 12 else 2]:
            name, pixels = f"{index}{view}.png", rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(runner.root / name)
            patient, eye = (f"P{index}", f"{index}{view[0]}") if has_patient_ids else (name, name)
            row = {"image": name, "image_id": name, "field": geometry, "eye": eye, "exam": eye}
            row |= {f"label.{key}": index % len(label.classes) for key, label in LABELS.items()}
            rows.append(row | {"patient": patient, "group": patient, "width": 32, "height": 32})
    images = pd.DataFrame(rows)
    empty_columns = {name: "" for name in [*IMAGES.names, "orientation"] if name not in images}
    write_table(images.assign(**empty_columns), runner.get_path("images"), IMAGES)
    runner.write_metadata(LABELS, has_patient_ids)


def train_models(runner):
    root, config = runner.root, runner.config
    arm, task = config.get_arms()["_net"], config.label
    inputs = runner.get_paths("images", "metadata", "assignments")
    if arm.backbone.pretrained:
        inputs["weights"] = root / "weights.safetensors"
        save_file(timm.create_model(arm.backbone.model).state_dict(), inputs["weights"])
    outputs = {name: root / "run" / name for name in ("predictions", "history", "models")}
    job = runner.build_job(inputs, outputs, arm="_net", task=task, seed="0")
    train_network(job, cohort="c", image_directory=root, arm=arm, timer_boxes=None, device="cpu")
    runner.gather_predictions([outputs["predictions"]])
    run_files = {name: [outputs[name]] for name in ("predictions", "models")}
    run_files |= {"histories": [outputs["history"]], "weights": []}
    job = runner.build_job(
        run_files, runner.get_paths("history") | {"final": root / "models/final"}
    )
    select_final_model(job, selection=config.get_model_selection())
    job = runner.build_job(inputs | run_files, {"maps": root / "maps"})
    map_layers(job, task=task, image_directory=root, device="cpu")


def run_study(root, backbone, label, has_patient_ids=True, render=False, **overrides):
    settings = {"label": label, "splits": {"folds": 2}, "resamples": 100, "training": TRAINING}
    config = build_study_config("staging", **settings | overrides, backbones={"_net": backbone})
    runner = StudyRunner(root, config)
    write_cohort(runner, has_patient_ids)
    runner.select_sample()
    runner.plan_study()
    train_models(runner)
    runner.analyse_study()
    if render:
        runner.score_subgroups()
        runner.render_tables()
        runner.render_figures()
    return read_table(runner.get_path("predictions")), read_table(root / "data/metrics.parquet")


def test_holdouts_from_eyes_photographed_once_without_validation(tmp_path):
    settings = {"holdouts": 3, "holdout_from": "photographed_once", "refit": False}
    settings["splits"] = {"test": 0.1, "validation": 0}
    predictions, _ = run_study(tmp_path, FROZEN_BACKBONE, "grade", render=True, **settings)
    assert set(predictions["split"]) == {"test"}
    assert predictions["patient"].str[1:].astype(int).min() >= 12
    assert pd.read_csv(tmp_path / "tables/by_split.csv")["median"].tolist().count(True) == 1
    assert read_json(tmp_path / "models/final/model.json")["operating_point"] is None
    assert "Calibration: `none`" in (tmp_path / "models/final/MODEL_CARD.md").read_text("utf-8")
    text = "".join(path.read_text("utf-8") for path in (tmp_path / "tables").glob("*.json"))
    assert "Data were split at the patient level" in text and "temperature" not in text


def test_too_few_holdout_candidates_are_counted_in_the_error(tmp_path):
    settings = {"holdouts": 1, "holdout_from": "photographed_once", "splits": {"test": 0.4}}
    with pytest.raises(UserError, match=r"studies\.s: only 24 of 72 images"):
        run_study(tmp_path, FROZEN_BACKBONE, "grade", **settings)


def test_binary_label_without_patient_ids_and_with_special_characters(tmp_path):
    backbone = RANDOM_BACKBONE | {"model": "test_vit"}
    _, metrics = run_study(tmp_path, backbone, "_disease", has_patient_ids=False, render=True)
    assert set(metrics["level"]) == {"image"}
    operating_point = read_json(tmp_path / "models/final/model.json")["operating_point"]
    assert operating_point["lowest_positive"] == 1
    assert (tmp_path / "figures/confusion__disease.png").exists()


@pytest.mark.parametrize(
    "backbone",
    [
        FROZEN_BACKBONE,
        pytest.param(
            RANDOM_BACKBONE | {"model": "swin_tiny_patch4_window7_224"}, marks=pytest.mark.slow
        ),
    ],
    ids=["frozen", "swin"],
)
def test_refitted_model_reproduces_its_stored_logits(tmp_path, backbone):
    predictions, metrics = run_study(tmp_path, backbone, "category")
    assert set(metrics["level"]) == {"image", "eye"}
    assert "quadratic_kappa" not in set(metrics["metric"])
    predictions = predictions.query("fold == -1")
    images = ImageSet(read_table(tmp_path / "cohort/images.parquet"), tmp_path)
    predictor = load_predictor(tmp_path / "models/final")
    logits = predictor.predict_logits(images.select_by_id(predictions["unit_id"]))
    np.testing.assert_allclose(logits, np.stack(predictions["logits"]), atol=1e-4)


@pytest.mark.parametrize(("group_count", "is_ordinal"), [(2, True), (3, False)])
def test_grouped_lesion_types_are_ordinal_only_if_binary(group_count, is_ordinal):
    groups = {name: [name] for name in ("None", "Leakage", "Pooling")[:group_count]}
    config = LabelConfig(source_label="type", groups=groups)
    _, label = derive_label(config, LabelConfig(scale="hyperfluorescence"))
    assert label.ordinal == is_ordinal
