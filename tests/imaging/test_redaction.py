import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fundusflow.cohort.contact_sheet import build_contact_sheet
from fundusflow.cohort.ingest import SCANS
from fundusflow.core.job import Job
from fundusflow.core.tables import read_table, write_table
from fundusflow.imaging.decode import decode_image
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.layout import find_retina_geometry
from fundusflow.imaging.redaction import find_redaction_boxes, load_redacted_squares
from fundusflow.imaging.retina import RetinaGeometry, load_square
from fundusflow.imaging.scan import scan_image
from fundusflow.steps.cohort_report import select_mask_examples
from stamps import burn_in_text, make_retina

PATIENT_TEXT = "Garcia, Maria 4829173"


def load_both_squares(directory, pixels, geometry, size=448, margin=None):
    """Return the frame's network input, and its redacted copy for a figure."""
    Image.fromarray(pixels).save(directory / "a.png", compress_level=1)
    images = pd.DataFrame(
        {
            "image": ["a.png"],
            "image_id": [str(hash(pixels.tobytes()))],
            "field": [geometry.to_json()],
        }
    )
    image_set = ImageSet(images, directory, directory / "cache")
    [redacted_square] = load_redacted_squares(image_set, size, margin)
    return load_square(directory / "a.png", geometry, size, margin), redacted_square


def assert_text_is_redacted(directory, clean_frame, frame_with_text, **square_options):
    geometry = find_retina_geometry(clean_frame)  # as if ingest had found no text
    input_square, redacted_square = load_both_squares(
        directory, frame_with_text, geometry, **square_options
    )
    clean_square, _ = load_both_squares(directory, clean_frame, geometry, **square_options)
    is_text = (input_square != clean_square).any(axis=2)
    assert is_text.sum() > 50
    assert not (redacted_square[is_text] > clean_square[is_text]).any()
    assert redacted_square[is_text].mean() < 1
    # Redaction boxes are oversized, especially around large text, but leave much of the image.
    assert (redacted_square == clean_square).all(axis=2).mean() > 0.4


@pytest.mark.parametrize(
    ("size", "fill", "quarter_turns"),
    [(10, 255, 0), (16, 150, 0), (16, 30, 0), (36, 200, 0), (14, 255, 1), (14, 255, 3)],
)
def test_text_of_any_size_contrast_and_orientation_is_redacted(tmp_path, size, fill, quarter_turns):
    clean_frame = make_retina(512)
    frame_with_text = burn_in_text(clean_frame, (100, 270, PATIENT_TEXT), size=size, fill=fill)
    assert_text_is_redacted(
        tmp_path, np.rot90(clean_frame, quarter_turns), np.rot90(frame_with_text, quarter_turns)
    )


def test_redaction_at_retina_edge_does_not_shift_crop(tmp_path):
    clean_frame = make_retina(512)
    frame_with_text = burn_in_text(clean_frame, (130, 8, PATIENT_TEXT), size=24)
    assert_text_is_redacted(tmp_path, clean_frame, frame_with_text)


def test_text_is_redacted_in_downsampled_cropped_frame(tmp_path):
    clean_frame = cv2.resize(make_retina(512), (1536, 1536), interpolation=cv2.INTER_CUBIC)
    frame_with_text = burn_in_text(clean_frame, (400, 800, PATIENT_TEXT), size=60, fill=170)
    assert_text_is_redacted(tmp_path, clean_frame, frame_with_text, size=192, margin=0.1)


def test_shared_contact_sheet_redacts_text_missed_by_ingest(tmp_path):
    clean_frame = np.dstack([make_retina(512)] * 3)
    frame_with_text = np.rot90(
        burn_in_text(clean_frame, (70, 270, PATIENT_TEXT), size=32, fill=(255, 0, 0))
    )
    Image.fromarray(frame_with_text).save(tmp_path / "a.png")
    row = scan_image(tmp_path / "a.png") | {"image": "a.png", "image_id": "a", "excluded": ""}
    assert RetinaGeometry.from_json(row["field"]).text_boxes == []
    files = {name: tmp_path / name for name in ("images", "scans", "examples")}
    pd.DataFrame([row]).drop(columns="thumbnail").to_parquet(files["images"])
    write_table(pd.DataFrame([row])[SCANS.names], files["scans"], SCANS)
    job = Job(files, files, tmp_path, {"scans": [files["scans"]]})
    select_mask_examples(job, image_directory=tmp_path)
    for private in (True, False):
        tile = (
            build_contact_sheet(read_table(files["examples"]), private=private)
            .figure.axes[0]
            .images[0]
        )
        red, green, _ = np.moveaxis(tile.get_array().astype(int), 2, 0)
        assert (red - green > 25).any() == private


def test_redacted_fraction_of_real_angiograms_is_small(real_data):
    redacted_fractions = []
    for path in sorted(real_data.glob("angiograms/*/*/*"))[1::10]:
        geometry = find_retina_geometry(decode_image(path))
        mask = geometry.build_mask((512, 512))
        redacted_fractions.append(
            1
            - geometry.fill_boxes(mask.copy(), find_redaction_boxes(path, geometry, 448), 0).sum()
            / mask.sum()
        )
    assert len(redacted_fractions) > 10
    assert np.mean(redacted_fractions) < 0.03
