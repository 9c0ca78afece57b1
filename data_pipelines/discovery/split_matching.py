"""Matches the videos in official split files to files, in any directory and container format."""

import dataclasses
import os
from collections import defaultdict

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.discovery.listing import Listing, check_class_spelling, parse_source_group
from data_pipelines.discovery.official_splits import OfficialSplits, SplitItem
from data_pipelines.discovery.scan import FileTree
from data_pipelines.discovery.skipped_files import IGNORED_PREFIX
from data_pipelines.metadata import UNUSED, Entry, SkippedVideo, normalize_unicode


def match_official_splits(splits: OfficialSplits, tree: FileTree) -> Listing:
    """Returns the videos in `tree` that `splits` lists, with their labels and splits.

    Args:
        splits: The parsed split files.
        tree: The files below the dataset's root.

    Raises:
        InputError: If no listed video exists, or a video is in two splits.
    """
    check_class_spelling(tree.root, splits.classes)
    entries_by_name = defaultdict(list)
    for entry in tree.videos:
        name = normalize_unicode(os.path.basename(entry.id))
        entries_by_name[name if entry.frame_names else os.path.splitext(name)[0]].append(entry)

    entries: dict[str, Entry] = {}
    missing_videos = []
    for item in splits.videos:
        match = _match_item(item, entries_by_name)
        if match is None:
            if item.split != UNUSED:
                reason = f"in the {item.split} list, but not found"
                missing_videos.append(SkippedVideo(item.name, reason))
        elif entries.setdefault(match.id, match).split != match.split:
            raise InputError(
                f"{match.id} is in both the {entries[match.id].split} and the {match.split} "
                f"list of {splits.title}. Remove it from one."
            )
    if not entries:
        raise InputError(
            f"{tree.root} contains the lists of {splits.title}, but none of their videos, such as "
            f"{missing_videos[0].id if missing_videos else 'any'}. Pass a directory with both."
        )
    listed_paths = {entry.path for entry in entries.values()}
    unlisted_videos = [
        SkippedVideo(entry.id, f"{IGNORED_PREFIX}not in the lists of {splits.title}")
        for entry in tree.videos
        if entry.path not in listed_paths
    ]
    if unlisted_videos:
        log.warning(
            "Ignoring %d videos that are not in the lists of %s.",
            len(unlisted_videos),
            splits.title,
        )
    return Listing(
        format_description=f"the lists of {splits.title}",
        entries=tuple(entries.values()),
        classes=splits.classes,
        skipped_videos=(*tree.skipped_videos, *missing_videos, *unlisted_videos),
    )


def _match_item(item: SplitItem, entries_by_name: dict[str, list[Entry]]) -> Entry | None:
    start, end = item.time_range or (0, 0)
    # Kinetics' download scripts append the time range to the name of a trimmed clip.
    trimmed_name = f"{item.name}_{int(start):06d}_{int(end):06d}"
    trimmed_entries = item.time_range and entries_by_name.get(trimmed_name)
    candidates = trimmed_entries or entries_by_name.get(normalize_unicode(item.name))
    if not candidates:
        return None
    # Among equal names, prefers the one in the class directory, and then a file to its frames.
    entry = min(
        candidates, key=lambda entry: (item.label not in entry.id.split("/"), entry.frame_names)
    )
    labels = (item.label,) if item.label else ()
    group = item.name if item.time_range else parse_source_group(entry.id)
    entry = dataclasses.replace(entry, labels=labels, split=item.split, group=group)
    if item.time_range and not trimmed_entries and not entry.frame_names:
        segment_id = f"{entry.id}@{start:g}-{end:g}"
        return dataclasses.replace(entry, id=segment_id, start=start, end=end, may_be_trimmed=True)
    return entry
