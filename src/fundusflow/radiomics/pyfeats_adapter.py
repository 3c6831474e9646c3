"""The 52 texture features as the pyfeats library computes them, including its defects."""

import numpy as np
import pyfeats

from fundusflow.core.errors import UserError
from fundusflow.radiomics.arrays import FeatureValues, validate_region


def compute_pyfeats_features(
    grey: np.ndarray, mask: np.ndarray | None = None, *, scale: bool = False
) -> FeatureValues:
    """Compute the features of an 8-bit image. `scale` gives Gabor filters levels of −0.5 to 0.5."""
    grey, mask = validate_region(grey, mask)
    if mask is not None:
        # pyfeats' GLCM takes no mask but skips zeros, and its filters overrun the frame's edge.
        grey, mask = np.pad(grey * mask, 1), np.pad(mask, 1)
    try:
        glcm_means, _, glcm_labels, _ = pyfeats.glcm_features(grey, ignore_zeros=True)
    except ValueError:
        raise UserError("The region is empty or black, so pyfeats cannot measure it.") from None
    gabor_input = grey / 255 - 0.5 if scale else grey
    feature_families = [
        pyfeats.fos(grey, mask),
        (glcm_means, glcm_labels),
        pyfeats.gt_features(gabor_input, mask, deg=4, freq=[0.1, 0.4]),
        pyfeats.lte_measures(grey, mask, l=3),
    ]
    return {
        label: float(value)
        for values, labels in feature_families
        for value, label in zip(values, labels, strict=True)
    }
