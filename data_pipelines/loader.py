"""Batch loaders. A batch depends only on the seed and its step, not on workers or restarts."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import grain
import jax
import numpy as np

from data_pipelines.common.prefetch import prefetch_batches
from data_pipelines.common.types import HostBatch
from data_pipelines.common.worker_process import BatchReader
from data_pipelines.storage import filesystem

# Seed components that separate the random streams of a `BatchSampler`.
_SHUFFLE_STREAM = 0
_DRAW_STREAM = 1


class Source(Protocol):
    """An indexed collection of examples, whose content only a method's samplers interpret.

    If it has a true `is_remote` attribute, the examples of a batch are loaded concurrently.
    """

    def __len__(self) -> int: ...


Sampler = Callable[[Any, int, np.random.Generator], Any]
"""Maps `(source, index, rng)` to one example: a pytree of arrays with fixed shapes."""
UniformDraw = Callable[[int], np.ndarray]
"""Maps a count N to uniform random numbers in [0, 1) of shape [B, N]."""


@dataclass(frozen=True)
class BatchSampler:
    """Replaces a `Sampler` when examples are so cheap that one call per example would dominate.

    Attributes:
        load: Maps `(source, indices, draw)` to a batch. `indices` has shape [B], and `draw` is a
            `UniformDraw` in training and None in evaluation.
        is_rowwise: Whether each row depends only on its own index and random numbers, so that one
            call can load the batches of several steps.
    """

    load: Callable[..., HostBatch]
    is_rowwise: bool = False


def bind_sampler_keywords(
    sample: Sampler | BatchSampler, **keywords: object
) -> Sampler | BatchSampler:
    """Returns a sampler of the same type with keyword arguments bound.

    Args:
        sample: The sampler.
        **keywords: Passed to every call of the sampler.
    """
    if isinstance(sample, BatchSampler):
        return replace(sample, load=functools.partial(sample.load, **keywords))
    return functools.partial(sample, **keywords)


@dataclass(frozen=True)
class Workers:
    """Loader parallelism. If both counts are zero, they follow from the host's resources.

    Attributes:
        threads: The threads per process. If only this is set, all loading stays in this process.
        processes: The number of worker processes.
    """

    threads: int = 0
    processes: int = 0


def training_batches(
    source: Source,
    sample: Sampler | BatchSampler,
    batch_size: int,
    steps: range,
    seed: int = 0,
    rows: slice = slice(None),
    workers: Workers | None = None,
) -> Generator[HostBatch]:
    """Yields the training batch of each step. The source is reshuffled every epoch.

    Args:
        source: The examples.
        sample: Loads an example or a batch from `source`.
        batch_size: The global batch size.
        steps: The training steps whose batches are loaded.
        seed: The seed of the shuffle and of the sampler's random numbers.
        rows: The rows of the global batch that this host loads.
        workers: The loader's parallelism. If None, it is chosen automatically.

    Returns:
        A generator of pytrees of NumPy arrays of shape [B, ...], where B is the size of `rows`.
    """
    if isinstance(sample, BatchSampler):

        def load_batch(step: int) -> HostBatch:
            return load_step_group(
                source, sample, batch_size, seed=seed, rows=rows, steps=range(step, step + 1)
            )

        return _prefetch(BatchReader(load_batch, is_remote=_is_remote(source)), steps, workers)
    indices = grain.MapDataset.range(len(source)).seed(seed).shuffle().repeat()
    examples = indices.random_map(lambda index, rng: sample(source, index, rng))
    reader = _make_example_reader(
        examples.__getitem__,
        lambda step: range(step * batch_size, (step + 1) * batch_size)[rows],
        _is_remote(source),
    )
    return _prefetch(reader, steps, workers)


def evaluation_batches(
    source: Source,
    sample: Sampler | BatchSampler,
    indices: Sequence[int],
    batch_size: int,
    rows: slice = slice(None),
    workers: Workers | None = None,
) -> Generator[HostBatch]:
    """Yields batches that cover `indices` in order.

    The last batch is padded by repeating the last index. The caller must discard the padding.

    Args:
        source: The examples.
        sample: Loads an example or a batch from `source`.
        indices: The indices of the examples to load.
        batch_size: The global batch size.
        rows: The rows of the global batch that this host loads.
        workers: The loader's parallelism. If None, it is chosen automatically.

    Returns:
        A generator of pytrees of NumPy arrays of shape [B, ...], where B is the size of `rows`.
    """

    def get_indices(start: int) -> list[int]:
        positions = range(start, start + batch_size)[rows]
        return [int(indices[min(position, len(indices) - 1)]) for position in positions]

    if isinstance(sample, BatchSampler):
        reader = BatchReader(
            lambda start: sample.load(source, np.array(get_indices(start)), None),
            is_remote=_is_remote(source),
        )
    else:
        reader = _make_example_reader(
            lambda index: sample(source, index, np.random.default_rng(index)),
            get_indices,
            _is_remote(source),
        )
    return _prefetch(reader, range(0, len(indices), batch_size), workers)


def batch_examples(examples: Iterable[Any], batch_size: int) -> Generator[HostBatch]:
    """Stacks a stream of examples, in order, into pytrees of arrays of shape [batch_size, ...].

    The last batch is padded by repeating the last example. The caller must discard the padding.

    Args:
        examples: Pytrees of arrays with equal shapes.
        batch_size: The number of examples per batch.
    """
    for chunk in map(list, itertools.batched(examples, batch_size)):
        yield _stack_examples(chunk + chunk[-1:] * (batch_size - len(chunk)), batch_size)


def prefetch_map[Result](
    load: Callable[[int], Result], indices: range, workers: Workers | None = None
) -> Generator[Result]:
    """Yields `load(index)` for each index in order, and prefetches the next results in parallel.

    Args:
        load: A pure function. It may be called twice for an index, or in another process.
        indices: The arguments of `load`.
        workers: The loader's parallelism. If None, it is chosen automatically.
    """
    return _prefetch(BatchReader(load), indices, workers)


def load_step_group(
    source: Source, sample: BatchSampler, batch_size: int, seed: int, rows: slice, steps: range
) -> HostBatch:
    """Loads the training batches of several steps in one call of the sampler.

    Args:
        source: The examples.
        sample: The sampler. It must be rowwise if there are several steps.
        batch_size: The global batch size.
        seed: The seed of the shuffle and of the sampler's random numbers.
        rows: The R rows of each global batch to load.
        steps: The S training steps.

    Returns:
        A pytree of arrays of shape [R * S, ...], whose leading axis is a flattened [R, S].
    """
    positions = np.arange(batch_size)[rows, None] + np.multiply(steps, batch_size)
    epochs, positions = np.divmod(positions.ravel(), len(source))
    indices = np.empty_like(positions)
    for epoch in range(epochs[0], epochs[-1] + 1):
        is_in_epoch = epochs == epoch
        indices[is_in_epoch] = _make_permutation(len(source), seed, epoch)[positions[is_in_epoch]]

    @functools.cache
    def get_generators() -> list[np.random.Generator]:
        return [np.random.default_rng([seed, _DRAW_STREAM, step]) for step in steps]

    def draw_uniform(count: int) -> np.ndarray:
        draws = [rng.random((batch_size, count))[rows] for rng in get_generators()]
        return np.stack(draws, axis=1).reshape(len(indices), count)

    return sample.load(source, indices, draw_uniform)


def _prefetch(
    reader: BatchReader, batch_indices: range, workers: Workers | None
) -> Generator[HostBatch]:
    workers = workers or Workers()
    return prefetch_batches(
        reader, batch_indices, thread_count=workers.threads, process_count=workers.processes
    )


def _make_example_reader(
    load_example: Callable[[int], Any], get_keys: Callable[[int], Sequence[int]], is_remote: bool
) -> BatchReader:
    """Returns a reader whose batch `n` stacks `load_example(key)` for each key in `get_keys(n)`."""

    def load_examples(batch_index: int, rows: slice = slice(None)) -> Iterable[Any]:
        keys = get_keys(batch_index)[rows]
        if is_remote:
            return filesystem.map_requests(load_example, keys, is_remote=True)
        return map(load_example, keys)

    def load_batch(batch_index: int) -> HostBatch:
        return _stack_examples(load_examples(batch_index), len(get_keys(batch_index)))

    return BatchReader(load_batch, load_examples, is_remote)


@functools.lru_cache(maxsize=2)
def _make_permutation(size: int, seed: int, epoch: int) -> np.ndarray:
    """Replaces Grain's per-index shuffle, which costs more than reading a small record."""
    return np.random.default_rng([seed, _SHUFFLE_STREAM, epoch]).permutation(size)


def _is_remote(source: Source) -> bool:
    return getattr(source, "is_remote", False)


def _stack_examples(examples: Iterable[Any], batch_size: int) -> HostBatch:
    """Copies each example into the batch while it is still in the CPU cache."""
    for row, example in enumerate(examples):
        leaves, structure = jax.tree.flatten(example)
        if row == 0:
            columns = [np.empty((batch_size, *x.shape), x.dtype) for x in map(np.asarray, leaves)]
        for column, leaf in zip(columns, leaves, strict=True):
            if np.shape(leaf) != column.shape[1:]:
                raise ValueError(
                    f"A sampler must return fixed shapes: expected {column.shape[1:]}, "
                    f"got {np.shape(leaf)}."
                )
            column[row] = leaf
    return jax.tree.unflatten(structure, columns)
