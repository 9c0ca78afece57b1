"""Replaces integer labels with the class names in a label map or in directory names."""

import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence, Set

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.annotations import AnnotationFile, find_splits
from data_pipelines.discovery.csv_reader import find_header, parse_rows
from data_pipelines.discovery.listing import Listing
from data_pipelines.discovery.path_resolution import VIDEO_PATH_PATTERN
from data_pipelines.metadata import Entry, normalize_unicode
from data_pipelines.storage import filesystem
from data_pipelines.storage.limits import check_file_size, read_list_file
from data_pipelines.storage.serialization import read_json

_LABEL_MAP_NAME_PATTERN = re.compile(
    r"(.*[-_. ])?(labels|classes|categories|actions|id2label|label2id"
    r"|(label|class|category)[-_ ]?(map|mapping|ind|index|indices|ids?|names?|list|to[-_]id))"
    r"([-_. ].*|\d*)\.(txt|csv|tsv|json)",
    re.IGNORECASE,
)
_INDEX_COLUMN_PATTERN = re.compile(r"((class|label|category)_?)?(id|idx|index)")
_NAME_COLUMN_PATTERN = re.compile(r"((class|label|category)_?)?name|class|label|category|action")
_INDEX_PATTERN = re.compile(r"[0-9]{1,9}(?:\.0+)?")
_INVALID_NAME_PATTERN = re.compile("^$|[\0\ud800-\udfff]")
_MAX_LINE_LENGTH = 1024
_SEPARATOR = r"[\s,;:|]+"


def is_label_map(path: str, video_names: Set[str]) -> bool:
    """Returns whether a file maps class indices to names.

    Args:
        path: Any file. It is read only if its name is that of a label map.
        video_names: The videos' names without extensions. A labels.txt may list these instead.
    """
    names = _read_label_map(path).values()
    first_words = (re.split(_SEPARATOR, name)[0].rpartition("/")[2] for name in names)
    return 2 * sum(word in video_names for word in first_words) < len(names)


def name_class_indices(
    files: Sequence[AnnotationFile], root: str
) -> tuple[list[AnnotationFile], list[str]]:
    """Names the classes of the files whose labels are all integers, in the same way for each.

    Args:
        files: A dataset's annotation files. A label map is searched for beside them, and then in
            `root`.
        root: The dataset's directory.

    Returns:
        The files, with their classes in index order, and the paths of the label maps in use.

    Raises:
        InputError: If a label map lacks an index, or several label maps disagree.
    """
    indexed_files = {
        file.path: file
        for file in files
        if file.listing.classes and all(map(_INDEX_PATTERN.fullmatch, file.listing.classes))
    }
    if not indexed_files:
        return list(files), []
    listings = [file.listing for file in indexed_files.values()]
    indices = sorted({_parse_index(label) for listing in listings for label in listing.classes})
    names = _find_class_directories(entry for listing in listings for entry in listing.entries)
    label_maps = _find_label_maps(indexed_files.keys(), root)
    # Directories are not affected by whether a label map counts from 0 or from 1.
    if not names or any(
        not {*names.values()} <= {*other.values()} for other in label_maps.values()
    ):
        names = _select_label_map(min(indexed_files), label_maps, indices) if label_maps else {}
    named_files = [
        file._replace(listing=_rename_labels(file.listing, names))
        if file.path in indexed_files
        else file
        for file in files
    ]
    return named_files, list(label_maps)


def _rename_labels(listing: Listing, names: dict[int, str]) -> Listing:
    """Drops the classes that have no name, which only missing videos have."""
    indices = {label: _parse_index(label) for label in sorted(listing.classes, key=float)}
    new_labels = {
        label: names.get(index) if names else str(index) for label, index in indices.items()
    }

    def rename(labels: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, map(new_labels.get, labels))))

    entries = [dataclasses.replace(entry, labels=rename(entry.labels)) for entry in listing.entries]
    return dataclasses.replace(listing, entries=tuple(entries), classes=rename(new_labels))


def _parse_index(text: str) -> int:
    return int(float(text))  # pandas writes "1.0" if a column has missing values.


def _find_class_directories(entries: Iterable[Entry]) -> dict[int, str]:
    """Returns each index's directory name, if each has exactly one directory to itself."""
    indices_by_directory = defaultdict[str, set[int]](set)
    for entry in entries:
        directory_name = os.path.basename(os.path.dirname(entry.path))
        indices_by_directory[directory_name].update(map(_parse_index, entry.labels))
    pairs = [
        (min(indices), normalize_unicode(name))
        for name, indices in indices_by_directory.items()
        if len(indices) == 1
    ]
    index_count = len(set().union(*indices_by_directory.values()))
    return dict(pairs) if len(pairs) == len(dict(pairs)) == index_count > 1 else {}


def _find_label_maps(annotation_paths: Set[str], root: str) -> dict[str, dict[int, str]]:
    for directory in dict.fromkeys([*sorted(map(os.path.dirname, annotation_paths)), root]):
        paths = (os.path.join(directory, name) for name in sorted(filesystem.list_names(directory)))
        if label_maps := {
            path: names
            for path in paths
            if path not in annotation_paths and (names := _read_label_map(path))
        }:
            return label_maps
    return {}


def _select_label_map(
    path: str, label_maps: dict[str, dict[int, str]], indices: Sequence[int]
) -> dict[int, str]:
    results = {}
    for map_path, names in label_maps.items():
        # MMAction2's lists count from 0, whereas UCF101's classInd.txt counts from 1.
        offset = 0
        if indices[0] == 0 and min(names) == 1:
            offset = 1
        elif indices[0] > 0 and min(names) == 0 and indices[-1] == len(names):
            offset = -1
        if unknown_indices := [index for index in indices if index + offset not in names]:
            raise InputError(
                f"{path} has the label {unknown_indices[-1]}, but {map_path} names no such class. "
                "Add it, or move that file out of the directory."
            )
        results[map_path] = {index: names[index + offset] for index in indices}
    (first_path, first_names), *other_results = results.items()
    for map_path, names in other_results:
        if names != first_names:
            raise InputError(
                f"{first_path} and {map_path} give different names to the labels of {path}. "
                "Move one out of the directory."
            )
    return first_names


def _read_label_map(path: str) -> dict[int, str]:
    """Returns the class names by index. Empty if the file is not a label map."""
    name = os.path.basename(path)
    if not _LABEL_MAP_NAME_PATTERN.fullmatch(name) or find_splits(name):
        return {}
    if name.lower().endswith(".json"):
        pairs = _parse_json_pairs(read_json(check_file_size(path)))
    else:
        pairs = _parse_text_pairs(path, read_list_file(path))
    names = {_parse_index(index): normalize_unicode(name.strip('" ')) for index, name in pairs}
    is_one_to_one = len(set(names.values())) == len(pairs)
    is_valid = all(
        not _INVALID_NAME_PATTERN.search(name) and not VIDEO_PATH_PATTERN.match(name)
        for name in names.values()
    )
    return names if is_one_to_one and is_valid else {}


def _parse_json_pairs(content: object) -> list[tuple[str, str]]:
    """Returns the indices and names in `["cat"]`, `{"cat": 0}` or `{"0": "cat"}`."""
    if isinstance(content, list):
        content = dict(enumerate(content))
    pairs = list(content.items()) if isinstance(content, dict) else []
    for candidate in pairs, [(value, key) for key, value in pairs]:
        if all(_INDEX_PATTERN.fullmatch(str(i)) and isinstance(name, str) for i, name in candidate):
            return [(str(index), str(name)) for index, name in candidate]
    return []


def _parse_text_pairs(path: str, text: str) -> list[tuple[str, str]]:
    """Returns the indices and names in a table, in lines that have both, or in a list of names."""
    if header := find_header(text, lambda names: bool(_find_map_columns(names))):
        index_column, name_column = _find_map_columns(header.names)
        rows = parse_rows(path, text, header)
        pairs = [(row.cells[index_column], row.cells[name_column]) for row in rows]
        pairs = [(index, name) for index, name in pairs if _INDEX_PATTERN.fullmatch(index)]
        return pairs if 2 * len(pairs) > len(rows) else []
    stripped_lines = (line.replace('"', "").strip(" \t\xa0,;") for line in text.splitlines())
    lines = [line[:_MAX_LINE_LENGTH] for line in stripped_lines if line and line[0] not in "#`"]
    index_pattern = f"(?P<index>{_INDEX_PATTERN.pattern})"
    for pattern in (
        f"{index_pattern}{_SEPARATOR}(?P<name>.+)",
        rf"(?P<name>.*[^\s,;:|]){_SEPARATOR}{index_pattern}",
    ):
        matches = [match for line in lines if (match := re.fullmatch(pattern, line))]
        pairs = [(match["index"], match["name"]) for match in matches]
        # Lines without an index are titles, unless the indices are really parts of a few names.
        if 2 * len(pairs) > max(len(lines), 2) and min(float(index) for index, _ in pairs) <= 1:
            return pairs
    is_table = len(lines) > 1 and any(all(mark in line for line in lines) for mark in ",;\t|")
    return [] if is_table else [(str(index), line) for index, line in enumerate(lines)]


def _find_map_columns(names: Sequence[str]) -> tuple[str, ...]:
    """Returns a header's index column and name column, or () if it lacks one."""
    index_names = [name for name in names if _INDEX_COLUMN_PATTERN.fullmatch(name)]
    name_names = [name for name in names if _NAME_COLUMN_PATTERN.fullmatch(name)]
    return (index_names[0], name_names[0]) if index_names and name_names else ()
