"""The automatic holdout of feature shards, and the groups that an extracted directory stores."""

from collections.abc import Sequence

import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.metadata import Video
from data_pipelines.splits.group_index import GroupIndex
from data_pipelines.splits.grouping import group_videos
from data_pipelines.splits.stratification import select_holdout
from data_pipelines.storage import serialization
from data_pipelines.youtube8m.shard_writer import GROUPS_FILENAME
from data_pipelines.youtube8m.source import FeatureSource

_MAX_STRATIFIED_EXAMPLE_COUNT = 100_000
"""Larger sets of shards, such as the official releases, are split by a hash of each video."""
_FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def read_group_index(directory: epath.Path) -> GroupIndex | None:
    """Reads groups.npz. A version 1 directory has none.

    Args:
        directory: The output directory of `extract`.
    """
    if not (path := directory / GROUPS_FILENAME).exists():
        return None
    arrays = serialization.read_arrays(path)
    try:
        return GroupIndex(float(arrays.pop("holdout_fraction")), **arrays)
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is corrupt. Delete it, and run `vidjax extract` again.") from None


def group_by_name(source: FeatureSource, classes: Sequence[str], fraction: float) -> GroupIndex:
    """Groups examples by their ids and digests, since features have no scene signature.

    Args:
        source: The examples.
        classes: The class names, in index order.
        fraction: The requested size of the automatic holdout.
    """
    if len(source) > _MAX_STRATIFIED_EXAMPLE_COUNT:
        return GroupIndex(fraction)
    examples = zip(source.get_ids(), source.digests.tolist(), source.get_label_sets(), strict=True)
    videos = [
        Video(
            id=video_id,
            frame_count=0,
            fps=1.0,
            size=(0, 0),
            stored_size=(0, 0),
            digest=f"{digest:x}",
            records=(),
            labels=tuple(classes[label] for label in labels),
        )
        for video_id, digest, labels in examples
    ]
    return GroupIndex(fraction, source.digests, *group_videos(videos))


def select_feature_holdout(source: FeatureSource, index: GroupIndex) -> np.ndarray:
    """Returns whether each example is held out, of shape [N]. A video's segments stay together.

    Args:
        source: The N examples.
        index: Their groups, and the size of the holdout.
    """
    groups = index.find_grouping(source.digests).groups
    if len(index.digests):
        return select_holdout(groups, source.get_label_sets(), index.holdout_fraction)
    # The top 53 bits of the hash give a float64 in [0, 1).
    return (groups * _FIBONACCI_HASH_MULTIPLIER >> np.uint64(11)) / 2**53 < index.holdout_fraction
