"""Training, selection and prediction in turn, on a few random frames and a tiny random backbone."""

import shutil

import cv2
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage, generate_uid
from safetensors.torch import load_file, save_file
from scipy.special import logit, softmax

from fundusflow.cohort.ingest import ingest_directory
from fundusflow.cohort.metadata import CohortMetadata, CohortSize
from fundusflow.config.labels import Label
from fundusflow.config.studies.temporal import TemporalConfig
from fundusflow.config.training import (
    SEQUENCE_ARCHITECTURES,
    ArmConfig,
    BackboneConfig,
    GradingConfig,
    ModelSelection,
    TrainingConfig,
)
from fundusflow.core.errors import UserError
from fundusflow.core.files import read_json, write_json
from fundusflow.core.job import Job
from fundusflow.core.records import write_record
from fundusflow.core.tables import read_table
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.retina import RetinaGeometry
from fundusflow.models.exams import select_frames
from fundusflow.models.metadata import read_model_metadata, write_model_metadata
from fundusflow.models.postprocessing import select_best_model
from fundusflow.models.predictor import load_predictor
from fundusflow.models.store import find_pretrained_weights
from fundusflow.phases.windows import (
    PhaseWindows,
    map_times_to_phases,
    resolve_windows,
    serialize_windows,
)
from fundusflow.steps import prediction
from fundusflow.steps.new_images import index_new_images
from fundusflow.steps.prediction import predict_directory, score_external
from fundusflow.steps.training import embed_frames, select_final_model, train_network

STUDY = TemporalConfig(
    kind="temporal",
    cohort="c",
    label="y",
    arms=list(SEQUENCE_ARCHITECTURES),
    backbone={"model": "test_vit", "size": 32},
    head={"width": 8, "components": 4},
    head_training={"epochs": 2},
    training={"epochs": 1, "precision": "full"},
)
BACKBONE = BackboneConfig(model="test_vit", size=32, frozen_stages=0)
ARMS = STUDY.get_arms() | {
    "image": ArmConfig(
        backbone=BACKBONE, training=TrainingConfig(epochs=1), grading=GradingConfig()
    )
}
EXAM_LENGTHS = [1, 20, 2, 5, 3, 7, 4, 1, 6, 3]
EXAM_SPLITS = ["train"] * 5 + ["validation"] * 2 + ["test"] * 3
FILE_NAMES = ["images", "timestamps", "metadata", "units", "flow", "assignments", "windows"]
FILE_NAMES += ["predictions", "history", "final", "names", "csv"]


def build_job(directory, arm="", **input_lists):
    paths = {name: directory / name for name in FILE_NAMES} | {"models": directory / "models" / arm}
    paths["embeddings"] = directory / "embeddings.npy"
    paths["weights"] = directory / "weights.safetensors"
    wildcards = {"study": "s", "arm": arm, "task": "y", "seed": "0"}
    return Job(paths, paths, directory / "cache", input_lists, wildcards)


def train_arm(directory, arm, timer_boxes=None, **settings):
    """Return the arm's predictions by unit, and its model's directory."""
    settings |= {"image_directory": directory, "timer_boxes": timer_boxes, "device": "cpu"}
    train_network(build_job(directory, arm), cohort="c", arm=ARMS[arm].to_json(), **settings)
    predictions = read_table(directory / "predictions").set_index("unit_id")
    return predictions, directory / "models" / arm / "model1"


def load_frames(directory):
    return ImageSet(read_table(directory / "timestamps"), directory, directory / "cache")


def disable_ood_limit(model_directory):
    metadata = read_model_metadata(model_directory)
    statistics = metadata.ood_statistics.replace(limit=1e9)
    write_model_metadata(metadata.replace(ood_statistics=statistics), model_directory)


def run_predict(model_directory, image_directory, work_directory):
    """Run both steps of `fundusflow predict` on every file, and return the CSV by image."""
    job = build_job(work_directory)
    job.cache.mkdir(exist_ok=True)
    write_json(sorted(path.name for path in image_directory.iterdir()), job.input["names"])
    directories = {"model_directory": model_directory, "image_directory": image_directory}
    index_new_images(job, **directories)
    predict_directory(job, **directories, device="cpu")
    return pd.read_csv(job.output["csv"], index_col="image")


def draw_retina():
    rows, columns = np.indices((256, 256))
    texture = np.random.default_rng(0).integers(98, 102, (256, 256))
    return (texture * (np.hypot(rows - 128, columns - 128) < 120)).astype(np.uint8)


def write_dicom(path, modality):
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
    dataset.SOPClassUID, dataset.SOPInstanceUID = SecondaryCaptureImageStorage, generate_uid()
    dataset.Modality = modality
    dataset.set_pixel_data(draw_retina(), "MONOCHROME2", 8)
    dataset.save_as(path, enforce_file_format=True)


@pytest.fixture(scope="module")
def study_directory(tmp_path_factory):
    """The inputs of training, for ten exams of one patient each."""
    directory, rng, rows = tmp_path_factory.mktemp("study"), np.random.default_rng(0), []
    geometry = RetinaGeometry(32, 32, [(0, 0), (31, 0), (31, 31), (0, 31)], []).to_json()
    for index, (length, split) in enumerate(zip(EXAM_LENGTHS, EXAM_SPLITS, strict=True)):
        identifiers = dict.fromkeys(("patient", "group", "eye", "exam"), f"P{index}")
        for frame_index, seconds in enumerate(rng.uniform(20, 900, length)):
            name = f"{index}_{frame_index}.png"
            Image.fromarray(rng.integers(256, size=(32, 32), dtype=np.uint8)).save(directory / name)
            row = {"image": name, "image_id": name, "field": geometry, "seconds": seconds}
            rows.append(row | identifiers | {"label.y": index % 2, "split": split})
    frames = pd.DataFrame(rows).assign(excluded="", side="", given_split="", orientation="")
    frames.drop(columns=["seconds", "split"]).to_parquet(directory / "images")
    frames.drop(columns="split").to_parquet(directory / "timestamps")
    windows = resolve_windows("aptos2023")
    write_record(PhaseWindows(windows={"0": serialize_windows(windows)}), directory / "windows")
    frames["phase"] = map_times_to_phases(frames["seconds"].to_numpy(), windows)
    frames = frames.assign(task="y", trained_on="all", fold=0, truth=frames["label.y"])
    select_frames(frames, STUDY.frames, len(windows)).to_parquet(directory / "assignments")
    metadata = CohortMetadata(
        labels={"y": Label(classes=["no", "yes"], codes=["no", "yes"], ordinal=False)},
        agreement={},
        warnings=[],
        has_patient_ids=True,
        sheet_sha256=None,
        file_count=len(frames),
        images_hash="",
        size=CohortSize(),
    )
    write_record(metadata, directory / "metadata")
    torch.manual_seed(0)
    state = timm.create_model("test_vit", img_size=32).state_dict()
    save_file(state, directory / "weights.safetensors")
    embed_frames(build_job(directory), image_directory=directory, backbone=BACKBONE, device="cpu")
    return directory


@pytest.fixture
def weights_path(study_directory):
    return study_directory / "weights.safetensors"


@pytest.mark.parametrize("arm", ARMS)
def test_standalone_final_model_reproduces_stored_logits(study_directory, weights_path, arm):
    predictions, model_directory = train_arm(study_directory, arm)
    shutil.rmtree(study_directory / "final", ignore_errors=True)
    job = build_job(
        study_directory,
        predictions=[study_directory / "predictions"],
        histories=[study_directory / "history"],
        models=[model_directory.parent],
        weights=[weights_path],
    )
    select_final_model(job, selection=STUDY.get_model_selection())
    images = load_frames(study_directory)
    frames = images.table.sample(frac=1, random_state=0)
    untimed_frame = frames[:1].assign(image_id="untimed", exam="untimed", seconds=np.nan)
    predictor = load_predictor(study_directory / "final")
    logits = predictor.predict_logits(images.with_table(pd.concat([frames, untimed_frame])))
    expected_units = {*frames["image_id"], "untimed"} if arm == "image" else set(frames["exam"])
    assert set(logits.index) == expected_units
    expected_logits = np.stack(predictions["logits"])
    np.testing.assert_allclose(logits.loc[predictions.index], expected_logits, atol=1e-4)


def test_joint_training_updates_backbone(study_directory, weights_path):
    state = load_file(train_arm(study_directory, "gru_joint")[1] / "model.safetensors")
    initial_weight = load_file(weights_path)["patch_embed.proj.weight"]
    assert 0 < (state["backbone.patch_embed.proj.weight"] - initial_weight).abs().max() < 1e-3


def test_weights_do_not_depend_on_test_exams(study_directory, tmp_path):
    predictions, model_directory = train_arm(study_directory, "gru_pca")
    ignored_files = shutil.ignore_patterns("cache")
    study_copy = shutil.copytree(study_directory, tmp_path / "copy", ignore=ignored_files)
    frames = read_table(study_directory / "assignments").sort_values("image_id")
    embeddings = np.load(study_directory / "embeddings.npy")
    embeddings[frames["split"] == "test"] += 5
    np.save(study_copy / "embeddings.npy", embeddings)
    shifted_predictions, model_copy = train_arm(study_copy, "gru_pca")
    checkpoint_contents = [
        (path / "model.safetensors").read_bytes() for path in (model_directory, model_copy)
    ]
    assert checkpoint_contents[0] == checkpoint_contents[1]
    is_changed = np.stack(predictions["logits"]) != np.stack(shifted_predictions["logits"])
    assert (is_changed.any(axis=1) == (predictions["split"] == "test")).all()


@pytest.mark.parametrize("arm", ["image", "gru_joint"])
def test_cached_model_is_not_retrained(study_directory, monkeypatch, arm):
    expected, _ = train_arm(study_directory, arm)
    monkeypatch.setattr("fundusflow.models.trainer.fit_network", None)
    pd.testing.assert_frame_equal(train_arm(study_directory, arm)[0], expected)


def test_frame_influence_is_leave_one_out_log_odds(study_directory, weights_path):
    predictor = load_predictor(train_arm(study_directory, "gru_frozen")[1], "cpu", weights_path)
    images = load_frames(study_directory)
    exam = predictor.select_frames(images.with_table(images.table.query("exam == 'P4'")))
    variants = [exam, *(exam.with_table(exam.table.drop(index)) for index in exam.table.index)]
    logits = np.concatenate([predictor.predict_logits(variant) for variant in variants])
    log_odds = logit(softmax(logits, axis=1)[:, 1])
    influence = predictor.compute_frame_influence(exam, 1)
    np.testing.assert_allclose(influence, log_odds[0] - log_odds[1:], atol=1e-5)


def test_head_only_model_requires_its_pretrained_weights(
    study_directory, weights_path, monkeypatch
):
    model_directory = train_arm(study_directory, "gru_frozen")[1]
    other_weights_path = model_directory / "model.safetensors"
    monkeypatch.setattr("fundusflow.models.store.download_weights", lambda _: weights_path)
    assert find_pretrained_weights(model_directory, None) == weights_path
    assert find_pretrained_weights(model_directory, weights_path) == weights_path
    monkeypatch.setattr("fundusflow.models.store.download_weights", lambda _: other_weights_path)
    for path in (None, other_weights_path, study_directory / "missing"):
        with pytest.raises(UserError, match="trained on other weights"):
            find_pretrained_weights(model_directory, path)


@pytest.mark.parametrize("arm", ["image", "times_only", "gru_frozen", "gru_joint"])
def test_out_of_distribution_images_are_rejected(study_directory, weights_path, arm):
    predictor = load_predictor(train_arm(study_directory, arm)[1], "cpu", weights_path)
    Image.new("RGB", (32, 32), "red").save(study_directory / "red.png")
    Image.new("L", (32, 32), 255).save(study_directory / "white.png")
    images, names = load_frames(study_directory), ["1_0.png", "red.png", "white.png"]
    images = images.with_table(images.table[:3].assign(image=names, image_id=names))
    reasons = predictor.detect_out_of_distribution(images)
    assert reasons[0] == "" and reasons[1].startswith("in colour")
    assert reasons[2] == ("" if arm == "times_only" else "unlike the training images")
    logits, rejections = predictor.predict_in_distribution(images)
    assert list(rejections) == list(reasons)
    assert list(np.isnan(logits).all(axis=1)) == list(reasons != "")


def test_external_exams_are_scored_or_counted_as_excluded(study_directory, tmp_path):
    predictions, model_directory = train_arm(study_directory, "gru_joint")
    images = read_table(study_directory / "images")
    excluded_exams = sorted(set(images["exam"]) - set(predictions.index))[:4]
    shared_exam, untimed_exam, ungraded_exam, treated_exam = excluded_exams
    images["sheet.Laser"] = np.where(images["exam"] == treated_exam, "yes", "no")
    images["label.y"] = images["label.y"].mask(images["exam"] == ungraded_exam)
    images.to_parquet(tmp_path / "images")
    images[images["exam"] != shared_exam].to_parquet(tmp_path / "units")
    timestamps = read_table(study_directory / "timestamps")
    timestamps[timestamps["exam"] != untimed_exam].to_parquet(tmp_path / "timestamps", index=False)
    job = build_job(tmp_path, models=[model_directory.parent])
    settings = {"test_cohort": "other", "image_directory": study_directory, "device": "cpu"}
    settings["eligibility"] = {"exclude": {"laser": {"column": "Laser", "is": "yes"}}}
    score_external(job, labels=["y"], **settings)
    logits = read_table(tmp_path / "predictions").set_index("unit_id")["logits"]
    assert set(logits.index) == set(images["exam"]) - set(excluded_exams)
    expected_logits = np.stack(predictions["logits"])
    np.testing.assert_allclose(np.stack(logits[predictions.index]), expected_logits, atol=1e-4)
    removed_counts = read_table(tmp_path / "flow").set_index("step")["removed"]
    reasons = ["patient is in the training cohort", "no valid time", "no grade", "laser"]
    assert list(removed_counts[reasons]) == list(images["exam"].value_counts()[excluded_exams])

    images.assign(**{"label.y": np.nan, "label.z": 0}).to_parquet(tmp_path / "images")
    model_copy = shutil.copytree(model_directory, tmp_path / "z" / "model1")
    write_model_metadata(read_model_metadata(model_copy).replace(task="z"), model_copy)
    job.inputs["models"].append(model_copy.parent)
    score_external(job, labels=["z", "y"], **settings)
    assert set(read_table(tmp_path / "predictions")["task"]) == {"z"}


def test_external_images_reproduce_stored_predictions(study_directory, tmp_path):
    expected, model_directory = train_arm(study_directory, "image")
    shutil.copy(study_directory / "images", tmp_path)
    expected.reset_index(names="image_id").to_parquet(tmp_path / "units")
    flow = pd.DataFrame([{"step": "All", "patients": 5, "eyes": 5, "images": 21, "removed": 0}])
    flow.to_parquet(tmp_path / "flow")
    settings = {"test_cohort": "other", "image_directory": study_directory, "device": "cpu"}
    job = build_job(tmp_path, models=[model_directory.parent])
    score_external(job, labels=["y"], eligibility={}, **settings)
    actual = read_table(tmp_path / "predictions").set_index("unit_id")
    columns = expected.columns.drop("logits")
    pd.testing.assert_frame_equal(
        actual[columns], expected[columns].assign(cohort="other", split="external")
    )
    np.testing.assert_allclose(np.stack(actual["logits"]), np.stack(expected["logits"]), atol=0.05)
    pd.testing.assert_frame_equal(read_table(tmp_path / "flow"), flow)


def test_predict_applies_training_timer_box(study_directory, tmp_path):
    timer_box, image_directory = [60, 100, 200, 150], tmp_path / "new"
    image_directory.mkdir()
    pixels = cv2.putText(draw_retina(), "1:23", (80, 135), cv2.FONT_HERSHEY_SIMPLEX, 0.7, 255, 2)
    Image.fromarray(pixels).save(image_directory / "a.png")
    assert "timer_boxes" not in read_json(train_arm(study_directory, "image")[1] / "model.json")
    model_directory = train_arm(study_directory, "image", timer_box)[1]
    disable_ood_limit(model_directory)
    probabilities = run_predict(model_directory, image_directory, tmp_path).filter(like="p_")
    expected_images = ingest_directory(image_directory, ["a.png"], timer_boxes=timer_box)
    [geometry] = read_table(tmp_path / "images")["field"]
    assert geometry == expected_images.table["field"][0]
    assert geometry != ingest_directory(image_directory, ["a.png"]).table["field"][0]
    expected_logits = load_predictor(model_directory).predict_logits(expected_images)
    np.testing.assert_allclose(probabilities, softmax(expected_logits, axis=1), atol=1e-9)


@pytest.mark.parametrize(("max_seconds", "reason"), [(1200, "no valid time"), (3600, "")])
def test_predict_applies_training_time_limit(
    study_directory, phantom, tmp_path, max_seconds, reason
):
    model_directory = train_arm(study_directory, "gru_frozen", max_seconds=max_seconds)[1]
    Image.open(phantom[0] / "images" / phantom[1]["File"][1]).save(tmp_path / "a.png")
    (tmp_path / "sheet.csv").write_text("File,Time\na.png,1500\n")
    source = {"images": tmp_path, "sheet": tmp_path / "sheet.csv", "columns": {"image": "File"}}
    job = build_job(tmp_path)
    write_json(["a.png"], job.input["names"])
    index_new_images(
        job,
        model_directory=model_directory,
        image_directory=tmp_path,
        source=source,
        time_column="Time",
    )
    assert read_table(tmp_path / "images")["excluded"].tolist() == [reason]


@pytest.mark.parametrize("arm", ["image", "gru_joint"])
def test_predict_rejects_dicom_maps(study_directory, tmp_path, arm):
    model_directory, image_directory = train_arm(study_directory, arm)[1], tmp_path / "new"
    disable_ood_limit(model_directory)
    image_directory.mkdir()
    write_dicom(image_directory / "map.dcm", "OPM")
    write_dicom(image_directory / "photograph.dcm", "OP")
    table = run_predict(model_directory, image_directory, tmp_path)
    assert table["status"]["map.dcm"] == "not a photograph"
    assert table.loc["map.dcm"].filter(regex="^p_|^predicted").isna().all()
    # The frame has no time, which only a model of exams needs.
    assert (table["status"]["photograph.dcm"] == "ok") == (arm == "image")
    assert table["status"]["photograph.dcm"] != "not a photograph"


@pytest.mark.parametrize("arm", ["image", "gru_frozen", "gru_joint"])
def test_predict_is_independent_of_batch_size(
    study_directory, weights_path, tmp_path, monkeypatch, arm
):
    predictions, model_directory = train_arm(study_directory, arm)
    disable_ood_limit(model_directory)
    frames = read_table(study_directory / "timestamps").sample(frac=1, random_state=0)
    frames.loc[frames["exam"] == "P2", "excluded"] = "no valid time"
    frames.to_parquet(tmp_path / "images", index=False)
    shutil.copy(weights_path, tmp_path)
    job = build_job(tmp_path)
    job.cache.mkdir()
    monkeypatch.setattr(prediction, "UNITS_PER_BATCH", 3)
    predict_directory(
        job, model_directory=model_directory, image_directory=study_directory, device="cpu"
    )
    table = pd.read_csv(job.output["csv"])
    assert list(table["image"]) == list(frames["image"])
    assert list(table["status"]) == list(frames["excluded"].replace("", "ok"))
    table = table[table["status"] == "ok"]
    unit_ids = table["image" if arm == "image" else "exam"]
    is_stored = unit_ids.isin(predictions.index)
    expected = softmax(np.stack(predictions["logits"][unit_ids[is_stored]]), axis=1)
    np.testing.assert_allclose(table[is_stored].filter(like="p_"), expected, atol=1e-5)
    assert list(job.cache.iterdir()) == []


def build_history(*rows):
    columns = ["arm", "trained_on", "fold", "validation_accuracy"][: len(rows[0])]
    return pd.DataFrame(rows, columns=columns).assign(task="y", seed=0, kept=True)


def simulate_predictions(signal_by_arm, split):
    rng, labels, tables = np.random.default_rng(0), np.arange(120) % 3, []
    for arm, signal in signal_by_arm.items():
        logits = rng.normal(size=(120, 3)) + signal * np.eye(3)[labels]
        table = pd.DataFrame({"patient": range(120), "truth": labels, "logits": list(logits)})
        tables.append(
            table.assign(arm=arm, task="y", trained_on="all", fold=0, seed=0, split=split)
        )
    return pd.concat(tables)


def test_auc_selection_skips_controls_and_ignores_test_exams():
    arms, selection = ("gru_shuffled", "gru_joint", "gru_frozen"), STUDY.get_model_selection()
    history = build_history(*((arm, "all", 0) for arm in arms))

    def simulate_split(signals, split):
        return simulate_predictions(dict(zip(arms, signals, strict=True)), split)

    predictions = [simulate_split((3, 1, 2), "validation"), simulate_split((9, 9, -9), "test")]
    assert select_best_model(history, pd.concat(predictions), selection)["arm"] == "gru_frozen"
    test_predictions = simulate_split((9, 0.5, 9), "test")
    assert select_best_model(history, test_predictions, selection)["arm"] == "gru_joint"


def test_accuracy_selection_takes_refitted_model_of_best_pooled_arm():
    history = build_history(
        ("a", "all", 0, 0.9),
        ("a", "all", -1, 0.2),
        ("a", "Late", 0, 1.0),
        ("b", "all", 0, 0.7),
        ("b", "all", 1, 0.8),
        ("b", "all", -1, 0.6),
    )
    selection = ModelSelection(task="y", metric="accuracy")
    assert list(select_best_model(history, pd.DataFrame(), selection)[["arm", "fold"]]) == ["b", -1]
    fold_history = history[(history["fold"] >= 0) & (history["arm"] == "b")]
    assert select_best_model(fold_history, pd.DataFrame(), selection)["fold"] == 1
