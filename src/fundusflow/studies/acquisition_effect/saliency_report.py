"""The table, text and figures about the Grad-CAM maps and their spread at each level.

Each of `saliency_directories` is one arm's `saliency/<arm>`, as `map_saliency` writes it.
"""

from pathlib import Path
from textwrap import fill
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable

from fundusflow.config.studies.acquisition_effect import PHASE_FACTOR
from fundusflow.core.records import read_record
from fundusflow.core.tables import read_table
from fundusflow.report.figures import (
    DOUBLE_COLUMN,
    GREY,
    REDACTION_NOTE,
    SINGLE_COLUMN,
    Plot,
    create_figure,
    get_series_style,
)
from fundusflow.report.formatting import format_interval, format_intervals, format_list
from fundusflow.report.panels import ATTENTION_COLORMAP, overlay_attention
from fundusflow.report.rendering import sort_class_indices
from fundusflow.report.tables import ReportText, Table
from fundusflow.stats.attention import on_retina
from fundusflow.studies.acquisition_effect.design import SALIENCY_SUMMARY_FILE, SaliencySummary

MAX_PANEL_INCHES = 1.6


class ArmSaliency(NamedTuple):
    """The saliency results of an arm that has maps."""

    directory: Path
    summary: SaliencySummary
    spreads: pd.DataFrame  # one row per level


def build_saliency_tables(saliency_directories: list[Path]) -> list[Table]:
    """Build the table of spread by arm and level, unless no arm has maps."""
    arms = _read_mapped_arms(saliency_directories)
    if not arms:
        return []
    arm_tables = [arm.spreads.assign(arm=arm.summary.arm, task=arm.summary.task) for arm in arms]
    spreads = pd.concat(arm_tables, ignore_index=True)[["arm", "task", *arms[0].spreads]]
    factor, reference_level = arms[0].summary.factor, arms[0].summary.levels[0]
    differences = pd.Series(_format_differences(spreads))
    display = pd.DataFrame(
        {
            "Arm": spreads["arm"],
            "Level": spreads["level"],
            "Images": spreads["images"],
            "Spread, % (95% CI)": format_intervals(spreads, "spread"),
            f"Minus {reference_level}, points (95% CI)": differences.where(
                spreads["level"] != reference_level, ""
            ),
        }
    )
    note = (
        "Spread is the smallest fraction of the retina that holds half of the Grad-CAM map; "
        "uniform attention gives 50%. Means are adjusted for grade. Confidence intervals are from "
        "a patient bootstrap, and those of the differences are Bonferroni-adjusted."
    )
    if empty_map_count := spreads["empty_maps"].sum():
        note += f" Maps that were empty on the retina are excluded ({empty_map_count})."
    title = f"Spread of attention by {factor}"
    return [Table("attention_spread", title, spreads, display, note, block_column="Arm")]


def build_saliency_text(saliency_directories: list[Path]) -> ReportText:
    """Build one finding per arm that has maps, one warning per other arm, and the methods."""
    text = ReportText()
    for summary in map(_read_summary, saliency_directories):
        if summary.failure_reason:
            text.warnings.append(f"{summary.arm} has no attention maps: {summary.failure_reason}.")
    arms = _read_mapped_arms(saliency_directories)
    if not arms:
        return text
    text.findings += [_describe_spread(arm.spreads, arm.summary) for arm in arms]
    summary = arms[0].summary  # the arms share their sample of images
    text.methods.append(
        f"Grad-CAM of the predicted class was computed for up to {summary.max_images_per_level} "
        f"test images of each {summary.factor}, sampled evenly over the grades of "
        f"'{summary.task}', each under the seed-{summary.seed} model that had not been trained on "
        "its patient. The feature maps were "
        f"{format_list(_describe_feature_map(arm.summary) for arm in arms)}."
    )
    if not summary.has_pooled_model:
        text.warnings.append(
            f"Each {summary.factor} has its own model, so a difference in attention may come from "
            "the models and not from the images."
        )
    return text


def build_saliency_figures(saliency_directories: list[Path]) -> list[Plot]:
    """Build a grid of examples for each arm that has maps, and one plot of their spread."""
    arms = _read_mapped_arms(saliency_directories)
    return [*map(_plot_examples, arms), _plot_spread(arms)] if arms else []


def _read_summary(saliency_directory: Path) -> SaliencySummary:
    return read_record(SaliencySummary, saliency_directory / SALIENCY_SUMMARY_FILE)


def _read_mapped_arms(saliency_directories: list[Path]) -> list[ArmSaliency]:
    return [
        ArmSaliency(directory, summary, read_table(directory / "spread.parquet"))
        for directory in saliency_directories
        if not (summary := _read_summary(directory)).failure_reason
    ]


def _format_differences(spreads: pd.DataFrame) -> list[str]:
    return format_intervals(spreads, "difference", "difference_low", "difference_high")


def _describe_feature_map(summary: SaliencySummary) -> str:
    text = f"{summary.grid_size} × {summary.grid_size} for {summary.arm}"
    if summary.is_hirescam:
        text += " (third stage, gradients not averaged, as in HiResCAM)"
    return text


def _describe_spread(spreads: pd.DataFrame, summary: SaliencySummary) -> str:
    """Compare the first level with the last phase, or with every other level of another factor."""
    arm, reference_level = summary.arm, spreads["level"].iloc[0]
    is_by_phase = summary.factor == PHASE_FACTOR
    comparisons = spreads.iloc[1:].tail(1) if is_by_phase else spreads.iloc[1:]
    comparisons = comparisons.dropna(subset="difference_low")
    if comparisons.empty:
        return f"{arm}: too few patients have a map to compare the spread of attention."
    if is_by_phase:
        row = comparisons.iloc[0]
        low, high = row["difference_low"], row["difference_high"]
        if low > 0:
            outcome, relation = "more spread out", "supports"
        elif high < 0:
            outcome, relation = "less spread out", "contradicts"
        else:
            outcome, relation = "not significantly more or less spread out", "does not confirm"
        return (
            f"{arm}: attention is {outcome} in {row['level']} frames than in {reference_level} "
            f"frames, a difference of {format_interval(row['difference'], low, high)} points of "
            f"the retina's area. This {relation} the published claim that attention spreads in "
            "later phases."
        )
    significant_rows = comparisons.query("difference_low > 0 or difference_high < 0")
    if significant_rows.empty:
        return (
            f"{arm}: at no level does the spread of attention differ significantly from that at "
            f"{reference_level}."
        )
    differences = zip(significant_rows["level"], _format_differences(significant_rows), strict=True)
    clauses = "; ".join(f"{level} by {difference}" for level, difference in differences)
    return (
        f"{arm}: the spread of attention differs from that at {reference_level}, in points of the "
        f"retina's area: {clauses}."
    )


def _plot_examples(arm: ArmSaliency) -> Plot:
    summary, images = arm.summary, read_table(arm.directory / "images.parquet")
    examples = images[images["example"]]
    maps = np.load(arm.directory / "maps.npy")[images["example"]]
    squares = np.load(arm.directory / "examples.npy")
    levels, classes = summary.levels, summary.classes
    grades = sort_class_indices(sorted(set(images["truth"])), classes)
    panel_inches = min(MAX_PANEL_INCHES, (DOUBLE_COLUMN - 0.9) / len(grades))
    width, height = 0.9 + panel_inches * len(grades), 0.5 + (panel_inches + 0.15) * len(levels)
    figure, axes = create_figure(width, height, len(levels), len(grades))
    for row, coarse_map, pixels in zip(examples.itertuples(), maps, squares, strict=True):
        axis = axes[levels.index(row.level), grades.index(row.truth)]
        overlay = overlay_attention(pixels, on_retina(coarse_map, pixels))
        axis.imshow(overlay, interpolation="antialiased")
        label = f"Probability {row.probability:.2f}"
        if row.predicted != row.truth:
            label = f"Graded {classes[row.predicted]}. {label}"
        axis.set_xlabel(fill(label, 30), size=6, labelpad=2)
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[], frame_on=False, box_aspect=1)
        if not axis.images:
            axis.text(0.5, 0.5, "no image", ha="center", va="center", color=GREY)
    for axis, grade in zip(axes[0], grades, strict=True):
        axis.set_title(fill(classes[grade], 18), loc="center")
    for axis, level in zip(axes[:, 0], levels, strict=True):
        axis.set_ylabel(fill(level, 18), weight="bold")
    color_scale = ScalarMappable(cmap=ATTENTION_COLORMAP)
    figure.colorbar(
        color_scale, ax=axes, shrink=0.5, pad=0.015, ticks=[0, 1], label="Relative attention"
    )
    caption = (
        "Grad-CAM of the predicted class on test images, each map scaled to its own peak; under it "
        f"is that class's probability. Each panel is typical of its grade and {summary.factor}: "
        "the image with the median spread of attention among the sampled images graded correctly, "
        f"or among all of them where none was. {REDACTION_NOTE}"
    )
    title = f"Grad-CAM of {summary.arm}, by grade and {summary.factor}"
    return Plot(f"grad_cam_{summary.arm}", title, caption, figure, examples.drop(columns="example"))


def _plot_spread(arms: list[ArmSaliency]) -> Plot:
    figure, [[axis]] = create_figure(SINGLE_COLUMN, 2.6)
    levels, arm_tables = arms[0].spreads["level"], []
    for arm_index, (_, summary, spreads) in enumerate(arms):
        style = get_series_style(arm_index)
        x = np.arange(len(spreads)) + 0.1 * (arm_index - (len(arms) - 1) / 2)
        axis.vlines(x, spreads["low"], spreads["high"], color=style["color"])
        axis.plot(x, spreads["spread"], linestyle="", label=summary.arm, **style)
        arm_tables.append(spreads[["level", "spread", "low", "high"]].assign(arm=summary.arm))
    axis.set_xticks(range(len(levels)), levels, rotation=90 if len(levels) > 4 else 0)
    axis.set(ylabel="Retina holding half\nof the attention (%)", xlim=(-0.5, len(levels) - 0.5))
    axis.set_ylim(bottom=0)
    figure.legend(loc="outside lower center", ncols=2)
    caption = (
        "Means adjusted for grade, with 95% patient-bootstrap confidence intervals. Uniform "
        "attention would give 50%."
    )
    title = f"Spread of attention by {arms[0].summary.factor}"
    return Plot("attention_spread", title, caption, figure, pd.concat(arm_tables))
