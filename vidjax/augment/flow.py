"""Dense optical flow on the device, and DSM's flow scaling augmentation."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vidjax.augment.warp import resample_bilinear

_MIN_PYRAMID_SIDE_PIXELS = 10
_WINDOW_SIGMA_PIXELS = 2.5
_DAMPING = 2e-4
"""Regularizes the flow toward its previous estimate, which regions without texture then keep."""


def compute_optical_flow(clip: Array) -> Array:
    """Estimates the flow from each frame to the next, with coarse-to-fine Lucas-Kanade.

    The finest pyramid level has half the clip's resolution.

    Args:
        clip: RGB values in [0, 1], of shape [T, H, W, 3].

    Returns:
        Signed displacements in pixels, of shape [T - 1, 2, H, W]: down, then to the right.
    """
    pyramid = [_downsample_by_two(clip.mean(-1))]
    while min(pyramid[-1].shape[1:]) >= 2 * _MIN_PYRAMID_SIDE_PIXELS:
        pyramid.append(_downsample_by_two(pyramid[-1]))
    flow = jnp.zeros((len(clip) - 1, 2, *pyramid[-1].shape[1:]))
    for gray_frames in reversed(pyramid):
        flow = _resize_flow(flow, gray_frames.shape[1:])
        iteration_count = 1 if gray_frames is pyramid[0] else 2
        for _ in range(iteration_count):
            flow = jax.vmap(_refine_flow)(gray_frames[:-1], gray_frames[1:], flow)
    return _resize_flow(flow, clip.shape[1:3])


def scale_motion(key: Array, clip: Array, max_factor: float = 5.0) -> Array:
    """Scales the motion by a random factor per time step, which preserves the scene.

    Args:
        key: PRNG key.
        clip: RGB values in [0, 1], of shape [T, H, W, 3].
        max_factor: Factors are drawn uniformly from [0, `max_factor`).

    Returns:
        A clip of shape [T, H, W, 3].
    """
    return warp_by_scaled_flow(clip, jax.random.uniform(key, (len(clip) - 1,), maxval=max_factor))


def warp_by_scaled_flow(clip: Array, factors: Array) -> Array:
    """Synthesizes each frame by warping its predecessor along the scaled flow between them.

    Args:
        clip: RGB values in [0, 1], of shape [T, H, W, 3].
        factors: The flow's multiplier per time step, of shape [T - 1].

    Returns:
        A clip of shape [T, H, W, 3], whose first frame is unchanged.
    """
    scaled_flow = factors[:, None, None, None] * compute_optical_flow(clip)
    coordinates = jnp.indices(clip.shape[1:3]) - scaled_flow
    return jnp.concatenate([clip[:1], jax.vmap(resample_bilinear)(clip[:-1], coordinates)])


def _refine_flow(frame: Array, next_frame: Array, flow: Array) -> Array:
    """Runs one least-squares step on [H, W] frames and a [2, H, W] flow.

    Each window solves for the total flow instead of an increment, which keeps the result smooth.
    """
    with jax.default_matmul_precision("highest"):  # The step depends on small differences.
        warped = resample_bilinear(next_frame[..., None], jnp.indices(frame.shape) + flow)[..., 0]
    dy, dx = jnp.gradient((frame + warped) / 2)
    residual = frame - warped + dy * flow[0] + dx * flow[1]
    # The normal equations per pixel: [[a_yy, a_yx], [a_yx, a_xx]] @ flow = [b_y, b_x].
    a_yy, a_yx, a_xx, b_y, b_x = _apply_gaussian_blur(
        jnp.stack([dy * dy, dy * dx, dx * dx, dy * residual, dx * residual])
    )
    a_yy, a_xx = a_yy + _DAMPING, a_xx + _DAMPING
    b_y, b_x = b_y + _DAMPING * flow[0], b_x + _DAMPING * flow[1]
    numerators = jnp.stack([a_xx * b_y - a_yx * b_x, a_yy * b_x - a_yx * b_y])
    determinant = a_yy * a_xx - a_yx * a_yx
    return numerators / jnp.maximum(determinant, _DAMPING**2)


def _apply_gaussian_blur(images: Array) -> Array:
    """Blurs [N, H, W] images with one matrix product per axis."""

    def make_blur_matrix(size: int) -> np.ndarray:
        offsets = np.subtract.outer(np.arange(size), np.arange(size))
        gaussian = np.exp(-0.5 * (offsets / _WINDOW_SIGMA_PIXELS) ** 2)
        return (gaussian / gaussian.sum(0)).astype(np.float32)

    row_weights, column_weights = map(make_blur_matrix, images.shape[-2:])
    return jnp.einsum("nhw,hy,wx->nyx", images, row_weights, column_weights, precision="highest")


def _downsample_by_two(gray_frames: Array) -> Array:
    frame_count, height, width = gray_frames.shape
    return jax.image.resize(gray_frames, (frame_count, height // 2, width // 2), "linear")


def _resize_flow(flow: Array, output_size: tuple[int, ...]) -> Array:
    scale = np.divide(output_size, flow.shape[2:])[:, None, None]
    return jax.image.resize(flow * scale, (*flow.shape[:2], *output_size), "linear")
