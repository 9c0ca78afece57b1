"""Combines several annotation files, and the directory names, into one listing."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.discovery.annotations import AnnotationFile
from data_pipelines.discovery.class_directories import list_class_directories
from data_pipelines.discovery.listing import Listing, check_class_spelling, collect_classes
from data_pipelines.discovery.scan import FileTree
from data_pipelines.metadata import TEST, TRAIN, VALIDATION, Entry, SkippedVideo


class AnnotationConflictError(InputError):
    """Two annotation files give a video different labels or groups."""


def merge_entries(files: Sequence[AnnotationFile]) -> list[Entry]:
    """Returns the videos of all files. A file may supply the fields that another one lacks.

    Args:
        files: The annotation files of one directory.

    Raises:
        AnnotationConflictError: If two files give a video different labels or groups.
        InputError: If two files put a video in different splits.
    """
    ranges_by_path: dict[str, list[Entry]] = defaultdict(list)
    for file in files:
        for entry in filter(_has_time_range, file.listing.entries):
            ranges_by_path[entry.path].append(entry)
    entries: dict[str, Entry] = {}
    source_paths: dict[str, str] = {}
    for file in files:
        file_entries = file.listing.entries
        if ranges_by_path and not any(map(_has_time_range, file_entries)):
            # What a file says of a whole video applies to the time ranges in another file.
            file_entries = tuple(
                dataclasses.replace(entry, id=target.id, start=target.start, end=target.end)
                for entry in file_entries
                for target in ranges_by_path.get(entry.path, [entry])
            )
        for entry in file_entries:
            source_path = source_paths.setdefault(entry.id, file.path)
            previous = entries.get(entry.id)
            entries[entry.id] = (
                _merge_fields(previous, entry, f"{source_path} and {file.path}")
                if previous
                else entry
            )
    return list(entries.values())


def apply_annotations(
    tree: FileTree, files: Sequence[AnnotationFile], entries: Sequence[Entry]
) -> Listing:
    """Returns a directory's listing. Directory names supply what the annotation files lack.

    Args:
        tree: The files below the dataset's root.
        files: The annotation files in use.
        entries: The result of `merge_entries`.
    """
    names = format_truncated_list([file.path.removeprefix(f"{tree.root}/") for file in files])
    try:
        directory_entries = list_class_directories(tree).entries
    except InputError:
        if not all(entry.split for entry in entries) or not collect_classes(entries):
            raise
        directory_entries = tuple(tree.videos)  # The layout is ambiguous, but is not needed.
    defaults = {entry.path: entry for entry in directory_entries}
    if any(entry.labels not in ((), defaults.get(entry.path, entry).labels) for entry in entries):
        # The directories are not the classes of the annotation files.
        defaults = {path: dataclasses.replace(entry, labels=()) for path, entry in defaults.items()}
    listed_entries = [
        dataclasses.replace(
            entry,
            labels=entry.labels or default.labels,
            split=entry.split or default.split,
            group=entry.group or default.group,
        )
        for entry in entries
        for default in [defaults.get(entry.path, entry)]
    ]

    listed_paths = {entry.path for entry in entries}
    listed_splits = {entry.split for entry in entries}
    unlisted_entries = [entry for path, entry in defaults.items() if path not in listed_paths]
    kept_entries = []
    skipped_videos = {video.id: video for file in files for video in file.listing.skipped_videos}
    for entry in unlisted_entries:
        if (split := entry.split or TRAIN) in listed_splits:
            reason = f"not in the {split} split of {names}"
            skipped_videos[entry.id] = SkippedVideo(entry.id, reason)
        else:
            kept_entries.append(entry)
    unlabeled_ids = [entry.id for entry in kept_entries if not entry.labels]
    if unlabeled_ids and collect_classes(entries):
        log.warning("Unlabeled, since not in %s: %s.", names, format_truncated_list(unlabeled_ids))

    all_entries = sorted([*listed_entries, *kept_entries], key=lambda entry: entry.id)
    classes = _order_classes(files, collect_classes(all_entries))
    check_class_spelling(tree.root, classes)
    return Listing(
        format_description=f"annotated in {names}",
        entries=tuple(all_entries),
        classes=classes,
        skipped_videos=(*tree.skipped_videos, *skipped_videos.values()),
    )


def _has_time_range(entry: Entry) -> bool:
    return entry.start is not None or entry.end is not None


def _merge_fields(previous: Entry, entry: Entry, file_names: str) -> Entry:
    if previous.labels and entry.labels and set(previous.labels) != set(entry.labels):
        raise AnnotationConflictError(f"{file_names} give {entry.id} different labels")
    # A time range's default group is its file.
    groups = {previous.group, entry.group} - {None, entry.id.rpartition("@")[0]}
    if len(groups) > 1:
        raise AnnotationConflictError(f"{file_names} give {entry.id} different groups")
    splits = {previous.split, entry.split} - {None}
    if splits == {VALIDATION, TEST}:  # Test lists are often copies of the validation list.
        splits = {VALIDATION}
    if len(splits) > 1:
        raise InputError(
            f"{file_names} put {entry.id} in both the {previous.split} and the {entry.split} "
            "split. Remove it from one, or move one file out of the directory."
        )
    return dataclasses.replace(
        previous,
        labels=previous.labels or entry.labels,
        split=next(iter(splits), None),
        group=next(iter(groups), previous.group or entry.group),
    )


def _order_classes(files: Sequence[AnnotationFile], labels: Sequence[str]) -> tuple[str, ...]:
    """Returns the order of a file that has all classes, which may be that of their indices."""
    classes = {*labels, *(name for file in files for name in file.listing.classes)}
    complete_orders = (file.listing.classes for file in files if {*file.listing.classes} == classes)
    return next(complete_orders, tuple(sorted(classes)))
