"""I3D (Carreira and Zisserman, 2017): Inception-v1 with kernels inflated in time."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vidjax.models.backbones.common import ConvNorm, Features, pool_features
from vidjax.models.layers.pooling import max_pool
from vidjax.models.layers.sliding_window import Triple

_REFERENCE_WIDTH = 64
_POOL_WINDOWS_AND_STRIDES: dict[int, tuple[Triple, Triple]] = {
    2: ((1, 3, 3), (1, 2, 2)),
    3: ((1, 3, 3), (1, 2, 2)),
    4: ((3, 3, 3), (2, 2, 2)),
    5: ((2, 2, 2), (2, 2, 2)),
}
"""The max pooling that precedes each stage."""
_BLOCK_CHANNEL_COUNTS = {
    3: ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    4: (
        (192, 96, 208, 16, 48, 64),
        (160, 112, 224, 24, 64, 64),
        (128, 128, 256, 24, 64, 64),
        (112, 144, 288, 32, 64, 64),
        (256, 160, 320, 32, 128, 128),
    ),
    5: ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
}
"""Each block's `channel_counts` at `_REFERENCE_WIDTH`, by stage."""


class InceptionBlock(nn.Module):
    """Four parallel branches whose outputs are concatenated.

    Attributes:
        channel_counts: The output channels of the six convolutions: the 1x1x1 branch, the
            reduction and the output of each of the two 3x3x3 branches, and the pooling branch.
    """

    channel_counts: tuple[int, ...]

    @nn.compact
    def __call__(self, x: Array, use_batch_stats: bool) -> Array:
        """Applies the block.

        Args:
            x: Shape [B, T, H, W, C].
            use_batch_stats: Whether BatchNorm uses the batch's statistics.

        Returns:
            An array of shape [B, T, H, W, C'].
        """

        def apply_layer(x: Array, index: int, kernel_size: Triple = (1, 1, 1)) -> Array:
            layer = ConvNorm(self.channel_counts[index], kernel_size, name=f"layer{index + 1}")
            return layer(x, use_batch_stats)

        branches = [
            apply_layer(x, 0),
            apply_layer(apply_layer(x, 1), 2, kernel_size=(3, 3, 3)),
            apply_layer(apply_layer(x, 3), 4, kernel_size=(3, 3, 3)),
            apply_layer(max_pool(x, window=(3, 3, 3), strides=(1, 1, 1)), 5),
        ]
        return jnp.concatenate(branches, axis=-1)


class I3D(nn.Module):
    """The inflated Inception-v1 backbone.

    Attributes:
        width: The stem's channel count. All other channel counts scale with it.
        dropout_rate: The dropout rate of the pooled feature.
    """

    width: int = _REFERENCE_WIDTH
    dropout_rate: float = 0.0

    @nn.compact
    def __call__(
        self, x: Array, use_batch_stats: bool = False, use_dropout: bool = False
    ) -> Features:
        """Extracts features from clips.

        Args:
            x: Normalized clips of shape [B, T, H, W, 3]. The computation uses their dtype.
            use_batch_stats: Whether BatchNorm uses the batch's statistics.
            use_dropout: Whether to apply dropout.
        """
        x = ConvNorm(self.width, (7, 7, 7), (2, 2, 2), name="stem")(x, use_batch_stats)
        stages = {"stage1": x}
        x = max_pool(x, *_POOL_WINDOWS_AND_STRIDES[2])
        x = ConvNorm(self.width, (1, 1, 1), name="stage2_layer1")(x, use_batch_stats)
        x = ConvNorm(3 * self.width, (3, 3, 3), name="stage2_layer2")(x, use_batch_stats)
        stages["stage2"] = x
        for stage, blocks in _BLOCK_CHANNEL_COUNTS.items():
            x = max_pool(x, *_POOL_WINDOWS_AND_STRIDES[stage])
            for index, reference_counts in enumerate(blocks, start=1):
                channel_counts = tuple(
                    max(count * self.width // _REFERENCE_WIDTH, 1) for count in reference_counts
                )
                block = InceptionBlock(channel_counts, name=f"stage{stage}_block{index}")
                x = block(x, use_batch_stats)
            stages[f"stage{stage}"] = x
        return pool_features(stages, self.dropout_rate, use_dropout)
