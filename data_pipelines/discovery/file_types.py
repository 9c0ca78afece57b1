"""Recognizes videos by their suffix, or else by reading as few files as possible."""

import heapq
import re
from collections.abc import Callable, Collection, Iterable

from data_pipelines.decoding.animation import is_animation_file
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.metadata import Entry
from data_pipelines.storage import filesystem
from data_pipelines.video_reader import open_reader

VIDEO_SUFFIXES = frozenset(
    ".264 .265 .3g2 .3gp .apng .asf .avi .dav .divx .dv .f4v .flv .gif .h264 .h265 .hevc .ivf "
    ".m2ts .m2v .m4v .mjpeg .mjpg .mkv .mov .mp4 .mpeg .mpg .mts .mxf .nut .ogv .qt .rm .rmvb .ts "
    ".vob .webm .wmv .wtv .y4m".split()
)
FRAME_SUFFIXES = frozenset(".bmp .jpeg .jpg .pgm .png .ppm .tif .tiff .webp".split())
IMAGE_SUFFIXES = FRAME_SUFFIXES | {".avif", ".heic", ".heif"}
ANNOTATION_SUFFIXES = frozenset(".csv .json .jsonl .ods .parquet .tab .tsv .txt .xls .xlsx".split())
DOCUMENT_SUFFIXES = ANNOTATION_SUFFIXES | frozenset(
    ".db .gz .html .ini .ipynb .log .lrv .md .npy .npz .pdf .py .pyc .rar .sh .srt .tar .thm .vtt "
    ".xml .yaml .yml .zip".split()
)

# The number of files that are read to decide whether the rest of their group must be.
_LOCAL_IMAGE_SAMPLE_COUNT = 32
_REMOTE_IMAGE_SAMPLE_COUNT = 1
_LOCAL_UNKNOWN_SAMPLE_COUNT = 256
_REMOTE_UNKNOWN_SAMPLE_COUNT = 32
_PROBE_SHORT_SIDE_PIXELS = 8
_SIGNATURE_BYTES = 256
_VIDEO_SIGNATURE_PATTERN = re.compile(
    rb".{4}(ftyp|moov|mdat|wide|free|styp)"  # MP4 and QuickTime
    rb"|\x1a\x45\xdf\xa3|0&\xb2u|\x06\x0e\x2b\x34"  # Matroska, ASF and MXF
    rb"|RIFF.{4}(AVI|WEBPVP8X)|\x89PNG.*acTL|GIF8|FLV|OggS|DHAV|DAHUA|DKIF|YUV4MPEG|\.RMF|nut/"
    rb"|G.{187}G|.{4}G.{191}G"  # MPEG-TS and M2TS
    rb"|\x00{2,3}\x01[\x09\x27\x40\x46\x67\xb0\xb3\xba]",  # MPEG-PS and raw streams
    re.DOTALL,
)


def get_suffix(name: str) -> str:
    """Returns a file name's lowercase suffix with its dot, or "".

    Args:
        name: A file name without directories.
    """
    return name[name.rfind(".") :].lower() if "." in name else ""


def find_animations(groups: Collection[list[str]], is_remote: bool) -> set[str]:
    """Returns the paths of the animated images.

    A group's smaller files are read only if one of its largest is animated.

    Args:
        groups: The paths of images that are probably all animated or all still.
        is_remote: Whether the files are in a bucket.
    """
    sample_count = _REMOTE_IMAGE_SAMPLE_COUNT if is_remote else _LOCAL_IMAGE_SAMPLE_COUNT
    samples = [path for paths in groups for path in _select_largest(paths, sample_count)]
    is_animated = _map_paths(is_animation_file, samples, is_remote)
    remaining_paths = [
        path
        for paths in groups
        if any(map(is_animated.get, paths))
        for path in paths
        if path not in is_animated
    ]
    is_animated |= _map_paths(is_animation_file, remaining_paths, is_remote)
    return {path for path in is_animated if is_animated[path]}


def find_non_videos(groups: Collection[list[str]], is_remote: bool) -> dict[str, str]:
    """Returns the reason for each file of unknown type that is not a video, by path.

    If a group's largest files are all videos, the rest are taken to be videos. If none is, only the
    local files that start with the signature of a video format are probed.

    Args:
        groups: The paths of the files, per suffix.
        is_remote: Whether the files are in a bucket.
    """
    sample_count = _REMOTE_UNKNOWN_SAMPLE_COUNT if is_remote else _LOCAL_UNKNOWN_SAMPLE_COUNT
    samples = [path for paths in groups for path in _select_largest(paths, sample_count)]
    reasons = _map_paths(_probe_video, samples, is_remote)
    remaining_paths: list[str] = []
    for paths in groups:
        sampled_reasons = [reasons[path] for path in paths if path in reasons]
        unsampled_paths = [path for path in paths if path not in reasons]
        if all(sampled_reasons):
            reason = f"not decoded: none of the {sample_count} largest with its suffix is a video"
            reasons |= dict.fromkeys(unsampled_paths, reason)
            if not is_remote:
                remaining_paths += filter(_has_video_signature, unsampled_paths)
        elif any(sampled_reasons):
            remaining_paths += unsampled_paths
    reasons |= _map_paths(_probe_video, remaining_paths, is_remote)
    return {path: reason for path, reason in reasons.items() if reason}


def _select_largest(paths: list[str], count: int) -> Iterable[str]:
    if len(paths) <= count:
        return paths
    return heapq.nlargest(count, paths, key=lambda path: filesystem.get_size_and_mtime(path)[0])


def _map_paths[Result](
    function: Callable[[str], Result], paths: list[str], is_remote: bool
) -> dict[str, Result]:
    return dict(zip(paths, filesystem.map_requests(function, paths, is_remote), strict=True))


def _has_video_signature(path: str) -> bool:
    try:
        header = filesystem.read_range(path, 0, _SIGNATURE_BYTES)
    except OSError:
        return False
    return bool(_VIDEO_SIGNATURE_PATTERN.match(header))


def _probe_video(path: str) -> str | None:
    """Returns the reason why no frame of `path` decodes, or None if one does."""
    try:
        with open_reader(Entry(path, path)) as reader:
            next(reader.iter_frames(_PROBE_SHORT_SIDE_PIXELS))
    except UnreadableVideoError as error:
        return str(error)
    return None
