"""The parsed form of a table or a path list, and its conversion to entries."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.discovery.listing import Listing, check_class_spelling
from data_pipelines.discovery.path_resolution import Matches
from data_pipelines.metadata import SPLIT_NAMES, Entry, SkippedVideo, normalize_unicode
from data_pipelines.storage import filesystem
from data_pipelines.storage.serialization import unescape_formula

_QUOTED_ITEM_PATTERN = re.compile(r"""'([^']*)'|"([^"]*)\"""")


class Annotation(NamedTuple):
    """A row of a table, or a line of a path list.

    Attributes:
        location: The file and line number, for error messages.
        path: The video's path, as listed.
        labels: The class names.
        split: The split that the row assigns, if any.
        group: A name shared by videos that must stay in the same split.
        start: The start of the time range in seconds, or None for the start of the file.
        end: The end of the time range in seconds, or None for the end of the file.
    """

    location: str
    path: str
    labels: tuple[str, ...] = ()
    split: str | None = None
    group: str | None = None
    start: float | None = None
    end: float | None = None


class AnnotationFile(NamedTuple):
    """A table or a path list, with its videos located.

    Attributes:
        path: The file's path.
        listing: The file's videos. Its `skipped_videos` are those that do not exist.
        column_names: The normalized header of a table. Empty for a path list.
        ignored_columns: The columns that were not read.
    """

    path: str
    listing: Listing
    column_names: tuple[str, ...] = ()
    ignored_columns: tuple[str, ...] = ()


def split_words(name: str) -> list[str]:
    """Returns the lowercase words and numbers in a name such as "videoPath" or "Start (ms)".

    Args:
        name: A column, file or directory name.
    """
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def find_splits(name: str) -> set[str]:
    """Returns the splits that a name such as "k400_val_list" or "trainlist" mentions.

    Args:
        name: A file or directory name.
    """
    words = (
        re.sub(r"(list|set|split|data|files?|labels?)$", "", word) for word in split_words(name)
    )
    return {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}


def parse_labels(cell: str) -> tuple[str, ...]:
    """Parses one label, labels joined by ";", or a list as Python, NumPy or JSON prints it.

    Args:
        cell: Text such as `cat`, `cat;dog`, `['cat', 'dog']` or `[1 3]`.
    """
    cell = unescape_formula(cell)
    labels = cell.split(";")
    if match := re.fullmatch(r"\[([^\[\]]*)\]", cell):
        if not _QUOTED_ITEM_PATTERN.sub("", match[1]).strip(", \n"):
            labels = ["".join(item) for item in _QUOTED_ITEM_PATTERN.findall(match[1])]
        elif re.fullmatch(r"[\d,\s]+", match[1]):
            labels = re.findall(r"\d+", match[1])
        elif "," in match[1]:
            labels = match[1].split(",")
    return tuple(dict.fromkeys(filter(None, (normalize_unicode(text.strip()) for text in labels))))


def check_label_separators(path: str, classes: Iterable[str], separator_pattern: str) -> None:
    """Raises InputError if a label such as "cat,dog" consists only of parts of other labels.

    Args:
        path: The annotation file, for the error message.
        classes: The distinct labels.
        separator_pattern: Matches the text that may separate several labels.
    """
    parts_by_label = {
        label: {part.strip() for part in re.split(separator_pattern, label)} for label in classes
    }
    counts = Counter(part for parts in parts_by_label.values() for part in parts)
    for label, parts in parts_by_label.items():
        if len(parts) > 1 and all(counts[part] > 1 for part in parts):
            raise make_separator_error(path, label)


def make_separator_error(path: str, label: str) -> InputError:
    """Returns the error for a label that could be one class or several.

    Args:
        path: The annotation file.
        label: The ambiguous label.
    """
    return InputError(
        f"{path} has the label '{label}', which could be one class or several. Separate several "
        "labels with ';', or join the words of one class with '_'."
    )


def make_listing(
    path: str,
    format_description: str,
    annotations: Iterable[Annotation],
    matches: Matches,
) -> Listing:
    """Returns the videos of one annotation file. Rows that repeat a video add their labels to it.

    Args:
        path: The annotation file.
        format_description: The file's format, for the log.
        annotations: The file's rows.
        matches: The videos by listed path.

    Raises:
        InputError: If rows contradict each other, or a path matches several videos.
    """
    entries: dict[str, Entry] = {}
    missing_videos: dict[str, SkippedVideo] = {}
    labels: set[str] = set()
    for annotation in annotations:
        video = _select_video(path, annotation, matches.get(annotation.path, ()))
        entry = _apply_annotation(annotation, video)
        if (previous := entries.setdefault(entry.id, entry)) is not entry:
            if (previous.split, previous.group) != (entry.split, entry.group):
                raise InputError(
                    f"{annotation.location}: {entry.id} is listed above with another split or "
                    "group. Keep one."
                )
            merged_labels = tuple(dict.fromkeys(previous.labels + entry.labels))
            entries[entry.id] = dataclasses.replace(entry, labels=merged_labels)
        labels.update(entry.labels)
        if annotation.path not in matches:
            reason = f"listed, but there is no video at {entry.path}"
            missing_videos[entry.id] = SkippedVideo(entry.id, reason)
    classes = tuple(sorted(labels))
    check_class_spelling(path, classes)
    return Listing(
        format_description=format_description,
        entries=tuple(entry for entry in entries.values() if entry.id not in missing_videos),
        classes=classes,
        skipped_videos=tuple(missing_videos.values()),
    )


def _select_video(path: str, annotation: Annotation, matches: Sequence[Entry]) -> Entry:
    """Among videos of one name, returns the one in the row's split and class directories."""
    if not matches:
        directory = os.path.dirname(path)
        video_path = filesystem.resolve_relative_path(directory, annotation.path.replace("\\", "/"))
        return Entry(video_path.removeprefix(directory.rstrip("/") + "/"), video_path)
    if len(matches) == 1:
        return matches[0]
    splits = {annotation.split} if annotation.split else find_splits(os.path.basename(path))

    def rank_video(video: Entry) -> tuple[bool, bool]:
        directory = normalize_unicode(os.path.dirname(video.id))
        is_in_class_directory = not set(directory.split("/")).isdisjoint(annotation.labels)
        return not splits.isdisjoint(find_splits(directory)), is_in_class_directory

    best_rank = max(map(rank_video, matches))
    best_videos = [video for video in matches if rank_video(video) == best_rank]
    if len(best_videos) > 1:
        raise InputError(
            f"{annotation.location}: {annotation.path} matches several videos "
            f"({format_truncated_list([video.id for video in best_videos])}). Write the path "
            "relative to this file."
        )
    return best_videos[0]


def _apply_annotation(annotation: Annotation, video: Entry) -> Entry:
    start, end = annotation.start, annotation.end
    has_time_range = start is not None or end is not None
    range_suffix = f"@{start or 0:.10g}-{'' if end is None else format(end, '.10g')}"
    return dataclasses.replace(
        video,
        id=video.id + range_suffix if has_time_range else video.id,
        labels=annotation.labels,
        split=annotation.split,
        group=annotation.group or (video.id if has_time_range else None),
        start=start,
        end=end,
    )
