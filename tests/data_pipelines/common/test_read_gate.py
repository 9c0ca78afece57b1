"""Tests that `ReadGate` serializes fast reads and lets stalled reads overlap."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from data_pipelines.common.read_gate import ReadGate


def enter_gate(gate):
    with gate.enter():
        return "entered"


def test_read_gate_blocks_second_thread_until_released():
    gate = ReadGate(stall_seconds=600)
    with ThreadPoolExecutor(1) as pool:
        with gate.enter():
            future = pool.submit(enter_gate, gate)
            with pytest.raises(TimeoutError):
                future.result(timeout=0.05)
        assert future.result(timeout=60) == "entered"


def test_read_gate_admits_second_thread_when_holder_stalls():
    gate = ReadGate()
    with ThreadPoolExecutor(1) as pool, gate.enter():
        assert pool.submit(enter_gate, gate).result(timeout=60) == "entered"
