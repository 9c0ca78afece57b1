"""Splits a stream of frames into time windows, buffering little more than one window."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from data_pipelines.decoding.timestamps import MIN_OVERLAP_SECONDS
from data_pipelines.video_reader import FrameChunk

_EPSILON_SECONDS = 1e-5


class Window(NamedTuple):
    """The frames in a time range of a video.

    Attributes:
        start: The start time, in seconds from the video's first frame.
        end: The end time, in seconds.
        jpegs: The encoded frames.
        times: The frame times in seconds, of shape [len(jpegs)]. None is before `start`.
    """

    start: float
    end: float
    jpegs: list[bytes]
    times: np.ndarray


def iter_windows(chunks: Iterable[FrameChunk], seconds: float, stride: float) -> Iterator[Window]:
    """Yields sliding windows. If frames remain after them, a last window ends with the video.

    A window contains the frames that are displayed during it, including one that started earlier,
    as in a paused screen recording.

    Args:
        chunks: All frames of a video, in order.
        seconds: The duration of a window.
        stride: The time between the starts of consecutive windows, in seconds.
    """
    jpegs: list[bytes] = []
    times = np.empty(0)
    window_count = 0
    first_time = None

    def make_window(start: float, end: float) -> Window:
        start_index, stop_index = np.searchsorted(
            times, (start - _EPSILON_SECONDS, end - _EPSILON_SECONDS)
        )
        if start_index == stop_index or times[start_index] - start > MIN_OVERLAP_SECONDS:
            start_index -= 1
        window_times = np.maximum(times[start_index:stop_index], start)
        return Window(round(start, 3), round(end, 3), jpegs[start_index:stop_index], window_times)

    for chunk in chunks:
        first_time = chunk.times[0] if first_time is None else first_time
        jpegs = jpegs + chunk.jpegs
        times = np.concatenate([times, chunk.times - first_time])
        end_time = float(chunk.end_time - first_time)
        last_start = max(times[-1], end_time - MIN_OVERLAP_SECONDS)
        while last_start >= (end := window_count * stride + seconds) - _EPSILON_SECONDS:
            yield make_window(window_count * stride, end)
            window_count += 1
        earliest_start = min(window_count * stride, times[-1] - seconds)
        stale_count = max(np.searchsorted(times, earliest_start) - 2, 0)
        jpegs, times = jpegs[stale_count:], times[stale_count:]

    if window_count * stride <= last_start + _EPSILON_SECONDS:
        yield make_window(min(max(end_time - seconds, 0.0), window_count * stride), end_time)
