"""Cross-validated classifiers of features: scaling, multinomial regression, and their accuracy.

A label set is one assignment of class indices to the rows: the true one, or a permutation of it.
Label sets share their features, so an optimiser step for hundreds of them is two matrix products.
"""

import numpy as np
import pandas as pd
from scipy.special import log_softmax
from sklearn.impute import SimpleImputer
from sklearn.metrics import roc_auc_score, roc_curve
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fundusflow.stats.bootstrap import (
    bootstrap_mean,
    compute_percentile_interval,
    compute_sum_replicates,
    divide_or_nan,
    sample_bootstrap_weights,
)
from fundusflow.stats.metrics import compute_auc_replicates, find_youden_threshold

MEASURES = ("auc", "sensitivity", "specificity")
MAX_BATCH_ELEMENTS = 2**16  # keeps a batch's probabilities in the CPU cache
GRADIENT_TOLERANCE = 1e-3  # on the scaled gradient, where a standard error is about 1
MAX_ITERATIONS = 2000
MIN_CLASS_PRIOR = 1e-12  # for a class without training images


def standardise_features(x_train: np.ndarray, x_test: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Impute medians and z-score both arrays, with statistics from `x_train` alone.

    A constant feature stays constant.
    """
    imputer = SimpleImputer(strategy="median", keep_empty_features=True)
    scaler = make_pipeline(imputer, StandardScaler())
    return scaler.fit_transform(x_train), scaler.transform(x_test)


def fit_predict_multinomial(
    x_train: np.ndarray, label_sets: np.ndarray, x_test: np.ndarray, class_count: int
) -> np.ndarray:
    """Fit one model per row of `label_sets`, and return the log probabilities of `x_test`.

    The result has shape (label_set_count, test_row_count, class_count). The model is
    scikit-learn's default: an L2 penalty with C = 1, and unpenalised intercepts.
    """
    x_train, x_test = standardise_features(x_train, x_test)
    # The penalty is invariant to rotation. In the principal axes, the Hessian's bound is diagonal.
    _, singular_values, principal_axes = np.linalg.svd(x_train, full_matrices=False)
    scale = np.r_[len(x_train) / 2, singular_values**2 / 2 + 1] ** -0.5
    train_matrix, test_matrix = (
        np.c_[np.ones(len(x)), x @ principal_axes.T] * scale for x in (x_train, x_test)
    )
    penalty = np.r_[0, scale[1:] ** 2]
    batch_count = min(len(label_sets), 1 + label_sets.size * class_count // MAX_BATCH_ELEMENTS)
    coefficients = np.concatenate(
        [
            _fit_coefficients(train_matrix, batch, class_count, penalty)
            for batch in np.array_split(label_sets, batch_count)
        ]
    )
    return np.asarray(log_softmax(coefficients @ test_matrix.T, axis=1).swapaxes(1, 2))


def _fit_coefficients(
    design_matrix: np.ndarray, label_sets: np.ndarray, class_count: int, penalty: np.ndarray
) -> np.ndarray:
    """Return the coefficients, as (label_set_count, class_count, column_count).

    This is Nesterov's method with adaptive restarts, in steps of Böhning's bound on the Hessian.
    """
    row_count, column_count = design_matrix.shape
    one_hot_targets = label_sets[:, None] == np.arange(class_count)[:, None]
    observed_sums = one_hot_targets @ design_matrix
    coefficients = np.zeros_like(observed_sums)
    class_priors = np.maximum(one_hot_targets.mean(axis=2), MIN_CLASS_PRIOR)
    coefficients[:, :, 0] = np.log(class_priors) / design_matrix[0, 0]
    lookahead, steps_since_restart = coefficients.copy(), np.zeros((len(label_sets), 1, 1))
    solutions, active_indices = np.empty_like(coefficients), np.arange(len(label_sets))
    for _ in range(MAX_ITERATIONS):
        logits = lookahead.reshape(-1, column_count) @ design_matrix.T
        probabilities = logits.reshape(len(active_indices), class_count, -1)  # softmax, in place
        probabilities -= probabilities.max(axis=1, keepdims=True)
        np.exp(probabilities, out=probabilities)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        expected_sums = probabilities.reshape(-1, row_count) @ design_matrix
        gradient = expected_sums.reshape(lookahead.shape) - observed_sums + penalty * lookahead
        step = lookahead - gradient - coefficients
        coefficients += step
        is_descent = (gradient * step).sum(axis=(1, 2), keepdims=True) < 0
        steps_since_restart = (steps_since_restart + 1) * is_descent
        lookahead = coefficients + steps_since_restart / (steps_since_restart + 3) * step
        solutions[active_indices] = coefficients
        is_active = abs(gradient).max(axis=(1, 2)) > GRADIENT_TOLERANCE
        if not is_active.any():
            break
        state = (active_indices, coefficients, lookahead, steps_since_restart, observed_sums)
        active_indices, coefficients, lookahead, steps_since_restart, observed_sums = (
            array[is_active] for array in state
        )
    return np.asarray(solutions)


def predict_out_of_fold(
    features: np.ndarray, label_sets: np.ndarray, folds: np.ndarray, class_count: int
) -> np.ndarray:
    """Return out-of-fold log probabilities, as (label_set_count, row_count, class_count)."""
    logits = np.empty((*label_sets.shape, class_count))
    for fold in np.unique(folds):
        is_test = folds == fold
        logits[:, is_test] = fit_predict_multinomial(
            features[~is_test], label_sets[:, ~is_test], features[is_test], class_count
        )
    return logits


def permute_labels(
    y_true: np.ndarray, patient_ids: pd.Series, folds: np.ndarray, permutation_count: int, seed: int
) -> np.ndarray:
    """Permute labels between patients, and return (permutation_count, row_count) label sets.

    A patient's labels move together, in row order, which preserves the correlation of fellow eyes.
    They move within a fold, since folds stratified on the true labels alone would favour those.
    """
    patient_index = pd.factorize(patient_ids, sort=True)[0]
    row_order = np.argsort(patient_index, kind="stable")
    row_counts = np.bincount(patient_index)
    row_starts = np.cumsum(row_counts) - row_counts
    row_offsets = pd.Series(patient_index).groupby(patient_index).cumcount().to_numpy()
    patient_folds, rng = folds[row_order[row_starts]], np.random.default_rng(seed)
    permutations = np.tile(np.arange(len(row_counts)), (permutation_count, 1))
    for fold in np.unique(patient_folds):
        in_fold = patient_folds == fold
        permutations[:, in_fold] = rng.permuted(permutations[:, in_fold], axis=1)
    source_index = permutations[:, patient_index]
    source_offsets = row_offsets * row_counts[source_index] // row_counts[patient_index]
    return np.asarray(y_true[row_order[row_starts[source_index] + source_offsets]])


def compute_null_accuracies(
    features: np.ndarray, label_sets: np.ndarray, folds: np.ndarray, class_count: int
) -> np.ndarray:
    """Return the cross-validated accuracy under each of the permuted `label_sets`."""
    element_count = label_sets.size * class_count
    batch_count = min(len(label_sets), 1 + element_count // (64 * MAX_BATCH_ELEMENTS))
    accuracies = []
    for batch in np.array_split(label_sets, batch_count):
        y_pred = predict_out_of_fold(features, batch, folds, class_count).argmax(axis=2)
        accuracies.append((y_pred == batch).mean(axis=1))
    return np.concatenate(accuracies)


def compute_permutation_p_value(accuracy: float, null_accuracies: np.ndarray) -> float:
    """Return the fraction of label sets, including the true one, with at least `accuracy`."""
    extreme_count = int(np.count_nonzero(null_accuracies >= accuracy - 1e-12))
    return (1 + extreme_count) / (1 + len(null_accuracies))


def summarise_accuracy(
    is_correct: pd.Series, folds: pd.Series, patient_ids: pd.Series, resample_count: int, seed: int
) -> dict[str, float]:
    """Return the pooled out-of-fold `accuracy` with a patient-bootstrap CI (`low`, `high`).

    The `*_published` keys hold the mean of the folds' accuracies, with a CI that resamples folds.
    """
    fold_accuracies = is_correct.groupby(folds).mean()
    fold_replicates = bootstrap_mean(fold_accuracies, resample_count, seed)
    patient_replicates = bootstrap_mean(is_correct, resample_count, seed, patient_ids)
    row = {"accuracy_published": fold_accuracies.mean()}
    row["low_published"], row["high_published"] = compute_percentile_interval(fold_replicates)
    row["accuracy"] = is_correct.mean()
    row["low"], row["high"] = compute_percentile_interval(patient_replicates)
    return row


def summarise_repeats(
    scores: pd.DataFrame, resample_count: int, seed: int
) -> dict[str, pd.DataFrame]:
    """Summarise repeated cross-validation of a binary classifier: `repeats`, `summary` and `roc`.

    `scores` has one row per repeat and image: `repeat`, `fold`, `image_id`, `patient`, `truth`
    (0 or 1), `log_odds`, `prior_log_odds` (among the fold's training images) and `threshold`
    (chosen among them). The summary's analyses are:

    - `published`: pooled predictions, with Youden's threshold chosen on them. The interval is the
      range of the central 95% of the repeats.
    - `companion`: the threshold from inside the fold. The CI resamples patients, and resamples
      cycle through the repeats, so that it includes the variance between fold assignments.
    - `averaged`: the AUC of each image's mean prediction, conditional on the fits.
    - `per_fold`: the mean AUC within folds.
    """
    bootstrap_weights = sample_bootstrap_weights(scores["patient"], resample_count, seed)
    resample_weights = bootstrap_weights.to_numpy()[:, 1:]
    scores = scores.assign(
        # A fold's prior falls with each case that it holds out, which lowers a pooled AUC.
        log_likelihood_ratio=scores["log_odds"] - scores["prior_log_odds"],
        is_predicted_positive=scores["log_odds"] > scores["threshold"],
        patient_index=bootstrap_weights.index.get_indexer(scores["patient"]),
    )
    repeats = [repeat_scores for _, repeat_scores in scores.groupby("repeat")]
    estimates = pd.DataFrame([_compute_estimates(repeat_scores) for repeat_scores in repeats])
    replicates = pd.concat(
        _compute_replicates(repeat_scores, resample_weights[:, index :: len(repeats)])
        for index, repeat_scores in enumerate(repeats[:resample_count])
    )
    rows = []
    for measure in MEASURES:
        published_estimates = estimates[f"{measure}_published"].to_numpy()
        limits = compute_percentile_interval(
            published_estimates if len(repeats) > 1 else np.empty(0)
        )
        rows.append((measure, "published", published_estimates.mean(), *limits))
        limits = compute_percentile_interval(replicates[measure].to_numpy())
        rows.append((measure, "companion", estimates[measure].mean(), *limits))
    means = scores.groupby("image_id")[["log_likelihood_ratio", "truth", "patient_index"]].mean()
    auc_replicates = compute_auc_replicates(
        means["log_likelihood_ratio"].to_numpy(),
        means["truth"].to_numpy() == 1,
        means["patient_index"].to_numpy(int),
        bootstrap_weights.to_numpy(),
    )
    limits = compute_percentile_interval(auc_replicates[1:])
    rows.append(("auc", "averaged", auc_replicates[0], *limits))
    rows.append(("auc", "per_fold", estimates["auc_per_fold"].mean(), np.nan, np.nan))
    return {
        "repeats": estimates,
        "summary": pd.DataFrame(rows, columns=["measure", "analysis", "estimate", "low", "high"]),
        "roc": pd.concat(map(_compute_roc_curve, repeats), ignore_index=True),
    }


def _compute_estimates(scores: pd.DataFrame) -> dict[str, float]:
    """Return the point estimates of one repeat."""
    is_positive, log_odds = scores["truth"].to_numpy() == 1, scores["log_odds"].to_numpy()
    y_pred = scores["is_predicted_positive"].to_numpy()
    y_pred_post_hoc = log_odds > find_youden_threshold(log_odds, is_positive)
    fold_aucs = [
        roc_auc_score(fold_scores["truth"], fold_scores["log_odds"])
        for _, fold_scores in scores.groupby("fold")
    ]
    return {
        "repeat": scores["repeat"].iloc[0],
        "auc_published": roc_auc_score(is_positive, log_odds),
        "sensitivity_published": y_pred_post_hoc[is_positive].mean(),
        "specificity_published": 1 - y_pred_post_hoc[~is_positive].mean(),
        "auc": roc_auc_score(is_positive, scores["log_likelihood_ratio"]),
        "sensitivity": y_pred[is_positive].mean(),
        "specificity": 1 - y_pred[~is_positive].mean(),
        "auc_per_fold": float(np.mean(fold_aucs)),
    }


def _compute_replicates(scores: pd.DataFrame, weight_matrix: np.ndarray) -> pd.DataFrame:
    """Return one repeat's MEASURES, with one row per column of `weight_matrix`."""
    is_positive, patient_index = scores["truth"].to_numpy() == 1, scores["patient_index"].to_numpy()
    is_correct = scores["is_predicted_positive"].to_numpy() == is_positive
    auc_replicates = compute_auc_replicates(
        scores["log_likelihood_ratio"].to_numpy(), is_positive, patient_index, weight_matrix
    )
    replicates = {"auc": auc_replicates}
    for measure, in_class in (("sensitivity", is_positive), ("specificity", ~is_positive)):
        replicates[measure] = divide_or_nan(
            compute_sum_replicates(is_correct & in_class, patient_index, weight_matrix),
            compute_sum_replicates(in_class, patient_index, weight_matrix),
        )
    return pd.DataFrame(replicates)


def _compute_roc_curve(scores: pd.DataFrame) -> pd.DataFrame:
    false_positive_rate, sensitivity, _ = roc_curve(scores["truth"], scores["log_likelihood_ratio"])
    return pd.DataFrame(
        {
            "repeat": scores["repeat"].iloc[0],
            "specificity": 1 - false_positive_rate,
            "sensitivity": sensitivity,
        }
    )
