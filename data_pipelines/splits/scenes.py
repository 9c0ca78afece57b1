"""Links the videos whose scene signatures match.

The descriptors are small integers, whose dot products are exact in float32. So the links do not
depend on the machine's BLAS library.
"""

import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from data_pipelines.splits.components import find_components, join_partitions
from data_pipelines.splits.signatures import Signatures, decode_signatures, load_cached_scene_data
from data_pipelines.storage import cache

_SAME_VIEW_LAYOUT_SIMILARITY = 0.65
_SAME_VIEW_COLOR_SIMILARITY = 0.4
_LAYOUT_WEIGHT = 0.25
_SIMILAR_SCORES = (0.8, 0.74, 0.68, 0.64)
"""Thresholds on the weighted mean of the layout and color similarities, strictest first."""
_MAX_SIMILAR_GROUP_SIZE = 100
"""A larger component is probably a chain of unrelated videos, so a stricter threshold applies."""

_UNIT_LENGTH = 127
_NOISE_LEVEL = 1
_MIN_EDGE_COUNT = 32
"""A layout with fewer edges is flat, and matches nothing."""
_MIN_DISTINCTIVE_COLOR_COUNT = 12
"""Fewer effective histogram bins, as in grayscale video, reduce the weight of the colors."""

_MAX_PAIR_COUNT = 2**24
"""Every pair is compared if there are at most this many."""
_MIN_BLOCK_SIZE = 768
_TREE_COUNT = 4
_MIN_CACHED_VIDEO_COUNT = 2000
_DESCRIPTOR_BATCH_SIZE = 4096


class SceneGroups(NamedTuple):
    """Components of N videos, each of shape [N].

    Attributes:
        same_view: Links videos with the same background, or of which one continues the other.
        similar: Also links videos with similar colors, such as other shots of one location.
    """

    same_view: np.ndarray
    similar: np.ndarray


class _Descriptors(NamedTuple):
    """int8 vectors of length `_UNIT_LENGTH` or zero, and the color weights of shape [N]."""

    colors: np.ndarray
    median_layouts: np.ndarray
    first_layouts: np.ndarray
    last_layouts: np.ndarray
    color_weights: np.ndarray


def find_scene_groups(signatures: Sequence[str]) -> SceneGroups:
    """Groups videos by appearance, in O(N log N) time and O(N) memory. Large results are cached.

    Args:
        signatures: The signatures of N videos, in the order of their ids. An empty one matches
            nothing.
    """
    components = np.tile(np.arange(len(signatures)), (len(SceneGroups._fields), 1))
    indices = np.flatnonzero([bool(signature) for signature in signatures])
    if not len(indices):
        return SceneGroups(*components)

    def link_videos() -> bytes:
        decoded = decode_signatures(filter(None, signatures))
        return np.array(_link_signatures(decoded), "<i8").tobytes()

    if len(indices) < _MIN_CACHED_VIDEO_COUNT:
        content = link_videos()
    else:
        key = cache.compute_fingerprint([zlib.crc32(text.encode()) for text in signatures])
        content = load_cached_scene_data(key, link_videos)
    components[:, indices] = indices[np.frombuffer(content, "<i8").reshape(-1, len(indices))]
    return SceneGroups(*components)


def _link_signatures(signatures: Signatures) -> SceneGroups:
    count = len(signatures.layouts)
    batches = [
        _compute_descriptors(*(x[start : start + _DESCRIPTOR_BATCH_SIZE] for x in signatures))
        for start in range(0, count, _DESCRIPTOR_BATCH_SIZE)
    ]
    descriptors = _Descriptors(*map(np.concatenate, zip(*batches, strict=True)))
    del batches
    levels = np.tile(np.arange(count), (1 + len(_SIMILAR_SCORES), 1))
    for blocks in _iter_block_partitions(descriptors):
        block_levels = np.empty_like(levels)
        for indices in blocks:
            block = _Descriptors(*(array[indices] for array in descriptors))
            block_levels[:, indices] = indices[_link_block(block)]
        levels = np.stack(list(map(join_partitions, levels, block_levels)))
    similar = levels[0]
    for components in levels[1:]:
        is_small = np.bincount(components)[components] <= _MAX_SIMILAR_GROUP_SIZE
        similar = np.where(is_small, components, similar)
    return SceneGroups(levels[0], similar)


def _compute_descriptors(layouts: np.ndarray, histograms: np.ndarray) -> _Descriptors:
    """Describes layouts of shape [N, 3, H, W] by their edges, which lighting does not move."""
    gradients = np.concatenate(
        [
            np.diff(layouts.astype(np.int16), axis=axis).reshape(len(layouts), 3, -1)
            for axis in (2, 3)
        ],
        axis=2,
    )
    magnitudes = np.abs(gradients) * (np.abs(gradients) > _NOISE_LEVEL)
    magnitudes *= np.count_nonzero(magnitudes, axis=2, keepdims=True) >= _MIN_EDGE_COUNT
    # The square root keeps a few strong edges, such as a horizon, from deciding the match.
    edges = np.sign(gradients) * np.sqrt(magnitudes / magnitudes.sum(2, keepdims=True).clip(1))
    median_layouts, first_layouts, last_layouts = np.moveaxis(_quantize(edges), 1, 0)
    color_counts = np.square(histograms.sum(1) / 255)
    color_weights = np.sqrt(np.minimum(color_counts / _MIN_DISTINCTIVE_COLOR_COUNT, 1))
    return _Descriptors(
        _quantize(histograms / 255),
        median_layouts,
        first_layouts,
        last_layouts,
        color_weights.astype(np.float32),
    )


def _quantize(unit_vectors: np.ndarray) -> np.ndarray:
    return np.rint(_UNIT_LENGTH * unit_vectors).astype(np.int8)


def _compute_similarity(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return left.astype(np.float32) @ right.astype(np.float32).T / _UNIT_LENGTH**2


def _link_block(block: _Descriptors) -> np.ndarray:
    """Returns the components of K videos at each threshold, of shape [levels, K]."""
    color = _compute_similarity(block.colors, block.colors)
    layout = _compute_similarity(block.median_layouts, block.median_layouts)
    continuity = _compute_similarity(block.last_layouts, block.first_layouts)
    is_same_view = (np.maximum(layout, continuity) >= _SAME_VIEW_LAYOUT_SIMILARITY) & (
        color >= _SAME_VIEW_COLOR_SIMILARITY
    )
    color *= np.outer((1 - _LAYOUT_WEIGHT) * block.color_weights, block.color_weights)
    scores = color + _LAYOUT_WEIGHT * layout
    levels = [np.arange(len(scores))]
    for is_linked in is_same_view, *(scores >= threshold for threshold in _SIMILAR_SCORES):
        # Starting from each video's first link leaves few edges, even if all videos match.
        sources = np.flatnonzero(is_linked.any(1))
        first_links = find_components(len(scores), sources, is_linked.argmax(1)[sources])
        roots = join_partitions(levels[-1], first_links)
        remaining_edges = np.nonzero(is_linked & (roots[:, None] != roots))
        levels.append(join_partitions(roots, find_components(len(scores), *remaining_edges)))
    return np.stack(levels[1:])


def _iter_block_partitions(descriptors: _Descriptors) -> Iterator[list[np.ndarray]]:
    """Yields partitions of the video indices into blocks, within which all pairs are compared.

    The first has blocks of consecutive videos. The others are leaves of random projection trees.
    """
    count = len(descriptors.colors)
    block_size = max(_MAX_PAIR_COUNT // count, _MIN_BLOCK_SIZE)
    yield np.split(np.arange(count), range(block_size, count, block_size))
    if count <= block_size:
        return
    vectors = np.concatenate([descriptors.colors, descriptors.median_layouts // 2], axis=1)
    for tree_index in range(_TREE_COUNT):
        rng = np.random.default_rng(tree_index)
        blocks = [np.arange(count)]
        while len(blocks[0]) > block_size:
            halves = (_bisect_block(vectors, indices, rng) for indices in blocks)
            blocks = list(itertools.chain.from_iterable(halves))
        yield blocks


def _bisect_block(
    vectors: np.ndarray, indices: np.ndarray, rng: np.random.Generator
) -> list[np.ndarray]:
    """Splits `indices` at the median of their projections on the line through two of them."""
    start, end = vectors[rng.choice(indices, 2, replace=False)].astype(np.int32)
    projections = np.einsum("nd,d->n", vectors[indices], end - start)
    return np.array_split(indices[np.argsort(projections, kind="stable")], 2)
