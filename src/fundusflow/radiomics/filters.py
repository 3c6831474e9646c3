"""Gabor and Laws features: the mean and SD of 17 filters' responses, in one pass over the image.

Every filter is separable. The image is split into tiles that fit the CPU cache, and each row of a
tile is filtered vertically, filtered horizontally and summed at once, so no response is stored.
Sizes and coefficients are compile-time constants, so the compiler unrolls and vectorises the taps.
Keep them all in this file: numba invalidates its cache only when this file changes.
"""

from collections.abc import Callable
from typing import NamedTuple, cast

import cv2
import numpy as np
from numba import njit

from fundusflow.radiomics.arrays import FeatureValues

RowAccumulator = Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], None]

FREQUENCIES = (0.1, 0.4)  # cycles per pixel
TILE_HEIGHT, TILE_WIDTH = 128, 256
MARGIN = 24  # covers the widest filter, and keeps rows aligned for vector loads
STRIDE = TILE_WIDTH + 2 * MARGIN
JIT_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy", "nogil": True}


def compile_lazily[Function: Callable[..., object]](
    **options: object,
) -> Callable[[Function], Function]:
    """Return `numba.njit(**options)`, typed so that the decorated function keeps its signature."""
    return cast(Callable[[Function], Function], njit(**options))


def compile_with_cache[Function: Callable[..., object]](
    signature: str, **options: object
) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function, and stores the code for later processes.

    numba stores it beside the module or, if that is read-only, in the user's cache directory.
    """

    def compile_function(function: Function) -> Function:
        try:
            return cast(Function, njit(signature, cache=True, **options)(function))
        except RuntimeError:  # neither is writable, as in some containers
            return cast(Function, njit(signature, **options)(function))

    return compile_function


class GaborPair(NamedTuple):
    """Two orientations of one frequency, which share their two 1-D kernels.

    With the Gaussian g, c = g·cos and s = g·sin, the kernels at 0° and 90° are g⊗c and c⊗g. Those
    at 45° and 135° are c⊗c ∓ s⊗s. Each 1-D kernel is stored from its centre outwards.
    """

    labels: tuple[str, ...]
    is_diagonal: bool
    radius: int
    first_kernel: np.ndarray
    second_kernel: np.ndarray
    dc_gain: float  # the response to an image of ones


def _build_gabor_pair(frequency: float, *, is_diagonal: bool) -> GaborPair:
    sigma = 3 * np.sqrt(np.log(2) / 2) / (np.pi * frequency)  # a bandwidth of one octave
    cosine = np.sqrt(0.5) if is_diagonal else 1.0
    radius = int(np.ceil(3 * sigma * cosine))
    x = np.arange(-radius, radius + 1)
    gaussian = np.exp(-(x**2) / (2 * sigma**2)) / (np.sqrt(2 * np.pi) * sigma)
    wavelet = gaussian * np.exp(2j * np.pi * frequency * cosine * x)
    kernels = (wavelet.real, wavelet.imag) if is_diagonal else (gaussian, wavelet.real)
    first_kernel, second_kernel = (kernel[radius:].astype(np.float32) for kernel in kernels)
    labels = tuple(
        f"GT_th_{angle_index + is_diagonal}.0_freq_{frequency}" for angle_index in (0, 2)
    )
    dc_gain = kernels[0].sum() * wavelet.real.sum()
    return GaborPair(labels, is_diagonal, radius, first_kernel, second_kernel, dc_gain)


GABOR_PAIRS = [
    _build_gabor_pair(frequency, is_diagonal=is_diagonal)
    for frequency in FREQUENCIES
    for is_diagonal in (False, True)
]
LAWS_BIT = 1 << len(GABOR_PAIRS)
FIRST_LAWS_INDEX = 2 * len(GABOR_PAIRS)


def compute_filter_features(
    grey: np.ndarray, mask: np.ndarray | None, reference_level: int, *, scale: bool
) -> FeatureValues:
    """Compute the 16 Gabor and 6 Laws features.

    `reference_level` is a typical grey level. Subtracting it keeps single precision accurate.
    """
    valid_bits = _compute_valid_bits(grey.shape, mask)
    counts, sums, square_sums = _sum_responses(grey, valid_bits, reference_level).T
    with np.errstate(invalid="ignore"):
        means = sums / counts
        deviations = np.sqrt(np.maximum(square_sums / counts - means**2, 0))
    divisor, zero_level = (255, 127.5) if scale else (1, 0)
    gabor_features = {}
    for pair_index, pair in enumerate(GABOR_PAIRS):
        dc_response = (reference_level - zero_level) * pair.dc_gain
        for filter_index, label in enumerate(pair.labels, 2 * pair_index):
            gabor_features[f"{label}_mean"] = (means[filter_index] + dc_response) / divisor
            gabor_features[f"{label}_std"] = deviations[filter_index] / divisor
    energy = deviations[FIRST_LAWS_INDEX:].reshape(3, 3)
    energy = (energy + energy.T) / 2
    laws_features = {
        f"LTE_{name}_3": energy["LES".index(name[0]), "LES".index(name[1])]
        for name in ("LL", "EE", "SS", "LE", "ES", "LS")
    }
    features = [*sorted(gabor_features.items()), *laws_features.items()]
    return {name: float(value) for name, value in features}


def _compute_valid_bits(shape: tuple[int, ...], mask: np.ndarray | None) -> np.ndarray:
    """Return, for each pixel, one bit for each filter group whose response is valid there."""
    if mask is None:
        valid_bits = np.full(shape, LAWS_BIT - 1, np.uint8)
        valid_bits[1:-1, 1:-1] |= LAWS_BIT
        return valid_bits
    gabor_groups = [(pair.radius, 1 << index) for index, pair in enumerate(GABOR_PAIRS)]
    valid_bits, eroded_mask, eroded_radius = np.zeros(shape, np.uint8), mask.view(np.uint8), 0
    for radius, bit in sorted([(1, LAWS_BIT), *gabor_groups]):
        kernel_side = 2 * (radius - eroded_radius) + 1
        kernel = np.ones((kernel_side, kernel_side), np.uint8)
        eroded_mask, eroded_radius = cv2.erode(eroded_mask, kernel, borderValue=0), radius
        valid_bits += eroded_mask * np.uint8(bit)
    return valid_bits


def _compile_gabor_accumulator(pair_index: int) -> RowAccumulator:
    """Compile the function that adds one tile row's responses to a Gabor pair to the totals."""
    _, is_diagonal, radius, first_kernel, second_kernel, _ = GABOR_PAIRS[pair_index]
    bit, second_parity = 1 << pair_index, np.float32(-1 if is_diagonal else 1)
    # Along the axes, each kernel is combined with the other; on the diagonals, with itself.
    first_horizontal_kernel, second_horizontal_kernel = (
        (first_kernel, second_kernel) if is_diagonal else (second_kernel, first_kernel)
    )
    start_x = MARGIN - (radius + 7) // 8 * 8

    @compile_lazily(inline="always", **JIT_OPTIONS)
    def convolve_point(
        values: np.ndarray, centre: int, step: int, kernel: np.ndarray, parity: np.float32
    ) -> np.float32:
        response: np.float32 = kernel[0] * values[centre]
        for tap in range(1, radius + 1):
            response += kernel[tap] * (
                values[centre + tap * step] + parity * values[centre - tap * step]
            )
        return response

    @compile_lazily(**JIT_OPTIONS)
    def accumulate_row(
        rows: np.ndarray, valid_bits: np.ndarray, buffer: np.ndarray, totals: np.ndarray
    ) -> None:
        even_parity = np.float32(1)
        for x in range(start_x, STRIDE - start_x):
            centre = MARGIN * STRIDE + x
            buffer[x], buffer[STRIDE + x] = (
                convolve_point(rows, centre, STRIDE, first_kernel, even_parity),
                convolve_point(rows, centre, STRIDE, second_kernel, second_parity),
            )
        count = sum_a = sum_b = square_sum_a = square_sum_b = np.float32(0)
        for x in range(TILE_WIDTH):
            response_a = convolve_point(buffer, MARGIN + x, 1, first_horizontal_kernel, even_parity)
            response_b = convolve_point(
                buffer, STRIDE + MARGIN + x, 1, second_horizontal_kernel, second_parity
            )
            if is_diagonal:
                response_a, response_b = response_a - response_b, response_a + response_b
            weight = np.float32(valid_bits[x] & bit != 0)
            response_a, response_b = response_a * weight, response_b * weight
            count += weight
            sum_a, square_sum_a = sum_a + response_a, square_sum_a + response_a * response_a
            sum_b, square_sum_b = sum_b + response_b, square_sum_b + response_b * response_b
        _add_totals(totals, 2 * pair_index, count, sum_a, square_sum_a)
        _add_totals(totals, 2 * pair_index + 1, count, sum_b, square_sum_b)

    return accumulate_row


@compile_lazily(inline="always")
def _add_totals(
    totals: np.ndarray,
    filter_index: int,
    count: np.float32,
    response_sum: np.float32,
    square_sum: np.float32,
) -> None:
    totals[filter_index, 0] += count
    totals[filter_index, 1] += response_sum
    totals[filter_index, 2] += square_sum


_accumulate_coarse_axes = _compile_gabor_accumulator(0)
_accumulate_coarse_diagonals = _compile_gabor_accumulator(1)
_accumulate_fine_axes = _compile_gabor_accumulator(2)
_accumulate_fine_diagonals = _compile_gabor_accumulator(3)


@compile_lazily(inline="always")
def _apply_laws_kernels(
    previous_value: np.float32, centre: np.float32, next_value: np.float32
) -> tuple[np.float32, np.float32, np.float32]:
    """Return the responses to Laws' level, edge and spot kernels."""
    return (
        centre + centre + previous_value + next_value,
        next_value - previous_value,
        centre + centre - previous_value - next_value,
    )


@compile_lazily(**JIT_OPTIONS)
def _accumulate_laws(
    rows: np.ndarray, valid_bits: np.ndarray, buffer: np.ndarray, totals: np.ndarray
) -> None:
    for x in range(STRIDE):
        centre = MARGIN * STRIDE + x
        responses = _apply_laws_kernels(rows[centre - STRIDE], rows[centre], rows[centre + STRIDE])
        buffer[x], buffer[STRIDE + x], buffer[2 * STRIDE + x] = responses
    for kernel_index in range(3):
        row = buffer[kernel_index * STRIDE + MARGIN - 1 :]
        count = level_sum = edge_sum = spot_sum = np.float32(0)
        level_square_sum = edge_square_sum = spot_square_sum = np.float32(0)
        for x in range(TILE_WIDTH):
            level, edge, spot = _apply_laws_kernels(row[x], row[x + 1], row[x + 2])
            weight = np.float32(valid_bits[x] & LAWS_BIT != 0)
            level, edge, spot = level * weight, edge * weight, spot * weight
            count += weight
            level_sum, level_square_sum = level_sum + level, level_square_sum + level * level
            edge_sum, edge_square_sum = edge_sum + edge, edge_square_sum + edge * edge
            spot_sum, spot_square_sum = spot_sum + spot, spot_square_sum + spot * spot
        filter_index = FIRST_LAWS_INDEX + 3 * kernel_index
        _add_totals(totals, filter_index, count, level_sum, level_square_sum)
        _add_totals(totals, filter_index + 1, count, edge_sum, edge_square_sum)
        _add_totals(totals, filter_index + 2, count, spot_sum, spot_square_sum)


@compile_lazily(**JIT_OPTIONS)
def _load_tile(
    grey: np.ndarray, top: int, left: int, reference_level: int, tile: np.ndarray
) -> None:
    """Copy a tile and its margin, minus `reference_level`. The frame is padded with black."""
    for index in range(len(tile)):
        tile[index] = -reference_level
    start_x, stop_x = max(left - MARGIN, 0), left + TILE_WIDTH + MARGIN
    for y in range(max(top - MARGIN, 0), min(top + TILE_HEIGHT + MARGIN, len(grey))):
        source = grey[y][start_x:stop_x]
        target = tile[(y - top + MARGIN) * STRIDE + start_x - left + MARGIN :]
        for x in range(len(source)):
            target[x] += np.float32(source[x])


@compile_with_cache("f8[:, ::1](Array(u1, 2, 'C', readonly=True), u1[:, ::1], i8)", **JIT_OPTIONS)
def _sum_responses(grey: np.ndarray, valid_bits: np.ndarray, reference_level: int) -> np.ndarray:
    """Return the count, sum and sum of squares of each filter's valid responses, as (17, 3)."""
    height, width = grey.shape
    totals = np.zeros((FIRST_LAWS_INDEX + 9, 3))
    tile = np.empty((TILE_HEIGHT + 2 * MARGIN) * STRIDE, np.float32)
    buffer = np.empty(3 * STRIDE, np.float32)
    row_bits = np.empty(TILE_WIDTH, np.uint8)
    for top in range(0, height, TILE_HEIGHT):
        for left in range(0, width, TILE_WIDTH):
            _load_tile(grey, top, left, reference_level, tile)
            for x in range(TILE_WIDTH):
                row_bits[x] = 0
            for y in range(top, min(top + TILE_HEIGHT, height)):
                source, combined_bits = valid_bits[y][left : left + TILE_WIDTH], np.uint8(0)
                for x in range(len(source)):
                    row_bits[x] = source[x]
                    combined_bits = np.uint8(combined_bits | source[x])
                if combined_bits:
                    rows = tile[(y - top) * STRIDE :]
                    _accumulate_coarse_axes(rows, row_bits, buffer, totals)
                    _accumulate_coarse_diagonals(rows, row_bits, buffer, totals)
                    _accumulate_fine_axes(rows, row_bits, buffer, totals)
                    _accumulate_fine_diagonals(rows, row_bits, buffer, totals)
                    _accumulate_laws(rows, row_bits, buffer, totals)
    return totals
