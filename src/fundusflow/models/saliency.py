"""Maps of what a network responds to: Grad-CAM, and middle-layer activations.

With A a late feature map of the network and y the logit of the predicted class, the Grad-CAM map is
ReLU(Σ_k α_k A_k), where α_k is the mean of ∂y/∂A_k over positions.

ConvNeXt keeps each position's own gradient instead (the HiResCAM variant). At the final layer the
two are the same; at its third stage, the mean mislocates lesions after some trainings.
"""

import math

import numpy as np
import torch
from timm.layers import SelectAdaptivePool2d
from timm.models import ConvNeXt, SwinTransformer
from torch import nn

from fundusflow.core.cache import Cache
from fundusflow.imaging.image_set import ImageSet
from fundusflow.models.backbones import ImageNetwork, TimmModel
from fundusflow.models.devices import DeviceContext
from fundusflow.models.inference import record_middle_layer
from fundusflow.models.predictor import ImagePredictor

BATCH_SIZE = 16
GLOBAL_POOL_TYPES = (SelectAdaptivePool2d, nn.AdaptiveAvgPool2d)


class NoFeatureMapError(Exception):
    """The network has no grid of features that Grad-CAM can use."""


def grad_cam(
    network: ImageNetwork,
    pixels: np.ndarray,
    compute: DeviceContext,
    layer: str = "auto",
    classes: np.ndarray | None = None,
) -> np.ndarray:
    """Compute the Grad-CAM map of each image.

    Parameters
    ----------
    network
        A network from `load_model`.
    pixels
        8-bit images of shape (N, H, W, 3).
    compute
        The device, from `open_compute`.
    layer
        `auto` or `final`.
    classes
        The class index to explain for each image, such as a prediction that was calibrated or
        averaged over flips. By default it is the class with the largest logit.

    Returns
    -------
    numpy.ndarray
        One record per image: its `map`, at the feature map's resolution, and its class
        `probabilities`.
    """
    compute.move_module(network).eval()
    target_layer = _find_target_layer(network.model, layer)
    map_batches, probability_batches = [], []
    for start in range(0, len(pixels), BATCH_SIZE):
        batch = torch.tensor(pixels[start : start + BATCH_SIZE], device=compute.device)
        class_indices = None if classes is None else classes[start : start + BATCH_SIZE].tolist()
        logits, *tensors = _compute_feature_gradient(network, target_layer, batch, class_indices)
        features, gradient = (_reshape_to_grid(tensor, network) for tensor in tensors)
        if not isinstance(network.model, ConvNeXt):
            gradient = gradient.mean(dim=(1, 2), keepdim=True)
        map_batches.append((gradient * features).sum(dim=3).relu().cpu().numpy())
        probability_batches.append(logits.softmax(dim=1).cpu().numpy())
    maps, probabilities = np.concatenate(map_batches), np.concatenate(probability_batches)
    dtype = [("map", "f4", maps.shape[1:]), ("probabilities", "f4", probabilities.shape[1:])]
    return np.array(list(zip(maps, probabilities, strict=True)), dtype)


def compute_saliency(
    predictor: ImagePredictor,
    images: ImageSet,
    layer: str = "auto",
    class_indices: np.ndarray | None = None,
) -> np.ndarray:
    """Return `grad_cam` of a saved model on `images`. The result is cached."""
    metadata, device_context = predictor.metadata, predictor.device_context

    def compute_maps() -> np.ndarray:
        pixels = images.load_squares(metadata.backbone.size, metadata.backbone.margin)
        return grad_cam(predictor.network, pixels, device_context, layer, class_indices)

    if images.cache is None:
        return compute_maps()
    model_key = metadata.weights_sha256, metadata.backbone, metadata.normalisation
    cache = Cache(images.cache, compute_saliency, model_key, str(device_context), layer)
    classes_key = None if class_indices is None else class_indices.tolist()
    return cache.get_array([images.list_content_keys(), classes_key], compute_maps)


def compute_activation_maps(
    network: ImageNetwork, pixels: np.ndarray, device_context: DeviceContext
) -> np.ndarray:
    """Return (N, height, width) maps for 8-bit (N, H, W, 3) `pixels`.

    A value is the distance of the middle layer's response from its median over that image.
    """
    device_context.move_module(network).eval()
    maps = []
    with torch.no_grad(), record_middle_layer(network) as feature_maps:
        for image in torch.split(torch.tensor(pixels, device=device_context.device), 1):
            network(image)
            features = feature_maps.pop()[0]
            median = features.flatten(0, 1).median(dim=0).values
            maps.append((features - median).norm(dim=2).cpu().numpy())
    return np.stack(maps)


def _find_target_layer(model: TimmModel, layer: str) -> TimmModel:
    """Return the module whose input is the feature map to explain."""
    if layer == "auto" and isinstance(model, ConvNeXt | SwinTransformer):
        # In their last stage one kernel or window spans the image, and mixes positions.
        return (model.stages if isinstance(model, ConvNeXt) else model.layers)[-1]
    if hasattr(model, "num_prefix_tokens") and hasattr(model, "blocks"):  # a vision transformer
        # A class token last reads the patches in the final attention; after it they are unused.
        return model.blocks[-1].attn if model.global_pool == "token" else model.norm
    pools = [module for module in model.modules() if isinstance(module, GLOBAL_POOL_TYPES)]
    if not pools:
        raise NoFeatureMapError
    return pools[-1]


def _compute_feature_gradient(
    network: ImageNetwork, layer: nn.Module, batch: torch.Tensor, class_indices: list[int] | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return the logits, the input of `layer`, and the gradient of each class's logit there."""
    layer_inputs = []

    def record_input(_: nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        torch.set_grad_enabled(True)  # the layers before this one need no graph
        layer_inputs.append(inputs[0].detach().requires_grad_())
        return layer_inputs[-1], *inputs[1:]

    with layer.register_forward_pre_hook(record_input), torch.no_grad():
        logits = network(batch)
        if not layer_inputs:
            raise NoFeatureMapError
        class_logits = logits[range(len(batch)), class_indices or logits.argmax(dim=1)]
        # Images in a batch do not interact, so one backward pass serves them all.
        [gradient] = torch.autograd.grad(class_logits.sum(), layer_inputs[-1])
    return logits.detach(), layer_inputs[-1].detach(), gradient


def _reshape_to_grid(features: torch.Tensor, network: ImageNetwork) -> torch.Tensor:
    """Return `features` as (N, height, width, channels), without class and register tokens."""
    if features.ndim == 4:
        grid = features.movedim(1, -1) if network.is_channels_first else features
    else:
        patches = features[:, getattr(network.model, "num_prefix_tokens", 0) :]
        side = math.isqrt(patches.shape[1])
        if side**2 != patches.shape[1]:
            raise NoFeatureMapError
        grid = torch.unflatten(patches, 1, (side, side))
    if grid.shape[1] == 1:
        raise NoFeatureMapError
    return grid
