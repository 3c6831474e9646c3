"""Figures at journal widths: creating them, applying the style, and writing them."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from string import ascii_lowercase
from typing import Any, TypedDict

import matplotlib
import pandas as pd
from cycler import cycler
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.category import StrCategoryFormatter
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.text import Text
from matplotlib.ticker import FixedFormatter, Formatter, FuncFormatter
from PIL import Image

from fundusflow.core.errors import UserError, format_suggestion
from fundusflow.core.records import write_record
from fundusflow.core.tables import write_csv
from fundusflow.report.page import INDEX_NAME, FigureEntry, FigureIndex
from fundusflow.report.rendering import DEFAULT_STYLE, apply_labels, get_palette, get_style

SINGLE_COLUMN, COLUMN_AND_A_HALF, DOUBLE_COLUMN = JOURNAL_WIDTHS = 3.5, 5.5, 7.2  # inches
BASE_FONT_SIZE = 8  # points; `style.font_size` scales all text relative to this
MARKERS = "osD^vP*X"
GREY = "#707070"
REDACTION_NOTE = "Any black patch on a retina hides possible burned-in text."

# matplotlib types the keys of rcParams as literals, and cannot type an array of axes.
RcParameters = Any
AxesGrid = Any

BASE_RC_PARAMETERS: RcParameters = {
    "font.size": BASE_FONT_SIZE,
    "axes.titlesize": BASE_FONT_SIZE,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "lines.linewidth": 1.1,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 7,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "grid.color": "#E4E4E4",
    "grid.linewidth": 0.5,
    "axes.axisbelow": True,
    "pdf.fonttype": 42,
    "text.parse_math": False,  # a $ in a user's label is literal
}
# SVG text stays editable, and element IDs are deterministic.
SVG_RC_PARAMETERS: RcParameters = {"svg.fonttype": "none", "svg.hashsalt": "fundusflow"}
# Without a date, the same data give the same bytes.
METADATA_BY_FORMAT = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": None}


@dataclass(frozen=True)
class Plot:
    """A figure with its caption and source data."""

    name: str  # the stem of its files
    title: str
    caption: str
    figure: Figure
    data: pd.DataFrame | None = None  # the plotted values
    supplementary: bool = False  # collapsed in the report


class SeriesStyle(TypedDict):
    """The matplotlib keyword arguments that identify a series."""

    color: str
    marker: str


def create_figure(
    width: float, height: float, rows: int = 1, columns: int = 1, **subplot_options: Any
) -> tuple[Figure, AxesGrid]:
    """Return a figure in the current style, and its axes of shape (rows, columns).

    Sizes are in inches. `width` is rounded up to the next journal width.
    """
    width = next((size for size in JOURNAL_WIDTHS if size > width - 0.01), DOUBLE_COLUMN)
    style_parameters = {
        "font.family": _list_font_families(),
        "axes.prop_cycle": cycler(color=get_palette()),
    }
    matplotlib.rcParams.update(BASE_RC_PARAMETERS | style_parameters)
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **subplot_options)


def create_panels(
    panel_count: int, height: float, max_columns: int = 4, **subplot_options: Any
) -> tuple[Figure, list[Axes]]:
    """Return a figure with space for a legend below its panels, each `height` inches high."""
    row_count = -(-panel_count // max_columns)
    column_count = -(-panel_count // row_count)
    width = SINGLE_COLUMN if column_count == 1 else DOUBLE_COLUMN
    figure, axes = create_figure(
        width, 0.5 + row_count * height, row_count, column_count, **subplot_options
    )
    for unused_axis in axes.flat[panel_count:]:
        unused_axis.remove()
    return figure, list(axes.flat[:panel_count])


def get_series_style(series_index: int) -> SeriesStyle:
    """Return a series' colour and marker. The marker keeps it distinct in greyscale."""
    palette = get_palette()
    return {
        "color": palette[series_index % len(palette)],
        "marker": MARKERS[series_index % len(MARKERS)],
    }


def add_shared_legend(figure: Figure, columns: int = 4) -> None:
    """Add one legend below the panels, with each label once."""
    handle_by_label: dict[str, Artist] = {}
    for axis in figure.axes:
        handles, labels = axis.get_legend_handles_labels()
        handle_by_label |= dict(zip(labels, handles, strict=True))
    if handle_by_label:
        figure.legend(
            handle_by_label.values(), handle_by_label, loc="outside lower center", ncols=columns
        )


def add_panel_letters(figure: Figure) -> None:
    """Prefix each panel title with a letter, if several panels have a title."""
    titled_axes = [axis for axis in figure.axes if axis.get_title("left")]
    if 1 < len(titled_axes) <= len(ascii_lowercase):
        for letter, axis in zip(ascii_lowercase, titled_axes, strict=False):
            axis.set_title(f"{letter}  {axis.get_title('left')}")


def mark_synthetic(figure: Figure) -> None:
    """Add the words "Synthetic data" to the top right corner."""
    figure.suptitle("Synthetic data", x=0.995, ha="right", size=6, color=GREY)


def write_figures(plots: Iterable[Plot], directory: Path, *, synthetic: bool) -> None:
    """Write each plot in the current style with its data, and `index.json` for the report."""
    directory.mkdir(parents=True, exist_ok=True)
    entries = []
    for plot in plots:
        if synthetic:
            mark_synthetic(plot.figure)
        _apply_text_style(plot.figure)
        _save_figure(plot.figure, directory, plot.name)
        if plot.data is not None:
            write_csv(plot.data, directory / f"{plot.name}.csv", synthetic=synthetic)
        entries.append(
            FigureEntry(
                name=plot.name,
                title=apply_labels(plot.title),
                caption=apply_labels(plot.caption),
                inches=plot.figure.get_figwidth(),
                supplementary=plot.supplementary,
            )
        )
    write_record(FigureIndex(figures=entries), directory / INDEX_NAME)


def _list_font_families() -> list[str]:
    """Return `style.font`, then the default font as a fallback for missing glyphs."""
    font, installed_fonts = get_style().font, sorted(fontManager.get_font_names())
    if font.lower() not in map(str.lower, installed_fonts):
        suggestion = format_suggestion(font, installed_fonts)
        raise UserError(f"style.font: '{font}' is not installed here. {suggestion}")
    return list(dict.fromkeys([font, DEFAULT_STYLE.font]))


def _apply_text_style(figure: Figure) -> None:
    """Apply `style.labels` and `style.font_size` to all text of a finished figure."""
    style = get_style()
    if not style.labels and style.font_size == BASE_FONT_SIZE:
        return
    for text, font_size in {text: text.get_fontsize() for text in figure.findobj(Text)}.items():
        scaled_size = float(font_size) * style.font_size / BASE_FONT_SIZE
        text.set(text=apply_labels(text.get_text()), fontsize=scaled_size)
    # Each draw regenerates the tick labels, from a formatter that shared axes have in common.
    for axis in {id(axis.major): axis for axis in figure.findobj(Axis)}.values():
        formatter = axis.get_major_formatter()
        if isinstance(formatter, FixedFormatter | FuncFormatter | StrCategoryFormatter):
            axis.set_major_formatter(partial(_format_tick, formatter))


def _format_tick(formatter: Formatter, value: float, position: int | None) -> str:
    return apply_labels(str(formatter(value, position)))


def _save_figure(figure: Figure, directory: Path, name: str) -> None:
    """Save `figure` in `style.formats`, and always as the PNG that the report embeds."""
    style = get_style()
    with matplotlib.rc_context(SVG_RC_PARAMETERS):
        for suffix, metadata in METADATA_BY_FORMAT.items():
            if suffix in (*style.formats, "png"):
                figure.savefig(directory / f"{name}.{suffix}", dpi=style.dpi, metadata=metadata)
    if "tiff" in style.formats:  # journals require RGB without alpha, and LZW compression
        with Image.open(directory / f"{name}.png") as image:
            image.convert("RGB").save(
                directory / f"{name}.tiff",
                "TIFF",
                compression="tiff_lzw",
                dpi=(style.dpi, style.dpi),
            )
