"""Chooses a loader's threads, processes and prefetch depth from the host's resources."""

import dataclasses
import math

from data_pipelines.common import resources

CONSUMER_BATCH_COUNT = 4
"""The batches that a consumer may hold while it copies them to the devices."""
MAX_THREAD_COUNT = 8
"""Threads beyond this count in one process only wait for the GIL."""
MIN_CORES_FOR_PROCESSES = 4
MIN_CPU_SECONDS_FOR_PROCESSES = 20.0
"""Below this total CPU time, starting processes costs more than it saves."""
_MAX_PROCESSES_PER_ACCELERATOR = 16
_MIN_STEP_SECONDS = 0.001
_CORES_PER_RESERVED_CORE = 8
_MEMORY_FRACTION = 0.5
_INTERPRETER_BYTES = 300 << 20
_OBJECT_BYTES_PER_PICKLED_BYTE = 8


@dataclasses.dataclass(frozen=True)
class PoolSize:
    """The dimensions of a pool of loader processes.

    Attributes:
        process_count: The number of worker processes.
        threads_per_process: The number of loading threads in each process.
        max_chunks_per_batch: The batch size if workers can load rows separately, otherwise 1.
    """

    process_count: int
    threads_per_process: int
    max_chunks_per_batch: int

    @property
    def chunks_per_batch(self) -> int:
        """Half the worker count, so that `prefetch_count` does not grow with the worker count."""
        return min(self.max_chunks_per_batch, math.ceil(self._worker_count / 2))

    @property
    def prefetch_count(self) -> int:
        """The pending batches needed to give each worker one running and one queued chunk."""
        return math.ceil(2 * self._worker_count / self.chunks_per_batch)

    @property
    def _worker_count(self) -> int:
        return self.process_count * self.threads_per_process


def get_loader_core_count() -> int:
    """Returns this process's core count, minus the cores that drive its accelerators."""
    core_count = resources.get_cores_per_process()
    accelerator_count = resources.get_host_usage().accelerator_count
    return core_count - min(accelerator_count, core_count // _CORES_PER_RESERVED_CORE)


def choose_thread_count(process_count: int = 1) -> int:
    """Returns the number of loading threads per process.

    Args:
        process_count: The number of processes that share the loader's cores.
    """
    return min(max(get_loader_core_count() // process_count, 1), MAX_THREAD_COUNT)


def choose_prefetch_count(thread_count: int, batch_bytes: int) -> int:
    """Returns how many threads may each hold a batch within the memory budget.

    Args:
        thread_count: The upper bound.
        batch_bytes: The size of one batch.
    """
    max_batch_count = _get_memory_budget() // max(batch_bytes, 1) - CONSUMER_BATCH_COUNT
    return max(min(thread_count, max_batch_count), 1)


def choose_process_count(batch_seconds: float, batch_count: int) -> int:
    """Returns the number of worker processes to start, or zero to load in threads.

    Args:
        batch_seconds: The CPU time to load one batch.
        batch_count: The number of batches to load.
    """
    core_count = get_loader_core_count()
    exceeds_startup_cost = batch_seconds * batch_count >= MIN_CPU_SECONDS_FOR_PROCESSES
    if core_count < MIN_CORES_FOR_PROCESSES or not exceeds_startup_cost:
        return 0
    process_count = min(
        core_count,
        _MAX_PROCESSES_PER_ACCELERATOR * resources.get_host_usage().accelerator_count,
        int(batch_seconds / _MIN_STEP_SECONDS),
    )
    return process_count if process_count > 1 else 0


def shrink_to_memory(
    size: PoolSize, batch_bytes: int, pickle_bytes: int, shared_bytes: int
) -> PoolSize:
    """Returns `size` with the largest process count that fits the memory budget.

    Args:
        size: The requested pool size.
        batch_bytes: The size of one batch.
        pickle_bytes: The size of the pickled reader, which each process copies.
        shared_bytes: The size of the reader's arrays, which all processes share.

    Raises:
        MemoryError: If two processes do not fit.
    """
    budget_bytes = _get_memory_budget() - shared_bytes
    process_bytes = _INTERPRETER_BYTES + _OBJECT_BYTES_PER_PICKLED_BYTE * pickle_bytes
    if size.max_chunks_per_batch == 1:  # A process builds a full batch, and then copies it.
        process_bytes += batch_bytes
    for process_count in range(size.process_count, 1, -1):
        size = dataclasses.replace(size, process_count=process_count)
        slot_bytes = (size.prefetch_count + CONSUMER_BATCH_COUNT) * batch_bytes
        if process_count * process_bytes + slot_bytes <= budget_bytes:
            return size
    raise MemoryError("two loader processes and their batches exceed the memory budget")


def _get_memory_budget() -> int:
    process_count = resources.get_host_usage().processes_per_host
    return int(_MEMORY_FRACTION * resources.get_available_memory() / process_count)
