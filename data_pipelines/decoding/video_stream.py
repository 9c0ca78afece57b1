"""Selects a container's video stream, and reads what its header declares."""

import contextlib
import math

import av
import av.stream

from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.decoding.timestamps import MAX_EDGE_STRAY_COUNT
from data_pipelines.storage import limits

CONCATENABLE_FORMATS = ("mpegts", "mpeg", "dhav")
"""Recorders join such files byte by byte, so their timestamps and packet counters can jump."""

_IMAGE_FORMATS = frozenset(
    "alias_pix astc brender_pix fits frm ico iff image2pipe jpeg_mpf ktx mjpeg mjpeg_2000 msp "
    "txd".split()
)
_ANIMATION_FORMATS = ("apng", "jpegxl_anim", "webp_anim")
_HEIF_IMAGE_BRAND = "mif1"
_MIN_IMAGE_STREAM_FRAME_COUNT = 3  # A photo may be followed by a preview or a gain map.
# FFmpeg flags these as having no timestamps, but their codecs carry them.
_RAW_FORMATS_WITH_TIMESTAMPS = ("jpegxl_anim", "m4v", "mpegvideo")
_MIN_STRAY_START_SECONDS = 1
_MAX_RAW_STREAM_FPS = 1000  # Some cameras state their clock rate, such as 90 kHz, instead.


def select_video_stream(container: av.container.InputContainer) -> av.VideoStream:
    """Returns the main video stream.

    Args:
        container: An open file.

    Raises:
        UnreadableVideoError: If it has only audio or cover art, no decoder or too large frames.
    """
    candidates = [
        stream
        for stream in (container.streams.best("video"), *container.streams.video)
        if isinstance(stream, av.VideoStream)
        and not stream.disposition & av.stream.Disposition.attached_pic
    ]
    if not candidates:
        raise UnreadableVideoError("no video stream")
    codec = candidates[0].codec_context
    if codec is None:
        raise UnreadableVideoError("no decoder for its codec")
    if reason := limits.describe_size_violation(codec.height, codec.width):
        raise UnreadableVideoError(reason)
    return candidates[0]


def get_format_name(stream: av.VideoStream) -> str:
    """Returns the first name of a stream's demuxer, such as "mov" for MP4.

    Args:
        stream: A stream of an open file.
    """
    return stream.container.format.name.split(",")[0]


def is_still_image(stream: av.VideoStream, packet_count: int) -> bool:
    """Returns whether a stream is a photo. One frame in a video container is a video.

    Args:
        stream: A stream of an open file.
        packet_count: The number of its packets, or at least 3 if it has more.
    """
    if _is_image_stream(stream):
        return packet_count < _MIN_IMAGE_STREAM_FRAME_COUNT
    is_heif = _HEIF_IMAGE_BRAND in stream.container.metadata.get("compatible_brands", "")
    return (is_heif or get_format_name(stream) in _ANIMATION_FORMATS) and packet_count <= 1


def has_stray_edit_list(stream: av.VideoStream) -> bool:
    """Returns whether an MP4's edit list starts at a stray timestamp, and so omits most frames.

    Args:
        stream: A stream of an open file.
    """
    start_seconds = (stream.start_time or 0) * (stream.time_base or 0)
    if get_format_name(stream) != "mov" or start_seconds < _MIN_STRAY_START_SECONDS:
        return False
    entries = stream.index_entries
    selected_count = sum(not entries[index].is_discard for index in range(len(entries)))
    return selected_count <= MAX_EDGE_STRAY_COUNT < stream.frames


def has_timestamps(stream: av.VideoStream) -> bool:
    """Returns False for a raw stream, whose timestamps FFmpeg omits or derives from 25 fps.

    Args:
        stream: A stream of an open file.
    """
    if get_format_name(stream) in _RAW_FORMATS_WITH_TIMESTAMPS:
        return True
    is_raw = stream.container.format.flags & av.format.Flags.no_timestamps.value
    return not is_raw and not _is_image_stream(stream)


def read_declared_fps(stream: av.VideoStream) -> float | None:
    """Returns the frame rate that the container or the codec states, if either does.

    Args:
        stream: A stream of an open file.
    """
    if has_timestamps(stream):
        return float(stream.guessed_rate or stream.average_rate or 0) or None
    fps = float(stream.codec_context.framerate or 0)
    return fps if 0 < fps < _MAX_RAW_STREAM_FPS else None


def read_declared_duration(
    container: av.container.InputContainer, stream: av.VideoStream, origin: float
) -> float | None:
    """Returns the video stream's duration in seconds, since audio may make the container's longer.

    Args:
        container: An open file.
        stream: Its video stream.
        origin: The timestamp of its first frame, in seconds.
    """
    format_name = get_format_name(stream)
    if format_name in CONCATENABLE_FORMATS or not has_timestamps(stream):
        return None  # FFmpeg estimates it from the last timestamp or from the bit rate.
    if format_name in ("avi", "ivf") and stream.frames:  # FFmpeg shortens a truncated file's.
        return stream.frames * float(stream.time_base or 0)
    if format_name in ("asf", "rm") and len(container.streams) > 1:
        return None  # Every stream has the duration of the longest.
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    with contextlib.suppress(KeyError, ValueError):
        hours, minutes, seconds = map(float, stream.metadata["DURATION"].split(":"))
        # After trimming, some muxers keep the source's tag.
        container_seconds = (container.duration or math.inf) / av.time_base
        return min(3600 * hours + 60 * minutes + seconds, container_seconds) - origin
    if len(container.streams) == 1 and container.duration:
        return container.duration / av.time_base - (
            origin if format_name in ("matroska", "nut") else 0
        )
    return None


def _is_image_stream(stream: av.VideoStream) -> bool:
    format_name = get_format_name(stream)
    return format_name.endswith("_pipe") or format_name in _IMAGE_FORMATS
