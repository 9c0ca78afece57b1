"""Winograd convolution, which computes four outputs of a 3-tap filter with six multiplications.

Applied over three axes, it needs one eighth of the multiplications. Input tiles and the kernel are
evaluated as polynomials at a few points, multiplied there, and interpolated back. The result is
exact up to rounding, with a relative error of about 2e-6 in float32.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.arithmetic import ceil_divide
from vidjax.models.layers.sliding_window import Triple, pad_axis

NO_TILING = (1, 1, 1)
"""An axis with tile size 1 is not transformed."""
MAX_TILE_SIZE = 4
_INTERPOLATION_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])
"""These points give a smaller rounding error than integer points do."""
_SPATIOTEMPORAL_AXES = (-4, -3, -2)
# The time to copy one element, in units of one multiplication.
_ACTIVATION_COPY_COST = 28
_WEIGHT_COPY_COST = 100


def convolve(
    x: Array, kernel: Array, tile_sizes: Triple, convolve_untiled: Callable[[Array, Array], Array]
) -> Array:
    """Computes a 3D convolution, with the Winograd transform along the tiled axes.

    Args:
        x: Shape [B, T, H, W, I].
        kernel: Shape [t, h, w, I, O].
        tile_sizes: The outputs per tile in time, height and width. An axis with a tile size above
            1 must have kernel size 3, and uses stride 1 and padding 1.
        convolve_untiled: Convolves along the remaining axes. Its inputs and kernels have an
            additional leading axis, with one entry per interpolation point.

    Returns:
        An array of shape [B, T', H', W', O].
    """
    tiled_axes = [
        (axis, tile_size)
        for axis, tile_size in zip(_SPATIOTEMPORAL_AXES, tile_sizes, strict=True)
        if tile_size > 1
    ]
    transformed = x
    for axis, tile_size in tiled_axes:
        input_transform = np.linalg.inv(_make_vandermonde(tile_size, tile_size + 2)).T.round(12)
        transformed = _apply_matrix(input_transform, _extract_tiles(transformed, axis, tile_size))
        kernel = _apply_matrix(_make_vandermonde(tile_size, 3), jnp.split(kernel, 3, axis - 1))
    y = convolve_untiled(
        transformed.reshape(-1, *transformed.shape[-5:]), kernel.reshape(-1, *kernel.shape[-5:])
    )
    y = y.reshape(*transformed.shape[:-5], *y.shape[1:])
    for axis, tile_size in reversed(tiled_axes):
        y = _apply_matrix(_make_vandermonde(tile_size, tile_size).T, jnp.unstack(y), axis)
        y = y.reshape(*y.shape[: axis - 1], -1, *y.shape[axis + 1 :])
        y = pad_axis(y, axis, (0, x.shape[axis] - y.shape[axis]))
    return y


def select_tile_sizes(
    input_shape: Sequence[int], kernel_shape: Sequence[int], is_tileable: Sequence[bool]
) -> Triple:
    """Returns the tile sizes with the lowest estimated run time.

    Tiling saves multiplications, but adds copies of the input, the output and the kernel.

    Args:
        input_shape: (B, T, H, W).
        kernel_shape: (t, h, w, I, O).
        is_tileable: Whether the time, height and width axes may be tiled.
    """
    axis_lengths = input_shape[1:]
    kernel_size = kernel_shape[:3]
    input_channels, output_channels = kernel_shape[3:]

    def estimate_cost(tile_sizes: Triple) -> float:
        row_count = math.prod(input_shape)
        point_count = 1
        tap_count = 1
        copied_element_count = 0.0
        for length, size, tile_size in zip(axis_lengths, kernel_size, tile_sizes, strict=True):
            if tile_size == 1:
                tap_count *= size
            else:
                row_count = row_count // length * ceil_divide(length, tile_size) * (tile_size + 2)
                point_count *= tile_size + 2
                copied_element_count += row_count * (input_channels + output_channels)
        if point_count > 1 and tap_count > 1:
            copied_element_count += row_count * tap_count * input_channels
        weight_count = tap_count * input_channels * output_channels
        return (
            row_count * weight_count
            + _ACTIVATION_COPY_COST * copied_element_count
            + _WEIGHT_COPY_COST * point_count * weight_count
        )

    time_sizes, height_sizes, width_sizes = (
        range(1, min(length, MAX_TILE_SIZE) + 1 if can_tile else 2)
        for length, can_tile in zip(axis_lengths, is_tileable, strict=True)
    )
    return min(itertools.product(time_sizes, height_sizes, width_sizes), key=estimate_cost)


def _extract_tiles(x: Array, axis: int, tile_size: int) -> list[Array]:
    """Returns one array per position in a tile, including a halo of one on each side.

    It reshapes instead of slicing, because strided slices have slow gradients.
    """
    x = pad_axis(x, axis, (0, -x.shape[axis] % tile_size))
    tiles = x.reshape(*x.shape[:axis], -1, tile_size, *x.shape[axis + 1 :])
    interior = jnp.unstack(tiles, axis=axis)
    return [pad_axis(interior[-1], axis, (1, -1)), *interior, pad_axis(interior[0], axis, (-1, 1))]


def _make_vandermonde(tile_size: int, term_count: int) -> np.ndarray:
    """Returns the matrix that evaluates a polynomial at the interpolation points and infinity."""
    powers = _INTERPOLATION_POINTS[: tile_size + 1, None] ** np.arange(term_count)
    return np.vstack([powers, np.eye(term_count)[-1]])


def _apply_matrix(matrix: np.ndarray, arrays: Sequence[Array], axis: int = 0) -> Array:
    """Stacks one linear combination of `arrays` per row of `matrix`, skipping zero weights."""

    def combine_arrays(weights: list[float]) -> Array:
        terms = (
            x if weight == 1 else weight * x
            for weight, x in zip(weights, arrays, strict=True)
            if weight
        )
        return functools.reduce(jnp.add, terms)

    return jnp.stack([combine_arrays(weights) for weights in matrix.tolist()], axis)
