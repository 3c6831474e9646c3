"""A synthetic directory with the layout and the frame times of the APTOS 2023 download.

scripts/with-env --dev python tests/aptos_shaped.py SCHEDULE DIRECTORY [EXAM_COUNT]
"""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from fundusflow.config.cohort import PhantomConfig
from fundusflow.synthetic.angiograms import render_sequence
from fundusflow.synthetic.camera import Canvas
from fundusflow.synthetic.fluorescein import generate_hyperfluorescent_lesions

PANEL_SIZE, CAPTION_HEIGHT, MAX_FRAME_COUNT = 384, 50, 286
# Indexed by the schedule's label numbers, which are in order of class frequency.
LESION_TYPES = ["leakage", "staining", "no", "pooling", "window defect"]
PHANTOM_CONFIG = PhantomConfig(cuts=[103, 518], transition="steps", evolving=True)


def sample_exams(schedule_path, exam_count):
    """Sample exams from every split, with the shortest, and the longest padded to 286 frames."""
    exams = [exam for split in json.loads(schedule_path.read_bytes()).values() for exam in split]
    shortest_exam = min(exams, key=lambda exam: len(exam["frames"]))
    longest_exam = max(exams, key=lambda exam: len(exam["frames"]))
    indices = np.linspace(0, len(exams) - 1, exam_count or len(exams)).astype(int)
    sample = [*(exams[index] for index in indices), shortest_exam, longest_exam]
    exam_by_name = {exam["exam"]: exam for exam in sample}
    times_by_exam = {
        name: {Path(frame["file"]).stem: frame["elapsed_seconds"] for frame in exam["frames"]}
        for name, exam in exam_by_name.items()
    }
    padded_times = times_by_exam[longest_exam["exam"]]
    knots = sorted((int(stem), seconds) for stem, seconds in padded_times.items())
    for index in range(MAX_FRAME_COUNT):
        padded_times.setdefault(str(index), round(np.interp(index, *zip(*knots, strict=True))))
    return [
        (name, LESION_TYPES[exam["label"]], times_by_exam[name])
        for name, exam in exam_by_name.items()
    ]


def compose_panels(pixels, seconds, is_left_eye):
    """Return a frame with fluorescein and indocyanine green panels, each above a caption."""
    frame = Image.new("L", (2 * PANEL_SIZE, PANEL_SIZE + CAPTION_HEIGHT))
    frame.paste(Image.fromarray(pixels), (0, 0))
    frame.paste(Image.fromarray(np.ascontiguousarray(pixels.T) // 2), (PANEL_SIZE, 0))
    draw, eye = ImageDraw.Draw(frame), "OS" if is_left_eye else "OD"
    for x, dye, timer_seconds in ((8, "FA", seconds), (PANEL_SIZE + 8, "ICGA", seconds + 7)):
        caption = f"{eye}, {dye} {int(timer_seconds // 60)}:{timer_seconds % 60:05.2f} 55° ART [HS]"
        draw.text((x, PANEL_SIZE + 14), caption, 255, ImageFont.load_default(15))
    return frame.convert("RGB")


def build_download(schedule_path, directory, exam_count=None):
    """Write the images and the sheet, and return each frame's time in seconds by its path."""
    canvas, rows, seconds_by_path = Canvas(PANEL_SIZE), [], {}
    exams = sample_exams(schedule_path, exam_count)
    for exam_index, (name, lesion_type, seconds_by_stem) in enumerate(exams):
        rng, is_left_eye = np.random.default_rng(exam_index), name.endswith("L")
        phantom_type = "none" if lesion_type == "no" else lesion_type
        lesions = generate_hyperfluorescent_lesions(canvas, phantom_type, rng)
        times = np.array(list(seconds_by_stem.values())) + rng.integers(100) / 100
        (directory / name).mkdir(parents=True)
        frames = render_sequence(canvas, lesions, times, is_left_eye, PHANTOM_CONFIG, rng)
        for stem, seconds, (pixels, _) in zip(seconds_by_stem, times, frames, strict=True):
            seconds_by_path[f"{name}/{stem}.jpg"] = seconds
            frame = compose_panels(pixels, seconds, is_left_eye)
            frame.save(directory / name / f"{stem}.jpg", quality=90)
        centre = canvas.side_pixels // 2
        involves_fovea = any(lesion.distances[centre, centre] < 1.5 for lesion in lesions)
        exam_name = Path(name).name
        labels = {"HyperF_Type": lesion_type, "HyperF_Fovea": "yes" if involves_fovea else "no"}
        rows.append(labels | {"ID": exam_name.partition("_")[0], "Folder": exam_name})
    pd.DataFrame(rows).to_csv(directory / "Train" / "Train.csv", index=False)
    return pd.Series(seconds_by_path)


if __name__ == "__main__":
    frame_times = build_download(Path(sys.argv[1]), Path(sys.argv[2]), *map(int, sys.argv[3:]))
    print(f"Wrote {len(frame_times):,} synthetic frames.")
