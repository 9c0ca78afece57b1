"""The cache directory, the keys of its entries, and entries that are computed on first use.

An entry that is truncated or otherwise corrupt counts as missing, so it is computed again.
"""

import dataclasses
import hashlib
import io
import json
import os
from collections.abc import Callable, Collection, Iterable

import google_crc32c
import numpy as np
import platformdirs
from etils import epath

from data_pipelines.common.types import PathLike
from data_pipelines.storage import atomic, filesystem, locks
from data_pipelines.storage.paths import to_absolute_path

_ARRAY_FORMAT_VERSION = 1
_CHECKSUM_BYTES = 4
_VERSIONS_FILE_NAME = ".versions"
"""The size and modification time of each file of `ensure_files`, as of its creation."""
_PREFIX_LENGTH = 2
"""A key's first characters name its subdirectory, which keeps each directory small."""


def get_cache_directory() -> epath.Path:
    """Returns `$VIDJAX_CACHE`, or the platform's user cache directory for vidjax."""
    return to_absolute_path(os.environ.get("VIDJAX_CACHE") or platformdirs.user_cache_dir("vidjax"))


def is_cache_path(path: str) -> bool:
    """Returns whether a path is the cache directory or lies below it.

    Args:
        path: An absolute path.
    """
    return epath.Path(path).is_relative_to(get_cache_directory())


def compute_fingerprint(value: object) -> str:
    """Returns a stable hash of 16 hexadecimal digits.

    Args:
        value: Any JSON-serializable value. The order of dict keys is ignored.
    """
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def write_entry(path: epath.Path, content: bytes) -> None:
    """Atomically writes content followed by its checksum, and creates the parent directory.

    Args:
        path: The entry's file, which other processes may be writing concurrently.
        content: The entry's content.
    """
    filesystem.make_directory(path.parent)
    atomic.write_bytes(path, content + _compute_checksum(content), is_shared=True)


def read_entry(path: PathLike) -> bytes | None:
    """Returns the content that `write_entry` stored, or None if it is missing or corrupt.

    Args:
        path: The entry's file.
    """
    try:
        file_content = filesystem.read_bytes(path)
    except OSError:
        return None
    content = file_content[:-_CHECKSUM_BYTES]
    return content if file_content[-_CHECKSUM_BYTES:] == _compute_checksum(content) else None


def ensure_files(
    directory_name: str,
    file_names: Collection[str],
    create_files: Callable[[epath.Path, list[str]], None],
) -> epath.Path:
    """Creates the missing or modified files of a cache directory, in one process at a time.

    Args:
        directory_name: The directory's path relative to the cache root.
        file_names: The paths, relative to the directory, of the files that must exist.
        create_files: Called with the locked directory and the names to create, unless there are
            none.

    Returns:
        The directory.
    """
    directory = get_cache_directory() / directory_name
    if _select_invalid_names(directory, file_names):
        filesystem.make_directory(directory)
        with locks.lock_directory(directory, wait=True):
            # The previous holder of the lock may have created the files.
            if invalid_names := _select_invalid_names(directory, file_names):
                with atomic.attach_filename_to_errors(directory):
                    create_files(directory, invalid_names)
                versions = {name: _get_version(directory, name) for name in file_names}
                write_entry(directory / _VERSIONS_FILE_NAME, json.dumps(versions).encode())
    return directory


@dataclasses.dataclass(frozen=True)
class ArrayCache:
    """Arrays stored as one .npy file per key. Processes may write the same key concurrently.

    Attributes:
        namespace: The type of the arrays, such as "features".
        producer_id: A fingerprint of the model that computes the arrays.
    """

    namespace: str
    producer_id: str

    @property
    def directory(self) -> epath.Path:
        """The directory that contains every entry."""
        return (
            get_cache_directory() / self.namespace / f"{_ARRAY_FORMAT_VERSION}-{self.producer_id}"
        )

    def get_path(self, key: str) -> epath.Path:
        """Returns the path of an entry, which need not exist.

        Args:
            key: The entry's key.
        """
        return self.directory / key[:_PREFIX_LENGTH] / f"{key}.npy"

    def find_missing_keys(self, keys: Iterable[str]) -> list[str]:
        """Returns the keys that have no valid entry, in order.

        Args:
            keys: The keys to look up.
        """
        return [key for key in keys if read_entry(self.get_path(key)) is None]

    def write_array(self, key: str, array: np.ndarray) -> None:
        """Stores an entry atomically.

        Args:
            key: The entry's key.
            array: An array of any shape.
        """
        content = io.BytesIO()
        np.save(content, array, allow_pickle=False)
        write_entry(self.get_path(key), content.getvalue())  # `np.load` ignores the checksum.


def _compute_checksum(content: bytes) -> bytes:
    """Includes a prefix, so that a zero-filled file left by a crash is not a valid empty entry."""
    return google_crc32c.extend(google_crc32c.value(b"entry"), content).to_bytes(_CHECKSUM_BYTES)


def _get_version(directory: epath.Path, name: str) -> list[int]:
    return list(filesystem.get_size_and_mtime(os.path.join(directory, name)))


def _select_invalid_names(directory: epath.Path, names: Iterable[str]) -> list[str]:
    versions = json.loads(read_entry(os.path.join(directory, _VERSIONS_FILE_NAME)) or "{}")
    return [name for name in names if versions.get(name) != _get_version(directory, name)]
