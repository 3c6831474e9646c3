"""The batch sources of the training loop, and their augmentation.

Without augmentation the frozen stages give the same output every epoch, so it is computed once.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from fundusflow.core.files import preallocate_file, write_atomically
from fundusflow.models.backbones import ImageNetwork
from fundusflow.models.devices import DeviceContext
from fundusflow.models.sequences import SequenceBatch, SequenceNetwork


class BatchSource(Protocol):
    """Indexed examples. Each source has its own types of network and batch."""

    device_context: DeviceContext
    index_device: torch.device
    has_fixed_shapes: bool  # a batch is one tensor, whose shape follows from its length

    def gather_batch(self, indices: torch.Tensor) -> Any:
        """Return the examples at `indices`, which are on `index_device`, on the compute device."""

    def prepare_batch(self, network: Any, batch: Any, augment: bool) -> Any:
        """Return the input of `network.trainable_layers` for a gathered `batch`."""


class ImageSource:
    """Pixels, or the frozen stages' output. They stay on the GPU if they fit, or are streamed."""

    has_fixed_shapes = True

    def __init__(self, examples: torch.Tensor | np.ndarray, device_context: DeviceContext) -> None:
        self.device_context, self.examples = device_context, torch.as_tensor(examples)
        if device_context.fits_on_gpu(examples.nbytes):
            self.examples = self.examples.to(device_context.device)
        self.index_device = self.examples.device

    def gather_batch(self, indices: torch.Tensor) -> torch.Tensor:
        batch, device = self.examples.index_select(0, indices), self.device_context.device
        if batch.device.type == device.type:
            return batch
        return batch.pin_memory().to(device, non_blocking=True)

    def prepare_batch(
        self, network: ImageNetwork, batch: torch.Tensor, augment: bool
    ) -> torch.Tensor:
        if batch.dtype != torch.uint8:
            return batch.permute(0, 3, 1, 2) if network.is_channels_first else batch
        pixels = augment_images(batch) if augment else batch
        with torch.no_grad(), self.device_context.autocast():
            output: torch.Tensor = network.frozen_layers(pixels)
            # Round as for storage, so that a stored and a fresh output give the same prediction.
            return output.to(self.device_context.dtype) if network.has_frozen_stages else output


@dataclass(frozen=True)
class ExamIndex:
    """The frames of each exam, in order, as (exam_count, max_length) tensors."""

    exam_ids: pd.Index
    frame_indices: torch.Tensor  # padded with -1
    seconds: torch.Tensor

    @classmethod
    def from_frames(cls, frames: pd.DataFrame, source_indices: np.ndarray) -> ExamIndex:
        """Index `frames` (`exam`, `seconds`), which are at `source_indices` in a batch source."""
        rows, exam_ids = pd.factorize(frames["exam"])
        columns = frames.groupby("exam").cumcount().to_numpy()
        frame_indices = np.full((len(exam_ids), columns.max() + 1), -1)
        seconds = np.zeros(frame_indices.shape, np.float32)
        frame_indices[rows, columns] = source_indices
        seconds[rows, columns] = frames["seconds"]
        return cls(exam_ids, torch.from_numpy(frame_indices), torch.from_numpy(seconds))


class EmbeddingSource:
    """Exams as stored embeddings. Every batch has the same shape, so a GPU replays one graph."""

    has_fixed_shapes = True

    def __init__(
        self, embeddings: np.ndarray, exams: ExamIndex, device_context: DeviceContext
    ) -> None:
        device = device_context.device
        self.device_context, self.index_device = device_context, device
        self.embeddings = torch.tensor(embeddings, dtype=torch.float32, device=device)
        self.frame_indices, self.seconds = exams.frame_indices.to(device), exams.seconds.to(device)

    def gather_batch(self, indices: torch.Tensor) -> torch.Tensor:
        return indices

    def prepare_batch(
        self, network: SequenceNetwork, batch: torch.Tensor, augment: bool
    ) -> SequenceBatch:
        return SequenceBatch(self.embeddings, self.frame_indices[batch], self.seconds[batch])


class FrameSource:
    """Exams as frames. A batch packs its exams' frames end to end, without padding."""

    has_fixed_shapes = False
    index_device = torch.device("cpu")

    def __init__(self, images: ImageSource, exams: ExamIndex) -> None:
        self.images, self.exams, self.device_context = images, exams, images.device_context
        # cuDNN would search, or compile, again for each number of frames.
        torch.backends.cudnn.benchmark = False
        torch.backends.cuda.enable_cudnn_sdp(False)

    def gather_batch(self, indices: torch.Tensor) -> SequenceBatch:
        frame_indices = self.exams.frame_indices[indices]
        mask = frame_indices >= 0
        image_indices = frame_indices[mask].to(self.images.index_device, non_blocking=True)
        frames = self.images.gather_batch(image_indices)
        packed_indices = torch.where(mask, mask.flatten().cumsum(0).view_as(mask) - 1, -1)
        return SequenceBatch(frames, packed_indices, self.exams.seconds[indices])

    def prepare_batch(
        self, network: SequenceNetwork, batch: SequenceBatch, augment: bool
    ) -> SequenceBatch:
        assert network.encoder is not None
        frames, device = batch.frames, self.device_context.device
        if augment:  # one transform per exam, since the change between its frames is the signal
            exam_indices = (batch.frame_indices >= 0).nonzero()[:, 0].to(frames.device)
            frames = augment_images(frames, exam_indices).round().to(torch.uint8)
        frame_indices, seconds = (tensor.to(device, non_blocking=True) for tensor in batch[1:])
        inputs = self.images.prepare_batch(network.encoder, frames, augment=False)
        return SequenceBatch(inputs, frame_indices, seconds)


def build_frozen_source(
    network: ImageNetwork,
    pixels: np.ndarray,
    device_context: DeviceContext,
    batch_size: int,
    cache_path: Path,
) -> ImageSource:
    """Return a source of the frozen stages' output for `pixels`, channels last.

    Unless the output fits on the GPU, it is memory-mapped from `cache_path`, and reused from there.
    """
    source = ImageSource(pixels, device_context)

    def compute_features(indices: torch.Tensor) -> torch.Tensor:
        batch = source.gather_batch(indices.to(source.index_device))
        features = source.prepare_batch(network, batch, augment=False)
        return features.permute(0, 2, 3, 1) if network.is_channels_first else features

    batches = torch.split(torch.arange(len(pixels)), batch_size)
    sample = compute_features(batches[0][:1])
    shape, byte_count = (len(pixels), *sample.shape[1:]), sample.nbytes * len(pixels)

    def fill_tensor(features: torch.Tensor) -> torch.Tensor:
        for indices in batches:
            features[int(indices[0]) : int(indices[-1]) + 1] = compute_features(indices)
        return features

    def map_file(path: Path, writable: bool) -> torch.Tensor:
        features = torch.from_file(str(path), writable, math.prod(shape), dtype=sample.dtype)
        return features.view(shape)

    if device_context.fits_on_gpu(byte_count):
        return ImageSource(fill_tensor(sample.new_empty(shape)), device_context)
    if not cache_path.exists():
        with write_atomically(cache_path) as temporary_path, temporary_path.open("wb") as file:
            preallocate_file(file, byte_count)
            fill_tensor(map_file(temporary_path, writable=True))
    return ImageSource(map_file(cache_path, writable=False), device_context)


def augment_images(
    pixels: torch.Tensor, group_indices: torch.Tensor | slice = slice(None)
) -> torch.Tensor:
    """Flip, rotate, zoom (±10%), re-expose (±20%) and tint (±10%) each of (N, H, W, 3) `pixels`.

    Images with the same value in `group_indices`, which is below N, get the same transform.
    """
    images, device = pixels.permute(0, 3, 1, 2).float(), pixels.device
    flip, angle, zoom, gain = 2 * torch.rand(4, len(images), device=device)[:, group_indices] - 1
    angle, zoom, flip = angle * math.pi, 1 + 0.1 * zoom, torch.where(flip < 0, -1, 1)
    cos, sin, zero = zoom * angle.cos(), zoom * angle.sin(), torch.zeros_like(zoom)
    matrices = torch.stack([flip * cos, -sin, zero, flip * sin, cos, zero], 1).view(-1, 2, 3)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    warped_pixels = functional.grid_sample(images, grid, align_corners=False).permute(0, 2, 3, 1)
    tint = 0.9 + 0.2 * torch.rand(len(images), 1, 1, 3, device=device)[group_indices]
    is_grey = (pixels[..., 0] == pixels[..., 1]).flatten(1).all(1).view(-1, 1, 1, 1)
    tint = torch.where(is_grey, 1, tint)
    return torch.clamp(warped_pixels * tint * (1 + 0.2 * gain).view(-1, 1, 1, 1), 0, 255)


def enable_gradient_checkpointing(
    encoder: ImageNetwork, images: ImageSource, frame_count: int, max_bytes: float
) -> bool:
    """Recompute activations in the backward pass if `frame_count` frames' exceed `max_bytes`.

    That takes about a third longer, and gives the same gradients. Returns whether it is enabled.
    """
    frame_bytes = _count_saved_bytes(encoder, images, 2) - _count_saved_bytes(encoder, images, 1)
    is_supported = hasattr(encoder.model, "set_grad_checkpointing")
    if not is_supported or frame_bytes * frame_count <= max_bytes:
        return False
    try:
        encoder.model.set_grad_checkpointing(True)
    except AssertionError:  # how timm reports an architecture without support
        return False
    return True


def _count_saved_bytes(encoder: ImageNetwork, images: ImageSource, frame_count: int) -> int:
    """Return the bytes that a forward pass saves for the backward pass, weights included."""
    storages: dict[int, torch.UntypedStorage] = {}

    def record_storage(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    indices = torch.zeros(frame_count, dtype=torch.long, device=images.index_device)
    inputs = images.prepare_batch(encoder.eval(), images.gather_batch(indices), augment=False)
    hooks = torch.autograd.graph.saved_tensors_hooks(record_storage, torch.as_tensor)
    with hooks, images.device_context.autocast():
        encoder.trainable_layers(inputs)
    return sum(storage.nbytes() for storage in storages.values())
