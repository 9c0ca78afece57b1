"""A table of each frame's byte range in its record, for reading a clip without the full record."""

from collections.abc import Sequence

import google_crc32c
import numpy as np

from data_pipelines.records import tfrecord
from data_pipelines.storage import filesystem

_ROW_DTYPE = np.dtype([("offset", "<u4"), ("length", "<u4"), ("checksum", "<u4")])
_MAX_FRAME_BYTES = 2**28


def make_placeholder(frame_count: int) -> bytes:
    """Returns bytes that reserve the table's space in a record. They never occur in UTF-8 text.

    Args:
        frame_count: The number of frames in the record.
    """
    return b"\xff" * (frame_count * _ROW_DTYPE.itemsize)


def fill_placeholder(payload: bytes, jpegs: Sequence[bytes]) -> tuple[bytes, int]:
    """Replaces the placeholder in a serialized record with the frame table.

    Args:
        payload: A serialized record that contains the placeholder, followed by the frames.
        jpegs: The encoded frames, in order.

    Returns:
        The new payload, and the table's offset. All offsets include the TFRecord header.
    """
    placeholder = make_placeholder(len(jpegs))
    table_start = payload.index(placeholder)
    table_end = table_start + len(placeholder)
    rows = []
    cursor = table_end
    for jpeg in jpegs:
        cursor = payload.index(jpeg, cursor) + len(jpeg)
        offset = tfrecord.HEADER_BYTES + cursor - len(jpeg)
        rows.append((offset, len(jpeg), google_crc32c.value(jpeg)))
    table = np.array(rows, _ROW_DTYPE).tobytes()
    return payload[:table_start] + table + payload[table_end:], tfrecord.HEADER_BYTES + table_start


def read_frames(
    path: str, position: int, table_offset: int, frame_indices: Sequence[int]
) -> list[bytes]:
    """Reads encoded frames from a record, and verifies their checksums.

    Args:
        path: The TFRecord file.
        position: The record's byte offset in the file.
        table_offset: The frame table's byte offset from `position`.
        frame_indices: The indices of the frames within the record.

    Raises:
        InputError: If the table or a frame is truncated or corrupt.
    """
    table_bytes = (max(frame_indices) + 1) * _ROW_DTYPE.itemsize
    table = filesystem.read_range(path, position + table_offset, table_bytes)
    if len(table) < table_bytes:
        raise tfrecord.make_corruption_error(path, "truncated", position)
    rows = np.frombuffer(table, _ROW_DTYPE)[list(frame_indices)].tolist()
    if not all(0 < length < _MAX_FRAME_BYTES for _, length, _ in rows):
        raise tfrecord.make_corruption_error(path, "corrupt", position)
    ranges = [(position + offset, length) for offset, length, _ in rows]
    frames = filesystem.read_ranges(path, ranges)
    if list(map(google_crc32c.value, frames)) != [checksum for _, _, checksum in rows]:
        raise tfrecord.make_corruption_error(path, "corrupt", position)
    return frames
