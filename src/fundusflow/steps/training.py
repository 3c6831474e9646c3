"""The steps that fetch weights, embed images, train networks and select the final model."""

import logging
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from fundusflow.cohort.metadata import CohortMetadata
from fundusflow.config.cohort import DEFAULT_MAX_SECONDS, TimerBoxes
from fundusflow.config.training import ArmConfig, BackboneConfig, Device, ModelSelection
from fundusflow.core.cache import write_array
from fundusflow.core.files import hash_file, write_atomically
from fundusflow.core.job import Job
from fundusflow.core.records import read_record, validate_settings
from fundusflow.core.tables import PREDICTIONS, read_table, read_tables, write_csv, write_table
from fundusflow.imaging.image_set import ImageSet
from fundusflow.models.inference import embed_images
from fundusflow.models.metadata import (
    WEIGHTS_FILE,
    ModelKey,
    Postprocessing,
    find_saved_model,
    read_model_metadata,
    write_model_metadata,
)
from fundusflow.models.postprocessing import (
    HISTORY,
    build_prediction_rows,
    calibrate_logits,
    fit_postprocessing,
    select_best_model,
)
from fundusflow.models.predictor import load_exam_predictor
from fundusflow.models.sequences import SequenceNetwork
from fundusflow.models.store import download_weights, save_model, save_weights
from fundusflow.models.trainer import Trainer, TrainingInputs, TrainingResult, create_trainer
from fundusflow.phases.windows import PhaseWindows

logger = logging.getLogger(__name__)


def fetch_weights(job: Job) -> None:
    """Copy a backbone's pretrained weights into the project's cache, downloading them once."""
    with write_atomically(job.output["weights"]) as temporary_path:
        shutil.copyfile(download_weights(job.wildcards["model"]), temporary_path)


@validate_settings
def store_weights(job: Job, *, models: list[str]) -> None:
    """Download the pretrained weights of `models` for all of a user's projects, for `prepare`."""
    for model_name in models:
        byte_count = download_weights(model_name).stat().st_size
        logger.info("Weights: %s, %.0f MB", model_name, byte_count / 1e6)


@validate_settings
def embed_units(
    job: Job, *, image_directory: Path, backbone: BackboneConfig, device: Device
) -> None:
    """Write the pretrained backbone's embedding of each of the study's units, in their order."""
    images = _load_images(job, image_directory, read_table(job.input["units"])["image_id"])
    embeddings = embed_images(images, backbone, job.input["weights"], device)
    write_array(embeddings, job.output["embeddings"])


@validate_settings
def embed_frames(
    job: Job, *, image_directory: Path, backbone: BackboneConfig, device: Device
) -> None:
    """Write the embedding of each assigned frame, sorted by ID, for all arms, folds and seeds."""
    image_ids = _list_image_ids(read_table(job.input["assignments"]))
    images = _load_images(job, image_directory, image_ids)
    embeddings = embed_images(images, backbone, job.input["weights"], device)
    write_array(embeddings, job.output["embeddings"])


@validate_settings
def train_network(
    job: Job,
    *,
    cohort: str,
    image_directory: Path,
    arm: ArmConfig,
    timer_boxes: TimerBoxes | None = None,
    max_seconds: float = DEFAULT_MAX_SECONDS,
    device: Device,
) -> None:
    """Train one arm on one task with one seed, in every fold, and save each model."""
    arm_name, task, seed = job.wildcards["arm"], job.wildcards["task"], int(job.wildcards["seed"])
    assignments = read_table(job.input["assignments"])
    inputs = TrainingInputs(
        arm=arm,
        label=read_record(CohortMetadata, job.input["metadata"]).labels[task],
        seed=seed,
        assignments=assignments[assignments["task"] == task],
        images=_load_images(job, image_directory, _list_image_ids(assignments), timer_boxes),
        checkpoint_path=job.input.get("weights"),
        device=device,
        embeddings=np.load(job.input["embeddings"]) if arm.sequence else None,
        windows=read_record(PhaseWindows, job.input["windows"]) if arm.sequence else None,
    )
    trainer = create_trainer(inputs)
    model_groups = inputs.assignments.groupby(["trained_on", "fold"], sort=False)
    predictions, histories = [], []
    for ordinal, ((trained_on, fold), model_assignments) in enumerate(model_groups, 1):
        key = ModelKey(arm_name, task, trained_on, int(fold), seed)
        title = f"{arm_name}, {task}, seed {seed}, model {ordinal} of {len(model_groups)}"
        result = trainer.train_model(model_assignments, title)
        postprocessing = fit_postprocessing(
            result.units, result.logits, inputs.label, arm.training.balance, arm.grading
        )
        logits = calibrate_logits(result.logits, postprocessing)
        predictions.append(
            build_prediction_rows(
                result.units, logits, cohort, arm_name, seed, postprocessing, result.unit
            )
        )
        history = pd.DataFrame(result.history).assign(**key._asdict())
        histories.append(
            history.assign(phase=result.sequence.phase) if result.sequence else history
        )
        directory = job.output["models"] / f"model{ordinal}"
        _save_result(directory, trainer, result, key, postprocessing, max_seconds, job.synthetic)
    write_table(pd.concat(predictions), job.output["predictions"], PREDICTIONS)
    write_table(pd.concat(histories), job.output["history"], HISTORY)


@validate_settings
def select_final_model(job: Job, *, selection: ModelSelection) -> None:
    """Gather the training histories, and copy the best model on validation patients to `final`."""
    history, predictions = (
        read_tables(job.inputs["histories"]),
        read_tables(job.inputs["predictions"]),
    )
    write_table(history, job.output["history"], HISTORY)
    best_model = select_best_model(history, predictions, selection)
    source, destination = find_saved_model(job.inputs["models"], best_model), job.output["final"]
    shutil.copytree(source, destination)
    metadata = read_model_metadata(source)
    if metadata.pretrained_sha256:  # the final model must hold its backbone as well as its head
        predictor = load_exam_predictor(source, pretrained_path=job.inputs["weights"][0])
        network = SequenceNetwork(predictor.network.head, predictor.encoder)
        save_weights(network, destination / WEIGHTS_FILE)
    if metadata.sequence:
        write_model_metadata(metadata.replace(pretrained_sha256=None), destination)


def _list_image_ids(assignments: pd.DataFrame) -> list[str]:
    return sorted(set(assignments["image_id"]))


def _load_images(
    job: Job, directory: Path, image_ids: Iterable[str], timer_boxes: TimerBoxes | None = None
) -> ImageSet:
    table = read_table(job.input["images"])
    return ImageSet(table, directory, job.cache, job.threads, timer_boxes).select_by_id(image_ids)


def _save_result(
    directory: Path,
    trainer: Trainer,
    result: TrainingResult,
    key: ModelKey,
    postprocessing: Postprocessing,
    max_seconds: float,
    synthetic: bool,
) -> None:
    """Write a trained model's directory."""
    inputs, sequence_config = trainer.inputs, trainer.inputs.arm.sequence
    patient_ids = result.units["patient"][result.units["split"] == "train"]
    fields: dict[str, object] = {**vars(inputs.label), **key._asdict()}
    if sequence_config is None:
        fields |= postprocessing.model_dump(exclude_unset=True)
        fields |= {"mirror_views": trainer.config.mirror_views, "training": trainer.config}
    else:
        fields |= {"sequence": result.sequence, "max_seconds": max_seconds}
        if sequence_config.architecture.backbone == "frozen" and inputs.checkpoint_path:
            fields["pretrained_sha256"] = hash_file(inputs.checkpoint_path)
    if inputs.images.timer_boxes:
        fields["timer_boxes"] = inputs.images.timer_boxes
    save_model(
        directory,
        result.weights_path,
        inputs.arm.backbone,
        unit=result.unit,
        ood_statistics=result.ood_statistics,
        trained_with=f"{len(patient_ids)} {result.unit}s of {patient_ids.nunique()} patients",
        synthetic=synthetic,
        **fields,
    )
    write_csv(pd.DataFrame(result.history), directory / "history.csv", synthetic=synthetic)
