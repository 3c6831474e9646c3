"""Semi-synthetic frames: real angiograms stamped with real times plus random hundredths."""

import argparse
import json
import os
import sys
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from fundusflow.cohort.listing import list_images
from fundusflow.config.cohort import TimingConfig
from fundusflow.core.files import write_json
from fundusflow.core.job import Job
from fundusflow.imaging.retina import Box
from fundusflow.steps.timing import write_directory_timestamps

CORNER_LAYOUTS = ("top left", "top right", "bottom left", "bottom right")
CAPTION_LAYOUTS = ("caption", "two dyes")
STANDARD_LAYOUTS = (*CORNER_LAYOUTS, "under date", "under clock", *CAPTION_LAYOUTS)
RETINA_LAYOUTS = ("on retina",)
DISTRACTOR_FORMATS = ("%H:%M:%S", "%d.%m.%y", "%d/%m/%Y %H:%M", "%Y-%m-%d %H:%M:%S", "%I:%M %p")
DISTRACTOR_FORMATS += ("ICGA %d:%M.%S 55° ART [HS]", "OD, IR 30° ART [HR]", "%d.%m.%Y OS 55°")
FONT_SIZE_RANGE = (9, 24)  # in pixels; the digits' height is about 0.7 of the size
JPEG_QUALITY_RANGE = (60, 95)
FRAME_SIDE, PANEL_SIDE, CAPTION_HEIGHT = 512, 384, 50


@dataclass(frozen=True)
class TimerFrame:
    """A frame's ground truth."""

    image: str
    seconds: float
    text: str
    box: Box  # of the line that holds the timer
    layout: str
    font: str
    font_size: int
    jpeg_quality: int


def parse_options(parser: argparse.ArgumentParser) -> argparse.Namespace:
    """Parse the arguments, adding the shared options `data`, `fonts`, `seed` and `quick`."""
    parser.add_argument("--fonts", type=Path, help="a directory; by default, training fonts")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true")
    options = parser.parse_args()
    if not os.environ.get("FUNDUSFLOW_TEST_DATA"):
        parser.error("set FUNDUSFLOW_TEST_DATA to the directory with angiograms/ and aptos2023/")
    options.data = Path(os.environ["FUNDUSFLOW_TEST_DATA"])
    if options.fonts:
        options.fonts = sorted(options.fonts.glob("*.[ot]tf"))
    else:
        print("These fonts were seen in training. Give --fonts to measure accuracy.")
        names = ("DejaVuSans", "Ubuntu-R", "Inconsolata-Regular", "SourceCodePro-Regular")
        options.fonts = [Path(sys.prefix, "fonts", f"{name}.ttf") for name in names]
    return options


def read_timestamps(image_directory: Path) -> pd.DataFrame:
    """Run the step of `fundusflow timestamps` on one core, in this process."""
    names_path, csv_path = map(image_directory.with_name, ("names.json", "times.csv"))
    write_json(list_images(image_directory), names_path)
    job = Job({"names": names_path}, {"csv": csv_path}, cache=image_directory.parent)
    write_directory_timestamps(job, image_directory=image_directory, config=TimingConfig())
    return pd.read_csv(csv_path)


def load_exam_times(data_directory: Path) -> list[list[float]]:
    """Return the frame times of each APTOS 2023 exam, in the order of its file names."""
    splits = json.loads((data_directory / "aptos2023/temporal_hyperftype.json").read_bytes())
    exams = [exam for split in splits.values() for exam in split]
    return [[frame["elapsed_seconds"] for frame in exam["frames"]] for exam in exams]


def write_frames(
    data_directory: Path,
    output_directory: Path,
    frame_count: int,
    font_paths: list[Path],
    layouts: tuple[str, ...] = STANDARD_LAYOUTS,
    seed: int = 0,
    by_exam: bool = False,
) -> list[TimerFrame]:
    """Write frames with independent styles and times, or with `by_exam` whole exams in order."""
    rng = np.random.default_rng(seed)
    angiogram_paths = _list_angiograms(data_directory)
    exams = load_exam_times(data_directory)
    times = [time for exam in exams for time in exam]
    frames: list[TimerFrame] = []
    while len(frames) < frame_count:
        exam = exams[rng.integers(len(exams))] if by_exam else [times[rng.integers(len(times))]]
        layout = layouts[rng.integers(len(layouts))]
        font_path = font_paths[rng.integers(len(font_paths))]
        font_size, jpeg_quality = _sample_size_and_quality(rng)
        first_index = len(frames)
        for index, time in enumerate(exam[: frame_count - first_index]):
            name = f"{first_index:05d}/{index}.jpg" if by_exam else f"{first_index:05d}.jpg"
            source_indices = rng.integers(len(angiogram_paths), size=2)
            source_paths = [angiogram_paths[source_index] for source_index in source_indices]
            font = _load_font(font_path, font_size)
            image, seconds, text, box = _render_frame(source_paths, int(time), layout, font, rng)
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            image.save(output_directory / name, quality=jpeg_quality)
            frames.append(
                TimerFrame(
                    name, seconds, text, box, layout, font_path.stem, font_size, jpeg_quality
                )
            )
    return frames


def write_distractors(
    data_directory: Path,
    output_directory: Path,
    frame_count: int,
    font_paths: list[Path],
    seed: int = 0,
) -> list[str]:
    """Write frames whose text holds no fluorescein timer, and return each one's text."""
    rng, angiogram_paths, texts = np.random.default_rng(seed), _list_angiograms(data_directory), []
    output_directory.mkdir(parents=True, exist_ok=True)
    for index in range(frame_count):
        timestamp = datetime(2005, 1, 1, rng.integers(7, 19), *rng.integers(60, size=2))
        timestamp += timedelta(int(rng.integers(7000)))
        texts.append(timestamp.strftime(DISTRACTOR_FORMATS[index % len(DISTRACTOR_FORMATS)]))
        font_size, jpeg_quality = _sample_size_and_quality(rng)
        image = Image.new("L", (FRAME_SIDE, FRAME_SIDE + CAPTION_HEIGHT))
        source_path = angiogram_paths[rng.integers(len(angiogram_paths))]
        image.paste(_load_angiogram(source_path, FRAME_SIDE))
        font = _load_font(font_paths[rng.integers(len(font_paths))], font_size)
        ImageDraw.Draw(image).text((6, FRAME_SIDE + 32), texts[-1], 255, font, "ls")
        image.save(output_directory / f"{index:05d}.jpg", quality=jpeg_quality)
    return texts


def _sample_size_and_quality(rng: np.random.Generator) -> list[int]:
    return [int(rng.integers(low, high + 1)) for low, high in (FONT_SIZE_RANGE, JPEG_QUALITY_RANGE)]


def _list_angiograms(data_directory: Path) -> list[Path]:
    paths = sorted(data_directory.glob("angiograms/*/*/*"))
    return [path for path in paths if path.parent.name != "non_ffa"]


def _render_frame(
    source_paths: list[Path],
    whole_seconds: int,
    layout: str,
    font: ImageFont.FreeTypeFont,
    rng: np.random.Generator,
) -> tuple[Image.Image, float, str, Box]:
    """Return a frame, its time in seconds, the timer's text and the box of the timer's line."""
    minutes, seconds = divmod(whole_seconds, 60)
    hundredths = int(rng.integers(1, 100))
    text, time = f"{minutes}:{seconds:02d}.{hundredths:02d}", whole_seconds + hundredths / 100
    if layout in CAPTION_LAYOUTS:
        image, box = _render_caption_frame(source_paths, text, layout == "two dyes", font, rng)
        return image, time, text, box
    format_index = rng.integers(4)
    if layout.startswith("under") or format_index == 0:
        text = f"{minutes // 60}:{minutes % 60:02d}:{seconds:02d}.{hundredths // 10}"
        time = whole_seconds + hundredths // 10 / 10
    elif format_index == 1:
        text, time = f"{minutes}:{seconds:02d}", whole_seconds
    image = _load_angiogram(source_paths[0], FRAME_SIDE, layout == "on retina").copy()
    if layout == "on retina":  # a square aperture, which has no dark corner
        layout = CORNER_LAYOUTS[rng.integers(4)]
    draw, margin = ImageDraw.Draw(image), int(rng.integers(3, 10))
    x = FRAME_SIDE - margin - round(font.getlength(text)) if "right" in layout else margin
    y = FRAME_SIDE - margin if "bottom" in layout else margin + font.size
    if layout.startswith("under"):
        date = f"{rng.integers(1, 29):02d}/{rng.integers(1, 13):02d}/{rng.integers(2005, 2025)}"
        if layout == "under clock":
            date += f" {rng.integers(7, 19):02d}:{rng.integers(60):02d}:{rng.integers(60):02d}"
        draw.text((x, y), date, 255, font, "ls")
        y += round(1.2 * font.size)
    draw.text((x, y), text, 255, font, "ls")
    return image, time, text, draw.textbbox((x, y), text, font, "ls")


def _render_caption_frame(
    source_paths: list[Path],
    text: str,
    has_two_dyes: bool,
    font: ImageFont.FreeTypeFont,
    rng: np.random.Generator,
) -> tuple[Image.Image, Box]:
    image = Image.new("L", (2 * PANEL_SIDE, PANEL_SIDE + CAPTION_HEIGHT))
    is_square = bool(rng.integers(2))
    for panel_index, path in enumerate(source_paths):
        image.paste(_load_angiogram(path, PANEL_SIDE, is_square), (panel_index * PANEL_SIDE, 0))
    suffix = f"{rng.choice([30, 55])}°{rng.choice(['', ' ART'])} [HS]"
    caption = f"{rng.choice(['', 'OD, ', 'OS, '])}FA {text} {suffix}"
    draw, baseline = ImageDraw.Draw(image), PANEL_SIDE + 32
    draw.text((6, baseline), caption, 255, font, "ls")
    if has_two_dyes:
        icga_time = f"{rng.integers(20)}:{rng.integers(60):02d}.{rng.integers(100):02d}"
        left = max(PANEL_SIDE, round(font.getlength(caption + "  "))) + 6
        draw.text((left, baseline), f"ICGA {icga_time} {suffix}", 255, font, "ls")
    return image, draw.textbbox((6, baseline), caption, font, "ls")


@cache
def _load_angiogram(path: Path, side: int, is_square: bool = False) -> Image.Image:
    image = Image.open(path).convert("L")
    margin = 0.16 * image.width * is_square
    box = (margin, margin, image.width - margin, image.height - margin)
    return image.resize((side, side), Image.Resampling.LANCZOS, box)


@cache
def _load_font(path: Path, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
