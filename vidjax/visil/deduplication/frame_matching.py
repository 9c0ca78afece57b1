"""Pairs each frame of one file with the frame of another that shows the same instant."""

import dataclasses
import functools
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from data_pipelines.decoding.base import Frame, Size
from data_pipelines.metadata import Entry
from data_pipelines.video_reader import open_reader

_SEARCH_RADIUS_SECONDS = 0.25  # The error of the motion alignment.
_THUMBNAIL_SIZE = 64
_OUTLIER_ERROR = 0.25  # Limits the influence of a watermark on the choice of a frame.


class FrameMapping(NamedTuple):
    """Maps the times and the coordinates of a source video to those of a target video.

    Coordinates are (y, x), and run from -0.5 to 0.5 across a frame.

    Attributes:
        offset_seconds: The target's time at the source's time 0.
        rate: Seconds of the target per second of the source.
        scales: The factors from source coordinates to target coordinates. The x scale of a
            mirrored video is negative.
        shifts: The target coordinates of the source's center.
    """

    offset_seconds: float = 0.0
    rate: float = 1.0
    scales: tuple[float, float] = (1.0, 1.0)
    shifts: tuple[float, float] = (0.0, 0.0)

    def map_time(self, seconds: float) -> float:
        """Returns the target's time at a time of the source.

        Args:
            seconds: The source's time.
        """
        return self.offset_seconds + seconds * self.rate

    def invert(self) -> "FrameMapping":
        """Returns the mapping from the target to the source."""
        (y_scale, x_scale), (y_shift, x_shift) = self.scales, self.shifts
        return FrameMapping(
            offset_seconds=-self.offset_seconds / self.rate,
            rate=1 / self.rate,
            scales=(1 / y_scale, 1 / x_scale),
            shifts=(-y_shift / y_scale, -x_shift / x_scale),
        )

    def get_overlap(self) -> np.ndarray:
        """Returns the part of the source that the target shows: [[top, left], [bottom, right]]."""
        bounds = (np.array([[-0.5], [0.5]]) - self.shifts) / self.scales
        return np.sort(bounds, axis=0).clip(-0.5, 0.5)


class FramePair(NamedTuple):
    """A frame of the source video, and its counterpart in the target video.

    Attributes:
        time: The source frame's time in seconds.
        source: The entire source frame: uint8 RGB of shape [Hs, Ws, 3].
        target: The entire target frame, of shape [Ht, Wt, 3].
    """

    time: float
    source: np.ndarray
    target: np.ndarray


def resample_overlap(
    source: np.ndarray, target: np.ndarray, mapping: FrameMapping, size: Size
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the area that both images show, registered, as two uint8 images of shape [*size, 3].

    Args:
        source: A uint8 image of shape [Hs, Ws, 3].
        target: A uint8 image of shape [Ht, Wt, 3].
        mapping: The mapping from `source` to `target`.
        size: The height and width of the results.
    """
    overlap = mapping.get_overlap()
    target_overlap = overlap * mapping.scales + mapping.shifts
    return _resample_area(source, overlap, size), _resample_area(target, target_overlap, size)


def get_overlap_sizes(pair: FramePair, mapping: FrameMapping) -> tuple[Size, Size]:
    """Returns the size in pixels of the shared area in the source frame and the target frame.

    Args:
        pair: Two frames.
        mapping: The mapping from the source frame to the target frame.
    """
    (extents,) = np.diff(mapping.get_overlap(), axis=0)
    sizes = (
        extents * pair.source.shape[:2],
        extents * np.abs(mapping.scales) * pair.target.shape[:2],
    )
    source_size, target_size = (tuple(size.round().astype(int).tolist()) for size in sizes)
    return source_size, target_size


def iter_frame_pairs(
    source: Entry,
    target: Entry,
    mapping: FrameMapping,
    *,
    short_side: int,
    interval_seconds: float = 0.0,
) -> Iterator[FramePair]:
    """Yields the source's frames, each with the most similar target frame at about the same time.

    Memory does not depend on the videos' duration.

    Args:
        source: The source file, and the time range to read.
        target: The target file.
        mapping: The mapping from `source` to `target`.
        short_side: The maximum length of a frame's shorter side, in pixels.
        interval_seconds: The minimum time between two yielded frames.

    Raises:
        UnreadableVideoError: If either file does not decode.
    """
    target_start = mapping.map_time(source.start or 0) - 2 * _SEARCH_RADIUS_SECONDS
    target = dataclasses.replace(target, start=max(target_start, 0) if source.start else None)
    overlap = mapping.get_overlap()
    target_overlap = overlap * mapping.scales + mapping.shifts
    with open_reader(source) as source_reader, open_reader(target) as target_reader:
        target_frames = target_reader.iter_frames(short_side)
        candidates: deque[_CachedFrame] = deque()
        next_time = -math.inf
        for frame in source_reader.iter_frames(short_side):
            if interval_seconds and frame.time < next_time:
                continue
            next_time = frame.time + interval_seconds
            target_time = mapping.map_time(frame.time)
            while not candidates or candidates[-1].time < target_time + _SEARCH_RADIUS_SECONDS:
                if (target_frame := next(target_frames, None)) is None:
                    break
                candidates.append(_CachedFrame(target_frame, target_overlap))
                # A frame is displayed until the next one, so one earlier frame is a candidate too.
                while (
                    len(candidates) > 1
                    and candidates[1].time < target_time - _SEARCH_RADIUS_SECONDS
                ):
                    candidates.popleft()
            query = _CachedFrame(frame, overlap)
            thumbnails = np.array([candidate.thumbnail for candidate in candidates])
            squares = np.square(thumbnails - query.thumbnail)
            errors = (squares / (squares + _OUTLIER_ERROR**2)).sum(1)
            yield FramePair(frame.time, query.image, candidates[int(errors.argmin())].image)


class _CachedFrame:
    """A frame that is converted only if it is used, and at most once."""

    def __init__(self, frame: Frame, area: np.ndarray) -> None:
        self.time = frame.time
        self._frame = frame
        self._area = area

    @functools.cached_property
    def image(self) -> np.ndarray:
        return self._frame.render()

    @functools.cached_property
    def thumbnail(self) -> np.ndarray:
        gray = np.asarray(Image.fromarray(self.image).convert("L"))
        size = _THUMBNAIL_SIZE, _THUMBNAIL_SIZE
        pixels = _resample_area(gray, self._area, size, Image.Resampling.BOX).astype(np.float32)
        # Mostly invariant to brightness and contrast, but the frames of a fade remain distinct.
        centered = pixels.ravel() - pixels.mean()
        return np.append(centered / (centered.std() + 8), pixels.mean() / 16)


def _resample_area(
    image: np.ndarray,
    area: np.ndarray,
    size: Size,
    resampling: Image.Resampling = Image.Resampling.LANCZOS,
) -> np.ndarray:
    """Resizes the `area` between two corners. Corners in decreasing order flip an axis."""
    steps = np.sign(area[1] - area[0]).astype(int)
    (top, left), (bottom, right) = (np.sort(area, axis=0) + 0.5).clip(0, 1) * image.shape[:2]
    if size != image.shape[:2] or max(top, left, size[0] - bottom, size[1] - right) > 1e-3:
        box = left, top, right, bottom
        image = np.asarray(Image.fromarray(image).resize(size[::-1], resampling, box))
    return image[:: steps[0], :: steps[1]]
