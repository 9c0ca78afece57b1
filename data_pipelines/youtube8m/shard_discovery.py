"""Finds the shards of a directory, file or glob, and infers their split and record level."""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence

from google.protobuf.message import DecodeError

from data_pipelines.common.errors import InputError, make_not_found_error
from data_pipelines.common.types import PathLike
from data_pipelines.metadata import SPLIT_NAMES, TEST, TRAIN, VALIDATION
from data_pipelines.records.detection import read_first_record
from data_pipelines.records.readers import is_record_file
from data_pipelines.storage import filesystem
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.storage.traversal import expand_glob, is_glob, walk_directories
from data_pipelines.youtube8m.schema import parse_record

# Official filenames append two random characters without a separator, as in trainab and testEZ.
_SPLIT_BY_PREFIX = {"train": TRAIN, "validat": VALIDATION, "test": TEST}


def find_shards(path: PathLike) -> list[str]:
    """Returns the sorted paths of the record files at `path`. The list may be empty.

    Args:
        path: A file, a directory or a glob.

    Raises:
        InputError: If `path` does not exist and matches nothing.
    """
    absolute_path = str(to_absolute_path(path))
    filesystem.invalidate_listings(absolute_path)
    matches = [absolute_path] if filesystem.exists(absolute_path) else expand_glob(absolute_path)
    if not matches:
        if is_glob(absolute_path):
            raise InputError(f"No file matches {path}.")
        raise make_not_found_error("data", path)
    return collect_shards(matches)


def collect_shards(paths: Iterable[str]) -> list[str]:
    """Returns the sorted paths of the record files in `paths`.

    Args:
        paths: Files, and directories to search recursively.
    """
    shards: set[str] = set()
    for path in paths:
        directories = walk_directories(path) if filesystem.is_dir(path) else ()
        nested_paths = [
            os.path.join(directory.path, name)
            for directory in directories
            for name in directory.file_names
        ]
        shards.update(filter(filesystem.is_file, filter(is_record_file, [path, *nested_paths])))
    # Symbolic links to the same shard must not count twice.
    shard_by_real_path = {os.path.realpath(shard): shard for shard in sorted(shards, reverse=True)}
    return sorted(shard_by_real_path.values())


def find_enclosing_directory(path: PathLike) -> str:
    """Returns the nearest existing directory at or above `path`.

    Args:
        path: A file, a directory or a glob.
    """
    directory = str(to_absolute_path(path))
    while directory and not filesystem.is_dir(directory):
        directory = os.path.dirname(directory)
    return directory


def infer_shard_split(shard: str, root: str) -> str | None:
    """Returns the split that the filename or else the nearest directory names, or None.

    Args:
        shard: The path of a shard.
        root: The topmost directory whose name is considered.
    """
    for name in reversed(os.path.relpath(shard, os.path.dirname(root)).lower().split(os.sep)):
        if name == os.path.basename(shard).lower():
            splits = [
                split for prefix, split in _SPLIT_BY_PREFIX.items() if name.startswith(prefix)
            ]
            splits += filter(None, map(SPLIT_NAMES.get, re.split(r"[^a-z]+", name)))
            if splits:
                return splits[0]
        elif name in SPLIT_NAMES:
            return SPLIT_NAMES[name]
    return None


def select_preferred_level(shards: Sequence[str], has_frames: bool) -> list[str]:
    """Drops the directories of the other record level, unless no shard would remain.

    This avoids indexing 1.5 TB of frame-level records for a video-level model.

    Args:
        shards: The paths of the shards.
        has_frames: True to prefer frame-level shards, and False to prefer video-level shards.
    """
    if len({os.path.dirname(shard) for shard in shards}) == 1:
        return list(shards)
    other_level_shards = set(filter_by_level(shards, not has_frames))
    return [shard for shard in shards if shard not in other_level_shards] or list(shards)


def filter_by_level(shards: Sequence[str], has_frames: bool) -> list[str]:
    """Returns the shards of one record level, judging each directory by its first record.

    Args:
        shards: The paths of the shards.
        has_frames: True for frame-level shards, and False for video-level shards.
    """
    shards_by_directory: dict[str, list[str]] = {}
    for shard in shards:
        shards_by_directory.setdefault(os.path.dirname(shard), []).append(shard)
    matching_shards = []
    for directory_shards in shards_by_directory.values():
        # Indexing reports an invalid record later, with its location and cause.
        with contextlib.suppress(DecodeError, ValueError):
            if parse_record(read_first_record(directory_shards)).schema.has_frames == has_frames:
                matching_shards += directory_shards
    return matching_shards
