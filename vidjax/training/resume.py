"""Finds the checkpoint to resume from, and checks that the command matches the stored run."""

import copy
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.types import PathLike
from vidjax import distributed
from vidjax.configuration import Config
from vidjax.models import ModelSpec
from vidjax.runs import checkpoints
from vidjax.runs.compatibility import check_resumable
from vidjax.runs.run_directory import RunDirectory, RunRecord
from vidjax.training import run_writer
from vidjax.training.memory import list_microbatch_counts
from vidjax.training.sharding_mode import ShardingChoice


class ResumeState(NamedTuple):
    """The step at which training continues, and the options that it continues with.

    The stored `microbatch_count` and `use_remat` are reused, since other values would change the
    floating-point rounding.

    Attributes:
        step: The number of completed steps.
        microbatch_count: The number of microbatches, or None to choose it.
        use_remat: Whether to rematerialize activations, or None to choose.
        results: The stored results if the run is already finished, or else None.
    """

    step: int
    microbatch_count: int | None
    use_remat: bool | None
    results: dict[str, Any] | None = None


class LatestCheckpoint(NamedTuple):
    """The newest valid checkpoint of a run.

    Attributes:
        step: The checkpoint's step, or 0 if the run has none.
        items: The checkpoint's items by name.
        corrupt_steps: The steps of the newer checkpoints that failed to load.
    """

    step: int
    items: dict[str, checkpoints.CheckpointItem]
    corrupt_steps: list[int]


def inherit_view_protocol(
    config: Config, run_directory: RunDirectory, user_keys: Collection[str]
) -> Config | None:
    """Returns `config` with the center crops of a run that format version 1 stored without views.

    The run keeps its scores. Its `eval.views` stays unset, so `predict` covers the whole frame.

    Args:
        config: The config of the current command.
        run_directory: The run to resume, which need not exist.
        user_keys: The config keys that the caller has set. `eval.views` replaces the protocol.

    Returns:
        The updated copy, or None if `config` applies unchanged.
    """
    if "views" not in config.eval or "eval.views" in user_keys:
        return None
    stored = distributed.run_on_primary(
        lambda: run_directory.read_config() if run_directory.has_run() else {}
    )
    if "eval.crops" not in stored or stored.get("eval.views"):
        return None
    config = copy.deepcopy(config)
    crop_count = config.eval.crops or stored["eval.crops"]
    config.eval.update(views=None, crops=crop_count, paper_crops=None)
    return config


def inherit_annotation_mode(config: Config, run_directory: RunDirectory, data: PathLike) -> Config:
    """Returns `config` with the `data.infer_annotations` of the run to resume, if it has started.

    Args:
        config: The config of the current command.
        run_directory: The run to resume, which need not exist.
        data: The path of the data.
    """
    if distributed.run_on_primary(
        lambda: (
            not (run_directory.has_run() and any(checkpoints.list_steps(run_directory)))
            or run_directory.read_record().infers_annotations(data)
        )
    ):
        return config
    config = copy.deepcopy(config)
    config.data.infer_annotations = False
    return config


def read_latest_checkpoint(
    run_directory: RunDirectory, choose_sharding: Callable[[Any, Any], ShardingChoice]
) -> LatestCheckpoint:
    """Returns the newest valid checkpoint. Every process must call it, and reads its own shards.

    Args:
        run_directory: The run to read.
        choose_sharding: Maps the shapes of the parameters and of the other state to a plan.

    Raises:
        InputError: If the run has checkpoints and all of them are corrupt.
    """
    add_shardings = functools.partial(run_writer.add_shardings, choose_sharding)
    causes: dict[int, str] = {}
    for step in reversed(distributed.run_on_primary(lambda: checkpoints.list_steps(run_directory))):
        try:
            items = checkpoints.read_checkpoint_items(run_directory, step, add_shardings)
            return LatestCheckpoint(step, items, list(causes))
        except checkpoints.CorruptCheckpointError as error:
            causes[step] = checkpoints.describe_cause(error.__cause__)
    if causes:
        raise InputError(
            f"Every checkpoint in {run_directory.checkpoint_directory} is corrupt "
            f"({causes[max(causes)]}). Restore them from a backup, or move them elsewhere to "
            "restart training."
        )
    return LatestCheckpoint(0, {}, [])


def prepare_run_directory(
    run_directory: RunDirectory, record: RunRecord, spec: ModelSpec, latest: LatestCheckpoint
) -> ResumeState:
    """Initializes a new run, or validates a stored run and renames its corrupt checkpoints.

    Args:
        run_directory: The run directory, which this process must have locked.
        record: The record that the current command defines.
        spec: The model specification, which is stored for a new run.
        latest: The result of `read_latest_checkpoint`.

    Raises:
        InputError: If `record` cannot resume or extend the stored run.
    """
    step = latest.step
    results = run_directory.read_results()
    if step or results:
        stored = run_directory.read_record()
        check_resumable(run_directory, stored, record, step)
    if not step:
        run_directory.delete_results()
        run_directory.write_record(record)
        run_directory.write_model_spec(spec)
        return ResumeState(0, record.microbatch_count, record.use_remat)
    for corrupt_step in latest.corrupt_steps:
        log.warning(
            "The checkpoint at step %d is corrupt, and was renamed to %s. Falling back to step %d.",
            corrupt_step,
            checkpoints.rename_corrupt_checkpoint(run_directory, corrupt_step),
            step,
        )
    has_current_results = (
        results and results.get("steps") == step and _can_reuse_evaluation(stored, record)
    )
    if has_current_results and step == record.step_count:
        log.info("%s is finished already.", run_directory.path)
        return ResumeState(step, microbatch_count=None, use_remat=None, results=results)
    log.info("Resuming %s at step %d of %d.", run_directory.path, step, record.step_count)
    is_stored_count_valid = stored.microbatch_count in list_microbatch_counts(
        record.config["batch_size"], None
    )
    microbatch_count = record.microbatch_count or (
        stored.microbatch_count if is_stored_count_valid else None
    )
    if stored.microbatch_count not in (None, microbatch_count):
        log.warning(
            "The run no longer uses microbatches=%d, so BatchNorm statistics and contrastive "
            "negatives are computed over a different number of examples.",
            stored.microbatch_count,
        )
    should_reuse_remat = record.use_remat is None and microbatch_count == stored.microbatch_count
    return ResumeState(
        step, microbatch_count, stored.use_remat if should_reuse_remat else record.use_remat
    )


def _can_reuse_evaluation(stored: RunRecord, requested: RunRecord) -> bool:
    if not requested.config["eval.final"]:
        return True
    keys = (
        "eval.clips",
        "eval.views",
        "eval.crops",
        "eval.squeeze",
        "eval.paper_crops",
        "eval.final",
        "eval.thorough",
    )
    return all(stored.config.get(key) == requested.config.get(key) for key in keys)
