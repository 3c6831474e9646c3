"""The LASSO's CI when features are independent of the labels and fellow eyes are correlated."""

import numpy as np
import pandas as pd
import pytest

from fundusflow.stats.classifiers import summarise_repeats
from fundusflow.studies.radiomics.classifiers import build_lasso_scores
from fundusflow.studies.radiomics.lasso import NestedLassoConfig, fit_nested_lasso

LASSO_CONFIG = NestedLassoConfig(fold_count=5, inner_fold_count=5, lambda_min_ratio=0.01, seed=0)


def simulate_null_auc(seed, repeat_count, is_grouped=True):
    """Return the AUC rows, by analysis, of 60 patients of whom a third are controls.

    There are 52 features, with a correlation of 0.8 between fellow eyes.
    """
    rng, patient_index = np.random.default_rng(seed), np.repeat(np.arange(60), 2)
    features = 2 * rng.normal(size=(60, 52))[patient_index] + rng.normal(size=(120, 52))
    is_positive = patient_index % 3 > 0
    groups = patient_index if is_grouped else np.arange(120)
    fits = pd.DataFrame(
        fit
        for repeat in range(repeat_count)
        for fit in fit_nested_lasso(features, is_positive, groups, repeat, LASSO_CONFIG)
    )
    units = pd.DataFrame(
        {"image_id": range(120), "patient": groups, "group": groups, "case": is_positive}
    )
    summary = summarise_repeats(build_lasso_scores(units, fits), 1000, seed)["summary"]
    return summary.query("measure == 'auc'").set_index("analysis")


def test_null_auc_interval_covers_one_half_only_with_patient_level_folds():
    grouped_auc = simulate_null_auc(0, 2).loc["companion"]
    ungrouped_auc = simulate_null_auc(0, 2, is_grouped=False).loc["companion"]
    assert grouped_auc["low"] < 0.5 < grouped_auc["high"]
    assert ungrouped_auc["low"] > 0.5


@pytest.mark.slow
def test_null_auc_interval_has_nominal_coverage():
    aucs = pd.DataFrame([simulate_null_auc(seed, 3).loc["companion"] for seed in range(20)])
    assert ((aucs["low"] <= 0.5) & (aucs["high"] >= 0.5)).sum() >= 17
    assert aucs["estimate"].mean() == pytest.approx(0.5, abs=0.05)
