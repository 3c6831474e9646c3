from itertools import combinations

import numpy as np
import pandas as pd
import pytest

from fundusflow.phases.search import (
    CalibrationError,
    TooFewExamsError,
    bootstrap_boundaries,
    search_boundaries,
    search_frames,
)
from fundusflow.stats.bootstrap import compute_percentile_interval, iterate_resampled_rows
from fundusflow.synthetic.angiograms import EMBEDDING_BOUNDARIES, simulate_embeddings


def compute_reference_trace(embeddings, frame_weights, phase_indices):
    centred_embeddings = embeddings - np.average(embeddings, axis=0, weights=frame_weights)
    phase_masks = [phase_indices == phase_index for phase_index in range(3)]
    phase_means = np.array(
        [np.average(centred_embeddings[mask], 0, frame_weights[mask]) for mask in phase_masks]
    )
    total_scatter, between_scatter = (
        (vectors.T * frame_weights) @ vectors
        for vectors in (centred_embeddings, phase_means[phase_indices])
    )
    return np.trace(np.linalg.solve(total_scatter, between_scatter))


@pytest.mark.parametrize(("exam_count", "frame_count"), [(45, 8), (450, 2)])
def test_objective_matches_definition_for_every_boundary_pair(exam_count, frame_count):
    embeddings, frames = simulate_embeddings(exam_count, frame_count, dimension_count=4)
    row_mask = np.random.default_rng(0).random(len(frames)) < 0.8  # exams of unequal length
    embeddings, frames = embeddings[row_mask].astype(float), frames[row_mask]
    seconds = (np.log(frames["seconds"].to_numpy()) * 5).round()
    exam_ids = frames["exam"].to_numpy()
    frame_weights = 1 / np.bincount(exam_ids)[exam_ids] / len(set(exam_ids))
    result = search_boundaries(embeddings, seconds, exam_ids)
    candidates = np.unique(seconds)[1:] - 0.5
    expected = np.full((len(candidates),) * 2, np.nan)
    for index_pair in combinations(range(len(candidates)), 2):
        phase_indices = np.searchsorted(candidates[list(index_pair)], seconds)
        phase_masks = [phase_indices == phase_index for phase_index in range(3)]
        if all(
            frame_weights[mask].sum() >= 0.05 and len(set(exam_ids[mask])) >= 20
            for mask in phase_masks
        ):
            expected[index_pair] = compute_reference_trace(embeddings, frame_weights, phase_indices)
    all_indices = np.arange(len(candidates))
    surface = result.objective.compute_surface(all_indices, all_indices)
    np.testing.assert_allclose(surface, expected, rtol=1e-5)
    optimum_indices = np.argwhere(expected == np.nanmax(expected))[0]
    assert result.estimate.boundaries == tuple(candidates[optimum_indices])


def test_search_recovers_simulated_boundaries():
    estimates = [search_frames(*simulate_embeddings(seed=seed)).estimate for seed in range(50)]
    boundaries = np.array([estimate.boundaries for estimate in estimates])
    np.testing.assert_allclose(np.median(boundaries, axis=0), EMBEDDING_BOUNDARIES, rtol=0.02)
    low, high = compute_percentile_interval(boundaries)
    assert (low >= [97, 468]).all() and (high <= [112, 541]).all()
    assert not any(any(estimate.is_constrained) for estimate in estimates)


def test_high_dimensional_noise_has_low_pillai_trace():
    result = search_frames(*simulate_embeddings(40, 8, dimension_count=400, mean_shift=0))
    assert result.whitening.matrix.shape == (400, 32)
    assert result.estimate.component_count == 32
    assert result.estimate.pillai_trace < 0.5


def test_search_breaks_ties_by_earliest_boundaries():
    seconds, exam_ids = np.tile(np.arange(100.0), 30), np.repeat(np.arange(30), 100)
    result = search_boundaries(exam_ids[:, None] % 2, seconds, exam_ids)  # independent of time
    assert result.estimate.boundaries == (4.5, 9.5)


def test_search_flags_boundary_at_minimum_phase_size():
    noise, frames = simulate_embeddings(100, dimension_count=2, mean_shift=0)
    steps = np.greater_equal.outer(frames["seconds"].to_numpy(), [100, 820])  # 2% come after 820
    assert search_frames(0.2 * noise + steps, frames).estimate.is_constrained == (False, True)


@pytest.mark.parametrize(("exam_count", "frame_count"), [(19, 20), (59, 1), (0, 0)])
def test_search_rejects_too_few_exams(exam_count, frame_count):
    with pytest.raises(TooFewExamsError, match=f"training exams: {exam_count}"):
        search_frames(*simulate_embeddings(exam_count, frame_count))


def test_search_rejects_identical_embeddings():
    embeddings, frames = simulate_embeddings(30)
    with pytest.raises(CalibrationError, match="same embedding"):
        search_frames(np.ones_like(embeddings), frames)


def test_bootstrap_matches_search_on_resampled_patients():
    embeddings, frames = simulate_embeddings(30, 10, mean_shift=1)
    expected = []
    for row_indices, copy_indices in iterate_resampled_rows(frames["patient"], 20, seed=3):
        rows = frames.iloc[row_indices]
        resample = pd.DataFrame(
            {"seconds": rows["seconds"], "exam": rows["exam"] + 100 * copy_indices}
        )
        expected.append(search_frames(embeddings[row_indices], resample).estimate.boundaries)
    assert len(set(expected)) > 5
    replicates = bootstrap_boundaries(embeddings, frames, 20, 3, thread_count=2)
    np.testing.assert_array_equal(replicates, expected)


@pytest.mark.slow
def test_bootstrap_intervals_cover_simulated_boundaries():
    coverage_counts = np.zeros(2)
    for seed in range(40):
        replicates = bootstrap_boundaries(*simulate_embeddings(100, 10, 8, seed=seed), 100, seed)
        low, high = compute_percentile_interval(replicates)
        coverage_counts += (low <= EMBEDDING_BOUNDARIES) & (high >= EMBEDDING_BOUNDARIES)
    print("covered, of 40:", coverage_counts)
    assert (coverage_counts >= 35).all()  # fewer has a probability of 1.4% under 95% coverage
