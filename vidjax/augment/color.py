"""Color jitter and grayscale conversion, combined into one affine map per clip."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

_RGB_TO_YIQ = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def jitter_color(
    key: Array,
    clip: Array,
    brightness: ArrayLike,
    contrast: ArrayLike,
    saturation: ArrayLike,
    hue: ArrayLike,
    to_grayscale: ArrayLike = False,
) -> Array:
    """Applies one random color transform to all frames of a clip.

    Args:
        key: PRNG key.
        clip: RGB values in [0, 1], of shape [T, H, W, 3].
        brightness: Scalar. The brightness factor is drawn from `1 ± brightness`.
        contrast: Scalar. The contrast factor is drawn from `1 ± contrast`.
        saturation: Scalar. The saturation factor is drawn from `1 ± saturation`.
        hue: Scalar. The maximum hue rotation, as a fraction of a full circle.
        to_grayscale: Scalar. If True, removes all color.

    Returns:
        RGB values in [0, 1], of shape [T, H, W, 3].
    """
    perturbations = jax.random.uniform(key, (4,), minval=-1) * jnp.array(
        [brightness, contrast, saturation, hue]
    )
    brightness_factor, contrast_factor, saturation_factor = 1 + perturbations[:3]
    saturation_factor = jnp.where(to_grayscale, 0.0, saturation_factor)
    hue_angle = 2 * jnp.pi * perturbations[3]
    scaled_cos = saturation_factor * jnp.cos(hue_angle)
    scaled_sin = saturation_factor * jnp.sin(hue_angle)
    yiq_matrix = jnp.array([[1, 0, 0], [0, scaled_cos, -scaled_sin], [0, scaled_sin, scaled_cos]])
    yiq_to_rgb = np.linalg.inv(_RGB_TO_YIQ)
    rgb_matrix = (
        brightness_factor
        * contrast_factor
        * jnp.einsum("ab,bc,cd->ad", yiq_to_rgb, yiq_matrix, _RGB_TO_YIQ, precision="highest")
    )
    mean_luma = (clip.reshape(-1, 3).mean(0) * _RGB_TO_YIQ[0]).sum()
    offset = brightness_factor * (1 - contrast_factor) * mean_luma
    # An explicit sum fuses with adjacent operations. A matmul with inner size 3 would not.
    transformed = sum(clip[..., channel, None] * rgb_matrix[:, channel] for channel in range(3))
    return jnp.clip(transformed + offset, 0.0, 1.0)
