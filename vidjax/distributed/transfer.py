"""Moves arrays between host memory, one process's devices and the devices of all processes."""

import math
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from vidjax.distributed.sharding import ShardingPlan, is_prng_key, make_mesh
from vidjax.numerics.types import PyTree


def put_array(array: Any, sharding: NamedSharding) -> jax.Array:
    """Returns `array` with `sharding`. Each device receives only its own shard.

    Args:
        array: A host or device array of any shape. Every process must pass the same values.
        sharding: The sharding of the result.
    """
    if isinstance(array, jax.Array) and array.sharding.device_set == sharding.device_set:
        if array.sharding == sharding:
            return array
        return jax.device_put(array, sharding, may_alias=False)  # The result may be donated.
    if is_prng_key(array):
        return jax.random.wrap_key_data(put_array(jax.random.key_data(array), sharding))
    values = np.array(array)  # A CPU device would otherwise share the caller's buffer.
    return jax.make_array_from_callback(values.shape, sharding, lambda index: values[index])


def put_tree(tree: PyTree, plan: ShardingPlan) -> PyTree:
    """Returns `tree` on the devices, with each array in its planned sharding.

    Args:
        tree: Host or device arrays. Every process must pass the same values.
        plan: Provides the mesh and the sharding rules.
    """
    return jax.tree.map(lambda array: put_array(array, plan.infer_sharding(array)), tree)


def spans_processes(array: Any) -> bool:
    """Returns whether some elements of `array` are stored only in other processes.

    Args:
        array: An array or a `jax.ShapeDtypeStruct` of any shape.
    """
    sharding = getattr(array, "sharding", None)
    if sharding is None or sharding.is_fully_addressable or sharding.is_fully_replicated:
        return False
    local_indices = set(sharding.addressable_devices_indices_map(array.shape).values())
    return len(local_indices) * math.prod(sharding.shard_shape(array.shape)) < array.size


def gather_to_process(tree: PyTree) -> PyTree:
    """Returns the same values on this process's devices. Every process must call it.

    Args:
        tree: Global arrays. A sharded array remains sharded over the local devices.
    """
    arrays, structure = jax.tree.flatten(tree)
    if spanning_arrays := {
        index: array for index, array in enumerate(arrays) if spans_processes(array)
    }:
        plan = ShardingPlan(make_mesh(jax.devices()), "hybrid")
        gathered = jax.jit(_identity, out_shardings=plan.infer_shardings(spanning_arrays))(
            spanning_arrays
        )
        arrays = [gathered.get(index, array) for index, array in enumerate(arrays)]
    return jax.tree.unflatten(structure, map(_view_on_local_devices, arrays))


def copy_to_host(array: jax.Array) -> np.ndarray | jax.Array:
    """Returns a copy in host memory, which stays valid when `array` is donated.

    Args:
        array: A device array of any shape.

    Returns:
        A NumPy array of the same shape. If `array` spans processes, a `jax.Array` in pinned host
        memory, of which each process holds its own shards.
    """
    if spans_processes(array):
        return jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))
    return assemble_local_shards(array)


def assemble_local_shards(array: jax.Array) -> np.ndarray:
    """Returns a NumPy array of the global shape, with zeros where this process has no shard.

    Args:
        array: A device array of any shape.
    """
    values = np.zeros(array.shape, array.dtype)
    for index, shard in {shard.index: shard for shard in array.addressable_shards}.items():
        values[index] = shard.data
    return values


def _identity(tree: PyTree) -> PyTree:
    return tree


def _view_on_local_devices(array: Any) -> Any:
    """Returns a local array that shares the buffers of `array`, which must not span processes."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return array
    if is_prng_key(array):
        return jax.random.wrap_key_data(_view_on_local_devices(jax.random.key_data(array)))
    assert isinstance(array.sharding, NamedSharding)
    sharding = NamedSharding(make_mesh(jax.local_devices()), array.sharding.spec)
    buffers = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, sharding, buffers)
