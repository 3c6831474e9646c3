"""pyradiomics' 2-D features. This module runs under Python 3.9."""

from __future__ import annotations

from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import SimpleITK
from radiomics.featureextractor import RadiomicsFeatureExtractor
from ruamel.yaml import YAML

from fundusflow.core.errors import UserError
from fundusflow.radiomics.arrays import FeatureValues, validate_region

# On a 2-D image, `force2D` would drop one of its two axes from the matrices and the wavelets.
FIXED_SETTINGS = {"force2D": False, "label": 1, "additionalInfo": False}
DEFAULT_BIN_WIDTH = 8


@cache
def create_extractor(parameters_path: str | None) -> RadiomicsFeatureExtractor:
    """Create a single-threaded extractor from a parameter file, or for every 2-D feature class."""
    SimpleITK.ProcessObject.SetGlobalDefaultNumberOfThreads(1)
    if parameters_path is None:
        return RadiomicsFeatureExtractor(binWidth=DEFAULT_BIN_WIDTH, **FIXED_SETTINGS)
    try:
        extractor = RadiomicsFeatureExtractor(_read_parameters(Path(parameters_path)))
    except Exception as error:  # the YAML reader and the validator raise many exception types
        reason = getattr(error, "msg", None) or error
        raise UserError(
            f"pyradiomics rejects the parameter file {parameters_path}: {reason}"
        ) from None
    extractor.settings.update(FIXED_SETTINGS)
    if spacing := extractor.settings.get("resampledPixelSpacing"):
        extractor.settings["resampledPixelSpacing"] = spacing[:2]
    return extractor


def _read_parameters(path: Path) -> dict[str, object]:
    """Parse a parameter file. pyradiomics' own reader depends on the extension and the locale."""
    parameters = YAML(typ="safe", pure=True).load(path.read_bytes())
    if not (parameters and isinstance(parameters, dict)):
        raise ValueError("it has no `setting`, `imageType` or `featureClass`.")
    for name, value in (parameters.get("setting") or {}).items():
        if isinstance(value, str):  # a quoted number passes validation, and fails later
            with suppress(ValueError):
                parameters["setting"][name] = int(value) if value.isdecimal() else float(value)
    return parameters


def compute_pyradiomics_features(
    grey: np.ndarray, mask: np.ndarray | None = None, *, parameters_path: str | None = None
) -> FeatureValues:
    """Compute the features of an 8-bit image that the parameter file enables, or all 2-D ones."""
    grey, mask = validate_region(grey, mask)
    extractor = create_extractor(parameters_path)
    # The image is float, since resampling and some filters cast their result to the input's type.
    arrays = grey.astype(np.float32), np.ones_like(grey) if mask is None else mask.view(np.uint8)
    try:
        features = extractor.execute(*map(SimpleITK.GetImageFromArray, arrays))
    except ValueError as error:
        raise UserError(f"pyradiomics cannot measure the region: {error}") from None
    return {name: float(value) for name, value in features.items()}
