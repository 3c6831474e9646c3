import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fundusflow.stats.classifiers import summarise_repeats
from fundusflow.stats.lasso import fit_lasso
from fundusflow.stats.metrics import find_youden_threshold
from fundusflow.stats.r_bridge import call_r_function

IS_POSITIVE, FOLDS = np.arange(100) % 3 > 0, np.arange(100) % 5
REFERENCE_SCRIPT = """
predict_lasso <- function(x_train, targets, x_test) {
  model <- glmnet::cv.glmnet(as.matrix(x_train), targets$y, family = "binomial", alpha = 1,
                             foldid = targets$fold, type.measure = "auc", lambda.min.ratio = 0.01)
  log_odds <- as.vector(predict(model, as.matrix(x_test), s = "lambda.1se"))
  list(result = data.frame(log_odds = log_odds))
}
summarise_roc <- function(scores) {
  curve <- pROC::roc(scores$truth, scores$log_odds, levels = c(0, 1), direction = "<")
  youden_point <- pROC::coords(curve, "best", ret = c("sensitivity", "specificity"))[1, ]
  list(result = data.frame(auc = as.numeric(curve$auc), youden_point))
}
"""


@pytest.fixture
def script_path(tmp_path):
    path = tmp_path / "reference.R"
    path.write_text(REFERENCE_SCRIPT)
    return path


def make_features(feature_count=6):
    """Return features of widely different scales, of which only the first is informative."""
    features = np.random.default_rng(0).normal(size=(100, feature_count))
    features[:, 0] += 1.5 * IS_POSITIVE
    return features * 10.0 ** np.arange(feature_count)


def make_scores(log_odds, prior_log_odds=0):
    return pd.DataFrame(
        {
            "repeat": 1,
            "fold": FOLDS,
            "image_id": range(100),
            "patient": np.arange(100) // 2,
            "truth": IS_POSITIVE * 1,
            "log_odds": log_odds,
            "prior_log_odds": prior_log_odds,
            "threshold": 0.2,
        }
    )


def test_fit_matches_glmnet_on_unscaled_features(script_path):
    features = make_features()
    fit = fit_lasso(features, IS_POSITIVE, FOLDS, features[:20], 0.01)
    frame = pd.DataFrame(features).add_prefix("x")
    targets = pd.DataFrame({"y": IS_POSITIVE * 1, "fold": FOLDS + 1})
    expected = call_r_function(script_path, "predict_lasso", frame, targets, frame[:20])["result"]
    np.testing.assert_allclose(fit["log_odds"], expected["log_odds"], atol=1e-8)
    assert np.argmax(fit["coefficients"]) == 0
    assert fit["is_tuned_on_auc"]


def test_fit_accepts_constant_missing_and_single_features():
    def fit_columns(x):
        return fit_lasso(x, IS_POSITIVE, FOLDS, x[:1], 0.01)

    features = np.c_[make_features(1), np.ones(100), np.full(100, np.nan)]
    assert np.sign(fit_columns(features)["coefficients"]).tolist() == [1, 0, 0]
    assert fit_columns(features[:, :1])["coefficients"][0] > 0
    assert fit_columns(features[:, 1:])["log_odds"] == [np.log(66 / 34)]


def test_fit_reports_fallback_to_deviance():
    features = make_features()[:40]
    assert not fit_lasso(features, IS_POSITIVE[:40], FOLDS[:40], features, 0.01)["is_tuned_on_auc"]


@given(st.lists(st.tuples(st.integers(0, 6), st.booleans()), max_size=25))
def test_youden_threshold_is_lowest_optimum(examples):
    scores, is_positive = map(np.array, zip((2, True), (3, False), *examples, strict=True))

    def compute_youden_j(threshold):
        y_pred = scores > threshold
        return round(y_pred[is_positive].mean() - y_pred[~is_positive].mean(), 9)

    expected = max(np.arange(-0.5, 7), key=compute_youden_j)
    assert ((scores > find_youden_threshold(scores, is_positive)) == (scores > expected)).all()


@pytest.mark.parametrize("sign", [1, -1])
def test_published_estimates_match_proc_with_fixed_direction(script_path, sign):
    scores = make_scores(np.random.default_rng(1).normal(sign * 0.6 * IS_POSITIVE))
    summary = summarise_repeats(scores, 200, 0)["summary"].set_index(["analysis", "measure"])
    reference = call_r_function(script_path, "summarise_roc", scores[["truth", "log_odds"]])
    expected = reference["result"].iloc[0]
    np.testing.assert_allclose(summary["estimate"]["published"][expected.index], expected)
    assert np.sign(expected["auc"] - 0.5) == sign
    expected_sensitivity = (scores["log_odds"][IS_POSITIVE] > 0.2).mean()
    assert summary["estimate"]["companion", "sensitivity"] == expected_sensitivity


def test_intercept_only_fits_have_auc_of_one_half():
    priors = np.array([-np.log(1 / IS_POSITIVE[fold != FOLDS].mean() - 1) for fold in FOLDS])
    repeat = summarise_repeats(make_scores(priors, priors), 200, 0)["repeats"].iloc[0]
    assert repeat["auc_published"] < repeat["auc"] == 0.5
