"""Resolves the video paths in a table or a list."""

import functools
import itertools
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from data_pipelines.discovery.file_types import VIDEO_SUFFIXES
from data_pipelines.discovery.scan import find_frame_sequence, scan_tree
from data_pipelines.metadata import Entry, normalize_unicode
from data_pipelines.storage import filesystem
from data_pipelines.storage.paths import is_local, remove_extension
from data_pipelines.storage.serialization import read_json

type Matches = Mapping[str, Sequence[Entry]]
"""The videos that each listed path may refer to. A path with no video is omitted."""

VIDEO_PATH_PATTERN = re.compile(
    rf"[^\t]*({'|'.join(map(re.escape, sorted(VIDEO_SUFFIXES)))})(?![^\s,;|])", re.IGNORECASE
)
"""Matches text up to its last video file extension."""
ANNOTATION_DIRECTORY_PATTERN = re.compile(
    r"anno(t|ts|s|tations?)?|labels?|splits?|(file)?lists?|meta(data)?", re.IGNORECASE
)

# Tried in order: the path as written, with forward slashes, and then also in Unicode NFC and NFD.
_PATH_NORMALIZERS: tuple[Callable[[str], str], ...] = (
    str,
    lambda path: path.replace("\\", "/"),
    lambda path: normalize_unicode(path.replace("\\", "/")),
    lambda path: unicodedata.normalize("NFD", path.replace("\\", "/")),
)


class ResolvedPath(NamedTuple):
    """The location of a video.

    Attributes:
        path: The absolute path of a file or of a directory of images.
        frame_names: For a directory, its image names in frame order.
    """

    path: str
    frame_names: tuple[str, ...] = ()


class VideoLocator:
    """Finds the videos that the annotation files of one dataset list.

    Attributes:
        root: The dataset's directory, which video ids are relative to.
    """

    def __init__(self, root: str, fps: float, videos: Sequence[Entry] | None = None) -> None:
        """Initializes the locator.

        Args:
            root: The dataset's directory.
            fps: The frame rate of videos that declare none.
            videos: The videos below `root`. If None, it is scanned only if necessary.
        """
        self.root = root
        self._is_file_root = videos is None
        self._fps = fps
        self._videos = videos
        self._videos_by_path = {video.path: video for video in videos or ()}

    @classmethod
    def for_file(cls, path: str, fps: float) -> "VideoLocator":
        """Returns the locator for an annotation file that is itself the dataset.

        Args:
            path: The annotation file. If it is in a prepared directory, its paths are those of
                that directory's source.
            fps: The frame rate of videos that declare none.
        """
        directory = os.path.dirname(path)
        if filesystem.is_file(manifest_path := os.path.join(directory, "prepared.json")):
            match read_json(manifest_path):
                case {"origin": {"path": str(source)}} if filesystem.may_exist(source):
                    return cls(
                        source if filesystem.is_dir(source) else os.path.dirname(source), fps
                    )
        return cls(directory, fps)

    def locate(self, annotation_path: str, paths: Iterable[str]) -> Matches:
        """Resolves paths relative to the annotation file, or if none exists, by their suffix.

        All paths use the same method, so that a missing video is not replaced by another video
        that has its name.

        Args:
            annotation_path: The file that lists the paths.
            paths: The paths as listed.
        """
        listed_paths = list(dict.fromkeys(paths))
        directories = [os.path.dirname(annotation_path), self.root]
        if self._search_root != self.root:
            directories.append(self._search_root)
        for directory in dict.fromkeys(directories):
            if matches := self._resolve_paths(directory, listed_paths):
                return matches
        if self._is_file_root:  # Absolute paths do not justify scanning the file's directory.
            listed_paths = [path for path in listed_paths if is_local(path) and path[:1] != "/"]
        return {path: videos for path in listed_paths if (videos := self._match_suffix(path))}

    @property
    def _search_root(self) -> str:
        parent, name = os.path.split(self.root)
        is_subdirectory = self._is_file_root and ANNOTATION_DIRECTORY_PATTERN.fullmatch(name)
        return parent if is_subdirectory else self.root

    def _resolve_paths(self, directory: str, paths: Sequence[str]) -> dict[str, list[Entry]]:
        matches = {
            path: [video]
            for path in paths
            if (video := self._videos_by_path.get(os.path.join(directory, path)))
        }
        prefix = (directory if self._is_file_root else self.root).rstrip("/") + "/"
        other_paths = (path for path in paths if path not in matches)
        for path, (video_path, frame_names) in resolve_video_paths(
            other_paths, [directory]
        ).items():
            video_id = video_path.removeprefix(prefix)
            matches[path] = [Entry(video_id, video_path, frame_names=frame_names, fps=self._fps)]
        return matches

    def _match_suffix(self, path: str) -> Sequence[Entry]:
        """Matches the end of a video's id, preferably with the listed extension."""
        path = normalize_unicode(path).replace("\\", "/").removeprefix("./")
        by_suffix, by_suffix_stem = self._videos_by_suffix
        if re.match("/|[A-Za-z]:/", path):  # The list was written on another machine.
            suffixes = _list_suffixes(path)
            return next((by_suffix[suffix] for suffix in suffixes if suffix in by_suffix), ())
        stem = remove_extension(path) if VIDEO_PATH_PATTERN.fullmatch(path) else path
        return by_suffix.get(path) or by_suffix_stem.get(stem, ())

    @functools.cached_property
    def _videos_by_suffix(self) -> tuple[Matches, Matches]:
        """The videos by each suffix of their id, with and without the file extension."""
        videos = self._videos
        if videos is None:
            videos = scan_tree(self._search_root, self._fps).videos
        by_suffix, by_suffix_stem = defaultdict(list), defaultdict(list)
        for video in videos:
            # A list that was written in the parent directory starts with the root's name.
            full_id = f"{os.path.basename(self._search_root)}/{video.id}"
            for suffix in _list_suffixes(normalize_unicode(full_id)):
                by_suffix[suffix].append(video)
                by_suffix_stem[suffix if video.frame_names else remove_extension(suffix)].append(
                    video
                )
        return dict(by_suffix), dict(by_suffix_stem)


def _list_suffixes(path: str) -> list[str]:
    """Returns "a/b/c", "b/c" and "c" for "a/b/c"."""
    components = path.split("/")
    return ["/".join(components[start:]) for start in range(len(components))]


def resolve_video_paths(
    paths: Iterable[str], base_directories: Sequence[str]
) -> dict[str, ResolvedPath]:
    """Resolves paths to files or image sequences. A bucket is listed once per directory.

    Args:
        paths: Paths as listed, possibly with Windows separators or macOS Unicode normalization.
        base_directories: A relative path resolves against the first of these that contains it.

    Returns:
        The resolved paths by listed path. Paths at which there is no video are omitted.
    """
    resolved: dict[str, ResolvedPath] = {}
    unresolved_paths = [path for path in dict.fromkeys(paths) if path and "\0" not in path]
    for base_directory, normalize in itertools.product(base_directories, _PATH_NORMALIZERS):
        candidates = {
            listed_path: filesystem.resolve_relative_path(base_directory, normalized_path)
            for listed_path in unresolved_paths
            if (normalized_path := normalize(listed_path)) != listed_path or normalize is str
        }
        filesystem.prefetch_listings(map(os.path.dirname, candidates.values()))
        resolved |= {
            listed_path: ResolvedPath(path)
            for listed_path, path in candidates.items()
            if filesystem.is_file(path)
        }
        directories = {
            listed_path: path
            for listed_path, path in candidates.items()
            if listed_path not in resolved and filesystem.is_dir(path)
        }
        filesystem.prefetch_listings(directories.values())
        for listed_path, directory in directories.items():
            if frame_names := find_frame_sequence(filesystem.list_names(directory)):
                resolved[listed_path] = ResolvedPath(directory, frame_names)
        unresolved_paths = [
            listed_path for listed_path in unresolved_paths if listed_path not in resolved
        ]
    return resolved
