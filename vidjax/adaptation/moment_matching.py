"""Matches a stream's activation moments to the source's, layer by layer and in closed form."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vidjax.adaptation.source_statistics import compute_channel_covariance
from vidjax.inference.activation_moments import (
    NormalizationHook,
    compute_channel_moments,
    pool_moments,
)
from vidjax.numerics.types import PyTree
from vidjax.runs.activation_statistics import SourceMoments

_EARLY_LAYER_FRACTION = 0.5
_RELATIVE_VARIANCE_FLOOR = 1e-5
_RELATIVE_EIGENVALUE_FLOOR = 1e-2


def list_early_layers(source: SourceMoments) -> list[str]:
    """Returns the first half of the layers, which depend least on the class.

    Args:
        source: The source moments of every layer.
    """
    layer_count = _EARLY_LAYER_FRACTION * len(source.layers)
    return [name for index, name in enumerate(source.layers) if index < layer_count]


def make_matching_hook(
    source: SourceMoments, memory: PyTree, batch_weights: Array, blend_weights: Array
) -> tuple[NormalizationHook, PyTree]:
    """Creates a hook that updates the stream's moments, and maps them to the source's.

    Args:
        source: The moments to match.
        memory: "stream", the moments before matching of each layer to match, of shape [2, C], and
            "covariance", the first layer's covariance, of shape [C, C].
        batch_weights: The batch's weight in the moments of the early and the late layers, of
            shape [2].
        blend_weights: The weight of the matched output against the original one, for the early
            and the late layers, of shape [2].

    Returns:
        The hook, and a dictionary to which it writes the new entries of `memory`.
    """
    early_layers = list_early_layers(source)
    updates: PyTree = {"stream": {}}

    def match_moments(name: str, output: Array) -> Array:
        if name not in memory["stream"]:
            return output
        group_index = 0 if name in early_layers else 1
        weight, blend_weight = batch_weights[group_index], blend_weights[group_index]
        previous_moments = memory["stream"][name]
        batch_moments = compute_channel_moments(output)
        moments = pool_moments(
            jnp.stack([previous_moments, batch_moments]), jnp.stack([1 - weight, weight])
        )
        updates["stream"][name] = moments
        target_mean, target_variance = source.layers[name]
        if name == early_layers[0] and source.covariance is not None:
            mean_offset = batch_moments[0] - previous_moments[0]
            between_covariance = (1 - weight) * jnp.outer(mean_offset, mean_offset)
            batch_covariance = compute_channel_covariance(output) + between_covariance
            covariance = (1 - weight) * memory["covariance"] + weight * batch_covariance
            updates["covariance"] = covariance
            matrix = compute_transport_matrix(lax.stop_gradient(covariance), source.covariance)
            matched = (output - moments[0]) @ matrix + target_mean
            return (output + blend_weight * (matched - output)).astype(output.dtype)
        floor = compute_variance_floor(target_variance)
        gain = jnp.sqrt((target_variance + floor) / (moments[1] + floor))
        offset = blend_weight * (target_mean - gain * moments[0])
        return (output * (1 + blend_weight * (gain - 1)) + offset).astype(output.dtype)

    return match_moments, updates


def compute_variance_floor(variance: np.ndarray) -> float:
    """Returns a constant that keeps the variance ratios of a layer's dead channels near 1.

    Args:
        variance: The layer's source variance, of shape [C].
    """
    return float(_RELATIVE_VARIANCE_FLOOR * variance.mean() + 1e-12)


def compute_transport_matrix(covariance: Array, target_covariance: np.ndarray) -> Array:
    """Computes the optimal transport map between two zero-mean Gaussians.

    Unlike a per-channel gain, the map can attenuate channel combinations that contain only noise.

    Args:
        covariance: The covariance of the rows to transform, of shape [C, C].
        target_covariance: The covariance of the transformed rows, of shape [C, C].

    Returns:
        The matrix M of shape [C, C], closest to the identity, for which `rows @ M` has
        `target_covariance`.
    """

    def make_matrix_power(eigenvalues: Any, eigenvectors: Any) -> Callable[[float], Array]:
        eigenvalues = eigenvalues.clip(0) + _RELATIVE_EIGENVALUE_FLOOR * eigenvalues.mean() + 1e-12
        return lambda exponent: (eigenvectors * eigenvalues**exponent) @ eigenvectors.T

    with jax.default_matmul_precision("highest"):
        covariance_power = make_matrix_power(*jnp.linalg.eigh(covariance))
        # NumPy computes the target's square root once, at trace time, instead of at every step.
        target_sqrt = make_matrix_power(*np.linalg.eigh(target_covariance))(0.5)
        left_vectors, _, right_vectors = jnp.linalg.svd(covariance_power(0.5) @ target_sqrt)
        return covariance_power(-0.5) @ left_vectors @ right_vectors @ target_sqrt
