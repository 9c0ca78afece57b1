"""Selects the annotation files that describe a directory's videos, and names all the others."""

import dataclasses
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from data_pipelines.common.errors import InputError, check_choice, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.discovery.annotation_files import (
    CONVERSION_REMEDY,
    READABLE_SUFFIXES,
    UNREADABLE_SUFFIXES,
    parse_annotation_file,
    warn_about_ignored_columns,
)
from data_pipelines.discovery.annotation_merging import (
    AnnotationConflictError,
    apply_annotations,
    merge_entries,
)
from data_pipelines.discovery.annotations import AnnotationFile, find_splits, split_words
from data_pipelines.discovery.label_names import is_label_map, name_class_indices
from data_pipelines.discovery.listing import Listing
from data_pipelines.discovery.path_resolution import (
    ANNOTATION_DIRECTORY_PATTERN,
    VIDEO_PATH_PATTERN,
    VideoLocator,
)
from data_pipelines.discovery.scan import FileTree
from data_pipelines.discovery.skipped_files import IGNORED_PREFIX
from data_pipelines.metadata import SkippedVideo
from data_pipelines.storage.limits import MAX_HEADER_SEARCH_LINES, read_list_file

_ANNOTATION_WORD_PATTERN = re.compile(
    rf"{ANNOTATION_DIRECTORY_PATTERN.pattern}|gt|(ground)?truth|manifest|trainval"
)
_PREDICTION_PATTERN = re.compile(r"pred(s|ict|\b|_)|score|confidence|probab|submission|result")
_SPLIT_NUMBER_PATTERN = re.compile(r"(?:split|fold)[-_ ]?(\d{1,4})", re.IGNORECASE)
_GENERIC_WORDS = frozenset("clips data frames rawframes set split video videos".split())
_MAX_WARNING_COUNT = 10
_PASS_FILE_REMEDY = "To use it, pass it instead of the directory"
_NO_ANNOTATION_REASON = "it has no labels, splits, groups or time ranges"


def list_annotated_directory(
    tree: FileTree, split: int | None, fps: float
) -> tuple[Listing | None, dict[str, str]]:
    """Lists a directory's videos with the annotation files in it.

    Args:
        tree: The files below the dataset's root.
        split: Selects among lists with names such as train_split_2.txt. None means 1.
        fps: The frame rate of videos that declare none.

    Returns:
        The listing, or None if no file applies; and the reason why each other candidate is not
        used, by path. The reason is empty for a file that is not an annotation file.

    Raises:
        InputError: If a file that is named as an annotation file is invalid, a video is in two
            splits, or `split` does not exist.
    """
    files, reasons = _read_candidates(tree, fps)
    files = _select_split_number(tree, files, split, reasons)
    files = _select_complete_files(tree, files, reasons)
    files, label_map_paths = name_class_indices(files, tree.root)
    reasons = {path: reason for path, reason in reasons.items() if path not in label_map_paths}
    # The name of a sole file that lists every video, such as speed_test.csv, divides nothing.
    if len(files) != 1 or len({entry.path for entry in files[0].listing.entries}) < len(
        tree.videos
    ):
        files = [_apply_file_split(tree, file) for file in files]
    named_files = [file for file in files if _has_annotation_name(tree, file.path)]
    split_files = [file for file in named_files if _get_file_split(tree, file.path)]
    # After a conflict, only the files with more specific names are tried.
    for selected_files in files, named_files, split_files:
        try:
            entries = merge_entries(selected_files)
        except AnnotationConflictError as error:
            reasons |= {file.path: f"{error}. {_PASS_FILE_REMEDY}" for file in selected_files}
            continue
        if not selected_files:
            break
        for file in selected_files:
            reasons.pop(file.path, None)
        for file in {file.ignored_columns: file for file in selected_files}.values():
            warn_about_ignored_columns(file)
        return apply_annotations(tree, selected_files, entries), reasons
    return None, reasons


def explain_unused_files(tree: FileTree, used_paths: Collection[str], cause: str) -> dict[str, str]:
    """Returns why each possible annotation file is not used, by path, without reading any.

    Args:
        tree: The files below the dataset's root.
        used_paths: The files that are in use.
        cause: Why no other file is used.
    """
    used_path_set = set(used_paths)
    return {
        path: f"{cause}. {_PASS_FILE_REMEDY}" if _may_be_annotation_file(tree, path) else ""
        for path in _list_candidate_paths(tree)
        if path not in used_path_set
    }


def report_unused_files(tree: FileTree, reasons: dict[str, str]) -> tuple[SkippedVideo, ...]:
    """Logs a warning for each unused annotation file, and returns a row for each unused file.

    Args:
        tree: The files below the dataset's root.
        reasons: Why each file is not used, by path. Empty if it is not an annotation file.
    """
    skipped_files = []
    names_by_reason = defaultdict(list)
    for path, reason in sorted(reasons.items()):
        name = _get_relative_path(tree, path)
        skipped_files.append(
            SkippedVideo(
                name, IGNORED_PREFIX + ("an unused annotation file" if reason else "not a video")
            )
        )
        if reason:
            names_by_reason[reason].append(name)
    for reason, names in list(names_by_reason.items())[:_MAX_WARNING_COUNT]:
        file_names = format_truncated_list(names, _MAX_WARNING_COUNT)
        log.warning("Not using %s in %s: %s.", file_names, tree.root, reason)
    return tuple(skipped_files)


def _read_candidates(tree: FileTree, fps: float) -> tuple[list[AnnotationFile], dict[str, str]]:
    """Returns the files that annotate a video of the tree, and why each other file does not."""
    locator = VideoLocator(tree.root, fps, tree.videos)
    video_paths = {video.path for video in tree.videos}
    video_stems = {os.path.splitext(path)[0] for path in video_paths}
    video_names = set(map(os.path.basename, video_stems))
    files = []
    reasons = {}
    for path in _list_candidate_paths(tree):
        # Files per video or per frame are too many to read.
        stem = os.path.splitext(path)[0]
        is_sidecar = not video_stems.isdisjoint([stem, os.path.splitext(stem)[0]])
        if is_sidecar or (os.path.dirname(path) in video_paths):
            reasons[path] = f"it belongs to a single video. {CONVERSION_REMEDY}, a row per video"
            continue
        try:
            if is_label_map(path, video_names):
                reasons[path] = "class names apply only to a list of videos with integer labels"
                continue
            result = _read_candidate(tree, path, locator, video_paths)
        except InputError as error:
            if type(error) is not InputError:
                raise
            if _has_annotation_name(tree, path) and path.lower().endswith(READABLE_SUFFIXES):
                raise InputError(f"{error} To ignore this file, move it elsewhere.") from None
            result = str(error).rstrip(".") if _may_be_annotation_file(tree, path) else ""
        if isinstance(result, str):
            reasons[path] = result
        else:
            files.append(result)
    return files, reasons


def _read_candidate(
    tree: FileTree, path: str, locator: VideoLocator, video_paths: set[str]
) -> AnnotationFile | str:
    """Returns the parsed file, or the reason why it does not annotate the tree's videos."""
    if path.lower().endswith(UNREADABLE_SUFFIXES):
        return f"its format is not supported. {CONVERSION_REMEDY}"
    text = read_list_file(path)
    file = parse_annotation_file(path, text, locator)
    entries = file.listing.entries if file else ()
    if file is None or not any(entry.path in video_paths or not video_paths for entry in entries):
        first_lines = text.split("\n", MAX_HEADER_SEARCH_LINES)[:MAX_HEADER_SEARCH_LINES]
        if _may_be_annotation_file(tree, path) or any(map(VIDEO_PATH_PATTERN.match, first_lines)):
            return (
                "it has no path column or leading paths that match the videos. To use it, add a "
                "header row such as path,label, with paths relative to the file"
            )
        return ""
    split = _get_file_split(tree, path)
    has_fields = any(entry.labels or entry.split or entry.group for entry in entries)
    if not split and not has_fields:
        remedy = f"To use one of {format_truncated_list(file.ignored_columns)}, name it label"
        return f"{_NO_ANNOTATION_REASON}. {remedy}" if file.ignored_columns else ""
    is_named = _has_annotation_name(tree, path)
    clues = [os.path.basename(path).lower(), *(() if is_named else file.column_names)]
    if any(map(_PREDICTION_PATTERN.search, clues)):
        return f"it seems to hold predictions. {_PASS_FILE_REMEDY}"
    if not is_named and not file.column_names and not _has_class_labels(file.listing):
        return f"it has no header, and no split or 'labels' in its name. {_PASS_FILE_REMEDY}"
    return file


def _has_class_labels(listing: Listing) -> bool:
    """Returns whether a list gives classes, not sizes or notes, to the videos of one directory."""
    classes = set(listing.classes)
    if len(classes) < 2 or len({os.path.dirname(entry.path) for entry in listing.entries}) > 1:
        return False
    if any(re.fullmatch(r"[\d.,:]+", label) for label in classes):
        return any(classes == set(map(str, range(first, first + len(classes)))) for first in (0, 1))
    return 2 * len(classes) <= len(listing.entries)


def _apply_file_split(tree: FileTree, file: AnnotationFile) -> AnnotationFile:
    if (split := _get_file_split(tree, file.path)) is None:
        return file
    entries = [
        dataclasses.replace(entry, split=entry.split or split) for entry in file.listing.entries
    ]
    return file._replace(listing=dataclasses.replace(file.listing, entries=tuple(entries)))


def _select_split_number(
    tree: FileTree, files: Sequence[AnnotationFile], split: int | None, reasons: dict[str, str]
) -> list[AnnotationFile]:
    """Keeps one of several numbered splits. Adds the files of the others to `reasons`."""
    numbers = {
        file.path: int(match[1])
        for file in files
        if (match := _SPLIT_NUMBER_PATTERN.search(_get_relative_path(tree, file.path)))
    }
    if not numbers and split not in (None, 1):
        raise make_no_split_error(tree)
    choices = sorted(set(numbers.values()))
    if numbers and split is not None:
        check_choice(format_parameter("split"), str(split), list(map(str, choices)))
    selected_number = min(choices, default=1) if split is None else split
    for path, number in numbers.items():
        if number != selected_number:
            reasons[path] = f"it is of another split. Select it with {format_parameter('split')}"
    return [file for file in files if file.path not in reasons]


def make_no_split_error(tree: FileTree) -> InputError:
    """Returns the error for a `split` argument with data that has no numbered splits.

    Args:
        tree: The dataset's files.
    """
    return InputError(
        f"{format_parameter('split')} chooses among the official lists of UCF101 or HMDB51, or "
        f"lists such as train_split_2.txt, but {tree.root} contains none. Put them in that "
        "directory, or omit the option."
    )


def _select_complete_files(
    tree: FileTree, files: Sequence[AnnotationFile], reasons: dict[str, str]
) -> list[AnnotationFile]:
    """Drops files that duplicate others or cover few videos, and adds them to `reasons`."""
    paths = {file.path for file in files}
    covered_paths = defaultdict[str, set[str]](set)
    for file in files:  # Files of one name, such as */clips.csv, count together.
        covered_paths[os.path.basename(file.path)].update(e.path for e in file.listing.entries)
    for file in files:
        directory, name = os.path.split(file.path)
        video_list_path = os.path.join(directory, name.replace("rawframes", "videos"))
        covered_count = len(covered_paths[name])
        if video_list_path != file.path and video_list_path in paths:
            reasons[file.path] = f"the list of video files has the same clips. {_PASS_FILE_REMEDY}"
        elif not _has_annotation_name(tree, file.path) and 2 * covered_count <= len(tree.videos):
            reasons[file.path] = (
                f"it lists only {covered_count:,} of {len(tree.videos):,} videos. "
                f"{_PASS_FILE_REMEDY}"
            )
    return [file for file in files if file.path not in reasons]


def _list_candidate_paths(tree: FileTree) -> list[str]:
    suffixes = (*READABLE_SUFFIXES, *UNREADABLE_SUFFIXES)
    return sorted(path for path in tree.document_paths if path.lower().endswith(suffixes))


def _get_relative_path(tree: FileTree, path: str) -> str:
    return path.removeprefix(tree.root.rstrip("/") + "/")


def _get_file_split(tree: FileTree, path: str) -> str | None:
    """Returns the split in a file's name, or else in the nearest of its directories' names."""
    *directories, file_name = _get_relative_path(tree, path).split("/")
    # A directory such as "driving_test" is a class.
    split_directories = [
        name for name in directories if len(set(split_words(name)) - _GENERIC_WORDS) == 1
    ]
    for name in file_name, *reversed(split_directories):
        if splits := find_splits(name):
            return splits.pop() if len(splits) == 1 else None
    return None


def _has_annotation_name(tree: FileTree, path: str) -> bool:
    """Returns whether the file's name, or its directory's, is typical of annotation files."""
    directory, name = os.path.split(_get_relative_path(tree, path))
    return bool(
        find_splits(name)
        or any(map(_ANNOTATION_WORD_PATTERN.fullmatch, split_words(name)))
        or ANNOTATION_DIRECTORY_PATTERN.fullmatch(os.path.basename(directory))
    )


def _may_be_annotation_file(tree: FileTree, path: str) -> bool:
    return not path.lower().endswith(".txt") or _has_annotation_name(tree, path)
