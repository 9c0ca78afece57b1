"""Reads and writes Kaggle's video-level and segment-level submissions, and reads label files."""

import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple
from urllib.parse import quote, unquote

import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.storage import atomic, filesystem, serialization
from data_pipelines.storage.limits import MAX_HEADER_SEARCH_LINES, MAX_LINE_LENGTH
from data_pipelines.youtube8m.vocabulary import MAX_CLASS_INDEX_DIGITS, MAX_EXCERPT_LENGTH

TOP_CLASS_COUNT = 20
TOP_SEGMENT_COUNT = 100_000
_VIDEO_HEADER = "VideoId,LabelConfidencePairs"
_SEGMENT_HEADER = "Class,Segments"
_MAX_HEADER_BYTES = 99
_INSPECTED_BYTES = 1 << 20
_MAX_HANDWRITTEN_SCORE_LENGTH = 6
_MAX_START_DIGITS = 9
_WRITTEN_PAIRS_PATTERN = re.compile(r"(?:\d+ \d(?:\.\d+)?(?:e-\d+)?(?: |\Z))+", re.ASCII)
# Segments start at multiples of five seconds.
_WRITTEN_SEGMENT_LINE_PATTERN = re.compile(r"\d+,(?:[\w.~/%-]+:\d*[05](?: |\Z))*", re.ASCII)
# A leading apostrophe stops spreadsheets from evaluating a cell with one of these prefixes.
_ESCAPED_PREFIXES = (*serialization.FORMULA_PREFIXES, "'")
# The csv module rejects a cell as long as a class's segment list, unless a global limit is raised.
_LINE_PATTERN = re.compile(
    r'\s*(?:"([^"]*(?:""[^"]*)*)"\s*|([^,;\t|]*))(?:[,;\t|](.*))?', re.DOTALL
)
_SECOND_HEADER_PATTERN = re.compile(r"(label|segment|class|predict)[a-z_,;|]*$", re.IGNORECASE)


class ParsedLine(NamedTuple):
    """A line of a two-column submission or label file.

    Attributes:
        location: The path and line number, for error messages.
        key: The first column: a video id or a class index.
        tokens: The second column, split at whitespace.
    """

    location: str
    key: str
    tokens: list[str]


def write_video_submission(
    path: epath.Path, rows: Iterable[tuple[str, np.ndarray, np.ndarray]]
) -> None:
    """Writes a video-level submission atomically.

    Args:
        path: The file to write.
        rows: For each video, its id, top class indices of shape [K] and scores of shape [K].
    """

    def format_line(video_id: str, classes: np.ndarray, scores: np.ndarray) -> str:
        pairs = (
            f"{class_index} {_format_score(score)}"
            for class_index, score in zip(classes.tolist(), scores.tolist(), strict=True)
        )
        return f"{_format_id_cell(video_id)},{' '.join(pairs)}"

    _write_lines(path, _VIDEO_HEADER, itertools.starmap(format_line, rows))


def write_segment_submission(path: epath.Path, rows: Iterable[tuple[int, Sequence[str]]]) -> None:
    """Writes a segment-level submission atomically.

    Args:
        path: The file to write.
        rows: For each class, its index and its segments as `id:start`, by descending score.
    """
    lines = (f"{class_index},{' '.join(segments)}" for class_index, segments in rows)
    _write_lines(path, _SEGMENT_HEADER, lines)


def escape_video_id(video_id: str) -> str:
    """Percent-encodes an id for use in `id:start`. Official ids are unchanged.

    Args:
        video_id: The id of a video.
    """
    return quote(video_id)


def is_replaceable(path: epath.Path) -> bool:
    """Returns whether a file is empty, or starts as a submission that this module wrote.

    Label tables and other programs' submissions have the same header, but not the same rows.

    Args:
        path: An existing file.
    """
    with filesystem.open_file(path) as file:
        header = file.readline(_MAX_HEADER_BYTES).decode(errors="replace")
        text = (file.read(_INSPECTED_BYTES) + file.readline(MAX_LINE_LENGTH)).decode(
            errors="replace"
        )
    *lines, unterminated_line = text.split("\n")
    if unterminated_line:
        return False
    if header == f"{_SEGMENT_HEADER}\n":
        return all(map(_WRITTEN_SEGMENT_LINE_PATTERN.fullmatch, lines))
    return not header or (header == f"{_VIDEO_HEADER}\n" and _are_written_video_lines(lines))


def is_segment_submission(path: str) -> bool:
    """Returns whether the first prediction in a submission is an `id:start` segment.

    Args:
        path: A submission file.
    """
    first_line = next((line for line in read_lines(path) if line.tokens), None)
    return first_line is not None and ":" in first_line.tokens[0]


def read_video_submission(path: str) -> Iterator[tuple[ParsedLine, np.ndarray, np.ndarray]]:
    """Yields each line, its class indices [K] and their scores [K], by descending score.

    Args:
        path: A video-level submission file.

    Raises:
        InputError: If a line is malformed or repeats a class.
    """
    for line in read_lines(path):
        classes = parse_class_indices(line, line.tokens[::2])
        try:
            scores = np.array(line.tokens[1::2], float)
        except ValueError:
            raise _make_malformed_line_error(line) from None
        if len(classes) != len(scores) or np.isnan(scores).any():
            raise _make_malformed_line_error(line)
        if len(set(classes)) < len(classes):
            raise InputError(f"{line.location} scores one class twice. Keep one score.")
        order = np.argsort(-scores, kind="stable")
        yield line, np.array(classes, np.int32)[order], scores[order]


def read_segment_submission(path: str) -> Iterator[tuple[ParsedLine, int, list[tuple[str, int]]]]:
    """Yields each line, its class index and its ranked (video id, start) pairs.

    Args:
        path: A segment-level submission file. Each line is truncated to `TOP_SEGMENT_COUNT`.

    Raises:
        InputError: If a line is malformed.
    """
    for line in read_lines(path):
        segments = []
        for token in line.tokens[:TOP_SEGMENT_COUNT]:
            video_id, _, start = token.rpartition(":")
            if not (video_id and start.isdecimal() and len(start) <= _MAX_START_DIGITS):
                raise InputError(
                    f"{line.location}: '{token[:MAX_EXCERPT_LENGTH]}' is not an id:start segment."
                )
            segments.append((unquote(video_id), int(start)))
        (class_index,) = parse_class_indices(line, [line.key])
        yield line, class_index, segments


def parse_class_indices(line: ParsedLine, tokens: Sequence[str]) -> list[int]:
    """Parses decimal class indices.

    Args:
        line: The line that contains `tokens`, for the error message.
        tokens: The text of the indices.

    Raises:
        InputError: If a token is not a class index.
    """
    for token in tokens:
        if not token.isdecimal() or len(token) > MAX_CLASS_INDEX_DIGITS:
            raise InputError(
                f"{line.location}: '{token[:MAX_EXCERPT_LENGTH]}' is not a class index."
            )
    return list(map(int, tokens))


def read_lines(path: str) -> Iterator[ParsedLine]:
    """Yields the non-empty lines after the optional header, skipping repeated headers.

    Args:
        path: A submission or label file.

    Raises:
        InputError: If `path` is not a UTF-8 text file, or a line is too long.
    """
    filesystem.check_exists("file", path)
    if filesystem.is_dir(path):
        raise InputError(f"{path} is a directory. Pass the path of a file.")
    try:
        with io.TextIOWrapper(filesystem.open_file(path), "utf-8-sig") as file:
            texts = iter(lambda: file.readline(MAX_LINE_LENGTH), "")
            all_lines = (
                _parse_line(f"{path}, line {line_number}", text)
                for line_number, text in enumerate(texts, start=1)
            )
            lines = (line for line in all_lines if line.key or line.tokens)
            first_lines = list(itertools.islice(lines, MAX_HEADER_SEARCH_LINES))
            header_index = next(
                (index for index, line in enumerate(first_lines) if _is_header(line)), 0
            )
            yield from itertools.filterfalse(
                _is_header, itertools.chain(first_lines[header_index:], lines)
            )
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Decompress it, or save it as UTF-8.") from None


def _are_written_video_lines(lines: Sequence[str]) -> bool:
    """Returns whether each line has the same number of float32 scores, all at full precision."""
    pair_texts = [line.rpartition(",")[2] for line in lines]
    if not all(map(_WRITTEN_PAIRS_PATTERN.fullmatch, pair_texts)):
        return False
    scores_by_line = [text.split()[1::2] for text in pair_texts]
    scores = list(itertools.chain.from_iterable(scores_by_line))
    return (
        len(set(map(len, scores_by_line))) <= 1
        and all(_format_score(float(np.float32(score))) == score for score in scores)
        and any(len(score) > _MAX_HANDWRITTEN_SCORE_LENGTH for score in scores)
    )


def _format_score(score: float) -> str:
    """Nine digits distinguish all float32 values. The starter code's six would create ties."""
    return f"{score:.9g}"


def _is_header(line: ParsedLine) -> bool:
    return bool(line.tokens and _SECOND_HEADER_PATTERN.match(line.tokens[0]))


def _parse_line(location: str, text: str) -> ParsedLine:
    if len(text) >= MAX_LINE_LENGTH:
        raise InputError(
            f"{location} exceeds the limit of {MAX_LINE_LENGTH >> 20} MiB. Check the file."
        )
    quoted_key, bare_key, rest = _LINE_PATTERN.fullmatch(text).groups()  # type: ignore[union-attr]
    key = bare_key.strip() if quoted_key is None else quoted_key.replace('""', '"')
    if key.startswith("'") and key[1:].startswith(_ESCAPED_PREFIXES):
        key = key[1:]
    return ParsedLine(location, key, (rest or "").strip('",;|\t\r\n ').split())


def _make_malformed_line_error(line: ParsedLine) -> InputError:
    return InputError(
        f"{line.location} is not an id, a comma, and pairs of a class index and a score, "
        "as in 'a,3 0.9'."
    )


def _format_id_cell(video_id: str) -> str:
    """Escapes an id for CSV. Kaggle requires official ids verbatim, even with a leading dash."""
    if re.fullmatch(r"[\w-]+", video_id):
        return video_id
    cell = f"'{video_id}" if video_id.startswith(_ESCAPED_PREFIXES) else video_id
    cell = re.sub(r"[\r\n]", " ", cell)
    return '"{}"'.format(cell.replace('"', '""')) if re.search(r'[,;\t|"]|^ | $', cell) else cell


def _write_lines(path: epath.Path, header: str, lines: Iterable[str]) -> None:
    filesystem.make_directory(path.parent)
    with atomic.replace_file(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(f"{line}\n".encode() for line in itertools.chain([header], lines))
