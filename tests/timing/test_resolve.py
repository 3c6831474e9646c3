"""From each frame's evidence and the user's sheets to its time, and the methods text."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest

from fundusflow.config.cohort import TimingConfig
from fundusflow.core.errors import UserError
from fundusflow.project.inputs import find_overwritten_sheets
from fundusflow.timing.frames import FrameContent
from fundusflow.timing.ocr import TimerReading
from fundusflow.timing.resolve import detect_order_violations
from fundusflow.timing.review import describe_timing_methods
from fundusflow.timing.sheets import parse_time_column
from fundusflow.timing.timestamps import (
    assign_exams,
    compute_ocr_accuracy,
    resolve_timestamps,
    sample_ocr_frames,
)

DEFAULT_CONFIG = TimingConfig()


def make_evidence(seconds, **columns):
    rows = [
        asdict(TimerReading(time, "0:00.00", box=(0, 0, 50, 10), is_confirmed=True))
        | asdict(FrameContent("good", False, 0.9))
        for time in seconds
    ]
    images = [f"a/{index}.jpg" for index in range(len(rows))]
    return pd.DataFrame(rows).assign(
        **{"image": images, "exam": "a", "dicom_seconds": None} | columns
    )


def list_out_of_order_times(*exams):
    rows = [
        (f"{exam_index}/{frame_index}.jpg", exam_index, time)
        for exam_index, times in enumerate(exams)
        for frame_index, time in enumerate(times)
    ]
    table = pd.DataFrame(rows, columns=["image", "exam", "seconds"])
    is_violation = detect_order_violations(table["image"], table["exam"], table["seconds"])
    return table["seconds"][is_violation].tolist()


def make_resolved_frames(source):
    seconds = [10, 20, 30, 40, np.nan]
    return pd.DataFrame(
        {"seconds": seconds, "ocr_seconds": seconds, "source": source, "checked_seconds": np.nan}
    )


def test_sources_apply_in_order_of_precedence(tmp_path):
    path = tmp_path / "corrections.csv"
    path.write_text("Image;True_time\n0.jpg;0:11\n1.jpg;\n4.jpg;none\n")
    evidence = make_evidence([14, 24, 34, 44, 54], dicom_seconds=[13, 23, 33, np.nan, np.nan])
    evidence["sheet.Time"] = ["12", "22", "", "", ""]
    table = resolve_timestamps(evidence, TimingConfig(corrections=path, column="Time"))
    assert table["seconds"][:4].tolist() == [11, 22, 33, 44]
    assert table["source"].tolist() == ["corrections", "sheet", "dicom", "ocr", "corrections"]
    assert table.loc[4, ["status", "excluded"]].tolist() == ["withdrawn", "no valid time"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,seconds\n0.jpg,soon\n", "row 2, column 'seconds': 'soon' is not a time"),
        ("image,seconds\n7.jpg,12\n", "'7.jpg' is not among the images"),
        ("image,seconds\n0.jpg,12\na/0.jpg,13\n", "rows 2, 3 give 'a/0.jpg' two different times"),
        ("image,when\n0.jpg,12\n", "needs a column 'true_time'"),
    ],
)
def test_invalid_correction_raises_user_error(tmp_path, text, message):
    (path := tmp_path / "corrections.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        resolve_timestamps(make_evidence([14]), TimingConfig(corrections=path))


def test_invalid_time_cell_error_names_column_and_image():
    with pytest.raises(UserError, match=r"'Time', 'late' \(for b.jpg\)"):
        parse_time_column(pd.Series(["12", "late"]), "Time", pd.Series(["a.jpg", "b.jpg"]))


def test_output_path_equal_to_user_sheet_is_detected(tmp_path):
    config = TimingConfig(checked=tmp_path / "a/../sample.csv")
    assert list(find_overwritten_sheets(config, [tmp_path / "sample.csv"]))
    assert not list(find_overwritten_sheets(config, [tmp_path / "other.csv"]))


def test_out_of_order_reading_has_no_time():
    times = [20, 25, 31, 40, 952, 66, 90, 130, 300, 310, 600, 620]
    table = resolve_timestamps(make_evidence(times), DEFAULT_CONFIG)
    assert table["status"].tolist() == ["out of order" if time == 952 else "ok" for time in times]
    assert np.isnan(table["seconds"][4])


def test_order_check_requires_chronological_file_names():
    short_exam, ascending_exam = [20, 500, 40, 60], list(range(20, 620, 10))
    assert list_out_of_order_times(short_exam) == []
    assert list_out_of_order_times(short_exam, ascending_exam) == [500]
    assert list_out_of_order_times(ascending_exam + ascending_exam) == []  # a second series
    shuffled_exams = np.random.default_rng(0).uniform(10, 900, (200, 12))
    assert list_out_of_order_times(*shuffled_exams) == []


def test_other_frames_distinguish_timer_from_clock():
    def resolve_statuses(texts, has_date, second_exam_texts=()):
        exams = ["a"] * len(texts) + ["b"] * len(second_exam_texts)
        texts = [*texts, *second_exam_texts]
        seconds = [60 * int(text[:-3]) + int(text[-2:]) for text in texts]
        could_be_clock = np.array(seconds) >= 360
        evidence = make_evidence(
            seconds, text=texts, has_date=has_date, could_be_clock=could_be_clock, exam=exams
        )
        return set(resolve_timestamps(evidence, DEFAULT_CONFIG).query("exam == 'a'")["status"])

    assert resolve_statuses(["0:40", "3:10", "9:41"], True) == {"ok"}
    assert resolve_statuses(["9:41", "9:52"], True, ["0:40"]) == {"may be a clock"}
    assert resolve_statuses(["9:41", "9:52"], False, ["0:40"]) == {"ok"}
    assert resolve_statuses(["14:32"], False) == {"may be a clock"}
    assert resolve_statuses(["9:41"] * 3 + ["9:42"], False, ["0:40"]) == {"may be a clock"}


def test_unconfirmed_reading_requires_high_confirmation_rate_at_its_text_height():
    boxes = [(0, 0, 50, 10)] * 40 + [(0, 0, 70, 14)] * 20
    is_confirmed = [False] + [True] * 39 + [False] * 15 + [True] * 5
    evidence = make_evidence([30] * 60, box=boxes, is_confirmed=is_confirmed)
    table = resolve_timestamps(evidence, DEFAULT_CONFIG)
    assert table["status"].tolist() == ["ok"] * 40 + ["unfamiliar print"] * 15 + ["ok"] * 5


def test_assign_exams_uses_sheet_keys_only_with_patient_and_side():
    table = pd.DataFrame(
        {"image": ["a_1.jpg", "a_2.jpg"], "patient_id": "P1", "side": ["R", ""], "visit": ""}
    )
    assert assign_exams(table, has_sheet=True, by_series=True).tolist() == ["P1 R", "/a_.jpg"]
    assert assign_exams(table, has_sheet=True, by_series=False).tolist() == ["P1 R", "a_2.jpg"]
    assert assign_exams(table, has_sheet=False, by_series=True).tolist() == ["/a_.jpg"] * 2


def test_accuracy_matches_wilson_interval_for_144_of_150():
    checked_seconds = pd.Series(np.arange(150) + 20.5)
    row_indices = checked_seconds.index
    ocr_seconds = checked_seconds.mask(row_indices < 2, 7.0).mask(row_indices >= 146)
    table = compute_ocr_accuracy(ocr_seconds, checked_seconds)
    assert table["frames"].tolist() == [144, 2, 4]
    assert table.loc[0, ["low", "high"]].tolist() == pytest.approx([0.915, 0.982], abs=5e-4)


def test_sample_is_stable_as_cohort_grows():
    def sample_images(frame_count):
        frames = resolve_timestamps(make_evidence([30] * frame_count), DEFAULT_CONFIG)
        return set(sample_ocr_frames(frames, 150, 0)["image"])

    first_sample, second_sample = sample_images(500), sample_images(510)
    assert len(first_sample) == 150
    assert len(first_sample & second_sample) >= 140


def test_methods_report_source_counts_and_accuracy():
    frames = make_resolved_frames(["ocr", "ocr", "ocr", "dicom", "ocr"])
    text = describe_timing_methods(frames)
    assert "Of 5 frames, 4 had" in text and "timer for 3 and DICOM tags for 1." in text
    assert "No sample" in text
    text = describe_timing_methods(frames.assign(checked_seconds=[10, 20, 35, np.nan, 50]))
    assert "Of 4 checked manually, 50.0% were right (15.0% to 85.0%), 25.0% were wrong" in text


def test_methods_omit_ocr_if_it_gave_no_time():
    assert "Tesseract" not in describe_timing_methods(make_resolved_frames("sheet"))
