"""The figures of single features (box plots and trends), and of example images."""

import math
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from PIL import Image

from fundusflow.core.tables import read_table
from fundusflow.report.figures import (
    DOUBLE_COLUMN,
    GREY,
    REDACTION_NOTE,
    SINGLE_COLUMN,
    Plot,
    add_shared_legend,
    create_figure,
    get_series_style,
)
from fundusflow.report.rendering import get_display_order, get_palette
from fundusflow.studies.base import ResultTables
from fundusflow.studies.radiomics.text import format_p_statement

MAX_PANEL_COLUMNS = 4
MAX_SINGLE_PANEL_FEATURES = 20  # in the figure of trends
# The columns of a table of box statistics, with their names in matplotlib's `bxp`.
BXP_KEYS = {
    "median": "med",
    "whisker_low": "whislo",
    "whisker_high": "whishi",
    "outliers": "fliers",
}
NAME_SUBSTITUTIONS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"GT_th_(\d)\.0_freq_([\d.]+)", lambda match: f"Gabor {45 * int(match[1])}°, {match[2]}/px,"),
    (r"_std$", " SD"),
    (r"LTE_(\w\w)_3$", r"Laws \1"),
    (r"(GLCM_\w+)_Mean$", r"\1"),
    (r"(?<=\d)Percentile$", "th Percentile"),
]
# The title and the caption's subject of each figure of example images.
EXAMPLE_TEXTS = {
    "stages": ("A typical eye of each stage", "The images nearest their stage's median features"),
    "visits": ("One eye at both visits", "A typical followed eye"),
}


def format_feature_name(feature: str) -> str:
    """Format `GLCM_SumAverage_Mean` as "GLCM Sum Average", and a Gabor filter by its angle."""
    for pattern, replacement in NAME_SUBSTITUTIONS:
        feature = re.sub(pattern, replacement, feature)
    return re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", feature)


def build_box_figure(name: str, title: str, results: ResultTables) -> Plot:
    """Draw the box plots of the analysis `name`, with one column of panels per feature family."""
    boxes, tests = results[f"{name}_boxes"], results[name].set_index("feature")
    is_follow_up = name == "follow_up"
    families = list(tests["family"][tests.index.isin(boxes["feature"])].unique())
    column_count = min(len(families), MAX_PANEL_COLUMNS)
    row_count = 2 * math.ceil(len(families) / column_count)
    width = max(SINGLE_COLUMN, DOUBLE_COLUMN * column_count / MAX_PANEL_COLUMNS)
    figure, axes = create_figure(width, 0.3 + 1.9 * row_count, row_count, column_count)
    for axis in axes.flat:
        axis.set_visible(False)
    for family_index, family in enumerate(families):
        block_index, column_index = divmod(family_index, column_count)
        feature_groups = boxes[boxes["family"] == family].groupby("feature", sort=False)
        for feature_index, (feature, rows) in enumerate(feature_groups):
            axis = axes[2 * block_index + feature_index, column_index]
            if is_follow_up:
                eyes = results["follow_up_eyes"].query("feature == @feature")
                z_scores = eyes.pivot(index="visit", columns="eye", values="z").to_numpy()
                axis.plot([0.3, 0.7], z_scores, color=GREY, linewidth=0.4, alpha=0.6)
            _draw_boxes(axis, rows, 0.4 if is_follow_up else 0.65)
            p_statement = format_p_statement(tests["p_bonferroni"][feature])
            heading = textwrap.fill(format_feature_name(str(feature)), 26)
            axis.set_title(f"{heading}\nAdjusted {p_statement}", size=7, weight="normal")
            axis.set(visible=True, ylabel="" if column_index else "z-score")
    add_shared_legend(figure, 5)
    caption = (
        "The two features of each family with the lowest p "
        f"{'by patient' if is_follow_up else 'as published'}, as z-scores. Boxes show the "
        "quartiles, and black bars the median with its patient-bootstrap 95% CI. The p shown is "
        "by patient, after Bonferroni correction."
    )
    if is_follow_up:
        caption += " Grey lines join an eye's visits."
    outliers = [str(list(map(float, values))) for values in boxes["outliers"]]
    return Plot(name, title, caption, figure, boxes.assign(outliers=outliers))


def _draw_boxes(axis: Axes, rows: pd.DataFrame, box_width: float) -> None:
    rows, x = rows.iloc[get_display_order(rows["group"])], np.arange(len(rows))
    artists = axis.bxp(
        rows.rename(columns=BXP_KEYS).to_dict("records"),
        x,
        widths=box_width,
        patch_artist=True,
        showcaps=False,
        medianprops={"color": "black", "linewidth": 0.9},
        whiskerprops={"color": GREY, "linewidth": 0.7},
        flierprops={"marker": ".", "markersize": 3, "markerfacecolor": GREY, "markeredgewidth": 0},
    )
    palette = get_palette()
    for index, (box, group) in enumerate(zip(artists["boxes"], rows["group"], strict=True)):
        colour = palette[index % len(palette)]
        box.set(facecolor=(colour, 0.45), edgecolor=colour, linewidth=0.7)
        box.set_label(group)
    axis.vlines(x, rows["low"], rows["high"], color="black", linewidth=1.6, zorder=3)
    axis.set_xticks([])
    axis.locator_params(axis="y", integer=True)


def build_trend_figure(results: ResultTables) -> Plot:
    """Draw each feature's slope with its CI, without PDR and over all stages."""
    stage_ranges = {"trends_without_pdr": "Without PDR", "trends": "All stages"}
    slopes = pd.concat(
        results[f"{name}_by_feature"].assign(span=label)
        for name, label in stage_ranges.items()
        if name in results
    )
    features = results["trends_by_feature"]["feature"].to_numpy()
    panel_features = np.array_split(features, 2 if len(features) > MAX_SINGLE_PANEL_FEATURES else 1)
    row_count = len(panel_features[0])
    figure, [axes] = create_figure(
        DOUBLE_COLUMN, 0.8 + 0.15 * row_count, columns=len(panel_features), sharex=True
    )
    series = slopes.groupby("span", sort=False)
    for axis, names in zip(axes, panel_features, strict=True):
        axis.axvline(0, color=GREY, linewidth=0.6)
        for series_index, (label, rows) in enumerate(series):
            rows, style = rows.set_index("feature").loc[names], get_series_style(series_index)
            y = np.arange(len(names)) + 0.36 * (series_index - (len(series) - 1) / 2)
            axis.hlines(y, rows["low"], rows["high"], color=style["color"], linewidth=0.8)
            axis.plot(rows["slope"], y, linestyle="", markersize=2.5, label=label, **style)
        axis.set_yticks(range(len(names)), list(map(format_feature_name, names)), size=6)
        axis.set(xlabel="Slope, SDs per stage", ylim=(row_count - 0.4, -0.6))
    add_shared_legend(figure)
    caption = "Least-squares slopes with unadjusted patient-bootstrap 95% CIs."
    return Plot("trends", "Linear trend of each feature", caption, figure, slopes)


def build_example_figures(example_directory: Path) -> list[Plot]:
    """Draw the images that `select_examples` wrote, in colour above and in grey below."""
    plots = []
    for name, rows in read_table(example_directory / "index.parquet").groupby("figure"):
        if name == "stages":
            rows = rows.iloc[get_display_order(rows["stage"])]
        panel_size = min(DOUBLE_COLUMN / len(rows), SINGLE_COLUMN / 2)
        figure, axes = create_figure(panel_size * len(rows), 2 * panel_size + 0.3, 2, len(rows))
        for column_axes, row in zip(axes.T, rows.itertuples(), strict=True):
            for axis, suffix in zip(column_axes, ("", "_grey"), strict=True):
                with Image.open(example_directory / f"{row.image_id}{suffix}.png") as image:
                    axis.imshow(image.convert("RGB"))
            heading = row.stage if name == "stages" else f"{row.visit}: {row.stage}"
            column_axes[0].set_title(heading, size=7)
        for axis in axes.flat:
            axis.set_axis_off()
        title, subject = EXAMPLE_TEXTS[str(name)]
        caption = (
            f"{subject}, as photographed and as the greyscale image that is measured. "
            f"{REDACTION_NOTE}"
        )
        plots.append(Plot(f"examples_{name}", title, caption, figure, rows.drop(columns="figure")))
    return plots
