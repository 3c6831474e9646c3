import cv2
import numpy as np
import pytest
from PIL import Image

from fundusflow.imaging.decode import decode_image
from fundusflow.imaging.layout import find_retina_geometry
from fundusflow.imaging.retina import RetinaGeometry, find_retina_outline, isolate_retina
from fundusflow.synthetic.camera import draw_timer, expose_image

HEIGHT, WIDTH = 420, 600
Y, X = np.indices((HEIGHT, WIDTH))
RADIUS = np.hypot(X - 300, Y - 210)
APERTURES = {
    "circle": RADIUS < 200,
    "clipped by the frame": RADIUS < 270,
    "clipped on four sides": RADIUS < 330,
    "clipped and padded": (RADIUS < 220) & (abs(Y - 210) < 170),
    "barely clipped": (RADIUS < 206) & (abs(Y - 210) < 198),
    "squashed": np.hypot((X - 300) / 1.4, Y - 210) < 190,
    "square": (abs(X - 300) < 190) & (abs(Y - 210) < 190),
}


def make_tissue():
    texture = cv2.resize(np.random.default_rng(0).uniform(0.7, 1, (20, 30)), (WIDTH, HEIGHT))
    return (texture * (1 - 0.4 * (RADIUS / 330) ** 2))[..., None] * (220, 120, 50)


def detect_mask(frame):
    pixels = cv2.imdecode(cv2.imencode(".jpg", frame.clip(0, 255).astype(np.uint8))[1], -1)
    outline = find_retina_outline(pixels)
    return (
        RetinaGeometry(WIDTH, HEIGHT, outline, []).build_mask(pixels.shape) > 0 if outline else None
    )


def assert_masks_match(mask, expected_mask):
    assert (mask & ~expected_mask).sum() < 0.004 * expected_mask.sum()
    assert (mask & expected_mask).sum() > 0.95 * expected_mask.sum()


@pytest.mark.parametrize("aperture", APERTURES)
@pytest.mark.parametrize(("background", "gain"), [(0, 1), (255, 1), (128, 1), (12, 1), (0, 0.04)])
def test_aperture_is_found_on_any_background(aperture, background, gain):
    expected_mask = APERTURES[aperture]
    assert_masks_match(
        detect_mask(np.where(expected_mask[..., None], gain * make_tissue(), background)),
        expected_mask,
    )


def test_mask_includes_shadow_and_excludes_notch():
    expected_mask = APERTURES["circle"]
    frame = make_tissue() * (expected_mask & (np.hypot(X - 90, Y - 210) > 90))[..., None]
    frame[40:75, 430:470] = 200
    assert_masks_match(detect_mask(frame), expected_mask)


def test_straight_shadow_edge_does_not_clip_mask():
    expected_mask = APERTURES["circle"]
    gradient = np.clip((385 - Y) / 90, 0, 1)
    assert_masks_match(
        detect_mask((150 * gradient * expected_mask)[..., None] * (1, 0.6, 0.3)), expected_mask
    )


def test_aperture_is_found_in_noisy_dark_frame():
    expected_mask = APERTURES["clipped by the frame"]
    noise = np.random.default_rng(1).normal(8, 2, expected_mask.shape)
    assert_masks_match(
        detect_mask(noise + 0.07 * make_tissue()[..., 0] * expected_mask), expected_mask
    )


@pytest.mark.parametrize("channels", [np.s_[...], np.s_[..., 0]], ids=["colour", "grey"])
def test_mask_covers_frame_without_background(channels):
    assert detect_mask(make_tissue()[channels]).all()


def test_frame_with_only_bright_vessels_is_not_blank():
    frame = np.zeros((HEIGHT, WIDTH), np.uint8)
    for angle in np.linspace(0, 2 * np.pi, 24, endpoint=False):
        end = (int(300 + 190 * np.cos(angle)), int(210 + 190 * np.sin(angle)))
        cv2.line(frame, (300, 210), end, 180, 3)
    assert detect_mask(frame)[RADIUS < 100].all()


@pytest.mark.parametrize("level", [0, 128, 255])
@pytest.mark.parametrize("caption", ["", "OD, FA 0:13.17 55 ART [HS]"])
def test_uniform_frame_is_blank(level, caption):
    frame = np.full((HEIGHT, WIDTH), level, np.uint8)
    cv2.putText(frame, caption, (20, 50), cv2.FONT_HERSHEY_SIMPLEX, 1, 230 - level // 2, 2)
    assert detect_mask(frame) is None


def test_isolated_retina_is_independent_of_timer(tmp_path):
    frame = expose_image(np.full((384, 384), 0.4, np.float32), 1, 0.001, np.random.default_rng(0))
    retinas = []
    for seconds in (31.5, 588.88):
        draw_timer(frame, seconds).save(tmp_path / "frame.png")
        pixels = decode_image(tmp_path / "frame.png")
        retinas.append(isolate_retina(pixels, find_retina_geometry(pixels))[0])
    np.testing.assert_array_equal(*retinas)


def test_phantom_mask_matches_aperture(phantom):
    root, ground_truth = phantom
    pixels = np.asarray(Image.open(root / "images" / ground_truth["File"][0]))
    mask = find_retina_geometry(pixels).build_mask(pixels.shape) > 0
    aperture = np.hypot(*(np.indices(pixels.shape) - 191.5)) < 0.49 * 384
    assert (mask & ~aperture).sum() < 0.002 * aperture.sum()
    assert mask.sum() > 0.96 * aperture.sum()


def test_geometry_round_trips_through_json():
    text = '{"width":8,"height":6,"outline":[[0,0],[7,0],[7,5]],"text":[[1,1,3,2]]}'
    assert RetinaGeometry.from_json(text).text_boxes == [[1, 1, 3, 2]]
    assert RetinaGeometry.from_json(text).to_json() == text
