"""Video Swin (Liu et al., CVPR 2022): attention within shifted spatiotemporal windows."""

import math
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.arithmetic import ceil_divide
from vidjax.models.backbones.common import (
    IMAGENET_PIXEL_STATISTICS,
    Features,
    PixelStatistics,
    pool_features,
)
from vidjax.models.layers.attention import attend_in_windows
from vidjax.models.layers.norm import LayerNorm
from vidjax.models.layers.patches import partition_blocks
from vidjax.models.layers.sliding_window import Triple
from vidjax.models.layers.transformer import WEIGHT_INIT, apply_dense, compute_head_count

PATCH_SIZE = (2, 4, 4)
WINDOW_SIZE = (8, 7, 7)
_HEAD_SIZE = 32
_BIAS_TABLE_SHAPE = tuple(2 * size - 1 for size in WINDOW_SIZE)
"""The number of distinct relative offsets within a window, per axis."""
_SPATIOTEMPORAL_AXES = (1, 2, 3)


def compute_relative_position_index(window_size: Triple) -> np.ndarray:
    """Computes the row of the position bias table for each pair of tokens in a window.

    Args:
        window_size: The window's extent in time, height and width, at most `WINDOW_SIZE`.

    Returns:
        An integer array of shape [L, L], where L is the number of tokens per window.
    """
    coordinates = np.indices(window_size).reshape(3, -1)
    offsets = (
        coordinates[:, :, None] - coordinates[:, None] + np.reshape(WINDOW_SIZE, (3, 1, 1)) - 1
    )
    return np.ravel_multi_index(tuple(offsets), _BIAS_TABLE_SHAPE)


class WindowAttention(nn.Module):
    """Multi-head self-attention within windows, with a relative position bias.

    Attributes:
        is_shifted: Whether to shift the windows by half their size.
    """

    is_shifted: bool

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Applies the attention and its output projection.

        Args:
            x: Tokens of shape [B, T, H, W, C].

        Returns:
            An array of shape [B, T, H, W, C].
        """
        lengths = np.array(x.shape[1:4])
        channel_count = x.shape[-1]
        head_count = compute_head_count(channel_count, _HEAD_SIZE)
        window = np.minimum(lengths, WINDOW_SIZE)
        shift = np.where(self.is_shifted & (lengths > window), window // 2, 0)
        padded_lengths = ceil_divide(lengths, window) * window
        window_size: Triple = tuple(window.tolist())
        token_count = math.prod(window_size)

        x = jnp.pad(x, [(0, 0), *((0, width) for width in padded_lengths - lengths), (0, 0)])
        windows = partition_blocks(jnp.roll(x, tuple(-shift), _SPATIOTEMPORAL_AXES), window_size)
        window_count = math.prod(windows.shape[1:4])
        qkv = apply_dense(windows, 3 * channel_count, "qkv")
        qkv = qkv.reshape(x.shape[0], window_count, token_count, 3, head_count, -1)
        queries, keys, values = jnp.unstack(qkv, axis=-3)
        bias_table = self.param(
            "position_bias", WEIGHT_INIT, (math.prod(_BIAS_TABLE_SHAPE), head_count)
        )
        bias = bias_table[compute_relative_position_index(window_size)].transpose(2, 0, 1)
        mask = None
        if shift.any():  # Tokens that the roll wrapped around are not adjacent to the others.
            is_wrapped = np.indices(padded_lengths).transpose(1, 2, 3, 0) >= padded_lengths - shift
            region_ids = jnp.asarray(is_wrapped @ [1, 2, 4])[None, ..., None]
            region_ids = partition_blocks(region_ids, window_size).reshape(-1, token_count, 1)
            mask = region_ids == region_ids.mT

        y = attend_in_windows(queries, keys, values, bias=bias, mask=mask)
        y = apply_dense(y.reshape(windows.shape), channel_count, "proj")
        y = y.reshape(*y.shape[:4], *window_size, -1)
        y = y.transpose(0, 1, 4, 2, 5, 3, 6, 7).reshape(x.shape)
        y = jnp.roll(y, tuple(shift), _SPATIOTEMPORAL_AXES)
        return y[:, : lengths[0], : lengths[1], : lengths[2]]


class SwinBlock(nn.Module):
    """A pre-norm transformer block with window attention.

    Attributes:
        is_shifted: Whether to shift the windows by half their size.
        drop_path_rate: The probability of dropping each residual branch (stochastic depth).
    """

    is_shifted: bool
    drop_path_rate: float

    @nn.compact
    def __call__(self, x: Array, use_dropout: bool) -> Array:
        """Applies the block.

        Args:
            x: Tokens of shape [B, T, H, W, C].
            use_dropout: Whether to apply stochastic depth.

        Returns:
            An array of shape [B, T, H, W, C].
        """
        drop_path = nn.Dropout(
            self.drop_path_rate, broadcast_dims=(1, 2, 3, 4), deterministic=not use_dropout
        )
        attention = WindowAttention(self.is_shifted, name="attention")
        x += drop_path(attention(LayerNorm(name="norm1")(x)))
        hidden = apply_dense(LayerNorm(name="norm2")(x), 4 * x.shape[-1], "hidden")
        hidden = jax.nn.gelu(hidden, approximate=False)
        return x + drop_path(apply_dense(hidden, x.shape[-1], "out"))


class _PatchMerging(nn.Module):
    """Halves the height and width, and doubles the channel count."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        # The published weights expect each 2x2 block in column-major order.
        blocks = partition_blocks(x, (1, 2, 2))[..., (0, 2, 1, 3), :]
        merged = LayerNorm(name="norm")(blocks.reshape(*blocks.shape[:4], -1))
        return apply_dense(merged, 2 * x.shape[-1], "reduction", use_bias=False)


class VideoSwin(nn.Module):
    """The Video Swin Transformer backbone.

    Attributes:
        depths: The number of blocks per stage.
        width_multiplier: The first stage has `width_multiplier * width` channels.
        drop_path_rate: The last block's stochastic depth rate, which rises linearly from zero.
        width: The base channel count. The default gives the paper's model sizes.
        dropout_rate: The dropout rate of the pooled feature.
        pixel_statistics: The input normalization of the published weights.
    """

    depths: tuple[int, ...]
    width_multiplier: float
    drop_path_rate: float
    width: int = 64
    dropout_rate: float = 0.0
    pixel_statistics: ClassVar[PixelStatistics] = IMAGENET_PIXEL_STATISTICS

    @nn.compact
    def __call__(
        self, x: Array, use_batch_stats: bool = False, use_dropout: bool = False
    ) -> Features:
        """Extracts features from clips.

        Args:
            x: Normalized clips of shape [B, T, H, W, 3]. The computation uses their dtype.
            use_batch_stats: Unused, since the network has no BatchNorm.
            use_dropout: Whether to apply dropout and stochastic depth.
        """
        patches = partition_blocks(x, PATCH_SIZE)
        patches = patches.reshape(*patches.shape[:4], -1)
        x = apply_dense(patches, round(self.width_multiplier * self.width), "stem")
        x = LayerNorm(name="stem_norm")(x)
        stages = {"stage0": x}
        drop_path_rates = iter(np.linspace(0, self.drop_path_rate, sum(self.depths)).tolist())
        for stage, depth in enumerate(self.depths, start=1):
            for block_index in range(depth):
                x = SwinBlock(
                    is_shifted=block_index % 2 == 1,
                    drop_path_rate=next(drop_path_rates),
                    name=f"stage{stage}_block{block_index + 1}",
                )(x, use_dropout)
            if stage == len(self.depths):
                stages[f"stage{stage}"] = LayerNorm(name=f"stage{stage}_norm")(x)
            else:
                stages[f"stage{stage}"] = x
                x = _PatchMerging(name=f"stage{stage}_merge")(x)
        return pool_features(stages, self.dropout_rate, use_dropout)
