"""Atomic file replacement: a file is either complete or absent."""

import contextlib
import os
import secrets
from collections.abc import Iterator

from etils import epath

from data_pipelines.common.types import PathLike
from data_pipelines.storage.paths import is_local

PARTIAL_SUFFIX = ".partial"


@contextlib.contextmanager
def replace_file(path: epath.Path, is_shared: bool = False) -> Iterator[epath.Path]:
    """Yields a temporary path, which replaces `path` if the context exits without an error.

    Args:
        path: The destination.
        is_shared: Whether other processes may write `path` concurrently. If True, each writer
            gets a unique temporary path.
    """
    unique_suffix = f".{secrets.token_hex(4)}" if is_shared else ""
    temporary_path = path.with_name(f".{path.name}{unique_suffix}{PARTIAL_SUFFIX}")
    try:
        with attach_filename_to_errors(path):
            yield temporary_path
            if is_local(path):
                # Without fsync, a power failure could leave `path` empty.
                with open(temporary_path, "ab") as file:
                    os.fsync(file.fileno())
            temporary_path.replace(path)
    except BaseException as error:
        if isinstance(error, OSError) and error.filename == os.fspath(temporary_path):
            _set_filename(error, path)
        with contextlib.suppress(OSError):  # Must not hide the original error.
            temporary_path.unlink()
        raise


@contextlib.contextmanager
def attach_filename_to_errors(path: PathLike) -> Iterator[None]:
    """Sets `filename` on an OSError that has none, such as a failed write to a full disk.

    Args:
        path: The file that the context writes.
    """
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            _set_filename(error, path)
        raise


def write_bytes(path: epath.Path, content: bytes, is_shared: bool = False) -> None:
    """Writes a file atomically.

    Args:
        path: The destination.
        content: The file's content.
        is_shared: Whether other processes may write `path` concurrently.
    """
    if not is_local(path):  # Object writes are already atomic.
        path.write_bytes(content)
        return
    with replace_file(path, is_shared) as temporary_path:
        temporary_path.write_bytes(content)


def _set_filename(error: OSError, path: PathLike) -> None:
    with contextlib.suppress(AttributeError):  # It is read-only in PyAV's errors.
        error.filename = os.fspath(path)
