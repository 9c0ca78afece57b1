"""Detects which hosts share a directory, and distributes work across processes."""

import contextlib
import contextvars
import io
import itertools
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from etils import epath
from jax.experimental import multihost_utils

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.storage import filesystem
from vidjax.distributed.coordination import (
    barrier,
    check_same_across_processes,
    gather_json_values,
    get_process_count,
    get_process_index,
    is_primary_process,
)

ArrayOrError = np.ndarray | UnreadableVideoError
_RESULTS_PER_GATHER = 16
_VISIBILITY_RETRY_DELAYS_SECONDS = (0, 1, 4)
_is_sharding_enabled = contextvars.ContextVar("is_sharding_enabled", default=False)


def check_shared_directory(directory: epath.Path) -> None:
    """Raises InputError unless all hosts share `directory`. A pod's local disks are not shared.

    Args:
        directory: The run directory.
    """
    if get_process_count() == 1:
        return
    if host_indices := find_hosts_without_access(directory, should_retry=True):
        hosts = format_truncated_list([str(index) for index in host_indices])
        raise InputError(
            f"{directory} is not shared between host 0 and host {hosts}. Set "
            f"{format_parameter('workdir')} to a directory that all hosts share, such as "
            "gs://BUCKET/runs/a or a path on a network file system."
        )


def find_hosts_without_access(directory: epath.Path, should_retry: bool = False) -> list[int]:
    """Returns the indices of the hosts that cannot see the primary process's `directory`.

    Args:
        directory: The directory to test. The primary process creates it if it is missing.
        should_retry: If True, retries, since a network file system may list a new file late.
    """
    with _create_marker_file(directory, is_writer=is_primary_process()) as marker_names:
        for delay_seconds in _VISIBILITY_RETRY_DELAYS_SECONDS if should_retry else (0,):
            time.sleep(delay_seconds)
            if all(
                is_visible := gather_json_values(_is_marker_visible(directory, marker_names[0]))
            ):
                break
    return [host for host in range(get_process_count()) if not is_visible[host]]


@contextlib.contextmanager
def run_leader_first(directory: epath.Path) -> Iterator[None]:
    """Runs the context's body on one host before the other hosts that share `directory`.

    Args:
        directory: The body's output directory. The other hosts reuse the leader's files in it.
    """
    if get_process_count() == 1:
        yield
        return
    with _create_marker_file(directory, is_writer=True) as marker_names:
        is_leader = not any(
            _is_marker_visible(directory, marker_name)
            for marker_name in marker_names[: get_process_index()]
        )
    if not is_leader:
        barrier()
        filesystem.invalidate_listings(directory)
    yield
    if is_leader:
        barrier()


@contextlib.contextmanager
def enable_work_sharding() -> Iterator[None]:
    """Lets `map_across_processes` shard its work. Every process must make the same calls inside."""
    token = _is_sharding_enabled.set(get_process_count() > 1)
    try:
        yield
    finally:
        _is_sharding_enabled.reset(token)


def map_across_processes[Item](
    compute_results: Callable[[Sequence[Item]], Iterable[ArrayOrError]], items: Sequence[Item]
) -> Iterator[ArrayOrError]:
    """Yields the result for each of `items`, in order, on every process.

    Inside `enable_work_sharding`, each process computes only a shard of the results.

    Args:
        compute_results: Returns one array, or one error, per item of its argument.
        items: The inputs, which must be the same on every process.
    """
    if not _is_sharding_enabled.get():
        yield from compute_results(items)
        return
    check_same_across_processes({"the number of videos": len(items)})
    local_items = items[get_process_index() :: get_process_count()]
    local_results = iter(compute_results(local_items) if local_items else ())
    for _ in range(0, len(items), _RESULTS_PER_GATHER * get_process_count()):
        chunks = _all_gather_results([*itertools.islice(local_results, _RESULTS_PER_GATHER)])
        for row in itertools.zip_longest(*chunks):
            yield from (result for result in row if result is not None)
    next(local_results, None)  # Runs a generator to completion.


def _all_gather_results(results: Sequence[ArrayOrError]) -> list[list[ArrayOrError]]:
    """Returns each process's results. The device interconnect is faster than the coordinator."""
    buffer = io.BytesIO()
    np.savez(buffer, *(str(x) if isinstance(x, UnreadableVideoError) else x for x in results))
    byte_counts = gather_json_values(buffer.tell())
    # Padding to a power of two limits the number of shapes to compile.
    padded = buffer.getvalue().ljust(1 << max(byte_counts).bit_length())
    rows = multihost_utils.process_allgather(np.frombuffer(padded, np.uint8))
    archives = (
        np.load(io.BytesIO(row[:byte_count]))
        for row, byte_count in zip(rows, byte_counts, strict=True)
    )
    return [
        [UnreadableVideoError(str(x)) if x.dtype.kind == "U" else x for x in archive.values()]
        for archive in archives
    ]


@contextlib.contextmanager
def _create_marker_file(directory: epath.Path, is_writer: bool) -> Iterator[list[str]]:
    """Creates a temporary hidden file if `is_writer`, and yields every host's marker name."""
    marker_path = directory / f".host-{secrets.token_hex(8)}"
    if is_writer:
        filesystem.make_directory(directory)
        marker_path.write_bytes(b"")
    try:
        yield gather_json_values(marker_path.name)
        barrier()
    finally:
        if is_writer:
            marker_path.unlink()


def _is_marker_visible(directory: epath.Path, marker_name: str) -> bool:
    filesystem.invalidate_listings(directory)
    return (directory / marker_name).exists()
