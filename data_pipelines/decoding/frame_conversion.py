"""Converts decoded frames to RGB as a player displays them: upright, deinterlaced, tone-mapped."""

import threading
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import Any

import av
import av.filter
import numpy as np
from av.video.reformatter import (
    ColorPrimaries,
    Colorspace,
    ColorTrc,
    Interpolation,
    VideoReformatter,
)

from data_pipelines.decoding.base import THUMBNAIL_SIZE, Size, UnreadableVideoError
from data_pipelines.decoding.jpeg import compute_scaled_size
from data_pipelines.storage.limits import describe_size_violation

_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
_UNSPECIFIED_COLORSPACE = 2
_MIN_HD_LONG_SIDE_PIXELS = 1280
_MAX_SD_SHORT_SIDE_PIXELS = 576
_THUMBNAIL_INTERPOLATION = Interpolation.AREA | Interpolation.ACCURATE_RND | Interpolation.BITEXACT


class _ThreadReformatters(threading.local):
    """Initializing for HDR takes seconds, so each thread reserves one reformatter for HDR."""

    def __init__(self) -> None:
        self.sdr = VideoReformatter()
        self.hdr = VideoReformatter()
        self.thumbnail = VideoReformatter()


_reformatters = _ThreadReformatters()


class FrameConverter:
    """Converts a stream's frames to upright RGB with square pixels, all of the first frame's size.

    Attributes:
        displayed_size: The height and width after rotation, before scaling to `short_side`.
    """

    def __init__(
        self, first_frame: av.VideoFrame, pixel_aspect_ratio: float, short_side: int
    ) -> None:
        """Initializes the converter.

        Args:
            first_frame: Determines the orientation and the size of all frames.
            pixel_aspect_ratio: A stored pixel's width divided by its height.
            short_side: The maximum length of the output's shorter side, in pixels.

        Raises:
            UnreadableVideoError: If the frame exceeds the size limits.
        """
        self._is_transposed, self._axis_steps = _read_orientation(first_frame)
        size = first_frame.height, max(round(first_frame.width * pixel_aspect_ratio), 1)
        if reason := describe_size_violation(*size):
            raise UnreadableVideoError(reason)
        self._scaled_size = compute_scaled_size(size, short_side)
        self.displayed_size: Size = size[::-1] if self._is_transposed else size

    def __call__(self, frame: av.VideoFrame) -> np.ndarray:
        """Returns a uint8 RGB image of shape [H, W, 3].

        Args:
            frame: A decoded frame in any pixel format.
        """
        is_hdr = frame.color_trc in _HDR_TRANSFERS
        # Players assume BT.709 for untagged high-definition video; FFmpeg would assume BT.601.
        is_hd = (
            max(frame.width, frame.height) >= _MIN_HD_LONG_SIDE_PIXELS
            or min(frame.width, frame.height) > _MAX_SD_SHORT_SIDE_PIXELS
        )
        is_untagged_hd = is_hd and frame.colorspace == _UNSPECIFIED_COLORSPACE
        rgb_frame = (_reformatters.hdr if is_hdr else _reformatters.sdr).reformat(
            frame,
            height=self._scaled_size[0],
            width=self._scaled_size[1],
            format="rgb24",
            interpolation=Interpolation.BILINEAR,
            src_colorspace=Colorspace.ITU709 if is_untagged_hd else None,
            dst_color_trc=ColorTrc.BT709 if is_hdr else None,
            dst_color_primaries=ColorPrimaries.BT709 if is_hdr else None,
            threads=1,
        )
        return self._orient_image(rgb_frame.to_ndarray())

    def render_thumbnail(self, frame: av.VideoFrame) -> np.ndarray:
        """Returns an upright uint8 RGB image of `THUMBNAIL_SIZE`, without tone mapping.

        Args:
            frame: A decoded frame in any pixel format.
        """
        height, width = THUMBNAIL_SIZE[::-1] if self._is_transposed else THUMBNAIL_SIZE
        rgb_frame = _reformatters.thumbnail.reformat(
            frame, width, height, "rgb24", interpolation=_THUMBNAIL_INTERPOLATION, threads=1
        )
        return self._orient_image(rgb_frame.to_ndarray())

    def _orient_image(self, image: np.ndarray) -> np.ndarray:
        if self._is_transposed:
            image = image.swapaxes(0, 1)
        return image[:: self._axis_steps[0], :: self._axis_steps[1]]


def _read_orientation(frame: av.VideoFrame) -> tuple[bool, tuple[int, int]]:
    """Returns whether the display matrix transposes, and each axis's step (1 or -1) afterward."""
    side_data = frame.side_data.get("DISPLAYMATRIX")
    if side_data is None:
        return False, (1, 1)
    (a, b), (c, d) = np.frombuffer(bytes(side_data), np.int32).reshape(3, 3)[:2, :2].tolist()
    is_transposed = abs(b) > abs(a)
    row_scale, column_scale = (b, c) if is_transposed else (d, a)
    return is_transposed, (-1 if row_scale < 0 else 1, -1 if column_scale < 0 else 1)


def deinterlace_frames(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Deinterlaces the frames flagged as interlaced, preserving the frame count and timestamps.

    Args:
        frames: Decoded frames in display order.
    """
    deinterlacer = None
    for frame in frames:
        if deinterlacer and not deinterlacer.accepts(frame):
            yield from deinterlacer.push(None)
            deinterlacer = None
        if not deinterlacer and frame.interlaced_frame:
            deinterlacer = _Deinterlacer(frame)
        yield from deinterlacer.push(frame) if deinterlacer else (frame,)
    if deinterlacer:
        yield from deinterlacer.push(None)


class _Deinterlacer:
    """An FFmpeg filter graph, which is valid for one frame size and pixel format."""

    def __init__(self, first_frame: av.VideoFrame) -> None:
        self._layout = first_frame.width, first_frame.height, first_frame.format.name
        self._pending_timestamps: list[tuple[int | None, int, Any]] = []
        self._graph = av.filter.Graph()
        self._graph.link_nodes(
            self._graph.add_buffer(
                width=first_frame.width,
                height=first_frame.height,
                format=first_frame.format,
                time_base=Fraction(1),
            ),
            self._graph.add("bwdif", "mode=send_frame:deint=interlaced"),
            self._graph.add("buffersink"),
        ).configure()

    def accepts(self, frame: av.VideoFrame) -> bool:
        return (frame.width, frame.height, frame.format.name) == self._layout

    def push(self, frame: av.VideoFrame | None) -> Iterator[av.VideoFrame]:
        """Yields the frames that are ready after `frame` is added. None flushes the filter."""
        if frame is not None:
            self._pending_timestamps.append((frame.pts, frame.duration, frame.time_base))
        self._graph.vpush(frame)
        while True:
            try:
                output = self._graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                return
            # The filter changes the time base, so the input's timestamp is restored.
            output.pts, output.duration, time_base = self._pending_timestamps.pop(0)
            if time_base:
                output.time_base = time_base
            yield output
