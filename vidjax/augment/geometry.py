"""Crops, flips and rotations."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from vidjax.runtime import backend


class Box(NamedTuple):
    """A rectangle in pixels, with fractional coordinates.

    Attributes:
        top: The distance from the frame's top edge.
        left: The distance from the frame's left edge.
        height: The vertical extent.
        width: The horizontal extent.
    """

    top: Array
    left: Array
    height: Array
    width: Array


def sample_crop_box(key: Array, frame_size: Array, min_area: float, max_aspect: float) -> Box:
    """Samples a box with a random area, aspect ratio and position.

    A box that exceeds the frame is scaled down, which preserves the sampled aspect ratio.

    Args:
        key: PRNG key.
        frame_size: The frame's height and width, of shape [2].
        min_area: The minimum area, as a fraction of the frame's.
        max_aspect: The aspect ratio is log-uniform in [1 / `max_aspect`, `max_aspect`].
    """
    area_draw, aspect_draw, top_draw, left_draw = jax.random.uniform(key, (4,))
    side = jnp.sqrt((min_area + area_draw * (1 - min_area)) * frame_size[0] * frame_size[1])
    sqrt_aspect = max_aspect ** (aspect_draw - 0.5)
    box_size = jnp.stack([side / sqrt_aspect, side * sqrt_aspect])
    height, width = box_size * jnp.minimum((frame_size / box_size).min(), 1.0)
    return Box(
        top=top_draw * (frame_size[0] - height),
        left=left_draw * (frame_size[1] - width),
        height=height,
        width=width,
    )


def compute_center_box(frame_size: Array, side_fraction: float) -> Box:
    """Returns a square at the center of a frame.

    Args:
        frame_size: The frame's height and width, of shape [2].
        side_fraction: The square's side, as a fraction of the frame's shorter side.
    """
    side = frame_size.min() * side_fraction
    return Box(
        top=(frame_size[0] - side) / 2, left=(frame_size[1] - side) / 2, height=side, width=side
    )


def crop_and_resize(
    clip: Array,
    frame_size: Array,
    box: Box,
    output_side: int,
    flip: ArrayLike = False,
    origin: Array | None = None,
) -> Array:
    """Crops a box and resizes it to a square with antialiasing, as two matrix multiplications.

    Args:
        clip: Frames of shape [T, H, W, C], which may be padded at the bottom and the right.
        frame_size: The unpadded height and width, of shape [2]. Padding never affects the result.
        box: The region to crop.
        output_side: The output's height and width in pixels.
        flip: Scalar. If True, mirrors the output horizontally.
        origin: A row and a column, of shape [2]. If set, pixels before them are also padding.

    Returns:
        A float32 array of shape [T, output_side, output_side, C], in the value range of `clip`.
    """
    frame_count, height, width, channel_count = clip.shape
    min_row, min_column = (None, None) if origin is None else origin
    row_weights = _make_resize_matrix(
        box.top,
        box.height,
        valid_range=(min_row, frame_size[0]),
        input_size=height,
        output_size=output_side,
    )
    column_weights = _make_resize_matrix(
        box.left,
        box.width,
        valid_range=(min_column, frame_size[1]),
        input_size=width,
        output_size=output_side,
    )
    column_weights = jnp.where(flip, column_weights[::-1], column_weights)
    # With the rows first and the columns last, no transpose is needed between the two matmuls.
    pixels = clip.transpose(1, 0, 3, 2).reshape(height, -1)
    # Only uint8 values are guaranteed to be within float16's range.
    dtype = backend.get_backend().resize_dtype if clip.dtype == jnp.uint8 else "float32"
    row_weights, pixels, column_weights = (
        x.astype(dtype) for x in (row_weights, pixels, column_weights)
    )
    resized = ((row_weights @ pixels).reshape(-1, width) @ column_weights.T).astype(jnp.float32)
    return resized.reshape(output_side, frame_count, channel_count, output_side).transpose(
        1, 0, 3, 2
    )


def rotate_clip(clip: Array, quarter_turns: Array) -> Array:
    """Rotates a square clip counterclockwise.

    Args:
        clip: Frames of shape [T, S, S, C].
        quarter_turns: Scalar. The angle in multiples of 90 degrees.

    Returns:
        Frames of shape [T, S, S, C].
    """
    clip = jnp.where(quarter_turns % 2 == 1, jnp.rot90(clip, 1, axes=(1, 2)), clip)
    return jnp.where(quarter_turns % 4 >= 2, clip[:, ::-1, ::-1], clip)


def _make_resize_matrix(
    start: Array,
    length: Array,
    *,
    valid_range: tuple[Array | None, Array],
    input_size: int,
    output_size: int,
) -> Array:
    """Returns [output_size, input_size] weights of a triangle filter, widened when downscaling."""
    scale = length / output_size
    output_centers = start + (jnp.arange(output_size) + 0.5) * scale
    input_centers = jnp.arange(input_size) + 0.5
    distances = jnp.abs(output_centers[:, None] - input_centers)
    weights = jax.nn.relu(1 - distances / jnp.maximum(scale, 1))
    valid_start, valid_stop = valid_range
    weights = jnp.where(input_centers < valid_stop, weights, 0)
    if valid_start is not None:
        weights = jnp.where(input_centers > valid_start, weights, 0)
    weight_sums = weights.sum(1, keepdims=True)
    if backend.get_backend().platform == "gpu":
        # XLA would match the division as a softmax, and search its tilings for over a minute.
        weight_sums = jax.lax.optimization_barrier(weight_sums)
    return weights / weight_sums
