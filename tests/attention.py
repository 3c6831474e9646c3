"""Measure how much Grad-CAM attention falls on the phantom's lesions."""

import numpy as np
import pandas as pd

from fundusflow.core.job import Job
from fundusflow.imaging.retina import RetinaGeometry, load_square
from fundusflow.stats.attention import on_retina
from fundusflow.stats.bootstrap import bootstrap_sums, compute_percentile_interval
from fundusflow.studies.acquisition_effect.saliency import map_saliency


def map_all_test_images(results_directory, arm, output_directory, seed=0):
    """Map every test image of the demo, and return the arm's saliency directory.

    The demo's own sample is too small to distinguish a ratio of 1.1 from 1.
    """
    study_directory = results_directory / "studies/phase"
    cohort_directory = results_directory / "cohorts/phantom"
    run_name = f"{arm}/grade/seed{seed}"
    inputs = {
        "images": cohort_directory / "work/images.parquet",
        "assignments": study_directory / "work/assignments.parquet",
        "design": study_directory / "work/design.json",
        "models": study_directory / "models" / run_name,
        "predictions": study_directory / "work/runs" / run_name / "predictions.parquet",
    }
    map_saliency(
        Job(inputs, {"saliency": output_directory / arm}, output_directory / "cache"),
        image_directory=cohort_directory / "phantom/images",
        saliency={"layer": "auto", "images": 10**6},
        device="cpu",
        resample_count=100,
        seed=0,
    )
    return output_directory / arm


def measure_lesion_attention(results_directory, saliency_directories):
    """Return the ratio of the lesions' attention to chance, with one row per arm and null model.

    The null model `even` is uniform attention on the retina. `other patients` applies other
    patients' maps to the image, which controls for a bias towards the lesions' usual locations.
    """
    rows = []
    for saliency_directory in saliency_directories:
        maps, lesion_masks, patient_ids = load_maps_and_masks(results_directory, saliency_directory)
        retina_areas = (~np.isnan(maps)).sum(axis=1)
        normalized_maps = np.nan_to_num(maps / np.nansum(maps, axis=1, keepdims=True))
        # Each image's lesions (rows) under each image's map (columns), relative to uniform.
        lesion_fractions = lesion_masks.sum(axis=1) / retina_areas
        enrichment = lesion_masks @ normalized_maps.T / lesion_fractions[:, None]
        is_other_patient = patient_ids.to_numpy()[:, None] != patient_ids.to_numpy()
        null_enrichments = {
            "even": np.ones(len(enrichment)),
            "other patients": enrichment.mean(axis=1, where=is_other_patient),
        }
        for null_model, null_enrichment in null_enrichments.items():
            values = np.column_stack([enrichment.diagonal(), null_enrichment])
            replicates = np.divide(*bootstrap_sums(values, patient_ids, 2000, 0).T)
            low, high = compute_percentile_interval(replicates)
            ratio = np.divide(*values.sum(axis=0))
            rows.append((saliency_directory.name, null_model, len(enrichment), ratio, low, high))
    return pd.DataFrame(rows, columns=["arm", "null_model", "images", "ratio", "low", "high"])


def load_maps_and_masks(results_directory, saliency_directory):
    """Return the flattened maps, lesion masks and patient IDs of images that have both."""
    cohort_directory = results_directory / "cohorts/phantom"
    images = pd.read_parquet(cohort_directory / "work/images.parquet").set_index("image_id")
    sample = pd.read_parquet(saliency_directory / "images.parquet")
    coarse_maps = np.load(saliency_directory / "maps.npy")
    size = np.load(saliency_directory / "examples.npy").shape[1]
    maps, lesion_masks = [], []
    for coarse_map, row in zip(
        coarse_maps, images.loc[sample["image_id"]].itertuples(), strict=True
    ):
        geometry = RetinaGeometry.from_json(row.field)
        pixels = load_square(cohort_directory / "phantom/images" / row.image, geometry, size)
        mask_path = (cohort_directory / "phantom/lesions" / row.image).with_suffix(".png")
        maps.append(on_retina(coarse_map, pixels).ravel())
        lesion_masks.append(load_square(mask_path, geometry, size)[..., 0].ravel() / 255)
    maps, lesion_masks = np.array(maps), np.array(lesion_masks)
    is_included = (np.nansum(maps, axis=1) > 0) & lesion_masks.any(axis=1)
    return maps[is_included], lesion_masks[is_included], sample["patient"][is_included]
