"""Run pyfeats or pyradiomics on exported regions.

This step runs in those libraries' environments, which have no pydantic or pandas. That of
pyradiomics has Python 3.9.
"""

from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fundusflow.core.errors import UserError
from fundusflow.core.files import read_json, write_json
from fundusflow.core.job import Job
from fundusflow.core.parallel import map_processes
from fundusflow.radiomics.arrays import EMPTY_REGION, FeatureValues, read_export_index, read_region

logger = logging.getLogger(__name__)
FeatureFunction = Callable[..., FeatureValues]


def measure_regions(job: Job, *, library: str, scale: bool, parameters_path: str | None) -> None:
    """Compute the features of each exported region, and write every image's features by key."""
    export_directory = job.input["regions"]
    result_paths = read_export_index(export_directory)
    pending_items = [(key, path) for key, path in result_paths.items() if not path.exists()]
    compute_features = _load_feature_function(library, scale, parameters_path)
    measure_item = partial(_measure_region, compute_features, export_directory)
    map_processes(measure_item, pending_items, min(job.threads, len(pending_items)))
    write_json({key: read_json(path) for key, path in result_paths.items()}, job.output["rows"])


def _load_feature_function(
    library: str, scale: bool, parameters_path: str | None
) -> FeatureFunction:
    """Import the adapter of `library`. Each environment has only its own library."""
    if library == "pyfeats":
        from fundusflow.radiomics.pyfeats_adapter import compute_pyfeats_features

        return partial(compute_pyfeats_features, scale=scale)
    from fundusflow.radiomics.pyradiomics_adapter import (
        compute_pyradiomics_features,
        create_extractor,
    )

    create_extractor(parameters_path)  # an invalid file fails the job, not each image
    return partial(compute_pyradiomics_features, parameters_path=parameters_path)


def _measure_region(
    compute_features: FeatureFunction, export_directory: Path, item: tuple[str, Path]
) -> None:
    key, result_path = item
    region = read_region(export_directory, result_path)
    try:
        features = compute_features(*region)
    except UserError as error:
        features = {}
        if region.grey.size > EMPTY_REGION.grey.size:  # otherwise the export logged the reason
            logger.warning("%s has no features: %s", key, error)
    write_json(features, result_path)
