"""Time the search for phase boundaries on synthetic embeddings, and two direct alternatives.

    scripts/with-env --dev python benchmarks/phase_search.py [--quick]

The alternatives score one pair of boundaries at a time, so their times are extrapolated from one.
"""

import argparse
import time
from functools import partial

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from threadpoolctl import threadpool_limits

from fundusflow.phases.search import bootstrap_boundaries, search_frames
from fundusflow.synthetic.angiograms import EMBEDDING_BOUNDARIES, simulate_embeddings

TARGET_SECONDS = 2
FRAME_COUNT, FRAMES_PER_EXAM, DIMENSION_COUNT = 33_000, 20, 384


def measure_cpu_time(function, repeat_count):
    """Return the median CPU seconds of `function`, and its last result."""
    durations = []
    for _ in range(repeat_count):
        start_time = time.process_time()
        result = function()
        durations.append(time.process_time() - start_time)
    return float(np.median(durations)), result


def compute_direct_trace(whitened_embeddings, seconds, boundaries):
    """Compute Pillai's trace from the class means of embeddings that are already whitened."""
    one_hot = np.eye(3)[np.digitize(seconds, boundaries)]
    squared_norms = ((one_hot.T @ whitened_embeddings) ** 2).sum(axis=1)
    return (squared_norms / one_hot.sum(axis=0)).sum() / len(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer repeats, at the same size")
    repeat_count = 1 if parser.parse_args().quick else 7
    exam_count = FRAME_COUNT // FRAMES_PER_EXAM
    embeddings, frames = simulate_embeddings(exam_count, FRAMES_PER_EXAM, DIMENSION_COUNT)
    seconds = frames["seconds"].to_numpy()

    search_time, result = measure_cpu_time(partial(search_frames, embeddings, frames), repeat_count)
    boundaries, pillai_trace = result.estimate.boundaries, result.estimate.pillai_trace
    all_indices = np.arange(len(result.objective.candidates))
    pair_count = result.objective.is_feasible(all_indices[:, None], all_indices).sum()
    whitened_embeddings = result.whitening.transform_embeddings(embeddings)
    direct_time, direct_trace = measure_cpu_time(
        partial(compute_direct_trace, whitened_embeddings, seconds, boundaries), 5 * repeat_count
    )
    probe, phase_indices = LinearDiscriminantAnalysis("lsqr"), np.digitize(seconds, boundaries)
    lda_time, _ = measure_cpu_time(partial(probe.fit, embeddings, phase_indices), repeat_count)
    bootstrap_time, replicates = measure_cpu_time(
        partial(bootstrap_boundaries, embeddings, frames, 3 * repeat_count, 0), 1
    )

    print(
        f"{len(embeddings):,} × {DIMENSION_COUNT} synthetic embeddings, "
        f"{pair_count:,} pairs of boundaries"
    )
    print(f"Simulated {EMBEDDING_BOUNDARIES}; estimated ({boundaries[0]:.1f}, {boundaries[1]:.1f})")
    print(f"Pillai's trace {pillai_trace:.9f}; computed directly {direct_trace:.9f}")
    print("CPU seconds on one core:")
    print(f"  the search                      {search_time:12,.2f}  (target: < {TARGET_SECONDS})")
    print(f"  one bootstrap resample          {bootstrap_time / len(replicates):12,.2f}")
    print(f"  class means for each pair       {direct_time * pair_count:12,.0f}  (extrapolated)")
    print(f"  scikit-learn LDA for each pair  {lda_time * pair_count:12,.0f}  (extrapolated)")
    np.testing.assert_allclose(pillai_trace, direct_trace, rtol=1e-8)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
