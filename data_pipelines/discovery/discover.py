"""Detects the format of a raw video dataset, and lists its videos with their labels."""

import dataclasses
import os

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from data_pipelines.discovery.annotation_files import (
    CONVERSION_REMEDY,
    READABLE_SUFFIXES,
    SPREADSHEET_SUFFIXES,
    UNREADABLE_SUFFIXES,
    list_annotation_file,
)
from data_pipelines.discovery.annotation_search import (
    explain_unused_files,
    list_annotated_directory,
    make_no_split_error,
    report_unused_files,
)
from data_pipelines.discovery.class_directories import list_class_directories
from data_pipelines.discovery.listing import Listing
from data_pipelines.discovery.official_splits import read_official_splits
from data_pipelines.discovery.scan import FileTree, scan_tree
from data_pipelines.discovery.split_matching import match_official_splits
from data_pipelines.discovery.tfds_records import list_tfds_records
from data_pipelines.metadata import DEFAULT_FPS, Entry, check_fps
from data_pipelines.records.external_datasets import check_no_video_feature, open_tfds
from data_pipelines.records.readers import is_record_file
from data_pipelines.records.tfds_catalog import resolve_data_path
from data_pipelines.storage import filesystem
from data_pipelines.storage.paths import is_tfds_name

_MAX_REPORTED_VIDEO_COUNT = 3


def list_videos(
    path: str, split: int | None = None, fps: float = DEFAULT_FPS, video_feature: str | None = None
) -> Listing:
    """Lists the videos of a dataset that can be prepared.

    Args:
        path: The absolute path of raw videos in any supported layout, or a "tfds:" name.
        split: The number of the official split, for datasets that have several.
        fps: The frame rate of videos that declare none, such as image sequences.
        video_feature: The feature to read, for a TFDS dataset with several video features.

    Raises:
        InputError: If `path` contains records or no videos.
    """
    tree = find_files(resolve_data_path(path, split), fps)
    if is_tfds_name(path):
        return list_tfds_records(open_tfds(tree.tfds_info_paths, split, fps, video_feature))
    if tree.is_record_dataset:
        raise InputError(
            f"{path} contains records, not raw videos, and needs no preparation. Use it as "
            f"{format_parameter('data')} directly."
        )
    check_no_video_feature(path, video_feature)
    return list_tree(tree, split, fps)


def find_files(path: str, fps: float = DEFAULT_FPS) -> FileTree:
    """Returns the files at `path`, grouped by type.

    Args:
        path: A directory, or a single table, record file or video.
        fps: The frame rate of image sequences.

    Raises:
        InputError: If `path` does not exist or is a table in an unsupported format.
    """
    check_fps(fps)
    filesystem.check_exists("data", path)
    if filesystem.is_dir(path):
        return scan_tree(path, fps)
    if path.lower().endswith(READABLE_SUFFIXES):
        return FileTree(path, document_paths=[path])
    if is_record_file(path):
        return FileTree(path, record_files=[path])
    if path.lower().endswith(SPREADSHEET_SUFFIXES):
        raise InputError(f"{path} is a workbook. Save the sheet as CSV, and pass that file.")
    if path.lower().endswith(UNREADABLE_SUFFIXES):
        raise InputError(f"{path} has an unsupported format. {CONVERSION_REMEDY}.")
    return FileTree(path, videos=[Entry(os.path.basename(path), path, fps=fps)])


def list_tree(
    tree: FileTree, split: int | None, fps: float, infer_annotations: bool = True
) -> Listing:
    """Lists videos from official split files, tables, lists or directory names.

    Args:
        tree: The result of `find_files`.
        split: The number of the official split, for datasets that have several.
        fps: The frame rate of videos that declare none.
        infer_annotations: If False, a directory's tables and path lists are not used, and a
            table's columns are matched by their exact names only.

    Raises:
        InputError: If there are no videos, or `split` does not exist.
    """
    listing = None
    is_annotation_file = tree.document_paths == [tree.root]
    if official_splits := read_official_splits(tree.document_paths, split):
        listing = match_official_splits(official_splits, tree)
        cause = f"the lists of {official_splits.title} take precedence"
        reasons = explain_unused_files(tree, official_splits.paths, cause)
    elif infer_annotations and not is_annotation_file:
        listing, reasons = list_annotated_directory(tree, split, fps)
    elif split not in (None, 1):
        raise make_no_split_error(tree)
    elif is_annotation_file:
        return list_annotation_file(tree.root, fps, infer_annotations)
    else:
        cause = f"{format_config_key('data.infer_annotations')} is off"
        reasons = explain_unused_files(tree, (), cause)
    unused_files = report_unused_files(tree, reasons)
    if listing is None and not tree.videos:
        reported_videos = tree.skipped_videos[:_MAX_REPORTED_VIDEO_COUNT]
        details = "".join(f" {video_id}: {reason}." for video_id, reason in reported_videos)
        raise InputError(f"There are no videos in {tree.root}.{details}")
    listing = listing or list_class_directories(tree)
    return dataclasses.replace(listing, skipped_videos=listing.skipped_videos + unused_files)
