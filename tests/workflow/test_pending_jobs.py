"""The pending jobs that `release` and `check` rely on, and the privacy of command lines."""

import json
import subprocess
import time
from contextlib import suppress

import psutil
import pytest

from fundusflow.core.errors import UserError
from fundusflow.runtime.engine import WorkflowJob, list_pending_jobs
from projects import CHECKOUT, run_fundusflow

RECORD_NUMBER = "MRN7731905"
CONFIG = f"""
shards: 1
cohorts:
  clinic:
    images: images
    sheet: grades.csv
    columns: {{image: File, patient: MRN}}
    labels: {{grade: {{column: Grade, scale: icdr}}}}
    exclude: &withdrawn {{withdrawn: {{column: MRN, is: [{RECORD_NUMBER}]}}}}
studies:
  stage: {{kind: staging, cohort: clinic, label: grade, exclude: *withdrawn}}
"""


@pytest.fixture
def config_path(tmp_path, monkeypatch):
    """The config of a project that has never run, which is the working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "images").mkdir()
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / "images" / name).touch()
    (tmp_path / "grades.csv").write_text(f"File,MRN,Grade\na.jpg,{RECORD_NUMBER},0\nb.jpg,X,1\n")
    (tmp_path / "config.yaml").write_text(CONFIG)
    return tmp_path / "config.yaml"


@pytest.fixture
def set_profile(tmp_path, monkeypatch):
    """A function that sets the user's default Snakemake profile."""

    def write_profile(text):
        (tmp_path / "site.yaml").write_text(text)
        monkeypatch.setenv("SNAKEMAKE_PROFILE", str(tmp_path / "site.yaml"))

    return write_profile


@pytest.mark.parametrize("quiet", ["rules", "all", "[rules, progress]"])
def test_pending_jobs_are_listed_under_quiet_profile(config_path, set_profile, quiet):
    set_profile(f"quiet: {quiet}")
    jobs = list_pending_jobs(config_path)
    assert WorkflowJob("scan_images", {"cohort": "clinic", "shard": "0"}) in jobs
    rules = {job.rule for job in jobs}
    assert "write_manifest" in rules and "all" not in rules


@pytest.mark.parametrize("profile", ["omit-from: [index_cohort]", "list-rules: true", "retries: x"])
def test_incomplete_plan_raises_user_error(config_path, set_profile, profile):
    set_profile(profile)
    with pytest.raises(UserError, match="no complete plan"):
        list_pending_jobs(config_path)


def test_no_shell_command_contains_excluded_record_number(config_path):
    output = run_fundusflow(".", "run", "--dry-run", "--printshellcmds", "--profile", "slurm")
    assert "launch.py" in output and RECORD_NUMBER not in output
    paths = list(config_path.parent.glob(".snakemake/fundusflow-calls/*.json"))
    functions = {
        json.loads(p.read_text())["function"] for p in paths if RECORD_NUMBER in p.read_text()
    }
    assert {name.partition(":")[2] for name in functions} >= {"index_cohort", "select_sample"}
    assert all(path.stat().st_mode & 0o077 == 0 for path in paths)


@pytest.mark.slow
def test_process_list_never_shows_excluded_record_number(config_path):
    command = [CHECKOUT / "scripts/with-env", "fundusflow", "run", "--until", "index_cohort"]
    command_lines = set()
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    command_lines.add(" ".join(child.cmdline()))
            time.sleep(0.02)
    assert process.returncode == 0
    assert any("launch.py" in line for line in command_lines)
    assert not any(RECORD_NUMBER in line for line in command_lines)
