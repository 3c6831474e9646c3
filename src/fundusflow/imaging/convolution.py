"""Inference with a small convolutional network in NumPy, for the environments without PyTorch."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

Size2D = tuple[int, int]  # rows, columns
LayerSpec = tuple[int, Size2D, Size2D, Size2D]  # output channels, kernel, stride, padding


def run_network(values: np.ndarray, layers: Sequence[LayerSpec], weights_path: Path) -> np.ndarray:
    """Return the last layer's logits for `values` of shape (rows, columns, channels).

    Every other layer ends in a ReLU.
    """
    parameters = _load_parameters(weights_path)
    for (_, kernel, stride, padding), (weight, bias) in zip(layers, parameters, strict=True):
        patches = _extract_patches(values, kernel, stride, padding)
        logits = (patches.reshape(-1, len(weight)) @ weight).reshape(*patches.shape[:2], -1)
        logits += bias
        values = np.maximum(logits, 0)
    return np.asarray(logits)


def _extract_patches(
    values: np.ndarray, kernel: Size2D, stride: Size2D, padding: Size2D
) -> np.ndarray:
    """Flatten each position's neighbourhood (im2col), so that convolution is a matrix product."""
    (height, width, channel_count), (pad_y, pad_x) = values.shape, padding
    if kernel == (1, 1):
        return values
    padded_values = np.zeros((height + 2 * pad_y, width + 2 * pad_x, channel_count), np.float32)
    padded_values[pad_y : pad_y + height, pad_x : pad_x + width] = values
    output_size = [
        (padded_values.shape[axis] - kernel[axis]) // stride[axis] + 1 for axis in (0, 1)
    ]
    row_stride, column_stride, channel_stride = padded_values.strides
    position_strides = (row_stride * stride[0], column_stride * stride[1])
    if channel_count == 1:  # a few long copies are faster than many short ones
        strides = (row_stride, column_stride, *position_strides)
        taps = np.ndarray((*kernel, *output_size), np.float32, padded_values, 0, strides)
        return taps.reshape(-1, *output_size).transpose(1, 2, 0)
    shape = (*output_size, kernel[0], kernel[1] * channel_count)
    strides = (*position_strides, row_stride, channel_stride)
    return np.ndarray(shape, np.float32, padded_values, 0, strides).reshape(*output_size, -1)


@cache
def _load_parameters(weights_path: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each layer's weight and bias."""
    with np.load(weights_path) as archive:
        arrays = [archive[f"arr_{index}"].astype(np.float32) for index in range(len(archive))]
    return list(zip(arrays[::2], arrays[1::2], strict=True))
