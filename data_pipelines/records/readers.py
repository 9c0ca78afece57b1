"""A common interface for reading TFRecord and ArrayRecord files."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import Any

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import PathLike
from data_pipelines.records import tfrecord
from data_pipelines.storage.mirror import ensure_mirrored

TFDS_INFO_NAME = "dataset_info.json"
_RECORD_FILE_PATTERN = re.compile(r"(\.(tfrecords?|array_record)(\.gz)?|-\d+-of-\d+(\.gz)?)$")


def is_record_file(name: str) -> bool:
    """Returns whether a file name has a record suffix or a shard suffix such as "-0-of-8".

    Args:
        name: A file name or path.
    """
    return bool(_RECORD_FILE_PATTERN.search(name))


def read_record(path: PathLike, position: int) -> bytes:
    """Returns the payload of one record.

    Args:
        path: A TFRecord or ArrayRecord file.
        position: A byte offset in a TFRecord file, or an index in an ArrayRecord file.
    """
    if not is_array_record(path):
        return tfrecord.read_record(path, position)
    with _open_array_record(path) as reader:
        return reader.read([position])[0]


def scan_records(path: PathLike) -> Iterator[tuple[int, bytes]]:
    """Yields the position and payload of every record.

    Args:
        path: A TFRecord or ArrayRecord file.
    """
    if not is_array_record(path):
        yield from tfrecord.scan_records(path)
        return
    with _open_array_record(path) as reader:
        for position in range(reader.num_records()):
            yield position, reader.read([position])[0]


def is_array_record(path: PathLike) -> bool:
    """Returns whether a file is in ArrayRecord format, judging by its name.

    Args:
        path: A record file.
    """
    return ".array_record" in os.path.basename(path)


@contextlib.contextmanager
def _open_array_record(path: PathLike) -> Iterator[Any]:
    from array_record.python.array_record_module import ArrayRecordReader

    try:
        reader = ArrayRecordReader(ensure_mirrored(os.fspath(path)), "readahead_buffer_size:0")
        with contextlib.closing(reader):
            yield reader
    except RuntimeError as error:
        raise InputError(f"{path} cannot be read: {error}. Download or build it again.") from None
