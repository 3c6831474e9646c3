"""From an image to the grey pixels and the mask on which features are computed."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import cv2
import numpy as np

from fundusflow.config.cohort import FeatureConfig
from fundusflow.imaging.decode import convert_to_grey, resize_image
from fundusflow.imaging.layout import find_retina_geometry
from fundusflow.imaging.retina import RetinaGeometry, isolate_retina
from fundusflow.radiomics.arrays import EMPTY_REGION, Region, write_region

# The margin excluded inside the outline and around text, as a fraction of the diameter. An
# aperture's edge is blurred, and JPEG compression adds ringing beside it.
RIM_FRACTION = 0.01
CHANNELS = ("red", "green", "blue")
GREY_COEFFICIENTS = {"bt709": (0.2126, 0.7152, 0.0722), "mean": (1 / 3, 1 / 3, 1 / 3)}

# Retinas count as one size if the largest diameter is at most this multiple of the smallest.
MAX_DIAMETER_RATIO = 1.15
# Ignored at each end of the sorted diameters, so that a few outliers do not set a cohort's scale.
TRIMMED_FRACTION = 0.01
# With this rounding, adding an image seldom changes the diameter, and with it every row.
DIAMETER_MULTIPLE = 32


def extract_grey_plane(pixels: np.ndarray, config: FeatureConfig) -> np.ndarray:
    """Return the configured channel or weighted sum of an RGB image, or a grey image unchanged."""
    if pixels.ndim == 2:
        return pixels
    if config.channel in CHANNELS:
        return np.asarray(cv2.extractChannel(pixels, CHANNELS.index(config.channel)))
    if config.grey == "bt601":
        return convert_to_grey(pixels)
    return np.asarray(cv2.transform(pixels, np.array([GREY_COEFFICIENTS[config.grey]])))


def extract_region(pixels: np.ndarray, geometry: RetinaGeometry, config: FeatureConfig) -> Region:
    """Return the region of an image whose retina and burned-in text have been located.

    `config.diameter` must not be `auto`. A whole frame has its text boxes set to black.
    """
    assert config.diameter != "auto"
    grey = extract_grey_plane(pixels, config)
    diameter = None if config.diameter == "native" else config.diameter
    zoom = diameter / geometry.diameter if diameter else 1
    if config.region == "whole":
        grey = grey.copy() if geometry.text_boxes else grey
        for left, top, right, bottom in geometry.text_boxes:
            grey[top:bottom, left:right] = 0
        return Region(grey if zoom == 1 else resize_image(grey, zoom), None)
    grey, mask = isolate_retina(grey, geometry, diameter)
    # Cubic upsampling rings for two source pixels inside an edge.
    kernel_side = 2 * math.ceil(max(RIM_FRACTION * max(mask.shape), 2 * zoom)) + 1
    kernel = np.ones((kernel_side, kernel_side), np.uint8)
    return Region(grey, cv2.erode(mask.view(np.uint8), kernel, borderValue=0).view(bool))


def requires_geometry(config: FeatureConfig) -> bool:
    """Return whether an image outside a cohort needs its retina located."""
    return config.region == "retina" or config.diameter != "native"


def extract_standalone_region(
    pixels: np.ndarray, geometry: RetinaGeometry | None, config: FeatureConfig
) -> Region:
    """Return the region of an image outside a cohort; EMPTY_REGION if it needs a missing retina.

    A whole frame keeps its burned-in text, as it would in other software.
    """
    if not requires_geometry(config):
        return Region(extract_grey_plane(pixels, config), None)
    if geometry is None:
        return EMPTY_REGION
    if config.region == "whole":
        geometry = replace(geometry, text_boxes=[])
    return extract_region(pixels, geometry, config)


def find_region(pixels: np.ndarray, config: FeatureConfig) -> Region:
    """Locate the retina if `config` needs it, and return the image's standalone region."""
    geometry = find_retina_geometry(pixels) if requires_geometry(config) else None
    return extract_standalone_region(pixels, geometry, config)


def extrapolate_outside_mask(region: Region) -> Region:
    """Give each pixel outside the mask the nearest level inside, so that filters see no edge."""
    grey, mask = region
    if mask is None or not mask.any():
        return region
    _, nearest_labels = cv2.distanceTransformWithLabels(
        (~mask).view(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    return Region(grey[mask][nearest_labels - 1], mask)


def export_region(
    region: Region, config: FeatureConfig, export_directory: Path, result_path: Path
) -> None:
    """Write `region` for pyfeats or pyradiomics, which will put its features in `result_path`."""
    if config.parameters:  # the file may enable filters, which ignore the mask
        region = extrapolate_outside_mask(region)
    write_region(region, export_directory, result_path)


def choose_common_diameter(diameters: Sequence[int]) -> int | Literal["native"]:
    """Return `native` for retinas of one size, and otherwise about half the smallest diameter.

    At the smallest retina's own size, its finest texture would still distinguish it from the
    downsampled ones.
    """
    trimmed_count = int(TRIMMED_FRACTION * len(diameters))
    inliers = sorted(diameters)[trimmed_count : len(diameters) - trimmed_count]
    if not inliers or inliers[-1] <= MAX_DIAMETER_RATIO * inliers[0]:
        return "native"
    return max(2, inliers[0] // 2 // DIAMETER_MULTIPLE) * DIAMETER_MULTIPLE
