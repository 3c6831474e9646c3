"""Figures that do not depend on a study's kind: the flow diagram, loss curves and subgroups."""

import textwrap
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from fundusflow.report.figures import (
    COLUMN_AND_A_HALF,
    DOUBLE_COLUMN,
    GREY,
    SINGLE_COLUMN,
    Plot,
    add_panel_letters,
    add_shared_legend,
    create_figure,
    create_panels,
    get_series_style,
)
from fundusflow.report.formatting import format_count, format_list
from fundusflow.report.panels import ForestLayout
from fundusflow.report.rendering import get_palette
from fundusflow.report.shared_tables import METRIC_NAMES

# The flow diagram's geometry, in inches.
FLOW_WIDTH, BOX_WIDTH = COLUMN_AND_A_HALF, 2.45
LINE_HEIGHT, BOX_PADDING, BOX_GAP = 0.145, 0.07, 0.1
MAX_TITLE_LINE_LENGTH = 36
COUNT_COLUMNS = ("patients", "eyes", "images")
LOSS_LABELS = {"train_loss": "Training", "validation_loss": "Validation"}


class _FlowBox(NamedTuple):
    title: str
    counts: np.ndarray  # one per count column
    is_exclusion: bool = False

    @property
    def title_lines(self) -> list[str]:
        return textwrap.wrap(self.title, MAX_TITLE_LINE_LENGTH)

    @property
    def height(self) -> float:
        return 2 * BOX_PADDING + LINE_HEIGHT * (len(self.title_lines) + 1)


def build_flow_figure(flow: pd.DataFrame, *, has_patient_ids: bool = True) -> Plot:
    """Draw a FLOW table from top to bottom, with each exclusion to the side.

    Without patient IDs, only images are counted.
    """
    count_columns = COUNT_COLUMNS if has_patient_ids else COUNT_COLUMNS[-1:]
    boxes = _list_flow_boxes(flow, count_columns)
    height = sum(box.height for box in boxes) + BOX_GAP * (len(boxes) + 3)
    width = FLOW_WIDTH if any(box.is_exclusion for box in boxes) else SINGLE_COLUMN
    figure, ((axis,),) = create_figure(width, height)
    margin = 0.1 if width == FLOW_WIDTH else (width - BOX_WIDTH) / 2
    axis.set(xlim=(-margin, width - margin), ylim=(height, 0))
    axis.set_axis_off()
    centre_x, top, previous_bottom = BOX_WIDTH / 2, BOX_GAP, None
    for box in boxes:
        left = FLOW_WIDTH - BOX_WIDTH - 0.25 if box.is_exclusion else 0
        if box.is_exclusion:
            _draw_arrow(axis, (centre_x, top + box.height / 2), (left, top + box.height / 2))
        else:
            if previous_bottom is not None:
                top += BOX_GAP
                _draw_arrow(axis, (centre_x, previous_bottom), (centre_x, top))
            previous_bottom = top + box.height
        _draw_flow_box(axis, box, left, top, count_columns)
        top += box.height + BOX_GAP
    caption = "A patient or an eye counts as excluded at the step that removes its last image."
    title = f"Flow of {format_list(count_columns)}"
    return Plot("flow", title, caption if has_patient_ids else "", figure, flow)


def _list_flow_boxes(flow: pd.DataFrame, count_columns: tuple[str, ...]) -> list[_FlowBox]:
    counts = flow[list(count_columns)].to_numpy(int)
    boxes = [_FlowBox(str(flow["step"].iloc[0]), counts[0])]
    for index, step in enumerate(flow["step"].iloc[1:], 1):
        if flow["removed"].iloc[index]:
            removed_counts = counts[index - 1] - counts[index]
            boxes.append(_FlowBox(f"Excluded: {step}", removed_counts, is_exclusion=True))
        else:
            boxes.append(_FlowBox(str(step), counts[index]))
    if boxes[-1].is_exclusion or len(boxes) == 1:
        boxes.append(_FlowBox("Included", counts[-1]))
    return boxes


def _draw_flow_box(
    axis: Axes, box: _FlowBox, left: float, top: float, count_columns: tuple[str, ...]
) -> None:
    edge_colour = GREY if box.is_exclusion else get_palette()[0]
    face_colour = "white" if box.is_exclusion else (edge_colour, 0.08)
    axis.bar(
        left,
        box.height,
        BOX_WIDTH,
        top,
        align="edge",
        color=face_colour,
        edgecolor=edge_colour,
        linewidth=0.8,
    )
    counts_line = ", ".join(
        format_count(int(count), column.removesuffix("s"))
        for count, column in zip(box.counts, count_columns, strict=True)
    )
    for line_index, line in enumerate([*box.title_lines, counts_line]):
        weight, size = ("bold", 7.5) if line_index < len(box.title_lines) else ("normal", 7)
        y = top + BOX_PADDING + LINE_HEIGHT * (line_index + 0.5)
        axis.text(left + BOX_WIDTH / 2, y, line, ha="center", va="center", weight=weight, size=size)


def _draw_arrow(axis: Axes, start: tuple[float, float], end: tuple[float, float]) -> None:
    arrow_style = {"arrowstyle": "-|>", "color": "black", "lw": 0.7, "shrinkA": 0, "shrinkB": 0}
    axis.annotate("", end, start, arrowprops=arrow_style)


def build_loss_figure(history: pd.DataFrame) -> Plot:
    """Draw a study's training history, with one panel per task and arm, and one line per model."""
    panels = history.groupby(["task", "arm"], sort=False)
    figure, axes = create_panels(len(panels), 1.9)
    for axis, ((task, arm), rows) in zip(axes, panels, strict=True):
        models = rows.groupby(["trained_on", "fold", "seed"])
        opacity = max(0.25, len(models) ** -0.3)
        for (column, label), colour in zip(LOSS_LABELS.items(), get_palette(), strict=False):
            if column not in rows:
                continue
            for _, model_history in models:
                axis.plot(
                    model_history["epoch"],
                    model_history[column],
                    color=colour,
                    lw=0.7,
                    alpha=opacity,
                )
            axis.plot([], [], color=colour, label=label)
            selected_epochs = rows[rows["kept"]]
            axis.plot(
                selected_epochs["epoch"], selected_epochs[column], "o", color=colour, markersize=2.5
            )
        panel_name = f"{arm}, {task}" if history["task"].nunique() > 1 else str(arm)
        title = textwrap.fill(panel_name, 22, break_on_hyphens=False)
        axis.set(title=title, xlabel="Epoch", ylabel="Loss", ylim=(0, None))
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    add_panel_letters(figure)
    add_shared_legend(figure)
    caption = "One line per fold and seed. Dots mark the selected epoch."
    return Plot("loss_curves", "Loss during training", caption, figure, history, supplementary=True)


def build_subgroup_figures(
    metrics: pd.DataFrame, metric_names: tuple[str, ...] = ("accuracy", "auc")
) -> list[Plot]:
    """Draw one forest plot per task of a study's subgroup metrics, with one panel per metric."""
    tasks = metrics[metrics["metric"].isin(metric_names)].groupby("task", sort=False)
    return [
        _build_subgroup_forest(rows, metric_names, str(task) if len(tasks) > 1 else None)
        for task, rows in tasks
    ]


def _build_subgroup_forest(
    metrics: pd.DataFrame, metric_names: tuple[str, ...], task: str | None
) -> Plot:
    """Draw one task's forest plot. `task` is None if the study has no other."""
    labels = [
        f"{textwrap.fill(group, 30)} ({patient_count:,})"
        for group, patient_count in zip(metrics["group"], metrics["patients"], strict=True)
    ]
    table = metrics.assign(heading=metrics["column"], label=labels, series=metrics["arm"])
    table.loc[table["metric"] != "auc", ["estimate", "low", "high"]] *= 100
    layout = ForestLayout(table)
    figure, [axes] = create_figure(
        DOUBLE_COLUMN, layout.height, columns=len(metric_names), sharey=True
    )
    for axis, metric in zip(axes, metric_names, strict=True):
        points = table[table["metric"] == metric]
        for arm, overall_estimate in points.loc[points["column"] == "", ["arm", "estimate"]].values:
            colour = get_series_style(layout.series.index(arm))["color"]
            axis.axvline(overall_estimate, color=colour, linewidth=0.5, linestyle=":")
        layout.draw_estimates(axis, points, "estimate")
        axis.set_xlabel(METRIC_NAMES[metric])
    add_shared_legend(figure)
    caption = (
        "Test patients, counted in brackets. Bars are 95% patient-bootstrap confidence intervals, "
        "and dotted lines mark each model's overall result."
    )
    name, title = "subgroups", "Performance by subgroup"
    if task is not None:
        name, title = f"{name}_{task}", f"{title}: {task}"
    return Plot(name, title, caption, figure, metrics)
