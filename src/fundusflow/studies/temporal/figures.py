"""The temporal study's figures."""

import math
import textwrap
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fundusflow.config.studies.temporal import TemporalConfig
from fundusflow.config.training import SEQUENCE_ARCHITECTURES
from fundusflow.phases.figures import build_phase_figures
from fundusflow.report.figures import (
    DOUBLE_COLUMN,
    GREY,
    REDACTION_NOTE,
    Plot,
    add_panel_letters,
    add_shared_legend,
    create_figure,
    create_panels,
)
from fundusflow.report.formatting import format_intervals, format_number
from fundusflow.report.panels import ForestLayout
from fundusflow.report.rendering import get_display_order, get_palette
from fundusflow.report.shared_figures import (
    build_flow_figure,
    build_loss_figure,
    build_subgroup_figures,
)
from fundusflow.studies.base import StudyInputs
from fundusflow.studies.temporal.arms import (
    ARM_TITLES,
    BASELINE_ARM,
    SCOPE_COLUMNS,
    select_macro_auc,
    select_scope,
)
from fundusflow.studies.temporal.text import CHANCE_AUC, format_scope

SERIES_BY_BACKBONE = {
    "frozen": "Frozen backbone",
    "tuned": "Fine-tuned backbone",
    "none": "No images",
}
DIFFERENCE_SERIES = "Difference"
MAIN_ARMS = (BASELINE_ARM, "frame_frozen", "gru_frozen", "frame_finetuned", "gru_joint")

# A filmstrip's geometry. The unit is one column, which holds one frame.
MIN_FILMSTRIP_COLUMNS = 6
FRAME_WIDTH = 0.96
FOOTER_HEIGHT = 0.36  # below each frame, for its influence bar and its time
MAX_TIME_LABELS = 18  # per row


class _ForestPanel(NamedTuple):
    rows: pd.DataFrame
    title: str
    x_label: str
    null_value: float


def build_figures(inputs: StudyInputs, config: TemporalConfig) -> list[Plot]:
    """Return the study's figures."""
    results, plots = inputs.tables, []
    for scope, metrics in results["metrics"].groupby(SCOPE_COLUMNS, sort=False):
        task, split, _ = scope
        suffix = f"{task}_external" if split == "external" else str(task)
        scope_name = format_scope(*scope)
        differences = select_scope(results["differences"], scope)
        plots.append(_build_arms_figure(metrics, differences, suffix, scope_name))
        if len(curves := select_scope(results["roc"], scope)):
            plots.append(_build_roc_figure(_select_main_arms(curves), metrics, suffix, scope_name))
    for task, filmstrips in results["filmstrips"].groupby("task", sort=False):
        plots.append(_build_filmstrip_figure(filmstrips, str(task)))
    return [
        *plots,
        *build_subgroup_figures(_apply_arm_titles(_select_main_arms(results["subgroups"]))),
        build_loss_figure(_apply_arm_titles(results["history"])),
        build_flow_figure(results["flow"]),
        *build_phase_figures(inputs.get_path("calibration")),
    ]


def _select_main_arms(rows: pd.DataFrame) -> pd.DataFrame:
    """Keep at most five arms, for legibility: MAIN_ARMS, if two of those that use pixels ran."""
    arms = list(rows["arm"].unique())
    has_main_arms = len(set(arms) & set(MAIN_ARMS) - {BASELINE_ARM}) > 1
    return rows[rows["arm"].isin(MAIN_ARMS if has_main_arms else arms[: len(MAIN_ARMS)])]


def _apply_arm_titles(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(arm=[ARM_TITLES[arm] for arm in rows["arm"]])


def _build_arms_figure(
    metrics: pd.DataFrame, differences: pd.DataFrame, suffix: str, scope_name: str
) -> Plot:
    scores, contrasts = select_macro_auc(metrics), select_macro_auc(differences)
    contrasts = contrasts[~contrasts["contrast"].astype("str").str.endswith(BASELINE_ARM)]
    score_rows = scores.assign(
        heading="",
        label=[ARM_TITLES[arm] for arm in scores["arm"]],
        series=[SERIES_BY_BACKBONE[SEQUENCE_ARCHITECTURES[arm].backbone] for arm in scores["arm"]],
    )
    panels = [_ForestPanel(score_rows, "Each arm", "Macro ROC-AUC", CHANCE_AUC)]
    if len(contrasts):
        contrast_rows = contrasts.assign(
            heading=contrasts["question"], label=contrasts["title"], series=DIFFERENCE_SERIES
        )
        panels.append(
            _ForestPanel(contrast_rows, "Paired differences", "Difference in macro ROC-AUC", 0)
        )
    series = [*SERIES_BY_BACKBONE.values(), DIFFERENCE_SERIES]
    layouts = [ForestLayout(panel.rows, series) for panel in panels]
    row_counts = [len(layout.labels) for layout in layouts]
    height = 0.5 + 0.6 * len(panels) + 0.17 * sum(row_counts)
    figure, axes = create_figure(DOUBLE_COLUMN, height, rows=len(panels), height_ratios=row_counts)
    for axis, layout, panel in zip(axes[:, 0], layouts, panels, strict=True):
        axis.axvline(panel.null_value, color=GREY, linewidth=0.6, linestyle=":")
        layout.draw_estimates(axis, panel.rows, "estimate")
        axis.set(title=panel.title, xlabel=panel.x_label)
        value_axis = axis.secondary_yaxis("right")
        intervals = format_intervals(panel.rows, "estimate", digits=3)
        value_axis.set_yticks(layout.get_y_positions(panel.rows), intervals)
        value_axis.tick_params(length=0)
        value_axis.spines["right"].set_visible(False)
    add_panel_letters(figure)
    add_shared_legend(figure)
    caption = (
        "Test exams, with 95% patient-bootstrap confidence intervals. A gain is the GRU's AUC "
        "minus the last frame's."
    )
    data = pd.concat([scores, contrasts])
    return Plot(f"arms_{suffix}", f"The arms ({scope_name})", caption, figure, data)


def _build_roc_figure(
    curves: pd.DataFrame, metrics: pd.DataFrame, suffix: str, scope_name: str
) -> Plot:
    classes = list(curves["class"].unique())
    exam_counts = metrics.groupby("class")["exams"].first()
    figure, axes = create_panels(len(classes), 2.55, max_columns=3)
    for axis, class_index in zip(axes, get_display_order(classes), strict=True):
        class_name = classes[class_index]
        axis.plot([0, 1], [0, 1], color="#CCCCCC", linewidth=0.6)
        arm_curves = curves[curves["class"] == class_name].groupby("arm", sort=False)
        for arm_index, (arm, curve) in enumerate(arm_curves):
            architecture = SEQUENCE_ARCHITECTURES[str(arm)]
            backbone_index = list(SERIES_BY_BACKBONE).index(architecture.backbone)
            axis.plot(
                [0, *curve["false_positive_rate"]],
                [0, *curve["sensitivity"]],
                "-" if architecture.is_sequence else "--",
                color=get_palette()[backbone_index if arm in MAIN_ARMS else arm_index],
                label=ARM_TITLES[str(arm)],
            )
        axis.set(title=f"{class_name} (n = {exam_counts[class_name]:,})", aspect="equal")
        axis.set(xlabel="1 − specificity", ylabel="Sensitivity")
    add_panel_letters(figure)
    add_shared_legend(figure, 5)
    caption = "Each class against the rest, with its test exams, averaged over folds and repeats."
    return Plot(f"roc_{suffix}", f"ROC curves by class ({scope_name})", caption, figure, curves)


def _build_filmstrip_figure(filmstrips: pd.DataFrame, task: str) -> Plot:
    """Draw each exam as a row of frames, with each frame's influence below it."""
    exams = filmstrips.groupby("exam", sort=False)
    column_count = max(MIN_FILMSTRIP_COLUMNS, int(exams.size().max()))
    row_height = 0.24 + (1 + FOOTER_HEIGHT) * (DOUBLE_COLUMN - 0.2) / column_count
    figure, axes = create_figure(DOUBLE_COLUMN, 0.55 + len(exams) * row_height, rows=len(exams))
    max_influence = float(np.nanmax([1e-6, *filmstrips["influence"].abs()]))
    row_indices = np.argsort(get_display_order(exams["class"].first()))
    for axis, (_, frames) in zip(axes[row_indices, 0], exams, strict=True):
        _draw_filmstrip(axis, frames, column_count, max_influence)
    add_shared_legend(figure)
    caption = (
        f"One test exam per class under “{ARM_TITLES[filmstrips['arm'].iloc[0]]}”: of the class's "
        "longer exams in the first fold, the one with the median probability. Under each frame are "
        "its time and its influence: the decrease in the log-odds of the true class when the frame "
        f"is omitted. A full bar is {format_number(max_influence)}. {REDACTION_NOTE}"
    )
    title = f"Each frame's influence ({task})"
    return Plot(f"filmstrip_{task}", title, caption, figure, filmstrips.drop(columns="pixels"))


def _draw_filmstrip(
    axis: Axes, frames: pd.DataFrame, column_count: int, max_influence: float
) -> None:
    bar_y, bar_height = FOOTER_HEIGHT * 0.8, FOOTER_HEIGHT * 0.26
    for column, frame in enumerate(frames.to_dict("records")):
        size = math.isqrt(len(frame["pixels"]) // 3)
        pixels = np.frombuffer(frame["pixels"], np.uint8).reshape(size, size, 3)
        extent = (column, column + FRAME_WIDTH, FOOTER_HEIGHT, FOOTER_HEIGHT + FRAME_WIDTH)
        axis.imshow(pixels, extent=extent)
        if column % math.ceil(column_count / MAX_TIME_LABELS) == 0:
            minutes, seconds = divmod(round(frame["seconds"]), 60)
            axis.text(column, FOOTER_HEIGHT * 0.55, f"{minutes}:{seconds:02d}", size=6.5, va="top")
        bar_length = np.nan_to_num(FRAME_WIDTH * abs(frame["influence"]) / max_influence)
        is_negative = frame["influence"] < 0
        axis.barh(bar_y, FRAME_WIDTH, bar_height, left=column, color="#E8E8E8")
        axis.barh(
            bar_y,
            bar_length,
            bar_height,
            left=column,
            color=get_palette()[int(is_negative)],
            label="Against it" if is_negative else "For the true class",
        )
    first_frame = frames.iloc[0]
    class_name = textwrap.shorten(first_frame["class"], 60)
    axis.set(xlim=(0, column_count), ylim=(0, FOOTER_HEIGHT + 1))
    axis.set_title(f"{class_name} (predicted probability {first_frame['probability']:.2f})", pad=1)
    axis.set_axis_off()
