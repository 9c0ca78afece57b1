"""The sections that visualize embeddings: nearest neighbors and a t-SNE map."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from vidjax.numerics.vectors import l2_normalize
from vidjax.reporting.images import PALETTE
from vidjax.reporting.sections.sample_predictions import SamplePredictions, SampleVideo

_QUERY_COUNT = 5
_NEIGHBOR_COUNT = 4
_MIN_MAP_VIDEO_COUNT = 5
_MIN_THUMBNAIL_DISTANCE = 0.125
"""The minimum distance between thumbnails, as a fraction of the map's side."""
_TSNE_ITERATION_COUNT = 300
_TSNE_EXAGGERATION_ITERATION_COUNT = 100
_TSNE_MAX_PERPLEXITY = 30


def make_neighbors_section(sample: SamplePredictions) -> dict[str, Any] | None:
    """Finds the nearest training videos of a few held-out videos, as `recall_at_1` does.

    Args:
        sample: The embeddings of a sample of videos. The queries have distinct classes.

    Returns:
        The variables of run_neighbors.html, or None if no query has a neighbor.
    """
    gallery = [
        video for video in sample.examples if sample.is_copy_detection or not video.is_held_out
    ]
    gallery_labels = {label for video in gallery for label in video.labels}
    candidates = sample.held_out_examples or gallery
    # A query whose class is absent from the gallery can have no correct neighbor.
    candidates = [
        video for video in candidates if gallery_labels.intersection(video.labels[:1])
    ] or candidates
    shuffled_candidates = [
        candidates[i] for i in np.random.default_rng(0).permutation(len(candidates))
    ]
    query_by_class = {video.labels[:1] or video.id: video for video in shuffled_candidates}
    rows = []
    for query in list(query_by_class.values())[:_QUERY_COUNT]:
        if targets := [video for video in gallery if video is not query]:
            cosines = _normalize_embeddings(targets) @ _normalize_embeddings([query])[0]
            nearest_indices = np.argsort(-cosines, kind="stable")[:_NEIGHBOR_COUNT]
            rows.append((query, [(targets[i], float(cosines[i])) for i in nearest_indices]))
    if not rows:
        return None
    return {
        "rows": rows,
        "gallery_size": len(gallery),
        "is_copy_detection": sample.is_copy_detection,
    }


def make_embedding_map_section(sample: SamplePredictions) -> dict[str, Any] | None:
    """Positions each video in the unit square, and selects thumbnails that do not overlap.

    Args:
        sample: The embeddings of a sample of videos.

    Returns:
        The variables of run_map.html, or None if the sample is too small.
    """
    videos = sample.examples
    if len(videos) < _MIN_MAP_VIDEO_COUNT:
        return None
    positions = compute_tsne(_normalize_embeddings(videos))
    positions = (positions - positions.min(0)) / np.ptp(positions, axis=0).clip(1e-9)
    label_counts = Counter(label for video in videos for label in video.labels)
    color_indices = {
        label: index for index, (label, _) in enumerate(label_counts.most_common(len(PALETTE)))
    }
    thumbnail_indices: list[int] = []
    points = []
    for index, (video, position) in enumerate(zip(videos, positions, strict=True)):
        distances = np.abs(positions[thumbnail_indices] - position).max(1)
        if (distances > _MIN_THUMBNAIL_DISTANCE).all() and video.source_and_index:
            thumbnail_indices.append(index)
        # A video's least frequent class is the most informative.
        color_index = max(
            (color_indices[label] for label in video.labels if label in color_indices), default=None
        )
        points.append((video, *position.tolist(), color_index))
    return {
        "points": points,
        "thumbnail_points": [points[index] for index in thumbnail_indices],
        "is_copy_detection": sample.is_copy_detection,
        "color_indices": color_indices,
        "other_class_count": len(label_counts) - len(color_indices),
    }


def compute_tsne(vectors: np.ndarray) -> np.ndarray:
    """Computes exact t-SNE (van der Maaten and Hinton, 2008). Returns positions of shape [N, 2].

    Args:
        vectors: An array of shape [N, D]. The cost is quadratic, which suits a few hundred rows.
    """
    point_count = len(vectors)
    perplexity = min(_TSNE_MAX_PERPLEXITY, (point_count - 1) / 3)
    affinities = _compute_affinities(_compute_squared_distances(vectors.astype(float)), perplexity)
    affinities = ((affinities + affinities.T) / (2 * point_count)).astype(np.float32)
    positions = np.random.default_rng(0).normal(0, 1e-2, (point_count, 2)).astype(np.float32)
    velocity = np.zeros_like(positions)
    for iteration in range(_TSNE_ITERATION_COUNT):
        is_early = iteration < _TSNE_EXAGGERATION_ITERATION_COUNT
        exaggeration = 4 if is_early else 1
        momentum = 0.5 if is_early else 0.8
        kernel = 1 / (1 + _compute_squared_distances(positions))
        np.fill_diagonal(kernel, 0)
        forces = (exaggeration * affinities - kernel / kernel.sum()) * kernel
        gradient = forces.sum(1, keepdims=True) * positions - forces @ positions
        velocity = momentum * velocity - point_count / exaggeration * gradient
        positions += velocity
    return positions


def _compute_affinities(squared_distances: np.ndarray, perplexity: float) -> np.ndarray:
    """Returns Gaussian affinities [N, N]. Bisection sets each row's precision for `perplexity`."""
    distances = squared_distances + np.diag(np.full(len(squared_distances), 1e9))
    distances -= distances.min(1, keepdims=True)
    log_precisions = np.zeros((len(distances), 1))
    for step_size in 16 / 2 ** np.arange(20):
        affinities = np.exp(-np.minimum(distances * np.exp(log_precisions), 50))
        affinities /= affinities.sum(1, keepdims=True)
        entropies = -(affinities * np.log(affinities)).sum(1, keepdims=True)
        log_precisions += np.where(entropies > np.log(perplexity), step_size, -step_size)
    return affinities


def _compute_squared_distances(vectors: np.ndarray) -> np.ndarray:
    squared_norms = np.square(vectors).sum(1)
    return (squared_norms[:, None] + squared_norms - 2 * vectors @ vectors.T).clip(0)


def _normalize_embeddings(videos: Sequence[SampleVideo]) -> np.ndarray:
    return l2_normalize(np.array([video.embedding for video in videos], np.float32), epsilon=1e-12)
