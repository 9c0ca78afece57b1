"""Maps a device function over examples, overlapping loading, compute and transfer to the host."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence

import jax

from data_pipelines.common.types import HostBatch
from data_pipelines.loader import BatchSampler, Sampler, Source, Workers, evaluation_batches
from vidjax.distributed import devices
from vidjax.numerics.types import PyTree


def map_examples(
    function: Callable[[PyTree], PyTree],
    source: Source,
    sample: Sampler | BatchSampler,
    indices: Sequence[int],
    batch_size: int,
    workers: Workers | None = None,
    is_multi_host: bool = False,
) -> Iterator[HostBatch]:
    """Applies `function` to batches of examples from a source.

    Args:
        function: Maps a batch on the devices to a pytree of arrays of shape [B, ...].
        source: The examples.
        sample: Loads one example, or one batch, from `source`.
        indices: The indices of the examples to process, in order.
        batch_size: The global batch size, B. The last batch is padded to it.
        workers: The loader's threads and processes. If None, the loader chooses them.
        is_multi_host: Whether each process loads only its rows of every batch. `function` must then
            return fully replicated outputs.

    Yields:
        Each batch's outputs as NumPy arrays, without the rows of padding.
    """
    local_rows = devices.get_local_rows(batch_size) if is_multi_host else slice(None)
    batches = evaluation_batches(
        source, sample, indices, batch_size, rows=local_rows, workers=workers
    )
    for batch_index, outputs in enumerate(map_batches(function, batches, is_multi_host)):
        unpadded_rows = slice(len(indices) - batch_index * batch_size)
        yield jax.tree.map(operator.itemgetter(unpadded_rows), outputs)


def group_indices(indices: Sequence[int], get_key: Callable[[int], int]) -> dict[int, list[int]]:
    """Groups examples by a key that determines their shape, so that each group can be batched.

    Args:
        indices: The examples' indices.
        get_key: Maps an index to its key.
    """
    indices_by_key = defaultdict(list)
    for index in indices:
        indices_by_key[get_key(index)].append(index)
    return dict(indices_by_key)


def map_batches(
    function: Callable[[PyTree], PyTree],
    batches: Generator[HostBatch],
    is_multi_host: bool = False,
) -> Iterator[HostBatch]:
    """Applies `function` to each batch, with prefetching.

    Args:
        function: Maps a batch on the devices to a pytree of arrays.
        batches: Pytrees of host arrays of shape [B, ...].
        is_multi_host: Whether each batch is this process's rows of a global batch.

    Yields:
        Each batch's outputs as NumPy arrays, while the next batch runs and the one after it loads.
    """
    with contextlib.closing(devices.prefetch_to_devices(batches, is_multi_host)) as device_batches:
        yield from devices.iter_host_results(map(function, device_batches))
