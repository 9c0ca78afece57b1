"""Parses the official split files of UCF101, HMDB51, Kinetics and Something-Something."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from data_pipelines.common.errors import InputError, check_choice
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.discovery.csv_reader import parse_seconds, read_rows
from data_pipelines.metadata import SPLIT_NAMES, TEST, TRAIN, UNUSED
from data_pipelines.storage import filesystem
from data_pipelines.storage.limits import check_file_size, read_list_file
from data_pipelines.storage.paths import remove_extension
from data_pipelines.storage.serialization import read_json

_HMDB51_SPLITS_BY_CODE = {"0": UNUSED, "1": TRAIN, "2": TEST}
_HEADER_PROBE_BYTES = 4096
_MAX_LINE_LENGTH = 1024
_MAX_EXCERPT_LENGTH = 80

_FileMatch = tuple[str, re.Match[str]]


class SplitItem(NamedTuple):
    """A video in an official split file.

    Attributes:
        name: The video's file name, without its directory or extension.
        label: The class name, or None for an unlabeled video.
        split: "train", "val", "test" or "unused".
        time_range: The start and end in seconds, for a segment of a longer video.
    """

    name: str
    label: str | None
    split: str
    time_range: tuple[float, float] | None = None


class OfficialSplits(NamedTuple):
    """The contents of a dataset's official split files.

    Attributes:
        title: The name of the dataset and its split, for messages.
        videos: The listed videos.
        classes: The class names, in the published order where there is one.
        paths: The dataset's files, including those of its other splits.
    """

    title: str
    videos: list[SplitItem]
    classes: tuple[str, ...]
    paths: list[str]


def read_official_splits(
    document_paths: Sequence[str], split: int | None = None
) -> OfficialSplits | None:
    """Parses the official split files among `document_paths`. Returns None if there are none.

    Args:
        document_paths: The paths of a dataset's text files.
        split: The number of the split. None means 1.

    Raises:
        InputError: If a file is malformed, `split` does not exist, or several datasets are present.
    """
    parsers = (_parse_ucf101, _parse_hmdb51, _parse_kinetics, _parse_something_something)
    split_number = 1 if split is None else split
    datasets = [dataset for parser in parsers if (dataset := parser(document_paths, split_number))]
    if len(datasets) > 1:
        raise InputError(
            f"The data contains the lists of both {datasets[0].title} and {datasets[1].title}. "
            "Pass the directory of one dataset."
        )
    return datasets[0] if datasets else None


def _parse_ucf101(document_paths: Sequence[str], split: int) -> OfficialSplits | None:
    files = _match_file_names(document_paths, r"(train|test)list(?P<number>\d+)\.txt")
    if not files:
        return None
    videos = []
    for path, match in _select_split_files(files, split):
        pattern = r"(?:.*[/\\])?([^/\\]+)[/\\]([^/\\]+?)(?:[\s,;]+\d+)?"
        for label, name in _parse_lines(path, pattern, "Class/video.avi"):
            videos.append(SplitItem(remove_extension(name), label, SPLIT_NAMES[match[1].lower()]))
    class_files = _match_file_names(document_paths, r"classind\.txt")
    names_by_index = {
        int(index): name
        for path, _ in class_files
        for index, name in _parse_lines(path, r"(\d{1,9})[\s,;]+(.+)", "1 ClassName")
    }
    classes = _order_classes([names_by_index[index] for index in sorted(names_by_index)], videos)
    paths = [path for path, _ in files + class_files]
    return OfficialSplits(f"UCF101 split {split}", videos, classes, paths)


def _parse_hmdb51(document_paths: Sequence[str], split: int) -> OfficialSplits | None:
    files = _match_file_names(document_paths, r"(.+)_test_split(?P<number>\d+)\.txt")
    if not files:
        return None
    videos = [
        SplitItem(remove_extension(name), match[1], _HMDB51_SPLITS_BY_CODE[code])
        for path, match in _select_split_files(files, split)
        for name, code in _parse_lines(path, r"(.+?)[\s,;]+([012])", "video.avi 1")
    ]
    paths = [path for path, _ in files]
    return OfficialSplits(f"HMDB51 split {split}", videos, _order_classes([], videos), paths)


def _parse_kinetics(document_paths: Sequence[str], split: int) -> OfficialSplits | None:
    pattern = r"(?:.*[-_.])?(train|val|validate|validation|test)(?:[-_.].*)?\.csv"
    videos = []
    paths = []
    for path, match in _match_file_names(document_paths, pattern):
        if not _has_kinetics_header(path):
            continue
        paths.append(path)
        for row in read_rows(path, "youtube_id"):
            start, end = parse_seconds(row, "time_start"), parse_seconds(row, "time_end")
            if start is None or end is None or not row.cells["youtube_id"]:
                raise InputError(f"{row.location} lacks a youtube_id, time_start or time_end.")
            if end <= start:
                raise InputError(f"{row.location}: the time_end is not after the time_start.")
            videos.append(
                SplitItem(
                    name=row.cells["youtube_id"],
                    label=row.cells.get("label") or None,
                    split=SPLIT_NAMES[match[1].lower()],
                    time_range=(start, end),
                )
            )
    if not videos:
        return None
    check_choice("Kinetics split", str(split), ["1"])
    return OfficialSplits("Kinetics", videos, _order_classes([], videos), paths)


def _has_kinetics_header(path: str) -> bool:
    """Searches raw bytes, since other tables have the same file names and may not be decodable."""
    try:
        header = filesystem.read_range(path, 0, _HEADER_PROBE_BYTES).lower().replace(b"\0", b"")
    except OSError:
        return False
    return all(re.search(column, header) for column in (rb"youtube.id", rb"time.start"))


def _parse_something_something(document_paths: Sequence[str], split: int) -> OfficialSplits | None:
    prefix = r"(?:something-something-v2-)?"
    videos = []
    paths = []
    split_pattern = prefix + r"(train|validation|test)(?:\..*)?\.json"
    for path, match in _match_file_names(document_paths, split_pattern):
        items = read_json(check_file_size(path))
        if not isinstance(items, list) or not any(map(_is_something_something_item, items)):
            continue
        paths.append(path)
        for item_number, item in enumerate(items, start=1):
            if not isinstance(item, dict) or not isinstance(item.get("id"), str | int):
                raise InputError(f"{path}: item {item_number} has no id.")
            label = re.sub(r"[\[\]]", "", str(item.get("template") or "")).strip() or None
            videos.append(SplitItem(str(item["id"]).strip(), label, SPLIT_NAMES[match[1].lower()]))
    if not videos:
        return None
    check_choice("Something-Something split", str(split), ["1"])
    directories = set(map(os.path.dirname, paths))
    sibling_paths = [path for path in document_paths if os.path.dirname(path) in directories]
    class_files = _match_file_names(sibling_paths, prefix + r"labels\.json")
    answer_files = _match_file_names(sibling_paths, prefix + r"test-answers\.csv")
    paths += [path for path, _ in class_files + answer_files]
    published_classes: list[str] = []
    for path, _ in class_files:
        indices = read_json(check_file_size(path))
        try:
            published_classes = sorted(indices.keys(), key=lambda name: int(indices[name]))
        except (AttributeError, TypeError, ValueError, OverflowError):
            raise InputError(f"{path} does not map class names to indices.") from None
    test_labels = {
        name: label
        for path, _ in answer_files
        for name, label in _parse_lines(path, r"(\d+);(.+)", "1420;Class name")
    }
    videos = [video._replace(label=video.label or test_labels.get(video.name)) for video in videos]
    classes = _order_classes(published_classes, videos)
    return OfficialSplits("Something-Something", videos, classes, paths)


def _is_something_something_item(item: object) -> bool:
    return isinstance(item, dict) and "id" in item and ("template" in item or len(item) == 1)


def _match_file_names(paths: Sequence[str], pattern: str) -> list[_FileMatch]:
    regex = re.compile(pattern, re.IGNORECASE)
    matches = ((path, regex.fullmatch(os.path.basename(path))) for path in sorted(paths))
    return [(path, match) for path, match in matches if match]


def _select_split_files(files: list[_FileMatch], split: int) -> list[_FileMatch]:
    split_numbers = sorted({int(match["number"]) for _, match in files})
    check_choice(format_parameter("split"), str(split), [str(number) for number in split_numbers])
    return [(path, match) for path, match in files if int(match["number"]) == split]


def _parse_lines(path: str, pattern: str, example: str) -> Iterator[tuple[str, ...]]:
    """Yields the groups of `pattern` for each non-blank line. Errors show `example`."""
    text = read_list_file(path)
    if not text.strip():
        raise InputError(f"{path} is empty. Download it again, or remove it.")
    for line_number, line in enumerate(text.splitlines(), start=1):
        if line := line.strip():
            match = re.fullmatch(pattern, line) if len(line) < _MAX_LINE_LENGTH else None
            if not match:
                raise InputError(
                    f"{path}, line {line_number}: {line[:_MAX_EXCERPT_LENGTH]!r} does not have "
                    f"the format '{example}'."
                )
            yield match.groups()


def _order_classes(published_classes: list[str], videos: list[SplitItem]) -> tuple[str, ...]:
    """Returns `published_classes`, followed by the videos' other labels in sorted order."""
    labels = sorted({video.label for video in videos if video.label})
    return tuple(dict.fromkeys(published_classes + labels))
