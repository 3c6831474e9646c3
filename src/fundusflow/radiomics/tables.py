"""Feature tables of a cohort or of a bare directory: one row per image."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from fundusflow.cohort.ingest import index_directory, ingest_directory
from fundusflow.config.cohort import FeatureConfig
from fundusflow.core.cache import Cache
from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_file
from fundusflow.core.parallel import map_threads
from fundusflow.imaging.decode import UnreadableImageError, decode_image
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.retina import RetinaGeometry
from fundusflow.radiomics.arrays import EMPTY_REGION, FeatureValues, Region, write_export_index
from fundusflow.radiomics.regions import (
    choose_common_diameter,
    export_region,
    extract_region,
    extract_standalone_region,
    requires_geometry,
)

logger = logging.getLogger(__name__)

SET_DESCRIPTIONS = {
    "texture": "fundusflow's first-order, co-occurrence, Gabor and Laws features",
    "pyfeats": "pyfeats' features",
    "pyradiomics": "PyRadiomics' features",
}
REGION_DESCRIPTIONS = {
    "retina": "the retina, excluding its rim and any burned-in text",
    "whole": "the whole frame",
}
GREY_DESCRIPTIONS = {
    "bt601": "BT.601 grey",
    "bt709": "BT.709 grey",
    "mean": "the mean of the channels",
}


def list_retina_diameters(images: pd.DataFrame) -> list[int]:
    """Return the retina's diameter in pixels for each row of an IMAGES table."""
    return [RetinaGeometry.from_json(geometry).diameter for geometry in images["field"]]


def resolve_diameter(config: FeatureConfig, images: pd.DataFrame) -> FeatureConfig:
    """Return `config` with `diameter: auto` decided from all the cohort's included `images`."""
    if config.diameter != "auto":
        return config
    return config.replace(diameter=choose_common_diameter(list_retina_diameters(images)))


def measure_region_texture(region: Region, config: FeatureConfig) -> FeatureValues:
    """Compute the `texture` set for `region`."""
    from fundusflow.radiomics.texture import compute_texture_features  # numba is slow to import

    return compute_texture_features(*region, scale=config.scale)


def measure_image_texture(
    path: Path, geometry: RetinaGeometry, config: FeatureConfig
) -> FeatureValues:
    """Decode one image of a cohort, and compute its `texture` set."""
    return measure_region_texture(extract_region(decode_image(path), geometry, config), config)


def measure_cohort_texture(images: ImageSet, config: FeatureConfig) -> list[FeatureValues]:
    """Compute the `texture` set for each of `images`, or read it from their cache."""
    # The cache's key has the versions of the libraries that are loaded, so load numba first.
    import fundusflow.radiomics.texture  # noqa: F401

    assert images.cache is not None
    cache = Cache(images.cache, measure_image_texture, config)

    def get_features(item: tuple[list[str], Path, RetinaGeometry]) -> FeatureValues:
        key, path, geometry = item
        return cache.get_json(key, lambda: measure_image_texture(path, geometry, config))

    keys, paths = images.list_content_keys(), images.list_paths()
    items = zip(keys, paths, images.list_geometries(), strict=True)
    return map_threads(get_features, items, images.thread_count)


def export_image_region(
    path: Path,
    geometry: RetinaGeometry,
    result_path: Path,
    config: FeatureConfig,
    export_directory: Path,
) -> None:
    """Decode one image of a cohort and export its region, unless `result_path` exists."""
    if not result_path.exists():
        region = extract_region(decode_image(path), geometry, config)
        export_region(region, config, export_directory, result_path)


def export_cohort_regions(
    images: ImageSet, config: FeatureConfig, library_hash: str, export_directory: Path
) -> None:
    """Export the regions of those `images` that have no cached result, keyed by image ID.

    `library_hash` identifies the code and environment that will compute the features.
    """
    assert images.cache is not None
    parameters_hash = config.parameters and hash_file(config.parameters)
    settings = (config.replace(parameters=None), parameters_hash, library_hash)
    cache = Cache(images.cache, export_image_region, *settings)
    result_paths = [cache.get_path(key, ".json") for key in images.list_content_keys()]
    map_threads(
        lambda item: export_image_region(*item, config, export_directory),
        zip(images.list_paths(), images.list_geometries(), result_paths, strict=True),
        images.thread_count,
    )
    image_ids = images.table["image_id"]
    write_export_index(dict(zip(image_ids, result_paths, strict=True)), export_directory)


def map_directory_regions[Result](
    process_region: Callable[[str, Region], Result],
    directory: Path,
    file_names: list[str],
    config: FeatureConfig,
    thread_count: int,
) -> dict[str, Result]:
    """Ingest `file_names`, and call `process_region(image, region)` for each file or DICOM frame.

    Each image is decoded once. One that ingest excludes gets EMPTY_REGION, and its reason is
    logged. The results are keyed by image name, in the order of `file_names`.
    """
    results: dict[str, Result] = {}

    def process_pixels(image: str, pixels: np.ndarray, geometry: RetinaGeometry | None) -> None:
        results[image] = process_region(image, extract_standalone_region(pixels, geometry, config))

    def decode_and_process(image: str, excluded: str) -> str:
        try:
            if not excluded:
                process_pixels(image, decode_image(directory / image), None)
        except UnreadableImageError as error:
            return str(error)
        return ""

    if requires_geometry(config):
        table = ingest_directory(
            directory, file_names, thread_count=thread_count, on_decode=process_pixels
        ).table
        details = table["detail"].tolist()
    else:  # a scan would search for a retina that is not needed, and exclude a frame without one
        table = index_directory(directory, file_names)
        rows = zip(table["image"], table["excluded"], strict=True)
        details = map_threads(lambda row: decode_and_process(*row), rows, thread_count)
    for image, excluded, detail in zip(table["image"], table["excluded"], details, strict=True):
        if excluded or detail:
            logger.warning("%s has no features: %s", image, detail or f"It is {excluded}.")
        if image not in results:
            results[image] = process_region(image, EMPTY_REGION)
    return {image: results[image] for image in table["image"]}


def build_feature_table(rows: list[FeatureValues]) -> pd.DataFrame:
    """Return one row per image. A feature that is undefined or could not be computed is NaN."""
    table = pd.DataFrame(rows, dtype=float).replace([np.inf, -np.inf], np.nan)
    if rows and not table.notna().to_numpy().any():
        raise UserError("No image gave any feature; the reasons are above.")
    return table


def describe_feature_methods(name: str, config: FeatureConfig) -> str:
    """Return the methods sentence for the table `name`, from its settings as applied."""
    plane = (
        GREY_DESCRIPTIONS[config.grey]
        if config.channel == "grey"
        else f"the {config.channel} channel"
    )
    resampling = (
        "without resampling"
        if config.diameter == "native"
        else f"with every retina resampled to a diameter of {config.diameter} px"
    )
    parameters = " with the study's own parameters" if config.parameters else ""
    return (
        f"The table '{name}' holds {SET_DESCRIPTIONS[config.set]}{parameters}, measured on "
        f"{REGION_DESCRIPTIONS[config.region]}, in 256 levels of {plane}, {resampling}."
    )
