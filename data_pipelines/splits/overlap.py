"""Finds videos that share frames: identical files, and overlapping time ranges of one file."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from data_pipelines.metadata import Video
from data_pipelines.splits.components import join_partitions, partition_by_key

_OVERLAP_TOLERANCE_SECONDS = 1e-3


def find_overlap_components(videos: Sequence[Video]) -> np.ndarray:
    """Returns the connected components, of shape [N], of the videos that share frames.

    Args:
        videos: The N videos.
    """
    intervals = [video.source_interval for video in videos]
    first_indices = np.arange(len(videos))
    first_index, current_digest, max_end = 0, None, -math.inf
    for index in sorted(range(len(videos)), key=intervals.__getitem__):
        digest, start, end = intervals[index]
        if digest != current_digest or start >= max_end - _OVERLAP_TOLERANCE_SECONDS:
            first_index, current_digest, max_end = index, digest, end
        first_indices[index], max_end = first_index, max(max_end, end)
    return join_partitions(first_indices, partition_by_key(video.digest for video in videos))


def compute_overlap_mask(
    videos: Sequence[Video], intervals: Iterable[tuple[int, float, float]]
) -> list[bool]:
    """Returns whether each video overlaps any of `intervals` in the same source file.

    Args:
        videos: The videos to test.
        intervals: Values of `Video.source_interval`.
    """
    starts = defaultdict[int, list[float]](list)
    cumulative_max_ends = defaultdict[int, list[float]](list)
    for digest, start, end in sorted(intervals):
        starts[digest].append(start)
        cumulative_max_ends[digest].append(max([end, *cumulative_max_ends[digest][-1:]]))

    def has_overlap(digest: int, start: float, end: float) -> bool:
        earlier_count = bisect.bisect_left(starts.get(digest, ()), end - _OVERLAP_TOLERANCE_SECONDS)
        return (
            earlier_count > 0
            and start < cumulative_max_ends[digest][earlier_count - 1] - _OVERLAP_TOLERANCE_SECONDS
        )

    return [has_overlap(*video.source_interval) for video in videos]
