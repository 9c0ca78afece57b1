"""Hooks into a backbone's normalization layers, and computes the moments of their outputs."""

import contextlib
import re
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from vidjax.models.hooks import ModuleCall, intercept_calls
from vidjax.models.layers.norm import NormalizationLayer, compute_mean_and_variance
from vidjax.numerics.types import AnyArray

NormalizationHook = Callable[[str, Array], Array]
"""Maps a layer's name and its output of shape [B, T, H, W, C] to a replacement for that output."""


def hook_normalization_layers(hook: NormalizationHook) -> contextlib.AbstractContextManager[object]:
    """Returns a context in which `hook` receives each normalization layer's output, in call order.

    Only outputs of shape [B, T, H, W, C] are hooked. The layers of heads and TANet's temporal-only
    layers have too few values per video to estimate moments from.

    Args:
        hook: The function to apply to each output.
    """

    def apply_hook(call: ModuleCall) -> Array:
        output = call.run()
        return hook("/".join(call.module.path), output) if output.ndim == 5 else output

    return intercept_calls(lambda module: isinstance(module, NormalizationLayer), apply_hook)


def get_stage_index(layer_name: str) -> int:
    """Returns the index of the backbone stage that contains a layer, or 0 for the stem.

    Args:
        layer_name: The layer's module path, joined with "/".
    """
    match = re.match(r"backbone/(?:stage|layer)(\d)", layer_name)
    return int(match[1]) if match else 0


def compute_channel_moments(activations: Array) -> Array:
    """Computes the mean and biased variance of each channel.

    Args:
        activations: An array of shape [..., C].

    Returns:
        The stacked mean and variance, of shape [2, C].
    """
    return jnp.stack(compute_mean_and_variance(activations))


def pool_moments(moments: AnyArray, weights: AnyArray | None = None) -> Array:
    """Computes the moments of a mixture, including the variance between its components' means.

    Args:
        moments: The mean and variance of each component, of shape [N, 2, C].
        weights: The mixture weights, of shape [N], which sum to 1. If None, they are uniform.

    Returns:
        The mixture's mean and variance, of shape [2, C].
    """
    weights = jnp.full(len(moments), 1 / len(moments)) if weights is None else weights
    mean = weights @ moments[:, 0]
    return jnp.stack([mean, weights @ (moments[:, 1] + jnp.square(moments[:, 0] - mean))])
