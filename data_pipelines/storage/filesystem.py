"""Lists and reads local and `gs://` files with a minimum of requests.

epath supports neither listings with sizes nor range reads, so both use its underlying file system.
Remote listings are cached until `invalidate_listings`, and also serve lookups of their files.
"""

import contextlib
import errno
import functools
import glob
import hashlib
import io
import os
import posixpath
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import IO, Any, NamedTuple

import humanize
from etils import epath
from etils.epath.backend import fsspec_backend

from data_pipelines.common.errors import (
    InputError,
    TransientError,
    format_cause,
    is_transient_error,
    make_not_found_error,
)
from data_pipelines.common.types import PathLike
from data_pipelines.storage.paths import get_bucket_url, is_local

MAX_CONCURRENT_REQUESTS = 32
_BLOCK_BYTES = 8 << 20
_CACHED_BLOCK_COUNT = 2  # A video's index may be at the end of its file.
_MAX_CAUSE_LENGTH = 300


class _ObjectInfo(NamedTuple):
    is_directory: bool
    size: int
    mtime_ns: int


class FileVersion(NamedTuple):
    """The metadata that changes whenever a file's content does.

    Attributes:
        size: The size in bytes.
        mtime_ns: The modification time, which programs such as `cp -p` and `rsync` can preserve.
        ctime_ns: The status change time, which no program can preserve. It also changes if the
            file is copied or renamed, or its permissions change. 0 for a `gs://` file, whose
            modification time is that of its upload.
    """

    size: int
    mtime_ns: int
    ctime_ns: int


_listings: dict[str, dict[str, _ObjectInfo]] = {}


def exists(path: str) -> bool:
    """Returns whether a file or directory exists.

    Args:
        path: A local or `gs://` path.
    """
    return os.path.exists(path) if is_local(path) else _get_info(path) is not None


def is_file(path: str) -> bool:
    """Returns whether a path is an existing file.

    Args:
        path: A local or `gs://` path.
    """
    if is_local(path):
        return os.path.isfile(path)
    return (info := _get_info(path)) is not None and not info.is_directory


def is_dir(path: str) -> bool:
    """Returns whether a path is an existing directory.

    Args:
        path: A local or `gs://` path.
    """
    if is_local(path):
        return os.path.isdir(path)
    if _listings.get(path):
        return True
    return (info := _get_info(path)) is not None and info.is_directory


def get_size_and_mtime(path: str) -> tuple[int, int]:
    """Returns a file's size in bytes and its modification time in nanoseconds.

    Args:
        path: The file. If it is inaccessible, the result is (0, 0), and reading reports the cause.
    """
    return get_file_version(path)[:2]


def get_file_version(path: str) -> FileVersion:
    """Returns a file's version. If it is unchanged, so is the content, but not the converse.

    Args:
        path: The file. If it is inaccessible, every field is 0, and reading reports the cause.
    """
    if not is_local(path):
        info = _get_info(path)
        return FileVersion(info.size, info.mtime_ns, 0) if info else FileVersion(0, 0, 0)
    try:
        stat = os.stat(path)
    except OSError:
        return FileVersion(0, 0, 0)
    return FileVersion(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def list_names(directory: str) -> list[str]:
    """Returns the names of a directory's files and subdirectories.

    Args:
        directory: A local or `gs://` directory.
    """
    if is_local(directory):
        return os.listdir(directory)
    # A single lookup, since another thread may call `invalidate_listings`.
    listing = _listings.get(directory)
    return list(_fetch_listing(directory) if listing is None else listing)


def prefetch_listings(directories: Iterable[str]) -> None:
    """Refetches remote listings concurrently, so that looking up their files needs no request.

    Args:
        directories: The directories. Local ones are ignored.
    """
    remote_directories = [
        directory for directory in dict.fromkeys(directories) if not is_local(directory)
    ]
    map_requests(_fetch_listing, remote_directories, is_remote=True)


def invalidate_listings(path: PathLike) -> None:
    """Invalidates cached listings, so that other clients' changes at or below `path` are visible.

    Args:
        path: A file or directory. Local paths have no cached listings.
    """
    if is_local(path := os.fspath(path)):
        return
    with _use_client(path) as client:
        # epath reads through gcsfs's own listing cache, which cannot be invalidated by subtree.
        client.invalidate_cache()
    for directory in list(_listings):
        if f"{directory}/".startswith(f"{path}/"):
            _listings.pop(directory, None)
    parent, name = os.path.split(path)
    if (siblings := _listings.get(parent)) is not None:
        siblings.pop(name, None)
        if info := _fetch_info(path):
            siblings[name] = info


def check_exists(description: str, path: str) -> None:
    """Raises InputError unless a path exists.

    Args:
        description: What the path identifies, such as "labels file".
        path: A user-provided path. Cached listings are invalidated, since they may predate it.
    """
    invalidate_listings(path)
    if not exists(path):
        raise make_not_found_error(description, path)


def resolve_relative_path(directory: str, path: str) -> str:
    """Returns the normalized absolute form of a path.

    Args:
        directory: The local or `gs://` directory that a relative `path` starts from.
        path: A relative or absolute path, or a URL. A leading "~" is expanded.
    """
    full_path = os.path.join(directory, os.path.expanduser(path)) if is_local(path) else path
    if is_local(full_path):
        return os.path.abspath(full_path)
    scheme, _, location = full_path.partition("://")
    return f"{scheme}://{posixpath.normpath(location)}"


def map_requests[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], is_remote: bool
) -> list[Result]:
    """Returns `function(item)` for each item, in order.

    Args:
        function: An I/O-bound function.
        items: Its arguments.
        is_remote: If True, the calls run concurrently in threads.
    """
    if not is_remote:
        return list(map(function, items))
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(function, items))


def open_file(path: PathLike) -> IO[bytes]:
    """Opens a file for reading most of its content.

    Args:
        path: A local file, or a `gs://` file, which is downloaded in large blocks.
    """
    if is_local(path := os.fspath(path)):
        return open(path, "rb")
    if (info := _get_info(path)) is None or info.is_directory:
        raise _make_file_not_found_error(path)
    return io.BufferedReader(_BlockReader(path, info.size))


def read_bytes(path: PathLike) -> bytes:
    """Returns a file's content, using one request.

    Args:
        path: A local or `gs://` file.
    """
    if is_local(path := os.fspath(path)):
        with open(path, "rb") as file:
            return file.read()
    with _use_client(path) as client:
        return client.cat_file(path)


def read_range(path: PathLike, start: int, length: int) -> bytes:
    """Returns a byte range, using one request. The range is truncated at the end of the file.

    Args:
        path: A local or `gs://` file.
        start: The byte offset.
        length: The maximum number of bytes.
    """
    if is_local(path := os.fspath(path)):
        return read_ranges(path, [(start, length)])[0]
    with _use_client(path) as client:
        try:
            return client.cat_file(path, start, start + length) if length > 0 else b""
        except Exception as error:
            if getattr(error, "code", None) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            return b""  # The range starts after the end of the file.


def read_ranges(path: str, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """Returns several byte ranges, each truncated at the end of the file.

    Args:
        path: A local or `gs://` file.
        ranges: Pairs of offset and length. They should be close together: a remote read fetches
            their full span, since one request is faster than many.
    """
    if is_local(path):
        with open(path, "rb", buffering=0) as file:
            # `pread` allocates the requested length up front, so clamp it to the file size.
            size = file.seek(0, os.SEEK_END)
            return [
                os.pread(file.fileno(), min(length, size - start), start) if start < size else b""
                for start, length in ranges
            ]
    span_start = min(start for start, _ in ranges)
    span_stop = max(start + length for start, length in ranges)
    span = read_range(path, span_start, span_stop - span_start)
    return [span[start - span_start : start - span_start + length] for start, length in ranges]


def compute_file_digests(paths: list[str]) -> list[str]:
    """Returns each file's hexadecimal SHA-256, or "" for an unreadable file.

    Args:
        paths: One video file, or the images of one directory.
    """
    is_remote = len(paths) > 1 and not is_local(paths[0])
    if is_remote:  # A worker process starts without cached listings.
        prefetch_listings(map(os.path.dirname, paths))
    return map_requests(
        lambda path: _compute_digest(path, get_file_version(path)), paths, is_remote
    )


@functools.lru_cache(maxsize=4096)  # A table may list many time ranges of one large file.
def _compute_digest(path: str, version: FileVersion) -> str:
    """Hashes a file. `version` serves only as part of the cache key."""
    try:
        with open_file(path) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    except OSError:
        return ""


def is_zonal_bucket(path: str) -> bool:
    """Returns whether a path is in a zonal bucket, which accepts writes only through gRPC.

    Args:
        path: A `gs://` path.
    """
    from fsspec import asyn  # Only remote paths need it.

    with _use_client(path) as client:
        # gcsfs has no public lookup, and none at all if the user has disabled its zonal support.
        lookup = getattr(client, "_is_zonal_bucket", None)
        return bool(lookup and asyn.sync(client.loop, lookup, client.split_path(path)[0]))


def may_exist(path: str) -> bool:
    """Returns False only if a local path or glob matches nothing.

    Args:
        path: A path or glob pattern. A remote one is not checked.
    """
    return not is_local(path) or os.path.exists(path) or any(glob.iglob(path, recursive=True))


def check_free_disk_space(
    directory: PathLike, description: str, required_bytes: float, overestimate_factor: float = 1.0
) -> None:
    """Raises InputError if an output would not fit on its disk.

    Args:
        directory: An existing directory on the disk. A remote one is not checked.
        description: The output as a capitalized plural, such as "The frames".
        required_bytes: The estimated size of the output.
        overestimate_factor: The factor by which `required_bytes` may be too high.
    """
    if not is_local(directory):
        return
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > overestimate_factor * free_bytes:
        raise InputError(
            f"{description} need about {humanize.naturalsize(required_bytes)}, and {directory} "
            f"has {humanize.naturalsize(free_bytes)} free. Free some space, or use another disk "
            "(for the cache, set VIDJAX_CACHE)."
        )


def read_text(path: PathLike) -> str:
    """Returns the content of a UTF-8 file, without any byte order mark.

    Args:
        path: A local or `gs://` file.

    Raises:
        InputError: If the file is unreadable or is not valid UTF-8.
    """
    try:
        return epath.Path(path).read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8; "
            "spreadsheets call that 'CSV UTF-8'."
        ) from None
    except OSError as error:
        error_type = TransientError if is_transient_error(error) else InputError
        raise error_type(f"{path} cannot be read: {format_cause(error)}.") from None


def list_children(directory: epath.Path) -> list[epath.Path]:
    """Returns a directory's sorted children, or [] if the path is not a directory.

    Args:
        directory: The directory. Unlike in epath's `glob`, brackets in its name are not a pattern.
    """
    if not is_local(directory):  # `iterdir` would list a placeholder object as a child.
        return [directory / name for name in sorted(_request_listing(str(directory)))]
    try:
        return sorted(directory.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def make_directory(directory: epath.Path) -> None:
    """Creates a directory and its parents, unless it exists.

    Args:
        directory: The directory. In a bucket, writing an object creates it. gcsfs's `mkdir` would
            need the `storage.buckets.get` permission for an empty bucket.
    """
    if is_local(directory):
        directory.mkdir(parents=True, exist_ok=True)


class _BlockReader(io.RawIOBase):
    """A seekable remote file that is downloaded in cached blocks."""

    def __init__(self, path: str, size: int) -> None:
        self._size = size
        self._position = 0
        self._read_block = functools.lru_cache(_CACHED_BLOCK_COUNT)(
            lambda start: read_range(path, start, _BLOCK_BYTES)
        )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        self._position = max(origins[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        block_offset = self._position % _BLOCK_BYTES
        block = self._read_block(self._position - block_offset)
        chunk = block[block_offset : block_offset + len(buffer)]
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)


def _fetch_listing(directory: str) -> dict[str, _ObjectInfo]:
    _listings[directory] = listing = _request_listing(directory)
    return listing


def _request_listing(directory: str) -> dict[str, _ObjectInfo]:
    try:
        with _use_client(directory) as client:
            entries = client.ls(directory, detail=True)
    except FileNotFoundError:
        entries = []
    prefix = directory.partition("://")[2].rstrip("/") + "/"
    # A directory overrides a file of the same name.
    entries.sort(key=lambda entry: entry["type"] == "directory")
    named_entries = ((entry["name"].rstrip("/"), entry) for entry in entries)
    return {
        name.removeprefix(prefix): _parse_info(entry)
        for name, entry in named_entries
        if name.startswith(prefix)  # Excludes the directory's own placeholder object.
    }


def _get_info(path: str) -> _ObjectInfo | None:
    directory, name = os.path.split(path)
    listing = _listings.get(directory)
    return _fetch_info(path) if listing is None else listing.get(name)


def _fetch_info(path: str) -> _ObjectInfo | None:
    if path.rstrip("/") == get_bucket_url(path):  # `info` would need `storage.buckets.get`.
        return _ObjectInfo(is_directory=True, size=0, mtime_ns=0)
    try:
        with _use_client(path) as client:
            return _parse_info(client.info(path))
    except FileNotFoundError:
        return None


def _parse_info(entry: dict[str, Any]) -> _ObjectInfo:
    mtime_ns = round(entry["mtime"].timestamp() * 1e6) * 1000 if entry.get("mtime") else 0
    return _ObjectInfo(entry["type"] == "directory", entry["size"], mtime_ns)


@contextlib.contextmanager
def _use_client(path: str) -> Iterator[Any]:
    """Yields the storage client for `path`, and converts its failures to TransientError.

    TransientError stops the command. Treating a failure as an unreadable file would skip videos.
    """
    bucket = get_bucket_url(path)
    try:
        client = fsspec_backend.fs(bucket)
        # gcsfs would cache its listings indefinitely, and search one linearly for each file.
        client.invalidate_cache(path)
        yield client
        client.invalidate_cache(path)
    except FileNotFoundError:
        raise _make_file_not_found_error(path) from None
    except Exception as error:  # The client has already retried, and raises many exception types.
        cause = format_cause(error)[:_MAX_CAUSE_LENGTH]
        raise TransientError(
            f"{path} cannot be read: {cause}. Check the network and your access to the bucket "
            "(`gcloud auth application-default login`)."
        ) from None


def _make_file_not_found_error(path: str) -> FileNotFoundError:
    return FileNotFoundError(errno.ENOENT, "No such file or directory", path)
