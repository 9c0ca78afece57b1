"""3D convolution for CPUs, built from 2D convolutions and matrix products.

XLA's native 3D convolution is slow on a CPU. These implementations are mathematically equivalent.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from vidjax.models.layers import winograd
from vidjax.models.layers.sliding_window import Padding, Triple, stack_taps

_UNIT_STRIDES = (1, 1, 1)
_POINTWISE_KERNEL_SIZE = (1, 1, 1)
# Below these multiplication counts, Winograd's speedup does not outweigh its compile time.
_MIN_WINOGRAD_MULTIPLICATIONS = 2**29
_MIN_NARROW_WINOGRAD_MULTIPLICATIONS = 2**27
_MAX_NARROW_CHANNELS = 32
"""A matrix product needs more channels than this to saturate the CPU."""
# Up to these frame sizes, a matmul is fastest. Only matmuls use the CPU's bfloat16 instructions.
_MAX_MATMUL_PIXELS = 4 * 4
_MAX_BFLOAT16_MATMUL_PIXELS = 36 * 36

_materialize = lax.optimization_barrier
"""Computes an array and its gradient once. XLA would otherwise recompute them in each consumer."""


def convolve(x: Array, kernel: Array, strides: Triple, padding: Padding) -> Array:
    """Computes a 3D convolution with the fastest implementation for its shapes.

    Args:
        x: Shape [B, T, H, W, I]. In an exported function, B, T, H and W may be symbolic.
        kernel: Shape [t, h, w, I, O].
        strides: The strides in time, height and width.
        padding: The padding before and after each of those axes.

    Returns:
        An array of shape [B, T', H', W', O].
    """
    batch_size, frame_count, height, width = (
        0 if jax.export.is_symbolic_dim(size) else size for size in x.shape[:4]
    )
    max_pixels = _MAX_BFLOAT16_MATMUL_PIXELS if x.dtype == jnp.bfloat16 else _MAX_MATMUL_PIXELS
    if kernel.shape[:3] == _POINTWISE_KERNEL_SIZE or 0 < height * width <= max_pixels:
        return _convolve_by_matmul(x, kernel, strides, padding)

    is_tileable = [
        size == 3 and axis_padding == (1, 1) and strides == _UNIT_STRIDES
        for size, axis_padding in zip(kernel.shape, padding, strict=False)
    ]
    is_narrow = min(kernel.shape[3:]) <= _MAX_NARROW_CHANNELS
    if is_tileable[0] and is_narrow and 0 < frame_count <= winograd.MAX_TILE_SIZE:
        return _convolve_with_time_as_channels(x, kernel, padding)

    input_shape = (max(batch_size, 1), frame_count, height, width)
    multiplication_count = math.prod(input_shape) * kernel.size
    tile_sizes = winograd.NO_TILING
    if is_narrow:
        if is_tileable[0] and multiplication_count >= _MIN_NARROW_WINOGRAD_MULTIPLICATIONS:
            tile_sizes = (winograd.MAX_TILE_SIZE, 1, 1)
    elif multiplication_count >= _MIN_WINOGRAD_MULTIPLICATIONS:
        tile_sizes = winograd.select_tile_sizes(input_shape, kernel.shape, is_tileable)
    if tile_sizes == winograd.NO_TILING:
        return _convolve_unfused(x, kernel, strides, padding)

    untiled_padding = tuple(
        axis_padding if tile_size == 1 else (0, 0)
        for tile_size, axis_padding in zip(tile_sizes, padding, strict=True)
    )
    convolve_untiled = functools.partial(
        _convolve_each_unfused if is_narrow else _convolve_by_matmul,
        strides=_UNIT_STRIDES,
        padding=untiled_padding,
    )
    y = winograd.convolve(
        _materialize(x.astype(jnp.float32)),
        kernel.astype(jnp.float32),
        tile_sizes=tile_sizes,
        convolve_untiled=convolve_untiled,
    )
    return _materialize(y).astype(x.dtype)


def convolve_per_frame(x: Array, kernel: Array, strides: Triple, padding: Padding) -> Array:
    """Computes a 3D convolution as a 2D one, with the temporal taps stacked as channels.

    Args:
        x: Shape [B, T, H, W, I].
        kernel: Shape [t, h, w, I, O].
        strides: The strides in time, height and width.
        padding: The padding before and after each of those axes.

    Returns:
        An array of shape [B, T', H', W', O].
    """
    x = stack_taps(x, axis=1, size=len(kernel), stride=strides[0], padding=padding[0])
    return _convolve_stacked_frames(x, kernel, strides, padding)


def _convolve_stacked_frames(x: Array, kernel: Array, strides: Triple, padding: Padding) -> Array:
    """Runs the 2D convolution on an input of shape [B, T', H, W, t * I]."""
    kernel = kernel.transpose(1, 2, 0, 3, 4).reshape(*kernel.shape[1:3], x.shape[-1], -1)
    frames = x.reshape(-1, *x.shape[2:])
    y = lax.conv_general_dilated(
        frames, kernel, strides[1:], padding[1:], dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    return y.reshape(*x.shape[:2], *y.shape[1:])


def _convolve_unfused(x: Array, kernel: Array, strides: Triple, padding: Padding) -> Array:
    """Runs `convolve_per_frame` with barriers, so XLA fuses nothing into its slow transposes.

    The transposes are part of the kernel's gradient.
    """
    x = stack_taps(x, axis=1, size=len(kernel), stride=strides[0], padding=padding[0])
    return _materialize(_convolve_stacked_frames(_materialize(x), kernel, strides, padding))


def _convolve_each_unfused(
    inputs: Array, kernels: Array, strides: Triple, padding: Padding
) -> Array:
    """Maps `_convolve_unfused` over the leading axis of `inputs` and `kernels`."""
    pairs = zip(jnp.unstack(inputs), jnp.unstack(kernels), strict=True)
    return jnp.stack([_convolve_unfused(x, kernel, strides, padding) for x, kernel in pairs])


def _convolve_by_matmul(x: Array, kernel: Array, strides: Triple, padding: Padding) -> Array:
    """Convolves by im2col. `x` and `kernel` may share additional leading axes."""
    leading_shape = kernel.shape[:-5]
    kernel_size = kernel.shape[-5:-2]
    if x.dtype == jnp.bfloat16 and kernel_size != _POINTWISE_KERNEL_SIZE:
        patches = _extract_bfloat16_patches(x, kernel_size, strides, padding)
    else:
        patches = _extract_patches(x, kernel_size, strides, padding)
    patch_matrix = patches.reshape(*leading_shape, -1, patches.shape[-1])
    kernel_matrix = kernel.reshape(*leading_shape, patches.shape[-1], -1)
    y = jnp.matmul(patch_matrix, kernel_matrix, preferred_element_type=jnp.float32)
    return y.reshape(*patches.shape[:-1], -1).astype(patches.dtype)


def _extract_patches(
    x: Array, kernel_size: tuple[int, ...], strides: Triple, padding: Padding
) -> Array:
    for axis in -2, -3, -4:
        x = stack_taps(
            x, axis, size=kernel_size[axis + 1], stride=strides[axis + 1], padding=padding[axis + 1]
        )
    return x


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2, 3))
def _extract_bfloat16_patches(
    x: Array, kernel_size: tuple[int, ...], strides: Triple, padding: Padding
) -> Array:
    """Copies the values as uint16, since XLA would convert bfloat16 to float32 and back."""
    bits = _materialize(x.view(jnp.uint16))
    return _extract_patches(bits, kernel_size, strides, padding).view(x.dtype)


@_extract_bfloat16_patches.defjvp
def _extract_bfloat16_patches_jvp(
    kernel_size: tuple[int, ...],
    strides: Triple,
    padding: Padding,
    primals: tuple[Array],
    tangents: tuple[Array],
) -> tuple[Array, Array]:
    return (
        _extract_patches(primals[0], kernel_size, strides, padding),
        _extract_patches(tangents[0], kernel_size, strides, padding),
    )


def _convolve_with_time_as_channels(x: Array, kernel: Array, padding: Padding) -> Array:
    """Convolves a short clip as one frame with T * I channels, using a block-banded kernel."""
    batch_size, frame_count, height, width, _ = x.shape
    taps = jnp.unstack(kernel)
    zeros = jnp.zeros_like(kernel[0])
    time_offsets = [
        [input_frame - output_frame for output_frame in range(frame_count)]
        for input_frame in range(frame_count)
    ]
    banded_kernel = jnp.block(
        [
            [taps[offset + 1] if abs(offset) <= 1 else zeros for offset in row]
            for row in time_offsets
        ]
    )
    stacked_frames = jnp.moveaxis(x, 1, 3).reshape(batch_size, 1, height, width, -1)
    y = convolve(stacked_frames, banded_kernel[None], _UNIT_STRIDES, ((0, 0), *padding[1:]))
    return jnp.moveaxis(y.reshape(batch_size, *y.shape[2:4], frame_count, -1), 3, 1)
