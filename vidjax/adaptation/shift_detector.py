"""Detects distribution shifts by clustering the videos' signatures online.

A signature describes the activations of a network's first layers. Signatures are whitened so that
those of clean videos are isotropic, with a typical norm of 1.
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

_CLUSTER_COUNT = 16
"""Cluster 0 collects the videos that appear clean individually, to detect a subtle shift."""
_CENTROID_WINDOW_VIDEO_COUNT = 60
_FRACTION_WINDOW_VIDEO_COUNT = 5
_MIN_CENTROID_NORM = 0.45
_MIN_SUBTLE_CLUSTER_SIZE = 8
_MIN_CLUSTER_SIZE = 3
_OUTLIER_RADIUS_FACTOR = 1.5
"""A signature beyond this multiple of the clean radius counts as shifted without more evidence."""
_MIN_MEMBER_COSINE = 0.5
_MIN_DUPLICATE_CLUSTER_COSINE = 0.65
_MIN_DOMINANT_FRACTION = 0.5


class ClusterAssignment(NamedTuple):
    """The shift that a video belongs to.

    Attributes:
        cluster_index: The index of the shift's cluster.
        is_new: Whether this is the first assignment since the cluster was created or reused.
    """

    cluster_index: int
    is_new: bool


class ShiftDetector(NamedTuple):
    """The state of N clusters of signatures. `assign_cluster` updates the arrays in place.

    Attributes:
        centroids: The moving average of each cluster's signatures, of shape [N, D].
        recent_fractions: Each cluster's fraction of the most recent videos, of shape [N].
        counts: The number of videos in each cluster, of shape [N].
        ages: The number of videos since each cluster was last updated, of shape [N].
        assignment_counts: How often `assign_cluster` returned each cluster, of shape [N].
    """

    centroids: np.ndarray
    recent_fractions: np.ndarray
    counts: np.ndarray
    ages: np.ndarray
    assignment_counts: np.ndarray

    @classmethod
    def create_empty(cls, signature_dim: int) -> "ShiftDetector":
        """Returns a detector with empty clusters.

        Args:
            signature_dim: The length D of a signature.
        """
        return cls(
            centroids=np.zeros((_CLUSTER_COUNT, signature_dim)),
            recent_fractions=np.zeros(_CLUSTER_COUNT),
            counts=np.zeros(_CLUSTER_COUNT, int),
            ages=np.zeros(_CLUSTER_COUNT, int),
            assignment_counts=np.zeros(_CLUSTER_COUNT, int),
        )

    def to_arrays(self) -> OrderedDict[str, np.ndarray]:
        """Returns the arrays by stored key. JAX would sort the keys of a plain dictionary."""
        return OrderedDict(
            {
                "centres": self.centroids,
                "shares": self.recent_fractions,
                "counts": self.counts,
                "ages": self.ages,
                "used": self.assignment_counts,
            }
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "ShiftDetector":
        """Restores a detector.

        Args:
            arrays: The result of `to_arrays`.
        """
        return cls(
            centroids=arrays["centres"],
            recent_fractions=arrays["shares"],
            counts=arrays["counts"],
            ages=arrays["ages"],
            assignment_counts=arrays["used"],
        )

    def assign_cluster(
        self, signature: np.ndarray, clean_radius: float
    ) -> ClusterAssignment | None:
        """Adds a video to a cluster.

        Args:
            signature: The video's whitened signature, of shape [D].
            clean_radius: The norm that few clean signatures exceed.

        Returns:
            The video's shift, or None if the source model should classify the video.
        """
        signature_norm = np.linalg.norm(signature)
        index = self._find_cluster(signature, clean_radius)
        is_match = index is not None
        if index is None:
            if signature_norm > clean_radius:
                # Evict the cluster that is oldest relative to its size.
                index = 1 + int((self.ages[1:] / self.counts[1:].clip(1e-9)).argmax())
                self.counts[index] = 0
                self.assignment_counts[index] = 0
                self.recent_fractions[index] = 0
            else:
                index = 0
        self.ages[:] += 1
        self.ages[index] = 0
        self.counts[index] += 1
        window_size = min(self.counts[index], _CENTROID_WINDOW_VIDEO_COUNT)
        self.centroids[index] += (signature - self.centroids[index]) / window_size
        match_mask = (np.arange(_CLUSTER_COUNT) == index) * is_match
        self.recent_fractions[:] += (
            match_mask - self.recent_fractions
        ) / _FRACTION_WINDOW_VIDEO_COUNT
        is_inlier = signature_norm <= _OUTLIER_RADIUS_FACTOR * clean_radius
        if is_inlier and not (is_match and self._compute_significance_mask()[index]):
            return None
        self.assignment_counts[index] += 1
        return ClusterAssignment(index, is_new=self.assignment_counts[index] == 1)

    def _find_cluster(self, signature: np.ndarray, clean_radius: float) -> int | None:
        """Returns the index of the existing cluster that matches `signature`, if any."""
        centroid_norms = np.linalg.norm(self.centroids, axis=1)
        signature_norm = np.linalg.norm(signature)
        distances = np.linalg.norm(self.centroids - signature, axis=1)
        cosines = self.centroids @ signature / (centroid_norms * signature_norm + 1e-12)
        is_significant = self._compute_significance_mask()

        # While one shift dominates the stream, a similar direction is sufficient for a match.
        dominant_index = self.recent_fractions.argmax()
        dominant_norm = centroid_norms[dominant_index]
        min_cosine = _MIN_MEMBER_COSINE * dominant_norm / np.hypot(dominant_norm, 1)
        if (
            self.recent_fractions[dominant_index] > _MIN_DOMINANT_FRACTION
            and is_significant[dominant_index]
            and cosines[dominant_index] > min_cosine
        ):
            return int(dominant_index)

        is_aligned_outlier = (signature_norm > clean_radius) & (cosines > _MIN_MEMBER_COSINE)
        is_match = (distances < signature_norm) & (is_significant | is_aligned_outlier)
        # Subtract each centroid's sampling variance, which inflates a small cluster's distance.
        nearest_index = np.where(is_match, distances**2 - 1 / self.counts.clip(1), np.inf).argmin()
        # One shift may have created two clusters. The larger one then receives all its videos.
        is_duplicate = (
            self.centroids @ self.centroids[nearest_index]
            >= _MIN_DUPLICATE_CLUSTER_COSINE * centroid_norms * centroid_norms[nearest_index]
        )
        return int((self.counts * (is_match & is_duplicate)).argmax()) if is_match.any() else None

    def _compute_significance_mask(self) -> np.ndarray:
        """Returns whether each centroid's norm exceeds what sampling noise would explain."""
        sampling_variances = 1 / self.counts.clip(1, 2 * _CENTROID_WINDOW_VIDEO_COUNT)
        min_sizes = np.r_[_MIN_SUBTLE_CLUSTER_SIZE, np.full(_CLUSTER_COUNT - 1, _MIN_CLUSTER_SIZE)]
        squared_norms = np.square(self.centroids).sum(1) - sampling_variances
        return (squared_norms > _MIN_CENTROID_NORM**2) & (self.counts >= min_sizes)
