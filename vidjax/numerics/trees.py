"""Hashes, partitions and flattens pytrees of arrays."""

import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vidjax.numerics.types import PyTree

_DIGEST_HEX_LENGTH = 16


def compute_tree_digest(tree: PyTree) -> str:
    """Returns a truncated SHA-256 hex digest of the leaves' bytes.

    Args:
        tree: A pytree of arrays. Its keys and shapes are not hashed.
    """
    digest = hashlib.sha256()
    for array in jax.tree.leaves(tree):
        digest.update(np.asarray(array).tobytes())
    return digest.hexdigest()[:_DIGEST_HEX_LENGTH]


def partition_tree(tree: PyTree, mask: PyTree) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """Selects subtrees by a mask.

    Args:
        tree: A pytree.
        mask: Booleans, structured as a prefix of `tree`.

    Returns:
        A copy of `tree` with None in place of the unselected subtrees, and a function that fills
        those back into a tree of that structure.
    """

    def merge_unselected(selected: PyTree) -> PyTree:
        return jax.tree.map(
            lambda is_selected, new, old: new if is_selected else old, mask, selected, tree
        )

    selected = jax.tree.map(
        lambda is_selected, subtree: subtree if is_selected else None, mask, tree
    )
    return selected, merge_unselected


def flatten_by_path(tree: PyTree) -> dict[str, Any]:
    """Returns the leaves by dotted path, so that stored arrays depend on no library's classes.

    Args:
        tree: A pytree.
    """
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }
