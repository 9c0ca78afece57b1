"""Keeps the frames that release 0.1.0 stored, where the current decoder would store the same."""

import contextlib
import dataclasses
from collections.abc import Mapping

from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.decoding.pyav import VideoFileReader
from data_pipelines.metadata import Video
from data_pipelines.preparation.shard_writer import VideoTask


def reuse_unversioned_videos(
    tasks: list[VideoTask], stored_shards: Mapping[str, Mapping[str, Video]]
) -> list[VideoTask]:
    """Gives a task the fingerprint of the video that release 0.1.0 stored, if that is correct.

    Args:
        tasks: The videos to store.
        stored_shards: The directory's videos, by shard name and then by task key.
    """
    videos_by_fingerprint = {
        video.source_fingerprint: video
        for videos in stored_shards.values()
        for video in videos.values()
    }
    return [
        dataclasses.replace(task, source_fingerprint=task.unversioned_fingerprint)
        if task.source_fingerprint not in videos_by_fingerprint
        and (video := videos_by_fingerprint.get(task.unversioned_fingerprint))
        and _is_timing_correct(task, video)
        else task
        for task in tasks
    ]


def _is_timing_correct(task: VideoTask, video: Video) -> bool:
    """Returns whether `video` is a complete file at a constant rate, of the declared duration."""
    if video.variable_frame_times or video.decode_error or video.source_range:
        return False
    try:
        with contextlib.closing(VideoFileReader(task.entry)) as reader:
            return reader.is_complete_with_duration(video.duration)
    except UnreadableVideoError:
        return False
