"""Measure how much text on a real retina reaches a figure, and how much clean retina is redacted.

scripts/with-env --dev python benchmarks/redaction.py --fonts DIR [--tuning] [--save DIR]
"""

import argparse
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont
from timers_frames import JPEG_QUALITY_RANGE, parse_options

from fundusflow.imaging.decode import decode_image
from fundusflow.imaging.layout import find_retina_geometry
from fundusflow.imaging.redaction import find_redaction_boxes

DISPLAY_SIZE, LINE_COUNT = 448, 4
FONT_SIZE_RANGE = (9, 36)  # in a frame 512 pixels high
TEXTS = ("Garcia, Maria", "QUORNWELL JANE", "MRN 4829173", "7741902", "12/03/1961", "Li Wei OD")
CHINESE_TEXTS = ("王晓芳", "住院号 482917")
TEXT_COLOURS = ("white", "white", "light grey", "faint", "black", "yellow")
# The glob pattern, the maximum number of files, and the number of trials per file.
DATA_SETS = {
    "Angiograms": ("angiograms/*/*/*", 55, 2),
    "Timed angiograms": ("timers/*/*", 18, 2),
    "DeepDRiD": ("deepdrid/**/*.jpg", 40, 1),
    "IDRiD": ("idrid/**/*.jpg", 10, 1),
}


def render_text(fonts: list[Path], size: int, rng: np.random.Generator) -> tuple[str, Image.Image]:
    """Return a text and its opacity. A tenth are vertical, and a tenth Chinese if a font is."""
    # Only a font with Chinese glyphs is this large.
    chinese_fonts = [font for font in fonts if font.stat().st_size > 3e6]
    texts, fonts = (
        (CHINESE_TEXTS, chinese_fonts) if chinese_fonts and rng.random() < 0.1 else (TEXTS, fonts)
    )
    text, opacity = texts[rng.integers(len(texts))], Image.new("L", (12 * size, 2 * size))
    font = ImageFont.truetype(fonts[rng.integers(len(fonts))], size)
    ImageDraw.Draw(opacity).text((2, 2), text, 255, font)
    opacity = opacity.crop(opacity.getbbox())
    return text, opacity.transpose(Image.Transpose.ROTATE_90) if rng.random() < 0.1 else opacity


def measure_visible_glyphs(
    path: Path, temporary_path: Path, options: argparse.Namespace, rng: np.random.Generator
) -> Iterator[dict[str, float | str]]:
    """Draw a line in each quarter of the frame, and yield how many of its glyphs stay visible."""
    image, lines = Image.open(path).convert("RGB"), []
    for quarter in range(LINE_COUNT):
        size = round(np.exp(rng.uniform(*np.log(FONT_SIZE_RANGE))) * image.height / 512)
        text, opacity = render_text(options.fonts, size, rng)
        colour_name = TEXT_COLOURS[rng.integers(len(TEXT_COLOURS))]
        x = int(rng.uniform(0, 1) * (image.width - opacity.width))
        y = int((quarter + rng.uniform(0.1, 0.9)) / LINE_COUNT * (image.height - opacity.height))
        box = x, y, x + opacity.width, y + opacity.height
        faint_colour = tuple(
            int(min(255, level + 50)) for level in np.mean(image.crop(box), (0, 1))
        )
        colour = {"faint": faint_colour, "light grey": "#c8c8c8"}.get(colour_name, colour_name)
        image.paste(colour, box, opacity)
        lines.append(
            (text, colour_name, size, box, np.asarray(opacity) / np.sum(opacity) * len(text))
        )
    image.save(temporary_path, quality=int(rng.integers(*JPEG_QUALITY_RANGE, endpoint=True)))
    if not (geometry := find_retina_geometry(pixels := decode_image(temporary_path))):
        return
    retina_mask = replace(geometry, text_boxes=[]).build_mask(pixels.shape)
    ingest_mask = geometry.build_mask(pixels.shape)
    redaction_mask = geometry.fill_boxes(
        ingest_mask.copy(), find_redaction_boxes(temporary_path, geometry, DISPLAY_SIZE), 0
    )
    for text, colour_name, size, (left, top, right, bottom), glyph_opacity in lines:
        masks = {"on_retina": retina_mask, "before": ingest_mask, "after": redaction_mask}
        window = np.s_[top:bottom, left:right]
        visible_glyphs = {
            name: glyph_opacity[mask[window] > 0].sum() for name, mask in masks.items()
        }
        for name in ("before", "after") if options.save else ():
            if visible_glyphs[name] >= 0.5:
                masked_image = Image.fromarray(cv2.copyTo(pixels, masks[name]))
                padding, index = size // 3, len(list(options.save.iterdir()))
                crop = masked_image.crop(
                    (left - padding, top - padding, right + padding, bottom + padding)
                )
                crop.save(
                    options.save / f"{name}_{index}_{colour_name}_{text.replace('/', '-')}.png"
                )
        yield visible_glyphs | {"colour": colour_name}


def measure_redacted_fraction(path: Path) -> float:
    """Return the redacted fraction of a model's input, for an image with no added text."""
    geometry = find_retina_geometry(pixels := decode_image(path))
    assert geometry
    mask = geometry.build_mask(pixels.shape)
    boxes = find_redaction_boxes(path, geometry, DISPLAY_SIZE)
    return float(1 - geometry.fill_boxes(mask.copy(), boxes, 0).sum() / mask.sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true", help="the images that chose thresholds")
    parser.add_argument("--save", type=Path, help="a directory for images of the missed lines")
    options = parse_options(parser)
    rng, rows = np.random.default_rng(options.seed), []
    for name, (pattern, max_files, trial_count) in DATA_SETS.items():
        paths = sorted(options.data.glob(pattern))
        paths = paths[not options.tuning :: 2]
        paths = paths[:: max(1, len(paths) // max_files)][:max_files][:: 2 if options.quick else 1]
        fractions = pd.Series(map(measure_redacted_fraction, paths))
        print(
            f"{name}: some redaction in {(fractions > 0).sum()} of {len(paths)} clean images; "
            f"{fractions.mean():.2%} of the retina on average, and {fractions.max():.1%} at most"
        )
        with tempfile.TemporaryDirectory() as temporary_directory:
            for path in paths * trial_count:
                measurements = measure_visible_glyphs(
                    path, Path(temporary_directory, "stamped.jpg"), options, rng
                )
                rows += [row | {"set": name} for row in measurements]
    lines = pd.DataFrame(rows).query("on_retina >= 0.5")
    counts = (lines[["on_retina", "before", "after"]] >= 0.5).assign(
        three_glyphs=lines["after"] >= 3
    )
    print("Lines with at least half a glyph visible; `three_glyphs` is after redaction")
    print(*(counts.groupby(lines[key]).sum() for key in ("set", "colour")), counts.sum(), sep="\n")


if __name__ == "__main__":
    main()
