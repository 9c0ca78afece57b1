"""Sliding windows along one axis, represented as shifted slices of the array."""

import jax.numpy as jnp
from jax import Array, lax

Triple = tuple[int, int, int]
"""One value each for time, height and width."""
AxisPadding = tuple[int, int]
"""The padding before and after one axis."""
Padding = tuple[AxisPadding, ...]


def pad_axis(x: Array, axis: int, padding: AxisPadding, fill_value: float = 0.0) -> Array:
    """Pads one axis with a constant.

    Args:
        x: An array of any shape.
        axis: The axis to pad.
        padding: The widths before and after. A negative width crops.
        fill_value: The value of the added elements.
    """
    widths = [(*padding, 0) if index == axis % x.ndim else (0, 0, 0) for index in range(x.ndim)]
    return lax.pad(x, jnp.array(fill_value, x.dtype), widths)


def extract_taps(
    x: Array, axis: int, size: int, stride: int, padding: AxisPadding, fill_value: float = 0.0
) -> list[Array]:
    """Returns one strided slice of `x` for each position in a sliding window.

    Args:
        x: An array of any shape.
        axis: The axis along which the window slides.
        size: The window's length.
        stride: The step between windows.
        padding: The widths to pad before and after `axis`.
        fill_value: The value of the padding.

    Returns:
        `size` arrays, each with one element per window along `axis`.
    """
    x = pad_axis(x, axis, padding, fill_value)
    slice_length = x.shape[axis] - size + 1
    return [lax.slice_in_dim(x, start, start + slice_length, stride, axis) for start in range(size)]


def stack_taps(x: Array, axis: int, size: int, stride: int, padding: AxisPadding) -> Array:
    """Concatenates the slices of `extract_taps` along the channel axis.

    Args:
        x: Shape [..., C].
        axis: The axis along which the window slides.
        size: The window's length.
        stride: The step between windows.
        padding: The widths to pad with zeros before and after `axis`.

    Returns:
        An array of shape [..., size * C], with one element per window along `axis`.
    """
    taps = extract_taps(x, axis, size=size, stride=stride, padding=padding)
    return jnp.concatenate(taps, axis=-1)
