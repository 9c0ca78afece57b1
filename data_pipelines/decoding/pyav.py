"""Reads a video file's frames in display order with PyAV, keeping every frame that decodes."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import av
import numpy as np

from data_pipelines.decoding import h264, truncation, video_stream
from data_pipelines.decoding.base import (
    DecodePlan,
    Frame,
    Size,
    TimedFrameSelector,
    UnreadableVideoError,
    format_empty_range_reason,
)
from data_pipelines.decoding.container import open_demuxer, open_media_file
from data_pipelines.decoding.frame_conversion import FrameConverter, deinterlace_frames
from data_pipelines.decoding.packet_repair import repair_trailing_pts
from data_pipelines.decoding.timestamps import (
    LOOKAHEAD_COUNT,
    MIN_EDGE_GAP_SECONDS,
    Timed,
    TimestampRepairer,
    select_time_range,
)
from data_pipelines.metadata import Entry
from data_pipelines.storage import limits

_SEEKABLE_FORMATS = ("mov", "matroska", "avi")
_FORMATS_WITH_PTS = ("mov", "matroska")

_MAX_PACKET_REORDER_SECONDS = 10
_MAX_SEEK_SECONDS = 1e7
_MAX_START_ERROR_FRAMES = 3.5  # An open GOP's leading B-frames precede the declared start.
_TRIM_TOLERANCE_SECONDS = 1
# A file is truncated if it ends earlier than declared by more than the sum of both tolerances.
_TRUNCATION_TOLERANCE_SECONDS = 0.25
_TRUNCATION_TOLERANCE_FRAMES = 3
_SIZE_SAMPLE_PACKET_COUNT = 300
_MAX_BIT_RATE_RATIO = 4


class VideoFileReader:
    """A `FrameReader` for the best video stream in a file.

    Attributes:
        codec: The codec's name.
        uses_entry_fps: Whether the stream states no frame rate, so that `fps` is the entry's.
    """

    def __init__(
        self, entry: Entry, thread_count: int = 1, skipped_pts: Sequence[int] = ()
    ) -> None:
        """Opens the file and reads its header.

        Args:
            entry: The file, and the time range to read.
            thread_count: The number of decoder threads.
            skipped_pts: The sorted timestamps of the packets to skip, from a `DecodePlan`.

        Raises:
            UnreadableVideoError: If the file has no decodable video stream, or exceeds the limits.
        """
        self.corruption_reason: str | None = None
        self._entry = entry
        self._is_header_timing_valid = True
        self._skipped_pts = skipped_pts
        self._is_fast_path = thread_count > 1 or bool(skipped_pts)
        with contextlib.ExitStack() as stack:
            self._file = stack.enter_context(open_media_file(entry.path))
            self._container = stack.enter_context(open_demuxer(self._file))
            self._stream = video_stream.select_video_stream(self._container)
            if video_stream.has_stray_edit_list(self._stream):
                self._invalidate_header_timing()
                demuxer = open_demuxer(self._file, ignore_editlist="1")
                self._container = stack.enter_context(demuxer)
                self._stream = video_stream.select_video_stream(self._container)
            self._configure_stream(entry, thread_count)
            self._read_first_packets()
            self._configure_time_range(entry)
            self._exit_stack = stack.pop_all()

    def _configure_stream(self, entry: Entry, thread_count: int) -> None:
        codec = self._stream.codec_context
        codec.options = {"max_pixels": str(limits.MAX_PIXEL_COUNT)}
        codec.thread_type = "AUTO"
        codec.thread_count = thread_count
        self._format = video_stream.get_format_name(self._stream)
        declared_fps = video_stream.read_declared_fps(self._stream)
        self._has_timestamps = video_stream.has_timestamps(self._stream)
        self.fps = declared_fps or entry.fps
        self.uses_entry_fps = not declared_fps
        self.size: Size = codec.height, codec.width
        self.codec = codec.codec.canonical_name
        self._time_base = float(self._stream.time_base or 0)

    def _read_first_packets(self) -> None:
        """Rejects a still image, and finds the timestamp from which frame times are measured."""
        packets = self._demux_packets()
        first_packets = list(itertools.islice(packets, LOOKAHEAD_COUNT))
        self._packets: Iterator[av.Packet] = itertools.chain(first_packets, packets)
        self._is_stream_start = True
        if video_stream.is_still_image(self._stream, sum(p.size > 0 for p in first_packets)):
            raise UnreadableVideoError("a still image, not a video")
        self._origin = 0.0
        displayed_packets = (p for p in first_packets if p.size and not p.is_discard)
        timestamps = list(self._attach_times(displayed_packets))
        if self._stream.codec_context.has_b_frames:
            timestamps[1:] = sorted(timestamps[1:], key=lambda timestamp: timestamp.time)
        first_packet = next(iter(self._repair_times(timestamps)), None)
        first_time = first_packet.time if first_packet else 0.0
        declared_start = (self._stream.start_time or 0) * self._time_base
        # AVI delays all timestamps if it has B-frames. A stray first timestamp misplaces the start.
        is_start_valid = (
            self._format != "avi"
            and self._is_header_timing_valid
            and self._stream.start_time is not None
            and abs(first_time - declared_start) < _MAX_START_ERROR_FRAMES / self.fps
        )
        self._origin = declared_start if is_start_valid else first_time

    def _configure_time_range(self, entry: Entry) -> None:
        self._start, self._end = entry.start or 0.0, entry.end or math.inf
        self._duration = duration = video_stream.read_declared_duration(
            self._container, self._stream, self._origin
        )
        max_trimmed_duration = self._end - self._start + _TRIM_TOLERANCE_SECONDS
        if entry.may_be_trimmed and duration and duration < max_trimmed_duration:
            self._start, self._end = 0.0, math.inf
        max_end = self._start + limits.MAX_DURATION_SECONDS
        if duration and min(duration, self._end) > max_end:
            if self._has_packets_after(max_end):
                raise UnreadableVideoError(limits.DURATION_LIMIT_MESSAGE)
            self._duration = None  # A recorder that crashed may leave an arbitrary duration.

    def close(self) -> None:
        """Closes the container and the file."""
        self._exit_stack.close()

    def is_complete_with_duration(self, duration: float) -> bool:
        """Returns whether the header declares a duration, and the file shows no truncation.

        Args:
            duration: The expected duration in seconds, to within a few frames.
        """
        error_frames = abs((self._duration or math.inf) - duration) * self.fps
        is_truncated = truncation.is_truncated(self._file, self._format)
        return error_frames < _TRUNCATION_TOLERANCE_FRAMES and not is_truncated

    def estimate_frame_count(self) -> int:
        """Estimates the frame count from the declared duration, or else by counting packets."""
        if self._duration is None:
            return self.plan_decoding(lambda *_: np.empty(0, int)).frame_count
        frame_count = max(min(self._duration, self._end) - self._start, 0) * self.fps
        # A pause or a stray timestamp lengthens the duration, but not the file.
        sizes = [p.size for p in itertools.islice(self._packets, _SIZE_SAMPLE_PACKET_COUNT)]
        if len(sizes) < _SIZE_SAMPLE_PACKET_COUNT:
            return round(min(frame_count, int(np.count_nonzero(sizes))))
        max_frame_count = (
            _MAX_BIT_RATE_RATIO * (self._container.size or math.inf) / max(np.mean(sizes), 1)
        )
        return round(min(frame_count, max_frame_count))

    def plan_decoding(self, select_frames: TimedFrameSelector) -> DecodePlan:
        """Plans a partial read from the packets' timestamps. Exhausts the reader.

        Args:
            select_frames: Selects frame indices from the estimated frame times.
        """
        has_pts = self._format in _FORMATS_WITH_PTS
        can_skip = has_pts and h264.can_skip_packets(self._stream)
        packet_infos: list[h264.PacketInfo | None] = []
        timestamps: list[Timed[int]] = []
        self._seek_to_range()
        for time, duration, packet in self._attach_times(p for p in self._packets if p.size):
            if has_pts and time > self._end + _MAX_PACKET_REORDER_SECONDS:
                break
            if can_skip:
                packet_infos.append(h264.parse_packet(packet))
            if not packet.is_discard:
                timestamps.append(Timed(time, duration, packet.pts or 0))
        if has_pts:
            timestamps.sort(key=lambda timestamp: timestamp.item)

        in_range = list(
            select_time_range(self._compute_intervals(timestamps), self._start, self._end)
        )
        in_range = in_range or [Timed(0.0, 1 / self.fps, 0)]
        times = np.array([timestamp.time for timestamp in in_range])
        end_time = in_range[-1].time + in_range[-1].duration
        selected_indices = set(select_frames(times, end_time).ravel().tolist())
        selected_pts = {in_range[index].item for index in (0, -1, *selected_indices)}
        unselected_pts = {timestamp.item for timestamp in timestamps[:-1]} - selected_pts
        skipped_pts = []
        if not self.corruption_reason:
            skipped_pts = h264.find_skippable_pts(self._stream, packet_infos, unselected_pts)
        return DecodePlan(len(in_range), selected_indices, skipped_pts)

    def iter_frames(self, short_side: int) -> Iterator[Frame]:
        """Yields every frame in the time range that decodes.

        Threading and packet skipping change which frames survive corruption. So from the first
        corruption on, the frames come from a second reader that uses neither.

        Args:
            short_side: The maximum length of a rendered frame's shorter side, in pixels.

        Raises:
            UnreadableVideoError: If no frame decodes, or the video exceeds the limits.
        """
        last_time = -math.inf
        try:
            for frame in self._iter_frames_in_range(short_side):
                if self.corruption_reason and self._is_fast_path:
                    break
                last_time = frame.time
                yield frame
        except UnreadableVideoError:
            if not (self.corruption_reason and self._is_fast_path):
                raise
        if self.corruption_reason and self._is_fast_path:
            with contextlib.closing(VideoFileReader(self._entry)) as fallback:
                frames = fallback.iter_frames(short_side)
                yield from (frame for frame in frames if frame.time > last_time)
                self.corruption_reason = fallback.corruption_reason
                self.size = fallback.size

    def _iter_frames_in_range(self, short_side: int) -> Iterator[Frame]:
        self._seek_to_range()
        frames = deinterlace_frames(self._decode_packets())
        frames = h264.fill_skipped_frames(frames, self._skipped_pts)
        intervals = self._compute_intervals(self._attach_times(frames))
        converter = None
        for time, duration, frame in select_time_range(intervals, self._start, self._end):
            if time + duration - self._start > limits.MAX_DURATION_SECONDS + 1 / self.fps:
                raise UnreadableVideoError(limits.DURATION_LIMIT_MESSAGE)
            if converter is None:
                pixel_aspect_ratio = float(self._stream.sample_aspect_ratio or 1)
                converter = FrameConverter(frame, pixel_aspect_ratio, short_side)
                self.size = converter.displayed_size
            render_thumbnail = functools.partial(converter.render_thumbnail, frame)
            yield Frame(time, functools.partial(converter, frame), self, duration, render_thumbnail)
        if converter is None:
            range_reason = format_empty_range_reason(self._start, self._end)
            has_range = self._start > 0 or self._end < math.inf
            raise UnreadableVideoError(
                self.corruption_reason or (range_reason if has_range else "no frame decodes")
            )

    def _has_packets_after(self, time: float) -> bool:
        self._seek(time)
        packets = self._attach_times(packet for packet in self._packets if packet.size)
        has_packets = any(packet.time > time for packet in self._repair_times(packets))
        self._seek(0)
        return has_packets

    def _seek_to_range(self) -> None:
        # B-frames stored after a key frame but displayed before it need the previous key frame.
        seek_time = self._start - h264.MAX_B_FRAME_COUNT / self.fps
        if seek_time > 0 and self._format in _SEEKABLE_FORMATS:
            self._seek(seek_time)

    def _seek(self, time: float) -> None:
        """Continues reading from a key frame at or before `time`."""
        if not self._time_base:
            return
        seconds = min(time + self._origin, _MAX_SEEK_SECONDS) if time else 0
        try:
            self._container.seek(int(seconds / self._time_base), stream=self._stream)
        except av.FFmpegError:
            return  # Reading from the beginning also works.
        packets = self._demux_packets()
        first_packets = list(itertools.islice(packets, 1))
        self._packets = itertools.chain(first_packets, packets)
        self._is_stream_start = not time
        # An index that contains a stray timestamp may lead past `time`.
        if time and not any(packet.time <= time for packet in self._attach_times(first_packets)):
            self._seek(0)

    def _demux_packets(self) -> Iterator[av.Packet]:
        return repair_trailing_pts(self._read_packets(), self._invalidate_header_timing)

    def _invalidate_header_timing(self) -> None:
        """Records that the declared start and duration may derive from a stray timestamp."""
        self._is_header_timing_valid = False

    def _read_packets(self) -> Iterator[av.Packet]:
        try:
            for packet in self._container.demux(self._stream):
                # The FLV demuxer discards a timestamp that strays by more than 15 minutes.
                if self._format == "flv" and packet.size and packet.pts is None:
                    self._invalidate_header_timing()
                yield packet
        except av.FFmpegError as error:
            # The multipart JPEG demuxer fails at the boundary after the last image.
            if self._format != "mpjpeg" or self._file.read(1):
                self.corruption_reason = (
                    self.corruption_reason or f"reading stopped early ({error.strerror})"
                )
            yield av.Packet()  # Flushes the decoder.

    def _decode_packets(self) -> Iterator[av.VideoFrame]:
        skipped_pts = set(self._skipped_pts)
        for packet in self._packets:
            if packet.pts in skipped_pts:
                continue
            if packet.is_corrupt and self._format not in video_stream.CONCATENABLE_FORMATS:
                self.corruption_reason = (
                    self.corruption_reason or "a packet is cut short or corrupt"
                )
            try:
                frames = self._stream.codec_context.decode(packet)
            except av.FFmpegError as error:
                self.corruption_reason = (
                    self.corruption_reason or f"some frames do not decode ({error.strerror})"
                )
                continue
            for frame in frames:
                if frame.is_corrupt:
                    self.corruption_reason = self.corruption_reason or "some frames are corrupt"
                yield frame

    def _attach_times[Item: (av.VideoFrame, av.Packet)](
        self, items: Iterable[Item]
    ) -> Iterator[Timed[Item]]:
        """Yields each item with the time and duration that the stream states, in seconds."""
        for index, item in enumerate(items):
            if not self._has_timestamps:
                yield Timed(index / self.fps, 1 / self.fps, item)
                continue
            time = math.nan if item.pts is None else item.pts * self._time_base - self._origin
            yield Timed(time, max(item.duration or 0, 0) * self._time_base, item)

    def _repair_times[Item](self, items: Iterable[Timed[Item]]) -> Iterable[Timed[Item]]:
        return TimestampRepairer(
            items,
            1 / self.fps,
            is_stream_start=self._is_stream_start,
            has_decode_order_times=self._format == "avi",
            may_be_concatenated=self._format in video_stream.CONCATENABLE_FORMATS,
        )

    def _compute_intervals[Item](self, items: Iterable[Timed[Item]]) -> Iterator[Timed[Item]]:
        """Yields each item with a repaired time, lasting until the next. Detects truncation."""
        stated_end = 0.0  # Includes stray timestamps, as the declared duration does.

        def record_end(item: Timed[Item]) -> Timed[Item]:
            nonlocal stated_end
            stated_end = max(stated_end, item.time + item.duration)
            return item

        last = None
        for current in self._repair_times(map(record_end, items)):
            if last:
                yield Timed(last.time, current.time - last.time, last.item)
            last = current
        if last:
            last = last._replace(duration=self._resolve_last_duration(last, stated_end))
            if truncation.is_truncated(self._file, self._format):
                self.corruption_reason = self.corruption_reason or "the file is cut short"
            yield last

    def _resolve_last_duration[Item](self, last: Timed[Item], stated_end: float) -> float:
        """Returns the last frame's duration, and sets `corruption_reason` on an early end."""
        duration = last.duration or 1 / self.fps
        if not self._duration or not self._is_header_timing_valid or self._format == "gif":
            return duration
        remaining_seconds = self._duration - last.time
        if self._format == "mov":  # With B-frames, the duration may be another frame's.
            duration = min(duration, max(remaining_seconds, 1 / self.fps))
        end_time = max(stated_end, last.time + duration)
        tolerance = _TRUNCATION_TOLERANCE_SECONDS + _TRUNCATION_TOLERANCE_FRAMES / self.fps
        if self.corruption_reason or remaining_seconds - duration <= tolerance:
            return duration
        if self._format == "flv":  # Some writers state the last timestamp as the duration.
            end_time += max(self._origin, 0)
        # These declared durations include stray timestamps, also those before a seek point.
        if self._format in ("matroska", "flv") and self._duration - end_time <= tolerance:
            return duration
        last_time = last.time + self._origin
        if truncation.has_all_declared_frames(self._file, self._container, self._stream, last_time):
            may_be_stray = self._format == "matroska" and not self._is_stream_start
            is_open_ended = self._end == math.inf and remaining_seconds > MIN_EDGE_GAP_SECONDS
            return duration if may_be_stray and is_open_ended else remaining_seconds
        if self._duration - end_time > tolerance:
            self.corruption_reason = f"ends at {end_time:.1f} s of {self._duration:.1f} s"
        return duration
