"""Directory walks and globs over local and `gs://` paths. Hidden names are skipped."""

import fnmatch
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from data_pipelines.storage import filesystem
from data_pipelines.storage.paths import is_local

_IGNORED_DIRECTORY_NAMES = ("__MACOSX", "@eaDir", "$RECYCLE.BIN")
_WILDCARD_PATTERN = re.compile(r"[*?[]")

_EntryType = Literal["file", "directory"] | None


class DirectoryListing(NamedTuple):
    """One directory of a walk.

    Attributes:
        path: The directory's full path.
        prefix: Its path relative to the root with a trailing slash, or "" for the root.
        file_names: The sorted names of its files.
        directory_names: The sorted names of its subdirectories. The walk skips any that the caller
            removes from this list.
        omitted_entries: The name of each other entry, with the reason why it is in neither list.
    """

    path: str
    prefix: str
    file_names: list[str]
    directory_names: list[str]
    omitted_entries: list[tuple[str, str]]


class _PendingDirectory(NamedTuple):
    path: str
    prefix: str
    ancestor_real_paths: tuple[str, ...]


def walk_directories(
    root: str, on_skip: Callable[[str, str], None] = lambda *_: None
) -> Iterator[DirectoryListing]:
    """Yields each directory once, breadth first, even if several symlinks lead to it.

    Symlinks are followed last, so a directory below `root` is listed under its real name.

    Args:
        root: The directory to start from.
        on_skip: Called with the prefix and the reason for an unreadable or repeated directory.
    """
    prefixes_by_real_path: dict[str, str] = {}
    next_level = [_PendingDirectory(root, "", ())]
    symlinks = deque[_PendingDirectory]()
    while next_level or symlinks:
        current_level = next_level or [symlinks.popleft()]
        next_level = []
        filesystem.prefetch_listings(directory.path for directory in current_level)
        for path, prefix, ancestors in current_level:
            real_path = os.path.realpath(path) if is_local(path) else path
            real_prefix = real_path.rstrip("/") + "/"
            if any(f"{ancestor}/".startswith(real_prefix) for ancestor in ancestors):
                on_skip(prefix, "a link to a directory that contains it")
                continue
            if (first_prefix := prefixes_by_real_path.setdefault(real_path, prefix)) != prefix:
                on_skip(prefix, f"the same directory as {first_prefix}")
                continue
            try:
                listing = _list_directory(path, prefix)
            except OSError as error:
                on_skip(prefix or path, error.strerror or str(error))
                continue
            yield listing
            for name in listing.directory_names:
                child = _PendingDirectory(
                    os.path.join(path, name), f"{prefix}{name}/", (*ancestors, real_path)
                )
                if is_local(path) and os.path.islink(child.path):
                    symlinks.append(child)
                else:
                    next_level.append(child)


def is_glob(path: str) -> bool:
    """Returns whether a path contains a wildcard.

    Args:
        path: A path or glob pattern.
    """
    return bool(_WILDCARD_PATTERN.search(path))


def expand_glob(pattern: str, root: str | None = None) -> list[str]:
    """Returns the sorted paths that match a glob.

    Args:
        pattern: The glob, in which "**" matches any number of directories.
        root: The directory that `pattern` is relative to. If None, `pattern` must be absolute.
    """
    if root is None:
        if not (wildcard := _WILDCARD_PATTERN.search(pattern)):
            return [pattern] if filesystem.exists(pattern) else []
        root = os.path.dirname(pattern[: wildcard.start()])
        pattern = pattern[len(root) :]
    paths = [root]
    for component in filter(None, pattern.split("/")):
        directories = list(filter(filesystem.is_dir, paths))
        if component == "**":
            paths = [
                listing.path for directory in directories for listing in walk_directories(directory)
            ]
        elif is_glob(component):
            filesystem.prefetch_listings(directories)
            paths = [
                os.path.join(directory, name)
                for directory in directories
                for name in fnmatch.filter(filesystem.list_names(directory), component)
                if name[0] != "."
            ]
        else:
            paths = [
                filesystem.resolve_relative_path(directory, f"./{component}")
                for directory in directories
            ]
    return sorted(set(filter(filesystem.exists, paths)))


def _list_directory(path: str, prefix: str) -> DirectoryListing:
    if is_local(path):
        with os.scandir(path) as entries:
            types = {entry.name: _get_entry_type(entry) for entry in entries}
    else:
        types = {
            name: "directory" if filesystem.is_dir(f"{path}/{name}") else "file"
            for name in filesystem.list_names(path)
        }
    listing = DirectoryListing(path, prefix, [], [], [])
    for name in sorted(types):
        is_directory = types[name] == "directory"
        if name[0] == "." or (is_directory and name in _IGNORED_DIRECTORY_NAMES):
            listing.omitted_entries.append((f"{name}/" if is_directory else name, "hidden"))
        elif types[name] is None:
            listing.omitted_entries.append((name, "not a regular file"))
        else:
            (listing.directory_names if is_directory else listing.file_names).append(name)
    return listing


def _get_entry_type(entry: os.DirEntry[str]) -> _EntryType:
    """Returns None for a special file, such as a pipe, which would block its reader."""
    if entry.is_symlink() and not os.path.exists(entry):
        return "file"  # A broken symlink is later reported as unreadable.
    if entry.is_dir():
        return "directory"
    return "file" if entry.is_file() else None
