"""Cross-validate calibrated phase boundaries within the training patients.

In sample, the search's boundaries always win, and smooth drift also gives narrow confidence
intervals. So two checks use held-out patients. Separability is how well a linear discriminant
classifies their frames into phases. The drift check tests whether a step function of time predicts
their embeddings better than a spline does.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.preprocessing import SplineTransformer

from fundusflow.cohort.splits import assign_folds
from fundusflow.phases.search import (
    TooFewExamsError,
    compute_exam_weights,
    search_frames,
    select_spaced_indices,
)
from fundusflow.phases.windows import CALIBRATED_SCHEME, EQUAL_COUNT_SCHEME, DriftVerdict
from fundusflow.stats.bootstrap import (
    compute_percentile_interval,
    divide_or_nan,
    sample_bootstrap_weights,
    summarise_replicates,
)
from fundusflow.stats.metrics import METRICS, compute_class_replicates, compute_macro_replicates

TimeFunction = Callable[[np.ndarray], np.ndarray]  # maps seconds to one row per time
BoundariesByScheme = Mapping[str, Sequence[float]]

INNER_FOLD_COUNT = 5
SEPARABILITY_MEASURES = ("pillai", "balanced_accuracy", "macro_f1")
MIN_PHASE_FRAME_COUNT = 2  # for a phase's covariance

# The degree and the knot count, by degrees of freedom. Steps would beat a single low-order spline
# on any curved drift, and a single high-order one on any noisy drift. So they must beat the best.
SPLINE_PARAMETERS = {2: (1, 2), 3: (2, 2), 4: (3, 2), 5: (3, 3), 6: (3, 4)}
CONSTANT_MODEL, STEP_MODEL, SPLINE_MODEL = "constant", "steps", "spline"
# Each model of the embeddings over time, with its degrees of freedom.
DRIFT_MODELS = [
    (CONSTANT_MODEL, 1),
    (STEP_MODEL, 3),
    *((SPLINE_MODEL, term_count) for term_count in SPLINE_PARAMETERS),
]
MAX_PLOTTED_FRAME_COUNT, CURVE_POINT_COUNT = 2000, 300


@dataclass(frozen=True)
class InnerFold:
    """Frames with their `weight`, under a whitening and boundaries fitted to `train_frames`."""

    boundaries: tuple[float, float]
    train_frames: pd.DataFrame
    train_vectors: np.ndarray
    test_frames: pd.DataFrame
    test_vectors: np.ndarray


def cross_validate_boundaries(
    embeddings: np.ndarray,
    frames: pd.DataFrame,
    training_masks: Iterable[np.ndarray],
    reference_boundaries: BoundariesByScheme,
    resample_count: int,
    seed: int,
) -> dict[str, pd.DataFrame]:
    """Return the tables `separability`, `drift` and `course`.

    The calibrated boundaries are compared with each pair in `reference_boundaries`. Each mask is
    cross-validated separately. The masks overlap, so a patient is resampled in all of them at once.
    """
    training_masks = list(training_masks)
    patient_ids = frames["patient"][np.any(training_masks, axis=0)]
    bootstrap_weights = sample_bootstrap_weights(patient_ids, resample_count, seed)
    probe_predictions, error_sums, first_fold = [], [], None
    for repeat_index, mask in enumerate(training_masks):
        for fold in iterate_inner_folds(embeddings[mask], frames[mask], seed):
            predictions = probe_schemes(fold, reference_boundaries)
            probe_predictions.append(predictions.assign(repeat=repeat_index))
            error_sums.append(_sum_test_errors(fold, bootstrap_weights))
            first_fold = first_fold or fold
    assert first_fold is not None
    drift = _summarise_drift(error_sums)
    return {
        "separability": summarise_separability(pd.concat(probe_predictions), bootstrap_weights),
        "drift": drift,
        "course": _project_time_course(first_fold, int(drift["freedom"].iloc[-1])),
    }


def iterate_inner_folds(
    embeddings: np.ndarray, frames: pd.DataFrame, seed: int
) -> Iterator[InnerFold]:
    """Split `frames` by `group`, and repeat the whitening and the search in each training set.

    `frames` has `seconds`, `exam`, `patient` and `group`.
    """
    if frames["group"].nunique() < INNER_FOLD_COUNT:
        raise TooFewExamsError(frames["exam"].nunique())
    frames = frames[["seconds", "exam", "patient", "group"]]
    frames = frames.assign(weight=compute_exam_weights(pd.factorize(frames["exam"])[0]))
    fold_indices = assign_folds(frames["group"], pd.Series(0, frames.index), INNER_FOLD_COUNT, seed)
    for fold_index in range(INNER_FOLD_COUNT):
        is_test = fold_indices == fold_index
        result = search_frames(embeddings[~is_test], frames[~is_test])
        vectors = result.whitening.transform_embeddings(embeddings)
        yield InnerFold(
            boundaries=result.estimate.boundaries,
            train_frames=frames[~is_test],
            train_vectors=vectors[~is_test],
            test_frames=frames[is_test],
            test_vectors=vectors[is_test],
        )


def _compute_replicate_sums(
    values: np.ndarray, frames: pd.DataFrame, bootstrap_weights: pd.DataFrame
) -> np.ndarray:
    """Return the exam-weighted sum of `values` (one row per frame) in each bootstrap replicate."""
    patient_sums = np.zeros((len(bootstrap_weights), *values.shape[1:]))
    weighted_values = (values.T * frames["weight"].to_numpy()).T
    np.add.at(patient_sums, bootstrap_weights.index.get_indexer(frames["patient"]), weighted_values)
    return np.tensordot(bootstrap_weights.to_numpy().T, patient_sums, axes=1)


def probe_schemes(fold: InnerFold, reference_boundaries: BoundariesByScheme) -> pd.DataFrame:
    """Return the test frames under each `scheme`, with their phase (`truth`) and LDA `logits`.

    `logits` is None where the scheme leaves a phase almost empty.
    """
    schemes = {
        CALIBRATED_SCHEME: fold.boundaries,
        **reference_boundaries,
        EQUAL_COUNT_SCHEME: list(np.quantile(fold.train_frames["seconds"], [1 / 3, 2 / 3])),
    }
    predictions = []
    for scheme, boundary_pair in schemes.items():
        boundaries, logits = sorted(boundary_pair), None
        train_phases = np.digitize(fold.train_frames["seconds"], boundaries)
        test_phases = np.digitize(fold.test_frames["seconds"], boundaries)
        if np.bincount(train_phases, minlength=3).min() >= MIN_PHASE_FRAME_COUNT:
            probe = LinearDiscriminantAnalysis("lsqr", shrinkage="auto", priors=np.full(3, 1 / 3))
            probe.fit(fold.train_vectors, train_phases)
            logits = list(probe.decision_function(fold.test_vectors))
        rows = fold.test_frames.assign(scheme=scheme, first=boundaries[0], second=boundaries[1])
        predictions.append(rows.assign(truth=test_phases, logits=logits))
    return pd.concat(predictions)


def summarise_separability(
    probe_predictions: pd.DataFrame, bootstrap_weights: pd.DataFrame
) -> pd.DataFrame:
    """Return each scheme's measures, and `lead`: the calibrated scheme's paired excess over it.

    A measure pools the frames of one cross-validation, and is averaged over each `repeat`.
    """
    tables, replicates = [], {}
    for scheme, rows in probe_predictions.groupby("scheme", sort=False):
        if rows["logits"].isna().any():
            reason = "a phase has almost no frames"
            shape = (bootstrap_weights.shape[1], len(SEPARABILITY_MEASURES))
            replicates[scheme] = np.full(shape, np.nan)
        else:
            reason = ""
            repeat_measures = [
                _compute_separability(repeat_rows, bootstrap_weights)
                for _, repeat_rows in rows.groupby("repeat")
            ]
            replicates[scheme] = np.mean(repeat_measures, axis=0)
        differences = replicates[CALIBRATED_SCHEME] - replicates[scheme]
        differences *= np.nan if scheme == CALIBRATED_SCHEME else 1
        boundaries = rows[["first", "second"]].median()
        table = pd.DataFrame({"scheme": scheme, **boundaries, "measure": SEPARABILITY_MEASURES})
        table = table.assign(**summarise_replicates(replicates[scheme]), lead=differences[0])
        table["lead_low"], table["lead_high"] = compute_percentile_interval(differences[1:])
        tables.append(table.assign(reason=reason))
    return pd.concat(tables, ignore_index=True)


def _compute_separability(rows: pd.DataFrame, bootstrap_weights: pd.DataFrame) -> np.ndarray:
    """Return the SEPARABILITY_MEASURES, with one row per bootstrap replicate."""
    macro_metrics = compute_macro_replicates(
        compute_class_replicates(rows.assign(seed=0), bootstrap_weights)
    )
    metric_indices = [METRICS.index("recall"), METRICS.index("f1")]
    pillai_traces = _compute_pillai_trace(rows, bootstrap_weights)
    return np.column_stack([pillai_traces, macro_metrics[:, metric_indices]])


def _compute_pillai_trace(rows: pd.DataFrame, bootstrap_weights: pd.DataFrame) -> np.ndarray:
    """Return tr(S_T⁻¹ S_B) of the probe's two log odds. In all dimensions it would be inflated."""
    log_odds, one_hot = np.diff(np.stack(rows["logits"])), np.eye(3)[rows["truth"]]
    phase_weights, phase_sums, product_sums = (
        _compute_replicate_sums(values, rows, bootstrap_weights)
        for values in (
            one_hot,
            one_hot[:, :, None] * log_odds[:, None],
            log_odds[:, :, None] * log_odds[:, None],
        )
    )
    mean_scatter = _compute_scatter(
        phase_sums.sum(axis=1, keepdims=True), phase_weights.sum(axis=1, keepdims=True)
    )
    inverse_total_scatter = np.linalg.pinv(product_sums - mean_scatter, 1e-12, hermitian=True)
    between_scatter = _compute_scatter(phase_sums, phase_weights) - mean_scatter
    traces: np.ndarray = np.einsum("dij,dji->d", inverse_total_scatter, between_scatter)
    return traces


def _compute_scatter(class_sums: np.ndarray, class_weights: np.ndarray) -> np.ndarray:
    """Return the uncentred scatter matrix of the class means in each replicate."""
    class_means = np.nan_to_num(divide_or_nan(class_sums, class_weights[..., None]))
    scatter_matrices: np.ndarray = np.einsum("dki,dkj->dij", class_sums, class_means)
    return scatter_matrices


def classify_drift(drift: pd.DataFrame) -> DriftVerdict:
    """Return the verdict of a `drift` table. It is `unchanging` where time explains nothing."""
    constant_row, _, spline_row = drift.itertuples()
    if constant_row.excess_low > 0 and spline_row.excess_low > 0:
        return "steps"
    if constant_row.error <= drift["error"].min():
        return "unchanging"
    return "smooth" if spline_row.excess_high < 0 else "unclear"


def _sum_test_errors(fold: InnerFold, bootstrap_weights: pd.DataFrame) -> np.ndarray:
    """Return, per replicate, the test frames' weight and then each model's squared error."""
    seconds, columns = fold.test_frames["seconds"].to_numpy(), [np.ones(len(fold.test_frames))]
    for model, term_count in DRIFT_MODELS:
        residuals = fold.test_vectors - _fit_drift_model(fold, model, term_count)(seconds)
        columns.append((residuals**2).sum(axis=1))
    return _compute_replicate_sums(np.column_stack(columns), fold.test_frames, bootstrap_weights)


def _summarise_drift(error_sums: list[np.ndarray]) -> pd.DataFrame:
    """Return the mean error of a constant, steps and the best spline, and its excess over steps."""
    totals = np.sum(error_sums, axis=0)
    replicates = divide_or_nan(totals[:, 1:], totals[:, :1])
    model_indices = [0, 1, 2 + int(replicates[0, 2:].argmin())]
    excess_errors = (replicates - replicates[:, [1]])[:, model_indices] * [1, np.nan, 1]
    models = [DRIFT_MODELS[index] for index in model_indices]
    table = pd.DataFrame(models, columns=["model", "freedom"])
    table = table.assign(
        **summarise_replicates(replicates[:, model_indices]), excess=excess_errors[0]
    )
    table["excess_low"], table["excess_high"] = compute_percentile_interval(excess_errors[1:])
    return table.rename(columns={"estimate": "error"})


def _project_time_course(fold: InnerFold, spline_term_count: int) -> pd.DataFrame:
    """Project the test frames and both fits onto the spline's two principal directions.

    The discriminant's directions would make any drift look like steps.
    """
    fits = {
        STEP_MODEL: _fit_drift_model(fold, STEP_MODEL, 3),
        SPLINE_MODEL: _fit_drift_model(fold, SPLINE_MODEL, spline_term_count),
    }
    train_seconds = np.sort(fold.train_frames["seconds"].to_numpy())
    curve_indices = select_spaced_indices(len(train_seconds), CURVE_POINT_COUNT)
    curve = fits[SPLINE_MODEL](train_seconds[curve_indices])
    directions = np.linalg.svd(curve - curve.mean(axis=0), full_matrices=False)[2]
    directions = directions[: min(2, spline_term_count - 1)]
    directions *= np.where(directions @ (curve[-1] - curve[0]) < 0, -1, 1)[:, None]
    time_grid = np.geomspace(max(1, train_seconds[0]), max(1, train_seconds[-1]), CURVE_POINT_COUNT)
    frame_indices = select_spaced_indices(len(fold.test_frames), MAX_PLOTTED_FRAME_COUNT)
    frame_seconds = fold.test_frames["seconds"].to_numpy()[frame_indices]
    series = {"frame": (frame_seconds, fold.test_vectors[frame_indices])}
    series |= {model: (time_grid, fit(time_grid)) for model, fit in fits.items()}
    return pd.concat(
        pd.DataFrame(
            {"series": name, "direction": rank, "seconds": seconds, "value": vectors @ direction}
        )
        for name, (seconds, vectors) in series.items()
        for rank, direction in enumerate(directions, 1)
    )


def _fit_drift_model(fold: InnerFold, model: str, term_count: int) -> TimeFunction:
    """Regress the training vectors on time by weighted least squares, and return the fit."""
    train_seconds = fold.train_frames["seconds"].to_numpy()
    if model == SPLINE_MODEL:
        evaluate_basis = _fit_spline_basis(train_seconds, *SPLINE_PARAMETERS[term_count])
    else:
        boundaries = fold.boundaries if model == STEP_MODEL else ()
        evaluate_basis = partial(_evaluate_step_basis, boundaries)
    root_weights = np.sqrt(fold.train_frames["weight"].to_numpy())
    pseudoinverse = np.linalg.pinv(evaluate_basis(train_seconds) * root_weights[:, None])
    coefficients = (pseudoinverse * root_weights) @ fold.train_vectors
    return lambda seconds: evaluate_basis(seconds) @ coefficients


def _evaluate_step_basis(boundaries: tuple[float, ...], seconds: np.ndarray) -> np.ndarray:
    return np.eye(len(boundaries) + 1)[np.searchsorted(boundaries, seconds, "right")]


def _fit_spline_basis(train_seconds: np.ndarray, degree: int, knot_count: int) -> TimeFunction:
    knots = np.unique(np.quantile(np.log1p(train_seconds), np.linspace(0, 1, knot_count)))[:, None]
    spline = SplineTransformer(degree=degree, knots=knots).fit(knots)
    return lambda seconds: spline.transform(np.log1p(seconds)[:, None])
