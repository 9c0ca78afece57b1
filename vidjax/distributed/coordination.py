"""Exchanges small values between processes through the JAX coordinator's key-value store.

A device collective would time out while one host prepares data for hours. These functions have no
timeout, and every process must make the same calls in the same order.
"""

import itertools
import json
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax._src import distributed  # Its key-value store has no public API. Orbax uses it too.

from data_pipelines.common.errors import InputError, format_truncated_list

_MIN_POLL_SECONDS = 0.002
_MAX_POLL_SECONDS = 0.5
_BACKOFF_FACTOR = 1.5
_round_counter = itertools.count()


def get_process_count() -> int:
    """Returns the number of JAX processes."""
    return jax.process_count()


def get_process_index() -> int:
    """Returns the index of this process, from 0."""
    return jax.process_index()


def is_primary_process() -> bool:
    """Returns whether this is process 0, which writes the outputs."""
    return get_process_index() == 0


def is_coordinator() -> bool:
    """Returns whether this process runs the coordination service.

    A TPU slice indexes its hosts by topology, so this need not be the primary process.
    """
    return distributed.global_state.service is not None


def set_value(topic: str, key: str | int, value: str) -> None:
    """Sets or overwrites an entry of the coordinator's key-value store.

    Args:
        topic: The prefix that groups entries for `get_topic_entries`.
        key: The entry's key within `topic`.
        value: The text to store.
    """
    _get_client().key_value_set(f"vidjax/{topic}/{key}", value, allow_overwrite=True)


def get_topic_entries(topic: str) -> dict[str, str]:
    """Returns the current entries of a topic by key, without blocking.

    Args:
        topic: The prefix that was passed to `set_value`.
    """
    entries = _get_client().key_value_dir_get(f"vidjax/{topic}/")
    return {key.rpartition("/")[2]: value for key, value in entries}


def gather_json_values[Value](value: Value) -> list[Value]:
    """Returns `value` from every process, ordered by process index. Blocks until all have called.

    Args:
        value: A JSON-serializable value. With several processes, tuples come back as lists.
    """
    return exchange_json_values(value, get_process_index(), get_process_count())


def exchange_json_values[Value](
    value: Value, process_index: int, process_count: int
) -> list[Value]:
    """Does the same as `gather_json_values`, but does not initialize JAX's devices.

    Args:
        value: A JSON-serializable value.
        process_index: The index of this process, from 0.
        process_count: The number of processes.
    """
    if process_count == 1:
        return [value]
    round_id = next(_round_counter)
    set_value(f"values/{round_id}", process_index, json.dumps(value))
    set_value(f"arrived/{round_id}", process_index, "")
    poll_seconds = _MIN_POLL_SECONDS
    while len(get_topic_entries(f"arrived/{round_id}")) < process_count:
        poll_seconds = min(_BACKOFF_FACTOR * poll_seconds, _MAX_POLL_SECONDS)
        time.sleep(poll_seconds)
    payloads = get_topic_entries(f"values/{round_id}")
    if process_index == 0:  # Every process has finished reading round_id - 1.
        for topic in "values", "arrived":
            _get_client().key_value_delete(f"vidjax/{topic}/{round_id - 1}/")
    return [json.loads(payloads[str(index)]) for index in range(process_count)]


def barrier() -> None:
    """Blocks until every process has called it."""
    gather_json_values(None)


def check_same_across_processes(values: Mapping[str, object]) -> None:
    """Raises InputError on every process if any value differs from the primary process's.

    Processes with different inputs would deadlock, or mix their results.

    Args:
        values: JSON-serializable values, by the name that the error message shows.
    """
    expected, *other_values = gather_json_values(dict(values))
    for process_index, actual in enumerate(other_values, 1):
        names = sorted(name for name in expected | actual if expected.get(name) != actual.get(name))
        if names:
            raise InputError(
                f"Host {process_index} differs from host 0 in {format_truncated_list(names)}. "
                "Use the same command, vidjax version and files on every host."
            )


def run_on_primary[Value](function: Callable[[], Value]) -> Value:
    """Calls `function` on the primary process only, and returns its result on every process.

    Args:
        function: Returns a JSON-serializable value. The other processes block until it does.
    """
    result: Any = function() if is_primary_process() else None
    return gather_json_values(result)[0]


def _get_client() -> Any:
    return distributed.global_state.client
