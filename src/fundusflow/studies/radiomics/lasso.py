"""The step that fits one shard of the nested LASSO's repeats, in the R environment."""

from functools import partial

import numpy as np
import pandas as pd

from fundusflow.cohort.splits import assign_folds
from fundusflow.core.cache import Cache
from fundusflow.core.job import Job
from fundusflow.core.parallel import map_processes
from fundusflow.core.records import Record, validate_settings
from fundusflow.core.tables import write_table
from fundusflow.stats.lasso import LassoFit, fit_lasso, get_glmnet_version
from fundusflow.studies.base import load_study_inputs
from fundusflow.studies.radiomics.classifiers import LASSO_FITS
from fundusflow.studies.radiomics.design import FeatureSample, hash_arrays


class NestedLassoConfig(Record):
    """The settings that decide the fits of a repeat."""

    fold_count: int
    inner_fold_count: int
    lambda_min_ratio: float
    seed: int


class OuterFoldFit(LassoFit):
    """A row of LASSO_FITS."""

    repeat: int
    fold: int
    test_indices: list[int]


@validate_settings
def fit_lasso_shard(
    job: Job, *, config: NestedLassoConfig, repeat_count: int, shard_count: int
) -> None:
    """Write the LASSO_FITS of the repeats that belong to the job's shard. Repeats count from 1."""
    sample = FeatureSample.from_inputs(load_study_inputs(job.input, job.inputs))
    repeats = range(1 + int(job.wildcards["shard"]), repeat_count + 1, shard_count)
    fits_by_repeat = []
    if repeats and "lasso" not in sample.design.skip_reasons:
        cache = Cache(job.cache, fit_nested_lasso, config, get_glmnet_version())
        get_fits = partial(_get_cached_fits, cache, sample.select_two_groups(), config)
        fits_by_repeat = map_processes(get_fits, repeats, job.threads)
    rows = [fit for fits in fits_by_repeat for fit in fits]
    write_table(pd.DataFrame(rows, columns=LASSO_FITS.names), job.output["fits"], LASSO_FITS)


def _get_cached_fits(
    cache: Cache, sample: FeatureSample, config: NestedLassoConfig, repeat: int
) -> list[OuterFoldFit]:
    features, is_positive = sample.features.to_numpy(), sample.units["case"].to_numpy() == 1
    patient_index = pd.factorize(sample.units["group"], sort=True)[0]
    return cache.get_json(
        [repeat, hash_arrays(features, is_positive, patient_index)],
        lambda: fit_nested_lasso(features, is_positive, patient_index, repeat, config),
    )


def fit_nested_lasso(
    features: np.ndarray,
    is_positive: np.ndarray,
    patient_index: np.ndarray,
    repeat: int,
    config: NestedLassoConfig,
) -> list[OuterFoldFit]:
    """Run one repeat of nested cross-validation, and return the fit of each outer fold."""
    seed_sequence = np.random.SeedSequence([config.seed, repeat])
    *inner_seeds, outer_seed = seed_sequence.generate_state(config.fold_count + 1).tolist()
    outer_folds = _assign_stratified_folds(
        patient_index, is_positive, config.fold_count, outer_seed
    )
    fits: list[OuterFoldFit] = []
    for fold, inner_seed in enumerate(inner_seeds):
        is_train = outer_folds != fold
        y_train = is_positive[is_train]
        inner_folds = _assign_stratified_folds(
            patient_index[is_train], y_train, config.inner_fold_count, inner_seed
        )
        fit = fit_lasso(
            features[is_train], y_train, inner_folds, features[~is_train], config.lambda_min_ratio
        )
        test_indices = np.flatnonzero(~is_train).tolist()
        fits.append({**fit, "repeat": repeat, "fold": fold, "test_indices": test_indices})
    return fits


def _assign_stratified_folds(
    patient_index: np.ndarray, is_positive: np.ndarray, fold_count: int, seed: int
) -> np.ndarray:
    """Return each row's fold, stratified by the patient's labels.

    Patients with an eye in each group form a middle stratum, so that both groups spread evenly.
    """
    patient_labels = pd.Series(is_positive, dtype=int).groupby(patient_index)
    strata = patient_labels.transform("min") + patient_labels.transform("max")
    return assign_folds(pd.Series(patient_index), strata, fold_count, seed)
