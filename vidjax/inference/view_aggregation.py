"""Combines the outputs of a clip's crops, so that crops without content do not affect the result.

A plain mean would let the background of a wide frame outweigh its subject. So each crop is weighted
by its motion. The aggregation accepts both NumPy and JAX arrays.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vidjax.inference.view_protocol import CENTER_CROP, ViewProtocol
from vidjax.models import InputSpec
from vidjax.numerics.types import AnyArray

_NOISE_ENERGY = 2e-5
"""The mean squared difference that compression noise causes, for pixel values in [0, 1]."""
_CONTENT_ENERGY = 5 * _NOISE_ENERGY
"""The mean squared difference from which a crop fully counts as having content."""
_MIN_CONTENT = 1e-6
_MOTION_EXPONENT = 4
_MIN_PROBABILITY = 1e-30


def measure_activity(spec: InputSpec, views: Array) -> Array:
    """Measures the motion in each view, and whether the network can find any content in it.

    Args:
        spec: The model's input spec. For a model of frame differences, only motion is content.
        views: RGB values in [0, 1], of shape [..., T, H, W, 3].

    Returns:
        An array of shape [..., 2]: the mean squared difference between consecutive frames, and the
        content, which is near 0 for an empty view and saturates at 1.
    """

    def compute_energy(axis: int) -> Array:
        differences = jnp.diff(views, axis=axis)
        return jnp.square(differences).sum((-4, -3, -2, -1)) / values_per_view

    frame_count, height, width, channel_count = views.shape[-4:]
    values_per_view = frame_count * height * width * channel_count
    motion = compute_energy(-4)
    energy = motion if spec.modality == "diff" else motion + compute_energy(-3) + compute_energy(-2)
    return jnp.stack([motion, jnp.clip(energy / _CONTENT_ENERGY, _MIN_CONTENT, 1)], -1)


def aggregate_views(
    protocol: ViewProtocol, values: AnyArray, activity: AnyArray, is_multi_label: bool = False
) -> Any:
    """Returns a video's output: the mean over its clips of each clip's combined crops.

    Args:
        protocol: The protocol that selected the views.
        values: Each view's embedding or probabilities, of shape [..., clips, crops, D].
        activity: The result of `measure_activity`, of shape [..., clips, crops, 2].
        is_multi_label: Whether `values` are a multi-label classifier's probabilities.

    Returns:
        An array of shape [..., D].
    """
    if protocol.name == CENTER_CROP:
        return values.mean((-3, -2))
    return combine_crops(values, activity, is_multi_label).mean(-2)


def combine_crops(values: AnyArray, activity: AnyArray, is_multi_label: bool = False) -> Any:
    """Averages a clip's crops, weighted by their motion, or by their content if nothing moves.

    Args:
        values: Each crop's embedding or probabilities, of shape [..., crops, D].
        activity: The result of `measure_activity`, of shape [..., crops, 2].
        is_multi_label: Whether `values` are a multi-label classifier's probabilities. A class is
            present if it is in any crop that has content, so the result is then a maximum.

    Returns:
        An array of shape [..., D].
    """
    if is_multi_label:
        return (values * _get_relative_content(activity)).max(-2)
    scores = activity[..., :1] + _NOISE_ENERGY * activity[..., 1:]
    weights = (scores / scores.max(-2, keepdims=True)) ** _MOTION_EXPONENT
    return (weights * values).sum(-2) / weights.sum(-2)


def combine_crop_logits(logits: Array, activity: Array, is_multi_label: bool) -> Array:
    """Returns the logits of the probabilities from `combine_crops`. A single crop keeps its own.

    Args:
        logits: Each crop's logits, of shape [..., crops, C].
        activity: The result of `measure_activity`, of shape [..., crops, 2].
        is_multi_label: Whether the probabilities are the logits' sigmoid, and not their softmax.

    Returns:
        An array of shape [..., C].
    """
    if is_multi_label:
        content = _get_relative_content(activity)
        probabilities = (content * jax.nn.sigmoid(logits)).max(-2)
        complements = (1 - content + content * jax.nn.sigmoid(-logits)).min(-2)
        return jnp.log(probabilities + _MIN_PROBABILITY) - jnp.log(complements + _MIN_PROBABILITY)
    probabilities = combine_crops(jax.nn.softmax(logits), activity)
    log_sums = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return jnp.log(probabilities + _MIN_PROBABILITY) + combine_crops(log_sums, activity)


def _get_relative_content(activity: AnyArray) -> Any:
    """Returns each crop's content relative to the clip's maximum, of shape [..., crops, 1]."""
    content = activity[..., 1:]
    return content / content.max(-2, keepdims=True)
