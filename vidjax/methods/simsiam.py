"""SimSiam (Chen and He, CVPR 2021) on video: predicts each clip's projection from the other's."""

import jax
import jax.numpy as jnp
from jax import Array

from data_pipelines.datasets.dataset import DataInfo
from vidjax import losses
from vidjax.configuration import Config, check_limits
from vidjax.interfaces.method import Aux, Method
from vidjax.methods import video
from vidjax.models import HeadSpec
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.numerics.vectors import l2_normalize

_CONFIG_LIMITS = {"simsiam.dimensions": (1, 2**14), "simsiam.hidden": (1, 2**14)}


def make_method(config: Config, data: DataInfo) -> Method:
    """Creates the SimSiam pretraining method.

    Args:
        config: The run's config, with a `simsiam` section.
        data: The dataset's sizes and labels.
    """
    check_limits(config, _CONFIG_LIMITS)
    projection_dim = config.simsiam.dimensions
    network = video.make_network(
        config,
        projection=HeadSpec(
            projection_dim, hidden=projection_dim, depth=2, norms=("hidden", "output")
        ),
        prediction=HeadSpec(
            projection_dim, hidden=config.simsiam.hidden, norms=("hidden",), source="projection"
        ),
    )

    def compute_loss(
        params: Params, state: ModelState, batch: ClipBatch, key: Array
    ) -> tuple[Array, Aux]:
        view_key, dropout_key = jax.random.split(key)
        views, _ = video.random_views(config, batch, view_key)
        outputs, state = video.training_outputs(network, params, state, views, key=dropout_key)
        projections = l2_normalize(outputs["projection"], losses.NORM_EPSILON)
        first_projections, second_projections = jnp.unstack(projections, axis=1)
        nearest_indices = (first_projections @ second_projections.T).argmax(1)
        metrics = {
            "embedding_spread": losses.compute_embedding_std(first_projections),
            "neighbour_accuracy": batch["index"][nearest_indices] == batch["index"],
        }
        loss = losses.simsiam_loss(outputs["prediction"], outputs["projection"]).mean()
        return loss, Aux(state, metrics)

    return video.pretraining(
        config, data, network, sample=video.clip_sampler(network, clips=2), loss=compute_loss
    )
