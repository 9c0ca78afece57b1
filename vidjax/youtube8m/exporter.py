"""Exports a YouTube-8M model as a standalone function, with a verification case."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.youtube8m.frame_sampling import MAX_FRAME_COUNT
from data_pipelines.youtube8m.quantization import dequantize
from vidjax.exporters.functions import LENGTHS_INPUT, Outputs, StandaloneFunction, TensorSpec
from vidjax.exporters.verification import VerificationCase
from vidjax.models import FeatureNetwork
from vidjax.models.variables import make_variables
from vidjax.models.youtube8m.aggregators import weighted_mean
from vidjax.models.youtube8m.network import get_feature_spec
from vidjax.numerics.types import PyTree
from vidjax.youtube8m.batches import apply_network, make_feature_sampler, should_subsample
from vidjax.youtube8m.model import FeatureModel

_OUTPUT_NAMES = ("embedding", "probabilities")


def make_functions(model: FeatureModel) -> dict[str, StandaloneFunction]:
    """Returns "model", a function of float32 frames [B, T, D] and int32 lengths [B].

    Args:
        model: The model to export.
    """
    variables = jax.device_get(make_variables(model.params, model.state))
    feature_dim = model.features.rgb + model.features.audio
    inputs = {
        "frames": TensorSpec("float32", ("batch", "time", feature_dim)),
        "lengths": LENGTHS_INPUT,
    }
    function = functools.partial(_compute_outputs, model.network.clone(dtype=jnp.float32))
    return {"model": StandaloneFunction(function, variables, inputs)}


def make_test_cases(model: FeatureModel, rng: np.random.Generator) -> dict[str, VerificationCase]:
    """Returns random inputs, and the outputs that the evaluation code computes for them.

    Args:
        model: The model to export.
        rng: The generator of the input frames.
    """
    spec = model.features
    lengths = np.array([13, 3, 1], np.int32)
    frames = rng.standard_normal((len(lengths), lengths[0], spec.rgb + spec.audio), np.float32)
    source = _InMemorySource(frames, lengths, lengths[0])
    batch = make_feature_sampler(spec).load(source, np.arange(len(lengths)), None)
    function = jax.jit(functools.partial(apply_network, model.network.clone(dtype=jnp.float32)))
    outputs = function(model.params, model.state, batch)
    expected_outputs = {name: np.asarray(outputs[name]) for name in _OUTPUT_NAMES}
    return {"model": VerificationCase((frames, lengths), expected_outputs)}


def describe_sampling(model: FeatureModel) -> dict[str, Any]:
    """Returns the export metadata that describes how to build the input from a record.

    Args:
        model: The model to export.
    """
    min_value, next_value = dequantize(0), dequantize(1)
    return {
        "how": "Give a row for each second: the picture's values, then the sound's. A record's "
        "byte stands for byte * step + lowest. A video-level record is one row. Pad the "
        "videos of a batch with anything, and give their lengths.",
        "picture_values": model.features.rgb,
        "sound_values": model.features.audio,
        "step": float(next_value - min_value),
        "lowest": float(min_value),
    }


class _InMemorySource(NamedTuple):
    """The members of `FeatureSource` that a sampler uses, over `values` of shape [B, T, D]."""

    values: np.ndarray
    lengths: np.ndarray
    max_length: int

    def read_means(self, indices: np.ndarray, audio: bool) -> np.ndarray:
        videos = zip(self.values, self.lengths, strict=True)
        return np.stack([frames[:length].mean(0) for frames, length in videos])

    def read_frames(
        self, indices: np.ndarray, frame_indices: np.ndarray, audio: bool
    ) -> np.ndarray:
        return np.take_along_axis(self.values, frame_indices[..., None], 1)

    def get_targets(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        return {}


def _compute_outputs(
    network: FeatureNetwork, variables: PyTree, frames: Array, lengths: Array
) -> Outputs:
    """Selects frames as `load_feature_batch` does in evaluation, and applies `network`."""
    spec = get_feature_spec(network.spec)
    lengths = lengths[:, None]
    mask = jnp.arange(frames.shape[1]) < lengths
    if spec.sampling == "mean":
        frames = weighted_mean(jnp.where(mask[..., None], frames, 0), mask)[:, None]
        mask = lengths > 0
    elif spec.sampling == "sample":
        # `//` also computes a remainder, which jax2onnx cannot convert for a symbolic batch size.
        frame_indices = jax.lax.div((2 * jnp.arange(spec.frames) + 1) * lengths, 2 * spec.frames)
        frames = jax.vmap(lambda video, indices: video[indices])(frames, frame_indices)
        mask = frame_indices < lengths
    else:
        frame_limit = max(spec.frames, MAX_FRAME_COUNT)
        mask = mask[:, : spec.frames if spec.sampling == "all" else frame_limit]
        if should_subsample(spec):
            offsets = jnp.arange(mask.shape[1])
            excess_counts = jnp.maximum(lengths - frame_limit, 0)
            frame_indices = offsets + jax.lax.div(offsets * excess_counts, frame_limit)
            frames = jax.vmap(lambda video, indices: video[indices])(frames, frame_indices)
        else:
            frames = frames[:, : mask.shape[1]]
    outputs: Any = network.apply(variables, frames, mask)
    return {name: outputs[name] for name in _OUTPUT_NAMES}
