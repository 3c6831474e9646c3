"""The kinetics of fluorescein in the retina, and in four types of hyperfluorescent lesion."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from fundusflow.synthetic.camera import Canvas
from fundusflow.synthetic.retina import Anatomy, Lesions

# Values in the venous, recirculation and late phases. Brightness is relative to the capillary bed.
VESSEL_BRIGHTNESS = (1.5, 0.65, 0.12)
DISC_STAINING = (0.0, 0.45, 1.0)
EXPOSURE = (0.36, 0.34, 0.31)
FIRST_FRAME_SECONDS, LAST_FRAME_SECONDS = 22.0, 620.0

HYPERFLUORESCENCE_TYPES = ("none", "leakage", "staining", "pooling", "window defect")
# A lesion's late appearance has the same distribution for every type. Lengths are in field
# diameters.
RADIUS_RANGE = (0.045, 0.11)
BRIGHTNESS_RANGE = (0.6, 1.5)  # above the capillary bed's, which is 1
EDGE_WIDTH_RANGE = (0.0015, 0.008)
DIFFUSION_RANGE = (0.002, 0.012)  # what leakage adds to the edge width by the last frame
RATE_RANGE = (0.75, 1.33)
MAX_FOVEAL_DISTANCE = 0.26
MAX_LESION_COUNT = 3


@dataclass(frozen=True)
class DyeState:
    """The brightness of each structure at one time."""

    arteries: float
    veins: float
    disc_staining: float
    exposure: float
    lesion_contrast: float


@dataclass(frozen=True)
class Circulation:
    """The dye's time course in one exam. Times are in seconds since injection."""

    arrival_seconds: float
    phase_boundaries: tuple[float, float]
    is_stepwise: bool
    late_contrast_loss: float

    def compute_state(self, seconds: float) -> DyeState:
        """Return the state of the dye at `seconds`."""
        phase = self._compute_phase(seconds)
        vessel_brightness, disc_staining, exposure = (
            float(np.interp(phase, [0, 1, 2], phase_values))
            for phase_values in (VESSEL_BRIGHTNESS, DISC_STAINING, EXPOSURE)
        )
        decay = 1 - 0.1 * seconds / LAST_FRAME_SECONDS
        return DyeState(
            arteries=vessel_brightness * self._compute_fill_fraction(seconds, 0),
            veins=vessel_brightness * self._compute_fill_fraction(seconds, 4),
            disc_staining=disc_staining,
            exposure=exposure * decay * self._compute_fill_fraction(seconds, 1),
            lesion_contrast=1 - self.late_contrast_loss * max(0.0, phase - 1),
        )

    def _compute_phase(self, seconds: float) -> float:
        """Return 0, 1 or 2 if `is_stepwise`, or else a value from 0 to 2 linear in log time."""
        if self.is_stepwise:
            return float(np.searchsorted(self.phase_boundaries, seconds, side="right"))
        log_range = np.log([FIRST_FRAME_SECONDS, LAST_FRAME_SECONDS])
        return float(np.interp(np.log(seconds), log_range, [0, 2]))

    def _compute_fill_fraction(self, seconds: float, delay_seconds: float) -> float:
        return float(1 - np.exp(-max(0.0, seconds - self.arrival_seconds - delay_seconds) / 3))


def render_fluorescence(anatomy: Anatomy, lesions: Lesions, dye: DyeState) -> np.ndarray:
    """Return the retina's radiance. Only `dye.lesion_contrast` changes the lesions' contrast."""
    contrast = dye.lesion_contrast
    vessels = np.maximum(dye.arteries * anatomy.arteries, dye.veins * anatomy.veins)
    disc = dye.disc_staining * (0.35 * anatomy.disc + 0.6 * anatomy.disc_rim) - 0.15 * anatomy.disc
    attenuation = np.maximum(0.8 * lesions.haemorrhages, 0.55 * lesions.non_perfusion)
    emission = 1.7 * np.maximum(lesions.microaneurysms, lesions.new_vessels)
    background = anatomy.capillary_bed + disc + vessels
    return np.asarray(
        dye.exposure * (background * (1 - contrast * attenuation) + contrast * emission)
    )


@dataclass(frozen=True)
class HyperfluorescentLesion:
    """A lesion's late appearance, and the type that determines its time course."""

    lesion_type: str
    distances: np.ndarray  # from the centre, where 1 is the final outline
    inlet_distances: np.ndarray  # from where dye enters a cavity, where 1 is the far side
    radius: float
    brightness: float
    edge_width: float
    diffusion: float
    rate: float

    def render_layer(self, seconds_since_arrival: float) -> np.ndarray:
        """Return the radiance that the lesion adds, at a time after the dye reached the eye."""
        # Diffusion and uptake both scale with the square root of time, modified by `rate`.
        progress = (max(seconds_since_arrival, 0) / LAST_FRAME_SECONDS) ** (0.5 / self.rate)
        match self.lesion_type:
            case "leakage":  # a bright point that spreads and blurs
                edge_width = self.edge_width + self.diffusion * progress
                layer = self._render_outline(0.15 + 0.85 * progress, edge_width)
                intensity = min(1.0, 0.5 + progress)
            case "pooling":  # dye crosses a cavity and stops at its wall
                fill_fraction = expit((1.6 * progress - self.inlet_distances) / 0.08)
                layer = self._render_outline(1, self.edge_width) * fill_fraction
                intensity = min(1.0, 0.35 + progress)
            case "staining":  # tissue takes up dye without spreading it
                layer, intensity = self._render_outline(1, self.edge_width), progress
            case _:  # a window defect shows the choroid, so it appears at once and then fades
                layer = self._render_outline(1, self.edge_width)
                fill_fraction = 1 - np.exp(-max(seconds_since_arrival, 0) / 3)
                intensity = fill_fraction * max(0.5, 1.4 - 0.4 * progress)
        return np.asarray(np.float32(self.brightness * intensity) * layer)

    def _render_outline(self, extent: float, edge_width: float) -> np.ndarray:
        return np.asarray(expit((extent - self.distances) * (self.radius / edge_width)))


def generate_hyperfluorescent_lesions(
    canvas: Canvas, lesion_type: str, rng: np.random.Generator
) -> list[HyperfluorescentLesion]:
    """Generate one to three lesions around the fovea, or none for the type "none".

    The values that it samples from `rng` do not depend on `lesion_type`.
    """

    def sample_log_uniform(bounds: tuple[float, float]) -> float:
        return float(np.exp(rng.uniform(*np.log(bounds))))

    lesions, base_angle = [], rng.uniform(0, 2 * np.pi)
    for index in range(rng.integers(1, MAX_LESION_COUNT + 1)):
        foveal_distance = MAX_FOVEAL_DISTANCE * np.sqrt(rng.uniform(0.4 if index else 0, 1))
        angle = base_angle + 2 * np.pi * index / MAX_LESION_COUNT
        centre = foveal_distance * _compute_unit_vector(angle)
        radius = sample_log_uniform(RADIUS_RANGE)
        distortion = np.exp(0.12 * canvas.sample_noise(radius, rng))
        inlet = centre + radius * _compute_unit_vector(rng.uniform(0, 2 * np.pi))
        lesions.append(
            HyperfluorescentLesion(
                lesion_type,
                distances=canvas.compute_distances(centre) / radius * distortion,
                inlet_distances=canvas.compute_distances(inlet) / (2 * radius),
                radius=radius,
                brightness=sample_log_uniform(BRIGHTNESS_RANGE),
                edge_width=sample_log_uniform(EDGE_WIDTH_RANGE),
                diffusion=sample_log_uniform(DIFFUSION_RANGE),
                rate=sample_log_uniform(RATE_RANGE),
            )
        )
    return [] if lesion_type == "none" else lesions


def _compute_unit_vector(angle: float) -> np.ndarray:
    return np.array([np.cos(angle), np.sin(angle)])
