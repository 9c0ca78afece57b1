"""Builds run records, and compares them to decide whether a command can resume a stored run."""

import hashlib
import itertools
import math
import re
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.datasets.dataset import Dataset, ExampleSource, ShardedSource
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.splits.holdout import AUTOMATIC_HOLDOUT_NAME
from data_pipelines.storage import cache, filesystem
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.storage.serialization import encode_record
from vidjax import distributed
from vidjax.configuration import Config
from vidjax.configuration.defaults import RESUME_MUTABLE_KEYS
from vidjax.runs.leakage import TrainingDigests
from vidjax.runs.run_directory import DataRecord, RunDirectory, RunRecord, WarmStartRecord
from vidjax.runs.source_digest import compute_source_digest

_HOST_SPECIFIC_KEY_PREFIXES = ("loader.", "recipe", "data.subset")
_METHOD_CODE_KEY = "method_code"
_TRAINING_DURATION_KEYS = ("steps", "epochs", "fewest_steps")
_VERSION_1_DEFAULTS = (
    ("data.video_feature", None),
    ("data.holdout_fraction", None),
    ("data.holdout_fraction", 0.1),
    ("optimizer.layer_decay", 1.0),
    ("optimizer.frozen_blocks", 0),
    ("optimizer.average_decay", 0.0),
)
"""The keys that version 1 runs lack, with the values that those runs imply."""


def make_data_record(data: Dataset) -> DataRecord:
    """Returns the record that identifies a dataset's contents.

    Args:
        data: The dataset. Videos, shards and NumPy arrays are recorded with their digests.
    """
    videos: dict[str, list[Any]] = {}
    for role, source in ("train", data.train), ("eval", data.eval):
        if isinstance(source, VideoSource):
            videos |= {
                video.id: [role, list(video.labels), video.digest] for video in source.videos
            }
        elif isinstance(source, ShardedSource):
            videos |= {
                f"{name} ({role})": [role, [], fingerprint]
                for name, fingerprint in source.compute_fingerprints().items()
            }
        elif isinstance(source, np.ndarray):
            videos[f"the {role} array"] = [role, [], hashlib.sha256(source.tobytes()).hexdigest()]
    holdout_digests = np.empty(0, np.uint64)
    is_automatic = data.eval_split == AUTOMATIC_HOLDOUT_NAME
    if (
        is_automatic
        and isinstance(data.eval, ShardedSource)
        and isinstance(data.eval, ExampleSource)
    ):
        holdout_digests = np.unique(data.eval.digests)
    origin = encode_record(data.origin) if data.origin else None
    return DataRecord(
        origin=origin,
        classes=list(data.classes),
        train_size=len(data.train),
        eval_size=len(data.eval),
        videos=videos,
        holdout_digests=holdout_digests,
    )


def make_run_record(
    config: Config,
    data: Dataset,
    warm_start: WarmStartRecord | None,
    training_digests: TrainingDigests,
) -> RunRecord:
    """Returns the record of the run that `config` and `data` define.

    Args:
        config: The final config. If `config.steps` is unset, `config.epochs` sets the length.
        data: The training and evaluation data.
        warm_start: The warm-start source, or None for random initialization.
        training_digests: The videos that this run and its warm-start sources train on.
    """
    step_count = config.steps or max(
        math.ceil(config.epochs * len(data.train) / config.batch_size), config.fewest_steps
    )
    data_record = make_data_record(data)
    flat_config = config.to_flat_dict()
    if source_digest := compute_source_digest(config.method):
        flat_config[_METHOD_CODE_KEY] = source_digest
    return RunRecord(
        config=flat_config,
        step_count=step_count,
        data=data_record,
        microbatch_count=config.microbatches,
        warm_start=warm_start,
        training_digests=training_digests,
        use_remat=config.remat,
    )


def check_same_run_across_processes(record: RunRecord) -> None:
    """Raises InputError if the config, the warm-start source or the data differs between hosts.

    Args:
        record: This process's run record.
    """
    if distributed.get_process_count() == 1:
        return
    values = {
        key: value
        for key, value in record.config.items()
        if not key.startswith(_HOST_SPECIFIC_KEY_PREFIXES)
    }
    values |= {format_parameter("init"): record.warm_start and record.warm_start.fingerprint}
    values |= {"the data": cache.compute_fingerprint([record.data.videos, record.data.classes])}
    values |= {"the data's size": [record.data.train_size, record.data.eval_size]}
    distributed.check_same_across_processes(values)


def make_warm_start_record(
    run_directory: RunDirectory, record: RunRecord, step: int
) -> WarmStartRecord:
    """Returns the record that identifies a checkpoint as the warm-start source of another run.

    Args:
        run_directory: The source run.
        record: The source run's record.
        step: The checkpoint's step.
    """
    parent_fingerprint = record.warm_start and record.warm_start.fingerprint
    identity = [
        get_immutable_config(record),
        record.step_count,
        step,
        record.data.videos,
        parent_fingerprint,
    ]
    return WarmStartRecord(
        str(run_directory.path), cache.compute_fingerprint(identity), compute_experiment_id(record)
    )


def compute_experiment_id(record: RunRecord) -> str:
    """Returns a fingerprint that is equal for runs that differ only in their seed or split.

    Args:
        record: The run's record.
    """
    config = {key: value for key, value in get_immutable_config(record).items() if key != "seed"}
    data = record.data.origin["path"] if record.data.origin else record.data.videos
    duration_values = [record.config.get(key) for key in _TRAINING_DURATION_KEYS]
    return cache.compute_fingerprint(
        [
            config,
            duration_values,
            data,
            record.config["data.subset"],
            record.warm_start and record.warm_start.experiment_id,
        ]
    )


def get_immutable_config(record: RunRecord) -> dict[str, Any]:
    """Returns the config values that affect the trained weights, by dotted key.

    The step count is compared separately. The recorded videos determine the split, the subset and
    the annotations.

    Args:
        record: The run's record.
    """
    return {
        key: value
        for key, value in record.config.items()
        if key.split(".")[0] not in (*RESUME_MUTABLE_KEYS, *_TRAINING_DURATION_KEYS)
        and key not in ("data.split", "data.subset", "data.infer_annotations")
        and (key, value) not in _VERSION_1_DEFAULTS
    }


def find_default_run_directory(
    name: str, make_record: Callable[[RunRecord], RunRecord]
) -> RunDirectory:
    """Returns the first of runs/NAME, runs/NAME-2, ... that holds this run, or else an unused one.

    Args:
        name: The base name. Characters other than word characters and dots become hyphens.
        make_record: Returns the record of the requested run, given a stored run that it may resume.
    """
    stem = re.sub(r"[^\w.]+", "-", name)
    parent_directory = to_absolute_path("runs")
    existing_paths = [
        path
        for path in filesystem.list_children(parent_directory)
        if re.fullmatch(rf"{re.escape(stem)}(-\d+)?", path.name)
    ]
    for run_directory in map(RunDirectory, sorted(existing_paths)):
        try:
            stored = run_directory.read_record()
        except (InputError, OSError):
            continue
        requested = make_record(stored)
        if stored.step_count == requested.step_count and not _list_run_differences(
            stored, requested
        ):
            return run_directory
    names = itertools.chain([stem], (f"{stem}-{index}" for index in itertools.count(2)))
    return next(
        run_directory
        for name in names
        if (run_directory := RunDirectory(parent_directory / name)).is_unused()
    )


def check_resumable(
    run_directory: RunDirectory, stored: RunRecord, requested: RunRecord, step: int
) -> None:
    """Raises InputError for any change that affects the result, except extending a finished run.

    Args:
        run_directory: The run to resume.
        stored: The record in `run_directory`.
        requested: The record that the current command defines.
        step: The step of the newest valid checkpoint.
    """
    differences = _list_run_differences(stored, requested)
    is_extension = step == stored.step_count < requested.step_count
    if requested.step_count != stored.step_count and not is_extension:
        differences.append(
            f"length: {stored.step_count} steps, now {requested.step_count} (only a finished run "
            f"can be extended, and this one is at step {step})"
        )
    if differences:
        lines = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(
            f"{run_directory.path} holds a run that differs from this one:{lines}\nRevert these "
            f"changes to resume it, or choose another {format_parameter('workdir')}."
        )


def list_data_differences(stored: DataRecord, requested: DataRecord) -> list[str]:
    """Returns one line per type of difference between two datasets. Equal datasets give none.

    Args:
        stored: The record of the data that a run was trained on.
        requested: The record of the current data.
    """
    common_ids = sorted(stored.videos.keys() & requested.videos.keys())
    ids_by_change = {
        "videos added": sorted(requested.videos.keys() - stored.videos.keys()),
        "videos removed": sorted(stored.videos.keys() - requested.videos.keys()),
    }
    # The changes are in the order of a video's fields: role, labels and digest.
    field_changes = ("videos in another split", "videos relabeled", "videos changed")
    for field_index, change in enumerate(field_changes):
        ids_by_change[change] = [
            video_id
            for video_id in common_ids
            if stored.videos[video_id][field_index] != requested.videos[video_id][field_index]
        ]
    differences = [
        f"{change}: {format_truncated_list(ids)}" for change, ids in ids_by_change.items() if ids
    ]
    if differences:
        return differences
    value_pairs = {
        "train_size": (stored.train_size, requested.train_size),
        "eval_size": (stored.eval_size, requested.eval_size),
        "classes": (stored.classes, requested.classes),
    }
    return [
        f"{key}: {reprlib.repr(stored_value)}, now {reprlib.repr(requested_value)}"
        for key, (stored_value, requested_value) in value_pairs.items()
        if stored_value != requested_value
    ]


def _list_run_differences(stored: RunRecord, requested: RunRecord) -> list[str]:
    stored_config = get_immutable_config(stored)
    requested_config = get_immutable_config(requested)
    differences = []
    source_digests = {
        config.pop(_METHOD_CODE_KEY, None) for config in (stored_config, requested_config)
    }
    if len(source_digests - {None}) > 1:
        differences.append(
            "the method's code (if the edit does not affect training, set "
            f"{_METHOD_CODE_KEY} to null in config.json)"
        )
    differences += [
        f"{key}: {stored_config.get(key)}, now {requested_config.get(key)}"
        for key in sorted(stored_config.keys() | requested_config.keys())
        if stored_config.get(key) != requested_config.get(key)
    ]
    stored_fingerprint = stored.warm_start and stored.warm_start.fingerprint
    requested_fingerprint = requested.warm_start and requested.warm_start.fingerprint
    if stored_fingerprint != requested_fingerprint:
        stored_path = stored.warm_start.path if stored.warm_start else None
        requested_path = requested.warm_start.path if requested.warm_start else None
        change = "with different weights" if stored_path == requested_path else requested_path
        differences.append(f"{format_parameter('init')}: {stored_path}, now {change}")
    return differences + list_data_differences(stored.data, requested.data)
