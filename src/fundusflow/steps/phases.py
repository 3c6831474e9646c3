"""The steps that assign a study's frames to phases, and report on the phase boundaries."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from fundusflow.config.studies.base import PhaseScheme, PhasesConfig
from fundusflow.core.cache import Cache
from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_file
from fundusflow.core.job import Job
from fundusflow.core.records import read_record, validate_settings, write_record
from fundusflow.core.tables import (
    PHASES,
    read_table,
    write_csv,
    write_result_tables,
    write_table,
)
from fundusflow.phases.search import (
    CalibrationError,
    bootstrap_boundaries,
    get_training_masks,
    search_frames,
    summarise_boundaries,
    tabulate_surface,
)
from fundusflow.phases.validation import classify_drift, cross_validate_boundaries
from fundusflow.phases.windows import (
    APTOS_BOUNDARIES,
    CALIBRATED_SCHEME,
    CUSTOM_SCHEME,
    PHASE_NAMES,
    SUMMARY_FILE,
    BoundaryEstimate,
    CalibrationSummary,
    PhaseWindows,
    build_windows,
    format_window,
    map_times_to_phases,
    resolve_windows,
    serialize_windows,
)

logger = logging.getLogger(__name__)


@validate_settings
def assign_phases(job: Job, *, scheme: PhaseScheme) -> None:
    """Assign every frame to its phase in every fold, and store each fold's windows.

    Calibrated boundaries are fitted to the fold's training frames alone.
    """
    units = read_table(job.input["units"])
    fold_tables, stored_windows, estimates = [], {}, {}
    for fold, mask in get_training_masks(units, read_table(job.input["splits"])).items():
        if scheme == CALIBRATED_SCHEME:
            embeddings = np.load(job.input["embeddings"], mmap_mode="r")[mask]
            try:
                estimate = search_frames(embeddings, units[mask]).estimate
            except CalibrationError as error:
                raise UserError(
                    f"Study '{job.wildcards['study']}' cannot calibrate its phases, because "
                    f"{error}. Set `phases.scheme` to `clinical`, or to your own boundaries."
                ) from None
            estimates[str(fold)] = estimate
            windows = build_windows(*estimate.boundaries)
        else:
            windows = resolve_windows(scheme)
        stored_windows[str(fold)] = serialize_windows(windows)
        frame_phases = map_times_to_phases(units["seconds"].to_numpy(), windows)
        fold_tables.append(units[["image_id", "seconds"]].assign(fold=fold, phase=frame_phases))
    phase_table = pd.concat(fold_tables)[PHASES.names]
    write_table(phase_table, job.output["table"], PHASES, synthetic=job.synthetic)
    write_csv(phase_table, job.output["csv"], synthetic=job.synthetic)
    write_record(PhaseWindows(windows=stored_windows, estimates=estimates), job.output["windows"])


@validate_settings
def describe_phases(job: Job, *, phases: PhasesConfig, seed: int) -> None:
    """Tabulate the frames by phase. With embeddings, also bootstrap and validate the boundaries."""
    units, splits = read_table(job.input["units"]), read_table(job.input["splits"])
    windows = {} if phases.scheme == CALIBRATED_SCHEME else resolve_windows(phases.scheme)
    summary = CalibrationSummary(
        scheme=phases.scheme if isinstance(phases.scheme, str) else CUSTOM_SCHEME,
        phase_names=list(windows or PHASE_NAMES),
        window_labels=[format_window(*limits) for limits in windows.values()],
        backbone=phases.backbone.model,
        resample_count=phases.resamples,
    )
    tables = {"frames": _list_timed_frames(units, splits, read_table(job.input["phases"]))}
    if "embeddings" in job.input:
        embeddings = np.load(job.input["embeddings"])
        training_masks = get_training_masks(units, splits)
        try:
            tables |= _tabulate_boundaries(
                job, embeddings, units, training_masks, phases.resamples, seed
            )
            tables |= cross_validate_boundaries(
                embeddings,
                units,
                training_masks.values(),
                _get_reference_boundaries(phases),
                phases.resamples,
                seed,
            )
            summary = summary.replace(verdict=classify_drift(tables["drift"]))
        except CalibrationError as error:
            summary = summary.replace(failure_reason=str(error))
    write_result_tables(tables, job.output["calibration"], synthetic=job.synthetic)
    write_record(summary, job.output["calibration"] / SUMMARY_FILE)


def _list_timed_frames(
    units: pd.DataFrame, splits: pd.DataFrame, phase_table: pd.DataFrame
) -> pd.DataFrame:
    """Return each timed frame once, with its phase in the fold that tests it, or else the first."""
    rows = splits.merge(phase_table.dropna(subset="seconds"), on=["image_id", "fold"])
    rows = rows.sort_values("split", key=lambda split: split != "test", kind="stable")
    rows = rows.drop_duplicates("image_id").merge(units[["image_id", "exam"]])
    return rows[["exam", "seconds", "phase"]]


def _get_reference_boundaries(phases: PhasesConfig) -> dict[str, Sequence[float]]:
    """Return the fixed pairs of boundaries to compare the calibrated pair with, by scheme."""
    boundaries: dict[str, Sequence[float]] = {"clinical": phases.clinical_cuts}
    if phases.scheme == "aptos2023":
        boundaries["aptos2023"] = APTOS_BOUNDARIES
    elif isinstance(phases.scheme, list) and len(phases.scheme) == 2:
        boundaries[CUSTOM_SCHEME] = phases.scheme
    return boundaries


def _tabulate_boundaries(
    job: Job,
    embeddings: np.ndarray,
    units: pd.DataFrame,
    training_masks: dict[int, np.ndarray],
    resample_count: int,
    seed: int,
) -> dict[str, pd.DataFrame]:
    """Return the tables `cuts`, with each fold's boundaries, and `surface`, of the first fold.

    The boundaries that `assign_phases` stored are reused. The surface needs the objective, which is
    not stored, so the first fold is always searched.
    """
    stored_estimates = read_record(PhaseWindows, job.input["windows"]).estimates
    first_fold, first_mask = next(iter(training_masks.items()))
    first_result = search_frames(embeddings[first_mask], units[first_mask])
    estimates: dict[str, BoundaryEstimate] = {str(first_fold): first_result.estimate}
    estimates |= stored_estimates
    for fold, mask in training_masks.items():  # all before any bootstrap, since one may fail
        if str(fold) not in estimates:
            estimates[str(fold)] = search_frames(embeddings[mask], units[mask]).estimate

    cache = Cache(job.cache, bootstrap_boundaries, hash_file(job.input["embeddings"]), seed)
    fold_tables: list[pd.DataFrame] = []
    for fold, mask in training_masks.items():
        logger.info(
            "Bootstrapping the phase boundaries: fold %d of %d",
            len(fold_tables) + 1,
            len(training_masks),
        )
        frames = units.loc[mask, ["image_id", "patient", "exam", "seconds"]]
        replicates = cache.get_array(
            [frames.to_numpy().tolist(), resample_count],
            partial(
                bootstrap_boundaries, embeddings[mask], frames, resample_count, seed, job.threads
            ),
        )
        table = summarise_boundaries(estimates[str(fold)], replicates)
        table.insert(0, "fold", fold)
        fold_tables.append(table.assign(exams=frames["exam"].nunique(), frames=len(frames)))
    return {"cuts": pd.concat(fold_tables), "surface": tabulate_surface(first_result)}
