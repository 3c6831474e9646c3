"""LASSO logistic regression in glmnet, tuned by cross-validation among the training images."""

from pathlib import Path
from typing import TypedDict

import numpy as np
import pandas as pd

from fundusflow.stats.association import has_variation
from fundusflow.stats.classifiers import standardise_features
from fundusflow.stats.metrics import find_youden_threshold
from fundusflow.stats.r_bridge import call_r_function

SCRIPT_PATH = Path(__file__).with_suffix(".R")
# At the start of the regularisation path, rounding can leave a coefficient of about 1e-16.
ZERO_TOLERANCE = 1e-9


class LassoFit(TypedDict):
    """One fitted LASSO, with its scores of the test rows."""

    log_odds: list[float]  # of each test row
    coefficients: list[float]  # per SD of each feature
    prior_log_odds: float  # among the training rows
    threshold: float  # Youden's, on the training rows' inner out-of-fold log-odds
    penalty: float  # lambda.1se; NaN if the features are constant
    is_smallest_penalty: bool
    is_tuned_on_auc: bool  # glmnet uses deviance if an inner fold has under 10 rows


def fit_lasso(
    x_train: np.ndarray,
    is_positive: np.ndarray,
    inner_folds: np.ndarray,
    x_test: np.ndarray,
    lambda_min_ratio: float,
) -> LassoFit:
    """Fit at `lambda.1se`, chosen on AUC over `inner_folds`, and score `x_test`.

    `is_positive` and `inner_folds` have one element per row of `x_train`.
    """
    x_train, x_test = standardise_features(x_train, x_test)
    prior_log_odds = float(np.log(is_positive.sum() / (~is_positive).sum()))
    fit = LassoFit(
        log_odds=[prior_log_odds] * len(x_test),
        coefficients=[0.0] * x_train.shape[1],
        prior_log_odds=prior_log_odds,
        threshold=-np.inf,
        penalty=np.nan,
        is_smallest_penalty=False,
        is_tuned_on_auc=True,
    )
    inner_training_sets = (x_train[inner_folds != fold] for fold in np.unique(inner_folds))
    if not all(has_variation(features).any() for features in inner_training_sets):
        return fit
    targets = pd.DataFrame({"y": is_positive, "inner_fold": inner_folds + 1}).astype(np.int32)
    train_frame, test_frame = (pd.DataFrame(x).add_prefix("x") for x in (x_train, x_test))
    result = call_r_function(
        SCRIPT_PATH, "fit_lasso", train_frame, targets, test_frame, float(lambda_min_ratio)
    )
    tuning, coefficients = result["tuning"].iloc[0], result["coefficients"]["value"]
    coefficients = coefficients.where(coefficients.abs() > ZERO_TOLERANCE, 0)
    if coefficients.any():
        fit["log_odds"] = result["test"]["log_odds"].tolist()
        fit["coefficients"] = coefficients.tolist()
    fit["threshold"] = find_youden_threshold(result["inner"]["log_odds"].to_numpy(), is_positive)
    fit["penalty"] = float(tuning["penalty"])
    fit["is_smallest_penalty"] = bool(tuning["is_smallest_penalty"])
    fit["is_tuned_on_auc"] = bool(tuning["is_tuned_on_auc"])
    return fit


def get_glmnet_version() -> str:
    """Return the version of the installed glmnet package."""
    return str(call_r_function(SCRIPT_PATH, "get_glmnet_version")["glmnet"]["version"].item())
