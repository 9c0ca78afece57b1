"""Connected components, each of which is identified by its smallest member index."""

from collections.abc import Hashable, Iterable

import numpy as np


def find_components(count: int, sources: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns the smallest index in each node's connected component, of shape [count].

    Args:
        count: The number of nodes.
        sources: One end of each edge, of shape [E].
        targets: The other end of each edge, of shape [E].
    """
    roots = np.arange(count)
    while (is_crossing := roots[sources] != roots[targets]).any():
        sources, targets = roots[sources[is_crossing]], roots[targets[is_crossing]]
        np.minimum.at(roots, np.maximum(sources, targets), np.minimum(sources, targets))
        while not np.array_equal(parents := roots[roots], roots):
            roots = parents
    return roots


def join_partitions(*partitions: np.ndarray) -> np.ndarray:
    """Returns the components, of shape [N], of the nodes that any partition puts together.

    Args:
        *partitions: Components, each of shape [N].
    """
    count = len(partitions[0])
    sources = np.tile(np.arange(count), len(partitions))
    return find_components(count, sources, np.concatenate(partitions))


def partition_by_key(keys: Iterable[Hashable]) -> np.ndarray:
    """Returns the components, of shape [N], of the nodes with equal keys.

    Args:
        keys: Each node's key. A node whose key is None is alone.
    """
    first_indices: dict[Hashable, int] = {}
    return np.array(
        [
            index if key is None else first_indices.setdefault(key, index)
            for index, key in enumerate(keys)
        ],
        int,
    )
