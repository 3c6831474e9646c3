"""Tests of single features, against R, SciPy and a naive bootstrap."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import linregress
from sklearn.metrics import roc_auc_score

from fundusflow.stats.association import compare_groups, compute_box_statistics, fit_linear_trends
from fundusflow.stats.bootstrap import iterate_resampled_rows
from fundusflow.stats.follow_up import compare_visits, summarise_stage_change
from fundusflow.stats.r_bridge import call_r_function

PATIENT_IDS = pd.Series(np.repeat(np.arange(60), 2))
STAGES = PATIENT_IDS % 4
REFERENCE_SCRIPT = """
wrap_p_value <- function(test) list(p = data.frame(p = test$p.value))
test_rank_sum <- function(data) wrap_p_value(wilcox.test(x ~ group, data, exact = FALSE))
test_kruskal <- function(data) wrap_p_value(kruskal.test(x ~ group, data))
test_signed_rank <- function(data) wrap_p_value(wilcox.test(data$x))
"""


@pytest.fixture(scope="module")
def features():
    noise = np.random.default_rng(0).normal(size=(120, 3))
    values = noise + 0.2 * STAGES.to_numpy()[:, None]
    table = pd.DataFrame(values, columns=["continuous", "tied", "incomplete"])
    return table.assign(
        tied=table["tied"].round(), incomplete=table["incomplete"][10:], constant=0.1
    )


@pytest.fixture(scope="module")
def script_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("r") / "reference.R"
    path.write_text(REFERENCE_SCRIPT)
    return path


def compute_r_p_value(script_path, function_name, **columns):
    data = pd.DataFrame(columns).dropna()
    return call_r_function(script_path, function_name, data)["p"].iat[0, 0]


@pytest.mark.parametrize(
    ("function_name", "groups"), [("test_rank_sum", STAGES.clip(upper=1)), ("test_kruskal", STAGES)]
)
def test_published_p_values_match_r(features, script_path, function_name, groups):
    tests = compare_groups(features, groups.astype("category"), PATIENT_IDS, 200, 0)
    expected = np.array(
        [
            compute_r_p_value(script_path, function_name, x=features[name], group=groups)
            for name in features.columns[:3]
        ]
    )
    np.testing.assert_allclose(tests["p_published"][:3], expected)
    np.testing.assert_allclose(tests["p_published_bonferroni"][:3], np.minimum(4 * expected, 1))
    assert tests.iloc[3][["p_published", "p", "p_bonferroni"]].isna().all()
    assert tests["reason"].tolist() == ["", "", "", "constant"]


def test_auc_interval_matches_naive_patient_bootstrap(features):
    is_case, values = STAGES > 0, features["tied"].to_numpy()
    tests = compare_groups(features[["tied"]], is_case.astype("category"), PATIENT_IDS, 100, 3)
    aucs = [
        roc_auc_score(is_case[row_indices], values[row_indices])
        for row_indices, _ in iterate_resampled_rows(PATIENT_IDS, 100, 3)
    ]
    np.testing.assert_allclose(tests[["low", "high"]].iloc[0], np.quantile(aucs, [0.025, 0.975]))


def test_median_interval_matches_naive_patient_bootstrap(features):
    is_case, values = STAGES > 0, features["continuous"]
    box = compute_box_statistics(values.to_frame(), is_case, PATIENT_IDS, 100, 3).iloc[1]
    z_scores = ((values - values.mean()) / values.std())[is_case].to_numpy()
    medians = [
        np.median(z_scores[row_indices])
        for row_indices, _ in iterate_resampled_rows(PATIENT_IDS[is_case], 100, 3)
    ]
    expected = [np.median(z_scores), *np.quantile(medians, [0.025, 0.975])]
    assert box[["median", "low", "high"]].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("group_count", [2, 4])
def test_clustered_test_controls_type_i_error_with_correlated_eyes(group_count):
    rng = np.random.default_rng(1)
    noise = 2 * rng.normal(size=(60, 500))[PATIENT_IDS] + rng.normal(size=(120, 500))
    groups = STAGES.clip(upper=group_count - 1).astype("category")
    tests = compare_groups(pd.DataFrame(noise), groups, PATIENT_IDS, 300, 0)
    rejection_rates = (tests[["p", "p_published"]] < 0.05).mean()
    assert 0.015 < rejection_rates["p"] < 0.08
    assert rejection_rates["p_published"] > 0.1


def test_trends_match_least_squares(features):
    families = pd.Series(["a", "a", "b", "b"], features.columns)
    trends = fit_linear_trends(features, STAGES, PATIENT_IDS, families, 200, 0)
    columns = [features[name].dropna() for name in features.columns[:3]]
    fits = [linregress(STAGES[y.index], y / y.std()) for y in columns]
    expected = np.array([[fit.slope, fit.rvalue**2, fit.pvalue] for fit in fits])
    np.testing.assert_allclose(trends["features"][["slope", "r2", "p_published"]][:3], expected)
    assert trends["features"]["reason"][3] == "constant"
    family_means = [expected[:2, 1].mean(), expected[2, 1]]
    np.testing.assert_allclose(trends["families"]["mean_r2"], family_means)


def test_visit_comparison_is_paired_and_averages_fellow_eyes(features, script_path):
    first_visit, patient_ids = features[:60], PATIENT_IDS[:60]
    shifts = np.random.default_rng(2).normal(0.2, 0.3, 60)
    second_visit = first_visit.assign(continuous=first_visit["continuous"] + shifts)
    tests = compare_visits(first_visit, second_visit, patient_ids, 200, 0).set_index("feature")
    changes = (second_visit - first_visit)["continuous"].to_numpy().reshape(30, 2).mean(axis=1)
    expected = compute_r_p_value(script_path, "test_signed_rank", x=changes)
    assert tests["p"]["continuous"] == pytest.approx(expected)
    assert tests["p"]["continuous"] < 0.001 < 0.05 < tests["p_published"]["continuous"]
    assert tests["p"]["tied"] == 1
    assert np.isnan(tests["p"]["constant"])


def test_predicted_stages_are_one_based():
    probabilities = [np.eye(5)[[2] * count + [1] * (34 - count)] for count in (24, 16)]
    means = summarise_stage_change(*probabilities, pd.Series(range(34)), 200, 0)["mean"]
    assert means[:3].tolist() == pytest.approx([92 / 34, 84 / 34, -8 / 34])
