"""The training views section: the clips that a method's loss passes to its network."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from data_pipelines.common.types import HostBatch
from data_pipelines.loader import Source, training_batches
from vidjax.configuration import Config
from vidjax.interfaces.method import Method
from vidjax.models import VideoNetwork
from vidjax.models.hooks import ModuleCall, intercept_calls
from vidjax.numerics.types import ModelState, Params, PyTree
from vidjax.reporting.images import convert_to_uint8

_VIDEO_COUNT = 4
_MAX_VIEW_COUNT = 6
_DIFFERENCE_GAIN = 2


def make_views_section(
    config: Config, method: Method, source: Source, params: Params, state: ModelState
) -> dict[str, Any] | None:
    """Returns the variables of run_views.html: a few videos' original clips and their views.

    Args:
        config: The run's config.
        method: The method whose loss is traced.
        source: The training videos.
        params: The trained parameters.
        state: The non-trainable state.

    Returns:
        None if the loss calls no `VideoNetwork`.
    """
    batches = training_batches(source, method.sample, _VIDEO_COUNT, range(1), config.seed)
    with contextlib.closing(batches):
        batch = next(batches)
    inputs = _capture_network_inputs(method, params, state, batch)
    if not inputs:
        return None
    grouped_inputs = [x.reshape(len(x), -1, *x.shape[-4:]) for x in inputs]  # [B, V, T, H, W, 3]
    views = [view[:_VIDEO_COUNT] for x in grouped_inputs for view in x.swapaxes(0, 1)]
    views = views[:_MAX_VIEW_COUNT]
    view_names = method.views or [f"view {index + 1}" for index in range(len(views))]
    columns: list[tuple[str, Any]] = list(zip(view_names, views, strict=False))
    if all(len(x) == _VIDEO_COUNT for x in inputs) and _is_clip_batch(batch):
        original_clips = [
            clips[0, :, :height, :width]
            for clips, (height, width) in zip(batch["frames"], batch["size"], strict=True)
        ]
        columns.insert(0, ("original", original_clips))
    uses_differences = method.model.input and method.model.input.modality == "diff"
    differences = [_visualize_differences(view) for view in views] if uses_differences else []
    if len(differences) == 1:  # A single view's differences fit in the same row.
        columns.append(("differences", differences.pop()))
    return {
        "columns": columns,
        "differences": differences,
        "uses_differences": uses_differences,
        "uses_mixup": config.to_flat_dict().get("classifier.mixup"),
    }


def _capture_network_inputs(
    method: Method, params: Params, state: ModelState, batch: HostBatch
) -> list[np.ndarray]:
    """Returns the uint8 input of each `VideoNetwork` call. The network is traced but not run."""

    def trace_loss(params: Params, state: ModelState, batch: PyTree) -> list[jax.Array]:
        inputs = []

        def record_clips(call: ModuleCall) -> PyTree:
            inputs.append(call.args[0] if call.args else call.kwargs["clips"])
            return call.run()

        with intercept_calls(lambda module: isinstance(module, VideoNetwork), record_clips):
            method.loss(params, state, batch, jax.random.key(0))
        return [convert_to_uint8(jnp.asarray(clips)) for clips in inputs]

    return jax.device_get(jax.jit(trace_loss)(params, state, batch))


def _is_clip_batch(batch: HostBatch) -> bool:
    has_clip_keys = isinstance(batch, dict) and {"frames", "size"} <= batch.keys()
    return has_clip_keys and batch["frames"].ndim == 6 and batch["frames"].dtype == np.uint8


def _visualize_differences(clips: np.ndarray) -> np.ndarray:
    """Maps uint8 [B, T, H, W, 3] to its frame differences around gray, [B, T - 1, H, W, 3]."""
    return convert_to_uint8(0.5 + _DIFFERENCE_GAIN * np.diff(clips / np.float32(255), axis=1))
