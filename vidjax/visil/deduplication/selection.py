"""Divides a set of duplicates into groups that are safe to reduce to their first file."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from data_pipelines.decoding.base import UnreadableVideoError
from vidjax.visil.deduplication.detail_comparison import TIE, Preference
from vidjax.visil.deduplication.file_pair import FilePair
from vidjax.visil.deduplication.pair_classifier import Containment
from vidjax.visil.deduplication.video_file import VideoFile
from vidjax.visil.index.ingestion import make_entry
from vidjax.visil.index.store import IndexItem

PairClassifier = Callable[[int, int], Containment | None]
"""Classifies a pair of video indices, in either order."""

_MAX_CACHED_PAIR_COUNT = 64


class Member(NamedTuple):
    """A full duplicate of a group's first video.

    Attributes:
        video_index: Its index in the store.
        score: Its `Containment.score` with the first video.
        preference: Whether the first video is better than it.
        loss: What deleting it would lose, or None if it is verified to lose nothing.
    """

    video_index: int
    score: float
    preference: Preference
    loss: str | None


def select_groups(
    items: Sequence[IndexItem], video_indices: Sequence[int], classify_indices: PairClassifier
) -> dict[int, list[Member]]:
    """Returns the members, from best to worst, of each video to keep.

    Each member is compared directly with that video. A video with a `loss` is a member of the first
    group that it resembles, and is also the first video of its own group.

    Args:
        items: The store's items.
        video_indices: Videos that are linked by full duplicates. A tie goes to the earlier one.
        classify_indices: Classifies a pair of them.
    """
    comparer = _Comparer(items, classify_indices)
    remaining_indices = list(video_indices)
    groups: dict[int, list[Member]] = {}
    members_to_review: dict[int, tuple[int, Member]] = {}
    while remaining_indices:
        first_index = _select_best(remaining_indices, comparer)
        remaining_indices.remove(first_index)
        groups[first_index] = []
        for index in remaining_indices.copy():
            if not (containment := comparer.get_duplicate(first_index, index)):
                continue
            preference = comparer.compare_quality(first_index, index)
            member = Member(
                index, containment.score, preference, comparer.find_loss(first_index, index)
            )
            if member.loss:
                members_to_review.setdefault(index, (first_index, member))
            else:
                groups[first_index].append(member)
                remaining_indices.remove(index)
    for index, (first_index, member) in members_to_review.items():
        if index in groups:
            groups[first_index].append(member)
    for members in groups.values():
        members.sort(key=lambda member: member.preference.margin)
    return groups


class _Comparer:
    """Compares indexed videos, including arrays and files that fail to decode."""

    def __init__(self, items: Sequence[IndexItem], classify_indices: PairClassifier) -> None:
        self._items = items
        self._classify_indices = classify_indices
        self._get_file = functools.cache(self._open_file)
        self._get_pair = functools.lru_cache(_MAX_CACHED_PAIR_COUNT)(self._compare_files)

    def get_duplicate(self, index: int, other_index: int) -> Containment | None:
        containment = self._classify_indices(index, other_index)
        return containment if containment and containment.is_full_duplicate else None

    def compare_quality(self, index: int, other_index: int) -> Preference:
        item, other = self._items[index], self._items[other_index]
        if sign := (bool(item.path) - bool(other.path)) or (other.is_corrupt - item.is_corrupt):
            return Preference(sign * math.inf, is_certain=True)
        if not item.path:
            return Preference(math.prod(item.size) - math.prod(other.size), is_certain=False)
        try:
            return self._get_pair(*sorted((index, other_index))).compare_quality(
                self._get_file(index)
            )
        except UnreadableVideoError:
            return TIE

    def find_loss(self, kept_index: int, index: int) -> str | None:
        if not self._items[index].path:
            return None  # An array has no file to delete.
        if self._items[kept_index].is_corrupt:
            return "both files are corrupt"
        try:
            return self._get_pair(*sorted((kept_index, index))).find_loss(self._get_file(index))
        except UnreadableVideoError as error:
            return f"it cannot be compared with the first file: {error}"

    def _open_file(self, index: int) -> VideoFile:
        return VideoFile(make_entry(self._items[index]), self._items[index].duration_seconds)

    def _compare_files(self, *indices: int) -> FilePair:
        containment = self._classify_indices(*indices)
        assert containment
        shorter, longer = map(self._get_file, (containment.shorter_index, containment.longer_index))
        return FilePair(shorter, longer, containment.mapping)


def _select_best(video_indices: Sequence[int], comparer: _Comparer) -> int:
    """Replaces the best video so far with a better duplicate of it, until there is none."""
    best_index, *challengers = video_indices
    position = 0
    while position < len(challengers):
        index = challengers[position]
        position += 1
        if (
            comparer.get_duplicate(best_index, index)
            and comparer.compare_quality(index, best_index).margin > 0
        ):
            # Preferences need not be transitive, so the new best video meets the others again.
            best_index = index
            challengers = challengers[position:] + challengers[: position - 1]
            position = 0
    return best_index
