"""Detect lines of burned-in text, both to mask them and to read them.

A line of text is a horizontal band of sharp strokes that all end at its top and at its baseline.
A vessel that crosses the band continues above and below it, and so cancels out. Every blob of a
glyph's size seeds a band, so one glyph that no vessel touches is enough to detect its line.
"""

from itertools import compress
from typing import NamedTuple

import cv2
import numpy as np

from fundusflow.imaging.retina import Box

STROKE_KERNEL = np.ones((9, 9), np.uint8)  # wider than any stroke
VERTICAL_KERNEL = np.ones((3, 1), np.uint8)
MIN_GLYPH_HEIGHT, MAX_GLYPH_HEIGHT = 5, 72
# Thresholds on opacity, out of 255.
FAINT_OPACITY, LIGHT_TEXT_OPACITY, DARK_TEXT_OPACITY, SOLID_OPACITY = 50, 110, 170, 200
STROKE_EDGE_SUM = 400  # both edges of one stroke, in opacity above FAINT_OPACITY
GAP_COST = 0.2  # in strokes, per line height of width
# The stroke score that a line needs, by location. In a tall band, vessels score higher by chance.
MIN_SCORE_IN_CORNER, MIN_SCORE_ON_RETINA, MIN_SCORE_OFF_RETINA = 0.45, 0.6, 1.0
MIN_SCORE_IF_TALL, TALL_LINE_HEIGHT = 1.3, 30
CORNER_MASK_VALUE = 254  # marks retina in the frame's corners, where text is more likely
MAX_GAP = 1.6  # in line heights: a space in a fixed-width font
MAX_CANDIDATES = 400
LINE_EXTENSION = 1.8  # in line heights: vessels can hide this much of a line's end from detection

ArrayIndex = int | np.ndarray


class TextLine(NamedTuple):
    """A line of text, from the top of its capitals to its baseline."""

    left: int
    top: int
    right: int
    bottom: int
    is_light: bool = True  # relative to its background

    @property
    def height(self) -> int:
        return self.bottom - self.top

    @property
    def width(self) -> int:
        return self.right - self.left

    @property
    def padding(self) -> int:
        return 2 + 2 * self.height // 5

    def transform(self, x: int = 0, y: int = 0, scale: int = 1) -> TextLine:
        """Return the line scaled by `scale`, then translated by (`x`, `y`)."""
        left, top, right, bottom = (scale * edge for edge in self[:4])
        return TextLine(left + x, top + y, right + x, bottom + y, self.is_light)

    def get_padded_box(self, width: int, height: int) -> Box:
        """Return a box that includes accents, descenders and blur, clipped to the frame's size."""
        padding = self.padding
        left, top = max(0, self.left - 2 * padding), max(0, self.top - padding)
        return left, top, min(width, self.right + 2 * padding), min(height, self.bottom + padding)

    def extend_ends(self) -> TextLine:
        """Return a longer line, whose padded box reaches LINE_EXTENSION beyond each end."""
        extension = max(0, round(LINE_EXTENSION * self.height) - 2 * self.padding)
        return self._replace(left=self.left - extension, right=self.right + extension)

    def contains_centre(self, other: TextLine) -> bool:
        """Return whether the centre of `other` is inside this line."""
        x, y = (other.left + other.right) / 2, (other.top + other.bottom) / 2
        return self.left <= x <= self.right and self.top <= y <= self.bottom


def find_text(grey: np.ndarray, retina_mask: np.ndarray) -> list[TextLine]:
    """Detect lines of light and dark text. `retina_mask` is 255 where vessels can be, else 0."""
    light_lines = find_light_text(grey, retina_mask)
    # Dark text is opaque, and needs a background that is far from black.
    opacity = compute_opacity(~grey, retina_mask, min_range=110)
    # The gaps between light glyphs resemble dark glyphs, and vice versa.
    is_lighter = [_is_lighter_than_background(grey, line) for line in light_lines]
    for line in compress(light_lines, is_lighter):
        left, top, right, bottom = line.get_padded_box(*grey.shape[::-1])
        opacity[top:bottom, left:right] = 0
    glyphs = _select_aligned_glyphs(_find_glyphs(opacity, (DARK_TEXT_OPACITY,)))
    dark_lines = [
        line._replace(is_light=False)
        for line in _find_lines(opacity, retina_mask, glyphs)
        if not _is_lighter_than_background(grey, line)
    ]
    return [*compress(light_lines, is_lighter), *dark_lines] if dark_lines else light_lines


def find_light_text(grey: np.ndarray, retina_mask: np.ndarray) -> list[TextLine]:
    """Detect the lines of text that are lighter than their background."""
    opacity = compute_opacity(grey, retina_mask)
    glyphs = _find_glyphs(opacity, (LIGHT_TEXT_OPACITY, SOLID_OPACITY))
    return _find_lines(opacity, retina_mask, glyphs)


def compute_opacity(
    grey: np.ndarray, retina_mask: np.ndarray | None = None, min_range: int = 80
) -> np.ndarray:
    """Return each thin stroke's level on a scale from its background (0) to white (255).

    That scale spans at least `min_range` grey levels. Outside `retina_mask` nothing else is thin
    and bright, so mid-grey counts as white there.
    """
    background = cv2.morphologyEx(grey, cv2.MORPH_OPEN, STROKE_KERNEL)
    level_range = cv2.max(~background, np.full_like(grey, min_range))
    if retina_mask is not None:
        level_range = cv2.min(level_range, retina_mask | 150)
    return np.asarray(cv2.divide(grey - background, level_range, scale=255))


def _is_lighter_than_background(grey: np.ndarray, line: TextLine) -> bool:
    left, top, right, bottom = line.get_padded_box(*grey.shape[::-1])
    line_pixels = grey[line.top : line.bottom, line.left : line.right]
    return bool(cv2.mean(line_pixels)[0] > cv2.mean(grey[top:bottom, left:right])[0])


def _find_lines(opacity: np.ndarray, retina_mask: np.ndarray, glyphs: np.ndarray) -> list[TextLine]:
    """Grow a line from each of the best-scoring `glyphs`, and keep those that score as text."""
    if not len(glyphs):
        return []
    counter = _StrokeCounter(opacity)
    seed_scores = counter.count_around(glyphs)
    lines: list[TextLine] = []
    order = np.argsort(-seed_scores, kind="stable")[:MAX_CANDIDATES]
    for box in glyphs[order[seed_scores[order] > 0.45]].tolist():
        seed = TextLine(*box)
        if any(line.contains_centre(seed) for line in lines):
            continue
        line, score = counter.grow_line(seed)
        if line.width > 1.2 * line.height and _is_text(line, score, counter, retina_mask):
            lines = _merge_line(lines, _complete_line(line, glyphs, opacity, retina_mask))
    return lines


def _is_text(
    line: TextLine, score: float, counter: _StrokeCounter, retina_mask: np.ndarray
) -> bool:
    if score < MIN_SCORE_IN_CORNER:
        return False
    line_mask = retina_mask[line.top : line.bottom, line.left : line.right]
    if line.height >= TALL_LINE_HEIGHT:
        min_score = MIN_SCORE_IF_TALL
    elif cv2.mean(line_mask)[0] < 128:
        return score > MIN_SCORE_OFF_RETINA
    else:
        is_in_corner = line_mask.max() <= CORNER_MASK_VALUE
        min_score = MIN_SCORE_IN_CORNER if is_in_corner else MIN_SCORE_ON_RETINA
    return score * counter.compute_uniformity(line) > min_score


def _find_glyphs(opacity: np.ndarray, thresholds: tuple[int, ...]) -> np.ndarray:
    """Return the boxes of the blobs that have a glyph's height, with shape (N, 4)."""
    boxes = set()
    for threshold in thresholds:
        blobs = cv2.threshold(opacity, threshold, 255, cv2.THRESH_BINARY)[1]
        # Speckle costs time. All of a glyph is near a vertical run of three pixels.
        blobs &= cv2.dilate(cv2.erode(blobs, VERTICAL_KERNEL), STROKE_KERNEL)
        for contour in cv2.findContours(blobs, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
            x, y, width, height = cv2.boundingRect(contour)
            # A hole's contour has a positive oriented area.
            if (
                MIN_GLYPH_HEIGHT <= height <= MAX_GLYPH_HEIGHT
                and cv2.contourArea(contour, True) <= 0
            ):
                boxes.add((x, y, x + width, y + height))
    return np.array(sorted(boxes), int).reshape(-1, 4)


def _select_aligned_glyphs(glyphs: np.ndarray) -> np.ndarray:
    """Keep the glyphs that are wide or share a baseline with a neighbour. Most frames have none."""
    left, top, right, bottom = glyphs[: 5 * MAX_CANDIDATES].T
    height = bottom - top
    is_adjacent = (abs(left - right[:, None]) < 2 * height) & (abs(bottom - bottom[:, None]) <= 1)
    np.fill_diagonal(is_adjacent, right - left > 2 * height)
    return np.asarray(glyphs[: len(left)][is_adjacent.any(axis=0) | is_adjacent.any(axis=1)])


def _subtract_saturating(values: np.ndarray, offset: int) -> np.ndarray:
    """Subtract `offset`, clipping at 0. OpenCV is much faster with an array than a scalar."""
    return np.asarray(cv2.subtract(values, np.full_like(values, offset)))


class _StrokeCounter:
    """Counts the strokes that cross a band, minus those that continue above or below it."""

    def __init__(self, opacity: np.ndarray) -> None:
        strokes = _subtract_saturating(opacity, FAINT_OPACITY)
        strokes = cv2.copyMakeBorder(strokes, 2, 2, 1, 0, cv2.BORDER_CONSTANT)
        gradient = cv2.absdiff(strokes[:, 1:], strokes[:, :-1])
        self.integral = cv2.integral(_subtract_saturating(gradient, FAINT_OPACITY // 2))
        self.column_indices = np.arange(self.integral.shape[1])

    def _count_left_of(
        self, x: ArrayIndex | slice, top: ArrayIndex, bottom: ArrayIndex
    ) -> np.ndarray:
        sums = self.integral
        inner_sum = (sums[bottom + 2, x] - sums[top + 2, x]) / (bottom - top)
        outer_sum = sums[top + 1, x] - sums[top, x] + (sums[bottom + 4, x] - sums[bottom + 3, x])
        return np.asarray((inner_sum - outer_sum) / STROKE_EDGE_SUM)

    def count_around(self, glyphs: np.ndarray) -> np.ndarray:
        """Count the strokes in each glyph's band, within two line heights of the glyph."""
        left, top, right, bottom = glyphs.T
        radius = 2 * (bottom - top)
        left = np.maximum(left - radius, 0)
        right = np.minimum(right + radius, self.column_indices[-1])
        left_counts = self._count_left_of(left, top, bottom)
        return np.asarray(self._count_left_of(right, top, bottom) - left_counts)

    def compute_uniformity(self, line: TextLine) -> float:
        """Return about 1 if all rows have equally many strokes, as in text and unlike vessels."""
        sums = self.integral[line.top + 2 : line.bottom + 3]
        row_sums = np.sort(np.diff(sums[:, line.right] - sums[:, line.left]))
        return float(row_sums[len(row_sums) // 4] / (row_sums.mean() + 1))

    def grow_line(self, seed: TextLine) -> tuple[TextLine, float]:
        """Return the best-scoring interval of the seed's band, and its score."""
        cumulative_score = self._count_left_of(np.s_[:], seed.top, seed.bottom)
        cumulative_score -= self.column_indices * (GAP_COST / seed.height)
        left = int(cumulative_score[: seed.left + 1].argmin())
        right = seed.right + int(cumulative_score[seed.right :].argmax())
        score = float(cumulative_score[right] - cumulative_score[left])
        return seed._replace(left=left, right=right), score


def _complete_line(
    line: TextLine, glyphs: np.ndarray, opacity: np.ndarray, retina_mask: np.ndarray
) -> TextLine:
    """Fit `line` to its capitals' height, and add thin glyphs and punctuation at its ends."""
    left, top, right, bottom = glyphs.T
    is_in_band = abs(bottom - line.bottom) <= 1 + line.height // 3
    is_in_band &= abs(top - line.top) <= 1 + line.height // 2
    is_in_line = is_in_band & (right > line.left) & (left < line.right)
    tops, bottoms = np.sort(top[is_in_line]), np.sort(bottom[is_in_line])
    line = line._replace(top=int(tops[len(tops) // 4]), bottom=int(bottoms[len(bottoms) // 2]))
    # On the retina there is always another vessel, so only complete glyphs count there.
    has_stroke = opacity[line.top : line.bottom].max(axis=0) >= LIGHT_TEXT_OPACITY
    has_stroke &= retina_mask[line.bottom - 1] == 0
    has_stroke[line.left : line.right] = True
    is_near = (right > line.left - 5 * line.height) & (left < line.right + 5 * line.height)
    is_on_baseline = abs(bottom - line.bottom) <= 1
    for start, stop in glyphs[is_in_band & is_near & is_on_baseline, ::2].tolist():
        # The next glyph may have merged with a vessel.
        extension = 3 * line.height // 4 if retina_mask[line.bottom - 1, start] else 0
        has_stroke[max(0, start - extension) : stop + extension] = True
    columns = np.flatnonzero(has_stroke)
    runs = np.split(columns, np.flatnonzero(np.diff(columns) > MAX_GAP * line.height) + 1)
    run = next(run for run in runs if run[-1] >= line.left)
    return line._replace(left=int(run[0]), right=int(run[-1]) + 1)


def _merge_line(lines: list[TextLine], new_line: TextLine) -> list[TextLine]:
    """Return `lines` with `new_line` merged into the first line that it overlaps, or appended."""
    for index, line in enumerate(lines):
        vertical_overlap = min(line.bottom, new_line.bottom) - max(line.top, new_line.top)
        if (
            2 * vertical_overlap > max(line.height, new_line.height)
            and line.left < new_line.right
            and new_line.left < line.right
        ):
            left, right = min(line.left, new_line.left), max(line.right, new_line.right)
            return [*lines[:index], line._replace(left=left, right=right), *lines[index + 1 :]]
    return [*lines, new_line]
