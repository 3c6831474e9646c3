"""A saved model applied to new images, whether it classifies single images or whole exams."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from fundusflow.config.training import SEQUENCE_ARCHITECTURES
from fundusflow.core.cache import Cache
from fundusflow.core.errors import UserError
from fundusflow.core.files import hash_file
from fundusflow.imaging.image_set import ImageSet
from fundusflow.models.backbones import ImageNetwork, build_encoder
from fundusflow.models.devices import open_compute
from fundusflow.models.exams import select_frames, select_model_frames
from fundusflow.models.inference import (
    compute_activations,
    embed_images,
    embed_pixels,
    predict_exam_logits,
    run_network,
)
from fundusflow.models.metadata import (
    METADATA_FILE,
    WEIGHTS_FILE,
    ModelMetadata,
    read_model_metadata,
)
from fundusflow.models.postprocessing import calibrate_logits, detect_out_of_distribution
from fundusflow.models.sequences import SequenceHead, SequenceNetwork
from fundusflow.models.store import (
    find_pretrained_weights,
    load_image_network,
    load_weights,
    remove_weights_tag,
)
from fundusflow.phases.windows import map_times_to_phases, resolve_windows

OOD_CHUNK_SIZE = 256
NO_FRAME_IN_PHASES = "no frame in the model's phases"


class CheckedLogits(NamedTuple):
    """Predictions after out-of-distribution detection, with one row per image."""

    logits: np.ndarray  # (image_count, class_count); NaN for a rejected image
    rejections: np.ndarray  # the reason why an image has no logits, or ""


class Predictor(Protocol):
    """A saved model. For a model of exams, an ImageSet also has `exam` and `seconds` columns."""

    directory: Path
    metadata: ModelMetadata

    def predict_logits(self, images: ImageSet) -> pd.DataFrame:
        """Return calibrated float64 logits, with one column per class. They are cached.

        The index is the `image_id` or, for a model of exams, each `exam` that has a timed frame.
        """

    def detect_out_of_distribution(self, images: ImageSet) -> np.ndarray:
        """Return, for each image, the reason why the model must not grade it, or ""."""

    def predict_in_distribution(self, images: ImageSet) -> CheckedLogits:
        """Reject the out-of-distribution images, and predict from the others.

        Each accepted frame of an exam gets that exam's logits.
        """


class ImagePredictor:
    """The Predictor of a model that classifies single images."""

    def __init__(self, directory: Path, metadata: ModelMetadata, device: str) -> None:
        self.directory, self.metadata, self.device = directory, metadata, device
        self.device_context = open_compute(device)

    @cached_property
    def network(self) -> ImageNetwork:
        """The saved network. It is loaded on first use, which a cache hit avoids."""
        return load_image_network(self.directory, self.metadata)

    def predict_logits(self, images: ImageSet) -> pd.DataFrame:
        key = images.list_content_keys()
        logits = _get_cached_logits(self, images, key, lambda: self._run_network(images)[0])
        return pd.DataFrame(logits, pd.Index(images.table["image_id"]), self.metadata.classes)

    def detect_out_of_distribution(self, images: ImageSet) -> np.ndarray:
        return self._run_network(images)[1]

    def predict_in_distribution(self, images: ImageSet) -> CheckedLogits:
        logits, rejections = self._run_network(images)
        return CheckedLogits(np.where((rejections == "")[:, None], logits, np.nan), rejections)

    def _run_network(self, images: ImageSet) -> tuple[np.ndarray, np.ndarray]:
        """Return every image's logits and rejection reason, from one forward pass."""
        metadata, backbone = self.metadata, self.metadata.backbone
        logits, rejections = [np.empty((0, len(metadata.classes)))], [np.empty(0, str)]
        for pixels in filter(len, images.iterate_squares(backbone.size, backbone.margin)):
            outputs = run_network(self.network, pixels, self.device, metadata.mirror_views)
            logits.append(calibrate_logits(outputs.logits, metadata))
            rejections.append(
                detect_out_of_distribution(pixels, outputs.activations, metadata.ood_statistics)
            )
        return np.concatenate(logits), np.concatenate(rejections)


class ExamPredictor:
    """The Predictor of a model that classifies whole exams.

    `pretrained_path` is the backbone's weights if the model holds only a head, and else None.
    """

    def __init__(
        self, directory: Path, metadata: ModelMetadata, device: str, pretrained_path: Path | None
    ) -> None:
        assert metadata.sequence is not None
        self.directory, self.metadata, self.device = directory, metadata, device
        self.sequence, self.pretrained_path = metadata.sequence, pretrained_path
        self.architecture = SEQUENCE_ARCHITECTURES[metadata.arm]

    @cached_property
    def network(self) -> SequenceNetwork:
        """The saved network. It has no encoder if it uses none, or holds only a head."""
        metadata, sequence, encoder = self.metadata, self.sequence, None
        class_count = len(metadata.classes)
        head = SequenceHead(self.architecture, sequence.feature_count, class_count, sequence.head)
        if self.architecture.backbone != "none" and not self.pretrained_path:
            backbone = remove_weights_tag(metadata.saved_backbone)
            encoder = build_encoder(backbone, normalisation=metadata.normalisation)
        network = SequenceNetwork(head, encoder)
        load_weights(network, self.directory, metadata)
        return network

    @cached_property
    def encoder(self) -> ImageNetwork | None:
        """The backbone, whether saved or pretrained."""
        if self.pretrained_path:
            return build_encoder(self.metadata.saved_backbone, self.pretrained_path)
        return self.network.encoder

    def select_frames(self, images: ImageSet) -> ImageSet:
        """Return the timed frames that the model would have received in its study, in its order."""
        frames = images.table[images.table["seconds"].notna()]
        if frames.empty:
            return images.with_table(frames)
        windows = resolve_windows(self.sequence.windows)
        frames = frames.assign(phase=map_times_to_phases(frames["seconds"].to_numpy(), windows))
        frames = select_frames(frames, self.sequence.frames, len(windows))
        seed, window = self.metadata.seed, windows.get(self.sequence.phase)
        return images.with_table(select_model_frames(frames, self.architecture, seed, window))

    def predict_logits(self, images: ImageSet) -> pd.DataFrame:
        frames = self.select_frames(images)
        table, logits = frames.table, np.empty((0, len(self.metadata.classes)))

        def compute_logits() -> np.ndarray:
            embeddings = self._embed_frames(frames)
            return predict_exam_logits(self.network.head, table, embeddings, self.device)

        if len(frames):
            key = [frames.list_content_keys(), table[["exam", "seconds"]].to_numpy().tolist()]
            logits = _get_cached_logits(self, images, key, compute_logits)
        exam_ids = pd.Index(table["exam"].unique(), name="exam")
        return pd.DataFrame(logits, exam_ids, self.metadata.classes)

    def detect_out_of_distribution(self, images: ImageSet) -> np.ndarray:
        backbone, statistics = self.metadata.backbone, self.metadata.ood_statistics
        rejections = [np.empty(0, str)]
        for start in range(0, len(images), OOD_CHUNK_SIZE):
            chunk = images.with_table(images.table.iloc[start : start + OOD_CHUNK_SIZE])
            pixels = chunk.load_squares(backbone.size, backbone.margin)
            activations = compute_activations(self.encoder, pixels, self.device)
            rejections.append(detect_out_of_distribution(pixels, activations, statistics))
        return np.concatenate(rejections)

    def predict_in_distribution(self, images: ImageSet) -> CheckedLogits:
        rejections, exam_ids = self.detect_out_of_distribution(images), images.table["exam"]
        exam_logits = self.predict_logits(images.with_table(images.table[rejections == ""]))
        lacks_logits = (rejections == "") & ~exam_ids.isin(exam_logits.index).to_numpy()
        rejections = np.where(lacks_logits, NO_FRAME_IN_PHASES, rejections)
        logits = exam_logits.reindex(exam_ids).to_numpy()
        return CheckedLogits(np.where((rejections == "")[:, None], logits, np.nan), rejections)

    def compute_frame_influence(self, frames: ImageSet, class_index: int) -> np.ndarray:
        """Return the fall in the log-odds of `class_index` when each frame of one exam is omitted.

        `frames` are the model's input, in its order. With under two frames the result is NaN.
        """
        frame_count = len(frames)
        if frame_count < 2:
            return np.full(frame_count, np.nan)
        # Variant 0 is the whole exam, and variant n lacks the nth frame.
        variants, indices = np.nonzero(1 - np.eye(frame_count + 1, frame_count, k=-1))
        variant_frames = frames.table.iloc[indices].assign(exam=variants)
        embeddings = self._embed_frames(frames)[indices]
        logits = predict_exam_logits(self.network.head, variant_frames, embeddings, self.device)
        other_logits = np.delete(logits, class_index, axis=1)
        log_odds = logits[:, class_index] - logsumexp(other_logits, axis=1)
        return np.asarray(log_odds[0] - log_odds[1:])

    def _embed_frames(self, frames: ImageSet) -> np.ndarray:
        backbone = self.metadata.saved_backbone
        if self.pretrained_path:
            return embed_images(frames, backbone, self.pretrained_path, self.device)
        if self.encoder is None:
            return np.zeros((len(frames), 0))
        return np.concatenate(
            [
                embed_pixels(self.encoder, pixels, self.device, np.arange(len(pixels)))
                for pixels in frames.iterate_squares(backbone.size, backbone.margin)
            ]
        )


def load_predictor(
    directory: Path, device: str = "cpu", pretrained_path: Path | None = None
) -> Predictor:
    """Load the saved model in `directory`.

    A model that holds only a head takes its backbone from `pretrained_path`, or else from the
    download. Any other model ignores `pretrained_path`.
    """
    metadata = read_model_metadata(directory)
    if metadata.sequence is None:
        return ImagePredictor(directory, metadata, device)
    pretrained_path = find_pretrained_weights(directory, pretrained_path)
    return ExamPredictor(directory, metadata, device, pretrained_path)


def load_image_predictor(directory: Path, device: str = "cpu") -> ImagePredictor:
    """Load a saved model, which must classify single images."""
    predictor = load_predictor(directory, device)
    if not isinstance(predictor, ImagePredictor):
        raise UserError(f"{directory} classifies whole exams, not single images.")
    return predictor


def load_exam_predictor(
    directory: Path, device: str = "cpu", pretrained_path: Path | None = None
) -> ExamPredictor:
    """Load a saved model, which must classify whole exams."""
    predictor = load_predictor(directory, device, pretrained_path)
    if not isinstance(predictor, ExamPredictor):
        raise UserError(f"{directory} classifies single images, not whole exams.")
    return predictor


def _get_cached_logits(
    predictor: ImagePredictor | ExamPredictor,
    images: ImageSet,
    key: object,
    compute_logits: Callable[[], np.ndarray],
) -> np.ndarray:
    if images.cache is None:
        return compute_logits()
    # The metadata includes the hash of any pretrained weights.
    hashes = [hash_file(predictor.directory / name) for name in (METADATA_FILE, WEIGHTS_FILE)]
    cache = Cache(images.cache, type(predictor), hashes, predictor.device)
    return cache.get_array(key, compute_logits)
