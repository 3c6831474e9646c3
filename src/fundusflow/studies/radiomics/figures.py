"""A radiomics study's figures, including those of its classifiers."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fundusflow.config.studies.radiomics import RadiomicsConfig
from fundusflow.report.figures import (
    COLUMN_AND_A_HALF,
    GREY,
    SINGLE_COLUMN,
    Plot,
    SeriesStyle,
    add_shared_legend,
    create_figure,
    get_series_style,
)
from fundusflow.report.rendering import get_palette
from fundusflow.report.shared_figures import build_flow_figure, build_subgroup_figures
from fundusflow.studies.base import StudyInputs
from fundusflow.studies.radiomics.design import ALL_FEATURES, LASSO_ARM, RadiomicsDesign
from fundusflow.studies.radiomics.feature_figures import (
    build_box_figure,
    build_example_figures,
    build_trend_figure,
    format_feature_name,
)
from fundusflow.studies.radiomics.text import format_lasso_estimate

MAX_SELECTION_BARS = 20
ROC_GRID_SIZE = 401


def build_figures(inputs: StudyInputs, config: RadiomicsConfig) -> list[Plot]:
    """Return the study's figures in reading order."""
    design, results = inputs.read_design(RadiomicsDesign), inputs.tables
    plots = [build_flow_figure(results["flow"], has_patient_ids=design.has_patient_ids)]
    if example_directory := inputs.find_path("examples"):
        plots += build_example_figures(example_directory)
    box_titles = {
        "two_groups": design.comparison_title,
        "stages": "Features by stage",
        "follow_up": "Features at the two visits",
    }
    for name, title in box_titles.items():
        if len(results.get(f"{name}_boxes", ())):
            plots.append(build_box_figure(name, title, results))
    if "lasso_summary" in results:
        plots.append(_build_roc_figure(design, results["lasso_roc"], results["lasso_summary"]))
        if results["lasso_selection"]["selected"].any():
            plots.append(_build_selection_figure(results["lasso_selection"]))
    if "trends" in results:
        plots.append(build_trend_figure(results))
    plots.append(_build_multinomial_figure(results["multinomial"]))
    if "follow_up" in results:
        flow_plot = build_flow_figure(results["follow_up_flow"])
        plots.append(
            replace(flow_plot, name="follow_up_flow", title="Eyes followed", supplementary=True)
        )
    if "subgroups" in results:
        metrics = results["subgroups"]
        plots += build_subgroup_figures(metrics[metrics["arm"].isin([ALL_FEATURES, LASSO_ARM])])
    return plots


def _build_roc_figure(design: RadiomicsDesign, curves: pd.DataFrame, summary: pd.DataFrame) -> Plot:
    """Plot each repeat's ROC curve, their vertical average, and the two operating points."""
    figure, [[axis]] = create_figure(SINGLE_COLUMN, SINGLE_COLUMN)
    axis.plot([0, 1], [0, 1], color=GREY, linewidth=0.6, linestyle=":")
    grid = np.linspace(0, 1, ROC_GRID_SIZE)
    grid_sensitivities: list[np.ndarray] = []
    for _, curve in curves.groupby("repeat"):
        x, y = 1 - curve["specificity"], curve["sensitivity"]
        label = "_" if grid_sensitivities else "Each repeat"
        axis.plot(x, y, color="#C8C8C8", linewidth=0.4, label=label)
        grid_sensitivities.append(np.interp(grid, x, y))
    mean_curve = pd.DataFrame(
        {
            "specificity": 1 - np.r_[0, grid],
            "sensitivity": np.r_[0, np.mean(grid_sensitivities, axis=0)],
        }
    )
    axis.plot(
        1 - mean_curve["specificity"],
        mean_curve["sensitivity"],
        color=get_palette()[0],
        linewidth=1.5,
        label=f"Mean: AUC {format_lasso_estimate(summary, 'auc')}",
    )
    estimates = summary.set_index(["analysis", "measure"])
    point_labels = {"companion": "Threshold chosen inside the folds", "published": "As published"}
    for series_index, (analysis, label) in enumerate(point_labels.items(), 1):
        x, y = 1 - estimates.loc[analysis, "specificity"], estimates.loc[analysis, "sensitivity"]
        style = get_series_style(series_index)
        axis.plot(x["estimate"], y["estimate"], linestyle="", label=label, zorder=4, **style)
        if analysis == "companion":
            axis.hlines(y["estimate"], x["high"], x["low"], color=style["color"], zorder=3)
            axis.vlines(x["estimate"], y["low"], y["high"], color=style["color"], zorder=3)
    axis.set(xlabel="1 − specificity", ylabel="Sensitivity", aspect="equal")
    axis.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    axis.legend(loc="lower right")
    caption = (
        "Out-of-fold predictions. Points are Youden's thresholds, and bars are 95% CIs over "
        "patients and repeats. The published threshold is chosen on the predictions that it scores."
    )
    return Plot("roc", f"LASSO: {design.comparison_title}", caption, figure, mean_curve)


def _build_selection_figure(selection: pd.DataFrame) -> Plot:
    is_visible = selection["selected"] >= selection["selected"].max() / 100
    rows = selection[is_visible].head(MAX_SELECTION_BARS)
    figure, [[axis]] = create_figure(COLUMN_AND_A_HALF, 0.9 + 0.15 * len(rows))
    labels, palette = rows["feature"].map(format_feature_name), get_palette()
    positive_percentages = 100 * rows["positive"]
    negative_percentages = 100 * (rows["selected"] - rows["positive"])
    axis.barh(labels, positive_percentages, color=palette[1], label="Raises the odds")
    axis.barh(
        labels,
        negative_percentages,
        left=positive_percentages,
        color=palette[0],
        label="Lowers the odds",
    )
    axis.set(xlabel="Selected, % of fits", xlim=(0, 100), ylim=(len(rows) - 0.4, -0.6))
    add_shared_legend(figure)
    caption = "The features most often selected, over every outer fold of every repeat."
    return Plot("lasso_selection", "Features that the LASSO selects", caption, figure, rows)


def _build_multinomial_figure(summary: pd.DataFrame) -> Plot:
    rows = summary.dropna(subset="accuracy")
    figure, [[axis]] = create_figure(SINGLE_COLUMN, 0.9 + 0.3 * len(rows))
    y = np.arange(len(rows))
    null_style = SeriesStyle(color=GREY, marker="s")
    series = (
        ("True labels", ["accuracy", "low", "high"], get_series_style(0), -0.14),
        ("Shuffled labels", ["shuffled", "shuffled_low", "shuffled_high"], null_style, 0.14),
    )
    for label, columns, style, offset in series:
        estimate, low, high = rows[columns].to_numpy().T
        axis.hlines(y + offset, low, high, color=style["color"])
        axis.plot(estimate, y + offset, linestyle="", label=label, **style)
    axis.set_yticks(y, rows["features"])
    axis.set(xlabel="Accuracy", ylim=(len(rows) - 0.5, -0.5))
    add_shared_legend(figure)
    caption = (
        "Cross-validated accuracy with its patient-bootstrap 95% CI, and the mean and central 95% "
        "of the accuracies with labels shuffled between patients."
    )
    return Plot("multinomial", "Predicting the stage", caption, figure, rows)
