"""Directory locks: a file lock on a local disk, and a lease in a bucket."""

import contextlib
import errno
from collections.abc import Iterator
from typing import Protocol

import filelock
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.storage.filesystem import invalidate_listings
from data_pipelines.storage.paths import is_local

LOCK_NAME = ".vidjax-lock"


class DirectoryLock(Protocol):
    """The interface that a local file lock and a bucket lease share."""

    @property
    def is_locked(self) -> bool:
        """Whether this process still holds the lock. A lease can expire."""


@contextlib.contextmanager
def lock_directory(directory: epath.Path, wait: bool) -> Iterator[DirectoryLock]:
    """Locks a directory within the context. The lock is released if the process dies.

    Args:
        directory: An existing local directory, or a `gs://` directory.
        wait: Whether to wait for another process that holds the lock.

    Yields:
        The lock. A lease in a bucket can be lost, so writers should check `is_locked`.

    Raises:
        TimeoutError: If another process holds the lock and `wait` is False.
        InputError: If the file system does not support locks.
    """
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(_make_lock(directory / LOCK_NAME, wait=False))
        except TimeoutError:
            if not wait:
                raise
            log.info("Waiting for another command that is writing %s.", directory)
            lock = stack.enter_context(_make_lock(directory / LOCK_NAME, wait=True))
        except OSError as error:
            if error.errno != errno.ENOSYS:
                raise
            raise InputError(
                f"{directory} is on a file system without lock support. "
                "Mount it with flock, or use another directory."
            ) from None
        invalidate_listings(directory)
        yield lock


def _make_lock(path: epath.Path, wait: bool) -> contextlib.AbstractContextManager[DirectoryLock]:
    if is_local(path):
        return filelock.FileLock(path, blocking=wait, fallback_to_soft=False)
    from data_pipelines.storage.lease import Lease  # TensorStore is slow to import.

    return Lease(path, wait)
