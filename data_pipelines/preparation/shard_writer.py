"""Writes one shard of DMVR records, decoding videos or copying frames from outdated shards."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from etils import epath

from data_pipelines.common.concurrency import raise_if_cancelled
from data_pipelines.decoding.base import DECODER_VERSION, UnreadableVideoError
from data_pipelines.decoding.jpeg import read_image_size
from data_pipelines.metadata import (
    UNBOUNDED_END_SECONDS,
    Entry,
    RecordLocation,
    SkippedVideo,
    Video,
    infer_frame_timing,
)
from data_pipelines.preparation import manifest
from data_pipelines.preparation.manifest import ShardIndex
from data_pipelines.preparation.scene_signatures import SignatureBuilder
from data_pipelines.records import dmvr, tfrecord
from data_pipelines.storage import atomic, cache, filesystem
from data_pipelines.storage.paths import is_local
from data_pipelines.video_reader import FrameChunk, iter_frame_chunks, open_reader, uses_entry_fps


@dataclass(frozen=True)
class VideoTask:
    """A video to store in a shard.

    Attributes:
        entry: The raw video.
        label_indices: The class index of each of the video's labels.
        source_fingerprint: Identifies the frames. Changes with the source files, the time range,
            the frame size and the decoder's version.
        unversioned_fingerprint: The `source_fingerprint` that release 0.1.0 computed.
        change_fingerprint: The result of `compute_change_fingerprint`.
        source_bytes: The total size of the source files.
        stored_video: The same frames in an outdated shard, to copy instead of decoding.
    """

    entry: Entry
    label_indices: dict[str, int]
    source_fingerprint: str
    unversioned_fingerprint: str
    change_fingerprint: str
    source_bytes: int
    stored_video: Video | None = None

    @property
    def key(self) -> str:
        """A fingerprint of everything stored for the video: frames, labels, split and group."""
        return cache.compute_fingerprint(
            [self.source_fingerprint, self.label_indices, self.entry.split, self.entry.group]
        )


def make_task(entry: Entry, class_indices: dict[str, int], short_side: int) -> VideoTask:
    """Returns the task for a video. Reads file metadata, and at most the file's header.

    Args:
        entry: The raw video.
        class_indices: The index of every class, by name.
        short_side: The maximum length of the frames' shorter side, in pixels.
    """
    versions = stat_source_files(entry)
    stats = [(version.size, version.mtime_ns) for version in versions]
    frame_selection: list[Any] = [
        entry.start,
        entry.end,
        entry.frame_names,
        entry.frame_names and float(entry.fps),
    ]
    if entry.record:
        frame_selection += [entry.record, float(entry.fps)]
    fingerprint = cache.compute_fingerprint([entry.id, stats, frame_selection, short_side])
    unversioned_fingerprint = fingerprint
    if entry.start or not (entry.frame_names or entry.record):  # Else the images are the frames.
        applied_fps = uses_entry_fps(entry) and float(entry.fps)
        fingerprint = cache.compute_fingerprint([fingerprint, DECODER_VERSION, applied_fps])
    return VideoTask(
        entry=entry,
        label_indices={label: class_indices[label] for label in entry.labels},
        source_fingerprint=fingerprint,
        unversioned_fingerprint=unversioned_fingerprint,
        change_fingerprint=compute_change_fingerprint(versions),
        source_bytes=sum(version.size for version in versions),
    )


def write_shard(
    shard_path: epath.Path, tasks: list[VideoTask], short_side: int, thread_count: int
) -> tuple[str, ShardIndex]:
    """Writes a shard and then its index, so that any shard with an index is complete.

    Two workers may write the same shard concurrently, as when a cluster retries a slow task.

    Args:
        shard_path: The output path.
        tasks: The videos to store. Unreadable videos are listed in the index as skipped.
        short_side: The maximum length of the frames' shorter side, in pixels.
        thread_count: The number of decoder threads.

    Returns:
        The shard's file name and its index.
    """
    index = ShardIndex({}, [])
    with (
        atomic.replace_file(shard_path, is_shared=True) as temporary_path,
        _open_seekable_output(temporary_path) as file,
    ):
        for task in tasks:
            start_offset = file.tell()
            try:
                index.videos[task.key] = _write_video_records(
                    task, file, shard_path, short_side=short_side, thread_count=thread_count
                )
            except UnreadableVideoError as error:
                index.skipped_videos.append(SkippedVideo(task.entry.id, str(error)))
                file.truncate(file.seek(start_offset))
        shard_bytes = file.tell()
    manifest.write_index(shard_path, shard_bytes, index)
    return shard_path.name, index


@contextlib.contextmanager
def _open_seekable_output(path: epath.Path) -> Iterator[IO[bytes]]:
    """Buffers remote output locally: a video may fail midway, and an upload cannot be truncated."""
    if is_local(path):
        with path.open("wb") as file:
            yield file
        return
    with tempfile.TemporaryFile() as file:
        yield file
        file.seek(0)
        with path.open("wb") as upload:
            shutil.copyfileobj(file, upload)


def _write_video_records(
    task: VideoTask, file: IO[bytes], shard_path: epath.Path, short_side: int, thread_count: int
) -> Video:
    entry = task.entry

    def write_chunk(chunk: FrameChunk, start_time: float) -> RecordLocation:
        raise_if_cancelled()
        payload, table_offset = dmvr.encode_record(
            entry.id, task.label_indices, chunk.first_frame, chunk.jpegs, chunk.times - start_time
        )
        location = RecordLocation(shard_path.name, file.tell(), chunk.first_frame, table_offset)
        tfrecord.write_record(file, payload)
        return location

    if task.stored_video:
        stored_chunks = _read_stored_chunks(shard_path.parent, task.stored_video)
        records = [write_chunk(chunk, 0.0) for chunk in stored_chunks]
        video = dataclasses.replace(task.stored_video, records=tuple(records))
    else:
        records = []
        chunk_times = []
        signature_builder = SignatureBuilder()
        with open_reader(entry, thread_count) as reader:
            for chunk in iter_frame_chunks(
                reader, short_side, on_frame=signature_builder.add_frame
            ):
                chunk_times.append(chunk.times)
                records.append(write_chunk(chunk, chunk_times[0][0]))
        fps, variable_frame_times = infer_frame_timing(
            np.concatenate(chunk_times), end_time=chunk.end_time
        )
        video = Video(
            id=entry.id,
            frame_count=sum(map(len, chunk_times)),
            fps=fps,
            size=reader.size,
            stored_size=read_image_size(chunk.jpegs[0]),
            digest=compute_source_digest(entry),
            records=tuple(records),
            variable_frame_times=variable_frame_times,
            decode_error=reader.corruption_reason,
            source_fingerprint=task.source_fingerprint,
            source_range=compute_source_range(entry),
            scene_signature=signature_builder.build(),
            change_fingerprint=task.change_fingerprint,
        )
    return dataclasses.replace(video, labels=entry.labels, split=entry.split, group=entry.group)


def _read_stored_chunks(directory: epath.Path, video: Video) -> Iterator[FrameChunk]:
    stops = [record.first_frame for record in video.records[1:]] + [video.frame_count]
    for record, stop in zip(video.records, stops, strict=True):
        payload = tfrecord.read_record(directory / record.file, record.position)
        jpegs = dmvr.extract_encoded_frames(payload, None, range(stop - record.first_frame))
        times = np.append(video.get_frame_times(record.first_frame, stop + 1), video.duration)
        yield FrameChunk(record.first_frame, jpegs, times[: len(jpegs)], times[len(jpegs)])


def _list_source_files(entry: Entry) -> list[str]:
    return [os.path.join(entry.path, name) for name in entry.frame_names] or [entry.path]


def stat_source_files(entry: Entry) -> list[filesystem.FileVersion]:
    """Returns the version of each of a video's source files.

    Args:
        entry: The raw video. A TFDS record counts as an equal fraction of its shard's size.
    """
    if entry.record:
        version = filesystem.get_file_version(entry.path)
        return [version._replace(size=version.size // entry.record.shard_video_count)]
    return [filesystem.get_file_version(path) for path in _list_source_files(entry)]


def compute_change_fingerprint(versions: list[filesystem.FileVersion]) -> str:
    """Returns a fingerprint of files' status change times, or "" if they have none.

    If it changes while the sizes and modification times do not, only a digest can tell whether the
    files were replaced, or merely copied or renamed.

    Args:
        versions: The result of `stat_source_files`.
    """
    change_times = [version.ctime_ns for version in versions]
    return cache.compute_fingerprint(change_times) if any(change_times) else ""


def compute_source_digest(entry: Entry) -> str:
    """Hashes a video's source files and time range.

    Unlike a hash of the decoded frames, this is the same at every frame size and on every machine.

    Args:
        entry: The raw video.
    """
    if entry.record:
        return entry.record.digest
    file_digests = filesystem.compute_file_digests(_list_source_files(entry))
    return cache.compute_fingerprint([file_digests, entry.start or 0.0, entry.end])


def compute_digest_with_fps(entry: Entry) -> str:
    """Returns a source digest that also covers the frame rate of a video that states none.

    When frames are sampled by time, the same images at another rate are a different video.

    Args:
        entry: The raw video.
    """
    digest = compute_source_digest(entry)
    return (
        cache.compute_fingerprint([digest, float(entry.fps)]) if uses_entry_fps(entry) else digest
    )


def compute_source_range(entry: Entry) -> tuple[str, float, float] | None:
    """Returns the full video's digest and the entry's start and end, or None for a full video.

    Args:
        entry: The raw video.
    """
    if not entry.start and not entry.end:
        return None
    full_entry = dataclasses.replace(entry, start=None, end=None)
    return compute_source_digest(full_entry), entry.start or 0.0, entry.end or UNBOUNDED_END_SECONDS
