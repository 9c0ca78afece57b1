"""Decodes an entry into chunks of JPEG frames with their timestamps."""

import contextlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import av
import numpy as np

from data_pipelines.decoding.base import Frame, FrameReader, UnreadableVideoError
from data_pipelines.decoding.image_sequence import ImageSequenceReader
from data_pipelines.decoding.jpeg import encode_jpeg
from data_pipelines.decoding.pyav import VideoFileReader
from data_pipelines.metadata import DEFAULT_FPS, Entry
from data_pipelines.records.record_frames import RecordFrameReader

FRAMES_PER_RECORD = 300
"""Bounds the record size, so that the cost of reading a clip is independent of video length."""
_MIN_FRAME_GAP_SECONDS = 1e-4


class FrameChunk(NamedTuple):
    """Consecutive frames of a video.

    Attributes:
        first_frame: The index in the video of the first frame.
        jpegs: The T encoded frames.
        times: Strictly increasing times in seconds, of shape [T].
        end_time: When the last of these frames ends, in seconds.
    """

    first_frame: int
    jpegs: list[bytes]
    times: np.ndarray
    end_time: float


@contextlib.contextmanager
def open_reader(
    entry: Entry, thread_count: int = 1, skipped_pts: Sequence[int] = ()
) -> Iterator[FrameReader]:
    """Yields the reader for an entry's source type, and closes it afterward.

    Args:
        entry: The video to decode.
        thread_count: The number of decoder threads for a video file.
        skipped_pts: The timestamps of the packets that a `DecodePlan` skips. A frame that the
            plan did not select may then repeat an earlier frame's pixels.

    Raises:
        UnreadableVideoError: If decoding fails, on opening or within the context.
    """
    reader: FrameReader
    if entry.record:
        reader = RecordFrameReader(entry, entry.record)
    elif entry.frame_names:
        reader = ImageSequenceReader(entry)
    else:
        reader = VideoFileReader(entry, thread_count, skipped_pts)
    try:
        yield reader
    except av.FFmpegError as error:
        raise UnreadableVideoError(f"its frames cannot be converted ({error.strerror})") from None
    finally:
        reader.close()


def uses_entry_fps(entry: Entry) -> bool:
    """Returns whether `entry.fps` belongs in a video's fingerprints, since it sets the frame times.

    A file is opened to find out only if `entry.fps` is not the default. So a raw stream at the
    default rate has the same fingerprints as any other file.

    Args:
        entry: A source video.
    """
    if entry.frame_names or entry.record:
        return True
    if entry.fps == DEFAULT_FPS:
        return False
    try:
        with contextlib.closing(VideoFileReader(entry)) as reader:
            return reader.uses_entry_fps
    except UnreadableVideoError:
        return False


def iter_frame_chunks(
    reader: FrameReader,
    short_side: int,
    selected_indices: Container[int] | None = None,
    on_frame: Callable[[Frame], None] | None = None,
) -> Iterator[FrameChunk]:
    """Yields a video as chunks of at most `FRAMES_PER_RECORD` JPEG frames.

    Args:
        reader: The open video.
        short_side: The maximum length of the frames' shorter side, in pixels.
        selected_indices: The frames to encode, or None for all. Other frames are empty bytes.
        on_frame: Called with every frame, if set.
    """

    def encode_frame(frame_index: int, frame: Frame) -> bytes:
        if on_frame:
            on_frame(frame)
        is_selected = selected_indices is None or frame_index in selected_indices
        return encode_jpeg(frame.render()) if is_selected else b""

    timed_jpegs = (
        (frame.time, frame.duration, encode_frame(frame_index, frame))
        for frame_index, frame in enumerate(reader.iter_frames(short_side))
    )
    first_frame = 0
    previous_time = -np.inf
    for batch in itertools.batched(timed_jpegs, FRAMES_PER_RECORD):
        frame_times, durations, jpegs = zip(*batch, strict=True)
        times = make_strictly_increasing(frame_times, previous_time)
        yield FrameChunk(first_frame, list(jpegs), times, float(times[-1] + durations[-1]))
        first_frame += len(batch)
        previous_time = times[-1]


def make_strictly_increasing(times: Iterable[float], after: float = -np.inf) -> np.ndarray:
    """Sorts timestamps and separates equal ones.

    Frames are decoded in display order even if their timestamps are out of order.

    Args:
        times: T frame times in seconds.
        after: An exclusive lower bound, such as the last time of the previous chunk.

    Returns:
        Strictly increasing times of shape [T], rounded to microseconds.
    """
    sorted_times = np.sort([after, *(max(time, after) for time in times)])
    min_offsets = np.arange(len(sorted_times)) * _MIN_FRAME_GAP_SECONDS
    separated_times = np.maximum.accumulate(sorted_times - min_offsets) + min_offsets
    return separated_times[1:].round(6)
