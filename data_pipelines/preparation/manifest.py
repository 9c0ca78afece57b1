"""The format of a prepared directory: a manifest, and shards that each have an index file."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import msgspec
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import PathLike
from data_pipelines.metadata import SkippedVideo, Video, VideoCollection
from data_pipelines.storage import atomic, filesystem, serialization
from data_pipelines.storage.paths import is_local, normalize_data_path, to_absolute_path

VERSION = 2
MANIFEST_FILENAME = "prepared.json"
SHARD_SUFFIX = ".tfrecord"
INDEX_SUFFIX = ".json"


class Origin(msgspec.Struct, frozen=True, omit_defaults=True):
    """The path and options of a dataset, which suffice to open or prepare it again.

    Attributes:
        path: An absolute path or a "tfds:" name.
        split: The number of the official split, or None for the default.
        fps: The frame rate of videos that declare none. An int is not converted to a float,
            because digests cover its JSON text.
        subset: The absolute path of an id list, or None.
        video_feature: The TFDS feature to read. Omitted from the JSON when None, because origins
            are hashed and those of release 0.1.0 lack this key.
    """

    path: str = msgspec.field(name="path")
    split: int | None = msgspec.field(name="split")
    fps: int | float = msgspec.field(name="fps")
    subset: str | None = msgspec.field(name="subset")
    video_feature: str | None = msgspec.field(name="video_feature", default=None)


def make_origin(
    path: PathLike,
    split: int | None,
    fps: float,
    subset: PathLike | None,
    video_feature: str | None = None,
) -> Origin:
    """Returns an `Origin` with absolute paths.

    Args:
        path: The dataset's path or "tfds:" name.
        split: The number of the official split, or None for the default.
        fps: The frame rate of videos that declare none.
        subset: The path of an id list, or None.
        video_feature: The TFDS feature to read, or None for the default.
    """
    id_list_path = None if subset is None else str(to_absolute_path(subset))
    return Origin(
        path=normalize_data_path(path),
        split=split,
        fps=fps,
        subset=id_list_path,
        video_feature=video_feature,
    )


class Manifest(msgspec.Struct, frozen=True):
    """The contents of prepared.json.

    Attributes:
        origin: The dataset that the directory was prepared from.
        short_side: The maximum length of the stored frames' shorter side, in pixels.
        classes: The class names, in index order.
        skipped_videos: The videos that were skipped or only partly stored.
        shards: The shards' file names. Empty until the first preparation finishes.
        holdout_fraction: The size of the automatic holdout. The key is omitted for the default.
    """

    origin: Origin = msgspec.field(name="origin")
    short_side: int = msgspec.field(name="short_side")
    classes: tuple[str, ...] = msgspec.field(name="classes", default=())
    skipped_videos: tuple[SkippedVideo, ...] = msgspec.field(name="problems", default=())
    shards: tuple[str, ...] = msgspec.field(name="shards", default=())
    holdout_fraction: Annotated[float, msgspec.Meta(gt=0, lt=1)] | msgspec.UnsetType = (
        msgspec.field(name="holdout_fraction", default=msgspec.UNSET)
    )


class CorruptShardError(InputError):
    """A shard or its index is invalid. Unlike a transient error, this requires a rewrite."""

    def __init__(self, cause: str) -> None:
        """Appends the remedy to the message.

        Args:
            cause: A sentence that names the file and its defect.
        """
        super().__init__(f"{cause} Run `vidjax prepare` again.")


class ShardIndex(NamedTuple):
    """The contents of a shard's index file.

    Attributes:
        videos: The stored videos, by `VideoTask.key`.
        skipped_videos: The videos assigned to the shard that could not be decoded.
    """

    videos: dict[str, Video]
    skipped_videos: list[SkippedVideo]


def is_prepared(directory: epath.Path) -> bool:
    """Returns whether a manifest exists, even if preparation has not finished.

    Args:
        directory: The path to check.
    """
    return (directory / MANIFEST_FILENAME).exists()


def write_manifest(directory: epath.Path, manifest: Manifest) -> None:
    """Writes prepared.json.

    Args:
        directory: The prepared directory.
        manifest: The contents to write.
    """
    serialization.write_record(directory / MANIFEST_FILENAME, manifest, version=VERSION)


def read_manifest(directory: epath.Path) -> Manifest:
    """Reads prepared.json. Raises InputError if it is invalid.

    Args:
        directory: The prepared directory.
    """
    return serialization.read_record(
        directory / MANIFEST_FILENAME,
        Manifest,
        version=VERSION,
        remedy="Delete the directory, and prepare it again.",
    )


def get_index_path(shard_path: epath.Path) -> epath.Path:
    """Returns the path of a shard's index file.

    Args:
        shard_path: The shard's path.
    """
    return shard_path.with_suffix(INDEX_SUFFIX)


def write_index(shard_path: epath.Path, shard_bytes: int, index: ShardIndex) -> None:
    """Writes a shard's index file, which marks the shard as complete.

    Args:
        shard_path: The shard's path.
        shard_bytes: The shard's file size, which `read_index` verifies.
        index: The shard's videos.
    """
    fields = {
        "version": VERSION,
        "bytes": shard_bytes,
        "keys": list(index.videos),
        "videos": [video.to_json() for video in index.videos.values()],
    }
    if index.skipped_videos:
        fields["skipped"] = index.skipped_videos
    content = f"{json.dumps(fields)}\n".encode()
    atomic.write_bytes(get_index_path(shard_path), content, is_shared=True)


def read_index(shard_path: epath.Path) -> ShardIndex:
    """Reads a shard's index file.

    Args:
        shard_path: The shard's path.

    Raises:
        CorruptShardError: If a file is missing, the index is invalid or the shard's size differs.
    """
    index_path = get_index_path(shard_path)
    if not filesystem.is_file(str(shard_path)) or not filesystem.is_file(str(index_path)):
        raise CorruptShardError(f"{shard_path} or its index is missing.")
    content = filesystem.read_bytes(index_path)
    try:
        fields = json.loads(content)
        videos = dict(zip(fields["keys"], map(Video.from_json, fields["videos"]), strict=True))
        skipped_videos = [SkippedVideo(*values) for values in fields.get("skipped", ())]
        expected_bytes = int(fields["bytes"])
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        raise CorruptShardError(f"{index_path} is corrupt.") from None
    actual_bytes, _ = filesystem.get_size_and_mtime(str(shard_path))
    if actual_bytes != expected_bytes:
        raise CorruptShardError(f"{shard_path} has {actual_bytes:,} bytes, not {expected_bytes:,}.")
    return ShardIndex(videos, skipped_videos)


def read_shards[Result](
    read_shard: Callable[[epath.Path], Result], directory: epath.Path, names: Sequence[str]
) -> dict[str, Result]:
    """Returns `read_shard`'s result for each shard, by name.

    In a bucket, the calls share one directory listing and run concurrently.

    Args:
        read_shard: Accepts a shard's path.
        directory: The directory of the shards.
        names: The shards' file names.
    """
    filesystem.prefetch_listings([str(directory)])
    try:
        paths = (directory / name for name in names)
        results = filesystem.map_requests(read_shard, paths, is_remote=not is_local(directory))
    finally:
        filesystem.invalidate_listings(directory)
    return dict(zip(names, results, strict=True))


def open_prepared(directory: epath.Path) -> VideoCollection:
    """Returns the videos of a prepared directory, sorted by id.

    Args:
        directory: The prepared directory.

    Raises:
        InputError: If preparation did not finish, or a shard is corrupt.
    """
    manifest = read_manifest(directory)
    if not manifest.shards:
        raise InputError(
            f"Preparing {directory} did not finish. Run `vidjax prepare {manifest.origin.path} "
            f"{directory}` again to resume."
        )
    indexes = read_shards(read_index, directory, manifest.shards).values()
    videos = [video for index in indexes for video in index.videos.values()]
    videos.sort(key=lambda video: video.id)
    return VideoCollection(
        str(directory),
        tuple(videos),
        manifest.classes,
        manifest.skipped_videos,
        holdout_fraction=manifest.holdout_fraction or None,
    )
