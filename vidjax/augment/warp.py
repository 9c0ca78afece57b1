"""Bilinear resampling at arbitrary coordinates, and the thin-plate-spline warp."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vidjax.runtime import backend

_CONTROL_POINTS_PER_SIDE = 5
_POINTS_PER_MATMUL = 1024
"""Limits the memory of `_resample_by_matmul`, which holds one image column per point."""


def resample_bilinear(image: Array, coordinates: Array) -> Array:
    """Interpolates an image bilinearly.

    Args:
        image: Shape [H, W, C].
        coordinates: Rows and columns of shape [2, ...]. They are clamped to the image.

    Returns:
        The values at `coordinates`, of shape [..., C].
    """
    height, width, channel_count = image.shape
    rows, columns = coordinates[0].clip(0, height - 1), coordinates[1].clip(0, width - 1)
    if not backend.get_backend().has_fast_gather:
        return _resample_by_matmul(image, rows, columns)
    top, left = jnp.floor(rows), jnp.floor(columns)
    row_fraction, column_fraction = (rows - top)[..., None], (columns - left)[..., None]
    top_left_index = (top * width + left).astype(jnp.int32)
    pixels = jnp.asarray(image).reshape(-1, channel_count)
    # A neighbor beyond the last row or column has zero weight, so its value is irrelevant.
    top_left, top_right, bottom_left, bottom_right = (
        pixels.take(top_left_index + offset, axis=0, mode="clip")
        for offset in (0, 1, width, width + 1)
    )
    upper = top_left + column_fraction * (top_right - top_left)
    lower = bottom_left + column_fraction * (bottom_right - bottom_left)
    return upper + row_fraction * (lower - upper)


def _resample_by_matmul(image: Array, rows: Array, columns: Array) -> Array:
    """Interpolates without gathers, by a triangle filter that is nonzero at two pixels per axis."""
    height, width, channel_count = image.shape

    def interpolate_point(point: tuple[Array, Array]) -> Array:
        row_weights = jax.nn.relu(1 - jnp.abs(jnp.arange(height) - point[0]))
        column_weights = jax.nn.relu(1 - jnp.abs(jnp.arange(width) - point[1]))
        column = jnp.einsum("w,hwc->ch", column_weights, image)
        return (column * row_weights).sum(-1)

    points = rows.ravel(), columns.ravel()
    values = lax.map(interpolate_point, points, batch_size=_POINTS_PER_MATMUL)
    return values.reshape(*rows.shape, channel_count)


def apply_thin_plate_warp(key: Array, clip: Array, strength: float = 0.05) -> Array:
    """Applies one smooth random warp to all frames, which distorts the scene but not the motion.

    Args:
        key: PRNG key.
        clip: Frames of shape [T, H, W, C].
        strength: The maximum displacement of each point of the 5x5 control grid, as a fraction of
            the frame's side.

    Returns:
        Frames of shape [T, H, W, C]. Pixels that map to outside the frame are black.
    """
    shape = (2, _CONTROL_POINTS_PER_SIDE**2)
    displacements = jax.random.uniform(key, shape, minval=-strength, maxval=strength)
    return warp_by_grid(clip, displacements)


def warp_by_grid(clip: Array, displacements: Array) -> Array:
    """Warps a clip with the thin-plate spline through a displaced 5x5 control grid.

    Args:
        clip: Frames of shape [T, H, W, C].
        displacements: The offset from each control point to the position that it samples, as a
            fraction of the frame's side, of shape [2, 25].

    Returns:
        Frames of shape [T, H, W, C]. Pixels that map to outside the frame are black.
    """
    frame_count, height, width, channel_count = clip.shape
    max_coordinates = np.array([height - 1, width - 1])[:, None, None]
    offsets = jnp.matmul(displacements, compute_spline_weights(height, width), precision="highest")
    coordinates = np.indices((height, width)) + max_coordinates * offsets.reshape(2, height, width)
    coverage = (1 - jnp.maximum(-coordinates, coordinates - max_coordinates)).clip(0, 1).prod(0)
    # With the frames stacked as channels, one lookup resamples all of them.
    stacked_frames = clip.transpose(1, 2, 0, 3).reshape(height, width, -1)
    warped = resample_bilinear(stacked_frames, coordinates) * coverage[..., None]
    return warped.reshape(height, width, frame_count, channel_count).transpose(2, 0, 1, 3)


@functools.cache
def compute_spline_weights(height: int, width: int) -> np.ndarray:
    """Computes the linear map from control point displacements to pixel displacements.

    The map is linear and constant because the control grid is fixed.

    Args:
        height: The frame's height in pixels.
        width: The frame's width in pixels.

    Returns:
        A float32 matrix of shape [25, height * width].
    """

    def make_grid(row_count: int, column_count: int) -> np.ndarray:
        axes = np.linspace(-1, 1, row_count), np.linspace(-1, 1, column_count)
        return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)

    control_points = make_grid(_CONTROL_POINTS_PER_SIDE, _CONTROL_POINTS_PER_SIDE)

    def evaluate_basis(points: np.ndarray) -> np.ndarray:
        distances = np.linalg.norm(points[:, None] - control_points, axis=-1)
        radial_terms = distances**2 * np.log(distances.clip(1e-12))
        return np.column_stack([radial_terms, np.ones(len(points)), points])

    control_basis = evaluate_basis(control_points)
    system = np.vstack([control_basis, np.pad(control_basis[:, -3:].T, ((0, 0), (0, 3)))])
    pixel_basis = evaluate_basis(make_grid(height, width))
    weights = pixel_basis @ np.linalg.inv(system)[:, : len(control_points)]
    return weights.T.astype(np.float32)
