"""Exits every process when one fails, dies or receives a signal, so that none blocks forever."""

import atexit
import contextlib
import itertools
import json
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterator
from typing import NoReturn

import jax

from vidjax.distributed.coordination import (
    barrier,
    get_process_count,
    get_process_index,
    get_topic_entries,
    is_coordinator,
    is_primary_process,
    set_value,
)
from vidjax.distributed.topology import publish_host_usage
from vidjax.runtime import exit_status, signals
from vidjax.runtime.exit_status import ExitStatus, HostError

HEARTBEAT_TIMEOUT_SECONDS = 80.0
"""A host with no heartbeat for this long is dead. After 100 s, JAX aborts with a stack dump."""
_POLL_SECONDS = 0.25
_SHUTDOWN_TIMEOUT_SECONDS = 5.0
_COORDINATOR_EXIT_DELAY_SECONDS = 2.0
_EVENT_TOPIC = "events"
_SHUTDOWN_TOPIC = "shutdown"
_CONNECTION_ERROR_PATTERN = re.compile("Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED")
_monitor_ids = itertools.count()
_monitor_lock = threading.Lock()
"""Held by the outermost `monitor_failures` context."""
_exit_lock = threading.Lock()
"""Never released, so that only one thread reports a failure."""


@contextlib.contextmanager
def monitor_failures() -> Iterator[None]:
    """Propagates errors and signals between processes while the context is active.

    An exception propagates normally on this process, and makes the others exit with its message.
    A signal is forwarded to the primary process, which may have to save a checkpoint first.
    """
    if get_process_count() == 1:
        publish_host_usage()
    if get_process_count() == 1 or not _monitor_lock.acquire(blocking=False):
        yield
        return
    finished = threading.Event()
    signal_handler = signals.DeferredSignalHandler()
    monitor_thread = threading.Thread(
        target=_poll_coordinator, args=(next(_monitor_ids), finished), daemon=True
    )
    with signals.handle_signals(signal_handler if is_primary_process() else _forward_signal):
        try:
            with signal_handler.allow_interrupt():
                monitor_thread.start()
                publish_host_usage()
                yield
                barrier()
        except BaseException as error:
            cause = str(error).partition("\n")[0]
            is_from_xla = isinstance(error, jax.errors.JaxRuntimeError)
            is_disconnected = is_from_xla and _CONNECTION_ERROR_PATTERN.search(cause)
            reported_error = error
            if is_disconnected:
                reported_error = HostError(f"A host has died or lost its connection ({cause}).")
            _publish_failure(
                exit_status.get_exit_status(reported_error)
                or ExitStatus(1, f"{type(error).__name__}: {error}")
            )
            if is_disconnected:
                raise reported_error from error
            raise
        finally:
            finished.set()
    monitor_thread.join()
    _monitor_lock.release()


def _forward_signal(_signal_number: int) -> None:
    set_value(_EVENT_TOPIC, "stop", "")


def _poll_coordinator(monitor_id: int, finished: threading.Event) -> None:
    """Sends heartbeats, checks those of the next process, and handles failure and stop events."""
    peer_index = (get_process_index() + 1) % get_process_count()
    has_delivered_stop = False
    last_heartbeat: dict[str, str] = {}
    last_heartbeat_time = time.monotonic()
    for heartbeat_index in itertools.count():
        try:
            set_value(f"beats/{monitor_id}/{get_process_index()}", "count", str(heartbeat_index))
            events = get_topic_entries(_EVENT_TOPIC)
            heartbeat = get_topic_entries(f"beats/{monitor_id}/{peer_index}")
        except jax.errors.JaxRuntimeError:
            _exit_with_error(HostError("The coordinator has died or is unreachable."))
        if "failure" in events:
            _exit_with_remote_failure(events["failure"])
        if "stop" in events and is_primary_process() and not has_delivered_stop:
            has_delivered_stop = True
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
        if heartbeat != last_heartbeat or not heartbeat:
            last_heartbeat = heartbeat
            last_heartbeat_time = time.monotonic()
        elif time.monotonic() - last_heartbeat_time > HEARTBEAT_TIMEOUT_SECONDS:
            _exit_with_error(HostError(f"Host {peer_index} has died or is unreachable."))
        if finished.wait(_POLL_SECONDS):
            return


def _publish_failure(status: ExitStatus) -> None:
    """Publishes `status`, unless another process failed first and so caused this failure."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        if earlier_failure := get_topic_entries(_EVENT_TOPIC).get("failure"):
            _exit_with_remote_failure(earlier_failure)
    _exit_lock.acquire()
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        set_value(_EVENT_TOPIC, "failure", json.dumps([get_process_index(), *status]))
    _acknowledge_shutdown()
    # This handler runs before JAX's exit handler, which waits for every process.
    atexit.register(_flush_and_exit, status.code)


def _exit_with_error(error: HostError) -> NoReturn:
    status = exit_status.get_exit_status(error)
    assert status
    _publish_failure(status)
    print(f"vidjax: {status.message}", file=sys.stderr)
    _flush_and_exit(status.code)


def _exit_with_remote_failure(failure: str) -> NoReturn:
    """Exits immediately, since the main thread may be in a collective that is not interruptible."""
    _exit_lock.acquire()
    process_index, exit_code, message = json.loads(failure)
    print(f"\nvidjax: Host {process_index}: {message}", file=sys.stderr)
    _acknowledge_shutdown()
    _flush_and_exit(exit_code)


def _acknowledge_shutdown() -> None:
    """Makes the coordinator exit last, since JAX aborts any process that outlives it."""
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        set_value(_SHUTDOWN_TOPIC, get_process_index(), "")
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        while (
            is_coordinator()
            and len(get_topic_entries(_SHUTDOWN_TOPIC)) < get_process_count()
            and time.monotonic() < deadline
        ):
            time.sleep(_POLL_SECONDS)
    if is_coordinator():
        time.sleep(_COORDINATOR_EXIT_DELAY_SECONDS)


def _flush_and_exit(exit_code: int) -> NoReturn:
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)
