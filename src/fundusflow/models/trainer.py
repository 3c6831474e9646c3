"""Train an arm's model of each fold, for images or for exams. Finished work is never repeated.

A trainer's class is the computation of its cache, so the key covers all code that it references:
the loading of pixels, the networks, the augmentation, the loss and the loop.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
import torch
from safetensors.torch import load_file

from fundusflow.config.labels import Label
from fundusflow.config.training import ArmConfig, SequenceConfig, TrainingConfig
from fundusflow.core.cache import Cache
from fundusflow.core.files import hash_file, read_json, write_json
from fundusflow.imaging.image_set import ImageSet
from fundusflow.models.acceleration import compile_blocks
from fundusflow.models.backbones import (
    ImageNetwork,
    build_encoder,
    build_network,
    count_frozen_stages,
)
from fundusflow.models.datasets import (
    BatchSource,
    EmbeddingSource,
    ExamIndex,
    FrameSource,
    ImageSource,
    build_frozen_source,
    enable_gradient_checkpointing,
)
from fundusflow.models.devices import open_compute, translate_memory_errors
from fundusflow.models.exams import select_model_frames
from fundusflow.models.inference import (
    compute_activations,
    embed_pixels,
    predict_batches,
    predict_exam_logits,
    run_network,
)
from fundusflow.models.metadata import OodStatistics, SequenceMetadata
from fundusflow.models.postprocessing import OOD_SAMPLE_SIZE, fit_ood_statistics
from fundusflow.models.sequences import SequenceHead, SequenceNetwork
from fundusflow.models.store import save_weights
from fundusflow.models.training import EpochRecord, Examples, fit_network
from fundusflow.phases.windows import PhaseWindows, serialize_windows

FITTING_SPLITS = ("train", "validation")


@dataclass(frozen=True)
class TrainingInputs:
    """What all the models of one training run share."""

    arm: ArmConfig
    label: Label
    seed: int
    assignments: pd.DataFrame  # the ASSIGNMENTS rows of the run's task
    images: ImageSet  # of every task, so that tasks share the frozen stages' output; with a cache
    checkpoint_path: Path | None  # the pretrained weights; None starts from random ones
    device: str
    embeddings: np.ndarray | None = None  # for exams: one row per row of `images`
    windows: PhaseWindows | None = None  # for exams


@dataclass(frozen=True)
class TrainingResult:
    """One trained model."""

    weights_path: Path  # in the cache
    history: list[EpochRecord]
    units: pd.DataFrame  # the model's assignments, with one row per image or per exam
    logits: np.ndarray  # uncalibrated, with one row per validation or test row of `units`
    ood_statistics: OodStatistics
    sequence: SequenceMetadata | None = None

    @property
    def unit(self) -> Literal["image", "exam"]:
        """What the model classifies."""
        return "exam" if self.sequence else "image"


class Trainer(ABC):
    """Trains the models of one run. The pixels are loaded once, and only on a cache miss."""

    def __init__(self, inputs: TrainingInputs, images: ImageSet) -> None:
        assert images.cache is not None
        self.inputs, self.images, self.cache_root = inputs, images, images.cache
        self.backbone, self.class_count = inputs.arm.backbone, len(inputs.label.classes)
        self.config = self._resolve_loss(inputs.arm.training)
        self.device_context = open_compute(inputs.device, self.config.precision)

    @abstractmethod
    def train_model(self, assignments: pd.DataFrame, title: str) -> TrainingResult:
        """Train on one model's `assignments`, or load the result. `title` starts each message."""

    def _resolve_loss(self, config: TrainingConfig) -> TrainingConfig:
        is_ordinal = self.inputs.label.is_severity_scale
        return config if is_ordinal else config.replace(loss="cross_entropy")

    @cached_property
    def _backbone_key(self) -> list[object]:
        path = self.inputs.checkpoint_path
        checkpoint_hash = hash_file(path) if path else None
        return [self.backbone.replace(weights=None), checkpoint_hash, str(self.device_context)]

    @cached_property
    def _pixels(self) -> np.ndarray:
        return self.images.load_squares(self.backbone.size, self.backbone.margin)

    @cached_property
    def _image_source(self) -> ImageSource:
        if self.config.augment or not count_frozen_stages(self.backbone):
            return ImageSource(self._pixels, self.device_context)
        # The features also depend on the code that loads the pixels and builds the network.
        versions = [
            Cache(self.cache_root, code).directory.name for code in (ImageSet, build_network)
        ]
        cache = Cache(self.cache_root, build_frozen_source, self._backbone_key, versions)
        path = cache.get_path(self.images.list_content_keys())
        return build_frozen_source(
            self._build_classifier(2),
            self._pixels,
            self.device_context,
            self.config.batch_size,
            path,
        )

    def _build_classifier(self, class_count: int) -> ImageNetwork:
        network = build_network(self.backbone, class_count, self.inputs.checkpoint_path)
        return self.device_context.move_module(network)

    def _find_indices(self, rows: pd.DataFrame) -> np.ndarray:
        return _find_image_indices(self.images, rows)

    def _list_content_keys(self, rows: pd.DataFrame) -> list[list[str]]:
        table = self.images.table.iloc[self._find_indices(rows)]
        return self.images.with_table(table).list_content_keys()


class ImageTrainer(Trainer):
    """Trains networks that classify single images."""

    def __init__(self, inputs: TrainingInputs) -> None:
        super().__init__(inputs, inputs.images)

    def train_model(self, assignments: pd.DataFrame, title: str) -> TrainingResult:
        indices, seed = self._find_indices(assignments), self.inputs.seed
        labels, splits = assignments["truth"].to_numpy(int), assignments["split"].to_numpy()
        cache = Cache(
            self.cache_root, ImageTrainer, self._backbone_key, self.config.replace(seeds=1)
        )
        content_keys = self._list_content_keys(assignments)
        entry = cache.get_path(
            [content_keys, labels.tolist(), splits.tolist(), self.class_count, seed]
        )
        weights_path, result_path = entry / "weights", entry / "result"
        if not result_path.exists():
            training_set, validation_set = (
                Examples(indices[splits == name], labels[splits == name]) for name in FITTING_SPLITS
            )
            with translate_memory_errors(title, self.config.batch_size):
                network, history = self._fit_model(training_set, validation_set, entry, title)
                statistics = self._fit_ood_statistics(network, training_set.indices)
                logits = self._predict_logits(network, indices[splits != "train"])
            save_weights(network, weights_path)
            result = {"history": history, "logits": logits.tolist(), "ood": statistics.to_json()}
            write_json(result, result_path)
            (entry / "checkpoint").unlink(missing_ok=True)
        return self._read_result(entry, assignments)

    def _fit_model(
        self, training_set: Examples, validation_set: Examples, entry: Path, title: str
    ) -> tuple[ImageNetwork, list[EpochRecord]]:
        config, seed = self.config, self.inputs.seed
        source = self._image_source  # before seeding, since it may build a network
        torch.manual_seed(seed)
        network = self._build_classifier(self.class_count)
        step_count = config.epochs * (len(training_set.indices) // config.batch_size)
        compilation = compile_blocks(network.trainable_layers, step_count, config.batch_size)
        with compilation if self.device_context.is_cuda else nullcontext():
            history = fit_network(
                network,
                source,
                training_set,
                validation_set,
                config,
                seed,
                entry / "checkpoint",
                title,
            )
        return network, history

    def _fit_ood_statistics(self, network: ImageNetwork, indices: np.ndarray) -> OodStatistics:
        pixels = self._pixels[indices[:: math.ceil(len(indices) / OOD_SAMPLE_SIZE)]]
        return fit_ood_statistics(pixels, compute_activations(network, pixels, self.inputs.device))

    def _predict_logits(self, network: ImageNetwork, indices: np.ndarray) -> np.ndarray:
        mirror_views = self.config.mirror_views
        if self.device_context.dtype == torch.float32 and not mirror_views and len(indices):
            # The source may hold the frozen stages' output, which then is not computed again.
            return predict_batches(network, self._image_source, indices, self.config.batch_size)
        return run_network(network, self._pixels, self.inputs.device, mirror_views, indices).logits

    def _read_result(self, entry: Path, assignments: pd.DataFrame) -> TrainingResult:
        result = read_json(entry / "result")
        logits, statistics = np.array(result["logits"]), OodStatistics.model_validate(result["ood"])
        return TrainingResult(entry / "weights", result["history"], assignments, logits, statistics)


class ExamTrainer(Trainer):
    """Trains a head on stored embeddings and, in a tuned architecture, the backbone with it."""

    def __init__(self, inputs: TrainingInputs, sequence: SequenceConfig) -> None:
        assert inputs.embeddings is not None and inputs.windows is not None
        self.inputs, self.sequence, self.windows = inputs, sequence, inputs.windows
        self.architecture = sequence.architecture
        image_ids = {
            image_id
            for _, assignments in inputs.assignments.groupby("fold")
            for frames in self._select_frames_by_phase(assignments).values()
            for image_id in frames["image_id"]
        }
        super().__init__(inputs, inputs.images.select_by_id(sorted(image_ids)))
        self.head_config = self._resolve_loss(sequence.head_training)
        has_backbone = self.architecture.backbone != "none"
        self.feature_count = inputs.embeddings.shape[1] if has_backbone else 0
        indices = _find_image_indices(inputs.images, self.images.table)
        self.embeddings = inputs.embeddings[indices][:, : self.feature_count]

    def train_model(self, assignments: pd.DataFrame, title: str) -> TrainingResult:
        frames_by_phase = self._select_frames_by_phase(assignments)
        with translate_memory_errors(title, self.config.batch_size):
            results = {
                phase: self._train_on_frames(frames, title)
                for phase, frames in frames_by_phase.items()
            }
        # The validation loss selects the phase, never the test exams.
        phase = min(results, key=lambda name: _get_selected_loss(results[name][1]))
        weights_path, history, logits = results[phase]
        sequence = SequenceMetadata(
            frames=self.sequence.frames,
            windows=serialize_windows(self.windows.get_windows(assignments["fold"].iloc[0])),
            phase=phase,
            feature_count=self.feature_count,
            head=self.sequence.head,
        )
        exams = frames_by_phase[phase].drop_duplicates("exam")
        statistics = self._fit_ood_statistics(assignments, weights_path)
        return TrainingResult(weights_path, history, exams, logits, statistics, sequence)

    def _select_frames_by_phase(self, assignments: pd.DataFrame) -> dict[str, pd.DataFrame]:
        """Return the model's frames under "", or a single-phase model's under each phase."""
        windows = self.windows.get_windows(assignments["fold"].iloc[0])
        phases = list(windows) if self.architecture.frames == "phase" else [""]
        return {
            phase: select_model_frames(
                assignments, self.architecture, self.inputs.seed, windows.get(phase)
            )
            for phase in phases
        }

    def _train_on_frames(
        self, frames: pd.DataFrame, title: str
    ) -> tuple[Path, list[EpochRecord], np.ndarray]:
        """Return the weights, the history, and the logits of the validation and test exams.

        Test exams are not in the key of the weights, so a change among them retrains nothing.
        """
        fitting_frames = frames[frames["split"].isin(FITTING_SPLITS)]
        scored_frames = frames[frames["split"] != "train"]
        targets = fitting_frames[["split", "truth"]].to_numpy().tolist()
        frames_key, seed = self._build_frames_key(fitting_frames), self.inputs.seed
        entry = self._cache.get_path([frames_key, targets, self.class_count, seed])
        weights_path, history_path = entry / "weights", entry / "history"

        def compute_logits() -> object:
            torch.manual_seed(seed)
            network = self._build_network()
            if history_path.exists():
                network.model.load_state_dict(load_file(weights_path))
            else:
                history = self._fit_model(network, fitting_frames, entry, title)
                save_weights(network, weights_path)
                write_json(history, history_path)
                for checkpoint_path in entry.glob("*checkpoint"):
                    checkpoint_path.unlink()
            indices, device = self._find_indices(scored_frames), self.inputs.device
            embeddings = self.embeddings[indices]
            if network.encoder is not None:
                embeddings = embed_pixels(network.encoder, self._pixels, device, indices)
            return predict_exam_logits(network.head, scored_frames, embeddings, device).tolist()

        logits_key = [entry.name, self._build_frames_key(scored_frames)]
        logits = np.array(self._cache.get_json(logits_key, compute_logits))
        return weights_path, read_json(history_path), logits

    def _fit_model(
        self, network: SequenceNetwork, frames: pd.DataFrame, entry: Path, title: str
    ) -> list[EpochRecord]:
        exams = frames.drop_duplicates("exam")
        splits, labels = exams["split"].to_numpy(), exams["truth"].to_numpy(int)
        training_set, validation_set = (
            Examples(np.flatnonzero(splits == name), labels[splits == name])
            for name in FITTING_SPLITS
        )
        exam_index = ExamIndex.from_frames(frames, self._find_indices(frames))

        def fit_stage(stage: SequenceNetwork, file_name: str, title: str) -> list[EpochRecord]:
            source: BatchSource
            if stage.encoder is None:
                float32_context, config = open_compute(self.inputs.device), self.head_config
                source = EmbeddingSource(self.embeddings, exam_index, float32_context)
            else:
                source, config = FrameSource(self._image_source, exam_index), self.config
            seed, path = self.inputs.seed, entry / file_name
            return fit_network(
                stage, source, training_set, validation_set, config, seed, path, title
            )

        training_indices = self._find_indices(frames[frames["split"] == "train"])
        network.head.fit_standardisation(torch.from_numpy(self.embeddings[training_indices]))
        if network.encoder is not None:
            if self.sequence.warm_start:
                fit_stage(SequenceNetwork(network.head), "head-checkpoint", f"{title}, head alone")
            max_frames = int(frames.groupby("exam").size().nlargest(self.config.batch_size).sum())
            max_bytes = self.device_context.get_activation_budget()
            enable_gradient_checkpointing(
                network.encoder, self._image_source, max_frames, max_bytes
            )
        return fit_stage(network, "checkpoint", title)

    def _fit_ood_statistics(self, assignments: pd.DataFrame, weights_path: Path) -> OodStatistics:
        """Sample all of the fold's training frames, since `predict` checks before it selects."""
        # IDs are hashes, so the sample spans the phases.
        image_ids = sorted(assignments["image_id"][assignments["split"] == "train"])
        sample = self.inputs.images.select_by_id(image_ids[:OOD_SAMPLE_SIZE])
        backbone_use, device = self.architecture.backbone, self.inputs.device

        def compute_statistics() -> OodStatistics:
            encoder = None
            if backbone_use == "frozen":
                encoder = build_encoder(self.backbone, self.inputs.checkpoint_path)
            elif backbone_use == "tuned":
                network = self._build_network()
                network.model.load_state_dict(load_file(weights_path))
                encoder = network.encoder
            pixels = sample.load_squares(self.backbone.size, self.backbone.margin)
            return fit_ood_statistics(pixels, compute_activations(encoder, pixels, device))

        # Frozen arms and their seeds share the entry.
        tuned_hash = hash_file(weights_path) if backbone_use == "tuned" else None
        cache = Cache(self.cache_root, ExamTrainer, self._backbone_key, backbone_use)
        key = [tuned_hash, sample.list_content_keys()]
        return cache.get_record(key, OodStatistics, compute_statistics)

    def _build_network(self) -> SequenceNetwork:
        head = SequenceHead(
            self.architecture, self.feature_count, self.class_count, self.sequence.head
        )
        is_tuned = self.architecture.backbone == "tuned"
        encoder = build_encoder(self.backbone, self.inputs.checkpoint_path) if is_tuned else None
        return self.device_context.move_module(SequenceNetwork(head, encoder))

    @cached_property
    def _cache(self) -> Cache:
        settings: list[object] = [self.architecture, self.sequence.head, self.head_config]
        if self.architecture.backbone == "tuned":
            settings += [self._backbone_key, self.config.replace(seeds=1), self.sequence.warm_start]
        return Cache(self.cache_root, ExamTrainer, settings, self.inputs.device)

    def _build_frames_key(self, frames: pd.DataFrame) -> list[object]:
        embeddings = self.embeddings[self._find_indices(frames)]
        return [
            self._list_content_keys(frames),
            pd.factorize(frames["exam"])[0].tolist(),
            frames["seconds"].tolist() if self.architecture.uses_times else None,
            hashlib.sha256(embeddings.tobytes()).hexdigest(),
        ]


def create_trainer(inputs: TrainingInputs) -> Trainer:
    """Return the trainer for `inputs.arm`."""
    sequence = inputs.arm.sequence
    return ExamTrainer(inputs, sequence) if sequence else ImageTrainer(inputs)


def _find_image_indices(images: ImageSet, rows: pd.DataFrame) -> np.ndarray:
    """Return the position in `images` of each `image_id` of `rows`."""
    indices: np.ndarray = pd.Index(images.table["image_id"]).get_indexer(rows["image_id"])
    return indices


def _get_selected_loss(history: list[EpochRecord]) -> float:
    record = next(record for record in history if record["kept"])
    return record.get("validation_loss", record["train_loss"])
