import numpy as np
import pandas as pd
import pydicom
import pytest
from PIL import Image
from pydicom.pixels import set_pixel_data

from fundusflow.cohort.ingest import index_directory, ingest_directory, scan_rows
from fundusflow.config.cohort import SourceConfig
from fundusflow.core.errors import UserError
from fundusflow.imaging import scan
from stamps import burn_in_text, make_retina

NAMES = ["a.png", "copy.png", "blank.png", "broken.png", "map.dcm", "series.dcm"]


def write_dicom(path, pixels, modality):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    dataset.Modality = modality
    set_pixel_data(dataset, pixels, "MONOCHROME2", 8)
    dataset.save_as(path, enforce_file_format=True)


@pytest.fixture
def directory(tmp_path):
    for name in ("a.png", "copy.png"):
        Image.fromarray(make_retina()).save(tmp_path / name)
    Image.new("L", (99, 99)).save(tmp_path / "blank.png")
    (tmp_path / "broken.png").write_bytes(b"not an image")
    write_dicom(tmp_path / "map.dcm", make_retina(seed=1), "OPM")
    write_dicom(tmp_path / "series.dcm", np.stack([make_retina(seed=2), make_retina(seed=3)]), "OP")
    return tmp_path


def test_every_file_and_frame_gets_a_row_with_its_exclusion_reason(directory):
    table = ingest_directory(directory, NAMES).table
    assert list(zip(table["image"], table["excluded"], strict=True)) == [
        ("a.png", ""),
        ("copy.png", ""),
        ("blank.png", "blank"),
        ("broken.png", "unreadable"),
        ("map.dcm", "not a photograph"),
        ("series.dcm#1", ""),
        ("series.dcm#2", ""),
    ]
    assert table["detail"][2] == "No retina was found."


def test_directory_and_cohort_scans_give_equal_ids_and_geometry(directory):
    table = ingest_directory(directory, NAMES).select_included().table
    columns = ["image", "image_id", "field"]
    assert scan_rows(table, directory)[columns].equals(table[columns])


def test_callback_receives_pixels_from_a_single_decode(directory, monkeypatch):
    names, cache = ["a.png", "blank.png", "map.dcm"], directory / "cache"
    ingest_directory(directory, names, cache=cache)
    decoded_names, original_decode, results = [], scan.decode_with_camera, {}

    def record_decode(path):
        decoded_names.append(path.name)
        return original_decode(path)

    def record_result(name, pixels, geometry):
        results[name] = pixels.shape, geometry is not None

    monkeypatch.setattr(scan, "decode_with_camera", record_decode)
    ingest_directory(directory, names, cache=cache, on_decode=record_result)
    assert decoded_names == ["a.png", "blank.png"]
    assert results == {"a.png": ((384, 384), True), "blank.png": ((99, 99), False)}


def test_timer_box_masks_faint_text(tmp_path):
    frame = burn_in_text(make_retina(512), (200, 300, "1:23"), size=14, fill=192)
    Image.fromarray(frame).save(tmp_path / "a.png")
    images = ingest_directory(tmp_path, ["a.png"], timer_boxes=[190, 295, 250, 322])
    assert images.timer_boxes == [190, 295, 250, 322]
    assert images.list_geometries()[0].text_boxes
    assert not ingest_directory(tmp_path, ["a.png"]).list_geometries()[0].text_boxes


def test_timer_box_outside_frame_raises_only_for_a_cohort(directory):
    options = {"timer_boxes": [0, 400, 384, 434], "cache": directory / "cache"}
    table = ingest_directory(directory, ["a.png"], **options).table
    assert table["excluded"].tolist() == [""]
    with pytest.raises(UserError, match="outside a frame of 384x384"):
        scan_rows(table, directory, **options)


def test_sheet_adds_columns_and_excludes_no_unlisted_file(directory):
    sheet = pd.DataFrame({"File": ["a.png"], "Patient": ["p1"], "Eye": ["OD"], "Time": ["0:31"]})
    sheet.to_csv(directory / "sheet.csv", index=False)
    columns = {"image": "File", "patient": "Patient", "eye": "Eye"}
    source = SourceConfig(sheet=directory / "sheet.csv", columns=columns)
    rows = index_directory(directory, ["copy.png", "a.png"], source)
    assert rows[["image", "excluded", "patient_id", "side", "sheet.Time"]].values.tolist() == [
        ["copy.png", "", "", "", ""],
        ["a.png", "", "p1", "R", "0:31"],
    ]
