import cv2
import numpy as np
import pytest

from fundusflow.imaging import layout
from fundusflow.imaging.decode import decode_image
from fundusflow.imaging.layout import find_layout, find_retina_geometry
from fundusflow.imaging.retina import isolate_retina
from stamps import add_caption_strip, burn_in_text, make_retina

PATIENT_TEXT = "Garcia, Maria MRN 4829173"


def make_photograph(side):
    grey = cv2.resize(make_retina(vessel_contrast=-40), (side, side), interpolation=cv2.INTER_CUBIC)
    return np.dstack([cv2.multiply(grey, gain) for gain in (2.0, 1.2, 0.4)])


def assert_text_is_masked(clean_frame, frame_with_text):
    mask = find_retina_geometry(frame_with_text).build_mask(frame_with_text.shape) > 0
    is_changed = np.atleast_3d(clean_frame != frame_with_text).any(axis=2)
    assert is_changed.any()
    assert not (mask & is_changed).any()
    clean_mask = find_retina_geometry(clean_frame).build_mask(clean_frame.shape) > 0
    assert mask.sum() > 0.88 * clean_mask.sum()


@pytest.mark.parametrize("size", [11, 16, 24])
@pytest.mark.parametrize("fill", [255, 0])
def test_text_over_vessels_is_masked(size, fill):
    clean_frame = make_retina(512)
    assert_text_is_masked(
        clean_frame, burn_in_text(clean_frame, (100, 300, PATIENT_TEXT), size=size, fill=fill)
    )


@pytest.mark.parametrize("fill", ["white", "yellow", "lime", "black", "red", "blue"])
def test_text_of_any_colour_is_masked_in_photograph(fill):
    clean_frame = make_photograph(512)
    assert_text_is_masked(
        clean_frame, burn_in_text(clean_frame, (100, 300, PATIENT_TEXT), size=18, fill=fill)
    )


@pytest.mark.parametrize("size", [14, 40, 110])
def test_text_of_any_size_is_masked_in_large_photograph(size):
    clean_frame = make_photograph(2600)
    assert_text_is_masked(
        clean_frame, burn_in_text(clean_frame, (500, 1500, PATIENT_TEXT), size=size, fill="white")
    )


@pytest.mark.parametrize("is_round", [True, False])
def test_only_left_panel_is_used(is_round):
    left_panel, caption = make_retina(is_round=is_round), (6, 400, "FA 0:13.17 55° ART [HS]")
    retinas = []
    for seed in (1, 2):
        frame = burn_in_text(
            add_caption_strip(left_panel, make_retina(is_round=is_round, seed=seed)), caption
        )
        retinas.append(isolate_retina(frame, find_retina_geometry(frame))[0])
    np.testing.assert_array_equal(*retinas)
    assert 370 <= min(retinas[0].shape) <= max(retinas[0].shape) <= 385


def test_single_panel_is_not_split():
    padded_frame = np.pad(make_retina(), ((0, 0), (192, 192)))
    filled_frame = make_retina(768, is_round=False)[192:576]
    for frame, width in (
        (padded_frame, 370),
        (filled_frame, 768),
        (add_caption_strip(make_retina(is_round=False)), 384),
    ):
        assert find_layout(frame).panel_count == 1
        assert isolate_retina(frame, find_retina_geometry(frame))[0].shape[1] >= width


def test_real_images_have_no_false_text_detections(real_data):
    paths = [
        *real_data.glob("angiograms/*/*/*"),
        *sorted(real_data.glob("deepdrid/**/*.jpg"))[::10],
    ]
    assert len(paths) > 100
    assert [
        path.name for path in paths if find_retina_geometry(decode_image(path)).text_boxes
    ] == []


def test_mask_covers_undetected_last_digit(monkeypatch):
    clean_frame = make_retina(512)
    frame_with_text = burn_in_text(clean_frame, (200, 300, "10:48.73"), size=20)
    (line,) = find_layout(frame_with_text).text_lines
    truncated_line = line._replace(right=line.right - 3 * line.height // 2)
    monkeypatch.setattr(layout, "find_text", lambda *_: [truncated_line])
    assert_text_is_masked(clean_frame, frame_with_text)


def test_faint_text_inside_timer_box_is_masked():
    frame = burn_in_text(make_retina(512), (200, 300, "1:23"), size=14, fill=192)
    assert find_retina_geometry(frame).text_boxes == []
    mask = find_retina_geometry(frame, [190, 295, 250, 322]).build_mask(frame.shape)
    assert not mask[304:312, 202:226].any()
