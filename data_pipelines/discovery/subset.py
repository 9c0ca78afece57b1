"""Selects a subset of a dataset by an id list, such as MiniKinetics from Kinetics."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.metadata import Entry, Video, normalize_unicode
from data_pipelines.storage import filesystem
from data_pipelines.storage.limits import read_list_file
from data_pipelines.storage.paths import remove_extension

_MAX_EXCERPT_LENGTH = 80


def select_listed_videos[Item: (Entry, Video)](
    videos: Sequence[Item], classes: Sequence[str], id_list_path: str
) -> tuple[tuple[Item, ...], tuple[str, ...]]:
    """Returns the videos in an id list, and the classes that they use.

    Args:
        videos: All videos of a dataset.
        classes: All class names. Their order is preserved.
        id_list_path: A file with one id per line.
    """
    ids = [video.id for video in videos]
    indices = find_listed_indices(ids, id_list_path, [video.group for video in videos])
    selected_videos = tuple(videos[index] for index in indices)
    labels = {label for video in selected_videos for label in video.labels}
    return selected_videos, tuple(name for name in classes if name in labels)


def find_listed_indices(
    ids: Sequence[str], id_list_path: str, groups: Sequence[str | None] = ()
) -> np.ndarray:
    """Returns the sorted indices, of shape [K], of the videos in an id list.

    Args:
        ids: The ids of all videos.
        id_list_path: A file with one id, file name, YouTube id or group per line.
        groups: Each video's group, if any. Listing a group selects all of its videos.

    Raises:
        InputError: If the file does not exist or matches no video.
    """
    filesystem.check_exists("id list", id_list_path)
    stripped_lines = (line.strip(" \t,;") for line in read_list_file(id_list_path).splitlines())
    lines = [line for line in stripped_lines if line]
    requested_names = {name for line in lines for name in _parse_candidate_names(line)}
    indices_by_name: dict[str, list[int]] = {}
    for index, (video_id, group) in enumerate(itertools.zip_longest(ids, groups)):
        aliases = _list_id_aliases(normalize_unicode(video_id))
        for name in requested_names & {*aliases, normalize_unicode(group or video_id)}:
            indices_by_name.setdefault(name, []).append(index)

    selected_indices = set()
    unmatched_lines = []
    for line in lines:
        names = _parse_candidate_names(line)
        matches = next((indices_by_name[name] for name in names if name in indices_by_name), [])
        selected_indices.update(matches)
        if not matches and not line.startswith("#"):
            unmatched_lines.append(line[:_MAX_EXCERPT_LENGTH])
    if not selected_indices:
        raise InputError(
            f"{id_list_path} matches none of the videos. List one id per line, such as {ids[0]}."
        )
    if unmatched_lines:
        log.warning(
            "%d lines of %s match no video: %s",
            len(unmatched_lines),
            id_list_path,
            format_truncated_list(unmatched_lines),
        )
    return np.array(sorted(selected_indices))


def _list_id_aliases(video_id: str) -> set[str]:
    """Returns the id with and without directories, time range and extension, and its YouTube id."""
    components = re.sub(r"@[\d.]+-[\d.]*$", "", video_id).split("/")
    paths = {"/".join(components[start:]) for start in range(len(components))}
    stems = set(map(remove_extension, paths))
    youtube_id = re.sub(r"_\d{6}_\d{6}$", "", remove_extension(components[-1]))
    return {video_id, youtube_id, *paths, *stems}


def _parse_candidate_names(line: str) -> list[str]:
    """Returns the full line, its first cell and its first word, since a label may follow the id."""
    line = normalize_unicode(line).replace("\\", "/")
    prefixes = line, re.split(r"[,;\t|]", line)[0], line.split()[0] if line.split() else line
    names = [prefix.strip(' "').removeprefix("./") for prefix in prefixes]
    return [*names, *map(remove_extension, names)]
