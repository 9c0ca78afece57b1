"""Reads delimited text leniently: detects the separator, and skips title lines and blank rows."""

import csv
import io
import itertools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from data_pipelines.common.errors import InputError, format_suggestion
from data_pipelines.storage.limits import MAX_HEADER_SEARCH_LINES, read_list_file

_SEPARATORS = ",;\t|"
_MAX_HEADER_LENGTH = 10_000
_AMBIGUOUS_NUMBER_PATTERN = r"[1-9]\d{0,2},\d{3}"  # A decimal comma or a thousands separator.
_TIME_PATTERN = r"(\d{1,4}:){0,2}(\d{1,9}([.,]\d*)?|[.,]\d+)([eE][-+]?\d\d?)?"


class Row(NamedTuple):
    """A data row of a table.

    Attributes:
        location: The file and line number, for error messages.
        cells: The stripped cell values, by column name.
    """

    location: str
    cells: dict[str, str]


class Header(NamedTuple):
    """The header of a table.

    Attributes:
        line_number: The header's line, counted from 1, or 0 if the header is implied.
        separator: The character between cells.
        names: The column names, in snake_case.
    """

    line_number: int
    separator: str
    names: list[str]


def read_rows(path: str, *key_columns: str) -> list[Row]:
    """Returns the rows below a table's header. Column names are converted to snake_case.

    Args:
        path: The table's path.
        *key_columns: The header is the first line that contains one of these column names.

    Raises:
        InputError: If the table has no header or no rows, or is malformed.
    """
    text = read_list_file(path)
    header = find_header(text, lambda names: not set(key_columns).isdisjoint(names))
    if header is None:
        raise make_missing_column_error(path, text, key_columns[0])
    return parse_rows(path, text, header)


def find_header(
    text: str, score_names: Callable[[Sequence[str]], int], separators: str = _SEPARATORS
) -> Header | None:
    """Returns the first line with the highest score, or None if no score is positive.

    Args:
        text: The table's content.
        score_names: Scores a line's cells as column names.
        separators: The characters that may separate cells.
    """
    lines = itertools.islice(io.StringIO(text, newline=None), MAX_HEADER_SEARCH_LINES)
    best_score, best_header = 0, None
    for line_number, line in enumerate(lines, start=1):
        headers = [
            Header(
                line_number, separator, [*map(normalize_column_name, _split_line(line, separator))]
            )
            for separator in separators
        ]
        for header in sorted(headers, key=lambda header: -len(header.names)):
            if (score := score_names(header.names)) > best_score:
                best_score, best_header = score, header
    if best_header and len(best_header.names) == 1:
        return best_header._replace(separator="\t")  # A comma is then part of a value.
    return best_header


def peek_first_row(text: str, header: Header) -> list[str]:
    """Returns the stripped cells of the first non-blank line below a header, without validation.

    Args:
        text: The table's content.
        header: The result of `find_header`.
    """
    lines = itertools.islice(io.StringIO(text, newline=None), header.line_number, None)
    rows = ([cell.strip() for cell in _split_line(line, header.separator)] for line in lines)
    return next(filter(any, rows), [])


def make_missing_column_error(path: str, text: str, column: str) -> InputError:
    """Returns the error for a table that lacks a required column.

    Args:
        path: The table's path.
        text: The table's content, in which a similar name is searched for.
        column: The required column.
    """
    header = find_header(text, len)
    suggestion = format_suggestion(column, header.names if header else ())
    return InputError(
        f"{path} has no '{column}' column. Add a header row that names it."
        + suggestion.replace("Did you mean", "Should it replace")
    )


def parse_rows(path: str, text: str, table_header: Header) -> list[Row]:
    """Returns the rows below a header.

    Args:
        path: The table's path, for error messages.
        text: The table's content.
        table_header: The result of `find_header`.

    Raises:
        InputError: If the table has no rows, or is malformed.
    """
    header_line_number, separator, header = table_header
    if duplicates := {name for name in header if name and header.count(name) > 1}:
        raise InputError(f"{path} has two '{min(duplicates)}' columns. Keep one.")
    rows = []
    for line_number, cells in _parse_lines(path, text, separator, skip_count=header_line_number):
        if not any(cells) or _is_repeated_header(header, cells):
            continue
        location = f"{path}, line {line_number}"
        if any(cells[len(header) :]):
            raise InputError(
                f"{location} has more cells than the header. "
                f"Quote any value that contains {separator!r}."
            )
        if "\0" in "".join(cells):
            raise InputError(f"{location} contains a null character. Remove it.")
        padded_cells = cells + [""] * (len(header) - len(cells))
        rows.append(Row(location, dict(zip(header, padded_cells, strict=False))))
    if not rows:
        raise InputError(f"{path} has a header but no rows.")
    return rows


def parse_seconds(row: Row, column: str, unit_seconds: float = 1) -> float | None:
    """Parses a time such as `12.5`, `12,5`, `1:02.5` or `0:01:02`.

    Args:
        row: The row that contains the cell.
        column: The cell's column name.
        unit_seconds: The length in seconds of the column's unit. It does not apply to `1:02`.

    Returns:
        The time in seconds, or None if the cell is blank or absent.

    Raises:
        InputError: If the cell is not a time, or is ambiguous like `1,500`.
    """
    text = row.cells.get(column, "")
    if not text:
        return None
    if re.fullmatch(_AMBIGUOUS_NUMBER_PATTERN, text):
        raise InputError(
            f"{row.location}: the {column} '{text}' could be {text.replace(',', '.')} or "
            f"{text.replace(',', '')}. Write one of those."
        )
    if not re.fullmatch(_TIME_PATTERN, text):
        raise InputError(
            f"{row.location}: the {column} '{text}' is not a time. Write seconds, such as 12.5."
        )
    fields = text.replace(",", ".").split(":")
    if unit_seconds != 1 and len(fields) == 1:
        return round(float(fields[0]) * unit_seconds, 9)
    return sum(float(field) * 60**power for power, field in enumerate(reversed(fields)))


def normalize_column_name(cell: str) -> str:
    """Returns a name such as "Start time" in lowercase, with "_" for spaces.

    Args:
        cell: A cell of a header.
    """
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def _is_repeated_header(header: list[str], cells: list[str]) -> bool:
    names = map(normalize_column_name, cells)
    return len(cells) == len(header) and all(map(operator.eq, names, header))


def _split_line(line: str, separator: str) -> list[str]:
    reader = csv.reader([line[:_MAX_HEADER_LENGTH]], delimiter=separator, skipinitialspace=True)
    return next(reader, [])


def _parse_lines(
    path: str, text: str, separator: str, skip_count: int
) -> Iterator[tuple[int, list[str]]]:
    """Yields the line number and the cells of each row after the first `skip_count` lines."""
    lines = io.StringIO(text, newline=None).readlines()[skip_count:]
    # Only an unclosed quote consumes the appended blank line. Strict mode would detect that too,
    # but it also rejects `"a" ,b`.
    reader = csv.reader([*lines, "\n"], delimiter=separator, skipinitialspace=True)
    line_number = skip_count + 1
    try:
        for cells in reader:
            if cells and reader.line_num > len(lines):
                raise csv.Error("a quote is never closed")
            yield line_number, [cell.strip() for cell in cells]
            line_number = skip_count + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line_number}: {error}.") from None
