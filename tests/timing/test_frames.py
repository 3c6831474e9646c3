"""The timing steps on image files: OCR, DICOM tags, exclusions, the review and the cache."""

import cv2
import numpy as np
import pandas as pd
import pydicom
import pytest

from fundusflow.cohort.ingest import index_directory
from fundusflow.cohort.listing import list_images
from fundusflow.config.cohort import TimingConfig
from fundusflow.core.errors import UserError
from fundusflow.core.files import write_json
from fundusflow.core.job import Job
from fundusflow.core.tables import read_table
from fundusflow.steps.timing import read_timers, write_directory_timestamps
from fundusflow.timing import ocr
from fundusflow.timing.timestamps import read_exam_times
from projects import run_fundusflow
from stamps import add_caption_strip, burn_in_text, make_retina


def run_timestamps(image_directory, output_directory, **settings):
    names_path = output_directory / "names.json"
    write_json(list_images(image_directory), names_path)
    output = {"csv": output_directory / "times.csv", "review": output_directory / "review"}
    job = Job({"names": names_path}, output, output_directory)
    config = TimingConfig(sample=5, **settings)
    write_directory_timestamps(job, image_directory=image_directory, config=config)
    table = pd.read_csv(output["csv"], index_col="image", dtype={"excluded": str, "source": str})
    return table.fillna({"excluded": "", "source": ""})


def save_frames(directory, frames):
    directory.mkdir(exist_ok=True)
    for name, pixels in frames.items():
        cv2.imwrite(str(directory / f"{name}.jpg"), pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])
    return directory


def make_frame(corner_text, **retina_options):
    return burn_in_text(make_retina(**retina_options), (4, 4, corner_text))


def make_two_timer_frame():
    return burn_in_text(make_retina(), (4, 4, "1:00.00"), (4, 364, "2:00.00"))


def write_dicom(path, acquisition_time, start_time_by_agent, frame_count=1, **tags):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    dataset.SOPInstanceUID = pydicom.uid.generate_uid()
    pixels = make_frame("9:09.09")
    dataset.set_pixel_data(np.stack([pixels] * frame_count).squeeze(), "MONOCHROME2", 8)
    dataset.update(
        {"AcquisitionDateTime": acquisition_time, "ContrastBolusAgentSequence": [], **tags}
    )
    for name, start_time in start_time_by_agent.items():
        agent, profile = pydicom.Dataset(), pydicom.Dataset()
        profile.ContrastBolusStartTime = start_time
        agent.update({"CodeMeaning": name, "ContrastAdministrationProfileSequence": [profile]})
        dataset.ContrastBolusAgentSequence.append(agent)
    dataset.save_as(path, enforce_file_format=True)


def test_each_frame_type_gets_expected_time_status_and_exclusion(tmp_path):
    retina, dark_vessels = make_retina(), make_retina(vessel_contrast=-40)
    two_panel_frame = add_caption_strip(retina, make_retina(seed=1))
    fa_caption = (6, 400, "OD, FA 0:13.17 55° ART [HS]")
    icga_caption = (390, 400, "ICGA 0:11.02 55° [HS]")
    large_retina = cv2.resize(retina, (2400, 2400), interpolation=cv2.INTER_CUBIC)
    photograph = np.dstack([dark_vessels // 3, dark_vessels, 2 * dark_vessels])
    cases = {
        "corner": (make_frame("10:18.59"), 618.59, "ok", ""),
        "low": (burn_in_text(retina, (340, 364, "1:23"), size=11), 83, "ok", ""),
        "dated": (
            burn_in_text(retina, (4, 2, "14/04/2008 14:32"), (4, 16, "0:03:04.7"), size=11),
            *(184.7, "ok", ""),
        ),
        "interior": (burn_in_text(retina, (150, 100, "2:41.30")), 161.3, "ok", ""),
        "large": (burn_in_text(large_retina, (20, 20, "7:05.25"), size=16), 425.25, "ok", ""),
        "dark text": (
            burn_in_text(np.pad(retina, 30, constant_values=255), (9, 6, "4:10.5"), fill=0),
            *(250.5, "ok", ""),
        ),
        "two dyes": (burn_in_text(two_panel_frame, fa_caption, icga_caption), 13.17, "ok", ""),
        "green": (
            burn_in_text(add_caption_strip(retina), (6, 400, icga_caption[2])),
            *(None, "no timer", "indocyanine green only"),
        ),
        "clock": (make_frame("14:32:10"), None, "no timer", "no valid time"),
        "short clock": (
            burn_in_text(retina, (4, 2, "14/04/2008"), (4, 18, "14:32")),
            *(None, "may be a clock", "no valid time"),
        ),
        "no text": (retina, None, "no timer", "no valid time"),
        "unstarted": (make_frame("0:00:00.0"), None, "timer not started", "no valid time"),
        "too late": (make_frame("85:10.20"), None, "out of range", "no valid time"),
        "early": (make_frame("0:06.50", vessel_contrast=0), 6.5, "ok", "before dye arrives"),
        "infrared": (make_frame("2:06.50", vessel_contrast=-50), 126.5, "ok", "not an angiogram"),
        "washed out": (make_frame("12:06.50", vessel_contrast=-50), 726.5, "ok", ""),
        "colour": (photograph, None, "no timer", "not an angiogram"),
        "blink": (
            burn_in_text(0 * retina, (4, 4, "3:00.10")),
            180.1,
            "ok",
            "blank or badly exposed",
        ),
    }
    directory = save_frames(tmp_path / "frames", {name: case[0] for name, case in cases.items()})
    (directory / "broken.jpg").write_bytes(b"not an image")
    table = run_timestamps(directory, tmp_path).replace({np.nan: None})
    actual = {
        name: tuple(table.loc[f"{name}.jpg", ["seconds", "status", "excluded"]]) for name in cases
    }
    assert actual == {name: case[1:] for name, case in cases.items()}
    assert table.loc["broken.jpg", "status"] == "unreadable"


def test_timer_box_overrides_search(tmp_path):
    directory = save_frames(tmp_path / "frames", {"a": make_two_timer_frame()})
    assert run_timestamps(directory, tmp_path)["status"].item() == "several timers"
    for box in ([0, 360, 70, 384], {"384x384": [0, 360, 70, 384]}):
        assert run_timestamps(directory, tmp_path, box=box)["seconds"].item() == 120
    with pytest.raises(UserError, match="outside a frame of 384x384"):
        run_timestamps(directory, tmp_path, box=[500, 0, 600, 20])


def test_exam_times_use_saved_timer_box_unless_outside_frame(tmp_path):
    frames = {"a_1": make_two_timer_frame(), "a_2": make_frame("3:00.00")}
    directory = save_frames(tmp_path / "frames", frames)
    table = index_directory(directory, list_images(directory))
    exams = read_exam_times(directory, table[:1], has_sheet=False, timer_boxes=[0, 360, 70, 384])
    assert exams.to_dict("records") == [
        {"image": "a_1.jpg", "exam": "/a_.jpg", "seconds": 120, "excluded": ""}
    ]
    exams = read_exam_times(directory, table[1:], has_sheet=False, timer_boxes=[500, 0, 600, 20])
    assert exams["seconds"].tolist() == [180]


@pytest.mark.parametrize(
    ("timer_text", "tesseract_result", "expected_status"),
    [
        pytest.param("1:23", ("1:28", 0.95), "unclear timer", id="contradicted"),
        pytest.param("1:23", ("l:Z8", 0.3), "unfamiliar print", id="unconfirmed"),
        pytest.param("9:41.07", ("9:41:07", 0.95), "unclear timer", id="time_of_day"),
    ],
)
def test_reading_is_rejected_without_tesseract_agreement(
    tmp_path, monkeypatch, timer_text, tesseract_result, expected_status
):
    result = ocr.TesseractResult(*tesseract_result)
    monkeypatch.setattr(ocr, "recognise_pages", lambda pages: [result] * len(pages))
    directory = save_frames(tmp_path / "frames", {"a": make_frame(timer_text)})
    table = run_timestamps(directory, tmp_path)
    assert table["status"].item() == expected_status
    assert table["seconds"].isna().all()


def test_dicom_tags_take_precedence_over_ocr(tmp_path):
    (directory := tmp_path / "frames").mkdir()
    fluorescein, indocyanine = {"Fluorescein": "101500.25"}, {"Indocyanin green": "101400"}
    write_dicom(directory / "both.dcm", "20200101101623.75+0100", indocyanine | fluorescein)
    write_dicom(directory / "green.dcm", "20200101101623", indocyanine)
    write_dicom(directory / "midnight.dcm", "20200102000010", {"Fluorescein": "235950"})
    write_dicom(directory / "movie.dcm", "20200101101520.25", fluorescein, 2, FrameTime=500)
    write_dicom(directory / "too soon.dcm", "20200101101455", fluorescein)
    write_dicom(directory / "untimed.dcm", "20200101101623", {})
    table = run_timestamps(directory, tmp_path)
    names = ["both.dcm", "midnight.dcm", "movie.dcm#1", "movie.dcm#2", "untimed.dcm"]
    assert table["seconds"][names].tolist() == [83.5, 20, 20, 20.5, 549.09]
    assert table["source"][names].tolist() == [*["dicom"] * 4, "ocr"]
    assert table["excluded"]["green.dcm"] == "indocyanine green only"
    assert table["excluded"]["too soon.dcm"] == "before dye arrives"


@pytest.mark.parametrize("has_angiogram", [True, False])
def test_dicom_map_keeps_row_with_exclusion_reason(tmp_path, has_angiogram):
    frames = {"z": make_frame("1:23.00")} if has_angiogram else {}
    directory = save_frames(tmp_path / "frames", frames)
    write_dicom(directory / "map.dcm", "20200101101623", {"Fluorescein": "101500"}, Modality="OPM")
    table = run_timestamps(directory, tmp_path)
    assert table.index.tolist() == ["map.dcm", "z.jpg"][: 1 + has_angiogram]
    assert table.loc["map.dcm", ["status", "excluded"]].tolist() == ["not a photograph"] * 2
    assert table["seconds"].dropna().tolist() == [83] * has_angiogram


def test_checked_sample_corrects_times_and_reports_accuracy(tmp_path):
    frames = {f"<b>{minutes}": make_frame(f"{minutes}:10.50") for minutes in range(1, 5)}
    directory = save_frames(tmp_path / "frames", frames | {"=none": make_retina()})
    review_directory, checked_path = tmp_path / "review", tmp_path / "checked.csv"
    run_timestamps(directory, tmp_path)
    html = (review_directory / "review.html").read_text()
    assert html.count("<img") == 6
    assert "<b>" not in html
    sample = pd.read_csv(review_directory / "sample.csv")
    assert sample["reading"][:4].tolist() == [70.5, 130.5, 190.5, 250.5]
    sample.assign(true_time=["ok", "2:10", "190.5", "4:40.5", "33"]).to_csv(checked_path)
    table = run_timestamps(directory, tmp_path, checked=checked_path)
    assert table["seconds"].tolist() == [70.5, 130.5, 190.5, 280.5, 33]
    assert table["source"].tolist() == [*["ocr"] * 3, *["corrections"] * 2]
    assert pd.read_csv(review_directory / "accuracy.csv")["frames"].tolist() == [3, 1, 1]
    assert "60.0 (23.1 to 88.2)" in (review_directory / "review.html").read_text()


def test_read_timers_skips_cached_frames(tmp_path, capsys):
    frames = {minutes: make_frame(f"{minutes}:30.00") for minutes in range(5)}
    directory = save_frames(tmp_path / "frames", frames)
    images_path, readings_path = tmp_path / "images.parquet", tmp_path / "readings.parquet"
    job = Job(
        {"images": images_path},
        {"readings": readings_path},
        tmp_path / "cache",
        wildcards={"shard": "0"},
    )
    for frame_count in (3, 5):
        names = list_images(directory)[:frame_count]
        pd.DataFrame({"image": names, "image_id": names, "excluded": ""}).to_parquet(images_path)
        read_timers(job, image_directory=directory, shard_count=1)
        (directory / "0.jpg").write_bytes(b"must not be opened again")
    assert "Reading 2 of 5" in capsys.readouterr().out
    assert read_table(readings_path)["seconds"].tolist() == [30, 90, 150, 210, 270]


def test_command_passes_options_to_step(tmp_path):
    save_frames(tmp_path / "frames", {"a": make_two_timer_frame(), "b": make_retina()})
    (tmp_path / "corrections.csv").write_text("image,seconds\nb.jpg,400\n")
    arguments = "timestamps frames --output times.csv --review review --sample 1 --longest 300"
    arguments += " --box 0 360 70 384 --corrections corrections.csv --cores 1"
    assert "1 out of range" in run_fundusflow(tmp_path, *arguments.split())
    assert pd.read_csv(tmp_path / "times.csv")["seconds"].dropna().tolist() == [120]
    assert len(pd.read_csv(tmp_path / "review/sample.csv")) == 1


def test_real_timers_match_ground_truth(real_data, tmp_path):
    expected_seconds = pd.read_csv(real_data / "timers/truth.csv", index_col="image")["seconds"]
    table = run_timestamps(real_data / "timers", tmp_path).loc[expected_seconds.index]
    is_started = expected_seconds > 0
    assert table["seconds"][is_started].tolist() == expected_seconds[is_started].tolist()
    assert set(table["excluded"][is_started]) == {""}
    assert set(table["status"][~is_started]) == {"timer not started"}


def test_real_frames_without_timers_have_no_time(real_data, tmp_path):
    table = run_timestamps(real_data / "angiograms", tmp_path)
    assert set(table["status"]) == {"no timer"}
    is_other_modality = table.index.str.contains("non_ffa")
    assert ((table["excluded"] == "not an angiogram") == is_other_modality).all()
