"""The temporal study's tables."""

import pandas as pd

from fundusflow.config.studies.temporal import TemporalConfig
from fundusflow.phases.tables import build_phase_tables
from fundusflow.report.formatting import blank_repeated_cells, format_intervals, format_number
from fundusflow.report.shared_tables import (
    build_external_flow_table,
    build_flow_table,
    build_subgroup_tables,
    format_published_note,
    format_reasons_note,
    join_published_values,
)
from fundusflow.report.tables import Table
from fundusflow.studies.base import StudyInputs
from fundusflow.studies.temporal.arms import (
    ARM_TITLES,
    JOINT_GAIN,
    MACRO_CLASS,
    SCOPE_COLUMNS,
    select_macro_auc,
)
from fundusflow.studies.temporal.text import evaluate_hypotheses, format_scope

METRIC_HEADINGS = {"auc": "ROC-AUC", "average_precision": "Average precision", "f1": "F1"}
SCHEDULE_HEADINGS = {
    "frames": "Timed frames",
    "chosen": "Frames used",
    "last_seconds": "Last frame, s",
}
QUARTILES = {"median": 0.5, "q1": 0.25, "q3": 0.75}
INTERVAL_NOTE = "Test exams, with 95% patient-bootstrap confidence intervals."
MACRO_NOTE = f"{INTERVAL_NOTE} Scores are means over the classes that occur."


def build_tables(inputs: StudyInputs, config: TemporalConfig) -> list[Table]:
    """Return the study's tables, without those that its arms and settings leave empty."""
    results = inputs.tables
    metrics, differences = results["metrics"], results["differences"]
    subgroups = results["subgroups"].assign(arm=results["subgroups"]["arm"].map(ARM_TITLES))
    tables = [
        _build_exams_table(results["exams"]),
        _build_arms_table(metrics),
        _build_differences_table(differences),
        _build_classes_table(metrics),
        _build_class_gains_table(differences),
        _build_published_table(metrics, config),
        _build_hypotheses_table(evaluate_hypotheses(metrics, differences, config.margin)),
        _build_best_phase_table(results["history"]),
        *build_subgroup_tables(subgroups, "Exams"),
        build_flow_table(results["flow"]),
        build_external_flow_table(results["external_flow"]) if "external_flow" in results else None,
        *build_phase_tables(inputs.get_path("calibration")),
    ]
    return [table for table in tables if table is not None]


def _format_scopes(rows: pd.DataFrame) -> list[str]:
    return [format_scope(*scope) for scope in rows[SCOPE_COLUMNS].to_numpy()]


def _pivot_scores(rows: pd.DataFrame, key_columns: dict[str, pd.Series]) -> pd.DataFrame:
    """Format `rows` with one row per task and value of `key_columns`, and one column per metric."""
    intervals = format_intervals(rows, "estimate", digits=3)
    cells = rows.assign(Task=_format_scopes(rows), **key_columns, cell=intervals)
    display = cells.loc[cells["metric"] == "auc", ["Task", *key_columns]]
    metric_columns = {
        heading: cells["cell"][cells["metric"] == metric].to_numpy()
        for metric, heading in METRIC_HEADINGS.items()
    }
    return display.assign(**metric_columns)


def _build_exams_table(exams: pd.DataFrame) -> Table:
    exams_with_total = pd.concat([exams.assign(truth=-1, **{"class": "All"}), exams])
    exams_with_total["task_index"] = pd.factorize(exams_with_total["task"])[0]
    groups = exams_with_total.groupby(["task_index", "truth", "task", "class"])
    rows = groups.agg(
        patients=("patient", "nunique"),
        exams=("exam", "size"),
        share_lacking_a_phase=("lacks_phase", "mean"),
    )
    display = rows[["patients", "exams"]].rename(columns=str.capitalize)
    for column, heading in SCHEDULE_HEADINGS.items():
        for suffix, quantile in QUARTILES.items():
            rows[f"{column}_{suffix}"] = groups[column].quantile(quantile)
        display[heading] = format_intervals(
            rows, f"{column}_median", f"{column}_q1", f"{column}_q3", digits=0
        )
    display["Lack a phase, %"] = [
        format_number(100 * fraction, 0) for fraction in rows["share_lacking_a_phase"]
    ]
    rows, display = (table.droplevel([0, 1]).reset_index() for table in (rows, display))
    display = display.rename(columns={"task": "Task", "class": "Class"})
    title = "Exams and their acquisition schedules"
    note = "Medians with quartiles. A schedule that differs by class can leak the label."
    return Table("exams", title, rows, display, note, block_column="Task")


def _build_arms_table(metrics: pd.DataFrame) -> Table:
    rows = metrics[metrics["class"] == MACRO_CLASS]
    display = _pivot_scores(rows, {"Arm": rows["arm"].map(ARM_TITLES), "Exams": rows["exams"]})
    standard_deviations, note = select_macro_auc(rows)["sd_of_repeats"], MACRO_NOTE
    if standard_deviations.notna().any():
        display["SD of AUC"] = [format_number(value, 3) for value in standard_deviations]
        note += " The SD is between seeds or, in an external cohort, between all the models."
    note += format_reasons_note(metrics)
    return Table("arms", "Macro scores", rows, display, note, block_column="Task")


def _build_differences_table(differences: pd.DataFrame) -> Table | None:
    rows = differences[differences["class"] == MACRO_CLASS]
    if rows.empty:
        return None
    display = _pivot_scores(rows, {"Question": rows["question"], "Difference": rows["title"]})
    display["Task"] += ": " + display.pop("Question")
    note = (
        f"{MACRO_NOTE} A gain is the GRU's score minus the last frame's.{format_reasons_note(rows)}"
    )
    title = "Paired differences between arms"
    return Table("differences", title, rows, display, note, block_column="Task")


def _build_classes_table(metrics: pd.DataFrame) -> Table:
    rows = metrics[metrics["class"] != MACRO_CLASS]
    key_columns = {
        "Arm": rows["arm"].map(ARM_TITLES),
        "Class": rows["class"],
        "Exams": rows["exams"],
    }
    display = blank_repeated_cells(_pivot_scores(rows, key_columns), ["Arm"])
    note = f"{INTERVAL_NOTE} Each class against the rest.{format_reasons_note(rows)}"
    return Table(
        "classes", "Scores by class", rows, display, note, supplementary=True, block_column="Task"
    )


def _build_class_gains_table(differences: pd.DataFrame) -> Table | None:
    is_class_gain = (differences["contrast"] == JOINT_GAIN) & (differences["class"] != MACRO_CLASS)
    rows = differences[is_class_gain]
    if rows.empty:
        return None
    display = _pivot_scores(rows, {"Class": rows["class"], "Exams": rows["exams"]})
    title = "The joint GRU's gain over the fine-tuned last frame, by class"
    note = INTERVAL_NOTE + format_reasons_note(rows)
    return Table("class_gains", title, rows, display, note, block_column="Task")


def _build_published_table(metrics: pd.DataFrame, config: TemporalConfig) -> Table | None:
    if not config.published:
        return None
    task, keys = config.labels[0], ["arm", "class"]
    is_test_auc = (metrics["split"] == "test") & (metrics["metric"] == "auc")
    scores = metrics[is_test_auc & (metrics["task"] == task)]
    published = {str(arm): aucs for arm, aucs in config.published.items()}
    rows = join_published_values(
        published, scores[[*keys, "estimate", "low", "high", "reason"]], keys
    )
    display = pd.DataFrame({"Arm": rows["arm"].map(ARM_TITLES), "Class": rows["class"]})
    display["Published"] = rows["published"].map(format_number)
    display["This run"] = format_intervals(rows, "estimate", digits=3)
    return Table(
        "published",
        f"ROC-AUC for {task}, as published and in this run",
        rows,
        blank_repeated_cells(display, ["Arm"]),
        f"{INTERVAL_NOTE} {format_published_note(rows)}",
    )


def _build_hypotheses_table(verdicts: pd.DataFrame) -> Table:
    display = verdicts[["claim", "verdict", "evidence"]].rename(columns=str.capitalize)
    display["Task"] = _format_scopes(verdicts)
    title = "The two hypotheses"
    return Table("hypotheses", title, verdicts, display, supplementary=True, block_column="Task")


def _build_best_phase_table(history: pd.DataFrame) -> Table | None:
    selected_epochs = history[history["kept"] & (history["phase"] != "")]
    if selected_epochs.empty:
        return None
    rows = selected_epochs.groupby(["task", "phase"], sort=False).size().reset_index(name="models")
    display = rows.rename(columns=str.capitalize)
    title = "The best single phase"
    note = "The number of folds and seeds that selected each phase, by validation loss."
    return Table("best_phase", title, rows, display, note, supplementary=True, block_column="Task")
