"""Clip sampling and the forward pass that evaluation, `embed` and `predict` share."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from data_pipelines.datasets.video_source import Clips, VideoSource
from data_pipelines.loader import Sampler
from data_pipelines.metadata import Video
from data_pipelines.sampling.clips import (
    Transform,
    sample_evenly_spaced_clips,
    sample_video_clips,
    select_displayed_frames,
)
from vidjax.augment import crop_center
from vidjax.inference.view_aggregation import aggregate_views, measure_activity
from vidjax.inference.view_protocol import ViewProtocol
from vidjax.models import InputSpec, VideoNetwork
from vidjax.models.variables import make_variables
from vidjax.numerics.types import ClipBatch, ModelState, Params
from vidjax.runtime import backend


def get_input_spec(network: VideoNetwork) -> InputSpec:
    """Returns the spec of the clips that a network takes.

    Args:
        network: The video network.

    Raises:
        ValueError: If `network.spec.input` is None.
    """
    if network.spec.input is None:
        raise ValueError(f"The model '{network.spec.backbone}' does not take video.")
    return network.spec.input


def select_evenly_spaced_clips(spec: InputSpec, clip_count: int, times: np.ndarray) -> np.ndarray:
    """Selects the frames of clips that are evenly spaced over a video.

    Args:
        spec: The clips' frame count and interval.
        clip_count: The number of clips.
        times: The timestamp of each frame in seconds, of shape [frame_count].

    Returns:
        Frame indices of shape [clip_count, spec.sampled_frame_count].
    """
    return sample_evenly_spaced_clips(times, clip_count, spec.sampled_frame_count, spec.interval)


def select_stored_clips(spec: InputSpec, clip_count: int, video: Video) -> np.ndarray:
    """Applies `select_evenly_spaced_clips` to a stored video, up to the end of its last frame.

    Args:
        spec: The clips' frame count and interval.
        clip_count: The number of clips.
        video: The video's metadata.

    Returns:
        Frame indices of shape [clip_count, spec.sampled_frame_count].
    """
    select_frames = functools.partial(select_evenly_spaced_clips, spec, clip_count)
    return select_displayed_frames(select_frames, video.get_frame_times(), video.duration)


def count_stored_crops(protocol: ViewProtocol, source: VideoSource, index: int) -> int:
    """Returns the number of crops per clip of a stored video.

    Args:
        protocol: The protocol that selects the views.
        source: The source that contains the video.
        index: The video's index in `source`.
    """
    return protocol.count_crops(source[index].stored_size)


def load_views(spec: InputSpec, protocol: ViewProtocol, source: VideoSource, index: int) -> Clips:
    """Decodes the views of a stored video.

    Args:
        spec: The clips' frame count and interval.
        protocol: The protocol that selects the views.
        source: The source that contains the video.
        index: The video's index in `source`.

    Returns:
        Clips whose frames have shape [clips * crops, T, H, W, 3].
    """
    frame_indices = select_stored_clips(spec, protocol.clip_count, source[index])
    return source.clips(
        index,
        frame_indices,
        crop_count=count_stored_crops(protocol, source, index),
        squeeze=protocol.squeeze,
    )


def make_transform_sampler(
    spec: InputSpec, transforms: Sequence[Transform], jitter: float, center_crop: bool = False
) -> Sampler:
    """Creates a sampler that draws one clip per temporal transform from a video.

    Args:
        spec: The clips' frame count and interval.
        transforms: The temporal transform of each clip.
        jitter: The relative random variation of each clip's speed.
        center_crop: Whether to load the central square of each frame, as evaluation does.

    Returns:
        A sampler whose examples have the keys of `Clips`, "index" (the video's index) and "moves".
        "moves" is False if the video is so short that a clip repeats a single frame.
    """

    def sample(source: VideoSource, index: int, rng: np.random.Generator) -> dict[str, Any]:
        frame_indices = sample_video_clips(
            source[index],
            transforms,
            frame_count=spec.sampled_frame_count,
            interval=spec.interval,
            jitter=jitter,
            rng=rng,
        )
        clips = source.clips(index, frame_indices, None if center_crop else rng)
        has_motion = np.bool_(all(min(clip) < max(clip) for clip in frame_indices.tolist()))
        return {**clips, "moves": has_motion, "index": np.int32(index)}

    return sample


def crop_clip_centers(spec: InputSpec, batch: ClipBatch) -> Array:
    """Crops the center of every clip in a batch.

    Args:
        spec: The crop size and the short side that it refers to.
        batch: A batch of `Clips`: "frames" of shape [B, N, T, H, W, 3] and "size" of shape [B, 2].

    Returns:
        Crops of shape [B, N, T, spec.size, spec.size, 3].
    """

    def crop_video(clips: Array, frame_size: Array) -> Array:
        return jax.vmap(lambda clip: crop_center(clip, frame_size, spec.size, spec.short_side))(
            clips
        )

    return jax.vmap(crop_video)(batch["frames"], batch["size"])


def apply_to_center_crops(
    network: VideoNetwork, params: Params, state: ModelState, batch: ClipBatch
) -> dict[str, Array]:
    """Runs a network in inference mode on the center crops of a batch.

    Args:
        network: The video network.
        params: The network's parameters.
        state: The network's non-trainable state.
        batch: A batch of `Clips`: "frames" of shape [B, N, T, H, W, 3] and "size" of shape [B, 2].

    Returns:
        The network's outputs by name, each of shape [B, N, ...].
    """
    with backend.use_precision(network.dtype):
        views = crop_clip_centers(get_input_spec(network), batch)
    return apply_network(network, params, state, views)


def apply_network(
    network: VideoNetwork, params: Params, state: ModelState, views: Array
) -> dict[str, Array]:
    """Runs a network in inference mode.

    Args:
        network: The video network.
        params: The network's parameters.
        state: The network's non-trainable state.
        views: Cropped clips of shape [..., T, H, W, 3].

    Returns:
        The network's outputs by name, each with the leading axes of `views`.
    """
    outputs: Any = network.apply(make_variables(params, state), views)
    return outputs


def compute_view_outputs(
    network: VideoNetwork,
    protocol: ViewProtocol,
    params: Params,
    state: ModelState,
    batch: ClipBatch,
) -> dict[str, Array]:
    """Runs a network in inference mode on each view of a batch.

    Args:
        network: The video network.
        protocol: The protocol that selected the views.
        params: The network's parameters.
        state: The network's non-trainable state.
        batch: A batch of `Clips`: "frames" of shape [B, N, T, H, W, 3] and "size" of shape [B, 2].

    Returns:
        The network's outputs, the views' "activity", and for a classifier "probabilities", each of
        shape [B, N, ...].
    """
    spec = get_input_spec(network)
    with backend.use_precision(network.dtype):
        views = crop_clip_centers(protocol.get_view_spec(spec), batch)
    outputs = apply_network(network, params, state, views)
    outputs["activity"] = measure_activity(spec, views)
    if network.spec.classes:
        outputs["probabilities"] = convert_to_probabilities(network, outputs["classes"])
    return outputs


def compute_video_outputs(
    network: VideoNetwork,
    protocol: ViewProtocol,
    params: Params,
    state: ModelState,
    batch: ClipBatch,
) -> dict[str, Array]:
    """Computes each video's outputs, aggregated over its clips and crops.

    Args:
        network: The video network.
        protocol: The protocol that selected the views.
        params: The network's parameters.
        state: The network's non-trainable state.
        batch: A batch of `Clips` of videos with equal crop counts: "frames" of shape
            [B, clips * crops, T, H, W, 3] and "size" of shape [B, 2].

    Returns:
        "embedding" of shape [B, D], and for a classifier "probabilities" of shape [B, C].
    """
    view_outputs = {
        name: x.reshape(len(x), protocol.clip_count, -1, x.shape[-1])
        for name, x in compute_view_outputs(network, protocol, params, state, batch).items()
    }
    activity = view_outputs["activity"]
    outputs = {"embedding": aggregate_views(protocol, view_outputs["embedding"], activity)}
    if network.spec.classes:
        outputs["probabilities"] = aggregate_views(
            protocol, view_outputs["probabilities"], activity, network.spec.multi_label
        )
    return outputs


def convert_to_probabilities(network: VideoNetwork, logits: Array) -> Array:
    """Applies a sigmoid for a multi-label classifier, and otherwise a softmax.

    Args:
        network: The classifier.
        logits: Class logits, of shape [..., C].

    Returns:
        Probabilities of shape [..., C].
    """
    return jax.nn.sigmoid(logits) if network.spec.multi_label else jax.nn.softmax(logits)
