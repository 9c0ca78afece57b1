"""Samples clips by time, so that videos of any frame rate yield comparable clips.

The samplers accept a video or its frame times, and return frame indices of shape [clips, frames].
No sampler loops a video, because the discontinuity would reveal a clip's playback speed.
"""

import bisect
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_pipelines.common.errors import make_unknown_name_error
from data_pipelines.decoding.base import FrameSelector
from data_pipelines.metadata import Video, find_held_frames

WHOLE_VIDEO_INTERVAL = 60.0
"""The frame interval, in seconds, from which an evenly spaced clip spans a video of any length."""

_TRANSFORM_NAMES = ("1x", "2x", "4x", "rev", "rev-2x", "shuffle", "palindrome")
_TRANSFORM_PATTERN = r"(?:(rev|shuffle|palindrome)(?:-(?=.)|$))?(?:(\d{1,2}(?:\.\d{1,2})?)x)?"
# Distant clips of a long video would share neither their scene nor their motion speed.
_TIME_RANGE_SECONDS = 10.0
# Breaks ties in one direction, regardless of how the container rounded its timestamps.
_TIE_BREAK_OFFSET = 1e-5
_HOLD_NEIGHBOR_COUNT = 16  # The frames on each side that define the usual frame period.


class Transform(NamedTuple):
    """A temporal transformation of a clip.

    Attributes:
        speed: The playback speed, where 1 is the recorded speed.
        order: The frame order: "forward", "rev", "shuffle" or "palindrome".
    """

    speed: float
    order: str


IDENTITY_TRANSFORM = Transform(1.0, "forward")


def parse_transform(name: str) -> Transform:
    """Parses the name of a temporal transformation.

    Args:
        name: A speed ("2x"), an order ("rev", "shuffle", "palindrome") or both ("rev-2x").

    Raises:
        InputError: If `name` has none of these forms, or the speed is zero.
    """
    match = re.fullmatch(_TRANSFORM_PATTERN, re.sub(r"^reversed?", "rev", name.lower()))
    if not name or not match or float(match[2] or 1) == 0:
        raise make_unknown_name_error("temporal transformation", name, _TRANSFORM_NAMES)
    return Transform(float(match[2] or 1), match[1] or "forward")


def sample_evenly_spaced_clips(
    times: np.ndarray, clip_count: int, frame_count: int, interval: float
) -> np.ndarray:
    """Samples clips evenly spaced over a video. A video shorter than a clip is slowed to fill it.

    A held frame, as in a paused screen recording, is sampled for as long as it is displayed.

    Args:
        times: The video's frame times in seconds, of shape [N].
        clip_count: The number of clips. A single clip is centered.
        frame_count: The number of frames per clip.
        interval: The time between consecutive frames of a clip, in seconds. From 60, each clip
            spans the whole video.

    Returns:
        Frame indices of shape [clip_count, frame_count].
    """
    timeline = _make_timeline(times, interval)
    gaps = np.diff(times)
    if (is_held := find_held_frames(gaps)).any():
        # In a video with a low frame rate, a pause is sped up as much as the other frames are.
        scale = min(interval / np.quantile(gaps, 0.5, method="lower"), 1)
        timeline[1:] = np.where(is_held, gaps * scale, np.diff(timeline)).cumsum()
    span = min((frame_count - 1) * interval, timeline[-1])
    if interval >= WHOLE_VIDEO_INTERVAL and frame_count > 1:
        span = timeline[-1]
    start_fractions = np.linspace(0, 1, clip_count) if clip_count > 1 else np.array([0.5])
    starts = start_fractions * (timeline[-1] - span)
    sample_times = starts[:, None] + np.linspace(0, span, frame_count)
    return _find_nearest_frames(timeline, sample_times, max_lead=interval / 2)


def select_displayed_frames(
    select_frames: FrameSelector, times: np.ndarray, end_time: float
) -> np.ndarray:
    """Applies a selector such that the last frame counts for as long as it is displayed.

    Args:
        select_frames: A selector such as `sample_evenly_spaced_clips`, which accepts only times.
        times: The video's frame times in seconds, of shape [N].
        end_time: When the last frame ends, in seconds.

    Returns:
        The selected frame indices.
    """
    if not find_held_frames(np.diff(times, append=end_time)).any():
        return select_frames(times)
    return np.minimum(select_frames(np.append(times, end_time)), len(times) - 1)


def sample_transformed_clips(
    times: np.ndarray,
    transforms: Sequence[Transform],
    frame_count: int,
    interval: float,
    jitter: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Samples one clip per transform, each with a random start and a jittered interval.

    The ratios between the clips' speeds always hold, and no clip repeats a frame unless all do, at
    the same positions. To guarantee this, all clips are sped up in a video with a low frame rate,
    and slowed down in a short video. A video too short to show any ratio yields static clips.

    Args:
        times: The video's frame times in seconds, of shape [N].
        transforms: The temporal transformation of each clip.
        frame_count: The number of frames per clip.
        interval: The time between consecutive frames at speed 1, in seconds.
        jitter: Each interval is scaled by a uniform factor in [1 - jitter, 1 + jitter].
        rng: The source of randomness.

    Returns:
        Frame indices of shape [len(transforms), frame_count].
    """
    speeds = [transform.speed for transform in transforms]
    min_speed, max_speed = min(speeds) * (1 - jitter), max(speeds) * (1 + jitter)
    timeline = _make_timeline(times, min_speed * interval)
    distinct_count = frame_count
    if (frame_count - 1) * max_speed * interval > timeline[-1]:
        timeline = np.arange(len(times), dtype=float)
        distinct_count = min(frame_count, int(timeline[-1] * min_speed / max_speed - 1e-6) + 1)
        interval = timeline[-1] / (max(distinct_count - 1, 1) * max_speed)

    steps = np.multiply(interval, speeds) * rng.uniform(1 - jitter, 1 + jitter, len(transforms))
    starts = rng.random(len(transforms)) * (timeline[-1] - (distinct_count - 1) * steps)
    orders = np.array(
        [_make_frame_order(transform.order, distinct_count, rng) for transform in transforms]
    )
    if distinct_count < frame_count:
        orders = orders[:, np.arange(frame_count) * distinct_count // frame_count]
    return _find_nearest_frames(timeline, starts[:, None] + steps[:, None] * orders)


def sample_video_clips(
    video: Video,
    transforms: Sequence[Transform],
    frame_count: int,
    interval: float,
    jitter: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Applies `sample_transformed_clips` to one random time range of a stored video.

    If no clip is transformed, a held frame yields static clips for as long as it is displayed.
    Otherwise pauses are removed, because a static clip would not show its transformation.

    Args:
        video: The video's metadata.
        transforms: The temporal transformation of each clip.
        frame_count: The number of frames per clip.
        interval: The time between consecutive frames at speed 1, in seconds.
        jitter: Each interval is scaled by a uniform factor in [1 - jitter, 1 + jitter].
        rng: The source of randomness.

    Returns:
        Frame indices in the full video, of shape [len(transforms), frame_count].
    """
    if video.variable_frame_times and set(transforms) == {IDENTITY_TRANSFORM}:
        held_index = _sample_held_frame(video, (frame_count - 1) * interval, rng)
        if held_index is not None:
            return np.full((len(transforms), frame_count), held_index)
    speeds = [transform.speed for transform in transforms]
    seconds = max(_TIME_RANGE_SECONDS, 2 * frame_count * interval * max(speeds))
    min_frame_count = round(2 * frame_count * max(speeds) / min(speeds) / (1 - jitter))
    first_index, times = sample_time_range(video, seconds, min_frame_count, rng)
    return first_index + sample_transformed_clips(
        times, transforms, frame_count, interval=interval, jitter=jitter, rng=rng
    )


def sample_shifted_clips(
    video: Video,
    shifts: Sequence[float],
    frame_count: int,
    interval: float,
    rng: np.random.Generator,
) -> np.ndarray:
    """Samples clips at fixed offsets from one random time. In a short video, all are slowed down.

    Args:
        video: The video's metadata.
        shifts: Each clip's start offset, in seconds.
        frame_count: The number of frames per clip.
        interval: The time between consecutive frames of a clip, in seconds.
        rng: The source of randomness.

    Returns:
        Frame indices of shape [len(shifts), frame_count].
    """
    offsets = np.subtract(shifts, min(shifts))[:, None] + np.arange(frame_count) * interval
    span = max(offsets.max(), 1e-9)
    first_index, times = sample_time_range(video, 2 * span, round(2 * span / interval) + 1, rng)
    timeline = _make_timeline(times, interval)
    start = rng.random() * max(timeline[-1] - span, 0)
    sample_times = start + offsets * min(timeline[-1] / span, 1)
    return first_index + _find_nearest_frames(timeline, sample_times)


def sample_time_range(
    video: Video, seconds: float, min_frame_count: int, rng: np.random.Generator
) -> tuple[int, np.ndarray]:
    """Samples a random range of consecutive frames, or all frames of a shorter video.

    Args:
        video: The video's metadata.
        seconds: The duration of the range.
        min_frame_count: The range is extended to at least this many frames.
        rng: The source of randomness.

    Returns:
        The index of the range's first frame, and its frame times in seconds, of shape [N].
    """
    length = min(max(round(seconds * video.fps), min_frame_count), video.frame_count)
    first_index = int(rng.integers(video.frame_count - length + 1))
    return first_index, video.get_frame_times(first_index, first_index + length)


def _sample_held_frame(video: Video, span: float, rng: np.random.Generator) -> int | None:
    """Draws a time, and returns its frame's index if that frame is held for `span` more seconds."""
    time = rng.random() * max(video.duration - span, 0)
    index = bisect.bisect(video.variable_frame_times, time) - 1
    start, stop = max(index - _HOLD_NEIGHBOR_COUNT, 0), index + _HOLD_NEIGHBOR_COUNT
    times = np.append(video.get_frame_times(start, stop + 1), video.duration)[: stop + 1 - start]
    is_held = find_held_frames(np.diff(times))[index - start]
    return index if is_held and time + span < times[index - start + 1] else None


def _make_timeline(times: np.ndarray, step: float) -> np.ndarray:
    """Returns times from zero, with gaps capped so samples `step` apart never share a frame."""
    timeline = np.zeros(len(times))
    np.add.accumulate(np.minimum(times[1:] - times[:-1], step * (1 - 1e-9)), out=timeline[1:])
    return timeline


def _find_nearest_frames(
    timeline: np.ndarray, sample_times: np.ndarray, max_lead: float = np.inf
) -> np.ndarray:
    """Returns each time's nearest frame, but none that starts more than `max_lead` after it."""
    boundaries = np.maximum((timeline[:-1] + timeline[1:]) / 2, timeline[1:] - max_lead)
    return boundaries.searchsorted(sample_times + _TIE_BREAK_OFFSET)


def _make_frame_order(order: str, frame_count: int, rng: np.random.Generator) -> np.ndarray:
    forward = np.arange(frame_count)
    if order == "rev":
        return forward[::-1]
    if order == "palindrome":
        return frame_count // 2 - np.abs(forward - frame_count // 2)
    if order == "shuffle":
        shuffled = rng.permutation(frame_count)
        # Rejects the forward and the reversed order.
        while frame_count > 2 and (np.abs(np.diff(shuffled)) == 1).all():
            shuffled = rng.permutation(frame_count)
        return shuffled
    return forward
