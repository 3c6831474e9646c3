"""Train the network of `fundusflow.timing.digits` on synthetic text. It sees no real image.

    scripts/with-env --dev python scripts/train_digit_reader.py FONT_DIRECTORY...

docs/timing.md lists the fonts.
"""

import argparse
import random
import re
import string
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import nn

from fundusflow.imaging.convolution import LayerSpec
from fundusflow.imaging.text_detection import TextLine
from fundusflow.timing.digits import (
    CHECKPOINT_PATH,
    DIGIT_HEIGHT,
    LAYERS,
    OUTPUT_STRIDE,
    encode_text,
    extract_line_image,
)

INPUT_WIDTH, BATCH_SIZE = 112, 32
LOG_INTERVAL = 250
EXCLUDED_FONT_PATTERN = re.compile(  # slanted, ornamental or without digits
    r"ital|obl|Ita?\.|I\.|_K|OCRB\w|Display|Black|Thin|Extra(?!Light.ttf)|Semi|Math|Z003|D05|"
    r"symbol|dings?|marlett|_jp|small_|Tamil",
    re.IGNORECASE,
)
FONT_SIZES = [*range(8, 14)] * 3 + [*range(9, 27)] + [30, 36]
PREFIXES = "FA FA FA FFA ICGA ICGA ICG FA&ICGA IR BAF AF FAF RF Fluo Time Timer: T OD, OS, OD OS"
SUFFIXES = "55° 30° 35° 50° 102° 55° 30° ART [HS] [HR] ART(9) AM PM am pm s min sec"
TIME_FORMATS = ("{}:{}", "{}:{}.{}", "{}:{}.{}", "{}:{}:{}", "{}:{}:{}.{}", "{0}:{1}.{3}")


def sample_digits(digit_count: int) -> str:
    """Sample a string of digits, in which 0 and 1 are the most frequent."""
    return "".join(random.choices("00011" + string.digits * 2, k=digit_count))


def sample_word() -> str:
    """Sample a time, a date, or random characters that keep the network from assuming a format."""
    quantile, leading_digits = random.random(), sample_digits(random.choice((1, 1, 2)))
    if quantile < 0.62:
        return random.choice(TIME_FORMATS).format(
            leading_digits, sample_digits(2), sample_digits(2), sample_digits(1)
        )
    if quantile < 0.72:
        return random.choice("//..-").join(
            [sample_digits(2), sample_digits(2), sample_digits(random.choice((2, 4)))]
        )
    if quantile < 0.82:
        return "".join(random.choices(string.digits * 2 + "::..,/-", k=random.randint(1, 8)))
    letters = random.choice((string.ascii_uppercase, string.ascii_letters + "#()[]=+%&"))
    return "".join(random.choices(letters, k=random.randint(2, 7)))


def sample_phrase() -> str:
    """Sample one line of a caption."""
    words = [sample_word()]
    if random.random() < 0.35:
        words.insert(0, random.choice(PREFIXES.split()))
    while random.random() < 0.4:
        words.append(random.choice(SUFFIXES.split()) if random.random() < 0.6 else sample_word())
    return " ".join(words)


@cache
def load_font(path: Path, size: int) -> ImageFont.FreeTypeFont | None:
    """Load a font, or return None for a `size` that a bitmap font lacks."""
    try:
        font = ImageFont.truetype(path, size, layout_engine=ImageFont.Layout.BASIC)
        return (
            font if font.getmask("8").getbbox() and font.getbbox("8", anchor="ls")[1] < -4 else None
        )
    except OSError:
        return None


@cache
def render_glyph(
    font: ImageFont.FreeTypeFont, character: str, font_mode: str
) -> tuple[np.ndarray, float]:
    """Return the character's pixels and its advance. Its origin is at x = 2, y = the font size."""
    size = int(font.size)
    image = Image.new("L", (size + 6, size + size // 2))
    draw = ImageDraw.Draw(image)
    draw.fontmode = font_mode
    draw.text((2, size), character, 255, font, "ls")
    return np.asarray(image), font.getlength(character, font_mode)


def draw_text(
    canvas: np.ndarray,
    text: str,
    x: float,
    baseline: int,
    max_x: float,
    font: ImageFont.FreeTypeFont,
    font_mode: str,
) -> tuple[str, int]:
    """Draw the prefix of `text` that fits before `max_x`. Return it, and the x where it ends."""
    spacing = random.choice((0, 0, 0, random.uniform(-0.04, 0.12) * font.size))
    for index, character in enumerate(text):
        pixels, advance = render_glyph(font, character, font_mode)
        if x + advance > max_x:
            return text[:index], round(x)
        left, top = round(x) - 2, baseline - int(font.size)
        patch = canvas[top : top + len(pixels), left : left + pixels.shape[1]]
        np.maximum(patch, pixels, out=patch)
        x += advance + spacing
    return text, round(x)


def sample_background(shape: tuple[int, ...], noise: np.ndarray) -> np.ndarray:
    """Sample a flat background, or a retina's shading, noise, bright vessels and aperture edge."""
    if random.random() < 0.4:
        return np.full(shape, random.choice((0, 0, random.uniform(0, 90))), np.float32)
    height, width = shape
    y, x = random.randrange(len(noise) - height), random.randrange(len(noise) - width)
    noise_patch = noise[y : y + height, x : x + width]
    image = random.uniform(10, 175) + 15 * cv2.resize(noise_patch[:3, :8], (width, height))
    for _ in range(random.choice((0, 1, 2, 3, 5, 8))):
        x, y = random.randrange(width), random.gauss(0.5, 0.12) * height
        angles = random.uniform(0, 7) + random.gauss(0, 0.25) * np.arange(-5, 6)
        unit_path = np.cumsum(np.c_[np.cos(angles), np.sin(angles)], axis=0)
        path = unit_path * height / random.uniform(5, 20)
        thickness = 1 + int(random.random() ** 2 * (2 + height / 16))
        level = random.uniform(70, 220 + 20 * thickness)
        cv2.polylines(image, [(path - path[5] + (x, y)).astype(np.int32)], False, level, thickness)
    image = cv2.GaussianBlur(image, (7, 7), random.uniform(0.5, 1.5))
    image += random.uniform(0, 14) * random.choice((noise_patch, cv2.blur(noise_patch, (3, 3)) * 2))
    if random.random() < 0.55:
        slope = random.choice((-1, 1)) * random.uniform(0.5, 2)
        half_plane = np.arange(width) - slope * np.arange(height)[:, None] > random.randrange(width)
        image *= half_plane == random.choice((True, False))
    return np.asarray(image)


def warp_strokes(opacity: np.ndarray, font_size: int, noise: np.ndarray) -> np.ndarray:
    """Apply a small elastic deformation to the text, to imitate another typeface."""
    height, width = opacity.shape
    grid_width, grid_height = 3 * width // font_size + 2, 3 * height // font_size + 2
    y, x = random.randrange(len(noise) - grid_height), random.randrange(len(noise) - 2 * grid_width)
    grid = noise[y : y + grid_height, x : x + 2 * grid_width].reshape(grid_height, grid_width, 2)
    displacements = cv2.resize(grid * random.uniform(0.01, 0.035) * font_size, (width, height))
    coordinates = np.indices((width, height), np.float32).T + displacements
    return cv2.remap(opacity, coordinates, None, cv2.INTER_CUBIC).clip(0, 1)


def generate_example(font_paths: list[Path], noise: np.ndarray) -> tuple[np.ndarray, list[int]]:
    """Return one network input and its target symbols."""
    while not (font := load_font(random.choice(font_paths), random.choice(FONT_SIZES))):
        pass
    size = int(font.size)
    font_mode = "1" if size > 9 and random.random() < 0.15 else "L"
    glyph_rows = np.flatnonzero(render_glyph(font, "8", font_mode)[0].max(axis=1) > 100)
    top, bottom = (
        (int(glyph_rows[0]), int(glyph_rows[-1]) + 1) if glyph_rows.size else (size // 3, size)
    )
    baseline, left = 5 * size // 2, 4 + random.randrange(8)
    top += baseline - size + random.choice((0, 0, 0, 0, -1, 1, -size // 8)) * (size > 8)
    bottom += baseline - size + random.choice((0, 0, 0, 0, 0, 1))
    scale = DIGIT_HEIGHT / max(4, bottom - top) * random.uniform(0.9, 1.1)
    stretch = random.uniform(0.85, 1.2)
    window_width = INPUT_WIDTH / scale / stretch
    canvas = np.zeros((9 * size // 2 + 2, int(left + window_width) + size + 10), np.uint8)
    start_x = left + random.uniform(0.03, 0.2) * window_width
    text, end_x = draw_text(
        canvas, sample_phrase(), start_x, baseline, left + 0.98 * window_width, font, font_mode
    )
    if random.random() < 0.25:  # a line above or below
        line_offset = random.choice((-1, 1)) * round(size * random.uniform(1.0, 1.4))
        max_x = left + window_width
        draw_text(canvas, sample_phrase(), start_x, baseline + line_offset, max_x, font, font_mode)
    opacity = canvas.astype(np.float32) / 255
    if random.random() < 0.3:  # an export that was resized
        shift = np.array([[1, 0, random.uniform(-0.5, 0.5)], [0, 1, random.uniform(-0.5, 0.5)]])
        opacity = cv2.warpAffine(opacity, shift, opacity.shape[::-1])
    elif random.random() < 0.35:
        opacity = warp_strokes(opacity, size, noise)
    background = sample_background(canvas.shape, noise).clip(0, 250)
    text_level = (
        255 if random.random() < 0.7 else random.uniform(min(255, background.mean() + 110), 255)
    )
    image = (background + opacity * (text_level - background)).clip(0, 255).astype(np.uint8)
    jpeg_options = [cv2.IMWRITE_JPEG_QUALITY, random.randint(45, 100)]
    y, x = random.randrange(8), random.randrange(4)  # the offset of JPEG's block grid
    image[y:, x:] = cv2.imdecode(cv2.imencode(".jpg", image[y:, x:], jpeg_options)[1], 0)
    line = TextLine(int(start_x), top, max(end_x, int(start_x) + 4), max(bottom, top + 4))
    window_left = left + random.random()
    line_image = extract_line_image(image, line, window_left, INPUT_WIDTH, scale, stretch)
    return line_image, encode_text(text)


def build_network(
    layer_specs: Sequence[LayerSpec] = LAYERS, input_channels: int = 1
) -> nn.Sequential:
    """Build the convolutions, with batch normalisation and ReLU after all but the last."""
    layers: list[nn.Module] = []
    for output_channels, *geometry in layer_specs:
        convolution = nn.Conv2d(input_channels, output_channels, *geometry)
        layers += [convolution, nn.BatchNorm2d(output_channels), nn.ReLU()]
        input_channels = output_channels
    return nn.Sequential(*layers[:-2]).to(memory_format=torch.channels_last)


def load_network(path: Path) -> nn.Sequential:
    """Load a checkpoint, in which batch normalisation is fused into the convolutions."""
    layers = (layer for layer in build_network() if not isinstance(layer, nn.BatchNorm2d))
    network = nn.Sequential(*layers)
    arrays = np.load(path)
    with torch.no_grad():
        for index, parameter in enumerate(network.parameters()):
            view = parameter.permute(2, 3, 1, 0) if parameter.ndim == 4 else parameter
            view.copy_(torch.from_numpy(arrays[f"arr_{index}"]).reshape(view.shape))
    return network


def save_network(network: nn.Sequential, path: Path) -> None:
    """Save the convolutions in half precision, with batch normalisation fused into them."""
    layers: list[nn.Conv2d] = []
    for module in network.eval():
        if isinstance(module, nn.Conv2d):
            layers.append(module)
        elif isinstance(module, nn.BatchNorm2d):
            layers[-1] = nn.utils.fuse_conv_bn_eval(layers[-1], module)
    tensors = []
    for layer in layers:
        tensors += [layer.weight.permute(2, 3, 1, 0).flatten(0, 2), layer.bias]
    np.savez_compressed(path, *(tensor.detach().half().numpy() for tensor in tensors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("font_directories", type=Path, nargs="+")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument("--start", type=Path, help="a checkpoint to continue from")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=CHECKPOINT_PATH)
    options = parser.parse_args()
    paths_by_name = {
        path.name: path
        for directory in options.font_directories
        for path in sorted(directory.rglob("*.[ot]tf"))
    }
    font_paths = [
        path
        for name, path in sorted(paths_by_name.items())
        if not EXCLUDED_FONT_PATTERN.search(name)
    ]
    print(len(font_paths), "fonts:", *(path.stem for path in font_paths))
    random.seed(options.seed)
    torch.manual_seed(0)
    noise = np.random.default_rng(0).standard_normal((1000, 1000), np.float32)
    network = load_network(options.start) if options.start else build_network()
    learning_rate = 7e-4 if options.start else 5e-3
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, learning_rate, options.steps, pct_start=0.08
    )
    losses = []
    for step in range(1, options.steps + 1):
        examples = (generate_example(font_paths, noise) for _ in range(BATCH_SIZE))
        images, targets = zip(*examples, strict=True)
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(torch.from_numpy(np.stack(images))[:, None])
        loss = nn.functional.ctc_loss(
            logits[:, :, 0].float().permute(2, 0, 1).log_softmax(2),
            torch.tensor([symbol for target in targets for symbol in target]),
            [INPUT_WIDTH // OUTPUT_STRIDE] * BATCH_SIZE,
            [len(target) for target in targets],
            reduction="sum",
            zero_infinity=True,
        )
        optimizer.zero_grad()
        (loss / BATCH_SIZE).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 5)
        optimizer.step()
        scheduler.step()
        losses.append(loss.item() / BATCH_SIZE)
        if step % LOG_INTERVAL == 0:
            print(f"step {step}: loss {np.mean(losses[-LOG_INTERVAL:]):.3f} per line", flush=True)
    save_network(network, options.output)


if __name__ == "__main__":
    main()
