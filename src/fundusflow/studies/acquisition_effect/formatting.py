"""The labels and formats that the study's tables, figures and text share."""

from collections.abc import Mapping

import pandas as pd

from fundusflow.core.tables import ALL_LEVELS
from fundusflow.report.tables import Table
from fundusflow.studies.acquisition_effect.design import AnalysisDesign
from fundusflow.studies.base import ResultTables, StudyInputs

VERDICT_LABELS = {
    "different": "Different",
    "equivalent": "Equivalent",
    "both": "Different, within the margin",
    "inconclusive": "Inconclusive",
}
RESPONSE_LABELS = {"p_max": "top probability", "p_true": "probability of the true class"}
BLOCK_COLUMN = "block"


def load_results(inputs: StudyInputs) -> tuple[ResultTables, AnalysisDesign]:
    """Return the result tables and their design, and leave `inputs` unchanged.

    A table with `arm` and `trained_on` gains the column `model`, with the model's display name.
    """
    design, results = inputs.read_design(AnalysisDesign), dict(inputs.tables)
    level_noun = "phase" if design.is_by_phase else "level"
    for name, table in inputs.tables.items():
        if {"arm", "trained_on"} <= set(table):
            model_names = [
                arm if trained_on == ALL_LEVELS else f"{arm}, one per {level_noun}"
                for arm, trained_on in zip(table["arm"], table["trained_on"], strict=True)
            ]
            results[name] = table.copy()
            results[name].insert(list(table).index("trained_on") + 1, "model", model_names)
    return results, design


def format_block_names(rows: pd.DataFrame) -> pd.Series:
    """Return each row's block heading: its `task`, with its `model` and `response` if present."""
    names = rows["task"] + ": " + rows["model"] if "model" in rows else rows["task"]
    return names + ", " + rows["response"].map(RESPONSE_LABELS) if "response" in rows else names


def build_model_table(
    name: str,
    title: str,
    rows: pd.DataFrame,
    columns: Mapping[str, object],
    note: str,
    *,
    supplementary: bool = False,
    data: pd.DataFrame | None = None,
) -> Table:
    """Build a table whose displayed `columns` align with `rows`, in one block per model.

    The CSV holds `data`, which defaults to `rows`.
    """
    display = pd.DataFrame({BLOCK_COLUMN: format_block_names(rows), **columns})
    data = rows if data is None else data
    return Table(name, title, data, display, note, supplementary, BLOCK_COLUMN)


def format_counts(counts: pd.Series) -> pd.Series:
    """Format `counts` with thousands separators, and a missing one as an empty cell."""
    return counts.map(lambda count: "" if pd.isna(count) else f"{count:,.0f}")


def format_level(level: str) -> str:
    """Return the display name of `level`, which may be ALL_LEVELS."""
    return "All" if level == ALL_LEVELS else level


def format_factor_heading(design: AnalysisDesign) -> str:
    """Return the factor's name with an initial capital, to head a column or label an axis."""
    return design.factor[:1].upper() + design.factor[1:]


def format_confidence_level(confidence_level: float) -> str:
    """Format a confidence level from 0 to 1, as "95%" or "98.33%"."""
    return f"{100 * confidence_level:.4g}%"
