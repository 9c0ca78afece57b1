"""Parses and encodes the records of each YouTube-8M release, and locates their feature bytes."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.records import protos
from data_pipelines.youtube8m.quantization import dequantize

OFFICIAL_FEATURE_SPACE = "youtube8m"
"""The identifier of the officially released features' space."""
CLASS_COUNT_BY_RELEASE = {2016: 4800, 2017: 4716, 2018: 3862}
FRAMES_PER_SEGMENT = 5
FLOAT32_BYTES = 4

_FEATURE_SPACE_KEY = "feature_space"
_DIGEST_KEY = "source_digest"
_SEGMENT_STARTS_KEY = "segment_start_times"
_SEGMENT_ENDS_KEY = "segment_end_times"
_SEGMENT_LABELS_KEY = "segment_labels"
_SEGMENT_SCORES_KEY = "segment_scores"
_MAX_CLASS_COUNT = 2**20
_POSITIVE_RATING_THRESHOLD = 0.5
_SEARCH_PREFIX_BYTES = 32


class Schema(NamedTuple):
    """The properties that all records of a shard share.

    Attributes:
        space: The identifier of the feature space.
        release: The year of the official release, or 0 for records that `extract` wrote.
        has_frames: True for frame-level records, and False for video-level records.
        rgb: The dimension of the RGB features.
        audio: The dimension of the audio features, or 0 without audio.
    """

    space: str
    release: int
    has_frames: bool
    rgb: int
    audio: int

    def __str__(self) -> str:
        origin = self.release or f"extracted ({self.space})"
        level = "frame" if self.has_frames else "video"
        return f"{origin} {level}-level records of {self.rgb} + {self.audio} values"


class ParsedRecord(NamedTuple):
    """The metadata of a record, and the location of its features.

    Attributes:
        schema: The record's schema.
        id: The video id.
        digest: A 64-bit hash that identifies the video at both record levels.
        frame_count: The number of frames, which is 1 for a video-level record.
        rgb_offset: The byte offset of the RGB features in the payload, or 0 if absent.
        audio_offset: The byte offset of the audio features in the payload, or 0 if absent.
        labels: The sorted class indices.
        ratings: The segment ratings, as (start, class index, is positive).
    """

    schema: Schema
    id: bytes
    digest: int
    frame_count: int
    rgb_offset: int
    audio_offset: int
    labels: list[int]
    ratings: list[tuple[int, int, bool]]


class _FeatureLayout(NamedTuple):
    """The location and shape of one modality's features in a payload."""

    offset: int = 0
    frame_count: int = 0
    feature_dim: int = 0


def parse_record(payload: bytes) -> ParsedRecord:
    """Parses a record of any release and level.

    Args:
        payload: A serialized `Example` or `SequenceExample`.

    Raises:
        DecodeError: If `payload` is not a valid protobuf message.
        ValueError: If the message is not a valid YouTube-8M record.
    """
    # An Example parses as a SequenceExample without feature lists.
    record = protos.parse_sequence_example(payload)
    context = record.context.feature
    feature_lists = record.feature_lists.feature_list
    is_2016 = "inc3" in feature_lists or "mean_inc3" in context
    rgb_key = "inc3" if is_2016 else "rgb"
    has_frames = rgb_key in feature_lists
    if has_frames:
        rgb = _locate_frames(payload, feature_lists[rgb_key])
        audio = _locate_frames(payload, feature_lists["audio"])
    else:
        rgb = _locate_mean(payload, context[f"mean_{rgb_key}"])
        audio = _locate_mean(payload, context["mean_audio"])
        if not rgb.feature_dim:
            raise ValueError("it has neither 'mean_rgb' nor 'rgb'")
    release = 2016 if is_2016 else 2018 if "id" in context else 2017
    video_id = b"".join(context["id" if "id" in context else "video_id"].bytes_list.value)
    if not video_id:
        raise ValueError("it has no 'id' or 'video_id'")

    labels = sorted(set(context["labels"].int64_list.value))
    if _FEATURE_SPACE_KEY in context:
        feature_space = b"".join(context[_FEATURE_SPACE_KEY].bytes_list.value).decode()
        digest = b"".join(context[_DIGEST_KEY].bytes_list.value)
        release = 0
    else:
        feature_space = OFFICIAL_FEATURE_SPACE
        # The features are not hashed, since a video must have the same digest at both levels.
        digest = hashlib.sha256(video_id + str(labels).encode()).digest()
    ratings = _parse_ratings(context) if _SEGMENT_STARTS_KEY in context else []
    indices = labels + [index for rating in ratings for index in rating[:2]]
    if indices and not 0 <= min(indices) <= max(indices) < _MAX_CLASS_COUNT:
        raise ValueError(f"a label or segment start is out of range [0, {_MAX_CLASS_COUNT})")
    return ParsedRecord(
        schema=Schema(
            space=feature_space,
            release=release,
            has_frames=has_frames,
            rgb=rgb.feature_dim,
            audio=audio.feature_dim,
        ),
        id=video_id,
        digest=int.from_bytes(digest[:8]),
        frame_count=min(rgb.frame_count, audio.frame_count or rgb.frame_count),
        rgb_offset=rgb.offset,
        audio_offset=audio.offset,
        labels=labels,
        ratings=ratings,
    )


@functools.cache
def compute_frame_stride(feature_dim: int) -> int:
    """Returns the serialized size of a frame in bytes: a protobuf header, then its codes.

    Args:
        feature_dim: The number of codes per frame.
    """
    feature_list = protos.parse_sequence_example().feature_lists.feature_list["rgb"]
    feature_list.feature.add().bytes_list.value.append(bytes(feature_dim))
    return feature_list.ByteSize()


def encode_record(
    video_id: str,
    labels: Sequence[int],
    rgb: np.ndarray,
    audio: np.ndarray | None = None,
    *,
    has_frames: bool,
    ratings: Sequence[tuple[int, int, bool]] = (),
    provenance: tuple[str, str] | None = None,
) -> bytes:
    """Serializes a record in the 2018 schema.

    Args:
        video_id: The video id.
        labels: The class indices.
        rgb: uint8 RGB codes of shape [T, D_rgb], one row per second.
        audio: uint8 audio codes of shape [T, D_audio], or None.
        has_frames: If True, stores every frame. Otherwise, stores the dequantized mean.
        ratings: The segment ratings, as (start, class index, is positive).
        provenance: For extracted features, the feature space and the video's hex digest.
    """
    record = protos.parse_sequence_example()
    context = record.context.feature
    context["id"].bytes_list.value.append(video_id.encode(errors="replace"))
    context["labels"].int64_list.value.extend(sorted(labels))
    if provenance:
        feature_space, hex_digest = provenance
        context[_FEATURE_SPACE_KEY].bytes_list.value.append(feature_space.encode())
        context[_DIGEST_KEY].bytes_list.value.append(bytes.fromhex(hex_digest))
    for start, label, is_positive in ratings:
        context[_SEGMENT_STARTS_KEY].int64_list.value.append(start)
        context[_SEGMENT_ENDS_KEY].int64_list.value.append(start + FRAMES_PER_SEGMENT)
        context[_SEGMENT_LABELS_KEY].int64_list.value.append(label)
        context[_SEGMENT_SCORES_KEY].float_list.value.append(float(is_positive))
    for key, codes in ("rgb", rgb), ("audio", audio):
        if codes is None:
            continue
        if has_frames:
            frames = record.feature_lists.feature_list[key].feature
            for row in codes:
                frames.add().bytes_list.value.append(row.tobytes())
        else:
            context[f"mean_{key}"].float_list.value.extend(dequantize(codes.mean(0)).tolist())
    return record.SerializeToString(deterministic=True)


def _locate_mean(payload: bytes, feature: Any) -> _FeatureLayout:
    """Locates the float32 values of the `Feature` message `feature` in `payload`."""
    feature_dim = len(feature.float_list.value)
    if not feature_dim:
        return _FeatureLayout()
    serialized = feature.SerializeToString()[-FLOAT32_BYTES * feature_dim :]
    if not np.isfinite(np.frombuffer(serialized, "<f4")).all():
        raise ValueError("its features are not all finite")
    return _FeatureLayout(_find_offset(payload, serialized), frame_count=1, feature_dim=feature_dim)


def _locate_frames(payload: bytes, feature_list: Any) -> _FeatureLayout:
    """Locates the first frame's codes of the `FeatureList` message `feature_list` in `payload`."""
    frame_count = len(feature_list.feature)
    if not frame_count:
        return _FeatureLayout()
    feature_dim = len(b"".join(feature_list.feature[0].bytes_list.value))
    serialized = feature_list.SerializeToString()
    stride = compute_frame_stride(feature_dim)
    if feature_dim and len(serialized) == frame_count * stride:
        headers = np.frombuffer(serialized, np.uint8).reshape(frame_count, stride)[:, :-feature_dim]
        if (headers == headers[0]).all():
            offset = _find_offset(payload, serialized) + stride - feature_dim
            return _FeatureLayout(offset, frame_count, feature_dim)
    raise ValueError("its frames are not byte strings of equal length")


def _find_offset(payload: bytes, substring: bytes) -> int:
    # Searching for the entire substring would take longer than parsing the record.
    prefix = substring[:_SEARCH_PREFIX_BYTES]
    offset = payload.find(prefix)
    while offset >= 0 and not payload.startswith(substring, offset):
        offset = payload.find(prefix, offset + 1)
    if offset < 0:
        raise ValueError("its features do not use TensorFlow's packed encoding")
    return offset


def _parse_ratings(context: Any) -> list[tuple[int, int, bool]]:
    """Returns sorted (start, class index, is positive) tuples. The last duplicate is kept."""
    starts = context[_SEGMENT_STARTS_KEY].int64_list.value
    labels = context[_SEGMENT_LABELS_KEY].int64_list.value
    scores = context[_SEGMENT_SCORES_KEY].float_list.value
    if not len(starts) == len(labels) == len(scores):
        raise ValueError(
            f"it has {len(starts)} segment starts, {len(labels)} segment labels and "
            f"{len(scores)} segment scores"
        )
    ratings = {
        (start, label): score > _POSITIVE_RATING_THRESHOLD
        for start, label, score in zip(starts, labels, scores, strict=True)
    }
    return sorted((start, label, is_positive) for (start, label), is_positive in ratings.items())
