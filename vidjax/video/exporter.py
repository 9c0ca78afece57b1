"""A video classifier or encoder as a standalone function, with its verification case."""

import functools
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.datasets.video_source import choose_crops, squeeze_length
from vidjax.augment.geometry import Box, crop_and_resize
from vidjax.exporters.functions import (
    Outputs,
    StandaloneFunction,
    crop_central_views,
    make_clip_inputs,
)
from vidjax.exporters.metadata import describe_clip_sampling
from vidjax.exporters.verification import VerificationCase, make_test_clips
from vidjax.inference.video_forward import (
    compute_view_outputs,
    convert_to_probabilities,
    get_input_spec,
)
from vidjax.inference.video_model import Model
from vidjax.inference.view_aggregation import combine_crop_logits, combine_crops, measure_activity
from vidjax.inference.view_protocol import (
    CENTER_CROP,
    WHOLE_FRAME,
    ViewProtocol,
    count_covering_crops,
)
from vidjax.models import InputSpec, VideoNetwork
from vidjax.models.variables import make_variables
from vidjax.numerics.types import PyTree

_VIEW_DESCRIPTIONS = {
    WHOLE_FRAME: "Pass uncropped frames. The function covers them with overlapping squares of "
    "their shorter side, resized to `size`, and weights each one's outputs by its motion.",
    CENTER_CROP: "The function resizes the shorter side to `short_side`, and crops the central "
    "`size`. For several `crops`, pass squares that are evenly spaced along the longer side.",
}


def make_functions(model: Model) -> dict[str, StandaloneFunction]:
    """Returns "model", a function of uint8 clips of shape [B, T, H, W, 3].

    Args:
        model: The model to export.
    """
    variables = jax.device_get(make_variables(model.params, model.state))
    network = _make_export_network(model)
    function = functools.partial(_compute_outputs, network, model.view_protocol)
    return {
        "model": StandaloneFunction(function, variables, make_clip_inputs(get_input_spec(network)))
    }


def make_test_cases(model: Model, rng: np.random.Generator) -> dict[str, VerificationCase]:
    """Returns synthetic clips, with their outputs from the evaluation code path.

    Args:
        model: The model to export.
        rng: The generator of the clips.
    """
    network = _make_export_network(model)
    protocol = model.view_protocol.with_single_center_crop()
    clips = make_test_clips(get_input_spec(network), rng)
    if protocol.squeeze:  # The host squeezes with another filter, so only square frames compare.
        clips = clips[:, :, :, : clips.shape[2]]
    frame_size = clips.shape[2], clips.shape[3]
    (side, _), corners = choose_crops(frame_size, 1, None, protocol.count_crops(frame_size))
    crops = [clips[:, :, :, left : left + side] for _, left in corners[0]]
    batch = {"frames": np.stack(crops, 1), "size": np.full((len(clips), 2), side)}
    compute_outputs = jax.jit(functools.partial(compute_view_outputs, network, protocol))
    outputs = jax.device_get(compute_outputs(model.params, model.state, batch))
    activity = outputs["activity"]
    expected_outputs = {"embedding": combine_crops(outputs["embedding"], activity)}
    if model.spec.classes:
        is_multi_label = model.spec.multi_label
        expected_outputs |= {
            "logits": combine_crop_logits(outputs["classes"], activity, is_multi_label),
            "probabilities": combine_crops(outputs["probabilities"], activity, is_multi_label),
        }
    return {"model": VerificationCase((clips,), jax.device_get(expected_outputs))}


def describe_sampling(model: Model) -> dict[str, Any]:
    """Returns the export's "sampling" entry: how to sample clips from a video.

    Args:
        model: The model to export.
    """
    instructions = (
        "Spread `clips` clips evenly, from the video's start to its end, and average their "
        "embeddings or probabilities. Slow a video that is shorter than a clip until it fills one."
    )
    spec = get_input_spec(model.network)
    protocol = model.view_protocol
    return describe_clip_sampling(instructions, spec, spec.interval) | {
        "clips": protocol.clip_count,
        "crops": protocol.fixed_crop_count or 1,
        "views": protocol.name,
        "squeeze": protocol.squeeze,
        "views_how": _VIEW_DESCRIPTIONS[protocol.name],
    }


def _make_export_network(model: Model) -> VideoNetwork:
    """Returns the network in float32, without the heads of a pretext task."""
    return (model.network if model.spec.classes else model.encoder).clone(dtype=jnp.float32)


def _compute_outputs(
    network: VideoNetwork, protocol: ViewProtocol, variables: PyTree, clips: Array
) -> Outputs:
    spec = get_input_spec(network)
    if protocol.name == CENTER_CROP:
        views = crop_central_views(spec, clips)[:, None]
    else:
        views = _crop_covering_views(spec, clips, protocol.squeeze)
    view_outputs: Any = network.apply(variables, views)
    activity = measure_activity(spec, views)
    outputs = {"embedding": combine_crops(view_outputs["embedding"], activity)}
    if network.spec.classes:
        logits = combine_crop_logits(view_outputs["classes"], activity, network.spec.multi_label)
        outputs |= {"logits": logits, "probabilities": convert_to_probabilities(network, logits)}
    return outputs


def _crop_covering_views(spec: InputSpec, clips: Array, squeeze: bool) -> Array:
    """Returns the squares that the host crops for `predict`, of shape [B, crops, T, size, size, 3].

    The frame size of `clips`, and therefore the crop count, may be symbolic.
    """
    height, width = clips.shape[2:4]
    short_side = jax.core.min_dim(height, width)
    long_side = jax.core.max_dim(height, width)
    squeezed_side = (
        jax.core.max_dim(squeeze_length(long_side), short_side) if squeeze else long_side
    )
    crop_count = count_covering_crops(
        jax.core.min_dim(height, squeezed_side), jax.core.min_dim(width, squeezed_side), short_side
    )
    crop_count = jax.core.max_dim(crop_count, 1)  # JAX cannot infer this bound.
    frame_size = jnp.asarray([height, width])
    crop_size = jnp.minimum(frame_size, frame_size.min() * frame_size.max() // squeezed_side)
    max_corner = frame_size - crop_size
    corners = max_corner * jnp.arange(crop_count)[:, None] // jnp.maximum(crop_count - 1, 1)

    def crop_square(clip: Array, corner: Array) -> Array:
        box = Box(top=corner[0], left=corner[1], height=crop_size[0], width=crop_size[1])
        return crop_and_resize(clip, corner + crop_size, box, spec.size, origin=corner) / 255

    return jax.vmap(jax.vmap(crop_square, (None, 0)), (0, None))(clips, corners)
