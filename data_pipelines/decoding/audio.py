"""Reads a video file's audio tracks as samples on the video's timeline, in constant memory."""

import contextlib
import itertools
from collections.abc import Generator, Iterator

import av
import numpy as np

from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.decoding.container import open_container

SAMPLE_RATE = 32_000

_MAX_CORRUPT_PACKET_COUNT = 2  # A stream that was cut may start and end inside a packet.
_SEEK_MARGIN_SECONDS = 2
# A smaller jump between timestamps is jitter, and a larger one is a discontinuity.
_MIN_GAP_SECONDS = 0.1
_MAX_GAP_SECONDS = 10


def count_audio_tracks(path: str) -> int:
    """Returns the number of audio tracks in a file.

    Args:
        path: A local or `gs://` video file.

    Raises:
        UnreadableVideoError: If the file cannot be opened.
    """
    with open_container(path) as container:
        return len(container.streams.audio)


def iter_audio_chunks(
    path: str, track_index: int, start_seconds: float = 0.0
) -> Generator[tuple[int, np.ndarray]]:
    """Decodes one audio track at `SAMPLE_RATE`.

    Args:
        path: A local or `gs://` video file.
        track_index: The track's position among the file's audio tracks.
        start_seconds: The samples before this time may be omitted.

    Yields:
        Each chunk's first sample index, where 0 is the start of the video stream, and its float32
        samples of shape [channels, N]. Chunks are in order, do not overlap, and may have gaps.

    Raises:
        UnreadableVideoError: If the file cannot be opened, or the track does not decode.
    """
    with open_container(path) as container:
        stream = container.streams.audio[track_index]
        reference = container.streams.best("video") or stream
        origin_seconds = float((reference.start_time or 0) * (reference.time_base or 0))
        if start_seconds > _SEEK_MARGIN_SECONDS:
            seek_seconds = origin_seconds + start_seconds - _SEEK_MARGIN_SECONDS
            with contextlib.suppress(av.FFmpegError):  # Reading from the beginning also works.
                container.seek(int(seek_seconds * av.time_base))
        next_index = None
        try:
            for frame in _resample_frames(_decode_frames(container, stream)):
                index = next_index or 0
                if frame.time is not None:
                    declared_index = round((frame.time - origin_seconds) * SAMPLE_RATE)
                    gap_seconds = (declared_index - index) / SAMPLE_RATE
                    if next_index is None or _MIN_GAP_SECONDS < gap_seconds < _MAX_GAP_SECONDS:
                        index = declared_index
                samples = frame.to_ndarray().reshape(frame.samples, -1).T
                yield index, np.nan_to_num(samples) if not np.isfinite(samples).all() else samples
                next_index = index + frame.samples
        except av.FFmpegError as error:
            raise UnreadableVideoError(f"reading stopped early ({error.strerror})") from None


class SampleBuffer:
    """Reads ranges of an audio track, whose starts must not decrease.

    Attributes:
        start_index: The index of the track's first sample.
        stop_index: The index after the last sample that has been decoded.
    """

    def __init__(self, chunks: Iterator[tuple[int, np.ndarray]]) -> None:
        """Decodes the first chunk.

        Args:
            chunks: The result of `iter_audio_chunks`.
        """
        self._chunks = chunks
        self.start_index, samples = next(chunks, (0, np.zeros((1, 0), np.float32)))
        self.stop_index: int = self.start_index + samples.shape[1]
        self._channel_count = len(samples)
        self._buffered = [(self.start_index, samples)]

    def read_samples(self, start: int, stop: int) -> np.ndarray:
        """Returns float32 samples of shape [channels, stop - start], with 0 outside the track.

        Args:
            start: The index of the first sample. Earlier samples are discarded.
            stop: The index after the last sample.
        """
        self._buffered = [chunk for chunk in self._buffered if chunk[0] + chunk[1].shape[1] > start]
        while self.stop_index < stop and (chunk := next(self._chunks, None)):
            self.stop_index = chunk[0] + chunk[1].shape[1]
            if self.stop_index > start:
                self._buffered.append(chunk)
        output = np.zeros((self._channel_count, stop - start), np.float32)
        for index, samples in self._buffered:
            overlap = samples[:, max(start - index, 0) : max(stop - index, 0)]
            offset = max(index - start, 0)
            output[:, offset : offset + overlap.shape[1]] = overlap
        return output


def _decode_frames(
    container: av.container.InputContainer, stream: av.AudioStream
) -> Iterator[av.AudioFrame]:
    if stream.codec_context is None:
        raise UnreadableVideoError("no decoder for its codec")
    corrupt_packet_count = 0
    for packet in container.demux(stream):
        try:
            yield from packet.decode()
        except av.FFmpegError as error:
            corrupt_packet_count += 1
            if corrupt_packet_count > _MAX_CORRUPT_PACKET_COUNT:
                raise UnreadableVideoError(f"packets do not decode ({error.strerror})") from None


def _resample_frames(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """Converts to the first frame's channel layout. A broadcast may change format mid-stream."""
    layout = None
    for _, group in itertools.groupby(
        frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)
    ):
        resampler = None
        for frame in group:
            layout = layout or frame.layout
            resampler = resampler or av.AudioResampler("flt", layout, SAMPLE_RATE)
            yield from resampler.resample(frame)
        if resampler:
            yield from resampler.resample(None)
