"""Metadata of a video before and after it is stored as frames."""

import unicodedata
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.common.errors import InputError

TRAIN = "train"
VALIDATION = "val"
TEST = "test"
UNUSED = "unused"
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("val", "valid", "validate", "validation", "dev", "eval"), VALIDATION),
    **dict.fromkeys(("test", "testing"), TEST),
}
DEFAULT_FPS = 25.0
MAX_FPS = 1e4
"""The exclusive upper bound of a valid frame rate."""
UNBOUNDED_END_SECONDS = 1e12
"""The end time of an interval that extends to the end of its file."""
# Containers round timestamps to a millisecond or more, which is not a variable frame rate.
_MAX_JITTER_FRAMES = 0.25
# A frame that lasts longer than both of these is a pause, and not a few dropped frames.
_MIN_HOLD_SECONDS = 0.25
_MIN_HOLD_PERIODS = 1.5


class SourceRecord(NamedTuple):
    """The location of a source video's frames in a TFDS shard.

    Attributes:
        position: The record's byte offset in a TFRecord file, or index in an ArrayRecord file.
        frames_key: The feature that holds the encoded frames.
        digest: The digest of the encoded frames.
        shard_video_count: The number of videos in the shard.
    """

    position: int
    frames_key: str
    digest: str
    shard_video_count: int


@dataclass(frozen=True)
class Entry:
    """A source video, or a time range of one, that has not been decoded yet.

    Attributes:
        id: The identifier, unique within the dataset.
        path: A video file, a directory of images, or the shard that holds `record`.
        labels: The class names.
        split: The split that the data assigns, if any.
        group: A name shared by videos that must stay in the same split.
        start: The start of the time range in seconds, or None for the start of the file.
        end: The end of the time range in seconds, or None for the end of the file.
        may_be_trimmed: Whether the file may already be trimmed to `start` and `end`, as Kinetics
            downloads often are.
        frame_names: For a directory of images, their file names in order.
        fps: The frame rate of a directory of images, a record, or a stream that states none.
        record: For a video in a TFDS shard, its location.
    """

    id: str
    path: str
    labels: tuple[str, ...] = ()
    split: str | None = None
    group: str | None = None
    start: float | None = None
    end: float | None = None
    may_be_trimmed: bool = False
    frame_names: tuple[str, ...] = ()
    fps: float = DEFAULT_FPS
    record: SourceRecord | None = None


class SkippedVideo(NamedTuple):
    """A video that was skipped or only partly decoded. Stored as a JSON array, in field order.

    Attributes:
        id: The video's identifier.
        reason: The cause, for display.
    """

    id: str
    reason: str


class RecordLocation(NamedTuple):
    """The location of consecutive frames of a video. Stored as a JSON array, in field order.

    Attributes:
        file: The shard's path, relative to the collection's directory.
        position: A byte offset in a TFRecord file, or an index in an ArrayRecord file.
        first_frame: The index in the video of the record's first frame.
        frame_table_offset: The frame table's byte offset from `position`. None unless vidjax
            wrote the record.
    """

    file: str
    position: int
    first_frame: int
    frame_table_offset: int | None = None


@dataclass(frozen=True)
class Video:
    """A video stored as encoded frames.

    Attributes:
        id: The identifier, unique within the dataset.
        frame_count: The number of stored frames.
        fps: The mean frame rate: `frame_count` divided by the duration.
        size: The display height and width of the source.
        stored_size: The height and width of the stored frames.
        digest: A hexadecimal content digest, equal for identical videos.
        records: The records that hold the frames, in order.
        labels: The class names.
        split: The split that the data assigns, if any.
        group: A name shared by videos that must stay in the same split.
        variable_frame_times: Each frame's time in seconds. Empty if the frame rate is constant.
        decode_error: Why the source was only partly decoded, if it was.
        source_fingerprint: A hash that changes with the source file's size and modification time.
        source_range: For a time range of a file, the full file's digest and the range's start and
            end in seconds.
        scene_signature: A summary of the layout and colors, for grouping. Empty if not computed.
        change_fingerprint: A hash of the source file's status change time when `digest` was last
            verified. Empty for a `gs://` file, and in format version 1.
    """

    id: str
    frame_count: int
    fps: float
    size: tuple[int, int]
    stored_size: tuple[int, int]
    digest: str
    records: tuple[RecordLocation, ...]
    labels: tuple[str, ...] = ()
    split: str | None = None
    group: str | None = None
    variable_frame_times: tuple[float, ...] = ()
    decode_error: str | None = None
    source_fingerprint: str = ""
    source_range: tuple[str, float, float] | None = None
    scene_signature: str = ""
    change_fingerprint: str = ""

    @property
    def duration(self) -> float:
        """The time in seconds from the first frame to the end of the last."""
        return self.frame_count / self.fps

    @property
    def source_interval(self) -> tuple[int, float, float]:
        """The source file's digest as an integer, and the start and end in seconds."""
        digest, start, end = self.source_range or (self.digest, 0.0, UNBOUNDED_END_SECONDS)
        return int(digest, 16), start, end

    def get_frame_times(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Returns the times in seconds of a range of frames, as an array of shape [T].

        Args:
            start: The index of the first frame.
            stop: The index after the last frame, or None for the end of the video.
        """
        if self.variable_frame_times:
            return np.array(self.variable_frame_times[start:stop])
        return np.arange(*slice(start, stop).indices(self.frame_count)) / self.fps

    def to_json(self) -> dict[str, Any]:
        """Returns the JSON values by stored key."""
        return {
            "id": self.id,
            "frames": self.frame_count,
            "fps": self.fps,
            "size": self.size,
            "stored_size": self.stored_size,
            "digest": self.digest,
            "records": self.records,
            "labels": self.labels,
            "split": self.split,
            "group": self.group,
            "uneven_times": self.variable_frame_times,
            "damage": self.decode_error,
            "stamp": self.source_fingerprint,
            "stretch_of": self.source_range,
            **({"scene_signature": self.scene_signature} if self.scene_signature else {}),
            **({"change_stamp": self.change_fingerprint} if self.change_fingerprint else {}),
        }

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Video":
        """Returns the video that `to_json` encoded.

        Args:
            fields: The JSON values by stored key.

        Raises:
            KeyError: If a key is missing.
        """
        return cls(
            id=fields["id"],
            frame_count=fields["frames"],
            fps=fields["fps"],
            size=tuple(fields["size"]),
            stored_size=tuple(fields["stored_size"]),
            digest=fields["digest"],
            records=tuple(RecordLocation(*record) for record in fields["records"]),
            labels=tuple(fields["labels"]),
            split=fields["split"],
            group=fields["group"],
            variable_frame_times=tuple(fields["uneven_times"]),
            decode_error=fields["damage"],
            source_fingerprint=fields["stamp"],
            source_range=None if fields["stretch_of"] is None else tuple(fields["stretch_of"]),
            scene_signature=str(fields.get("scene_signature", "")),
            change_fingerprint=fields.get("change_stamp", ""),
        )


@dataclass(frozen=True)
class VideoCollection:
    """The stored videos of a dataset.

    Attributes:
        directory: The directory that the records' file paths are relative to.
        videos: The videos of all splits.
        classes: The class names, in label index order.
        skipped_videos: The videos that could not be read.
        frames_key: The feature that holds the frames in TFDS Examples, or None for DMVR's layout.
        holdout_fraction: The size of the automatic holdout that the videos were prepared with.
    """

    directory: str
    videos: tuple[Video, ...]
    classes: tuple[str, ...]
    skipped_videos: tuple[SkippedVideo, ...] = ()
    frames_key: str | None = None
    holdout_fraction: float | None = None


def format_damage_reason(frame_count: int, cause: str) -> str:
    """Returns the reason under which a partly decoded video is reported.

    Args:
        frame_count: The number of frames that were decoded.
        cause: The decoder's description of the corruption.
    """
    return f"damaged, kept {frame_count} frames: {cause}"


def normalize_unicode(name: str) -> str:
    """Returns the NFC form of a name.

    Args:
        name: A file or class name. macOS may decompose accents and Korean syllables.
    """
    return unicodedata.normalize("NFC", name)


def check_fps(fps: float) -> None:
    """Raises InputError unless a frame rate is positive and below `MAX_FPS`.

    Args:
        fps: The frame rate.
    """
    if not 0 < fps < MAX_FPS:
        raise InputError(f"fps must be a positive number below {MAX_FPS:,.0f}, got {fps}.")


def find_held_frames(durations: np.ndarray) -> np.ndarray:
    """Returns which frames are displayed for much longer than most, as booleans of shape [T].

    Args:
        durations: Each frame's duration in seconds, of shape [T].
    """
    is_long = durations > _MIN_HOLD_SECONDS
    if not is_long.any():
        return is_long
    return is_long & (durations > _MIN_HOLD_PERIODS * np.quantile(durations, 0.5, method="lower"))


def infer_frame_timing(
    times: np.ndarray, default_fps: float = DEFAULT_FPS, end_time: float | None = None
) -> tuple[float, tuple[float, ...]]:
    """Returns a video's `fps` and `variable_frame_times`.

    Args:
        times: Increasing frame times in seconds, of shape [T].
        default_fps: The frame rate of a single frame without an `end_time`.
        end_time: When the last frame ends. If None, it lasts for the mean frame period.
    """
    duration = None if end_time is None else float(end_time - times[0])
    times = times - times[0]
    if times[-1] <= 0:
        return round(1 / duration, 9) if duration else default_fps, ()
    fps = float((len(times) - 1) / times[-1])
    is_last_held = duration and find_held_frames(np.diff(times, append=duration))[-1]
    if not is_last_held and np.abs(times * fps - np.arange(len(times))).max() < _MAX_JITTER_FRAMES:
        return round(fps, 6), ()
    return len(times) / duration if duration else round(fps, 6), tuple(times.round(6).tolist())
