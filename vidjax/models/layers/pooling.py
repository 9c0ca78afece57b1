"""Separable 3D max pooling with a custom gradient."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from vidjax.models.layers.sliding_window import Triple, extract_taps, pad_axis


@functools.partial(jax.jit, static_argnames=("window", "strides"), inline=True)
def max_pool(x: Array, window: Triple = (3, 3, 3), strides: Triple = (2, 2, 2)) -> Array:
    """Applies max pooling over time, height and width, one axis at a time.

    Args:
        x: Shape [B, T, H, W, C].
        window: The window's extent in time, height and width.
        strides: The strides in time, height and width.

    Returns:
        An array of shape [B, T', H', W', C]. Each size is divided by its stride and rounded up.
    """
    for axis, size, stride in zip((1, 2, 3), window, strides, strict=True):
        if (size, stride) != (1, 1):
            x = _pool_axis(x, axis, size, stride)
    return x


def _extract_pooling_taps(x: Array, axis: int, size: int, stride: int) -> list[Array]:
    padding = ((size - 1) // 2, size // 2)
    return extract_taps(x, axis, size=size, stride=stride, padding=padding, fill_value=-jnp.inf)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _pool_axis(x: Array, axis: int, size: int, stride: int) -> Array:
    return functools.reduce(jnp.maximum, _extract_pooling_taps(x, axis, size, stride))


def _run_forward(x: Array, axis: int, size: int, stride: int) -> tuple[Array, Array]:
    return _pool_axis(x, axis, size, stride), x


def _run_backward(
    axis: int, size: int, stride: int, x: Array, output_gradient: Array
) -> tuple[Array]:
    """Routes each window's gradient to its first maximum.

    JAX's default splits the gradient among ties, which takes more passes. The maximum is
    recomputed because XLA may recompute `x` with different rounding.
    """
    maximum, *other_taps = _extract_pooling_taps(x, axis, size, stride)
    argmax = jnp.zeros(maximum.shape, jnp.int8)
    for tap_index, tap in enumerate(other_taps, start=1):
        maximum, argmax = jnp.maximum(maximum, tap), jnp.where(tap > maximum, tap_index, argmax)
    # One gradient per input position modulo `stride`.
    phase_gradients = [jnp.zeros_like(output_gradient)] * stride
    for tap_index in range(size):
        shift, phase = divmod(tap_index - (size - 1) // 2, stride)
        tap_gradient = jnp.where(argmax == tap_index, output_gradient, 0)
        phase_gradients[phase] += pad_axis(tap_gradient, axis, (shift, -shift))
    x_gradient = jnp.stack(phase_gradients, axis + 1)
    x_gradient = x_gradient.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return (pad_axis(x_gradient, axis, (0, x.shape[axis] - x_gradient.shape[axis])),)


_pool_axis.defvjp(_run_forward, _run_backward)
