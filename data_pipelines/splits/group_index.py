"""Looks up the groups of a dataset's videos by digest, for any subset of the videos."""

from dataclasses import dataclass, field

import numpy as np

from data_pipelines.splits.grouping import Grouping
from data_pipelines.splits.holdout import DatasetSplit


def make_empty_digests() -> np.ndarray:
    """Returns a digest array of shape [0]."""
    return np.empty(0, np.uint64)


@dataclass(frozen=True, eq=False)
class GroupIndex:
    """The groups that a dataset was split by. A video that is not listed is a group of its own.

    Attributes:
        holdout_fraction: The requested size of the automatic holdout.
        digests: uint64 video digests, of shape [N].
        groups: The `Grouping.groups` of those videos, of shape [N].
        scenes: Their `Grouping.scenes`, of shape [N].
        version_1_holdout: For an extracted directory that had format version 1, the uint64 digests
            that it held out then. Version 1 runs on features do not record them.
    """

    holdout_fraction: float
    digests: np.ndarray = field(default_factory=make_empty_digests)
    groups: np.ndarray = field(default_factory=make_empty_digests)
    scenes: np.ndarray = field(default_factory=make_empty_digests)
    version_1_holdout: np.ndarray = field(default_factory=make_empty_digests)

    @classmethod
    def from_split(cls, split: DatasetSplit, holdout_fraction: float) -> "GroupIndex":
        """Returns the index of a split's videos.

        Args:
            split: The result of `split_videos`.
            holdout_fraction: The argument of `split_videos`.
        """
        digests = [int(video.digest, 16) for video in split.train + split.holdout]
        return cls(holdout_fraction, np.array(digests, np.uint64), *split.grouping)

    def find_grouping(self, digests: np.ndarray) -> Grouping:
        """Returns the groups of videos.

        Args:
            digests: uint64 video digests, of shape [K].
        """
        if not len(self.digests):
            return Grouping(digests, digests)
        order = np.argsort(self.digests)
        indices = order[np.searchsorted(self.digests, digests, sorter=order) % len(order)]
        is_listed = self.digests[indices] == digests
        return Grouping(
            np.where(is_listed, self.groups[indices], digests),
            np.where(is_listed, self.scenes[indices], digests),
        )
