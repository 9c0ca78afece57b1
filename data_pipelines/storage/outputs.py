"""The overwrite check for output files and directories."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.storage import cache, filesystem, locks
from data_pipelines.storage.paths import is_local, to_absolute_path

OutputPredicate = Callable[[epath.Path], bool]
"""Returns whether an existing path may be overwritten. It may raise a more specific InputError."""


def check_output_file(
    path: PathLike,
    *,
    description: str,
    suffixes: Sequence[str],
    is_replaceable: OutputPredicate,
    parameter_name: str | None = None,
) -> epath.Path:
    """Checks that writing a file would overwrite nothing but an earlier output of the same type.

    Args:
        path: The output file.
        description: The output's type with an article, such as "a vidjax report".
        suffixes: The valid suffixes, in lowercase and with the dot.
        is_replaceable: Called with the absolute path if the file exists.
        parameter_name: The API parameter that provided `path`, if it has a flag of that name.

    Returns:
        The absolute path. For a symbolic link, it is the target's path.

    Raises:
        InputError: If `path` has another suffix, is a directory, cannot be created, or exists
            and is not replaceable.
    """
    output_path = to_absolute_path(path)
    if output_path.suffix.lower() not in suffixes or output_path.is_dir():
        raise InputError(
            f"Invalid {_format_target(parameter_name)}: expected a file with the suffix "
            f"{' or '.join(suffixes)}, got {path}."
        )
    # `epath.Path.is_file` is True for a FIFO, which would block when it is read.
    is_readable = not is_local(output_path) or os.path.isfile(output_path)
    if _is_occupied(output_path) and not (is_readable and is_replaceable(output_path)):
        raise make_overwrite_error(output_path, description, parameter_name)
    if not is_local(output_path):
        return output_path
    if os.path.islink(output_path):  # An atomic write would replace the link itself.
        output_path = epath.Path(os.path.realpath(output_path))
    _check_writable(output_path.parent, parameter_name)
    return output_path


def check_output_directory(
    directory: epath.Path,
    *,
    description: str,
    is_replaceable: OutputPredicate,
    marker_name: str | None = None,
    parameter_name: str | None = None,
) -> None:
    """Checks that a directory is absent, empty or an earlier output of the same type.

    Args:
        directory: The output directory. Hidden files in it are ignored.
        description: The output's type with an article, such as "an index".
        is_replaceable: Called with `directory` if it is not empty and has no marker file.
        marker_name: The marker file that `lock_output_directory` writes. It identifies an
            interrupted output.
        parameter_name: The API parameter that provided `directory`, if it has a flag of that name.

    Raises:
        InputError: If `directory` is a regular file or contains unrelated files.
    """
    if is_empty_directory(directory):
        _check_writable(directory, parameter_name)
        return
    if marker_name and (directory / marker_name).exists():
        return
    if not is_replaceable(directory):
        raise make_overwrite_error(directory, description, parameter_name)


def check_output_names(
    directory: epath.Path, new_names: Iterable[str], *, description: str
) -> None:
    """Checks that new files would overwrite nothing in a directory that may hold unrelated files.

    Args:
        directory: The output directory, which need not exist.
        new_names: The files to write, excluding those that an earlier output is known to own.
        description: The files' type with an article, such as "a file of a vidjax export".

    Raises:
        InputError: If `directory` is a regular file, or contains one of `new_names`.
    """
    _check_writable(directory)
    for name in new_names:
        if _is_occupied(directory / name):
            raise make_overwrite_error(directory / name, description)


def has_prefix(path: epath.Path, prefix: bytes) -> bool:
    """Returns whether a path is a regular file whose content starts with `prefix`.

    Args:
        path: The path to test, which need not exist.
        prefix: The expected bytes, such as the header of a table.
    """
    return _is_file(path) and filesystem.read_range(path, 0, len(prefix)) == prefix


def is_empty_directory(directory: epath.Path) -> bool:
    """Returns whether a directory is absent or contains only hidden files.

    Args:
        directory: The path to test. A regular file is not an empty directory.
    """
    children = filesystem.list_children(directory)
    return all(child.name.startswith(".") for child in children) and not _is_file(directory)


@contextlib.contextmanager
def lock_output_directory(
    directory: epath.Path, marker_name: str, wait: bool
) -> Iterator[locks.DirectoryLock]:
    """Creates and locks a directory, and marks it as a vidjax output before any file is written.

    Args:
        directory: The output directory.
        marker_name: The name of the empty marker file.
        wait: If False, raises TimeoutError when another process holds the lock.

    Yields:
        The directory's lock.
    """
    filesystem.make_directory(directory)
    with locks.lock_directory(directory, wait) as lock:
        (directory / marker_name).write_bytes(b"")
        yield lock


def make_overwrite_error(
    path: epath.Path, description: str, parameter_name: str | None = None
) -> InputError:
    """Returns the error for an output path that holds something else.

    Args:
        path: The existing path.
        description: The output's type with an article.
        parameter_name: The API parameter that provided `path`, if it has a flag of that name.
    """
    return InputError(
        f"{path} exists, and is not {description}. "
        f"Move it, or choose another {_format_target(parameter_name)}."
    )


def _is_occupied(path: epath.Path) -> bool:
    """Returns whether a path exists. A dangling symbolic link does."""
    return os.path.lexists(path) if is_local(path) else path.exists()


def _is_file(path: epath.Path) -> bool:
    filesystem.invalidate_listings(path)
    return filesystem.is_file(str(path))


def _check_writable(directory: epath.Path, parameter_name: str | None = None) -> None:
    """Raises InputError if no file can be created in a local directory, which need not exist."""
    if not is_local(directory):
        return
    ancestor = next(filter(os.path.lexists, [directory, *directory.parents]))
    if not ancestor.is_dir():
        raise make_overwrite_error(ancestor, "a directory", parameter_name)
    if not os.access(ancestor, os.W_OK | os.X_OK):
        is_cache = cache.is_cache_path(str(directory))
        target = "VIDJAX_CACHE" if is_cache else _format_target(parameter_name)
        raise InputError(
            f"{ancestor} is not writable. Change its permissions, or choose another {target}."
        )


def _format_target(parameter_name: str | None) -> str:
    return format_parameter(parameter_name) if parameter_name else "output path"
