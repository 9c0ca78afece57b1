"""Evaluators for a "temporal" head, which outputs one score per playback transformation."""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.loader import Sampler
from vidjax import losses
from vidjax.inference.video_forward import (
    apply_to_center_crops,
    get_input_spec,
    make_transform_sampler,
)
from vidjax.interfaces.evaluator import Evaluator
from vidjax.models import VideoNetwork
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.sampling import Transform, parse_transform

_DRAWS_PER_VIDEO = 4
_PLAYBACK_SPEEDS = (0.5, 1.0, 2.0, 4.0)


def make_playback_evaluators(
    network: VideoNetwork, transform_names: Sequence[str]
) -> list[Evaluator]:
    """Creates the ranking evaluator and, given two forward speeds, the speed score evaluator.

    Args:
        network: A network with a "temporal" head.
        transform_names: The transformation of each of the head's outputs, such as "2x" or "rev".
    """
    transforms = [parse_transform(name) for name in transform_names]
    forward_speeds = sorted(
        (transform.speed, index)
        for index, transform in enumerate(transforms)
        if transform.order == "forward"
    )
    evaluators = [_make_ranking_evaluator(network, transform_names, transforms)]
    if len(forward_speeds) > 1:
        evaluators.append(
            _make_speed_evaluator(
                network, slow_index=forward_speeds[0][1], fast_index=forward_speeds[-1][1]
            )
        )
    return evaluators


def _make_ranking_evaluator(
    network: VideoNetwork, transform_names: Sequence[str], transforms: list[Transform]
) -> Evaluator:
    """Measures pairwise accuracy on center crops, with exact speeds and independent start times."""

    def evaluate_batch(params: Params, state: ModelState, batch: ClipBatch) -> dict[str, Array]:
        scores = _compute_scores(network, params, state, batch)
        labels = jnp.arange(len(transform_names))
        margins, pair_mask = losses.compute_pairwise_margins(scores, labels)
        pair_accuracies = losses.compute_pairwise_accuracy(margins)
        accuracies = jnp.mean(pair_accuracies, axis=(1, 3), where=pair_mask)
        transform_metrics = {
            f"ranking_accuracy_{name}": accuracies[:, index]
            for index, name in enumerate(transform_names)
        }
        return {"ranking_accuracy": accuracies.mean(1), **transform_metrics}

    protocol = {"ranking_transforms": ",".join(transform_names), "ranking_draws": _DRAWS_PER_VIDEO}
    return Evaluator(_make_sampler(network, transforms), evaluate_batch, protocol=protocol)


def _make_speed_evaluator(network: VideoNetwork, slow_index: int, fast_index: int) -> Evaluator:
    """Measures `scores[fast_index] - scores[slow_index]` at each speed, relative to 1x."""

    def evaluate_batch(params: Params, state: ModelState, batch: ClipBatch) -> dict[str, Array]:
        scores = _compute_scores(network, params, state, batch)
        score_differences = (scores[..., fast_index] - scores[..., slow_index]).transpose(2, 0, 1)
        speed_scores = dict(zip(_PLAYBACK_SPEEDS, score_differences, strict=True))
        metrics = {
            f"speed_score_{speed:g}x": speed_scores[speed] - speed_scores[1.0]
            for speed in _PLAYBACK_SPEEDS
        }
        for slower, faster in itertools.pairwise(_PLAYBACK_SPEEDS):
            accuracy = losses.compute_pairwise_accuracy(speed_scores[faster] - speed_scores[slower])
            metrics[f"speed_order_{slower:g}x_{faster:g}x"] = accuracy
        return {name: values.mean(1) for name, values in metrics.items()}

    sampler = _make_sampler(network, [Transform(speed, "forward") for speed in _PLAYBACK_SPEEDS])
    return Evaluator(sampler, evaluate_batch, when="thorough")


def _make_sampler(network: VideoNetwork, transforms: list[Transform]) -> Sampler:
    """Returns a sampler that draws one clip per transform, `_DRAWS_PER_VIDEO` times."""
    sample_clips = make_transform_sampler(
        get_input_spec(network), transforms, jitter=0, center_crop=True
    )

    def sample_example(source: VideoSource, index: int, rng: np.random.Generator) -> HostBatch:
        draws = [sample_clips(source, index, rng) for _ in range(_DRAWS_PER_VIDEO)]
        return draws[0] | {"frames": np.concatenate([clips["frames"] for clips in draws])}

    return sample_example


def _compute_scores(
    network: VideoNetwork, params: Params, state: ModelState, batch: ClipBatch
) -> Array:
    """Returns scores of shape [B, draws, clips, outputs], with NaN for videos with static clips."""
    scores = apply_to_center_crops(network, params, state, batch)["temporal"]
    scores = jnp.where(batch["moves"][:, None, None], scores, jnp.nan)
    return scores.reshape(len(scores), _DRAWS_PER_VIDEO, -1, scores.shape[-1])
