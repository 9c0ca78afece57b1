"""Validates each shard once, and caches an index of its ids, labels and byte offsets."""

import io
import json
from collections.abc import Collection, Sequence
from typing import NamedTuple

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.records import tfrecord
from data_pipelines.records.shard_index import IndexFormat, load_indexes
from data_pipelines.youtube8m.schema import Schema, parse_record

_FORMAT_VERSION = 1
ROW_DTYPE = np.dtype(
    [
        ("position", "<i8"),  # The record's byte offset in the shard.
        ("digest", "<u8"),
        ("length", "<u4"),  # The payload's size in bytes.
        ("checksum", "<u4"),
        ("frames", "<u4"),  # The frame count.
        # The field names are stored in cached indexes, so they cannot change.
        ("rgb_at", "<u4"),  # The byte offset of the RGB features in the payload, or 0 if absent.
        ("audio_at", "<u4"),  # The byte offset of the audio features, or 0 if absent.
        ("labels", "<u4"),  # The record's element counts in `ShardIndex.labels` and `.ratings`.
        ("ratings", "<u4"),
    ]
)


class ShardIndex(NamedTuple):
    """The metadata of the N records of a shard.

    Attributes:
        schema: The schema of the records, or None if no record has features.
        rows: A `ROW_DTYPE` entry per record, of shape [N].
        ids: The video ids as byte strings, of shape [N].
        labels: The concatenated class indices of all records, of shape [L].
        ratings: The concatenated (start, class index, is positive) ratings, of shape [R, 3].
    """

    schema: Schema | None
    rows: np.ndarray
    ids: np.ndarray
    labels: np.ndarray
    ratings: np.ndarray


def load_shard_indexes(
    paths: Sequence[str], mirrored_paths: Collection[str] = ()
) -> list[ShardIndex]:
    """Returns the index of each shard, building those that are not cached.

    Args:
        paths: The paths of the shards.
        mirrored_paths: The remote shards to read from a local copy.
    """
    index_format = IndexFormat(["youtube8m", _FORMAT_VERSION], _build_index_bytes, _decode_index)
    indexes = load_indexes(paths, index_format, mirrored_paths)
    for path, index in zip(paths, indexes, strict=True):
        if not len(index.rows):
            log.warning("%s is empty. If it should contain videos, download it again.", path)
    return indexes


def build_shard_index(path: str) -> ShardIndex:
    """Scans a shard and returns its index, without using the cache.

    Args:
        path: The path of the shard.

    Raises:
        InputError: If a record is corrupt or invalid, or its schema differs from earlier records.
    """
    schema = None
    rows = []
    ids = []
    labels = []
    ratings = []
    for position, payload in tfrecord.scan_records(path):
        try:
            record = parse_record(payload)
            if record.frame_count:
                schema = _merge_schemas(schema, record.schema)
        except (DecodeError, ValueError) as error:
            raise InputError(
                f"{path} has an invalid YouTube-8M record at byte {position}: {error}."
            ) from None
        rows.append(
            (
                position,
                record.digest,
                len(payload),
                google_crc32c.value(payload),
                record.frame_count,
                record.rgb_offset,
                record.audio_offset,
                len(record.labels),
                len(record.ratings),
            )
        )
        ids.append(record.id)
        labels += record.labels
        ratings += record.ratings
    return ShardIndex(
        schema=schema,
        rows=np.array(rows, ROW_DTYPE),
        ids=np.array(ids, "S"),
        labels=np.array(labels, np.int32),
        ratings=np.array(ratings, np.int32).reshape(-1, 3),
    )


def _merge_schemas(previous: Schema | None, current: Schema) -> Schema:
    """Returns the schema with audio. Records may differ only in whether they have audio."""
    if previous in (None, current, current._replace(audio=0)):
        return current
    if previous and previous._replace(audio=0) == current:
        return previous
    raise ValueError(f"the schema changes from {previous} to {current}")


def _build_index_bytes(path: str, readable_path: str) -> bytes:
    index = build_shard_index(readable_path)
    buffer = io.BytesIO()
    buffer.write(f"{json.dumps(index.schema)}\n".encode())
    for array in index[1:]:  # An .npz file would add the cost of opening an archive per shard.
        np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def _decode_index(content: bytes) -> ShardIndex:
    buffer = io.BytesIO(content)
    schema_fields = json.loads(buffer.readline())
    arrays = (np.load(buffer, allow_pickle=False) for _ in ShardIndex._fields[1:])
    return ShardIndex(schema_fields and Schema(*schema_fields), *arrays)
