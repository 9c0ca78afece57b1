"""Tests that loader processes return the same batches as threads, and exit on close."""

import contextlib
import itertools
import logging
import os
import threading
import time

import numpy as np
import psutil
import pytest

from data_pipelines.common import sizing
from data_pipelines.common.errors import InputError
from data_pipelines.loader import Workers, prefetch_map, training_batches

SOURCE = np.arange(100, 110)
UNBOUNDED_STEPS = range(10**9)


def draw_example(source, index, rng):
    return {"value": source[index], "noise": rng.random((2, 3), np.float32)}


def load_in_one_thread(steps):
    return list(training_batches(SOURCE, draw_example, 5, steps, workers=Workers(threads=1)))


def list_worker_processes():
    children = psutil.Process().children()
    return [child for child in children if "worker_process" in str(child.cmdline())]


def read_until_logged(batches, caplog, text):
    results = []
    for batch in itertools.islice(batches, 3000):
        results.append(batch)
        if text in caplog.text:
            return results
        time.sleep(0.1)
    raise AssertionError(f"'{text}' is not in the log: {caplog.text}")


@pytest.fixture
def large_host(monkeypatch, caplog):
    monkeypatch.setattr(sizing, "choose_process_count", lambda *_: 2)
    caplog.set_level(logging.INFO, "vidjax")


def test_processes_take_over_with_same_batches_when_host_is_large(large_host, caplog):
    local_calls = []

    def record_call(*arguments):
        local_calls.append(None)
        return draw_example(*arguments)

    with contextlib.closing(training_batches(SOURCE, record_call, 5, UNBOUNDED_STEPS)) as batches:
        actual = read_until_logged(batches, caplog, "Loading in 2 processes")
        actual += itertools.islice(batches, 4 * sizing.MAX_THREAD_COUNT)
        call_count = len(local_calls)
        actual += itertools.islice(batches, 20)  # Retained batches must not be overwritten.
        assert len(local_calls) == call_count
        assert len(list_worker_processes()) == 2
    assert list_worker_processes() == []
    np.testing.assert_equal(actual, load_in_one_thread(range(len(actual))))


@pytest.mark.parametrize("cause", ["cannot pickle", "different values"])
def test_loader_keeps_threads_when_sampler_depends_on_its_process(large_host, caplog, cause):
    lock = threading.Lock() if cause == "cannot pickle" else contextlib.nullcontext()

    def get_pid(*_):
        with lock:
            return os.getpid()

    with contextlib.closing(training_batches(SOURCE, get_pid, 5, UNBOUNDED_STEPS)) as batches:
        actual = read_until_logged(batches, caplog, cause) + list(itertools.islice(batches, 20))
    assert set(np.ravel(actual)) == {os.getpid()}


def test_loader_starts_no_process_when_threads_are_explicit(large_host):
    calls = []
    list(prefetch_map(lambda index: calls.append(index) or np.zeros(1), range(50), Workers(2)))
    assert sorted(calls) == list(range(50))


def test_explicit_processes_reuse_slots_and_return_results_of_any_type():
    def load_result(index):
        if index == 40:
            raise InputError("bad video")
        return "skipped" if index == 7 else np.array([index, os.getpid()])

    results = prefetch_map(load_result, range(50), Workers(threads=2, processes=1))
    next(results)
    (worker,) = list_worker_processes()
    addresses = set()
    for index in range(1, 40):
        result = next(results)
        np.testing.assert_equal(result, "skipped" if index == 7 else [index, worker.pid])
        if index != 7:
            addresses.add(result.ctypes.data)
    assert len(addresses) <= 4 + sizing.CONSUMER_BATCH_COUNT
    with pytest.raises(InputError, match="bad video"):
        next(results)
    assert list_worker_processes() == []


def test_explicit_processes_raise_when_sampler_cannot_be_pickled():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"loader\.processes=1 requires a picklable source"):
        list(prefetch_map(lambda _: lock.locked(), range(3), Workers(processes=1)))
