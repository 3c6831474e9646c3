"""Grad-CAM."""

import numpy as np
import pytest
import timm
import torch
from torch import nn

from fundusflow.models.backbones import GoogLeNet, ImageNetwork
from fundusflow.models.devices import open_compute
from fundusflow.models.saliency import NoFeatureMapError, grad_cam

CPU = open_compute("cpu")
SWIN = {"img_size": 64, "embed_dim": 12, "depths": (1, 1, 1, 1), "window_size": 2}
VIT = {"img_size": 64, "embed_dim": 24, "depth": 2, "patch_size": 16}
VIT |= {"num_heads": 2, "reg_tokens": 4}


def build_random_network(name, frozen_stages=0, **options):
    torch.manual_seed(0)
    if name == "googlenet":
        model = GoogLeNet(3)
    else:
        model = timm.create_model(name, num_classes=3, **options)
    return ImageNetwork(model, frozen_stages)


def generate_noise(count, size=64):
    return np.random.default_rng(0).integers(0, 256, (count, size, size, 3), np.uint8)


def compute_reference_map(network, layer, image, convert_to_grid, average_gradient):
    """Compute one image's map with a backward pass through the whole network."""
    outputs = []
    with layer.register_forward_hook(lambda _, inputs, output: outputs.append(output)):
        logits = network.requires_grad_()(torch.tensor(image[None]))[0]
    outputs[-1].retain_grad()
    logits[logits.argmax()].backward()
    features, gradient = (
        convert_to_grid(tensor[0]).detach().numpy() for tensor in (outputs[-1], outputs[-1].grad)
    )
    weighted_features = (
        features @ gradient.mean(axis=(0, 1)) if average_gradient else np.vecdot(features, gradient)
    )
    return np.maximum(weighted_features, 0), logits.softmax(0).detach()


def move_channels_last(features):
    return features.permute(1, 2, 0)


def convert_patch_tokens(tokens):
    return tokens[-16:].reshape(4, 4, -1)


@pytest.mark.parametrize(
    ("name", "options", "layer_setting", "layer", "convert_to_grid"),
    [
        ("test_convnext", {"frozen_stages": 2}, "auto", "stages.2", move_channels_last),
        ("test_convnext", {"frozen_stages": 4}, "auto", "stages.2", move_channels_last),
        ("test_convnext", {}, "final", "stages.3", move_channels_last),
        ("swin_tiny_patch4_window7_224", SWIN, "auto", "layers.2", torch.clone),
        ("swin_tiny_patch4_window7_224", SWIN | {"frozen_stages": 3}, "final", "norm", torch.clone),
        ("test_resnet", {"frozen_stages": 2}, "auto", "layer4", move_channels_last),
        ("test_efficientnet", {}, "auto", "bn2", move_channels_last),
        ("googlenet", {}, "auto", "features", move_channels_last),
        ("vit_tiny_patch16_224", VIT, "auto", "blocks.1.norm1", convert_patch_tokens),
        (
            "vit_tiny_patch16_224",
            VIT | {"global_pool": "avg"},
            "auto",
            "blocks.1",
            convert_patch_tokens,
        ),
    ],
)
def test_maps_match_reference_implementation(name, options, layer_setting, layer, convert_to_grid):
    network, pixels = build_random_network(name, **options), generate_noise(3)
    results = grad_cam(network, pixels, CPU, layer_setting)
    assert results["map"].any()
    for image, result in zip(pixels, results, strict=True):
        module = network.model.get_submodule(layer)
        average_gradient = layer != "stages.2"
        expected, probabilities = compute_reference_map(
            network, module, image, convert_to_grid, average_gradient
        )
        np.testing.assert_allclose(result["map"], expected, atol=1e-3 * results["map"].max())
        np.testing.assert_allclose(result["probabilities"], probabilities, atol=1e-5)


def test_map_peaks_at_class_evidence(device_context):
    model = nn.Sequential(
        nn.AvgPool2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2, False)
    )
    model[-1].weight.data = torch.tensor([[1.0, 0, 0], [0, 1, 0]])  # red against green
    model.pretrained_cfg = {"mean": (0,) * 3, "std": (1,) * 3}
    pixels = np.zeros((20, 64, 64, 3), np.uint8)
    pixels[:, 8:16, 40:48, 0], pixels[:, 48:56, 16:24, 1] = 100, 50
    pixels[17, 48:56, 16:24, 1] = 200
    maps = grad_cam(ImageNetwork(model, 0), pixels, device_context)["map"]
    assert np.argwhere(maps[0]).tolist() == [[1, 5]]
    assert np.argwhere(maps[17]).tolist() == [[6, 2]]
    class_maps = grad_cam(
        ImageNetwork(model, 0), pixels, device_context, classes=np.arange(20) % 2
    )["map"]
    assert [np.argwhere(class_maps[index]).tolist() for index in (18, 19)] == [[[1, 5]], [[6, 2]]]


def test_single_cell_feature_map_raises():
    with pytest.raises(NoFeatureMapError):
        grad_cam(build_random_network("test_resnet"), generate_noise(1, 32), CPU)


def test_grad_cam_preserves_no_grad_mode():
    with torch.no_grad():
        grad_cam(build_random_network("test_resnet"), generate_noise(1), CPU)
        assert not torch.is_grad_enabled()
