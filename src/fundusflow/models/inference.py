"""Forward passes without gradients: logits, embeddings and middle-layer activations.

Predictions are made in float32, so that they depend on neither the batch nor the machine.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from fundusflow.config.training import BackboneConfig
from fundusflow.core.cache import Cache, write_array
from fundusflow.core.files import hash_file
from fundusflow.imaging.image_set import ImageSet
from fundusflow.models.backbones import ImageNetwork, TrainableNetwork, build_network
from fundusflow.models.datasets import BatchSource, EmbeddingSource, ExamIndex, ImageSource
from fundusflow.models.devices import open_compute
from fundusflow.models.sequences import SequenceHead, SequenceNetwork

PIXELS_PER_BATCH = {"cpu": 2**19, "cuda": 2**22}  # on a CPU, small batches stay in its cache
IMAGES_PER_BATCH, IMAGES_PER_CHUNK, EXAMS_PER_BATCH = 32, 512, 256
FLIP_AXES = ([1], [2], [1, 2])
MAX_MIDDLE_LAYER_STRIDE = 8


class NetworkOutputs(NamedTuple):
    """A network's outputs, with one row per image."""

    logits: np.ndarray  # float64
    activations: np.ndarray  # the middle layer's mean over the image


def predict_batches(
    network: TrainableNetwork, source: BatchSource, indices: np.ndarray, batch_size: int
) -> np.ndarray:
    """Return the network's output for `indices` of `source`, computed in the source's precision.

    The result is float64, with one row per index.
    """
    network.eval()
    outputs = []
    with torch.no_grad():
        for batch in torch.split(torch.as_tensor(indices, device=source.index_device), batch_size):
            inputs = source.prepare_batch(network, source.gather_batch(batch), augment=False)
            with source.device_context.autocast():
                outputs.append(network.trainable_layers(inputs))
    return torch.cat(outputs).double().cpu().numpy()


def run_network(
    network: ImageNetwork,
    pixels: np.ndarray,
    device: str,
    mirror_views: bool = False,
    indices: np.ndarray | None = None,
) -> NetworkOutputs:
    """Run `network` on 8-bit (N, H, W, 3) `pixels`, or on those at `indices`.

    With `mirror_views`, the logits are the mean over each image and its three flips.
    """
    device_context = open_compute(device)
    device_context.move_module(network).eval()
    indices = np.arange(len(pixels)) if indices is None else indices
    batch_size = max(1, PIXELS_PER_BATCH[device] // pixels.shape[1] ** 2)
    logits, activations = [], []
    with torch.inference_mode():
        for start in range(0, len(indices), batch_size):
            batch = torch.from_numpy(pixels[indices[start : start + batch_size]])
            batch = batch.to(device_context.device)
            with record_middle_layer(network) as feature_maps:
                view_logits = [network(batch)]
            view_logits += [network(batch.flip(axes)) for axes in FLIP_AXES if mirror_views]
            logits.append(torch.stack(view_logits).double().mean(dim=0).cpu().numpy())
            activations.append(feature_maps[0].mean(dim=(1, 2)).cpu().numpy())
    if not logits:
        return NetworkOutputs(np.empty((0, 0)), np.empty((0, 0)))
    return NetworkOutputs(np.concatenate(logits), np.concatenate(activations))


def compute_activations(
    encoder: ImageNetwork | None, pixels: np.ndarray, device: str
) -> np.ndarray:
    """Return the mean middle-layer activations of each image. Without an encoder they are zero."""
    if encoder is None:
        return np.zeros((len(pixels), 1))
    return run_network(encoder, pixels, device).activations


@contextmanager
def record_middle_layer(network: ImageNetwork) -> Iterator[list[torch.Tensor]]:
    """Collect the (N, height, width, channels) output of the second stage in each forward pass.

    That layer describes colour and texture.
    """
    model = network.model
    layers = list(model.feature_info)
    fine_layers = [layer for layer in layers if layer["reduction"] <= MAX_MIDDLE_LAYER_STRIDE]
    # A vision transformer has one stride throughout.
    middle_layer = fine_layers[-1] if fine_layers else layers[len(layers) // 4]
    feature_maps: list[torch.Tensor] = []

    def record_output(_module: object, _inputs: object, output: torch.Tensor) -> None:
        if output.ndim == 3:
            side = math.isqrt(output.shape[1] - getattr(model, "num_prefix_tokens", 0))
            feature_maps.append(torch.unflatten(output[:, -(side**2) :], 1, (side, side)))
        else:
            feature_maps.append(output.movedim(1, -1) if network.is_channels_first else output)

    with model.get_submodule(middle_layer["module"]).register_forward_hook(record_output):
        yield feature_maps


def embed_images(
    images: ImageSet, backbone: BackboneConfig, checkpoint_path: Path, device: str
) -> np.ndarray:
    """Return the pretrained backbone's float32 embedding of each image. Each one is cached."""
    device_context = open_compute(device)

    def iterate_embeddings(image_set: ImageSet) -> Iterator[np.ndarray]:
        network = device_context.move_module(build_network(backbone, 0, checkpoint_path))
        for start in range(0, len(image_set), IMAGES_PER_CHUNK):
            chunk = image_set.with_table(image_set.table.iloc[start : start + IMAGES_PER_CHUNK])
            source = ImageSource(chunk.load_squares(backbone.size, backbone.margin), device_context)
            embeddings = predict_batches(network, source, np.arange(len(chunk)), IMAGES_PER_BATCH)
            yield from embeddings.astype(np.float32)

    if images.cache is None:
        return np.stack(list(iterate_embeddings(images)))
    settings = backbone.model, backbone.size, backbone.margin, hash_file(checkpoint_path)
    cache = Cache(
        images.cache, embed_images, settings, type(backbone).__name__, str(device_context)
    )
    paths = [cache.get_path(key, ".npy") for key in images.list_content_keys()]
    if missing_indices := [index for index, path in enumerate(paths) if not path.exists()]:
        missing_images = images.with_table(images.table.iloc[missing_indices])
        for index, vector in zip(missing_indices, iterate_embeddings(missing_images), strict=True):
            write_array(vector, paths[index])
    return np.stack([np.load(path) for path in paths])


def embed_pixels(
    encoder: ImageNetwork, pixels: np.ndarray, device: str, indices: np.ndarray
) -> np.ndarray:
    """Return the encoder's embedding of each image at `indices` of (N, H, W, 3) `pixels`."""
    device_context = open_compute(device)
    device_context.move_module(encoder)
    embeddings = []
    for chunk in np.array_split(indices, 1 + len(indices) // IMAGES_PER_CHUNK):
        source = ImageSource(pixels[chunk], device_context)
        embeddings.append(predict_batches(encoder, source, np.arange(len(chunk)), IMAGES_PER_BATCH))
    return np.concatenate(embeddings)


def predict_exam_logits(
    head: SequenceHead, frames: pd.DataFrame, embeddings: np.ndarray, device: str
) -> np.ndarray:
    """Return (exam_count, class_count) float64 logits, for exams in order of first appearance.

    `frames` has the `exam` and `seconds` of each row of `embeddings`.
    """
    device_context = open_compute(device)
    exams = ExamIndex.from_frames(frames, np.arange(len(frames)))
    network = device_context.move_module(SequenceNetwork(head))
    source = EmbeddingSource(embeddings, exams, device_context)
    return predict_batches(network, source, np.arange(len(exams.exam_ids)), EXAMS_PER_BATCH)
