"""The figures about a study's phases: frame times, the search's objective, and drift."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from fundusflow.phases.windows import CALIBRATED_SCHEME, read_calibration
from fundusflow.report.figures import (
    DOUBLE_COLUMN,
    GREY,
    SINGLE_COLUMN,
    Plot,
    add_shared_legend,
    create_figure,
)
from fundusflow.report.rendering import get_palette

TIME_LABEL = "Time since injection (s)"
TIME_BIN_COUNT = 40
GAP_COLOR, GAP_LABEL = "#C8C8C8", "Outside"  # for the frames in no window
SCHEME_MARKERS = "osD^"


def build_phase_figures(calibration_directory: Path) -> list[Plot]:
    """Build the histogram of frame times and, where they were computed, the calibration plots."""
    summary, results = read_calibration(calibration_directory)
    plots = []
    if len(results["frames"]):
        plots.append(_plot_frame_times(results["frames"], summary.phase_names))
    if "cuts" in results:
        separability = results.get("separability")
        plots.append(_plot_surface(results["surface"], results["cuts"], separability))
    if "course" in results:
        plots.append(_plot_time_course(results["course"]))
    return plots


def _set_log_ticks(time_axis: Axis) -> None:
    """Label a logarithmic axis in plain seconds, with fewer ticks if it spans over two decades."""
    start, end = time_axis.get_data_interval()
    time_axis.set_major_locator(LogLocator(subs=(1, 3) if end > 100 * start else (1, 2, 5)))
    time_axis.set_major_formatter(StrMethodFormatter("{x:g}"))
    time_axis.set_minor_formatter(NullFormatter())


def _set_log_time_axis(axis: Axes) -> None:
    axis.set_xscale("log")
    _set_log_ticks(axis.xaxis)


def _plot_frame_times(frames: pd.DataFrame, phase_names: list[str]) -> Plot:
    seconds, palette = frames["seconds"].clip(lower=1), get_palette()
    bin_edges = np.geomspace(seconds.min() / 1.01, seconds.max() * 1.01, TIME_BIN_COUNT + 1)
    figure, [[axis]] = create_figure(SINGLE_COLUMN, 2.4)
    baseline, histograms = np.zeros(TIME_BIN_COUNT), []
    for phase_index, phase in enumerate([*phase_names, ""]):
        counts = np.histogram(seconds[frames["phase"] == phase], bin_edges)[0]
        if not counts.any():
            continue
        color = palette[phase_index % len(palette)] if phase else GAP_COLOR
        label = phase or GAP_LABEL
        axis.stairs(
            baseline + counts, bin_edges, baseline=baseline, fill=True, color=color, label=label
        )
        bins = {"phase": label, "start": bin_edges[:-1], "end": bin_edges[1:], "frames": counts}
        histograms.append(pd.DataFrame(bins))
        baseline = baseline + counts
    axis.set(xlabel=TIME_LABEL, ylabel="Frames", ylim=(0, 1.05 * baseline.max()))
    _set_log_time_axis(axis)
    add_shared_legend(figure)
    caption = "Acquisition times of the study's frames, in bins of equal width in log time."
    return Plot("phase_times", "Frames by time and phase", caption, figure, pd.concat(histograms))


def _plot_surface(
    surface: pd.DataFrame, boundaries: pd.DataFrame, separability: pd.DataFrame | None
) -> Plot:
    feasible_pairs = surface.dropna()
    grid = surface.pivot(index="second", columns="first", values="pillai")
    figure, [[axis]] = create_figure(SINGLE_COLUMN, 3.2)
    mesh = axis.pcolormesh(grid.columns, grid.index, grid, rasterized=True)
    figure.colorbar(mesh, label="Pillai's trace")
    first_row, second_row = boundaries.iloc[0], boundaries.iloc[1]
    axis.hlines(second_row["seconds"], first_row["low"], first_row["high"], color="black")
    axis.vlines(first_row["seconds"], second_row["low"], second_row["high"], color="black")
    scheme_points = {CALIBRATED_SCHEME: (first_row["seconds"], second_row["seconds"])}
    if separability is not None:
        references = separability[separability["scheme"] != CALIBRATED_SCHEME]
        for row in references.drop_duplicates("scheme").itertuples():
            scheme_points[row.scheme] = (row.first, row.second)
    for (scheme, point), marker in zip(scheme_points.items(), SCHEME_MARKERS, strict=False):
        face_color = get_palette()[1] if scheme == CALIBRATED_SCHEME else "white"
        axis.plot(
            *point,
            marker,
            markerfacecolor=face_color,
            markeredgecolor="black",
            markeredgewidth=0.6,
            label=scheme.capitalize(),
            zorder=3,
        )
    x, y = np.vstack([feasible_pairs[["first", "second"]], *scheme_points.values()]).T
    _set_log_time_axis(axis)
    axis.set_yscale("log")
    _set_log_ticks(axis.yaxis)
    axis.set(xlim=(x.min() / 1.05, x.max() * 1.05), ylim=(y.min() / 1.05, y.max() * 1.05))
    axis.set(xlabel="First boundary (s)", ylabel="Second boundary (s)")
    add_shared_legend(figure)
    caption = (
        "Separability of three phases in the first fold's training frames, for every pair of "
        "boundaries that leaves no phase too small. Bars are 95% patient-bootstrap confidence "
        "intervals."
    )
    return Plot("phase_surface", "Calibration of the phases", caption, figure, feasible_pairs)


def _plot_time_course(time_course: pd.DataFrame) -> Plot:
    directions, palette = time_course.groupby("direction"), get_palette()
    width = DOUBLE_COLUMN if len(directions) > 1 else SINGLE_COLUMN
    figure, [axes] = create_figure(width, 2.6, columns=len(directions))
    for axis, (direction, rows) in zip(axes, directions, strict=True):
        frame_points, step_curve, spline_curve = (
            rows.loc[rows["series"] == series, ["seconds", "value"]].to_numpy().T
            for series in ("frame", "steps", "spline")
        )
        axis.plot(
            *frame_points, ".", color=GREY, alpha=0.5, markeredgewidth=0, label="Held-out frames"
        )
        axis.plot(*step_curve, color=palette[0], drawstyle="steps-mid", label="Three steps")
        axis.plot(*spline_curve, "--", color=palette[1], label="Smooth drift")
        axis.set(xlabel=TIME_LABEL, ylabel=f"Direction {direction} (SD)")
        _set_log_time_axis(axis)
    add_shared_legend(figure)
    caption = (
        "Whitened embeddings of one cross-validation fold's held-out frames, along the directions "
        "in which the spline varies most. Both models were fitted to the other patients."
    )
    return Plot("phase_course", "Steps or smooth drift", caption, figure, time_course)
