"""The study's figures."""

from collections.abc import Iterator
from pathlib import Path
from textwrap import fill

import numpy as np
import pandas as pd

from fundusflow.config.studies.staging import StagingConfig
from fundusflow.core.tables import read_table
from fundusflow.report.figures import (
    DOUBLE_COLUMN,
    GREY,
    REDACTION_NOTE,
    Plot,
    add_panel_letters,
    add_shared_legend,
    create_figure,
    create_panels,
    get_series_style,
)
from fundusflow.report.panels import (
    ForestLayout,
    abbreviate_class_names,
    draw_confusion_matrix,
    overlay_attention,
)
from fundusflow.report.rendering import get_display_order
from fundusflow.report.shared_figures import (
    build_flow_figure,
    build_loss_figure,
    build_subgroup_figures,
)
from fundusflow.stats.attention import on_retina
from fundusflow.stats.calibration import compute_calibration_error
from fundusflow.studies.base import StudyInputs
from fundusflow.studies.staging.sample import StagingDesign

MIN_BIN_SIZE = 5
MAX_PANEL_INCHES = 1.6


def build_figures(inputs: StudyInputs, config: StagingConfig) -> list[Plot]:
    """Build the study's figures, in the report's order."""
    results, design = inputs.tables, inputs.read_design(StagingDesign)
    plots = [build_flow_figure(results["flow"]), _build_agreement_figure(results["metrics"])]
    for name in ("confusion", "external_confusion"):
        if name in results:
            plots += _build_confusion_figures(results[name], design, name)
    return [
        *plots,
        _build_reliability_figure(results["reliability"]),
        _build_layer_map_figure(inputs.get_path("maps"), design),
        *build_subgroup_figures(results["subgroups"]),
        build_loss_figure(results["history"]),
    ]


def _build_agreement_figure(metrics: pd.DataFrame) -> Plot:
    titles = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}
    ordinal_label_count = metrics[metrics["metric"] == "quadratic_kappa"]["label"].nunique()
    if ordinal_label_count == metrics["label"].nunique():
        titles["quadratic_kappa"] = "Quadratic κ"
    else:
        titles["kappa"] = "Cohen's κ"
    metrics = metrics[metrics["metric"].isin(list(titles))]
    table = metrics.assign(heading=metrics["label"], series="By " + metrics["level"])
    table["label"] = [fill(model, 32) for model in table["model"]]
    layout = ForestLayout(table)
    figure, [axes] = create_figure(DOUBLE_COLUMN, layout.height, 1, len(titles), sharey=True)
    for axis, (metric, title) in zip(axes, titles.items(), strict=True):
        layout.draw_estimates(axis, table[table["metric"] == metric], "estimate")
        axis.set(title=title, xlim=(min(0, table["low"].min()) - 0.04, 1.04))
        axis.grid(axis="x")
    add_panel_letters(figure)
    add_shared_legend(figure)
    caption = "Test patients, with 95% confidence intervals from a patient-level bootstrap."
    return Plot("agreement", "Networks, baselines and graders", caption, figure, metrics)


def _build_confusion_figures(
    table: pd.DataFrame, design: StagingDesign, name: str
) -> Iterator[Plot]:
    title = "Confusion" if name == "confusion" else "Confusion in the external cohort"
    for label_name, cells in table[table["level"] != "patient"].groupby("label", sort=False):
        classes = design.known_labels[label_name].classes
        panels = cells.groupby(["model", "level"], sort=False)
        tick_labels, tick_legend = abbreviate_class_names(classes, first_number=0)
        figure, axes = create_panels(len(panels), 2.9 if tick_legend else 2.2, 2)
        for axis, ((model, level), rows) in zip(axes, panels, strict=True):
            counts = rows["count"].to_numpy().reshape(len(classes), -1)
            draw_confusion_matrix(axis, counts, classes, tick_labels)
            axis.set(title=fill(f"{model}, by {level}", 40), box_aspect=1)
        add_panel_letters(figure)
        caption = "Counts, as means over repeats. The shade is the fraction of the true grade."
        caption += tick_legend
        yield Plot(f"{name}_{label_name}", f"{title}: {label_name}", caption, figure, cells)


def _build_reliability_figure(bins: pd.DataFrame) -> Plot:
    panels = bins.groupby("label", sort=False)
    figure, axes = create_panels(len(panels), 2.7, 3)
    for axis, (label_name, label_bins) in zip(axes, panels, strict=True):
        axis.plot([0, 1], [0, 1], color=GREY, linewidth=0.6, linestyle="--")
        for index, (model, model_bins) in enumerate(label_bins.groupby("model", sort=False)):
            points = model_bins[model_bins["count"] >= MIN_BIN_SIZE]
            name = fill(f"{model} (ECE {compute_calibration_error(model_bins):.2f})", 30)
            axis.plot(
                points["confidence"], points["accuracy"], label=name, **get_series_style(index)
            )
        axis.set(title=label_name, xlabel="Top probability", ylabel="Accuracy", box_aspect=1)
        # Explicit labels, since Matplotlib would skip one that starts with an underscore.
        curves = axis.lines[1:]
        axis.legend(
            curves, [str(curve.get_label()) for curve in curves], loc="upper left", fontsize=6
        )
    add_panel_letters(figure)
    caption = (
        f"Test images in tenths of the top probability, without bins of under {MIN_BIN_SIZE}. "
        "Points below the diagonal are overconfident. ECE is the expected calibration error."
    )
    return Plot("reliability", "Calibration", caption, figure, bins)


def _build_layer_map_figure(directory: Path, design: StagingDesign) -> Plot:
    images = read_table(directory / "images.parquet")
    networks, grades = images.drop_duplicates("map"), images["truth"].unique()
    panel_size = min(MAX_PANEL_INCHES, (DOUBLE_COLUMN - 0.7) / len(grades))
    row_count = 1 + 2 * len(networks)
    figure, axes = create_figure(
        0.7 + panel_size * len(grades), 0.5 + panel_size * row_count, row_count, len(grades)
    )
    classes = design.known_labels[design.label_names[0]].classes
    # The maps are stored in the scale's order, so the columns are indexed in that order too.
    left_axes = axes[:, 0]
    axes = axes[:, np.argsort(get_display_order(classes[grade] for grade in grades))]
    for index, network in enumerate(networks.itertuples()):
        with np.load(directory / f"{network.map}.npz") as maps:
            examples = list(zip(maps["pixels"], maps["middle"], maps["attention"], strict=True))
        for column, (pixels, activation_map, saliency_map) in zip(axes.T, examples, strict=True):
            if index == 0:
                column[0].imshow(pixels)
            activations = np.nan_to_num(on_retina(activation_map, pixels))
            max_activation = np.quantile(activations, 0.998)
            column[1 + 2 * index].imshow(activations, cmap="gray", vmax=max_activation)
            column[2 + 2 * index].imshow(overlay_attention(pixels, on_retina(saliency_map, pixels)))
        name = f"{network.arm}\n{fill(network.task, 22)}"
        for row_index, map_name in enumerate(("Middle layer", "Grad-CAM"), 1 + 2 * index):
            left_axes[row_index].set_ylabel(f"{name}\n{map_name}", size=6.5)
    for axis, grade in zip(axes[0], grades, strict=True):
        axis.set_title(fill(classes[grade], 18), loc="center")
    left_axes[0].set_ylabel("Photograph", size=6.5)
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[], frame_on=False)
    caption = (
        "One test image of each grade from the first split, taken in the order of their hashes. "
        "The middle layer is bright where its response departs from its median over the image. "
        "Grad-CAM is of the most probable class. Each map is scaled to its own peak. "
        f"{REDACTION_NOTE}"
    )
    return Plot("layer_maps", "What the networks respond to", caption, figure, images)
