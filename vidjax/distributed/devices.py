"""The default device mesh, and transfers of batches between the host and the devices."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_config_key
from vidjax.distributed.sharding import ShardingPlan, make_mesh
from vidjax.distributed.transfer import put_tree
from vidjax.numerics.types import PyTree

_END_OF_STREAM = object()


@functools.cache
def get_mesh(all_hosts: bool = False) -> Mesh:
    """Returns the cached `[process, local device]` mesh.

    Args:
        all_hosts: If True, spans the devices of all processes, as training and evaluation do.
            Otherwise spans only this process's devices.
    """
    return make_mesh(jax.devices() if all_hosts else jax.local_devices())


def get_replicated_sharding(all_hosts: bool = False) -> NamedSharding:
    """Returns the sharding that puts a full copy of an array on each device.

    Args:
        all_hosts: If True, spans the devices of all processes.
    """
    return ShardingPlan(get_mesh(all_hosts)).replicated


def get_batch_sharding(all_hosts: bool = False) -> NamedSharding:
    """Returns the sharding that splits an array's leading axis over the devices.

    Args:
        all_hosts: If True, spans the devices of all processes.
    """
    return ShardingPlan(get_mesh(all_hosts)).batch_sharding


def replicate(tree: PyTree, all_hosts: bool = False) -> PyTree:
    """Returns `tree` with a full copy of each array on each device.

    Args:
        tree: Arrays of any shape.
        all_hosts: If True, spans all processes, each of which must pass the same values.
    """
    return put_tree(tree, ShardingPlan(get_mesh(all_hosts)))


@functools.cache
def warm_up_collectives() -> None:
    """Runs one collective across all processes to open their connections.

    On CPUs the first collective times out after 30 s, so it must not follow a long compilation.
    """
    ones = shard_batch(np.ones(jax.local_device_count()), all_hosts=True)
    sum_globally = jax.jit(jnp.sum, out_shardings=get_replicated_sharding(all_hosts=True))
    sum_globally(ones).block_until_ready()


def describe_devices() -> str:
    """Returns the device count and type for the log, such as "8 x TPU v4 of 2 hosts"."""
    host_suffix = f" of {jax.process_count()} hosts" if jax.process_count() > 1 else ""
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}{host_suffix}"


def check_batch_size_divisible(config_key: str, batch_size: int) -> None:
    """Raises InputError unless `batch_size` is a multiple of the global device count.

    Args:
        config_key: The config key that sets `batch_size`, for the error message.
        batch_size: The global batch size.
    """
    device_count = jax.device_count()
    if batch_size % device_count:
        rounded_down = batch_size // device_count * device_count
        valid_sizes = [size for size in (rounded_down, rounded_down + device_count) if size]
        raise InputError(
            f"Batch size {batch_size} is not divisible by the device count, {device_count}. Set "
            f"{format_config_key(config_key)} to {' or '.join(map(str, valid_sizes))}."
        )


def get_local_rows(batch_size: int) -> slice:
    """Returns the rows of a global batch that this process loads.

    Args:
        batch_size: The global batch size.
    """
    row_count = batch_size // jax.process_count()
    return slice(jax.process_index() * row_count, (jax.process_index() + 1) * row_count)


def shard_batch(batch: PyTree, all_hosts: bool = False) -> PyTree:
    """Returns `batch` on the devices, sharded along the leading axis.

    Args:
        batch: This process's rows, as arrays of shape [B, ...].
        all_hosts: If True, the result has shape [B * process count, ...] and spans all processes.
    """
    sharding = get_batch_sharding(all_hosts)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), batch)


def prefetch_to_devices(batches: Generator[PyTree], all_hosts: bool = False) -> Generator[PyTree]:
    """Yields sharded batches, copying each to the devices while the previous one is in use.

    Args:
        batches: Host batches of shape [B, ...]. The generator is closed when iteration ends.
        all_hosts: If True, each batch holds this process's rows of a global batch.
    """

    def fetch_batch(source: Iterator[PyTree]) -> PyTree:
        batch = next(source, _END_OF_STREAM)
        return batch if batch is _END_OF_STREAM else shard_batch(batch, all_hosts)

    with contextlib.closing(batches), ThreadPoolExecutor(1) as pool:
        next_batch = pool.submit(fetch_batch, batches)
        while (batch := next_batch.result()) is not _END_OF_STREAM:
            next_batch = pool.submit(fetch_batch, batches)
            yield batch


def iter_host_results(results: Iterator[PyTree]) -> Iterator[PyTree]:
    """Yields each result as NumPy arrays, while the devices compute the next one.

    Args:
        results: A lazy iterator that dispatches one computation per element.
    """
    for result, _ in itertools.pairwise(itertools.chain(results, [None])):
        yield jax.device_get(result)
