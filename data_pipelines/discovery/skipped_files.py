"""Reports the files that a command skipped, or read only in part."""

from collections import defaultdict
from collections.abc import Iterable

from data_pipelines.common.errors import format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.metadata import SkippedVideo, Video, format_damage_reason

IGNORED_PREFIX = "ignored: "
"""Starts the reason for a file that is not a video, as opposed to a video that is unreadable."""
MAX_LOGGED_VIDEO_COUNT = 20
"""The number of videos that are named in the log if `skipped.csv` lists them all."""

_MAX_NAMES_PER_REASON = 10


def list_damaged_stored_videos(videos: Iterable[Video]) -> list[SkippedVideo]:
    """Returns the id and reason of each video whose source was only partly decoded.

    Args:
        videos: Stored videos.
    """
    return [
        SkippedVideo(video.id, format_damage_reason(video.frame_count, video.decode_error))
        for video in videos
        if video.decode_error
    ]


def sort_ignored_last(skipped_videos: Iterable[SkippedVideo]) -> list[SkippedVideo]:
    """Returns the unreadable videos and then the ignored files, each in their order.

    Args:
        skipped_videos: The skipped files, with their reasons.
    """
    return sorted(skipped_videos, key=lambda video: video.reason.startswith(IGNORED_PREFIX))


def log_skipped_videos(
    skipped_videos: Iterable[SkippedVideo], max_count: int | None = None
) -> None:
    """Logs a warning for each unreadable or damaged video, and one per reason for ignored files.

    Args:
        skipped_videos: The skipped files, with their reasons.
        max_count: The maximum number of videos to name, if a file lists them all. None names all.
    """
    unreadable_videos = []
    ignored_ids_by_reason = defaultdict(list)
    for video in skipped_videos:
        if video.reason.startswith(IGNORED_PREFIX):
            ignored_ids_by_reason[video.reason].append(video.id)
        else:
            unreadable_videos.append(video)
    for video_id, reason in unreadable_videos[:max_count]:
        log.warning("%s: %s", video_id, reason)
    for reason, ids in list(ignored_ids_by_reason.items())[:max_count]:
        log.warning("%s: %s", format_truncated_list(ids, _MAX_NAMES_PER_REASON), reason)
