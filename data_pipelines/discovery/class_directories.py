"""Derives labels and splits from directory names."""

import dataclasses

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.discovery.listing import Listing, collect_classes, parse_source_group
from data_pipelines.discovery.scan import FileTree
from data_pipelines.metadata import SPLIT_NAMES, normalize_unicode


def list_class_directories(tree: FileTree) -> Listing:
    """Lists videos laid out as `[split/][class/]video` or `class/split/video`.

    Directories that contain all of the videos are ignored.

    Args:
        tree: The files below the dataset's root.

    Raises:
        InputError: If split directories are mixed with other directories.
    """
    # Each video's directory path, as a list of names.
    paths = [normalize_unicode(entry.id).split("/")[:-1] for entry in tree.videos]
    paths = _strip_common_directories(paths, keep_splits=True)
    splits: list[str | None] = [None] * len(paths)
    for depth in (0, 1):  # split/class/, or class/split/
        if _has_split_directories(paths, depth, tree.root):
            splits = [
                SPLIT_NAMES[path.pop(depth).lower()] if path[depth:] else None for path in paths
            ]
            paths = _strip_common_directories(paths, keep_splits=False)
            break

    # A single directory name, such as "videos", is not a class.
    has_labels = len({path[0] for path in paths if path}) > 1
    entries = tuple(
        dataclasses.replace(
            entry,
            labels=tuple(path[:1]) if has_labels else (),
            split=split,
            group=parse_source_group(entry.id),
        )
        for entry, path, split in zip(tree.videos, paths, splits, strict=True)
    )
    if tree.empty_directories:
        log.warning(
            "No videos in %s. Empty directories do not define classes.",
            format_truncated_list(tree.empty_directories),
        )
    return Listing(
        format_description="class directories" if has_labels else "a directory without labels",
        entries=entries,
        classes=collect_classes(entries),
        skipped_videos=tuple(tree.skipped_videos),
    )


def _strip_common_directories(paths: list[list[str]], keep_splits: bool) -> list[list[str]]:
    while len(top_level_names := {path[0] for path in paths if path}) == 1:
        if keep_splits and top_level_names.pop().lower() in SPLIT_NAMES:
            break
        paths = [path[1:] for path in paths]
    return paths


def _has_split_directories(paths: list[list[str]], depth: int, root: str) -> bool:
    names = {path[depth] for path in paths if path[depth:]}
    split_names = {name for name in names if name.lower() in SPLIT_NAMES}
    if split_names == names or not split_names:
        return bool(split_names)
    # "train" next to "bus" and "car" is a class, unless it contains class directories itself.
    has_subdirectories = any(path[depth + 1 :] and path[depth] in split_names for path in paths)
    if len(split_names) == 1 and not has_subdirectories:
        return False
    raise InputError(
        f"{root} has split directories ({format_truncated_list(sorted(split_names))}) next to "
        f"other directories ({format_truncated_list(sorted(names - split_names))}). Move those "
        "into a split or out of the dataset, or pass a table with path, label and split columns."
    )
