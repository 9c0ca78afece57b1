"""The main function of a loader process, which writes batches into shared memory."""

import dataclasses
import mmap
import os
import signal
import threading
import traceback
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import cloudpickle
import jax
import numpy as np

from data_pipelines.common.concurrency import exit_with_parent
from data_pipelines.common.shared_memory import BatchLayout, load_shared
from data_pipelines.common.types import HostBatch


@dataclasses.dataclass(frozen=True)
class BatchReader:
    """Loads batches by index. The same index always returns the same batch.

    Attributes:
        load_batch: Returns the batch with the given index.
        load_examples: Returns the examples in a slice of a batch's rows, so that several
            processes can load one batch. None if batches cannot be split.
        is_remote: Whether loading waits for a network.
    """

    load_batch: Callable[[int], HostBatch]
    load_examples: Callable[[int, slice], Iterable[Any]] | None = None
    is_remote: bool = False


class Task(NamedTuple):
    """A request to load rows of a batch into a slot of shared memory.

    Attributes:
        batch_index: The batch to load.
        slot_index: The destination slot.
        rows: The rows to load, or None for the full batch.
    """

    batch_index: int
    slot_index: int
    rows: slice | None


class Reply(NamedTuple):
    """A worker's response. An empty reply acknowledges startup or a completed task.

    Attributes:
        pickled_batch: A batch that does not match the slot's layout.
        error: The traceback of a failure.
    """

    pickled_batch: bytes | None = None
    error: str | None = None


def run_worker(parent_pid: int, reader_fd: int, slots_fd: int, *connection_fds: int) -> None:
    """Runs the tasks of each connection in a separate thread, until the parent closes them.

    Args:
        parent_pid: The process ID of the parent.
        reader_fd: The descriptor of the file that holds the pickled reader and batch layout.
        slots_fd: The descriptor of the file that holds the batch slots.
        *connection_fds: The descriptor of each thread's connection to the parent.
    """
    exit_with_parent(parent_pid)
    # A scheduler sends SIGTERM to every process, and the parent needs batches until it has saved.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connections = [Connection(descriptor) for descriptor in connection_fds]
    try:
        reader, layout = load_shared(reader_fd, connections[0].recv())
        slots = np.frombuffer(mmap.mmap(slots_fd, 0), np.uint8) if layout else np.empty(0)
    except Exception:
        connections[0].send(Reply(error=traceback.format_exc()))
        return
    views = list(map(layout.make_views, slots.reshape(-1, layout.byte_count))) if layout else []

    def run_task(task: Task) -> Reply:
        if task.rows is not None:
            examples = reader.load_examples(task.batch_index, task.rows)
            for row, example in enumerate(examples, task.rows.start):
                _write_example(example, layout, views[task.slot_index], row)
            return Reply()
        batch = reader.load_batch(task.batch_index)
        if layout is None or BatchLayout.from_batch(batch) != layout:
            return Reply(pickled_batch=cloudpickle.dumps(batch))
        for view, leaf in zip(views[task.slot_index], jax.tree.leaves(batch), strict=True):
            view[...] = leaf
        return Reply()

    connections[0].send(Reply())
    for connection in connections[1:]:
        threading.Thread(target=_serve_connection, args=(connection, run_task)).start()
    _serve_connection(connections[0], run_task)


def _serve_connection(connection: Connection, run_task: Callable[[Task], Reply]) -> None:
    try:
        while True:
            task = connection.recv()
            try:
                reply = run_task(task)
            except Exception:
                reply = Reply(error=traceback.format_exc())
            connection.send(reply)
    finally:
        os._exit(0)


def _write_example(example: Any, layout: BatchLayout, views: list[np.ndarray], row: int) -> None:
    leaves, structure = jax.tree.flatten(example)
    arrays = list(map(np.asarray, leaves))
    actual = structure, [(x.shape, x.dtype) for x in arrays]
    expected = layout.structure, [(x.shape[1:], x.dtype) for x in views]
    if actual != expected:
        raise ValueError(f"Expected the first batch's example layout, {expected}, got {actual}.")
    for view, array in zip(views, arrays, strict=True):
        view[row] = array
