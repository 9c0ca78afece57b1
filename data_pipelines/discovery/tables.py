"""Reads a CSV or JSON Lines table of videos with their labels, splits, groups and time ranges."""

import io
import json
import re
from collections.abc import Sequence

from data_pipelines.common.errors import InputError, format_suggestion
from data_pipelines.discovery.annotations import (
    Annotation,
    AnnotationFile,
    check_label_separators,
    make_listing,
    make_separator_error,
    parse_labels,
)
from data_pipelines.discovery.csv_reader import (
    Header,
    Row,
    find_header,
    normalize_column_name,
    parse_rows,
    parse_seconds,
    peek_first_row,
)
from data_pipelines.discovery.path_resolution import VIDEO_PATH_PATTERN, VideoLocator
from data_pipelines.discovery.table_columns import (
    EXACT_COLUMN_NAMES,
    Column,
    count_fields,
    get_field,
    is_id_only,
    match_columns,
)
from data_pipelines.metadata import SPLIT_NAMES, UNUSED, normalize_unicode
from data_pipelines.storage.serialization import unescape_formula

_SPLITS_BY_NAME = SPLIT_NAMES | {UNUSED: UNUSED}
_RANGE_ID_PATTERN = re.compile(r"(.+)@(\d{1,9}(?:\.\d+)?)-(\d{1,9}(?:\.\d+)?)?")
_LABEL_LIST_COLUMNS = ("labels", "tags", "classes", "categories", "actions", "activities")


def find_table_header(text: str) -> Header | None:
    """Returns the header of a CSV table of videos, or None if the text has none.

    Args:
        text: The file's content.
    """
    header = find_header(text, _score_header)
    if header is None or is_id_only(header.names):
        header = _find_header_by_values(text) or header or _infer_label_first_header(text)
    if header:
        return header
    header = find_header(text, _score_header, separators=" ")
    # The path list parser reads `path label`, since it allows unquoted spaces in both.
    fields = [get_field(name) for name in header.names] if header else []
    return header if all(fields) and fields != ["path", "label"] else None


def read_table(
    path: str, text: str, locator: VideoLocator, infer_annotations: bool = True
) -> AnnotationFile | None:
    """Parses a table. Returns None if the file has no path column.

    Args:
        path: The table's path.
        text: The table's content.
        locator: Finds the videos that the table lists.
        infer_annotations: If False, reads only `EXACT_COLUMN_NAMES`, and one label per cell.

    Raises:
        InputError: If the header or a row is invalid.
    """
    if path.lower().endswith(".jsonl"):
        rows = _parse_json_lines(path, text)
    else:
        header = find_table_header(text)
        rows = parse_rows(path, text, header) if header else []
    names = tuple(dict.fromkeys(name for row in rows for name in row.cells if name))
    if not count_fields(names):
        return None
    if not infer_annotations and "path" in names:
        columns = {name: Column(name) for name in names if name in EXACT_COLUMN_NAMES}
        annotations = [_parse_row(row, columns, can_split_labels=False) for row in rows]
    else:
        columns = match_columns(path, names, rows[0].cells)
        unmatched_names = [name for name in names if not get_field(name)]
        if "split" not in columns and (column := _find_split_column(rows, unmatched_names)):
            columns["split"] = column
        annotations = [_parse_row(row, columns, can_split_labels=True) for row in rows]
        if "label" in columns:
            _check_label_lists(path, annotations, columns["label"])
    matches = locator.locate(path, (annotation.path for annotation in annotations))
    listing = make_listing(path, "a table", annotations, matches)
    used_names = {column.name for column in columns.values()}
    ignored_names = tuple(name for name in names if name not in used_names)
    return AnnotationFile(path, listing, names, ignored_names)


def _score_header(names: Sequence[str]) -> int:
    # In a path list, "video" or "clip" may be a label.
    return 0 if any(map(VIDEO_PATH_PATTERN.fullmatch, names)) else count_fields(names)


def _find_header_by_values(text: str) -> Header | None:
    """Returns a header such as `label,sample`, in which the column of video files is "path"."""
    header = find_header(text, _score_partial_header)
    first_row = peek_first_row(text, header) if header else []
    indices = [index for index, cell in enumerate(first_row) if VIDEO_PATH_PATTERN.fullmatch(cell)]
    if not header or len(first_row) != len(header.names) or len(indices) != 1:
        return None
    if get_field(header.names[indices[0]]) not in (None, "group"):  # "source" may be either.
        return None
    names = ["path" if index in indices else name for index, name in enumerate(header.names)]
    return header._replace(names=names)


def _infer_label_first_header(text: str) -> Header | None:
    """Returns the missing header of `label,path` lines, whose labels repeat, unlike ids."""
    for separator in ",;\t|":
        header = Header(0, separator, ["label", "path"])
        cells = peek_first_row(text, header)
        is_video_path = [bool(VIDEO_PATH_PATTERN.fullmatch(cell)) for cell in cells]
        # A file name may contain a separator that is followed by a space.
        if is_video_path == [False, True] and f"{cells[0]}{separator} " not in text:
            lines = {line.strip() for line in text.splitlines()} - {""}
            labels = {line.partition(separator)[0] for line in lines}
            return header if 1 < len(labels) <= len(lines) / 2 else None
    return None


def _score_partial_header(names: Sequence[str]) -> int:
    is_possible = len(names) > 1 and not any(map(VIDEO_PATH_PATTERN.fullmatch, names))
    return len(set(filter(None, map(get_field, names)))) if is_possible else 0


def _find_split_column(rows: Sequence[Row], names: Sequence[str]) -> Column | None:
    """Returns the column, such as `fold` or `phase`, that holds only several split names."""
    for name in names:
        values = {row.cells.get(name, "").lower() for row in rows} - {""}
        if "train" in values and len(values) > 1 and values <= SPLIT_NAMES.keys():
            return Column(name)
    return None


def _parse_json_lines(path: str, text: str) -> list[Row]:
    rows = []
    for line_number, line in enumerate(io.StringIO(text, newline=None), start=1):
        if not line.strip():
            continue
        location = f"{path}, line {line_number}"
        try:
            item = json.loads(line)
            cells = {normalize_column_name(key): _format_cell(value) for key, value in item.items()}
            "".join([*cells, *cells.values()]).encode()  # Rejects unpaired surrogates.
        except (ValueError, RecursionError, AttributeError):
            raise InputError(
                f"{location} is not a valid JSON object. Write one object per line, such as "
                '{"file_name": "a.mp4", "label": "cat"}.'
            ) from None
        rows.append(Row(location, cells))
    return rows


def _format_cell(value: object) -> str:
    """Returns the CSV form of a JSON value."""
    if isinstance(value, list):
        return ";".join(map(_format_cell, value))
    if isinstance(value, float):  # pandas writes integers as floats if some are missing.
        return "" if value != value else f"{value:.15g}"
    if isinstance(value, dict):
        return "\0"  # Valid only in an ignored column.
    return "" if value is None else str(value).strip()


def _parse_row(row: Row, columns: dict[str, Column], can_split_labels: bool) -> Annotation:
    cells = {field: row.cells.get(column.name, "") for field, column in columns.items()}
    listed_path, label, split, group = (
        cells.get(field, "") for field in ("path", "label", "split", "group")
    )
    if not listed_path:
        raise InputError(f"{row.location}: the path is blank.")
    for field, cell in cells.items():
        if "\0" in cell:
            raise InputError(f"{row.location}: the {field} must be text or a number.")
        if "\n" in cell and not cell.startswith("["):  # NumPy wraps a long list of labels.
            raise InputError(
                f"{row.location}: a quote is not closed on this line, or the {field} has a line "
                "break."
            )
    if split and split.lower() not in _SPLITS_BY_NAME:
        raise InputError(
            f"{row.location}: the {columns['split'].name} '{split}' is not train, val or test."
            + format_suggestion(split, SPLIT_NAMES)
        )
    listed_path = unescape_formula(listed_path)
    start, end = _parse_time_range(row, columns)
    # vidjax's own tables have ids such as "a.mp4@1-2.5".
    is_id = columns["path"].name != "path" and (start, end) == (None, None)
    if is_id and (match := _RANGE_ID_PATTERN.fullmatch(listed_path)):
        listed_path, start, end = match[1], float(match[2]), float(match[3]) if match[3] else None
    if end is not None and end <= (start or 0):
        raise InputError(f"{row.location}: the end, {end:g} s, is not after the start.")
    labels: tuple[str, ...] = (normalize_unicode(label),) if label else ()
    if label and can_split_labels:
        is_index_list = columns["label"].name in _LABEL_LIST_COLUMNS and re.fullmatch(
            r"[\d, ]+", label
        )
        labels = parse_labels(f"[{label}]" if is_index_list else label)
    return Annotation(
        location=row.location,
        path=listed_path,
        labels=labels,
        split=_SPLITS_BY_NAME.get(split.lower()),
        group=normalize_unicode(unescape_formula(group)) or None,
        start=start,
        end=end,
    )


def _parse_time_range(row: Row, columns: dict[str, Column]) -> tuple[float | None, float | None]:
    def parse_time(field: str) -> float | None:
        column = columns.get(field)
        return parse_seconds(row, column.name, column.unit_seconds or 1) if column else None

    start, end = parse_time("start"), parse_time("end")
    # If the duration is that of the whole video, this range still ends where the video does.
    if end is None and "start" in columns and (duration := parse_time("duration")) is not None:
        return start, round((start or 0) + duration, 9)
    if end is not None and "start" not in columns and (parse_time("duration") or end) < end:
        raise InputError(
            f"{row.location} has an end and a shorter duration, but no start. Add a 'start' column."
        )
    return start, end


def _check_label_lists(path: str, annotations: Sequence[Annotation], column: Column) -> None:
    """Rejects labels that seem to be joined by "," or "|", which a class name may also contain."""
    classes = sorted({label for annotation in annotations for label in annotation.labels})
    check_label_separators(path, classes, "[,|]")
    if column.name in _LABEL_LIST_COLUMNS:
        single_labels = set(classes)
        for label in classes:
            parts = [part.strip() for part in re.split("[,|]", label)]
            if len(parts) > 1 and not single_labels.isdisjoint(parts):
                raise make_separator_error(path, label)
