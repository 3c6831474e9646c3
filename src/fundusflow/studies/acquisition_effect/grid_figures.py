"""Grids of panels: confusion matrices, reliability diagrams and the train × test matrix."""

import math
import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fundusflow.core.tables import ALL_LEVELS
from fundusflow.report.figures import (
    DOUBLE_COLUMN,
    GREY,
    Plot,
    add_panel_letters,
    add_shared_legend,
    create_figure,
    create_panels,
)
from fundusflow.report.panels import (
    abbreviate_class_names,
    draw_confusion_matrix,
    draw_heatmap,
    get_tick_rotation,
)
from fundusflow.report.rendering import get_palette
from fundusflow.studies.acquisition_effect.design import AnalysisDesign
from fundusflow.studies.acquisition_effect.formatting import format_level
from fundusflow.studies.base import ResultTables

MAX_COLUMN_COUNT = 4
MIN_BIN_IMAGE_COUNT = 5
# The legend label, the index into the palette and the marker of each plotted scaling.
SCALING_STYLES = {"none": ("As trained", 1, "s"), "by_level": ("Scaled for each level", 0, "o")}


def build_grid_figures(results: ResultTables, design: AnalysisDesign) -> list[Plot]:
    """Build the train × test matrix, if any, and each task's reliability and confusion grids."""
    plots = [_plot_transfer_matrices(results["transfer"], design)] if "transfer" in results else []
    reliability, confusion = results["reliability"], results["confusion"]
    for task_index, (task, task_design) in enumerate(design.tasks.items()):
        bins, cells = reliability[reliability["task"] == task], confusion[confusion["task"] == task]
        plots.append(_plot_reliability(bins, task, supplementary=task_index > 0))
        plots.append(_plot_confusion_matrices(cells, task, task_design.classes))
    return plots


def _create_level_grid(table: pd.DataFrame) -> tuple[Figure, list[tuple[Axes, pd.DataFrame]]]:
    """Create one panel per model and level, and return each with its rows of `table`.

    A model's panels take one or more rows of the grid.
    """
    groups = table.groupby(["model", "level"], sort=False)
    models, levels = list(table["model"].unique()), list(table["level"].unique())
    rows_per_model = math.ceil(len(levels) / MAX_COLUMN_COUNT)
    row_count, column_count = len(models) * rows_per_model, math.ceil(len(levels) / rows_per_model)
    height = 0.9 + row_count * (5.9 / max(column_count, 3.4) + 0.15)
    figure, axes = create_figure(DOUBLE_COLUMN, height, row_count, column_count)
    panels = []
    for model, model_axes in zip(models, axes.reshape(len(models), -1), strict=True):
        for axis, level in zip(model_axes, levels, strict=False):
            axis.set_title(textwrap.fill(format_level(level), 20), weight="normal")
            panels.append((axis, groups.get_group((model, level))))
        top_axes = model_axes[:column_count]
        offset_points = 17 + 10 * max(axis.get_title("left").count("\n") for axis in top_axes)
        model_label = model_axes[0].annotate(
            model,
            (0, 1),
            (0, offset_points),
            "axes fraction",
            "offset points",
            weight="bold",
            size=8,
        )
        model_label.set_in_layout(False)
        for axis in top_axes:  # a blank line reserves space for the model's label
            axis.set_title(f"\n{axis.get_title('left')}", weight="normal")
        for unused_axis in model_axes[len(levels) :]:
            unused_axis.remove()
    return figure, panels


def _plot_reliability(bins: pd.DataFrame, task: str, *, supplementary: bool) -> Plot:
    figure, panels = _create_level_grid(bins)
    for axis, rows in panels:
        axis.plot([0, 1], [0, 1], color=GREY, linewidth=0.6, linestyle="--")
        for scaling, (label, color_index, marker) in SCALING_STYLES.items():
            points = rows[(rows["scaling"] == scaling) & (rows["count"] >= MIN_BIN_IMAGE_COUNT)]
            if points.empty:
                continue
            x, y, color = points["confidence"], points["accuracy"], get_palette()[color_index]
            sizes = 4 + 45 * points["count"] / points["count"].sum()
            axis.plot(x, y, color=color, linewidth=0.7)
            axis.scatter(
                x, y, sizes, linewidths=0, zorder=3, label=label, color=color, marker=marker
            )
        axis.set(xlim=(0, 1.04), ylim=(-0.02, 1.04), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
        subplot_spec = axis.get_subplotspec()
        assert subplot_spec is not None
        axis.set_xlabel("Confidence" if subplot_spec.is_last_row() else "")
        axis.set_ylabel("Accuracy" if subplot_spec.is_first_col() else "")
    add_shared_legend(figure)
    caption = (
        "Test images in ten equal-width bins of the top probability. A larger marker holds more "
        f"images, and bins with under {MIN_BIN_IMAGE_COUNT} are omitted. Points below the diagonal "
        "are overconfident. Temperatures were fitted on validation patients."
    )
    title = f"Reliability before and after temperature scaling: {task}"
    return Plot(f"reliability_{task}", title, caption, figure, bins, supplementary)


def _plot_confusion_matrices(cells: pd.DataFrame, task: str, classes: list[str]) -> Plot:
    tick_labels, abbreviation_note = abbreviate_class_names(classes)
    figure, panels = _create_level_grid(cells)
    for axis, rows in panels:
        counts = rows["images"].to_numpy().reshape(len(classes), -1)
        draw_confusion_matrix(axis, counts, classes, tick_labels, outer_labels_only=True)
    caption = (
        "Test images, as means over seeds. The shade is the fraction of the true grade."
        f"{abbreviation_note}"
    )
    title = f"Confusion matrices: {task}"
    return Plot(f"confusion_{task}", title, caption, figure, cells, supplementary=True)


def _plot_transfer_matrices(cells: pd.DataFrame, design: AnalysisDesign) -> Plot:
    groups, levels = cells.groupby(["task", "arm"], sort=False), design.levels
    figure, axes = create_panels(len(groups), 1.3 + 0.25 * len(levels), 3 if len(levels) < 6 else 2)
    color_limits = (min(cells["estimate"].min(), 90), 100)
    for axis, ((task, arm), rows) in zip(axes, groups, strict=True):
        observed_levels = set(rows["train_level"])
        train_levels = [level for level in [*levels, ALL_LEVELS] if level in observed_levels]
        matrix = rows.pivot(index="train_level", columns="test_level", values="estimate")
        accuracies = matrix.reindex(index=train_levels, columns=levels).to_numpy()
        draw_heatmap(axis, accuracies, np.vectorize("{:.1f}".format)(accuracies), color_limits)
        axis.set_xticks(range(len(levels)), levels, **get_tick_rotation(levels, 27))
        axis.set_yticks(range(len(train_levels)), map(format_level, train_levels))
        axis.set(title=textwrap.fill(f"{arm}, {task}", 26), xlabel="Tested on", ylabel="Trained on")
    add_panel_letters(figure)
    title = f"Accuracy by the {design.factor} of training and of testing"
    return Plot("transfer", title, "Percent of test images, as means over seeds.", figure, cells)
