"""Reads class names and top-level categories from the vocabulary file of any release."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.csv_reader import Row, read_rows
from data_pipelines.metadata import SPLIT_NAMES
from data_pipelines.storage import filesystem
from data_pipelines.youtube8m.schema import CLASS_COUNT_BY_RELEASE

MAX_CLASS_INDEX_DIGITS = 6
MAX_EXCERPT_LENGTH = 40
"""The number of characters of an invalid value that an error message quotes."""

_FILENAMES = ("vocabulary.csv", "label_names.csv")
_INDEX_COLUMNS = ("index", "label_id")
_NAME_COLUMNS = ("name", "label_name", "labelname", "knowledgegraphid")
_CATEGORY_COLUMNS = ("vertical1", "firstvertical")


class Vocabulary(NamedTuple):
    """The classes of a dataset, in index order.

    Attributes:
        names: The unique class names. An unnamed class uses its index as its name.
        categories: Each class's first top-level category. Empty if the file has no categories.
    """

    names: tuple[str, ...]
    categories: tuple[str, ...] = ()


def find_vocabulary(directories: Iterable[str]) -> str | None:
    """Returns the path of the first vocabulary file in `directories`, or None.

    Args:
        directories: The directories to search, in order. If one is named after a record level or
            a split, its parent is searched too.
    """
    search_queue = list(dict.fromkeys(directories))
    for directory in search_queue:
        if os.path.basename(directory).lower() in ("video", "frame", *SPLIT_NAMES):
            search_queue.append(os.path.dirname(directory))
        name_by_lowercase = {name.lower(): name for name in filesystem.list_names(directory)}
        for filename in _FILENAMES:
            if filename in name_by_lowercase:
                return os.path.join(directory, name_by_lowercase[filename])
    return None


def make_numeric_vocabulary(class_count: int) -> Vocabulary:
    """Returns a vocabulary that names each class by its index.

    Args:
        class_count: The number of classes.
    """
    return Vocabulary(tuple(map(str, range(class_count))))


def read_vocabulary(path: str, release: int = 0) -> Vocabulary:
    """Reads a vocabulary file.

    Args:
        path: A CSV file with a row per class.
        release: The release year of the shards, or 0. A file with gaps in its indices, such as
            the 2019 vocabulary, is extended to this release's class count.

    Raises:
        InputError: If the file is malformed or belongs to another release.
    """
    rows = _read_rows_by_class(path)
    class_count = max(rows) + 1
    if class_count > len(rows):
        class_count = max(class_count, CLASS_COUNT_BY_RELEASE.get(release, 0))
    elif (
        release
        and class_count in CLASS_COUNT_BY_RELEASE.values()
        and class_count != CLASS_COUNT_BY_RELEASE[release]
    ):
        raise InputError(
            f"{path} has {class_count:,} classes, but the shards are from the {release} release, "
            f"which has {CLASS_COUNT_BY_RELEASE[release]:,} with different indices. Use that "
            "release's vocabulary."
        )
    indices = range(class_count)
    names = [_get_cell(rows.get(index), _NAME_COLUMNS) or str(index) for index in indices]
    name_counts = Counter(names)
    unique_names = tuple(
        name if name_counts[name] == 1 else f"{name} ({index})" for index, name in enumerate(names)
    )
    categories = tuple(_get_cell(rows.get(index), _CATEGORY_COLUMNS) for index in indices)
    return Vocabulary(unique_names, categories if any(categories) else ())


def read_class_indices(path: str) -> list[int]:
    """Returns the sorted class indices that a file lists.

    Args:
        path: A vocabulary file, or a list of indices such as segment_label_ids.csv.
    """
    return sorted(_read_rows_by_class(path))


def _read_rows_by_class(path: str) -> dict[int, Row]:
    filesystem.check_exists("vocabulary", path)
    rows: dict[int, Row] = {}
    for row_index, row in enumerate(read_rows(path, *_INDEX_COLUMNS, "labelname")):
        # The 2016 file has no index column, and lists the classes in index order.
        has_index_column = bool(row.cells.keys() & _INDEX_COLUMNS)
        text = _get_cell(row, _INDEX_COLUMNS) if has_index_column else str(row_index)
        if not text.isdecimal() or len(text) > MAX_CLASS_INDEX_DIGITS:
            raise InputError(f"{row.location}: '{text[:MAX_EXCERPT_LENGTH]}' is not a class index.")
        if rows.setdefault(int(text), row) is not row:
            raise InputError(f"{row.location}: class {text} is listed twice. Keep one row.")
    return rows


def _get_cell(row: Row | None, columns: tuple[str, ...]) -> str:
    """Returns the first non-empty value among `columns`, or an empty string."""
    return next(filter(None, map(row.cells.get, columns)), "") if row else ""
