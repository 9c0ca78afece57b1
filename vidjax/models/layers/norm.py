"""Normalization layers. All backbones use these, so that test-time adaptation can hook them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from vidjax.models.layers.fused_norm import fused_batch_norm_relu
from vidjax.runtime import backend

Shortcut = Callable[[], Array]
"""Computes a residual lazily, which preserves the layer order that stored statistics rely on."""


class BatchMoments(NamedTuple):
    """The per-channel statistics of a batch.

    Attributes:
        mean: Shape [C].
        variance: The biased variance, of shape [C].
        row_count: The number of values per channel.
    """

    mean: Array
    variance: Array
    row_count: Array | int


class NormalizationLayer(nn.Module):
    """The base class of the layers that `vidjax.inference.activation_moments` intercepts."""


class LayerNorm(NormalizationLayer):
    """Layer normalization with float32 statistics.

    Attributes:
        epsilon: Added to the variance.
    """

    epsilon: float = 1e-5

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Normalizes the last axis.

        Args:
            x: Shape [..., C].

        Returns:
            An array with the shape and dtype of `x`.
        """
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        centered = x - x.mean(-1, jnp.float32, keepdims=True)
        variance = jnp.square(centered).mean(-1, keepdims=True)
        return (centered * lax.rsqrt(variance + self.epsilon) * scale + bias).astype(x.dtype)


class BatchNorm(NormalizationLayer):
    """Batch normalization with PyTorch's conventions and float32 statistics.

    Under `jit`, the statistics span the global batch.

    Attributes:
        momentum: The decay rate of the running statistics.
        epsilon: Added to the variance.
    """

    momentum: float = 0.9
    epsilon: float = 1e-5

    def __call__(self, x: Array, use_batch_stats: bool, mask: Array | None = None) -> Array:
        """Normalizes each channel.

        Args:
            x: Shape [..., C].
            use_batch_stats: Whether to use the batch's statistics instead of the running ones.
            mask: Shape [...], False for padding that the statistics must exclude.

        Returns:
            An array with the shape and dtype of `x`.
        """
        moments = compute_batch_moments(x, mask) if use_batch_stats else None
        mean, gain, bias = self.compute_affine_terms(x.shape[-1], moments)
        # Unlike `(x - mean) * gain + bias`, this does not store `x - mean` for the backward pass.
        return (x * gain + (bias - mean * gain)).astype(x.dtype)

    def apply_with_relu(
        self, x: Array, use_batch_stats: bool, shortcut: Shortcut | None = None
    ) -> Array:
        """Computes `relu(self(x) + shortcut())`, fused where the backend uses custom gradients.

        Args:
            x: Shape [..., C].
            use_batch_stats: Whether to use the batch's statistics instead of the running ones.
            shortcut: Returns a residual with the shape of `x`. None adds no residual.

        Returns:
            An array with the shape and dtype of `x`.
        """
        if not (use_batch_stats and backend.uses_custom_gradients()):
            y = self(x, use_batch_stats)
            return nn.relu(shortcut() + y if shortcut else y)
        moments = compute_batch_moments(lax.stop_gradient(x))
        mean, gain, bias = self.compute_affine_terms(x.shape[-1], moments)
        inverse_variance = 1 / (moments.variance + self.epsilon)
        residual = shortcut() if shortcut else None
        return fused_batch_norm_relu(x, residual, mean, inverse_variance, gain, bias)

    @nn.compact
    def compute_affine_terms(
        self, channel_count: int, moments: BatchMoments | None
    ) -> tuple[Array, Array, Array]:
        """Computes the terms of `(x - mean) * gain + bias`.

        Args:
            channel_count: The number of channels, C.
            moments: The batch's statistics, which also update the running statistics if
                "batch_stats" is mutable. None selects the running statistics.

        Returns:
            The mean, the gain and the bias, each of shape [C].
        """
        scale = self.param("scale", nn.initializers.ones, (channel_count,))
        bias = self.param("bias", nn.initializers.zeros, (channel_count,))
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, (channel_count,))
        running_variance = self.variable("batch_stats", "var", jnp.ones, (channel_count,))

        mean, variance = running_mean.value, running_variance.value
        if moments:
            mean, variance, row_count = moments
            if self.is_mutable_collection("batch_stats") and not self.is_initializing():
                unbiased_variance = variance * (row_count / jnp.maximum(row_count - 1, 1))
                update_rate = 1 - self.momentum
                running_mean.value += update_rate * (mean - running_mean.value)
                running_variance.value += update_rate * (unbiased_variance - running_variance.value)
        return mean, scale * lax.rsqrt(variance + self.epsilon), bias


def compute_batch_moments(x: Array, mask: Array | None = None) -> BatchMoments:
    """Computes the per-channel statistics of a batch, with the number of values.

    Args:
        x: Shape [..., C].
        mask: Shape [...], False for the positions to exclude.
    """
    mean, variance = compute_mean_and_variance(x, mask)
    row_count = math.prod(x.shape[:-1]) if mask is None else mask.sum()
    return BatchMoments(mean, variance, row_count)


def compute_mean_and_variance(x: Array, mask: Array | None = None) -> tuple[Array, Array]:
    """Computes each channel's mean and biased variance.

    Args:
        x: Shape [..., C].
        mask: Shape [...], False for the positions to exclude.

    Returns:
        Two float32 arrays of shape [C].
    """

    def average_rows(rows: Array) -> Array:
        if mask is None:
            return rows.mean(0)
        return (rows * mask.reshape(-1, 1)).sum(0) / mask.sum().clip(1)

    rows = x.reshape(-1, x.shape[-1]).astype(jnp.float32)
    mean = average_rows(rows)
    return mean, jnp.maximum(average_rows(jnp.square(rows)) - jnp.square(mean), 0.0)
