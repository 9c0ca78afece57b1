"""ViSiL (Kordopatis-Zilos et al., ICCV 2019): video similarity from regional frame features.

In shapes, T is the number of frames, R the regions per frame and D the feature dimension. Tq and Tt
are the frame counts of a query and a target.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from vidjax.models.layers.conv import conv3d
from vidjax.models.layers.pooling import max_pool
from vidjax.numerics.types import AnyArray, Params
from vidjax.numerics.vectors import l2_normalize

BACKBONE_NAME = "visil"
NORM_EPSILON = 1e-12
"""The `epsilon` of `l2_normalize` for region and frame vectors."""
WHITENING_EPSILON = 1e-7
"""Added to the variances in whitening."""
COMPARATOR_STRIDE = 4
"""The number of frames per row or column of the comparator's output."""
RECEPTIVE_FIELD_RADIUS = 8
"""The distance, in frames, beyond which inputs do not affect a cell of the comparator's output."""

# (feature map side, grid) -> the (window, stride) that the official weights were trained with.
_OFFICIAL_WINDOWS = {(14, 3): (6, 3), (7, 3): (3, 2)}


class Regions(NamedTuple):
    """A video's region vectors, in NumPy or JAX arrays. They represent `vectors * weights`.

    Attributes:
        vectors: An array of shape [T, R, D].
        weights: An array of shape [T, R].
    """

    vectors: Any
    weights: Any


def pool_region_vectors(stages: Mapping[str, Array], grid_size: int = 3) -> Array:
    """Computes L-iMAC features: max-pools a grid of overlapping windows in each ResNet stage.

    Args:
        stages: The feature maps "stage1" to "stage4", each of shape [..., H, W, C].
        grid_size: The number of windows per side.

    Returns:
        Unit vectors of shape [..., grid_size ** 2, D], where D is the stages' total channel count.
    """

    def pool_stage(x: Array) -> Array:
        side = x.shape[-2]
        stride = side // (grid_size + 1)
        window, stride = _OFFICIAL_WINDOWS.get(
            (side, grid_size), (side - (grid_size - 1) * stride, stride)
        )
        spans = [slice(index * stride, index * stride + window) for index in range(grid_size)]
        bands = [x[..., rows, :, :].max(-3) for rows in spans]
        cells = [band[..., columns, :].max(-2) for band in bands for columns in spans]
        return l2_normalize(jnp.stack(cells, -2).astype(jnp.float32), NORM_EPSILON)

    pooled_stages = [pool_stage(stages[f"stage{index}"]) for index in (1, 2, 3, 4)]
    return l2_normalize(jnp.concatenate(pooled_stages, -1), NORM_EPSILON)


def compute_attention_weights(vectors: AnyArray, context: AnyArray) -> AnyArray:
    """Returns weights in [0, 1], of shape [...].

    Args:
        vectors: Unit vectors of shape [..., D].
        context: The learned unit vector, of shape [D].
    """
    return vectors @ context / 2 + 0.5


def compute_frame_similarity(query: Regions, target: Regions, symmetric: bool = False) -> Array:
    """Computes the Chamfer similarity of every pair of frames.

    For each query region, takes the maximum weighted dot product over the target frame's regions,
    then averages over the query regions.

    Args:
        query: `vectors` of shape [Tq, R, D] and `weights` of shape [Tq, R].
        target: `vectors` of shape [Tt, R, D] and `weights` of shape [Tt, R].
        symmetric: If True, averages the query-to-target and target-to-query similarities.

    Returns:
        A float32 array of shape [Tq, Tt].
    """
    query_frame_count, region_count, feature_dim = query.vectors.shape
    # With the query's frames on the last axis, both reductions run over contiguous rows.
    query_columns = query.vectors.transpose(2, 1, 0).reshape(feature_dim, -1)
    target_rows = target.vectors.reshape(-1, feature_dim)
    dot_products = jnp.matmul(target_rows, query_columns, preferred_element_type="float32")
    dot_products = dot_products.reshape(-1, region_count, region_count, query_frame_count)
    query_weights = query.weights.T

    def reduce_regions(max_axis: int) -> Array:
        weighted = dot_products * target.weights[:, :, None, None] * query_weights
        return functools.reduce(jnp.maximum, jnp.unstack(weighted, axis=max_axis)).mean(1)

    return ((reduce_regions(1) + reduce_regions(2)) / 2 if symmetric else reduce_regions(1)).T


def chamfer_similarity(
    matrix: AnyArray, symmetric: bool = False, valid_shape: tuple[Array, Array] | None = None
) -> Any:
    """Returns the mean of the row maxima, as a scalar.

    Args:
        matrix: Similarities of shape [Tq, Tt].
        symmetric: If True, averages the results for `matrix` and its transpose.
        valid_shape: The numbers of rows and columns that are not padding. None means all.
    """
    if symmetric:
        forward = chamfer_similarity(matrix, valid_shape=valid_shape)
        backward = chamfer_similarity(matrix.T, valid_shape=valid_shape and valid_shape[::-1])
        return (forward + backward) / 2
    if valid_shape is None:
        return matrix.max(1).mean()
    row_mask, column_mask = (
        jnp.arange(size) < length for size, length in zip(matrix.shape, valid_shape, strict=True)
    )
    return jnp.where(column_mask, matrix, -jnp.inf).max(1).mean(where=row_mask)


def make_tiled_frame_indices(frame_count: int) -> np.ndarray:
    """Returns frame indices that double a short video until it spans `COMPARATOR_STRIDE` frames.

    Args:
        frame_count: The video's length. A long enough video gets `range(frame_count)`.
    """
    length = frame_count
    while length < COMPARATOR_STRIDE:
        length *= 2
    return np.arange(length) % frame_count


class _EdgePaddedConv(nn.Module):
    """A convolution that repeats the last valid row and column, so that padding has no effect."""

    features: int
    kernel_size: int = 3

    @nn.compact
    def __call__(self, x: Array, valid_shapes: Array) -> Array:
        kernel_shape = self.kernel_size, self.kernel_size, x.shape[-1], self.features
        kernel = self.param("kernel", nn.initializers.xavier_uniform(), kernel_shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        if self.kernel_size == 1:
            return x @ kernel[0, 0] + bias
        rows, columns = (
            jnp.minimum(jnp.arange(-1, size + 1).clip(0), lengths[:, None] - 1)
            for size, lengths in zip(x.shape[1:3], valid_shapes.T, strict=True)
        )
        # Indexing the batch axis instead of using vmap would all-gather `x` from every device.
        x = jax.vmap(lambda image, rows, columns: image[rows[:, None], columns])(x, rows, columns)
        return conv3d(x[:, None], kernel[None], (1, 1, 1), use_padding=False)[:, 0] + bias


class Comparator(nn.Module):
    """The CNN that refines frame similarity matrices by their temporal patterns."""

    @nn.compact
    def __call__(self, matrices: Array, valid_shapes: Array) -> Array:
        """Returns unclipped similarities of shape [B, Tq // 4, Tt // 4].

        Args:
            matrices: Padded frame similarities of shape [B, Tq, Tt].
            valid_shapes: Each matrix's unpadded row and column counts, both at least 4, of shape
                [B, 2].
        """
        x = matrices[..., None]
        for name, features in ("conv1", 32), ("conv2", 64):
            x = _EdgePaddedConv(features, name=name)(x, valid_shapes)
            x = x[:, None, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2]
            x = nn.relu(max_pool(x, (1, 2, 2), (1, 2, 2))[:, 0])
            valid_shapes = valid_shapes // 2
        x = nn.relu(_EdgePaddedConv(128, name="conv3")(x, valid_shapes))
        return _EdgePaddedConv(1, kernel_size=1, name="fconv")(x, valid_shapes)[..., 0]


def init_comparator(key: Array) -> Params:
    """Returns randomly initialized parameters of a `Comparator`.

    Args:
        key: A PRNG key.
    """
    return Comparator().init(key, jnp.zeros((1, 8, 8)), jnp.full((1, 2), 8))["params"]


def get_comparator_shapes() -> Params:
    """Returns the parameter tree of a `Comparator`, with `jax.ShapeDtypeStruct` leaves."""
    return jax.eval_shape(init_comparator, jax.random.key(0))
