"""Implements `vidjax.prepare`."""

from collections.abc import Sequence

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.discovery.discover import list_videos
from data_pipelines.metadata import DEFAULT_FPS
from data_pipelines.preparation import pipeline
from data_pipelines.preparation.beam import make_beam_writer
from data_pipelines.preparation.manifest import make_origin
from data_pipelines.splits.holdout import check_holdout_fraction
from data_pipelines.storage.paths import to_absolute_path


def prepare(
    videos: PathLike,
    out: PathLike,
    short_side: int = 128,
    split: int | None = None,
    fps: float = DEFAULT_FPS,
    subset: PathLike | None = None,
    workers: int = 0,
    beam: str | Sequence[str] | None = None,
    video_feature: str | None = None,
    holdout_fraction: float | None = None,
) -> dict[str, int]:
    """Decodes raw videos into TFRecords of JPEG frames.

    A repeated call decodes only new and changed videos.

    Args:
        videos: A directory of videos or frames, a directory per class, a dataset with official
            split lists, a table, or "tfds:NAME[/CONFIG][:VERSION]".
        out: The output directory to create or update.
        short_side: The maximum short side of the stored frames, in pixels.
        split: The number of the official split. If None, uses 1.
        fps: The frame rate, in frames per second, of inputs without timestamps, such as frame
            directories. The default is 25.
        subset: A file with the ids of the videos to keep. If None, keeps all videos.
        workers: The number of videos to decode in parallel. 0 means one per CPU core.
        beam: Apache Beam pipeline options, as one string or a sequence. If None, decodes on this
            machine without Beam.
        video_feature: The video feature to read from a TFDS dataset that has several.
        holdout_fraction: The fraction of each class in the automatic holdout, which `train` then
            uses too. If None, keeps the value of an existing directory, or else uses 0.1.

    Returns:
        The counts "videos", "frames", "classes", "damaged" (videos that were kept despite a
        decoding error) and "skipped".

    Raises:
        InputError: If no video is readable, or both `workers` and `beam` are set.
    """
    if workers and beam is not None:
        raise InputError(
            f"{format_parameter('workers')} applies only to local decoding. With "
            f"{format_parameter('beam')}, set the worker count in the pipeline options."
        )
    check_holdout_fraction(holdout_fraction)
    workers_or_writer = workers if beam is None else make_beam_writer(beam)
    origin = make_origin(videos, split, fps, subset, video_feature)
    listing = list_videos(origin.path, split, fps, video_feature).select_subset(origin.subset)
    log.info("Found %d videos, as %s.", len(listing.entries), listing.format_description)
    collection = pipeline.prepare_videos(
        listing,
        origin,
        to_absolute_path(out),
        short_side=short_side,
        workers=workers_or_writer,
        holdout_fraction=holdout_fraction,
    )
    corrupt_count = sum(video.decode_error is not None for video in collection.videos)
    return {
        "videos": len(collection.videos),
        "frames": sum(video.frame_count for video in collection.videos),
        "classes": len(collection.classes),
        "damaged": corrupt_count,
        "skipped": len(collection.skipped_videos) - corrupt_count,
    }
