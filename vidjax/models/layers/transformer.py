"""The transformer block that the Vision Transformer and the text encoder share."""

import dataclasses
import functools
import math
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vidjax.models.layers.attention import attend_in_windows
from vidjax.models.layers.norm import LayerNorm
from vidjax.models.layers.patches import rotate_channel_pairs

WEIGHT_INIT = nn.initializers.truncated_normal(0.02)
_QUICK_GELU_SLOPE = 1.702


def _apply_swiglu(x: Array) -> Array:
    gate, values = jnp.split(x, 2, -1)
    return nn.silu(gate) * values


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "quick_gelu": lambda x: x * nn.sigmoid(_QUICK_GELU_SLOPE * x),
    "swiglu": _apply_swiglu,
}


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """The hyperparameters of a transformer block.

    Attributes:
        head_count: The number of attention heads.
        mlp_dim: The output dimension of the MLP's first layer. "swiglu" halves it.
        activation: A key of `ACTIVATIONS`.
        epsilon: The epsilon of LayerNorm.
        has_layer_scale: Whether each residual branch has a learned scale per channel.
        has_messages: Whether the frames exchange message tokens, as in X-CLIP.
    """

    head_count: int
    mlp_dim: int
    activation: str
    epsilon: float
    has_layer_scale: bool = False
    has_messages: bool = False


def compute_head_count(channel_count: int, head_size: int) -> int:
    """Returns the number of attention heads, which divides `channel_count`.

    Args:
        channel_count: The dimension of a token.
        head_size: The number of channels per head, if it divides `channel_count`.
    """
    return math.gcd(channel_count, max(channel_count // head_size, 1))


def apply_dense(x: Array, features: int, name: str, use_bias: bool = True) -> Array:
    """Creates and applies a dense layer that computes in the dtype of `x`.

    Args:
        x: Shape [..., C].
        features: The number of output channels.
        name: The layer's name in the calling module.
        use_bias: Whether the layer has a bias.

    Returns:
        An array of shape [..., features].
    """
    layer = nn.Dense(features, use_bias=use_bias, dtype=x.dtype, kernel_init=WEIGHT_INIT, name=name)
    return layer(x)


class SelfAttention(nn.Module):
    """Multi-head self-attention.

    Attributes:
        head_count: The number of heads.
    """

    head_count: int

    @nn.compact
    def __call__(
        self, x: Array, bias: Array | None = None, rotary_angles: np.ndarray | None = None
    ) -> Array:
        """Applies the attention and its output projection.

        Args:
            x: Sequences of L tokens, of shape [B, ..., L, C].
            bias: Shape [1, L, L], added to the logits.
            rotary_angles: The angles of a rotary position embedding, of shape [L, C / head_count].

        Returns:
            An array with the shape of `x`.
        """
        token_count, channel_count = x.shape[-2:]
        qkv = apply_dense(x, 3 * channel_count, "qkv").reshape(
            x.shape[0], -1, token_count, 3, self.head_count, channel_count // self.head_count
        )
        queries, keys, values = jnp.unstack(qkv, axis=-3)
        if rotary_angles is not None:
            queries = rotate_channel_pairs(queries, rotary_angles)
            keys = rotate_channel_pairs(keys, rotary_angles)
        attended = attend_in_windows(queries, keys, values, bias=bias)
        return apply_dense(attended.reshape(x.shape), channel_count, "proj")


class TransformerBlock(nn.Module):
    """A pre-norm transformer block.

    Attributes:
        spec: The block's hyperparameters.
    """

    spec: BlockSpec

    @nn.compact
    def __call__(
        self, x: Array, bias: Array | None = None, rotary_angles: np.ndarray | None = None
    ) -> Array:
        """Applies the block.

        Args:
            x: Sequences of L tokens, of shape [B, ..., L, C]. With `spec.has_messages`, the shape
                is [B, T, 1, L, C], and each sequence starts with its class token.
            bias: Shape [1, L, L], added to the attention logits.
            rotary_angles: The angles of a rotary position embedding, of shape [L, head_size].

        Returns:
            An array with the shape of `x`.
        """
        spec = self.spec
        token_count, channel_count = x.shape[-2:]
        tokens = self._append_messages(x) if spec.has_messages else x
        attended = SelfAttention(spec.head_count, name="attention")(
            LayerNorm(spec.epsilon, name="norm1")(tokens), bias, rotary_angles
        )
        x += self._scale_branch(attended[..., :token_count, :], "attention_scale")
        hidden = apply_dense(LayerNorm(spec.epsilon, name="norm2")(x), spec.mlp_dim, "hidden")
        output = apply_dense(ACTIVATIONS[spec.activation](hidden), channel_count, "out")
        return x + self._scale_branch(output, "mlp_scale")

    @nn.nowrap
    def _append_messages(self, x: Array) -> Array:
        """Appends a token to each frame that has attended to the class tokens of all frames."""
        messages = apply_dense(x[:, :, 0, 0], x.shape[-1], "message")
        messages += SelfAttention(self.spec.head_count, name="message_attention")(
            LayerNorm(self.spec.epsilon, name="message_norm")(messages)
        )
        return jnp.concatenate([x, messages[:, :, None, None]], -2)

    @nn.nowrap
    def _scale_branch(self, x: Array, name: str) -> Array:
        if not self.spec.has_layer_scale:
            return x
        return x * self.param(name, nn.initializers.ones, x.shape[-1:]).astype(x.dtype)
