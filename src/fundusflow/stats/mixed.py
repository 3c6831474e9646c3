"""Beta mixed models of a network's output, in glmmTMB, with marginal means from emmeans."""

from itertools import accumulate
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit

from fundusflow.stats.r_bridge import call_r_function

SCRIPT_PATH = Path(__file__).with_suffix(".R")
COVARIATES = ("side", "orientation")
MAX_COVARIATE_VALUES = 30
CLAMP_EPSILON = 1e-6
SATURATION_THRESHOLD = 0.99


def fit_beta_regression(images: pd.DataFrame, response: str) -> dict[str, pd.DataFrame]:
    """Fit `response ~ level + side + orientation` under each nesting of random intercepts.

    `images` has `patient`, a categorical `level`, the COVARIATES, and the column `response` with
    values in [0, 1]. The result always has the tables:

    - `structures`: one row per nesting, in which a failed fit has its `problem`.
    - `omitted`: the covariates that the models lack, each with its reason.

    For the patient-only fit and the one with the lowest AIC, if they converged, it also has:

    - `wald`: a type II test of each term.
    - `means`: the marginal mean at each level.
    - `odds`: Bonferroni-adjusted odds ratios between levels.
    - `variance`: the variance components, the ICC and R².
    - `sensitivity`: for the fit with the lowest AIC only, results under other transformations.
    """
    levels, y = images["level"].cat.categories, images[response].to_numpy()
    omission_reasons = find_omitted_covariates(images)
    covariates = [name for name in COVARIATES if name not in omission_reasons]
    grouping_columns = ["patient", *covariates]
    model_frame = pd.DataFrame(
        {name: pd.factorize(images[name], sort=True)[0] for name in grouping_columns}
    )
    model_frame["level"] = images["level"].cat.codes.to_numpy(np.int32)
    # The beta family excludes 0 and 1.
    model_frame["y"] = squeeze_proportions(y)
    model_frame["y_clamped"] = y.clip(CLAMP_EPSILON, 1 - CLAMP_EPSILON)
    nestings = list(accumulate(grouping_columns, "{}/{}".format))
    tables = call_r_function(
        SCRIPT_PATH, "fit_beta_regression", model_frame, ["level", *covariates], nestings
    )
    for table in tables.values():
        for column in {"level", "first", "second"} & set(table):
            table[column] = levels[table[column].to_numpy(int)]
        for column in {"converged", "singular", "selected"} & set(table):
            table[column] = table[column].astype(bool)
    if "variance" in tables:
        tables["variance"] = _add_variance_fractions(tables["variance"])
    tables["structures"]["saturated"] = (y > SATURATION_THRESHOLD).mean()
    tables["omitted"] = pd.DataFrame(
        omission_reasons.items(), columns=["term", "reason"], dtype="str"
    )
    return tables


def squeeze_proportions(proportions: np.ndarray) -> np.ndarray:
    """Apply Smithson and Verkuilen's transformation from [0, 1] into (0, 1)."""
    return np.asarray((proportions * (len(proportions) - 1) + 0.5) / len(proportions))


def find_omitted_covariates(images: pd.DataFrame) -> dict[str, str]:
    """Return the COVARIATES that a model of `images` cannot include, each with the reason."""
    omission_reasons, included_terms = {}, ["level"]
    for name in COVARIATES:
        values = images[name].unique()
        if len(values) < 2:
            reason = "it has one value" if values[0] else "the sheet does not give it"
            omission_reasons[name] = reason
        elif len(values) > MAX_COVARIATE_VALUES:
            omission_reasons[name] = f"it has more than {MAX_COVARIATE_VALUES} values"
        elif not _has_full_rank(images[[*included_terms, name]]):
            omission_reasons[name] = "it cannot be told apart from the other terms"
        else:
            included_terms.append(name)
    return omission_reasons


def _has_full_rank(terms: pd.DataFrame) -> bool:
    indicators = pd.get_dummies(terms.drop_duplicates().astype("str"), drop_first=True, dtype=float)
    design_matrix = np.c_[np.ones(len(indicators)), indicators]
    return bool(np.linalg.matrix_rank(design_matrix) == design_matrix.shape[1])


def compute_variance_fractions(
    random_variance: np.ndarray,
    fixed_variance: np.ndarray,
    precision: np.ndarray,
    null_intercept: np.ndarray,
) -> dict[str, np.ndarray]:
    """Return Nakagawa's ICC and R² of beta models, as R's performance package computes them.

    The variances are on the logit scale, and `null_intercept` is that of the intercept-only model.
    """
    mean = expit(null_intercept)
    residual_variance = np.log1p((1 - mean) / (mean * (1 + precision)))
    residual_variance = np.where(residual_variance > 0, residual_variance, np.nan)
    total_variance = fixed_variance + random_variance + residual_variance
    return {
        "residual": residual_variance,
        "icc": random_variance / (random_variance + residual_variance),
        "r2_conditional": (fixed_variance + random_variance) / total_variance,
        "r2_marginal": fixed_variance / total_variance,
    }


def _add_variance_fractions(table: pd.DataFrame) -> pd.DataFrame:
    components = table[["random", "fixed", "precision", "null_intercept"]]
    table = table.assign(**compute_variance_fractions(*components.to_numpy().T), reason="")
    table.loc[table["icc"].isna(), "reason"] = "the null model failed"
    table.loc[table["singular"], ["icc", "r2_conditional"]] = np.nan
    table.loc[table["singular"], "reason"] = "the fit is singular"
    return table
