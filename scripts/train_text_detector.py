"""Train the network of `fundusflow.imaging.redaction` on synthetic text.

    scripts/with-env --dev python scripts/train_text_detector.py FONT_DIRECTORY

The backgrounds are synthetic, except for scikit-image's public-domain photograph of a retina.
docs/audit.md lists the fonts.
"""

import argparse
import random
import re
import string
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw
from skimage import data
from torch import nn
from train_digit_reader import build_network, load_font, sample_digits, sample_phrase, save_network

from fundusflow.imaging.decode import resize_image
from fundusflow.imaging.redaction import (
    CELL_SIZE,
    FONT_SIZE_RANGE,
    LAYERS,
    WEIGHTS_PATH,
    normalize_local_contrast,
)

PATCH_HEIGHT, PATCH_WIDTH, BATCH_SIZE, TEXTURE_SIDE = 80, 128, 12, 384
SYMBOL_FONT_PATTERN = re.compile(r"symbol|dings?|marlett|_jp|small_|OCRB\w", re.IGNORECASE)
CHINESE_FONT_NAME = "wqy"  # in the name of the font that has Chinese characters
uniform = random.uniform


def generate_noise(sigma: float) -> np.ndarray:
    """Return Gaussian noise with unit variance, smoothed by a Gaussian of `sigma` pixels."""
    side = TEXTURE_SIDE if sigma < 3 else round(TEXTURE_SIDE * 2 / sigma)
    values = np.random.default_rng(random.getrandbits(32)).standard_normal((side, side), np.float32)
    values = cv2.GaussianBlur(values, (0, 0), min(sigma, 2))
    values = cv2.resize(values, (TEXTURE_SIDE, TEXTURE_SIDE))
    return np.asarray(values / values.std())


def draw_vessels() -> np.ndarray:
    """Draw branching vessel trees, from straight to tortuous, which taper into capillaries."""
    texture, side = np.zeros((2 * TEXTURE_SIDE, 2 * TEXTURE_SIDE), np.uint8), 2 * TEXTURE_SIDE
    tortuosity, step_length = uniform(0.08, 0.55), uniform(2.5, 7)
    branches = [
        (uniform(0, side), uniform(0, side), uniform(0, 7), uniform(2, 9)) for _ in range(14)
    ]
    for _ in range(random.randint(60, 700)):
        if not branches:
            break
        x, y, angle, width = branches.pop(0)
        angle_steps = [random.gauss(0, tortuosity) for _ in range(random.randint(8, 40))]
        angles = angle + np.cumsum(angle_steps)
        steps = np.c_[np.cos(angles), np.sin(angles)] * step_length
        path = np.cumsum(steps, axis=0) + np.array([x, y])
        polylines = [path.astype(np.int32)]
        cv2.polylines(texture, polylines, False, min(255, 70 + 45 * width), max(1, round(width)))
        for index in (-1, *random.choices(range(len(path)), k=random.randint(1, 2))):
            branch_angle = 0 if index < 0 else random.choice((-1, 1)) * uniform(0.5, 1.5)
            branches.append(
                (*path[index], angles[index] + branch_angle, width * (0.8 if index < 0 else 0.55))
            )
    return resize_image(texture, 0.5).astype(np.float32) / 255


def draw_lesions() -> np.ndarray:
    """Draw dot clusters, irregular patches like exudates, or ring grids like laser scars."""
    texture, type_selector = np.zeros((TEXTURE_SIDE, TEXTURE_SIDE), np.float32), random.random()
    if type_selector < 0.45:
        noise_map = generate_noise(uniform(0.8, 3))
        noise_map += uniform(0.3, 1) * generate_noise(uniform(6, 20))
        return cv2.GaussianBlur((2 * (noise_map - uniform(0.8, 2.2))).clip(0, 1), (0, 0), 0.6)
    if type_selector < 0.75:
        for _ in range(random.randint(100, 2000)):
            centre = random.randrange(TEXTURE_SIDE), random.randrange(TEXTURE_SIDE)
            cv2.circle(texture, centre, random.choice((0, 1, 1, 1, 2, 3)), uniform(0.3, 1), -1)
    else:
        pitch = random.randint(7, 24)
        for y, x in np.ndindex(TEXTURE_SIDE // pitch, TEXTURE_SIDE // pitch):
            centre = [round(pitch * random.gauss(index, 0.22)) for index in (x, y)]
            cv2.circle(
                texture, centre, round(pitch * uniform(0.15, 0.4)), 1, random.choice((-1, 1, 2))
            )
    return cv2.GaussianBlur(texture, (0, 0), uniform(0.5, 1.3)) * (0.7 + 0.3 * generate_noise(2))


def render_text_line(fonts: list[Path]) -> np.ndarray:
    """Return the opacity of one random line of text, cropped to its bounding box."""
    is_chinese = random.random() < 0.1
    candidate_fonts = (
        [font for font in fonts if CHINESE_FONT_NAME in font.name] if is_chinese else fonts
    )
    font = None
    while not font:
        font_path, size = random.choice(candidate_fonts), random.randint(9 + is_chinese, 32)
        font = load_font(font_path, size)
    letters = "".join(random.choices(string.ascii_lowercase + "aeiou  ", k=random.randint(4, 16)))
    texts = (
        sample_phrase(),
        letters.title(),
        letters.upper(),
        sample_digits(random.randint(3, 10)),
    )
    text = random.choice(texts) + random.choice(("", "", " " + random.choice(texts)))
    if is_chinese:
        text = "".join(chr(random.randint(0x4E00, 0x9FA5)) for _ in range(random.randint(2, 6)))
    image = Image.new("L", (24 * size, 2 * size))
    draw = ImageDraw.Draw(image)
    draw.fontmode = "1" if random.random() < 0.15 else "L"
    draw.text((2, 2), text, 255, font)
    target_size = uniform(FONT_SIZE_RANGE[0] + 3 * is_chinese, FONT_SIZE_RANGE[1])
    scale = 1 if size <= FONT_SIZE_RANGE[1] and random.random() < 0.5 else target_size / size
    opacity = resize_image(np.asarray(image.crop(image.getbbox())), scale)
    if opacity.shape[1] < 1.6 * opacity.shape[0] or opacity.shape[0] < 4:
        return render_text_line(fonts)
    return opacity.astype(np.float32) / max(1, opacity.max())


def crop_random_patch(textures: list[np.ndarray]) -> np.ndarray:
    """Return a randomly rotated and positioned patch of one of `textures`."""
    texture = np.rot90(random.choice(textures), random.randrange(4))
    y = random.randint(0, len(texture) - PATCH_HEIGHT)
    x = random.randint(0, texture.shape[1] - PATCH_WIDTH)
    return texture[y : y + PATCH_HEIGHT, x : x + PATCH_WIDTH]


class SampleGenerator:
    """A generator of training samples from pre-rendered text lines and textures."""

    def __init__(self, fonts: list[Path]) -> None:
        self.text_lines = [render_text_line(fonts) for _ in range(8000)]
        self.vessel_textures = [draw_vessels() for _ in range(80)]
        self.lesion_textures = [draw_lesions() for _ in range(60)]
        self.grain_textures = [generate_noise(uniform(0.3, 2.5)) for _ in range(20)]
        self.shading_textures = [generate_noise(uniform(6, 40)) for _ in range(20)]
        green, self.real_vessel_textures = data.retina()[..., 1], []
        for scale in np.geomspace(0.1, 0.7, 16):
            resized_green = resize_image(green, scale)
            black_hat = cv2.morphologyEx(
                resized_green, cv2.MORPH_BLACKHAT, np.ones((11, 11), np.uint8)
            )
            self.real_vessel_textures.append((black_hat.astype(np.float32) / 30).clip(0, 1.3))

    def generate_background(self) -> np.ndarray:
        """Return a patch of an angiogram or photograph, sometimes with the aperture's edge."""
        is_colour = random.random() < 0.3
        sign = -0.3 if is_colour or random.random() < 0.08 else 1
        grey = uniform(15, 170) * (1 + uniform(0, 0.3) * crop_random_patch(self.shading_textures))
        for _ in range(random.choice((0, 1, 1, 1, 2, 2))):
            contrast = sign * uniform(20, 170)
            textures = random.choice((self.vessel_textures, self.real_vessel_textures))
            grey += contrast * crop_random_patch(textures)
        for _ in range(random.choice((0, 0, 1, 1, 2))):
            contrast = random.choice((1, 1, -0.4)) * uniform(20, 150)
            grey += contrast * crop_random_patch(self.lesion_textures)
        grey += 14 * random.random() ** 2 * crop_random_patch(self.grain_textures)
        image = cv2.merge([grey] * 3)
        if is_colour:
            red = uniform(0.5, 1.2) * grey + uniform(10, 110)
            image = cv2.merge([red, grey * uniform(0.6, 1), grey * uniform(0.1, 0.7)])
        if random.random() < 0.25:
            radius, angle = random.choice((25, 50, 100, 200, 400, 4000)), uniform(0, 7)
            angle = angle if radius < 4000 else np.pi / 2 * random.randrange(4)
            offset = (radius - uniform(0, 40)) * np.array([np.cos(angle), np.sin(angle)])
            centre = offset + np.array([PATCH_WIDTH, PATCH_HEIGHT]) / 2
            aperture_mask = np.zeros(grey.shape, np.uint8)
            cv2.circle(aperture_mask, centre.astype(int).tolist(), radius, 1, -1)
            image[aperture_mask == 0] = random.choice((0, 0, 0, 255, uniform(0, 60)))
        return image.clip(0, 255)

    def generate_sample(self) -> tuple[np.ndarray, np.ndarray]:
        """Return a network input, and the target probability of text in each output cell."""
        image = self.generate_background()
        text_mask = np.zeros((PATCH_HEIGHT, PATCH_WIDTH), np.float32)
        y = random.randint(0, 45) if random.random() < 0.75 else PATCH_HEIGHT
        while y < PATCH_HEIGHT - 8:
            opacity = random.choice(self.text_lines)
            opacity = opacity[:: random.choice((1, -1)), :: random.choice((1, -1))]
            x = random.choice((0, random.randint(0, PATCH_WIDTH - 2 * len(opacity) - 10)))
            opacity = opacity[: PATCH_HEIGHT - y, : PATCH_WIDTH - x]
            window = np.s_[y : y + len(opacity), x : x + opacity.shape[1]]
            composite_text(image[window], opacity)
            text_mask[max(0, y - 1) : y + len(opacity) + 1, window[1]] = 1
            y += len(opacity) + random.choice(
                (random.randint(2, 8), random.randint(8, 80), PATCH_HEIGHT)
            )
        pixels = image.astype(np.uint8)
        if random.random() < 0.25:
            pixels = cv2.GaussianBlur(pixels, (3, 3), uniform(0.4, 0.7))
        if random.random() < 0.6:
            quality = [cv2.IMWRITE_JPEG_QUALITY, random.randint(45, 98)]
            pixels = cv2.imdecode(cv2.imencode(".jpg", pixels, quality)[1], cv2.IMREAD_COLOR)
        targets = cv2.resize(
            text_mask, None, None, 1 / CELL_SIZE[0], 1 / CELL_SIZE[1], cv2.INTER_AREA
        )
        return normalize_local_contrast(pixels), (2 * targets).clip(0, 1)


def composite_text(background: np.ndarray, opacity: np.ndarray) -> None:
    """Draw text in place in white, grey, black or a colour, sometimes with a shadow."""
    luma_coefficients, mean_colour = np.array([0.3, 0.59, 0.11]), np.array(cv2.mean(background)[:3])
    while True:
        saturated_colour = np.array(random.choices((0, 255), k=3))
        colour = random.choice((255, 255, uniform(0, 255), uniform(100, 255), 0, saturated_colour))
        if luma_coefficients @ abs(colour - mean_colour) > 30:
            break
    if random.random() < 0.08:
        background *= 1 - cv2.dilate(opacity, np.ones((3, 3)))[..., None] * (np.mean(colour) > 120)
    background += opacity[..., None] * (colour - background)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fonts", type=Path)
    parser.add_argument("--steps", type=int, default=7500)
    parser.add_argument("--output", type=Path, default=WEIGHTS_PATH)
    options = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    font_paths = sorted(options.fonts.rglob("*.[ot]t[fc]"))
    generator = SampleGenerator(
        [path for path in font_paths if not SYMBOL_FONT_PATTERN.search(path.name)]
    )
    network, losses = build_network(LAYERS, input_channels=3), []
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimiser, 8e-3, options.steps, pct_start=0.08)
    for step in range(1, options.steps + 1):
        batch = zip(*(generator.generate_sample() for _ in range(BATCH_SIZE)), strict=True)
        images, targets = (torch.from_numpy(np.stack(arrays)) for arrays in batch)
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(images.permute(0, 3, 1, 2))
        loss = nn.functional.binary_cross_entropy_with_logits(logits[:, 0].float(), targets)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        scheduler.step()
        losses.append(loss.item())
        if step % 250 == 0:
            print(f"step {step}: loss {np.mean(losses[-250:]):.4f}", flush=True)
    save_network(network, options.output)


if __name__ == "__main__":
    main()
