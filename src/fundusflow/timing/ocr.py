"""Detect a frame's timer, and read it with two independent readers.

The digit network transcribes all the text, which locates the timer. Tesseract then reads the timer
alone. If they differ, or the network's probability is low, both read it again in other renderings.
"""

import os
import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pytesseract

from fundusflow.core.errors import UserError
from fundusflow.core.files import check_disk_space
from fundusflow.imaging.decode import resize_image
from fundusflow.imaging.layout import compute_brightness, find_layout, find_text_in_box
from fundusflow.imaging.retina import Box
from fundusflow.imaging.text_detection import TextLine, compute_opacity, find_light_text
from fundusflow.timing.digits import Transcript, transcribe_line
from fundusflow.timing.parse import FLUORESCEIN, TIME_PATTERN, TimerSelection, select_timer

# In a frame of up to this many pixels a side, the top and bottom bands are searched first.
MAX_EDGE_SEARCH_SIDE, EDGE_BAND_FRACTION = 1100, 0.14
MAX_LINE_COUNT = 40

# The network's views: zoom, stretch and gamma.
VIEWS = ((1.0, 1.0, 1.0), (1.1, 1.1, 1.0), (0.92, 1.15, 1.0))
DIMMED_VIEWS = tuple((zoom, stretch, 2.5) for zoom, stretch, _ in VIEWS)
# Dimming the background would also dim the thin strokes of small text.
SMALL_TEXT_VIEWS = ((1.15, 1.0, 1.0), (0.95, 1.0, 1.0), (1.05, 0.9, 1.0))
MAX_SMALL_TEXT_HEIGHT = 8
# Up to this height, one pixel distinguishes a 5 from a 6, so the thresholds are higher.
MAX_TINY_TEXT_HEIGHT = 6

# Tesseract's renderings: digit height, stretch and stroke weight. Its run time is proportional to
# the width, so the first is narrow.
RENDERINGS = ((23, 0.7, 1.0), (23, 1.0, 1.25), (22, 0.9, 0.8))
PAGE_MARGIN = 6
# No character whitelist: with one, Tesseract drops uncertain characters, and 15:02 becomes 1:02.
TESSERACT_OPTIONS = "--psm 7 --dpi 150 " + " ".join(
    f"-c {name}=0"
    for name in ("tessedit_do_invert", "load_system_dawg", "load_punc_dawg", "load_number_dawg")
)
MIN_CONTRADICTION_CONFIDENCE = 0.8

# Thresholds on the network's probability. `_is_accepted` says when each applies.
STRICT_THRESHOLD, HIGH_THRESHOLD, MEDIUM_THRESHOLD, LOW_THRESHOLD = 0.995, 0.9, 0.75, 0.5
UNCONFIRMED_TINY_THRESHOLD = 0.99


@dataclass(frozen=True)
class TimerDetection:
    """The digit network's result for a frame. If there is a timer, `crop` is light on dark."""

    selection: TimerSelection
    probability: float = 0.0
    line: TextLine | None = None
    crop: np.ndarray | None = None


@dataclass(frozen=True)
class TimerReading:
    """A frame's verified timer. With a `problem`, `seconds` is None and `text` is unverified."""

    seconds: float | None = None
    text: str = ""
    problem: str = ""
    confidence: float = 0.0
    box: Box | None = None
    dye: str = ""
    could_be_clock: bool = False
    has_date: bool = False
    is_confirmed: bool = False  # by Tesseract


class TesseractResult(NamedTuple):
    """Tesseract's text for one page."""

    text: str
    confidence: float  # the minimum over the words, from 0 to 1


def detect_timer(pixels: np.ndarray, panel_count: int, box: Box | None = None) -> TimerDetection:
    """Search `box` for the timer. Without one, search the top and bottom, then the whole frame."""
    grey = compute_brightness(pixels)
    panel_boundary = grey.shape[1] / 2 if panel_count == 2 else None
    if box:
        detection = _detect_in_lines(grey, find_text_in_box(grey, box), None)
        selection = detection.selection
        timer = selection.timer and replace(selection.timer, could_be_clock=False)
        return replace(detection, selection=replace(selection, timer=timer))
    if max(grey.shape) <= MAX_EDGE_SEARCH_SIDE:
        edge_lines = _find_edge_lines(grey)
        detection = _detect_in_lines(grey, edge_lines, panel_boundary, retry_without_timer=False)
        if _is_conclusive(detection, len(grey)):
            return detection
    return _detect_in_lines(grey, find_layout(pixels).text_lines, panel_boundary)


def _find_edge_lines(grey: np.ndarray) -> list[TextLine]:
    """Find the light text near the top and bottom, where nearly every camera puts the timer."""
    height, band_height = len(grey), max(1, round(EDGE_BAND_FRACTION * len(grey)))
    bands = np.concatenate([grey[:band_height], grey[-band_height:]])
    lines = find_light_text(bands, np.full_like(bands, 255))
    unclipped_lines = [line for line in lines if not line.top - 2 <= band_height <= line.bottom + 2]
    gap_height = height - 2 * band_height
    return [line.transform(y=gap_height * (line.top > band_height)) for line in unclipped_lines]


def _is_conclusive(edge_detection: TimerDetection, frame_height: int) -> bool:
    """Return whether text further from the edge is unlikely to change the timer's meaning."""
    timer, line = edge_detection.selection.timer, edge_detection.line
    if not (timer and line) or timer.could_be_clock or edge_detection.probability < HIGH_THRESHOLD:
        return False
    edge_distance = min(line.bottom, frame_height - line.top)
    has_clearance = edge_distance + 1.8 * line.height < EDGE_BAND_FRACTION * frame_height
    return timer.dye == FLUORESCEIN or has_clearance


def _detect_in_lines(
    grey: np.ndarray,
    lines: list[TextLine],
    panel_boundary: float | None,
    retry_without_timer: bool = True,
) -> TimerDetection:
    """Return the time with the highest probability summed over views. One usually suffices."""
    lines = sorted(lines, key=lambda line: (line.left, line.top))[:MAX_LINE_COUNT]
    first_detection = _detect_in_view(grey, lines, panel_boundary, *VIEWS[0])
    can_retry = lines and (first_detection.selection.timer or retry_without_timer)
    if first_detection.probability > STRICT_THRESHOLD or not can_retry:
        return first_detection
    is_small = (first_detection.line or lines[0]).height <= MAX_SMALL_TEXT_HEIGHT
    views = VIEWS[1:] + (SMALL_TEXT_VIEWS if is_small else DIMMED_VIEWS)
    detections = [first_detection]
    detections += [_detect_in_view(grey, lines, panel_boundary, *view) for view in views]
    detections_by_seconds = defaultdict(list)
    for detection in detections:
        if detection.selection.timer:
            detections_by_seconds[detection.selection.timer.seconds].append(detection)
    if not detections_by_seconds:
        return next(
            (detection for detection in detections if detection.selection.problem != "no timer"),
            first_detection,
        )
    best_group = max(detections_by_seconds.values(), key=_sum_probabilities)
    # A view with no time is weak evidence against a time. A view with another is strong evidence.
    probabilities = sorted((detection.probability for detection in best_group), reverse=True)
    vote_fraction = sum(probabilities) / (_sum_probabilities(detections) or 1)
    top_count = len(detections) // 2
    probability = vote_fraction * sum(probabilities[:top_count]) / top_count
    best_detection = max(best_group, key=lambda detection: detection.probability)
    return replace(best_detection, probability=probability)


def _sum_probabilities(detections: list[TimerDetection]) -> float:
    return sum(detection.probability for detection in detections)


def _detect_in_view(
    grey: np.ndarray,
    lines: list[TextLine],
    panel_boundary: float | None,
    zoom: float,
    stretch: float,
    gamma: float,
) -> TimerDetection:
    """Transcribe `lines` until a timer labelled as fluorescein is found, and select the timer."""
    transcripts: list[Transcript] = []
    right_panel_offsets: list[int] = []
    selection = select_timer([])
    for line in lines:
        transcript = transcribe_line(grey, line, zoom, stretch, gamma)
        transcripts.append(transcript)
        centres = map(transcript.get_centre_x, range(len(transcript.text)))
        right_panel_offsets.append(sum(x < (panel_boundary or 0) for x in centres))
        if len(transcripts) == len(lines) or "FA" in transcript.text:
            texts = [transcript.text for transcript in transcripts]
            selection = select_timer(texts, right_panel_offsets if panel_boundary else None)
            if selection.timer and selection.timer.dye == FLUORESCEIN:
                break
    if not (timer := selection.timer):
        # The review page shows the line that most resembles a time.
        colon_counts = [transcript.text.count(":") for transcript in transcripts]
        review_line = lines[colon_counts.index(max(colon_counts))] if lines else None
        return TimerDetection(selection, line=review_line)
    transcript, line = transcripts[timer.line_index], lines[timer.line_index]
    # A single character just before the time may be its first digit, so Tesseract gets it too.
    has_leading_character = bool(re.search(r"(^| )\S$", transcript.text[: timer.start]))
    left, right = transcript.get_column_range(timer.start - has_leading_character, timer.stop)
    padding = 1 + line.height // 6
    crop = grey[max(0, line.top - padding) : line.bottom + padding, max(0, left) : right]
    probability = transcript.compute_probability(timer.start, timer.stop, timer.text)
    return TimerDetection(selection, probability, line, crop.copy() if line.is_light else ~crop)


def verify_timers(detections: list[TimerDetection]) -> list[TimerReading]:
    """Read every timer with Tesseract, and those not yet accepted again in other renderings."""
    results: list[list[TesseractResult]] = [[] for _ in detections]
    pending_indices = [
        index for index, detection in enumerate(detections) if detection.selection.timer
    ]
    for renderings in (RENDERINGS[:1], RENDERINGS[1:]):
        requests = [(index, rendering) for index in pending_indices for rendering in renderings]
        pages = [_render_page(detections[index], *rendering) for index, rendering in requests]
        for (index, _), result in zip(requests, recognise_pages(pages), strict=True):
            results[index].append(result)
        pending_indices = [
            index
            for index in pending_indices
            if not _is_accepted(detections[index], results[index])
        ]
    return list(map(_build_reading, detections, results, strict=True))


def _build_reading(detection: TimerDetection, results: list[TesseractResult]) -> TimerReading:
    selection, line = detection.selection, detection.line
    box = line and (line.left, line.top, line.right, line.bottom)
    if not (timer := selection.timer):
        return TimerReading(problem=selection.problem, box=box, dye=selection.dye)
    is_accepted = _is_accepted(detection, results)
    return TimerReading(
        seconds=timer.seconds if is_accepted else None,
        text=timer.text,
        problem="" if is_accepted else "unclear timer",
        confidence=round(detection.probability, 4),
        box=box,
        dye=selection.dye,
        could_be_clock=timer.could_be_clock,
        has_date=selection.has_date,
        is_confirmed=any(_is_confirmation(result, timer.text) for result in results),
    )


def _is_accepted(detection: TimerDetection, results: list[TesseractResult]) -> bool:
    """Return whether the network's time is accepted, given Tesseract's `results` so far."""
    assert detection.selection.timer and detection.line
    text, probability = detection.selection.timer.text, detection.probability
    contradictions = [result for result in results if _is_contradiction(result, text)]
    agreement_count = sum(
        _extract_digits(result.text) == _extract_digits(text)
        for result in results
        if result not in contradictions
    )
    is_confirmed = any(_is_confirmation(result, text) for result in results)
    is_tiny = detection.line.height <= MAX_TINY_TEXT_HEIGHT
    if len(results) == 1:
        threshold = HIGH_THRESHOLD if agreement_count else STRICT_THRESHOLD
        return is_confirmed and probability > threshold and not contradictions
    if agreement_count > 1 and not contradictions:
        return probability > (MEDIUM_THRESHOLD if is_tiny else LOW_THRESHOLD)
    if is_tiny:
        threshold = HIGH_THRESHOLD if is_confirmed else UNCONFIRMED_TINY_THRESHOLD
    else:
        threshold = HIGH_THRESHOLD if contradictions and not is_confirmed else MEDIUM_THRESHOLD
    return probability > threshold and len(contradictions) < len(results)


def _is_confirmation(result: TesseractResult, text: str) -> bool:
    """Return whether Tesseract read the digits of `text`. It reads a slashed zero as 6 or 8."""
    return _has_same_digits(result.text, text, zero_readings="068")


def _is_contradiction(result: TesseractResult, text: str) -> bool:
    """Return whether Tesseract confidently read another time, apart from misread slashed zeros."""
    is_confident = result.confidence >= MIN_CONTRADICTION_CONFIDENCE
    if result.text == text or not is_confident or not TIME_PATTERN.fullmatch(result.text):
        return False
    if _extract_digits(result.text) == _extract_digits(text):
        return result.text.count(":") > text.count(":")  # 9:41:07 is a time of day
    return not _has_same_digits(result.text, text, zero_readings="0689")


def _has_same_digits(tesseract_text: str, network_text: str, zero_readings: str) -> bool:
    actual, expected = _extract_digits(tesseract_text), _extract_digits(network_text)
    pattern = expected.replace("0", f"[{zero_readings}]{{1,2}}")
    return actual == expected or bool(re.fullmatch(pattern, actual))


def _extract_digits(text: str) -> str:
    return re.sub(r"\D", "", re.sub("[@OQ]", "0", text))


def _render_page(
    detection: TimerDetection, digit_height: int, stretch: float, stroke_weight: float
) -> np.ndarray:
    """Render the timer's crop as black text on white. A `stroke_weight` above 1 thickens it."""
    assert detection.crop is not None and detection.line
    crop, scale = detection.crop, digit_height / detection.line.height
    if scale < 1:
        crop, scale = resize_image(crop, scale), 1
    alpha = compute_opacity(crop).astype(np.float32)
    alpha = resize_image(alpha / (np.sort(alpha, axis=None)[-1 - alpha.size // 100] + 1), scale)
    if stretch != 1:
        alpha = cv2.resize(alpha, None, fx=stretch, fy=1)
    page = 255 - 255 * (1.1 * alpha - 0.1).clip(0, 1) ** (1 / stroke_weight)
    margins = (PAGE_MARGIN,) * 4
    return np.asarray(
        cv2.copyMakeBorder(page.astype(np.uint8), *margins, cv2.BORDER_CONSTANT, value=255)
    )


def get_tesseract_version() -> str:
    """Return Tesseract's version, or raise UserError if it is not installed."""
    try:
        return str(pytesseract.get_tesseract_version(cached=True))
    except pytesseract.TesseractNotFoundError:
        raise UserError("Tesseract is not installed. Run with --use-conda.") from None


def recognise_pages(pages: list[np.ndarray]) -> list[TesseractResult]:
    """Read the single line of text on each page, without spaces.

    All pages go to one Tesseract process, since starting it costs as much as reading twenty.
    """
    if not pages:
        return []
    # Threads slow Tesseract down on such small pages. The limit must not reach other programs.
    pytesseract.pytesseract.environ = os.environ | {"OMP_THREAD_LIMIT": "1"}
    with tempfile.TemporaryDirectory() as temporary_directory:
        tiff_path = Path(temporary_directory, "lines.tif")
        # On a full disk, neither OpenCV nor Tesseract reports that its file is truncated.
        _, tiff_bytes = cv2.imencodemulti(".tif", pages, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
        tiff_path.write_bytes(tiff_bytes)
        tsv = pytesseract.image_to_data(str(tiff_path), config=TESSERACT_OPTIONS)
        if f"\n1\t{len(pages)}\t" not in tsv or not tsv.endswith("\n"):
            check_disk_space(tiff_path.parent)
            raise OSError(f"Tesseract's output in {temporary_directory} is incomplete.")
    results = [TesseractResult("", 1.0)] * len(pages)
    for row in tsv.splitlines()[1:]:
        _, page_number, *_, word_confidence, word = row.split("\t")
        if word.strip():
            page_index = int(page_number) - 1
            text, confidence = results[page_index]
            confidence = min(confidence, float(word_confidence) / 100)
            results[page_index] = TesseractResult(text + word, confidence)
    return results
