"""A model's outputs on a sample of a run's videos that is small enough to take seconds."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from data_pipelines.common.types import Arrays
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.datasets.video_source import VideoSource
from vidjax.distributed import devices
from vidjax.inference import Model
from vidjax.inference.batching import group_indices, map_examples
from vidjax.inference.predictions import get_top_labels
from vidjax.inference.video_forward import (
    compute_video_outputs,
    count_stored_crops,
    get_input_spec,
    load_views,
)
from vidjax.inference.view_protocol import ViewProtocol
from vidjax.reporting.images import THUMBNAIL_SIDE
from vidjax.runtime import backend
from vidjax.runtime.flops import count_flops

MAX_SAMPLE_SIZE = 300
PREDICTIONS_PER_EXAMPLE = 3
_MIN_SAMPLE_SIZE = 12
_MIN_MULTI_VIEW_SAMPLE_SIZE = 100
_THUMBNAIL_FRAME_COUNT = 8
_THUMBNAIL_RADIUS_SECONDS = 0.8


@dataclass(frozen=True, eq=False)
class SampleVideo:
    """A model's outputs for one video.

    Attributes:
        id: The video's ID.
        labels: The video's true classes. Empty if they are unknown.
        is_held_out: Whether the video belongs to the evaluation split.
        embedding: An array of shape [D].
        predictions: A classifier's top classes, each as `{"label", "score"}`.
        is_misclassified: Whether the top class is known to be incorrect.
        source_and_index: The source of the video's frames and its index there, if it has frames.
    """

    id: str
    labels: tuple[str, ...]
    is_held_out: bool
    embedding: np.ndarray
    predictions: Sequence[dict[str, Any]] = ()
    is_misclassified: bool = False
    source_and_index: tuple[VideoSource, int] | None = None

    @functools.cached_property
    def thumbnail_clip(self) -> np.ndarray | None:
        """uint8 center crops from the video's middle, of shape [T, H, W, 3], if it has frames."""
        if self.source_and_index is None:
            return None
        source, index = self.source_and_index
        video = source[index]
        middle_frame_index = (video.frame_count - 1) / 2
        radius = min(video.fps * _THUMBNAIL_RADIUS_SECONDS, middle_frame_index)
        frame_positions = middle_frame_index + np.linspace(-radius, radius, _THUMBNAIL_FRAME_COUNT)
        thumbnail_source = source.replace_videos([video])
        thumbnail_source.short_side = THUMBNAIL_SIDE
        return thumbnail_source.clips(0, frame_positions.round().astype(int)[None])["frames"][0]


@dataclass(frozen=True)
class SamplePredictions:
    """A model's outputs on a sample of videos.

    Attributes:
        examples: The outputs per video.
        note: A caveat about how the predictions were evaluated, which the report displays.
        is_copy_detection: Whether the model retrieves duplicates rather than videos of one class.
    """

    examples: Sequence[SampleVideo]
    note: str = ""
    is_copy_detection: bool = False

    @property
    def held_out_examples(self) -> list[SampleVideo]:
        """The examples from the evaluation split."""
        return [example for example in self.examples if example.is_held_out]


def sample_split_indices(dataset: Dataset, sample_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Draws a deterministic sample, about half from each split.

    Args:
        dataset: The dataset to sample.
        sample_size: The maximum total number of indices.

    Returns:
        Sorted indices into `dataset.eval` and into `dataset.train`, each of shape [N].
    """
    rng = np.random.default_rng(0)
    eval_size = len(dataset.eval)
    train_size = len(dataset.train)
    eval_count = min(eval_size, max(sample_size // 2, sample_size - train_size))
    train_count = min(train_size, sample_size - eval_count)
    eval_indices = np.sort(rng.choice(eval_size, eval_count, replace=False))
    train_indices = np.sort(rng.choice(train_size, train_count, replace=False))
    return eval_indices, train_indices


def predict_video_sample(
    model: Model, protocol: ViewProtocol, dataset: Dataset
) -> SamplePredictions:
    """Runs a video model on as many videos as the backend's FLOP budget for reports allows.

    Uses only one clip per video if too few videos would fit otherwise.

    Args:
        model: A video classifier or encoder.
        protocol: The views of the run's scores.
        dataset: The run's dataset.
    """
    assert isinstance(dataset.train, VideoSource)
    network = model.network
    spec = get_input_spec(network)
    classes = model.spec.classes
    eval_source: Any = dataset.eval
    protocol = protocol if classes else protocol.with_single_center_crop()
    first_views = load_views(spec, protocol, dataset.train, 0)
    flops_per_video = count_flops(
        functools.partial(compute_video_outputs, network, protocol),
        model.params,
        model.state,
        {name: np.expand_dims(np.asarray(x), 0) for name, x in first_views.items()},
    )
    max_video_count = backend.get_backend().report_flop_budget / max(flops_per_video, 1.0)
    required_count = min(_MIN_MULTI_VIEW_SAMPLE_SIZE, len(dataset.train) + len(eval_source))
    note = ""
    if max_video_count < required_count and protocol.clip_count > 1:
        max_video_count *= protocol.clip_count
        protocol = replace(protocol, clip_count=1)
        note = "To save time, each was classified from its middle clip only, unlike in the metrics."

    sample_size = int(np.clip(max_video_count, _MIN_SAMPLE_SIZE, MAX_SAMPLE_SIZE))
    eval_indices, train_indices = sample_split_indices(dataset, sample_size)
    videos = [eval_source[index] for index in eval_indices]
    videos += [dataset.train[index] for index in train_indices]
    source = dataset.train.replace_videos(videos)
    video_outputs = _compute_source_outputs(model, protocol, source)
    examples = []
    for index, (video, outputs) in enumerate(zip(videos, video_outputs, strict=True)):
        predictions = []
        if classes:
            predictions = get_top_labels(outputs["probabilities"], classes, PREDICTIONS_PER_EXAMPLE)
        is_evaluable = bool(predictions and video.labels)
        example = SampleVideo(
            id=video.id,
            labels=video.labels,
            is_held_out=index < len(eval_indices),
            embedding=outputs["embedding"],
            predictions=predictions,
            is_misclassified=is_evaluable and predictions[0]["label"] not in video.labels,
            source_and_index=(source, index),
        )
        examples.append(example)
    return SamplePredictions(examples, note)


def _compute_source_outputs(
    model: Model, protocol: ViewProtocol, source: VideoSource
) -> list[Arrays]:
    """Returns the result of `compute_video_outputs` for each video of `source`, in order."""
    spec = get_input_spec(model.network)
    compute_outputs = backend.jit(
        functools.partial(compute_video_outputs, model.network, protocol),
        out_shardings=devices.get_replicated_sharding(),
    )
    outputs_by_index: dict[int, Arrays] = {}
    count_crops = functools.partial(count_stored_crops, protocol, source)
    for indices in group_indices(range(len(source)), count_crops).values():
        outputs = compute_example_outputs(
            functools.partial(compute_outputs, model.params, model.state),
            source,
            lambda source, index, _: load_views(spec, protocol, source, index),
            indices,
            devices.get_mesh().size,
        )
        outputs_by_index.update(zip(indices, outputs, strict=True))
    return [outputs_by_index[index] for index in range(len(source))]


def compute_example_outputs(*arguments: Any) -> list[Arrays]:
    """Runs `map_examples`, and splits its batches into one dictionary of outputs per example.

    Args:
        *arguments: The arguments of `map_examples`, whose function must return a dictionary.
    """
    return [
        dict(zip(batch, row, strict=True))
        for batch in map_examples(*arguments)
        for row in zip(*batch.values(), strict=True)
    ]
