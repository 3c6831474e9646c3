"""The `texture` set against pyfeats and against its definitions, and its compiled code."""

import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pyfeats
import pytest
from hypothesis import given
from hypothesis import strategies as st
from texture_scipy import (
    PYFEATS_DEVIATIONS,
    compute_gabor_features,
    compute_laws_features,
    compute_reference_features,
)
from threadpoolctl import threadpool_limits

from fundusflow.core.errors import UserError
from fundusflow.imaging.decode import convert_to_grey, decode_image
from fundusflow.radiomics.pyfeats_adapter import compute_pyfeats_features
from fundusflow.radiomics.texture import compute_texture_features
from projects import CHECKOUT


def find_mismatches(actual, expected, tolerance):
    assert list(actual) == list(expected)
    return {name for name in actual if actual[name] != pytest.approx(expected[name], rel=tolerance)}


def make_ring_mask(shape):
    """Return a disc with a hole, clipped by the top of the frame."""
    y, x = np.indices(shape)
    radius = np.hypot(y - 0.4 * shape[0], x - 0.5 * shape[1])
    return (radius < 0.55 * shape[0]) & (radius > 5)


@pytest.fixture(params=["synthetic", "idrid", "deepdrid", "angiograms"])
def crop(request, texture_factory):
    """A crop that is small enough for pyfeats. In a real image, it spans the retina's edge."""
    if request.param == "synthetic":
        return texture_factory(131, 261)
    dataset_directory = request.getfixturevalue("real_data") / request.param
    image_path = min(
        path for path in dataset_directory.rglob("*") if path.suffix in (".jpg", ".png")
    )
    grey = convert_to_grey(decode_image(image_path))
    centre_y = len(grey) // 2
    left = max(0, np.argmax(grey[centre_y] > 20) - 40)
    return grey[centre_y : centre_y + 140, left : left + 270]


def test_whole_image_matches_pyfeats_except_known_deviations(crop):
    expected = compute_pyfeats_features(crop)
    assert len(expected) == 52
    assert find_mismatches(compute_texture_features(crop), expected, 1e-4) == PYFEATS_DEVIATIONS


def test_cooccurrence_ignores_level_zero_only_without_mask(texture_factory):
    padded_grey = np.pad(texture_factory(60, 70), 20)
    full_mask = np.ones(padded_grey.shape, bool)
    for mask, options in ((None, {}), (full_mask, {"ignore_zeros": False})):
        values, _, labels, _ = pyfeats.glcm_features(padded_grey, **options)
        features = compute_texture_features(padded_grey, mask)
        actual = {label: features[label] for label in labels}
        assert (
            find_mismatches(actual, dict(zip(labels, values, strict=True)), 1e-4)
            <= PYFEATS_DEVIATIONS
        )
        assert features["FOS_Mean"] == pytest.approx(padded_grey.mean())


def test_masked_image_matches_pyfeats_except_known_deviations(texture_factory):
    grey = texture_factory(120, 150).clip(1)
    mask = make_ring_mask(grey.shape)
    actual = compute_texture_features(grey, mask, scale=True)
    expected = compute_pyfeats_features(grey, mask, scale=True)
    assert find_mismatches(actual, expected, 1e-4) == PYFEATS_DEVIATIONS


@pytest.mark.parametrize("has_mask", [False, True])
def test_features_match_reference_implementation(crop, has_mask):
    mask = make_ring_mask(crop.shape) if has_mask else None
    assert not find_mismatches(
        compute_texture_features(crop, mask), compute_reference_features(crop, mask), 1e-6
    )


@pytest.mark.slow
def test_full_photograph_matches_reference_implementation(real_data):
    grey = convert_to_grey(decode_image(min((real_data / "idrid").rglob("*.jpg"))))
    actual, expected = compute_texture_features(grey), compute_reference_features(grey)
    assert not find_mismatches(actual, expected, 1e-5)
    # A Gabor mean is a small remainder of large single-precision responses.
    assert all(re.fullmatch("GT_.*_mean", name) for name in find_mismatches(actual, expected, 1e-6))


def test_features_are_independent_of_blas_thread_count():
    grey = np.random.default_rng(0).integers(0, 256, (200, 200), np.uint8)
    with threadpool_limits(1):
        expected = compute_texture_features(grey)
    with threadpool_limits(4):
        assert compute_texture_features(grey) == expected


SIDE_LENGTHS = st.sampled_from([3, 4, 23, 24, 25, 127, 128, 129, 255, 256, 257, 281])


@given(height=SIDE_LENGTHS, width=SIDE_LENGTHS)
def test_filters_match_reference_at_tile_boundaries(height, width):
    grey = np.random.default_rng(0).integers(0, 256, (height, width), np.uint8)
    expected = compute_gabor_features(grey / 1.0, None) | compute_laws_features(grey / 1.0, None)
    actual = compute_texture_features(grey)
    assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=1e-5, abs=1e-4)


def test_scale_changes_only_gabor_features(texture_factory):
    grey = texture_factory(120, 150)
    mask = make_ring_mask(grey.shape)
    expected = compute_texture_features(grey, mask) | compute_gabor_features(grey / 255 - 0.5, mask)
    assert not find_mismatches(compute_texture_features(grey, mask, scale=True), expected, 1e-6)


def test_features_ignore_pixels_outside_mask(texture_factory):
    grey = texture_factory(140, 270)
    mask = make_ring_mask(grey.shape)
    noise = np.random.default_rng(1).integers(0, 256, grey.shape, np.uint8)
    assert compute_texture_features(np.where(mask, grey, noise), mask) == compute_texture_features(
        grey, mask
    )


def test_constant_region_gives_zero_variance_and_nan_ratios():
    features = compute_texture_features(np.full((60, 60), 77, np.uint8), np.ones((60, 60), bool))
    assert {name for name, value in features.items() if np.isnan(value)} == {
        "FOS_Skewness",
        "FOS_Kurtosis",
        "GLCM_Correlation_Mean",
        "GLCM_Information1_Mean",
        "GLCM_MaximalCorrelationCoefficient_Mean",
    }
    assert not any(value for name, value in features.items() if name.endswith(("_std", "_3")))
    assert (features["FOS_Mean"], features["GLCM_ASM_Mean"]) == (77, 1)


def test_empty_mask_gives_nan_or_user_error(texture_factory):
    grey, empty_mask = texture_factory(40, 40), np.zeros((40, 40), bool)
    assert np.isnan(list(compute_texture_features(grey, empty_mask).values())).sum() == 52
    with pytest.raises(UserError, match="empty"):
        compute_pyfeats_features(grey, empty_mask)


def test_filter_larger_than_mask_gives_nan(texture_factory):
    features = compute_texture_features(texture_factory(20, 90), np.ones((20, 90), bool))
    nan_names = {name for name, value in features.items() if np.isnan(value)}
    assert nan_names == {name for name in features if "freq_0.1" in name}


def count_compilations(package_parent, **environment):
    """Count the two numba entry points that a new process has to compile."""
    code = (
        "from fundusflow.radiomics import filters, texture\n"
        "functions = filters._sum_responses, texture._count_pairs\n"
        "print(sum(not function.stats.cache_hits for function in functions))"
    )
    base_environment = {
        name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"
    }
    environment = base_environment | environment | {"PYTHONPATH": str(package_parent)}
    return int(subprocess.check_output([sys.executable, "-c", code], env=environment))


def test_compiled_code_is_cached():
    assert count_compilations(CHECKOUT / "src") == 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the user's cache is elsewhere")
def test_compiled_code_is_cached_for_read_only_package(tmp_path):
    package = tmp_path / "fundusflow"
    shutil.copytree(CHECKOUT / "src/fundusflow", package, ignore=shutil.ignore_patterns("__pyc*"))
    blocking_file = package / "radiomics/__pycache__"
    blocking_file.touch()  # unlike permissions, a file at the directory's path also stops root
    counts = [
        count_compilations(tmp_path, XDG_CACHE_HOME=str(tmp_path / "cache")) for _ in range(2)
    ]
    assert counts == [2, 0]
    assert count_compilations(tmp_path, XDG_CACHE_HOME=str(blocking_file)) == 2
