"""The first stage of a search, which compares one vector per window of a few seconds."""

from collections.abc import Iterator

import numpy as np

from data_pipelines.common.arithmetic import ceil_divide
from vidjax.models.visil import NORM_EPSILON, Regions
from vidjax.numerics.vectors import l2_normalize
from vidjax.visil.batched_similarity import iter_frame_similarities
from vidjax.visil.index.store import FRAMES_PER_WINDOW, IndexStore
from vidjax.visil.model import compute_frame_vectors

_MAX_CELLS_PER_CHUNK = 2**22
_TARGET_PROBE_COUNT = 32
_INT8_RANGE_STDS = 6


def compute_window_vectors(regions: Regions, stride: int) -> np.ndarray:
    """Averages the frames of each window, and returns int8 vectors of shape [windows, D].

    Args:
        regions: A video's `vectors` of shape [T, R, D] and `weights` of shape [T, R].
        stride: The number of frames between the starts of consecutive windows.
    """
    padding = (1, FRAMES_PER_WINDOW - 1), (0, 0)
    prefix_sums = np.cumsum(np.pad(compute_frame_vectors(regions), padding), 0)
    window_sums = prefix_sums[FRAMES_PER_WINDOW::stride] - prefix_sums[:-FRAMES_PER_WINDOW:stride]
    windows = l2_normalize(window_sums, NORM_EPSILON)
    return (windows * _get_stored_norm(windows.shape[1])).round().clip(-127, 127).astype(np.int8)


def iter_max_window_similarities(store: IndexStore, probes: np.ndarray) -> Iterator[np.ndarray]:
    """Computes each probe's maximum cosine similarity over each video's windows.

    Args:
        store: The index. Removed videos are included.
        probes: Window vectors: int8 of shape [P, D].

    Yields:
        Arrays of shape [P, videos], for consecutive chunks of video indices.
    """
    offsets = np.array(store.window_offsets)
    windows = store.get_array("windows")
    chunk_starts = np.arange(0, offsets[-1], max(_MAX_CELLS_PER_CHUNK // len(probes), 1))
    first_videos = np.unique(np.searchsorted(offsets, chunk_starts, "right") - 1)
    chunk_offsets = [
        offsets[start : end + 1]
        for start, end in zip(first_videos, [*first_videos[1:], len(offsets)], strict=True)
    ]
    targets = (_to_regions(windows[chunk[0] : chunk[-1]]) for chunk in chunk_offsets)
    matrices = iter_frame_similarities(_to_regions(probes), targets)
    for chunk, matrix in zip(chunk_offsets, matrices, strict=True):
        yield np.maximum.reduceat(matrix, chunk[:-1] - chunk[0], axis=1)


def compute_coarse_scores(store: IndexStore, query: Regions) -> np.ndarray:
    """Returns the Chamfer similarity of the query's windows to each video's, of shape [videos].

    Args:
        store: The index. Removed videos are included.
        query: `vectors` of shape [T, R, D] and `weights` of shape [T, R].
    """
    frame_count = len(query.weights)
    stride = min(ceil_divide(frame_count, _TARGET_PROBE_COUNT), FRAMES_PER_WINDOW)
    probe_count = max(frame_count - FRAMES_PER_WINDOW, 0) // stride + 1
    probes = compute_window_vectors(query, stride)[:probe_count]
    return np.concatenate([chunk.mean(0) for chunk in iter_max_window_similarities(store, probes)])


def _to_regions(windows: np.ndarray) -> Regions:
    weight = np.float32(1 / _get_stored_norm(windows.shape[1]))
    return Regions(windows[:, None], np.broadcast_to(weight, (len(windows), 1)))


def _get_stored_norm(feature_dim: int) -> float:
    """Returns the norm at which 127 is six standard deviations of a whitened component."""
    return 127 * max(feature_dim**0.5 / _INT8_RANGE_STDS, 1)
