"""Writes prepared shards on Apache Beam, with the same `write_shard` as the local worker pool."""

import contextlib
import functools
import shlex
from collections.abc import Generator, Sequence
from typing import Any

from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.preparation import manifest
from data_pipelines.preparation.manifest import ShardIndex
from data_pipelines.preparation.pipeline import ShardPlan, ShardWriter
from data_pipelines.preparation.shard_writer import VideoTask, stat_source_files, write_shard
from data_pipelines.storage import filesystem

# Beam's default runner, Prism, is a binary that Beam would download and start.
_DEFAULT_RUNNER = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"


def make_beam_writer(options: str | Sequence[str]) -> ShardWriter:
    """Returns a writer that runs a Beam pipeline.

    Args:
        options: Beam's pipeline options, as a list of arguments or a string to split like a shell.

    Raises:
        InputError: If Beam is not installed, or `options` are invalid.
    """
    try:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
    except ImportError:
        raise InputError(
            f"{format_parameter('beam')} needs Apache Beam. Install vidjax with its [beam] extra."
        ) from None
    try:
        arguments = shlex.split(options) if isinstance(options, str) else list(options)
        if arguments and not arguments[0].startswith("--"):
            raise ValueError(f"'{arguments[0]}' is not an option, such as --runner=DataflowRunner")
        pipeline_options = PipelineOptions(arguments)
        standard_options = pipeline_options.view_as(StandardOptions)
        standard_options.runner = standard_options.runner or _DEFAULT_RUNNER
        return functools.partial(_write_shards, beam.Pipeline(options=pipeline_options))
    except (ValueError, ImportError) as error:
        raise InputError(
            f"The options of {format_parameter('beam')} are invalid: {error}"
        ) from None


def _write_shards(
    pipeline: Any, directory: epath.Path, plan: ShardPlan, short_side: int
) -> Generator[tuple[str, ShardIndex]]:
    """Runs the pipeline, then reads the shard indexes, since a pipeline returns no values."""
    import apache_beam as beam

    jobs = [(str(directory / name), tasks, short_side) for name, tasks in plan.items()]
    _ = (
        pipeline
        | "Plan" >> beam.Create(jobs)
        | "Write shards" >> beam.MapTuple(write_shard_on_worker)
    )
    try:
        _run_pipeline(pipeline)
    except Exception as error:  # Each runner raises its own types, with the worker's traceback.
        if isinstance(error.__context__, KeyboardInterrupt):  # Beam also wraps interrupts.
            raise error.__context__ from None
        cause = (str(error).strip() or repr(error)).splitlines()[-1]
        raise InputError(
            f"The Beam pipeline failed: {cause}\nFinished shards are kept, and the same command "
            "resumes from them."
        ) from error
    yield from manifest.read_shards(manifest.read_index, directory, list(plan)).items()


def _run_pipeline(pipeline: Any) -> None:
    job = pipeline.run()
    try:
        job.wait_until_finish()
    except KeyboardInterrupt:  # A job on a cluster would keep running after this process exits.
        with contextlib.suppress(NotImplementedError):
            job.cancel()
        raise


def write_shard_on_worker(path: str, tasks: list[VideoTask], short_side: int) -> None:
    """Writes one shard, after checking that this worker can access its inputs and output.

    Without the check, a worker that lacks a mount would skip valid videos as missing.

    Args:
        path: The shard's path.
        tasks: The videos to store.
        short_side: The maximum length of the frames' shorter side, in pixels.
    """
    shard_path = epath.Path(path)
    remedy = "Use a bucket, or mount the directory at the same path on every worker."
    if not filesystem.is_file(str(shard_path.parent / manifest.MANIFEST_FILENAME)):
        raise InputError(f"A worker cannot access {shard_path.parent}. {remedy}")
    for task in tasks:
        if sum(version.size for version in stat_source_files(task.entry)) != task.source_bytes:
            raise InputError(
                f"A worker cannot access {task.entry.path}, or its size has changed. {remedy}"
            )
    write_shard(shard_path, tasks, short_side, thread_count=1)
