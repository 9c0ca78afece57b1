"""Reads ViSiL's video lists, which have an id and a path on each line."""

import io
import os
import re
from collections.abc import Iterator

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.listing import Listing
from data_pipelines.discovery.path_resolution import resolve_video_paths
from data_pipelines.discovery.tables import find_table_header
from data_pipelines.metadata import Entry, SkippedVideo

_HEADER_PATTERN = r"(video_?)?id,(video_?|file_?)?(path|file|name|file_?name|video)"


def parse_id_lines(text: str) -> Iterator[tuple[int, str, str]]:
    """Yields the line number, the id and the remainder of each line, except blanks and comments.

    The id ends at the first tab. Without a tab, it ends at the first space, comma, `;` or `|`.

    Args:
        text: The contents of a list file.
    """
    for line_number, line in enumerate(io.StringIO(text, newline=None), start=1):
        line = line.strip(" \t\n,;\xa0")
        cells = line.split("\t", 1) if "\t" in line else re.split(r" *[,;|] *| +", line, maxsplit=1)
        if line and not line.startswith("#"):
            video_id, remainder = (
                re.sub(r'^"(.*)"$', r"\1", cell.strip()) for cell in [*cells, ""][:2]
            )
            yield line_number, video_id, remainder


def read_id_path_list(path: str, text: str, fps: float) -> Listing | None:
    """Lists the videos in a list of ids and paths. Returns None if the file has another format.

    Args:
        path: The list. Its video paths are relative to its directory, or else to the working
            directory.
        text: The list's content.
        fps: The frame rate of image sequences.

    Raises:
        InputError: If two files have the same id.
    """
    header = find_table_header(text)
    if header and not re.fullmatch(_HEADER_PATTERN, ",".join(filter(None, header.names))):
        return None  # The file is a table with other columns.
    lines = [
        (line_number, video_id, listed_path)
        for line_number, video_id, listed_path in parse_id_lines(text)
        if line_number > (header.line_number if header else 0)
        and not re.fullmatch(_HEADER_PATTERN, f"{video_id},{listed_path}".lower())
    ]
    listed_paths = [listed_path for *_, listed_path in lines]
    resolved_paths = resolve_video_paths(listed_paths, [os.path.dirname(path), ""])
    if not header and not resolved_paths:
        return None
    entries: dict[str, Entry] = {}
    missing_videos = []
    for line_number, video_id, listed_path in lines:
        if listed_path not in resolved_paths:
            reason = f"line {line_number} of the list names no video that is there"
            missing_videos.append(SkippedVideo(video_id, reason))
            continue
        video_path, frame_names = resolved_paths[listed_path]
        entry = Entry(video_id, video_path, frame_names=frame_names, fps=fps)
        if entries.setdefault(video_id, entry).path != video_path:
            raise InputError(
                f"{path}, line {line_number} assigns the id {video_id} to a second file. If the "
                "first column holds labels, add the header row label,path."
            )
    return Listing(
        format_description="a list of ids and paths",
        entries=tuple(entries.values()),
        skipped_videos=tuple(missing_videos),
    )
