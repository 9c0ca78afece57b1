"""Decides which videos must be on the same side of a split."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_pipelines.metadata import Video
from data_pipelines.splits.components import join_partitions, partition_by_key
from data_pipelines.splits.names import infer_recording_names
from data_pipelines.splits.overlap import find_overlap_components
from data_pipelines.splits.scenes import find_scene_groups

_MAX_SCENE_FRACTION = 0.9
"""A scene with more of a class than this leaves too few other videos to hold out."""


class Grouping(NamedTuple):
    """The groups of N videos. A group's id is the smallest hash of its videos' ids.

    Attributes:
        groups: uint64 ids of shape [N]. A split keeps each group on one side.
        scenes: uint64 ids of shape [N], equal for videos that evidently have the same recording or
            view. A scene spans several groups only if a class could not be split otherwise.
    """

    groups: np.ndarray
    scenes: np.ndarray

    def take(self, indices: np.ndarray) -> "Grouping":
        """Returns the groups of the selected videos.

        Args:
            indices: Video indices of shape [K].
        """
        return Grouping(self.groups[indices], self.scenes[indices])

    def count_shared_scene_videos(self, train_count: int) -> int:
        """Returns the number of held-out videos whose scene also has a training video.

        Args:
            train_count: The number of training videos, which precede the held-out videos.
        """
        return int(np.isin(self.scenes[train_count:], self.scenes[:train_count]).sum())


def group_videos(videos: Sequence[Video]) -> Grouping:
    """Groups videos by `group`, shared frames, names and `scene_signature`.

    Where that leaves a class with one group, the least certain links are dropped until the class
    can be split. The result does not depend on the order of `videos`.

    Args:
        videos: The N videos.
    """
    if not videos:
        return Grouping(np.empty(0, np.uint64), np.empty(0, np.uint64))
    order = sorted(range(len(videos)), key=lambda index: videos[index].id)
    videos = [videos[index] for index in order]
    label_sets = [video.labels for video in videos]
    # A DMVR or TFDS video's `group` is its id, which says nothing about other ids.
    has_group = [video.group not in (None, video.id) for video in videos]
    overlapping = find_overlap_components(videos)
    explicit = join_partitions(overlapping, partition_by_key(video.group for video in videos))
    named = partition_by_key(
        infer_recording_names([video.id for video in videos], label_sets, has_group)
    )
    same_view, similar = find_scene_groups([video.scene_signature for video in videos])
    scenes = join_partitions(explicit, named, same_view)

    class_sets = [labels or (None,) for labels in label_sets]
    groups = _relax_groups(class_sets, explicit, named, same_view, similar)
    if not _can_split(class_sets, groups):
        groups = _relax_groups(class_sets, overlapping, named, same_view, similar)
    hashes = np.array([_hash_id(video.id) for video in videos], np.uint64)
    grouping = Grouping(_get_min_hashes(groups, hashes), _get_min_hashes(scenes, hashes))
    return grouping.take(np.argsort(order))


def find_linked_groups(videos: Sequence[Video]) -> dict[str, str]:
    """Finds the connected components of videos that share a `group` or a `digest`.

    Args:
        videos: The videos.

    Returns:
        The component of each video ID, named after its smallest group name or video ID.
    """
    names = [video.group or video.id for video in videos]
    components = join_partitions(
        partition_by_key(names), partition_by_key(video.digest for video in videos)
    ).tolist()
    min_names = dict(sorted(zip(components, names, strict=True), reverse=True))
    return {video.id: min_names[root] for video, root in zip(videos, components, strict=True)}


def _relax_groups(
    class_sets: Sequence[tuple[str | None, ...]],
    required: np.ndarray,
    named: np.ndarray,
    same_view: np.ndarray,
    similar: np.ndarray,
) -> np.ndarray:
    """Joins four partitions of shape [N], and splits the groups that contain a whole class.

    The components of `required` are never split.
    """

    def regroup(mask: np.ndarray, *links: np.ndarray) -> np.ndarray:
        finer_groups = join_partitions(required, *links)
        keys = zip(groups.tolist(), np.where(mask, finer_groups, -1).tolist(), strict=True)
        return partition_by_key(keys)

    groups = join_partitions(required, named, similar)
    for links in (named, same_view), (named,):
        is_dominant = _find_dominant_members(class_sets, groups, _MAX_SCENE_FRACTION)
        groups = regroup(np.isin(groups, groups[is_dominant]), *links)
    # Only the class that has one recording leaves it. Its other classes keep it whole.
    is_stuck = _find_dominant_members(class_sets, groups, 1)
    for content_links in (similar,), (same_view,), ():
        groups = regroup(np.isin(required, required[is_stuck]), *content_links)
        is_stuck &= _find_dominant_members(class_sets, groups, _MAX_SCENE_FRACTION)
    return groups


def _find_dominant_members(
    class_sets: Sequence[tuple[str | None, ...]], groups: np.ndarray, min_fraction: float
) -> np.ndarray:
    """Returns whether each video's group has `min_fraction` of a class that has several videos."""
    members = list(zip(class_sets, groups.tolist(), strict=True))
    counts = defaultdict[str | None, Counter[int]](Counter)
    for classes, group in members:
        for name in classes:
            counts[name][group] += 1
    dominant_groups = {
        name: group
        for name, group_sizes in counts.items()
        for group, size in group_sizes.most_common(1)
        if size > 1 and size >= min_fraction * group_sizes.total()
    }
    return np.array(
        [any(dominant_groups.get(name) == group for name in classes) for classes, group in members]
    )


def _can_split(class_sets: Sequence[tuple[str | None, ...]], groups: np.ndarray) -> bool:
    """Returns whether any class is in several groups."""
    memberships = {
        (name, group)
        for classes, group in zip(class_sets, groups.tolist(), strict=True)
        for name in classes
    }
    return len(memberships) > len(dict(memberships))


def _hash_id(video_id: str) -> int:
    return int.from_bytes(hashlib.sha256(video_id.encode(errors="replace")).digest()[:8])


def _get_min_hashes(components: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    min_hashes = hashes.copy()
    np.minimum.at(min_hashes, components, hashes)
    return min_hashes[components]
