"""Present resolved timestamps: the review page, the sheets to fill in, and the methods text."""

import base64
from functools import partial
from pathlib import Path
from typing import NamedTuple

import cv2
import pandas as pd
from jinja2 import Environment, StrictUndefined

from fundusflow.core.cache import Cache
from fundusflow.core.tables import write_csv
from fundusflow.imaging.decode import (
    UnreadableImageError,
    convert_to_grey,
    decode_image,
    downsample_to_fit,
    resize_image,
)
from fundusflow.report.formatting import format_intervals, format_list
from fundusflow.timing.parse import find_times
from fundusflow.timing.resolve import REVIEWABLE_STATUSES
from fundusflow.timing.timestamps import compute_ocr_accuracy, sample_ocr_frames

MAX_UNTIMED_ENTRIES = 500
CROP_TEXT_HEIGHT, THUMBNAIL_SIDE = 22, 320
READ_ONLY_MODE = 0o444
SOURCE_DESCRIPTIONS = {
    "ocr": "the burned-in timer",
    "dicom": "DICOM tags",
    "sheet": "the sheet",
    "corrections": "a manual correction",
}


class _ReviewEntry(NamedTuple):
    """One frame on the review page."""

    image: str
    text: str
    status: str
    is_accepted: bool
    jpeg_base64: str


def write_review(
    frames: pd.DataFrame,
    image_directory: Path,
    output_directory: Path,
    sample_size: int,
    seed: int,
    synthetic: bool = False,
    cache_directory: Path | None = None,
) -> None:
    """Write the review page, its two sheets and the OCR accuracy for a RESOLVED_FRAMES table.

    With a `cache_directory`, `frames` needs an `image_id`, and each frame is decoded only once.
    """
    untimed_frames = frames[
        (frames["excluded"] == "no valid time") & (frames["status"] != "withdrawn")
    ].sort_values("status", key=lambda status: ~status.isin(REVIEWABLE_STATUSES), kind="stable")
    sampled_frames = sample_ocr_frames(frames, sample_size, seed)
    _write_sheet(untimed_frames, ["image", "status"], output_directory / "doubtful.csv", synthetic)
    _write_sheet(sampled_frames, ["image"], output_directory / "sample.csv", synthetic)
    accuracy = compute_ocr_accuracy(frames["ocr_seconds"], frames["checked_seconds"])
    write_csv(accuracy, output_directory / "accuracy.csv", synthetic=synthetic)

    cache = Cache(cache_directory, encode_timer_crop) if cache_directory else None
    percentages = format_intervals(100 * accuracy[["share", "low", "high"]], "share")
    template_source = Path(__file__).with_suffix(".j2").read_text("utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(template_source)
    html = template.render(
        synthetic=synthetic,
        frame_counts=frames.groupby(["source", "status", "excluded"]).size().items(),
        accuracy=accuracy.assign(percent=percentages).to_dict("records"),
        untimed_entries=_build_entries(
            untimed_frames[:MAX_UNTIMED_ENTRIES], image_directory, cache
        ),
        omitted_count=max(0, len(untimed_frames) - MAX_UNTIMED_ENTRIES),
        sampled_entries=_build_entries(sampled_frames, image_directory, cache),
    )
    (output_directory / "review.html").write_text(html, "utf-8")


def _write_sheet(frames: pd.DataFrame, columns: list[str], path: Path, synthetic: bool) -> None:
    """Write `columns` of `frames`, each frame's reading, and an empty `true_time` to fill in."""
    # The readings are in seconds, which a spreadsheet does not reformat.
    readings = [next((time.seconds for time in find_times(text)), None) for text in frames["text"]]
    write_csv(frames[columns].assign(reading=readings, true_time=""), path, synthetic=synthetic)
    # A rerun replaces the file, so a spreadsheet must ask where to save the filled-in copy.
    path.chmod(READ_ONLY_MODE)


def _build_entries(
    frames: pd.DataFrame, image_directory: Path, cache: Cache | None
) -> list[_ReviewEntry]:
    entries = []
    for row in frames.to_dict("records"):
        box = None if row["box"] is None else [int(edge) for edge in row["box"]]
        encode_crop = partial(encode_timer_crop, image_directory / row["image"], box)
        jpeg = cache.get_json([row["image_id"], box], encode_crop) if cache else encode_crop()
        is_accepted = pd.notna(row["ocr_seconds"])
        entries.append(_ReviewEntry(row["image"], row["text"], row["status"], is_accepted, jpeg))
    return entries


def encode_timer_crop(path: Path, box: list[int] | None) -> str:
    """Return the timer in `box`, or without one the whole frame, as a base64 JPEG.

    The result is empty for an unreadable file.
    """
    try:
        grey = convert_to_grey(decode_image(path))
    except UnreadableImageError:
        return ""
    if box is None:
        crop = downsample_to_fit(grey, THUMBNAIL_SIDE)
    else:
        left, top, right, bottom = box
        text_height = bottom - top
        y_margin, x_margin = text_height // 2, 2 * text_height
        crop = grey[
            max(0, top - y_margin) : bottom + y_margin, max(0, left - x_margin) : right + x_margin
        ]
        crop = resize_image(crop, CROP_TEXT_HEIGHT / text_height)
    return base64.b64encode(cv2.imencode(".jpg", crop)[1]).decode()


def describe_timing_methods(frames: pd.DataFrame) -> str:
    """Return the methods paragraph on the sources of the times in a RESOLVED_FRAMES table."""
    source_counts = frames["source"][frames["seconds"].notna()].value_counts()
    source_phrases = [
        f"{description} for {source_counts[source]:,}"
        for source, description in SOURCE_DESCRIPTIONS.items()
        if source in source_counts
    ]
    text = f"Of {len(frames):,} frames, {source_counts.sum():,} had a valid time since injection"
    text += f", taken from {format_list(source_phrases)}." if source_phrases else "."
    if "ocr" not in source_counts:
        return text
    text += (
        " Timers were read by a small convolutional network trained on synthetic text, and "
        "checked against Tesseract and against the order of each exam's frames."
    )
    accuracy = compute_ocr_accuracy(frames["ocr_seconds"], frames["checked_seconds"])
    if accuracy.empty:
        return f"{text} No sample of the readings was checked manually."
    outcome_phrases = [
        f"{row.share:.1%} were {row.outcome} ({row.low:.1%} to {row.high:.1%})"
        for row in accuracy.itertuples()
    ]
    return (
        f"{text} Of {accuracy['checked'].iloc[0]:,} checked manually, "
        f"{format_list(outcome_phrases)}, with 95% Wilson confidence intervals."
    )
