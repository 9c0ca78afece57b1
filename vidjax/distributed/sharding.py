"""The device mesh, and the rules that give each array of the training state its sharding."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from vidjax.numerics.types import PyTree

ShardingMode = Literal["replicated", "hybrid", "fsdp"]

DATA_AXIS = "data"
"""The mesh axis across processes."""
FSDP_AXIS = "fsdp"
"""The mesh axis across the devices of one process, which have the fastest links."""
BATCH_AXES = (DATA_AXIS, FSDP_AXIS)
MIN_SHARDED_ELEMENT_COUNT = 4096
"""An array of fewer elements is replicated: its all-gather would cost more than it saves."""

_CANDIDATE_AXES: dict[ShardingMode, Sequence[tuple[str, ...]]] = {
    "replicated": [],
    "hybrid": [(FSDP_AXIS,)],
    "fsdp": [BATCH_AXES, (FSDP_AXIS,), (DATA_AXIS,)],
}
"""An array is sharded over the first candidate whose size divides one of its dimensions."""


def make_mesh(devices: Sequence[Any]) -> Mesh:
    """Returns a mesh of shape [process count, local device count].

    Args:
        devices: The devices of all participating processes. They may be compile-only.
    """
    # `jax.make_mesh` would order devices by TPU topology, so the batch rows that one process
    # loads would not be contiguous.
    sorted_devices = sorted(devices, key=lambda device: (device.process_index, device.id))
    process_count = len({device.process_index for device in sorted_devices})
    # With Explicit axes, convolutions and dropout reject a sharded batch.
    axis_types = (AxisType.Auto,) * len(BATCH_AXES)
    return Mesh(
        np.array(sorted_devices).reshape(process_count, -1), BATCH_AXES, axis_types=axis_types
    )


@dataclasses.dataclass(frozen=True)
class ShardingPlan:
    """Defines how a batch and the training state are distributed over a mesh.

    The rules depend only on an array's shape. A parameter, its gradient, its optimizer moments
    and a teacher's copy thus have the same sharding, and their updates need no communication.

    Attributes:
        mesh: A mesh from `make_mesh`.
        mode: "replicated" copies the state to every device, "hybrid" shards it within each
            process, and "fsdp" shards it over all devices.
    """

    mesh: Mesh
    mode: ShardingMode = "replicated"

    @property
    def replicated(self) -> NamedSharding:
        """The sharding that puts a full copy on every device."""
        return NamedSharding(self.mesh, PartitionSpec())

    @property
    def batch_sharding(self) -> NamedSharding:
        """The sharding that splits the leading dimension over all devices, in process order."""
        return NamedSharding(self.mesh, PartitionSpec(BATCH_AXES))

    def infer_sharding(self, array: Any) -> NamedSharding:
        """Returns a sharding of the largest evenly divisible dimension, or else `replicated`.

        Args:
            array: An array or a `jax.ShapeDtypeStruct` of any shape.
        """
        shape = np.shape(array)
        if math.prod(shape) < MIN_SHARDED_ELEMENT_COUNT or is_prng_key(array):
            return self.replicated
        for axes in _CANDIDATE_AXES[self.mode]:
            shard_count = math.prod(self.mesh.shape[axis] for axis in axes)
            divisible_sizes = [size for size in shape if size % shard_count == 0]
            if shard_count > 1 and divisible_sizes:
                leading_axes = [None] * shape.index(max(divisible_sizes))
                return NamedSharding(self.mesh, PartitionSpec(*leading_axes, axes))
        return self.replicated

    def infer_shardings(self, tree: PyTree) -> PyTree:
        """Returns the sharding of each array, in the structure of `tree`.

        Args:
            tree: Arrays or `jax.ShapeDtypeStruct`s.
        """
        return jax.tree.map(self.infer_sharding, tree)

    def make_abstract_tree(self, tree: PyTree) -> PyTree:
        """Returns a `jax.ShapeDtypeStruct` with the planned sharding for each array.

        Args:
            tree: Arrays or `jax.ShapeDtypeStruct`s.
        """
        return jax.tree.map(
            lambda array: make_abstract_array(array, self.infer_sharding(array)), tree
        )

    def count_bytes_per_device(self, tree: PyTree) -> int:
        """Returns the bytes that `tree` occupies on each device under this plan.

        Args:
            tree: Arrays or `jax.ShapeDtypeStruct`s.
        """
        return sum(
            math.prod(self.infer_sharding(array).shard_shape(array.shape)) * array.dtype.itemsize
            for array in jax.tree.leaves(tree)
        )

    def constrain_to_shards(self, tree: PyTree) -> PyTree:
        """Constrains each array to its planned sharding. Call it inside `jax.jit`.

        Args:
            tree: Traced arrays of any shape.
        """
        if self.mode == "replicated":
            return tree
        return lax.with_sharding_constraint(tree, self.infer_shardings(tree))

    def all_gather(self, tree: PyTree) -> PyTree:
        """Replicates sharded arrays, and reduces their gradients to shards. Call it in `jax.jit`.

        Otherwise XLA may leave a weight sharded and reshard the activations by feature.

        Args:
            tree: Traced arrays of any shape, with their planned shardings.
        """

        def gather_array(array: jax.Array) -> jax.Array:
            sharding = self.infer_sharding(array)
            if sharding.is_fully_replicated:
                return array

            @jax.custom_vjp
            def gather(shard: jax.Array) -> jax.Array:
                return lax.with_sharding_constraint(shard, self.replicated)

            def reduce_to_shards(_: None, gradient: jax.Array) -> tuple[jax.Array]:
                # With only the sharded constraint, XLA computes a convolution's gradient by
                # gathering its activations. XLA fuses this all-reduce and slice into a
                # reduce-scatter.
                gradient = lax.with_sharding_constraint(gradient, self.replicated)
                return (lax.with_sharding_constraint(gradient, sharding),)

            gather.defvjp(lambda shard: (gather(shard), None), reduce_to_shards)
            return gather(array)

        return jax.tree.map(gather_array, tree)


def make_abstract_array(array: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype of `array`, with `sharding`.

    A weak type is dropped, so that a new and a restored state compile to the same program.

    Args:
        array: An array or a `jax.ShapeDtypeStruct` of any shape.
        sharding: The sharding of the result.
    """
    return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)


def is_prng_key(array: Any) -> bool:
    """Returns whether `array` has a typed PRNG key dtype.

    Args:
        array: Any pytree leaf.
    """
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
