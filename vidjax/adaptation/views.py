"""Samples a video's test clips, which are classified, and its temporal views, for adaptation."""

import jax
import numpy as np
from jax import Array

from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.inference_inputs import VideoInput, decode_square_clips
from data_pipelines.datasets.video_source import Clips
from data_pipelines.decoding.jpeg import read_image_size
from data_pipelines.sampling.clips import (
    IDENTITY_TRANSFORM,
    sample_evenly_spaced_clips,
    sample_transformed_clips,
)
from vidjax import augment
from vidjax.adaptation.config import get_view_count
from vidjax.configuration import Config
from vidjax.inference import Model
from vidjax.inference.activation_moments import (
    NormalizationHook,
    compute_channel_moments,
    hook_normalization_layers,
)
from vidjax.inference.video_forward import (
    apply_to_center_crops,
    compute_video_outputs,
    crop_clip_centers,
    get_input_spec,
    select_evenly_spaced_clips,
)
from vidjax.models import InputSpec
from vidjax.numerics.types import ClipBatch, ModelState, Params

CROP_STRENGTHS = augment.AugmentationStrengths(min_area=0.66**2, max_aspect=4 / 3)
"""A random crop, with no other augmentation."""
_DENSE_INTERVAL_SECONDS = 0.08
_MAX_BLANK_PIXEL_DIFFERENCE = 2


def sample_view_indices(
    spec: InputSpec,
    frame_times: np.ndarray,
    view_count: int,
    sampling: str,
    rng: np.random.Generator,
) -> np.ndarray:
    """Returns the frame indices of a video's temporal views, of shape [view_count, T].

    Args:
        spec: The model's input spec.
        frame_times: The timestamp of every frame in seconds, of shape [F].
        view_count: The number of views.
        sampling: One of `SAMPLING_STRATEGIES`. If one clip spans the whole video, "even" is the
            paper's uniform sampling.
        rng: The generator for the random strategies.
    """
    frame_count = spec.sampled_frame_count
    segment_length = len(frame_times) / frame_count
    clip_spans_video = (frame_count - 1) * spec.interval >= frame_times[-1] - frame_times[0]
    interval = spec.interval if spec.interval <= 1 else _DENSE_INTERVAL_SECONDS
    if sampling == "even" and not clip_spans_video:
        return select_evenly_spaced_clips(spec, view_count, frame_times)
    if sampling == "dense":
        return sample_evenly_spaced_clips(frame_times, view_count, frame_count, interval)
    if sampling == "dense_random":
        transforms = [IDENTITY_TRANSFORM] * view_count
        return sample_transformed_clips(frame_times, transforms, frame_count, interval, 0.0, rng)
    if sampling == "random":
        return np.sort(rng.integers(len(frame_times), size=(view_count, frame_count)))
    offsets = np.linspace(0, max(segment_length - 1, 0), view_count).astype(int)[:, None]
    if sampling == "uniform_random":
        offsets = rng.random((view_count, frame_count)) * segment_length
    return (offsets + np.arange(frame_count) * segment_length).astype(int) % len(frame_times)


def read_example(
    model: Model, config: Config, video: VideoInput, stream_position: int, canvas_side: int
) -> HostBatch:
    """Reads and decodes the clips of one video.

    Args:
        model: The source model, which determines the test clips.
        config: The adaptation config, which determines the views.
        video: The video to read.
        stream_position: The video's position in the stream, which seeds the views.
        canvas_side: The height and width H = W to which frames are padded.

    Returns:
        The uint8 test clips as "frames", of shape [clips * crops, T, H, W, 3], and their unpadded
        "size", of shape [2]. "center" has the central square of the first and the last clip, as in
        the source statistics. If the method uses views, also "views", of shape [V, T, H, W, 3].

    Raises:
        UnreadableVideoError: If the video cannot be decoded.
    """
    spec = get_input_spec(model.network)
    view_count = get_view_count(config)

    def select_frames(frame_times: np.ndarray) -> np.ndarray:
        rng = np.random.default_rng([config.seed, stream_position])
        view_indices = sample_view_indices(
            spec, frame_times, config.views, sampling=config.sampling, rng=rng
        )
        clip_indices = select_evenly_spaced_clips(spec, model.clip_count, frame_times)
        return np.concatenate([clip_indices, view_indices[:view_count]])

    frame_indices, encoded_frames = video.read_frames(select_frames)
    clip_indices, view_indices = np.split(frame_indices, [model.clip_count])
    frame_size = read_image_size(next(iter(encoded_frames.values())))
    protocol = model.view_protocol
    crop_count = protocol.count_crops(frame_size)

    def decode_clips(indices: np.ndarray, crop_count: int, squeeze: bool = False) -> Clips:
        frames = indices, encoded_frames
        return decode_square_clips(frames, spec.short_side, canvas_side, crop_count, squeeze)

    clips = decode_clips(clip_indices, crop_count, protocol.squeeze)
    outer_clips = sorted({0, model.clip_count - 1})
    if crop_count % 2 and not protocol.squeeze:
        center_clips = clips["frames"][crop_count // 2 :: crop_count][outer_clips]
    else:
        center_clips = decode_clips(clip_indices[outer_clips], 1)["frames"]
    example = {**clips, "center": center_clips}
    if not view_count:
        return example
    if np.array_equal(clip_indices[outer_clips], view_indices):
        return {**example, "views": center_clips}
    return {**example, "views": decode_clips(view_indices, 1)["frames"]}


def classify_batch(model: Model, params: Params, state: ModelState, batch: ClipBatch) -> Array:
    """Returns class probabilities of shape [B, K], from the views that `Model.predict` uses.

    Args:
        model: Provides the network and the view protocol.
        params: The parameters to use instead of the model's.
        state: The non-trainable state to use instead of the model's.
        batch: Stacked results of `read_example`, for videos with equal crop counts.
    """
    outputs = compute_video_outputs(model.network, model.view_protocol, params, state, batch)
    return outputs["probabilities"]


def record_center_moments(
    model: Model,
    params: Params,
    state: ModelState,
    example: ClipBatch,
    transform: NormalizationHook | None = None,
) -> tuple[list[Array], Array]:
    """Measures one video as the source statistics measure each training video.

    Args:
        model: Provides the network.
        params: The network's parameters.
        state: The network's non-trainable state.
        example: The "center" clips and the "size" of a result of `read_example`.
        transform: Applied to each normalization layer's output, after it has been measured.

    Returns:
        Each normalization layer's mean and variance, of shape [2, C], in execution order, and the
        logits of each clip, of shape [clips, K].
    """
    moments: list[Array] = []

    def record_moments(name: str, output: Array) -> Array:
        moments.append(compute_channel_moments(output))
        return transform(name, output) if transform else output

    with hook_normalization_layers(record_moments):
        batch = {"frames": example["center"][None], "size": example["size"][None]}
        outputs = apply_to_center_crops(model.network, params, state, batch)
    return moments, outputs["classes"][0]


def crop_adaptation_views(
    spec: InputSpec, batch: ClipBatch, key: Array, use_random_crop: bool
) -> Array:
    """Crops a batch's views to the network's input, of shape [B, V, T, size, size, 3].

    Args:
        spec: The model's input spec.
        batch: uint8 "views" of shape [B, V, T, H, W, 3], and "size" of shape [B, 2].
        key: A PRNG key.
        use_random_crop: If True, each view gets its own random crop instead of the center crop.
    """
    if not use_random_crop:
        return crop_clip_centers(spec, {"frames": batch["views"], "size": batch["size"]})
    keys = jax.random.split(key, len(batch["size"]))
    views, _ = augment.augment_batch(keys, batch["views"], batch["size"], spec.size, CROP_STRENGTHS)
    return views


def is_blank_example(example: HostBatch, spec: InputSpec) -> bool:
    """Returns whether the network's input is constant, so that no shift can be detected.

    For a model of frame differences, every static video is blank.

    Args:
        example: A result of `read_example`.
        spec: The model's input spec.
    """
    height, width = example["size"]
    frames = example["frames"][:, :, :height:2, :width:2]
    reference = frames[:, :1] if spec.modality == "diff" else frames[:, :, :1, :1]
    return bool(np.abs(frames.astype(np.int16) - reference).max() <= _MAX_BLANK_PIXEL_DIFFERENCE)
