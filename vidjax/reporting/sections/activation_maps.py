"""Class activation maps: the regions of a clip that contribute to a class's logit."""

import functools
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.video_source import VideoSource
from vidjax.distributed import devices
from vidjax.inference import Model
from vidjax.inference.batching import map_examples
from vidjax.inference.video_forward import (
    apply_network,
    crop_clip_centers,
    get_input_spec,
    select_stored_clips,
)
from vidjax.models import VideoNetwork
from vidjax.models.hooks import ModuleCall, intercept_calls
from vidjax.numerics.types import ClipBatch, ModelState, Params, PyTree
from vidjax.reporting.images import convert_to_uint8
from vidjax.runtime import backend

_MIN_FEATURE_MAP_SIDE = 6
"""A coarser feature map, such as a small model's last stage, cannot localize anything."""

_FeatureMapHook = Callable[[str, Array], Array]


def compute_activation_maps(
    model: Model, source: VideoSource, indices: Sequence[int], class_names: Sequence[str]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Computes an activation map for the middle clip of each video.

    Args:
        model: A video classifier.
        source: The videos.
        indices: The indices of the videos in `source`.
        class_names: The class to visualize for each of `indices`.

    Returns:
        Per video, the uint8 clip of shape [T, H, W, 3] and its map of shape [t, h, w].
    """
    spec = get_input_spec(model.network)
    class_by_index = dict(zip(indices, class_names, strict=True))

    def sample_clip(source: VideoSource, index: int, _: np.random.Generator) -> HostBatch:
        frame_indices = select_stored_clips(spec, 1, source[index])
        class_index = np.int32(model.spec.classes.index(class_by_index[index]))
        return {**source.clips(index, frame_indices), "class": class_index}

    @functools.partial(backend.jit, out_shardings=devices.get_replicated_sharding())
    def compute_maps(params: Params, state: ModelState, batch: ClipBatch) -> tuple[Array, Array]:
        clips = crop_clip_centers(spec, batch)[:, 0]
        maps = compute_layer_cam(
            model.network, params, state, clips=clips, class_indices=batch["class"]
        )
        return convert_to_uint8(clips), maps

    compute_batch = functools.partial(compute_maps, model.params, model.state)
    batches = map_examples(compute_batch, source, sample_clip, indices, devices.get_mesh().size)
    return [pair for batch in batches for pair in zip(*batch, strict=True)]


def compute_layer_cam(
    network: VideoNetwork, params: Params, state: ModelState, clips: Array, class_indices: Array
) -> Array:
    """Computes LayerCAM at the deepest backbone layer that has sufficient resolution.

    Args:
        network: A classifier.
        params: The network's parameters.
        state: The network's non-trainable state.
        clips: Values in [0, 1], of shape [B, T, H, W, 3].
        class_indices: The class to visualize per clip, of shape [B].

    Returns:
        Maps of shape [B, t, h, w], each normalized to [0, 1].
    """

    def compute_logits(hook: _FeatureMapHook) -> Array:
        """Applies `hook` to the feature map of each direct submodule of the backbone."""

        def apply_hook(call: ModuleCall) -> PyTree:
            output = call.run()
            is_feature_map = getattr(output, "ndim", 0) == 5
            return hook(call.module.path[-1], output) if is_feature_map else output

        with intercept_calls(lambda module: module.path[:-1] == ("backbone",), apply_hook):
            return apply_network(network, params, state, clips)["classes"]

    traced_maps: dict[str, Array] = {}
    jax.eval_shape(lambda: compute_logits(traced_maps.setdefault))
    candidates = [name for name, x in traced_maps.items() if x.shape[2] >= _MIN_FEATURE_MAP_SIDE]
    target_layer = candidates[-1] if candidates else next(iter(traced_maps))

    def compute_class_score(perturbation: Array) -> tuple[Array, Array]:
        feature_maps: dict[str, Array] = {}

        def perturb(name: str, x: Array) -> Array:
            return feature_maps.setdefault(name, x + perturbation) if name == target_layer else x

        logits = compute_logits(perturb)
        if not network.spec.multi_label:  # Softmax ignores an offset common to all classes.
            logits -= logits.mean(1, keepdims=True)
        score = jnp.take_along_axis(logits, class_indices[:, None], 1).sum()
        return score, feature_maps[target_layer]

    zeros = jnp.zeros(traced_maps[target_layer].shape, traced_maps[target_layer].dtype)
    gradient, features = jax.grad(compute_class_score, has_aux=True)(zeros)
    weights = _smooth_gradient(nn.relu(gradient).astype(jnp.float32))
    maps = nn.relu((weights * features).sum(-1))
    maps -= maps.min((1, 2, 3), keepdims=True)
    return maps / maps.max((1, 2, 3), keepdims=True).clip(1e-30)


def _smooth_gradient(gradient: Array) -> Array:
    """Removes the checkerboard pattern that a strided layer leaves in a [B, t, h, w, C] array."""
    padded = jnp.pad(gradient, [(0, 0), *[(1, 1)] * 3, (0, 0)], "reflect")
    return nn.avg_pool(nn.avg_pool(padded, (2, 2, 2)), (2, 2, 2))
