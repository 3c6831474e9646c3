"""The image decoder, with conversions of depth, colour and size.

Pillow reads the header, so that an oversized file is rejected before any pixel is decoded. OpenCV
then decodes: it is faster, keeps 16-bit colour, and rejects a truncated file.
"""

import re
import struct
from pathlib import Path
from typing import BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

MAX_PIXELS = 80_000_000
JPEG_FILL_VALUE = 128  # libjpeg's output after the end of the data
# OpenCV's flag for each factor by which it can downsample a JPEG while decoding.
REDUCTION_FLAGS = {1: 0} | {
    factor: getattr(cv2, f"IMREAD_REDUCED_GRAYSCALE_{factor}") for factor in (2, 4, 8)
}


class UnreadableImageError(Exception):
    """A file that cannot be decoded in full. `problem` is the audit's exclusion reason."""

    def __init__(self, detail: str, problem: str = "unreadable") -> None:
        super().__init__(detail)
        self.problem = problem


def split_frame_path(path: Path) -> tuple[Path, int | None]:
    """Split a path such as `series.dcm#2` into the file and its 1-based frame number, or None."""
    match = re.fullmatch(r"(.+)#([0-9]+)", path.name)
    if match and not path.exists():
        return path.with_name(match[1]), int(match[2])
    return path, None


def decode_image(path: Path, scale: float = 1.0) -> np.ndarray:
    """Return upright uint8 pixels: (H, W) for a greyscale image, otherwise (H, W, 3) in RGB order.

    The result is independent of the file format, and transparency becomes black. A `scale` below 1
    permits a result downsampled by at most that factor, which is faster for JPEG.
    """
    return decode_with_camera(path, scale)[0]


def decode_with_camera(path: Path, scale: float = 1.0) -> tuple[np.ndarray, str]:
    """Return the pixels of `decode_image`, and the camera's make and model from the file's tags."""
    file_path, frame_number = split_frame_path(Path(path))
    try:
        with file_path.open("rb") as stream:
            if stream.read(132)[128:] == b"DICM":
                pixels, camera = _decode_dicom(file_path, frame_number or 1)
            else:
                pixels, camera = _decode_raster(stream, scale)
    except Image.DecompressionBombError:
        raise _build_size_error() from None
    except UnidentifiedImageError:
        raise UnreadableImageError("This is no JPEG, PNG, BMP, TIFF or DICOM image.") from None
    except (OSError, ValueError, SyntaxError, struct.error, cv2.error) as error:
        problem = "truncated" if "truncated" in str(error).lower() else "unreadable"
        detail = getattr(error, "strerror", None) or str(error)
        raise UnreadableImageError(detail, problem) from error
    return np.ascontiguousarray(pixels[..., 0] if _has_equal_channels(pixels) else pixels), camera


def _decode_raster(stream: BinaryIO, scale: float) -> tuple[np.ndarray, str]:
    with Image.open(stream, formats=("JPEG", "PNG", "BMP", "TIFF", "WEBP")) as header:
        _check_size(header.width, header.height)
        tags = header.getexif() if header.format != "PNG" else {}  # in a PNG, this costs a decode
        camera = _format_camera(tags.get(ExifTags.Base.Make), tags.get(ExifTags.Base.Model))
        if header.mode == "CMYK" or (header.has_transparency_data and not _is_16_bit(header)):
            foreground = ImageOps.exif_transpose(header).convert("RGBA")
            background = Image.new("RGBA", foreground.size, "black")
            return np.array(Image.alpha_composite(background, foreground).convert("RGB")), camera
        is_jpeg = header.format in ("JPEG", "MPO")
        is_grey = header.mode != "P" and Image.getmodebase(header.mode) == "L"
        stream.seek(0)
        file_bytes = stream.read()
    flags = cv2.IMREAD_ANYDEPTH
    if not is_grey:  # OpenCV ignores the RGB flag for a 16-bit TIFF
        flags |= cv2.IMREAD_COLOR_RGB if is_jpeg else cv2.IMREAD_COLOR
    if is_jpeg:
        file_bytes = file_bytes.rstrip(b"\0")  # an interrupted copy leaves zeros, which decode
        reduction = max(factor for factor in REDUCTION_FLAGS if factor * min(scale, 1) <= 1)
        flags |= REDUCTION_FLAGS[reduction]
    pixels = cv2.imdecode(np.frombuffer(file_bytes, np.uint8), flags)
    if pixels is None or (is_jpeg and _ends_in_fill_value(pixels)):
        raise UnreadableImageError("The pixel data ends early or is damaged.", "truncated")
    if not (is_grey or is_jpeg):
        pixels = cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB)
    return convert_to_uint8(pixels), camera


def _decode_dicom(path: Path, frame_number: int) -> tuple[np.ndarray, str]:
    # pydicom is slow to import, and most cohorts have no DICOM files.
    import pydicom
    from pydicom.pixels.processing import apply_color_lut
    from pydicom.pixels.utils import pixel_array

    try:
        header = pydicom.dcmread(path, stop_before_pixels=True)
        if "Rows" not in header:
            raise UnreadableImageError("This DICOM file holds no image.")
        _check_size(header.Columns, header.Rows)
        camera = _format_camera(header.get("Manufacturer"), header.get("ManufacturerModelName"))
        pixels = pixel_array(path, index=frame_number - 1)  # YBR becomes RGB
        if header.PhotometricInterpretation == "PALETTE COLOR":
            return convert_to_uint8(apply_color_lut(pixels, header)[..., :3]), camera
    except UnreadableImageError:
        raise
    except Exception as error:  # pydicom and its codecs raise many exception types
        raise UnreadableImageError(f"The DICOM pixel data cannot be decoded: {error}") from error
    pixels = convert_to_uint8(pixels, header.BitsStored if 8 < header.BitsStored < 16 else None)
    return 255 - pixels if header.PhotometricInterpretation == "MONOCHROME1" else pixels, camera


def _format_camera(make: object, model: object) -> str:
    return " ".join(re.findall(r"[\w.-]+", f"{make or ''} {model or ''}"))


def convert_to_uint8(pixels: np.ndarray, bit_depth: int | None = None) -> np.ndarray:
    """Keep the top 8 bits of each sample. Without `bit_depth`, it is inferred as 8, 12 or 16."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype.kind == "f":
        pixels = np.rint(np.nan_to_num(pixels) * (255 if np.nanmax(pixels) <= 1 else 1))
    if pixels.dtype.kind == "i":
        pixels = pixels.astype(np.int64) - min(int(pixels.min()), 0)
    pixels = pixels.clip(0, 65535).astype(np.uint16, copy=False)
    if bit_depth is None:
        max_value = pixels.max()
        bit_depth = 8 if max_value < 256 else 12 if max_value < 4096 else 16
        # A very dark 8-bit image that was scaled to 16 bits also stays below 4096.
        if bit_depth == 12 and not ((pixels % 257).any() and (pixels % 256).any()):
            bit_depth = 16
    return np.asarray(np.minimum(pixels >> (bit_depth - 8), 255).astype(np.uint8))


def _is_16_bit(header: Image.Image) -> bool:
    """Return whether Pillow would drop the low byte of this file's 16-bit samples."""
    return any(";16" in str(tile.args) for tile in getattr(header, "tile", ()))


def _has_equal_channels(pixels: np.ndarray) -> bool:
    """Return whether there are three equal channels. A colour image fails on the first few rows."""
    return pixels.ndim == 3 and all(
        np.array_equal(rows[..., 0], rows[..., channel])
        for rows in (pixels[len(pixels) // 2 :: 256], pixels)
        for channel in (1, 2)
    )


def _ends_in_fill_value(pixels: np.ndarray) -> bool:
    """Detect a truncated JPEG with an appended end marker, which decodes without an error.

    Its fill starts in the middle of a row of blocks, unlike a grey caption strip.
    """
    if (pixels[-1] != JPEG_FILL_VALUE).any():
        return False
    data_rows = np.flatnonzero((pixels != JPEG_FILL_VALUE).reshape(len(pixels), -1).any(axis=1))
    last_row = pixels[max(int(data_rows.max(initial=0)) - 3, 0)].astype(int) - JPEG_FILL_VALUE
    return bool(not last_row[-4:].any() and np.abs(last_row[:4]).max() > 8)


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise _build_size_error()


def _build_size_error() -> UnreadableImageError:
    limit = f"{MAX_PIXELS // 10**6} megapixels"
    return UnreadableImageError(f"The image has more than {limit}. Save it smaller.", "too large")


def convert_to_grey(pixels: np.ndarray) -> np.ndarray:
    """Return the luma (ITU-R BT.601) of RGB `pixels`. Greyscale pixels are returned unchanged."""
    return pixels if pixels.ndim == 2 else cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)


def resize_image(pixels: np.ndarray, scale: float) -> np.ndarray:
    """Resize `pixels` by the factor `scale`, without aliasing."""
    size = tuple(max(1, round(side * scale)) for side in pixels.shape[1::-1])
    return np.asarray(
        cv2.resize(pixels, size, interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC)
    )


def downsample_image(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    """Downsample quickly to `width` by `height`, by averaging a grid of at most 512 a side."""
    factor = 1
    while 2 * factor * width < pixels.shape[1] and 2 * factor * max(width, height) <= 512:
        factor *= 2
    # In a very large image, neighbouring pixels hardly differ.
    interpolation = cv2.INTER_NEAREST if pixels.shape[1] > 5 * factor * width else cv2.INTER_LINEAR
    grid = cv2.resize(pixels, (factor * width, factor * height), interpolation=interpolation)
    while grid.shape[1] > width:  # halving is OpenCV's fast path
        grid = cv2.resize(grid, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return np.asarray(grid)


def downsample_to_fit(pixels: np.ndarray, max_side: int) -> np.ndarray:
    """Downsample quickly, so that the longer side is at most `max_side` pixels."""
    scale = min(1.0, max_side / max(pixels.shape[:2]))
    width, height = (max(1, round(length * scale)) for length in pixels.shape[1::-1])
    return downsample_image(pixels, width, height)
