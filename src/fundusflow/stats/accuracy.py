"""Compare accuracy across the levels of a factor, with a patient bootstrap and a verdict.

Accuracies and differences are in percentage points. The classes work on arrays, so that a
simulation can call them thousands of times; `compare_accuracy` wraps them for data frames.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import chdtrc, fdtrc, ndtr, stdtrit

from fundusflow.stats.bootstrap import (
    compute_percentile_interval,
    divide_or_nan,
    sample_bootstrap_weights,
)

ALPHA = 0.05
MIN_PATIENTS_PER_LEVEL = 10  # for a verdict
MIN_PATIENTS_PER_GRADE = 3  # at every level, for the grade to enter the adjusted accuracy
MIN_PATIENTS_WITH_ERRORS = 5  # below this, resampling cannot estimate the variance of errors
POWER = 0.8
DIFFERENT, EQUIVALENT, DIFFERENT_AND_EQUIVALENT, INCONCLUSIVE = (
    "different",
    "equivalent",
    "both",
    "inconclusive",
)


@dataclass(frozen=True)
class OutcomeCounts:
    """The counts of each patient's test images, by level and grade."""

    correct_counts: np.ndarray  # (patients, seeds, levels, grades)
    image_counts: np.ndarray  # (patients, levels, grades)

    @classmethod
    def from_images(
        cls,
        patient_index: np.ndarray,
        level_index: np.ndarray,
        grades: np.ndarray,
        is_correct: np.ndarray,
    ) -> OutcomeCounts:
        """Count images from their integer codes. `is_correct` has shape (images, seeds)."""
        shape = (patient_index.max() + 1, level_index.max() + 1, grades.max() + 1)
        cell_index = np.ravel_multi_index((patient_index, level_index, grades), shape)
        cell_count = np.prod(shape)
        correct_counts = [
            np.bincount(cell_index, seed_outcomes, cell_count).reshape(shape)
            for seed_outcomes in is_correct.T
        ]
        image_counts = np.bincount(cell_index, None, cell_count).reshape(shape)
        return cls(np.stack(correct_counts, axis=1), image_counts)

    @property
    def common_grade_mask(self) -> np.ndarray:
        """Whether each grade has MIN_PATIENTS_PER_GRADE patients at every level."""
        patient_counts = (self.image_counts > 0).sum(axis=0)
        return np.asarray((patient_counts >= MIN_PATIENTS_PER_GRADE).all(axis=0))

    def compute_accuracy(self, weight_matrix: np.ndarray, is_adjusted: bool) -> np.ndarray:
        """Return accuracy as (replicates, seeds, levels), from (patients, replicates) weights.

        `is_adjusted` gives every level the pooled grade distribution (direct standardisation).
        """
        grade_mask = self.common_grade_mask if is_adjusted else slice(None)
        correct_counts, image_counts = (
            np.tensordot(
                weight_matrix.T, counts[..., grade_mask].astype(np.float32), axes=1
            ).astype(float)
            for counts in (self.correct_counts, self.image_counts)
        )
        if not is_adjusted:
            level_counts = image_counts.sum(axis=2)[:, None]
            return np.asarray(100 * divide_or_nan(correct_counts.sum(axis=3), level_counts))
        grade_counts = image_counts.sum(axis=1) * (image_counts > 0).all(axis=1)
        grade_fractions = divide_or_nan(grade_counts, grade_counts.sum(axis=1, keepdims=True))
        image_weights = grade_fractions[:, None] / np.maximum(image_counts, 1)
        accuracy: np.ndarray = np.einsum("dslg,dlg->dsl", correct_counts, image_weights)
        return 100 * accuracy if grade_fractions.size else np.full(accuracy.shape, np.nan)


@dataclass(frozen=True)
class LevelComparison:
    """The difference in accuracy for every pair of levels, first minus second."""

    first_index: np.ndarray  # by pair
    second_index: np.ndarray
    accuracy_replicates: np.ndarray  # (replicates, levels); row 0 is the point estimate
    seed_variance: np.ndarray  # by level, of the mean over seeds; 0 if one model scores all levels
    seed_count: int
    patient_counts: np.ndarray  # by level
    error_patient_counts: np.ndarray  # by level, the patients with a misclassified image

    @classmethod
    def from_counts(
        cls,
        counts: OutcomeCounts,
        weight_matrix: np.ndarray,
        *,
        is_adjusted: bool,
        has_separate_models: bool,
    ) -> LevelComparison:
        """Bootstrap the accuracy at each level.

        With `has_separate_models`, each level has its own model, so the variance between training
        seeds adds to the variance of a difference.
        """
        replicates = counts.compute_accuracy(weight_matrix, is_adjusted)
        _, seed_count, level_count = replicates.shape
        seed_variance = np.zeros(level_count)
        if has_separate_models and seed_count > 1:
            seed_variance = replicates[0].var(axis=0, ddof=1) / seed_count
        image_counts = counts.image_counts.sum(axis=2)
        has_error = counts.correct_counts.sum(axis=3).min(axis=1) < image_counts
        first_index, second_index = np.triu_indices(level_count, 1)
        return cls(
            first_index=first_index,
            second_index=second_index,
            accuracy_replicates=replicates.mean(axis=1),
            seed_variance=seed_variance,
            seed_count=seed_count,
            patient_counts=(image_counts > 0).sum(axis=0),
            error_patient_counts=has_error.sum(axis=0),
        )

    @property
    def differences(self) -> np.ndarray:
        """The differences in accuracy, as (replicates, pairs)."""
        replicates = self.accuracy_replicates
        return np.asarray(replicates[:, self.first_index] - replicates[:, self.second_index])

    @property
    def min_patient_counts(self) -> np.ndarray:
        """The patient count of each pair's smaller level."""
        counts = self.patient_counts
        return np.asarray(np.minimum(counts[self.first_index], counts[self.second_index]))

    @property
    def family_confidence_level(self) -> float:
        """The Bonferroni-adjusted confidence level: 98.33% for three levels."""
        return 1 - ALPHA / len(self.first_index)

    def compute_standard_errors(
        self, sample_size_factor: float | np.ndarray = 1.0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each difference's standard error and Satterthwaite degrees of freedom.

        They are projected to a sample with `sample_size_factor` times the patients.
        """
        finite_differences = np.ma.masked_invalid(self.differences[1:])
        sampling_variance = (
            finite_differences.var(axis=0, ddof=1).filled(np.nan) / sample_size_factor
        )
        first_variance = self.seed_variance[self.first_index]
        second_variance = self.seed_variance[self.second_index]
        patient_df = np.maximum(self.min_patient_counts * sample_size_factor - 1, 1)
        seed_df = max(self.seed_count - 1, 1)
        denominator = (
            sampling_variance**2 / patient_df + (first_variance**2 + second_variance**2) / seed_df
        )
        variance = sampling_variance + first_variance + second_variance
        df = np.where(denominator > 0, divide_or_nan(variance**2, denominator), patient_df)
        return np.sqrt(variance), df

    def compute_intervals(self, confidence_level: float) -> np.ndarray:
        """Return CIs as (2, pairs): expanded percentiles, or t intervals if seeds add variance."""
        differences = self.differences
        if self.seed_variance.any():
            standard_errors, df = self.compute_standard_errors()
            half_widths = stdtrit(df, (1 + confidence_level) / 2) * standard_errors
            return np.asarray(differences[0] + np.outer([-1, 1], half_widths))
        expanded_levels = expand_confidence_level(confidence_level, self.min_patient_counts)
        intervals = map(
            compute_percentile_interval, differences[1:].T, expanded_levels, strict=True
        )
        return np.stack([*intervals], axis=1)

    def find_ineligibility_reasons(self, margin: float) -> np.ndarray:
        """Return why each pair is ineligible for an equivalence verdict, or "" if eligible."""
        error_counts = self.error_patient_counts
        pair_error_counts = error_counts[self.first_index] + error_counts[self.second_index]
        # The upper confidence limit of an error rate at which no patient was observed to have one.
        max_error_rate = 100 * (1 - ALPHA ** (1 / np.maximum(self.min_patient_counts, 1)))
        has_no_estimate = np.isnan(self.differences[0])
        has_few_patients = self.min_patient_counts < MIN_PATIENTS_PER_LEVEL
        has_few_errors = (pair_error_counts < MIN_PATIENTS_WITH_ERRORS) & (max_error_rate > margin)
        conditions = {
            f"no grade has {MIN_PATIENTS_PER_GRADE} patients at every level": has_no_estimate,
            f"a level has under {MIN_PATIENTS_PER_LEVEL} patients": has_few_patients,
            "too few errors for so few patients": has_few_errors,
        }
        return np.select(list(conditions.values()), list(conditions), "")

    def compute_verdicts(self, margin: float) -> np.ndarray:
        """Return each pair's verdict.

        A pair is different if its Bonferroni CI excludes 0, and equivalent if its 90% CI lies
        within ±`margin`.
        """
        low, high = self.compute_intervals(self.family_confidence_level)
        has_enough_patients = self.min_patient_counts >= MIN_PATIENTS_PER_LEVEL
        is_different = ((low > 0) | (high < 0)) & has_enough_patients
        is_within_margin = (abs(self.compute_intervals(1 - 2 * ALPHA)) < margin).all(axis=0)
        is_equivalent = is_within_margin & (self.find_ineligibility_reasons(margin) == "")
        conditions = [is_different & is_equivalent, is_different, is_equivalent]
        return np.select(
            conditions, [DIFFERENT_AND_EQUIVALENT, DIFFERENT, EQUIVALENT], INCONCLUSIVE
        )

    def compute_omnibus_test(self) -> dict[str, float]:
        """Return the Wald test of any difference between levels.

        `p_chi2` is too small with few patients or seeds, so `p` refers the statistic to F.
        """
        contrasts = self.accuracy_replicates[:, :1] - self.accuracy_replicates[:, 1:]
        df, patient_count = contrasts.shape[1], self.patient_counts.min()
        finite_contrasts = contrasts[1:][np.isfinite(contrasts[1:]).all(axis=1)]
        if len(finite_contrasts) < 2 or patient_count < MIN_PATIENTS_PER_LEVEL:
            return {"chi2": np.nan, "df": df, "p": np.nan, "p_chi2": np.nan}
        covariance = (
            np.cov(finite_contrasts.T) + self.seed_variance[0] + np.diag(self.seed_variance[1:])
        )
        # The ridge term makes a non-zero contrast with zero variance significant.
        chi2 = contrasts[0] @ np.linalg.solve(covariance + 1e-9 * np.eye(df), contrasts[0])
        f_statistic = chi2 / df * (patient_count - 1) / patient_count
        p_value = fdtrc(df, self.compute_standard_errors()[1].min(), f_statistic)
        return {"chi2": chi2, "df": df, "p": p_value, "p_chi2": chdtrc(df, chi2)}

    def estimate_sample_size_factors(self, margin: float) -> np.ndarray:
        """Return the multiple of the patients that gives each pair a verdict with 80% power.

        It assumes the observed differences. It is NaN where no sample size suffices, because the
        variance between seeds limits the precision.
        """
        factors = np.geomspace(1, 1000, 700)[1:, None]
        standard_errors, df = self.compute_standard_errors(factors)
        standard_errors, differences = np.maximum(standard_errors, 1e-9), self.differences[0]
        # An estimate is inconclusive between these two distances from zero.
        inner_bound = np.maximum(margin - stdtrit(df, 1 - ALPHA) * standard_errors, 0)
        critical_values = stdtrit(df, (1 + self.family_confidence_level) / 2)
        outer_bound = np.maximum(critical_values * standard_errors, inner_bound)
        inconclusive_probability = sum(
            ndtr((outer_bound - mean) / standard_errors)
            - ndtr((inner_bound - mean) / standard_errors)
            for mean in (differences, -differences)
        )
        has_power = np.asarray(inconclusive_probability) <= 1 - POWER
        min_factors = np.where(has_power.any(axis=0), factors[has_power.argmax(axis=0), 0], np.nan)
        return np.where(self.find_ineligibility_reasons(margin) == "", min_factors, np.nan)


def expand_confidence_level(confidence_level: float, patient_count: int | np.ndarray) -> np.ndarray:
    """Return Hesterberg's expanded percentile level, whose coverage is `confidence_level`.

    Plain percentile intervals are too narrow in small samples. The result is NaN for one patient.
    """
    df = np.where(patient_count > 1, patient_count - 1, np.nan)
    critical_value = np.sqrt(patient_count / df) * stdtrit(df, (1 + confidence_level) / 2)
    return np.asarray(2 * ndtr(critical_value) - 1)


def combine_verdicts(verdicts: Iterable[str]) -> str:
    """Reduce the verdicts of all pairs of levels to one."""
    unique_verdicts = set(verdicts)
    if DIFFERENT in unique_verdicts or {DIFFERENT_AND_EQUIVALENT, INCONCLUSIVE} <= unique_verdicts:
        return DIFFERENT
    return next(
        name
        for name in (INCONCLUSIVE, DIFFERENT_AND_EQUIVALENT, EQUIVALENT)
        if name in unique_verdicts
    )


def compute_cohens_h(first_proportion: np.ndarray, second_proportion: np.ndarray) -> np.ndarray:
    """Return the effect size of the difference between two proportions."""
    first_angle, second_angle = (
        2 * np.arcsin(np.sqrt(np.clip(proportion, 0, 1)))
        for proportion in (first_proportion, second_proportion)
    )
    return np.asarray(first_angle - second_angle)


def compare_accuracy(
    outcomes: pd.DataFrame,
    margin: float,
    resample_count: int,
    seed: int,
    *,
    has_separate_models: bool = False,
) -> dict[str, pd.DataFrame]:
    """Return the tables `accuracy` by level, pairwise `differences` and the `omnibus` test.

    Each holds crude and grade-adjusted rows. `outcomes` has one row per image and seed, with
    `unit_id, patient, eye, truth, seed, correct` and a categorical `level`.
    """
    images = outcomes.drop_duplicates("unit_id")
    image_levels = images["level"].cat.remove_unused_categories()
    levels = image_levels.cat.categories
    is_correct = outcomes.pivot(index="unit_id", columns="seed", values="correct")
    bootstrap_weights = sample_bootstrap_weights(images["patient"], resample_count, seed)
    weight_matrix = bootstrap_weights.to_numpy()
    counts = OutcomeCounts.from_images(
        bootstrap_weights.index.get_indexer(images["patient"]),
        image_levels.cat.codes.to_numpy(int),
        images["truth"].to_numpy(int),
        is_correct.loc[images["unit_id"]].to_numpy(float),
    )
    level_sizes = (
        images.groupby(image_levels, observed=True)[["patient", "eye", "unit_id"]]
        .nunique()
        .set_axis(["patients", "eyes", "images"], axis=1)
        .reset_index(drop=True)
    )
    tables: dict[str, list[pd.DataFrame]] = {"accuracy": [], "differences": [], "omnibus": []}
    for is_adjusted in (False, True):
        comparison = LevelComparison.from_counts(
            counts, weight_matrix, is_adjusted=is_adjusted, has_separate_models=has_separate_models
        )
        limits = compute_percentile_interval(comparison.accuracy_replicates[1:])
        low, high = np.where(comparison.patient_counts > 1, limits, np.nan)
        grade_mask = counts.common_grade_mask if is_adjusted else slice(None)
        seed_accuracy = pd.DataFrame(counts.compute_accuracy(weight_matrix[:, :1], is_adjusted)[0])
        accuracy = level_sizes.assign(
            level=levels,
            images_used=counts.image_counts[..., grade_mask].sum(axis=(0, 2)),
            accuracy=comparison.accuracy_replicates[0],
            low=low,
            high=high,
            seed_sd=seed_accuracy.std(),
        )
        differences = _build_difference_table(comparison, levels, margin, images["eye"].nunique())
        omnibus = pd.DataFrame([comparison.compute_omnibus_test()])
        for name, table in zip(tables, (accuracy, differences, omnibus), strict=True):
            tables[name].append(table.assign(adjusted=is_adjusted))
    return {name: pd.concat(frames, ignore_index=True) for name, frames in tables.items()}


def _build_difference_table(
    comparison: LevelComparison, levels: pd.Index, margin: float, eye_count: int
) -> pd.DataFrame:
    first_index, second_index = comparison.first_index, comparison.second_index
    proportions = comparison.accuracy_replicates[0] / 100
    table = pd.DataFrame({"first": levels[first_index], "second": levels[second_index]})
    table["difference"] = comparison.differences[0]
    confidence_levels = {
        "": 0.95,
        "family_": comparison.family_confidence_level,
        "equivalence_": 1 - 2 * ALPHA,
    }
    for prefix, level in confidence_levels.items():
        table[f"{prefix}low"], table[f"{prefix}high"] = comparison.compute_intervals(level)
    verdicts = comparison.compute_verdicts(margin)
    is_inconclusive = verdicts == INCONCLUSIVE
    reasons = comparison.find_ineligibility_reasons(margin)
    required_eye_counts = np.ceil(eye_count * comparison.estimate_sample_size_factors(margin))
    precision_reason = (
        "it takes more seeds" if comparison.seed_variance.any() else "the margin is too narrow"
    )
    reasons = np.where(np.isnan(required_eye_counts) & (reasons == ""), precision_reason, reasons)
    return table.assign(
        family_level=comparison.family_confidence_level,
        cohens_h=compute_cohens_h(proportions[first_index], proportions[second_index]),
        verdict=verdicts,
        eyes=eye_count,
        eyes_needed=np.where(is_inconclusive, required_eye_counts, np.nan),
        reason=np.where(is_inconclusive, reasons, ""),
    )
