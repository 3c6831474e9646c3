"""Radiomic features of an array, for notebooks and scripts."""

import tempfile
from pathlib import Path

import numpy as np

from fundusflow.config.cohort import FeatureConfig
from fundusflow.core.errors import UserError
from fundusflow.imaging.decode import convert_to_uint8
from fundusflow.radiomics.arrays import FeatureValues, Region, validate_region, write_export_index
from fundusflow.radiomics.regions import export_region, extract_grey_plane, find_region
from fundusflow.radiomics.texture import compute_texture_features
from fundusflow.runtime.features import build_feature_config, run_feature_library

__all__ = ["image_features"]


def image_features(
    pixels: np.ndarray,
    mask: np.ndarray | None = None,
    *,
    set: str = "texture",
    region: str = "retina",
    channel: str = "grey",
    grey: str = "bt601",
    scale: bool = False,
    diameter: int | None = None,
    parameters: str | Path | None = None,
) -> dict[str, float]:
    """Compute the features that `fundusflow features` gives for one image.

    Parameters
    ----------
    pixels : numpy.ndarray
        A grey image of shape (H, W) or an RGB image of shape (H, W, 3), as uint8 or uint16. A
        uint16 image is reduced to the top 8 of the bits that it uses.
    mask : numpy.ndarray, optional
        An array of shape (H, W) whose non-zero pixels are measured instead of the detected retina.
        It cannot be combined with ``region="whole"`` or with `diameter`.
    set : {"texture", "pyfeats", "pyradiomics"}, default "texture"
        The feature set. pyfeats and pyradiomics run in their own environments, which are built on
        first use.
    region : {"retina", "whole"}, default "retina"
        The retina without its rim and burned-in text, or the whole frame as it is.
    channel : {"grey", "red", "green", "blue"}, default "grey"
        The plane of an RGB image to measure. A grey image is used as it is.
    grey : {"bt601", "bt709", "mean"}, default "bt601"
        How ``channel="grey"`` weights red, green and blue.
    scale : bool, default False
        Whether the Gabor filters get the levels 0 to 255 mapped onto -0.5 to 0.5.
    diameter : int, optional
        Resample the image so that the retina is this many pixels across, from 64 to 8192.
    parameters : str or pathlib.Path, optional
        A pyradiomics parameter file, for ``set="pyradiomics"``.

    Returns
    -------
    dict of str to float
        Each feature's value, by name. In the `texture` set an undefined feature is NaN, and all
        are NaN if the image shows no retina.

    Raises
    ------
    fundusflow.core.errors.UserError
        If an argument is invalid, or if pyfeats or pyradiomics fails or gets an empty region.

    Examples
    --------
    >>> features = image_features(np.full((64, 64), 120, np.uint8), region="whole")
    >>> len(features), features["FOS_Mean"]
    (52, 120.0)
    """
    config = build_feature_config(
        set=set,
        region=region,
        channel=channel,
        grey=grey,
        scale=scale,
        diameter=diameter,
        parameters=parameters,
    )
    pixels = _validate_pixels(np.asarray(pixels))
    if mask is None:
        image_region = find_region(pixels, config)
    elif region == "whole" or diameter is not None:
        raise UserError("`mask` cannot be combined with region='whole' or with `diameter`.")
    else:
        image_region = validate_region(extract_grey_plane(pixels, config), mask)
    if config.set == "texture":
        return compute_texture_features(*image_region, scale=scale)
    return _compute_library_features(image_region, config)


def _validate_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return `pixels` as a contiguous uint8 image, or raise UserError."""
    has_image_shape = pixels.size and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))
    if not (has_image_shape and pixels.dtype.kind == "u" and pixels.itemsize <= 2):
        raise UserError(
            "`pixels` must be a uint8 or uint16 array of shape (H, W) or (H, W, 3), "
            f"not {pixels.dtype} of shape {pixels.shape}."
        )
    return np.ascontiguousarray(convert_to_uint8(pixels))


def _compute_library_features(region: Region, config: FeatureConfig) -> FeatureValues:
    with tempfile.TemporaryDirectory() as temporary_directory:
        export_directory = Path(temporary_directory)
        result_path = export_directory / "result.json"
        export_region(region, config, export_directory, result_path)
        write_export_index({"The array": result_path}, export_directory)
        try:
            (features,) = run_feature_library(export_directory, config, process_count=1).values()
        except SystemExit:
            raise UserError(f"{config.set} failed; it has printed the cause.") from None
    if not features:
        raise UserError(f"The region is empty or too small for {config.set}.")
    return features
