"""The tables of single features: rank tests, linear trends, and change between visits."""

from collections.abc import Iterable, Mapping

import pandas as pd

from fundusflow.report.formatting import format_intervals, format_number, format_p_value
from fundusflow.report.shared_tables import format_reasons_note
from fundusflow.report.tables import Table
from fundusflow.studies.base import ResultTables
from fundusflow.studies.radiomics.design import RadiomicsDesign
from fundusflow.studies.radiomics.text import ALPHA

P_VALUE_HEADINGS = {
    "p_published": "p, as published",
    "p_published_bonferroni": "Bonferroni, as published",
    "p": "p, by patient",
    "p_bonferroni": "Bonferroni, by patient",
}
PUBLISHED_LIMITS = ("low_published", "high_published")
SCORE_TEST_NOTE = "By patient: a score test whose variance comes from resampling patients."


def build_rank_test_tables(design: RadiomicsDesign, results: ResultTables) -> list[Table]:
    """Return the counts of significant features, then the tests between groups and stages."""
    titles = {"two_groups": design.comparison_title, "stages": "All stages"}
    tables = [_build_significance_table(titles | {"follow_up": "Follow-up"}, results)]
    for name, title in titles.items():
        if name not in results:
            continue
        tests = results[name]
        if "auc" in tests:
            effect_columns = {"AUC (95% CI)": format_intervals(tests, "auc", digits=2)}
            note = (
                "An AUC above 0.5 means higher values in the second group. As published: rank-sum"
            )
        else:
            effect_columns = {"H": tests["h"].map(format_number)}
            note = "As published: Kruskal–Wallis"
        note += f" tests that treat images as independent. {SCORE_TEST_NOTE}"
        tables.append(_build_test_table(name, title, tests, effect_columns, note))
    return tables


def _build_significance_table(titles: Mapping[str, str], results: ResultTables) -> Table:
    count_tables = []
    for name, title in titles.items():
        if name in results:
            tests = results[name]
            indicators = (tests[list(P_VALUE_HEADINGS)] < ALPHA).assign(features=1)
            family_counts = indicators.groupby(tests["family"], sort=False).sum()
            family_counts.loc["All"] = indicators.sum()
            count_tables.append(family_counts.reset_index().assign(comparison=title))
    columns = ["comparison", "family", "features", *P_VALUE_HEADINGS]
    counts = pd.concat(count_tables, ignore_index=True)[columns]
    display = counts.rename(columns=P_VALUE_HEADINGS | {"family": "Family", "features": "Features"})
    note = f"Counts of features with p < {ALPHA}. Conclusions are based on the last column."
    return Table(
        "significant", "Features that differ", counts, display, note, block_column="comparison"
    )


def _build_test_table(
    name: str,
    title: str,
    tests: pd.DataFrame,
    effect_columns: Mapping[str, Iterable[str]],
    note: str,
) -> Table:
    """Return a supplementary table with each feature's effect size and p-values."""
    p_value_columns = {
        heading: tests[column].map(format_p_value) for column, heading in P_VALUE_HEADINGS.items()
    }
    display = pd.DataFrame(
        {"family": tests["family"], "Feature": tests["feature"], **effect_columns} | p_value_columns
    )
    note += f" Bonferroni correction multiplies p by {len(tests)}.{format_reasons_note(tests)}"
    title = f"{title}, by feature"
    return Table(name, title, tests, display, note, supplementary=True, block_column="family")


def build_trend_tables(results: ResultTables) -> list[Table]:
    """Return the linear trends by family and by feature, without PDR and over all stages."""
    titles = {
        "trends_without_pdr": "Linear trends without PDR",
        "trends": "Linear trends over all stages",
    }
    tables = []
    for name, title in titles.items():
        if name not in results:
            continue
        families, tests = results[name], results[f"{name}_by_feature"]
        denominators = " of " + families["features"].astype(str)
        display = {
            "Family": families["family"],
            "Mean R², as published": format_intervals(
                families, "mean_r2", *PUBLISHED_LIMITS, digits=3
            ),
            "p < 0.05, as published": families["significant_published"].astype(str) + denominators,
            "Mean R², by patient": format_intervals(families, "mean_r2", digits=3),
            "Bonferroni p < 0.05, by patient": families["significant"].astype(str) + denominators,
        }
        family_note = (
            "Least squares of each feature on the numeric stage. As published, the 95% CI "
            "resamples features, which are not independent; the other resamples patients. R² is "
            "never negative, so neither is a test against zero."
        )
        effect_columns = {
            "Slope, SDs per stage (95% CI)": format_intervals(tests, "slope", digits=2),
            "R²": tests["r2"].map(format_number, digits=3),
        }
        test_note = f"As published: the slope's t-test. {SCORE_TEST_NOTE}"
        tables += [
            Table(name, title, families, pd.DataFrame(display), family_note),
            _build_test_table(f"{name}_by_feature", title, tests, effect_columns, test_note),
        ]
    return tables


def build_follow_up_tables(results: ResultTables) -> list[Table]:
    """Return the change in each feature and in the predicted stage, and the models' scores."""
    tests = results["follow_up"]
    effect_columns = {"Change, SDs (95% CI)": format_intervals(tests, "change", digits=2)}
    note = (
        "As published: rank-sum tests, which ignore the pairing. By patient: signed-rank tests of "
        "each patient's mean change. SDs are those of the first visit."
    )
    tables = [_build_test_table("follow_up", "Follow-up", tests, effect_columns, note)]
    if "predicted_stage" in results:
        tables.append(_build_stage_change_table(results["predicted_stage"]))
    return [*tables, _build_train_test_table(results["train_test"])]


def _build_stage_change_table(stage_change: pd.DataFrame) -> Table:
    measure_labels = {
        "first": "First visit",
        "second": "Second visit",
        "change": "Second − first",
        "expected": "Second − first, expected stage",
    }
    display = {
        "Predicted stage": stage_change["measure"].map(measure_labels),
        "Mean, as published": format_intervals(stage_change, "mean", *PUBLISHED_LIMITS, digits=3),
        "Mean, by patient": format_intervals(stage_change, "mean", digits=3),
    }
    note = (
        f"Stages count from 1. The model was trained on the {stage_change['model'].iloc[0]}. "
        "As published, the 95% CI resamples eyes; the other resamples patients. The expected "
        "stage weights each stage by its probability."
    )
    title = "Change in predicted stage"
    return Table("predicted_stage", title, stage_change, pd.DataFrame(display), note)


def _build_train_test_table(scores: pd.DataFrame) -> Table:
    model_labels = {
        "stage_regression_r2": "R² of the stage on all features",
        "visit_classifier_accuracy": "Accuracy in classifying the visit",
    }
    display = {
        "Model": scores["reading"].map(model_labels),
        "Rows": scores["part"].str.capitalize(),
        "Mean, as published": format_intervals(scores, "mean", *PUBLISHED_LIMITS, digits=3),
    }
    note = (
        "The published train and test rows have these two interpretations. Folds are split at the "
        "patient level. The 95% CI resamples the folds' scores, and is too narrow for inference."
    )
    title = "Training and test scores"
    return Table("train_test", title, scores, pd.DataFrame(display), note, supplementary=True)
