"""Rasterise a simulated retina, and simulate the camera that images it.

Positions and lengths are in field diameters. The fovea is the origin.
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from fundusflow.core.files import write_buffered

CANVAS_EXTENT = 1.5  # the canvas's side, which is large enough for off-centre fields
SUBPIXEL_BITS = 4
PHOTOGRAPHIC_FIELD_CENTRES = {"macula": (0.0, 0.0), "disc": (0.15, 0.0), "superior": (0.04, -0.14)}

Stroke = tuple[np.ndarray, float]  # a polyline's points, of shape (point_count, 2), and its width


@dataclass(frozen=True)
class Canvas:
    """The square pixel grid on which a retina's float32 layers are drawn."""

    photographic_field_diameter: int  # the diameter of a photographic field

    @property
    def side_pixels(self) -> int:
        """The width and height of a layer."""
        return round(CANVAS_EXTENT * self.photographic_field_diameter)

    def create_layer(self) -> np.ndarray:
        """Return a layer of zeros."""
        return np.zeros((self.side_pixels, self.side_pixels), np.float32)

    def convert_to_pixels(self, points: np.ndarray) -> np.ndarray:
        """Convert `points` from field diameters to pixel coordinates."""
        return np.asarray(points * self.photographic_field_diameter + self.side_pixels / 2)

    def compute_distances(self, centre: np.ndarray) -> np.ndarray:
        """Return a layer with each pixel's distance from `centre`."""
        side_pixels = self.side_pixels
        axis = (
            np.arange(side_pixels, dtype=np.float32) - side_pixels / 2
        ) / self.photographic_field_diameter
        return np.asarray(
            np.hypot(axis - np.float32(centre[0]), axis[:, None] - np.float32(centre[1]))
        )

    def blur_layer(self, layer: np.ndarray, sigma: float) -> np.ndarray:
        """Apply a Gaussian blur with the standard deviation `sigma`."""
        return np.asarray(cv2.GaussianBlur(layer, (0, 0), sigma * self.photographic_field_diameter))

    def sample_noise(self, cell_size: float, rng: np.random.Generator) -> np.ndarray:
        """Return a layer of about unit variance, interpolated from noise on a `cell_size` grid."""
        cell_count = round(CANVAS_EXTENT / cell_size)
        coarse_noise = rng.standard_normal((cell_count, cell_count), np.float32)
        size = (self.side_pixels, self.side_pixels)
        return np.asarray(cv2.resize(coarse_noise, size, interpolation=cv2.INTER_CUBIC))

    def draw_strokes(self, strokes: list[Stroke]) -> np.ndarray:
        """Return a layer with `strokes`, supersampled by 2 so that thin ones are faint."""
        raster = np.zeros((2 * self.side_pixels, 2 * self.side_pixels), np.uint8)
        for points, width in sorted(strokes, key=lambda stroke: stroke[1]):
            width_pixels = 2 * width * self.photographic_field_diameter
            vertices = np.rint(2 * self.convert_to_pixels(points) * 2**SUBPIXEL_BITS)
            intensity = int(255 * min(1.0, 0.3 + width / 0.009))
            thickness = max(1, round(width_pixels - 1))
            polylines = [vertices.astype(np.int32)]
            cv2.polylines(
                raster, polylines, False, intensity, thickness, cv2.LINE_AA, SUBPIXEL_BITS
            )
        size = (self.side_pixels, self.side_pixels)
        return np.asarray(cv2.resize(raster, size, interpolation=cv2.INTER_AREA), np.float32) / 255


@dataclass(frozen=True)
class CameraView:
    """The camera's position and rotation for one frame."""

    canvas: Canvas
    centre: np.ndarray
    rotation_degrees: float
    is_mirrored: bool  # a left eye is a mirrored right eye

    def crop_layer(self, layer: np.ndarray) -> np.ndarray:
        """Return the square region of `layer` that the photographic field covers."""
        size = self.canvas.photographic_field_diameter
        centre = self.canvas.convert_to_pixels(self.centre)
        matrix = cv2.getRotationMatrix2D(tuple(centre), self.rotation_degrees, 1.0)
        matrix[:, 2] += size / 2 - centre
        crop: np.ndarray = cv2.warpAffine(
            layer, matrix, (size, size), borderMode=cv2.BORDER_REFLECT
        )
        return crop[:, ::-1] if self.is_mirrored else crop


def expose_image(
    radiance: np.ndarray, gain: float, blur_sigma: float, rng: np.random.Generator
) -> np.ndarray:
    """Convert a square `radiance` map to 8-bit pixels.

    This applies the eye's optical blur, vignetting, sensor noise and the circular aperture.
    `blur_sigma` is a fraction of the image's side.
    """
    radius = _compute_aperture_radius(len(radiance))
    image = cv2.GaussianBlur(radiance, (0, 0), blur_sigma * len(radiance))
    image = image * gain * (1 - 0.3 * radius**2)
    image += 0.012 * rng.standard_normal(radiance.shape, np.float32)
    return np.asarray(255 * np.clip(image, 0, 1) * (radius < 1)).astype(np.uint8)


@cache
def _compute_aperture_radius(size: int) -> np.ndarray:
    """Return each pixel's distance from the image's centre, in radii of the aperture."""
    axis = (np.arange(size, dtype=np.float32) + 0.5 - size / 2) / (0.49 * size)
    return np.asarray(np.hypot(axis, axis[:, None]))


def draw_timer(pixels: np.ndarray, seconds: float) -> Image.Image:
    """Return `pixels` with `seconds` burned into the top left corner, as m:ss.ss."""
    image = Image.fromarray(pixels)
    minutes, hundredths = divmod(round(seconds * 100), 6000)
    font = ImageFont.load_default(len(pixels) // 24)
    ImageDraw.Draw(image).text((5, 4), f"{minutes}:{hundredths / 100:05.2f}", 255, font)
    return image


def save_frame(image: Image.Image, path: Path, lesion_mask: np.ndarray, mask_path: Path) -> None:
    """Write `image` as a JPEG marked synthetic, and `lesion_mask` with the suffix .png."""
    with write_buffered(path) as file:
        image.save(file, "JPEG", quality=92, comment="synthetic")
    with write_buffered(mask_path.with_suffix(".png")) as file:
        Image.fromarray(lesion_mask).save(file, "PNG")
