"""Runs a method's sampler against a proxy source, to produce batches of references."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from data_pipelines.common.types import HostBatch
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.loader import (
    BatchSampler,
    Sampler,
    Source,
    Workers,
    load_step_group,
    training_batches,
)
from data_pipelines.resident.references import Table, is_reference
from data_pipelines.resident.videos import ResidentVideoSource, sample_references
from vidjax import distributed

_MAX_STEPS_PER_GATHER = 32
_MAX_GATHER_BYTES = 2**26
_PIXEL_ACCESS_REASON = "the method's sampler uses the frames on the host"


class UncacheableError(Exception):
    """The training set cannot be kept in device memory. The message gives the reason."""


@dataclasses.dataclass(frozen=True)
class BatchStream:
    """The arguments that determine this host's training batches.

    Attributes:
        source: The training examples.
        sample: The method's sampler.
        batch_size: The global batch size.
        seed: The seed of the shuffling and the sampling.
        rows: This host's rows of each global batch.
        workers: The workers that load the batches.
    """

    source: Source
    sample: Sampler | BatchSampler
    batch_size: int
    seed: int
    rows: slice
    workers: Workers

    def load_batches(self, steps: range) -> Generator[HostBatch]:
        """Yields this host's rows of each batch, as host arrays.

        Args:
            steps: The training steps to load.
        """
        return training_batches(
            self.source,
            self.sample,
            self.batch_size,
            steps=steps,
            seed=self.seed,
            rows=self.rows,
            workers=self.workers,
        )


class ResidentBatchSource(Source, Protocol):
    """The result of a source's `make_resident_source`: a proxy that returns table references."""

    def get_table(self, name: str) -> Table:
        """Returns a table that a batch references.

        Args:
            name: The `table` field of a reference.
        """


class Planner(NamedTuple):
    """The tables to cache, and a generator of the references that each step gathers.

    Attributes:
        tables: The tables to load, by name.
        steps_per_gather: The number of steps whose batches one gather produces.
        plan_steps: Yields the references of each group of `steps_per_gather` steps, or None if the
            sampler accessed an example's pixels.
        example_references: The references of one group of steps.
        steps_per_table_pass: The step count at which streaming has read as much data as the tables
            contain.
    """

    tables: dict[str, Table]
    steps_per_gather: int
    plan_steps: Callable[[range], Generator[HostBatch | None]]
    example_references: HostBatch
    steps_per_table_pass: float


def make_planner(stream: BatchStream, batch_bytes_per_device: int) -> Planner:
    """Returns a planner that reproduces the batches of `stream` as references.

    Args:
        stream: The definition of the batches.
        batch_bytes_per_device: The size of one batch per device, which limits `steps_per_gather`.

    Raises:
        UncacheableError: If the sampler's batches cannot be gathered on the devices.
    """
    source, sample = stream.source, stream.sample
    if type(source) is VideoSource and not isinstance(sample, BatchSampler):
        return _make_video_planner(stream, ResidentVideoSource(source), sample)
    # Ignores an inherited method, since a subclass may read its examples differently.
    make_resident_source = vars(type(source)).get("make_resident_source")
    if make_resident_source and isinstance(sample, BatchSampler) and sample.is_rowwise:
        step_count = min(max(_MAX_GATHER_BYTES // batch_bytes_per_device, 1), _MAX_STEPS_PER_GATHER)
        return _make_batch_planner(stream, make_resident_source(source), sample, step_count)
    raise UncacheableError("the method has its own source or batch sampler")


def _make_video_planner(
    stream: BatchStream, source: ResidentVideoSource, sample: Sampler
) -> Planner:
    try:
        example = sample_references(sample, source, 0, np.random.default_rng(0))
    except Exception as error:  # If the sampler itself is at fault, streaming reports it.
        raise UncacheableError(_PIXEL_ACCESS_REASON) from error
    if not (references := _find_references(example)):
        raise UncacheableError("the method's sampler does not return the source's frames")
    planning_sample = functools.partial(_try_sample_references, sample, example)
    planning_stream = dataclasses.replace(stream, source=source, sample=planning_sample)

    def plan_steps(steps: range) -> Generator[HostBatch | None]:
        with contextlib.closing(planning_stream.load_batches(steps)) as batches:
            for batch, is_valid in batches:
                yield batch if is_valid.all() else None

    frames_per_step = stream.batch_size * sum(reference.starts.size for reference in references)
    tables = {reference.table: source.get_table(reference.table) for reference in references}
    (batch,) = plan_steps(range(1))
    if any(distributed.gather_json_values(batch is None)):
        raise UncacheableError(_PIXEL_ACCESS_REASON)
    return Planner(
        tables=tables,
        steps_per_gather=1,
        plan_steps=plan_steps,
        example_references=batch,
        steps_per_table_pass=source.frame_count / frames_per_step,
    )


def _try_sample_references(
    sample: Sampler,
    placeholder: Any,
    source: ResidentVideoSource,
    index: int,
    rng: np.random.Generator,
) -> tuple[Any, bool]:
    try:
        return sample_references(sample, source, index, rng), True
    except Exception:  # The batch is then streamed, which raises again if the sampler has a bug.
        return placeholder, False


def _make_batch_planner(
    stream: BatchStream, source: ResidentBatchSource, sample: BatchSampler, step_count: int
) -> Planner:
    """Plans several steps per call, since a step takes less time than a call's overhead."""

    def plan_steps(steps: range) -> Generator[HostBatch | None]:
        for start in steps[::step_count]:
            group = range(start, start + step_count)
            yield load_step_group(
                source, sample, stream.batch_size, stream.seed, stream.rows, group
            )

    (batch,) = plan_steps(range(1))
    tables = {node.table: source.get_table(node.table) for node in _find_references(batch)}
    return Planner(
        tables=tables,
        steps_per_gather=step_count,
        plan_steps=plan_steps,
        example_references=batch,
        steps_per_table_pass=len(source) / stream.batch_size,
    )


def _find_references(tree: Any) -> list[Any]:
    return list(filter(is_reference, jax.tree.leaves(tree, is_leaf=is_reference)))
