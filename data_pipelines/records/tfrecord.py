"""Reads and writes TFRecord framing: length, length checksum, payload, payload checksum."""

import functools
import os
import struct
from collections.abc import Callable, Iterator
from typing import IO

import google_crc32c

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import PathLike
from data_pipelines.storage import filesystem
from data_pipelines.storage.limits import MAX_RECORD_BYTES

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")
HEADER_BYTES = _HEADER.size
_GZIP_MAGIC = b"\x1f\x8b"
_CRC_MASK_DELTA = 0xA282EAD8


def write_record(file: IO[bytes], payload: bytes) -> None:
    """Appends one record to a file.

    Args:
        file: A binary file that is open for writing.
        payload: The record's content.
    """
    file.write(_HEADER.pack(len(payload), _compute_masked_crc(struct.pack("<Q", len(payload)))))
    file.write(payload)
    file.write(_FOOTER.pack(_compute_masked_crc(payload)))


def read_record(path: PathLike, offset: int) -> bytes:
    """Returns the payload of one record, after verifying its checksums.

    Args:
        path: The TFRecord file.
        offset: The record's byte offset.

    Raises:
        InputError: If the record is truncated, corrupt, gzipped or too large.
    """
    return _read_verified_record(functools.partial(filesystem.read_range, path), path, offset)


def scan_records(path: PathLike) -> Iterator[tuple[int, bytes]]:
    """Yields the byte offset and verified payload of every record.

    Args:
        path: The TFRecord file.
    """
    with filesystem.open_file(path) as file:
        size = file.seek(0, os.SEEK_END)
        offset = file.seek(0)
        while offset < size:
            # `read` allocates the requested length up front, so clamp it to the file size.
            payload = _read_verified_record(
                lambda start, length: file.read(min(length, size - start)), path, offset
            )
            yield offset, payload
            offset += _HEADER.size + len(payload) + _FOOTER.size


def make_corruption_error(path: PathLike, cause: str, offset: int) -> InputError:
    """Returns the error for an unreadable record.

    Args:
        path: The record file.
        cause: An adjective, such as "truncated" or "corrupt".
        offset: The record's byte offset.
    """
    return InputError(
        f"{path} is {cause} at byte {offset}. Delete it, and download or prepare it again."
    )


def _read_verified_record(
    read_range: Callable[[int, int], bytes], path: PathLike, offset: int
) -> bytes:
    header = read_range(offset, _HEADER.size)
    if len(header) < _HEADER.size:
        raise make_corruption_error(path, "truncated", offset)
    length, checksum = _HEADER.unpack(header)
    if checksum != _compute_masked_crc(header[:8]):
        if offset == 0 and header.startswith(_GZIP_MAGIC):
            raise InputError(f"{path} is gzipped, which prevents random access. Gunzip it.")
        raise make_corruption_error(path, "corrupt", offset)
    if length > MAX_RECORD_BYTES:
        raise InputError(
            f"{path} has a record of {length:,} bytes at byte {offset}, and the limit is 2 GiB. "
            "Build it again with shorter videos."
        )
    body = read_range(offset + _HEADER.size, length + _FOOTER.size)
    payload, footer = body[:length], body[length:]
    if len(footer) < _FOOTER.size:
        raise make_corruption_error(path, "truncated", offset)
    if _FOOTER.unpack(footer)[0] != _compute_masked_crc(payload):
        raise make_corruption_error(path, "corrupt", offset)
    return payload


def _compute_masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + _CRC_MASK_DELTA) & 0xFFFFFFFF
