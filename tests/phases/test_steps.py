"""The phase steps, from a study's units and splits to its phases, tables and figures."""

from typing import NamedTuple
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

from fundusflow.cohort.splits import build_splits
from fundusflow.config.studies.base import SplitsConfig
from fundusflow.core.errors import UserError
from fundusflow.core.job import Job
from fundusflow.core.records import read_record
from fundusflow.phases.figures import build_phase_figures
from fundusflow.phases.search import search_frames
from fundusflow.phases.tables import build_phase_tables, build_phase_text
from fundusflow.phases.windows import PhaseWindows, build_windows
from fundusflow.report.tables import ReportText
from fundusflow.steps.phases import assign_phases, describe_phases
from fundusflow.synthetic.angiograms import EMBEDDING_BOUNDARIES, simulate_embeddings


class PhaseOutputs(NamedTuple):
    phase_table: pd.DataFrame
    windows: PhaseWindows
    tables: dict[str, pd.DataFrame]
    text: ReportText


def simulate_study(exam_count, fold_count=2, **simulation_options):
    embeddings, units = simulate_embeddings(exam_count, 12, 8, **simulation_options)
    units["image_id"] = units.index.astype(str)
    config = SplitsConfig(folds=fold_count, test=0.2, validation=0.1)
    return embeddings, units, build_splits(units, units["group"] * 0, config, 0)


def run_phase_steps(directory, scheme, embeddings, units, splits):
    directory.mkdir(exist_ok=True)
    inputs = {name: directory / f"{name}.parquet" for name in ("units", "splits", "phases")}
    inputs["windows"] = directory / "phase_windows.json"
    units.to_parquet(inputs["units"])
    splits.to_parquet(inputs["splits"])
    if embeddings is not None:
        inputs["embeddings"] = directory / "embeddings.npy"
        np.save(inputs["embeddings"], embeddings)
    outputs = {
        "table": inputs["phases"],
        "csv": directory / "phases.csv",
        "windows": inputs["windows"],
        "calibration": directory / "calibration",
    }
    job = Job(inputs, outputs, directory / "cache", wildcards={"study": "s"})
    assign_phases(job, scheme=scheme)
    describe_phases(job, phases={"scheme": scheme, "resamples": 20}, seed=0)
    return PhaseOutputs(
        pd.read_parquet(inputs["phases"]),
        read_record(PhaseWindows, inputs["windows"]),
        {table.name: table.data for table in build_phase_tables(outputs["calibration"])},
        build_phase_text(outputs["calibration"]),
    )


def list_figure_names(directory):
    return [plot.name for plot in build_phase_figures(directory / "calibration")]


def test_each_fold_uses_its_reported_boundaries(tmp_path):
    embeddings, units, splits = simulate_study(200)
    units.loc[:4, "seconds"] = np.nan
    outputs = run_phase_steps(tmp_path, "calibrated", embeddings, units, splits)
    reported_seconds = outputs.tables["phase_cuts"].set_index("fold")["seconds"]
    phase_names = np.array(["Venous", "Recirculation", "Late"])
    for fold, rows in outputs.phase_table.groupby("fold"):
        boundaries = reported_seconds[fold]
        np.testing.assert_allclose(boundaries, EMBEDDING_BOUNDARIES, rtol=0.15)
        expected = phase_names[np.digitize(rows["seconds"], boundaries)]
        assert list(rows["phase"]) == [""] * 5 + list(expected[5:])
        assert outputs.windows.get_windows(fold) == build_windows(*boundaries)
    assert outputs.tables["phase_frames"]["frames"].sum() == len(units) - 5
    assert "show distinct phases" in outputs.text.findings[-1]
    assert list_figure_names(tmp_path) == ["phase_times", "phase_surface", "phase_course"]


def test_describe_phases_reuses_stored_boundaries(tmp_path, monkeypatch):
    search_spy = Mock(wraps=search_frames)
    monkeypatch.setattr("fundusflow.steps.phases.search_frames", search_spy)
    study = simulate_study(60, fold_count=3)
    calibrated_outputs = run_phase_steps(tmp_path / "calibrated", "calibrated", *study)
    assert search_spy.call_count == 3 + 1  # once per fold, and once more for the surface
    clinical_outputs = run_phase_steps(tmp_path / "clinical", "clinical", *study)
    pd.testing.assert_frame_equal(
        calibrated_outputs.tables["phase_cuts"],
        clinical_outputs.tables["phase_cuts"],
        check_exact=True,
    )


def test_fixed_windows_are_stored_for_each_fold(tmp_path):
    _, units, splits = simulate_study(30)
    outputs = run_phase_steps(tmp_path, {"Late": [300], "Early": [20, 60]}, None, units, splits)
    expected = {"Early": [20, 60], "Late": [300]}
    assert outputs.windows.windows == {"0": expected, "1": expected}
    assert list(outputs.windows.get_windows(1).values()) == [(20, 60), (300, np.inf)]


def test_calibration_uses_only_training_patients(tmp_path):
    embeddings, units, splits = simulate_study(60, fold_count=1)
    expected = run_phase_steps(tmp_path / "a", "calibrated", embeddings, units, splits).tables
    is_held_out = (splits["split"] != "train").to_numpy()
    embeddings[is_held_out] = 100 * (units["seconds"].to_numpy()[is_held_out, None] > 30)
    tables = run_phase_steps(tmp_path / "b", "calibrated", embeddings, units, splits).tables
    for name in ("phase_cuts", "phase_separability", "phase_drift"):
        pd.testing.assert_frame_equal(tables[name], expected[name])


def test_smooth_drift_is_reported_as_no_distinct_phases(tmp_path):
    study = simulate_study(100, 1, transition="smooth")
    text = run_phase_steps(tmp_path, "calibrated", *study).text
    assert "no distinct phases" in text.findings[-1]
    assert "only a convenient division" in text.warnings[-1]


def test_too_few_exams_fail_calibrated_scheme_and_warn_for_fixed_scheme(tmp_path):
    with pytest.raises(UserError, match="too few exams"):
        run_phase_steps(tmp_path, "calibrated", *simulate_study(30))
    outputs = run_phase_steps(tmp_path, "clinical", *simulate_study(30))
    assert list(outputs.tables) == ["phase_frames"]
    assert "too few exams" in outputs.text.warnings[0]
    assert list_figure_names(tmp_path) == ["phase_times"]


def test_failed_cross_validation_gives_warning(tmp_path):
    outputs = run_phase_steps(tmp_path, "calibrated", *simulate_study(32, fold_count=1))
    assert list(outputs.tables) == ["phase_frames", "phase_cuts"]
    assert "could not be checked" in outputs.text.warnings[-1]
    assert len(list_figure_names(tmp_path)) == 2


def test_frames_outside_windows_are_counted(tmp_path):
    _, units, splits = simulate_study(30)
    tables = run_phase_steps(tmp_path, "clinical", None, units, splits).tables
    windows = [(25, 120), (150, 360), (420, 600)]
    phase_counts = [units["seconds"].between(*window).sum() for window in windows]
    assert list(tables["phase_frames"]["frames"]) == [*phase_counts, len(units) - sum(phase_counts)]
