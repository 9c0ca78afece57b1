"""SpeedNet (Benaim et al., CVPR 2020): classifies a single clip as normal or double speed."""

import jax
import jax.numpy as jnp
from jax import Array

from data_pipelines.datasets.dataset import DataInfo
from vidjax import losses
from vidjax.configuration import Config, check_limits
from vidjax.evaluation.playback import make_playback_evaluators
from vidjax.interfaces.method import Aux, Method
from vidjax.methods import video
from vidjax.models import HeadSpec
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.sampling import parse_transform

_CONFIG_LIMITS = {"speednet.jitter": (0, 0.9), "input.frames": (3, 1024)}
_TRANSFORM_NAMES = ("1x", "2x")


def make_method(config: Config, data: DataInfo) -> Method:
    """Creates the SpeedNet pretraining method.

    Args:
        config: The run's config, with a `speednet` section.
        data: The dataset's sizes and labels.
    """
    check_limits(config, _CONFIG_LIMITS)
    network = video.make_network(config, temporal=HeadSpec(len(_TRANSFORM_NAMES)))

    def compute_loss(
        params: Params, state: ModelState, batch: ClipBatch, key: Array
    ) -> tuple[Array, Aux]:
        view_key, dropout_key = jax.random.split(key)
        views, _ = video.random_views(config, batch, view_key)
        outputs, state = video.training_outputs(network, params, state, views, key=dropout_key)
        logits = outputs["temporal"]
        labels = jnp.arange(len(_TRANSFORM_NAMES))
        accuracies = (logits.argmax(-1) == labels).mean(1)
        metrics = {
            "speed_accuracy": video.average_over_moving_videos(batch, accuracies),
            "embedding_spread": losses.compute_embedding_std(outputs["embedding"]),
        }
        loss = video.average_over_moving_videos(batch, losses.classification_loss(logits, labels))
        return loss, Aux(state, metrics)

    transforms = [parse_transform(name) for name in _TRANSFORM_NAMES]
    return video.pretraining(
        config,
        data,
        network,
        evaluators=make_playback_evaluators(network, _TRANSFORM_NAMES),
        sample=video.clip_sampler(network, transforms, config.speednet.jitter),
        loss=compute_loss,
        views=_TRANSFORM_NAMES,
    )
