"""Simulate a patient's right retina: its anatomy, its ICDR grade, and that grade's lesions.

Each structure is a layer with values from 0 to 1. Positions and lengths are in field diameters
from the fovea, with the optic disc at positive x.
"""

from dataclasses import dataclass
from functools import partial

import cv2
import numpy as np

from fundusflow.synthetic.camera import CANVAS_EXTENT, Canvas, Stroke

DISC_CENTRE = np.array([0.29, -0.02])
AVASCULAR_RADIUS = 0.06  # around the fovea
GRADE_COUNT = 5
# Mean counts for grades 0 to 4, within MAX_LESION_DISTANCE of the fovea.
MICROANEURYSM_COUNTS = (0, 30, 70, 110, 110)
HAEMORRHAGE_COUNTS = (0, 0, 16, 34, 34)
NON_PERFUSION_COUNTS = (0, 0, 0, 6, 7)
NEW_VESSEL_COUNTS = (0, 0, 0, 0, 5)
MAX_LESION_DISTANCE = 0.52
HAEMORRHAGE_SHAPE = (0.008, 0.018), 0.2  # the `radius_range` and `irregularity` of `draw_blots`

# One image's cells in the phantom's sheet, and its ground truth, by column name.
SheetRow = dict[str, str | float]


@dataclass(frozen=True)
class Anatomy:
    """The layers of a healthy retina."""

    arteries: np.ndarray
    veins: np.ndarray
    capillary_bed: np.ndarray  # the brightness of the choroid and capillaries, about 1
    disc: np.ndarray
    disc_rim: np.ndarray


@dataclass(frozen=True)
class Lesions:
    """The layers of diabetic lesions."""

    microaneurysms: np.ndarray
    haemorrhages: np.ndarray
    non_perfusion: np.ndarray
    new_vessels: np.ndarray

    def compute_mask(self) -> np.ndarray:
        """Return a Boolean layer that is true on any lesion."""
        return np.asarray(np.maximum.reduce(list(vars(self).values())) > 0.3)


def sample_demographics(patient_index: int, rng: np.random.Generator) -> SheetRow:
    """Return a patient's ID, age and sex. Age and sex have no effect on the images."""
    patient_id = f"SYN{patient_index + 1:04d}"
    age, sex = int(rng.normal(62, 10)), str(rng.choice(["F", "M"]))
    return {"Patient": patient_id, "Age": age, "Sex": sex}


def sample_grade(
    patient_index: int, rng: np.random.Generator, grade_count: int = GRADE_COUNT
) -> int:
    """Return an eye's grade, which deviates by 1 from its patient's with probability 0.2.

    Patients cycle through the grades, so that the classes are balanced.
    """
    deviation = rng.choice([-1, 0, 1], p=[0.1, 0.8, 0.1])
    return int(np.clip(patient_index % grade_count + deviation, 0, grade_count - 1))


def generate_anatomy(canvas: Canvas, calibre: float, rng: np.random.Generator) -> Anatomy:
    """Generate a healthy retina. `calibre` scales the widths of its vessels."""
    disc_distances = canvas.compute_distances(DISC_CENTRE)
    macula = 0.5 * np.exp(-((canvas.compute_distances(np.zeros(2)) / 0.075) ** 2))
    texture = 0.05 * canvas.sample_noise(0.22, rng) + 0.03 * canvas.sample_noise(0.05, rng)
    texture += 0.035 * canvas.sample_noise(0.009, rng)
    return Anatomy(
        arteries=canvas.draw_strokes(_generate_vessel_tree(0.0085 * calibre, 0.2, rng)),
        veins=canvas.draw_strokes(_generate_vessel_tree(0.0115 * calibre, -0.05, rng)),
        capillary_bed=(1 + texture) * (1 - macula),
        disc=np.clip((0.056 - disc_distances) / 0.012, 0, 1),
        disc_rim=np.exp(-(((disc_distances - 0.052) / 0.014) ** 2)),
    )


def _generate_vessel_tree(
    root_width: float, angle_offset: float, rng: np.random.Generator
) -> list[Stroke]:
    """Generate two temporal arcades around the macula and four nasal trunks, with branches."""
    step_length = 0.014
    stack = [
        (
            DISC_CENTRE,
            sign * (angle + angle_offset + rng.normal(0, 0.08)),
            root_width * width_ratio,
            sign * curvature,
        )
        for sign in (1, -1)
        for angle, width_ratio, curvature in ((1.8, 1.0, 0.044), (1.1, 0.7, 0.0), (0.3, 0.62, 0.0))
    ]
    strokes = []
    while stack:
        start, heading, width, curvature = stack.pop()
        points, angle_noise = [start], 0.0
        for perturbation in rng.normal(0, 0.16, rng.integers(4, 11)):
            angle_noise = 0.7 * angle_noise + perturbation
            heading += curvature
            angle = heading + angle_noise
            points.append(points[-1] + step_length * np.array([np.cos(angle), np.sin(angle)]))
            if np.hypot(*points[-1]) < AVASCULAR_RADIUS:
                break
        strokes.append((np.array(points), width))
        end = points[-1]
        if width > 0.0021 and AVASCULAR_RADIUS <= np.hypot(*end) < CANVAS_EXTENT / 2:
            sign, branch_ratio = rng.choice([-1, 1]), rng.uniform(0.3, 0.62)
            # Murray's law: the cubes of the daughters' widths sum to the parent's. Then taper.
            trunk_ratio = 0.93 * (1 - branch_ratio**3) ** (1 / 3)
            trunk_heading = heading - sign * 0.15 * branch_ratio
            stack.append((end, trunk_heading, width * trunk_ratio, curvature * 0.85))
            stack.append((end, heading + sign * rng.uniform(0.7, 1.3), width * branch_ratio, 0.0))
    return strokes


def generate_lesions(
    canvas: Canvas, grade: int, burden: float, rng: np.random.Generator
) -> Lesions:
    """Generate the lesions of `grade`.

    `burden` scales their mean counts. It is per patient, so that fellow eyes are correlated.
    """

    def sample_centres(mean_counts: tuple[int, ...]) -> np.ndarray:
        count = max(1, rng.poisson(burden * mean_counts[grade])) if mean_counts[grade] else 0
        return sample_positions(count, rng)

    draw_layer = partial(draw_blots, canvas, rng)
    new_vessels = draw_new_vessels(canvas, rng, sample_centres(NEW_VESSEL_COUNTS))
    return Lesions(
        microaneurysms=draw_layer(sample_centres(MICROANEURYSM_COUNTS), (0.0035, 0.0065), 0.0),
        haemorrhages=draw_layer(sample_centres(HAEMORRHAGE_COUNTS), *HAEMORRHAGE_SHAPE),
        non_perfusion=draw_layer(sample_centres(NON_PERFUSION_COUNTS), (0.045, 0.085), 0.25),
        new_vessels=new_vessels,
    )


def sample_positions(count: int, rng: np.random.Generator) -> np.ndarray:
    """Return points of shape (count, 2), distributed uniformly around the fovea."""
    radius = MAX_LESION_DISTANCE * np.sqrt(rng.uniform(0.02, 1, count))
    angle = rng.uniform(0, 2 * np.pi, count)
    return np.column_stack([radius * np.cos(angle), radius * np.sin(angle)])


def draw_new_vessels(canvas: Canvas, rng: np.random.Generator, centres: np.ndarray) -> np.ndarray:
    """Return a layer with a leaking neovascular tuft at each of `centres`."""
    strokes = [
        (centre + np.cumsum(rng.normal(0, 0.007, (12, 2)), axis=0), 0.003)
        for centre in centres
        for _ in range(7)
    ]
    leakage = canvas.blur_layer(draw_blots(canvas, rng, centres, (0.028, 0.045), 0.2), 0.008)
    return np.asarray(np.minimum(1, 0.75 * leakage + canvas.draw_strokes(strokes)))


def draw_blots(
    canvas: Canvas,
    rng: np.random.Generator,
    centres: np.ndarray,
    radius_range: tuple[float, float],
    irregularity: float,
) -> np.ndarray:
    """Return a layer with a blurred polygon at each of `centres`.

    `irregularity` is the standard deviation of the log radius between a polygon's vertices.
    """
    layer = canvas.create_layer()
    angles = np.linspace(0, 2 * np.pi, 14, endpoint=False)
    for centre in centres:
        radii = rng.uniform(*radius_range) * np.exp(rng.normal(0, irregularity, len(angles)))
        vertices = centre + radii[:, None] * np.column_stack([np.cos(angles), np.sin(angles)])
        cv2.fillPoly(layer, [np.rint(canvas.convert_to_pixels(vertices)).astype(np.int32)], 1.0)
    return canvas.blur_layer(layer, radius_range[0] * (0.5 - irregularity))
