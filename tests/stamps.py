"""Synthetic frames with burned-in text."""

from functools import cache

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont


@cache
def make_retina(side=384, is_round=True, vessel_contrast=110, seed=0):
    """Draw tortuous vessels that are `vessel_contrast` grey levels above their background."""
    rng, vessels = np.random.default_rng(seed), np.zeros((side, side), np.uint8)
    for start_angle in rng.uniform(0, 2 * np.pi, 22):
        angles = start_angle + np.cumsum(rng.normal(0, 0.12, 40))
        path = side / 2 + np.cumsum(np.c_[np.cos(angles), np.sin(angles)] * side / 50, axis=0)
        cv2.polylines(vessels, [path.astype(np.int32)], False, 1, max(1, side // 300))
    levels = 90 + vessel_contrast * cv2.GaussianBlur(vessels.astype(np.float32), (0, 0), side / 400)
    radius = np.hypot(*(np.indices(vessels.shape) - side / 2 + 0.5))
    aperture = radius < (0.49 if is_round else 1) * side
    return ((levels + rng.normal(0, 2, levels.shape)) * aperture).clip(0, 255).astype(np.uint8)


def burn_in_text(pixels, *texts, size=14, fill=255):
    """Draw each (x, y, text) in Pillow's default font, on which no network was trained."""
    image = Image.fromarray(pixels).copy()
    for x, y, text in texts:
        ImageDraw.Draw(image).text((x, y), text, fill, ImageFont.load_default(size))
    return np.asarray(image)


def add_caption_strip(*panels):
    """Join `panels` side by side, above a black strip of 50 rows."""
    return np.pad(np.hstack(panels), ((0, 50), (0, 0)))
