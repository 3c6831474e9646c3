"""A second, high-recall text detector, for the few images that a figure shows.

Ingest must be fast and must not hide a lesion from a model, so it misses some burned-in text among
bright vessels. Figures are shared, and there a false positive costs little. The network is trained
on synthetic text by `scripts/train_text_detector.py`.
"""

from pathlib import Path

import cv2
import numpy as np

from fundusflow.imaging.convolution import run_network
from fundusflow.imaging.decode import decode_image, resize_image
from fundusflow.imaging.image_set import ImageSet
from fundusflow.imaging.retina import Box, RetinaGeometry, load_square

WEIGHTS_PATH = Path(__file__).with_name("redaction-1.npz")
LAYERS = (
    (16, (4, 4), (2, 2), (1, 1)),
    (16, (3, 3), (1, 1), (1, 1)),
    (32, (4, 4), (2, 2), (1, 1)),
    (32, (3, 4), (1, 2), (1, 1)),
    (32, (3, 3), (1, 1), (1, 1)),
    (32, (3, 3), (1, 1), (1, 1)),
    (32, (1, 7), (1, 1), (0, 3)),
    (1, (1, 1), (1, 1), (0, 0)),
)
CELL_SIZE = (8, 4)  # the width and height in pixels of one output cell
FONT_SIZE_RANGE = (6, 20)  # in training; larger text is detected in a downsampled frame
MIN_PYRAMID_SIDE = 48
MIN_SEARCH_DIAMETER = 512  # in pixels, if the file has that resolution
# Hysteresis: a line has MIN_CELLS above the high threshold, and extends over the low one.
MIN_CELLS, HIGH_THRESHOLD, LOW_THRESHOLD = 5, 0.5, 0.1
# In a frame this small the vascular arcades resemble text, so one cell must also be this probable.
MAX_COARSE_SIDE, COARSE_THRESHOLD = 200, 0.9
LINE_EXTENSION = 1.5  # in line heights, beyond each end


def load_redacted_squares(images: ImageSet, size: int, margin: float | None = None) -> np.ndarray:
    """Load `images.load_squares` with all possible text filled with black, for use in a figure."""
    return images.load_with(load_redacted_square, size, margin)


def load_redacted_square(
    path: Path, geometry: RetinaGeometry, size: int, margin: float | None = None
) -> np.ndarray:
    """Load the square of `load_square`, with everything that may be text filled with black."""
    return load_square(path, geometry, size, margin, find_redaction_boxes(path, geometry, size))


def find_redaction_boxes(path: Path, geometry: RetinaGeometry, size: int) -> list[Box]:
    """Return the full-size boxes to redact in a frame whose retina is displayed `size` pixels wide.

    The whole frame is searched, at a higher resolution than is displayed. A few glyphs that overlap
    the retina, or that ingest missed, are easiest to detect with the rest of their line.
    """
    scale = min(1.0, max(2 * size, MIN_SEARCH_DIAMETER) / geometry.diameter)
    pixels = decode_image(path, scale)
    pixels = resize_image(pixels, scale * geometry.width / pixels.shape[1])
    return _rescale_boxes(detect_text_boxes(pixels), pixels, (geometry.width, geometry.height))


def detect_text_boxes(pixels: np.ndarray) -> list[Box]:
    """Return boxes over all probable text of any size and colour, horizontal or vertical."""
    pixels = np.broadcast_to(np.atleast_3d(pixels), (*pixels.shape[:2], 3)).copy()
    boxes, pyramid_level = [], pixels
    while min(pyramid_level.shape[:2]) >= MIN_PYRAMID_SIDE:
        values = normalize_local_contrast(pyramid_level)
        level_boxes = _detect_horizontal_lines(values)
        transposed_boxes = _detect_horizontal_lines(values.swapaxes(0, 1))
        level_boxes += [(y0, x0, y1, x1) for x0, y0, x1, y1 in transposed_boxes]
        boxes += _rescale_boxes(level_boxes, pyramid_level, pixels.shape[1::-1])
        pyramid_level = resize_image(pyramid_level, 0.5)
    return boxes


def normalize_local_contrast(pixels: np.ndarray) -> np.ndarray:
    """Return the network's input, in which faint text on a uniform background has full contrast."""
    values = pixels.astype(np.float32)
    values -= cv2.blur(values, (13, 13))
    deviation = cv2.blur(cv2.cvtColor(np.abs(values), cv2.COLOR_RGB2GRAY), (17, 17))
    return np.asarray(values / (deviation + 5)[..., None])


def _rescale_boxes(boxes: list[Box], pixels: np.ndarray, size: tuple[int, ...]) -> list[Box]:
    """Map `boxes` from `pixels` to the same frame with the (width, height) `size`."""
    limits = np.tile(size, 2)
    edges = np.reshape(boxes, (-1, 4)) * limits / np.tile(pixels.shape[1::-1], 2)
    return list(map(tuple, np.rint(edges).clip(0, limits).astype(int).tolist()))


def _detect_horizontal_lines(values: np.ndarray) -> list[Box]:
    logits = run_network(values, LAYERS, WEIGHTS_PATH)[..., 0]
    probabilities = 0.5 + 0.5 * np.tanh(logits / 2)
    candidate_mask = (probabilities > LOW_THRESHOLD).astype(np.uint8)
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(candidate_mask)
    line_labels = np.flatnonzero(np.bincount(labels[probabilities > HIGH_THRESHOLD]) >= MIN_CELLS)
    if min(values.shape[:2]) <= MAX_COARSE_SIDE:
        line_labels = np.intersect1d(line_labels, labels[probabilities > COARSE_THRESHOLD])
    boxes = []
    for left, top, width, height in statistics[line_labels, :4] * (CELL_SIZE * 2):
        pad_x, pad_y = round(LINE_EXTENSION * min(height, FONT_SIZE_RANGE[1])), CELL_SIZE[1] // 2
        boxes.append((left - pad_x, top - pad_y, left + width + pad_x, top + height + pad_y))
    return boxes
