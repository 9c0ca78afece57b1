"""The properties of a file that is compared with its duplicates."""

import contextlib
import dataclasses
import functools

import numpy as np

from data_pipelines.decoding.pyav import VideoFileReader
from data_pipelines.metadata import Entry
from vidjax.visil.deduplication.pixel_verification import read_thumbnails
from vidjax.visil.deduplication.thresholds import THRESHOLDS

_SAMPLE_RADIUS_SECONDS = 2
_NEIGHBORHOOD_RADIUS_FRAMES = 3


class VideoFile:
    """A video file whose header has been read.

    Attributes:
        entry: The file.
        duration_seconds: The duration of its frames.
        codec: The name of its video codec.
        fps: Its declared frame rate.
    """

    def __init__(self, entry: Entry, duration_seconds: float) -> None:
        """Reads the header.

        Args:
            entry: The file.
            duration_seconds: The duration of its frames.

        Raises:
            UnreadableVideoError: If the file cannot be opened.
        """
        self.entry = entry
        self.duration_seconds = duration_seconds
        with contextlib.closing(VideoFileReader(entry)) as reader:
            self.codec, self.fps = reader.codec, reader.fps

    @property
    def frame_count(self) -> float:
        """The number of frames at the declared rate."""
        return self.fps * self.duration_seconds

    @functools.cached_property
    def distinct_frame_count(self) -> float:
        """The number of frames that are not repeats, estimated from the video's central seconds."""
        center_seconds = self.duration_seconds / 2
        entry = dataclasses.replace(
            self.entry,
            start=max(center_seconds - _SAMPLE_RADIUS_SECONDS, 0),
            end=center_seconds + _SAMPLE_RADIUS_SECONDS,
        )
        changes = np.diff(read_thumbnails(entry).images, axis=0).std((1, 2))
        if not changes.any():
            return self.frame_count
        local_maxima = np.lib.stride_tricks.sliding_window_view(
            np.pad(changes, _NEIGHBORHOOD_RADIUS_FRAMES), 2 * _NEIGHBORHOOD_RADIUS_FRAMES + 1
        ).max(1)
        is_distinct = changes >= THRESHOLDS.min_distinct_frame_change * local_maxima
        return self.frame_count * float(np.average(is_distinct, weights=local_maxima**2))
