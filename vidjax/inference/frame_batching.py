"""Runs a network on frames from many videos in full batches, while later videos are decoded."""

import collections
import contextlib
import functools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence

import jax
import numpy as np

from data_pipelines.common.concurrency import prefetch_streams
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.loader import batch_examples
from vidjax import distributed
from vidjax.inference.batching import map_batches
from vidjax.numerics.types import PyTree
from vidjax.runtime import backend

_PREFETCH_FRAME_COUNT = 128
_MIN_PREFETCH_EXAMPLE_COUNT = 2


def iter_frame_features[Video](
    function: Callable[[PyTree], PyTree],
    videos: Sequence[Video],
    read_examples: Callable[[Video], Iterable[PyTree]],
    frames_per_example: int = 1,
) -> Iterator[tuple[Video, np.ndarray | UnreadableVideoError]]:
    """Applies `function` to every example of every video, in batches that span videos.

    The number of decoded examples in memory is bounded, independently of the videos' lengths.

    Args:
        function: Maps a batch of examples to an array of shape [B, ...].
        videos: The videos, in any form that `read_examples` accepts.
        read_examples: Yields a video's examples: frames, clips, or pytrees of arrays.
        frames_per_example: The number of frames in one example, which determines the batch size.

    Returns:
        An iterator over each video, in order, with either its outputs of shape
        [example_count, ...] or the error that made it unreadable.
    """

    def read_groups(video: Video) -> Iterator[list[PyTree]]:
        for example in read_examples(video):
            yield [example]

    return iter_group_features(
        function, videos, read_groups, operator.itemgetter(0), frames_per_example
    )


def iter_group_features[Video](
    function: Callable[[PyTree], PyTree],
    videos: Sequence[Video],
    read_groups: Callable[[Video], Iterable[Sequence[PyTree]]],
    reduce_group: Callable[[list[PyTree]], np.ndarray],
    frames_per_example: int,
) -> Iterator[tuple[Video, np.ndarray | UnreadableVideoError]]:
    """Works as `iter_frame_features` does, and reduces each group of examples to one output.

    Args:
        function: Maps a batch of examples to a pytree of arrays of shape [B, ...].
        videos: The videos, in any form that `read_groups` accepts.
        read_groups: Yields a video's nonempty groups of examples, such as the crops of a window.
        reduce_group: Maps the outputs of a group's examples to an array.
        frames_per_example: The number of frames in one example, which determines the batch size.

    Returns:
        An iterator over each video, in order, with either its outputs of shape [group_count, ...]
        or the error that made it unreadable.
    """
    iter_outputs = functools.partial(
        _iter_video_outputs, function, read_groups, reduce_group, frames_per_example
    )
    return zip(videos, distributed.map_across_processes(iter_outputs, videos), strict=True)


def get_inference_batch_size(frames_per_example: int) -> int:
    """Returns the number of examples per inference batch, over all local devices.

    Args:
        frames_per_example: The number of frames in one example.
    """
    current_backend = backend.get_backend()
    examples_per_device = max(
        current_backend.inference_frames_per_device // frames_per_example,
        current_backend.min_inference_examples_per_device,
    )
    return jax.local_device_count() * examples_per_device


def _iter_video_outputs[Video](
    function: Callable[[PyTree], PyTree],
    read_groups: Callable[[Video], Iterable[Sequence[PyTree]]],
    reduce_group: Callable[[list[PyTree]], np.ndarray],
    frames_per_example: int,
    videos: Sequence[Video],
) -> Iterator[np.ndarray | UnreadableVideoError]:
    # The group count and error of each video that has been read but not yet yielded.
    pending_videos: collections.deque[tuple[int, UnreadableVideoError | None]] = collections.deque()
    pending_group_sizes: collections.deque[int] = collections.deque()
    example_outputs: collections.deque[PyTree] = collections.deque()
    group_outputs: collections.deque[np.ndarray] = collections.deque()

    def iter_examples() -> Generator[PyTree]:
        prefetch_count = max(
            _PREFETCH_FRAME_COUNT // frames_per_example, _MIN_PREFETCH_EXAMPLE_COUNT
        )
        with contextlib.closing(prefetch_streams(read_groups, videos, prefetch_count)) as streams:
            for stream in streams:
                group_count = 0
                read_error = None
                try:
                    for group in stream:
                        group_count += 1
                        pending_group_sizes.append(len(group))
                        yield from group
                except UnreadableVideoError as error:
                    # Copy the error, since its traceback would keep decoded frames in memory.
                    read_error = UnreadableVideoError(str(error))
                pending_videos.append((group_count, read_error))

    def pop_completed_videos() -> Iterator[np.ndarray | UnreadableVideoError]:
        while pending_group_sizes and pending_group_sizes[0] <= len(example_outputs):
            group = [example_outputs.popleft() for _ in range(pending_group_sizes.popleft())]
            group_outputs.append(reduce_group(group))
        while pending_videos and pending_videos[0][0] <= len(group_outputs):
            group_count, read_error = pending_videos.popleft()
            outputs = np.array([group_outputs.popleft() for _ in range(group_count)])
            yield read_error or outputs

    batches = batch_examples(iter_examples(), get_inference_batch_size(frames_per_example))
    for batch_outputs in map_batches(function, batches):
        leaves, structure = jax.tree.flatten(batch_outputs)
        example_outputs.extend(
            jax.tree.unflatten(structure, row) for row in zip(*leaves, strict=True)
        )
        yield from pop_completed_videos()
    yield from pop_completed_videos()
