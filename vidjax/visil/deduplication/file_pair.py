"""Compares two duplicate files on disk: which is better, and what deleting one loses."""

import math

from vidjax.visil.deduplication.audio_verification import compare_audio
from vidjax.visil.deduplication.detail_comparison import TIE, Preference, compare_detail
from vidjax.visil.deduplication.frame_matching import FrameMapping
from vidjax.visil.deduplication.frame_sample import read_frame_sample
from vidjax.visil.deduplication.picture_verification import PictureComparison, compare_pictures
from vidjax.visil.deduplication.thresholds import THRESHOLDS
from vidjax.visil.deduplication.video_file import VideoFile

_PALETTE_CODEC = "gif"


class FilePair:
    """Two files that show the same video. Each result is computed at most once.

    Every method raises `UnreadableVideoError` if a file does not decode.
    """

    def __init__(self, first: VideoFile, second: VideoFile, mapping: FrameMapping) -> None:
        """Decodes and compares a sample of frames.

        Args:
            first: A file.
            second: Another file.
            mapping: An approximate mapping from `first` to `second`.
        """
        # Every frame of the file with fewer frames has an exact counterpart in the other.
        if first.frame_count > second.frame_count:
            first, second, mapping = second, first, mapping.invert()
        sample = read_frame_sample(first.entry, second.entry, mapping, first.duration_seconds)
        self._counterparts = {first: second, second: first}
        self._pictures = {
            first: PictureComparison(sample),
            second: PictureComparison(sample.invert()),
        }
        detail = compare_detail(sample, self._pictures[first].differing_mask)
        self._details = {first: detail, second: detail.invert()}
        self._losses: dict[VideoFile, str | None] = {}

    def find_loss(self, file: VideoFile) -> str | None:
        """Returns None if the other file has all the picture and audio of `file`, or the reason.

        Args:
            file: The file of this pair to delete.
        """
        if file not in self._losses:
            kept = self._counterparts[file]
            picture = self._pictures[file]
            reasons = (
                _compare_durations(kept, file, picture.mapping)
                or compare_pictures(kept.entry, file.entry, picture),
                compare_audio(kept.entry.path, file.entry.path, picture.mapping.offset_seconds),
            )
            self._losses[file] = "; ".join(filter(None, reasons)) or None
        return self._losses[file]

    def compare_quality(self, file: VideoFile) -> Preference:
        """Returns whether `file` is a better file to keep than the other.

        Args:
            file: A file of this pair.
        """
        other = self._counterparts[file]
        detail = self._details[file]
        if sign := (other.codec == _PALETTE_CODEC) - (file.codec == _PALETTE_CODEC):
            # A GIF with more detail may be the source of the other file.
            return _make_preference(sign, detail)
        for advantage, other_advantage in zip(
            self._list_advantages(file), self._list_advantages(other), strict=True
        ):
            if sign := advantage - other_advantage:
                if sign * detail.margin >= -THRESHOLDS.large_margin:
                    return _make_preference(sign, detail)
                # Each file has something that the other lacks.
                return Preference(detail.margin, is_certain=False)
        if detail.is_certain:
            return detail
        if sign := bool(self.find_loss(file)) - bool(self.find_loss(other)):
            return Preference(sign * THRESHOLDS.min_certain_margin, is_certain=True)
        return detail if abs(detail.margin) >= THRESHOLDS.min_margin else TIE

    def _list_advantages(self, file: VideoFile) -> tuple[bool, ...]:
        """Returns whether `file` has each advantage over the other, the most important first."""
        other = self._counterparts[file]
        picture = self._pictures[file]
        min_frame_count = THRESHOLDS.min_frame_count_ratio * other.frame_count
        return (
            picture.has_extra_color,
            picture.margin_content_fraction > THRESHOLDS.min_uncropped_content_fraction,
            bool(self._pictures[other].watermark_mask.any()),
            file.frame_count > min_frame_count and file.distinct_frame_count > min_frame_count,
        )


def _make_preference(sign: int, detail: Preference) -> Preference:
    """Returns a preference that overrides `detail`, and is uncertain if `detail` contradicts it."""
    is_conflict = detail.is_certain and sign * detail.margin < 0
    return Preference(sign * math.inf, is_certain=not is_conflict)


def _compare_durations(kept: VideoFile, other: VideoFile, mapping: FrameMapping) -> str | None:
    """Returns a reason if `other`, which `mapping` maps to `kept`, starts earlier or ends later."""
    extra_seconds = max(
        -mapping.map_time(0), mapping.map_time(other.duration_seconds) - kept.duration_seconds
    )
    if extra_seconds <= THRESHOLDS.max_extra_seconds + 1 / min(kept.fps, other.fps):
        return None
    return f"it has {extra_seconds:.1f} s that the first file lacks"
