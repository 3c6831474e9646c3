"""The selection of exams and frames, and the benchmark's schedule file."""

import json

import numpy as np
import pandas as pd
import pytest

from fundusflow.config.labels import Label
from fundusflow.core.errors import UserError
from fundusflow.core.records import read_record, write_record
from fundusflow.core.tables import IMAGES, SPLITS, TIMESTAMPS, read_table, write_table
from fundusflow.phases.windows import PhaseWindows, resolve_windows, serialize_windows
from fundusflow.project.loading import resolve_config
from fundusflow.studies.temporal.sample import (
    TemporalDesign,
    apply_schedule,
    list_frames,
    read_schedule,
)
from studies.stages import StudyRunner, build_study_config

SCHEDULE_EXAM = {"exam": "Train/Train/2_L", "frames": [{"file": "1.jpg", "elapsed_seconds": 58.0}]}
FRAME_COUNTS = [1, 20, 2, 5, 3, 7, 4, 1, 6, 3]
APTOS_WINDOWS = serialize_windows(resolve_windows("aptos2023"))


@pytest.fixture
def frames():
    """The IMAGES and TIMESTAMPS columns of ten patients, with one exam each."""
    rng, rows = np.random.default_rng(0), []
    for patient_index, frame_count in enumerate(FRAME_COUNTS):
        exam = dict.fromkeys(("patient", "patient_id", "group", "eye", "exam"), f"P{patient_index}")
        exam |= {"label.y": patient_index % 2, "sheet.Age": str(40 + patient_index)}
        for frame_index, seconds in enumerate(rng.uniform(20, 900, frame_count)):
            name = f"{patient_index}_{frame_index}.png"
            rows.append({"image": name, "image_id": name, "seconds": seconds, **exam})
    empty_columns = ["side", "visit", "given_split", "camera", "field", "excluded", "orientation"]
    return pd.DataFrame(rows).assign(width=32, height=32, **dict.fromkeys(empty_columns, ""))


def create_runner(directory, frames, **settings):
    settings = {"label": "y", "splits": {"folds": 1, "test": 0.3}} | settings
    runner = StudyRunner(directory, build_study_config("temporal", **settings))
    write_table(frames.drop(columns="seconds"), runner.get_path("images"), IMAGES)
    timestamps = frames.assign(source="", status="", excluded="")[TIMESTAMPS.names]
    write_table(timestamps, runner.get_path("timestamps"), TIMESTAMPS)
    runner.write_metadata({"y": Label(classes=["no", "yes"], codes=["0", "1"])})
    windows = {str(fold): APTOS_WINDOWS for fold in range(runner.config.splits.folds)}
    write_record(PhaseWindows(windows=windows), runner.get_path("windows"))
    return runner


def select_exams(runner, date_order=None):
    runner.select_sample(date_order)
    return set(read_table(runner.get_path("units"))["exam"])


def parse_schedule(directory, content):
    path = directory / "schedule.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return read_schedule(path)


def test_flow_accounts_for_every_frame(frames, tmp_path):
    runner = create_runner(tmp_path, frames, exclude={"old": {"column": "Age", "at_least": 49}})
    runner.select_sample()
    runner.plan_study()
    removed_counts = read_table(runner.get_path("flow")).set_index("step")["removed"]
    assignments = read_table(runner.get_path("assignments"))
    assert removed_counts["old"] == 3
    assert assignments["exam"].nunique() == 9
    assert removed_counts.sum() + len(assignments) == sum(FRAME_COUNTS)
    assert set(assignments["phase"][assignments["seconds"] > 518]) == {"Late"}
    assert read_record(TemporalDesign, runner.get_path("design")).phase_count == 3


def test_plan_and_frame_list_use_the_windows_of_each_fold(frames, tmp_path):
    runner = create_runner(tmp_path, frames, splits={"folds": 2})
    boundaries = [300, 600]
    windows = {
        str(fold): {"Early": [0, boundary], "Late": [boundary]}
        for fold, boundary in enumerate(boundaries)
    }
    write_record(PhaseWindows(windows=windows), runner.get_path("windows"))
    runner.select_sample()
    runner.plan_study()
    assignments = read_table(runner.get_path("assignments"))
    is_late = assignments["seconds"] >= np.take(boundaries, assignments["fold"])
    assert ((assignments["phase"] == "Late") == is_late).all()
    job = runner.build_job(
        runner.get_paths("units", "splits", "windows"), {"frames": tmp_path / "frames.csv"}
    )
    list_frames(job, selection=runner.config.frames)
    frame_list = pd.read_csv(tmp_path / "frames.csv")
    pd.testing.assert_frame_equal(frame_list, assignments[frame_list.columns])


def test_plan_rejects_fold_without_test_exam(frames, tmp_path):
    runner = create_runner(tmp_path, frames, splits={"folds": 2})
    runner.select_sample()
    splits = read_table(runner.get_path("splits"))
    splits.loc[splits["fold"] == 1, "split"] = "train"
    write_table(splits, runner.get_path("splits"), SPLITS)
    with pytest.raises(UserError, match=r"studies\.s: fold 1 has no test exam"):
        runner.plan_study()


def test_sample_of_single_frame_exams_is_rejected(frames, tmp_path):
    with pytest.raises(UserError, match="each exam has only one frame"):
        create_runner(tmp_path, frames.drop_duplicates("exam")).select_sample()


def test_conditions_parse_dates_in_cohort_date_order(frames, tmp_path):
    frames["sheet.Date"] = np.where(frames["exam"] == "P1", "01/03/2024", "03/01/2024")
    exclude = {"late": {"column": "Date", "at_least": "2024-02-01"}}
    runner = create_runner(tmp_path, frames, exclude=exclude)
    assert select_exams(runner, "dmy") == set(frames["exam"]) - {"P1"}
    with pytest.raises(UserError, match=r"studies\.s: exclude\.late: .*ambiguous date"):
        select_exams(runner)


def test_first_visit_condition_counts_excluded_visits(frames, tmp_path):
    frames["patient_id"] = frames["exam"].replace("P1", "P0")
    frames["visit"] = np.where(frames["exam"] == "P1", "2", "1")
    frames.loc[frames["exam"] == "P0", "excluded"] = "unreadable"
    runner = create_runner(tmp_path, frames, include={"baseline": {"visit": "first"}})
    assert select_exams(runner) == set(frames["exam"]) - {"P0", "P1"}


def test_exam_takes_grade_of_any_included_frame_and_rejects_conflicts(frames, tmp_path):
    frames["label.y"] = frames["label.y"].mask(frames["exam"].duplicated())
    frames.loc[frames["image"] == "3_0.png", "excluded"] = "unreadable"  # P3's only graded frame
    runner = create_runner(tmp_path, frames)
    assert select_exams(runner) == set(frames["exam"]) - {"P3"}
    units = read_table(runner.get_path("units"))
    assert units["label.y"][units["exam"] == "P1"].tolist() == [1] * FRAME_COUNTS[1]
    frames.loc[frames["image"] == "1_1.png", "label.y"] = 0
    with pytest.raises(UserError, match="frames of 1 differ"):
        create_runner(tmp_path, frames).select_sample()


def test_retfound_green_requires_weights_file(tmp_path):
    study = {"kind": "temporal", "cohort": "c", "label": "grade"}
    study["backbone"] = {"model": "retfound_green"}
    settings = {"cohorts": {"c": {"images": ".", "layout": "idrid"}}, "studies": {"s": study}}
    with pytest.raises(UserError, match=r"backbone\.weights: add .*retfoundgreen_statedict\.pth"):
        resolve_config(settings, tmp_path / "config.yaml")


def test_schedule_matches_frames_by_last_two_path_components(tmp_path):
    paths = ["x/2_L/1.JPG", "x/12_L/1.jpg", "x/2_L/11.jpg"]
    images = pd.DataFrame({"image": paths, "excluded": ""})
    schedule = parse_schedule(tmp_path, {"test": [SCHEDULE_EXAM]})
    timed_images = apply_schedule(images, schedule)
    assert timed_images.loc[0, ["seconds", "given_split", "excluded"]].tolist() == [58, "test", ""]
    assert set(timed_images["excluded"][1:]) == {"no time in the schedule file"}
    with pytest.raises(UserError, match="none of the cohort's images"):
        apply_schedule(images[1:], schedule)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1,2", "lacks the structure"),
        ([SCHEDULE_EXAM], "lacks the structure"),
        ({"train": [{"exam": "2_L"}]}, "lacks the structure"),
        ({"dev": [SCHEDULE_EXAM]}, "split 'dev'"),
        ({"train": [SCHEDULE_EXAM], "test": [SCHEDULE_EXAM]}, "twice"),
    ],
)
def test_malformed_schedule_is_rejected(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        parse_schedule(tmp_path, content)


def test_published_schedule_has_expected_counts(real_data):
    schedule = read_schedule(real_data / "aptos2023" / "temporal_hyperftype.json")
    exam_splits = schedule.groupby(schedule.index.str.split("/").str[0])["given_split"].first()
    assert len(schedule) == 29_811
    assert exam_splits.value_counts().to_dict() == {"train": 1311, "validation": 286, "test": 278}
