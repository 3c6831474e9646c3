"""Which of an exam's frames a model receives, and in what order.

Tables of frames have one row per frame, with `exam`, `image_id`, `seconds` and `phase`. The frames
selected for an exam depend on that exam alone. This module does not import torch.
"""

import numpy as np
import pandas as pd

from fundusflow.config.training import FrameSelectionConfig, SequenceArchitecture
from fundusflow.core.files import hash_values


def select_frames(
    frames: pd.DataFrame, config: FrameSelectionConfig, phase_count: int
) -> pd.DataFrame:
    """Select up to `config.count` frames per exam, in time order.

    No frame is repeated, and no exam is dropped. `per_phase` omits the frames between phases,
    unless the exam has no others.
    """
    frames = frames.sort_values(["exam", "seconds", "image_id"], ignore_index=True)
    if config.selection == "last":
        return frames.groupby("exam").tail(config.count).reset_index(drop=True)
    keys, frame_count = ["exam"], config.count
    if config.selection == "per_phase":
        has_phase = frames["phase"] != ""
        frames = frames[has_phase | ~has_phase.groupby(frames["exam"]).transform("any")]
        keys, frame_count = ["exam", "phase"], max(1, config.count // phase_count)
    groups = frames.groupby(keys).indices.values()
    indices = np.concatenate([_sample_evenly(group, frame_count) for group in groups])
    return frames.iloc[np.sort(indices)].reset_index(drop=True)


def select_model_frames(
    frames: pd.DataFrame,
    architecture: SequenceArchitecture,
    seed: int,
    window: tuple[float, float] | None = None,
) -> pd.DataFrame:
    """Return the rows of `select_frames` that `architecture` receives, in its order.

    A single-phase architecture needs its phase's `window`, in seconds.
    """
    if architecture.frames == "last":
        return frames.groupby("exam").tail(1)
    if architecture.frames == "shuffled":
        sort_keys = [hash_values(image_id, seed) for image_id in frames["image_id"]]
        frames = frames.assign(sort_key=sort_keys).sort_values(["exam", "sort_key"])
        return frames.drop(columns="sort_key")
    if architecture.frames == "phase":
        assert window is not None
        # The middle frame within the window or, in an exam that has none there, the nearest.
        start, end, seconds = *window, frames["seconds"]
        distances = np.maximum(start - seconds, seconds - end)
        distances = distances.mask(seconds.between(start, end, "left"), -1)
        candidates = frames[distances == distances.groupby(frames["exam"]).transform("min")]
        exams = candidates.groupby("exam")["exam"]
        return candidates[exams.cumcount() == exams.transform("size") // 2]
    return frames


def _sample_evenly(indices: np.ndarray, count: int) -> np.ndarray:
    """Return up to `count` evenly spaced `indices`, from the last to the first."""
    positions = np.linspace(len(indices) - 1, 0, min(count, len(indices)))
    return np.asarray(indices[positions.round().astype(int)])
