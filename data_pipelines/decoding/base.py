"""Types shared by the readers of video files and image sequences."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

Size = tuple[int, int]
"""A height and a width, in pixels."""

FrameSelector = Callable[[np.ndarray], np.ndarray]
"""Maps all frame times in seconds, of shape [N], to the frame indices to read, of any shape."""

TimedFrameSelector = Callable[[np.ndarray, float], np.ndarray]
"""A `FrameSelector` that also accepts the time at which the last frame ends."""

DECODER_VERSION = 2
"""Part of the keys of cached frames and features. It changes when decoding results do."""

THUMBNAIL_SIZE = (48, 64)


class UnreadableVideoError(Exception):
    """No frame of a video can be decoded. The message gives the reason."""


def format_empty_range_reason(start: float, end: float) -> str:
    """Returns the reason for skipping a video that has no frames in a time range.

    Args:
        start: The start of the range, in seconds.
        end: The end of the range, in seconds. May be infinite.
    """
    return f"no frames from {start:g} s " + (f"to {end:g} s" if np.isfinite(end) else "on")


class Frame(NamedTuple):
    """A decoded frame whose conversion to RGB is deferred, so unused frames are never converted.

    Attributes:
        time: The presentation time, in seconds.
        render: Returns the uint8 RGB image, of shape [H, W, 3].
        reader: The reader that decoded the frame, or None for an array or a stored video.
        duration: How long the frame is displayed, in seconds: until the next frame, or for the last
            frame its own duration.
        render_thumbnail: Returns a uint8 RGB image of `THUMBNAIL_SIZE`, which does not depend on
            the size that `render` returns. None for an array or a stored video.
    """

    time: float
    render: Callable[[], np.ndarray]
    reader: "FrameReader | None" = None
    duration: float = 0.0
    render_thumbnail: Callable[[], np.ndarray] | None = None


class DecodePlan(NamedTuple):
    """How to decode a subset of a video's frames, based on frame times estimated from packets.

    Attributes:
        frame_count: The expected number of frames.
        selected_indices: The indices of the frames to convert.
        skipped_pts: For `open_reader`: the sorted timestamps of the packets that no selected frame
            depends on.
    """

    frame_count: int
    selected_indices: set[int]
    skipped_pts: Sequence[int] = ()


class FrameReader(Protocol):
    """Reads the frames of one video in display order.

    Attributes:
        fps: The declared frame rate, used when the frame times do not determine one.
        size: The displayed height and width. Exact only after a frame has been read.
        corruption_reason: A description of the first corruption encountered, or None.
    """

    fps: float
    size: Size
    corruption_reason: str | None

    def iter_frames(self, short_side: int) -> Iterator[Frame]:
        """Yields every frame that decodes.

        Args:
            short_side: The maximum length of a rendered frame's shorter side, in pixels.
        """

    def estimate_frame_count(self) -> int:
        """Estimates the frame count without decoding. May exhaust the reader."""

    def plan_decoding(self, select_frames: TimedFrameSelector) -> DecodePlan:
        """Plans a partial read without decoding. Exhausts the reader.

        Args:
            select_frames: Selects frame indices from the estimated frame times.
        """

    def close(self) -> None:
        """Releases the reader's open files."""
