"""Panels that several figures use: forest plots, heatmaps and attention overlays."""

import textwrap
from typing import Literal, TypedDict

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, LinearSegmentedColormap, to_rgb

from fundusflow.report.figures import get_series_style
from fundusflow.report.rendering import DEFAULT_PALETTE, get_display_order, get_palette

ATTENTION_COLORMAP = colormaps["plasma"]
MAX_OVERLAY_OPACITY = 0.6


class TickRotation(TypedDict, total=False):
    """The matplotlib keyword arguments that rotate tick labels."""

    rotation: float
    ha: Literal["right"]
    rotation_mode: Literal["anchor"]


class ForestLayout:
    """The rows of a forest plot, from a table with the columns `heading`, `label` and `series`.

    Each label has one row, under its bold heading. `series` fixes the order of the series' styles.
    """

    def __init__(self, table: pd.DataFrame, series: list[str] | None = None) -> None:
        self.series = series or list(table["series"].unique())
        self.labels: list[str] = []
        self.heading_indices: list[int] = []
        self.row_indices: dict[tuple[str, str], int] = {}
        for heading, rows in table.groupby("heading", sort=False):
            if heading:
                self.heading_indices.append(len(self.labels))
                self.labels.append(textwrap.shorten(str(heading), 50, placeholder="…"))
            for label in rows["label"].unique():
                self.row_indices[str(heading), label] = len(self.labels)
                self.labels.append(label)
        self._series_by_row = {
            key: sorted(set(names), key=self.series.index)
            for key, names in table.groupby(["heading", "label"])["series"]
        }
        self._max_series_per_row = max(map(len, self._series_by_row.values()))
        self.height = 0.95 + len(self.labels) * (0.11 + 0.05 * self._max_series_per_row)  # inches

    def get_y_positions(self, table: pd.DataFrame) -> pd.Series:
        """Return the y coordinate of each row of `table`. A label's series are centred on it."""
        positions = []
        for heading, label, series in table[["heading", "label", "series"]].to_numpy():
            row_series = self._series_by_row[heading, label]
            offset = row_series.index(series) - (len(row_series) - 1) / 2
            row_index = self.row_indices[heading, label]
            positions.append(row_index + 0.7 * offset / self._max_series_per_row)
        return pd.Series(positions, table.index, float)

    def draw_estimates(
        self, axis: Axes, table: pd.DataFrame, x: str, low: str = "low", high: str = "high"
    ) -> None:
        """Draw the column `x` of `table` as points, with intervals from `low` to `high`."""
        for name, points in table.groupby("series", sort=False):
            style = get_series_style(self.series.index(str(name)))
            y = self.get_y_positions(points)
            axis.hlines(y, points[low], points[high], color=style["color"], linewidth=0.9)
            axis.plot(points[x], y, linestyle="", label=name, zorder=3, **style)
        axis.set_ylim(len(self.labels) - 0.4, -0.6)
        axis.set_yticks(range(len(self.labels)), self.labels)
        axis.tick_params(axis="y", length=0)
        for row_index, label in enumerate(axis.get_yticklabels()):
            label.set_fontweight("bold" if row_index in self.heading_indices else "normal")


def draw_heatmap(
    axis: Axes, values: np.ndarray, texts: np.ndarray, limits: tuple[float, float]
) -> None:
    """Draw the matrix `values`, shaded between `limits`, with `texts` in its cells."""
    row_count, column_count = values.shape
    low, high = limits
    axis.pcolormesh(
        range(column_count), range(row_count), values, cmap=_build_colormap(), vmin=low, vmax=high
    )
    axis.invert_yaxis()
    axis.tick_params(length=0)
    axis.spines[:].set_visible(False)
    font_size = min(7, 36 / column_count + 2)
    for (y, x), value in np.ndenumerate(values):
        if np.isfinite(value) and (column_count <= 6 or value > low):
            colour = "white" if value > low + 0.55 * (high - low) else "black"
            text = str(texts[y, x])
            axis.text(x, y, text, ha="center", va="center", size=font_size, color=colour)


def _build_colormap() -> Colormap:
    """Return a ramp from white, through the first colour, to a shade that suits white text."""
    first_colour = get_palette()[0]
    if first_colour == DEFAULT_PALETTE[0]:
        return colormaps["Blues"]
    rgb = np.array(to_rgb(first_colour))
    return LinearSegmentedColormap.from_list("", np.array([(1, 1, 1), rgb, rgb / 3]))


def draw_confusion_matrix(
    axis: Axes,
    counts: np.ndarray,
    classes: list[str],
    tick_labels: list[str],
    *,
    outer_labels_only: bool = False,
) -> None:
    """Draw `counts` of shape (true class, predicted class), shaded by the fraction of each row.

    With `outer_labels_only`, only the first column and last row of a grid of panels have labels.
    """
    order = get_display_order(classes)
    counts, tick_labels = counts[np.ix_(order, order)], [tick_labels[index] for index in order]
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1e-9)
    draw_heatmap(axis, fractions, np.vectorize("{:.0f}".format)(counts), (0, 1))
    has_x_labels = has_y_labels = True
    if outer_labels_only and (subplot_spec := axis.get_subplotspec()):
        has_x_labels, has_y_labels = subplot_spec.is_last_row(), subplot_spec.is_first_col()
    x_labels, y_labels = tick_labels * has_x_labels, tick_labels * has_y_labels
    axis.set_xticks(range(len(x_labels)), x_labels, size=6, **get_tick_rotation(tick_labels, 28))
    axis.set_yticks(range(len(y_labels)), y_labels, size=6)
    axis.set(xlabel="Predicted" * has_x_labels, ylabel="True" * has_y_labels)


def get_tick_rotation(labels: list[str], max_characters: int) -> TickRotation:
    """Return options that rotate `labels` if they exceed an axis `max_characters` wide."""
    if len(labels) * (max(map(len, labels)) + 1) > max_characters:
        return {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    return {}


def abbreviate_class_names(classes: list[str], first_number: int = 1) -> tuple[list[str], str]:
    """Return tick labels for `classes`, and a key to append to the caption.

    Many or long names are replaced by consecutive numbers. Otherwise the key is empty.
    """
    if len(classes) <= 6 and max(map(len, classes)) <= 16:
        return classes, ""
    tick_labels = [str(first_number + index) for index in range(len(classes))]
    key = "; ".join(f"{label}: {name}" for label, name in zip(tick_labels, classes, strict=True))
    return tick_labels, f" {key}."


def overlay_attention(pixels: np.ndarray, attention: np.ndarray) -> np.ndarray:
    """Blend the map `attention` (height, width) over a greyscale copy of 8-bit RGB `pixels`.

    Returns RGB values in [0, 1]. Opacity grows with attention, so other regions stay legible.
    """
    attention = np.nan_to_num(attention)
    attention /= attention.max() or 1
    opacity = MAX_OVERLAY_OPACITY * np.sqrt(attention)[..., None]
    greyscale = pixels.mean(axis=2, keepdims=True) / 255
    return np.asarray((1 - opacity) * greyscale + opacity * ATTENTION_COLORMAP(attention)[..., :3])
