"""Recognizes the clips of one recording by their ids."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from data_pipelines.metadata import SPLIT_NAMES

_MAX_CLASS_FRACTION = 0.8
"""A name that covers this much of its classes describes those classes, and not a recording."""
_MAX_AMBIGUOUS_CLIP_COUNT = 500
_MAX_AMBIGUOUS_UNLABELED_FRACTION = 0.3
"""Without labels, a word on this many videos may be a class, which must not be held out whole."""

_CAMERA_WORDS = "img|vid|mov|mvi|dsc|dscf|dscn|dji|pxl|gopr|mah|pict|wa"
_CLIP_WORDS = "c|clip|part|pt|seg|segment|chunk|split|cut|piece|slice|window"
_SHOT_WORDS = "scene|shot|take"
_SITE_WORDS = "youtube|you_tube|yt|tiktok|tik_tok|instagram|vimeo|pexels|pixabay"
_GENERIC_WORDS = (
    "v|videos?|movie|file|sample|example|item|data|class|id|no|out|output|rec|recording|capture|"
    f"untitled|{_CAMERA_WORDS}|{_CLIP_WORDS}|{_SHOT_WORDS}|{_SITE_WORDS}|{'|'.join(SPLIT_NAMES)}"
)
_DATE = r"(?<!\d)(?:19|20)\d\d_?(?:0[1-9]|1[0-2])_?[0-3]\d"
_TIME = r"(?:_|t|_at_)?[0-2]?\d[_h]?[0-5]\d[_m]?[0-5]\d(?:\d{3})?"

_ID_SUFFIX_PATTERN = re.compile(r"(?:\.(?:[a-z][a-z\d]{1,4}|3g[p2]))?(?:@[\d.]+-[\d.]*)?$", re.I)
_RECORD_SUFFIX_PATTERN = re.compile(r"#[^#]*:\d+$")
_DECIMAL_RANGE_PATTERN = re.compile(r"(\d)\.\d+s?[-_](\d+)\.\d+s?$")
_SEPARATOR_PATTERN = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z][a-z])")
# The remaining patterns match the results of `_normalize_name`.
_GENERIC_PATTERN = re.compile(rf"(?:(?:{_GENERIC_WORDS})(?:_|$))*")
_CAMERA_PATTERN = re.compile(rf"(?:{_CAMERA_WORDS})_?\d")
_TIMESTAMP_PATTERN = re.compile(rf"{_DATE}(?:{_TIME})?$")
_DATE_PATTERN = re.compile(_DATE)
_LAST_DATE_PATTERN = re.compile(rf"{_DATE}$")
_TIMECODE_RANGE_PATTERN = re.compile(r"(.+)(?:_\d\d(?:_[0-5]\d){2}_\d{3}){2}(?:_seg\d+)?$")
_TIMECODE_PATTERN = re.compile(r"(.+?)(?:_00(?:_[0-5]\d){2}(?:_\d{3})?){1,2}$")
_HMDB51_PATTERN = re.compile(
    r"(.+)_[a-z]_(?:cm|nm)_np\d_(?:fr|ba|le|ri)_(?:goo|med|bad)_\d+$",
)
_GOPRO_PATTERN = re.compile(r"g(?:opr|[hxp]\d\d)(\d{4})$")
_TIME_RANGE_PATTERN = re.compile(r"(.+)_(?:start)?(\d+)s?_(?:to_|end)?(\d+)s?$")
_LAST_CLIP_PATTERN = re.compile(
    rf"(?:^|_|(?<=\d)(?!c\d))(?:{_CLIP_WORDS}|{_SHOT_WORDS})_?\d+(?:_?of_?\d+)?$"
)
_INNER_CLIP_PATTERN = re.compile(rf"(?:^|_)(?:{_CLIP_WORDS})_?\d+(?=_)")
_LAST_NUMBER_PATTERN = re.compile(r"(?:^|_)\d+(?:_?of_?\d+)?$")
_INNER_NUMBER_PATTERN = re.compile(r"(.+)_\d+s?(?:_\d*[a-z][a-z\d]*)*$")
_ATTACHED_NUMBER_PATTERN = re.compile(r"(.+_[^\W\d_]+|[^\W\d_]{3,}(?=\d{3}))\d+$")


class _Candidate(NamedTuple):
    """A possible name of a clip's recording.

    Attributes:
        name: The clip's name without its clip number, or its directory followed by a slash.
        is_ambiguous: Whether `name` could also be a category, as "beach" in beach_001.mp4 could.
    """

    name: str
    is_ambiguous: bool


def infer_recording_names(
    ids: Sequence[str], label_sets: Sequence[tuple[str, ...]], has_group: Sequence[bool]
) -> list[str | None]:
    """Returns the name of the recording that each video was cut from, or None if it shows none.

    Args:
        ids: The video ids, such as "cat/recording3_001.mp4".
        label_sets: The class names of each video.
        has_group: Whether the data gives each video a group, which overrides an ambiguous name.
    """
    paths = [_parse_id(video_id, labels) for video_id, labels in zip(ids, label_sets, strict=True)]
    range_prefixes = _find_time_range_prefixes([stem for _, stem in paths])
    candidate_lists = [
        [
            candidate
            for candidate in _list_candidates(directory, stem, labels, range_prefixes)
            if not (candidate.is_ambiguous and is_grouped)
        ]
        for (directory, stem), labels, is_grouped in zip(paths, label_sets, has_group, strict=True)
    ]
    class_sizes = Counter(label_sets)
    clip_counts = defaultdict[str, Counter[tuple[str, ...]]](Counter)
    for candidates, labels in zip(candidate_lists, label_sets, strict=True):
        for name in {candidate.name for candidate in candidates}:
            clip_counts[name][labels] += 1
    totals = {name: counts.total() for name, counts in clip_counts.items()}
    class_names = {
        name
        for name, counts in clip_counts.items()
        if totals[name] >= _MAX_CLASS_FRACTION * sum(class_sizes[labels] for labels in counts)
    }

    def select_name(candidates: list[_Candidate]) -> str | None:
        for name, is_ambiguous in candidates:
            is_collection = is_ambiguous and (
                totals[name] > _MAX_AMBIGUOUS_CLIP_COUNT
                or clip_counts[name][()] > _MAX_AMBIGUOUS_UNLABELED_FRACTION * len(ids)
            )
            if name not in class_names and not is_collection:
                return name
        # A class may really be one recording. The same name on every video is only a prefix.
        names = (name for name, is_ambiguous in candidates if not is_ambiguous)
        return next((name for name in names if totals[name] < len(ids)), None)

    names = list(map(select_name, candidate_lists))
    used_names = set(names)
    # The uncut recording may be next to its clips.
    return [
        stem if stem in used_names else name for name, (_, stem) in zip(names, paths, strict=True)
    ]


def _normalize_name(name: str) -> str:
    """Returns the words of `name` in lowercase, joined by underscores."""
    return _SEPARATOR_PATTERN.sub("_", name).strip("_").lower()


def _parse_id(video_id: str, labels: tuple[str, ...]) -> tuple[str, str]:
    """Returns the normalized directory and file stem, without the class and split names."""
    path = _ID_SUFFIX_PATTERN.sub("", _RECORD_SUFFIX_PATTERN.sub("", video_id), count=1)
    if not video_id.count("/") and re.search(r"\d#\d+$", path):
        return "", ""  # A record without an id is named after its shard and index.
    path = _DECIMAL_RANGE_PATTERN.sub(r"\1_\2", path)
    *directories, stem = map(_normalize_name, path.split("/"))
    class_names = set(map(_normalize_name, labels))
    return (
        "/".join(name for name in directories if not (name in class_names or name in SPLIT_NAMES)),
        _remove_class_names(stem, labels),
    )


def _remove_class_names(name: str, labels: tuple[str, ...]) -> str:
    class_names = set(map(_normalize_name, labels))
    singular_names = {class_name.removesuffix("s") for class_name in class_names}
    for class_name in sorted(class_names | singular_names):
        if class_name and not class_name.isdigit():
            name = f"_{name}_".removeprefix(f"_{class_name}_").removesuffix(f"_{class_name}_")
            name = "" if name.strip("_") == class_name else name.strip("_")
    return name


def _find_time_range_prefixes(stems: Sequence[str]) -> set[str]:
    """Returns the prefixes whose names all end in a start and an end, as Kinetics' names do."""
    ranges = defaultdict[str, set[tuple[int, int]]](set)
    for match in filter(None, map(_TIME_RANGE_PATTERN.match, stems)):
        ranges[match[1]].add((int(match[2]), int(match[3])))
    return {
        prefix
        for prefix, pairs in ranges.items()
        if all(start < end for start, end in pairs) and len(dict(pairs)) == len(pairs)
    }


def _list_candidates(
    directory: str, stem: str, labels: tuple[str, ...], range_prefixes: set[str]
) -> list[_Candidate]:
    """Returns the possible recordings of a clip, from the coarsest name to the finest."""
    if match := _HMDB51_PATTERN.match(stem):
        return [_Candidate(_remove_class_names(match[1], labels), is_ambiguous=False)]
    if match := _GOPRO_PATTERN.match(stem):
        return [_Candidate(f"gopr{match[1]}", is_ambiguous=False)]
    if _TIMESTAMP_PATTERN.search(stem):
        return []
    has_date = bool(_DATE_PATTERN.search(stem))  # A time after a date is not a timecode.
    if match := _TIMECODE_RANGE_PATTERN.match(stem) or (
        None if has_date else _TIMECODE_PATTERN.match(stem)
    ):
        stem = f"{match[1]}_clip0"

    candidates = []
    name = stem
    if _LAST_NUMBER_PATTERN.search(name) and not _LAST_CLIP_PATTERN.search(name):
        name = _LAST_NUMBER_PATTERN.sub("", name)
        is_ambiguous = not re.search(r"\d", name) or bool(_LAST_DATE_PATTERN.search(name))
        candidates.append(_Candidate(name, is_ambiguous))
    while _LAST_CLIP_PATTERN.search(name):
        name = _LAST_CLIP_PATTERN.sub("", name)
        candidates.append(_Candidate(name, is_ambiguous=False))
    if _INNER_CLIP_PATTERN.search(name):
        name = _INNER_CLIP_PATTERN.sub("", name).strip("_")
        candidates.append(_Candidate(name, is_ambiguous=True))
    if (match := _TIME_RANGE_PATTERN.match(stem)) and match[1] in range_prefixes:
        candidates.append(_Candidate(match[1], is_ambiguous=True))
    candidates.reverse()
    has_clip_number = bool(candidates)
    is_camera_name = bool(_CAMERA_PATTERN.match(stem))
    if directory and not is_camera_name:
        candidates.append(_Candidate(f"{directory}/", is_ambiguous=True))
    if not (has_clip_number or has_date or is_camera_name):
        # These numbers are the least certain, so the directory takes precedence.
        candidates += [
            _Candidate(_remove_class_names(match[1], labels), is_ambiguous=True)
            for pattern in (_INNER_NUMBER_PATTERN, _ATTACHED_NUMBER_PATTERN)
            if (match := pattern.match(stem))
        ]
    return [item for item in candidates if not _GENERIC_PATTERN.fullmatch(item.name)]
