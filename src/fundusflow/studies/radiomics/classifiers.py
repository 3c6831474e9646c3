"""The tables in which the LASSO and the multinomial models are stored, and their summaries."""

import numpy as np
import pandas as pd
import pyarrow as pa

from fundusflow.core.tables import (
    ALL_LEVELS,
    BOOLEAN,
    INTEGER,
    NUMBER,
    PREDICTIONS,
    TEXT,
    TableSchema,
)
from fundusflow.stats.bootstrap import compute_percentile_interval
from fundusflow.stats.classifiers import (
    compute_permutation_p_value,
    summarise_accuracy,
    summarise_repeats,
)
from fundusflow.studies.base import ResultTables
from fundusflow.studies.radiomics.design import ALL_FEATURES, LASSO_ARM, FeatureSample

SHUFFLED_CONTROL = "All features, shuffled labels"

# One row per repeat and outer fold. `stats.lasso.LassoFit` describes the fit's columns.
LASSO_FITS = TableSchema(
    {
        "repeat": INTEGER,
        "fold": INTEGER,
        "test_indices": pa.list_(INTEGER),  # rows of the two-group sample
        "log_odds": pa.list_(NUMBER),
        "coefficients": pa.list_(NUMBER),
        "prior_log_odds": NUMBER,
        "threshold": NUMBER,
        "penalty": NUMBER,
        "is_smallest_penalty": BOOLEAN,
        "is_tuned_on_auc": BOOLEAN,
    }
)
# The tuning columns of LASSO_FITS, with their names in the results.
TUNING_COLUMNS = {
    "penalty": "lambda",
    "is_smallest_penalty": "smallest_lambda",
    "is_tuned_on_auc": "tuned_on_auc",
}
# One row per feature set (`arm`) and image, scored out of fold.
MULTINOMIAL_SCORES = TableSchema(
    {
        "image_id": TEXT,
        "patient": TEXT,
        "group": TEXT,
        "fold": INTEGER,
        "arm": TEXT,
        "truth": INTEGER,
        "logits": pa.list_(NUMBER),
        "predicted": INTEGER,
        "is_correct_under_null": BOOLEAN,  # with the first permutation of the labels
    }
)
# One row per feature set and permutation of the labels.
NULL_ACCURACIES = TableSchema({"arm": TEXT, "accuracy": NUMBER})


def build_lasso_scores(units: pd.DataFrame, fits: pd.DataFrame) -> pd.DataFrame:
    """Expand LASSO_FITS to one row per repeat and image. `units` is the two-group sample's."""
    columns = ["repeat", "fold", "prior_log_odds", "threshold", "test_indices", "log_odds"]
    scores = fits[columns].explode(["test_indices", "log_odds"], ignore_index=True)
    test_units = units.loc[scores.pop("test_indices"), ["image_id", "patient", "group", "case"]]
    scores = scores.join(test_units.reset_index(drop=True).rename(columns={"case": "truth"}))
    return scores.astype({"log_odds": float, "truth": int})


def summarise_lasso(
    sample: FeatureSample, fits: pd.DataFrame, resample_count: int, seed: int
) -> ResultTables:
    """Return the LASSO's accuracy, feature selection and tuning, as the `lasso_*` tables."""
    scores = build_lasso_scores(sample.units, fits)
    tables = summarise_repeats(scores.assign(patient=scores["group"]), resample_count, seed)
    coefficients = pd.DataFrame(np.stack(fits["coefficients"]), columns=sample.features.columns)
    is_selected = coefficients != 0
    selection = pd.DataFrame(
        {
            "selected": is_selected.mean(),
            "positive": (coefficients > 0).mean(),
            "coefficient": coefficients.where(is_selected).median(),
        }
    )
    selection = selection.sort_values("selected", ascending=False, kind="stable")
    tables["selection"] = selection.rename_axis("feature").reset_index()
    tuning = fits[["repeat", "fold", *TUNING_COLUMNS]].rename(columns=TUNING_COLUMNS)
    tables["fits"] = tuning.assign(features=is_selected.sum(axis=1))
    return {f"lasso_{name}": table for name, table in tables.items()}


def summarise_multinomial(
    scores: pd.DataFrame, null_accuracies: pd.DataFrame, resample_count: int, seed: int
) -> pd.DataFrame:
    """Return one row per feature set, from MULTINOMIAL_SCORES and NULL_ACCURACIES.

    The second row is the published control: all features, with a single shuffle of the labels.
    """
    rows = []
    for arm, arm_scores in scores.groupby("arm", sort=False):
        y_true = arm_scores["truth"]
        is_correct = arm_scores["predicted"] == y_true
        row = summarise_accuracy(
            is_correct, arm_scores["fold"], arm_scores["group"], resample_count, seed
        )
        row["balanced_accuracy"] = is_correct.groupby(y_true).mean().mean()
        row["commonest_stage"] = y_true.value_counts(normalize=True).max()
        null_distribution = null_accuracies["accuracy"][null_accuracies["arm"] == arm].to_numpy()
        row["shuffled"] = null_distribution.mean()
        row["shuffled_low"], row["shuffled_high"] = compute_percentile_interval(null_distribution)
        row["p"] = compute_permutation_p_value(row["accuracy"], null_distribution)
        rows.append({"features": arm, **row})
    table = pd.DataFrame(rows)
    table["p_bonferroni"] = (table["p"] * len(table)).clip(upper=1)

    full_model_scores = scores[scores["arm"] == ALL_FEATURES]
    control_summary = summarise_accuracy(
        full_model_scores["is_correct_under_null"],
        full_model_scores["fold"],
        full_model_scores["group"],
        resample_count,
        seed,
    )
    control_row = {key: value for key, value in control_summary.items() if "_published" in key}
    control = pd.DataFrame([{"features": SHUFFLED_CONTROL, **control_row}])
    return pd.concat([table[:1], control, table[1:]], ignore_index=True)


def build_predictions(
    sample: FeatureSample,
    multinomial_scores: pd.DataFrame,
    lasso_fits: pd.DataFrame,
    cohort_name: str,
    seed: int,
) -> pd.DataFrame:
    """Return the PREDICTIONS rows of both classifiers.

    A LASSO repeat is stored as a `seed`, and its `predicted` uses the threshold of its fold.
    """
    label_name = sample.design.label
    tables = [multinomial_scores.assign(task=label_name, seed=seed)]
    if len(lasso_fits):
        scores = build_lasso_scores(sample.select_two_groups().units, lasso_fits)
        tables.append(
            scores.assign(
                task=f"{label_name}_two_groups",
                arm=LASSO_ARM,
                seed=scores["repeat"],
                logits=list(np.c_[np.zeros(len(scores)), scores["log_odds"]]),
                predicted=(scores["log_odds"] > scores["threshold"]).astype(int),
            )
        )
    predictions = (
        pd.concat(tables, join="inner", ignore_index=True)
        .rename(columns={"image_id": "unit_id"})
        .assign(cohort=cohort_name, unit="image", trained_on=ALL_LEVELS, split="test")
    )
    return predictions[[*PREDICTIONS.names, "predicted"]]
