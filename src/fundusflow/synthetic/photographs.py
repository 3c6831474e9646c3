"""Simulate colour fundus photographs: one per eye and visit, or four fields per eye."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from fundusflow.config.cohort import PhantomConfig
from fundusflow.synthetic.camera import (
    PHOTOGRAPHIC_FIELD_CENTRES,
    CameraView,
    Canvas,
    expose_image,
    save_frame,
)
from fundusflow.synthetic.retina import (
    GRADE_COUNT,
    HAEMORRHAGE_COUNTS,
    HAEMORRHAGE_SHAPE,
    Anatomy,
    Lesions,
    SheetRow,
    draw_blots,
    draw_new_vessels,
    generate_anatomy,
    generate_lesions,
    sample_demographics,
    sample_grade,
    sample_positions,
)

EXUDATE_COUNTS = (0, 0, 30, 70, 70)  # means for ICDR grades 0 to 4
EXUDATE_SHAPE = (0.004, 0.011), 0.25
# Red, green and blue reflectance.
FUNDUS_COLOUR = (0.70, 0.33, 0.13)
DISC_COLOUR = (0.95, 0.76, 0.45)
ARTERY_COLOUR = (0.60, 0.15, 0.07)
BLOOD_COLOUR = (0.40, 0.07, 0.05)
LIPID_COLOUR = (0.95, 0.80, 0.35)
COTTON_WOOL_COLOUR = (0.85, 0.68, 0.50)

# The four-field cohort. Lengths are in field diameters.
FOUR_FIELD_CENTRES = {
    "central": (0, 0),
    "nasal": (0.25, 0),
    "superior": (-0.12, -0.24),
    "inferior": (-0.12, 0.24),
}
DAVIS_GRADES = ("ndr", "sdr", "ppdr", "pdr")
VISIBLE_RADIUS = 0.47  # around a field's centre
POSITION_SCALE = 1.38  # of the lesions' distances from the fovea, relative to a single field
PERIPHERAL_FRACTION = 0.4  # of eyes, whose worst lesions are all outside the central field
# Mean counts by Davis grade of the lesions that define grades 1, 2 and 3: haemorrhages, soft
# exudates and neovascular tufts.
DAVIS_LESION_COUNTS = ((0, 30, 55, 55), (0, 0, 7, 7), (0, 0, 0, 4))
# By Davis grade, the probability of each prognosis class. The remainder is class 0, no treatment.
PROGNOSIS_PROBABILITIES: tuple[dict[int, float], ...] = (
    {},
    {1: 0.1},
    {2: 0.3, 3: 0.1, 8: 0.1},
    {9: 0.5, 10: 0.15, 13: 0.15},
)
GRADER_ACCURACIES = (0.8, 0.65)


def simulate_photographs(
    patient_index: int,
    config: PhantomConfig,
    seed: int,
    image_directory: Path,
    mask_directory: Path,
) -> list[SheetRow]:
    """Write a photograph and a lesion mask per eye and visit. Return one row per photograph."""
    rng = np.random.default_rng([seed, patient_index])
    canvas = Canvas(config.size)
    burden, calibre, gain, haze = np.exp(rng.normal(0, [0.2, 0.08, 0.1, 0.2]))
    pigment = np.exp(rng.normal(0, [0.04, 0.08, 0.12]))
    demographics = sample_demographics(patient_index, rng)
    visits = (1, 2) if _has_follow_up(patient_index, config.follow_up) else (1,)
    rows: list[SheetRow] = []
    for eye in ("OD", "OS"):
        grade = sample_grade(patient_index, rng)
        anatomy = generate_anatomy(canvas, calibre, rng)
        lesions = generate_lesions(canvas, grade, burden, rng)
        exudate_count = rng.poisson(burden * EXUDATE_COUNTS[grade])
        exudates = draw_blots(canvas, rng, sample_positions(exudate_count, rng), *EXUDATE_SHAPE)
        for visit in visits:
            # Each visit has its own stream, so that a second visit does not change the first.
            visit_rng = np.random.default_rng([seed, patient_index, eye == "OS", visit])
            progression = burden * config.progression * (visit - 1)
            mean_counts = np.array([HAEMORRHAGE_COUNTS[grade], EXUDATE_COUNTS[grade]])
            new_counts = visit_rng.poisson(progression * mean_counts)
            if new_counts.any():
                centres = sample_positions(new_counts[0], visit_rng)
                layer = draw_blots(canvas, visit_rng, centres, *HAEMORRHAGE_SHAPE)
                lesions = replace(lesions, haemorrhages=np.maximum(lesions.haemorrhages, layer))
                centres = sample_positions(new_counts[1], visit_rng)
                layer = draw_blots(canvas, visit_rng, centres, *EXUDATE_SHAPE)
                exudates = np.maximum(exudates, layer)
            centre = PHOTOGRAPHIC_FIELD_CENTRES["macula"] + visit_rng.normal(0, 0.015, 2)
            view = CameraView(canvas, centre, visit_rng.normal(0, 3), eye == "OS")
            visit_gain = gain * np.exp(visit_rng.normal(0, 0.04))
            reflectance = _render_reflectance(anatomy, lesions, exudates, pigment, view)
            image = _expose_colour_image(reflectance, visit_gain, haze, visit_rng)
            mask_layer = (lesions.compute_mask() | (exudates > 0.3)).astype(np.uint8) * 255
            mask = view.crop_layer(mask_layer) > 127
            name = f"{demographics['Patient']}/{eye}_visit{visit}.jpg"
            save_frame(image, image_directory / name, mask, mask_directory / name)
            rows.append(
                {
                    "File": name,
                    **demographics,
                    "Eye": eye,
                    "Field": "macula",
                    "Visit": visit,
                    "DR grade": grade,
                    "new_lesions": int(new_counts.sum()),
                }
            )
    return rows


def _has_follow_up(patient_index: int, fraction: float) -> bool:
    """Select evenly spaced cycles of grades, so that follow-up is independent of the grade."""
    cycle_index = patient_index // GRADE_COUNT
    return int((cycle_index + 1) * fraction + 0.5) > int(cycle_index * fraction + 0.5)


def _render_reflectance(
    anatomy: Anatomy, lesions: Lesions, exudates: np.ndarray, pigment: np.ndarray, view: CameraView
) -> np.ndarray:
    """Return the RGB reflectance in `view`, of shape (3, size, size).

    Ischaemic areas appear as pale cotton-wool patches.
    """
    fundus_colour = (pigment * FUNDUS_COLOUR).astype(np.float32)[:, None, None]
    reflectance: np.ndarray = fundus_colour * view.crop_layer(anatomy.capillary_bed**0.6)
    layers = (
        (anatomy.disc, DISC_COLOUR, 0.9),
        (lesions.non_perfusion, COTTON_WOOL_COLOUR, 0.4),
        (anatomy.arteries, ARTERY_COLOUR, 0.8),
        (anatomy.veins, BLOOD_COLOUR, 0.8),
        (np.maximum(lesions.microaneurysms, lesions.haemorrhages), BLOOD_COLOUR, 0.9),
        (lesions.new_vessels**2, BLOOD_COLOUR, 0.8),
        (exudates, LIPID_COLOUR, 0.9),
    )
    for layer, colour, opacity in layers:
        alpha = opacity * view.crop_layer(layer)
        reflectance += alpha * (np.array(colour, np.float32)[:, None, None] - reflectance)
    return reflectance


def _expose_colour_image(
    reflectance: np.ndarray, gain: float, haze: float, rng: np.random.Generator
) -> Image.Image:
    channels = [expose_image(channel, gain, 0.0015 * haze, rng) for channel in reflectance]
    return Image.fromarray(np.dstack(channels))


def simulate_four_fields(
    patient_index: int,
    config: PhantomConfig,
    seed: int,
    image_directory: Path,
    mask_directory: Path,
) -> list[SheetRow]:
    """Write four photographs and lesion masks per eye. The central field can miss lesions.

    Returns one row per photograph, with the Davis grades of the photograph and of the eye, a
    prognosis, and two simulated graders' estimates of the prognosis.
    """
    rng = np.random.default_rng([seed, patient_index])
    canvas, demographics = Canvas(config.size), sample_demographics(patient_index, rng)
    burden, calibre, gain, haze = np.exp(rng.normal(0, [0.2, 0.08, 0.1, 0.2]))
    pigment = np.exp(rng.normal(0, [0.04, 0.08, 0.12]))
    rows: list[SheetRow] = []
    for eye in ("OD", "OS"):
        grade = sample_grade(patient_index, rng, len(DAVIS_GRADES))
        is_peripheral = grade > 1 and rng.random() < PERIPHERAL_FRACTION
        positions_by_grade = {
            lesion_grade: _sample_visible_positions(
                burden * mean_counts[grade], is_peripheral and lesion_grade == grade, rng
            )
            for lesion_grade, mean_counts in enumerate(DAVIS_LESION_COUNTS, 1)
        }
        lesions = Lesions(
            microaneurysms=canvas.create_layer(),
            haemorrhages=draw_blots(canvas, rng, positions_by_grade[1], *HAEMORRHAGE_SHAPE),
            non_perfusion=draw_blots(canvas, rng, positions_by_grade[2], (0.03, 0.05), 0.25),
            new_vessels=draw_new_vessels(canvas, rng, positions_by_grade[3]),
        )
        exudate_positions = _sample_visible_positions(10 * grade, False, rng)
        exudates = draw_blots(canvas, rng, exudate_positions, *EXUDATE_SHAPE)
        anatomy = generate_anatomy(canvas, calibre, rng)
        eye_cells: SheetRow = {**demographics, "Eye": eye, "Davis grade": DAVIS_GRADES[grade]}
        eye_cells |= _sample_prognosis_cells(grade, rng)
        mask_layer = (lesions.compute_mask() | (exudates > 0.3)).astype(np.uint8)
        for photographic_field, centre in FOUR_FIELD_CENTRES.items():
            view = CameraView(canvas, np.array(centre, float), rng.normal(0, 3), eye == "OS")
            reflectance = _render_reflectance(anatomy, lesions, exudates, pigment, view)
            image = _expose_colour_image(reflectance, gain, haze, rng)
            name = f"{demographics['Patient']}/{eye}_{photographic_field}.jpg"
            mask = view.crop_layer(mask_layer) > 0
            save_frame(image, image_directory / name, mask, mask_directory / name)
            visible_grades = [
                lesion_grade
                for lesion_grade, positions in positions_by_grade.items()
                if _is_visible(positions, centre).any()
            ]
            rows.append(
                {
                    "File": name,
                    **eye_cells,
                    "Field": photographic_field,
                    "peripheral": is_peripheral,
                    "Davis grade of field": DAVIS_GRADES[max(visible_grades, default=0)],
                }
            )
    return rows


def _sample_visible_positions(
    mean_count: float, is_peripheral: bool, rng: np.random.Generator
) -> np.ndarray:
    """Sample positions in any of the four fields, outside the central one if `is_peripheral`."""
    count = max(1, rng.poisson(mean_count)) if mean_count else 0
    positions = POSITION_SCALE * sample_positions(40 * count + 100, rng)
    photographic_field_masks = [
        _is_visible(positions, centre) for centre in FOUR_FIELD_CENTRES.values()
    ]
    is_valid = np.any(photographic_field_masks, axis=0) & (
        np.hypot(*positions.T) > 0.56 * is_peripheral
    )
    return np.asarray(positions[is_valid][:count])


def _is_visible(positions: np.ndarray, centre: tuple[float, float]) -> np.ndarray:
    return np.asarray(np.hypot(*(positions - centre).T) < VISIBLE_RADIUS)


def _sample_prognosis_cells(grade: int, rng: np.random.Generator) -> SheetRow:
    """Return an eye's prognosis, and each simulated grader's estimate of it."""
    prognosis = _sample_prognosis(grade, rng)
    cells: SheetRow = {"Prognosis": prognosis}
    for grader_number, accuracy in enumerate(GRADER_ACCURACIES, 1):
        estimate = prognosis if rng.random() < accuracy else _sample_prognosis(grade, rng)
        cells[f"Grader {grader_number}"] = estimate
    return cells


def _sample_prognosis(grade: int, rng: np.random.Generator) -> int:
    classes, probabilities = PROGNOSIS_PROBABILITIES[grade], PROGNOSIS_PROBABILITIES[grade].values()
    return int(rng.choice([*classes, 0], p=[*probabilities, 1 - sum(probabilities)]))
