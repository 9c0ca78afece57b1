"""TransRank (Duan et al., CVPR 2022): ranks a video's clips by their applied transformations."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.errors import InputError, check_choice
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.datasets.dataset import DataInfo
from vidjax import losses, sampling
from vidjax.augment import rotate_clip
from vidjax.configuration import Config, check_limits
from vidjax.evaluation.playback import make_playback_evaluators
from vidjax.interfaces.method import Aux, Method
from vidjax.methods.video import (
    average_over_moving_videos,
    clip_sampler,
    make_network,
    pretraining,
    random_views,
    training_outputs,
)
from vidjax.models import HeadSpec, VideoNetwork
from vidjax.numerics.types import ClipBatch, ModelState, Params

_CONFIG_LIMITS = {
    "transrank.margin": (1e-6, 1e6),
    "transrank.jitter": (0, 0.9),
    "transrank.spatial_weight": (0, 1e6),
    "transrank.hidden": (1, 2**16),
    "input.frames": (3, 1024),
}
_ROTATION_COUNT = 4


def make_method(config: Config, data: DataInfo) -> Method:
    """Creates the TransRank pretraining method.

    Args:
        config: The run's config, with a `transrank` section.
        data: The dataset's sizes and labels.

    Raises:
        InputError: If the config is invalid.
    """
    transrank_config = config.transrank
    _check_config(config)
    transforms = _parse_transforms(transrank_config.transforms)
    output_counts = {"temporal": len(transforms), "rotation": _ROTATION_COUNT, "aspect": 1}
    hidden_dim = transrank_config.hidden if transrank_config.head == "mlp" else 0
    heads = {
        task: HeadSpec(output_count, hidden=hidden_dim)
        for task, output_count in output_counts.items()
        if transrank_config[task] != "off"
    }
    network = make_network(config, **heads)
    return pretraining(
        config,
        data,
        network,
        sample=clip_sampler(network, transforms, transrank_config.jitter),
        loss=functools.partial(_compute_loss, config, network),
        views=transrank_config.transforms,
        evaluators=make_playback_evaluators(network, transrank_config.transforms),
    )


def _compute_loss(
    config: Config,
    network: VideoNetwork,
    params: Params,
    state: ModelState,
    batch: ClipBatch,
    key: Array,
) -> tuple[Array, Aux]:
    """Returns the temporal loss plus the weighted rotation and aspect ratio losses."""
    transrank_config = config.transrank
    margin = transrank_config.margin
    view_key, rotation_key, dropout_key = jax.random.split(key, 3)
    views, boxes = random_views(config, batch, view_key)
    quarter_turns = jax.random.randint(rotation_key, views.shape[:2], 0, _ROTATION_COUNT)
    if transrank_config.rotation != "off":
        views = jax.vmap(jax.vmap(rotate_clip))(views, quarter_turns)
    outputs, state = training_outputs(network, params, state, views, key=dropout_key)

    def compute_task_loss(task: str, labels: Array) -> Array:
        if transrank_config[task] == "rank":
            return losses.ranking_loss(outputs[task], labels, margin)
        return losses.classification_loss(outputs[task], labels)

    temporal_labels = jnp.arange(views.shape[1])
    metrics = {
        "temporal_loss": average_over_moving_videos(
            batch, compute_task_loss("temporal", temporal_labels)
        ),
        "ranking_accuracy": average_over_moving_videos(
            batch, losses.ranking_accuracy(outputs["temporal"], temporal_labels)
        ),
        "embedding_spread": losses.compute_embedding_std(outputs["embedding"]),
    }
    if transrank_config.rotation != "off":
        metrics["rotation_loss"] = compute_task_loss("rotation", quarter_turns).mean()
        metrics["rotation_ranking"] = losses.ranking_accuracy(
            outputs["rotation"], quarter_turns
        ).mean()
    if transrank_config.aspect != "off":
        aspect_scores = outputs["aspect"][..., 0]
        log_aspects = jnp.log(boxes.width / boxes.height)
        if transrank_config.aspect == "rank":
            metrics["aspect_loss"] = losses.order_loss(aspect_scores, log_aspects, margin).mean()
        else:  # Regression, with targets scaled to [-1, 1].
            targets = log_aspects / np.log(config.augment.max_aspect)
            metrics["aspect_loss"] = jnp.square(aspect_scores - targets).mean()
        metrics["aspect_ranking"] = losses.order_accuracy(aspect_scores, log_aspects).mean()
    spatial_loss = metrics.get("rotation_loss", 0.0) + metrics.get("aspect_loss", 0.0)
    loss = metrics["temporal_loss"] + transrank_config.spatial_weight * spatial_loss
    return loss, Aux(state, metrics)


def _check_config(config: Config) -> None:
    transrank_config = config.transrank
    check_limits(config, _CONFIG_LIMITS)
    check_choice("transrank.temporal", transrank_config.temporal, ("rank", "direct"))
    check_choice("transrank.rotation", transrank_config.rotation, ("off", "rank", "direct"))
    check_choice("transrank.aspect", transrank_config.aspect, ("off", "rank", "direct"))
    check_choice("transrank.head", transrank_config.head, ("mlp", "fc"))
    if transrank_config.aspect != "off" and config.augment.max_aspect == 1:
        raise InputError(
            f"The aspect task requires {format_config_key('augment.max_aspect')} above 1."
        )


def _parse_transforms(names: Sequence[str]) -> list[sampling.Transform]:
    transforms = [sampling.parse_transform(name) for name in names]
    if len(transforms) < 2 or len(set(transforms)) < len(transforms):
        raise InputError(
            f"{format_config_key('transrank.transforms')} requires at least two transforms and no "
            f"duplicates, such as 1x,2x,rev. Got '{','.join(names)}'."
        )
    return transforms
