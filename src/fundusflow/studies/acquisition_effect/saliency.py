"""Grad-CAM of one arm on a sample of test images, each under the model that was tested on it."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import softmax

from fundusflow.config.studies.acquisition_effect import SaliencyConfig
from fundusflow.config.training import Device
from fundusflow.core.cache import write_array
from fundusflow.core.job import Job
from fundusflow.core.records import read_record, validate_settings, write_record
from fundusflow.core.tables import (
    ALL_LEVELS,
    BOOLEAN,
    INTEGER,
    NUMBER,
    TEXT,
    TableSchema,
    read_table,
    write_result_tables,
    write_table,
)
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.redaction import load_redacted_squares
from fundusflow.models.metadata import list_saved_models
from fundusflow.models.predictor import load_image_predictor
from fundusflow.models.saliency import NoFeatureMapError, compute_saliency
from fundusflow.stats.attention import compare_attention_spread, compute_attention_spread, on_retina
from fundusflow.stats.metrics import get_predicted_classes
from fundusflow.studies.acquisition_effect.design import (
    SALIENCY_SUMMARY_FILE,
    EffectDesign,
    SaliencySummary,
)

MODEL_KEYS = ["trained_on", "fold"]
# One row per map in `maps.npy`, in the same order.
SALIENCY_IMAGES = TableSchema(
    {
        "trained_on": TEXT,
        "fold": INTEGER,
        "image_id": TEXT,
        "patient": TEXT,
        "level": TEXT,
        "truth": INTEGER,
        "predicted": INTEGER,
        "probability": NUMBER,  # of the predicted class
        "spread": NUMBER,  # the percentage of the retina that holds half of the map
        "example": BOOLEAN,  # whether its pixels are in `examples.npy`
    }
)


@validate_settings
def map_saliency(
    job: Job,
    *,
    image_directory: Path,
    saliency: SaliencyConfig,
    device: Device,
    resample_count: int,
    seed: int,
) -> None:
    """Compute the Grad-CAM maps of one training run, and compare their spread between levels.

    If the network has no usable feature map, only the summary is written, with that reason.
    """
    output_directory = job.output["saliency"]
    design = read_record(EffectDesign, job.input["design"])
    saved_models = list_saved_models([job.input["models"]])
    metadata = next(iter(saved_models.values()))
    sample = sample_test_images(
        read_table(job.input["assignments"]), metadata.task, saliency.images
    )
    sample = join_predictions(sample, read_table(job.input["predictions"]))
    cohort_images = ImageSet(
        read_table(job.input["images"]), image_directory, job.cache, job.threads
    )
    summary = SaliencySummary(
        arm=metadata.arm,
        task=metadata.task,
        classes=metadata.classes,
        seed=metadata.seed,
        factor=design.factor,
        levels=design.levels,
        layer=saliency.layer,
        max_images_per_level=saliency.images,
        has_pooled_model=bool((sample["trained_on"] == ALL_LEVELS).all()),
    )
    model_directories = {
        (model.trained_on, model.fold): directory for directory, model in saved_models.items()
    }
    try:
        model_outputs = [
            compute_saliency(
                load_image_predictor(model_directories[model_key], device),
                cohort_images.select_by_id(rows["image_id"]),
                saliency.layer,
                rows["predicted"].to_numpy(),
            )
            for model_key, rows in sample.groupby(MODEL_KEYS, sort=False)
        ]
    except NoFeatureMapError:
        reason = "at this input size it has no feature map that Grad-CAM can use"
        summary = summary.replace(failure_reason=reason)
        write_record(summary, output_directory / SALIENCY_SUMMARY_FILE)
        return

    maps, backbone = np.concatenate(model_outputs)["map"], metadata.backbone
    sample_images = cohort_images.select_by_id(sample["image_id"])
    squares = sample_images.load_squares(backbone.size, backbone.margin)
    sample["spread"] = [
        compute_attention_spread(on_retina(coarse_map, pixels))
        for coarse_map, pixels in zip(maps, squares, strict=True)
    ]
    sample["example"] = select_examples(sample)
    write_table(
        sample, output_directory / "images.parquet", SALIENCY_IMAGES, synthetic=job.synthetic
    )
    level_spreads = compare_attention_spread(sample, design.levels, resample_count, seed)
    write_result_tables({"spread": level_spreads}, output_directory, synthetic=job.synthetic)
    write_array(maps, output_directory / "maps.npy")
    example_images = cohort_images.select_by_id(sample["image_id"][sample["example"]])
    example_squares = load_redacted_squares(example_images, backbone.size, backbone.margin)
    write_array(example_squares, output_directory / "examples.npy")
    summary = summary.replace(
        grid_size=maps.shape[1],
        is_hirescam=backbone.model.startswith("convnext") and saliency.layer == "auto",
    )
    write_record(summary, output_directory / SALIENCY_SUMMARY_FILE)


def sample_test_images(
    assignments: pd.DataFrame, task: str, max_images_per_level: int
) -> pd.DataFrame:
    """Sample the test images of each level evenly over the grades, and sort them by model.

    An ID is a hash of the file, so the order of IDs is random and independent of any result.
    """
    rows = assignments[(assignments["task"] == task) & (assignments["split"] == "test")]
    is_pooled = rows["trained_on"] == ALL_LEVELS
    rows = rows[is_pooled if is_pooled.any() else rows["trained_on"] == rows["level"]]
    rows = rows.sort_values(["image_id", "fold"]).drop_duplicates("image_id")
    ranks_within_grade = rows.groupby(["level", "truth"]).cumcount().to_numpy()
    interleaved_rows = rows.iloc[ranks_within_grade.argsort(kind="stable")]
    sample = interleaved_rows.groupby("level").head(max_images_per_level)
    sort_keys = [*MODEL_KEYS, "image_id"]
    sample = sample[[*sort_keys, "patient", "level", "truth"]]
    return sample.sort_values(sort_keys, ignore_index=True)


def join_predictions(sample: pd.DataFrame, predictions: pd.DataFrame) -> pd.DataFrame:
    """Add the class that the study predicted for each image, and its probability."""
    keys = [*MODEL_KEYS, "image_id"]
    rows = sample[keys].merge(predictions.rename(columns={"unit_id": "image_id"}), "left", keys)
    class_indices = get_predicted_classes(rows)
    probabilities = softmax(np.stack(rows["logits"]), axis=1)
    return sample.assign(
        predicted=class_indices, probability=probabilities[rows.index, class_indices]
    )


def select_examples(sample: pd.DataFrame) -> np.ndarray:
    """Return a mask of one image per grade and level: the median in spread of the correct ones.

    Where no prediction is correct, it is the median of all the images.
    """
    example_indices = []
    for _, rows in sample.groupby(["truth", "level"]):
        correct_rows = rows[rows["predicted"] == rows["truth"]]
        candidates = correct_rows if len(correct_rows) else rows
        candidates = candidates.sort_values("spread", kind="stable")
        example_indices.append(candidates.index[max(0, candidates["spread"].count() - 1) // 2])
    is_example: np.ndarray = sample.index.isin(example_indices)
    return is_example
