"""Finds the videos, image sequences, records and documents below a directory."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field

from natsort import natsorted, ns

from data_pipelines.decoding.animation import ANIMATABLE_SUFFIXES
from data_pipelines.discovery import file_types
from data_pipelines.discovery.skipped_files import IGNORED_PREFIX
from data_pipelines.metadata import DEFAULT_FPS, Entry, SkippedVideo
from data_pipelines.records.readers import TFDS_INFO_NAME, is_record_file
from data_pipelines.storage.paths import is_local
from data_pipelines.storage.traversal import DirectoryListing, walk_directories

_DOCUMENT_REASON = "not a video"
# A subdirectory that contains all files of one set was written by vidjax, and is not scanned.
_OUTPUT_DIRECTORY_MARKERS = (
    {"prepared.json"},
    {"extracted.json"},
    {"config.json", "model.json"},
    {"index.json", "model.npz"},
)


@dataclass
class FileTree:
    """The files at a path, grouped by type.

    Attributes:
        root: The scanned directory, or a single file.
        videos: Video files and image sequences, without labels.
        document_paths: The paths of tables, lists and other known non-video files.
        record_files: The paths of TFRecord and ArrayRecord files.
        skipped_videos: Every other file, and each directory that was not scanned. Files that may
            be annotations are only in `document_paths`, since their use is decided later.
        empty_directories: The directories with no usable file and no subdirectory.
    """

    root: str
    videos: list[Entry] = field(default_factory=list)
    document_paths: list[str] = field(default_factory=list)
    record_files: list[str] = field(default_factory=list)
    skipped_videos: list[SkippedVideo] = field(default_factory=list)
    empty_directories: list[str] = field(default_factory=list)

    @property
    def tfds_info_paths(self) -> list[str]:
        """The paths of the TFDS metadata files."""
        return [path for path in self.document_paths if os.path.basename(path) == TFDS_INFO_NAME]

    @property
    def is_record_dataset(self) -> bool:
        """Whether the dataset consists of records. Videos next to TFDS records are downloads."""
        return bool(self.record_files and (self.tfds_info_paths or not self.videos))

    def list_annotations_as_ignored(self) -> list[SkippedVideo]:
        """Returns the files that may be annotations, for a command that reads no labels."""
        root_prefix = os.path.join(self.root, "")
        return [
            SkippedVideo(path.removeprefix(root_prefix), IGNORED_PREFIX + _DOCUMENT_REASON)
            for path in self.document_paths
            if file_types.get_suffix(path) in file_types.ANNOTATION_SUFFIXES
        ]


def scan_tree(root: str, fps: float = DEFAULT_FPS) -> FileTree:
    """Classifies all files below a directory.

    Args:
        root: The directory to scan recursively.
        fps: The frame rate of image sequences, and of streams that state none.
    """
    tree = FileTree(root)

    def record_error(name: str, reason: str) -> None:
        tree.skipped_videos.append(SkippedVideo(name, reason))

    directories = []
    for directory in walk_directories(root, record_error):
        if directory.prefix and any(
            markers.issubset(directory.file_names) for markers in _OUTPUT_DIRECTORY_MARKERS
        ):
            directory.directory_names.clear()
            record_error(directory.prefix, IGNORED_PREFIX + "an output directory of vidjax")
        else:
            directories.append(directory)

    is_remote = not is_local(root)
    image_groups, unknown_groups = _group_files_to_probe(directories, is_remote)
    animation_paths = file_types.find_animations(image_groups, is_remote)
    reasons_by_path = file_types.find_non_videos(unknown_groups, is_remote)
    for directory in directories:
        _add_directory_files(directory, tree, fps, animation_paths, reasons_by_path)
    if not tree.is_record_dataset:
        for path in tree.record_files:
            record_error(
                path.removeprefix(os.path.join(root, "")), IGNORED_PREFIX + _DOCUMENT_REASON
            )
    tree.videos.sort(key=lambda entry: entry.id)
    tree.record_files.sort()
    tree.skipped_videos.sort()
    return tree


def _group_files_to_probe(
    directories: Iterable[DirectoryListing], is_remote: bool
) -> tuple[list[list[str]], list[list[str]]]:
    """Returns the images that may be animated by directory, and the unknown files by suffix.

    A local image that is not a frame is a group of its own, so that it is always read.
    """
    known_suffixes = (
        file_types.VIDEO_SUFFIXES | file_types.IMAGE_SUFFIXES | file_types.DOCUMENT_SUFFIXES
    )
    image_paths, unknown_paths = defaultdict(list), defaultdict(list)
    for directory in directories:
        path_prefix = os.path.join(directory.path, "")
        suffixes = list(map(file_types.get_suffix, directory.file_names))
        frame_names = set[str]()
        if file_types.VIDEO_SUFFIXES.isdisjoint(suffixes) and ANIMATABLE_SUFFIXES & {*suffixes}:
            frame_names.update(find_frame_sequence(directory.file_names))
        for name, suffix in zip(directory.file_names, suffixes, strict=True):
            if suffix in ANIMATABLE_SUFFIXES:
                group_name = suffix if is_remote or name in frame_names else name
                image_paths[directory.prefix, group_name].append(path_prefix + name)
            elif suffix not in known_suffixes and not is_record_file(name):
                unknown_paths[suffix].append(path_prefix + name)
    return list(image_paths.values()), list(unknown_paths.values())


def _add_directory_files(
    directory: DirectoryListing,
    tree: FileTree,
    fps: float,
    animation_paths: Container[str],
    reasons_by_path: Mapping[str, str],
) -> None:
    def ignore_file(name: str, reason: str) -> None:
        tree.skipped_videos.append(SkippedVideo(directory.prefix + name, IGNORED_PREFIX + reason))

    path_prefix = os.path.join(directory.path, "")
    images, videos = list[str](), list[str]()
    has_other_files = False
    for name in directory.file_names:
        suffix, path = file_types.get_suffix(name), path_prefix + name
        if suffix in file_types.VIDEO_SUFFIXES or path in animation_paths:
            videos.append(name)
        elif suffix in file_types.IMAGE_SUFFIXES:
            images.append(name)
        elif is_record_file(name):
            has_other_files = True
            tree.record_files.append(path)
        elif suffix in file_types.DOCUMENT_SUFFIXES:
            has_other_files = True
            tree.document_paths.append(path)
            if suffix not in file_types.ANNOTATION_SUFFIXES:
                ignore_file(name, _DOCUMENT_REASON)
        elif path in reasons_by_path:
            ignore_file(name, reasons_by_path[path])
        else:
            videos.append(name)
    for name, reason in directory.omitted_entries:
        ignore_file(name, reason)
    tree.videos += [Entry(directory.prefix + name, path_prefix + name, fps=fps) for name in videos]

    # Images beside videos are thumbnails, but frames may have an animated preview beside them.
    may_have_frames = all(path_prefix + name in animation_paths for name in videos)
    frame_names = find_frame_sequence(images) if may_have_frames else ()
    if len(frame_names) > len(videos):
        video_id = directory.prefix.rstrip("/") or os.path.basename(tree.root)
        tree.videos.append(Entry(video_id, directory.path, frame_names=frame_names, fps=fps))
        for name in set(images).difference(frame_names):
            ignore_file(name, "an image that is not part of its directory's frame sequence")
        return
    for name in images:
        ignore_file(name, "a still image")
    if not (videos or has_other_files or directory.directory_names):
        tree.empty_directories.append(directory.prefix)


def find_frame_sequence(names: Iterable[str]) -> tuple[str, ...]:
    """Returns the longest sequence of images whose names differ only in digits, in natural order.

    Returns an empty tuple if no sequence has at least two images.

    Args:
        names: The file names in one directory.
    """
    return _find_sorted_frame_sequence(tuple(sorted(names)))


# A dataset's directories repeat the same names, so the cache lets them share one tuple.
@functools.lru_cache(maxsize=512)
def _find_sorted_frame_sequence(names: tuple[str, ...]) -> tuple[str, ...]:
    names_by_pattern = defaultdict(list)
    for name in names:
        stem, suffix = os.path.splitext(name.lower())
        # Frame extraction tools often write optical flow images to the same directory.
        if suffix in file_types.FRAME_SUFFIXES and not stem.startswith((".", "flow_x", "flow_y")):
            names_by_pattern[re.sub(r"\d+", "0", stem)].append(name)
    longest = max(sorted(names_by_pattern.values()), key=len, default=[])
    return tuple(natsorted(longest, alg=ns.IGNORECASE)) if len(longest) > 1 else ()
