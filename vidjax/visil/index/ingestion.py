"""Encodes videos for an index, and checks whether indexed videos still match their files."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from data_pipelines.common.logging import log, make_progress_bar
from data_pipelines.datasets.inference_inputs import VideoInput
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.discovery.scan import find_frame_sequence
from data_pipelines.metadata import DEFAULT_FPS, Entry, Video
from data_pipelines.preparation.shard_writer import (
    compute_change_fingerprint,
    compute_digest_with_fps,
    stat_source_files,
)
from data_pipelines.storage import cache, filesystem
from data_pipelines.storage.limits import MAX_DURATION_SECONDS
from data_pipelines.video_reader import uses_entry_fps
from vidjax.visil.deduplication.motion_signature import SAMPLES_PER_SECOND, MotionRecorder
from vidjax.visil.index.store import IndexItem, IndexStore
from vidjax.visil.model import SimilarityModel


class EncodedVideo(NamedTuple):
    """A video in the form that an index stores.

    Attributes:
        item: The video's metadata.
        codes: Quantized region vectors: int8 of shape [T, R, D], at one frame per second.
        motion: The motion signature: int8 of shape [T, SAMPLES_PER_SECOND, DCT_SIZE**2].
    """

    item: IndexItem
    codes: np.ndarray
    motion: np.ndarray


def make_item(video: VideoInput) -> IndexItem:
    """Returns an item with the fields that are known without opening the video.

    Args:
        video: A file, a frame directory, a stored video or an array.
    """
    entry = video.source
    if not isinstance(entry, Entry):
        return IndexItem(id=video.id, path=None, root=video.collection_directory)
    has_relative_id = not video.is_explicit and entry.path.endswith(os.sep + entry.id)
    return IndexItem(
        id=video.id,
        path=entry.path,
        root=entry.path[: -len(entry.id) - 1] if has_relative_id else os.path.dirname(entry.path),
        time_range=f"{entry.start or 0:.3f}-{entry.end}" if entry.start or entry.end else "",
        stat_fingerprint=_compute_stat_fingerprint(entry),
        byte_count=sum(version.size for version in stat_source_files(entry)),
    )


def encode_videos(
    model: SimilarityModel,
    videos: Sequence[VideoInput],
    store: IndexStore,
    *,
    index_by_digest: Mapping[str, int],
    as_queries: bool = False,
) -> Iterator[tuple[VideoInput, EncodedVideo | UnreadableVideoError]]:
    """Yields each video with its encoding, or with its decoding error.

    Args:
        model: The model that computes the codes.
        videos: The videos to encode.
        store: The index to reuse encodings from.
        index_by_digest: Video indices in `store`. Videos with these digests are not decoded.
        as_queries: If True, decodes only the sampled frames. Otherwise decodes every frame, because
            duplicate detection must know whether a file is corrupt.
    """
    intervals = (model.extractor.interval, 1 / SAMPLES_PER_SECOND) if as_queries else ()
    # By position in `videos`: the item, and either its recorder or the video index of its encoding.
    pending_items: dict[int, tuple[IndexItem, MotionRecorder | int]] = {}

    def read_clips(position: int) -> Iterator[np.ndarray]:
        video = videos[position]
        item = msgspec.structs.replace(make_item(video), digest=_compute_digest(video))
        source = index_by_digest.get(item.digest, MotionRecorder())
        pending_items[position] = item, source
        if isinstance(source, MotionRecorder):
            frames = source.record_frames(video.iter_frames(*intervals), MAX_DURATION_SECONDS)
            yield from model.extractor.iter_clips(frames)

    results = model.extractor.extract_regions(range(len(videos)), read_clips, model.encode)
    with make_progress_bar("Reading", len(videos), "video", delay=1) as bar:
        for position, codes in results:
            item, source = pending_items.pop(position)
            if isinstance(codes, UnreadableVideoError):
                yield videos[position], codes
            elif isinstance(source, MotionRecorder):
                yield videos[position], _make_encoded_video(item, codes, source)
            else:
                report_stored_damage(videos[position], store.items[source])
                yield videos[position], _reuse_encoding(item, store, source)
            bar.update()


def report_stored_damage(video: VideoInput, item: IndexItem) -> None:
    """Logs a warning and sets `video.damage` if a video was corrupt when it was indexed.

    Args:
        video: A video that is not decoded, because the index has its encoding.
        item: The indexed video with the same content.
    """
    if item.is_corrupt and not video.damage.reason:
        video.damage.reason = f"damaged, kept {item.duration_seconds:.1f} s: truncated or corrupt"
        log.warning("%s: %s", video.id, video.damage.reason)


def is_source_missing(item: IndexItem) -> bool:
    """Returns whether a video's file or frame directory no longer exists.

    Args:
        item: An indexed video. A video without a path is never missing.
    """
    if not item.path or filesystem.is_file(item.path):
        return False
    return not (filesystem.is_dir(item.path) and make_entry(item).frame_names)


def is_outdated(item: IndexItem) -> bool:
    """Returns whether a video's file has been deleted or changed since it was indexed.

    Args:
        item: An indexed video. A video without a path is never outdated.
    """
    if not item.path:
        return False
    if is_source_missing(item):
        return True
    entry = make_entry(item)
    if _compute_stat_fingerprint(entry) == item.stat_fingerprint:
        return False
    if item.time_range:  # Its digest needs the exact range, which only an update has.
        mtime_fingerprint = _compute_mtime_fingerprint(stat_source_files(entry))
        return not item.stat_fingerprint.startswith(mtime_fingerprint)
    return compute_digest_with_fps(entry) != item.digest


def make_entry(item: IndexItem) -> Entry:
    """Returns an entry for a video's entire file or frame directory, ignoring its time range.

    Args:
        item: An indexed video that has a path.
    """
    assert item.path
    is_directory = filesystem.is_dir(item.path)
    frame_names = find_frame_sequence(filesystem.list_names(item.path)) if is_directory else ()
    fps = float(item.stat_fingerprint.partition("@")[2] or DEFAULT_FPS)
    return Entry(item.id, item.path, frame_names=frame_names, fps=fps)


def _make_encoded_video(
    item: IndexItem, codes: np.ndarray, recorder: MotionRecorder
) -> EncodedVideo:
    metadata = recorder.get_metadata()
    item = msgspec.structs.replace(
        item,
        frame_count=len(codes),
        duration_seconds=metadata.duration_seconds,
        size=metadata.size,
        content_fractions=metadata.content_fractions,
        is_corrupt=metadata.is_corrupt,
    )
    return EncodedVideo(item, codes, recorder.encode_motion(len(codes)))


def _reuse_encoding(item: IndexItem, store: IndexStore, video_index: int) -> EncodedVideo:
    """Returns the stored video at `video_index`, with the id and location of `item`."""
    item = msgspec.structs.replace(
        store.items[video_index],
        id=item.id,
        path=item.path,
        root=item.root,
        time_range=item.time_range,
        stat_fingerprint=item.stat_fingerprint,
    )
    codes = store.get_rows("codes", video_index)
    return EncodedVideo(item, codes, store.get_rows("motion", video_index))


def _compute_stat_fingerprint(entry: Entry) -> str:
    fps_suffix = f"@{float(entry.fps)}" if uses_entry_fps(entry) else ""
    versions = stat_source_files(entry)
    return _compute_mtime_fingerprint(versions) + compute_change_fingerprint(versions) + fps_suffix


def _compute_mtime_fingerprint(versions: Sequence[filesystem.FileVersion]) -> str:
    return cache.compute_fingerprint([(version.size, version.mtime_ns) for version in versions])


def _compute_digest(video: VideoInput) -> str:
    source = video.source
    if isinstance(source, Entry):
        return compute_digest_with_fps(source)
    if isinstance(source, Video):
        return cache.compute_fingerprint([source.digest, source.stored_size, source.fps])
    frames, fps = source
    content_digest = hashlib.sha256(np.ascontiguousarray(frames).data).hexdigest()
    return cache.compute_fingerprint([content_digest, frames.shape, fps])
