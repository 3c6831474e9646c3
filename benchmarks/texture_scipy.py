"""The 52 features from their definitions, on NumPy, SciPy and scikit-image.

This shares no code with fundusflow. It is the benchmark's FFT baseline and the tests' reference.
"""

from itertools import product

import numpy as np
from scipy import ndimage, signal, stats
from skimage.feature import graycomatrix, graycoprops
from skimage.filters import gabor_kernel

# The features in which pyfeats deviates from these definitions.
PYFEATS_DEVIATIONS = {
    *(f"FOS_{name}" for name in ("Mean", "Variance", "Skewness", "Kurtosis", "Energy", "Entropy")),
    "FOS_CoefficientOfVariation",
    "GLCM_DifferenceVariance_Mean",
    "GLCM_MaximalCorrelationCoefficient_Mean",
}
LAWS_KERNELS = {"L": [1, 2, 1], "E": [-1, 0, 1], "S": [-1, 2, -1]}


def compute_reference_features(
    grey: np.ndarray, mask: np.ndarray | None = None, dtype: type = np.float64
) -> dict[str, float]:
    """Compute all 52 features of an 8-bit image. The filters run in `dtype`."""
    levels = grey.astype(dtype)
    return (
        compute_first_order_features(grey.ravel() if mask is None else grey[mask])
        | compute_cooccurrence_features(grey, mask)
        | compute_gabor_features(levels, mask)
        | compute_laws_features(levels, mask)
    )


def compute_first_order_features(values: np.ndarray) -> dict[str, float]:
    """Compute the 16 first-order features of a flat array of grey levels."""
    counts = np.bincount(values)
    levels = np.arange(len(counts))
    mean = np.average(levels, weights=counts)
    variance = np.average((levels - mean) ** 2, weights=counts)
    z = (levels - mean) / np.sqrt(variance)
    p10, p25, median, p75, p90 = np.percentile(values, [10, 25, 50, 75, 90])
    features = {
        "Mean": mean, "Variance": variance, "Median": median, "Mode": counts.argmax(),
        "Skewness": np.average(z**3, weights=counts), "Kurtosis": np.average(z**4, weights=counts),
        "Energy": np.sum((counts / len(values)) ** 2),
        "Entropy": stats.entropy(counts), "MinimalGrayLevel": values.min(),
        "MaximalGrayLevel": values.max(), "CoefficientOfVariation": variance**0.5 / mean,
        "10Percentile": p10, "25Percentile": p25, "75Percentile": p75, "90Percentile": p90,
        "HistogramWidth": p90 - p10,
    }  # fmt: skip
    return {f"FOS_{name}": float(value) for name, value in features.items()}


def compute_cooccurrence_features(grey: np.ndarray, mask: np.ndarray | None) -> dict[str, float]:
    """Compute Haralick's 14 features, each as its mean over four directions."""
    levels = np.where(grey > 0 if mask is None else mask, grey.astype(np.uint16), 256)
    counts = graycomatrix(levels, [1], np.arange(4) * np.pi / 4, levels=257, symmetric=True)
    direction_features = [
        _compute_haralick_features(matrix / matrix.sum()) for matrix in counts[:256, :256, 0].T
    ]
    return {
        f"GLCM_{name}_Mean": float(np.mean([features[name] for features in direction_features]))
        for name in direction_features[0]
    }


def _compute_haralick_features(p: np.ndarray) -> dict[str, float]:
    """Compute the features of one normalised matrix. The symbols are Haralick's."""

    def compute_property(name: str) -> float:
        return graycoprops(p[..., None, None], name).item()

    def compute_statistics(values: np.ndarray) -> tuple[float, float, float]:
        """Return the mean, variance and entropy of `values` under p."""
        mean = np.average(values, weights=p)
        entropy = stats.entropy(np.bincount(values.ravel(), p.ravel()), base=2)
        return mean, np.average((values - mean) ** 2, weights=p), entropy

    i, j = np.indices(p.shape)
    sum_mean, sum_variance, sum_entropy = compute_statistics(i + j)
    _, difference_variance, difference_entropy = compute_statistics(abs(i - j))
    px, py = p.sum(axis=1), p.sum(axis=0)
    hx, hy, hxy, hxy2 = (
        stats.entropy(distribution.ravel(), base=2)
        for distribution in (px, py, p, np.outer(px, py))
    )
    hxy1 = -np.sum(p[p > 0] * np.log2(np.outer(px, py)[p > 0]))
    submatrix = p[px > 0][:, py > 0]
    q = (submatrix / px[px > 0, None]) @ (submatrix / py[py > 0]).T
    return {
        "ASM": compute_property("ASM"),
        "Contrast": compute_property("contrast"),
        "Correlation": compute_property("correlation"),
        "SumOfSquaresVariance": compute_property("variance"),
        "InverseDifferenceMoment": compute_property("homogeneity"),
        "SumAverage": sum_mean,
        "SumVariance": sum_variance,
        "SumEntropy": sum_entropy,
        "Entropy": hxy,
        "DifferenceVariance": difference_variance,
        "DifferenceEntropy": difference_entropy,
        "Information1": (hxy - hxy1) / max(hx, hy),
        "Information2": np.sqrt(1 - np.exp(-2 * (hxy2 - hxy))),
        "MaximalCorrelationCoefficient": np.sqrt(np.sort(np.linalg.eigvals(q).real)[-2]),
    }


def compute_gabor_features(levels: np.ndarray, mask: np.ndarray | None) -> dict[str, float]:
    """Compute the mean and SD of eight Gabor filters' responses, by FFT convolution."""
    features = {}
    for angle_index, frequency in product(range(4), (0.1, 0.4)):
        kernel = gabor_kernel(frequency, theta=angle_index * np.pi / 4).real.astype(levels.dtype)
        response = signal.fftconvolve(levels, kernel, "same")
        if mask is not None:
            response = response[ndimage.minimum_filter(mask, kernel.shape, mode="constant")]
        label = f"GT_th_{angle_index}.0_freq_{frequency}"
        features[f"{label}_mean"] = float(response.mean())
        features[f"{label}_std"] = float(response.std())
    return features


def compute_laws_features(levels: np.ndarray, mask: np.ndarray | None) -> dict[str, float]:
    """Compute the six texture energies of Laws' 3 × 3 kernels."""
    is_valid = (
        np.s_[1:-1, 1:-1] if mask is None else ndimage.minimum_filter(mask, 3, mode="constant")
    )
    energy = {}
    for row_name, column_name in product(LAWS_KERNELS, repeat=2):
        kernel = np.outer(LAWS_KERNELS[row_name], LAWS_KERNELS[column_name])
        energy[row_name + column_name] = float(ndimage.convolve(levels, kernel)[is_valid].std())
    names = ("LL", "EE", "SS", "LE", "ES", "LS")
    return {f"LTE_{name}_3": (energy[name] + energy[name[::-1]]) / 2 for name in names}
