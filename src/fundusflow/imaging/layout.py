"""The layout of a camera's export: its caption strips, panels, retina and burned-in text."""

from dataclasses import dataclass

import cv2
import numpy as np

from fundusflow.config.cohort import TimerBoxes
from fundusflow.core.errors import UserError
from fundusflow.imaging.retina import Box, Outline, RetinaGeometry, find_retina_outline
from fundusflow.imaging.text_detection import CORNER_MASK_VALUE, TextLine, find_text

MAX_FULL_RESOLUTION_SIDE = 800  # a larger frame is first searched at about WORKING_SIDE
WORKING_SIDE = 600
MAX_OUTLINE_INSET = 0.02  # from the aperture's edge, as a fraction of the panel's height
CORNER_FRACTIONS = (0.1, 0.3)  # a corner's height and width, relative to the frame's shorter side
TILE_SIDE, MAX_WINDOWS = 32, 24
# The gradient of a sharp edge. An angiogram's vessels have much more contrast.
MIN_GREY_GRADIENT, MIN_COLOUR_GRADIENT = 95, 60
JPEG_NOISE_LEVELS = 6  # on a uniform background
MAX_STRIP_FRACTION = 0.3  # of the frame's height
TWO_PANEL_ASPECT_RANGE = (1.6, 2.6)  # width over height


class TimerBoxError(UserError):
    """A timer box that is empty or lies outside the frame."""


@dataclass(frozen=True)
class FrameLayout:
    """The contents of a frame, in its pixel coordinates."""

    panel_count: int
    outline: Outline  # of the first panel's retina; empty for a blank frame
    text_lines: list[TextLine]  # in reading order


def find_retina_geometry(
    pixels: np.ndarray, timer_boxes: TimerBoxes | None = None
) -> RetinaGeometry | None:
    """Locate the retina and the text in a frame. Return None if it shows no retina.

    Of two side-by-side panels, the left one is used: cameras put the fluorescein image there.
    """
    layout = find_layout(pixels)
    if not layout.outline:
        return None
    height, width = pixels.shape[:2]
    timer_box = get_timer_box(timer_boxes, width, height)
    timer_lines = find_text_in_box(compute_brightness(pixels), timer_box) if timer_box else []
    text_boxes = [
        line.extend_ends().get_padded_box(width, height) for line in layout.text_lines + timer_lines
    ]
    return RetinaGeometry(width, height, layout.outline, text_boxes)


def find_layout(pixels: np.ndarray) -> FrameLayout:
    """Locate the panels, retina and text in a frame.

    A large frame is searched downsampled, and then at full resolution where it has sharp edges.
    """
    height, width = pixels.shape[:2]
    side = max(height, width)
    step = 1 if side <= MAX_FULL_RESOLUTION_SIDE else min(-(-side // WORKING_SIDE), height, width)
    coarse_pixels = _subsample_image(pixels, step)
    panels = find_panels(compute_brightness(coarse_pixels))
    _, top, right, bottom = (step * edge for edge in panels[0])
    right = width if len(panels) == 1 else right
    bottom = height if panels[0][3] == len(coarse_pixels) else bottom
    outline = [(x, y + top) for x, y in find_retina_outline(pixels[top:bottom, :right])]
    coarse_outline = np.array(outline, np.int32) // step
    retina_mask = _build_vessel_mask(coarse_pixels.shape[:2], coarse_outline, panels)
    lines = [line.transform(scale=step) for line in _detect_lines(coarse_pixels, retina_mask)]
    if step > 1:
        lines = _refine_lines(pixels, retina_mask, step, lines)
    lines.sort(key=lambda line: (line.bottom, line.left))
    return FrameLayout(len(panels), outline, lines)


def get_timer_box(timer_boxes: TimerBoxes | None, width: int, height: int) -> Box | None:
    """Return the timer's box for a frame of this size, or None if it has none."""
    box = timer_boxes.get(f"{width}x{height}") if isinstance(timer_boxes, dict) else timer_boxes
    if not box:
        return None
    left, top, right, bottom = box
    if not (0 <= left < min(right, width) and 0 <= top < min(bottom, height)):
        raise TimerBoxError(
            f"The timer's box {box} is empty or outside a frame of {width}x{height} pixels. Give "
            "left, top, right and bottom; in a config, a box for each size of frame if they differ."
        )
    return left, top, right, bottom


def find_text_in_box(grey: np.ndarray, box: Box) -> list[TextLine]:
    """Detect the lines inside a box that is known to contain text."""
    left, top, right, bottom = box
    window = np.ascontiguousarray(grey[top:bottom, left:right])
    if min(window.shape) < 5:
        return []
    return [line.transform(left, top) for line in find_text(window, np.zeros_like(window))]


def compute_brightness(pixels: np.ndarray) -> np.ndarray:
    """Return each pixel's maximum over channels, in which text of any colour differs from black."""
    if pixels.ndim == 2:
        return pixels
    red, green, blue = cv2.split(pixels)
    return np.asarray(cv2.max(cv2.max(red, green), blue))


def _detect_lines(pixels: np.ndarray, retina_mask: np.ndarray) -> list[TextLine]:
    if pixels.ndim == 2:
        return find_text(pixels, retina_mask)
    # A retina is red. In the green channel, text of any colour is much lighter or much darker.
    grey = cv2.copyTo(cv2.extractChannel(pixels, 1), retina_mask, compute_brightness(pixels))
    return find_text(grey, retina_mask)


def _build_vessel_mask(
    shape: tuple[int, ...], outline: np.ndarray, panels: list[Box]
) -> np.ndarray:
    """Return a mask that is 255 wherever vessels can be, up to the aperture's edge."""
    mask = np.zeros(shape, np.uint8)
    if len(outline):
        _, top, _, bottom = panels[0]
        centre = outline.mean(axis=0)
        directions = (outline - centre) / (np.hypot(*(outline - centre).T)[:, None] + 1)
        aperture = np.rint(outline + directions * MAX_OUTLINE_INSET * (bottom - top))
        for left, *_ in panels:  # both panels have the same aperture
            cv2.fillPoly(mask[top:bottom], [aperture.astype(np.int32)], 255, offset=(left, -top))
    return _mark_corners(mask)


def _mark_corners(mask: np.ndarray) -> np.ndarray:
    height, width = (max(1, round(fraction * min(mask.shape))) for fraction in CORNER_FRACTIONS)
    for band in (mask[:height], mask[-height:]):
        band[:, :width] &= CORNER_MASK_VALUE
        band[:, -width:] &= CORNER_MASK_VALUE
    return mask


def _refine_lines(
    pixels: np.ndarray, retina_mask: np.ndarray, step: int, coarse_lines: list[TextLine]
) -> list[TextLine]:
    """Return `coarse_lines` with the small text that downsampling by `step` lost or blurred."""
    fine_lines = []
    pixel_budget = step * step * retina_mask.size // 6
    for left, top, right, bottom in _find_sharp_windows(pixels, pixel_budget):
        rows, columns = np.arange(top, bottom) // step, np.arange(left, right) // step
        window_mask = retina_mask.take(rows, 0, mode="clip").take(columns, 1, mode="clip")
        window_lines = _detect_lines(pixels[top:bottom, left:right], window_mask)
        fine_lines += [line.transform(left, top) for line in window_lines]

    def is_superseded(line: TextLine) -> bool:
        return any(
            line.contains_centre(fine_line) and fine_line.width > line.width - line.height
            for fine_line in fine_lines
        )

    coarse_lines = [line for line in coarse_lines if not is_superseded(line)]
    return coarse_lines + [
        fine_line
        for fine_line in dict.fromkeys(fine_lines)  # windows can overlap
        if not any(line.contains_centre(fine_line) for line in coarse_lines)
    ]


def _find_sharp_windows(pixels: np.ndarray, pixel_budget: int) -> list[Box]:
    """Return the regions with many edges sharper than a camera's optics allow, densest first."""
    height, width = pixels.shape[:2]
    if min(height, width) <= 2 * TILE_SIDE:
        return [(0, 0, width, height)]
    rows = pixels[::4] if pixels.ndim == 2 else cv2.extractChannel(pixels[::4], 1)
    min_gradient = MIN_GREY_GRADIENT if pixels.ndim == 2 else MIN_COLOUR_GRADIENT
    edge_mask = cv2.inRange(cv2.absdiff(rows[:, 2:], rows[:, :-2]), min_gradient, 255)
    cell_side = TILE_SIDE // 2
    sums = cv2.integral(edge_mask)[:: TILE_SIDE // 8, ::cell_side] // 255
    counts = sums[2:, 2:] - sums[2:, :-2] - sums[:-2, 2:] + sums[:-2, :-2]
    dense_cells = cv2.dilate((counts >= 8).astype(np.uint8), np.ones((1, 5), np.uint8))
    contours, _ = cv2.findContours(dense_cells, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    boxes = [cv2.boundingRect(contour) for contour in contours]
    boxes.sort(key=lambda box: -counts[box[1] : box[1] + box[3], box[0] : box[0] + box[2]].max())
    windows = []
    for x, y, column_count, row_count in boxes[:MAX_WINDOWS]:
        left, top = x * cell_side, max(0, y - 1) * cell_side
        right = min(width, (x + column_count + 2) * cell_side)
        bottom = min(height, (y + row_count + 2) * cell_side)
        if (area := (right - left) * (bottom - top)) <= pixel_budget:
            pixel_budget -= area
            windows.append((left, top, right, bottom))
    return windows


def _subsample_image(pixels: np.ndarray, step: int) -> np.ndarray:
    """Downsample by the factor `step`. Interpolation reads few pixels; averaging would read all."""
    if step == 1:
        return pixels
    height, width = (side // step for side in pixels.shape[:2])
    return np.asarray(cv2.resize(pixels[: height * step, : width * step], (width, height)))


def find_panels(grey: np.ndarray) -> list[Box]:
    """Return the frame's one or two side-by-side panels, left to right, without caption strips."""
    height, width = grey.shape
    columns = grey[:, :: max(1, width // 96)]
    top, bottom = _measure_strip_height(columns), height - _measure_strip_height(columns[::-1])
    min_aspect, max_aspect = TWO_PANEL_ASPECT_RANGE
    aspect = width / (bottom - top)
    # Cameras export two squares, so those need a weaker seam, and hardly any above a caption.
    min_seam_ratio = 3.0 if abs(aspect - 2) > 0.03 else 1.9 if bottom - top == height else 1.2
    if (
        width >= 64
        and min_aspect <= aspect <= max_aspect
        and _has_two_panels(grey[top:bottom], min_seam_ratio)
    ):
        return [(0, top, width // 2, bottom), (width // 2, top, width, bottom)]
    return [(0, top, width, bottom)]


def _measure_strip_height(rows: np.ndarray) -> int:
    """Count the leading rows that form a uniform band with a straight lower edge."""
    rows = rows[: int(MAX_STRIP_FRACTION * len(rows))].astype(np.int16)
    if len(rows) < 8:
        return 0
    background = np.sort(rows[0])[rows.shape[1] // 2]
    uniformity = (np.abs(rows - background) <= JPEG_NOISE_LEVELS).mean(axis=1)
    # JPEG ringing affects up to one block of rows beside the edge.
    last_row = int(np.flatnonzero(uniformity > 0.9).max(initial=-1))
    content_rows = np.flatnonzero(uniformity[last_row + 1 : last_row + 9] < 0.55)
    if last_row < 0 or not content_rows.size or uniformity[: last_row + 1].mean() < 0.6:
        return 0
    # A circle's top or a shadow brightens gradually, and a straight edge in one step.
    contrast = np.abs(rows[max(0, last_row - 1) : last_row + 11] - background)
    step_fractions = (contrast[2:] > 3 * contrast[:-2] + JPEG_NOISE_LEVELS).mean(axis=1)
    return last_row + 1 + int(content_rows[0]) if step_fractions.max(initial=0) > 0.35 else 0


def _has_two_panels(grey: np.ndarray, min_seam_ratio: float) -> bool:
    """Return whether the centre is a gap between two apertures, or a seam between two images."""
    height, width = grey.shape
    rows = grey[:: max(1, height // 128)].astype(np.int16)
    centre, radius = width // 2, max(2, width // 256)
    is_white = rows[0, 0] > 245
    background = rows[0, 0] if is_white else min(rows[0, 0], rows[-1, -1], JPEG_NOISE_LEVELS)
    coverage = (np.abs(rows - background) > JPEG_NOISE_LEVELS).mean(axis=0)
    panel_coverage = max(coverage[width // 4], coverage[3 * width // 4])
    gap_coverage = coverage[centre - radius : centre + radius].min()
    if panel_coverage > 0.6 and gap_coverage < 0.45 * panel_coverage:
        return True
    if max(coverage[width // 8], coverage[-width // 8]) < 0.2:  # one pillarboxed image
        return False
    gradient = np.abs(np.diff(rows[:, centre - width // 16 : centre + width // 16]))
    profile = np.sqrt(gradient).mean(axis=0) ** 2  # a vessel has a large gradient in few rows
    seam_gradient = profile[width // 16 - 2 : width // 16 + 1].max()
    return bool(seam_gradient > min_seam_ratio * (np.median(profile) + 0.5))
