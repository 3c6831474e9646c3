"""The region that is measured: retina, text, channels, bit depth and resampling."""

import cv2
import numpy as np
import pytest

from fundusflow.core.errors import UserError
from fundusflow.features import image_features
from fundusflow.imaging.decode import decode_image, resize_image
from fundusflow.imaging.layout import find_retina_geometry
from fundusflow.imaging.retina import RetinaGeometry
from fundusflow.radiomics.arrays import Region
from fundusflow.radiomics.regions import (
    choose_common_diameter,
    extract_region,
    extrapolate_outside_mask,
)
from fundusflow.radiomics.texture import compute_texture_features
from fundusflow.runtime.features import build_feature_config


def draw_text(pixels, text, origin, font_scale=0.5):
    return cv2.putText(
        pixels.copy(), text, origin, cv2.FONT_HERSHEY_SIMPLEX, font_scale, (255,) * 3, 1
    )


@pytest.mark.parametrize("diameter", [None, 128, 400])
def test_retina_features_ignore_surround(photograph_factory, diameter):
    clean_image = photograph_factory()
    expected = image_features(clean_image, diameter=diameter)
    assert np.isfinite(list(expected.values())).all()
    noise = np.random.default_rng(0).integers(0, 4, clean_image.shape, np.uint8)
    noisy_image = np.where(clean_image.any(axis=2, keepdims=True), clean_image, noise)
    for modified_image in (draw_text(clean_image, "ID 4471", (4, 16)), noisy_image):
        assert image_features(modified_image, diameter=diameter) == expected
        assert image_features(modified_image, region="whole") != image_features(
            clean_image, region="whole"
        )


@pytest.mark.parametrize("diameter", [None, 97, 700])
@pytest.mark.parametrize("surround", [0, 255])
def test_region_excludes_blurred_aperture_edge(diameter, surround):
    frame = cv2.circle(np.full((300, 420), surround, np.uint8), (210, 150), 170, 120, -1)
    features = image_features(cv2.GaussianBlur(frame, (5, 5), 0), diameter=diameter)
    assert features["FOS_MinimalGrayLevel"] == features["FOS_MaximalGrayLevel"] == 120
    assert not any(value for name, value in features.items() if name.endswith(("_std", "_3")))


def test_region_excludes_text_on_retina(photograph_factory):
    clean_image = photograph_factory(400)
    image_with_text = draw_text(clean_image, "0123 4567", (200, 220), font_scale=0.7)
    geometry = find_retina_geometry(image_with_text)
    expected = compute_texture_features(
        *extract_region(clean_image, geometry, build_feature_config(set="texture"))
    )
    assert image_features(image_with_text) == expected
    assert expected["FOS_MaximalGrayLevel"] < 255


@pytest.mark.parametrize("dataset_name", ["idrid", "deepdrid"])
def test_real_retina_features_ignore_text_in_surround(real_data, dataset_name):
    clean_image = decode_image(min((real_data / dataset_name).rglob("*.jpg")))
    font_scale = len(clean_image) / 1200
    image_with_text = draw_text(clean_image, "ID 4471", (4, round(40 * font_scale)), font_scale)
    assert image_features(image_with_text) == image_features(clean_image)


def test_whole_frame_region_in_cohort_masks_text(texture_factory):
    grey = texture_factory(60, 80).clip(1)
    geometry = RetinaGeometry(80, 60, [(0, 0), (79, 0), (79, 59), (0, 59)], [(5, 6, 25, 16)])
    region = extract_region(grey, geometry, build_feature_config(set="texture", region="whole"))
    assert (region.grey != grey).sum() == (region.grey[6:16, 5:25] == 0).sum() == 200
    assert grey.all()


@pytest.mark.parametrize(
    ("options", "level"),
    [
        ({}, 0.299 * 200 + 0.587 * 100 + 0.114 * 30),
        ({"grey": "bt709"}, 0.2126 * 200 + 0.7152 * 100 + 0.0722 * 30),
        ({"grey": "mean"}, 110),
        ({"channel": "red"}, 200),
        ({"channel": "green"}, 100),
        ({"channel": "blue"}, 30),
    ],
)
def test_grey_and_channel_options_select_plane(options, level):
    pixels = np.full((9, 9, 3), (200, 100, 30), np.uint8)
    assert image_features(pixels, region="whole", **options)["FOS_Mean"] == round(level)


@pytest.mark.parametrize("factor", [16, 256, 257])
def test_uint16_image_uses_top_eight_bits(photograph_factory, factor):
    pixels = photograph_factory()
    assert image_features(pixels.astype(np.uint16) * factor) == image_features(pixels)


def test_explicit_mask_replaces_retina_mask(texture_factory):
    grey = texture_factory(50, 50)
    mask = (grey > 120) * 255
    assert image_features(grey, mask)["FOS_Mean"] == pytest.approx(grey[grey > 120].mean())


def test_frame_without_retina_gives_nan():
    assert np.isnan(list(image_features(np.zeros((90, 90), np.uint8)).values())).sum() == 52


@pytest.mark.parametrize(
    ("pixels", "options", "message"),
    [
        (np.zeros((9, 9)), {}, "not float64"),
        (np.zeros((3, 9, 9), np.uint8), {}, r"shape \(3, 9, 9\)"),
        (np.zeros((9, 9), np.uint8), {"mask": np.ones((8, 9))}, "mask has the shape"),
        (np.zeros((9, 9), np.uint8), {"channel": "gray"}, "Did you mean 'grey'"),
        (np.zeros((9, 9), np.uint8), {"diameter": "auto"}, "needs a cohort"),
        (np.zeros((9, 9), np.uint8), {"parameters": __file__}, "only `set: pyradiomics`"),
        (np.zeros((9, 9), np.uint8), {"set": "pyradiomics", "scale": True}, "Gabor"),
    ],
)
def test_invalid_argument_raises_user_error(pixels, options, message):
    with pytest.raises(UserError, match=message):
        image_features(pixels, **options)


@pytest.mark.parametrize(
    ("diameters", "expected"),
    [([], "native"), ([3368, 3440], "native"), ([3380, 1400], 672), ([90, 900], 64)],
)
def test_common_diameter_is_native_unless_sizes_differ(diameters, expected):
    assert choose_common_diameter(diameters) == expected


@pytest.mark.parametrize(("outlier_count", "expected"), [(10, "native"), (11, 96)])
def test_common_diameter_ignores_outliers(outlier_count, expected):
    assert choose_common_diameter([200] * outlier_count + [760] * 1000 + [1500]) == expected


def test_resampling_removes_resolution_dependence(real_data):
    large_image = decode_image(min((real_data / "idrid").rglob("*.jpg")), 0.5)
    images = large_image, resize_image(large_image, 0.4)
    diameter = choose_common_diameter([find_retina_geometry(pixels).diameter for pixels in images])

    def compute_relative_difference(diameter):
        contrasts = [
            image_features(pixels, diameter=diameter)["GLCM_Contrast_Mean"] for pixels in images
        ]
        return abs(contrasts[0] / contrasts[1] - 1)

    assert compute_relative_difference(diameter) < 0.1 and compute_relative_difference(None) > 0.5


def test_extrapolation_replicates_mask_edge():
    grey = np.arange(36, dtype=np.uint8).reshape(6, 6)
    mask = np.pad(np.ones((2, 2), bool), 2)
    extrapolated_grey = extrapolate_outside_mask(Region(grey, mask)).grey
    assert np.array_equal(extrapolated_grey, np.pad(grey[2:4, 2:4], 2, "edge"))
