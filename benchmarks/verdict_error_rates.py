"""Measure the error rates of the acquisition-effect verdict, on simulated test results.

    scripts/with-env --dev python benchmarks/verdict_error_rates.py [--quick]

An image is graded correctly when a latent margin of unit variance is positive. Patients, eyes and
each eye's phases account for fractions of that variance. The verdict is the product's own, with its
default 2,000 resamples. The exit status is 1 if a false-positive rate is significantly above 7.5%.
"""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri
from scipy.stats import binomtest

from fundusflow.stats.accuracy import LevelComparison, OutcomeCounts, combine_verdicts
from fundusflow.stats.bootstrap import sample_bootstrap_weights

MAX_FALSE_POSITIVE_RATE = 0.075
EQUIVALENCE_MARGIN = 5  # accuracy points
RESAMPLE_COUNT = 2000
PATIENT_VARIANCE = 0.25
# These three follow the published cohort.
IMAGES_PER_EYE = 8.7
PHASE_FRACTIONS = np.array([0.315, 0.497, 0.188])
GRADE_FRACTIONS = np.array([0.105, 0.085, 0.18, 0.43, 0.2])


@dataclass(frozen=True)
class Scenario:
    """The data-generating process of a simulated study."""

    name: str
    eye_count: int = 173
    eye_variance: float = 0.25
    eye_phase_variance: float = 0.15
    late_drop: float = 0  # accuracy points
    training_sd: float = 0  # accuracy points; above 0, each phase has its own model and 3 seeds
    is_confounded_by_grade: bool = False  # difficult grades are more often imaged late
    is_between_patients: bool = False  # a patient has one level, as with site or camera

    @property
    def patient_count(self) -> int:
        return (self.eye_count + 1) // 2


SCENARIOS = [
    Scenario("Patient effects only", eye_variance=0, eye_phase_variance=0),
    Scenario("Eye effects", eye_phase_variance=0),
    Scenario("Eye × phase effects"),
    Scenario("One model per phase", eye_phase_variance=0, training_sd=1.5),
    Scenario("One model per phase, eye × phase effects", training_sd=1.5),
    Scenario("Hard grades imaged late", is_confounded_by_grade=True),
    Scenario("40 eyes", eye_count=40),
    Scenario("One level per patient", is_between_patients=True),
    Scenario("500 eyes", eye_count=500),
    Scenario("863 eyes", eye_count=863),
    Scenario("Late drop of 5 points", late_drop=5),
    Scenario("Late drop of 5 points, one model per phase", late_drop=5, training_sd=1.5),
    Scenario("Late drop of 5 points, 863 eyes", late_drop=5, eye_count=863),
]


def simulate_outcomes(scenario: Scenario, rng: np.random.Generator) -> OutcomeCounts:
    """Simulate the test results of one study."""
    eye_count, patient_count = scenario.eye_count, scenario.patient_count
    extra_image_count = round(eye_count * (IMAGES_PER_EYE - 1))
    eye_index = np.r_[np.arange(eye_count), rng.integers(eye_count, size=extra_image_count)]
    image_count, patient_index = len(eye_index), eye_index // 2
    grades = rng.choice(5, patient_count, p=GRADE_FRACTIONS)[patient_index]
    phases = rng.choice(3, image_count, p=PHASE_FRACTIONS)
    if scenario.is_between_patients:
        phases = rng.choice(3, patient_count, p=PHASE_FRACTIONS)[patient_index]
    accuracy = 85.0 - scenario.late_drop * (phases == 2)
    if scenario.is_confounded_by_grade:
        phases[(grades == 3) & (rng.random(image_count) < 0.25)] = 2
        accuracy += np.where(grades == 3, -12, 9)
    seed_count = 3 if scenario.training_sd else 1
    accuracy = accuracy[:, None] + rng.normal(0, scenario.training_sd, (3, seed_count))[phases]
    variances = [PATIENT_VARIANCE, scenario.eye_variance, scenario.eye_phase_variance]
    random_effects = [
        rng.normal(size=patient_count)[patient_index],
        rng.normal(size=eye_count)[eye_index],
        rng.normal(size=(eye_count, 3))[eye_index, phases],
        rng.normal(size=image_count),
    ]
    latent_margins = np.sqrt([*variances, 1 - sum(variances)]) @ random_effects
    is_correct = latent_margins[:, None] + ndtri(accuracy / 100) > 0
    return OutcomeCounts.from_images(patient_index, phases, grades, is_correct)


def count_verdicts(scenario: Scenario, run_count: int, seed: int) -> Counter[str]:
    """Count the `different` and `equivalent` verdicts, and the significant `omnibus` tests."""
    rng, counts = np.random.default_rng(seed), Counter[str]()
    # As in the product, the resamples depend only on the seed and the patient count.
    patient_ids = pd.Series(range(scenario.patient_count))
    weight_matrix = sample_bootstrap_weights(patient_ids, RESAMPLE_COUNT, seed).to_numpy()
    for _ in range(run_count):
        comparison = LevelComparison.from_counts(
            simulate_outcomes(scenario, rng),
            weight_matrix,
            is_adjusted=True,
            has_separate_models=scenario.training_sd > 0,
        )
        verdict = combine_verdicts(comparison.compute_verdicts(EQUIVALENCE_MARGIN))
        counts["different"] += verdict in ("different", "both")
        counts["equivalent"] += verdict in ("equivalent", "both")
        counts["omnibus"] += comparison.compute_omnibus_test()["p"] < 0.05
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="100 runs per scenario, not 2,000")
    run_count = 100 if parser.parse_args().quick else 2000
    print(
        f"Percent of {run_count:,} runs. Without a drop, every 'different' is a false positive.\n"
    )
    print("| Scenario | Different (95% CI) | Equivalent | Omnibus p < 0.05 |\n|---|---|---|---|")
    failed_scenarios = []
    for seed, scenario in enumerate(SCENARIOS):
        counts = count_verdicts(scenario, run_count, seed)
        low, high = binomtest(counts["different"], run_count).proportion_ci()
        rates = {name: f"{100 * count / run_count:.1f}" for name, count in counts.items()}
        rates["different"] += f" ({100 * low:.1f} to {100 * high:.1f})"
        print("|", " | ".join([scenario.name, *rates.values()]), "|", flush=True)
        excess_test = binomtest(counts["different"], run_count, MAX_FALSE_POSITIVE_RATE, "greater")
        if excess_test.pvalue < 0.05 and not scenario.late_drop:
            failed_scenarios.append(scenario.name)
    failure_list = "; ".join(failed_scenarios) or "none"
    print(f"\nSignificantly above {MAX_FALSE_POSITIVE_RATE:.1%}: {failure_list}.")
    return 1 if failed_scenarios else 0


if __name__ == "__main__":
    sys.exit(main())
