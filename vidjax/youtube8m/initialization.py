"""Data-dependent initialization of YouTube-8M models: class priors and normalization constants."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.types import ArrayMapping, Arrays
from data_pipelines.youtube8m.shard_writer import pca_to_assets
from data_pipelines.youtube8m.source import FeatureSource
from vidjax.configuration import Config
from vidjax.inference.batching import map_examples
from vidjax.models import ModelSpec
from vidjax.models.youtube8m.aggregators import weighted_mean
from vidjax.models.youtube8m.network import compute_frame_statistics, get_feature_spec
from vidjax.numerics.types import ArrayTree, ModelState, Params, PyTree
from vidjax.numerics.whitening import fit_whitening
from vidjax.youtube8m.batches import dequantize_frames, make_feature_sampler
from vidjax.youtube8m.feature_extractor import pca_to_whitening

_MAX_SAMPLE_SIZE = 4096
_EXAMPLES_PER_DEVICE = 32
_MAX_PRIOR = 0.9
_HEAD_KERNEL_SCALE = 0.01
_BACKBONE_ASSET_PREFIX = "backbone/"


def fit_assets(spec: ModelSpec, pca: ArrayMapping, source: FeatureSource) -> Arrays:
    """Implements `Method.setup` by fitting constants to the training examples.

    Args:
        spec: The model's spec.
        pca: The PCA that produced the features, or an empty mapping.
        source: The training examples.

    Returns:
        "priors" of shape [C], the indices "rated_classes" if the examples are segments, the PCA
        under "pca/", and the backbone's constants under "backbone/".
    """
    class_count = len(spec.classes)
    positive_counts = np.bincount(source.labels.flatten(), minlength=class_count)
    assets = {"priors": (positive_counts + 1) / (len(source) + 2), **pca_to_assets(dict(pca))}
    if source.rejected:
        negative_counts = np.bincount(source.rejected.flatten(), minlength=class_count)
        assets["rated_classes"] = np.flatnonzero(positive_counts + negative_counts)

    constants: Arrays = {}
    normalization = spec.options["normalise"]
    if spec.backbone == "statistics":
        constants = _fit_statistics_constants(spec, dict(pca), source)
    elif normalization == "standard":
        constants["centre"] = _pool_sample(spec, source, weighted_mean).mean(0)
    # Whitening fitted on a small dataset amplifies directions that only identify its videos.
    should_unwhiten = normalization == "unwhiten" or (
        normalization == "standard" and "space" in pca
    )
    if should_unwhiten and pca and spec.backbone != "statistics":
        audio_scales = np.ones(get_feature_spec(spec).audio)
        constants["scale"] = np.r_[pca_to_whitening(dict(pca)).scales, audio_scales]
    return assets | {
        f"{_BACKBONE_ASSET_PREFIX}{name}": array.astype(np.float32)
        for name, array in constants.items()
    }


def apply_assets(config: Config, variables: ArrayTree, assets: Arrays) -> tuple[Params, ModelState]:
    """Returns a new network's parameters and state, updated with the fitted constants.

    Args:
        config: The training config. The head uses the priors if `classifier.priors` is set.
        variables: The result of `FeatureNetwork.init`.
        assets: The result of `fit_assets`.
    """
    params = dict(variables["params"])
    batch_stats = dict(variables["batch_stats"])
    batch_stats["backbone"] = batch_stats["backbone"] | {
        name.removeprefix(_BACKBONE_ASSET_PREFIX): jnp.asarray(array)
        for name, array in assets.items()
        if name.startswith(_BACKBONE_ASSET_PREFIX)
    }
    if config.classifier.priors:
        params["classes_head"] = _apply_priors(config, params["classes_head"], assets["priors"])
    return params, {"batch_stats": batch_stats}


def _apply_priors(config: Config, head: dict[str, Array], priors: np.ndarray) -> dict[str, Array]:
    """Returns head parameters that initially predict each class's frequency."""
    expert_count = config.classifier.experts
    # The gate's "absent" state initially receives 1 / (expert_count + 1) of the probability.
    gate_correction = 1 + 1 / expert_count if expert_count else 1
    priors = (priors * gate_correction).clip(max=_MAX_PRIOR)
    bias = 2 * priors - 1 if config.classifier.loss == "hinge" else np.log(priors / (1 - priors))
    return {
        name: jnp.asarray(bias, param.dtype) if param.ndim == 1 else _HEAD_KERNEL_SCALE * param
        for name, param in head.items()
    }


def _fit_statistics_constants(spec: ModelSpec, pca: Arrays, source: FeatureSource) -> Arrays:
    """Returns the inverse of `pca`, if any, and a whitening of the video-level statistics."""
    constants: dict[str, PyTree] = {}
    if pca:
        frame_whitening = pca_to_whitening(pca)
        constants = {
            "frame_inverse": (frame_whitening.components * frame_whitening.scales).T,
            "frame_mean": frame_whitening.mean,
        }
    pool_frames = functools.partial(
        compute_frame_statistics,
        pca_inverse=constants.get("frame_inverse"),
        pca_mean=constants.get("frame_mean"),
    )
    width = spec.options["width"]
    whitening = fit_whitening(_pool_sample(spec, source, pool_frames), width)
    projection = whitening.components / whitening.scales
    projection = np.pad(projection, ((0, 0), (0, width - projection.shape[1])))
    return constants | {"statistics_mean": whitening.mean, "statistics_whitening": projection}


def _pool_sample(
    spec: ModelSpec, source: FeatureSource, pool_frames: Callable[[Array, Array], Array]
) -> np.ndarray:
    """Applies `pool_frames(frames, mask)` to a fixed random sample of `source`, giving [N, D]."""
    sample_size = min(len(source), _MAX_SAMPLE_SIZE)
    indices = np.sort(np.random.default_rng(0).choice(len(source), sample_size, replace=False))
    sampler = make_feature_sampler(get_feature_spec(spec))
    batch_size = _EXAMPLES_PER_DEVICE * jax.local_device_count()
    pool_batch = jax.jit(lambda batch: pool_frames(dequantize_frames(batch), batch["mask"]))
    return np.concatenate(
        [*map_examples(pool_batch, source, sampler, indices.tolist(), batch_size)]
    )
