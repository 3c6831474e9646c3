"""The spatial spread of a saliency map, and its difference between the levels of a factor."""

import cv2
import numpy as np
import pandas as pd
from scipy.ndimage import binary_fill_holes

from fundusflow.stats.bootstrap import bootstrap_sums, compute_percentile_interval, divide_or_nan


def on_retina(coarse_map: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    """Upsample a saliency map to the network's input, and mask it to the retina.

    Each cell is weighted by the retinal area that it covers. Transformers produce very large
    values in empty corners, which plain interpolation would spread onto the retina's rim.

    Parameters
    ----------
    coarse_map : ndarray of shape (rows, columns)
        The map at the resolution of the network's layer.
    pixels : ndarray of shape (size, size, 3)
        The network's 8-bit input, which is black outside the retina.

    Returns
    -------
    ndarray of shape (size, size)
        The upsampled map, with NaN outside the retina.
    """
    retina_mask = binary_fill_holes(pixels.any(axis=2))
    coverage = cv2.resize(
        retina_mask.astype(np.float32), coarse_map.shape[::-1], interpolation=cv2.INTER_AREA
    )
    weighted_map, upsampled_coverage = (
        cv2.resize(grid, retina_mask.shape[::-1]) for grid in (coarse_map * coverage, coverage)
    )
    return divide_or_nan(weighted_map, upsampled_coverage * retina_mask)


def compute_attention_spread(attention_map: np.ndarray) -> float:
    """Return the smallest percentage of the retina that holds half of the attention.

    It is 50 for uniform attention, near 0 for a single peak, and NaN for an empty map.
    """
    values = np.sort(attention_map[~np.isnan(attention_map)].astype(float))[::-1]
    if not values.any():
        return np.nan
    return 100 * (int(np.searchsorted(values.cumsum(), values.sum() / 2)) + 1) / len(values)


def compare_attention_spread(
    images: pd.DataFrame, levels: list[str], resample_count: int, seed: int
) -> pd.DataFrame:
    """Return each level's grade-adjusted mean spread, and its difference from the first level's.

    `images` has `patient`, `level`, `truth` and `spread`. The means come from least squares on
    level and grade. The differences have simultaneous, Bonferroni-adjusted CIs.
    """
    empty_map_counts = images["spread"].isna().groupby(images["level"]).sum()
    images = images.dropna(subset="spread")
    level_indicators = images["level"].to_numpy(object)[:, None] == np.array(levels, object)
    grade_indicators = pd.get_dummies(images["truth"], drop_first=True, dtype=float)
    centred_grades = grade_indicators - grade_indicators.mean()
    design_matrix = np.column_stack([level_indicators, centred_grades]).astype(float)
    augmented_matrix = np.column_stack([design_matrix, images["spread"]])
    cross_products = design_matrix[:, :, None] * augmented_matrix[:, None]

    def solve_level_means(normal_equations: np.ndarray) -> np.ndarray:
        inverse_gram = np.linalg.pinv(normal_equations[..., :-1], hermitian=True)
        coefficients = (inverse_gram @ normal_equations[..., -1:])[..., 0]
        has_images = normal_equations.diagonal(axis1=-2, axis2=-1) > 0
        return np.where(has_images, coefficients, np.nan)[..., : len(levels)]

    estimates = solve_level_means(cross_products.sum(axis=0))
    replicates = np.empty((0, len(levels)))
    if len(images):
        sums = bootstrap_sums(cross_products, images["patient"], resample_count, seed)
        replicates = solve_level_means(sums)
    patient_counts = images.groupby("level")["patient"].nunique().reindex(levels, fill_value=0)
    replicates[:, patient_counts.to_numpy() < 2] = np.nan  # one patient would give a zero-width CI
    table = pd.DataFrame(
        {"level": levels, "images": level_indicators.sum(axis=0), "spread": estimates}
    )
    table["patients"] = patient_counts.to_numpy()
    table["empty_maps"] = empty_map_counts.reindex(levels, fill_value=0).to_numpy()
    table["low"], table["high"] = compute_percentile_interval(replicates)
    table["difference"] = estimates - estimates[0]
    table["difference_low"], table["difference_high"] = compute_percentile_interval(
        replicates - replicates[:, :1], 1 - 0.05 / max(1, len(levels) - 1)
    )
    table.loc[0, ["difference", "difference_low", "difference_high"]] = np.nan
    return table
