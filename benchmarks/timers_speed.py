"""Speed of the timer reader, against a baseline of one pytesseract call per known crop.

    scripts/with-env --dev python benchmarks/timers_speed.py [--quick] [--aptos-size]

Both decode the same semi-synthetic frames, and their CPU time includes Tesseract's. fundusflow also
detects the timer, verifies it, assesses the frame and writes the table. `--aptos-size` times the
whole command on 33,559 caption frames, on two cores.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytesseract
from PIL import Image, ImageOps
from timers_frames import (
    CAPTION_LAYOUTS,
    CORNER_LAYOUTS,
    TimerFrame,
    parse_options,
    read_timestamps,
    write_frames,
)

APTOS_FRAME_COUNT = 33_559


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and its finished children."""
    return sum(os.times()[:4])


def run_baseline(image_directory: Path, frames: list[TimerFrame]) -> int:
    """Call pytesseract once per frame, and count the outputs that contain the timer's text."""
    correct_count = 0
    for frame in frames:
        left, top, right, bottom = frame.box
        image = Image.open(image_directory / frame.image)
        crop = image.crop((left - 3, top - 3, right + 3, bottom + 3))
        page = ImageOps.invert(ImageOps.scale(crop, 3))
        correct_count += frame.text in pytesseract.image_to_string(page, config="--psm 7")
    return correct_count


def count_correct_times(frames: list[TimerFrame], timestamps: pd.DataFrame) -> int:
    """Count the `frames` whose time in `timestamps` is their ground truth."""
    actual = timestamps.set_index("image")["seconds"][[frame.image for frame in frames]]
    expected = [frame.seconds for frame in frames]
    return int(np.isclose(actual, expected, rtol=0, atol=0.001).sum())


def compare_throughput(
    options: argparse.Namespace, title: str, layouts: tuple[str, ...], target_speedup: int
) -> None:
    """Print the frames per CPU second of fundusflow and of the baseline."""
    frame_count, baseline_count = (300, 30) if options.quick else (2000, 200)
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_directory = Path(temporary_directory, "frames")
        frames = write_frames(
            options.data, image_directory, frame_count, options.fonts, layouts, options.seed
        )
        start_time = get_cpu_seconds()
        timestamps = read_timestamps(image_directory)
        baseline_start_time = get_cpu_seconds()
        baseline_correct_count = run_baseline(image_directory, frames[:baseline_count])
        baseline_throughput = baseline_count / (get_cpu_seconds() - baseline_start_time)
    throughput = frame_count / (baseline_start_time - start_time)
    print(
        f"{title}: {throughput:.1f} frames per CPU second "
        f"({count_correct_times(frames, timestamps)} of {frame_count} correct) against "
        f"{baseline_throughput:.1f} ({baseline_correct_count} of {baseline_count} correct): "
        f"{throughput / baseline_throughput:.1f} times; the target is {target_speedup}."
    )


def time_command_at_scale(options: argparse.Namespace) -> None:
    """Time `fundusflow timestamps` on as many frames as APTOS 2023 has."""
    frame_count = 300 if options.quick else APTOS_FRAME_COUNT
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_directory = Path(temporary_directory, "frames")
        csv_path = Path(temporary_directory, "times.csv")
        frames = write_frames(
            options.data,
            image_directory,
            frame_count,
            options.fonts,
            CAPTION_LAYOUTS,
            options.seed,
            by_exam=True,
        )
        command = ["fundusflow", "timestamps", "--output", csv_path, "--cores", "2"]
        # The first call builds the environment.
        subprocess.run([*command, image_directory / frames[0].image], check=True)
        wall_start_time, cpu_start_time = time.perf_counter(), get_cpu_seconds()
        subprocess.run([*command, image_directory], check=True)
        wall_seconds = time.perf_counter() - wall_start_time
        cpu_seconds = get_cpu_seconds() - cpu_start_time
        correct_count = count_correct_times(frames, pd.read_csv(csv_path))
    print(
        f"{frame_count:,} caption frames on two cores: {wall_seconds:.0f} s "
        f"({cpu_seconds:.0f} CPU seconds), {correct_count:,} correct. "
        f"The target is 360 s for {APTOS_FRAME_COUNT:,}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--aptos-size", action="store_true")
    options = parse_options(parser)
    os.environ["OMP_THREAD_LIMIT"] = "1"  # the faster setting for the baseline too
    cv2.setNumThreads(1)
    if options.aptos_size:
        time_command_at_scale(options)
    else:
        compare_throughput(options, "Corner timers", (*CORNER_LAYOUTS, "under date"), 8)
        compare_throughput(options, "Captions", CAPTION_LAYOUTS, 5)


if __name__ == "__main__":
    main()
