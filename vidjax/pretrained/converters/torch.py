"""Converts Linen variables to and from PyTorch's parameter names and axis order.

Module names are not mapped, so the Linen modules must use their PyTorch names.
"""

import jax
import numpy as np

from data_pipelines.common.types import ArrayMapping, Arrays
from vidjax.numerics.types import PyTree

_TORCH_LEAF_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}


def to_torch(variables: PyTree) -> Arrays:
    """Converts Linen variables to a PyTorch state dict of NumPy arrays.

    Args:
        variables: Flax collections by name.
    """
    return {
        _get_torch_name(path): np.ascontiguousarray(np.transpose(x, _get_torch_axes(x.ndim)))
        for path, x in jax.tree.leaves_with_path(variables)
    }


def get_torch_shapes(variables: PyTree) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the arrays that `to_torch` would produce.

    Args:
        variables: Flax collections by name. The leaves may be `jax.ShapeDtypeStruct`.
    """
    return {
        _get_torch_name(path): tuple(x.shape[axis] for axis in _get_torch_axes(x.ndim))
        for path, x in jax.tree.leaves_with_path(variables)
    }


def from_torch(state_dict: ArrayMapping, template: PyTree) -> PyTree:
    """Converts a PyTorch state dict to Linen variables.

    Args:
        state_dict: NumPy arrays by PyTorch name. Those that `template` lacks are ignored.
        template: Flax collections with the target structure, shapes and dtypes.

    Raises:
        ValueError: If an array is missing or has the wrong shape.
    """
    for name, shape in get_torch_shapes(template).items():
        if name not in state_dict or state_dict[name].shape != shape:
            raise ValueError(f"it has no array '{name}' of shape {list(shape)}")

    def convert_array(path: jax.tree_util.KeyPath, target: jax.ShapeDtypeStruct) -> np.ndarray:
        axes = np.argsort(_get_torch_axes(target.ndim))
        return state_dict[_get_torch_name(path)].transpose(axes).astype(target.dtype)

    return jax.tree.map_with_path(convert_array, template)


def _get_torch_name(path: jax.tree_util.KeyPath) -> str:
    _collection, *modules, leaf = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
    return ".".join([*modules, _TORCH_LEAF_NAMES.get(leaf, leaf)])


def _get_torch_axes(ndim: int) -> tuple[int, ...]:
    """Returns the permutation from Flax's [..., I, O] to PyTorch's [O, I, ...]."""
    return (ndim - 1, ndim - 2, *range(ndim - 2)) if ndim > 1 else (0,)
