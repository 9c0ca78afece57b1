"""Selects the few pairs of indexed videos that may be duplicates, by appearance or by motion."""

from collections.abc import Sequence

import numpy as np

from data_pipelines.common.logging import make_progress_bar
from vidjax.models.visil import NORM_EPSILON
from vidjax.numerics.vectors import l2_normalize
from vidjax.visil.deduplication.motion_signature import DCT_SIZE, SAMPLES_PER_SECOND, decode_motion
from vidjax.visil.deduplication.thresholds import THRESHOLDS
from vidjax.visil.index.shortlist import iter_max_window_similarities
from vidjax.visil.index.store import IndexStore

_PROBES_PER_VIDEO = 2
_MOTION_SEGMENT_COUNT = 12
_MAX_NEIGHBOR_COUNT = 12
_VIDEOS_PER_BATCH = 128


def find_candidate_pairs(store: IndexStore, video_indices: Sequence[int]) -> list[tuple[int, int]]:
    """Pairs each video with its nearest neighbors that are long enough to contain it.

    Args:
        store: The index.
        video_indices: The videos to consider, in increasing order. Blank ones are skipped.

    Returns:
        Sorted pairs of video indices, each with its lower index first.
    """
    nonblank_indices = np.array(
        [index for index in video_indices if store.get_rows("weights", index).any()], int
    )
    durations = np.array([store.items[index].duration_seconds for index in nonblank_indices])
    descriptors = np.array([_compute_motion_descriptor(store, index) for index in nonblank_indices])
    pairs = set()
    with make_progress_bar("Pairing", len(nonblank_indices), "video", delay=1) as bar:
        for start in range(0, len(nonblank_indices), _VIDEOS_PER_BATCH):
            batch_indices = nonblank_indices[start : start + _VIDEOS_PER_BATCH]
            batch_size = len(batch_indices)
            probes = np.concatenate([_select_probes(store, index) for index in batch_indices])
            chunks = list(iter_max_window_similarities(store, probes))
            probe_scores = np.hstack(chunks)[:, nonblank_indices]
            appearance_scores = probe_scores.reshape(batch_size, _PROBES_PER_VIDEO, -1).mean(1)
            motion_scores = descriptors[start : start + batch_size] @ descriptors.T
            for score_matrix, min_score in (
                (appearance_scores, THRESHOLDS.min_candidate_appearance),
                (motion_scores, THRESHOLDS.min_candidate_motion),
            ):
                for row, scores in enumerate(score_matrix, start):
                    scores[row] = 0
                    is_long_enough = durations > durations[row] - 1
                    (columns,) = np.nonzero((scores > min_score) & is_long_enough)
                    order = np.argsort(-scores[columns], kind="stable")
                    for column in columns[order[:_MAX_NEIGHBOR_COUNT]]:
                        first, second = nonblank_indices[sorted((row, column))].tolist()
                        pairs.add((first, second))
            bar.update(batch_size)
    return sorted(pairs)


def _select_probes(store: IndexStore, video_index: int) -> np.ndarray:
    """Returns a few evenly spaced windows: each one matches any video that contains this video."""
    windows = store.get_rows("windows", video_index)
    nonblank_indices = np.flatnonzero(windows.any(1))
    odd_numbers = np.arange(_PROBES_PER_VIDEO) * 2 + 1
    return windows[nonblank_indices[odd_numbers * len(nonblank_indices) // _PROBES_PER_VIDEO // 2]]


def _compute_motion_descriptor(store: IndexStore, video_index: int) -> np.ndarray:
    """Returns the differences between a video's segments, invariant to speed and to mirroring."""
    changes = decode_motion(store.get_rows("motion", video_index))
    changes = changes.reshape(-1, DCT_SIZE, DCT_SIZE)[:, :, ::2]
    sample_count = max(int(store.items[video_index].duration_seconds * SAMPLES_PER_SECOND), 1)
    trajectory = changes[:sample_count].reshape(-1, changes[0].size)[:, 1:].cumsum(0)
    segments = np.array_split(trajectory.repeat(_MOTION_SEGMENT_COUNT, 0), _MOTION_SEGMENT_COUNT)
    differences = np.diff([segment.mean(0) for segment in segments], axis=0).ravel()
    return l2_normalize(np.sign(differences) * np.sqrt(np.abs(differences)), NORM_EPSILON)
