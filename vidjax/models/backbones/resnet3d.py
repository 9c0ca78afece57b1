"""The 3D ResNets R3D and R(2+1)D, with the architecture of torchvision's video models."""

import flax.linen as nn
from jax import Array

from vidjax.models.backbones.common import ConvNorm, Features, pool_features
from vidjax.models.layers.norm import Shortcut
from vidjax.models.layers.pooling import max_pool
from vidjax.models.layers.sliding_window import Triple

_STEM_KERNEL_SIZE = (3, 7, 7)
_STEM_STRIDES = (1, 2, 2)


class FactorizedConvNorm(nn.Module):
    """The (2+1)D form of `ConvNorm`: a spatial convolution followed by a temporal one.

    Attributes:
        features: The number of output channels.
        kernel_size: The combined kernel's extent in time, height and width.
        strides: The strides in time, height and width.
        hidden_features: The number of channels between the two convolutions.
        use_relu: Whether to add the shortcut and apply the final ReLU.
    """

    features: int
    kernel_size: Triple
    strides: Triple
    hidden_features: int
    use_relu: bool = True

    @nn.compact
    def __call__(self, x: Array, use_batch_stats: bool, shortcut: Shortcut | None = None) -> Array:
        """Applies both convolutions.

        Args:
            x: Shape [B, T, H, W, C].
            use_batch_stats: Whether BatchNorm uses the batch's statistics.
            shortcut: Returns the residual to add before the final ReLU.

        Returns:
            An array of shape [B, T', H', W', features].
        """
        spatial_conv = ConvNorm(
            self.hidden_features,
            kernel_size=(1, *self.kernel_size[1:]),
            strides=(1, *self.strides[1:]),
            name="space",
        )
        temporal_conv = ConvNorm(
            self.features,
            kernel_size=(self.kernel_size[0], 1, 1),
            strides=(self.strides[0], 1, 1),
            use_relu=self.use_relu,
            name="time",
        )
        return temporal_conv(spatial_conv(x, use_batch_stats), use_batch_stats, shortcut)


class ResidualBlock(nn.Module):
    """A 3D residual block.

    Attributes:
        block_type: "basic", "bottleneck" or "factorised".
        width: The inner channel count. A bottleneck block outputs four times as many.
        stride: The stride in time, height and width.
    """

    block_type: str
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, use_batch_stats: bool) -> Array:
        """Applies the block.

        Args:
            x: Shape [B, T, H, W, C].
            use_batch_stats: Whether BatchNorm uses the batch's statistics.

        Returns:
            An array of shape [B, T', H', W', C'].
        """
        strides = (self.stride, self.stride, self.stride)
        *layers, last_layer = self._make_layers(x.shape[-1], strides)
        projection = ConvNorm(
            last_layer.features, (1, 1, 1), strides, use_relu=False, name="shortcut"
        )

        def compute_shortcut() -> Array:
            if self.stride == 1 and x.shape[-1] == last_layer.features:
                return x
            return projection(x, use_batch_stats)

        y = x
        for layer in layers:
            y = layer(y, use_batch_stats)
        return last_layer(y, use_batch_stats, compute_shortcut)

    @nn.nowrap
    def _make_layers(
        self, input_channels: int, strides: Triple
    ) -> list[ConvNorm | FactorizedConvNorm]:
        width = self.width
        if self.block_type == "bottleneck":
            return [
                ConvNorm(width, (1, 1, 1), name="layer1"),
                ConvNorm(width, (3, 3, 3), strides, name="layer2"),
                ConvNorm(4 * width, (1, 1, 1), name="layer3"),
            ]
        if self.block_type == "factorised":
            # Matches the parameter count of the first 3D convolution. torchvision uses the same
            # `hidden_features` for the second convolution.
            hidden_features = 27 * input_channels * width // (9 * input_channels + 3 * width)
            return [
                FactorizedConvNorm(width, (3, 3, 3), strides, hidden_features, name="layer1"),
                FactorizedConvNorm(width, (3, 3, 3), (1, 1, 1), hidden_features, name="layer2"),
            ]
        return [
            ConvNorm(width, (3, 3, 3), strides, name="layer1"),
            ConvNorm(width, (3, 3, 3), name="layer2"),
        ]


class ResNet3D(nn.Module):
    """A stem followed by four stages of 3D residual blocks.

    Attributes:
        block_type: "basic", "bottleneck" or "factorised".
        depths: The number of blocks per stage.
        width: The stem's channel count.
        stem: "torchvision" is a 3x7x7 convolution with strides (1, 2, 2). "pooled" adds 3x3x3 max
            pooling with stride 2, which reduces the stages' computation to one eighth.
        dropout_rate: The dropout rate of the pooled feature.
    """

    block_type: str
    depths: tuple[int, int, int, int]
    width: int = 64
    stem: str = "torchvision"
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
        is_pooled = self.stem == "pooled"
        stem: nn.Module
        if self.block_type == "factorised":
            stem = FactorizedConvNorm(
                self.width,
                _STEM_KERNEL_SIZE,
                _STEM_STRIDES,
                hidden_features=max(45 * self.width // 64, 1),  # torchvision's 45 at width 64.
                use_relu=not is_pooled,
                name="stem",
            )
        else:
            stem = ConvNorm(
                self.width, _STEM_KERNEL_SIZE, _STEM_STRIDES, use_relu=not is_pooled, name="stem"
            )
        x = stem(x, use_batch_stats)
        if is_pooled:  # ReLU commutes with max pooling, and costs one eighth as much after it.
            x = nn.relu(max_pool(x))

        stages = {"stage0": x}
        for stage_index, depth in enumerate(self.depths):
            for block_index in range(depth):
                x = ResidualBlock(
                    self.block_type,
                    width=self.width * 2**stage_index,
                    stride=2 if stage_index > 0 and block_index == 0 else 1,
                    name=f"stage{stage_index + 1}_block{block_index + 1}",
                )(x, use_batch_stats)
            stages[f"stage{stage_index + 1}"] = x
        return pool_features(stages, self.dropout_rate, use_dropout)
