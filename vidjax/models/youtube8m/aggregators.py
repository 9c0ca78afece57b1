"""Temporal aggregation of masked frame features: weighted means, statistics and an LSTM."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array, lax

NORM_EPSILON = 1e-6
"""The `epsilon` of `l2_normalize` for frame features and residuals."""

TOP_VALUE_COUNT = 5
_MIN_WEIGHT_SUM = 1e-12
_LSTM_GATE_COUNT = 4

_LSTMState = tuple[Array, Array]
_LSTMResiduals = tuple[Array, Callable[[Array], tuple[Array]]]


class WeightedSteps(NamedTuple):
    """The input of a head. Losses and probabilities are weighted averages over the S steps.

    Attributes:
        features: Features of shape [B, S, D]. S is 1 for models that pool over time.
        weights: Non-negative weights of shape [B, S].
    """

    features: Array
    weights: Array

    @classmethod
    def from_pooled(cls, features: Array) -> "WeightedSteps":
        """Creates a single step with weight 1.

        Args:
            features: Pooled features of shape [B, D].
        """
        return cls(features[:, None], jnp.ones((features.shape[0], 1)))


def weighted_mean(x: Array, weights: Array) -> Array:
    """Averages over axis 1, into shape [B, ...]. The result is 0 where all weights are 0.

    Args:
        x: Values of shape [B, T, ...].
        weights: Non-negative weights or a boolean mask, of shape [B, T].
    """
    weights = weights.astype(jnp.float32)
    weights /= weights.sum(1, keepdims=True).clip(_MIN_WEIGHT_SUM)
    return (x * weights.reshape(*weights.shape, *[1] * (x.ndim - 2))).sum(1)


def compute_statistics(x: Array, mask: Array) -> Array:
    """Computes the mean, standard deviation and five largest values of each feature over time.

    Args:
        x: Frame features of shape [B, T, D].
        mask: A boolean array of shape [B, T] that is False for padding.

    Returns:
        An array of shape [B, 7 * D]. A video with fewer than five frames repeats its minimum.
    """
    mean = weighted_mean(x, mask)
    std = jnp.sqrt(weighted_mean(jnp.square(x - mean[:, None]), mask))
    masked_x = jnp.where(mask[..., None], x, -jnp.inf).swapaxes(1, 2)
    masked_x = jnp.pad(
        masked_x, ((0, 0), (0, 0), (0, TOP_VALUE_COUNT - 1)), constant_values=-jnp.inf
    )
    top_values = lax.top_k(masked_x, TOP_VALUE_COUNT)[0].swapaxes(1, 2)
    ranks = jnp.minimum(jnp.arange(TOP_VALUE_COUNT), mask.sum(1, keepdims=True) - 1).clip(0)
    top_values = jnp.nan_to_num(jnp.take_along_axis(top_values, ranks[..., None], 1), neginf=0)
    return jnp.concatenate([mean, std, top_values.reshape(x.shape[0], -1)], axis=1)


def apply_dense(x: Array, features: int, name: str, use_bias: bool = False) -> Array:
    """Adds a dense layer to the calling compact module, and applies it in the dtype of `x`.

    Args:
        x: Inputs of shape [..., D].
        features: The output dimension.
        name: The name of the layer.
        use_bias: Whether the layer has a bias.

    Returns:
        An array of shape [..., features].
    """
    return nn.Dense(features, use_bias, x.dtype, name=name)(x)


class StackedLSTM(nn.Module):
    """A multi-layer LSTM over frame features.

    Attributes:
        width: The hidden size of each layer.
        layer_count: The number of layers.
        return_sequences: If True, returns the top layer's output at every frame, with weights that
            increase linearly over time. Otherwise, returns only its last output.
    """

    width: int
    layer_count: int
    return_sequences: bool

    @nn.compact
    def __call__(self, x: Array, mask: Array, use_batch_stats: bool) -> WeightedSteps:
        """Returns features of shape [B, T, width] if `return_sequences`, else [B, 1, width].

        Args:
            x: Frame features of shape [B, T, D].
            mask: A boolean array of shape [B, T] that is False for padding.
            use_batch_stats: Unused. It matches the signature of the other aggregators.
        """
        gate_dim = _LSTM_GATE_COUNT * self.width
        for layer in range(1, self.layer_count + 1):
            gate_inputs = apply_dense(x, gate_dim, f"input{layer}", use_bias=True)
            kernel = self.param(
                f"recurrent{layer}", nn.initializers.glorot_uniform(), (self.width, gate_dim)
            )
            x = _run_lstm(gate_inputs, mask, kernel.astype(x.dtype))
        if self.return_sequences:
            return WeightedSteps(x, mask.cumsum(1) * mask)
        return WeightedSteps.from_pooled(x[:, -1])


def _scan_lstm(gate_inputs: Array, mask: Array, kernel: Array) -> Array:
    """Maps `gate_inputs` [B, T, 4 * H] to outputs [B, T, H]. Padding leaves the state unchanged."""

    def apply_cell(state: _LSTMState, frame: tuple[Array, Array]) -> tuple[_LSTMState, Array]:
        cell, hidden = state
        frame_inputs, frame_mask = frame
        gates = (frame_inputs + hidden @ kernel).astype(jnp.float32)
        input_gate, candidate, forget_gate, output_gate = jnp.split(
            gates, _LSTM_GATE_COUNT, axis=-1
        )
        cell = cell * nn.sigmoid(forget_gate + 1) + nn.sigmoid(input_gate) * nn.tanh(candidate)
        hidden = (nn.sigmoid(output_gate) * nn.tanh(cell)).astype(kernel.dtype)
        state = jax.tree.map(
            lambda new, old: jnp.where(frame_mask[:, None], new, old), (cell, hidden), state
        )
        return state, state[1]

    zeros = jnp.zeros((gate_inputs.shape[0], len(kernel)))
    initial_state = zeros, zeros.astype(kernel.dtype)
    _, outputs = lax.scan(apply_cell, initial_state, (gate_inputs.swapaxes(0, 1), mask.T))
    return outputs.swapaxes(0, 1)


def _run_lstm_fwd(gate_inputs: Array, mask: Array, kernel: Array) -> tuple[Array, _LSTMResiduals]:
    outputs, inputs_vjp = jax.vjp(lambda inputs: _scan_lstm(inputs, mask, kernel), gate_inputs)
    return outputs, (outputs, inputs_vjp)


def _run_lstm_bwd(residuals: _LSTMResiduals, output_grad: Array) -> tuple[Array, None, Array]:
    """Computes the kernel's gradient in one matmul, which avoids an all-reduce per frame."""
    outputs, inputs_vjp = residuals
    (gate_grad,) = inputs_vjp(output_grad)
    return gate_grad, None, jnp.einsum("btw,btg->wg", outputs[:, :-1], gate_grad[:, 1:])


_run_lstm = jax.custom_vjp(_scan_lstm)
_run_lstm.defvjp(_run_lstm_fwd, _run_lstm_bwd)
