"""Reads a directory of images as a video."""

import functools
import os
from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageOps

from data_pipelines.decoding.animation import is_animation_header
from data_pipelines.decoding.base import (
    THUMBNAIL_SIZE,
    DecodePlan,
    Frame,
    Size,
    TimedFrameSelector,
    UnreadableVideoError,
    format_empty_range_reason,
)
from data_pipelines.decoding.jpeg import compute_scaled_size, open_image, resize_to_rgb
from data_pipelines.decoding.timestamps import Timed, select_time_range
from data_pipelines.metadata import Entry
from data_pipelines.storage import filesystem, limits
from data_pipelines.storage.paths import is_local


class ImageSequenceReader:
    """A `FrameReader` for a directory of images."""

    def __init__(self, entry: Entry) -> None:
        """Decodes the first readable image, to determine the frame size.

        Args:
            entry: The directory, its `frame_names`, their `fps` and the time range to read.

        Raises:
            UnreadableVideoError: If the time range has no readable image, or is too long.
        """
        self.fps = entry.fps
        self.corruption_reason: str | None = None
        self._directory = entry.path
        start, end = entry.start or 0.0, entry.end or float("inf")
        timed_names = (
            Timed(index / entry.fps, 1 / entry.fps, name)
            for index, name in enumerate(entry.frame_names)
        )
        self._timed_names = list(select_time_range(timed_names, start, end))
        if len(self._timed_names) - 1 > limits.MAX_DURATION_SECONDS * entry.fps:
            raise UnreadableVideoError(limits.DURATION_LIMIT_MESSAGE)
        first_timed_image = next(self._iter_images(concurrent_read_count=1), None)
        if first_timed_image is None:
            raise UnreadableVideoError(
                self.corruption_reason or format_empty_range_reason(start, end)
            )
        first_image = first_timed_image.item
        self.size: Size = first_image.height, first_image.width

    def close(self) -> None:
        """Does nothing, since no file stays open."""

    def estimate_frame_count(self) -> int:
        """Returns the number of images in the time range, including unreadable ones."""
        return len(self._timed_names)

    def plan_decoding(self, select_frames: TimedFrameSelector) -> DecodePlan:
        """Returns a plan that assumes that every image is readable.

        Args:
            select_frames: Selects frame indices from the frame times.
        """
        times = np.array([name.time for name in self._timed_names])
        frame_indices = select_frames(times, times[-1] + self._timed_names[-1].duration)
        return DecodePlan(len(times), set(frame_indices.ravel().tolist()))

    def iter_frames(self, short_side: int) -> Iterator[Frame]:
        """Yields every readable image, resized to the size of the first.

        Args:
            short_side: The maximum length of a rendered frame's shorter side, in pixels.
        """
        size = compute_scaled_size(self.size, short_side)
        concurrent_read_count = (
            1 if is_local(self._directory) else filesystem.MAX_CONCURRENT_REQUESTS
        )
        for time, duration, image in self._iter_images(concurrent_read_count):
            render = functools.partial(resize_to_rgb, image, size)
            render_thumbnail = functools.partial(resize_to_rgb, image, THUMBNAIL_SIZE)
            yield Frame(time, render, self, duration, render_thumbnail)

    def _iter_images(self, concurrent_read_count: int) -> Iterator[Timed[Image.Image]]:
        for start in range(0, len(self._timed_names), concurrent_read_count):
            timed_names = self._timed_names[start : start + concurrent_read_count]
            names = [name for _, _, name in timed_names]
            contents = filesystem.map_requests(
                self._read_encoded_image, names, is_remote=concurrent_read_count > 1
            )
            for (time, duration, name), encoded in zip(timed_names, contents, strict=True):
                try:
                    with open_image(encoded) as image:
                        if is_animation_header(encoded):
                            raise UnreadableVideoError("an animated image is not a frame")
                        image.load()
                        ImageOps.exif_transpose(image, in_place=True)
                except UnreadableVideoError as error:
                    self.corruption_reason = self.corruption_reason or f"{error} ({name})"
                    continue
                yield Timed(time, duration, image)

    def _read_encoded_image(self, name: str) -> bytes:
        """Returns the image `name`, or empty bytes on an I/O error. Subclasses override this."""
        try:
            return filesystem.read_bytes(os.path.join(self._directory, name))
        except OSError:
            return b""
