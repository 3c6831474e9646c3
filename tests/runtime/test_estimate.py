"""The time estimate against closed-form values."""

from dataclasses import replace

import pytest

from fundusflow.cohort.metadata import CohortSize
from fundusflow.project.loading import resolve_config
from fundusflow.runtime.engine import WorkflowJob
from fundusflow.runtime.estimate import (
    BFLOAT16_SPEEDUP,
    CPU_EFFICIENCY,
    STARTUP_SECONDS,
    Machine,
    estimate_rules,
)

SIZE, MACHINE = CohortSize(images=3000, exams=100, megapixels=1), Machine("cpu", 1, 100)
TRAINING = {"epochs": 10, "mirror_views": False}
STAGING = {"kind": "staging", "splits": {"validation": 0}, "training": TRAINING}
STAGING["backbones"] = {"A": {"model": "convnext_tiny", "size": 224}}


@pytest.fixture
def count_passes(tmp_path):
    """A function that returns a training job's time, in float32 forward passes per image."""

    def estimate_passes(study, arm="A", size=SIZE, machine=MACHINE, gflops=9):
        cohort = {"images": ".", "labels": {"g": {"column": "g", "scale": "icdr"}}}
        studies = {"s": study | {"cohort": "c", "label": "g"}}
        config = resolve_config({"cohorts": {"c": cohort}, "studies": studies}, tmp_path / "c.yaml")
        jobs = [WorkflowJob("train_network", {"study": "s", "arm": arm})]
        [estimate] = estimate_rules(jobs, config, {"c": size}, machine)
        total_gflops = (estimate.seconds - STARTUP_SECONDS) * CPU_EFFICIENCY * machine.core_gflops
        return pytest.approx(total_gflops / gflops / size.images)

    return estimate_passes


def test_estimate_counts_refit_holdouts_and_given_split(count_passes):
    assert count_passes(STAGING) == (5 * 0.8 + 1) * 30 + 1
    assert count_passes(STAGING | {"holdouts": 3, "refit": False}) == 3 * 0.8 * 30 + 3 * 0.2
    assert count_passes(STAGING, size=SIZE.replace(given_test_fraction=0.25)) == 0.75 * 30 + 0.25


def test_bfloat16_accelerates_training_but_not_inference(count_passes):
    machine = replace(MACHINE, has_bfloat16=True)
    assert count_passes(STAGING, machine=machine) == 150 / BFLOAT16_SPEEDUP + 1
    full_precision_study = STAGING | {"training": TRAINING | {"precision": "full"}}
    assert count_passes(full_precision_study, machine=machine) == 151


@pytest.mark.parametrize(
    ("arm", "frame_count"), [("gru_joint", 12), ("frame_finetuned", 1), ("gru_frozen", 0)]
)
def test_sequence_arm_trains_on_selected_frames_only(count_passes, arm, frame_count):
    study = {"kind": "temporal", "splits": {"validation": 0}, "training": {"epochs": 10}}
    assert count_passes(study, arm, gflops=11) == 121 * frame_count / 30
