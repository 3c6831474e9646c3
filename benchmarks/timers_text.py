"""How much burned-in text over a real retina is masked, and how often anything else is.

scripts/with-env --dev python benchmarks/timers_text.py --fonts DIRECTORY [--quick]
"""

import argparse
import io
from collections import Counter

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from timers_frames import FONT_SIZE_RANGE, JPEG_QUALITY_RANGE, parse_options

from fundusflow.imaging.layout import find_retina_geometry

TEXTS = ("Garcia, Maria", "MRN 4829173", "12/03/2021", "1:23.45")
DATASETS = {"angiograms": ("angiograms/*/*/*", "L"), "DeepDRiD": ("deepdrid/**/*.jpg", "RGB")}


def measure_masking(
    image: Image.Image, options: argparse.Namespace, rng: np.random.Generator
) -> list[str]:
    """Draw four white lines of text across `image`, and return how far each one is masked."""
    draw, boxes, buffer = ImageDraw.Draw(image), [], io.BytesIO()
    for line_number, text in enumerate(TEXTS, 1):
        font_size = int(rng.integers(*FONT_SIZE_RANGE, endpoint=True))
        font = ImageFont.truetype(options.fonts[rng.integers(len(options.fonts))], font_size)
        origin = (int(image.width * rng.uniform(0.25, 0.45)), image.height * line_number // 5)
        draw.text(origin, text, "white", font, "ls")
        boxes.append(draw.textbbox(origin, text, font, "ls"))
    image.save(buffer, "jpeg", quality=int(rng.integers(*JPEG_QUALITY_RANGE, endpoint=True)))
    pixels = np.asarray(Image.open(buffer))
    is_visible = find_retina_geometry(pixels).build_mask(pixels.shape) > 0
    fractions = [is_visible[top:bottom, left:right].mean() for left, top, right, bottom in boxes]
    return [
        "removed" if fraction < 0.02 else "partly removed" if fraction < 0.9 else "missed"
        for fraction in fractions
    ]


def main() -> None:
    options = parse_options(argparse.ArgumentParser(description=__doc__))
    rng = np.random.default_rng(options.seed)
    for name, (pattern, mode) in DATASETS.items():
        paths = sorted(options.data.glob(pattern))
        paths = paths[:: max(1, len(paths) // 100)] if options.quick else paths
        false_positive_count, outcome_counts = 0, Counter[str]()
        for path in paths:
            image = Image.open(path).convert(mode)
            false_positive_count += bool(find_retina_geometry(np.asarray(image)).text_boxes)
            outcome_counts.update(measure_masking(image, options, rng))
        print(
            f"{name}: false boxes in {false_positive_count} of {len(paths)} images; "
            f"stamped lines {dict(outcome_counts)}"
        )


if __name__ == "__main__":
    main()
