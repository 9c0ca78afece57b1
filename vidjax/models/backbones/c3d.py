"""C3D (Tran et al., 2015), in the variant that DSM uses."""

import flax.linen as nn
from jax import Array

from vidjax.models.backbones.common import ConvNorm, Features, pool_features
from vidjax.models.layers.pooling import max_pool

_WIDTH_MULTIPLIERS = ((1,), (2,), (4, 4), (8, 8), (8, 8))
"""Each convolution's channel count as a multiple of `width`, by stage."""


class C3D(nn.Module):
    """C3D with BatchNorm, and with global average pooling in place of fc6 and fc7.

    Attributes:
        width: The first stage's channel count.
        dropout_rate: The dropout rate of the pooled feature.
    """

    width: int = 64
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
        stages = {}
        for stage, multipliers in enumerate(_WIDTH_MULTIPLIERS, start=1):
            if stage > 1:
                window = (1 if stage == 2 else 2, 2, 2)
                x = max_pool(x, window, strides=window)
            for layer, multiplier in enumerate(multipliers, start=1):
                name = f"stage{stage}_layer{layer}"
                x = ConvNorm(multiplier * self.width, (3, 3, 3), name=name)(x, use_batch_stats)
            stages[f"stage{stage}"] = x
        return pool_features(stages, self.dropout_rate, use_dropout)
