"""Everything that ingest needs from an image's pixels, computed from one decode.

That includes the signature by which duplicates are detected. All fundus images share a round edge,
a bright optic disc and vignetting, so perceptual hashes confuse them. The signature keeps what
distinguishes eyes, the vessels, in a few kilobytes.
"""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

import cv2
import numpy as np

from fundusflow.config.cohort import TimerBoxes
from fundusflow.imaging.decode import (
    UnreadableImageError,
    convert_to_grey,
    decode_with_camera,
    downsample_image,
    downsample_to_fit,
)
from fundusflow.imaging.layout import find_retina_geometry
from fundusflow.imaging.retina import RetinaGeometry

THUMBNAIL_SIDE = 128
THUMBNAIL_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 80)
SIGNATURE_SIDE = 64
MIN_DETAIL_RMS = 0.1  # in grey levels; below this there is only rounding noise
MAX_HASHED_BYTES = 500_000


class ImageScan(TypedDict):
    """The result of scanning one image, as JSON values. A value that is unknown is empty or 0."""

    width: int
    height: int
    field: str  # RetinaGeometry, as JSON
    problem: str  # unreadable, truncated, too large or blank
    detail: str  # a sentence on `problem`
    file_camera: str  # from the file's tags
    pixel_hash: str
    signature: str  # base64
    thumbnail: str  # a JPEG, in base64


EMPTY_SCAN = ImageScan(
    width=0,
    height=0,
    field="",
    problem="",
    detail="",
    file_camera="",
    pixel_hash="",
    signature="",
    thumbnail="",
)


def scan_image(
    path: Path,
    timer_boxes: TimerBoxes | None = None,
    on_decode: Callable[[np.ndarray, RetinaGeometry | None], None] | None = None,
) -> ImageScan:
    """Decode and scan the image at `path`. A file that is unusable gets a `problem`.

    `on_decode` receives the pixels and the geometry (None for a blank frame), so that a caller
    need not decode the file again.
    """
    scan = EMPTY_SCAN.copy()
    try:
        pixels, scan["file_camera"] = decode_with_camera(path)
    except UnreadableImageError as error:
        scan["problem"], scan["detail"] = error.problem, str(error)
        return scan
    thumbnail = downsample_to_fit(pixels, THUMBNAIL_SIDE)
    scan["height"], scan["width"] = pixels.shape[:2]
    scan["pixel_hash"] = hash_pixels(pixels)
    scan["thumbnail"] = _encode_base64(cv2.imencode(".jpg", thumbnail, THUMBNAIL_JPEG_OPTIONS)[1])
    geometry = find_retina_geometry(pixels, timer_boxes)
    if geometry is None:
        scan["problem"], scan["detail"] = "blank", "No retina was found."
    else:
        scan["field"] = geometry.to_json()
        scan["signature"] = _encode_base64(compute_signature(pixels, geometry))
    if on_decode:
        on_decode(pixels, geometry)
    return scan


def compute_signature(pixels: np.ndarray, geometry: RetinaGeometry) -> np.ndarray:
    """Return the retina's band-passed luma, as int8 of shape (SIGNATURE_SIDE, SIGNATURE_SIDE).

    It is all zero for a featureless image.
    """
    left, top, width, height = cv2.boundingRect(np.array(geometry.outline, np.int32))
    retina = pixels[top : top + height, left : left + width]
    thumbnail = downsample_image(retina, SIGNATURE_SIDE, SIGNATURE_SIDE)
    grey = convert_to_grey(thumbnail).astype(np.float32)
    outline = [(x - left, y - top) for x, y in geometry.outline]
    text_boxes = [tuple(np.subtract(box, (left, top) * 2).clip(0)) for box in geometry.text_boxes]
    mask = RetinaGeometry(width, height, outline, text_boxes).build_mask(grey.shape)
    weight = (cv2.erode(mask, np.ones((5, 5), np.uint8), borderValue=0) > 0).astype(np.float32)

    def blur_within_mask(sigma: float) -> np.ndarray:
        weighted_sum, weight_sum = (
            cv2.GaussianBlur(plane, (0, 0), sigma) for plane in (grey * weight, weight)
        )
        return np.asarray(weighted_sum / np.maximum(weight_sum, 1e-6))

    # The rim is omitted: there the blur is one-sided, and shows the vignetting that all eyes share.
    interior = cv2.erode(weight, np.ones((5, 5), np.uint8))
    detail = (blur_within_mask(0.8) - blur_within_mask(1.6)) * interior
    if np.sqrt((detail**2).sum() / max(interior.sum(), 1)) < MIN_DETAIL_RMS:
        return np.zeros((SIGNATURE_SIDE, SIGNATURE_SIDE), np.int8)
    # Without compression, the optic disc and the camera's reflections would outweigh the vessels.
    detail = np.tanh(detail * (interior.sum() / (1.5 * np.abs(detail).sum())))
    return np.asarray(np.rint(127 * detail).astype(np.int8))


def hash_pixels(pixels: np.ndarray) -> str:
    """Hash evenly spaced rows of `pixels`. One image has the same hash in any lossless format."""
    row_step = max(1, len(pixels) // 128, pixels.size // MAX_HASHED_BYTES)
    return hashlib.sha256(np.ascontiguousarray(pixels[::row_step]).data).hexdigest()[:16]


def decode_signature(text: str) -> np.ndarray:
    """Decode a scan's `signature` to a flat int8 array."""
    return np.frombuffer(b64decode(text), np.int8)


def decode_thumbnail(text: str) -> np.ndarray:
    """Decode a scan's `thumbnail` to (H, W, 3) in RGB order. Burned-in text is not removed."""
    return np.asarray(cv2.imdecode(np.frombuffer(b64decode(text), np.uint8), cv2.IMREAD_COLOR))


def _encode_base64(values: np.ndarray) -> str:
    return b64encode(values.tobytes()).decode()
