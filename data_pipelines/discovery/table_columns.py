"""Matches a table's column names to the fields that vidjax reads."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from data_pipelines.common.errors import InputError, format_suggestion
from data_pipelines.discovery.annotations import split_words
from data_pipelines.discovery.path_resolution import VIDEO_PATH_PATTERN

EXACT_COLUMN_NAMES = ("path", "label", "split", "group", "start", "end")

_SECONDS_BY_UNIT = {
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "usec", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60.0),
    **dict.fromkeys(("h", "hour", "hours"), 3600.0),
}
_VIDEO = "(?:video|vid|clip|media|movie)"
_ID = f"{_VIDEO}?id|name"
_TIME_PREFIX = "(?:clip|segment|seg|event|action|video)?(?:timestamp|time|ts|t)?"
_TIME_SUFFIX = (
    f"(?:timestamp|timecode|time|ts|offset)?(?:in)?(?P<unit>{'|'.join(_SECONDS_BY_UNIT)})"
)
_CLASS = "(?:label|class|category|action|activity|event|gesture|behaviou?r)"
_GROUP = "(?:source|subject|recording|session|participant|person|patient|actor|signer|speaker)"
_TIME_WORDS = {
    "start": ("start", "begin", "onset"),
    "end": ("end", "stop", "finish"),
    "duration": ("duration", "dur", "length", "len"),
}
_FRAME_NAMES = {
    "start": ("startframe", "firstframe", "framestart"),
    "end": ("endframe", "stopframe", "lastframe", "frameend"),
    "duration": ("durationframes",),
}
# Each field's patterns, from the most to the least specific. They match a name without separators.
_PATTERNS_BY_FIELD = {
    "path": (
        "path",
        f"(?:rel|relative|abs|absolute|full)?{_VIDEO}?(?:file)?paths?|frames?(?:dir|path)",
        f"{_VIDEO}?(?:file|filenames?)|fname|{_VIDEO}(?:name)?",
        f"{_ID}|.+filename",
    ),
    "label": (
        "label",
        "labels",
        f"{_VIDEO}?{_CLASS}(?:s|es|names?|labels?|class|type)?|categories|activities|tags?|target",
        f"{_CLASS}(?:ids?|idx|index)",
        "(?:gt|groundtruth|true)(?:label|class)?|annotations?|cls|gloss",
    ),
    "split": ("split", "(?:data|dataset)?(?:split|subset|set|partition)(?:name)?"),
    "group": ("group", "group(?:s|id|name)", f"{_GROUP}(?:video)?(?:id|name)?"),
    **{
        field: (field, f"{_TIME_PREFIX}(?:{'|'.join(words)}){_TIME_SUFFIX}")
        for field, words in _TIME_WORDS.items()
    },
}
# Names that are times only in these pairs.
_FIELDS_BY_NAME_PAIR = {
    **dict.fromkeys(
        [("from", "to"), ("in", "out"), ("t0", "t1"), ("onset", "offset")], ("start", "end")
    ),
    **dict.fromkeys([("offset", "duration"), ("offset", "length")], ("start", "duration")),
}


class Column(NamedTuple):
    """The column that holds a field.

    Attributes:
        name: The normalized name in the header.
        unit_seconds: For a time, the length of its unit in seconds, or None if it names no unit.
    """

    name: str
    unit_seconds: float | None = None


def get_field(name: str) -> str | None:
    """Returns the field that a column name stands for, if any.

    Args:
        name: A normalized column name.
    """
    return next((field for field in _PATTERNS_BY_FIELD if _find_columns(field, [name])), None)


def count_fields(names: Sequence[str]) -> int:
    """Returns the number of fields that a line names, or 0 if none of them is the path.

    Args:
        names: The normalized cells of a line that may be the header.
    """
    fields = set(filter(None, map(get_field, names)))
    return len(fields) if "path" in fields else 0


def is_id_only(names: Sequence[str]) -> bool:
    """Returns whether a header's path column has only a generic name, such as `id`.

    Args:
        names: The normalized header.
    """
    return all(
        re.fullmatch(_ID, column.name.replace("_", "")) for column in _find_columns("path", names)
    )


def match_columns(
    path: str, names: Sequence[str], first_row: Mapping[str, str]
) -> dict[str, Column]:
    """Returns the columns by field: path, label, split, group, start, end or duration.

    Args:
        path: The table, for error messages.
        names: The normalized header.
        first_row: The cells by column name. Of several path columns, one with a video file is used.

    Raises:
        InputError: If two columns match a field equally well, a name looks misspelled, or the
            unit of a time is unsupported or ambiguous.
    """
    candidates = {field: _find_columns(field, names) for field in _PATTERNS_BY_FIELD}
    candidates["path"] = [
        column
        for column in candidates["path"]
        if VIDEO_PATH_PATTERN.fullmatch(first_row.get(column.name, ""))
    ] or candidates["path"]
    for pair, fields in _FIELDS_BY_NAME_PAIR.items():
        other_names = [name for name in names if name not in pair]
        if set(pair) <= set(names) and not _find_columns("start", other_names):
            candidates |= {field: [Column(name)] for field, name in zip(fields, pair, strict=True)}
            break
    if not candidates["start"] and not candidates["end"]:
        del candidates["duration"]  # It describes the whole video.
    elif candidates["end"] and len(candidates["duration"]) > 1:
        del candidates["duration"]
    for field, matches in candidates.items():
        if len(matches) > 1:
            raise InputError(
                f"{path} has the columns '{matches[0].name}' and '{matches[1].name}', and either "
                f"could be the {field}. Rename the right one to '{field}'."
            )
    columns = {field: matches[0] for field, matches in candidates.items() if matches}
    _check_unmatched_names(path, names, columns)
    _check_units(path, columns)
    return columns


def _find_columns(field: str, names: Sequence[str]) -> list[Column]:
    """Returns the columns that match the most specific of the field's patterns."""
    compact_names = {name: "".join(split_words(name)) for name in names}
    for pattern in _PATTERNS_BY_FIELD[field]:
        columns = [
            Column(
                name, _SECONDS_BY_UNIT[unit] if (unit := match.groupdict().get("unit")) else None
            )
            for name, compact_name in compact_names.items()
            if (match := re.fullmatch(pattern, compact_name))
        ]
        if columns:
            return columns
    return []


def _check_unmatched_names(path: str, names: Sequence[str], columns: dict[str, Column]) -> None:
    """Rejects a column that probably holds a field, since ignoring it would change the data."""
    missing_fields = [field for field in EXACT_COLUMN_NAMES if field not in columns]
    if "start" in columns and not columns.keys() & {"end", "duration"}:
        missing_fields.append("duration")
    matched_names = {column.name for column in columns.values()}
    for name in names:
        words = set(split_words(name))
        if name in matched_names or "date" in words:
            continue
        for field in missing_fields:
            has_word = not words.isdisjoint(_TIME_WORDS.get(field, [field]))
            if field in _TIME_WORDS and (has_word or name.replace("_", "") in _FRAME_NAMES[field]):
                raise InputError(
                    f"{path} has a column '{name}', whose unit is not supported. Convert it to "
                    f"seconds and name it '{field}', or give it a dissimilar name to ignore it."
                )
            if has_word or (len(set(name) ^ set(field)) <= 1 and format_suggestion(name, [field])):
                raise InputError(
                    f"{path} has a column '{name}' but none called '{field}'. Rename it to "
                    f"'{field}', or to a dissimilar name if it should be ignored."
                )


def _check_units(path: str, columns: dict[str, Column]) -> None:
    """Rejects a header such as `start_ms,end`, where `end` may be in either unit."""
    fields = "start", "end" if "end" in columns else "duration"
    times = [columns[field] for field in fields if field in columns]
    implicit_names = [column.name for column in times if column.unit_seconds is None]
    other_names = [column.name for column in times if column.unit_seconds not in (None, 1)]
    if implicit_names and other_names:
        raise InputError(
            f"{path} has a unit in the column name '{other_names[0]}', but none in "
            f"'{implicit_names[0]}'. Add its unit, as in '{implicit_names[0]}_ms' or "
            f"'{implicit_names[0]}_s'."
        )
