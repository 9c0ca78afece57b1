"""Computes the scene signatures of raw and stored videos, which a split groups them by."""

import dataclasses
import functools
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from data_pipelines.common.concurrency import map_shards, raise_if_cancelled
from data_pipelines.common.logging import make_progress_bar
from data_pipelines.common.resources import get_core_count
from data_pipelines.decoding.base import THUMBNAIL_SIZE, Frame, UnreadableVideoError
from data_pipelines.decoding.jpeg import open_image, resize_to_rgb
from data_pipelines.metadata import TRAIN, Entry, Video, VideoCollection
from data_pipelines.records.shard_index import IndexFormat, load_indexes_by_format
from data_pipelines.records.stored_frames import read_stored_frames
from data_pipelines.splits.group_index import GroupIndex
from data_pipelines.splits.holdout import (
    AUTOMATIC_HOLDOUT_NAME,
    DEFAULT_HOLDOUT_FRACTION,
    DatasetSplit,
    find_holdout_name,
    split_videos,
)
from data_pipelines.splits.signatures import (
    SIGNATURE_VERSION,
    FrameSampler,
    compute_signature,
    load_cached_scene_data,
    select_signature_frames,
)
from data_pipelines.video_reader import open_reader


class SignatureBuilder:
    """Computes a scene signature from a video's source frames, whatever size they are stored at."""

    def __init__(self) -> None:
        """Creates a builder that has seen no frame."""
        self._sampler = FrameSampler[np.ndarray]()

    def add_frame(self, frame: Frame) -> None:
        """Offers the next frame.

        Args:
            frame: A frame from `open_reader`.
        """
        assert frame.render_thumbnail
        self._sampler.add_frame(frame.render_thumbnail)

    def build(self) -> str:
        """Returns the signature of the frames that were added."""
        return compute_signature(np.stack(self._sampler.get_samples()))


def compute_entry_signatures(entries_by_digest: Mapping[str, Entry]) -> dict[str, str]:
    """Returns the scene signatures of raw videos by digest, decoding those that are not cached.

    Args:
        entries_by_digest: The raw videos. An unreadable one gets an empty signature.
    """
    signatures = {}
    jobs = list(entries_by_digest.items())
    with make_progress_bar("Comparing scenes", len(jobs), "video", delay=1) as progress_bar:
        for digest, signature in map_shards(_load_entry_signature, jobs, get_core_count()):
            signatures[digest] = signature
            progress_bar.update()
    return signatures


def _load_entry_signature(digest: str, entry: Entry) -> tuple[str, str]:
    def decode_entry() -> bytes:
        builder = SignatureBuilder()
        with open_reader(entry) as reader:
            for frame in reader.iter_frames(min(THUMBNAIL_SIZE)):
                raise_if_cancelled()
                builder.add_frame(frame)
            return builder.build().encode()

    try:
        return digest, load_cached_scene_data(digest, decode_entry).decode()
    except UnreadableVideoError:
        return digest, ""


def split_collection(
    collection: VideoCollection, holdout_fraction: float | None = None
) -> tuple[DatasetSplit, GroupIndex]:
    """Returns the split of stored videos, and the groups that it is based on.

    Args:
        collection: The stored videos.
        holdout_fraction: The size of the automatic holdout. If None, uses the collection's.
    """
    fraction = holdout_fraction or collection.holdout_fraction or DEFAULT_HOLDOUT_FRACTION
    if find_holdout_name(collection.videos) == AUTOMATIC_HOLDOUT_NAME:
        collection = add_missing_signatures(collection)
    split = split_videos(collection.videos, fraction)
    return split, GroupIndex.from_split(split, fraction)


def add_missing_signatures(collection: VideoCollection) -> VideoCollection:
    """Gives every training video a `scene_signature`, from its stored frames if it has none.

    TFDS and DMVR records and version 1 prepared directories have none. Each file's are cached, and
    divided among the hosts as shard indexes are, so every process of the cluster must call this.

    Args:
        collection: The stored videos.
    """
    videos_by_file = defaultdict[str, list[Video]](list)
    for video in collection.videos:
        if not video.scene_signature and video.split in (TRAIN, None):
            videos_by_file[video.records[0].file].append(video)
    if not videos_by_file:
        return collection
    formats = {
        os.path.join(collection.directory, file_name): IndexFormat(
            key=[SIGNATURE_VERSION, [[video.digest, video.stored_size] for video in videos]],
            build=functools.partial(
                _encode_signatures, collection.directory, collection.frames_key, videos
            ),
            decode=json.loads,
        )
        for file_name, videos in videos_by_file.items()
    }
    signatures = {
        video.id: signature
        for videos, file_signatures in zip(
            videos_by_file.values(), load_indexes_by_format(formats), strict=True
        )
        for video, signature in zip(videos, file_signatures, strict=True)
    }
    videos = tuple(
        dataclasses.replace(video, scene_signature=signatures.get(video.id, video.scene_signature))
        for video in collection.videos
    )
    return dataclasses.replace(collection, videos=videos)


def _encode_signatures(
    directory: str, frames_key: str | None, videos: Sequence[Video], *_shard_paths: str
) -> bytes:
    return json.dumps([_read_signature(directory, frames_key, video) for video in videos]).encode()


def _read_signature(directory: str, frames_key: str | None, video: Video) -> str:
    raise_if_cancelled()
    frame_indices = select_signature_frames(video.frame_count)
    thumbnails = []
    try:
        encoded_frames = read_stored_frames(directory, frames_key, video, frame_indices)
        for frame_index in frame_indices.tolist():
            with open_image(encoded_frames[frame_index]) as image:
                thumbnails.append(resize_to_rgb(image, THUMBNAIL_SIZE))
    except UnreadableVideoError:  # `VideoSource` reports a corrupt frame when it is read.
        return ""
    return compute_signature(np.stack(thumbnails))
