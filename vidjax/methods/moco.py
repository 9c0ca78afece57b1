"""MoCo (He et al., CVPR 2020) on video: two clips of the same video form a positive pair."""

import jax
from jax import Array

from data_pipelines.datasets.dataset import DataInfo
from vidjax import losses
from vidjax.configuration import Config
from vidjax.interfaces.method import Aux, Method
from vidjax.methods import video
from vidjax.methods.momentum import MomentumContrast
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.numerics.vectors import l2_normalize


def make_method(config: Config, data: DataInfo) -> Method:
    """Creates the MoCo pretraining method.

    Args:
        config: The run's config, with a `contrast` section.
        data: The dataset's sizes and labels.
    """
    contrast = MomentumContrast.from_config(config, data)
    network = contrast.network

    def compute_loss(
        params: Params, state: ModelState, batch: ClipBatch, key: Array
    ) -> tuple[Array, Aux]:
        view_key, online_key, teacher_key = jax.random.split(key, 3)
        views, _ = video.random_views(config, batch, view_key)
        keys = contrast.encode_keys(state, views[:, 1], teacher_key)
        outputs, state = video.training_outputs(
            network, params, state, views=views[:, 0], key=online_key
        )
        queries = l2_normalize(outputs["projection"], losses.NORM_EPSILON)
        loss, metrics = contrast.compute_loss(state, queries, keys, video_indices=batch["index"])
        metrics["embedding_spread"] = losses.compute_embedding_std(queries)
        return loss, Aux(state, metrics, extras={"keys": keys, "videos": batch["index"]})

    return video.pretraining(
        config,
        data,
        network,
        sample=video.clip_sampler(network, clips=2),
        init=contrast.init_state,
        loss=compute_loss,
        update=contrast.update_state,
        views=["key", "query"],
    )
