"""Detects source files that were replaced by others of the same size and modification time."""

import dataclasses
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from etils import epath

from data_pipelines.common.logging import make_progress_bar
from data_pipelines.common.resources import get_core_count
from data_pipelines.metadata import Video
from data_pipelines.preparation import manifest
from data_pipelines.preparation.shard_writer import VideoTask, compute_source_digest
from data_pipelines.storage import filesystem


def verify_sources(
    directory: epath.Path, stored_shards: Mapping[str, dict[str, Video]], tasks: Iterable[VideoTask]
) -> dict[str, dict[str, Video]]:
    """Hashes the source files whose status has changed, and invalidates those with new content.

    The shards' indexes record the new status of the other files, so each is hashed only once.

    Args:
        directory: The prepared directory, whose lock the caller holds.
        stored_shards: The videos of each shard, by shard name and then by task key.
        tasks: The videos to store.

    Returns:
        `stored_shards`, where an invalid video has a key and a fingerprint that no task matches.
    """
    tasks_by_fingerprint = {task.source_fingerprint: task for task in tasks}

    def verify_video(key: str, video: Video) -> tuple[str, Video]:
        task = tasks_by_fingerprint.get(video.source_fingerprint)
        if task is None or task.change_fingerprint == video.change_fingerprint:
            return key, video
        if compute_source_digest(task.entry) == video.digest:
            return key, dataclasses.replace(video, change_fingerprint=task.change_fingerprint)
        return f"replaced-{key}", dataclasses.replace(video, source_fingerprint="")

    def verify_shard(name: str) -> dict[str, Video]:
        videos = dict(verify_video(*item) for item in stored_shards[name].items())
        # A shard with a replaced video is rewritten, so its index is not updated.
        if videos != stored_shards[name] and videos.keys() == stored_shards[name].keys():
            shard_path = directory / name
            index = manifest.read_index(shard_path)._replace(videos=videos)
            shard_bytes = filesystem.get_file_version(str(shard_path)).size
            manifest.write_index(shard_path, shard_bytes, index)
        return videos

    with ThreadPoolExecutor(get_core_count()) as pool:
        results = pool.map(verify_shard, stored_shards)
        with make_progress_bar(
            "Verifying", len(stored_shards), "shard", iterable=results, delay=1
        ) as progress_bar:
            return dict(zip(stored_shards, progress_bar, strict=True))
