"""Runs several adapters over one stream of stored videos, and summarizes their accuracy."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import make_progress_bar
from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.inference_inputs import (
    VideoInput,
    decode_square_clips,
    make_stored_input,
    report_skipped_videos,
)
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.metadata import SkippedVideo, Video
from vidjax.adaptation.adapter import Adapter
from vidjax.adaptation.config import get_method_name, get_view_count
from vidjax.adaptation.output_directory import UNADAPTED, StreamResults, VideoResult
from vidjax.adaptation.stream import iter_readable_batches, make_corrupted_input, make_stream
from vidjax.adaptation.views import read_example
from vidjax.inference.video_forward import get_input_spec, select_evenly_spaced_clips


def run_stream(
    adapters: Sequence[Adapter], source: VideoSource, corruption: str, has_labels: bool
) -> list[VideoResult]:
    """Runs every adapter over one stream. Each video is read and corrupted only once.

    Args:
        adapters: Adapters that differ only in their method.
        source: The videos to stream.
        corruption: A corruption's name, "none" or "random".
        has_labels: Whether the labels of `source` are classes of the model.

    Returns:
        One result per readable video, in stream order.
    """
    model = adapters[0].model
    first_position = adapters[0].video_count
    config = max((adapter.config for adapter in adapters), key=get_view_count)
    stream = make_stream(source.videos, corruption, config)
    inputs = [make_stored_input(source, index) for index in range(len(source))]
    canvas_side = get_input_spec(model.network).short_side
    if corruption == "none":
        canvas_side = max(canvas_side, *(video.short_side for video in inputs))

    def read_item(position: int) -> HostBatch:
        item = stream[position]
        video = inputs[item.video_index]
        if corruption != "none":
            epoch = position // len(source)
            video = _corrupt_input(adapters[0], video, item.corruption, epoch=epoch)
        try:
            return read_example(
                model,
                config,
                video,
                stream_position=first_position + position,
                canvas_side=canvas_side,
            )
        except (InputError, OSError, ValueError) as error:  # A stored frame is corrupt.
            return SkippedVideo(video.id, str(error))

    results = []
    skipped_videos: list[SkippedVideo] = []
    classes = model.spec.classes
    title = "Adapting" if corruption == "none" else f"Adapting to {corruption}"
    with make_progress_bar(title, len(stream), "video") as progress_bar:
        for positions, examples in iter_readable_batches(
            read_item, len(stream), config.batch_size, skipped_videos=skipped_videos
        ):
            source_predictions = adapters[0].predict_unadapted(examples)
            predictions = {
                get_method_name(adapter.config): adapter.adapt_batch(examples, source_predictions)
                for adapter in adapters
            }
            for row, item in enumerate(stream[position] for position in positions):
                probabilities = {
                    method: batch[row].probabilities for method, batch in predictions.items()
                }
                probabilities[UNADAPTED] = source_predictions[row].probabilities
                top_predictions = {
                    method: (classes[int(x.argmax())], round(float(x.max()), 6))
                    for method, x in probabilities.items()
                }
                video = source[item.video_index]
                result = VideoResult(
                    video_id=video.id,
                    corruption=item.corruption,
                    labels=video.labels if has_labels else (),
                    predictions=top_predictions,
                    is_adapted=next(iter(predictions.values()))[row].is_adapted,
                )
                results.append(result)
            progress_bar.update(len(positions))
    report_skipped_videos(skipped_videos, len(results))
    return results


def read_corrupted_clip(adapter: Adapter, source: VideoSource, result: VideoResult) -> np.ndarray:
    """Reads a video's middle clip, corrupted as in the stream's first epoch.

    Args:
        adapter: Provides the input spec, the seed and the severity.
        source: The videos that were streamed.
        result: Identifies the video and its corruption.

    Returns:
        A uint8 array of shape [T, H, W, 3].
    """
    spec = get_input_spec(adapter.model.network)
    index = next(i for i, video in enumerate(source.videos) if video.id == result.video_id)
    video = _corrupt_input(adapter, make_stored_input(source, index), result.corruption, epoch=0)
    selected_frames = video.read_frames(functools.partial(select_evenly_spaced_clips, spec, 1))
    clips = decode_square_clips(selected_frames, spec.short_side, spec.short_side)
    height, width = clips["size"]
    return clips["frames"][0, :, :height, :width]


def _corrupt_input(adapter: Adapter, video: VideoInput, corruption: str, epoch: int) -> VideoInput:
    assert isinstance(video.source, Video)
    return make_corrupted_input(
        video,
        corruption,
        severity=adapter.config.stream.severity,
        seed=[adapter.config.seed, int(video.source.digest, 16), epoch],
        short_side=get_input_spec(adapter.model.network).short_side,
    )


def summarize_streams(streams: StreamResults, methods: Sequence[str]) -> dict[str, Any]:
    """Returns the contents of results.json: the metrics, averaged over the streams.

    With several streams, "per_corruption" also lists the metrics of each.

    Args:
        streams: The results by corruption.
        methods: The methods' names. The first one's accuracy is reported as "top_1".
    """
    metric_names = {methods[0]: "top_1"}
    metric_names |= {method: f"top_1_{method}" for method in (UNADAPTED, *methods[1:])}
    rows = []
    for results in streams.values():
        labeled_results = [result for result in results if result.labels]
        accuracies = {
            name: float(np.mean([result.is_correct(method) for result in labeled_results]))
            for method, name in metric_names.items()
            if labeled_results
        }
        adapted_fraction = float(np.mean([result.is_adapted for result in results]))
        rows.append(accuracies | {"adapted_share": adapted_fraction})
    summary: dict[str, Any] = {
        name: float(np.mean([row[name] for row in rows])) for name in rows[0]
    }
    summary |= {
        "method": methods[0],
        "videos": len(results),
        "labelled_videos": len(labeled_results),
    }
    if len(rows) > 1:
        summary["per_corruption"] = [
            {"corruption": name, **row} for name, row in zip(streams, rows, strict=True)
        ]
    return summary
