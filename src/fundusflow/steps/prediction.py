"""The steps that apply saved models: external validation, and `fundusflow predict`."""

import logging
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from fundusflow.cohort.flow import count_flow, exclude_images
from fundusflow.cohort.selection import (
    TIMED_EXAM_REQUIREMENT,
    apply_timestamps,
    propagate_exam_grades,
    select_eligible_images,
)
from fundusflow.config.labels import Eligibility
from fundusflow.config.training import Device
from fundusflow.core.errors import UserError
from fundusflow.core.job import Job
from fundusflow.core.records import validate_settings
from fundusflow.core.tables import FLOW, PREDICTIONS, read_table, write_csv, write_table
from fundusflow.imaging.image_set import ImageSet
from fundusflow.models.metadata import ModelMetadata, list_saved_models
from fundusflow.models.postprocessing import build_prediction_rows, predict_postprocessed_classes
from fundusflow.models.predictor import Predictor, load_predictor
from fundusflow.stats.calibration import average_exam_logits, compute_disease_scores
from fundusflow.steps.studies import prefix_errors

logger = logging.getLogger("fundusflow")

GRADED_STATUS = "ok"
UNITS_PER_BATCH = 64  # images, or exams
LOG_INTERVAL_SECONDS = 10


@validate_settings
def score_external(
    job: Job,
    *,
    labels: list[str],
    test_cohort: str,
    eligibility: Eligibility,
    image_directory: Path,
    device: Device,
) -> None:
    """Score the test cohort with each of the study's saved models, and count what was scored."""
    models = list_saved_models(job.inputs["models"])
    images = ImageSet(read_table(job.input["images"]), image_directory, job.cache, job.threads)
    units = read_table(job.input["units"])
    if any(metadata.sequence for metadata in models.values()):
        with prefix_errors(job.wildcards["study"]):
            timestamps = read_table(job.input["timestamps"])
            frames = _select_timed_frames(images.table, units, timestamps, labels, eligibility)
        images = images.with_table(frames).select_included()
        if not len(images):
            raise UserError(
                f"No frame is left in the test cohort '{test_cohort}', which "
                + TIMED_EXAM_REQUIREMENT
            )
        flow, directories = count_flow(frames, "Usable images"), list(models)
    else:
        images = images.select_by_id(units["image_id"])
        flow, directories = read_table(job.input["flow"]), sorted(models)
    pretrained_path = next(iter(job.inputs.get("weights", [])), None)
    predictions = []
    for directory in directories:
        grades = images.table[f"label.{models[directory].task}"]
        if grades.notna().any():  # the cohort may have only the study's other labels
            rows = images.table[grades.notna()].assign(truth=grades.dropna().astype(int))
            predictor = load_predictor(directory, device, pretrained_path)
            predictions.append(_score_images(predictor, images.with_table(rows), test_cohort))
    write_table(pd.concat(predictions), job.output["predictions"], PREDICTIONS)
    write_table(flow, job.output["flow"], FLOW)


@validate_settings
def predict_directory(
    job: Job, *, model_directory: Path, image_directory: Path, device: Device
) -> None:
    """Grade the images that `index_new_images` listed, and write one CSV row for each."""
    predictor = load_predictor(model_directory, device, job.input.get("weights"))
    images = ImageSet(read_table(job.input["images"]), image_directory, None, job.threads)
    logits, reasons = _predict_in_batches(predictor, images, job.cache)
    table = _build_grade_table(images.table, logits, reasons, predictor.metadata)
    write_csv(table, job.output["csv"], synthetic=predictor.metadata.synthetic)
    status_counts = table["status"].value_counts().items()
    logger.info("Images: %s.", "; ".join(f"{count:,} {status}" for status, count in status_counts))


def _select_timed_frames(
    images: pd.DataFrame,
    units: pd.DataFrame,
    timestamps: pd.DataFrame,
    labels: list[str],
    eligibility: Eligibility,
) -> pd.DataFrame:
    """Return `images` with `seconds`, and an exclusion reason for each frame that is not scored."""
    images = select_eligible_images(propagate_exam_grades(images, labels), eligibility, labels)
    is_selected = images["exam"].isin(units["exam"])
    images = exclude_images(images, ~is_selected, "patient is in the training cohort")
    return apply_timestamps(images, timestamps)


def _score_images(predictor: Predictor, images: ImageSet, cohort: str) -> pd.DataFrame:
    """Return one model's PREDICTIONS rows for `images`, whose table has their `truth`."""
    metadata, rows = predictor.metadata, images.table
    logits = predictor.predict_logits(images)
    if metadata.unit == "exam":
        rows = rows.drop_duplicates("exam").sort_values("exam")
        logits = logits.loc[rows["exam"]]
    rows = rows.assign(split="external", **metadata.key._asdict())
    return build_prediction_rows(
        rows, logits.to_numpy(), cohort, metadata.arm, metadata.seed, metadata, metadata.unit
    )


def _predict_in_batches(
    predictor: Predictor, images: ImageSet, temporary_root: Path
) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's logits (NaN if it is not graded), and the reason why not, or ""."""
    table, classifies_exams = images.table, predictor.metadata.unit == "exam"
    logits = np.full((len(table), len(predictor.metadata.classes)), np.nan)
    reasons = table["excluded"].to_numpy(object, copy=True)
    is_included = reasons == ""
    unit_indices = pd.factorize(table["exam"])[0] if classifies_exams else is_included.cumsum() - 1
    batch_indices = np.where(is_included, unit_indices // UNITS_PER_BATCH, -1)
    completed_count, log_time = 0, time.monotonic()
    for batch_index in np.unique(batch_indices[is_included]):
        indices = np.flatnonzero(batch_indices == batch_index)
        # A frame is read twice, so it is cached. One cache per batch bounds the disk use.
        with tempfile.TemporaryDirectory(dir=temporary_root) as cache_directory:
            cache = Path(cache_directory) if classifies_exams else None
            batch = replace(images, table=table.iloc[indices], cache=cache)
            logits[indices], reasons[indices] = predictor.predict_in_distribution(batch)
        completed_count += len(indices)
        if time.monotonic() - log_time > LOG_INTERVAL_SECONDS:
            logger.info("%s of %s images", f"{completed_count:,}", f"{is_included.sum():,}")
            log_time = time.monotonic()
    return logits, reasons


def _build_grade_table(
    images: pd.DataFrame, logits: np.ndarray, reasons: np.ndarray, metadata: ModelMetadata
) -> pd.DataFrame:
    """Return the CSV of `predict`. An image with a reason has a status and no grade."""
    is_graded, codes = reasons == "", pd.Series(metadata.codes)
    graded_index, graded_logits = images.index[is_graded], logits[is_graded]
    class_indices = pd.Series(predict_postprocessed_classes(graded_logits, metadata), graded_index)
    table = images[["image"]].assign(
        predicted=class_indices.map(codes), status=np.where(is_graded, GRADED_STATUS, reasons)
    )
    table[[f"p_{name}" for name in metadata.classes]] = softmax(logits, axis=1)
    if point := metadata.operating_point:
        scores = compute_disease_scores(graded_logits, point.lowest_positive)
        table["refer"] = pd.Series(np.where(scores >= point.threshold, "yes", "no"), graded_index)
    if "exam" not in images:
        return table
    table["exam"] = images["exam"]
    if metadata.unit == "image" and is_graded.any():
        exam_ids = images["exam"][is_graded]
        if metadata.per_exam:
            mean_logits = average_exam_logits(graded_logits, exam_ids.to_numpy())
            exam_classes = pd.Series(
                predict_postprocessed_classes(mean_logits, metadata), graded_index
            )
            table["exam_predicted"] = exam_classes.map(codes)
        elif metadata.label.is_severity_scale:
            table["exam_predicted"] = class_indices.groupby(exam_ids).transform("max").map(codes)
    return table
