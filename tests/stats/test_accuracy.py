from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from verdict_error_rates import Scenario, count_verdicts, simulate_outcomes

from fundusflow.stats.accuracy import (
    LevelComparison,
    combine_verdicts,
    compare_accuracy,
    compute_cohens_h,
)
from fundusflow.stats.bootstrap import sample_bootstrap_weights


def make_outcomes(get_accuracy, patient_count=200, seed_count=1, sample_grades=None):
    """Simulate six images per patient, two at each level, correct with `get_accuracy(rows)`."""
    rng = np.random.default_rng(0)
    images = pd.DataFrame({"unit_id": range(6 * patient_count)})
    images = images.assign(patient=images["unit_id"] // 6, eye=images["unit_id"] // 3)
    images["level"] = pd.Categorical.from_codes(images["unit_id"] % 3, list("VRL"))
    images["truth"] = sample_grades(images, rng) if sample_grades else images["patient"] % 2
    rows = pd.concat([images.assign(seed=seed) for seed in range(seed_count)])
    return rows.assign(correct=rng.random(len(rows)) < get_accuracy(rows))


def make_late_drop_outcomes(accuracy_drop, patient_count=200):
    return make_outcomes(lambda rows: 0.85 - accuracy_drop * (rows["level"] == "L"), patient_count)


def compute_differences(outcomes, is_adjusted=True, **options):
    table = compare_accuracy(outcomes, 5, 2000, 0, **options)["differences"]
    return table[table["adjusted"] == is_adjusted].set_index(["first", "second"])


def test_intervals_match_paired_t_test_of_patient_means():
    outcomes = make_late_drop_outcomes(0.1)
    means = 100 * outcomes.pivot_table("correct", "patient", "level", observed=True)
    t_test = stats.ttest_rel(means["V"], means["L"])
    actual = compute_differences(outcomes, is_adjusted=False).loc["V", "L"]
    assert actual["difference"] == pytest.approx((means["V"] - means["L"]).mean())
    for prefix, level in (("", 0.95), ("family_", 1 - 0.05 / 3), ("equivalence_", 0.9)):
        limits = [actual[f"{prefix}low"], actual[f"{prefix}high"]]
        assert limits == pytest.approx(t_test.confidence_interval(level), abs=0.5)


def test_omnibus_statistic_matches_hotelling_t_squared():
    outcomes = make_late_drop_outcomes(0.05)
    means = outcomes.pivot_table("correct", "patient", "level", observed=True)
    contrasts = np.c_[means["V"] - means["R"], means["V"] - means["L"]]
    mean_contrast = contrasts.mean(axis=0)
    expected = len(contrasts) * mean_contrast @ np.linalg.solve(np.cov(contrasts.T), mean_contrast)
    actual = compare_accuracy(outcomes, 5, 4000, 0)["omnibus"].iloc[0]
    assert actual["chi2"] == pytest.approx(expected, rel=0.1)
    assert actual["p_chi2"] == pytest.approx(stats.chi2.sf(actual["chi2"], 2))
    assert actual["p_chi2"] < actual["p"] < 2 * actual["p_chi2"]


def test_adjustment_removes_confounding_by_grade():
    def sample_confounded_grades(rows, rng):
        return (rng.random(len(rows)) < np.where(rows["level"] == "L", 0.7, 0.2)).astype(int)

    outcomes = make_outcomes(
        lambda rows: 0.95 - 0.3 * rows["truth"], 2000, sample_grades=sample_confounded_grades
    )
    assert compute_differences(outcomes, is_adjusted=False)["verdict"]["V", "L"] == "different"
    actual = compute_differences(outcomes).loc["V", "L"]
    assert actual["verdict"] == "equivalent"
    cell_means = outcomes.pivot_table("correct", "level", "truth", observed=True)
    expected = 100 * cell_means @ outcomes["truth"].value_counts(normalize=True)
    assert actual["difference"] == pytest.approx(expected["V"] - expected["L"])


@pytest.mark.parametrize(
    ("accuracy_drop", "patient_count", "expected"),
    [
        (0.3, 100, "different"),
        (0, 3000, "equivalent"),
        (0.025, 9000, "both"),
        (0, 30, "inconclusive"),
    ],
)
def test_verdict_depends_on_effect_and_sample_size(accuracy_drop, patient_count, expected):
    outcomes = make_late_drop_outcomes(accuracy_drop, patient_count)
    assert combine_verdicts(compute_differences(outcomes)["verdict"]) == expected


def test_duplicate_seeds_do_not_change_differences():
    outcomes = make_late_drop_outcomes(0.1)
    three_seed_outcomes = pd.concat([outcomes.assign(seed=seed) for seed in range(3)])
    pd.testing.assert_frame_equal(
        compute_differences(three_seed_outcomes), compute_differences(outcomes)
    )


def test_separate_models_add_between_seed_variance():
    outcomes = make_outcomes(
        lambda rows: 0.85 + 0.06 * (rows["seed"] - 1) * (rows["level"] == "L"), 500, 3
    )
    seed_means = 100 * outcomes.pivot_table("correct", "seed", "level", observed=True)
    means = 100 * outcomes.pivot_table("correct", "patient", "level", observed=True)
    variances = np.r_[(means["V"] - means["L"]).sem() ** 2, seed_means[["V", "L"]].var() / 3]
    df = variances.sum() ** 2 / (variances**2 / [499, 2, 2]).sum()
    table = compute_differences(outcomes, is_adjusted=False, has_separate_models=True)
    actual = table.loc["V", "L"]
    half_width = stats.t.ppf(0.975, df) * variances.sum() ** 0.5
    assert actual["high"] - actual["difference"] == pytest.approx(half_width, rel=0.03)
    assert actual["reason"] == "it takes more seeds"


@pytest.mark.parametrize(
    ("outcomes", "reason"),
    [
        (make_outcomes(lambda rows: 1, 20), "too few errors"),
        (make_late_drop_outcomes(0.85, 8), "under 10 patients"),
        (
            make_outcomes(lambda rows: 0.8, sample_grades=lambda rows, _: rows["level"].cat.codes),
            "no grade has",
        ),
    ],
)
def test_insufficient_data_is_inconclusive_with_reason(outcomes, reason):
    table = compute_differences(outcomes)
    assert set(table["verdict"]) == {"inconclusive"}
    assert table["reason"].str.contains(reason).all()
    assert table["eyes_needed"].isna().all()


def test_estimated_sample_size_gives_80_percent_power():
    rng = np.random.default_rng(0)

    @cache
    def get_weight_matrix(eye_count):
        return sample_bootstrap_weights(pd.Series(range(eye_count // 2)), 500, 0).to_numpy()

    def simulate_comparison(eye_count):
        counts = simulate_outcomes(Scenario("", eye_count=eye_count), rng)
        return LevelComparison.from_counts(
            counts, get_weight_matrix(eye_count), is_adjusted=True, has_separate_models=False
        )

    # Use the pilot studies whose first and last levels differ by about the true difference, zero.
    factors = [
        pilot.estimate_sample_size_factors(5)[1]
        for pilot in map(simulate_comparison, [172] * 60)
        if abs(pilot.differences[0, 1]) < 0.7
    ]
    eye_count = 2 * round(86 * np.median(factors))
    verdicts = np.array([simulate_comparison(eye_count).compute_verdicts(5)[1] for _ in range(200)])
    assert 0.7 < np.mean(verdicts != "inconclusive") < 0.92


def test_false_positive_rate_is_controlled_with_separate_models():
    counts = count_verdicts(Scenario("", training_sd=1.5), 300, 0)
    assert stats.binomtest(counts["different"], 300, 0.075, "greater").pvalue > 0.05


def test_cohens_h_matches_closed_form():
    assert compute_cohens_h(0.75, 0.25) == pytest.approx(np.pi / 3)
