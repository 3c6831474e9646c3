"""The 52 texture features: first-order, co-occurrence, Gabor and Laws, under pyfeats' labels.

The first-order and co-occurrence features (Haralick et al., 1973) are computed here. Nothing calls
a threaded BLAS routine, whose last digits would depend on the thread count.
"""

import numpy as np
from scipy.linalg import eigvals_banded

from fundusflow.radiomics.arrays import FeatureValues, validate_region
from fundusflow.radiomics.filters import compile_with_cache, compute_filter_features

GREY_LEVELS = np.arange(256.0)
OUTSIDE_LEVEL = 256  # the sentinel for a pixel outside the mask or the frame
MATRIX_SIDE = OUTSIDE_LEVEL + 1
MATRIX_SIZE = MATRIX_SIDE * MATRIX_SIDE


def compute_texture_features(
    grey: np.ndarray, mask: np.ndarray | None = None, *, scale: bool = False
) -> FeatureValues:
    """Compute the features of an 8-bit image of shape (H, W). An undefined feature is NaN.

    With a `mask`, a pixel pair or a filter counts only where it lies entirely inside the mask.
    Without one, pyfeats' conventions hold: every pixel counts, except that level 0 forms no pair,
    and Gabor filters pad the frame with black.
    `scale` maps the levels 0 to 255 onto −0.5 to 0.5 for the Gabor filters.
    """
    grey, mask = validate_region(grey, mask)
    histogram, pair_counts = count_levels(grey, mask)
    first_order_features = compute_first_order_features(histogram)
    mean_level = round(first_order_features["FOS_Mean"]) if histogram.any() else 0
    filter_features = compute_filter_features(grey, mask, mean_level, scale=scale)
    return first_order_features | compute_cooccurrence_features(pair_counts) | filter_features


def count_levels(grey: np.ndarray, mask: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the histogram, and symmetric co-occurrence counts of shape (4, 256, 256).

    The directions are 0°, 45°, 90° and 135°. Without a mask, level 0 is background and forms no
    pair: a black surround would otherwise fill one cell of the matrix and outweigh the retina.
    """
    row_masks = np.ones((1, grey.shape[1]), bool) if mask is None else mask
    counts = _count_pairs(grey, row_masks).reshape(4, MATRIX_SIDE, MATRIX_SIDE)
    pair_counts = counts[:, :OUTSIDE_LEVEL, :OUTSIDE_LEVEL]
    pair_counts = pair_counts + pair_counts.transpose(0, 2, 1)
    if mask is None:
        pair_counts[:, 0] = pair_counts[:, :, 0] = 0
    return counts[0, :OUTSIDE_LEVEL].sum(axis=1, dtype=np.int64), pair_counts


@compile_with_cache(
    "u4[::1](Array(u1, 2, 'C', readonly=True), Array(b1, 2, 'C', readonly=True))", nogil=True
)
def _count_pairs(grey: np.ndarray, row_masks: np.ndarray) -> np.ndarray:
    """Count each pixel with its left neighbour and the three above. One mask row may serve all."""
    height, width = grey.shape
    counts = np.zeros(4 * MATRIX_SIZE, np.uint32)
    previous_row = np.full(width + 2, OUTSIDE_LEVEL, np.uint32)
    current_row = np.full(width + 2, OUTSIDE_LEVEL, np.uint32)
    for y in range(height):
        levels, row_mask = grey[y], row_masks[y % len(row_masks)]
        for x in range(width):
            current_row[x + 1] = levels[x] if row_mask[x] else OUTSIDE_LEVEL
        for x in range(width):
            offset = np.int64(current_row[x + 1]) * MATRIX_SIDE
            west, north_east = current_row[x], previous_row[x + 2]
            north, north_west = previous_row[x + 1], previous_row[x]
            counts[offset + west] += 1
            counts[offset + north_east + MATRIX_SIZE] += 1
            counts[offset + north + 2 * MATRIX_SIZE] += 1
            counts[offset + north_west + 3 * MATRIX_SIZE] += 1
        previous_row, current_row = current_row, previous_row
    return counts


@np.errstate(invalid="ignore", divide="ignore")
def compute_first_order_features(histogram: np.ndarray) -> FeatureValues:
    """Compute the 16 first-order features from the pixel count of each grey level."""
    probabilities = histogram / histogram.sum()
    mean = (probabilities * GREY_LEVELS).sum()
    variance, third_moment, fourth_moment = (
        (probabilities * (GREY_LEVELS - mean) ** power).sum() for power in (2, 3, 4)
    )
    percentiles = _compute_percentiles(histogram, [0, 10, 25, 50, 75, 90, 100])
    minimum, p10, p25, median, p75, p90, maximum = percentiles
    features = {
        "Mean": mean,
        "Variance": variance,
        "Median": median,
        "Mode": probabilities.argmax(),
        "Skewness": third_moment / variance**1.5,
        "Kurtosis": fourth_moment / variance**2,
        "Energy": (probabilities * probabilities).sum(),
        "Entropy": _compute_entropy_bits(probabilities) * np.log(2),
        "MinimalGrayLevel": minimum,
        "MaximalGrayLevel": maximum,
        "CoefficientOfVariation": np.sqrt(variance) / mean,
        "10Percentile": p10,
        "25Percentile": p25,
        "75Percentile": p75,
        "90Percentile": p90,
        "HistogramWidth": p90 - p10,
    }
    is_defined = histogram.any()
    return {
        f"FOS_{name}": float(value) if is_defined else np.nan for name, value in features.items()
    }


def _compute_percentiles(histogram: np.ndarray, percents: list[int]) -> np.ndarray:
    """Return what `np.percentile` would for the pixels that `histogram` counts."""
    ranks = np.array(percents) * (histogram.sum() - 1) / 100
    lower_levels, upper_levels = np.searchsorted(
        histogram.cumsum(), [np.floor(ranks), np.ceil(ranks)], "right"
    )
    return np.asarray(lower_levels + (upper_levels - lower_levels) * (ranks % 1))


def compute_cooccurrence_features(pair_counts: np.ndarray) -> FeatureValues:
    """Compute Haralick's 14 features, each as its mean over the directions."""
    direction_features = [_compute_haralick_features(counts) for counts in pair_counts]
    is_defined = pair_counts.any(axis=(1, 2)).all()
    return {
        f"GLCM_{name}_Mean": (
            float(np.mean([features[name] for features in direction_features]))
            if is_defined
            else np.nan
        )
        for name in direction_features[0]
    }


@np.errstate(invalid="ignore", divide="ignore")
def _compute_haralick_features(counts: np.ndarray) -> FeatureValues:
    flat_indices = np.flatnonzero(counts != 0)  # several times faster than `np.nonzero(counts)`
    i, j = np.divmod(flat_indices, len(counts))
    nonzero_counts = counts.ravel()[flat_indices]
    probabilities = nonzero_counts / nonzero_counts.sum()
    differences: np.ndarray = abs(i - j)

    def compute_expectation(values: np.ndarray) -> np.float64:
        return np.float64((probabilities * values).sum())

    mean = compute_expectation(i)
    variance = compute_expectation((i - mean) ** 2)
    mean_difference = compute_expectation(differences)
    joint_entropy = _compute_entropy_bits(probabilities)
    marginal_entropy = _compute_entropy_bits(np.bincount(i, probabilities))
    mutual_information = 2 * marginal_entropy - joint_entropy
    return {
        "ASM": compute_expectation(probabilities),
        "Contrast": compute_expectation(differences**2),
        "Correlation": compute_expectation((i - mean) * (j - mean)) / variance,
        "SumOfSquaresVariance": variance,
        "InverseDifferenceMoment": compute_expectation(1 / (1 + differences**2)),
        "SumAverage": 2 * mean,
        "SumVariance": compute_expectation((i + j - 2 * mean) ** 2),
        "SumEntropy": _compute_entropy_bits(np.bincount(i + j, probabilities)),
        "Entropy": joint_entropy,
        "DifferenceVariance": compute_expectation((differences - mean_difference) ** 2),
        "DifferenceEntropy": _compute_entropy_bits(np.bincount(differences, probabilities)),
        "Information1": -mutual_information / marginal_entropy,
        "Information2": np.sqrt(max(0, 1 - np.exp(-2 * mutual_information))),
        "MaximalCorrelationCoefficient": _compute_maximal_correlation(i, j, probabilities),
    }


def _compute_entropy_bits(probabilities: np.ndarray) -> np.float64:
    probabilities = probabilities[probabilities > 0]
    return np.float64(abs((probabilities * np.log2(probabilities)).sum()))


def _compute_maximal_correlation(i: np.ndarray, j: np.ndarray, probabilities: np.ndarray) -> float:
    """Return the second singular value of p(i, j) / √(p(i) p(j)); Haralick's Q has its square."""
    level_ranks = np.cumsum(np.bincount(i, minlength=1) > 0) - 1  # among the levels that occur
    if level_ranks[-1] < 1:
        return np.nan
    i, j = level_ranks[i], level_ranks[j]
    marginal = np.bincount(i, probabilities)
    # Neighbouring pixels have similar levels, so the symmetric matrix is banded.
    bands = np.zeros((abs(i - j).max() + 1, len(marginal)))
    bands[abs(i - j), np.minimum(i, j)] = probabilities / np.sqrt(marginal[i] * marginal[j])
    singular_values = np.sort(abs(eigvals_banded(bands, lower=True)))
    return min(1.0, float(round(singular_values[-2], 9)))  # LAPACK's last digits vary by call
