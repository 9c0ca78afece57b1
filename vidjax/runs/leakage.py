"""Records a model's training videos, to detect their leakage into an evaluation set."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.datasets.dataset import Dataset, ExampleSource
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.splits.group_index import make_empty_digests
from data_pipelines.splits.overlap import compute_overlap_mask

_SOURCE_INTERVAL_DTYPE = np.dtype([("file", "<u8"), ("start", "<f8"), ("end", "<f8")])


@dataclass(frozen=True, eq=False)
class TrainingDigests:
    """The 64-bit digests of training videos, which also match renamed and prepared copies.

    Attributes:
        labeled: uint64 digests of the videos whose labels were used, of shape [L].
        unlabeled: uint64 digests of the videos that were used without labels, of shape [U].
        source_intervals: The source file, start and end seconds of each labeled video, as a
            structured array of shape [I]. It detects overlapping segments of the same file.
    """

    labeled: np.ndarray = field(default_factory=make_empty_digests)
    unlabeled: np.ndarray = field(default_factory=make_empty_digests)
    source_intervals: np.ndarray = field(
        default_factory=lambda: np.empty(0, _SOURCE_INTERVAL_DTYPE)
    )

    @classmethod
    def from_dataset(cls, data: Dataset, uses_labels: bool) -> "TrainingDigests":
        """Returns the digests of `data.train`, which are empty if that source has no digests.

        Args:
            data: The dataset.
            uses_labels: Whether the training method reads the labels.
        """
        if not isinstance(source := data.train, ExampleSource):
            return cls()
        videos = source.videos if isinstance(source, VideoSource) and uses_labels else ()
        intervals = np.array(
            [video.source_interval for video in videos if video.labels], _SOURCE_INTERVAL_DTYPE
        )
        digests = cls(source.digests[source.has_labels & uses_labels], source.digests, intervals)
        return digests | cls()  # The union sorts, deduplicates and makes the two sets disjoint.

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays by stored key."""
        return {
            "labelled": self.labeled,
            "unlabelled": self.unlabeled,
            "footage": self.source_intervals,
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "TrainingDigests":
        """Inverts `to_arrays`. Raises `KeyError` for a missing array.

        Args:
            arrays: The arrays by stored key.
        """
        return cls(
            labeled=arrays["labelled"],
            unlabeled=arrays["unlabelled"],
            source_intervals=arrays["footage"],
        )

    def __or__(self, other: "TrainingDigests") -> "TrainingDigests":
        labeled = np.union1d(self.labeled, other.labeled)
        unlabeled = np.setdiff1d(np.r_[self.unlabeled, other.unlabeled], labeled)
        return TrainingDigests(
            labeled, unlabeled, np.union1d(self.source_intervals, other.source_intervals)
        )

    def find_leaked_ids(self, source: object) -> list[str]:
        """Returns the ids of the videos in `source` whose labels were used in training.

        Args:
            source: An evaluation source. A source without digests gives no ids.
        """
        if not isinstance(source, ExampleSource):
            return []
        return source.get_ids(np.flatnonzero(self.compute_leak_mask(source)))

    def compute_leak_mask(self, source: ExampleSource) -> np.ndarray:
        """Returns whether each example's labels were used in training, of shape [N].

        Args:
            source: The N examples.
        """
        if isinstance(source, VideoSource):
            return np.array(
                compute_overlap_mask(source.videos, self.source_intervals.tolist()), bool
            )
        return np.isin(source.digests, self.labeled)

    def check_leakage(self, data: Dataset, subject: str) -> int:
        """Returns the number of held-out videos that were used in training without their labels.

        Args:
            data: The dataset whose `eval` source is checked.
            subject: Names the trained model at the start of a message, such as "The run".

        Raises:
            InputError: If the labels of any held-out video were used in training.
        """
        if leaked_ids := self.find_leaked_ids(data.eval):
            raise InputError(
                f"{subject} trained on the labels of {len(leaked_ids):,} of the {len(data.eval):,} "
                f"held-out videos ({format_truncated_list(leaked_ids)}), so the metrics would be "
                "invalid. Use the split that it trained on, or exclude those videos with "
                f"{format_parameter('subset')}."
            )
        if unlabeled_count := len(_find_matching_ids(self.unlabeled, data.eval)):
            log.warning(
                "%s trained on %d of the held-out videos, without their labels.",
                subject,
                unlabeled_count,
            )
        return unlabeled_count


def _find_matching_ids(digests: np.ndarray, source: object) -> list[str]:
    if not isinstance(source, ExampleSource):
        return []
    return source.get_ids(np.flatnonzero(np.isin(source.digests, digests)))
