"""Localizes a match in time: the best straight segment through a frame similarity matrix."""

import numpy as np

from data_pipelines.common.arithmetic import ceil_divide
from vidjax.visil.index.store import IndexItem

Span = tuple[float, float]

_SPEEDS = np.array([1, 0.8, 1.25, 2 / 3, 1.5, 0.5, 2, -1])
"""Seconds of the video per second of the query. The first one wins a tie."""
_SPEED_CHANGE_WEIGHT = 0.85
_SEED_COUNT = 48
_BACKGROUND_SAMPLE_SIDE = 256
_BACKGROUND_QUANTILE = 0.1
_THRESHOLD_FRACTION = 0.3  # The threshold's position between background and peak similarity.
_ROUNDING_SECONDS = 0.01


def find_matching_frames(matrix: np.ndarray) -> tuple[Span, Span]:
    """Finds the straight segment with the largest total similarity above a threshold.

    Args:
        matrix: Frame similarities of shape [Tq, Tt].

    Returns:
        The segment's first and last row, and its lowest and highest column, all inclusive.
    """
    height, width = matrix.shape
    row_maxima = matrix.max(1)
    peak = row_maxima.max()
    row_stride = ceil_divide(height, _BACKGROUND_SAMPLE_SIDE)
    column_stride = ceil_divide(width, _BACKGROUND_SAMPLE_SIDE)
    background = np.quantile(matrix[::row_stride, ::column_stride], _BACKGROUND_QUANTILE)
    # A static scene matches in every cell, so its quantile overestimates the background.
    background = np.clip(background, 0, peak / 2)
    threshold = background + _THRESHOLD_FRACTION * (peak - background)

    # Each line passes through a seed cell at one of the speeds.
    seed_rows = np.argsort(-row_maxima, kind="stable")[:_SEED_COUNT]
    seed_columns = matrix[seed_rows].argmax(1)
    rows = np.arange(height)
    line_columns = _SPEEDS[:, None, None] * (rows - seed_rows[:, None]) + seed_columns[:, None]
    line_columns = line_columns.reshape(-1, height)
    columns = np.floor(line_columns + 0.5).astype(int)
    gains = matrix[rows, columns.clip(0, width - 1)] - threshold
    gains = np.where((columns >= 0) & (columns < width), gains, -1)
    prefix_sums = np.pad(gains, ((0, 0), (1, 0))).cumsum(1, dtype=float)
    # In a nearly static scene, every speed fits about equally. Most copies keep their speed.
    priors = np.where(_SPEEDS == 1, 1, _SPEED_CHANGE_WEIGHT).repeat(len(seed_rows))[:, None]
    segment_scores = ((prefix_sums - np.minimum.accumulate(prefix_sums, 1)) * priors).round(5)
    line_index, end = np.unravel_index(segment_scores.argmax(), segment_scores.shape)
    end = max(end, 1)
    start = end - 1 - prefix_sums[line_index, :end][::-1].argmin()
    min_column, max_column = sorted(
        line_columns[line_index, [start, end - 1]].clip(0, width - 1).tolist()
    )
    return (int(start), int(end - 1)), (min_column, max_column)


def convert_frames_to_seconds(frame_span: Span, item: IndexItem) -> list[float]:
    """Returns the start and end of a frame range, in seconds of the video's file.

    A frame covers half a second on either side, and the last frame covers the rest of the video.

    Args:
        frame_span: The first and last frame index, at one frame per second.
        item: The video.
    """
    first_frame, last_frame = frame_span
    start = max(first_frame - 0.5, 0.0)
    end = item.duration_seconds
    if last_frame < item.frame_count - 1:
        end = min(last_frame + 0.5, end)
    return [round(item.start_seconds + seconds, 2) for seconds in (start, end)]


def get_boundary_frame_times(span: Span, item: IndexItem) -> Span:
    """Returns the times of a span's first and last frame, in seconds of the video's file.

    Args:
        span: The result of `convert_frames_to_seconds`.
        item: The video.
    """
    start, end = (seconds - item.start_seconds for seconds in span)
    first = start + 0.5 if start > _ROUNDING_SECONDS else 0.0
    last = item.frame_count - 1 if end > item.duration_seconds - _ROUNDING_SECONDS else end - 0.5
    return item.start_seconds + min(first, last), item.start_seconds + last
