"""The steps that compute feature tables, for a cohort and for `fundusflow features`."""

import logging
from pathlib import Path

from fundusflow.config.cohort import FeatureConfig
from fundusflow.core.files import hash_values, read_json, write_json
from fundusflow.core.job import Job
from fundusflow.core.records import validate_settings
from fundusflow.core.tables import (
    FEATURES,
    read_table,
    select_included_images,
    write_csv,
    write_table,
)
from fundusflow.imaging.image_set import ImageSet
from fundusflow.radiomics.arrays import FeatureValues, Region, write_export_index
from fundusflow.radiomics.regions import export_region
from fundusflow.radiomics.tables import (
    build_feature_table,
    export_cohort_regions,
    list_retina_diameters,
    map_directory_regions,
    measure_cohort_texture,
    measure_region_texture,
    resolve_diameter,
)

logger = logging.getLogger(__name__)


@validate_settings
def extract_texture(
    job: Job, *, image_directory: Path, shard_count: int, config: FeatureConfig
) -> None:
    """Compute the `texture` set for one shard of a cohort, keyed by image ID."""
    images, config = _load_shard(job, image_directory, shard_count, config)
    rows = measure_cohort_texture(images, config)
    write_json(dict(zip(images.table["image_id"], rows, strict=True)), job.output["rows"])


@validate_settings
def export_regions(
    job: Job, *, image_directory: Path, shard_count: int, config: FeatureConfig, library_hash: str
) -> None:
    """Export the regions of one shard of a cohort for pyfeats or pyradiomics."""
    images, config = _load_shard(job, image_directory, shard_count, config)
    export_cohort_regions(images, config, library_hash, job.output["regions"])


def _load_shard(
    job: Job, image_directory: Path, shard_count: int, config: FeatureConfig
) -> tuple[ImageSet, FeatureConfig]:
    """Return the shard's images, and `config` with the diameter of the whole cohort."""
    table = select_included_images(read_table(job.input["images"]))
    shard_table = table.loc[job.get_shard_mask(table["image_id"], shard_count)]
    images = ImageSet(shard_table, image_directory, job.cache, job.threads)
    return images, resolve_diameter(config, table)


@validate_settings
def gather_features(job: Job, *, config: FeatureConfig) -> None:
    """Join the shards into a cohort's feature table, and record the settings as applied."""
    rows_by_id = {key: row for path in job.inputs["rows"] for key, row in read_json(path).items()}
    images = select_included_images(read_table(job.input["images"]))
    features = build_feature_table([rows_by_id[image_id] for image_id in images["image_id"]])
    table = images[["image_id"]].join(features)
    write_table(table, job.output["table"], FEATURES, synthetic=job.synthetic)
    write_csv(images[["image"]].join(features), job.output["csv"], synthetic=job.synthetic)
    applied_config = resolve_diameter(config, images)
    write_json(applied_config.model_dump(mode="json", exclude_none=True), job.output["settings"])
    if config.diameter == "auto" and applied_config.diameter != "native":
        diameters = list_retina_diameters(images)
        logger.info(
            f"The retinas are {min(diameters)} to {max(diameters)} pixels across, so the "
            f"'{job.wildcards['name']}' features were measured at {applied_config.diameter}. "
            "Set `diameter` to choose another size."
        )


@validate_settings
def write_directory_texture(job: Job, *, image_directory: Path, config: FeatureConfig) -> None:
    """Write the `texture` set for the files that the input `names` lists, as CSV."""
    rows_by_image = map_directory_regions(
        lambda _, region: measure_region_texture(region, config),
        image_directory,
        read_json(job.input["names"]),
        config,
        job.threads,
    )
    _write_rows(rows_by_image, job.output["csv"])


@validate_settings
def export_directory_regions(job: Job, *, image_directory: Path, config: FeatureConfig) -> None:
    """Export the regions of the files that the input `names` lists, keyed by image name."""
    export_directory = job.output["regions"]

    def export_image(image: str, region: Region) -> Path:
        result_path = export_directory / f"{hash_values(image)}.json"
        export_region(region, config, export_directory, result_path)
        return result_path

    file_names = read_json(job.input["names"])
    result_paths = map_directory_regions(
        export_image, image_directory, file_names, config, job.threads
    )
    write_export_index(result_paths, export_directory)


def write_feature_csv(job: Job) -> None:
    """Write the features in the input `rows`, which are keyed by image name, as CSV."""
    _write_rows(read_json(job.input["rows"]), job.output["csv"])


def _write_rows(rows_by_image: dict[str, FeatureValues], path: Path) -> None:
    table = build_feature_table(list(rows_by_image.values()))
    table.insert(0, "image", list(rows_by_image))
    write_csv(table, path)
