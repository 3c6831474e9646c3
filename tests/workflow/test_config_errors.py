"""A config error stops plain Snakemake before any job, with one message."""

import subprocess

import pytest

from projects import CHECKOUT

CONFIG = """
cohorts:
  clinic:
    images: images
    sheet: grades.csv
    columns: {image: File, patient: MRN}
    labels:
      grade: {column: DR grade, scale: icdr}
studies:
  phase: {kind: acquisition_effect, cohort: clinic, label: grade}
"""


def plan_workflow(directory, config):
    (directory / "images").mkdir()
    (directory / "grades.csv").write_text("File,MRN,DR grade\na.jpg,1,0\n")
    (directory / "config.yaml").write_text(config)
    command = [CHECKOUT / "scripts/with-env", "snakemake", "-n", "-s", CHECKOUT / "Snakefile"]
    arguments = ["--configfile", directory / "config.yaml"]
    (directory / "workdir").mkdir()
    return subprocess.run(
        command + arguments, cwd=directory / "workdir", capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected"),
    [
        ("label: grade}", "lable: grade}", ["studies.phase.lable", "Did you mean 'label'?"]),
        ("images: images", "images: imgs", ["cohorts.clinic.images", "no directory", "imgs"]),
        ("patient: MRN", "patient: MRM", ["columns.patient", "grades.csv", "Did you mean 'MRN'?"]),
        ("cohort: clinic", "cohort: clinc", ["studies.phase.cohort", "Did you mean 'clinic'?"]),
        ("studies:", "seed: 1\nseed: 2\nstudies:", ["config.yaml", "'seed' is set twice"]),
    ],
)
def test_config_error_prints_one_message_with_key_and_fix(
    tmp_path, valid_text, invalid_text, expected
):
    process = plan_workflow(tmp_path, CONFIG.replace(valid_text, invalid_text))
    assert process.returncode != 0
    lines = (process.stdout + process.stderr).strip().splitlines()
    [message] = (line for line in lines if not line.startswith("Using workflow specific profile"))
    assert all(fragment in message for fragment in expected), message


def test_user_config_is_not_merged_with_demo(tmp_path):
    process = plan_workflow(tmp_path, CONFIG)
    assert process.returncode == 0, process.stderr
    assert "rule read_timers" in process.stdout
    assert "rule make_phantom" not in process.stdout


def test_sheet_factor_plans_no_timer_or_phase_rules(tmp_path):
    process = plan_workflow(tmp_path, CONFIG.replace("label: grade}", "label: grade, factor: MRN}"))
    assert "rule train_network" in process.stdout
    assert "rule read_timers" not in process.stdout
    assert "rule assign_phases" not in process.stdout
