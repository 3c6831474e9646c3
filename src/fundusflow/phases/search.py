"""Search for the two phase boundaries that best separate frames, and bootstrap them.

The objective is Pillai's trace, J = tr(S_T⁻¹ S_B), between 0 and 2: how well a linear
discriminant separates the classes t < a, a ≤ t < b and t ≥ b. After whitening by S_T, with C and
W the cumulative sums of weighted vectors and of weights,

    J(a, b) = ‖C_a‖²/W_a + ‖C_b − C_a‖²/(W_b − W_a) + ‖C_b‖²/(1 − W_b),

so one Gram matrix of C gives every pair of boundaries.

A `frames` table has one row per embedding, with its `seconds`, `exam` and `patient`.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from fundusflow.core.parallel import map_blas_threads
from fundusflow.phases.windows import BoundaryEstimate
from fundusflow.stats.bootstrap import compute_percentile_interval, sample_patient_counts

MAX_CANDIDATE_COUNT = 2000
FRAMES_PER_COMPONENT = 10
MIN_PHASE_WEIGHT = 0.05
MIN_PHASE_EXAM_COUNT = 20
RIDGE_FRACTION = 1e-6  # of the mean variance
TOLERANCE = 1e-11
BLOCK_SIZE = 64  # first boundaries evaluated at once, so that their values stay in the CPU cache
SURFACE_GRID_SIZE = 150


class CalibrationError(Exception):
    """The frames allow no phase boundaries. The message is a clause that gives the reason."""


class TooFewExamsError(CalibrationError):
    """No pair of boundaries leaves enough exams in every phase."""

    def __init__(self, exam_count: int) -> None:
        super().__init__(
            f"there are too few exams: no two boundaries leave {MIN_PHASE_EXAM_COUNT} exams and "
            f"{MIN_PHASE_WEIGHT:.0%} of the frames in each phase (training exams: {exam_count})"
        )


@dataclass(frozen=True)
class Whitening:
    """A projection onto the leading principal components, with unit weighted covariance."""

    mean: np.ndarray
    matrix: np.ndarray

    def transform_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Return the whitened `embeddings`, of shape (frame_count, component_count)."""
        whitened_embeddings: np.ndarray = (embeddings - self.mean) @ self.matrix
        return whitened_embeddings


@dataclass(frozen=True)
class Objective:
    """J for any pair of candidate boundaries, which are given by their indices in `candidates`."""

    candidates: np.ndarray  # seconds since injection
    cumulative_sums: np.ndarray  # C
    cumulative_weights: np.ndarray  # W
    squared_norms: np.ndarray  # ‖C‖²
    min_second_indices: np.ndarray  # the earliest feasible second boundary for each first one
    max_second_index: int

    def is_feasible(self, first_indices: np.ndarray, second_indices: np.ndarray) -> np.ndarray:
        """Return whether each pair leaves no phase too small. The arguments broadcast."""
        min_indices, max_index = self.min_second_indices[first_indices], self.max_second_index
        feasible_mask: np.ndarray = (min_indices <= second_indices) & (second_indices <= max_index)
        return feasible_mask

    def compute_surface(self, first_indices: np.ndarray, second_indices: np.ndarray) -> np.ndarray:
        """Return J with one row per first boundary, and NaN for an infeasible pair."""
        first_weights = self.cumulative_weights[first_indices, None]
        second_weights = self.cumulative_weights[second_indices]
        first_norms = self.squared_norms[first_indices, None]
        second_norms = self.squared_norms[second_indices]
        feasible_mask = self.is_feasible(first_indices[:, None], second_indices)
        middle_weights = np.where(feasible_mask, second_weights - first_weights, np.nan)
        gram_matrix = self.cumulative_sums[first_indices] @ self.cumulative_sums[second_indices].T
        surface: np.ndarray = (
            first_norms / first_weights
            + (first_norms + second_norms - 2 * gram_matrix) / middle_weights
            + second_norms / (1 - second_weights)
        )
        return surface


@dataclass(frozen=True)
class SearchResult:
    """The best boundaries, with the objective and the whitening that gave them."""

    estimate: BoundaryEstimate
    objective: Objective
    whitening: Whitening


def get_training_masks(units: pd.DataFrame, splits: pd.DataFrame) -> dict[int, np.ndarray]:
    """Return, by fold, the mask of `units` that may calibrate it: its timed training frames."""
    is_timed = units["seconds"].notna()
    return {
        int(fold): (
            is_timed & units["image_id"].isin(rows["image_id"][rows["split"] == "train"])
        ).to_numpy()
        for fold, rows in splits.groupby("fold")
    }


def search_frames(embeddings: np.ndarray, frames: pd.DataFrame) -> SearchResult:
    """Run `search_boundaries` on the `seconds` and `exam` of `frames`."""
    exam_indices = pd.factorize(frames["exam"])[0]
    return search_boundaries(embeddings, frames["seconds"].to_numpy(), exam_indices)


def search_boundaries(
    embeddings: np.ndarray,
    seconds: np.ndarray,
    exam_ids: np.ndarray,
    multiplicities: np.ndarray | None = None,
) -> SearchResult:
    """Find the boundaries with the highest J, the earliest on ties.

    A boundary lies midway between two frames' times. `multiplicities` is how often a bootstrap
    resample holds each frame's exam, at least once. Raises CalibrationError if there are none.
    """
    multiplicities = np.ones(len(seconds), int) if multiplicities is None else multiplicities
    exam_indices = np.unique(exam_ids, return_inverse=True)[1]
    candidates = _list_candidates(seconds)
    bin_indices = np.searchsorted(candidates, seconds, side="right")  # candidates are bin edges
    frame_weights = multiplicities * compute_exam_weights(exam_indices)
    frame_weights /= frame_weights.sum()
    cumulative_weights = np.cumsum(np.bincount(bin_indices, frame_weights))[:-1]
    min_second_indices, max_second_index = _find_feasible_range(
        cumulative_weights, bin_indices, exam_indices, multiplicities
    )
    first_indices = np.flatnonzero(min_second_indices <= max_second_index)
    if not len(first_indices):
        raise TooFewExamsError(len(np.unique(exam_indices)))

    mean = frame_weights @ embeddings
    scaled_embeddings = embeddings - mean
    scaled_embeddings *= np.sqrt(frame_weights)[:, None]
    whitening = Whitening(mean, _fit_whitening_matrix(scaled_embeddings, int(multiplicities.sum())))
    bin_matrix = csr_array((np.sqrt(frame_weights), (bin_indices, np.arange(len(bin_indices)))))
    cumulative_sums = np.cumsum((bin_matrix @ scaled_embeddings)[:-1], axis=0) @ whitening.matrix
    objective = Objective(
        candidates,
        cumulative_sums,
        cumulative_weights,
        (cumulative_sums**2).sum(axis=1),
        min_second_indices,
        max_second_index,
    )

    first_index, second_index, pillai_trace = _maximize_objective(objective, first_indices)
    can_delay_first = objective.is_feasible(np.array(first_index + 1), np.array(second_index))
    estimate = BoundaryEstimate(
        boundaries=(float(candidates[first_index]), float(candidates[second_index])),
        pillai_trace=pillai_trace,
        is_constrained=(
            bool(first_index == first_indices[0] or not can_delay_first),
            second_index in (min_second_indices[first_index], max_second_index),
        ),
        component_count=whitening.matrix.shape[1],
    )
    return SearchResult(estimate, objective, whitening)


def bootstrap_boundaries(
    embeddings: np.ndarray,
    frames: pd.DataFrame,
    resample_count: int,
    seed: int,
    thread_count: int = 1,
) -> np.ndarray:
    """Repeat the search on patient resamples, and return shape (resample_count, 2) in seconds.

    A resample that allows no boundaries gives NaN.
    """
    seconds, exam_indices = frames["seconds"].to_numpy(), pd.factorize(frames["exam"])[0]
    patient_indices, patient_ids = pd.factorize(frames["patient"], sort=True)

    def search_resample(patient_counts: np.ndarray) -> tuple[float, float]:
        multiplicities = patient_counts[patient_indices].astype(int)
        rows = np.flatnonzero(multiplicities)
        try:
            result = search_boundaries(
                embeddings[rows], seconds[rows], exam_indices[rows], multiplicities[rows]
            )
        except CalibrationError:
            return np.nan, np.nan
        return result.estimate.boundaries

    bootstrap_counts = sample_patient_counts(len(patient_ids), resample_count, seed)
    return np.array(map_blas_threads(search_resample, bootstrap_counts, thread_count))


def summarise_boundaries(estimate: BoundaryEstimate, replicates: np.ndarray) -> pd.DataFrame:
    """Return one row per boundary, with its 95% CI and the number of finite `replicates`."""
    low, high = compute_percentile_interval(replicates)
    table = pd.DataFrame({"cut": [1, 2], "seconds": estimate.boundaries, "low": low, "high": high})
    return table.assign(
        constrained=estimate.is_constrained,
        pillai=estimate.pillai_trace,
        dimensions=estimate.component_count,
        resamples=np.isfinite(replicates).sum(axis=0),
    )


def tabulate_surface(result: SearchResult) -> pd.DataFrame:
    """Return the objective on a grid that is fine enough to plot, and that holds the optimum."""
    candidates = result.objective.candidates
    grid_indices = np.union1d(
        select_spaced_indices(len(candidates), SURFACE_GRID_SIZE),
        np.searchsorted(candidates, result.estimate.boundaries),
    )
    grid_seconds = candidates[grid_indices]
    first_seconds, second_seconds = np.meshgrid(grid_seconds, grid_seconds, indexing="ij")
    surface = result.objective.compute_surface(grid_indices, grid_indices)
    return pd.DataFrame(
        {"first": first_seconds.flat, "second": second_seconds.flat, "pillai": surface.flat}
    )


def compute_exam_weights(exam_ids: np.ndarray) -> np.ndarray:
    """Return one weight per frame, such that each exam's weights sum to 1."""
    _, exam_indices, frame_counts = np.unique(exam_ids, return_inverse=True, return_counts=True)
    return 1 / frame_counts[exam_indices]


def select_spaced_indices(length: int, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced indices into a sequence of `length`."""
    return np.linspace(0, length - 1, min(length, max_count)).round().astype(int)


def _list_candidates(seconds: np.ndarray) -> np.ndarray:
    distinct_seconds = np.unique(seconds)
    midpoints = (distinct_seconds[:-1] + distinct_seconds[1:]) / 2
    candidates: np.ndarray = midpoints[select_spaced_indices(len(midpoints), MAX_CANDIDATE_COUNT)]
    return candidates


def _fit_whitening_matrix(scaled_embeddings: np.ndarray, frame_count: int) -> np.ndarray:
    """Cap the components, since any classes separate perfectly with one component per frame."""
    variances, components = np.linalg.eigh(scaled_embeddings.T @ scaled_embeddings)
    if not variances[-1] > TOLERANCE**2:
        raise CalibrationError("the network gives every frame the same embedding")
    component_count = frame_count // FRAMES_PER_COMPONENT
    variances, components = variances[-component_count:], components[:, -component_count:]
    matrix: np.ndarray = components / np.sqrt(variances + RIDGE_FRACTION * variances.mean())
    return matrix


def _find_feasible_range(
    cumulative_weights: np.ndarray,
    bin_indices: np.ndarray,
    exam_indices: np.ndarray,
    multiplicities: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Return the lowest index of the second boundary for each first one, and its highest index.

    Between them, no phase is too small. `candidate_count` marks an infeasible first boundary.
    """
    candidate_count, min_weight = len(cumulative_weights), MIN_PHASE_WEIGHT - TOLERANCE
    exam_multiplicities = multiplicities[np.unique(exam_indices, return_index=True)[1]]
    exam_count = exam_multiplicities.sum()
    if candidate_count < 2 or exam_count < MIN_PHASE_EXAM_COUNT:
        return np.full(candidate_count, candidate_count), -1
    min_indices = np.where(
        cumulative_weights >= min_weight,
        np.searchsorted(cumulative_weights, cumulative_weights + min_weight),
        candidate_count,
    )
    max_index = int((1 - cumulative_weights >= min_weight).sum()) - 1
    if exam_count * MIN_PHASE_WEIGHT >= MIN_PHASE_EXAM_COUNT:  # the weight limit implies the other
        return min_indices, max_index
    # For each bin: the next bin in which each exam occurs, and the bin by which enough of them do.
    shape = (candidate_count + 1, len(exam_multiplicities))
    next_bins = np.full(shape, candidate_count + 1, np.int16)
    next_bins[bin_indices, exam_indices] = bin_indices
    next_bins = np.minimum.accumulate(next_bins[::-1])[::-1].repeat(exam_multiplicities, axis=1)
    end_bins = np.partition(next_bins, MIN_PHASE_EXAM_COUNT - 1)[:, MIN_PHASE_EXAM_COUNT - 1]
    min_indices = np.where(
        np.arange(candidate_count) >= end_bins[0],
        np.maximum(min_indices, end_bins[1:]),
        candidate_count,
    )
    return min_indices, min(max_index, int((end_bins[1:] <= candidate_count).sum()) - 1)


def _maximize_objective(objective: Objective, first_indices: np.ndarray) -> tuple[int, int, float]:
    """Return the indices of the best first and second boundary, and J there."""
    optimum = (0, 0, -np.inf)
    for block in np.split(first_indices, range(BLOCK_SIZE, len(first_indices), BLOCK_SIZE)):
        start_index = objective.min_second_indices[block[0]]
        second_indices = np.arange(start_index, objective.max_second_index + 1)
        surface = objective.compute_surface(block, second_indices)
        block_maximum = np.nanmax(surface)
        if block_maximum > optimum[2] + TOLERANCE:
            row, column = np.argwhere(surface >= block_maximum - TOLERANCE)[0]
            optimum = (int(block[row]), int(second_indices[column]), float(block_maximum))
    return optimum
