"""One run that receives SIGKILL in each stage, and is restarted each time."""

import re
import signal

import pytest

from faults import (
    STAGE_TRIGGERS,
    STEP_END_TRIGGER,
    assert_recovered,
    create_project,
    run_until_success,
)

pytestmark = pytest.mark.slow


def test_run_killed_in_every_stage_matches_uninterrupted_run(
    tmp_path, instrumented_checkout, reference_project
):
    """Each stage loses its job in the middle of a write, and its next attempt the whole run."""
    faults = {f"{step}.kill_job": trigger for step, trigger in STAGE_TRIGGERS.items()}
    faults |= {f"{step}.kill_run": STEP_END_TRIGGER for step in STAGE_TRIGGERS}
    project = create_project(tmp_path)
    runs = run_until_success(faults, project, instrumented_checkout, "--retries", "1")
    *killed_runs, last_run = (process for process, _ in runs)
    assert {process.returncode for process in killed_runs} == {-signal.SIGKILL}
    resume_count = sum(
        "resuming after epoch" in process.stdout for process in [*killed_runs, last_run]
    )
    assert resume_count >= 2  # the training of images and of exams
    assert_recovered(project, reference_project, instrumented_checkout)


def test_killed_job_is_reported_and_same_command_resumes(tmp_path, instrumented_checkout):
    faults = {"make_phantom.kill_job": STAGE_TRIGGERS["make_phantom"]}
    runs = run_until_success(
        faults, create_project(tmp_path), instrumented_checkout, "--until", "make_phantom"
    )
    first_output, second_output = (process.stdout for process, _ in runs)
    assert re.search(r"fundusflow: A job was killed.*make_phantom\.log", first_output[-2000:])
    assert "was killed" not in second_output
