import numpy as np
import pandas as pd
import pytest

from fundusflow.stats.attention import (
    compare_attention_spread,
    compute_attention_spread,
    on_retina,
)

LEVELS = ["Venous", "Recirculation", "Late"]


def test_spread_is_retina_percentage_with_half_of_attention():
    pixels = np.zeros((40, 40, 3), np.uint8)
    pixels[10:30] = 100
    pixels[15:20, 15:20] = 0  # a black lesion is part of the retina
    coarse_map = np.ones((4, 4), np.float32)
    coarse_map[0, 0] = 1000  # outside the retina
    uniform_map = on_retina(coarse_map, pixels)
    assert np.isfinite(uniform_map).sum() == 800
    assert compute_attention_spread(uniform_map) == pytest.approx(50, abs=0.2)
    assert compute_attention_spread(uniform_map * (np.arange(40) < 8)) == pytest.approx(10, abs=0.2)
    assert np.isnan(compute_attention_spread(0 * uniform_map))


def simulate_confounded_spreads(seed, patient_count=60):
    """Simulate a higher grade that adds 5 points of spread and is more frequent in late frames."""
    rng = np.random.default_rng(seed)
    patient_index = np.repeat(np.arange(patient_count), 6)
    image_count, grades = len(patient_index), patient_index % 2
    is_late = rng.random(image_count) < 0.15 + 0.4 * grades
    levels = np.where(is_late, "Late", rng.choice(LEVELS[:2], image_count))
    random_effects = rng.normal(0, 2, (patient_count, 2))[patient_index, is_late.astype(int)]
    spreads = 20 + 5 * grades + random_effects + rng.normal(0, 1, image_count)
    return pd.DataFrame(
        {"patient": patient_index, "level": levels, "truth": grades, "spread": spreads}
    )


def test_false_positive_rate_is_controlled_under_confounding_and_clustering():
    late_rows = pd.DataFrame(
        compare_attention_spread(simulate_confounded_spreads(seed), LEVELS, 200, seed).iloc[2]
        for seed in range(100)
    )
    assert late_rows["difference"].mean() == pytest.approx(0, abs=0.2)  # unadjusted, it is 2.2
    excludes_zero = (late_rows["difference_low"] > 0) | (late_rows["difference_high"] < 0)
    assert excludes_zero.mean() <= 0.08
