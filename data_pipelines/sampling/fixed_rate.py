"""Resamples a stream of frames at a fixed rate."""

import contextlib
import functools
import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator

import numpy as np
from PIL import Image

from data_pipelines.decoding.base import Frame, Size
from data_pipelines.decoding.jpeg import resize_to_rgb

_TOLERANCE_SECONDS = 0.002  # Containers round timestamps to a millisecond.


def count_samples_per_frame(
    frames: Iterable[Frame], interval: float
) -> Iterator[tuple[Frame, int]]:
    """Yields each frame with the number of sample times at which it is displayed.

    A sampled frame caches its `render` result.

    Args:
        frames: At least one frame, in display order.
        interval: The sample times are 0, `interval`, ... seconds after the first frame.
    """
    frame_iterator = iter(frames)
    total_count = 0
    current = first_frame = next(frame_iterator)
    for next_frame in itertools.chain(frame_iterator, [None]):
        if next_frame:
            end_time = next_frame.time - _TOLERANCE_SECONDS
        else:
            end_time = _compute_last_sample_time(current.time, current.time + current.duration)
        sample_count = max(math.ceil((end_time - first_frame.time) / interval) - total_count, 0)
        if sample_count:
            current = current._replace(render=functools.cache(current.render))
        yield current, sample_count
        current = next_frame or current
        total_count += sample_count


def _compute_last_sample_time(time: float, end_time: float) -> float:
    """Returns the exclusive bound of the sample times, given the last frame's start and end."""
    return max(time + _TOLERANCE_SECONDS, end_time - _TOLERANCE_SECONDS)


def find_sampled_indices(
    intervals: Iterable[float], times: np.ndarray, end_time: float
) -> np.ndarray:
    """Returns the indices, of shape [K], of the frames that `count_samples_per_frame` samples.

    Args:
        intervals: Sampling intervals in seconds. A frame counts if any of them samples it.
        times: The frame times in seconds, of shape [N].
        end_time: When the last frame ends, in seconds.
    """
    last_sample_time = _compute_last_sample_time(times[-1], end_time)
    end_times = np.append(times[1:] - _TOLERANCE_SECONDS, last_sample_time) - times[0]
    counts = [np.diff(np.ceil(end_times / interval).clip(0), prepend=0) for interval in intervals]
    return np.flatnonzero(np.any(counts, axis=0))


def resample_frames(frames: Iterable[Frame], interval: float) -> Iterator[Frame]:
    """Yields the frame displayed at each sample time. A repeated frame is rendered only once.

    Args:
        frames: At least one frame, in display order.
        interval: The time between samples, in seconds.
    """
    for frame, sample_count in count_samples_per_frame(frames, interval):
        yield from itertools.repeat(frame, sample_count)


def iter_frames_per_second(frames: Generator[Frame], size: Size) -> Generator[np.ndarray]:
    """Yields the frame displayed at 0 s, 1 s and so on, as uint8 RGB of shape [H, W, 3].

    Args:
        frames: At least one frame, in display order. The generator is closed at the end.
        size: The output's height and width. The aspect ratio is not preserved.
    """
    with contextlib.closing(frames):
        for frame in resample_frames(frames, 1.0):
            yield resize_to_rgb(Image.fromarray(frame.render()), size)


def iter_clips_per_second(
    frames: Iterable[Frame], frame_count: int, interval: float
) -> Iterator[list[Frame]]:
    """Yields a clip starting at each second. Clips that would overrun the end start earlier.

    Args:
        frames: At least one frame, in display order.
        frame_count: The number of frames per clip.
        interval: The time between consecutive frames of a clip, in seconds.
    """
    recent_frames: deque[Frame] = deque(maxlen=frame_count)
    clip_count = 0
    sample_count = 0
    for sample_count, frame in enumerate(resample_frames(frames, interval), start=1):
        recent_frames.append(frame)
        start_time = (sample_count - frame_count) * interval
        while start_time >= clip_count - interval / 2 and sample_count >= frame_count:
            yield list(recent_frames)
            clip_count += 1
    last_clip = [
        recent_frames[index * len(recent_frames) // frame_count] for index in range(frame_count)
    ]
    total_clip_count = math.floor((sample_count - 1) * interval + _TOLERANCE_SECONDS) + 1
    yield from itertools.repeat(last_clip, total_clip_count - clip_count)


def resize_and_center_crop(image: np.ndarray, short_side: int, crop_side: int) -> np.ndarray:
    """Resizes an image bicubically and crops its central square, in one resampling step.

    Args:
        image: A uint8 image of shape [H, W, 3].
        short_side: The length of the shorter side after resizing, in pixels.
        crop_side: The side of the square, in pixels.

    Returns:
        A uint8 image of shape [crop_side, crop_side, 3].
    """
    height, width, _ = image.shape
    if min(height, width) == short_side:
        top, left = (height - crop_side) // 2, (width - crop_side) // 2
        return image[top : top + crop_side, left : left + crop_side].copy()
    radius = min(height, width) * crop_side / short_side / 2
    box = width / 2 - radius, height / 2 - radius, width / 2 + radius, height / 2 + radius
    crop = Image.fromarray(image).resize((crop_side, crop_side), Image.Resampling.BICUBIC, box)
    return np.asarray(crop)
