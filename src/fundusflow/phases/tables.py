"""The tables and the report text about a study's phases."""

from pathlib import Path

import pandas as pd

from fundusflow.phases.windows import (
    CALIBRATED_SCHEME,
    CUSTOM_SCHEME,
    EQUAL_COUNT_SCHEME,
    CalibrationSummary,
    read_calibration,
)
from fundusflow.report.formatting import (
    format_interval,
    format_intervals,
    format_list,
    format_number,
)
from fundusflow.report.tables import ReportText, Table

MEASURE_LABELS = {
    "pillai": "Pillai's trace",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro-F1",
}
SCHEME_LABELS = {
    "aptos2023": "APTOS 2023",
    EQUAL_COUNT_SCHEME: "equal-count",
    CUSTOM_SCHEME: "configured",
}
DRIFT_MODEL_LABELS = {
    "constant": "No change",
    "steps": "Three steps",
    "spline": "Spline in log time",
}
DRIFT_FINDINGS = {
    "steps": "The frames show distinct phases: three steps fit held-out patients better than "
    "smooth drift does",
    "smooth": "The frames show no distinct phases: smooth drift fits held-out patients better "
    "than three steps do",
    "unclear": "The frames show no distinct phases that can be distinguished from smooth drift: "
    "the two fit held-out patients about equally well",
    "unchanging": "The frames show no distinct phases: neither steps nor drift predict their "
    "embeddings in held-out patients",
}
CROSS_VALIDATION_NOTE = (
    "Patient-grouped 5-fold cross-validation within each fold's training patients, with the "
    "whitening and the search repeated every time. The 95% CIs are from a patient bootstrap, "
    "conditional on the fits."
)


def build_phase_tables(calibration_directory: Path) -> list[Table]:
    """Build the tables of frames by phase and, where they were computed, of the calibration."""
    summary, results = read_calibration(calibration_directory)
    tables = [_build_frame_table(results["frames"], summary)]
    if "cuts" in results:
        tables.append(_build_boundary_table(results["cuts"], summary))
    if "drift" in results:
        tables.append(_build_separability_table(results["separability"]))
        tables.append(_build_drift_table(results["drift"], summary.verdict))
    return tables


def build_phase_text(calibration_directory: Path) -> ReportText:
    """Build the findings, warnings and methods that accompany `build_phase_tables`."""
    summary, results = read_calibration(calibration_directory)
    text = _describe_windows(results["frames"], summary)
    if "cuts" in results:
        text += _describe_boundaries(results["cuts"], summary)
    if "drift" in results:
        text += _describe_separability(results["separability"])
        text += _describe_drift(results["drift"], summary.verdict)
    if summary.failure_reason and "cuts" in results:
        text.warnings.append(
            "The calibrated phase boundaries could not be checked on held-out patients, so nothing "
            "shows that they mark distinct phases. With a fifth of the patients held out, "
            f"{summary.failure_reason}."
        )
    elif summary.failure_reason:
        text.warnings.append(
            f"No phase boundaries were calibrated, because {summary.failure_reason}."
        )
    return text


def _build_frame_table(frames: pd.DataFrame, summary: CalibrationSummary) -> Table:
    phase_names = summary.phase_names + [""] * bool((frames["phase"] == "").any())
    counts = frames.groupby("phase").agg(frames=("exam", "size"), exams=("exam", "nunique"))
    counts = counts.reindex(phase_names, fill_value=0).reset_index()
    counts["phase"] = counts["phase"].replace("", "Outside the windows")
    if summary.window_labels:
        window_labels = pd.Series(summary.window_labels).reindex(counts.index, fill_value="")
        counts.insert(1, "window", window_labels)
        note = ""
    else:
        note = "A frame is counted under the phase boundaries of the fold that tests it."
    display = counts.rename(columns=str.capitalize)
    return Table("phase_frames", "Frames and exams in each phase", counts, display, note)


def _describe_windows(frames: pd.DataFrame, summary: CalibrationSummary) -> ReportText:
    text = ReportText()
    if summary.window_labels:
        text.methods.append(
            f"Phases were the windows {format_list(summary.window_labels)} after injection; "
            f"{(frames['phase'] == '').sum():,} of {len(frames):,} timed frames fell outside them."
        )
    observed_phases = set(frames["phase"])
    if empty_phases := [name for name in summary.phase_names if name not in observed_phases]:
        text.warnings.append(f"These phases have no frames: {format_list(empty_phases)}.")
    return text


def _build_boundary_table(boundaries: pd.DataFrame, summary: CalibrationSummary) -> Table:
    formatted_rows = boundaries.assign(text=format_intervals(boundaries, "seconds"))
    formatted_rows["text"] += formatted_rows["constrained"].map({True: " *", False: ""})
    first_rows, second_rows = (rows.reset_index() for _, rows in formatted_rows.groupby("cut"))
    display = pd.DataFrame(
        {
            "Fold": first_rows["fold"] + 1,
            "Training exams": first_rows["exams"],
            "First boundary, s (95% CI)": first_rows["text"],
            "Second boundary, s (95% CI)": second_rows["text"],
            "Pillai's trace": first_rows["pillai"].map(format_number),
        }
    )
    note = f"The CIs repeat the search on {summary.resample_count} resamples of the patients."
    if boundaries["resamples"].min() < summary.resample_count:
        note += f" In one fold only {boundaries['resamples'].min()} of them had enough exams."
    if boundaries["constrained"].any():
        note += " * At the limit set by the minimum phase size."
    return Table("phase_cuts", "Calibrated phase boundaries", boundaries, display, note)


def _describe_boundaries(boundaries: pd.DataFrame, summary: CalibrationSummary) -> ReportText:
    if (fold_count := boundaries["fold"].nunique()) > 1:
        median_seconds = boundaries.groupby("cut")["seconds"].median()
        locations = " and ".join(f"{seconds:.0f} s" for seconds in median_seconds)
        locations += f" (medians of {fold_count} folds)"
    else:
        locations = " and ".join(f"{cell} s" for cell in format_intervals(boundaries, "seconds"))
    usage_note = "" if summary.scheme == CALIBRATED_SCHEME else " The study does not use them."
    text = ReportText([f"The calibrated phase boundaries are at {locations}.{usage_note}"])
    text.methods.append(
        "Two phase boundaries were calibrated on each fold's training patients by maximising "
        f"Pillai's trace of frozen {summary.backbone} embeddings, with burned-in text removed, "
        f"each exam weighted equally, and up to {boundaries['dimensions'].max()} principal "
        "components."
    )
    if boundaries["constrained"].any():
        text.warnings.append(
            "A calibrated phase boundary lies at the limit set by the minimum phase size, so it "
            "may reflect that limit and not the images."
        )
    return text


def _build_separability_table(separability: pd.DataFrame) -> Table:
    scheme_labels = [
        f"{label[0].upper()}{label[1:]} ({first_seconds:.0f}, {second_seconds:.0f} s)"
        for label, first_seconds, second_seconds in zip(
            separability["scheme"].replace(SCHEME_LABELS),
            separability["first"],
            separability["second"],
            strict=True,
        )
    ]
    differences = pd.Series(
        format_intervals(separability, "lead", "lead_low", "lead_high", digits=3)
    )
    is_reference = separability["scheme"] != CALIBRATED_SCHEME
    display = pd.DataFrame(
        {
            "Measure": separability["measure"].map(MEASURE_LABELS),
            "Boundaries": scheme_labels,
            "Held out (95% CI)": format_intervals(separability, "estimate", digits=3),
            "Calibrated minus these": differences.where(is_reference, ""),
        }
    )
    display = display.iloc[pd.factorize(separability["measure"])[0].argsort(kind="stable")]
    note = f"Equal-prior shrinkage LDA on identical frames. {CROSS_VALIDATION_NOTE}"
    if (separability["reason"] != "").any():
        note += f" NA: {separability['reason'].max()}."
    title = "Held-out separability of the phases"
    return Table("phase_separability", title, separability, display, note, block_column="Measure")


def _describe_separability(separability: pd.DataFrame) -> ReportText:
    comparisons = []
    for row in separability[separability["measure"] == "pillai"].dropna(subset="lead").itertuples():
        if row.lead_low > 0 or row.lead_high < 0:
            relation = "better than" if row.lead > 0 else "worse than"
        else:
            relation = "not significantly differently from"
        scheme_label = SCHEME_LABELS.get(row.scheme, row.scheme)
        difference = format_interval(row.lead, row.lead_low, row.lead_high, 2)
        comparisons.append(
            f"{relation} the {scheme_label} boundaries, a difference of {difference}"
        )
    finding = (
        "By held-out Pillai's trace, the calibrated phase boundaries separate frames "
        f"{'; '.join(comparisons)}."
    )
    return ReportText([finding] if comparisons else [])


def _format_excess_errors(drift: pd.DataFrame) -> pd.Series:
    return pd.Series(format_intervals(drift, "excess", "excess_low", "excess_high", digits=3))


def _build_drift_table(drift: pd.DataFrame, verdict: str) -> Table:
    display = pd.DataFrame(
        {
            "Model": drift["model"].map(DRIFT_MODEL_LABELS),
            "Terms": drift["freedom"],
            "Held-out error": [format_number(error, 3) for error in drift["error"]],
            "Minus steps (95% CI)": _format_excess_errors(drift).mask(
                drift["model"] == "steps", ""
            ),
        }
    )
    note = (
        "Error is the squared distance of a whitened embedding from its prediction, with each exam "
        "weighted equally. The spline is the best of those with 2 to 6 terms. "
        f"{CROSS_VALIDATION_NOTE}"
    )
    title = "Steps against smooth drift"
    return Table("phase_drift", title, drift.assign(verdict=verdict), display, note)


def _describe_drift(drift: pd.DataFrame, verdict: str) -> ReportText:
    spline_excess = _format_excess_errors(drift).iloc[-1]
    text = ReportText([f"{DRIFT_FINDINGS[verdict]}; the spline's excess error is {spline_excess}."])
    if verdict != "steps":
        text.warnings.append(
            "Without distinct phases, the calibrated boundaries are only a convenient division of "
            "time, and may reflect when the frames were acquired."
        )
    return text
