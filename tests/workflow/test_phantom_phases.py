"""Phase calibration through the command, from the phantom's pixels and burned-in timers."""

import numpy as np
import pandas as pd
import pytest

from fundusflow.phases.tables import build_phase_text
from projects import run_fundusflow

pytestmark = pytest.mark.slow

CONFIG_TEMPLATE = """
seed: 1
shards: 1
cohorts:
  phantom:
    phantom: {patients: 40, frames: 8, cuts: [80, 300], transition: %s}
studies:
  phase:
    kind: acquisition_effect
    cohort: phantom
    label: grade
    phases:
      scheme: calibrated
      backbone: {model: convnext_atto.d2_in1k, size: 128}
      resamples: 100
    splits: {folds: 1}
"""


def run_calibration(directory, transition):
    (directory / "config.yaml").write_text(CONFIG_TEMPLATE % transition)
    run_fundusflow(directory, "run", "--until", "describe_phases")
    return directory / "results/studies/phase/calibration"


def test_calibration_recovers_step_boundaries(tmp_path):
    calibration_directory = run_calibration(tmp_path, "steps")
    boundaries = pd.read_parquet(calibration_directory / "cuts.parquet")
    # Each patient's boundaries are jittered with an SD of 4%.
    np.testing.assert_allclose(boundaries["seconds"], [80, 300], rtol=0.08)
    assert "show distinct phases" in build_phase_text(calibration_directory).findings[-1]


def test_calibration_reports_smooth_drift_as_no_distinct_phases(tmp_path):
    finding = build_phase_text(run_calibration(tmp_path, "smooth")).findings[-1]
    assert "no distinct phases: smooth drift fits held-out patients better" in finding
