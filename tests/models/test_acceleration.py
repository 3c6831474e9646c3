"""The patched kernels give PyTorch's own results."""

from itertools import product

import pytest
import timm
import torch
from torch import nn

from fundusflow.config.training import BackboneConfig
from fundusflow.models import acceleration
from fundusflow.models.acceleration import TensorDropPath, compile_blocks, use_fast_cpu_kernels
from fundusflow.models.backbones import build_network


def compute_gradients(network, inputs):
    output = network(inputs)
    output_coefficients = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
    return output, torch.autograd.grad(
        (output * output_coefficients).sum(), [inputs, *network.parameters()]
    )


def flatten_gradients(network, inputs):
    return torch.cat([gradient.flatten() for gradient in compute_gradients(network, inputs)[1]])


@pytest.mark.parametrize(("kernel", "stride"), [(3, 2), (4, 1), (5, 1), (5, 2), (7, 1), (7, 3)])
def test_depthwise_gradients_match_pytorch(kernel, stride):
    for side, padding in product((11, 12), (0, kernel // 2)):
        layer = nn.Conv2d(6, 6, kernel, stride, padding, groups=6)
        inputs = torch.randn(2, 6, side, side + 3, requires_grad=True)
        expected = compute_gradients(layer, inputs)
        with use_fast_cpu_kernels(layer):
            actual = compute_gradients(layer, inputs)
        assert "Depthwise" in actual[0].grad_fn.name()
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        assert "Depthwise" not in layer(inputs).grad_fn.name()


@pytest.mark.parametrize("name", ["efficientnet_b0", "tf_efficientnet_b0", "convnext_atto"])
def test_network_gradients_match_pytorch(name):
    network = timm.create_model(name, num_classes=3)
    inputs = torch.randn(2, 3, 96, 96, requires_grad=True)
    expected = flatten_gradients(network, inputs)
    with use_fast_cpu_kernels(network):
        actual = flatten_gradients(network, inputs)
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_only_full_training_batches_are_compiled(stripe_dataset, monkeypatch):
    batch_sizes = []

    def compile_block(forward, **_):
        return lambda inputs: batch_sizes.append(len(inputs)) or forward(inputs)

    monkeypatch.setattr(acceleration, "should_compile", lambda _: True)
    monkeypatch.setattr(torch, "compile", compile_block)
    backbone = BackboneConfig(model="swin_tiny_patch4_window7_224", size=64, frozen_stages=3)
    network, pixels = build_network(backbone, 2), torch.from_numpy(stripe_dataset[0])
    expected, tensor_names = network(pixels[:4]), list(network.model.state_dict())
    with compile_blocks(network.trainable_layers, 1, batch_size=4):
        torch.testing.assert_close(network(pixels[:4]), expected, atol=1e-4, rtol=1e-4)
        network(pixels[:3])
        with torch.no_grad():
            network(pixels[:4])
    network(pixels[:4])
    assert batch_sizes == [4, 4]  # the last stage's two blocks, on the one full training batch
    assert list(network.model.state_dict()) == tensor_names


def test_drop_path_preserves_rate_and_mean():
    torch.manual_seed(0)
    output = TensorDropPath(0.25, torch.device("cpu"))(torch.ones(20_000, 2))
    assert (output == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert output.mean() == pytest.approx(1, abs=0.015)
