"""`fundusflow features`, and the sets with their own environments, which the first run builds."""

import cv2
import numpy as np
import pandas as pd
import pydicom
import pytest
from skimage.feature import graycomatrix, graycoprops

from fundusflow.core.errors import UserError
from fundusflow.features import image_features
from fundusflow.imaging.decode import convert_to_grey, decode_image
from fundusflow.radiomics.pyfeats_adapter import compute_pyfeats_features
from projects import run_fundusflow

FILTER_PARAMETERS = """
setting: {binWidth: "4", force2D: true, label: 255, resampledPixelSpacing: [1, 1, 0]}
imageType: {Original: {}, Wavelet: {}, LoG: {sigma: [3.0]}}
featureClass: {firstorder: [Range]}
"""


@pytest.fixture
def working_directory(tmp_path, photograph_factory):
    (tmp_path / "images" / "visit 2").mkdir(parents=True)
    pixels = photograph_factory(120)
    cv2.imwrite(str(tmp_path / "images/a.JPG"), pixels)
    cv2.imwrite(str(tmp_path / "images/b.png"), pixels)
    cv2.imwrite(str(tmp_path / "images/visit 2/deep.png"), pixels.astype(np.uint16) * 257)
    (tmp_path / "images/broken.png").write_text("no image")
    return tmp_path


def run_features(working_directory, *options):
    output = run_fundusflow(
        working_directory, "features", "images", "--output", "out/f.csv", *options
    )
    table = pd.read_csv(working_directory / "out/f.csv", index_col="image")
    assert "broken.png has no features" in output and table.loc["broken.png"].isna().all()
    assert table.drop("broken.png").notna().to_numpy().all()
    assert table.loc["visit 2/deep.png"].equals(table.loc["b.png"])
    return table


def test_command_matches_image_features(working_directory):
    table = run_features(
        working_directory, "--channel", "green", "--scale", "--diameter", "100", "--cores", "2"
    )
    expected = image_features(
        decode_image(working_directory / "images/a.JPG"), channel="green", scale=True, diameter=100
    )
    assert table.loc["a.JPG"].to_dict() == pytest.approx(expected, rel=1e-6)


def test_command_writes_one_row_per_dicom_frame(tmp_path):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    dataset.set_pixel_data(np.uint8([10, 20]).repeat(64).reshape(2, 8, 8), "MONOCHROME2", 8)
    dataset.save_as(tmp_path / "series.dcm", enforce_file_format=True)
    run_fundusflow(tmp_path, "features", "series.dcm", "--region", "whole", "--output", "f.csv")
    means = pd.read_csv(tmp_path / "f.csv", index_col="image")["FOS_Mean"]
    assert means.to_dict() == {"series.dcm#1": 10, "series.dcm#2": 20}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", "--output", "f.csv"], "There is no directory nowhere"),
        (["images", "--output", "images/b.png"], "must name a .csv file"),
        (["images/broken.png", "--output", "f.csv"], "No image gave any feature"),
    ],
)
def test_command_reports_invalid_arguments(working_directory, arguments, message):
    assert message in run_fundusflow(
        working_directory, "features", *arguments, expect_success=False
    )
    assert not (working_directory / "f.csv").exists()


@pytest.mark.slow
def test_command_matches_pyfeats_adapter(working_directory):
    table = run_features(working_directory, "--set", "pyfeats", "--region", "whole")
    expected = compute_pyfeats_features(
        convert_to_grey(decode_image(working_directory / "images/a.JPG"))
    )
    assert table.loc["a.JPG"].to_dict() == pytest.approx(expected)


def test_pyradiomics_accepts_colour_and_uses_four_directions(working_directory):
    table = run_features(working_directory, "--set", "pyradiomics", "--region", "whole")
    feature_classes = {name.split("_")[1] for name in table}
    assert feature_classes == {"firstorder", "glcm", "gldm", "glrlm", "glszm", "ngtdm"}
    grey = convert_to_grey(decode_image(working_directory / "images/a.JPG"))
    pair_counts = graycomatrix(grey // 8, [1], np.arange(4) * np.pi / 4, symmetric=True)
    row = table.loc["a.JPG"]
    assert row["original_glcm_Contrast"] == pytest.approx(
        graycoprops(pair_counts, "contrast").mean()
    )
    assert row["original_firstorder_Mean"] == pytest.approx(grey.mean())


def test_pyradiomics_filters_have_no_response_at_retina_edge(tmp_path):
    (tmp_path / "Filters.YML").write_text(FILTER_PARAMETERS)
    uniform_retina = cv2.circle(np.zeros((160, 160), np.uint8), (80, 80), 70, 120, -1)
    features = image_features(
        uniform_retina, set="pyradiomics", parameters=tmp_path / "Filters.YML"
    )
    assert len(features) == 6 and "wavelet-HH_firstorder_Range" in features
    assert max(features.values()) < 1e-3


def test_pyradiomics_reports_invalid_parameter_and_empty_mask(tmp_path, texture_factory, capfd):
    (tmp_path / "bad.yaml").write_text("setting: {binWdth: 3}")
    grey = texture_factory(30, 30)
    with pytest.raises(UserError):
        image_features(grey, set="pyradiomics", parameters=tmp_path / "bad.yaml")
    assert "binWdth" in capfd.readouterr().err
    with pytest.raises(UserError, match="empty"):
        image_features(grey, np.zeros_like(grey), set="pyradiomics")
