"""The Vision Transformer of X-CLIP, DINOv2 and V-JEPA 2."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vidjax.models.backbones.common import IMAGENET_PIXEL_STATISTICS, Features, PixelStatistics
from vidjax.models.layers.norm import LayerNorm
from vidjax.models.layers.patches import (
    compute_rotary_angles,
    interpolate_positions,
    partition_blocks,
)
from vidjax.models.layers.transformer import (
    WEIGHT_INIT,
    BlockSpec,
    TransformerBlock,
    apply_dense,
    compute_head_count,
)

_STAGE_COUNT = 4


def list_block_names(depth: int) -> list[str]:
    """Returns the module names of a Vision Transformer's blocks, which form four equal stages.

    Args:
        depth: The number of blocks.
    """
    return [f"stage{index * _STAGE_COUNT // depth + 1}_block{index + 1}" for index in range(depth)]


class _PatchGrid(nn.Module):
    """The identity. Hooks intercept it to read or perturb the patch tokens as a feature map."""

    def __call__(self, feature_map: Array) -> Array:
        return feature_map


class TemporalTransformer(nn.Module):
    """X-CLIP's multi-frame integration, which maps frame features to a text-aligned embedding.

    Attributes:
        width: The dimension of the embedding.
        depth: The number of blocks.
        block: The blocks' hyperparameters.
        position_count: The number of position embeddings. They are interpolated to T frames.
    """

    width: int
    depth: int
    block: BlockSpec
    position_count: int

    @nn.compact
    def __call__(self, frame_features: Array) -> Array:
        """Integrates the frames.

        Args:
            frame_features: Shape [B, T, C].

        Returns:
            An array of shape [B, width].
        """
        projected = apply_dense(frame_features, self.width, "projection", use_bias=False)
        positions = self.param("positions", WEIGHT_INIT, (self.position_count, self.width))
        x = projected + interpolate_positions(positions, projected.shape[1:2])
        for index in range(self.depth):
            x = TransformerBlock(self.block, name=f"block{index + 1}")(x)
        return (x + projected).mean(1)


class VisionTransformer(nn.Module):
    """A Vision Transformer on clips. The defaults are those of ViT-B/16.

    With `tubelet_size`, all tokens of a clip form one sequence with rotary positions. Otherwise
    each frame is a sequence with a class token and learned positions.

    Attributes:
        width: The dimension of a token.
        depth: The number of blocks.
        head_size: The number of channels per attention head.
        mlp_ratio: The output dimension of each MLP's first layer, divided by `width`.
        activation: The MLP's activation: "gelu", "quick_gelu" or "swiglu".
        epsilon: The epsilon of LayerNorm.
        patch_size: The side of a patch in pixels.
        tubelet_size: The number of frames per token, or zero for one sequence per frame.
        position_side: The side of the learned position grid, which is interpolated to the input.
        has_layer_scale: Whether each residual branch has a learned scale, as in DINOv2.
        has_messages: Whether the input tokens are normalized and the frames exchange message
            tokens, as in X-CLIP.
        temporal_width: The width of the `TemporalTransformer`, or zero to average the frames.
        temporal_depth: Its number of blocks.
        temporal_head_count: Its number of attention heads.
        temporal_mlp_dim: The hidden dimension of its MLPs.
        temporal_position_count: Its number of position embeddings.
        dropout_rate: The dropout rate of the pooled feature.
        pixel_statistics: The input normalization of the published weights.
    """

    width: int = 768
    depth: int = 12
    head_size: int = 64
    mlp_ratio: float = 4.0
    activation: str = "gelu"
    epsilon: float = 1e-6
    patch_size: int = 16
    tubelet_size: int = 0
    position_side: int = 14
    has_layer_scale: bool = False
    has_messages: bool = False
    temporal_width: int = 0
    temporal_depth: int = 1
    temporal_head_count: int = 8
    temporal_mlp_dim: int = 2048
    temporal_position_count: int = 8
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
            use_dropout: Whether to apply dropout.
        """
        patches = self._embed_patches(x)
        batch_size, step_count, height, width, _ = patches.shape
        head_count = compute_head_count(self.width, self.head_size)
        # Sequences keep the rank of a feature map, by which normalization layers are hooked.
        if self.tubelet_size:
            tokens = patches.reshape(batch_size, 1, 1, -1, self.width)
            angles = compute_rotary_angles((step_count, height, width), self.width // head_count)
        else:
            tokens, angles = self._make_frame_sequences(patches), None
        first_patch_index = 0 if self.tubelet_size else 1

        def get_feature_map(tokens: Array) -> Array:
            return tokens[..., first_patch_index:, :].reshape(patches.shape)

        block = BlockSpec(
            head_count=head_count,
            mlp_dim=round(self.mlp_ratio * self.width),
            activation=self.activation,
            epsilon=self.epsilon,
            has_layer_scale=self.has_layer_scale,
            has_messages=self.has_messages,
        )
        stages = {"stage0": patches}
        *early_names, last_name = list_block_names(self.depth)
        for name in early_names:
            tokens = TransformerBlock(block, name=name)(tokens, rotary_angles=angles)
            stages[name.partition("_")[0]] = get_feature_map(tokens)
        # After the last block, the patch tokens would no longer affect a class token.
        feature_map = _PatchGrid(name="patch_grid")(get_feature_map(tokens))
        tokens = tokens.at[..., first_patch_index:, :].set(
            feature_map.reshape(*tokens.shape[:3], -1, self.width)
        )
        tokens = TransformerBlock(block, name=last_name)(tokens, rotary_angles=angles)
        tokens = LayerNorm(self.epsilon, name=f"stage{_STAGE_COUNT}_norm")(tokens)
        stages[f"stage{_STAGE_COUNT}"] = get_feature_map(tokens)

        tokens = tokens.astype(jnp.float32)
        sequence = get_feature_map(tokens).mean((2, 3)) if self.tubelet_size else tokens[:, :, 0, 0]
        pooled = nn.Dropout(self.dropout_rate, deterministic=not use_dropout)(self._pool(sequence))
        return Features(pooled, stages, sequence)

    @nn.nowrap
    def _embed_patches(self, x: Array) -> Array:
        """Returns [B, t, h, w, width]. As in a convolution, incomplete patches are dropped."""
        block_size = (max(self.tubelet_size, 1), self.patch_size, self.patch_size)
        slices = [
            slice(max(length // size, 1) * size)
            for length, size in zip(x.shape[1:4], block_size, strict=True)
        ]
        patches = partition_blocks(x[:, *slices], block_size)
        return apply_dense(patches.reshape(*patches.shape[:4], -1), self.width, "stem")

    @nn.nowrap
    def _make_frame_sequences(self, patches: Array) -> Array:
        """Adds positions, and prepends a class token per frame. Returns [B, T, 1, L, width]."""
        side = self.position_side
        positions = self.param("positions", WEIGHT_INIT, (side, side, self.width))
        patches += interpolate_positions(positions, patches.shape[2:4]).astype(patches.dtype)
        class_token = self.param("class_token", WEIGHT_INIT, (self.width,)).astype(patches.dtype)
        class_tokens = jnp.broadcast_to(class_token, (*patches.shape[:2], 1, 1, self.width))
        patch_tokens = patches.reshape(*patches.shape[:2], 1, -1, self.width)
        tokens = jnp.concatenate([class_tokens, patch_tokens], -2)
        return LayerNorm(self.epsilon, name="stem_norm")(tokens) if self.has_messages else tokens

    @nn.nowrap
    def _pool(self, sequence: Array) -> Array:
        if not self.temporal_width:
            return sequence.mean(1)
        return TemporalTransformer(
            width=self.temporal_width,
            depth=self.temporal_depth,
            block=BlockSpec(
                self.temporal_head_count, self.temporal_mlp_dim, self.activation, self.epsilon
            ),
            position_count=self.temporal_position_count,
            name="temporal",
        )(sequence)
