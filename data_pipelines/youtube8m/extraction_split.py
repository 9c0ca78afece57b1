"""Splits the videos of an `extract` call, given what its output directory already holds."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
from etils import epath

from data_pipelines.metadata import TRAIN, Video
from data_pipelines.splits.group_index import GroupIndex
from data_pipelines.splits.holdout import (
    AUTOMATIC_HOLDOUT_NAME,
    DEFAULT_HOLDOUT_FRACTION,
    DatasetSplit,
    split_videos,
)
from data_pipelines.youtube8m import shard_writer
from data_pipelines.youtube8m.holdout import read_group_index
from data_pipelines.youtube8m.shard_index import load_shard_indexes


def split_extracted_videos(
    output_directory: epath.Path, videos: Sequence[Video], holdout_fraction: float | None
) -> tuple[DatasetSplit, GroupIndex]:
    """Returns the split to write, and its groups.

    A version 1 directory keeps its automatic holdout, and with it its PCA and its runs, until its
    videos change or `holdout_fraction` is set.

    Args:
        output_directory: The directory to write.
        videos: The extracted videos.
        holdout_fraction: The size of the automatic holdout. If None, uses the directory's previous
            value, or else the default.
    """
    previous_index = read_group_index(output_directory)
    fraction = holdout_fraction or (
        previous_index.holdout_fraction if previous_index else DEFAULT_HOLDOUT_FRACTION
    )
    split = split_videos(videos, fraction)
    index = GroupIndex.from_split(split, fraction)
    train_digests, holdout_digests = _read_automatic_split(output_directory)
    version_1_holdout = previous_index.version_1_holdout if previous_index else holdout_digests
    index = dataclasses.replace(index, version_1_holdout=version_1_holdout)
    is_unchanged = set(index.digests.tolist()) == {
        *train_digests.tolist(),
        *holdout_digests.tolist(),
    }
    if (
        holdout_fraction is None
        and split.holdout_name == AUTOMATIC_HOLDOUT_NAME
        and is_unchanged
        and np.array_equal(holdout_digests, version_1_holdout)
    ):
        is_held_out = np.isin(index.digests, holdout_digests)
        split = split._replace(
            train=tuple(itertools.compress(split.train + split.holdout, ~is_held_out)),
            holdout=tuple(itertools.compress(split.train + split.holdout, is_held_out)),
            grouping=split.grouping.take(np.argsort(is_held_out, kind="stable")),
        )
    return split, index


def _read_automatic_split(directory: epath.Path) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted digests of the stored training videos, and of their automatic holdout."""
    manifest = shard_writer.find_complete_manifest(directory)
    names = manifest.shards if manifest and manifest.holdout_name == AUTOMATIC_HOLDOUT_NAME else ()

    def read_digests(prefix: str) -> np.ndarray:
        paths = (directory / "video" / name for name in names if name.startswith(prefix))
        indexes = load_shard_indexes([str(path) for path in paths if path.exists()], [])
        digests = [shard_index.rows["digest"] for shard_index in indexes]
        return np.unique(np.concatenate([np.empty(0, np.uint64), *digests]))

    return read_digests(TRAIN), read_digests(shard_writer.VALIDATION_SHARD_PREFIX)
