"""Updates a prepared directory to match a listing, decoding only new or changed videos."""

import contextlib
import dataclasses
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping

import humanize
import msgspec
from etils import epath

from data_pipelines.common.cluster import Cluster, get_cluster, use_cluster
from data_pipelines.common.concurrency import map_shards
from data_pipelines.common.errors import InputError, TransientError
from data_pipelines.common.logging import log, make_progress_bar
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.resources import get_core_count, get_cores_per_process
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.decoding.jpeg import compute_scaled_size, estimate_jpeg_bytes
from data_pipelines.discovery.listing import Listing
from data_pipelines.discovery.skipped_files import (
    MAX_LOGGED_VIDEO_COUNT,
    list_damaged_stored_videos,
    log_skipped_videos,
    sort_ignored_last,
)
from data_pipelines.metadata import Video, VideoCollection
from data_pipelines.preparation import manifest
from data_pipelines.preparation.decoder_upgrade import reuse_unversioned_videos
from data_pipelines.preparation.manifest import CorruptShardError, Manifest, Origin, ShardIndex
from data_pipelines.preparation.scene_signatures import split_collection
from data_pipelines.preparation.shard_writer import VideoTask, make_task, write_shard
from data_pipelines.preparation.source_verification import verify_sources
from data_pipelines.records import tfrecord
from data_pipelines.splits.holdout import assign_splits, warn_about_shared_scenes
from data_pipelines.storage import atomic, cache, filesystem, locks, outputs, serialization
from data_pipelines.storage.paths import is_local
from data_pipelines.video_reader import open_reader

SHORT_SIDE_RANGE = range(8, 2161)
_SHARD_STEM = r"(train|val|test|unused|clips)-[0-9a-f]{16}"
_SHARD_NAME_PATTERN = re.compile(rf"{_SHARD_STEM}\.tfrecord")
# A shard, an index, or a partly written version of either.
_SHARD_FILE_PATTERN = re.compile(
    rf"{_SHARD_STEM}\.(tfrecord|json)|\.{_SHARD_STEM}\..*{re.escape(atomic.PARTIAL_SUFFIX)}"
)
_TARGET_SHARD_COUNT = 64  # Enough shards for many cores to work in parallel.
_MAX_VIDEOS_PER_SHARD = 128
_MAX_SOURCE_BYTES_PER_SHARD = 256 << 20
_MAX_SIZE_PROBE_COUNT = 32
_SIZE_OVERESTIMATE_FACTOR = 1.5
_MAX_REPORTED_VIDEO_COUNT = 5

ShardPlan = dict[str, list[VideoTask]]
"""The tasks of each shard to write, by file name."""
ShardWriter = Callable[[epath.Path, ShardPlan, int], Generator[tuple[str, ShardIndex]]]
"""Accepts `(directory, plan, short_side)`, and yields each `write_shard` result in any order."""


def make_local_writer(workers: int) -> ShardWriter:
    """Returns a writer that uses a worker pool on this host.

    Args:
        workers: The size of the pool. 0 means one worker per core.
    """
    if workers < 0:
        raise InputError(f"{format_parameter('workers')} must be at least 1, not {workers}.")
    worker_count = workers or get_core_count()

    def write_shards(
        directory: epath.Path, plan: ShardPlan, short_side: int
    ) -> Generator[tuple[str, ShardIndex]]:
        thread_count = max(worker_count // len(plan), 1)
        jobs = [(directory / name, tasks, short_side, thread_count) for name, tasks in plan.items()]
        return map_shards(write_shard, jobs, worker_count)

    return write_shards


def prepare_videos(
    listing: Listing,
    origin: Origin,
    directory: epath.Path,
    short_side: int,
    workers: int | ShardWriter = 0,
    holdout_fraction: float | None = None,
    is_cache_entry: bool = False,
) -> VideoCollection:
    """Stores videos as shards of JPEG frames. After an interruption, finished shards are reused.

    Args:
        listing: The videos to store.
        origin: The dataset's path and options, recorded in the manifest.
        directory: The output directory: new, empty, or prepared from the same path.
        short_side: The maximum length of the frames' shorter side, in pixels.
        workers: The size of the local worker pool (0 means one per core), or a writer to use.
        holdout_fraction: The size of the automatic holdout. If None, keeps the directory's value.
        is_cache_entry: If True, omits videos.csv, since the cache stores no labels or splits.

    Raises:
        InputError: If `directory` has other contents or too little space, or no video is readable.
    """
    _check_short_side(short_side)
    writer = workers if callable(workers) else make_local_writer(workers)
    _check_output_directory(directory, origin)
    filesystem.make_directory(directory)
    with locks.lock_directory(directory, wait=True) as lock:
        # Another command may have written the directory while this one waited for the lock.
        _check_output_directory(directory, origin)
        stored_shards = _read_stored_shards(directory)
        if holdout_fraction is None and manifest.is_prepared(directory):
            holdout_fraction = manifest.read_manifest(directory).holdout_fraction or None
        stored_fraction = holdout_fraction or msgspec.UNSET
        _delete_other_shards(directory, stored_shards)
        if not stored_shards:
            manifest.write_manifest(
                directory, Manifest(origin, short_side, holdout_fraction=stored_fraction)
            )
        tasks = _make_tasks(listing, short_side)
        if not is_cache_entry:  # The cache is opened too often to read each file's header.
            tasks = reuse_unversioned_videos(tasks, stored_shards)
        shards, plan = _plan_update(
            verify_sources(directory, stored_shards, tasks),
            manifest.read_manifest(directory).shards,
            tasks,
        )
        written_shards = _write_shards(directory, plan, short_side, writer)
        if not lock.is_locked:  # Continuing would delete the other command's shards.
            raise InputError(
                f"Another command has taken over the lock on {directory}. Retry after it finishes."
            )
        shards |= {name: [*index.videos.values()] for name, index in written_shards if index.videos}
        unreadable_videos = [video for _, index in written_shards for video in index.skipped_videos]

        videos = [video for shard_videos in shards.values() for video in shard_videos]
        videos.sort(key=lambda video: video.id)
        corrupt_videos = list_damaged_stored_videos(videos)
        skipped_videos = tuple(
            sorted([*listing.skipped_videos, *unreadable_videos, *corrupt_videos])
        )
        if not videos:
            reported_videos = sort_ignored_last(skipped_videos)[:_MAX_REPORTED_VIDEO_COUNT]
            _delete_other_shards(directory, stored_shards)
            reasons = "".join(f"\n  {video_id}: {reason}" for video_id, reason in reported_videos)
            raise InputError(f"No video in {origin.path} can be read.{reasons}")
        collection = VideoCollection(
            str(directory),
            tuple(videos),
            listing.classes,
            skipped_videos,
            holdout_fraction=holdout_fraction,
        )
        if not is_cache_entry:
            _write_video_table(directory, collection)
        serialization.write_csv(directory / "skipped.csv", ("id", "reason"), skipped_videos)
        final_manifest = Manifest(
            origin=origin,
            short_side=short_side,
            classes=listing.classes,
            skipped_videos=skipped_videos,
            shards=tuple(sorted(shards)),
            holdout_fraction=stored_fraction,
        )
        manifest.write_manifest(directory, final_manifest)
        _delete_other_shards(directory, shards)
    log_skipped_videos(skipped_videos, MAX_LOGGED_VIDEO_COUNT)
    if skipped_videos:
        log.warning(
            "%d skipped or corrupt in total: see %s", len(skipped_videos), directory / "skipped.csv"
        )
    return collection


def prepare_on_cluster(
    listing: Listing, origin: Origin, cache_name: str, short_side: int, workers: int = 0
) -> VideoCollection:
    """Prepares videos into the cache. Every process of the cluster must call this.

    If all processes see the same files and a shared cache, each writes a subset of the shards, and
    process 0 then completes the directory as if resuming. Otherwise each host decodes all videos.

    Args:
        listing: The videos to store.
        origin: The dataset's path and options, recorded in the manifest.
        cache_name: The output directory, relative to the cache.
        short_side: The maximum length of the frames' shorter side, in pixels.
        workers: The size of each process's worker pool. 0 means one worker per core.
    """
    cluster = get_cluster()
    _check_short_side(short_side)
    tasks = _make_tasks(listing, short_side) if cluster.supports_work_sharding else []
    fingerprints = cluster.gather(
        cache.compute_fingerprint([cache_name, [task.key for task in tasks]])
    )
    if not tasks or not cluster.shared_cache or len(set(fingerprints)) > 1:
        with cluster.run_leader_first(cache.get_cache_directory()):
            directory = cache.get_cache_directory() / cache_name
            _repair_cached_manifest(directory, Manifest(origin, short_side))
            return prepare_videos(
                listing, origin, directory, short_side, workers, is_cache_entry=True
            )

    directory = cluster.shared_cache / cache_name
    if cluster.process_index == 0:
        _repair_cached_manifest(directory, Manifest(origin, short_side))
        if not manifest.is_prepared(directory):
            filesystem.make_directory(directory)
            manifest.write_manifest(directory, Manifest(origin, short_side))
    cluster.wait_for_all()
    filesystem.invalidate_listings(directory)
    _, plan = _plan_update(
        _read_stored_shards(directory), manifest.read_manifest(directory).shards, tasks
    )
    cluster.wait_for_all()  # Every process must plan from the same stored shards.
    local_plan = dict(cluster.select_local_items(list(plan.items())))
    writer = make_local_writer(workers or get_cores_per_process())
    _write_shards(directory, local_plan, short_side, writer)
    cluster.wait_for_all()
    if cluster.process_index == 0:
        prepare_videos(listing, origin, directory, short_side, workers, is_cache_entry=True)
    cluster.wait_for_all()
    filesystem.invalidate_listings(directory)
    return manifest.open_prepared(directory)


def _repair_cached_manifest(directory: epath.Path, initial_manifest: Manifest) -> None:
    """Replaces a cache entry's missing or corrupt manifest. Its valid shards are then reused."""
    if outputs.is_empty_directory(directory):
        return
    try:
        manifest.read_manifest(directory)
    except TransientError:
        raise
    except InputError:
        with locks.lock_directory(directory, wait=True):
            manifest.write_manifest(directory, initial_manifest)


def _make_tasks(listing: Listing, short_side: int) -> list[VideoTask]:
    class_indices = {name: index for index, name in enumerate(listing.classes)}
    return [make_task(entry, class_indices, short_side) for entry in listing.entries]


def _check_short_side(short_side: int) -> None:
    if short_side not in SHORT_SIDE_RANGE:
        raise InputError(f"The short side must be from 8 to 2160 pixels, not {short_side}.")


def _check_output_directory(directory: epath.Path, origin: Origin) -> None:
    outputs.check_output_directory(
        directory, description="a prepared directory", is_replaceable=manifest.is_prepared
    )
    if not manifest.is_prepared(directory):
        return
    stored_path = manifest.read_manifest(directory).origin.path
    if stored_path != origin.path and _list_matching_names(directory, _SHARD_NAME_PATTERN):
        raise InputError(
            f"{directory} contains the videos of {stored_path}. Choose another directory."
        )


def _list_matching_names(directory: epath.Path, pattern: re.Pattern[str]) -> list[str]:
    names = filesystem.list_names(str(directory))
    filesystem.invalidate_listings(directory)
    return sorted(filter(pattern.fullmatch, names))


def _read_stored_shards(directory: epath.Path) -> dict[str, dict[str, Video]]:
    """Returns the videos of each valid shard, by shard name and then by task key."""

    def read_videos(shard_path: epath.Path) -> dict[str, Video]:
        try:
            index = manifest.read_index(shard_path)
            _verify_modified_shard(shard_path)
            return index.videos
        except CorruptShardError:  # The shard's videos will be decoded again.
            return {}

    names = _list_matching_names(directory, _SHARD_NAME_PATTERN)
    videos_by_shard = manifest.read_shards(read_videos, directory, names)
    return {name: videos for name, videos in videos_by_shard.items() if videos}


def _verify_modified_shard(shard_path: epath.Path) -> None:
    """Raises CorruptShardError if a local shard is newer than its index and fails a checksum."""
    if not is_local(shard_path):
        return
    index_path = manifest.get_index_path(shard_path)
    if os.stat(shard_path).st_mtime_ns > os.stat(index_path).st_mtime_ns:
        try:
            for _ in tfrecord.scan_records(shard_path):
                pass
        except InputError as error:
            raise CorruptShardError(str(error)) from None
        with contextlib.suppress(OSError):  # A copied directory is then verified only once.
            os.utime(index_path)


def _plan_update(
    stored_shards: Mapping[str, dict[str, Video]],
    manifest_shards: Iterable[str],
    tasks: list[VideoTask],
) -> tuple[dict[str, list[Video]], ShardPlan]:
    """Returns the stored shards that are up to date, and the shards to write.

    Planning starts from `manifest_shards`, the result of the last finished call. A resumed call
    therefore produces exactly the shards that the interrupted call would have.
    """
    remaining_tasks = {task.key: task for task in tasks}
    kept_shards: dict[str, list[Video]] = {}

    def keep_valid_shards(names: Iterable[str]) -> None:
        for name in names:
            if name in stored_shards and stored_shards[name].keys() <= remaining_tasks.keys():
                kept_shards[name] = list(stored_shards[name].values())
                for key in stored_shards[name]:
                    del remaining_tasks[key]

    keep_valid_shards(manifest_shards)
    plan = _plan_shards(list(remaining_tasks.values()))
    keep_valid_shards(plan)
    # Videos that a kept shard skipped as unreadable are retried in new shards.
    retried_tasks = [
        task for name in kept_shards for task in plan.pop(name, ()) if task.key in remaining_tasks
    ]
    reusable_videos = {
        video.source_fingerprint: video
        for name in stored_shards
        if name not in kept_shards
        for video in stored_shards[name].values()
    }
    return kept_shards, {
        name: [
            dataclasses.replace(task, stored_video=reusable_videos.get(task.source_fingerprint))
            for task in shard_tasks
        ]
        for name, shard_tasks in (plan | _plan_shards(retried_tasks)).items()
    }


def _write_shards(
    directory: epath.Path, plan: ShardPlan, short_side: int, writer: ShardWriter
) -> list[tuple[str, ShardIndex]]:
    written_shards: list[tuple[str, ShardIndex]] = []
    if not (tasks := [task for shard_tasks in plan.values() for task in shard_tasks]):
        return written_shards
    _check_disk_space(directory, tasks, short_side)
    with (
        make_progress_bar("Preparing", len(tasks), "video") as progress_bar,
        contextlib.closing(writer(directory, plan, short_side)) as results,
    ):
        for name, index in results:
            written_shards.append((name, index))
            progress_bar.update(len(plan[name]))
    return written_shards


def _plan_shards(tasks: list[VideoTask]) -> ShardPlan:
    """Groups tasks into shards of one split each, ordered by decreasing source size."""
    max_video_count = min(math.ceil(len(tasks) / _TARGET_SHARD_COUNT), _MAX_VIDEOS_PER_SHARD)
    shards_by_split: dict[str, list[list[VideoTask]]] = defaultdict(lambda: [[]])
    last_shard_bytes = Counter[str]()
    # Hash order mixes the classes, so that a reader that streams shards can shuffle well.
    for task in sorted(tasks, key=lambda task: task.source_fingerprint):
        split = task.entry.split or "clips"
        shards = shards_by_split[split]
        if (
            last_shard_bytes[split] > _MAX_SOURCE_BYTES_PER_SHARD
            or len(shards[-1]) == max_video_count
        ):
            shards.append([])
            last_shard_bytes[split] = 0
        shards[-1].append(task)
        last_shard_bytes[split] += task.source_bytes
    named_shards = [
        (_make_shard_name(split, shard_tasks), shard_tasks)
        for split, shards in shards_by_split.items()
        for shard_tasks in shards
    ]
    return dict(sorted(named_shards, key=lambda item: -_sum_source_bytes(item[1])))


def _make_shard_name(split: str, tasks: list[VideoTask]) -> str:
    fingerprint = cache.compute_fingerprint([task.key for task in tasks])
    return f"{split}-{fingerprint}{manifest.SHARD_SUFFIX}"


def _sum_source_bytes(tasks: list[VideoTask]) -> int:
    return sum(task.source_bytes for task in tasks)


def _check_disk_space(directory: epath.Path, tasks: list[VideoTask], short_side: int) -> None:
    """Estimates the output size from the headers of a sample stratified by file size."""
    tasks_by_size = sorted(tasks, key=lambda task: -task.source_bytes)
    stratum_size = math.ceil(len(tasks) / _MAX_SIZE_PROBE_COUNT)
    estimated_bytes = 0.0
    for start in range(0, len(tasks), stratum_size):
        stratum = tasks_by_size[start : start + stratum_size]
        probe = stratum[len(stratum) // 2]
        with contextlib.suppress(UnreadableVideoError), open_reader(probe.entry) as reader:
            pixel_count = (
                math.prod(compute_scaled_size(reader.size, short_side)) if min(reader.size) else 0
            )
            weight = _sum_source_bytes(stratum) / max(probe.source_bytes, 1)
            probe_bytes = reader.estimate_frame_count() * estimate_jpeg_bytes(pixel_count)
            estimated_bytes += probe_bytes * weight
    size = humanize.naturalsize(estimated_bytes)
    log.info("Storing %d videos at %d px, about %s, in %s", len(tasks), short_side, size, directory)
    filesystem.check_free_disk_space(
        directory, "The frames", estimated_bytes, overestimate_factor=_SIZE_OVERESTIMATE_FACTOR
    )


def _write_video_table(directory: epath.Path, collection: VideoCollection) -> None:
    with use_cluster(Cluster()):  # Only one process writes the tables.
        split, _ = split_collection(collection)
    warn_about_shared_scenes(
        split.count_shared_scene_videos(), len(split.holdout), split.holdout_name
    )
    header = ("id", "split", "label", "frames", "width", "height", "fps")
    rows = (
        (
            video.id,
            video.split,
            ";".join(video.labels),
            video.frame_count,
            video.size[1],
            video.size[0],
            round(video.fps, 3),
        )
        for video in assign_splits(collection.videos, split)
    )
    serialization.write_csv(directory / "videos.csv", header, rows)


def _delete_other_shards(directory: epath.Path, kept_shards: Iterable[str]) -> None:
    """Deletes all other shards and indexes, and the partial files of a killed process."""
    kept_names = {
        name
        for shard_name in kept_shards
        for name in (shard_name, manifest.get_index_path(directory / shard_name).name)
    }
    for name in _list_matching_names(directory, _SHARD_FILE_PATTERN):
        if name not in kept_names:
            (directory / name).unlink(missing_ok=True)
