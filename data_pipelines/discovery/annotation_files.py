"""Detects the format of an annotation file that is passed as the dataset, and reads it."""

import os
import re

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.discovery.annotations import AnnotationFile, find_splits
from data_pipelines.discovery.csv_reader import make_missing_column_error
from data_pipelines.discovery.id_path_list import read_id_path_list
from data_pipelines.discovery.label_names import name_class_indices
from data_pipelines.discovery.listing import Listing
from data_pipelines.discovery.path_lists import read_path_list
from data_pipelines.discovery.path_resolution import VIDEO_PATH_PATTERN, VideoLocator
from data_pipelines.discovery.tables import read_table
from data_pipelines.storage import filesystem
from data_pipelines.storage.limits import MAX_HEADER_SEARCH_LINES, read_list_file

READABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".tab", ".jsonl")
SPREADSHEET_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
UNREADABLE_SUFFIXES = (*SPREADSHEET_SUFFIXES, ".json", ".parquet")
CONVERSION_REMEDY = "Save it as a CSV table with path and label columns"
_MAX_EXCERPT_LENGTH = 200


def list_annotation_file(path: str, fps: float, infer_annotations: bool = True) -> Listing:
    """Lists the videos in a table, a path list or a list of ids and paths.

    Args:
        path: The file.
        fps: The frame rate of videos that declare none.
        infer_annotations: If False, a table's columns are matched by their exact names only.

    Raises:
        InputError: If the file has none of these formats, or is invalid.
    """
    text = read_list_file(path)
    is_json = path.lower().endswith(".jsonl")
    if not is_json and (listing := read_id_path_list(path, text, fps)):
        return listing
    locator = VideoLocator.for_file(path, fps)
    file = parse_annotation_file(path, text, locator, infer_annotations)
    if file is None:
        cells = re.split(r"[\t\r\n]", text, maxsplit=MAX_HEADER_SEARCH_LINES)
        matches = map(VIDEO_PATH_PATTERN.match, cells[:MAX_HEADER_SEARCH_LINES])
        if not is_json and (match := next(filter(None, matches), None)):
            raise InputError(
                f"None of the videos in {path} exists, such as {match[0][:_MAX_EXCERPT_LENGTH]}. "
                "Its paths are relative to the list. If it has other columns before the path, add "
                "a header row that names them."
            )
        raise make_missing_column_error(path, "" if is_json else text, "path")
    # A table in vidjax's own format keeps its labels as written.
    if infer_annotations and not {"path", "label"} <= set(file.column_names):
        (file,), _ = name_class_indices([file], locator.root)
    warn_about_ignored_columns(file)
    _warn_about_other_splits(path)
    return file.listing


def parse_annotation_file(
    path: str, text: str, locator: VideoLocator, infer_annotations: bool = True
) -> AnnotationFile | None:
    """Parses a table or a path list. Returns None if the file is neither.

    Args:
        path: The file's path.
        text: The file's content.
        locator: Finds the videos that the file lists.
        infer_annotations: If False, a table's columns are matched by their exact names only.
    """
    table = read_table(path, text, locator, infer_annotations)
    if table or path.lower().endswith(".jsonl"):
        return table
    return read_path_list(path, text, locator)


def warn_about_ignored_columns(file: AnnotationFile) -> None:
    """Logs the columns of a table that were not read.

    Args:
        file: The parsed table.
    """
    if file.ignored_columns:
        log.warning(
            "%s: ignoring the columns %s. To use one, name it path, label, split, group, start or "
            "end.",
            file.path,
            format_truncated_list(file.ignored_columns, max_count=10),
        )


def _warn_about_other_splits(path: str) -> None:
    """Names val.txt when train.txt is passed, since training would not hold out its videos."""
    directory, name = os.path.split(path)
    if find_splits(name) != {"train"}:
        return
    other_names = [
        other_name
        for other_name in sorted(filesystem.list_names(directory))
        if other_name.lower().endswith(READABLE_SUFFIXES) and find_splits(other_name) - {"train"}
    ]
    if other_names:
        log.warning(
            "Not using %s, beside %s. To use all splits, pass the directory that contains the "
            "lists and the videos.",
            format_truncated_list(other_names),
            path,
        )
