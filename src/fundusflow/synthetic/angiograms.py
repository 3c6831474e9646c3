"""Simulate angiogram sequences: as image files with burned-in timers, or as embeddings."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from fundusflow.config.cohort import PhantomConfig
from fundusflow.synthetic.camera import (
    PHOTOGRAPHIC_FIELD_CENTRES,
    CameraView,
    Canvas,
    draw_timer,
    expose_image,
    save_frame,
)
from fundusflow.synthetic.fluorescein import (
    FIRST_FRAME_SECONDS,
    HYPERFLUORESCENCE_TYPES,
    LAST_FRAME_SECONDS,
    Circulation,
    HyperfluorescentLesion,
    generate_hyperfluorescent_lesions,
    render_fluorescence,
)
from fundusflow.synthetic.retina import (
    Lesions,
    SheetRow,
    generate_anatomy,
    generate_lesions,
    sample_demographics,
    sample_grade,
)

BOUNDARY_LOG_SD = 0.04  # of a patient's phase boundaries
FRAME_SKIP_PROBABILITY = 0.15  # in a hyperfluorescence exam
FOVEA_RADIUS = 0.05  # in field diameters

EMBEDDING_BOUNDARIES = (103.0, 518.0)  # in seconds
EMBEDDING_TIME_RANGE = (10.0, 900.0)
EMBEDDING_BOUNDARY_LOG_SD = 0.1  # of an exam's phase boundaries
EMBEDDING_EXAM_SD = 0.5  # of an exam's random effect; a frame's noise has SD 1


def simulate_angiograms(
    patient_index: int,
    config: PhantomConfig,
    seed: int,
    image_directory: Path,
    mask_directory: Path,
) -> list[SheetRow]:
    """Write the frames and lesion masks of a diabetic patient's eyes. Return one row per frame."""
    rng = np.random.default_rng([seed, patient_index])
    canvas = Canvas(config.size)
    burden, calibre, gain, haze = np.exp(rng.normal(0, [0.2, 0.08, 0.1, 0.2]))
    first_boundary, second_boundary = config.cuts * np.exp(rng.normal(0, BOUNDARY_LOG_SD, 2))
    circulation = Circulation(
        arrival_seconds=rng.uniform(8, 13),
        phase_boundaries=(first_boundary, second_boundary),
        is_stepwise=config.transition == "steps",
        late_contrast_loss=config.late_contrast_loss,
    )
    demographics = sample_demographics(patient_index, rng)
    rows: list[SheetRow] = []
    for eye in ("OD", "OS"):
        grade = sample_grade(patient_index, rng)
        anatomy = generate_anatomy(canvas, calibre, rng)
        lesions = generate_lesions(canvas, grade, burden, rng)
        mask_layer = lesions.compute_mask().astype(np.uint8) * 255
        for frame_number, seconds in enumerate(_sample_frame_times(config.frames, rng), 1):
            photographic_field = str(rng.choice(list(PHOTOGRAPHIC_FIELD_CENTRES)))
            centre = PHOTOGRAPHIC_FIELD_CENTRES[photographic_field] + rng.normal(0, 0.015, 2)
            view = CameraView(canvas, centre, rng.normal(0, 3), eye == "OS")
            dye = circulation.compute_state(seconds)
            radiance = view.crop_layer(render_fluorescence(anatomy, lesions, dye))
            pixels = expose_image(radiance, gain * np.exp(rng.normal(0, 0.04)), 0.0015 * haze, rng)
            name = f"{demographics['Patient']}/{eye}_{frame_number:03d}.jpg"
            image, mask = draw_timer(pixels, seconds), view.crop_layer(mask_layer) > 127
            save_frame(image, image_directory / name, mask, mask_directory / name)
            rows.append(
                {
                    "File": name,
                    **demographics,
                    "Eye": eye,
                    "Field": photographic_field,
                    "DR grade": grade,
                    "seconds": seconds,
                    "first_cut": first_boundary,
                    "second_cut": second_boundary,
                }
            )
    return rows


def _sample_frame_times(frame_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return irregular times in seconds, denser early, and independent of the disease."""
    quantiles = (np.arange(frame_count) + rng.random(frame_count)) / frame_count
    duration = LAST_FRAME_SECONDS - FIRST_FRAME_SECONDS
    return np.round(FIRST_FRAME_SECONDS + duration * quantiles**1.6, 2)


def _sample_incomplete_times(frame_count: int, rng: np.random.Generator) -> np.ndarray:
    """Skip random frames, never the last, so that exams differ in length and in phases."""
    is_acquired = np.r_[rng.random(frame_count - 1) >= FRAME_SKIP_PROBABILITY, True]
    return np.asarray(_sample_frame_times(frame_count, rng)[is_acquired])


def simulate_hyperfluorescence(
    patient_index: int,
    config: PhantomConfig,
    seed: int,
    image_directory: Path,
    mask_directory: Path,
) -> list[SheetRow]:
    """Write both eyes' frames and lesion masks, labelled by the type of hyperfluorescence.

    Returns one row per frame.
    """
    rng = np.random.default_rng([seed, patient_index])
    canvas, demographics = Canvas(config.size), sample_demographics(patient_index, rng)
    type_count = len(HYPERFLUORESCENCE_TYPES)
    rows: list[SheetRow] = []
    for eye_index, eye in enumerate(("OD", "OS")):
        # The types cycle, so that classes are balanced and fellow eyes occur in every pairing.
        type_index = (patient_index + eye_index * (patient_index // type_count)) % type_count
        lesion_type = HYPERFLUORESCENCE_TYPES[type_index]
        schedule_rng = np.random.default_rng([seed, patient_index, eye_index, 1])
        times = _sample_incomplete_times(config.frames, schedule_rng)
        lesions = generate_hyperfluorescent_lesions(canvas, lesion_type, rng)
        fovea_mask = canvas.compute_distances(np.zeros(2)) < FOVEA_RADIUS
        involves_fovea = any((lesion.distances[fovea_mask] < 1).any() for lesion in lesions)
        frames = render_sequence(canvas, lesions, times, eye == "OS", config, rng)
        for frame_index, (seconds, (pixels, mask)) in enumerate(zip(times, frames, strict=True)):
            name = f"{demographics['Patient']}/{eye}_{frame_index + 1:03d}.jpg"
            image = draw_timer(pixels, seconds)
            save_frame(image, image_directory / name, mask, mask_directory / name)
            rows.append(
                {
                    "File": name,
                    **demographics,
                    "Eye": eye,
                    "Hyperfluorescence": lesion_type,
                    "Fovea involved": "yes" if involves_fovea else "no",
                    "seconds": seconds,
                }
            )
    return rows


def render_sequence(
    canvas: Canvas,
    lesions: list[HyperfluorescentLesion],
    times: np.ndarray,
    is_left_eye: bool,
    config: PhantomConfig,
    rng: np.random.Generator,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the macula's 8-bit pixels and its lesion mask at each of `times`, in seconds."""
    calibre, gain, haze = np.exp(rng.normal(0, [0.08, 0.1, 0.2]))
    anatomy = generate_anatomy(canvas, calibre, rng)
    empty_lesions = Lesions(*[canvas.create_layer()] * 4)
    circulation = Circulation(
        arrival_seconds=rng.uniform(8, 13),
        phase_boundaries=(config.cuts[0], config.cuts[1]),
        is_stepwise=config.transition == "steps",
        late_contrast_loss=0,
    )
    for seconds in times:
        dye = circulation.compute_state(seconds)
        lesion_seconds = seconds if config.evolving else LAST_FRAME_SECONDS
        layers = [
            lesion.render_layer(lesion_seconds - circulation.arrival_seconds) for lesion in lesions
        ]
        emission = np.maximum.reduce([canvas.create_layer(), *layers])
        view = CameraView(canvas, rng.normal(0, 0.015, 2), rng.normal(0, 3), is_left_eye)
        background = render_fluorescence(anatomy, empty_lesions, dye)
        radiance = view.crop_layer(background + dye.exposure * emission)
        pixels = expose_image(radiance, gain * np.exp(rng.normal(0, 0.04)), 0.0015 * haze, rng)
        yield pixels, view.crop_layer(emission) > 0.15


def simulate_embeddings(
    exam_count: int = 300,
    frame_count: int = 20,
    dimension_count: int = 32,
    transition: Literal["steps", "smooth"] = "steps",
    mean_shift: float = 3.0,
    seed: int = 0,
) -> tuple[np.ndarray, pd.DataFrame]:
    """Simulate frame embeddings, with which to test the calibration of phases without images.

    Returns embeddings of shape (exam_count * frame_count, dimension_count), and a table of their
    `seconds` (log-uniform), `exam`, `patient` and `group`. The mean moves by `mean_shift` twice,
    in orthogonal directions: at EMBEDDING_BOUNDARIES, or along a smooth arc.
    """
    rng = np.random.default_rng(seed)
    exam_indices = np.repeat(np.arange(exam_count), frame_count)
    quantiles = rng.random(len(exam_indices))
    min_seconds, max_seconds = EMBEDDING_TIME_RANGE
    seconds = min_seconds * (max_seconds / min_seconds) ** quantiles
    if transition == "steps":
        jitter = np.exp(rng.normal(0, EMBEDDING_BOUNDARY_LOG_SD, (exam_count, 2)))
        boundaries = np.array(EMBEDDING_BOUNDARIES) * jitter
        progress = (seconds[:, None] >= boundaries[exam_indices]).astype(float)
    else:
        progress = np.column_stack([1 - (1 - quantiles) ** 2, quantiles**2])
    directions = np.linalg.qr(rng.normal(size=(dimension_count, 2)))[0].T
    embeddings = rng.standard_normal((len(exam_indices), dimension_count), np.float32)
    exam_effects = rng.normal(0, EMBEDDING_EXAM_SD, (exam_count, dimension_count))
    embeddings += mean_shift * progress @ directions + exam_effects[exam_indices]
    patient_indices = exam_indices // 2
    frames = pd.DataFrame(
        {
            "seconds": seconds,
            "exam": exam_indices,
            "patient": patient_indices,
            "group": patient_indices,
        }
    )
    return embeddings, frames
