"""The input of every feature set, and its exchange between environments.

pyfeats and pyradiomics run in their own environments. They receive an export directory, which
holds INDEX_FILE and one array file for each image that has no result yet.
This module also loads under Python 3.9.
"""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np

from fundusflow.core.errors import UserError
from fundusflow.core.files import read_json, write_json

INDEX_FILE = "entries.json"
FeatureValues = dict[str, float]


class Region(NamedTuple):
    """8-bit grey pixels of shape (H, W), and the boolean mask of those to measure."""

    grey: np.ndarray
    mask: np.ndarray | None  # None for the whole frame


# Every feature of this region is NaN.
EMPTY_REGION = Region(np.zeros((1, 1), np.uint8), np.zeros((1, 1), bool))


def validate_region(grey: np.ndarray, mask: np.ndarray | None) -> Region:
    """Return contiguous arrays with a boolean mask. `grey` must be uint8: a cast would wrap."""
    grey = np.ascontiguousarray(grey)
    if grey.dtype != np.uint8 or grey.ndim != 2 or not grey.size:
        raise UserError(
            f"Features need a 2-D uint8 image, not {grey.dtype} of shape {grey.shape}. "
            "Select one channel and scale it to 0–255."
        )
    if mask is None:
        return Region(grey, None)
    if np.shape(mask) != grey.shape:
        raise UserError(f"The mask has the shape {np.shape(mask)}, but the image {grey.shape}.")
    # The comparison also normalises Pillow's boolean arrays, in which true is the byte 255.
    return Region(grey, np.ascontiguousarray(np.asarray(mask) != 0))


def write_export_index(result_paths: dict[str, Path], export_directory: Path) -> None:
    """Record, for each image's key, the JSON file that holds its features or is to hold them."""
    index = {key: str(path) for key, path in result_paths.items()}
    write_json(index, export_directory / INDEX_FILE)


def read_export_index(export_directory: Path) -> dict[str, Path]:
    """Return the result path of each image's key."""
    return {key: Path(path) for key, path in read_json(export_directory / INDEX_FILE).items()}


def write_region(region: Region, export_directory: Path, result_path: Path) -> None:
    """Write the region whose features belong in `result_path`."""
    grey, mask = region
    arrays = {"grey": grey} if mask is None else {"grey": grey, "mask": mask}
    export_directory.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(export_directory / f"{result_path.stem}.npz", allow_pickle=False, **arrays)


def read_region(export_directory: Path, result_path: Path) -> Region:
    """Read the region whose features belong in `result_path`."""
    with np.load(export_directory / f"{result_path.stem}.npz") as arrays:
        return Region(arrays["grey"], arrays.get("mask"))
