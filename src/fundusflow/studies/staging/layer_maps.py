"""Middle-layer activations and Grad-CAM of each network, on one test image of each grade."""

from pathlib import Path

import numpy as np
import pandas as pd

from fundusflow.config.training import Device
from fundusflow.core.job import Job
from fundusflow.core.records import validate_settings
from fundusflow.core.tables import read_table, write_result_tables
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.redaction import load_redacted_squares
from fundusflow.models.metadata import list_saved_models
from fundusflow.models.predictor import load_image_predictor
from fundusflow.models.saliency import NoFeatureMapError, compute_activation_maps, grad_cam

MAX_GRADE_COUNT = 6


@validate_settings
def map_layers(job: Job, *, task: str, image_directory: Path, device: Device) -> None:
    """Write the maps of each network's first fold, and a table of the images that they show."""
    examples = _select_examples(read_table(job.input["assignments"]), task)
    images = ImageSet(read_table(job.input["images"]), image_directory, job.cache)
    images = images.select_by_id(examples["image_id"])
    models = list_saved_models(job.inputs["models"])
    model_directories = sorted(path for path, model in models.items() if model.fold == 0)
    job.output["maps"].mkdir(parents=True)
    index_tables = []
    for index, directory in enumerate(model_directories):
        predictor, model = load_image_predictor(directory, device), models[directory]
        network, device_context = predictor.network, predictor.device_context
        # The middle layer resolves burned-in text, so the network gets the redacted pixels.
        pixels = load_redacted_squares(images, model.backbone.size, model.backbone.margin)
        activation_maps = compute_activation_maps(network, pixels, device_context)
        try:
            saliency_maps = grad_cam(network, pixels, device_context)["map"]
        except NoFeatureMapError:
            saliency_maps = np.zeros((len(pixels), 1, 1), np.float32)
        np.savez_compressed(
            job.output["maps"] / f"{index}.npz",
            allow_pickle=False,
            pixels=pixels,
            middle=activation_maps,
            attention=saliency_maps,
        )
        index_tables.append(examples.assign(map=index, arm=model.arm, task=model.task))
    tables = {"images": pd.concat(index_tables)}
    write_result_tables(tables, job.output["maps"], synthetic=job.synthetic)


def _select_examples(assignments: pd.DataFrame, task: str) -> pd.DataFrame:
    """Return one test image of each of the most frequent grades in the first fold."""
    test_rows = assignments.query("task == @task and fold == 0 and split == 'test'")
    # An ID is a hash of the file, so no result can influence this choice.
    examples = test_rows.sort_values(["truth", "image_id"]).drop_duplicates("truth")
    frequent_grades = test_rows["truth"].value_counts().index[:MAX_GRADE_COUNT]
    return examples.loc[examples["truth"].isin(frequent_grades), ["image_id", "truth"]]
