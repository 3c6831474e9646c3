"""The study's tables."""

import pandas as pd

from fundusflow.config.studies.staging import StagingConfig
from fundusflow.report.formatting import format_intervals, format_number, format_p_value
from fundusflow.report.shared_tables import (
    build_external_tables,
    build_flow_table,
    build_subgroup_tables,
    format_reasons_note,
    pivot_metrics,
)
from fundusflow.report.tables import Table
from fundusflow.studies.base import StudyInputs
from fundusflow.studies.staging.sample import StagingDesign

INTERVAL_NOTE = "In parentheses: 95% confidence intervals from a patient-level bootstrap."
RATE_NAMES = {
    "false_negative_rate": "False negative: predicted none, of those needing treatment",
    "false_omission_rate": "False omission: needing treatment, of those predicted none",
    "false_positive_rate": "False positive: predicted current visit, of those needing none",
    "false_discovery_rate": "False discovery: needing none, of those predicted current visit",
    "treatment_sensitivity": "Sensitivity: predicted treatment, of those needing it",
}
TEST_NAMES = {"p_t": "t-test", "p_mcnemar": "McNemar", "p_patients": "By patient", "p_holm": "Holm"}


def build_tables(inputs: StudyInputs, config: StagingConfig) -> list[Table]:
    """Build a table for each analysis that ran."""
    results, design = inputs.tables, inputs.read_design(StagingDesign)
    builders = {
        "distribution": _build_distribution_table,
        "metrics": _build_metrics_table,
        "by_split": _build_split_table,
        "comparisons": _build_comparison_table,
        "operating_points": _build_referral_table,
        "urgency": _build_urgency_table,
        "treatment": _build_treatment_table,
        "soft_scores": _build_soft_score_table,
        "external_metrics": _build_final_model_table,
    }
    return [
        build_flow_table(results["flow"]),
        *(build(results[name], design) for name, build in builders.items() if name in results),
        *build_external_tables(inputs.find_path("external")),
        *build_subgroup_tables(results["subgroups"]),
    ]


def _format_percentages(table: pd.DataFrame) -> list[str]:
    return format_intervals(100 * table[["estimate", "low", "high"]], "estimate")


def _format_counts(numerators: pd.Series, denominators: pd.Series, separator: str) -> pd.Series:
    return numerators.astype(str) + separator + denominators.astype(str)


def _build_distribution_table(table: pd.DataFrame, design: StagingDesign) -> Table:
    display = table[["label", "grade", "patients", "eyes", "images"]].rename(columns=str.capitalize)
    note = "A patient or an eye counts under each grade that it has."
    return Table("distribution", "Grades", table, display, note, block_column="Label")


def _format_metrics(table: pd.DataFrame) -> pd.DataFrame:
    table = table.assign(block=table["label"] + ", by " + table["level"])
    return pivot_metrics(table, {"block": "Block", "model": "Model", "units": "n"})


def _build_metrics_table(table: pd.DataFrame, design: StagingDesign) -> Table:
    repeat_name = "the holdouts" if design.holdouts else "seeds"
    note = (
        f"Test patients; means over {repeat_name}. {INTERVAL_NOTE} PABAK is "
        "(k × accuracy − 1)/(k − 1) for the scale's k classes. An eye's grade pools its "
        "photographic fields at one visit, and a patient's is that of the worse eye."
        f"{format_reasons_note(table)}"
    )
    title = "Agreement with the reference grades"
    return Table("metrics", title, table, _format_metrics(table), note, block_column="Block")


def _build_final_model_table(table: pd.DataFrame, design: StagingDesign) -> Table:
    note = f"The model in models/final, with nothing refitted. {INTERVAL_NOTE}"
    note += format_reasons_note(table)
    title = "The final model on the external cohort"
    return Table("external_final", title, table, _format_metrics(table), note, block_column="Block")


def _build_split_table(table: pd.DataFrame, design: StagingDesign) -> Table:
    has_holdouts = bool(design.holdouts)
    display = pd.DataFrame(
        {
            "Block": table["label"] + ": " + table["model"],
            "Holdout" if has_holdouts else "Fold": table["fold"] + 1,
            "Repeat": table["seed"] + 1,
            "Correct": _format_counts(table["correct"], table["images"], "/"),
            "Accuracy, %": [format_number(100 * value, 1) for value in table["accuracy"]],
            "PABAK": format_intervals(table, "pabak", digits=3),
            "Median": table["median"].map({True: "●", False: ""}),
        }
    )
    means = table.groupby(display["Block"], sort=False)["accuracy"].mean()
    note = (
        "As published: images count as independent, with Wilson 95% confidence intervals. Mean "
        f"accuracy: {'; '.join(f'{name} {mean:.1%}' for name, mean in means.items())}."
    )
    title = "Each holdout, and the median network" if has_holdouts else "Each fold"
    return Table("by_split", title, table, display, note, not has_holdouts, "Block")


def _build_comparison_table(table: pd.DataFrame, design: StagingDesign) -> Table:
    display = pd.DataFrame(
        {
            "Block": table["label"] + ": " + table["model"],
            "Against": table["against"],
            "Images": table["images"],
            "Difference, points": _format_percentages(table),
            "Discordant pairs": _format_counts(table["only_first"], table["only_second"], " / "),
            **{f"p, {name}": table[key].map(format_p_value) for key, name in TEST_NAMES.items()},
        }
    )
    note = (
        "Accuracy on the same images, in the repeat where the first model is the median. "
        "Discordant pairs are images that only the first / only the second graded correctly. The "
        "paired t-test (as published) and exact McNemar test count images as independent. The "
        "verdict comes from the patient-level sign-flip test, with Holm's correction across a "
        f"label's comparisons. {INTERVAL_NOTE}"
    )
    return Table("comparisons", "Paired comparisons", table, display, note, block_column="Block")


def _build_referral_table(table: pd.DataFrame, design: StagingDesign) -> Table:
    headings = [
        f"{name}: {design.known_labels[name].classes[class_index]} or worse"
        for name, class_index in zip(table["label"], table["lowest_positive"], strict=True)
    ]
    thresholds = [format_number(value, 3) for value in table["threshold"]]
    headers = {"block": "Block", "model": "Model", "level": "By", "threshold": "Threshold"}
    display = pivot_metrics(table.assign(block=headings, threshold=thresholds), headers)
    note = (
        f"Each model's threshold was set for {design.grading.sensitivity:.0%} sensitivity on its "
        "validation patients; their median is shown. The figures are what those thresholds achieve "
        f"on test patients. {INTERVAL_NOTE} At 0% or 100% they are exact binomial limits for the "
        "number of patients."
    )
    title = "Referral at a target sensitivity"
    return Table("operating_points", title, table, display, note, block_column="Block")


def _build_urgency_table(table: pd.DataFrame, design: StagingDesign) -> Table:
    count_columns = [name for name in table if name.startswith("predicted")]
    display = table[["model", "true", *count_columns]].rename(columns=str.capitalize)
    note = "Images, in the repeat where the first model is the median."
    return Table("urgency", "When treatment is needed", table, display, note, True, "Model")


def _build_treatment_table(table: pd.DataFrame, design: StagingDesign) -> Table:
    display = pd.DataFrame(
        {
            "Model": table["model"],
            "Rate": table["rate"].map(RATE_NAMES),
            "Images": _format_counts(table["count"], table["of"], "/"),
            "%": _format_percentages(table),
        }
    )
    note = (
        "Exact 95% confidence intervals, which count images as independent. The paper's "
        "false-positive rate is most plausibly the false-discovery rate. NA: the denominator is 0."
    )
    return Table("treatment", "Errors about treatment", table, display, note, block_column="Model")


def _build_soft_score_table(table: pd.DataFrame, design: StagingDesign) -> Table:
    display = table[["label", "model"]].rename(columns=str.capitalize)
    for column, header in (("soft", "True-class probability, %"), ("accuracy", "Accuracy, %")):
        display[header] = [format_number(100 * value, 1) for value in table[column]]
    note = (
        "The paper seems to score its baseline by the mean probability given to the true class. "
        "Compare within a column, never across them."
    )
    return Table("soft_scores", "Soft and hard scores", table, display, note, True, "Label")
