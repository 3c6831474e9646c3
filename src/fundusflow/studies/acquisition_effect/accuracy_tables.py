"""The tables of the models' accuracy and calibration at each level, with the verdict."""

from collections.abc import Mapping
from functools import partial

import pandas as pd

from fundusflow.config.studies.acquisition_effect import AccuracyByBackbone
from fundusflow.core.tables import ALL_LEVELS
from fundusflow.report.formatting import (
    blank_repeated_cells,
    format_interval,
    format_intervals,
    format_number,
    format_p_value,
)
from fundusflow.report.shared_tables import (
    MACRO_NOTE,
    format_published_note,
    format_reasons_note,
    join_published_values,
    pivot_metrics,
)
from fundusflow.report.tables import Table
from fundusflow.studies.acquisition_effect.design import EACH_LEVEL, AnalysisDesign
from fundusflow.studies.acquisition_effect.formatting import (
    BLOCK_COLUMN,
    VERDICT_LABELS,
    build_model_table,
    format_block_names,
    format_counts,
    format_factor_heading,
    format_level,
)
from fundusflow.studies.base import ResultTables

SCALING_LABELS = {"none": "None", "single": "One temperature", "by_level": "One per level"}
ADJUSTMENT_NOTE = "Adjusted accuracy is standardised to the pooled distribution of grades."
BOOTSTRAP_INTERVALS = "95% patient-bootstrap confidence intervals"
SAMPLE_SIZE_HEADING = "Required sample size (eyes)"


def build_accuracy_tables(
    results: ResultTables,
    design: AnalysisDesign,
    published_accuracies: Mapping[str, AccuracyByBackbone],
) -> list[Table]:
    """Build the tables of metrics, verdicts, model comparisons and confusion matrices."""
    tables = [_build_metric_table(results["metrics"], design)]
    if published_accuracies:
        tables.append(_build_published_table(results["metrics"], design, published_accuracies))
    tables += [
        _build_verdict_table(results["verdict"], design),
        _build_difference_table(results["differences"], design),
        _build_accuracy_table(results["accuracy"], design),
        _build_class_metric_table(results["class_metrics"], design),
        _build_temperature_table(results["confidence"], design),
    ]
    if "transfer" in results:
        tables.append(_build_transfer_table(results["transfer"], design))
    if "arms" in results:
        tables.append(_build_comparison_table(results["arms"], design))
    for task, cells in results["confusion"].groupby("task", sort=False):
        tables.append(_build_confusion_table(cells, str(task), design))
    return tables


def _pivot_level_metrics(
    metrics: pd.DataFrame, design: AnalysisDesign, **extra_headings: str
) -> pd.DataFrame:
    rows = metrics.assign(
        block=format_block_names(metrics),
        level=metrics["level"].map(format_level),
        images=format_counts(metrics["images"]),
    )
    key_headings = {BLOCK_COLUMN: BLOCK_COLUMN, "level": format_factor_heading(design)}
    return pivot_metrics(rows, {**key_headings, **extra_headings, "images": "Images"})


def _build_metric_table(metrics: pd.DataFrame, design: AnalysisDesign) -> Table:
    title, note = f"Performance by {design.factor}", MACRO_NOTE + format_reasons_note(metrics)
    display = _pivot_level_metrics(metrics, design)
    return Table("metrics", title, metrics, display, note, block_column=BLOCK_COLUMN)


def _build_published_table(
    metrics: pd.DataFrame,
    design: AnalysisDesign,
    published_accuracies: Mapping[str, AccuracyByBackbone],
) -> Table:
    keys = ["task", "arm", "level"]
    trained_on = EACH_LEVEL if design.train_on == EACH_LEVEL else ALL_LEVELS
    accuracies = metrics[(metrics["metric"] == "accuracy") & (metrics["trained_on"] == trained_on)]
    accuracies = accuracies[[*keys, "estimate", "low", "high", "reason"]]
    rows = join_published_values(published_accuracies, accuracies, keys)
    percentages = 100 * rows[["published", "estimate", "low", "high"]]
    columns = {
        "Model": blank_repeated_cells(rows, ["task", "arm"])["arm"],
        format_factor_heading(design): rows["level"].map(format_level),
        "Published, %": percentages["published"].map(format_number),
        "This run, %": format_intervals(percentages, "estimate"),
    }
    note = f"Crude accuracy, with {BOOTSTRAP_INTERVALS}. {format_published_note(rows)}"
    title = "Accuracy, as published and in this run"
    return build_model_table("published", title, rows, columns, note)


def _build_class_metric_table(metrics: pd.DataFrame, design: AnalysisDesign) -> Table:
    display = _pivot_level_metrics(metrics, design, grade="Grade")
    heading = format_factor_heading(design)
    display[heading] = blank_repeated_cells(display, [BLOCK_COLUMN, heading])[heading]
    return Table(
        "class_metrics",
        "Performance by grade",
        metrics,
        display,
        f"Each grade against the rest, with {BOOTSTRAP_INTERVALS}.",
        supplementary=True,
        block_column=BLOCK_COLUMN,
    )


def _build_verdict_table(verdicts: pd.DataFrame, design: AnalysisDesign) -> Table:
    columns = {
        "Model": verdicts["model"],
        "Patients": format_counts(verdicts["patients"]),
        "Eyes": format_counts(verdicts["eyes"]),
        "Crude χ² (p)": _format_tests(verdicts["chi2_crude"], verdicts["p_crude"]),
        "Adjusted χ² (p)": _format_tests(verdicts["chi2"], verdicts["p"]),
        "Verdict": verdicts["verdict"].map(VERDICT_LABELS),
        SAMPLE_SIZE_HEADING: _format_sample_sizes(verdicts),
    }
    note = (
        "Different: the adjusted accuracy of some pair of levels differs, after Bonferroni's "
        f"correction. Equivalent: every pair is within ±{design.margin:g} points. χ² tests for "
        f"any difference, on {verdicts['df'].max()} df; its p is from the F distribution, which "
        "allows for few patients. Required sample size: the total that gives each inconclusive "
        "pair 80% power for a verdict, if the true differences are those observed."
        f"{format_reasons_note(verdicts)}"
    )
    title = f"Does accuracy differ by {design.factor}?"
    return build_model_table("verdict", title, verdicts[["task"]], columns, note, data=verdicts)


def _format_tests(statistics: pd.Series, p_values: pd.Series) -> pd.Series:
    cells = statistics.map(format_number) + " (" + p_values.map(format_p_value) + ")"
    return cells.replace("NA (NA)", "NA")


def _format_sample_sizes(rows: pd.DataFrame) -> pd.Series:
    is_unavailable = (rows["verdict"] == "inconclusive") & (rows["reason"] != "")
    return format_counts(rows["eyes_needed"]).mask(is_unavailable)


def _format_limits(rows: pd.DataFrame, prefix: str) -> list[str]:
    return [
        "NA" if pd.isna(low) else f"{format_number(low, 1)} to {format_number(high, 1)}"
        for low, high in rows[[f"{prefix}_low", f"{prefix}_high"]].to_numpy()
    ]


def _build_difference_table(differences: pd.DataFrame, design: AnalysisDesign) -> Table:
    crude_rows = differences[~differences["adjusted"]]
    adjusted_rows = differences[differences["adjusted"]]
    columns = {
        "Contrast": adjusted_rows["first"] + " − " + adjusted_rows["second"],
        "Crude (95% CI)": format_intervals(crude_rows, "difference"),
        "Adjusted (95% CI)": format_intervals(adjusted_rows, "difference"),
        "Bonferroni CI": _format_limits(adjusted_rows, "family"),
        "90% CI": _format_limits(adjusted_rows, "equivalence"),
        "Cohen's h": adjusted_rows["cohens_h"].map(format_number),
        "Verdict": adjusted_rows["verdict"].map(VERDICT_LABELS),
        SAMPLE_SIZE_HEADING: _format_sample_sizes(adjusted_rows),
    }
    note = (
        f"Percentage points, by patient bootstrap. {ADJUSTMENT_NOTE} The columns after it refer to "
        "it. Different: the Bonferroni CI excludes 0. Equivalent: the 90% CI lies within "
        f"±{design.margin:g} points."
    )
    if (differences["trained_on"] == EACH_LEVEL).any():
        note += (
            " With one model per level, the CIs use Student's t and include the variance between "
            "training seeds."
        )
    note += format_reasons_note(adjusted_rows)
    title = "Differences in accuracy"
    return build_model_table("differences", title, adjusted_rows, columns, note, data=differences)


def _build_accuracy_table(accuracy: pd.DataFrame, design: AnalysisDesign) -> Table:
    crude_rows, adjusted_rows = accuracy[~accuracy["adjusted"]], accuracy[accuracy["adjusted"]]
    columns = {format_factor_heading(design): crude_rows["level"]}
    for count_column in ("patients", "eyes", "images"):
        columns[count_column.title()] = format_counts(crude_rows[count_column])
    columns["Crude, %"] = format_intervals(crude_rows, "accuracy")
    columns["Adjusted, %"] = format_intervals(adjusted_rows, "accuracy")
    if crude_rows["seed_sd"].notna().any():
        columns["SD over seeds"] = crude_rows["seed_sd"].map(format_number).replace("NA", "")
    title, note = "Crude and adjusted accuracy", f"With {BOOTSTRAP_INTERVALS}. {ADJUSTMENT_NOTE}"
    return build_model_table(
        "accuracy", title, crude_rows, columns, note, supplementary=True, data=accuracy
    )


def _build_transfer_table(transfer: pd.DataFrame, design: AnalysisDesign) -> Table:
    display_rows = []
    for (task, arm, train_level), rows in transfer.groupby(
        ["task", "arm", "train_level"], sort=False
    ):
        estimates = dict(zip(rows["test_level"], format_intervals(rows, "estimate"), strict=True))
        cells = [estimates.get(level, "NA") for level in design.levels]
        display_rows.append([f"{task}: {arm}", format_level(str(train_level)), *cells])
    header = [BLOCK_COLUMN, "Trained on", *(f"Tested on {level}" for level in design.levels)]
    return Table(
        "transfer",
        f"Accuracy by the {design.factor} of training and of testing",
        transfer,
        pd.DataFrame(display_rows, columns=header),
        f"Percent, with {BOOTSTRAP_INTERVALS}.",
        block_column=BLOCK_COLUMN,
    )


def _build_comparison_table(differences: pd.DataFrame, design: AnalysisDesign) -> Table:
    has_level_models = differences["trained_on"] == EACH_LEVEL
    suffixes = has_level_models.map({True: ", one model per level", False: ""})
    contrasts = differences["first"] + " minus " + differences["second"]
    rows = differences.assign(
        block=differences["task"] + ": " + contrasts + suffixes,
        level=differences["level"].map(format_level),
    )
    key_headings = {BLOCK_COLUMN: BLOCK_COLUMN, "level": format_factor_heading(design)}
    display = pivot_metrics(rows, key_headings)
    display.columns = display.columns.str.replace(", %", ", points")
    note = (
        f"Paired differences on the same images, with {BOOTSTRAP_INTERVALS}, which are conditional "
        "on the trained models. The last row of a block compares the models' declines from the "
        "first level to the last."
    )
    title = "Comparison of models"
    return Table("model_comparison", title, differences, display, note, block_column=BLOCK_COLUMN)


def _build_temperature_table(confidence: pd.DataFrame, design: AnalysisDesign) -> Table:
    rows = confidence.assign(level=confidence["level"].map(format_level))
    level_cells = blank_repeated_cells(rows, ["task", "model", "level"])["level"]
    columns = {
        format_factor_heading(design): level_cells,
        "Scaling": confidence["scaling"].map(SCALING_LABELS),
        "Temperature": confidence["temperature"].map(format_number).replace("NA", ""),
        "ECE, %": (100 * confidence["ece"]).map(partial(format_number, digits=1)),
        "Brier score": confidence["brier"].map(partial(format_number, digits=3)),
        "Log loss": confidence["log_loss"].map(partial(format_number, digits=3)),
    }
    for reference, label in (("none", "no scaling"), ("single", "one temperature")):
        changes = confidence.filter(like=f"from_{reference}_").to_numpy()
        if changes.size:
            columns[f"Change from {label}"] = [
                format_interval(estimate, low, high, 3).replace("NA", "")
                for estimate, low, high in changes
            ]
    note = (
        "Temperatures are fitted on each network's validation patients and shown as medians; the "
        "scores are of test patients. ECE is the expected calibration error in ten bins. Changes "
        f"are paired, in log loss, where less is better, with {BOOTSTRAP_INTERVALS}. A level with "
        "under 10 validation images or no error takes the temperature of all levels."
    )
    return build_model_table(
        "temperature_scaling", "Temperature scaling", confidence, columns, note, supplementary=True
    )


def _build_confusion_table(confusion: pd.DataFrame, task: str, design: AnalysisDesign) -> Table:
    display_rows = []
    for (model, level, true_grade), rows in confusion.groupby(
        ["model", "level", "truth"], sort=False
    ):
        block_name = f"{model}: {'all images' if level == ALL_LEVELS else level}"
        cells = [format_number(count, 1).removesuffix(".0") for count in rows["images"]]
        display_rows.append([block_name, true_grade, *cells])
    header = [BLOCK_COLUMN, "True grade", *design.tasks[task].classes]
    return Table(
        f"confusion_{task}",
        f"Confusion matrices: {task}",
        confusion,
        pd.DataFrame(display_rows, columns=header),
        "Test images by predicted grade, as means over seeds.",
        supplementary=True,
        block_column=BLOCK_COLUMN,
    )
