"""Verifies that deleting a copy of a video loses no audio and no subtitles."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from data_pipelines.decoding.audio import (
    SAMPLE_RATE,
    SampleBuffer,
    count_audio_tracks,
    iter_audio_chunks,
)
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.decoding.subtitles import read_subtitle_cues
from vidjax.visil.deduplication.waveform_matching import (
    find_audible_channels,
    find_best_lag,
    find_mismatched_channels,
)

_WINDOW_LENGTH = 2 * SAMPLE_RATE
_MAX_LAG = SAMPLE_RATE // 2


def compare_audio(kept_path: str, other_path: str, offset_seconds: float = 0.0) -> str | None:
    """Returns why deleting a file would lose audio or subtitles, or None if it would not.

    Each audible track of the file must match one track of the kept file throughout. The codec, bit
    rate, sample rate, volume and delay may differ, and the track may be a downmix of the kept one.

    Args:
        kept_path: The video file that is kept.
        other_path: The video file that would be deleted.
        offset_seconds: The time in the kept file at which the other starts, to within 0.5 s.
    """
    try:
        kept_track_count = count_audio_tracks(kept_path)
        kept_subtitles = None
        for cues in filter(None, read_subtitle_cues(other_path)):
            kept_subtitles = kept_subtitles or read_subtitle_cues(kept_path)
            if not any(cues <= kept_cues for kept_cues in kept_subtitles):
                return "it has subtitles that the first file lacks"
        track_count = count_audio_tracks(other_path)
        for track_index in range(track_count):
            if not _count_track_channels(other_path, track_index):
                continue
            mismatch_times = []
            # The track at the same position is the most likely match.
            for kept_index in sorted(range(kept_track_count), key=lambda i: i != track_index):
                time = _find_mismatch_time(
                    kept_path, kept_index, other_path, track_index, offset_seconds=offset_seconds
                )
                if time is None:
                    break
                mismatch_times.append(time)
            else:
                if not count_audible_channels(kept_path):
                    return "it has audio, and the first file has none"
                name = f"audio track {track_index + 1}" if track_count > 1 else "audio"
                return f"its {name} differs from the first file's near {max(mismatch_times):.0f} s"
    except UnreadableVideoError as error:
        return f"its audio and subtitles cannot be compared with the first file's: {error}"
    return None


def count_audible_channels(path: str) -> int:
    """Returns the number of channels in a file's audio tracks that are not silent throughout.

    Each track is decoded only up to its first sound. An undecodable track counts as no channels.

    Args:
        path: A video file.
    """
    channel_count = 0
    with contextlib.suppress(UnreadableVideoError):
        for track_index in range(count_audio_tracks(path)):
            with contextlib.suppress(UnreadableVideoError):
                channel_count += _count_track_channels(path, track_index)
    return channel_count


def _count_track_channels(path: str, track_index: int) -> int:
    """Returns a track's number of channels, or 0 if it is silent."""
    with contextlib.closing(iter_audio_chunks(path, track_index)) as chunks:
        for _, samples in _iter_windows(SampleBuffer(chunks)):
            if find_audible_channels(samples).any():
                return len(samples)
    return 0


def _iter_windows(buffer: SampleBuffer) -> Iterator[tuple[int, np.ndarray]]:
    """Yields each window's first sample index and samples. The last one takes the remainder."""
    for start in itertools.count(buffer.start_index, _WINDOW_LENGTH):
        samples = buffer.read_samples(start, start + 2 * _WINDOW_LENGTH)
        remaining_length = buffer.stop_index - start
        if remaining_length < 2 * _WINDOW_LENGTH:
            yield start, samples[:, : max(remaining_length, _WINDOW_LENGTH)]
            return
        yield start, samples[:, :_WINDOW_LENGTH]


def _find_mismatch_time(
    kept_path: str, kept_index: int, other_path: str, other_index: int, *, offset_seconds: float
) -> float | None:
    """Returns the start in seconds of the other track's first window that the kept track lacks."""
    with (
        contextlib.closing(iter_audio_chunks(kept_path, kept_index, offset_seconds)) as kept_chunks,
        contextlib.closing(iter_audio_chunks(other_path, other_index)) as other_chunks,
    ):
        kept_buffer = SampleBuffer(kept_chunks)
        lag = _MAX_LAG
        for start, samples in _iter_windows(SampleBuffer(other_chunks)):
            length = samples.shape[1]
            kept_start = start + round(offset_seconds * SAMPLE_RATE) - _MAX_LAG
            reference = kept_buffer.read_samples(kept_start, kept_start + length + 2 * _MAX_LAG)
            # The delay rarely changes, so it is searched for only if the last one fails.
            if indices := find_mismatched_channels(reference[:, lag : lag + length], samples):
                loudest_index = max(indices, key=lambda index: samples[index].var())
                lag = find_best_lag(reference, samples[loudest_index])
                if find_mismatched_channels(reference[:, lag : lag + length], samples):
                    return max(start / SAMPLE_RATE, 0.0)
    return None
