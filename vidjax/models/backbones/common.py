"""Types, constants and building blocks that the backbones share."""

from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from vidjax.models.layers.conv import Conv3D
from vidjax.models.layers.norm import BatchNorm, Shortcut
from vidjax.models.layers.sliding_window import Triple


class PixelStatistics(NamedTuple):
    """The input normalization that a backbone's published weights expect, for RGB in [0, 1].

    Attributes:
        mean: The per-channel mean, of shape [3].
        std: The per-channel standard deviation, of shape [3].
    """

    mean: np.ndarray
    std: np.ndarray


KINETICS_PIXEL_STATISTICS = PixelStatistics(
    mean=np.array([0.43216, 0.394666, 0.37645], np.float32),
    std=np.array([0.22803, 0.22145, 0.216989], np.float32),
)
IMAGENET_PIXEL_STATISTICS = PixelStatistics(
    mean=np.array([0.485, 0.456, 0.406], np.float32),
    std=np.array([0.229, 0.224, 0.225], np.float32),
)


class Features(NamedTuple):
    """The output of every backbone.

    Attributes:
        pooled: The pooled float32 feature, of shape [B, C].
        stages: Each stage's feature map, of shape [B, T, H, W, C]. The names must sort by depth,
            because JAX sorts dictionary keys.
        sequence: A Vision Transformer's float32 feature per time step, of shape [B, T, C].
    """

    pooled: Array
    stages: dict[str, Array]
    sequence: Array | None = None


class ConvNorm(nn.Module):
    """A 3D convolution and BatchNorm, optionally followed by a residual sum and ReLU.

    Attributes:
        features: The number of output channels.
        kernel_size: The kernel's extent in time, height and width.
        strides: The strides in time, height and width.
        use_relu: Whether to add the shortcut and apply ReLU.
    """

    features: int
    kernel_size: Triple
    strides: Triple = (1, 1, 1)
    use_relu: bool = True

    @nn.compact
    def __call__(self, x: Array, use_batch_stats: bool, shortcut: Shortcut | None = None) -> Array:
        """Applies the layers.

        Args:
            x: Shape [B, T, H, W, C].
            use_batch_stats: Whether BatchNorm uses the batch's statistics.
            shortcut: Returns the residual to add before ReLU.

        Returns:
            An array of shape [B, T', H', W', features].
        """
        x = Conv3D(self.features, self.kernel_size, self.strides, name="conv")(x)
        norm = BatchNorm(name="norm")
        if self.use_relu:
            return norm.apply_with_relu(x, use_batch_stats, shortcut)
        return norm(x, use_batch_stats)


def pool_features(stages: dict[str, Array], dropout_rate: float, use_dropout: bool) -> Features:
    """Builds a backbone's output by global average pooling of its last stage, then dropout.

    Args:
        stages: Feature maps of shape [B, T, H, W, C], in order of depth.
        dropout_rate: The dropout rate of the pooled feature.
        use_dropout: Whether to apply dropout.
    """
    pooled = list(stages.values())[-1].astype(jnp.float32).mean((1, 2, 3))
    return Features(nn.Dropout(dropout_rate, deterministic=not use_dropout)(pooled), stages)
