"""The patient-level cluster bootstrap, from which every confidence interval (CI) is computed.

Patients are the unit of resampling, since the images of one patient are not independent. A
statistic has two interfaces to it:

- `sample_bootstrap_weights` gives weights whose column 0 is the original sample. Functions named
  `compute_*_replicates` evaluate a statistic under each column, and `summarise_replicates` reduces
  the result to a point estimate and a CI.
- Functions named `bootstrap_*` take a seed and return the resamples alone, which
  `compute_percentile_interval` reduces to a CI.

Both produce the same resamples from the same patients and seed.
"""

import warnings
from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

MAX_BLOCK_ELEMENTS = 2**22  # bounds the memory of an array with one column per resample


def sample_patient_counts(patient_count: int, resample_count: int, seed: int) -> np.ndarray:
    """Return each patient's multiplicity in each resample, as (resample_count, patient_count).

    A statistic that is a ratio of per-patient sums then needs only matrix products.
    """
    rng = np.random.default_rng(seed)
    counts = np.empty((resample_count, patient_count), np.float32)
    for row in counts:
        patient_index = rng.integers(patient_count, size=patient_count)
        row[:] = np.bincount(patient_index, minlength=patient_count)
    return counts


def sample_bootstrap_weights(
    patient_ids: pd.Series, resample_count: int, seed: int
) -> pd.DataFrame:
    """Return cluster-bootstrap counts of shape (patient_count, resample_count + 1).

    The index is the sorted patient IDs. Column 0 is all ones and gives the point estimate.
    Statistics computed with the same weights are paired, so their replicates can be subtracted.
    """
    unique_ids = pd.factorize(patient_ids, sort=True)[1]
    bootstrap_weights = np.ones((len(unique_ids), resample_count + 1), np.float32)
    bootstrap_weights[:, 1:] = sample_patient_counts(len(unique_ids), resample_count, seed).T
    return pd.DataFrame(bootstrap_weights, unique_ids, copy=False)


def iterate_resampled_rows(
    patient_ids: pd.Series, resample_count: int, seed: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each resample's row indices, and for each row the index of its patient's copy."""
    patient_index, unique_ids = pd.factorize(patient_ids, sort=True)
    for counts in sample_patient_counts(len(unique_ids), resample_count, seed):
        copy_counts = counts[patient_index].astype(int)
        row_indices = np.repeat(np.arange(len(patient_index)), copy_counts)
        first_copy_offsets = np.repeat(np.cumsum(copy_counts) - copy_counts, copy_counts)
        yield row_indices, np.arange(len(row_indices)) - first_copy_offsets


def bootstrap_sums(
    values: np.ndarray, patient_ids: pd.Series, resample_count: int, seed: int
) -> np.ndarray:
    """Sum `values`, of shape (row_count, ...), in each resample: (resample_count, ...)."""
    patient_index, unique_ids = pd.factorize(patient_ids, sort=True)
    patient_sums = np.zeros((len(unique_ids), *values.shape[1:]))
    np.add.at(patient_sums, patient_index, values)
    counts = sample_patient_counts(len(unique_ids), resample_count, seed)
    return np.tensordot(counts, patient_sums, axes=1)


def bootstrap_mean(
    values: pd.Series, resample_count: int, seed: int, patient_ids: pd.Series | None = None
) -> np.ndarray:
    """Return the mean of `values` in each resample, or an empty array for a single cluster.

    Without `patient_ids`, each value is resampled independently.
    """
    cluster_ids = pd.Series(range(len(values))) if patient_ids is None else patient_ids
    if cluster_ids.nunique() < 2:
        return np.empty(0)
    sums = bootstrap_sums(np.c_[values, np.ones(len(values))], cluster_ids, resample_count, seed)
    return np.asarray(sums[:, 0] / sums[:, 1])


def compute_sum_replicates(
    values: np.ndarray, patient_index: np.ndarray, weight_matrix: np.ndarray
) -> np.ndarray:
    """Sum `values` under each column of `weight_matrix`, whose rows `patient_index` refers to."""
    return np.asarray(np.bincount(patient_index, values, len(weight_matrix)) @ weight_matrix)


def compute_mean_replicates(
    values: ArrayLike, patient_ids: pd.Series, bootstrap_weights: pd.DataFrame
) -> np.ndarray:
    """Average `values` under each column of `bootstrap_weights`."""
    patient_index = bootstrap_weights.index.get_indexer(patient_ids)
    weight_matrix = bootstrap_weights.to_numpy()
    sums = compute_sum_replicates(np.asarray(values, float), patient_index, weight_matrix)
    row_counts = np.bincount(patient_index, None, len(weight_matrix)) @ weight_matrix
    return divide_or_nan(sums, row_counts)


def compute_percentile_interval(
    replicates: np.ndarray, confidence_level: float = 0.95
) -> np.ndarray:
    """Return the lower and upper CI limits along the first axis, as (2, ...).

    NaN replicates are ignored. The limits are NaN if no replicate remains, or if
    `confidence_level` is NaN.
    """
    if not len(replicates) or np.isnan(confidence_level):
        return np.full((2, *replicates.shape[1:]), np.nan)
    quantiles = [(1 - confidence_level) / 2, (1 + confidence_level) / 2]
    if not np.isnan(replicates).any():  # several times faster than nanquantile
        return np.quantile(replicates, quantiles, axis=0)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # an all-NaN slice
        return np.nanquantile(replicates, quantiles, axis=0)


def summarise_replicates(replicates: np.ndarray) -> dict[str, np.ndarray]:
    """Return the `estimate` and the 95% CI (`low`, `high`) of a statistic.

    `replicates` has one row per column of the bootstrap weights, so row 0 is the point estimate.
    """
    low, high = compute_percentile_interval(replicates[1:])
    return {"estimate": replicates[0], "low": low, "high": high}


def summarise_proportions(
    replicates: np.ndarray, patient_counts: ArrayLike
) -> dict[str, np.ndarray]:
    """Apply `summarise_replicates` to proportions, each among `patient_counts` patients.

    A proportion of 0 or 1 is the same in every resample, so it gets the exact binomial limit.
    """
    summary = summarise_replicates(replicates)
    exact_limit = 0.025 ** (1 / np.maximum(patient_counts, 1))
    summary["low"] = np.where(replicates[0] == 1, exact_limit, summary["low"])
    summary["high"] = np.where(replicates[0] == 0, 1 - exact_limit, summary["high"])
    return summary


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide elementwise, with NaN where `denominator` is not positive, as in an empty resample."""
    quotient: np.ndarray = numerator / np.where(denominator > 0, denominator, np.nan)
    return quotient


def split_replicate_blocks(weight_matrix: np.ndarray, row_count: int) -> list[np.ndarray]:
    """Split the columns of `weight_matrix`, so that (row_count, columns) arrays stay small."""
    block_count = 1 + row_count * weight_matrix.shape[1] // MAX_BLOCK_ELEMENTS
    return np.array_split(weight_matrix, block_count, axis=1)
