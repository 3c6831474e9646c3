"""Which of an exam's frames a model receives."""

from typing import get_args

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fundusflow.config.studies.temporal import ArmName
from fundusflow.config.training import SEQUENCE_ARCHITECTURES, FrameSelectionConfig
from fundusflow.models.exams import select_frames, select_model_frames
from fundusflow.phases.windows import map_times_to_phases, resolve_windows

WINDOWS = resolve_windows("aptos2023")


def select_from_times(times_by_exam, selection="per_phase", count=12, windows=WINDOWS):
    rows = [
        (exam, f"{exam}-{index}", float(seconds))
        for exam, times in times_by_exam.items()
        for index, seconds in enumerate(times)
    ]
    frames = pd.DataFrame(rows, columns=["exam", "image_id", "seconds"]).iloc[::-1]
    frames["phase"] = map_times_to_phases(frames["seconds"].to_numpy(), windows)
    config = FrameSelectionConfig(selection=selection, count=count)
    return select_frames(frames, config, len(windows))


def list_times(frames):
    return frames.groupby("exam")["seconds"].agg(list).to_dict()


@pytest.mark.parametrize(
    ("selection", "count", "expected"),
    [
        ("per_phase", 12, [10, 40, 70, 100, 103, 600, 700]),
        ("per_phase", 3, [100, 103, 700]),
        ("uniform", 3, [10, 70, 700]),
        ("last", 3, [103, 600, 700]),
    ],
)
def test_selection_matches_reference_values(selection, count, expected):
    times = [*range(10, 101, 10), 103, 600, 700]
    assert list_times(select_from_times({"a": times}, selection, count)) == {"a": expected}


@given(
    st.lists(st.lists(st.integers(0, 900), min_size=1, max_size=40), min_size=1, max_size=3),
    st.sampled_from(["per_phase", "uniform", "last"]),
)
def test_selection_keeps_each_exam_and_ignores_other_exams(schedules, selection):
    exams = dict(enumerate(schedules))
    frames = select_from_times(exams, selection)
    assert frames["image_id"].is_unique
    for exam, schedule in exams.items():
        seconds = list_times(frames)[exam]
        assert seconds == sorted(seconds) and seconds[-1] == max(schedule)
        per_phase_count = np.minimum(np.bincount(np.digitize(schedule, [103, 518])), 4).sum()
        expected_count = per_phase_count if selection == "per_phase" else min(12, len(schedule))
        assert len(seconds) == expected_count
    assert list_times(select_from_times({0: exams[0]}, selection))[0] == list_times(frames)[0]


def test_frames_between_phases_are_only_a_fallback():
    exams = {"a": [60, 130, 200], "b": [130, 700]}
    frames = select_from_times(exams, windows=resolve_windows("clinical"))
    assert list_times(frames) == {"a": [60, 200], "b": [130, 700]}


def test_single_frame_architectures_select_last_or_middle_frame():
    exams = {"whole": [50, 150, 250, 350, 800], "gap": [20, 90, 900], "boundary": [200, 518]}
    frames, window = select_from_times(exams), WINDOWS["Recirculation"]
    last_frames = select_model_frames(frames, SEQUENCE_ARCHITECTURES["frame_frozen"], 0)
    middle_frames = select_model_frames(frames, SEQUENCE_ARCHITECTURES["phase_frozen"], 0, window)
    assert list_times(last_frames) == {"whole": [800], "gap": [900], "boundary": [518]}
    assert list_times(middle_frames) == {"whole": [250], "gap": [90], "boundary": [200]}


def test_shuffling_is_a_seeded_permutation():
    frames = select_from_times({"a": range(0, 900, 20)})
    architecture = SEQUENCE_ARCHITECTURES["gru_shuffled"]
    orders = [
        list_times(select_model_frames(frames, architecture, seed))["a"] for seed in (0, 0, 1)
    ]
    assert orders[0] == orders[1] != orders[2]
    assert orders[0] != sorted(orders[0]) == list_times(frames)["a"]


def test_config_accepts_every_architecture():
    assert list(get_args(ArmName)) == list(SEQUENCE_ARCHITECTURES)
