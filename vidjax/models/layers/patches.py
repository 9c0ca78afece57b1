"""Partitions clips into patches, and encodes the patches' positions."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.arithmetic import ceil_divide
from vidjax.models.layers.sliding_window import Triple

_CUBIC_COEFFICIENT = -0.75
"""PyTorch's parameter of the cubic convolution kernel. `jax.image.resize` uses -0.5."""
_ROTARY_BASE = 10_000


def partition_blocks(x: Array, block_size: Triple) -> Array:
    """Splits a feature map into non-overlapping blocks, and pads it with zeros as needed.

    Args:
        x: Shape [B, T, H, W, C].
        block_size: The extent (t, h, w) of a block.

    Returns:
        An array of shape [B, T / t, H / h, W / w, t * h * w, C].
    """
    lengths = x.shape[1:4]
    block_counts = [
        ceil_divide(length, size) for length, size in zip(lengths, block_size, strict=True)
    ]
    padding = [
        (0, count * size - length)
        for count, size, length in zip(block_counts, block_size, lengths, strict=True)
    ]
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    x = x.reshape(x.shape[0], *np.ravel([block_counts, block_size], "F"), -1)
    x = x.transpose(0, 1, 3, 5, 2, 4, 6, 7)
    return x.reshape(x.shape[0], *block_counts, math.prod(block_size), -1)


def interpolate_positions(embeddings: Array, lengths: tuple[int, ...]) -> Array:
    """Resizes a grid of position embeddings, as PyTorch's bicubic interpolation does.

    Args:
        embeddings: Shape [..., C], with one leading axis per element of `lengths`.
        lengths: The target length of each leading axis.

    Returns:
        An array of shape [*lengths, C].
    """
    for axis, length in enumerate(lengths):
        if length != embeddings.shape[axis]:
            weights = _make_cubic_weights(embeddings.shape[axis], length)
            embeddings = jnp.moveaxis(jnp.tensordot(weights, embeddings, (1, axis)), 0, axis)
    return embeddings


def _make_cubic_weights(source_length: int, target_length: int) -> np.ndarray:
    """Returns a [target_length, source_length] matrix, with clamped edges and no antialiasing."""
    centers = (np.arange(target_length)[:, None] + 0.5) * source_length / target_length - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    distances = np.abs(taps - centers)
    inner = np.polyval([_CUBIC_COEFFICIENT + 2, -_CUBIC_COEFFICIENT - 3, 0, 1], distances)
    outer = _CUBIC_COEFFICIENT * np.polyval([1, -5, 8, -4], distances)
    one_hot = np.eye(source_length)[taps.clip(0, source_length - 1)]
    weights = np.where(distances <= 1, inner, outer)
    return (weights[..., None] * one_hot).sum(1).astype(np.float32)


def compute_rotary_angles(grid_size: Triple, head_size: int) -> np.ndarray:
    """Computes V-JEPA 2's rotary angles, which give a third of a head's channels to each axis.

    The frequencies are tiled, not interleaved, so the two channels of a pair have different
    angles. The published weights were trained that way.

    Args:
        grid_size: The number of tokens in time, height and width.
        head_size: The number of channels per attention head.

    Returns:
        Angles in radians, of shape [L, head_size], for the L tokens in row-major order.
    """
    frequency_count = head_size // 6
    frequencies = np.tile(_ROTARY_BASE ** -(np.arange(frequency_count) / frequency_count), 2)
    coordinates = np.indices(grid_size).reshape(3, -1).T
    angles = (coordinates[..., None] * frequencies).reshape(len(coordinates), -1)
    return np.pad(angles, [(0, 0), (0, head_size - angles.shape[1])]).astype(np.float32)


def rotate_channel_pairs(x: Array, angles: np.ndarray) -> Array:
    """Applies a rotary position embedding to queries or keys.

    Args:
        x: Shape [..., L, heads, D].
        angles: Shape [L, D], in radians.

    Returns:
        An array with the shape and dtype of `x`.
    """
    orthogonal = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return (x * jnp.cos(angles)[:, None] + orthogonal * jnp.sin(angles)[:, None]).astype(x.dtype)
