"""The storage of JAX's persistent compilation cache, with atomic writes and checksums.

JAX's own storage writes in place and never replaces an entry. After a full disk or a kill, it would
warn about the truncated entry and compile that program again in every later command.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
from etils import epath
from jax._src import compilation_cache  # The choice of storage has no public API.

from data_pipelines.storage import cache


class _ChecksummedStorage:
    """Implements JAX's `CacheInterface`. A failed read or write only causes a compilation."""

    def __init__(self, directory: str) -> None:
        self._path = epath.Path(directory)  # JAX reads this attribute.

    def get(self, key: str) -> bytes | None:
        return cache.read_entry(self._path / f"{key}-cache")

    def put(self, key: str, value: bytes) -> None:
        with contextlib.suppress(OSError):
            cache.write_entry(self._path / f"{key}-cache", value)


def use_directory(directory: str) -> None:
    """Makes JAX store its compiled programs in a directory.

    Args:
        directory: The directory, which is created by the first write.
    """
    compilation_cache.get_file_cache = functools.partial(
        _open_storage, directory, compilation_cache.get_file_cache
    )
    jax.config.update("jax_compilation_cache_dir", directory)


def _open_storage(directory: str, open_default_storage: Callable[[str], Any], path: str) -> Any:
    """Keeps JAX's storage for any other `path`, which the user may configure later."""
    return (_ChecksummedStorage(path), path) if path == directory else open_default_storage(path)
