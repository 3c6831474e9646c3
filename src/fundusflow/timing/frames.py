"""The evidence that a frame's file holds about its time: timer, image content and DICOM header."""

import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa

from fundusflow.config.cohort import TimerBoxes
from fundusflow.core.parallel import map_blas_threads
from fundusflow.core.records import Record
from fundusflow.core.tables import BOOLEAN, INTEGER, NUMBER, TEXT, TableSchema
from fundusflow.imaging.decode import (
    UnreadableImageError,
    convert_to_grey,
    decode_image,
    downsample_image,
    split_frame_path,
)
from fundusflow.imaging.layout import TimerBoxError, compute_brightness, find_panels, get_timer_box
from fundusflow.imaging.retina import Box
from fundusflow.timing.ocr import TimerDetection, detect_timer, verify_timers
from fundusflow.timing.parse import DYE_PATTERNS, FLUORESCEIN, INDOCYANINE, NO_DYE, TimerSelection

if TYPE_CHECKING:
    from pydicom import Dataset

MAX_BATCH_SIZE, MIN_BATCH_SIZE = 1000, 20  # starting Tesseract costs as much as ten frames

CENTRE_SAMPLE_SIDE = 160
# Half the side of a square that fits in a round aperture, as a fraction of the panel's side.
CENTRE_HALF_SIDE_FRACTION = 0.34
# Horizontal, vertical and the two diagonals.
LINE_KERNELS = [
    (kernel / kernel.sum()).astype(np.float32)
    for kernel in (np.ones((1, 11)), np.ones((11, 1)), np.eye(9), np.eye(9)[::-1])
]

SECONDS_PER_DAY = 86_400
# The fourth value of Image Type in Ophthalmic Photography (PS3.3 C.8.17.2.1.4).
DYE_BY_IMAGE_TYPE = {"FA": FLUORESCEIN, "ICG": INDOCYANINE}
DYE_BY_IMAGE_TYPE |= dict.fromkeys(("COLOR", "REDFREE", "RED", "BLUE"), NO_DYE)


class FrameEvidence(Record):
    """The fields of a frame's TimerReading and FrameContent, and its DICOM time."""

    seconds: float | None
    text: str
    problem: str
    confidence: float
    box: Box | None
    dye: str  # from the DICOM header, or else from the burned-in text
    could_be_clock: bool
    has_date: bool
    is_confirmed: bool
    exposure: str
    is_colour: bool
    vessel_polarity: float
    dicom_seconds: float | None


# Private. One row per frame: its FrameEvidence.
FRAME_EVIDENCE = TableSchema(
    {
        "image": TEXT,
        **dict.fromkeys(("text", "problem", "dye", "exposure"), TEXT),
        **dict.fromkeys(("seconds", "confidence", "vessel_polarity", "dicom_seconds"), NUMBER),
        **dict.fromkeys(("could_be_clock", "has_date", "is_confirmed", "is_colour"), BOOLEAN),
        "box": pa.list_(INTEGER),
    }
)


@dataclass(frozen=True)
class FrameContent:
    """What a frame's pixels show of its exposure and of the dye."""

    exposure: str = "blank"  # or dark, saturated, good, unreadable
    is_colour: bool = False
    vessel_polarity: float = 0.0  # from -1, all darker than the background, to 1, all dye-filled


@dataclass(frozen=True)
class DicomTiming:
    """The time since injection and the dye, according to a DICOM header."""

    seconds: float | None = None  # negative before the injection
    dye: str = ""


def read_frames(
    paths: list[Path],
    timer_boxes: TimerBoxes | None = None,
    thread_count: int = 1,
    *,
    strict_boxes: bool = True,
) -> list[FrameEvidence]:
    """Collect each frame's evidence, in one decode. Each result depends on its file alone.

    A timer box outside a frame raises TimerBoxError if `strict_boxes`, and is otherwise ignored.
    """
    batch_size = min(MAX_BATCH_SIZE, max(MIN_BATCH_SIZE, -(-len(paths) // thread_count)))
    batches = [paths[start : start + batch_size] for start in range(0, len(paths), batch_size)]
    read_batch = partial(_read_batch, timer_boxes=timer_boxes, strict_boxes=strict_boxes)
    results = map_blas_threads(read_batch, batches, thread_count)
    return [evidence for batch_evidence in results for evidence in batch_evidence]


def tabulate_evidence(images: Iterable[str], evidence: list[FrameEvidence]) -> pd.DataFrame:
    """Return the FRAME_EVIDENCE table of the frames named by `images`."""
    table = pd.DataFrame(list(map(vars, evidence)), columns=list(FrameEvidence.model_fields))
    return table.assign(image=list(images))


def _read_batch(
    paths: list[Path], timer_boxes: TimerBoxes | None, strict_boxes: bool
) -> list[FrameEvidence]:
    analyses = (_analyse_frame(path, timer_boxes, strict_boxes) for path in paths)
    detections, contents, dicom_timings = zip(*analyses, strict=True)
    readings = verify_timers(list(detections))
    return [
        FrameEvidence(
            **vars(replace(reading, dye=dicom_timing.dye or reading.dye)),
            **vars(content),
            dicom_seconds=dicom_timing.seconds,
        )
        for reading, content, dicom_timing in zip(readings, contents, dicom_timings, strict=True)
    ]


def _analyse_frame(
    path: Path, timer_boxes: TimerBoxes | None, strict_boxes: bool
) -> tuple[TimerDetection, FrameContent, DicomTiming]:
    try:
        pixels = decode_image(path)
    except UnreadableImageError:
        detection = TimerDetection(TimerSelection(problem="unreadable"))
        return detection, FrameContent("unreadable"), DicomTiming()
    try:
        box = get_timer_box(timer_boxes, *pixels.shape[1::-1])
    except TimerBoxError:
        if strict_boxes:
            raise
        box = None
    panels = find_panels(compute_brightness(pixels))
    detection = detect_timer(pixels, len(panels), box)
    return detection, assess_content(pixels, panels[0]), read_dicom_timing(path)


def assess_content(pixels: np.ndarray, panel: Box) -> FrameContent:
    """Assess the centre of `panel`, which is away from the aperture's edge and from captions."""
    left, top, right, bottom = panel
    x, y = (left + right) // 2, (top + bottom) // 2
    half_side = int(CENTRE_HALF_SIDE_FRACTION * min(right - left, bottom - top))
    if half_side < 4:
        return FrameContent()
    window = pixels[y - half_side : y + half_side, x - half_side : x + half_side]
    centre = downsample_image(window, CENTRE_SAMPLE_SIDE, CENTRE_SAMPLE_SIDE)
    red_mean, green_mean, *_ = cv2.mean(centre)
    grey = convert_to_grey(centre)
    levels = np.sort(grey[::2, ::2], axis=None, kind="stable")
    p1, median, p99 = (int(levels[len(levels) * percent // 100]) for percent in (1, 50, 99))
    exposure = "good"
    if median >= 250:
        exposure = "saturated"
    elif p99 - p1 <= 3:
        exposure = "blank"
    elif p99 < 20:
        exposure = "dark"
    is_colour = centre.ndim == 3 and red_mean > 1.15 * green_mean + 5
    return FrameContent(exposure, is_colour, round(_compute_vessel_polarity(grey), 3))


def _compute_vessel_polarity(grey: np.ndarray) -> float:
    """Return the mean sign of fine detail, weighted towards lines and away from spots and noise."""
    detail = grey.astype(np.float32) - cv2.medianBlur(grey, 5)
    clip_limit = 3 * float(cv2.meanStdDev(detail)[1][0, 0])
    detail = detail.clip(-clip_limit, clip_limit)
    horizontal, vertical, diagonal, antidiagonal = (
        cv2.filter2D(detail, -1, kernel) for kernel in LINE_KERNELS
    )
    anisotropy = (horizontal - vertical) ** 2 + (diagonal - antidiagonal) ** 2
    line_response = anisotropy * (horizontal + vertical + diagonal + antidiagonal)
    return float(line_response.sum() / (np.abs(line_response).sum() + 1e-6))


def read_dicom_timing(path: Path) -> DicomTiming:
    """Return the acquisition time minus the fluorescein bolus's start; empty for other formats."""
    file_path, frame_number = split_frame_path(path)
    with file_path.open("rb") as stream:
        if stream.read(132)[128:] != b"DICM":
            return DicomTiming()
    import pydicom  # slow to import, and most cohorts have no DICOM files

    with warnings.catch_warnings(action="ignore"):  # the warnings would quote private values
        header = pydicom.dcmread(file_path, stop_before_pixels=True)
        dye = _identify_dye(header)
        if dye not in ("", FLUORESCEIN):
            return DicomTiming(None, dye)
        try:
            return DicomTiming(_compute_elapsed_seconds(header, frame_number or 1), dye)
        except ValueError, TypeError:  # a malformed or missing time
            return DicomTiming(None, dye)


def _identify_dye(header: Dataset) -> str:
    image_type_dye = DYE_BY_IMAGE_TYPE.get(next(iter(header.get("ImageType", [])[3:4]), ""), "")
    description = str(header.get("SeriesDescription", "")).upper().replace("&", " ")
    series_dye = next(
        (dye for dye, pattern in DYE_PATTERNS.items() if pattern.search(description)), ""
    )
    agent_dyes = set(map(_identify_agent, header.get("ContrastBolusAgentSequence", [])))
    if image_type_dye in (FLUORESCEIN, INDOCYANINE):
        return image_type_dye
    # Fluorescein is excited by blue light, so the image type BLUE does not rule it out.
    return series_dye or (agent_dyes.pop() if len(agent_dyes) == 1 else "") or image_type_dye


def _identify_agent(agent: Dataset) -> str:
    code_meaning = str(agent.get("CodeMeaning", "")).lower()
    if "fluoresc" in code_meaning:
        return FLUORESCEIN
    return INDOCYANINE if "indocy" in code_meaning else ""


def _compute_elapsed_seconds(header: Dataset, frame_number: int) -> float | None:
    profiles = [
        profile
        for agent in header.get("ContrastBolusAgentSequence", [])
        if _identify_agent(agent) != INDOCYANINE
        for profile in agent.get("ContrastAdministrationProfileSequence", [])
    ]
    start_times = (dataset.get("ContrastBolusStartTime") for dataset in (*profiles, header))
    start_time = next(filter(None, start_times), None)
    acquisition_time = str(header.get("AcquisitionDateTime", ""))[8:] or header.get(
        "AcquisitionTime"
    )
    if not (start_time and acquisition_time):
        return None
    # The start time has no date, so midnight may lie between the two.
    difference = _parse_time_of_day(acquisition_time) - _parse_time_of_day(start_time)
    elapsed_seconds = (difference + SECONDS_PER_DAY / 2) % SECONDS_PER_DAY - SECONDS_PER_DAY / 2
    if frame_number > 1:
        constant_intervals = [0] + [header.get("FrameTime")] * (frame_number - 1)
        intervals = header.get("FrameTimeVector") or constant_intervals
        if len(intervals) < frame_number:
            return None
        if not (offset_milliseconds := sum(map(float, intervals[:frame_number]))):
            return None
        elapsed_seconds += offset_milliseconds / 1000
    return round(elapsed_seconds, 3)


def _parse_time_of_day(dicom_time: object) -> float:
    """Return the seconds since midnight."""
    match = re.match(r"(\d\d):?(\d\d):?(\d\d(?:\.\d+)?)", str(dicom_time))
    if not match:
        raise ValueError("The DICOM time has no seconds.")
    return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3])
