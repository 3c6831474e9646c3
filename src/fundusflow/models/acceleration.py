"""Faster kernels for training, patched into a network for the duration of a `with` block.

CPU: oneDNN has no depthwise kernel for the weight gradient of a filter more than three wide, nor
for the input gradient of a strided one. Its general kernels are ten times slower, so both
gradients are composed from convolutions that it does have.

GPU: the blocks of one stage are identical, so compiling block by block takes a fraction of the time
of the whole network. Only training is compiled, since validation would compile everything again.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from timm.layers import Conv2dSame, DropPath, pad_same
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

Forward = Callable[[torch.Tensor], torch.Tensor]

MAX_FAST_FILTER_WIDTH = 3
COMPILED_BLOCK_TYPES = ("ConvNeXtBlock", "SwinTransformerBlock")
# Compiling takes about 25 s with a cold cache, and saves 2.5 to 6.5 ms per step.
MIN_STEPS_TO_COMPILE = 3000
MIN_COMPUTE_CAPABILITY = (8, 0)  # bfloat16 and Triton's support begin here


class DepthwiseConvolution(torch.autograd.Function):
    """A depthwise convolution with a square filter, and one stride and padding for both axes."""

    @staticmethod
    def forward(
        context: Any,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        stride: int,
        padding: int,
    ) -> torch.Tensor:
        output = functional.conv2d(inputs, weight, bias, stride, padding, groups=len(weight))
        # Save the operands in the data type that autocast gave them.
        context.save_for_backward(inputs.to(output.dtype), weight.to(output.dtype))
        context.geometry = stride, padding
        return output

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        (inputs, weight), (stride, padding) = context.saved_tensors, context.geometry
        arguments = inputs, weight, gradient, stride, padding
        needs_gradient = context.needs_input_grad
        return (
            _compute_input_gradient(*arguments) if needs_gradient[0] else None,
            _compute_weight_gradient(*arguments) if needs_gradient[1] else None,
            gradient.sum(dim=(0, 2, 3)) if needs_gradient[2] else None,
            None,
            None,
        )


class TensorDropPath(nn.Module):
    """Stochastic depth with its rate in a tensor. A Python number would recompile each block."""

    keep_probability: torch.Tensor

    def __init__(self, rate: float, device: torch.device) -> None:
        super().__init__()
        probability = torch.tensor(1 - rate, device=device)
        self.register_buffer("keep_probability", probability, persistent=False)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return inputs
        shape = (len(inputs),) + (1,) * (inputs.ndim - 1)
        keep_mask = torch.rand(shape, device=inputs.device) < self.keep_probability
        return inputs * (keep_mask / self.keep_probability).to(inputs.dtype)


@contextmanager
def use_fast_cpu_kernels(network: nn.Module) -> Iterator[None]:
    """Keep the backward pass of `network` on oneDNN's fast kernels."""
    forwards: dict[nn.Module, Forward] = {}
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d) and _is_slow_depthwise(layer):
            forwards[layer] = partial(_forward_depthwise, layer)
        elif type(layer) is SqueezeExcite:
            forwards[layer] = partial(_forward_squeeze_excite, layer)
    for layer, forward in forwards.items():
        layer.forward = forward
    try:
        yield
    finally:
        for layer in forwards:
            del layer.forward


@contextmanager
def compile_blocks(network: nn.Module, step_count: int, batch_size: int) -> Iterator[None]:
    """Fuse the kernels of `network` for about `step_count` training steps on CUDA."""
    blocks = [layer for layer in network.modules() if type(layer).__name__ in COMPILED_BLOCK_TYPES]
    for block in blocks:
        if hasattr(block, "attn"):
            cast(Any, block.attn).fused_attn = True  # timm leaves it off for Swin
    compiled_blocks = blocks if should_compile(step_count) else []
    for block in compiled_blocks:
        for name, child in list(block.named_children()):
            if isinstance(child, DropPath):
                drop_path = TensorDropPath(child.drop_prob, next(block.parameters()).device)
                setattr(block, name, drop_path.train(child.training))
        block.forward = _compile_forward(block.forward, batch_size)
    try:
        yield
    finally:
        for block in compiled_blocks:
            del block.forward


def should_compile(step_count: int) -> bool:
    """Return whether compiling is possible, and saves time over `step_count` steps."""
    # Triton builds its launchers with the machine's C compiler.
    has_compiler = bool(shutil.which("gcc") or shutil.which("clang"))
    return (
        step_count >= MIN_STEPS_TO_COMPILE
        and has_compiler
        and torch.cuda.get_device_capability() >= MIN_COMPUTE_CAPABILITY
    )


def _compile_forward(forward: Forward, batch_size: int) -> Forward:
    torch._dynamo.config.suppress_errors = True  # a broken toolchain costs speed, not the run
    compiled_forward = torch.compile(forward, dynamic=False)

    def dispatch_batch(inputs: torch.Tensor) -> torch.Tensor:
        # An epoch's short last batch is not worth a compilation.
        is_full_training_batch = torch.is_grad_enabled() and len(inputs) == batch_size
        return compiled_forward(inputs) if is_full_training_batch else forward(inputs)

    return dispatch_batch


def _compute_input_gradient(
    inputs: torch.Tensor, weight: torch.Tensor, gradient: torch.Tensor, stride: int, padding: int
) -> torch.Tensor:
    """Convolve the flipped filter with `gradient`, dilated with zeros by `stride`."""
    full_padding = weight.shape[3] - 1
    if stride > 1:
        sides = (side + 2 * padding - full_padding for side in inputs.shape[2:])
        dilated_gradient = torch.empty(
            (*inputs.shape[:2], *sides), dtype=inputs.dtype, memory_format=torch.channels_last
        ).zero_()
        dilated_gradient[..., ::stride, ::stride] = gradient
        gradient = dilated_gradient
    return functional.conv2d(
        gradient, weight.flip(2, 3), None, 1, full_padding - padding, groups=len(weight)
    )


def _compute_weight_gradient(
    inputs: torch.Tensor, weight: torch.Tensor, gradient: torch.Tensor, stride: int, padding: int
) -> torch.Tensor:
    """Compute the gradient a few filter columns at a time, each from a shifted copy of `inputs`."""
    column_gradients, left = [], 0
    for columns in torch.split(weight, MAX_FAST_FILTER_WIDTH, dim=3):
        right = weight.shape[3] - left - columns.shape[3]
        shifted_inputs, paddings = inputs, (padding, padding)
        if left or right:
            shifted_inputs = functional.pad(inputs, (padding - left, padding - right))
            paddings = (padding, 0)
        column_gradients.append(
            conv2d_weight(  # type: ignore[no-untyped-call]
                shifted_inputs, columns.shape, gradient, stride, paddings, groups=len(weight)
            )
        )
        left += columns.shape[3]
    return torch.cat(column_gradients, dim=3)


def _forward_depthwise(layer: nn.Conv2d, inputs: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled() or min(inputs.shape[2:]) < layer.kernel_size[0]:
        return type(layer).forward(layer, inputs)
    if isinstance(layer, Conv2dSame):
        inputs = pad_same(inputs, list(layer.kernel_size), list(layer.stride))
    output: torch.Tensor = DepthwiseConvolution.apply(  # type: ignore[no-untyped-call]
        inputs, layer.weight, layer.bias, layer.stride[0], layer.padding[0]
    )
    return output


def _forward_squeeze_excite(layer: SqueezeExcite, inputs: torch.Tensor) -> torch.Tensor:
    """Pool in channels-last layout. timm's channels-first gradient slows all layers below."""
    means = inputs.permute(0, 2, 3, 1).mean(dim=(1, 2))[..., None, None]
    gates: torch.Tensor = layer.gate(layer.conv_expand(layer.act1(layer.conv_reduce(means))))
    return inputs * gates


def _is_slow_depthwise(layer: nn.Conv2d) -> bool:
    return (
        type(layer) in (nn.Conv2d, Conv2dSame)
        and layer.groups == layer.in_channels == layer.out_channels
        and (layer.dilation, layer.padding_mode) == ((1, 1), "zeros")
        and not isinstance(layer.padding, str)
        and all(len(set(pair)) == 1 for pair in (layer.kernel_size, layer.stride, layer.padding))
        and layer.padding[0] < layer.kernel_size[0]
        and (layer.kernel_size[0] > MAX_FAST_FILTER_WIDTH or layer.stride[0] > 1)
    )
