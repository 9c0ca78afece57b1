"""Runs jobs in processes: they compile concurrently, and are timed one at a time."""

import contextlib
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any

WaitForTurn = Callable[[], None]
Job = Callable[[WaitForTurn], Any]
"""Prepares, calls its argument, and then runs exclusively until it returns its result."""


class JobError(Exception):
    """A job has failed, or the time limit has passed."""


class Scheduler:
    """Starts jobs ahead of time, and grants the machine to one of them at a time."""

    def __init__(self, jobs: Mapping[str, Job], max_process_count: int, deadline: float) -> None:
        """`jobs` start in their order. `deadline` is a value of `time.monotonic`."""
        self._queued = dict(jobs)
        self._running: dict[str, tuple[Any, Connection]] = {}
        self._max_process_count = max_process_count
        self._deadline = deadline

    def run_job(self, name: str) -> Any:
        """Returns a job's result. Every other job is suspended during its turn."""
        if time.monotonic() >= self._deadline:
            raise JobError("the time limit has passed")
        while self._queued and len(self._running) < self._max_process_count:
            self._start_job(next(iter(self._queued)))
        if name in self._queued:
            self._start_job(name)
        process, connection = self._running.pop(name)
        try:
            self._receive(connection)
            self._signal_jobs(signal.SIGSTOP)
            connection.send(None)
            return self._receive(connection)
        finally:
            _kill_process_group(process)
            self._signal_jobs(signal.SIGCONT)

    def close(self) -> None:
        """Kills the jobs that are still running."""
        for process, _ in self._running.values():
            _kill_process_group(process)

    def _start_job(self, name: str) -> None:
        context = multiprocessing.get_context("spawn")
        connection, child_connection = context.Pipe()
        process = context.Process(
            target=_run_job_process, args=(self._queued.pop(name), child_connection)
        )
        process.start()
        self._running[name] = process, connection

    def _receive(self, connection: Connection) -> Any:
        if not connection.poll(max(self._deadline - time.monotonic(), 0)):
            raise JobError("the time limit has passed")
        try:
            message = connection.recv()
        except EOFError:
            raise JobError("its process has died") from None
        if isinstance(message, JobError):
            raise message
        return message

    def _signal_jobs(self, signal_number: int) -> None:
        for process, _ in self._running.values():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal_number)


def _kill_process_group(process: Any) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.join()


def _run_job_process(job: Job, connection: Connection) -> None:
    os.setpgrp()  # Its own workers are then suspended and killed with it.
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def wait_for_turn() -> None:
        connection.send(None)
        connection.recv()

    try:
        connection.send(job(wait_for_turn))
    except Exception as error:
        traceback.print_exc()
        connection.send(JobError(repr(error).partition("\n")[0][:200]))
