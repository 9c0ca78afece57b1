"""Assigns whole groups to a holdout set or to folds, so that every class is split alike."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from data_pipelines.common.errors import InputError

LabelSets = Sequence[tuple[Hashable, ...]]
"""The classes of each video. Unlabeled videos are stratified as one more class."""


class _Group(NamedTuple):
    indices: list[int]
    class_counts: Counter[Hashable]


def select_holdout(
    groups: np.ndarray, label_sets: LabelSets, fraction: float, ranks: np.ndarray | None = None
) -> np.ndarray:
    """Holds out whole groups, with about `fraction` of each class.

    Every class keeps a training video, and has a held-out video if any of its groups allows that.
    Groups are considered in the order of their ids, so adding videos seldom moves the others.

    Args:
        groups: The group id of each video, of shape [N].
        label_sets: The classes of each video.
        fraction: The target fraction of held-out videos.
        ranks: Values of shape [N]. Groups whose highest rank is lower are considered first, and
            one with an infinite rank is never held out. If None, all ranks are equal.

    Returns:
        Whether each video is held out, of shape [N].
    """
    candidates, class_sizes = _collect_groups(groups, label_sets)
    rank_list = [0.0] * len(groups) if ranks is None else ranks.tolist()

    def get_rank(group: _Group) -> float:
        return max(rank_list[index] for index in group.indices)

    candidates = sorted((group for group in candidates if get_rank(group) < math.inf), key=get_rank)
    is_held_out = np.zeros(len(groups), bool)
    held_out_counts = Counter[Hashable]()

    def is_available(group: _Group) -> bool:
        return not is_held_out[group.indices[0]] and all(
            held_out_counts[name] + count < class_sizes[name]
            for name, count in group.class_counts.items()
        )

    def compute_error_change(group: _Group) -> float:
        """Returns the change in the classes' relative squared deviations from `fraction`."""
        return math.fsum(
            count * ((2 * held_out_counts[name] + count) / class_sizes[name] - 2 * fraction)
            for name, count in group.class_counts.items()
        )

    def hold_out(group: _Group) -> None:
        is_held_out[group.indices] = True
        held_out_counts.update(group.class_counts)

    groups_by_class = defaultdict[Hashable, list[_Group]](list)
    for group in candidates:
        for name in group.class_counts:
            groups_by_class[name].append(group)
    # The classes with the fewest groups have the least choice.
    for name in sorted(groups_by_class, key=lambda name: (len(groups_by_class[name]), str(name))):
        if not held_out_counts[name] and (
            options := list(filter(is_available, groups_by_class[name]))
        ):
            hold_out(
                min(options, key=lambda item: (get_rank(item), max(compute_error_change(item), 0)))
            )
    for group in candidates:
        if compute_error_change(group) < 0 and is_available(group):
            hold_out(group)
    # Rounding down in many small classes can leave the total short.
    missing_count = fraction * len(groups) - is_held_out.sum()
    for group in candidates:
        if (
            len(group.indices) < 2 * missing_count
            and is_available(group)
            and all(
                held_out_counts[name] + count / 2 < fraction * class_sizes[name] + 0.5
                for name, count in group.class_counts.items()
            )
        ):
            hold_out(group)
            missing_count -= len(group.indices)
    return is_held_out


def assign_group_folds(groups: np.ndarray, label_sets: LabelSets, fold_count: int) -> np.ndarray:
    """Assigns whole groups to folds that each have about the same share of every class.

    Args:
        groups: The group id of each video, of shape [N].
        label_sets: The classes of each video.
        fold_count: The number of folds.

    Returns:
        Each video's fold index, of shape [N]. No fold is empty.

    Raises:
        InputError: If there are fewer groups than folds.
    """
    candidates, class_sizes = _collect_groups(groups, label_sets)
    if len(candidates) < fold_count:
        raise InputError(
            f"{fold_count} folds need at least as many independent recordings, but the "
            f"{len(groups):,} videos form {len(candidates)}. Use fewer folds, or add recordings."
        )
    folds = np.empty(len(groups), int)
    fold_sizes = np.zeros(fold_count, int)
    fold_counts = {name: np.zeros(fold_count, int) for name in class_sizes}
    # Placing the largest groups first lets the small ones even out the folds.
    for group in sorted(candidates, key=lambda group: -len(group.indices)):
        loads = sum(
            fold_counts[name] * count / class_sizes[name] ** 2
            for name, count in sorted(group.class_counts.items(), key=str)
        )
        folds[group.indices] = fold_index = np.lexsort((fold_sizes, np.asarray(loads)))[0]
        fold_sizes[fold_index] += len(group.indices)
        for name, count in group.class_counts.items():
            fold_counts[name][fold_index] += count
    return folds


def _collect_groups(
    groups: np.ndarray, label_sets: LabelSets
) -> tuple[list[_Group], Counter[Hashable]]:
    """Returns the groups in the order of their ids, and the size of each class."""
    groups_by_id = defaultdict[int, _Group](lambda: _Group([], Counter()))
    class_sizes = Counter[Hashable]()
    for index, (group_id, labels) in enumerate(zip(groups.tolist(), label_sets, strict=True)):
        group = groups_by_id[group_id]
        group.indices.append(index)
        for name in dict.fromkeys(labels or [None]):
            group.class_counts[name] += 1
            class_sizes[name] += 1
    return [group for _, group in sorted(groups_by_id.items())], class_sizes
