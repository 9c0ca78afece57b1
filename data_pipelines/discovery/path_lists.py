"""Reads lists with no header and a `path label` per line, as in PyTorchVideo and MMAction2."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.annotations import (
    Annotation,
    AnnotationFile,
    make_listing,
    make_separator_error,
    parse_labels,
)
from data_pipelines.discovery.csv_reader import find_header, make_missing_column_error
from data_pipelines.discovery.path_resolution import VIDEO_PATH_PATTERN, Matches, VideoLocator
from data_pipelines.discovery.table_columns import get_field
from data_pipelines.metadata import SPLIT_NAMES
from data_pipelines.storage.limits import MAX_HEADER_SEARCH_LINES
from data_pipelines.storage.serialization import unescape_formula

_DELIMITERS = ",;\t|"
_MAX_LINE_LENGTH = 4096
_MAX_PATH_CANDIDATE_COUNT = 8
_INTEGER_PATTERN = re.compile(r"-?\d{1,9}(\.0+)?")
_UNLABELED_INDEX = -1  # PyTorchVideo's label for a line that has none.
_ADD_HEADER_REMEDY = "Add a header row that names the columns, such as path,start,end,label."


class _Line(NamedTuple):
    """A line, split after its path. `cells` are the rest, split at an explicit delimiter."""

    location: str
    path: str
    cells: list[str]

    @property
    def integers(self) -> list[int] | None:
        """The values after the path, or None unless all of them are integers."""
        words = re.findall(r"[^\s,;|]+", " ".join(self.cells))
        is_numeric = all(map(_INTEGER_PATTERN.fullmatch, words))
        return [int(float(word)) for word in words] if is_numeric else None


def read_path_list(path: str, text: str, locator: VideoLocator) -> AnnotationFile | None:
    """Parses a path list. Returns None if no line starts with the path of an existing video.

    Args:
        path: The list's path.
        text: The list's content.
        locator: Finds the videos that the list names.

    Raises:
        InputError: If the values after a path could be something other than labels.
    """
    first_lines = [line for _, line in itertools.islice(_iter_lines(text), MAX_HEADER_SEARCH_LINES)]
    first_paths = [prefix for line in first_lines for prefix, _ in _list_split_points(line)]
    if not any(map(VIDEO_PATH_PATTERN.fullmatch, first_paths)) and not locator.locate(
        path, first_paths
    ):
        return None
    split_points = {number: _list_split_points(line) for number, line in _iter_lines(text)}
    matches = locator.locate(
        path, (prefix for points in split_points.values() for prefix, _ in points)
    )
    if not matches:
        return None
    lines: list[_Line] = []
    for line_number, points in split_points.items():
        listed_path, rest = next((point for point in points if point[0] in matches), points[-1])
        is_path = listed_path in matches or VIDEO_PATH_PATTERN.fullmatch(listed_path)
        is_comment = listed_path.startswith("#") and listed_path not in matches
        is_title = not (lines or is_path or "/" in listed_path)
        if not is_comment and not is_title:
            lines.append(_Line(f"{path}, line {line_number}", listed_path, _split_cells(rest)))
    header = find_header(text, lambda names: len(names) > 1 and any(map(get_field, names)))
    if header and f"{path}, line {header.line_number + 1}" == lines[0].location:
        raise make_missing_column_error(path, text, "path")
    existing_lines = [line for line in lines if line.path in matches]
    has_frame_counts = _has_frame_counts(existing_lines, matches)
    if not has_frame_counts:
        _check_only_labels(existing_lines)
    annotations = [
        # The labels of a missing video are dropped, since its line may be a note.
        Annotation(line.location, line.path, _get_labels(line, has_frame_counts))
        if line.path in matches
        else Annotation(line.location, line.path)
        for line in lines
    ]
    _check_label_words(path, {label for item in annotations for label in item.labels})
    return AnnotationFile(path, make_listing(path, "a list of paths", annotations, matches))


def _iter_lines(text: str) -> Iterator[tuple[int, str]]:
    for line_number, line in enumerate(io.StringIO(text, newline=None), start=1):
        line = line.replace("\xa0", " ").strip(" \n" + _DELIMITERS)
        if line and "\0" not in line:
            yield line_number, line[:_MAX_LINE_LENGTH]


def _list_split_points(line: str) -> list[tuple[str, str]]:
    """Returns the pairs of a possible path and the rest of the line, the longest path first."""
    if match := re.fullmatch(r'"([^"]*)"(.*)', line):
        # A spreadsheet quotes a whole line that has a comma, since it sees a single cell.
        return [(match[1], match[2])] if match[2] else _list_split_points(match[1])
    line = unescape_formula(line)
    ends = [match.start() for match in re.finditer(rf"[ {_DELIMITERS}]+|$", line)]
    if video_match := VIDEO_PATH_PATTERN.match(line):
        ends = [video_match.end()]
    return [(line[:end], line[end:]) for end in reversed(ends[:_MAX_PATH_CANDIDATE_COUNT])]


def _split_cells(rest: str) -> list[str]:
    rest = rest.strip(" ")
    delimiter = rest[0] if rest.startswith(tuple(_DELIMITERS)) else "\t"
    cells = next(csv.reader([rest], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _has_frame_counts(lines: Sequence[_Line], matches: Matches) -> bool:
    """Returns whether the list has MMAction2's rawframe format, `directory frame_count label`."""
    if any(VIDEO_PATH_PATTERN.fullmatch(line.path) for line in lines):
        return False
    values = [re.findall(r"[^\s,;|]+", " ".join(line.cells)) for line in lines]
    if not all(words and _INTEGER_PATTERN.fullmatch(words[0]) for words in values):
        return False
    count_errors = [
        abs(int(float(words[0])) - len(frame_names))
        for line, words in zip(lines, values, strict=True)
        if (frame_names := matches[line.path][0].frame_names)
    ]
    if all(len(words) == 1 for words in values):
        return bool(count_errors) and not any(count_errors)
    # Extraction tools differ by a frame, as do optical flow and RGB.
    if 2 * sum(error > 1 for error in count_errors) > len(count_errors):
        raise InputError(
            f"{lines[0].location}: expected 'directory frame_count label', but the list's frame "
            "counts are not those of its directories. Correct them, or for clips at an offset, "
            "use a table with path, start, end and label columns."
        )
    return bool(count_errors) or all(len(words) > 1 for words in values)


def _check_only_labels(lines: Sequence[_Line]) -> None:
    """Rejects further columns, such as times or splits, which would otherwise become labels."""
    if not lines:
        return
    for line in lines:
        words = " ".join(line.cells).split()
        number_count = sum(bool(re.fullmatch(r"-?\d[\d.:,]*", word)) for word in words)
        has_index_cell = words and re.match(r"\d+[,|]", words[0])
        if line.integers is None and (len(line.cells) > 1 or number_count > 1 or has_index_cell):
            raise InputError(
                f"{line.location} has more than a path and labels. {_ADD_HEADER_REMEDY} Separate "
                "several labels with ';', and quote a label that contains the delimiter."
            )
    values = [line.integers or [] for line in lines]
    cell_counts = {len(line.cells) for line in lines}
    has_columns = len(cell_counts) == 1 and max(cell_counts) > 1
    has_counts = {len(row) for row in values} == {2} and (
        min(row[0] for row in values) > max(row[1] for row in values)
    )
    word_lists = [" ".join(line.cells).lower().split() for line in lines]
    has_splits = all(not SPLIT_NAMES.keys().isdisjoint(words) for words in word_lists)
    if has_columns or has_counts or has_splits:
        raise InputError(
            f"{lines[0].location}: '{' '.join(lines[0].cells)}' could be labels, or columns such "
            f"as a frame count, times or a split. {_ADD_HEADER_REMEDY}"
        )


def _get_labels(line: _Line, has_frame_count: bool) -> tuple[str, ...]:
    if (integers := line.integers) is not None:
        indices = dict.fromkeys(integers[has_frame_count:])
        return tuple(str(index) for index in indices if index != _UNLABELED_INDEX)
    text = " ".join(line.cells)
    return parse_labels(re.sub(r"^[\d.]+[\s,;|]*", "", text) if has_frame_count else text)


def _check_label_words(path: str, classes: set[str]) -> None:
    """Rejects a label such as "cat dog" if each of its words is a label too."""
    for label in sorted(classes):
        words = re.findall(r"[^\s,|]+", label)
        if len(words) > 1 and classes.issuperset(words):
            raise make_separator_error(path, label)
