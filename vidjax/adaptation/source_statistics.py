"""A classifier's activation statistics on its training set, with which ViTTA aligns a stream."""

import functools
import operator
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import Arrays, HostBatch
from data_pipelines.datasets.video_source import VideoSource
from vidjax.distributed import devices
from vidjax.inference.activation_moments import (
    compute_channel_moments,
    hook_normalization_layers,
    pool_moments,
)
from vidjax.inference.batching import map_examples
from vidjax.inference.video_forward import (
    apply_to_center_crops,
    get_input_spec,
    select_stored_clips,
)
from vidjax.models import VideoNetwork
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.runs.activation_statistics import SourceMoments
from vidjax.runtime import backend

SIGNATURE_LAYER_COUNT = 2
"""The first layers are sensitive to corruptions, and almost independent of the class."""
_MAX_VIDEO_COUNT = 512
_MIN_CALIBRATION_VIDEO_COUNT = 16
_FOLD_COUNT = 4
_FOLD_BLOCK_SIZE = 8
_RELATIVE_EIGENVALUE_FLOOR = 3e-3
_CLEAN_RADIUS_QUANTILE = 0.97
_MIN_CLEAN_RADIUS = 1.3
_UNCALIBRATED_CLEAN_RADIUS = 1.6
_BATCH_NORM_EPSILON = 1e-5


def list_normalization_layers(
    network: VideoNetwork, params: Params, state: ModelState
) -> list[str]:
    """Returns the paths of the normalization layers, in execution order.

    Args:
        network: The network to trace.
        params: The network's parameters, or their shapes.
        state: The network's non-trainable state, or its shapes.
    """
    spec = get_input_spec(network)
    layer_names: list[str] = []
    frames = jax.ShapeDtypeStruct(
        (1, 1, spec.sampled_frame_count, spec.size, spec.size, 3), jnp.uint8
    )

    def record_name(name: str, output: Array) -> Array:
        layer_names.append(name)
        return output

    with hook_normalization_layers(record_name):
        batch = {"frames": frames, "size": np.full((1, 2), spec.size)}
        jax.eval_shape(functools.partial(apply_to_center_crops, network), params, state, batch)
    return layer_names


def group_by_video(activations: Array, video_count: int) -> Array:
    """Reshapes a layer's output to [B, V, ...], with V views per video.

    Args:
        activations: An array of shape [B * V, ...].
        video_count: The batch size B.
    """
    return activations.reshape(video_count, -1, *activations.shape[1:])


def compute_channel_covariance(activations: Array) -> Array:
    """Computes the biased float32 covariance between channels, of shape [C, C].

    Args:
        activations: An array of shape [..., C].
    """
    rows = activations.reshape(-1, activations.shape[-1]).astype(jnp.float32)
    centered = rows - rows.mean(0)
    return jnp.matmul(centered.T, centered, precision="highest") / len(rows)


def compute_signatures(
    variances: Sequence[np.ndarray], layer_moments: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Computes each video's signature: the concatenated log variances of the first layers.

    Args:
        variances: The channel variances of each signature layer, each of shape [B, C].
        layer_moments: Every layer's source mean and variance, each of shape [2, C].

    Returns:
        An array of shape [B, D], where D is the sum of the layers' channel counts.
    """
    floors = (1e-4 * moments[1].mean() + 1e-12 for moments in layer_moments.values())
    return np.hstack(
        [np.log(variance + floor) for variance, floor in zip(variances, floors, strict=False)]
    )


def compute_source_moments(
    network: VideoNetwork, clip_count: int, params: Params, state: ModelState, source: VideoSource
) -> Arrays:
    """Measures the activation statistics of the training set. Serves as a `Method.finish`.

    Args:
        network: The classifier.
        clip_count: The number of evaluation clips per video. Only the first and last are used.
        params: The trained parameters.
        state: The non-trainable state.
        source: The training videos, of which at most `_MAX_VIDEO_COUNT` are used.

    Returns:
        The result of `SourceMoments.to_arrays`.
    """
    layer_names = list_normalization_layers(network, params, state)
    spec = get_input_spec(network)

    def sample_clips(source: VideoSource, index: int, _: np.random.Generator) -> HostBatch:
        frame_indices = select_stored_clips(spec, min(clip_count, 2), source[index])
        return source.clips(index, frame_indices)

    @functools.partial(backend.jit, out_shardings=devices.get_replicated_sharding())
    def compute_video_moments(
        params: Params, state: ModelState, batch: ClipBatch
    ) -> tuple[list[Array], Array]:
        """Returns every layer's moments [B, 2, C], and the first layer's covariance [B, C, C]."""
        activations: list[Array] = []

        def record_activations(_: str, output: Array) -> Array:
            activations.append(group_by_video(output, len(batch["size"])))
            return output

        with hook_normalization_layers(record_activations):
            apply_to_center_crops(network, params, state, batch)
        moments = [jax.vmap(compute_channel_moments)(x) for x in activations]
        return moments, jax.vmap(compute_channel_covariance)(activations[0])

    indices = np.unique(np.linspace(0, len(source) - 1, _MAX_VIDEO_COUNT).astype(int)).tolist()
    batch_size = jax.local_device_count() * backend.get_backend().statistics_videos_per_device
    compute_batch = functools.partial(compute_video_moments, params, state)
    batches = map_examples(compute_batch, source, sample_clips, indices, batch_size)
    video_moments, video_covariances = jax.tree.map(lambda *x: np.concatenate(x), *batches)
    layer_moments = {
        name: np.asarray(pool_moments(moments))
        for name, moments in zip(layer_names, video_moments, strict=True)
    }
    # The total covariance is the within-video covariance plus the between-video covariance.
    mean_offsets = video_moments[0][:, 0] - layer_moments[layer_names[0]][0]
    covariance = video_covariances.mean(0) + mean_offsets.T @ mean_offsets / len(mean_offsets)
    if len(indices) < _MIN_CALIBRATION_VIDEO_COUNT:
        return _make_uncalibrated_moments(layer_moments, covariance).to_arrays()
    variances = [moments[:, 1] for moments in video_moments[:SIGNATURE_LAYER_COUNT]]
    mean, scaling, radius = _calibrate_signatures(compute_signatures(variances, layer_moments))
    return SourceMoments(
        layers=layer_moments,
        covariance=covariance,
        signature_mean=mean,
        signature_scaling=scaling,
        clean_radius=radius,
    ).to_arrays()


def estimate_source_moments(
    network: VideoNetwork, params: Params, state: ModelState
) -> SourceMoments:
    """Derives source moments from BatchNorm's running statistics, for a run that stored none.

    Args:
        network: The classifier.
        params: The trained parameters.
        state: The non-trainable state, with "batch_stats".

    Raises:
        InputError: If a normalization layer has no running statistics.
    """
    layer_moments = {}
    for name in list_normalization_layers(network, params, state):
        try:
            affine, running = (
                jax.device_get(functools.reduce(operator.getitem, name.split("/"), tree))
                for tree in (params, state["batch_stats"])
            )
        except KeyError:
            raise InputError(
                "A network with LayerNorm has no running statistics. It requires the stored "
                "activation statistics, which its run writes at the end of training."
            ) from None
        variance = affine["scale"] ** 2 * running["var"] / (running["var"] + _BATCH_NORM_EPSILON)
        layer_moments[name] = np.stack([affine["bias"], variance])
    return _make_uncalibrated_moments(layer_moments, covariance=None)


def _calibrate_signatures(signatures: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Returns the mean [D], whitening matrix [D, D] and clean radius of signatures [N, D].

    The norms are cross-validated, because the whitening is not fitted on a stream's videos either.
    """

    def fit_whitening(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        eigenvalues, eigenvectors = np.linalg.eigh(np.cov(rows.T))
        relative_floor = _RELATIVE_EIGENVALUE_FLOOR + (0.1 * rows.shape[1] / len(rows)) ** 2 / 2
        floor = relative_floor * eigenvalues.mean() + 1e-9
        return rows.mean(0), eigenvectors / np.sqrt(eigenvalues.clip(0) + floor)

    norms = []
    # Folds consist of consecutive blocks, because adjacent videos are often from one recording.
    block_size = min(_FOLD_BLOCK_SIZE, len(signatures) // _FOLD_COUNT)
    folds = np.arange(len(signatures)) // block_size % _FOLD_COUNT
    for fold in range(_FOLD_COUNT):
        mean, scaling = fit_whitening(signatures[folds != fold])
        norms.extend(np.linalg.norm((signatures[folds == fold] - mean) @ scaling, axis=1))
    median_norm, upper_norm = np.quantile(norms, [0.5, _CLEAN_RADIUS_QUANTILE]) + 1e-6
    mean, scaling = fit_whitening(signatures)
    clean_radius = max(float(upper_norm / median_norm), _MIN_CLEAN_RADIUS)
    return mean, (scaling / median_norm).astype(np.float32), clean_radius


def _make_uncalibrated_moments(
    layer_moments: dict[str, np.ndarray], covariance: np.ndarray | None
) -> SourceMoments:
    """Returns source moments with a fixed signature scaling.

    The scaling attenuates a gain common to all channels, in which clean videos vary the most.
    """
    variances = [moments[None, 1] for moments in layer_moments.values()][:SIGNATURE_LAYER_COUNT]
    mean = compute_signatures(variances, layer_moments)[0]
    signature_dim = len(mean)
    scaling = (np.eye(signature_dim) - 0.75 / signature_dim) / (0.65 * signature_dim**0.5)
    return SourceMoments(
        layers=layer_moments,
        covariance=covariance,
        signature_mean=mean,
        signature_scaling=scaling.astype(np.float32),
        clean_radius=_UNCALIBRATED_CLEAN_RADIUS,
    )
