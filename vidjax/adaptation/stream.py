"""Test streams of stored videos: their order, their corruptions and their batches."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from natsort import natsorted

from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.inference_inputs import FrameSelector, SelectedFrames, VideoInput
from data_pipelines.decoding.jpeg import encode_scaled_jpeg
from data_pipelines.loader import prefetch_map
from data_pipelines.metadata import SkippedVideo, Video
from data_pipelines.sampling.clips import select_displayed_frames
from vidjax.adaptation.corruptions import CORRUPTION_STRENGTHS, FrameSequence, corrupt_frames
from vidjax.configuration import Config

CORRUPTION_SHORT_SIDE = 256
"""Frames are corrupted at their native size, up to this short side, and resized afterward."""


class StreamItem(NamedTuple):
    """One position of a stream.

    Attributes:
        video_index: The index of the video.
        corruption: The corruption to apply, or "none".
    """

    video_index: int
    corruption: str


def make_stream(videos: Sequence[Video], corruption: str, config: Config) -> list[StreamItem]:
    """Returns the items of a stream. A stream longer than `videos` has several epochs.

    Args:
        videos: The videos to order.
        corruption: A corruption's name, "none", or "random" to draw one per position.
        config: An adaptation config. Uses `seed` and `stream`.
    """
    stream_config = config.stream
    rng = np.random.default_rng(config.seed)
    stream_length = stream_config.videos or len(videos)
    video_indices: list[int] = []
    while len(video_indices) < stream_length:
        epoch_indices = natsorted(range(len(videos)), key=lambda index: videos[index].id)
        if stream_config.order == "shuffled":
            rng.shuffle(epoch_indices)
        elif stream_config.order == "class":
            epoch_indices.sort(key=lambda index: videos[index].labels)
        video_indices += epoch_indices
    random_names = rng.choice(list(CORRUPTION_STRENGTHS), stream_length).tolist()
    names = random_names if corruption == "random" else [corruption] * stream_length
    switch_interval = stream_config.switch
    return [
        StreamItem(index, "none" if switch_interval and position // switch_interval % 2 else name)
        for position, (index, name) in enumerate(zip(video_indices, names, strict=False))
    ]


def make_corrupted_input(
    video: VideoInput, corruption: str, *, severity: int, seed: list[int], short_side: int
) -> VideoInput:
    """Returns `video` as it would be read if it had been stored with a corruption.

    Args:
        video: The input of a stored video.
        corruption: A corruption's name, or "none".
        severity: From 1 to 5.
        seed: Seeds the corruption's noise.
        short_side: The short side to which corrupted frames are resized, in pixels.
    """
    metadata = video.source
    assert isinstance(metadata, Video)

    def read_frames(select_frames: FrameSelector) -> SelectedFrames:
        frames = list(video.iter_frames())
        frame_indices = select_displayed_frames(
            select_frames, metadata.get_frame_times(), metadata.duration
        )
        unique_indices = np.unique(frame_indices).tolist()
        sequence = FrameSequence(
            lambda index: frames[index].render(), metadata.frame_count, metadata.fps
        )
        corrupted = corrupt_frames(
            sequence, unique_indices, corruption, severity=severity, seed=seed
        )
        encoded = (encode_scaled_jpeg(frame, short_side) for frame in corrupted)
        return frame_indices, dict(zip(unique_indices, encoded, strict=True))

    return video._replace(read_frames=read_frames, short_side=short_side)


def iter_readable_batches(
    read_example: Callable[[int], HostBatch],
    example_count: int,
    batch_size: int,
    skipped_videos: list[SkippedVideo],
) -> Iterator[tuple[list[int], list[HostBatch]]]:
    """Yields the indices and the examples of each batch, and prefetches the following ones.

    Args:
        read_example: Maps an index to an example, or to a `SkippedVideo`.
        example_count: The number of indices to read.
        batch_size: The number of examples per batch. The last batch may be smaller.
        skipped_videos: Each `SkippedVideo` is appended to this list, and not yielded.
    """
    indices: list[int] = []
    examples: list[HostBatch] = []
    with contextlib.closing(prefetch_map(read_example, range(example_count))) as prefetched:
        for index, example in enumerate(prefetched):
            if isinstance(example, SkippedVideo):
                skipped_videos.append(example)
            else:
                indices.append(index)
                examples.append(example)
            if indices and (len(indices) == batch_size or index == example_count - 1):
                yield indices, examples
                indices, examples = [], []
