"""Vector operations that accept both NumPy and JAX arrays."""

from typing import Any, cast

import numpy as np

from vidjax.numerics.types import AnyArray

_FLOAT32_BYTES = 4


def l2_normalize[ArrayType: AnyArray](x: ArrayType, epsilon: float, axis: int = -1) -> ArrayType:
    """Computes `x / max(norm(x), epsilon)` along an axis.

    A zero vector stays zero, and its gradient is finite. Half-precision input is accumulated in
    float32.

    Args:
        x: A floating-point array of shape [..., D], or with D at `axis`.
        epsilon: The lower bound on the norm. Shorter vectors come out shorter than 1.
        axis: The axis of the vectors.

    Returns:
        An array with the type, shape and dtype of `x`.
    """
    values: Any = x.astype(np.float32) if x.dtype.itemsize < _FLOAT32_BYTES else x
    xp = values.__array_namespace__()
    squared_norm = xp.square(values).sum(axis, keepdims=True)
    # Clipping after the square root would leave an infinite derivative at zero.
    normalized = values / xp.sqrt(xp.maximum(squared_norm, epsilon**2))
    return cast(ArrayType, normalized.astype(x.dtype, copy=False))
