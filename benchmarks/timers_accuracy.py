"""Accuracy of the timer reader on a semi-synthetic set: real angiograms with stamped real times.

    scripts/with-env --dev python benchmarks/timers_accuracy.py --fonts DIRECTORY [--quick]

Each frame has an independent style and time, so no frame informs another. The fonts must be ones
that the reader was neither trained nor tuned on: docs/timing.md names such a set.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import binomtest
from timers_frames import (
    RETINA_LAYOUTS,
    STANDARD_LAYOUTS,
    parse_options,
    read_timestamps,
    write_distractors,
    write_frames,
)

OUTCOME_LABELS = {"correct": "correct", "incorrect": "wrong but accepted", "missing": "no time"}


def measure_outcomes(
    options: argparse.Namespace, frame_count: int, layouts: tuple[str, ...]
) -> pd.DataFrame:
    """Return each frame's ground truth, with a Boolean column for each outcome."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_directory = Path(temporary_directory, "frames")
        frames = write_frames(
            options.data, image_directory, frame_count, options.fonts, layouts, options.seed
        )
        timestamps = read_timestamps(image_directory)
    table = pd.DataFrame(frames).merge(timestamps, on="image", suffixes=("", "_ocr"))
    is_correct = np.isclose(table["seconds"], table["seconds_ocr"], rtol=0, atol=0.001)
    is_missing = table["seconds_ocr"].isna()
    return table.assign(correct=is_correct, incorrect=~is_correct & ~is_missing, missing=is_missing)


def report_outcomes(title: str, table: pd.DataFrame) -> None:
    """Print each outcome's rate, and its counts by font, font size and layout."""
    print(f"\n{title}: {len(table):,} frames, {table['font'].nunique()} fonts")
    for column, label in OUTCOME_LABELS.items():
        test = binomtest(int(table[column].sum()), len(table))
        low, high = test.proportion_ci(method="wilson")
        print(f"  {label}: {test.k} = {test.statistic:.2%} (Wilson {low:.2%} to {high:.2%})")
    size_labels = ["9-10", "11-12", "13-16", "17-24"]
    size_bins = pd.cut(table["font_size"], [8, 10, 12, 16, 24], labels=size_labels)
    for key in (table["font"], size_bins, table["layout"]):
        print(table.groupby(key, observed=True)[list(OUTCOME_LABELS)].sum().to_string())


def report_false_positives(options: argparse.Namespace, frame_count: int) -> None:
    """Print the distractor texts that were read as a timer."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        image_directory = Path(temporary_directory, "frames")
        texts = write_distractors(
            options.data, image_directory, frame_count, options.fonts, options.seed
        )
        table = read_timestamps(image_directory).assign(text=texts).dropna(subset="seconds")
    count_text = f"{len(table)} of {frame_count:,}"
    print(f"\nDates, clocks, angles and ICGA times read as the timer: {count_text}")
    for row in table.itertuples():
        print(f"  {row.text} as {row.seconds} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=4000)
    options = parse_options(parser)
    frame_count = 200 if options.quick else options.frames
    outcomes = measure_outcomes(options, frame_count, STANDARD_LAYOUTS)
    report_outcomes("Semi-synthetic, in corners and captions", outcomes)
    print("Target: at least 99.5% correct, and at most 0.1% wrong but accepted.")
    outcomes = measure_outcomes(options, frame_count // 4, RETINA_LAYOUTS)
    report_outcomes("Semi-synthetic, over the vessels", outcomes)
    report_false_positives(options, frame_count // 4)


if __name__ == "__main__":
    main()
