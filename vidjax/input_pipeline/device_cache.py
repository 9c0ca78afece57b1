"""Tables in device memory, and the program that gathers a batch from them.

With a stripe count of G, each group of G consecutive devices holds one replica of a table. Row r
is on the group's device r % G. Every device then does an equal fraction of each gather, and
receives only its own examples.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from data_pipelines.common.logging import make_progress_bar
from data_pipelines.common.types import HostBatch
from data_pipelines.loader import Workers, prefetch_map
from data_pipelines.resident.references import FrameReference, Reference, Table, is_reference
from vidjax import distributed
from vidjax.distributed import devices

_REPLICA_AXIS = "replica"
_STRIPE_AXIS = "stripe"
_STRIPE_SPEC = PartitionSpec(_STRIPE_AXIS)
_BATCH_SPEC = PartitionSpec((_REPLICA_AXIS, _STRIPE_AXIS))
_CHUNK_BYTES_PER_HOST = 2**24
_MAX_CHUNK_BYTES = 2**28
"""Every device receives a full chunk, and keeps its stripe of it."""


class DeviceCache:
    """Holds tables on all of `mesh`'s devices. Every host must make the same calls.

    Attributes:
        arrays: The loaded tables by name, each of shape [stripe_count, rows per stripe, row_size].
        gather: Maps `(arrays, references, step_count)` to a list of `step_count` batches. The
            leading axis of `references` is [example, step], flattened.
    """

    def __init__(self, mesh: Mesh, stripe_count: int) -> None:
        """Initializes an empty cache.

        Args:
            mesh: The mesh over which batches are sharded.
            stripe_count: The number of devices that share one replica of each table.
        """
        self._batch_sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        self._stripe_count = stripe_count
        self._mesh = Mesh(
            mesh.devices.reshape(-1, stripe_count),
            (_REPLICA_AXIS, _STRIPE_AXIS),
            axis_types=(AxisType.Auto,) * 2,
        )
        self._stripe_sharding = NamedSharding(self._mesh, _STRIPE_SPEC)
        self.arrays: dict[str, Array] = {}
        # A bound method would form a reference cycle, which keeps the tables in device memory
        # until the next garbage collection.
        gather = functools.partial(_gather_batches, self._mesh)
        self.gather = jax.jit(gather, static_argnums=2, out_shardings=self._batch_sharding)

    def make_abstract_table(self, table: Table) -> jax.ShapeDtypeStruct:
        """Returns the shape, dtype and sharding of a table on the devices.

        Args:
            table: The table. Its rows are padded to a multiple of the chunk size.
        """
        chunk_row_count = self._count_chunk_rows(table)
        row_count = math.ceil(table.row_count / chunk_row_count) * chunk_row_count
        shape = self._stripe_count, row_count // self._stripe_count, table.row_size
        return jax.ShapeDtypeStruct(shape, table.dtype, sharding=self._stripe_sharding)

    def load_table(self, name: str, table: Table, workers: Workers) -> None:
        """Loads a table. Each host reads an equal fraction, and the devices exchange the rows.

        Args:
            name: The table's key in `arrays`.
            table: The table to read.
            workers: The workers that read chunks in the background.
        """
        chunk_row_count = self._count_chunk_rows(table)
        local_rows = devices.get_local_rows(chunk_row_count)
        starts = range(0, table.row_count, chunk_row_count)
        chunks = prefetch_map(functools.partial(_read_chunk, table, local_rows), starts, workers)
        array = jnp.zeros(
            self.make_abstract_table(table).shape, table.dtype, device=self._stripe_sharding
        )
        write_chunk = jax.jit(
            self._write_chunk, donate_argnums=0, out_shardings=self._stripe_sharding
        )
        with make_progress_bar("Caching", len(starts), "chunk", delay=1) as progress_bar:
            for start, chunk in zip(starts, chunks, strict=True):
                distributed.barrier()  # A slow read must not time out the other hosts' collective.
                rows = jax.make_array_from_process_local_data(self._batch_sharding, chunk)
                array = write_chunk(array.block_until_ready(), rows, start // self._stripe_count)
                progress_bar.update()
        self.arrays[name] = array.block_until_ready()

    def _count_chunk_rows(self, table: Table) -> int:
        chunk_bytes = min(_CHUNK_BYTES_PER_HOST * distributed.get_process_count(), _MAX_CHUNK_BYTES)
        chunk_count = math.ceil(table.row_count * table.row_bytes / chunk_bytes)
        return math.ceil(table.row_count / chunk_count / self._mesh.size) * self._mesh.size

    def _write_chunk(self, array: Array, rows: Array, start: Array) -> Array:
        def write_stripe(stripe: Array, rows: Array, start: Array) -> Array:
            rows = lax.all_gather(rows, (_REPLICA_AXIS, _STRIPE_AXIS), tiled=True)
            rows = rows.reshape(-1, self._stripe_count, rows.shape[-1])
            rows = rows[None, :, lax.axis_index(_STRIPE_AXIS)]
            return lax.dynamic_update_slice_in_dim(stripe, rows, start, axis=1)

        return jax.shard_map(
            write_stripe,
            mesh=self._mesh,
            in_specs=(_STRIPE_SPEC, _BATCH_SPEC, PartitionSpec()),
            out_specs=_STRIPE_SPEC,
            check_vma=False,
        )(array, rows, start)


def _gather_batches(
    mesh: Mesh, arrays: Mapping[str, Array], references: Any, step_count: int
) -> list[HostBatch]:
    def gather_locally(stripes: Mapping[str, Array], references: Any) -> list[HostBatch]:
        def resolve_node(node: Any) -> Array:
            array = _resolve_reference(stripes[node.table][0], node) if is_reference(node) else node
            return array.reshape(-1, step_count, *array.shape[1:])

        batches = jax.tree.map(resolve_node, references, is_leaf=is_reference)
        return [
            jax.tree.map(lambda x, step=step: x[:, step], batches) for step in range(step_count)
        ]

    return jax.shard_map(
        gather_locally,
        mesh=mesh,
        in_specs=(_STRIPE_SPEC, _BATCH_SPEC),
        out_specs=_BATCH_SPEC,
    )(arrays, references)


def _read_chunk(table: Table, local_rows: slice, chunk_start: int) -> np.ndarray:
    """Returns this host's rows of a chunk, with zeros past the table's end."""
    start, stop = chunk_start + local_rows.start, chunk_start + local_rows.stop
    if stop <= table.row_count:
        return table.read_rows(start, stop)
    rows = np.zeros((stop - start, table.row_size), table.dtype)
    if start < table.row_count:
        rows[: table.row_count - start] = table.read_rows(start, table.row_count)
    return rows


def _resolve_reference(stripe: Array, reference: Reference) -> Array:
    if not isinstance(reference, FrameReference):
        return _gather_ranges(stripe, reference.starts, 1)[..., 0, :]
    height, width = reference.padded_size
    pixel_rows = _gather_ranges(stripe, reference.starts, max(height, width))
    pixel_rows = pixel_rows.reshape(*pixel_rows.shape[:-1], -1, 3)
    crop_layout = reference.crop_layout[..., None, None, None, None, None]
    crop_height, crop_width, is_transposed = jnp.unstack(crop_layout, axis=-6)

    def pad_frames(frames: Array) -> Array:
        margins = height - frames.shape[-3], width - frames.shape[-2], 0
        padding_config = [(0, 0, 0)] * (frames.ndim - 3) + [(0, margin, 0) for margin in margins]
        return lax.pad(frames, jnp.uint8(0), padding_config)

    frames = jnp.where(
        is_transposed, pad_frames(pixel_rows.swapaxes(-2, -3)), pad_frames(pixel_rows)
    )
    row_indices, column_indices = jnp.indices((height, width, 1))[:2]
    return jnp.where((row_indices < crop_height) & (column_indices < crop_width), frames, 0)


def _gather_ranges(stripe: Array, starts: Array, length: int) -> Array:
    """Returns rows `start` to `start + length` for each of this device's `starts`.

    Args:
        stripe: This device's rows, of shape [N, row_size].
        starts: Row indices in the whole table, of any shape S.
        length: The number of rows per range. Rows past the table's end are arbitrary.

    Returns:
        An array of shape [*S, length, row_size].
    """
    stripe_count, stripe_index = lax.axis_size(_STRIPE_AXIS), lax.axis_index(_STRIPE_AXIS)
    gathered_starts = lax.all_gather(starts, _STRIPE_AXIS)
    first_rows = (gathered_starts + stripe_count - 1 - stripe_index) // stripe_count
    row_indices = first_rows[..., None] + jnp.arange(math.ceil(length / stripe_count))
    rows = lax.all_to_all(stripe.take(row_indices, axis=0, mode="clip"), _STRIPE_AXIS, 0, 0)
    rows = jnp.moveaxis(rows, 0, -2)  # [*S, rows per stripe, stripe, row_size]
    if stripe_count > 1:
        owner_indices = (starts[..., None] + jnp.arange(min(stripe_count, length))) % stripe_count
        rows = jnp.take_along_axis(
            rows, owner_indices[..., None, :, None], -2, mode="promise_in_bounds"
        )
    return rows.reshape(*starts.shape, -1, stripe.shape[-1])[..., :length, :]
