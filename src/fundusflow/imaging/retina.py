"""The retina's geometry: finding its outline in a frame, and cropping the frame to it.

The retina is the region that differs from the uniform background in the frame's corners. Where its
edge follows an ellipse, that ellipse is the outline. A shadow, a notch or text beside the edge then
has no effect, and a dark frame gets the same mask as a bright one.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike

from fundusflow.imaging.decode import decode_image, downsample_to_fit, resize_image

WORKING_SIDE = 256  # the longer side at which the outline is searched for
MIN_WORKING_SIDE = 24
MIN_AREA_FRACTION = 0.05
MAX_DARK_LEVEL = 30  # a background up to this level may be noisy; a lighter one is artificial
OUTLINE_INSET = 1.0  # between the edge and the outline, in working pixels
EDGE_POINT_COUNT, INLIER_TOLERANCE = 96, 1.2
# Fixed RANSAC samples of four edge points, spread over half or all of the edge.
RANSAC_SAMPLES = np.array(
    [
        (start + step * np.arange(4)) % EDGE_POINT_COUNT
        for step in (11, 23)
        for start in range(0, 96, 7)
    ]
)
INWARD_OFFSETS = ((2, 0), (0, 2), (-2, 0), (0, -2))  # from the left, top, right and bottom
ELLIPSE_ANGLES = np.linspace(0, 2 * np.pi, 72, endpoint=False)

Box = tuple[int, int, int, int]  # left, top, right, bottom; the last two are exclusive
Outline = list[tuple[int, int]]  # the (x, y) vertices of a convex polygon


@dataclass(frozen=True)
class RetinaGeometry:
    """The retina's outline and the boxes of burned-in text, in the full-size frame's pixels."""

    width: int
    height: int
    outline: Outline
    text_boxes: list[Box]

    def to_json(self) -> str:
        """Serialise the geometry for the `field` column of the `images` table."""
        values = {"width": self.width, "height": self.height, "outline": self.outline}
        return json.dumps(values | {"text": self.text_boxes}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> RetinaGeometry:
        """Parse the output of `to_json`."""
        values = json.loads(text)
        return cls(values["width"], values["height"], values["outline"], values["text"])

    @property
    def diameter(self) -> int:
        """The longer side of the retina's bounding box."""
        return int(np.ptp(self.outline, axis=0).max()) + 1

    def build_mask(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return a mask of the frame at size `shape`: 255 on retina, 0 on background and text."""
        scale = np.array([shape[1] / self.width, shape[0] / self.height])
        mask = np.zeros(shape[:2], np.uint8)
        outline = np.rint((np.array(self.outline) + 0.5) * scale - 0.5).astype(np.int32)
        cv2.fillPoly(mask, [outline], 255)
        return self.fill_boxes(mask, self.text_boxes, 0)

    def fill_boxes(self, pixels: np.ndarray, boxes: Sequence[Box], colour: ArrayLike) -> np.ndarray:
        """Fill full-size `boxes` in place in `pixels`, which is the frame at any size."""
        scale = np.array([pixels.shape[1] / self.width, pixels.shape[0] / self.height])
        for box in boxes:
            left, top = np.floor(box[:2] * scale).astype(int)
            right, bottom = np.ceil(box[2:] * scale).astype(int)
            pixels[top:bottom, left:right] = colour
        return pixels


def isolate_retina(
    pixels: np.ndarray, geometry: RetinaGeometry, diameter: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the retina, cropped and black elsewhere, and its Boolean mask.

    With `diameter`, both are resized so that their longer side has that many pixels.
    """
    mask = geometry.build_mask(pixels.shape)
    left, top, width, height = cv2.boundingRect(mask)
    window = np.s_[top : top + height, left : left + width]
    mask = mask[window]
    retina = cv2.copyTo(pixels[window], mask)
    if diameter and diameter != max(width, height):
        scale = diameter / max(width, height)
        retina, mask = resize_image(retina, scale), resize_image(mask, scale)
    # After resizing, only pixels that were interpolated from retina alone are still 255.
    return retina, mask == 255


def load_square(
    path: Path,
    geometry: RetinaGeometry,
    size: int,
    margin: float | None = None,
    redacted_boxes: Sequence[Box] = (),
) -> np.ndarray:
    """Load a network's input: the retina centred on a black square of shape (size, size, 3).

    The fraction `margin` is cropped from each side. `redacted_boxes` are filled with black, and do
    not affect the crop.
    """
    margin_pixels = round(size * margin / (1 - 2 * margin)) if margin else 0
    side = size + 2 * margin_pixels
    pixels = decode_image(path, min(1.0, 2 * side / geometry.diameter))
    if redacted_boxes:
        pixels = geometry.fill_boxes(pixels.copy(), redacted_boxes, 0)
    retina, _ = isolate_retina(pixels, geometry, side)
    square = np.zeros((side, side, 3), np.uint8)
    height, width = retina.shape[:2]
    top, left = (side - height) // 2, (side - width) // 2
    square[top : top + height, left : left + width] = np.atleast_3d(retina)
    return square[margin_pixels : margin_pixels + size, margin_pixels : margin_pixels + size]


def find_retina_outline(pixels: np.ndarray) -> Outline:
    """Return a convex polygon slightly inside the retina's edge. It is empty for a blank frame."""
    height, width = pixels.shape[:2]
    thumbnail = downsample_to_fit(pixels, WORKING_SIDE)
    if min(thumbnail.shape[:2]) < MIN_WORKING_SIDE:
        return []
    background = _estimate_background(thumbnail)
    if background is None:
        is_blank = cv2.meanStdDev(cv2.blur(thumbnail, (5, 5)))[1].max() <= 1
        return (
            [] if is_blank else [(0, 0), (width - 1, 0), (width - 1, height - 1), (0, height - 1)]
        )
    polygon = _trace_outline(thumbnail, *background)
    if polygon is None:
        return []
    scale = np.array([width - 1, height - 1]) / (np.array(thumbnail.shape[1::-1]) - 1)
    return [(x, y) for x, y in np.rint(polygon * scale).astype(int).tolist()]


def _estimate_background(thumbnail: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Return the background's colour and noise level, or None if the retina fills the frame."""
    planes = np.atleast_3d(thumbnail)
    corners = np.stack([planes[:4, :4], planes[:4, -4:], planes[-4:, :4], planes[-4:, -4:]])
    sorted_levels = np.sort(corners.reshape(4, 16, -1), axis=1).astype(int)
    colours = sorted_levels[:, 8]
    noise_levels = (sorted_levels[:, 13] - sorted_levels[:, 2]).max(axis=1)
    # Text or a logo may cover two of the corners.
    match_counts = (np.abs(colours[:, None] - colours).max(axis=2) <= 2).sum(axis=1)
    corner_index = np.lexsort((colours.max(axis=1), noise_levels, -match_counts))[0]
    colour, noise_level = colours[corner_index], int(noise_levels[corner_index])
    is_dark = np.sort(colours.max(axis=1))[1] <= MAX_DARK_LEVEL and colour.max() <= MAX_DARK_LEVEL
    is_uniform_fill = match_counts[corner_index] >= 3 and noise_level <= 1 and np.ptp(colour) <= 2
    return (colour, noise_level) if is_dark or is_uniform_fill else None


def _trace_outline(
    thumbnail: np.ndarray, background_colour: np.ndarray, noise_level: int
) -> np.ndarray | None:
    """Return the aperture's ellipse if one fits, or else the foreground's convex hull."""
    offset = (*map(float, background_colour), 0.0, 0.0, 0.0)[:4]
    distance = reduce(cv2.max, cv2.split(cv2.absdiff(thumbnail, offset)))
    height, width = distance.shape
    centre_level = cv2.mean(distance[height // 4 : -height // 4, width // 4 : -width // 4])[0]
    # A bright retina bleeds into the background, so the higher threshold is tried first.
    thresholds = {max(1, noise_level, int(fraction * centre_level)) for fraction in (0.12, 0.04)}
    edge = None
    for threshold in sorted(thresholds, reverse=True):
        edge = _find_largest_contour(cv2.threshold(distance, threshold, 255, cv2.THRESH_BINARY)[1])
        if edge is not None and (aperture := _fit_aperture(edge, distance, threshold)) is not None:
            return aperture
    return None if edge is None else _compute_inset_hull(edge, distance.shape)


def _find_largest_contour(foreground: np.ndarray) -> np.ndarray | None:
    """Return the (x, y) points around the largest foreground region, ignoring text."""
    opening_kernel = np.ones((9, 9), np.uint8)
    # Just after the dye arrives only the vessels are bright, and morphological closing joins them.
    for gap in (1, 21):
        closed_mask = cv2.morphologyEx(foreground, cv2.MORPH_CLOSE, np.ones((gap, gap), np.uint8))
        opened_mask = cv2.morphologyEx(closed_mask, cv2.MORPH_OPEN, opening_kernel)
        contours, _ = cv2.findContours(opened_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
        edge = max(contours, key=cv2.contourArea, default=None)
        if edge is not None and cv2.contourArea(edge) > (0.3 if gap == 1 else 0) * foreground.size:
            break
    if edge is None or cv2.contourArea(edge) < MIN_AREA_FRACTION * foreground.size:
        return None
    is_caption = min(cv2.boundingRect(edge)[2:]) < 0.25 * min(foreground.shape)
    return None if is_caption else edge[:, 0]


def _fit_aperture(edge: np.ndarray, distance: np.ndarray, threshold: int) -> np.ndarray | None:
    """Fit an axis-aligned ellipse to most of `edge`, and clip it where the edge is straight."""
    min_corner, max_corner = edge.min(axis=0), edge.max(axis=0)
    # Whether each point is on the bounding box's left, top, right and bottom side.
    is_on_side = np.hstack([edge <= min_corner + 1, edge >= max_corner - 1])
    frame_bounds = np.array([0, 0, distance.shape[1] - 1, distance.shape[0] - 1])
    bounds = np.concatenate([min_corner, max_corner])
    extent = max_corner - min_corner
    # An unclipped circle has fewer points than this on a side of its bounding box.
    is_clipped = is_on_side.sum(axis=0) > 4.6 * np.sqrt(extent.max())
    arc_points = edge[~is_on_side[:, is_clipped | (bounds == frame_bounds)].any(axis=1)]
    if len(arc_points) < EDGE_POINT_COUNT:
        return None
    origin = (min_corner + max_corner) / 2
    points = arc_points[np.arange(EDGE_POINT_COUNT) * len(arc_points) // EDGE_POINT_COUNT] - origin
    ellipse = _fit_ellipse(points, 4 * INLIER_TOLERANCE / extent.mean())
    if ellipse is None:
        return None
    centre, radii = origin + ellipse[0], ellipse[1]
    unit_circle = np.stack([np.cos(ELLIPSE_ANGLES), np.sin(ELLIPSE_ANGLES)], axis=1)
    vertices = centre + (radii - OUTLINE_INSET) * unit_circle
    # A shallow clip is detectable only now: the edge is straight along the ellipse's whole chord.
    depths = (bounds - np.tile(centre, 2)) / np.tile(radii, 2)
    chords = 2 * np.tile(radii[::-1], 2) * np.sqrt(np.maximum(1 - depths**2, 0))
    is_clipped |= (chords > 0) & (is_on_side.sum(axis=0) > 0.8 * chords)
    for side in np.flatnonzero(is_clipped & (bounds != frame_bounds)):
        # JPEG blocks can straighten a shadow's edge, but they do not make it sharp.
        x, y = (edge[is_on_side[:, side]] + INWARD_OFFSETS[side]).T
        is_clipped[side] = distance[y, x].mean() > 2 * threshold
    inset = bounds + OUTLINE_INSET * np.array([1, 1, -1, -1])
    left, top, right, bottom = np.where(is_clipped & (bounds != frame_bounds), inset, frame_bounds)
    clip_box = np.array([(left, top), (right, top), (right, bottom), (left, bottom)], np.float32)
    # The offset avoids a vertex exactly on the other polygon's side, where intersection can fail.
    area, polygon = cv2.intersectConvexConvex(vertices.astype(np.float32) + 1e-3, clip_box)
    is_plausible = 0.9 < area / cv2.contourArea(cv2.convexHull(edge)) < 1.6
    return polygon[:, 0] if is_plausible else None


def _fit_ellipse(points: np.ndarray, tolerance: float) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the centre and radii of a RANSAC fit to `points`, or None if the fit is poor."""
    terms = np.hstack([points**2, points])  # a x² + b y² + c x + d y = 1
    targets = np.ones((len(RANSAC_SAMPLES), 4, 1))
    candidates = np.linalg.solve(terms[RANSAC_SAMPLES] + 1e-6 * np.eye(4), targets)[..., 0]
    inlier_masks = np.abs(candidates @ terms.T - 1) < tolerance
    is_inlier = inlier_masks[inlier_masks.sum(axis=1).argmax()]
    if is_inlier.mean() < 0.5:
        return None
    coefficients = np.linalg.lstsq(terms[is_inlier], np.ones(is_inlier.sum()))[0]
    if coefficients[:2].min() <= 0:
        return None
    centre = -coefficients[2:] / (2 * coefficients[:2])
    radii = np.sqrt((1 + coefficients[:2] @ centre**2) / coefficients[:2])
    is_outside = np.hypot(*((points - centre) / radii).T) > 1 + 3 / radii.min()
    if radii.max() > 1.6 * radii.min() or is_outside.mean() > 0.2:
        return None
    return centre, radii


def _compute_inset_hull(edge: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    hull_mask = cv2.fillConvexPoly(np.zeros(shape, np.uint8), cv2.convexHull(edge), 255)
    eroded_mask = cv2.erode(hull_mask, np.ones((3, 3), np.uint8))
    contours, _ = cv2.findContours(eroded_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return np.asarray(cv2.convexHull(np.concatenate(contours))[:, 0])
