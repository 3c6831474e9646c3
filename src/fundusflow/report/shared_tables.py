"""Tables that do not depend on a study's kind: exclusions, metrics and published values."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fundusflow.core.tables import read_table
from fundusflow.report.formatting import blank_repeated_cells, format_interval
from fundusflow.report.tables import Table

METRIC_NAMES = {
    "accuracy": "Accuracy, %",
    "precision": "Precision, %",
    "recall": "Recall, %",
    "specificity": "Specificity, %",
    "f1": "F1, %",
    "auc": "AUC",
    "pabak": "PABAK",
    "kappa": "Cohen's κ",
    "quadratic_kappa": "Quadratic κ",
    "balanced_accuracy": "Balanced accuracy, %",
    "sensitivity": "Sensitivity, %",
    "ppv": "PPV, %",
    "npv": "NPV, %",
}
MACRO_NOTE = (
    "Test patients, with 95% patient-bootstrap confidence intervals. Precision, recall, F1 and AUC "
    "are means over the classes that occur."
)


def build_flow_table(flow: pd.DataFrame, *, has_patient_ids: bool = True) -> Table:
    """Tabulate a FLOW table. Without patient IDs, only images are counted."""
    steps = [f"Without: {row.step}" if row.removed else row.step for row in flow.itertuples()]
    counts = flow[["removed", "patients", "eyes", "images"]].map("{:,}".format)
    display = pd.DataFrame({"Step": steps, "Images removed": counts["removed"].to_numpy()})
    display = display.replace({"Images removed": {"0": ""}})
    display[["Patients", "Eyes", "Images"]] = counts[["patients", "eyes", "images"]].to_numpy()
    if not has_patient_ids:
        display = display.drop(columns=["Patients", "Eyes"])
    return Table("flow", "Exclusions", flow, display, "Counts are what remains after each step.")


def build_external_flow_table(flow: pd.DataFrame) -> Table:
    """Tabulate the FLOW table of an external cohort."""
    title = "Exclusions from the external cohort"
    return replace(build_flow_table(flow), name="external_flow", title=title, supplementary=True)


def build_audit_table(findings: pd.DataFrame) -> Table:
    """Count the AUDIT rows by problem and action. The table names no file, so it is shareable."""
    counts = findings[findings["action"] != "warning"].value_counts(["problem", "action"])
    data = counts.rename("findings").reset_index()
    display = data.rename(columns=str.capitalize)
    note = "audit.csv, in the cohort's directory, names the files."
    return Table("audit", "Audit findings", data, display, note, supplementary=True)


def pivot_metrics(metrics: pd.DataFrame, keys: Mapping[str, str]) -> pd.DataFrame:
    """Format tidy `metrics` with one row per combination of `keys`, and one column per metric.

    `keys` maps each key column to its heading.
    """
    cells = []
    for metric, estimate, low, high in metrics[["metric", "estimate", "low", "high"]].to_numpy():
        scale, digits = (100, 1) if METRIC_NAMES[metric].endswith("%") else (1, 3)
        cells.append(format_interval(scale * estimate, scale * low, scale * high, digits))
    display = metrics[list(keys)].drop_duplicates()
    for metric, rows in metrics.assign(cell=cells).groupby("metric", sort=False):
        metric_column = rows[[*keys, "cell"]].rename(columns={"cell": METRIC_NAMES[str(metric)]})
        display = display.merge(metric_column, on=list(keys), how="left")
    return display.rename(columns=keys)


def format_reasons_note(table: pd.DataFrame) -> str:
    """Return the sentence that explains a table's NA cells, to append to its note, or ""."""
    reasons = [reason for reason in table["reason"].dropna().unique() if reason]
    return f" NA: {'; '.join(reasons)}." if reasons else ""


def build_external_tables(directory: Path | None, unit: str = "Images") -> list[Table]:
    """Tabulate the output of `analyse_external`. `directory` is None without a `test_cohort`."""
    if directory is None:
        return []
    metrics = read_table(directory / "metrics.parquet")
    keys = {"task": "Task", "arm": "Model"}
    keys |= {"trained_on": "Trained on"} if metrics["trained_on"].nunique() > 1 else {}
    keys |= {"models": "Models", "patients": "Patients", "units": unit}
    display = blank_repeated_cells(pivot_metrics(metrics, keys), ["Task", "Model"])
    note = (
        f"{MACRO_NOTE} Each of an arm's models scored the whole external cohort, with nothing "
        f"refitted; the values are their means.{format_reasons_note(metrics)}"
    )
    return [
        Table("external", "External validation", metrics, display, note),
        build_external_flow_table(read_table(directory / "flow.parquet")),
    ]


def build_subgroup_tables(metrics: pd.DataFrame, unit: str = "Images") -> list[Table]:
    """Tabulate a study's subgroup metrics, which are empty if it names no `subgroups`."""
    if metrics.empty:
        return []
    keys = {"task": "Task", "arm": "Model", "column": "Column", "group": "Group"}
    keys |= {"patients": "Patients", "eyes": "Eyes", "units": unit}
    display = pivot_metrics(metrics, keys)
    display["Model"] = display.pop("Task") + ": " + display["Model"]
    display["Column"] = blank_repeated_cells(display, ["Model", "Column"])["Column"]
    note = (
        f"{MACRO_NOTE} Subgroups are exploratory: their CIs are adjusted neither for "
        f"multiplicity nor for the distribution of grades.{format_reasons_note(metrics)}"
    )
    title = "Performance by subgroup"
    return [Table("subgroups", title, metrics, display, note, block_column="Model")]


def join_published_values(
    published: Mapping[str, object], results: pd.DataFrame, keys: list[str]
) -> pd.DataFrame:
    """Return one row per value in `published`, joined to its row of `results`.

    `published` is nested by the columns `keys`, whose values match case-insensitively. A value
    with no match in `results` keeps its row, with a `reason`.
    """
    rows = pd.DataFrame(_flatten_mapping(published), columns=[*keys, "published"])
    published_index, results_index = (
        pd.MultiIndex.from_frame(table[keys].map(lambda name: str(name).casefold()))
        for table in (rows, results)
    )
    matches = results.drop(columns=keys).set_axis(results_index).reindex(published_index)
    matches = matches.reset_index(drop=True)
    reasons = matches["reason"] if "reason" in matches else pd.Series("", matches.index)
    has_match = published_index.isin(results_index)
    return rows.join(matches).assign(reason=reasons.where(has_match, "not in this run"))


def format_published_note(rows: pd.DataFrame) -> str:
    """Return the note of a table made from `join_published_values`."""
    return f"The published values are those in the config.{format_reasons_note(rows)}"


def _flatten_mapping(mapping: Mapping[str, object]) -> Iterator[tuple[object, ...]]:
    """Yield the keys on the path to each leaf of a nested mapping, followed by the leaf."""
    for key, value in mapping.items():
        for suffix in _flatten_mapping(value) if isinstance(value, Mapping) else [(value,)]:
            yield str(key), *suffix
