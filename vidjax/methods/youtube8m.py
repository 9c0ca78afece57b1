"""Trains the YouTube-8M classifiers (Abu-El-Haija et al., 2016) on videos or rated segments."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from data_pipelines.common.errors import InputError, check_choice
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.common.types import Arrays
from data_pipelines.datasets.dataset import DataInfo, FeatureInfo
from data_pipelines.youtube8m.frame_sampling import SAMPLING_MODES
from vidjax import losses
from vidjax.configuration import Config, check_limits
from vidjax.interfaces.method import Aux, Method
from vidjax.models import FeatureNetwork, FeatureSpec, HeadSpec, ModelSpec
from vidjax.models.youtube8m.aggregators import weighted_mean
from vidjax.models.youtube8m.dbof import ACTIVATIONS, POOLING_MODES
from vidjax.models.youtube8m.network import AGGREGATORS, NORMALIZATIONS, get_feature_spec
from vidjax.numerics.types import Batch, ModelState, Params
from vidjax.runtime import backend
from vidjax.youtube8m.batches import dequantize_frames, make_feature_sampler
from vidjax.youtube8m.evaluator import make_feature_evaluator
from vidjax.youtube8m.initialization import apply_assets, fit_assets

_CONFIG_LIMITS = {
    "model.width": (1, 2**16),
    "model.hidden": (1, 2**16),
    "model.noise": (0, 100),
    "model.layers": (1, 16),
    "model.groups": (1, 256),
    "input.frames": (1, 7200),
    "classifier.experts": (0, 64),
    "classifier.l2": (0, 1e3),
}
_NOISE_REFERENCE_VIDEO_COUNT = 8000
_MAX_NOISE_FACTOR = 1.2


def make_method(config: Config, data: DataInfo) -> Method:
    """Creates the training method of the yt8m recipes.

    Args:
        config: A config derived from `vidjax.configuration.features.feature_config`.
        data: The metadata of a dataset of labeled feature shards.

    Raises:
        InputError: If `config` is invalid, or `data` has no features or no classes.
    """
    _check_config(config, data)
    assert data.features
    classifier_config = config.classifier
    class_count = len(data.classes)
    network = FeatureNetwork(
        _make_model_spec(config, data, data.features), backend.get_compute_dtype(config.precision)
    )

    def initialize_variables(key: Array, batch: Batch, assets: Arrays) -> tuple[Params, ModelState]:
        variables = network.init(key, dequantize_frames(batch)[:1], batch["mask"][:1])
        return apply_assets(config, variables, assets)

    def compute_loss(
        params: Params, state: ModelState, batch: Batch, key: Array
    ) -> tuple[Array, Aux]:
        outputs, state = network.apply(
            {"params": params, **state},
            dequantize_frames(batch),
            batch["mask"],
            use_batch_stats=True,
            use_dropout=True,
            rngs={"dropout": key},
            mutable="batch_stats",
        )
        labels = _to_multi_hot(batch["labels"], class_count)[:, None]
        is_rated = None
        if classifier_config.segments:
            is_rated = labels | _to_multi_hot(batch["rejected"], class_count)[:, None]
        step_losses = losses.multi_label_loss(
            classifier_config.loss, outputs["scores"], labels, is_rated
        )
        loss = weighted_mean(step_losses, outputs["weights"]).mean()
        if classifier_config.l2:
            kernels = [param for param in params["classes_head"].values() if param.ndim > 1]
            loss += classifier_config.l2 * sum(jnp.square(kernel).sum() for kernel in kernels) / 2
        return loss, Aux(state)

    return Method(
        model=network.spec,
        sample=make_feature_sampler(get_feature_spec(network.spec)),
        init=initialize_variables,
        loss=compute_loss,
        setup=functools.partial(fit_assets, network.spec, data.features.pca),
        evaluators=[make_feature_evaluator([network], classifier_config.segments)],
    )


def compute_noise_std(video_count: int, reference_std: float) -> float:
    """Scales the input noise so that its variance is proportional to `video_count ** -0.5`.

    Args:
        video_count: The number of training videos.
        reference_std: The standard deviation of the noise for 8,000 training videos.
    """
    factor = (_NOISE_REFERENCE_VIDEO_COUNT / max(video_count, 1)) ** 0.25
    return round(reference_std * min(factor, _MAX_NOISE_FACTOR), 4)


def _make_model_spec(config: Config, data: DataInfo, feature_info: FeatureInfo) -> ModelSpec:
    options = config.model.to_dict()
    backbone = options.pop("backbone")
    options["noise"] = compute_noise_std(data.train_size, options["noise"])
    should_invert_pca = feature_info.pca and backbone == "statistics"
    features = FeatureSpec(
        space=feature_info.space,
        rgb=feature_info.rgb,
        audio=feature_info.audio if config.input.audio else 0,
        sampling=config.input.sampling,
        frames=config.input.frames,
        release=feature_info.release,
        categories=feature_info.categories,
        pre_pca_dim=len(feature_info.pca["mean"]) if should_invert_pca else 0,
    )
    head = HeadSpec(
        len(data.classes),
        experts=config.classifier.experts,
        learns_absent_gate=config.classifier.learn_absent_gate and config.classifier.experts > 0,
    )
    return ModelSpec(
        backbone=backbone,
        options=options,
        input=None,
        heads={"classes": head},
        classes=data.classes,
        multi_label=config.classifier.loss != "softmax",
        features=features,
    )


def _to_multi_hot(labels: Array, class_count: int) -> Array:
    """Converts padded class indices of shape [B, L] to a boolean array of shape [B, C]."""

    def encode_row(indices: Array) -> Array:
        return jnp.zeros(class_count, bool).at[indices].set(True, mode="drop")

    # Indexing the batch axis instead of using vmap would all-gather the labels of every device.
    return jax.vmap(encode_row)(jnp.where(labels < 0, class_count, labels))


def _check_config(config: Config, data: DataInfo) -> None:
    model, classifier = config.model, config.classifier
    check_limits(config, _CONFIG_LIMITS)
    check_choice("backbone", model.backbone, AGGREGATORS)
    check_choice("model.normalise", model.normalise, NORMALIZATIONS)
    check_choice("model.activation", model.activation, ACTIVATIONS)
    check_choice("model.pooling", model.pooling, POOLING_MODES)
    check_choice("input.sampling", config.input.sampling, SAMPLING_MODES)
    check_choice("classifier.loss", classifier.loss, losses.MULTI_LABEL_LOSS_TYPES)
    if config.input.sampling == "mean" and model.backbone != "mean":
        raise InputError(
            f"The '{model.backbone}' backbone needs frame-level input. Set "
            f"{format_config_key('input.sampling', 'all')}."
        )
    if classifier.loss != "logistic" and classifier.experts:
        raise InputError(
            f"A mixture of experts requires the logistic loss, got '{classifier.loss}'. "
            f"Set {format_config_key('classifier.experts', 0)}."
        )
    if classifier.loss == "softmax" and classifier.segments:
        raise InputError(
            "The softmax loss cannot mask unrated classes. "
            f"Set {format_config_key('classifier.loss', 'logistic')}."
        )
    if data.features is None or not data.classes:
        raise InputError("The yt8m recipes need labeled shards. Create them with `vidjax extract`.")
