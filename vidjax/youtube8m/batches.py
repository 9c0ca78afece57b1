"""Loads and applies batches of feature records, for training, evaluation and prediction."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from data_pipelines.common.types import Arrays
from data_pipelines.loader import BatchSampler, UniformDraw
from data_pipelines.youtube8m.frame_sampling import load_feature_batch
from data_pipelines.youtube8m.quantization import dequantize
from data_pipelines.youtube8m.schema import OFFICIAL_FEATURE_SPACE, Schema
from data_pipelines.youtube8m.shard_collection import RecordRequirements
from data_pipelines.youtube8m.source import FeatureSource
from vidjax.models import FeatureNetwork, FeatureSpec
from vidjax.models.variables import make_variables
from vidjax.numerics.types import Batch, ModelState, Params
from vidjax.runtime import backend

_VIDEO_LEVEL_BATCH_SIZE = 256
_FRAME_LEVEL_BATCH_SIZE = 16  # The scores of 300 frames occupy 5 MB per video.


def get_record_requirements(spec: FeatureSpec) -> RecordRequirements:
    """Returns the record level and modalities that a model reads.

    Args:
        spec: The model's input spec.
    """
    return RecordRequirements(requires_frames=spec.sampling != "mean", uses_audio=spec.audio > 0)


def make_feature_sampler(spec: FeatureSpec) -> BatchSampler:
    """Returns a sampler whose batches have the format of `load_feature_batch`.

    Args:
        spec: The model's input spec.
    """
    return BatchSampler(functools.partial(_load_batch, spec), is_rowwise=True)


def should_subsample(spec: FeatureSpec) -> bool:
    """Returns whether a long video is subsampled, and not truncated as official features are.

    Args:
        spec: The model's input spec.
    """
    return spec.space != OFFICIAL_FEATURE_SPACE


def get_examples_per_device(spec: FeatureSpec) -> int:
    """Returns the per-device batch size for inference.

    Args:
        spec: The model's input spec.
    """
    base_size = _VIDEO_LEVEL_BATCH_SIZE if spec.sampling == "mean" else _FRAME_LEVEL_BATCH_SIZE
    return base_size * backend.get_backend().feature_batch_multiplier


def dequantize_frames(batch: Batch) -> Array:
    """Returns float features of shape [B, T, D].

    Args:
        batch: A batch whose "frames", of shape [B, T, D], are uint8 codes or floats.
    """
    frames = batch["frames"]
    return dequantize(frames) if frames.dtype == jnp.uint8 else frames


def apply_network(
    network: FeatureNetwork, params: Params, state: ModelState, batch: Batch
) -> dict[str, Array]:
    """Returns the outputs of `FeatureNetwork` in evaluation mode.

    Args:
        network: The network to apply.
        params: The network's parameters.
        state: The network's non-trainable state.
        batch: "frames" of shape [B, T, D] and "mask" of shape [B, T].
    """
    variables = make_variables(params, state)
    outputs: Any = network.apply(variables, dequantize_frames(batch), batch["mask"])
    return outputs


def check_feature_space(
    expected: FeatureSpec, actual: FeatureSpec | Schema, model_name: str, data_name: str
) -> None:
    """Checks that features have the space and the dimensions that a model was trained on.

    Args:
        expected: The model's input spec.
        actual: The spec or the schema of the features.
        model_name: The subject of the error message, such as "The run".
        data_name: The name of the features in the error message, such as a path.

    Raises:
        InputError: If the feature spaces or the dimensions differ.
    """
    if expected.space != actual.space:
        if OFFICIAL_FEATURE_SPACE in (expected.space, actual.space):
            reason = "They are incompatible, since the Inception weights and the PCA differ."
        else:
            reason = (
                f"Their PCAs differ. Extract again with {format_parameter('pca', 'RUN')} to use "
                "the run's PCA."
            )
        raise InputError(
            f"{model_name} was trained on {_describe_space(expected.space)}, but {data_name} has "
            f"{_describe_space(actual.space)}. {reason}"
        )
    if expected.rgb != actual.rgb or expected.audio not in (0, actual.audio):
        raise InputError(
            f"{model_name} expects {expected.rgb} RGB and {expected.audio} audio features per "
            f"frame, but {data_name} has {actual.rgb} and {actual.audio}. A run trained with "
            f"{format_config_key('input.audio', False)} needs no audio features."
        )


def _describe_space(feature_space: str) -> str:
    if feature_space == OFFICIAL_FEATURE_SPACE:
        return "YouTube-8M's released features"
    return f"extracted features ({feature_space})"


def _load_batch(
    spec: FeatureSpec,
    source: FeatureSource,
    indices: np.ndarray,
    draw: UniformDraw | None,
    assets: Arrays | None = None,
) -> Arrays:
    """Implements `BatchSampler.load`. `assets` is unused, but `Method.with_assets` passes it."""
    return load_feature_batch(
        source,
        indices,
        draw,
        sampling=spec.sampling,
        frames=spec.frames,
        audio=spec.audio > 0,
        should_subsample=should_subsample(spec),
    )
