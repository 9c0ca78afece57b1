"""Mirrors remote files in the local cache, for files that cannot be read efficiently in place."""

import contextlib
import itertools
import os
import posixpath
import shutil
import threading
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import filelock
import humanize
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log, make_progress_bar
from data_pipelines.storage import atomic, cache, filesystem
from data_pipelines.storage.paths import is_local

_BACKGROUND_THREAD_COUNT = 16
_RETRY_DELAYS_SECONDS = (0, 30, 300)
_NANOSECONDS_PER_SECOND = 10**9
_remote_versions: dict[str, tuple[int, int]] = {}
"""Each remote file's size and modification time, so that checking its mirror needs no request."""
_mirror_lock = threading.Lock()


def get_mirror_path(path: str) -> str:
    """Returns the local path of a remote path's mirror, and a local path unchanged.

    Args:
        path: A file or directory.
    """
    if is_local(path):
        return path
    return _get_mirror_root() + posixpath.normpath("/" + path.removeprefix("gs://"))


def plan_mirroring(paths: Collection[str]) -> None:
    """Records the current versions of remote files, and checks that their mirrors fit on disk.

    Args:
        paths: The remote files that will be mirrored.

    Raises:
        InputError: If the cache has too little free space.
    """
    _remote_versions.update({path: filesystem.get_size_and_mtime(path) for path in paths})
    if stale_paths := [
        path
        for path in paths
        if not _is_mirror_current(get_mirror_path(path), _remote_versions[path])
    ]:
        byte_count = sum(_remote_versions[path][0] for path in stale_paths)
        os.makedirs(_get_mirror_root(), exist_ok=True)
        filesystem.check_free_disk_space(
            _get_mirror_root(), f"The local copies of shards such as {stale_paths[0]}", byte_count
        )
        log.info(
            "Copying up to %s of shards to %s", humanize.naturalsize(byte_count), _get_mirror_root()
        )


def ensure_mirrored(path: str) -> str:
    """Returns a local path with a file's content, downloading it unless its mirror is current.

    Args:
        path: A local or `gs://` file.
    """
    if is_local(path):
        return path
    if path not in _remote_versions:
        _remote_versions[path] = filesystem.get_size_and_mtime(path)
    if not _is_mirror_current(
        mirror_path := get_mirror_path(path), version := _remote_versions[path]
    ):
        os.makedirs(os.path.dirname(mirror_path), exist_ok=True)
        with contextlib.ExitStack() as stack:
            lock = filelock.FileLock(f"{mirror_path}.lock", fallback_to_soft=False)
            with contextlib.suppress(OSError):  # Without locks, a download may be repeated.
                stack.enter_context(lock)
            if not _is_mirror_current(mirror_path, version):
                _download_file(path, mirror_path, version[1], is_exclusive=lock.is_locked)
    return mirror_path


@contextlib.contextmanager
def use_mirrored_files(paths: Collection[str]) -> Iterator[None]:
    """Updates the mirrors of files, and makes input errors in the context name the originals.

    Args:
        paths: The remote files.
    """
    with make_progress_bar("Copying", len(paths), "shard", delay=1) as bar:
        filesystem.map_requests(
            lambda path: (ensure_mirrored(path), bar.update()), paths, is_remote=True
        )
    try:
        yield
    except InputError as error:
        raise type(error)(str(error).replace(f"{_get_mirror_root()}/", "gs://")) from None


class Mirror:
    """Resolves files to their local mirrors, which it downloads in the background on first use."""

    def __init__(self, paths: Sequence[str], mirrored_paths: Collection[str] = ()) -> None:
        """Initializes the mirror without starting any download.

        Args:
            paths: All files.
            mirrored_paths: The subset to download, which must have been passed to `plan_mirroring`.
        """
        mirrored_set = set(mirrored_paths)
        self._paths = list(paths)
        self._pending = {
            index: (get_mirror_path(path), _remote_versions[path])
            for index, path in enumerate(paths)
            if path in mirrored_set
        }
        self._is_local = all(map(is_local, paths))
        self._should_start = True

    def __getstate__(self) -> dict[str, Any]:
        """Disables downloads in a loader process, which uses the mirrors that its parent writes."""
        with _mirror_lock:
            state = {"_paths": list(self._paths), "_pending": dict(self._pending)}
            return vars(self) | state | {"_should_start": False}

    def resolve_paths(self) -> tuple[Sequence[str], bool]:
        """Returns the path to read each file from, and whether all of these paths are local."""
        with _mirror_lock:
            if self._pending:
                for index, (mirror_path, version) in list(self._pending.items()):
                    if _is_mirror_current(mirror_path, version):
                        self._paths[index] = mirror_path
                        del self._pending[index]
                self._is_local = all(map(is_local, self._paths))
            if self._pending and self._should_start:
                self._should_start = False
                self._start_copying()
            return self._paths, self._is_local

    def _start_copying(self) -> None:
        queue = [self._paths[index] for index in reversed(self._pending)]
        weakref.finalize(self, queue.clear)
        arguments = queue, itertools.count()
        for _ in range(min(_BACKGROUND_THREAD_COUNT, len(queue))):
            threading.Thread(target=_mirror_queued_files, args=arguments, daemon=True).start()


def _mirror_queued_files(queue: list[str], local_failures: Iterator[int]) -> None:
    """Downloads until the queue is empty. A local failure, such as a full disk, empties it."""
    with contextlib.suppress(IndexError):
        while path := queue.pop():
            for delay_seconds in _RETRY_DELAYS_SECONDS:
                time.sleep(delay_seconds)
                try:
                    ensure_mirrored(path)
                    break
                except (InputError, FileNotFoundError) as error:
                    log.warning("Cannot copy %s, so it is read from the bucket: %s", path, error)
                except OSError as error:
                    queue.clear()
                    if next(local_failures) == 0:
                        log.warning(
                            "Cannot copy shards, so they are read from the bucket: %s", error
                        )
                    return


def _get_mirror_root() -> str:
    return str(cache.get_cache_directory() / "copies")


def _is_mirror_current(mirror_path: str, version: tuple[int, int]) -> bool:
    """Compares a mirror's size and mtime to `version`. Some file systems round to seconds."""
    size, mtime = version
    expected = version, (size, mtime - mtime % _NANOSECONDS_PER_SECOND)
    return filesystem.get_size_and_mtime(mirror_path) in expected


def _download_file(path: str, mirror_path: str, mtime: int, is_exclusive: bool) -> None:
    with atomic.replace_file(epath.Path(mirror_path), is_shared=not is_exclusive) as temporary_path:
        with filesystem.open_file(path) as source, open(temporary_path, "wb") as file:
            shutil.copyfileobj(source, file)
        os.utime(temporary_path, ns=(mtime, mtime))
