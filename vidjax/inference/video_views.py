"""Runs a function on the clips of whole videos or of sliding windows, in fixed-shape batches."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from data_pipelines.common.logging import make_progress_bar
from data_pipelines.datasets.inference_inputs import (
    SelectedFrames,
    Videos,
    decode_square_clips,
    find_inputs,
    list_damaged_videos,
    report_skipped_videos,
    select_window_frames,
    skip_unreadable_video,
)
from data_pipelines.datasets.video_source import Clips
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.decoding.jpeg import read_image_size
from data_pipelines.metadata import SkippedVideo
from data_pipelines.sampling.sliding_window import iter_windows
from vidjax.inference.frame_batching import iter_group_features
from vidjax.inference.video_forward import select_evenly_spaced_clips
from vidjax.inference.view_aggregation import aggregate_views
from vidjax.inference.view_protocol import ViewProtocol
from vidjax.models import InputSpec
from vidjax.numerics.types import ClipBatch


class VideoOutputs(NamedTuple):
    """A model's outputs, with one row per video or window.

    Attributes:
        row_metadata: Each row's "video" id, and for a window its "start" and "end" in seconds.
        values: The outputs, of shape [row_count, ...].
        skipped: The unreadable videos, each with the reason.
        damaged: The videos that were only partly decoded, each with the reason.
    """

    row_metadata: list[dict[str, Any]]
    values: np.ndarray
    skipped: list[SkippedVideo]
    damaged: list[SkippedVideo]


@dataclass(frozen=True)
class VideoProcessor:
    """Decodes the views of videos, applies a device function to them, and aggregates its outputs.

    An example holds one crop of each clip, so that videos of any aspect ratio share a program.

    Attributes:
        function: Maps a batch of `Clips` to each view's output, of shape [B, clips, D], and its
            activity, of shape [B, clips, 2].
        spec: The format of the clips.
        protocol: The views of each video or window.
        is_multi_label: Whether the outputs are a multi-label classifier's probabilities.
        skip_explicit: Whether to skip an unreadable file that is listed explicitly. If False, it
            raises `InputError`.
    """

    function: Callable[[ClipBatch], tuple[jax.Array, jax.Array]]
    spec: InputSpec
    protocol: ViewProtocol
    is_multi_label: bool
    skip_explicit: bool

    def compute_outputs(
        self,
        videos: Videos,
        fps: float | None,
        window: float | None = None,
        stride: float | None = None,
    ) -> VideoOutputs:
        """Computes one output row per video, or per sliding window.

        Args:
            videos: Video files, directories, tables, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate, in frames per second, of inputs without timestamps.
            window: The window length in seconds, or None for one row per video.
            stride: The time between the starts of consecutive windows, in seconds. If None, equals
                `window`.
        """
        spec = self.spec
        clip_count = self.protocol.clip_count
        inputs, skipped_videos = find_inputs(videos, spec.short_side, fps)
        padded_short_side = max([spec.short_side, *(video.short_side for video in inputs)])
        select_frames = functools.partial(select_evenly_spaced_clips, spec, clip_count)
        # The time range of each row, per video. A whole video has one row, without a range.
        time_ranges: list[list[dict[str, float]]] = [[] if window else [{}] for _ in inputs]

        def iter_selected_frames(video_index: int) -> Iterator[SelectedFrames]:
            video = inputs[video_index]
            if window is None:
                yield video.read_frames(select_frames)
                return
            for segment in iter_windows(video.iter_chunks(), window, stride or window):
                time_ranges[video_index].append({"start": segment.start, "end": segment.end})
                yield select_window_frames(segment, select_frames)
                progress_bar.update()

        def iter_crop_groups(video_index: int) -> Iterator[list[Clips]]:
            return (
                self._decode_crops(frames, padded_short_side)
                for frames in iter_selected_frames(video_index)
            )

        row_metadata = []
        rows: list[np.ndarray] = []
        frames_per_example = clip_count * spec.sampled_frame_count
        progress_total, progress_unit = (None, "window") if window else (len(inputs), "video")
        with make_progress_bar("Reading", progress_total, progress_unit) as progress_bar:
            for video_index, outputs in iter_group_features(
                self.function,
                range(len(inputs)),
                iter_crop_groups,
                self._aggregate_crops,
                frames_per_example,
            ):
                video = inputs[video_index]
                if isinstance(outputs, UnreadableVideoError):
                    skipped_videos.append(skip_unreadable_video(video, outputs, self.skip_explicit))
                else:
                    row_metadata += [
                        {"video": video.id, **time_range} for time_range in time_ranges[video_index]
                    ]
                    rows.extend(outputs)
                progress_bar.update(1 if window is None else 0)
        report_skipped_videos(skipped_videos, len(row_metadata))
        return VideoOutputs(
            row_metadata, np.array(rows), skipped_videos, list_damaged_videos(inputs)
        )

    def _decode_crops(self, selected_frames: SelectedFrames, canvas_side: int) -> list[Clips]:
        """Decodes each frame once, and returns one example per crop position."""
        _, encoded_frames = selected_frames
        crop_count = self.protocol.count_crops(read_image_size(next(iter(encoded_frames.values()))))
        views = decode_square_clips(
            selected_frames, self.spec.short_side, canvas_side, crop_count, self.protocol.squeeze
        )
        return [
            {"frames": views["frames"][crop_index::crop_count], "size": views["size"]}
            for crop_index in range(crop_count)
        ]

    def _aggregate_crops(self, crop_outputs: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
        values, activity = (np.stack(arrays, 1) for arrays in zip(*crop_outputs, strict=True))
        return aggregate_views(self.protocol, values, activity, self.is_multi_label)
