"""The list of the study's figures, and its plots of estimates with confidence intervals."""

import textwrap

import pandas as pd
from matplotlib.ticker import (
    LogLocator,
    MaxNLocator,
    NullLocator,
    ScalarFormatter,
    StrMethodFormatter,
)

from fundusflow.config.studies.acquisition_effect import EffectConfig
from fundusflow.phases.figures import build_phase_figures
from fundusflow.report.figures import (
    DOUBLE_COLUMN,
    GREY,
    Plot,
    add_panel_letters,
    add_shared_legend,
    create_figure,
    create_panels,
    get_series_style,
)
from fundusflow.report.formatting import format_interval
from fundusflow.report.panels import ForestLayout
from fundusflow.report.shared_figures import (
    build_flow_figure,
    build_loss_figure,
    build_subgroup_figures,
)
from fundusflow.studies.acquisition_effect.design import AnalysisDesign
from fundusflow.studies.acquisition_effect.formatting import (
    RESPONSE_LABELS,
    VERDICT_LABELS,
    format_confidence_level,
    format_factor_heading,
    load_results,
)
from fundusflow.studies.acquisition_effect.grid_figures import build_grid_figures
from fundusflow.studies.acquisition_effect.saliency_report import build_saliency_figures
from fundusflow.studies.base import ResultTables, StudyInputs

MAX_LINEAR_SHIFT = 30  # in standard deviations; a larger shift makes the axis logarithmic
PLOTTED_FEATURE_COUNT = 12
VERDICT_COLUMN_X = 0.47  # in axes coordinates


def build_figures(inputs: StudyInputs, config: EffectConfig) -> list[Plot]:
    """Build all of the study's figures, in the order of the report."""
    results, design = load_results(inputs)
    plots = [
        build_flow_figure(inputs.tables["flow"]),
        *_build_estimate_figures(results, design),
        *build_grid_figures(results, design),
        *build_subgroup_figures(inputs.tables["subgroups"]),
        *build_saliency_figures(inputs.paths["saliency"]),
        build_loss_figure(inputs.tables["history"]),
    ]
    if calibration_directory := inputs.find_path("calibration"):
        plots += build_phase_figures(calibration_directory)
    return plots


def _build_estimate_figures(results: ResultTables, design: AnalysisDesign) -> list[Plot]:
    models = list(results["verdict"]["model"].unique())  # a model's index gives its colour
    plots = [_plot_accuracy(results["accuracy"].query("not adjusted"), models, design)]
    for task, pairs in results["differences"].query("adjusted").groupby("task", sort=False):
        plots.append(_plot_differences(pairs, str(task), models, design))
    if "glmm_odds" in results and results["glmm_odds"]["selected"].any():
        plots.append(_plot_odds_ratios(results["glmm_odds"].query("selected"), models))
    if "features" in results and results["features"]["shift"].notna().any():
        plots.append(_plot_feature_shifts(results["features"], design))
    return plots


def _plot_accuracy(accuracy: pd.DataFrame, models: list[str], design: AnalysisDesign) -> Plot:
    levels, tasks = design.levels, accuracy.groupby("task", sort=False)
    line_style = "-" if design.is_by_phase else ""  # only phases are ordered
    tick_labels = [textwrap.fill(level, 16) for level in levels]
    figure, axes = create_panels(len(tasks), 2.3, max_columns=2)
    for axis, (task, task_rows) in zip(axes, tasks, strict=True):
        for model, rows in task_rows.groupby("model", sort=False):
            model_index = models.index(str(model))
            x = rows["level"].map(levels.index) + 0.4 * ((model_index + 0.5) / len(models) - 0.5)
            style = get_series_style(model_index)
            axis.vlines(x, rows["low"], rows["high"], color=style["color"], linewidth=0.9)
            axis.plot(
                x, rows["accuracy"], linestyle=line_style, linewidth=0.7, label=model, **style
            )
        if len(levels) > 4:
            axis.set_xticks(range(len(levels)), tick_labels, rotation=35, ha="right")
        else:
            axis.set_xticks(range(len(levels)), tick_labels)
        axis.set(title=task, xlabel=format_factor_heading(design), ylabel="Accuracy, %")
        axis.set_xlim(-0.5, len(levels) - 0.5)
        axis.grid(axis="y")
    add_panel_letters(figure)
    has_long_names = max(map(len, models)) > 24
    add_shared_legend(figure, (1 if has_long_names else 2) if len(tasks) == 1 else 3)
    caption = "Test patients. Bars are 95% patient-bootstrap confidence intervals."
    return Plot("accuracy", f"Accuracy by {design.factor}", caption, figure, accuracy)


def _plot_differences(
    pairs: pd.DataFrame, task: str, models: list[str], design: AnalysisDesign
) -> Plot:
    contrasts = pairs["first"] + " − " + pairs["second"]
    rows = pairs.assign(heading=pairs["model"], label=contrasts, series=pairs["model"])
    layout = ForestLayout(rows, models)
    confidence_level = format_confidence_level(pairs["family_level"].iloc[0])
    figure, [[axis, text_axis]] = create_figure(
        DOUBLE_COLUMN, layout.height, columns=2, width_ratios=[3, 2.5]
    )
    axis.axvspan(-design.margin, design.margin, color="#ECECEC", linewidth=0, zorder=0)
    axis.axvline(0, color=GREY, linewidth=0.6)
    layout.draw_estimates(axis, rows, "difference", "family_low", "family_high")
    axis.set_xlabel("Difference in adjusted accuracy, points")
    text_axis.set(xlim=(0, 1), ylim=axis.get_ylim())
    text_axis.set_axis_off()
    for x, heading in ((0, f"Points ({confidence_level} CI)"), (VERDICT_COLUMN_X, "Verdict")):
        text_axis.text(x, 0, heading, size=7, weight="bold", va="center")
    for y, row in zip(layout.get_y_positions(rows), rows.itertuples(), strict=True):
        color = get_series_style(models.index(row.model))["color"]
        axis.hlines(y, row.equivalence_low, row.equivalence_high, color=color, linewidth=2.2)
        estimate = format_interval(row.difference, row.family_low, row.family_high)
        verdict_label = VERDICT_LABELS[row.verdict].replace(" the", "")
        for x, text in ((0, estimate), (VERDICT_COLUMN_X, verdict_label)):
            text_axis.text(x, y, text, size=7, va="center")
    caption = (
        f"Levels differ if the thin bar (the Bonferroni {confidence_level} CI) excludes zero. They "
        "are equivalent if the thick bar (the 90% CI) lies inside the band of "
        f"±{design.margin:g} points."
    )
    return Plot(f"differences_{task}", f"Differences in accuracy: {task}", caption, figure, pairs)


def _plot_odds_ratios(odds_ratios: pd.DataFrame, models: list[str]) -> Plot:
    rows = odds_ratios.assign(
        heading=odds_ratios["task"],
        label=odds_ratios["first"] + " / " + odds_ratios["second"],
        series=odds_ratios["model"],
    )
    layout = ForestLayout(rows, models)
    figure, [axes] = create_figure(
        DOUBLE_COLUMN, layout.height + 0.3, columns=2, sharex=True, sharey=True
    )
    range_ratio = odds_ratios["high"].max() / odds_ratios["low"].min()
    for axis, (response, label) in zip(axes, RESPONSE_LABELS.items(), strict=True):
        axis.axvline(1, color=GREY, linewidth=0.6)
        layout.draw_estimates(axis, rows[rows["response"] == response], "odds_ratio")
        axis.set(title=label.capitalize(), xlabel="Odds ratio", xscale="log")
        log_locator = LogLocator(subs=(1,) if range_ratio > 100 else (1, 2, 5))
        axis.xaxis.set_major_locator(log_locator if range_ratio > 6 else MaxNLocator(5))
        axis.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.xaxis.set_minor_locator(NullLocator())
    add_panel_letters(figure)
    add_shared_legend(figure, 3)
    caption = (
        "From the beta mixed models, which describe confidence. Bars are Bonferroni confidence "
        "intervals."
    )
    title = "Odds ratios (as published)"
    return Plot("glmm_odds_ratios", title, caption, figure, odds_ratios, supplementary=True)


def _plot_feature_shifts(features: pd.DataFrame, design: AnalysisDesign) -> Plot:
    reference_level = features["level"].iloc[0]
    shifts = features[features["level"] != reference_level].dropna(subset="shift")
    feature_keys = [shifts["table"], shifts["feature"]]
    max_shifts = shifts["shift"].abs().groupby(feature_keys).transform("max")
    shifts = shifts[max_shifts.rank(method="dense", ascending=False) <= PLOTTED_FEATURE_COUNT]
    shifts = shifts.loc[max_shifts[shifts.index].sort_values(ascending=False, kind="stable").index]
    rows = shifts.assign(heading=shifts["table"], label=shifts["feature"], series=shifts["level"])
    layout = ForestLayout(rows, [level for level in design.levels if level != reference_level])
    figure, [[axis]] = create_figure(DOUBLE_COLUMN, layout.height)
    axis.axvline(0, color=GREY, linewidth=0.6)
    layout.draw_estimates(axis, rows, "shift")
    label = f"Shift from {reference_level}, in its standard deviations"
    if max_shifts.max() > MAX_LINEAR_SHIFT:  # one heavy-tailed feature would compress the others
        axis.set_xscale("symlog", linthresh=1)
        axis.xaxis.set_major_formatter(ScalarFormatter())
        label += " (logarithmic beyond ±1)"
    axis.set_xlabel(label)
    add_shared_legend(figure)
    title = f"The features that change most with {design.factor}"
    caption = (
        "Bars are 95% patient-bootstrap confidence intervals, which are not adjusted for the "
        "selection of features."
    )
    return Plot("features", title, caption, figure, shifts, supplementary=True)
