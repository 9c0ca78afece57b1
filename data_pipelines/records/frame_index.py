"""Indexes DMVR and TFDS record files once, so that their videos can be read in place."""

import dataclasses
import functools
import hashlib
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from data_pipelines.common.errors import InputError
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.decoding.jpeg import read_image_size
from data_pipelines.metadata import MAX_FPS, RecordLocation, SkippedVideo, Video, infer_frame_timing
from data_pipelines.records import dmvr, protos
from data_pipelines.records.readers import is_array_record, scan_records
from data_pipelines.records.shard_index import IndexFormat, load_indexes
from data_pipelines.storage import cache, limits
from data_pipelines.storage.paths import is_local

VERSION = 1
_TFDS_ID_KEYS = ("video_id", "id", "file_name", "filename")
_MAX_LISTED_REASONS = 3


class RecordLayout(NamedTuple):
    """How to interpret the records of a dataset.

    Attributes:
        fps: The frame rate of videos whose records specify none.
        frames_key: The feature that holds the frames in TFDS Examples, or None for DMVR's layout.
        label_key: The feature that holds the label indices.
    """

    fps: float
    frames_key: str | None = None
    label_key: str = dmvr.LABEL_INDEX_KEY


class FrameIndex(NamedTuple):
    """The videos in one or more record files.

    Attributes:
        videos: The readable videos. Their labels are class names if the records have names, and
            otherwise label indices in decimal.
        label_indices: The index of each label.
        skipped_videos: The unreadable videos.
    """

    videos: list[Video]
    label_indices: dict[str, int]
    skipped_videos: list[SkippedVideo]


class _ParsedRecord(NamedTuple):
    video_id: str
    frames: Sequence[bytes]
    labels: dict[str, int]
    times: np.ndarray
    first_frame: int = 0


def index_files(
    root: str, splits_by_path: dict[str, str | None], layout: RecordLayout
) -> FrameIndex:
    """Returns the merged index of record files, building each file's index unless it is cached.

    Args:
        root: The directory that the index's file paths are relative to.
        splits_by_path: The split of each record file.
        layout: How to interpret the records.

    Raises:
        InputError: If no record contains a readable video.
    """
    index_format = IndexFormat(
        key=[VERSION, root, layout],
        build=functools.partial(_build_index_bytes, root, layout),
        decode=_decode_index,
    )
    # ArrayRecord's reader accepts only local files.
    mirrored_paths = [
        path for path in splits_by_path if is_array_record(path) and not is_local(path)
    ]
    indexes = load_indexes(list(splits_by_path), index_format, mirrored_paths)
    merged_index = FrameIndex([], {}, [])
    used_ids = set()
    for index, split in zip(indexes, splits_by_path.values(), strict=True):
        merged_index.label_indices.update(index.label_indices)
        merged_index.skipped_videos.extend(index.skipped_videos)
        for video in index.videos:
            # Clips from one video share its ID, which becomes their group.
            qualified_id = f"{video.id}#{video.records[0].file}:{video.records[0].position}"
            unique_id = qualified_id if video.id in used_ids else video.id
            used_ids.add(video.id)
            merged_index.videos.append(
                dataclasses.replace(video, id=unique_id, split=split, group=video.id)
            )
    if not merged_index.videos:
        listed_videos = merged_index.skipped_videos[:_MAX_LISTED_REASONS]
        reasons = "".join(f" {video_id}: {reason}." for video_id, reason in listed_videos)
        raise InputError(f"The records in {root} contain no readable video.{reasons}")
    return merged_index


def _build_index_bytes(root: str, layout: RecordLayout, path: str, readable_path: str) -> bytes:
    index = _index_file(readable_path, os.path.relpath(path, root), layout)
    videos = [video.to_json() for video in index.videos]
    return json.dumps([videos, index.label_indices, index.skipped_videos]).encode()


def _decode_index(content: bytes) -> FrameIndex:
    videos, label_indices, skipped_videos = json.loads(content)
    return FrameIndex(
        videos=list(map(Video.from_json, videos)),
        label_indices=label_indices,
        skipped_videos=[SkippedVideo(*fields) for fields in skipped_videos],
    )


def _index_file(path: str, relative_path: str, layout: RecordLayout) -> FrameIndex:
    index = FrameIndex([], {}, [])
    record_times_per_video: list[list[np.ndarray]] = []
    parse_record = _parse_dmvr_record if layout.frames_key is None else _parse_tfds_record
    for record_index, (position, payload) in enumerate(scan_records(path)):
        default_id = f"{relative_path}#{record_index}"
        try:
            record = parse_record(payload, layout)
            size = read_image_size(record.frames[0])
        except UnreadableVideoError as error:
            index.skipped_videos.append(SkippedVideo(default_id, str(error)))
            continue
        except (DecodeError, IndexError):
            key = layout.frames_key or dmvr.FRAMES_KEY
            reason = f"no encoded frames under '{key}'"
            index.skipped_videos.append(SkippedVideo(default_id, reason))
            continue
        index.label_indices.update(record.labels)
        digest = hashlib.sha256(b"".join(record.frames)).hexdigest()[:16]
        video = Video(
            id=record.video_id or default_id,
            frame_count=0,
            fps=layout.fps,
            size=size,
            stored_size=size,
            digest=digest,
            records=(),
        )
        if record.first_frame and index.videos and index.videos[-1].id == video.id:
            video = index.videos.pop()  # `prepare` splits a long video into several records.
            digest = cache.compute_fingerprint([video.digest, digest])
        else:
            record_times_per_video.append([])
        record_times_per_video[-1].append(record.times)
        location = RecordLocation(relative_path, position, first_frame=video.frame_count)
        index.videos.append(
            dataclasses.replace(
                video,
                frame_count=video.frame_count + len(record.frames),
                records=(*video.records, location),
                labels=tuple(record.labels),
                digest=digest,
            )
        )
    videos = []
    for video, record_times in zip(index.videos, record_times_per_video, strict=True):
        times = np.sort(np.concatenate(record_times))
        if times[-1] - times[0] > limits.MAX_DURATION_SECONDS:
            index.skipped_videos.append(SkippedVideo(video.id, limits.DURATION_LIMIT_MESSAGE))
        else:
            fps, variable_times = infer_frame_timing(times, layout.fps)
            videos.append(dataclasses.replace(video, fps=fps, variable_frame_times=variable_times))
    return index._replace(videos=videos)


def _parse_dmvr_record(payload: bytes, layout: RecordLayout) -> _ParsedRecord:
    record = protos.parse_sequence_example(payload)
    context = record.context.feature
    feature_lists = record.feature_lists.feature_list
    frames = [feature.bytes_list.value[0] for feature in feature_lists[dmvr.FRAMES_KEY].feature]
    timestamps = [
        timestamp
        for feature in feature_lists[dmvr.TIMESTAMPS_KEY].feature
        for timestamp in feature.int64_list.value
    ]
    fps_feature = context[dmvr.FRAME_RATE_KEY]
    fps_candidates = (*fps_feature.float_list.value, *fps_feature.int64_list.value, layout.fps)
    if len(set(timestamps)) == len(timestamps) == len(frames):
        times = np.array(timestamps) / dmvr.TIMESTAMP_UNITS_PER_SECOND
    else:
        times = np.arange(len(frames)) / next(fps for fps in fps_candidates if 0 < fps < MAX_FPS)

    label_indices = [index for index in context[layout.label_key].int64_list.value if index >= 0]
    label_names = [
        text.decode(errors="replace") for text in context[dmvr.LABEL_TEXT_KEY].bytes_list.value
    ]
    if label_indices and len(label_names) != len(label_indices):
        label_names = [str(index) for index in label_indices]
    return _ParsedRecord(
        video_id=b"".join(context[dmvr.VIDEO_ID_KEY].bytes_list.value).decode(errors="replace"),
        frames=frames,
        labels=dict(zip(label_names, label_indices or [0] * len(label_names), strict=True)),
        times=times,
        first_frame=sum(context[dmvr.FIRST_FRAME_KEY].int64_list.value),
    )


def _parse_tfds_record(payload: bytes, layout: RecordLayout) -> _ParsedRecord:
    features = protos.parse_example(payload).features.feature
    frames = features[layout.frames_key].bytes_list.value
    ids = [value for key in _TFDS_ID_KEYS for value in features[key].bytes_list.value]
    label_indices = features[layout.label_key].int64_list.value
    return _ParsedRecord(
        video_id=ids[0].decode(errors="replace") if ids else "",
        frames=frames,
        labels={str(index): index for index in label_indices if index >= 0},
        times=np.arange(len(frames)) / layout.fps,
    )
