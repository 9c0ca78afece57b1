"""Loads batches ahead of their consumer, in threads or in processes.

Threads start immediately, but the GIL limits a sampler's Python code to a few cores. A long stream
on a larger host therefore also starts processes in the background, which take over when ready.
"""

import contextlib
import functools
import itertools
import time
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from data_pipelines.common import sizing
from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.common.shared_memory import BatchLayout
from data_pipelines.common.types import HostBatch
from data_pipelines.common.worker_pool import WorkerPool, WorkerStartError
from data_pipelines.common.worker_process import BatchReader

_MAX_TIMED_LOADS = 20
_MIN_TIMED_SECONDS = 0.1  # Some kernels count CPU time in ticks of 10 ms.


def prefetch_batches(
    reader: BatchReader, batch_indices: range, thread_count: int, process_count: int
) -> Generator[HostBatch]:
    """Yields batches in order. If both counts are zero, they are chosen from the host's resources.

    Args:
        reader: Loads a batch by index.
        batch_indices: The indices of the batches to load.
        thread_count: The number of threads per process, or zero to choose automatically.
        process_count: The number of worker processes. If only `thread_count` is positive, all
            loading stays in this process.

    Raises:
        InputError: If `process_count` is positive and `reader` cannot be pickled.
    """
    if not batch_indices:
        return
    is_automatic = not thread_count and not process_count
    thread_count = thread_count or sizing.choose_thread_count(process_count or 1)
    remaining_indices = iter(batch_indices)
    pending: deque[Callable[[], HostBatch]] = deque()

    def submit_to_threads(batch_index: int) -> Callable[[], HostBatch]:
        return threads.submit(reader.load_batch, batch_index).result

    def fill_queue(submit: Callable[[int], Callable[[], HostBatch]], prefetch_count: int) -> None:
        missing_count = max(prefetch_count - len(pending), 0)
        pending.extend(map(submit, itertools.islice(remaining_indices, missing_count)))

    with contextlib.ExitStack() as stack:
        # The extra thread starts the worker pool.
        threads = ThreadPoolExecutor(thread_count + 1 if is_automatic else thread_count, "loader")
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        start_time = time.perf_counter()
        fill_queue(submit_to_threads, 1 if process_count else min(thread_count, 2))
        batch = pending.popleft()()
        first_batch_seconds = time.perf_counter() - start_time
        layout = BatchLayout.from_batch(batch)
        pool = stack.enter_context(contextlib.closing(WorkerPool(reader, layout)))
        is_pool_ready: Future[bool] = Future()
        if process_count and len(batch_indices) > 1:
            pool_size = sizing.PoolSize(process_count, thread_count, _count_chunks(reader, layout))
            _start_explicit_pool(pool, pool_size)
            is_pool_ready.set_result(True)
        elif is_automatic and layout:
            thread_count = sizing.choose_prefetch_count(thread_count, layout.byte_count)
            # The first batch fills caches, so its time is an upper bound.
            if sizing.choose_process_count(first_batch_seconds, len(batch_indices)):
                is_pool_ready = threads.submit(_try_start_pool, pool, reader, layout, batch_indices)
        while True:
            if is_pool_ready.done() and is_pool_ready.result():
                fill_queue(pool.submit, pool.size.prefetch_count)
            else:
                fill_queue(submit_to_threads, thread_count)
            yield batch
            if not pending:
                return
            batch = pending.popleft()()


def _count_chunks(reader: BatchReader, layout: BatchLayout | None) -> int:
    return layout.shapes[0][0] if layout and reader.load_examples else 1


def _start_explicit_pool(pool: WorkerPool, pool_size: sizing.PoolSize) -> None:
    try:
        pool.start(lambda *_: pool_size)
    except WorkerStartError as error:
        raise InputError(
            f"loader.processes={pool_size.process_count} requires a picklable source and sampler, "
            f"but pickling failed ({error}). Set {format_config_key('loader.processes', 0)}."
        ) from error


def _try_start_pool(
    pool: WorkerPool, reader: BatchReader, layout: BatchLayout, batch_indices: range
) -> bool:
    """Returns whether processes are worthwhile, have started, and reproduce the first batch."""
    expected, batch_seconds = _measure_batch_load(reader, batch_indices[0])
    if not (process_count := sizing.choose_process_count(batch_seconds, len(batch_indices))):
        return False
    pool_size = sizing.PoolSize(process_count, 1, _count_chunks(reader, layout))
    try:
        pool.start(functools.partial(sizing.shrink_to_memory, pool_size, layout.byte_count))
        if not _are_batches_identical(pool.submit(batch_indices[0])(), expected):
            raise WorkerStartError("the sampler returns different values in another process")
    except Exception as error:  # Whatever the cause, the threads can still load every batch.
        if not pool.is_closed:
            log.warning("Loading in threads, because loader processes are unusable: %s", error)
        pool.close()
        return False
    log.info("Loading in %d processes.", pool.size.process_count)
    return True


def _measure_batch_load(reader: BatchReader, batch_index: int) -> tuple[HostBatch, float]:
    """Returns a batch, and the mean worker time in seconds that loading it takes."""
    clock = time.perf_counter if reader.is_remote else time.thread_time
    start_time = clock()
    load_count = 0
    while True:
        batch = reader.load_batch(batch_index)
        load_count += 1
        seconds = clock() - start_time
        if seconds >= _MIN_TIMED_SECONDS or load_count == _MAX_TIMED_LOADS:
            return batch, seconds / load_count


def _are_batches_identical(actual: HostBatch, expected: HostBatch) -> bool:
    if BatchLayout.from_batch(actual) != BatchLayout.from_batch(expected):
        return False
    leaf_pairs = zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)
    return all(np.array_equal(*(x.ravel().view(np.uint8) for x in pair)) for pair in leaf_pairs)
