"""Reads videos for inference from paths or arrays, without writing to the cache.

Frames are processed as in dataset preparation, including JPEG encoding, so predictions are the same
as for prepared videos.
"""

import bisect
import functools
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.resources import get_core_count
from data_pipelines.common.types import PathLike
from data_pipelines.datasets.dataset import open_collection
from data_pipelines.datasets.video_source import (
    Clips,
    VideoSource,
    compute_squeezed_size,
    decode_clips,
)
from data_pipelines.decoding.base import Frame, FrameSelector, UnreadableVideoError
from data_pipelines.decoding.jpeg import (
    compute_decoded_size,
    decode_into,
    encode_scaled_jpeg,
    read_image_size,
)
from data_pipelines.discovery.discover import find_files, list_tree
from data_pipelines.discovery.skipped_files import log_skipped_videos, sort_ignored_last
from data_pipelines.metadata import (
    DEFAULT_FPS,
    Entry,
    SkippedVideo,
    Video,
    check_fps,
    format_damage_reason,
    infer_frame_timing,
)
from data_pipelines.preparation import manifest
from data_pipelines.sampling.clips import select_displayed_frames
from data_pipelines.sampling.fixed_rate import find_sampled_indices
from data_pipelines.sampling.sliding_window import Window
from data_pipelines.storage import limits
from data_pipelines.storage.paths import is_local, to_absolute_path
from data_pipelines.video_reader import (
    FRAMES_PER_RECORD,
    FrameChunk,
    iter_frame_chunks,
    make_strictly_increasing,
    open_reader,
)

_MAX_DECODER_THREAD_COUNT = 16  # FFmpeg's recommended maximum.
_MAX_REPORTED_VIDEO_COUNT = 5
_VIDEO_BATCH_NDIM = 5
_PATH_DTYPE_KINDS = ("U", "T", "S", "O")  # Strings of fixed or variable length, bytes, objects.

VideoLike = PathLike | np.ndarray
"""A path, or a uint8 RGB array of shape [T, H, W, 3]."""
Videos = VideoLike | Iterable[VideoLike]
SelectedFrames = tuple[np.ndarray, dict[int, bytes]]
"""The frame indices that a `FrameSelector` returned, and the encoded frames by index."""
_EncodedFrameReader = Callable[[np.ndarray], dict[int, bytes]]


@dataclass
class DamageReport:
    """Whether a video is truncated or corrupt, which is known only after it has been read.

    Attributes:
        reason: How many frames were kept and why, or None if no damage has been found.
    """

    reason: str | None = None

    def record(self, video_id: str, frame_count: int, cause: str | None) -> None:
        """Stores the outcome of a read, and logs a warning the first time that it finds damage.

        Args:
            video_id: The video's name in the warning.
            frame_count: The number of frames that were decoded.
            cause: The reader's `corruption_reason`.
        """
        if cause and not self.reason:
            self.reason = format_damage_reason(frame_count, cause)
            log.warning("%s: %s", video_id, self.reason)

    def to_result_fields(self) -> dict[str, str]:
        """Returns the keys to add to the video's result: "damaged", or none."""
        return {"damaged": self.reason} if self.reason else {}


class VideoInput(NamedTuple):
    """A video that is read on demand. Its functions may raise `UnreadableVideoError`.

    Attributes:
        id: The video's name in results.
        read_frames: Reads the frames that a `FrameSelector` selects.
        iter_chunks: Yields all frames, as chunks of JPEG images.
        iter_frames: Yields all frames, rendered on demand. A video file's frames are not JPEG
            encoded. If called with sampling intervals in seconds, only the frames that those
            intervals sample are guaranteed to have the correct pixels.
        short_side: The maximum length of a decoded frame's shorter side, in pixels.
        source: A raw video, a stored video, or frames of shape [T, H, W, 3] with their frame rate.
        damage: Set when the video has been read to its end.
        is_explicit: Whether the user passed this video itself, rather than its directory or table.
        collection_directory: The directory of a stored video's collection.
    """

    id: str
    read_frames: Callable[[FrameSelector], SelectedFrames]
    iter_chunks: Callable[[], Iterator[FrameChunk]]
    iter_frames: Callable[..., Generator[Frame]]
    short_side: int
    source: Entry | Video | tuple[np.ndarray, float]
    damage: DamageReport
    is_explicit: bool = False
    collection_directory: str | None = None


def find_inputs(
    videos: Videos, short_side: int, fps: float | None = None
) -> tuple[list[VideoInput], list[SkippedVideo]]:
    """Expands paths and arrays into individual videos.

    Args:
        videos: Files, directories, tables, record datasets, or uint8 arrays of shape [T, H, W, 3].
        short_side: The target length of the frames' shorter side, in pixels.
        fps: The frame rate of arrays, which require it, and of image sequences and raw streams.

    Returns:
        The readable videos, and the videos skipped during discovery. An id that several paths
        share is prefixed with its path.
    """
    if fps is not None:
        check_fps(fps)
    inputs_with_paths: list[tuple[str, VideoInput]] = []
    skipped_videos: list[SkippedVideo] = []
    items = to_video_list(videos)
    for index, item in enumerate(items):
        if isinstance(item, str | os.PathLike):
            path_inputs, path_skipped_videos = _find_inputs_at_path(
                item, short_side, fps=fps or DEFAULT_FPS, item_count=len(items)
            )
            inputs_with_paths += [(os.fspath(item), video) for video in path_inputs]
            skipped_videos += path_skipped_videos
        else:
            frames, array_fps = _validate_video_array(np.asarray(item), fps)
            video = _make_random_access_input(
                video_id=str(index),
                get_times=functools.partial(np.divide, np.arange(len(frames)), array_fps),
                read_encoded=functools.partial(_encode_frames, frames, short_side),
                short_side=short_side,
                source=(frames, array_fps),
            )
            inputs_with_paths.append(("", video._replace(is_explicit=True)))
    id_counts = Counter(video.id for _, video in inputs_with_paths)
    inputs = []
    for path, video in inputs_with_paths:
        is_ambiguous = not video.is_explicit and id_counts[video.id] > 1
        inputs.append(video._replace(id=os.path.join(path, video.id)) if is_ambiguous else video)
    return inputs, skipped_videos


def to_video_list(videos: Videos) -> list[Any]:
    """Returns a list with one item per path or video array.

    Args:
        videos: One path or video array, an iterable of them (such as a NumPy array or a pandas
            Series of paths), or an array of shape [B, T, H, W, 3].
    """
    dtype = getattr(videos, "dtype", None)
    if getattr(dtype, "kind", None) in _PATH_DTYPE_KINDS:
        items = np.asarray(videos).ravel().tolist()
        return [os.fsdecode(item) if isinstance(item, bytes) else item for item in items]
    is_single_array = getattr(videos, "ndim", _VIDEO_BATCH_NDIM) != _VIDEO_BATCH_NDIM
    is_single = isinstance(videos, str | os.PathLike) or is_single_array
    return [videos] if is_single else list(videos)  # type: ignore[arg-type]


def make_entry_input(entry: Entry, short_side: int, concurrent_video_count: int = 1) -> VideoInput:
    """Returns an input that decodes a raw video.

    Args:
        entry: A video file or an image sequence.
        short_side: The maximum length of the frames' shorter side, in pixels.
        concurrent_video_count: The number of videos read at once, which share the CPU cores.
    """
    damage = DamageReport()
    arguments = entry, damage, short_side, concurrent_video_count
    return VideoInput(
        id=entry.id,
        read_frames=functools.partial(_read_entry_frames, *arguments),
        iter_chunks=functools.partial(_iter_entry_chunks, *arguments),
        iter_frames=functools.partial(_iter_entry_frames, *arguments),
        short_side=short_side,
        source=entry,
        damage=damage,
    )


def make_stored_input(source: VideoSource, index: int) -> VideoInput:
    """Returns an input that reads a stored video.

    Args:
        source: The source that contains the video.
        index: The video's index in `source`.
    """
    video = source[index]
    video_input = _make_random_access_input(
        video_id=video.id,
        get_times=video.get_frame_times,
        read_encoded=functools.partial(source.read_encoded_frames, index),
        short_side=min(compute_decoded_size(video.stored_size, source.short_side)),
        source=video,
    )
    if video.decode_error:  # The warning is logged when the collection is opened.
        video_input.damage.reason = format_damage_reason(video.frame_count, video.decode_error)
    return video_input._replace(collection_directory=source.directory)


def skip_unreadable_video(
    video: VideoInput, error: UnreadableVideoError, skip_explicit: bool
) -> SkippedVideo:
    """Converts a decoding error to a record of a skipped video.

    Args:
        video: The video that failed to decode.
        error: The decoding error.
        skip_explicit: Whether a video that the user passed explicitly may be skipped.

    Raises:
        InputError: If `video.is_explicit` is True and `skip_explicit` is False.
    """
    if video.is_explicit and not skip_explicit:
        raise InputError(f"{video.id} cannot be read: {error}.") from None
    return SkippedVideo(video.id, str(error))


def list_damaged_videos(videos: Iterable[VideoInput]) -> list[SkippedVideo]:
    """Returns the id and reason of each video that was found to be truncated or corrupt.

    Args:
        videos: Videos that have been read.
    """
    return [SkippedVideo(video.id, video.damage.reason) for video in videos if video.damage.reason]


def report_skipped_videos(skipped_videos: Sequence[SkippedVideo], readable_count: int) -> None:
    """Logs warnings that name the skipped videos and the ignored files.

    Args:
        skipped_videos: The videos and the reasons for skipping them.
        readable_count: The number of videos that were read.

    Raises:
        InputError: If `readable_count` is 0.
    """
    if not readable_count:
        reported = sort_ignored_last(skipped_videos)[:_MAX_REPORTED_VIDEO_COUNT]
        reasons = "".join(f"\n  {video_id}: {reason}" for video_id, reason in reported)
        raise InputError(f"There is no readable video.{reasons}")
    log_skipped_videos(skipped_videos)


def select_window_frames(window: Window, select_frames: FrameSelector) -> SelectedFrames:
    """Returns the frames that `VideoInput.read_frames` would if the window were the full video.

    Args:
        window: The frames in a time range.
        select_frames: Selects frame indices from the window's frame times.
    """
    return _select_as_stored(select_frames, window.times, window.end), dict(enumerate(window.jpegs))


def decode_square_clips(
    selected_frames: SelectedFrames,
    short_side: int,
    canvas_side: int,
    crop_count: int = 1,
    squeeze: bool = False,
) -> Clips:
    """Decodes square crops, as `VideoSource.clips` does for evaluation.

    Args:
        selected_frames: Frame indices of shape [clips, T], and the encoded frames.
        short_side: The minimum shorter side of decoded frames, unless they are encoded smaller.
        canvas_side: The side that the crops are padded to, in pixels.
        crop_count: The number of crops per clip.
        squeeze: Whether to resize the frames with `compute_squeezed_size` before cropping.

    Returns:
        Clips whose frames have shape [clips * crop_count, T, canvas_side, canvas_side, 3].
    """
    frame_indices, encoded_frames = selected_frames
    size = compute_decoded_size(read_image_size(next(iter(encoded_frames.values()))), short_side)
    if squeeze:
        size = compute_squeezed_size(size)
    padded_size = canvas_side, canvas_side
    return decode_clips(
        encoded_frames, frame_indices, size, padded_size=padded_size, crop_count=crop_count
    )


def _find_inputs_at_path(
    user_path: PathLike, short_side: int, fps: float, item_count: int
) -> tuple[list[VideoInput], Sequence[SkippedVideo]]:
    path = str(to_absolute_path(user_path))
    tree = None if manifest.is_prepared(epath.Path(path)) else find_files(path, fps)
    if tree is None or tree.is_record_dataset:
        origin = manifest.Origin(path=path, split=None, fps=fps, subset=None)
        collection = open_collection(origin, short_side)
        source = VideoSource(collection, collection.videos, short_side)
        stored_inputs = [make_stored_input(source, index) for index in range(len(source))]
        stored_ids = {video.id for video in collection.videos}  # Damaged videos are listed too.
        return stored_inputs, [
            video for video in collection.skipped_videos if video.id not in stored_ids
        ]

    entries = tuple(tree.videos)
    skipped_videos = (*tree.skipped_videos, *tree.list_annotations_as_ignored())
    if not entries:
        listing = list_tree(tree, None, fps)
        entries, skipped_videos = listing.entries, listing.skipped_videos
    inputs = []
    for entry in entries:
        is_explicit = entry.path == path
        named_entry = replace(entry, id=os.fspath(user_path)) if is_explicit else entry
        video = make_entry_input(named_entry, short_side, item_count * len(entries))
        inputs.append(video._replace(source=entry, is_explicit=is_explicit))
    return inputs, skipped_videos


def _make_random_access_input(
    video_id: str,
    get_times: Callable[[], np.ndarray],
    read_encoded: _EncodedFrameReader,
    short_side: int,
    source: Video | tuple[np.ndarray, float],
) -> VideoInput:
    end_time = source.duration if isinstance(source, Video) else len(source[0]) / source[1]

    def read_frames(select_frames: FrameSelector) -> SelectedFrames:
        frame_indices = select_displayed_frames(select_frames, get_times(), end_time)
        return frame_indices, read_encoded(frame_indices)

    def iter_chunks() -> Iterator[FrameChunk]:
        times = get_times()
        read_image = _make_sequential_reader(source, read_encoded)
        end_times = np.append(times[1:], end_time)
        for start in range(0, len(times), FRAMES_PER_RECORD):
            frame_indices = range(start, min(start + FRAMES_PER_RECORD, len(times)))
            jpegs = list(map(read_image, frame_indices))
            yield FrameChunk(start, jpegs, times[frame_indices], end_times[frame_indices[-1]])

    def render_frame(read_image: Callable[[int], bytes], frame_index: int) -> np.ndarray:
        encoded = read_image(frame_index)
        rgb = np.empty((*read_image_size(encoded), 3), np.uint8)
        decode_into(encoded, rgb)
        return rgb

    def iter_frames(*_intervals: float) -> Generator[Frame]:
        read_image = _make_sequential_reader(source, read_encoded)
        times = get_times()
        durations = np.diff(times, append=end_time)
        return (
            Frame(time, functools.partial(render_frame, read_image, index), None, durations[index])
            for index, time in enumerate(times)
        )

    return VideoInput(
        id=video_id,
        read_frames=read_frames,
        iter_chunks=iter_chunks,
        iter_frames=iter_frames,
        short_side=short_side,
        source=source,
        damage=DamageReport(),
    )


def _make_sequential_reader(
    source: object, read_encoded: _EncodedFrameReader
) -> Callable[[int], bytes]:
    """Returns a function that reads one encoded frame. A stored video is read record by record."""
    if not isinstance(source, Video):
        return lambda frame_index: read_encoded(np.array([frame_index]))[frame_index]
    bounds = [*(record.first_frame for record in source.records), source.frame_count]

    @functools.lru_cache(2)
    def read_record_frames(record_index: int) -> dict[int, bytes]:
        return read_encoded(np.arange(bounds[record_index], bounds[record_index + 1]))

    def read_image(frame_index: int) -> bytes:
        return read_record_frames(bisect.bisect_right(bounds, frame_index) - 1)[frame_index]

    return read_image


def _choose_thread_count(concurrent_video_count: int) -> int:
    return min(max(get_core_count() // concurrent_video_count, 1), _MAX_DECODER_THREAD_COUNT)


def _iter_entry_frames(
    entry: Entry,
    damage: DamageReport,
    short_side: int,
    concurrent_video_count: int,
    *intervals: float,
) -> Generator[Frame]:
    skipped_pts: Sequence[int] = ()
    if intervals and is_local(entry.path):  # Planning would download a remote file a second time.
        with open_reader(entry) as reader:
            plan = reader.plan_decoding(functools.partial(find_sampled_indices, intervals))
        skipped_pts = plan.skipped_pts
    with open_reader(entry, _choose_thread_count(concurrent_video_count), skipped_pts) as reader:
        frame_count = 0
        for frame in reader.iter_frames(short_side):
            frame_count += 1
            yield frame
    damage.record(entry.id, frame_count, reader.corruption_reason)


def _iter_entry_chunks(
    entry: Entry, damage: DamageReport, short_side: int, concurrent_video_count: int
) -> Iterator[FrameChunk]:
    with open_reader(entry, _choose_thread_count(concurrent_video_count)) as reader:
        for chunk in iter_frame_chunks(reader, short_side):
            yield chunk
    damage.record(entry.id, chunk.first_frame + len(chunk.jpegs), reader.corruption_reason)


def _read_entry_frames(
    entry: Entry,
    damage: DamageReport,
    short_side: int,
    concurrent_video_count: int,
    select_frames: FrameSelector,
) -> SelectedFrames:
    """Decodes the frames selected from packet timestamps, and retries if the frame times differ."""
    with open_reader(entry) as reader:
        expected_count, selected_indices, skipped_pts = reader.plan_decoding(
            lambda times, end_time: _select_as_stored(
                select_frames, make_strictly_increasing(times), end_time
            )
        )
    thread_count = _choose_thread_count(concurrent_video_count)
    while True:
        with open_reader(entry, thread_count, skipped_pts) as reader:
            chunks = list(iter_frame_chunks(reader, short_side, selected_indices=selected_indices))
        times = np.concatenate([chunk.times for chunk in chunks])
        frame_indices = _select_as_stored(select_frames, times, chunks[-1].end_time)
        required_indices = frame_indices.ravel().tolist()
        is_plan_valid = not skipped_pts or (
            len(times) == expected_count and not reader.corruption_reason
        )
        if is_plan_valid and selected_indices.issuperset(required_indices):
            damage.record(entry.id, len(times), reader.corruption_reason)
            jpegs = [jpeg for chunk in chunks for jpeg in chunk.jpegs]
            return frame_indices, {index: jpegs[index] for index in required_indices}
        selected_indices = selected_indices.union(required_indices)
        skipped_pts = ()


def _validate_video_array(frames: np.ndarray, fps: float | None) -> tuple[np.ndarray, float]:
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[-1] != 3 or not frames.size:
        raise InputError(
            "A video array must be uint8 RGB of shape [frames, height, width, 3], not "
            f"{frames.dtype} of shape {list(frames.shape)}."
        )
    if fps is None:
        raise InputError("Clips are sampled by time, so pass the array's frame rate as fps=.")
    if reason := limits.describe_size_violation(*frames.shape[1:3]):
        raise InputError(f"A video array cannot be read: {reason}.")
    if len(frames) - 1 > limits.MAX_DURATION_SECONDS * fps:
        raise InputError(
            f"A video array cannot be read at fps={fps:g}: {limits.DURATION_LIMIT_MESSAGE}."
        )
    return frames, fps


def _encode_frames(
    frames: np.ndarray, short_side: int, frame_indices: np.ndarray
) -> dict[int, bytes]:
    distinct_indices = set(frame_indices.ravel().tolist())
    return {index: encode_scaled_jpeg(frames[index], short_side) for index in distinct_indices}


def _select_as_stored(
    select_frames: FrameSelector, times: np.ndarray, end_time: float
) -> np.ndarray:
    """Selects from the frame times that the same video would have after preparation."""
    fps, variable_frame_times = infer_frame_timing(times, end_time=end_time)
    stored_times = np.array(variable_frame_times or np.arange(len(times)) / fps)
    return select_displayed_frames(select_frames, stored_times, len(times) / fps)
