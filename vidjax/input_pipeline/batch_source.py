"""Chooses between streaming the training batches and gathering them from device memory."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator

import humanize
import jax

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.common.types import HostBatch
from data_pipelines.resident.references import RowReference, is_reference
from vidjax import distributed
from vidjax.distributed import devices
from vidjax.input_pipeline.device_cache import DeviceCache
from vidjax.input_pipeline.planning import BatchStream, Planner, UncacheableError, make_planner
from vidjax.runtime import backend, exit_status

BatchGetter = Callable[[], HostBatch]
"""Returns a batch on the devices. It may launch a collective, so every host must call it."""

_MAX_ROW_COUNT = 2**31 - 2**16  # Row indices are int32, and a range may extend past the last row.
_MAX_MEMORY_FRACTION = 0.8
"""The usable fraction of free memory. Evaluation during training may need more than a step."""
_RESERVED_GATHER_COUNT = 6
"""The gathered batches in flight and the gather's temporaries, in multiples of its output."""


def open_cached_batches(
    stream: BatchStream, steps: range, cache_mode: str, example_batch: HostBatch, free_bytes: float
) -> Generator[BatchGetter] | None:
    """Fills the device cache and returns the batches of `steps`; or None, to stream them.

    Args:
        stream: The definition of the batches, which are the same with and without the cache.
        steps: The steps that remain.
        cache_mode: The value of `config.loader.cache`.
        example_batch: Any global batch of `stream`, for its size.
        free_bytes: The memory per device that the training step does not use.

    Raises:
        InputError: If `cache_mode` is "device" and the training set cannot be cached.
    """
    if cache_mode != "off":
        try:
            cache, planner = _fill_cache(stream, steps, cache_mode, example_batch, free_bytes)
            return _gather_batches(stream, steps, cache, planner)
        except UncacheableError as error:
            if cache_mode == "device":
                raise InputError(
                    f"{format_config_key('loader.cache', 'device')} is not possible, since "
                    f"{error}. Set {format_config_key('loader.cache', 'auto')}."
                ) from error
            log.info("Streaming the training set, since %s.", error)
    return None


def _fill_cache(
    stream: BatchStream, steps: range, cache_mode: str, example_batch: HostBatch, free_bytes: float
) -> tuple[DeviceCache, Planner]:
    if cache_mode == "auto" and backend.get_backend().is_cpu:
        raise UncacheableError("a CPU's device memory is the host's")
    device_count = jax.device_count()
    free_bytes = min(distributed.gather_json_values(_MAX_MEMORY_FRACTION * free_bytes))
    batch_bytes = math.ceil(
        sum(leaf.nbytes for leaf in jax.tree.leaves(example_batch)) / device_count
    )
    planner = make_planner(stream, batch_bytes)
    if cache_mode == "auto" and len(steps) < planner.steps_per_table_pass:
        raise UncacheableError(f"the remaining {len(steps):,} steps read less than all of it")
    stripe_count = choose_stripe_count(planner, batch_bytes, free_bytes, device_count)
    log.info(
        "Keeping the training set in device memory: %s%s, of %s available per device.",
        _format_bytes(_count_table_bytes(planner)),
        f" sharded over {stripe_count} devices" if stripe_count > 1 else "",
        _format_bytes(free_bytes),
    )
    cache = DeviceCache(devices.get_mesh(all_hosts=True), stripe_count)
    try:
        for name, table in planner.tables.items():
            cache.load_table(name, table, stream.workers)
    except Exception as error:
        if distributed.get_process_count() > 1 or not exit_status.is_out_of_memory(error):
            raise
        cache.arrays.clear()
        raise UncacheableError("other programs use the device's memory") from error
    return cache, planner


def choose_stripe_count(
    planner: Planner, batch_bytes: int, free_bytes: float, device_count: int
) -> int:
    """Returns the minimum number of devices that can hold one copy of the tables.

    Args:
        planner: The tables, and an example of the references to them.
        batch_bytes: The size of one batch per device.
        free_bytes: The available memory per device.
        device_count: The total number of devices. The result divides it.

    Raises:
        UncacheableError: If the tables do not fit on all devices together.
    """
    if any(table.row_count > _MAX_ROW_COUNT for table in planner.tables.values()):
        raise UncacheableError(f"it has more than {_MAX_ROW_COUNT:,} rows of pixels or features")
    table_bytes = _count_table_bytes(planner)
    gather_bytes = batch_bytes * planner.steps_per_gather
    nodes = jax.tree.leaves(planner.example_references, is_leaf=is_reference)
    has_single_rows = any(isinstance(node, RowReference) for node in nodes)
    for stripe_count in range(1, device_count + 1):
        # A single row is requested from every stripe, since the devices do not know its owner.
        exchange_bytes = 2 * gather_bytes * stripe_count if has_single_rows else 0
        reserved_bytes = _RESERVED_GATHER_COUNT * gather_bytes + exchange_bytes
        has_capacity = table_bytes / stripe_count + reserved_bytes <= free_bytes
        if has_capacity and device_count % stripe_count == 0:
            return stripe_count
    raise UncacheableError(
        f"its {_format_bytes(table_bytes)} do not fit in the {_format_bytes(free_bytes)} that are "
        f"available on each of {device_count} devices"
    )


def _gather_batches(
    stream: BatchStream, steps: range, cache: DeviceCache, planner: Planner
) -> Generator[BatchGetter]:
    step_count = planner.steps_per_gather
    example_references = devices.shard_batch(planner.example_references, all_hosts=True)
    gather = cache.gather.lower(cache.arrays, example_references, step_count).compile()

    def get_streamed_batch(batch: HostBatch) -> HostBatch:
        # Other hosts may be in the gather collective, and need this host's stripes.
        gather(cache.arrays, example_references)
        return batch

    def iter_batch_getters() -> Generator[BatchGetter]:
        plans = devices.prefetch_to_devices(planner.plan_steps(steps), all_hosts=True)
        with contextlib.closing(plans):
            for start, references in zip(steps[::step_count], plans, strict=True):
                if references is None:
                    (batch,) = stream.load_batches(range(start, start + 1))
                    batch = devices.shard_batch(batch, all_hosts=True)
                    yield functools.partial(get_streamed_batch, batch)
                    continue
                group = _BatchGroup(functools.partial(gather, cache.arrays, references))
                for offset in range(min(step_count, steps.stop - start)):
                    yield functools.partial(group.get_batch, offset)

    return iter_batch_getters()


class _BatchGroup:
    """The batches of consecutive steps, which one call gathers when the first is needed."""

    def __init__(self, gather: Callable[[], list[HostBatch]]) -> None:
        self._gather = gather
        self._batches: list[HostBatch] = []

    def get_batch(self, offset: int) -> HostBatch:
        self._batches = self._batches or self._gather()
        return self._batches[offset]


def _count_table_bytes(planner: Planner) -> int:
    return sum(table.row_count * table.row_bytes for table in planner.tables.values())


def _format_bytes(byte_count: float) -> str:
    return humanize.naturalsize(max(byte_count, 0))
