"""The temporal adaptive module of TANet (Liu et al., ICCV 2021)."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vidjax.models.layers.norm import BatchNorm

_TAP_COUNT = 3
_INITIAL_TAP_LOGIT = 4.0
"""The initial logit of each channel's dominant tap. The other taps start at zero."""
_OUTPUT_KERNEL_INIT = nn.initializers.normal(0.01)


class TemporalAdaptiveModule(nn.Module):
    """Gates each frame's channels, then filters each channel over time.

    The gates and the filters are predicted from the clip. The parameter shapes depend on the
    number of frames.
    """

    @nn.compact
    def __call__(self, x: Array, use_batch_stats: bool) -> Array:
        """Applies the module.

        Args:
            x: Shape [B, T, H, W, C].
            use_batch_stats: Whether BatchNorm uses the batch's statistics.

        Returns:
            An array of shape [B, T, H, W, C].
        """
        frame_count, channel_count = x.shape[1], x.shape[-1]
        pooled = x.mean((2, 3), jnp.float32)

        def apply_norm_relu(y: Array, name: str) -> Array:
            return nn.relu(BatchNorm(name=name)(y, use_batch_stats))

        def project_output(y: Array, features: int, name: str) -> Array:
            return nn.Dense(features, use_bias=False, kernel_init=_OUTPUT_KERNEL_INIT, name=name)(y)

        # The local branch predicts a gate per frame and channel.
        local_conv = nn.Conv(max(channel_count // 4, 1), (3,), use_bias=False, name="local_in")
        local_hidden = apply_norm_relu(local_conv(pooled), "local_norm")
        gate_logits = project_output(local_hidden, channel_count, "local_out")

        # The global branch predicts a temporal filter per channel.
        global_dense = nn.Dense(2 * frame_count, use_bias=False, name="global_in")
        global_hidden = apply_norm_relu(global_dense(pooled.mT), "global_norm")
        tap_logits = project_output(global_hidden, _TAP_COUNT, "global_out")
        tap_bias = self.param("taps", _init_tap_bias, (_TAP_COUNT * channel_count,))
        tap_logits += tap_bias.reshape(channel_count, _TAP_COUNT)

        gated = x * nn.sigmoid(gate_logits)[:, :, None, None].astype(x.dtype)
        padded = jnp.pad(gated, ((0, 0), (1, 1), (0, 0), (0, 0), (0, 0)))
        tap_weights = nn.softmax(tap_logits)[:, None, None, None].astype(x.dtype)
        terms = (
            padded[:, tap : tap + frame_count] * tap_weights[..., tap] for tap in range(_TAP_COUNT)
        )
        return functools.reduce(jnp.add, terms)


def _init_tap_bias(_key: Array, shape: tuple[int]) -> Array:
    """Initializes the filters as a temporal shift.

    One eighth of the channels read the previous frame, one eighth the next, and the rest the
    current one. Uniform filters would blur adjacent frames and degrade pretrained image features.
    """
    dominant_taps = jnp.array([0, 2, 1, 1, 1, 1, 1, 1])[jnp.arange(shape[0] // _TAP_COUNT) % 8]
    return _INITIAL_TAP_LOGIT * nn.one_hot(dominant_taps, _TAP_COUNT).ravel()
