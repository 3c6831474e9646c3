"""Phases as time windows, and the records that store a study's windows and their calibration.

Every environment that trains or predicts imports this module, so it needs only NumPy and pandas.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from fundusflow.core.records import Record, read_record
from fundusflow.core.tables import read_table_directory

# Each phase's start and end in seconds since injection, earliest first. The end may be infinite.
Windows = dict[str, tuple[float, float]]
# The same in JSON, which has no infinity: a window without an end is `[start]`.
StoredWindows = dict[str, list[float]]
# A scheme's name, a list of boundaries, or windows by name.
Scheme = str | Sequence[float] | Mapping[str, Sequence[float]]
DriftVerdict = Literal["steps", "smooth", "unclear", "unchanging"]

PHASE_NAMES = ("Venous", "Recirculation", "Late")
CLINICAL_WINDOWS: Windows = dict(zip(PHASE_NAMES, [(25, 120), (150, 360), (420, 600)], strict=True))
APTOS_BOUNDARIES = (103, 518)
# The stored names of schemes. CUSTOM_SCHEME stands for the user's own boundaries or windows.
CALIBRATED_SCHEME, CUSTOM_SCHEME, EQUAL_COUNT_SCHEME = "calibrated", "own", "equal count"
SUMMARY_FILE = "summary.json"


class BoundaryEstimate(Record):
    """The two phase boundaries that best separate a set of frames."""

    boundaries: tuple[float, float]  # seconds since injection
    pillai_trace: float
    # Whether moving each boundary by one more candidate would leave a phase too small.
    is_constrained: tuple[bool, bool]
    component_count: int  # the principal components of the embeddings that the search used


class PhaseWindows(Record):
    """The content of a study's `work/phase_windows.json`. Both mappings are keyed by fold."""

    windows: dict[str, StoredWindows]
    estimates: dict[str, BoundaryEstimate] = {}  # empty for a fixed scheme

    def get_windows(self, fold: int) -> Windows:
        """Return the windows of `fold`."""
        return resolve_windows(self.windows[str(fold)])


class CalibrationSummary(Record):
    """The content of a study's `calibration/summary.json`."""

    scheme: str
    phase_names: list[str] = Field(validation_alias="names", serialization_alias="names")
    # The formatted windows of a fixed scheme. Calibrated ones differ by fold, so they have none.
    window_labels: list[str] = Field(validation_alias="spans", serialization_alias="spans")
    backbone: str
    resample_count: int = Field(validation_alias="resamples", serialization_alias="resamples")
    # Why the search or its cross-validation failed, as a clause; empty if neither did.
    failure_reason: str = Field(default="", validation_alias="reason", serialization_alias="reason")
    verdict: DriftVerdict | Literal[""] = ""


class CalibrationResults(NamedTuple):
    """The content of a study's `calibration` directory.

    `tables` always has `frames`. It has `cuts` and `surface` if the search succeeded, and
    `separability`, `drift` and `course` if its cross-validation did too.
    """

    summary: CalibrationSummary
    tables: dict[str, pd.DataFrame]


def read_calibration(calibration_directory: Path) -> CalibrationResults:
    """Read the summary and the tables in `calibration_directory`."""
    return CalibrationResults(
        read_record(CalibrationSummary, calibration_directory / SUMMARY_FILE),
        read_table_directory(calibration_directory),
    )


def build_windows(*boundaries: float, names: Sequence[str] = PHASE_NAMES) -> Windows:
    """Return contiguous windows from 0 s onwards, divided at the ascending `boundaries`."""
    return dict(zip(names, pairwise([0, *boundaries, math.inf]), strict=True))


def resolve_windows(scheme: Scheme) -> Windows:
    """Return the windows of any scheme but `calibrated`, or of StoredWindows, earliest first."""
    if isinstance(scheme, str):
        return {"clinical": CLINICAL_WINDOWS, "aptos2023": build_windows(*APTOS_BOUNDARIES)}[scheme]
    if isinstance(scheme, Mapping):
        windows = {name: (limits[0], [*limits, math.inf][1]) for name, limits in scheme.items()}
        return dict(sorted(windows.items(), key=lambda item: item[1]))
    boundaries = sorted(scheme)
    names = [format_window(*limits) for limits in pairwise([0, *boundaries, math.inf])]
    return build_windows(*boundaries, names=names)


def serialize_windows(windows: Windows) -> StoredWindows:
    """Convert `windows` to their JSON form, which `resolve_windows` converts back."""
    return {
        name: [float(seconds) for seconds in limits if math.isfinite(seconds)]
        for name, limits in windows.items()
    }


def format_window(start: float, end: float) -> str:
    """Format a window's limits, as "25–120 s" or "300 s on"."""
    return f"{start:g}–{end:g} s" if end < math.inf else f"{start:g} s on"


def map_times_to_phases(seconds: np.ndarray, windows: Windows) -> np.ndarray:
    """Return the phase of each time, or "" in a gap. A time in two windows takes the later."""
    phases = np.full(len(seconds), "", object)
    for name, (start, end) in windows.items():
        phases[(seconds >= start) & (seconds <= end)] = name
    return phases


def list_phases(phase_table: pd.DataFrame) -> list[str]:
    """Return the phases that occur in a PHASES table, earliest first."""
    earliest_seconds = phase_table[phase_table["phase"] != ""].groupby("phase")["seconds"].min()
    return list(earliest_seconds.sort_values().index)
