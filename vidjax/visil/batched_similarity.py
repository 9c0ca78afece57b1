"""Scores one query against many videos, with few compiled shapes and bounded memory.

Each block of target frames, and each batch of matrices, is sharded over the local devices.
"""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from data_pipelines.common.arithmetic import ceil_divide
from vidjax.distributed import devices
from vidjax.models import visil
from vidjax.models.visil import COMPARATOR_STRIDE, RECEPTIVE_FIELD_RADIUS, Regions
from vidjax.numerics.types import Params
from vidjax.runtime import backend

_MAX_QUERY_TILE_FRAMES = 128
_COMPARATOR_TILE_FRAMES = 256 - 2 * RECEPTIVE_FIELD_RADIUS
_MAX_BUFFERED_CELLS = 2**23
_OVERHEAD_CELLS_PER_MATRIX = 1024
# The backend's `similarity_tile_multiplier` scales the limits below.
_DOT_PRODUCTS_PER_BLOCK = 2**21
_MIN_BLOCK_FRAMES = 128
_MAX_BLOCK_FRAMES = 4096
_CELLS_PER_COMPARATOR_BATCH = 2**16
_MAX_COMPARATOR_BATCH_SIZE = 32


def compute_scores(
    query: Regions, targets: Iterable[Regions], comparator: Params = None, symmetric: bool = False
) -> np.ndarray:
    """Returns the query's score with each of N targets, as float32 of shape [N].

    Args:
        query: Regions with `vectors` of shape [Tq, R, D].
        targets: Regions with `vectors` of shape [Tt, R, D], where Tt may vary.
        comparator: The comparator's parameters for ViSiL_v, or None for ViSiL_f.
        symmetric: If True, uses the symmetric Chamfer similarity.
    """
    matrices = iter_frame_similarities(query, targets, symmetric)
    if comparator is not None:
        matrices = apply_comparator(comparator, matrices)
    scores = [visil.chamfer_similarity(matrix, symmetric) for matrix in matrices]
    return np.array(scores, np.float32)


def iter_frame_similarities(
    query: Regions, targets: Iterable[Regions], symmetric: bool = False
) -> Iterator[np.ndarray]:
    """Yields a frame similarity matrix of shape [Tq, Tt] for each target.

    The targets' frames are concatenated without padding, and processed in blocks of a fixed size.

    Args:
        query: Regions with `vectors` of shape [Tq, R, D].
        targets: Regions with `vectors` of shape [Tt, R, D], where Tt may vary.
        symmetric: If True, uses the symmetric Chamfer similarity.
    """
    frame_count, region_count = query.weights.shape
    tile_count = ceil_divide(frame_count, _MAX_QUERY_TILE_FRAMES)
    tile_size = _round_up(ceil_divide(frame_count, tile_count), 8)
    query_tiles = [
        jax.device_put(
            Regions(*(_pad_frames(x[start : start + tile_size], tile_size) for x in query)),
            devices.get_replicated_sharding(),
        )
        for start in range(0, frame_count, tile_size)
    ]

    def process_block(block: Regions) -> list[jax.Array]:
        block = jax.device_put(block, devices.get_batch_sharding())
        return [_compute_block_similarity(tile, block, symmetric) for tile in query_tiles]

    pending_lengths: collections.deque[int] = collections.deque()
    blocks = _iter_blocks(targets, _get_block_size(tile_size, region_count), pending_lengths)
    chunks: list[np.ndarray] = []
    column_count = 0
    for tile_matrices in devices.iter_host_results(map(process_block, blocks)):
        chunks.append(np.concatenate(tile_matrices)[:frame_count])
        column_count += chunks[-1].shape[1]
        while pending_lengths and pending_lengths[0] <= column_count:
            buffered_columns = np.concatenate(chunks, 1) if len(chunks) > 1 else chunks[0]
            length = pending_lengths.popleft()
            chunks = [buffered_columns[:, length:]]
            column_count -= length
            yield buffered_columns[:, :length]


def _get_block_size(query_tile_size: int, region_count: int) -> int:
    """Returns the target frames per block: a power of two, rounded up to the device count."""
    frame_count = _DOT_PRODUCTS_PER_BLOCK // (query_tile_size * region_count**2)
    frame_count = min(max(frame_count, _MIN_BLOCK_FRAMES), _MAX_BLOCK_FRAMES)
    frame_count *= backend.get_backend().similarity_tile_multiplier
    return _round_up(1 << (frame_count.bit_length() - 1), jax.local_device_count())


def _iter_blocks(
    targets: Iterable[Regions], block_size: int, lengths: collections.deque[int]
) -> Iterator[Regions]:
    """Packs the targets' frames into blocks, and appends each target's length to `lengths`."""
    block = None
    block_offset = 0
    for target in targets:
        length = len(target.weights)
        lengths.append(length)
        target_offset = 0
        while target_offset < length:
            if block is None:
                block = Regions(*(np.empty((block_size, *x.shape[1:]), x.dtype) for x in target))
            count = min(block_size - block_offset, length - target_offset)
            for block_array, target_array in zip(block, target, strict=True):
                frames = target_array[target_offset : target_offset + count]
                block_array[block_offset : block_offset + count] = frames
            target_offset += count
            block_offset += count
            if block_offset == block_size:
                yield block
                block = None
                block_offset = 0
    if block is not None:
        for block_array in block:
            block_array[block_offset:] = 0
        yield block


@functools.partial(jax.jit, static_argnums=2)
def _compute_block_similarity(query: Regions, block: Regions, symmetric: bool) -> jax.Array:
    # bfloat16 represents int8 values exactly, and their float32 products are exact too.
    dtype = backend.get_frozen_network_dtype() if block.vectors.dtype == jnp.int8 else jnp.float32
    query, block = (
        Regions(vectors.astype(dtype), weights.astype("float32"))
        for vectors, weights in (query, block)
    )
    with jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"):
        return visil.compute_frame_similarity(query, block, symmetric)


class _Tile(NamedTuple):
    """A rectangle of a frame similarity matrix.

    Attributes:
        matrix: The comparator's input, including its context.
        destination: The view of the full output that this tile fills.
        context_shape: The leading rows and columns of the tile's output that are only context.
    """

    matrix: np.ndarray
    destination: np.ndarray
    context_shape: tuple[int, int]


class _TileRange(NamedTuple):
    """The extent of a `_Tile` along one axis."""

    inputs: slice
    outputs: slice
    context_size: int


def apply_comparator(comparator: Params, matrices: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Yields the comparator's clipped output, of shape [Tq // 4, Tt // 4], for each matrix.

    Args:
        comparator: The comparator's parameters.
        matrices: Frame similarities of shape [Tq, Tt]. Large ones are split into overlapping tiles.
    """
    matrix_iterator = iter(matrices)
    comparator = jax.device_put(comparator, devices.get_replicated_sharding())
    while True:
        outputs = []
        cell_count = 0
        tiles_by_shape: dict[tuple[int, ...], list[_Tile]] = collections.defaultdict(list)
        for matrix in matrix_iterator:
            if min(matrix.shape) < COMPARATOR_STRIDE:
                matrix = matrix[np.ix_(*map(visil.make_tiled_frame_indices, matrix.shape))]
            output = np.empty([size // COMPARATOR_STRIDE for size in matrix.shape], np.float32)
            outputs.append(output)
            for tile in _iter_tiles(matrix, output):
                tiles_by_shape[tuple(map(_get_bucket_size, tile.matrix.shape))].append(tile)
            cell_count += matrix.size + _OVERHEAD_CELLS_PER_MATRIX
            if cell_count > _MAX_BUFFERED_CELLS:
                break
        if not outputs:
            return
        for shape, tiles in tiles_by_shape.items():
            _process_tiles(comparator, shape, tiles)
        yield from outputs


def _iter_tiles(matrix: np.ndarray, output: np.ndarray) -> Iterator[_Tile]:
    for rows, columns in itertools.product(*map(_iter_tile_ranges, matrix.shape)):
        yield _Tile(
            matrix=matrix[rows.inputs, columns.inputs],
            destination=output[rows.outputs, columns.outputs],
            context_shape=(rows.context_size, columns.context_size),
        )


def _iter_tile_ranges(size: int) -> Iterator[_TileRange]:
    is_single_tile = size <= _COMPARATOR_TILE_FRAMES + 2 * RECEPTIVE_FIELD_RADIUS
    step = size if is_single_tile else _COMPARATOR_TILE_FRAMES
    for start in range(0, size // COMPARATOR_STRIDE * COMPARATOR_STRIDE, step):
        context_start = max(start - RECEPTIVE_FIELD_RADIUS, 0)
        yield _TileRange(
            inputs=slice(context_start, start + step + RECEPTIVE_FIELD_RADIUS),
            outputs=slice(start // COMPARATOR_STRIDE, (start + step) // COMPARATOR_STRIDE),
            context_size=(start - context_start) // COMPARATOR_STRIDE,
        )


def _process_tiles(comparator: Params, shape: tuple[int, ...], tiles: list[_Tile]) -> None:
    """Pads `tiles` to `shape`, applies the comparator, and fills each tile's `destination`."""
    multiplier = backend.get_backend().similarity_tile_multiplier
    batch_size = max(multiplier * _CELLS_PER_COMPARATOR_BATCH // (shape[0] * shape[1]), 1)
    batch_size = min(batch_size, _MAX_COMPARATOR_BATCH_SIZE * multiplier)
    batch_size = _round_up(batch_size, jax.local_device_count())
    batches = [tiles[start : start + batch_size] for start in range(0, len(tiles), batch_size)]

    def process_batch(batch: list[_Tile]) -> jax.Array:
        matrices = np.zeros((batch_size, *shape), np.float32)
        valid_shapes = np.full((batch_size, 2), COMPARATOR_STRIDE, np.int32)
        for index, tile in enumerate(batch):
            height, width = tile.matrix.shape
            valid_shapes[index] = height, width
            matrices[index, :height, :width] = tile.matrix
        inputs = jax.device_put((matrices, valid_shapes), devices.get_batch_sharding())
        return _compute_comparator_outputs(comparator, *inputs)

    batch_outputs = devices.iter_host_results(map(process_batch, batches))
    for batch, outputs in zip(batches, batch_outputs, strict=True):
        for tile, output in zip(batch, outputs, strict=False):
            top, left = tile.context_shape
            height, width = tile.destination.shape
            tile.destination[...] = output[top : top + height, left : left + width]


@jax.jit
def _compute_comparator_outputs(
    params: Params, matrices: jax.Array, valid_shapes: jax.Array
) -> jax.Array:
    with jax.default_matmul_precision("highest"):
        outputs: Any = visil.Comparator().apply({"params": params}, matrices, valid_shapes)
    return outputs.clip(-1, 1)


def _get_bucket_size(length: int) -> int:
    """Rounds `length` up to one of 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 192 and 256."""
    return _round_up(length, 8 if length <= 32 else 16 if length <= 128 else 64)


def _round_up(value: int, multiple: int) -> int:
    return ceil_divide(value, multiple) * multiple


def _pad_frames(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, [(0, length - len(array))] + [(0, 0)] * (array.ndim - 1))
