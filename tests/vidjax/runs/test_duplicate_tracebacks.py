"""Tests the filters for tracebacks that threads print after a failed checkpoint operation."""

import asyncio
import logging
import sys

import pytest
import tensorstore

from vidjax.runs.duplicate_tracebacks import suppress_duplicate_tracebacks


def complete_operation_after_loop_closes():
    promise, future = tensorstore.Promise.new()
    loop = asyncio.new_event_loop()
    task = loop.create_task(asyncio.wait_for(future, None))
    loop.run_until_complete(asyncio.sleep(0))
    task._log_destroy_pending = False
    loop.close()
    promise.set_result(1)


@pytest.mark.parametrize(("is_installed", "expected_count"), [(False, 1), (True, 0)])
def test_late_tensorstore_callback_is_silent_when_filters_are_installed(
    monkeypatch, is_installed, expected_count
):
    errors = []
    monkeypatch.setattr(sys, "unraisablehook", errors.append)
    monkeypatch.setattr(logging.getLogger("absl"), "filters", [])
    if is_installed:
        suppress_duplicate_tracebacks.__wrapped__()
    complete_operation_after_loop_closes()
    assert len(errors) == expected_count
