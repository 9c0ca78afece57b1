"""Loader processes, and the slots of shared memory that they fill.

Each process is a new interpreter. A fork would hang once JAX has run, and the "spawn" start method
of `multiprocessing` would run the user's script again, which fails if it has no `__main__` guard.
"""

import contextlib
import functools
import itertools
import mmap
import multiprocessing
import os
import pickle
import queue
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from multiprocessing.connection import Connection

import jax
import numpy as np

from data_pipelines.common.errors import TransientError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.common.shared_memory import BatchLayout, create_shared_file, dump_shared
from data_pipelines.common.sizing import CONSUMER_BATCH_COUNT, PoolSize
from data_pipelines.common.types import HostBatch
from data_pipelines.common.worker_process import BatchReader, Reply, Task, run_worker

_WORKER_CODE = (
    f"import sys, {run_worker.__module__} as worker; worker.run_worker(*map(int, sys.argv[1:]))"
)
_WORKER_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    # glibc would return each example's arrays to the kernel, and fault their pages in again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


class WorkerStartError(Exception):
    """The reader cannot be copied to another process."""


class WorkerPool:
    """Loads batches in other processes. `close` may be called while another thread starts it."""

    size: PoolSize

    def __init__(self, reader: BatchReader, layout: BatchLayout | None) -> None:
        """Initializes the pool without starting any process.

        Args:
            reader: Loads a batch by index.
            layout: The layout of a slot, or None to transfer every batch as a pickle.
        """
        self._reader = reader
        self._layout = layout
        self._idle_connections: queue.SimpleQueue[Connection] = queue.SimpleQueue()
        self._leased_slots: list[int] = []
        self._has_warned = False
        self._lock = threading.Lock()
        self.is_closed = False
        self._processes: list[subprocess.Popen[bytes]] = []
        self._dispatcher = ThreadPoolExecutor(1)  # `start` sets the final thread count.

    def start(self, choose_size: Callable[[int, int], PoolSize]) -> None:
        """Starts the processes, and waits until each has loaded the reader.

        Args:
            choose_size: Accepts the size in bytes of the pickled reader, which each process
                copies, and of its arrays, which they all share.

        Raises:
            WorkerStartError: If the reader cannot be pickled or unpickled.
        """
        with create_shared_file() as reader_file, create_shared_file() as slots_file:
            try:
                ranges = dump_shared((self._reader, self._layout), reader_file)
            except Exception as error:  # An object's `__reduce__` can raise anything.
                raise WorkerStartError(f"{type(error).__name__}: {error}") from error
            pickle_bytes = ranges[0][1]
            self.size = size = choose_size(pickle_bytes, ranges[-1][1] - pickle_bytes)
            slot_count = size.prefetch_count + CONSUMER_BATCH_COUNT
            self._free_slots = list(range(slot_count))
            if self._layout:
                slots_file.truncate(slot_count * self._layout.byte_count)
                self._slots = mmap.mmap(slots_file.fileno(), 0)
            descriptors = reader_file.fileno(), slots_file.fileno()
            processes = [self._spawn_worker(*descriptors) for _ in range(size.process_count)]
        with _translate_connection_errors():
            for connections in processes:
                connections[0].send(ranges)
            for connections in processes:
                if error_text := connections[0].recv().error:
                    raise WorkerStartError(error_text.splitlines()[-1])
        for connection in itertools.chain(*zip(*processes, strict=True)):
            self._idle_connections.put(connection)
        with self._lock_while_open():
            self._dispatcher = ThreadPoolExecutor(self._idle_connections.qsize(), "loader")

    def submit(self, batch_index: int) -> Callable[[], HostBatch]:
        """Schedules a batch, and returns a function that waits for it and returns it.

        Args:
            batch_index: The batch to load. At most `size.prefetch_count` may be pending.
        """
        slot_index = self._free_slots.pop()
        chunks: list[slice | None] = [None]
        if self._layout and self._reader.load_examples:
            row_count, chunk_count = self._layout.shapes[0][0], self.size.chunks_per_batch
            boundaries = (row_count * index // chunk_count for index in range(chunk_count + 1))
            chunks = list(itertools.starmap(slice, itertools.pairwise(boundaries)))
        tasks = (Task(batch_index, slot_index, rows) for rows in chunks)
        futures = [self._dispatcher.submit(self._run_task, task) for task in tasks]
        return functools.partial(self._collect_batch, batch_index, slot_index, futures)

    def close(self) -> None:
        """Cancels the pending batches and kills the processes."""
        with self._lock:
            self.is_closed = True
            self._dispatcher.shutdown(wait=False, cancel_futures=True)
            for process in self._processes:
                process.kill()
            for process in self._processes:
                process.wait()

    def _spawn_worker(self, reader_fd: int, slots_fd: int) -> list[Connection]:
        """Starts a process, and returns a connection to each of its threads."""
        pipes = [multiprocessing.Pipe() for _ in range(self.size.threads_per_process)]
        descriptors = [reader_fd, slots_fd, *(child_end.fileno() for _, child_end in pipes)]
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with self._lock_while_open():
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _WORKER_CODE, *map(str, [os.getpid(), *descriptors])],
                stdin=subprocess.DEVNULL,
                env=os.environ | _WORKER_ENVIRONMENT | {"PYTHONPATH": python_path},
                pass_fds=descriptors,
                process_group=0,  # Only the parent receives Ctrl-C.
            )
            self._processes.append(process)
        for _, child_end in pipes:
            child_end.close()
        return [parent_end for parent_end, _ in pipes]

    @contextlib.contextmanager
    def _lock_while_open(self) -> Iterator[None]:
        with self._lock:
            if self.is_closed:
                raise CancelledError
            yield

    def _run_task(self, task: Task) -> Reply:
        connection = self._idle_connections.get()
        try:
            with _translate_connection_errors():
                connection.send(task)
                return connection.recv()
        finally:
            self._idle_connections.put(connection)

    def _collect_batch(
        self, batch_index: int, slot_index: int, futures: list[Future[Reply]]
    ) -> HostBatch:
        replies = [future.result() for future in futures]
        if self._layout and all(reply == Reply() for reply in replies):
            return self._lease_slot(self._layout, slot_index)
        self._free_slots.append(slot_index)
        if pickled_batch := replies[0].pickled_batch:
            return pickle.loads(pickled_batch)
        # If the data or the sampler caused the error, reloading raises the original exception.
        batch = self._reader.load_batch(batch_index)
        if not self._has_warned:
            self._has_warned = True
            error_text = next(reply.error for reply in replies if reply.error)
            log.warning("A loader process failed, so the main process took over:\n%s", error_text)
        return batch

    def _lease_slot(self, layout: BatchLayout, slot_index: int) -> HostBatch:
        """Returns views of the slot, which is reused once they are all garbage-collected.

        A consumer that keeps more than `CONSUMER_BATCH_COUNT` batches gets copies.
        """
        offset = slot_index * layout.byte_count
        buffer = np.frombuffer(self._slots, np.uint8, layout.byte_count, offset)
        if len(self._leased_slots) < CONSUMER_BATCH_COUNT:
            self._leased_slots.append(slot_index)
            weakref.finalize(
                buffer, _release_slot, slot_index, self._free_slots, self._leased_slots
            )
        else:
            buffer = buffer.copy()
            self._free_slots.append(slot_index)
        return jax.tree.unflatten(layout.structure, layout.make_views(buffer))


def _release_slot(slot_index: int, free_slots: list[int], leased_slots: list[int]) -> None:
    """Frees a slot from any thread. Appending first ensures that `submit` finds a free slot."""
    free_slots.append(slot_index)
    leased_slots.remove(slot_index)


@contextlib.contextmanager
def _translate_connection_errors() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise TransientError(
            "A loader process died, possibly because it ran out of memory. Run the same command "
            "to resume from the last checkpoint. If the error recurs, set a lower "
            f"{format_config_key('loader.processes')}."
        ) from error
