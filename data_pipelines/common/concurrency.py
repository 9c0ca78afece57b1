"""Parallel maps over shards and over streams."""

import contextlib
import os
import queue
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from typing import Any

import joblib

from data_pipelines.common.errors import TransientError
from data_pipelines.common.resources import get_core_count

# Threads beyond this count contend for the GIL in the Python code between library calls.
_MAX_THREAD_COUNT = 4
_MAX_PREFETCHED_STREAMS = 16
_END_OF_STREAM = object()
_SHUTDOWN_TIMEOUT_SECONDS = 1.0
# A caller that is itself a worker process cannot exit until its idle workers have exited.
_IDLE_WORKER_TIMEOUT_SECONDS = 10
_PARENT_POLL_SECONDS = 0.1
_thread_state = threading.local()


def map_shards[Result](
    function: Callable[..., Result],
    jobs: Sequence[tuple[Any, ...]],
    worker_count: int,
    use_processes: bool = False,
) -> Generator[Result]:
    """Calls `function(*job)` for every job in parallel, and yields results in completion order.

    Processes come from joblib, which neither forks (a fork hangs once JAX has run) nor re-runs
    the user's script (which breaks a script without a `__main__` guard).

    Args:
        function: The function to call. It must be picklable if it runs in processes.
        jobs: The positional arguments of each call.
        worker_count: The maximum number of concurrent calls.
        use_processes: If True, uses processes even when `worker_count` is low enough for threads.

    Raises:
        TransientError: If a worker process dies.
    """
    worker_count = max(min(worker_count, len(jobs)), 1)
    cancel_event = threading.Event()
    if worker_count <= _MAX_THREAD_COUNT and not use_processes:
        options: dict[str, object] = {"backend": "threading"}
        calls = (joblib.delayed(_run_cancellable)(cancel_event, function, job) for job in jobs)
    else:
        options = {
            "backend": "loky",
            "initializer": exit_with_parent,
            "initargs": (os.getpid(),),
            "idle_worker_timeout": _IDLE_WORKER_TIMEOUT_SECONDS,
        }
        calls = (joblib.delayed(function)(*job) for job in jobs)
    pool = joblib.Parallel(worker_count, return_as="generator_unordered", batch_size=1, **options)
    try:
        yield from pool(calls)
    except BrokenExecutor:
        raise TransientError(
            "A worker process died, possibly because it ran out of memory. Completed work is "
            "saved, so run the same command again. If the error recurs, use fewer workers."
        ) from None
    finally:
        cancel_event.set()


def raise_if_cancelled() -> None:
    """Raises CancelledError if the `map_shards` call that runs this thread has ended.

    A thread cannot be killed, so a long job must call this periodically.
    """
    if (cancel_event := getattr(_thread_state, "cancel_event", None)) and cancel_event.is_set():
        raise CancelledError


def _run_cancellable[Result](
    cancel_event: threading.Event, function: Callable[..., Result], job: tuple[Any, ...]
) -> Result:
    _thread_state.cancel_event = cancel_event
    try:
        return function(*job)
    finally:
        _thread_state.cancel_event = None


def exit_with_parent(parent_pid: int) -> None:
    """Makes this worker process ignore SIGINT, and exit when its parent dies.

    Args:
        parent_pid: The process ID of the parent, which handles SIGINT.
    """

    def monitor_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=monitor_parent, daemon=True).start()


def prefetch_streams[Item, Result](
    make_stream: Callable[[Item], Iterable[Result]], items: Sequence[Item], buffer_size: int
) -> Generator[Iterator[Result]]:
    """Yields each item's stream in order, while threads prefetch the following streams.

    Args:
        make_stream: Returns the stream of an item. Its errors are raised in the consumer.
        items: The items.
        buffer_size: The maximum number of prefetched results per stream.
    """
    closed_event = threading.Event()

    def fill_buffer(item: Item, buffer: queue.Queue[Any]) -> None:
        try:
            for result in make_stream(item):
                buffer.put(result)
                if closed_event.is_set():
                    return
            buffer.put(_END_OF_STREAM)
        except BaseException as error:
            buffer.put(error)

    # Threads are reused, because a thread's first HDR frame takes seconds to convert.
    def run_jobs() -> None:
        for job in iter(jobs.get, None):
            if not closed_event.is_set():
                fill_buffer(*job)

    def drain_buffer(buffer: queue.Queue[Any]) -> Iterator[Result]:
        while (result := buffer.get()) is not _END_OF_STREAM:
            if isinstance(result, BaseException):
                raise result
            yield result

    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
    buffers: deque[queue.Queue[Any]] = deque()
    thread_count = min(min(get_core_count(), _MAX_PREFETCHED_STREAMS) + 1, len(items))
    threads = [threading.Thread(target=run_jobs, daemon=True) for _ in range(thread_count)]
    for thread in threads:
        thread.start()
    try:
        for index in range(len(items)):
            for item in items[index + len(buffers) : index + thread_count]:
                buffers.append(queue.Queue(buffer_size))
                jobs.put((item, buffers[-1]))
            yield drain_buffer(buffers[0])
            buffers.popleft()
    finally:
        closed_event.set()
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        for _ in threads:
            jobs.put(None)
        for buffer in buffers:  # Unblocks each producer, which returns after its next `put`.
            with contextlib.suppress(queue.Empty):
                while True:
                    buffer.get_nowait()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
