"""3D convolution for GPUs, with custom gradients that save passes over the activations."""

import functools

import jax
from jax import Array, lax

from vidjax.models.layers.sliding_window import Padding, Triple, pad_axis
from vidjax.runtime import backend

_UNIT_STRIDES = (1, 1, 1)
_NO_PADDING = ((0, 0), (0, 0), (0, 0))
_CHANNEL_ALIGNMENT = 8
"""Tensor cores load 16 bytes of channels at a time."""
_MAX_STEM_CHANNELS = 16
"""An input with fewer channels is a stem's, whose padding XLA fuses into the producing kernel."""


def convolve_natively(x: Array, kernel: Array, strides: Triple, padding: Padding) -> Array:
    """Computes a 3D convolution with XLA's native operation.

    Args:
        x: Shape [B, T, H, W, I].
        kernel: Shape [t, h, w, I, O].
        strides: The strides in time, height and width.
        padding: The padding before and after each of those axes.

    Returns:
        An array of shape [B, T', H', W', O].
    """
    layout = ("NDHWC", "DHWIO", "NDHWC")
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)


def convolve(x: Array, kernel: Array, strides: Triple, padding: Padding) -> Array:
    """Computes a 3D convolution with aligned channels and, where enabled, custom gradients.

    Args:
        x: Shape [B, T, H, W, I].
        kernel: Shape [t, h, w, I, O].
        strides: The strides in time, height and width.
        padding: The padding before and after each of those axes.

    Returns:
        An array of shape [B, T', H', W', O].
    """
    if x.shape[-1] < _MAX_STEM_CHANNELS and (pad_width := -x.shape[-1] % _CHANNEL_ALIGNMENT):
        x = pad_axis(x, -1, (0, pad_width))
        kernel = pad_axis(kernel, -2, (0, pad_width))
    if backend.uses_custom_gradients() and strides == _UNIT_STRIDES:
        return _convolve_unstrided(x, kernel, padding)
    if backend.uses_custom_gradients() and kernel.shape[:3] == (1, 1, 1):
        return _convolve_pointwise(x, kernel, strides)
    return convolve_natively(x, kernel, strides, padding)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_unstrided(x: Array, kernel: Array, padding: Padding) -> Array:
    return convolve_natively(x, kernel, _UNIT_STRIDES, padding)


def _compute_unstrided_gradients(
    padding: Padding, inputs: tuple[Array, Array], output_gradient: Array
) -> tuple[Array, Array]:
    """Computes the input gradient as a forward convolution.

    cuDNN can fuse the addition of a shortcut's gradient only into a forward convolution.
    """
    x, kernel = inputs
    # Without the barrier, XLA recognizes the flip and restores the backward convolution.
    flipped_kernel = lax.optimization_barrier(kernel[::-1, ::-1, ::-1].swapaxes(3, 4))
    gradient_padding = tuple(
        (size - 1 - before, size - 1 - after)
        for size, (before, after) in zip(kernel.shape, padding, strict=False)
    )
    x_gradient = convolve_natively(output_gradient, flipped_kernel, _UNIT_STRIDES, gradient_padding)
    convolve_input = functools.partial(convolve_natively, x, strides=_UNIT_STRIDES, padding=padding)
    _, pullback = jax.vjp(convolve_input, kernel)
    return x_gradient, pullback(output_gradient)[0]


_convolve_unstrided.defvjp(
    lambda x, kernel, padding: (_convolve_unstrided(x, kernel, padding), (x, kernel)),
    _compute_unstrided_gradients,
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _convolve_pointwise(x: Array, kernel: Array, strides: Triple) -> Array:
    return convolve_natively(x, kernel, strides, _NO_PADDING)


def _compute_pointwise_gradients(
    strides: Triple, inputs: tuple[Array, Array], output_gradient: Array
) -> tuple[Array, Array]:
    """Stores only the input gradient's nonzero entries. The zeros are fused into its consumer."""
    x, kernel = inputs
    subsampled_gradient = convolve_natively(
        output_gradient, kernel.swapaxes(3, 4), _UNIT_STRIDES, _NO_PADDING
    )
    subsample = functools.partial(
        lax.slice, start_indices=(0,) * 5, limit_indices=x.shape, strides=(1, *strides, 1)
    )
    (x_gradient,) = jax.vjp(subsample, x)[1](lax.optimization_barrier(subsampled_gradient))
    convolve_input = functools.partial(convolve_natively, x, strides=strides, padding=_NO_PADDING)
    _, pullback = jax.vjp(convolve_input, kernel)
    return x_gradient, pullback(output_gradient)[0]


_convolve_pointwise.defvjp(
    lambda x, kernel, strides: (_convolve_pointwise(x, kernel, strides), (x, kernel)),
    _compute_pointwise_gradients,
)
