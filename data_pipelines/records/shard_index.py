"""Builds each shard's index once, distributed over the hosts, and caches it for later commands.

An index is stored in the host's cache and in the run's cache, under a name that depends on the
shard's path, size and modification time.
"""

import contextlib
import dataclasses
import errno
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from etils import epath

from data_pipelines.common.cluster import get_cluster
from data_pipelines.common.concurrency import map_shards
from data_pipelines.common.logging import log, make_progress_bar
from data_pipelines.common.resources import get_cores_per_process
from data_pipelines.common.types import JsonValue
from data_pipelines.storage import cache, filesystem, mirror

_DIRECTORY_NAME = "indexes"
_MIN_BYTES_FOR_PROCESSES = 256 << 20


@dataclasses.dataclass(frozen=True)
class IndexFormat[Index]:
    """How one type of shard index is built and decoded.

    Attributes:
        key: A JSON value of everything except the shard that the index depends on.
        build: Returns the serialized index, given a shard's path and the path to read it from.
        decode: Deserializes an index.
    """

    key: JsonValue
    build: Callable[[str, str], bytes]
    decode: Callable[[bytes], Index]


def load_indexes[Index](
    paths: Sequence[str], index_format: IndexFormat[Index], mirrored_paths: Collection[str] = ()
) -> list[Index]:
    """Returns each shard's index. Every process of the cluster must call this with equal `paths`.

    Args:
        paths: The shards.
        index_format: Builds and decodes an index.
        mirrored_paths: The remote shards that are read from local copies. Only the shards that
            this process indexes are copied now.
    """
    mirror.plan_mirroring(mirrored_paths)
    return load_indexes_by_format(dict.fromkeys(paths, index_format), mirrored_paths)


def load_indexes_by_format[Index](
    formats: Mapping[str, IndexFormat[Index]], mirrored_paths: Collection[str] = ()
) -> list[Index]:
    """Works as `load_indexes` does, for indexes that depend on more than their shard.

    Args:
        formats: Each shard's format, by path.
        mirrored_paths: The remote shards that are read from local copies.
    """
    cluster = get_cluster()
    paths = list(formats)
    store = _IndexStore(formats, mirrored_paths, cluster.run_cache)
    if cluster.supports_work_sharding:
        store.load_contents(
            cluster.select_local_items(sorted(paths, key=store.shard_bytes.__getitem__))
        )
        cluster.wait_for_all()
    store.load_contents(paths)
    return [formats[path].decode(store.contents.pop(path)) for path in paths]


class _IndexStore:
    """Loads serialized shard indexes from the caches, and builds the missing indexes."""

    def __init__(
        self,
        formats: Mapping[str, IndexFormat[Any]],
        mirrored_paths: Collection[str],
        run_cache: epath.Path | None,
    ) -> None:
        versions = {path: filesystem.get_file_version(path) for path in formats}
        self.shard_bytes = {path: version.size for path, version in versions.items()}
        self.contents: dict[str, bytes] = {}
        self._names = {
            path: f"{cache.compute_fingerprint([formats[path].key, path, *version])}.index"
            for path, version in versions.items()
        }
        self._formats = formats
        self._mirrored_paths = set(mirrored_paths)
        self._local_directory = str(cache.get_cache_directory() / _DIRECTORY_NAME)
        self._shared_directory = None if run_cache is None else str(run_cache / _DIRECTORY_NAME)
        self._shared_error: Exception | None = None

    def load_contents(self, paths: Sequence[str]) -> None:
        """Fills `contents` for `paths`, and leaves each index in both caches."""
        paths = [path for path in paths if path not in self.contents]
        missing_paths = self._read_cached_indexes(self._local_directory, paths)
        unshared_paths = self._find_unshared_paths(
            [path for path in paths if path in self.contents]
        )
        unbuilt_paths = (
            self._read_cached_indexes(self._shared_directory, missing_paths)
            if self._shared_directory
            else missing_paths
        )
        with ThreadPoolExecutor(filesystem.MAX_CONCURRENT_REQUESTS) as pool:
            writes = [pool.submit(self._write_shared_index, path) for path in unshared_paths]
            for path in filter(self.contents.__contains__, missing_paths):
                writes.append(pool.submit(self._write_local_index, path))
            for path, content in self._build_indexes(unbuilt_paths):
                self.contents[path] = content
                writes.append(pool.submit(self._write_local_index, path))
                writes.append(pool.submit(self._write_shared_index, path))
        for write in writes:
            write.result()
        if self._shared_error:
            log.warning(
                "Cannot store shard indexes in %s: %s", self._shared_directory, self._shared_error
            )
            self._shared_error = None

    def _read_cached_indexes(self, directory: str, paths: Sequence[str]) -> list[str]:
        """Loads the cached indexes, and returns the paths whose index is missing or corrupt."""

        def read_index(path: str) -> None:
            content = cache.read_entry(os.path.join(directory, self._names[path]))
            if content is not None:
                self.contents[path] = content

        filesystem.map_requests(read_index, paths, is_remote=directory != self._local_directory)
        return [path for path in paths if path not in self.contents]

    def _find_unshared_paths(self, paths: Sequence[str]) -> list[str]:
        if not self._shared_directory or not paths:
            return []
        shared_names: set[str] = set()
        with contextlib.suppress(OSError):
            shared_names.update(filesystem.list_names(self._shared_directory))
        filesystem.invalidate_listings(self._shared_directory)
        return [path for path in paths if self._names[path] not in shared_names]

    def _build_indexes(self, paths: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        if not paths:
            return
        # Parsing holds the GIL, so only processes run it in parallel.
        is_large = sum(self.shard_bytes[path] for path in paths) > _MIN_BYTES_FOR_PROCESSES
        mirror_paths = {
            path: mirror.get_mirror_path(path) for path in paths if path in self._mirrored_paths
        }
        jobs = [(self._formats[path].build, path, mirror_paths.get(path, path)) for path in paths]
        with (
            mirror.use_mirrored_files(mirror_paths),
            make_progress_bar("Indexing", len(jobs), "shard", delay=1) as bar,
        ):
            for result in map_shards(
                _build_index, jobs, get_cores_per_process(), use_processes=is_large
            ):
                yield result
                bar.update()

    def _write_index(self, directory: str, path: str) -> None:
        cache.write_entry(epath.Path(directory, self._names[path]), self.contents[path])

    def _write_local_index(self, path: str) -> None:
        """Skips a read-only cache, with which stored data must still open."""
        try:
            self._write_index(self._local_directory, path)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EROFS):
                raise

    def _write_shared_index(self, path: str) -> None:
        """Records a failure without raising it, since a process rebuilds any missing index."""
        try:
            if self._shared_directory:
                self._write_index(self._shared_directory, path)
        except Exception as error:  # The storage clients have no common exception class.
            self._shared_error = error


def _build_index(
    build: Callable[[str, str], bytes], path: str, readable_path: str
) -> tuple[str, bytes]:
    return path, build(path, readable_path)
