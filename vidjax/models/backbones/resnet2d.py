"""The image ResNet (He et al., 2016), applied to each frame, with PyTorch's layer names."""

from collections.abc import Callable
from typing import ClassVar

import flax.linen as nn
from jax import Array

from vidjax.models.backbones.common import (
    IMAGENET_PIXEL_STATISTICS,
    Features,
    PixelStatistics,
    pool_features,
)
from vidjax.models.layers.conv import FrameConv
from vidjax.models.layers.norm import BatchNorm
from vidjax.models.layers.pooling import max_pool

TemporalMixerFactory = Callable[..., nn.Module]
"""Creates a module that mixes frames, and is called as `module(x, use_batch_stats)`."""


class _ProjectionShortcut(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, use_batch_stats: bool) -> Array:
        x = FrameConv(self.features, (1, 1), self.stride, name="0")(x)
        return BatchNorm(name="1")(x, use_batch_stats)


class _ResidualBlock(nn.Module):
    use_bottleneck: bool
    width: int
    stride: int
    temporal_mixer: TemporalMixerFactory | None

    @nn.compact
    def __call__(self, x: Array, use_batch_stats: bool) -> Array:
        width = self.width
        # Each layer is (features, kernel_size, stride).
        if self.use_bottleneck:
            layers = [(width, (1, 1), 1), (width, (3, 3), self.stride), (4 * width, (1, 1), 1)]
        else:
            layers = [(width, (3, 3), self.stride), (width, (3, 3), 1)]
        channel_count = layers[-1][0]
        projection = _ProjectionShortcut(channel_count, self.stride, name="downsample")

        def compute_shortcut() -> Array:
            is_identity = self.stride == 1 and x.shape[-1] == channel_count
            return x if is_identity else projection(x, use_batch_stats)

        y = x
        for index, (features, kernel_size, stride) in enumerate(layers, start=1):
            y = FrameConv(features, kernel_size, stride, name=f"conv{index}")(y)
            shortcut = compute_shortcut if index == len(layers) else None
            y = BatchNorm(name=f"bn{index}").apply_with_relu(y, use_batch_stats, shortcut)
            if index == 1 and self.temporal_mixer:
                y = self.temporal_mixer(name="mixer")(y, use_batch_stats)
        return y


class _Stage(_ResidualBlock):
    """A sequence of `depth` residual blocks, of which only the first has a stride."""

    depth: int

    @nn.compact
    def __call__(self, x: Array, use_batch_stats: bool) -> Array:
        for index in range(self.depth):
            block = _ResidualBlock(
                use_bottleneck=self.use_bottleneck,
                width=self.width,
                stride=self.stride if index == 0 else 1,
                temporal_mixer=self.temporal_mixer,
                name=str(index),
            )
            x = block(x, use_batch_stats)
        return x


class ImageResNet(nn.Module):
    """A 2D ResNet whose frames interact only in `temporal_mixer` and in the final pooling.

    Attributes:
        use_bottleneck: Whether to use bottleneck blocks instead of basic blocks.
        depths: The number of blocks per stage.
        width: The stem's channel count.
        dropout_rate: The dropout rate of the pooled feature.
        temporal_mixer: Creates the module that follows each block's first convolution, if any.
        pixel_statistics: The input normalization of the published weights.
    """

    use_bottleneck: bool = True
    depths: tuple[int, ...] = (3, 4, 6, 3)
    width: int = 64
    dropout_rate: float = 0.0
    temporal_mixer: TemporalMixerFactory | None = None
    pixel_statistics: ClassVar[PixelStatistics] = IMAGENET_PIXEL_STATISTICS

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
        x = FrameConv(self.width, (7, 7), stride=2, name="conv1")(x)
        x = BatchNorm(name="bn1")(x, use_batch_stats)
        x = nn.relu(max_pool(x, (1, 3, 3), (1, 2, 2)))
        stages = {"stage0": x}
        for stage, depth in enumerate(self.depths, start=1):
            x = _Stage(
                use_bottleneck=self.use_bottleneck,
                width=self.width * 2 ** (stage - 1),
                stride=1 if stage == 1 else 2,
                temporal_mixer=self.temporal_mixer,
                depth=depth,
                name=f"layer{stage}",
            )(x, use_batch_stats)
            stages[f"stage{stage}"] = x
        return pool_features(stages, self.dropout_rate, use_dropout)
