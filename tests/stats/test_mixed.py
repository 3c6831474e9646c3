"""The published values are those of Tables 8, 9, 11 and 14 of the phase-effect paper.

Each identity is checked against the published values, and then against a fit to simulated data.
"""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import chi2, norm

from fundusflow.stats.mixed import (
    compute_variance_fractions,
    find_omitted_covariates,
    fit_beta_regression,
    squeeze_proportions,
)
from fundusflow.stats.r_bridge import call_r_function

LEVELS = ["V", 'R"); stop("', "L"]
REFERENCE_SCRIPT = """
fit_reference <- function(data) {
  data[-1] <- lapply(data[-1], factor)
  model <- glmmTMB::glmmTMB(y ~ level + side + orientation + (1 | patient), data,
                            family = glmmTMB::beta_family())
  null_model <- glmmTMB::glmmTMB(y ~ 1 + (1 | patient), data, family = glmmTMB::beta_family())
  r2 <- performance::r2_nakagawa(model, null_model = null_model)
  icc <- performance::icc(model, null_model = null_model)$ICC_adjusted
  means <- emmeans::emmeans(model, ~level, data = data)
  effect_sizes <- emmeans::eff_size(means, sigma(model), edf = Inf)
  list(fractions = data.frame(icc = icc, r2_conditional = r2$R2_conditional,
                              r2_marginal = r2$R2_marginal),
       effect_sizes = data.frame(smd = summary(effect_sizes)$effect.size))
}
"""


def compute_bonferroni_p(z):
    return np.minimum(1, 6 * norm.cdf(-abs(z)))


def compute_bonferroni_limits(odds_ratio, z):
    return np.exp(np.log(odds_ratio) * (1 + np.multiply.outer([-2.394, 2.394], 1 / z)))


def compute_icc(r2_conditional, r2_marginal):
    return (r2_conditional - r2_marginal) / (1 - r2_marginal)


def simulate_images(patient_sd=0.6, eye_sd=0.0, patient_count=60):
    rng = np.random.default_rng(0)
    index = np.arange(12 * patient_count)
    images = pd.DataFrame({"patient": index // 12, "side": np.where(index // 6 % 2, "L", "R")})
    images["orientation"] = rng.choice(list("abcdefghi"), len(index))
    images["level"] = pd.Categorical.from_codes(index % 3, LEVELS)
    random_effects = rng.normal(0, patient_sd, patient_count)[index // 12]
    random_effects += rng.normal(0, eye_sd, 2 * patient_count)[index // 6]
    mean = expit(1.2 + random_effects - 0.5 * (index % 3 == 2))
    return images.assign(y=rng.beta(20 * mean, 20 * (1 - mean)))


@pytest.fixture(scope="module")
def fit():
    """The tables of the patient-only model, with every row of `structures`."""
    tables = fit_beta_regression(simulate_images(), "y")
    return tables | {
        name: table[table["structure"] == "patient"]
        for name, table in tables.items()
        if "structure" in table and name != "structures"
    }


def test_fit_recovers_simulated_odds_ratio(fit):
    odds_ratios = fit["odds"].set_index(["first", "second"])["odds_ratio"]
    assert odds_ratios["V", "L"] == pytest.approx(np.exp(0.5), rel=0.1)
    product = odds_ratios["V", LEVELS[1]] * odds_ratios[LEVELS[1], "L"]
    assert odds_ratios["V", "L"] == pytest.approx(product)
    assert fit["means"]["mean"].iloc[0] == pytest.approx(expit(1.2), abs=0.03)


def test_wald_tests_have_published_degrees_of_freedom(fit):
    wald_tests = fit["wald"].set_index("term")
    published_tests = [("level", 3.173, 0.205), ("level", 5.683, 0.058), ("side", 3.25, 0.071)]
    published_tests += [("orientation", 3.167, 0.923), ("orientation", 7.315, 0.503)]
    for term, statistic, p_value in published_tests:
        assert chi2.sf(statistic, wald_tests["df"][term]) == pytest.approx(p_value, abs=0.001)
    np.testing.assert_allclose(wald_tests["p"], chi2.sf(wald_tests["chi2"], wald_tests["df"]))


def test_p_values_and_intervals_are_bonferroni_adjusted(fit):
    published_p_values = compute_bonferroni_p(np.array([2.209, 1.762, -1.416, 0.436]))
    np.testing.assert_allclose(published_p_values, [0.082, 0.234, 0.470, 1], atol=0.002)
    np.testing.assert_allclose(compute_bonferroni_limits(1.181, 2.209), [0.986, 1.412], atol=0.005)
    contrasts, z = fit["odds"], fit["odds"]["z"].to_numpy()
    np.testing.assert_allclose(contrasts["p_adjusted"], compute_bonferroni_p(z), atol=1e-9)
    limits = compute_bonferroni_limits(contrasts["odds_ratio"].to_numpy(), z)
    np.testing.assert_allclose(contrasts[["low", "high"]].T, limits, rtol=1e-5)


def test_icc_is_consistent_with_conditional_and_marginal_r2(fit):
    published_iccs = compute_icc(np.array([0.896, 0.893, 0.965]), np.array([0.05, 0.091, 0.039]))
    np.testing.assert_allclose(published_iccs, [0.891, 0.882, 0.964], atol=0.001)
    row = fit["variance"].iloc[0]
    assert row["icc"] == pytest.approx(compute_icc(row["r2_conditional"], row["r2_marginal"]))
    assert row["residual"] > 0


def test_variance_fractions_match_reference_values():
    fractions = compute_variance_fractions(0.625783, 0.006531, 4.874869, 1.503273)
    expected = {"residual": 0.037157, "icc": 0.94395, "r2_conditional": 0.9445}
    assert fractions == pytest.approx(expected | {"r2_marginal": 0.00976}, abs=1e-5)


def test_variance_fractions_and_smd_match_r_packages(fit, tmp_path):
    images = simulate_images()
    data = images.assign(
        y=squeeze_proportions(images["y"]), level=images["level"].cat.codes.astype(int)
    )[["y", "level", "side", "orientation", "patient"]]
    (tmp_path / "reference.R").write_text(REFERENCE_SCRIPT)
    reference = call_r_function(tmp_path / "reference.R", "fit_reference", data)
    fractions = reference["fractions"]
    np.testing.assert_allclose(fit["variance"][fractions.columns], fractions, atol=1e-4)
    expected_smds = reference["effect_sizes"]["smd"]
    np.testing.assert_allclose(fit["odds"]["smd_paper"], expected_smds, atol=1e-5)


def test_aic_selects_eye_effects_and_patient_only_fit_is_retained(fit):
    assert fit["structures"].query("selected")["structure"].item() == "patient"
    assert fit["structures"]["structure"].iloc[-1] == "patient/side/orientation"
    images = simulate_images(eye_sd=0.6, patient_count=30).assign(orientation="")
    tables = fit_beta_regression(images, "y")
    assert tables["structures"].query("selected")["structure"].item() == "patient/side"
    assert set(tables["wald"]["structure"]) == {"patient", "patient/side"}
    assert tables["omitted"].to_numpy().tolist() == [["orientation", "the sheet does not give it"]]


def test_singular_fit_has_no_icc():
    patient_images = simulate_images(patient_count=1).assign(side="", orientation="")
    images = pd.concat([patient_images.assign(patient=index) for index in range(10)])
    images.iloc[::12, -1] = 1.0  # outside the support of the beta family
    tables = fit_beta_regression(images, "y")
    assert tables["structures"]["singular"].all()
    assert tables["variance"]["icc"].isna().all()
    assert tables["variance"]["reason"].item() == "the fit is singular"


def test_failed_fit_is_reported_without_exception():
    images = simulate_images(patient_count=3).assign(y=1.0, orientation="")
    tables = fit_beta_regression(images, "y")
    assert not tables["structures"]["selected"].any()
    assert (tables["structures"]["problem"] != "").all()


def test_covariate_collinear_with_factor_is_omitted():
    images = simulate_images()
    images["orientation"] = images["level"].astype("str")
    assert list(find_omitted_covariates(images)) == ["orientation"]
