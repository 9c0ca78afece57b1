"""3D-RotNet (Jing et al., 2018): classifies a clip's rotation by a multiple of 90 degrees."""

import jax
import jax.numpy as jnp
from jax import Array

from data_pipelines.datasets.dataset import DataInfo
from vidjax import losses
from vidjax.configuration import Config
from vidjax.evaluation import Evaluator
from vidjax.inference.video_forward import (
    apply_network,
    crop_clip_centers,
    get_input_spec,
    make_transform_sampler,
)
from vidjax.interfaces.method import Aux, Method
from vidjax.methods import video
from vidjax.models import HeadSpec
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.sampling import IDENTITY_TRANSFORM

_ROTATION_COUNT = 4


def make_method(config: Config, data: DataInfo) -> Method:
    """Creates the 3D-RotNet pretraining method.

    Args:
        config: The run's config.
        data: The dataset's sizes and labels.
    """
    network = video.make_network(config, rotation=HeadSpec(_ROTATION_COUNT))
    input_spec = get_input_spec(network)

    def compute_loss(
        params: Params, state: ModelState, batch: ClipBatch, key: Array
    ) -> tuple[Array, Aux]:
        view_key, dropout_key = jax.random.split(key)
        views = _stack_rotations(video.random_views(config, batch, view_key)[0])
        outputs, state = video.training_outputs(network, params, state, views, key=dropout_key)
        metrics = {
            "rotation_accuracy": _compute_accuracy(outputs["rotation"]),
            "embedding_spread": losses.compute_embedding_std(outputs["embedding"]),
        }
        loss = losses.classification_loss(outputs["rotation"], jnp.arange(_ROTATION_COUNT)).mean()
        return loss, Aux(state, metrics)

    def evaluate_batch(params: Params, state: ModelState, batch: ClipBatch) -> dict[str, Array]:
        views = _stack_rotations(crop_clip_centers(input_spec, batch))
        outputs = apply_network(network, params, state, views)
        return {"rotation_accuracy": _compute_accuracy(outputs["rotation"])}

    eval_sampler = make_transform_sampler(
        input_spec, [IDENTITY_TRANSFORM], jitter=0, center_crop=True
    )
    return video.pretraining(
        config,
        data,
        network,
        evaluators=[Evaluator(eval_sampler, evaluate_batch)],
        sample=video.clip_sampler(network),
        loss=compute_loss,
        views=["0°", "90°", "180°", "270°"],
    )


def _stack_rotations(views: Array) -> Array:
    """Expands [B, 1, T, S, S, 3] views to [B, 4, T, S, S, 3], with one clip per rotation."""
    rotations = [jnp.rot90(views, turns, axes=(3, 4)) for turns in range(_ROTATION_COUNT)]
    return jnp.concatenate(rotations, axis=1)


def _compute_accuracy(logits: Array) -> Array:
    """Returns each video's accuracy, from logits of shape [B, 4, 4]."""
    return (logits.argmax(-1) == jnp.arange(_ROTATION_COUNT)).mean(1)
