"""The list of the study's tables, and those that describe its images: counts and features."""

import pandas as pd

from fundusflow.config.studies.acquisition_effect import EffectConfig
from fundusflow.core.tables import ALL_LEVELS
from fundusflow.phases.tables import build_phase_tables
from fundusflow.report.formatting import (
    blank_repeated_cells,
    format_interval,
    format_number,
    format_p_value,
)
from fundusflow.report.shared_tables import (
    build_external_tables,
    build_flow_table,
    build_subgroup_tables,
)
from fundusflow.report.tables import Table
from fundusflow.studies.acquisition_effect.accuracy_tables import build_accuracy_tables
from fundusflow.studies.acquisition_effect.design import AnalysisDesign
from fundusflow.studies.acquisition_effect.formatting import load_results
from fundusflow.studies.acquisition_effect.mixed_tables import build_mixed_model_tables
from fundusflow.studies.acquisition_effect.saliency_report import build_saliency_tables
from fundusflow.studies.base import ResultTables, StudyInputs

# The mean intensity, its dispersion, and each extractor's measures of contrast and entropy.
CONTRAST_FEATURE_PATTERN = (
    "FOS_Mean|FOS_CoefficientOfVariation|FOS_Entropy|GLCM_(Contrast|Correlation)_Mean"
    "|original_(firstorder_Mean|glcm_Contrast|ngtdm_Contrast|ngtdm_Coarseness)"
)
COUNT_NOTE = "Images, with their percentage of the column."


def build_tables(inputs: StudyInputs, config: EffectConfig) -> list[Table]:
    """Build all of the study's tables, in the order of the report."""
    results, design = load_results(inputs)
    tables = [
        build_flow_table(inputs.tables["flow"]),
        _build_distribution_table(results, design),
        _build_split_table(results["splits"], design),
        *build_accuracy_tables(results, design, config.published),
        *build_external_tables(inputs.find_path("external")),
        *build_subgroup_tables(inputs.tables["subgroups"]),
        *build_mixed_model_tables(results, design),
        *_build_feature_tables(results, design),
        *build_saliency_tables(inputs.paths["saliency"]),
    ]
    if calibration_directory := inputs.find_path("calibration"):
        tables += build_phase_tables(calibration_directory)
    return tables


def _build_distribution_table(results: ResultTables, design: AnalysisDesign) -> Table:
    counts, notes = results["distribution"], [COUNT_NOTE]
    is_total = (counts["grade"] == "") & (counts["level"] == ALL_LEVELS)
    total_counts = counts[is_total].set_index("task")["images"]
    for row in results["association"].itertuples():
        task_design = design.tasks[row.task]
        graded_count = task_design.graded_image_count
        clauses = [f"χ² {format_number(row.chi2)}, df {row.df}, p {format_p_value(row.p)}"]
        if graded_count < design.image_count:
            ungraded_count = design.image_count - graded_count
            clauses.append(f"{ungraded_count:,} images have no class in this task")
        if task_design.is_balanced:
            surplus_count = graded_count - total_counts[row.task]
            clauses.append(f"{surplus_count:,} are excluded to balance the classes")
        notes.append(f"Task {row.task}: {'; '.join(clauses)}.")
    notes.append(
        f"χ² tests the association of grade with {design.factor}, as if images were independent."
    )
    title, display = f"Images by grade and {design.factor}", _pivot_counts(counts, {"task": "Task"})
    return Table("distribution", title, counts, display, " ".join(notes), block_column="Task")


def _build_split_table(counts: pd.DataFrame, design: AnalysisDesign) -> Table:
    block_names = counts["task"] + ": fold " + (counts["fold"] + 1).astype("str")
    display = _pivot_counts(counts.assign(block=block_names), {"block": "Task", "split": "Split"})
    display["Split"] = blank_repeated_cells(display, ["Task", "Split"])["Split"]
    return Table(
        "distribution_by_split",
        f"Images by grade, {design.factor} and split",
        counts,
        display,
        f"{COUNT_NOTE} No patient is in two splits of a fold.",
        supplementary=True,
        block_column="Task",
    )


def _pivot_counts(counts: pd.DataFrame, key_headings: dict[str, str]) -> pd.DataFrame:
    """Return one row per key and grade, with one column per level."""
    display_rows = []
    for key_values, block_counts in counts.groupby(list(key_headings), sort=False):
        level_totals = block_counts[block_counts["grade"] == ""].set_index("level")["images"]
        for grade, grade_counts in block_counts.groupby("grade", sort=False):
            cells = [*key_values, grade or "Total"]
            for row in grade_counts.itertuples():
                cell = f"{row.images:,}"
                if grade and row.images:
                    cell += f" ({100 * row.images / level_totals[row.level]:.1f})"
                cells.append(cell)
            cells += [f"{grade_counts[column].iloc[-1]:,}" for column in ("eyes", "patients")]
            display_rows.append(cells)
    levels = counts["level"].unique()[:-1]
    header = [*key_headings.values(), "Grade", *levels, "All", "Eyes", "Patients"]
    return pd.DataFrame(display_rows, columns=header)


def _build_feature_tables(results: ResultTables, design: AnalysisDesign) -> list[Table]:
    if "features" not in results:
        return []
    features, tables = results["features"], []
    contrast_features = features[features["feature"].str.fullmatch(CONTRAST_FEATURE_PATTERN)]
    for name, title, rows, supplementary in (
        ("contrast", f"Contrast and texture by {design.factor}", contrast_features, False),
        ("features", f"Every feature by {design.factor}", features, True),
    ):
        if not len(rows):
            continue
        note = (
            "Mean (SD) at the first level, and each other level's shift from it in those SDs, with "
            "a 95% patient-bootstrap confidence interval."
        )
        if rows["shift"].isna().any():
            note += " NA: the feature is constant at the first level."
        tables.append(Table(name, title, rows, _pivot_shifts(rows), note, supplementary, "Set"))
    return tables


def _pivot_shifts(features: pd.DataFrame) -> pd.DataFrame:
    """Return one row per feature, with one column per level."""
    display_rows = []
    for (table_name, feature), rows in features.groupby(["table", "feature"], sort=False):
        reference_row, *other_rows = rows.itertuples()
        mean, deviation = map(_format_feature_value, (reference_row.mean, reference_row.sd))
        shifts = [format_interval(row.shift, row.low, row.high, 2) for row in other_rows]
        display_rows.append([table_name, feature, f"{mean} ({deviation})", *shifts])
    reference_level, *other_levels = features["level"].unique()
    shift_headings = [f"{level}, shift" for level in other_levels]
    header = ["Set", "Feature", f"{reference_level}, mean (SD)", *shift_headings]
    return pd.DataFrame(display_rows, columns=header)


def _format_feature_value(value: float) -> str:
    """Format three significant digits, or an integer from 1,000 on."""
    return f"{value:.3g}".replace("-", "−") if abs(value) < 1000 else format_number(value, 0)
