import struct
import zlib
from pathlib import Path

import cv2
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.pixels import convert_color_space, set_pixel_data

from fundusflow.imaging.decode import UnreadableImageError, decode_image

COLOUR_IMAGE = cv2.resize(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8), (128, 96))
GREY_IMAGE = COLOUR_IMAGE[..., 1].copy()
parametrize_grey_and_colour = pytest.mark.parametrize(
    "expected", [GREY_IMAGE, COLOUR_IMAGE], ids=["grey", "colour"]
)


def write_dicom(path, pixels, interpretation, bit_depth=8, transfer_syntax=None):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.OphthalmicPhotography8BitImageStorage
    set_pixel_data(dataset, pixels, interpretation, bit_depth)
    if transfer_syntax:
        dataset.compress(transfer_syntax)
    dataset.save_as(path, enforce_file_format=True)
    return path


@parametrize_grey_and_colour
@pytest.mark.parametrize("suffix", ["png", "bmp", "tif"])
@pytest.mark.parametrize("mode", [None, "RGB", "RGBA"])
def test_decoding_is_independent_of_format_and_mode(tmp_path, expected, suffix, mode):
    Image.fromarray(expected).convert(mode).save(tmp_path / f"眼底.{suffix}")
    np.testing.assert_array_equal(decode_image(tmp_path / f"眼底.{suffix}"), expected)


@pytest.mark.parametrize("mode", ["P", "LA"])
def test_palette_and_alpha_modes_decode_to_grey(tmp_path, mode):
    Image.fromarray(GREY_IMAGE).convert(mode).save(tmp_path / "a.png")
    np.testing.assert_array_equal(decode_image(tmp_path / "a.png"), GREY_IMAGE)


@pytest.mark.parametrize(
    "expected",
    [GREY_IMAGE, GREY_IMAGE // 20, COLOUR_IMAGE, np.dstack([COLOUR_IMAGE, GREY_IMAGE | 255])],
)
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("factor", [1, 256, 257])
def test_8_bit_values_in_16_bit_file_are_recovered(tmp_path, expected, suffix, factor):
    pixels_16_bit = expected.astype(np.uint16) * factor
    if expected.ndim == 3:
        pixels_16_bit[..., :3], pixels_16_bit[..., 3:], expected = (
            pixels_16_bit[..., 2::-1].copy(),
            65535,
            expected[..., :3],
        )
    cv2.imwrite(str(tmp_path / f"a.{suffix}"), pixels_16_bit)
    np.testing.assert_array_equal(decode_image(tmp_path / f"a.{suffix}"), expected)


def test_12_bit_values_in_16_bit_file_are_rescaled(tmp_path):
    cv2.imwrite(str(tmp_path / "a.tif"), GREY_IMAGE.astype(np.uint16) * 16 + 7)
    np.testing.assert_array_equal(decode_image(tmp_path / "a.tif"), GREY_IMAGE)


def test_transparent_pixels_become_black(tmp_path):
    Image.fromarray(np.dstack([COLOUR_IMAGE, np.uint8(GREY_IMAGE > 99) * 255])).save(
        tmp_path / "a.png"
    )
    np.testing.assert_array_equal(
        decode_image(tmp_path / "a.png"), COLOUR_IMAGE * (GREY_IMAGE > 99)[..., None]
    )


@pytest.mark.parametrize(
    ("name", "mode"),
    [("a.jpg", "RGB"), ("a.png", "RGB"), ("a.png", "RGBA"), ("a.tif", "RGB"), ("a.tif", "RGBA")],
)
@pytest.mark.parametrize(("orientation", "quarter_turns"), [(3, 2), (6, 1), (8, 3)])
def test_exif_orientation_is_applied(tmp_path, name, mode, orientation, quarter_turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored_pixels = Image.fromarray(np.rot90(COLOUR_IMAGE, quarter_turns)).convert(mode)
    stored_pixels.save(tmp_path / name, exif=exif, **({"quality": 98} if name == "a.jpg" else {}))
    assert np.abs(decode_image(tmp_path / name) - COLOUR_IMAGE.astype(int)).mean() < 3


@parametrize_grey_and_colour
def test_jpeg_matches_pillow_and_supports_reduced_scale(tmp_path, expected):
    Image.fromarray(expected).save(tmp_path / "a.jpg")
    np.testing.assert_array_equal(decode_image(tmp_path / "a.jpg"), Image.open(tmp_path / "a.jpg"))
    reduced_pixels = decode_image(tmp_path / "a.jpg", 0.2)
    assert reduced_pixels.shape == (24, 32, *expected.shape[2:])
    assert np.abs(reduced_pixels - cv2.resize(expected, (32, 24)).astype(int)).mean() < 6


@pytest.mark.parametrize(
    ("stored_pixels", "interpretation", "bit_depth", "transfer_syntax", "expected"),
    [
        (GREY_IMAGE, "MONOCHROME2", 8, None, GREY_IMAGE),
        (255 - GREY_IMAGE, "MONOCHROME1", 8, None, GREY_IMAGE),
        (4095 - GREY_IMAGE.astype(np.uint16) * 16, "MONOCHROME1", 12, None, GREY_IMAGE),
        (
            GREY_IMAGE.astype(np.uint16) * 257,
            "MONOCHROME2",
            16,
            pydicom.uid.RLELossless,
            GREY_IMAGE,
        ),
        (COLOUR_IMAGE, "RGB", 8, pydicom.uid.JPEG2000Lossless, COLOUR_IMAGE),
    ],
)
def test_dicom_decodes_to_expected_pixels(
    tmp_path, stored_pixels, interpretation, bit_depth, transfer_syntax, expected
):
    path = write_dicom(
        tmp_path / "IM0001", stored_pixels, interpretation, bit_depth, transfer_syntax
    )
    np.testing.assert_array_equal(decode_image(path), expected)


def test_ybr_dicom_converts_to_rgb(tmp_path):
    path = write_dicom(
        tmp_path / "a.dcm", convert_color_space(COLOUR_IMAGE, "RGB", "YBR_FULL"), "YBR_FULL"
    )
    assert np.abs(decode_image(path) - COLOUR_IMAGE.astype(int)).max() <= 1


def test_dicom_with_encapsulated_jpeg_matches_the_jpeg(tmp_path):
    Image.fromarray(COLOUR_IMAGE).save(tmp_path / "a.jpg", quality=95, subsampling="4:2:2")
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", COLOUR_IMAGE, "RGB"))
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
    dataset.PhotometricInterpretation = "YBR_FULL_422"
    dataset.PixelData = pydicom.encaps.encapsulate([(tmp_path / "a.jpg").read_bytes()])
    dataset["PixelData"].VR = "OB"
    dataset.save_as(tmp_path / "a.dcm")
    assert (
        np.abs(
            decode_image(tmp_path / "a.dcm") - decode_image(tmp_path / "a.jpg").astype(int)
        ).mean()
        < 2
    )


def test_dicom_palette_is_applied(tmp_path):
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.dcm", GREY_IMAGE, "PALETTE COLOR"))
    palette = np.random.default_rng(0).integers(0, 256, (256, 3), np.uint16)
    for name, levels in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        dataset.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        setattr(dataset, f"{name}PaletteColorLookupTableData", (levels * 257).tobytes())
    dataset.save_as(tmp_path / "a.dcm")
    np.testing.assert_array_equal(decode_image(tmp_path / "a.dcm"), palette[GREY_IMAGE])


def test_dicom_frame_numbers_start_at_one(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", np.stack([GREY_IMAGE, GREY_IMAGE[::-1]]), "MONOCHROME2")
    np.testing.assert_array_equal(decode_image(Path(f"{path}#1")), GREY_IMAGE)
    np.testing.assert_array_equal(decode_image(Path(f"{path}#2")), GREY_IMAGE[::-1])


def test_real_dicom_files_match_pydicom(real_data):
    paths = sorted((real_data / "dicom").glob("*.dcm"))
    assert paths
    for path in paths:
        np.testing.assert_array_equal(decode_image(path), pydicom.dcmread(path).pixel_array)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.bmp", "a.tif", "a.dcm"])
@pytest.mark.parametrize("fraction", [0, 0.02, 0.5, 0.95])
def test_truncated_file_raises(tmp_path, name, fraction):
    path = tmp_path / name
    write_dicom(path, COLOUR_IMAGE, "RGB") if name == "a.dcm" else Image.fromarray(
        COLOUR_IMAGE
    ).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(UnreadableImageError):
        decode_image(path)


@pytest.mark.parametrize(
    "suffix_bytes", [b"", b"\xff\xd9", bytes(4000)], ids=["none", "marker", "zeros"]
)
def test_truncated_jpeg_is_reported_with_any_suffix(tmp_path, suffix_bytes):
    Image.fromarray(COLOUR_IMAGE).save(path := tmp_path / "a.jpg")
    path.write_bytes(path.read_bytes()[:1500] + suffix_bytes)
    with pytest.raises(UnreadableImageError) as error_info:
        decode_image(path)
    assert error_info.value.problem == "truncated"


@pytest.mark.parametrize("strip_height", [16, 21, 30])
def test_grey_caption_strip_is_not_reported_as_truncation(tmp_path, strip_height):
    padded_pixels = np.pad(COLOUR_IMAGE, ((0, strip_height), (0, 0), (0, 0)), constant_values=128)
    Image.fromarray(padded_pixels).save(tmp_path / "a.jpg")
    assert decode_image(tmp_path / "a.jpg").shape == padded_pixels.shape


def test_truncated_progressive_jpeg_raises(tmp_path):
    Image.fromarray(COLOUR_IMAGE).save(path := tmp_path / "a.jpg", progressive=True)
    path.write_bytes(path.read_bytes()[:-600])
    with pytest.raises(UnreadableImageError):
        decode_image(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 60000])
def test_oversized_image_is_rejected_from_header(tmp_path, side):
    Image.fromarray(GREY_IMAGE).save(path := tmp_path / "a.png")
    png_bytes = path.read_bytes()
    chunk = b"IHDR" + struct.pack(">II", side, side) + png_bytes[24:29]
    path.write_bytes(png_bytes[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + png_bytes[33:])
    with pytest.raises(UnreadableImageError, match="80 megapixels"):
        decode_image(path)
