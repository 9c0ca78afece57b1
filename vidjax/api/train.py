"""Implements `vidjax.train`."""

import contextlib
import copy
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.datasets.dataset import Dataset, ExampleSource
from data_pipelines.datasets.resplitting import make_folds
from data_pipelines.storage.paths import to_absolute_path
from vidjax import distributed
from vidjax.api.datasets import open_config_dataset
from vidjax.api.report import write_run_report
from vidjax.configuration import Config, check_config, load_config, make_demo_config
from vidjax.evaluation.cross_validation import summarize_folds
from vidjax.inference.registry import get_config_family
from vidjax.methods import find_built_in_method
from vidjax.reporting.html import Report
from vidjax.runs.checkpoints import list_steps
from vidjax.runs.compatibility import (
    check_same_run_across_processes,
    find_default_run_directory,
    make_run_record,
)
from vidjax.runs.holdout import inherit_holdout, restore_holdout
from vidjax.runs.leakage import TrainingDigests
from vidjax.runs.run_directory import REPORT_FILE_NAME, RunDirectory, RunRecord
from vidjax.runtime import backend
from vidjax.training.memory import list_microbatch_counts
from vidjax.training.optimizer import check_optimizer
from vidjax.training.profiling import parse_profile_steps
from vidjax.training.resume import inherit_annotation_mode, inherit_view_protocol
from vidjax.training.trainer import run_training
from vidjax.training.warm_start import WarmStartSource


@dataclass(frozen=True)
class Run:
    """A finished run. It is path-like, so every function that takes a run directory accepts it.

    Attributes:
        path: The run directory.
        results: The final metrics by name, as in results.json.
    """

    path: epath.Path
    results: dict[str, Any]

    @property
    def report(self) -> Report:
        """The run's report.html, which a notebook displays inline."""
        return Report(self.path / REPORT_FILE_NAME)

    def __fspath__(self) -> str:
        return str(self.path)


@distributed.monitor_failures()
def train(
    config: Config | str,
    data: PathLike | Dataset | None = None,
    workdir: PathLike | None = None,
    init: PathLike | None = None,
) -> Run:
    """Trains a model and evaluates it on held-out videos.

    Repeating the call resumes an unfinished run, and returns a finished run without training.
    With `config.eval.fold_count`, it also trains one run per cross-validation fold, and adds their
    scores to the results.

    Args:
        config: A config from `load_config`, or a recipe such as "transrank:small".
        data: A `Dataset`, or the path of raw videos or of prepared, TFDS, DMVR or YouTube-8M
            records. If None, trains the recipe at its demo size on generated data.
        workdir: The run directory. If None, uses `runs/RECIPE`, with a numeric suffix if a
            different run is already there.
        init: A run directory, export directory or torchvision weights file to initialize the
            backbone from. It also sets the `model.*` and `input.*` keys that the caller has not
            set. If None, uses the recipe's initialization.

    Returns:
        The finished run, with its directory and metrics.

    Raises:
        InputError: If the config or data is invalid, or `workdir` holds a different run.
    """
    config = config if isinstance(config, Config) else load_config(config)
    run_name = config.recipe
    user_keys = set(config.get_assigned_fields())
    if data is None:
        config = make_demo_config(config)
        run_name = f"{run_name}-demo"
    warm_start = None if init is None else WarmStartSource.open(init)
    if warm_start:
        config = warm_start.inherit_config(config, user_keys)
    check_training_setup(config, workdir)
    shared_directory = "runs" if workdir is None else workdir
    distributed.check_shared_directory(to_absolute_path(shared_directory))
    if data is None:
        log.warning(
            "No data was provided, so this is a demo on generated data. Pass your data as "
            f"{format_parameter('data')}."
        )
    if not isinstance(data, Dataset):
        if data is not None and workdir is not None and "data.infer_annotations" not in user_keys:
            config = inherit_annotation_mode(config, RunDirectory(to_absolute_path(workdir)), data)
        data = open_config_dataset(config, data, shared_directory)
    if not len(data.train):
        raise InputError("The data has no videos to train on, only held-out ones.")
    if warm_start:
        data = inherit_holdout(data, warm_start.record)
    if workdir is None:
        find_name = functools.partial(_find_default_name, run_name, config, data, warm_start)
        workdir = "runs/" + distributed.run_on_primary(find_name)
    run_directory = RunDirectory(to_absolute_path(workdir))
    config = inherit_view_protocol(config, run_directory, user_keys) or config
    data = _restore_stored_holdout(data, run_directory)
    if not len(data.eval):
        log.warning(
            "No video can be held out, so the run will not be evaluated. A holdout needs at least "
            "two videos of one class."
        )
    folds = _make_valid_folds(config, data, warm_start)
    backend.enable_compilation_cache()
    return Run(run_directory.path, _train_run(config, data, run_directory, warm_start, folds))


def _find_default_name(
    run_name: str, config: Config, data: Dataset, warm_start: WarmStartSource | None
) -> str:
    def make_record(stored: RunRecord) -> RunRecord:
        warm_start_record = warm_start.warm_start_record if warm_start else None
        return make_run_record(
            config, restore_holdout(data, stored), warm_start_record, TrainingDigests()
        )

    return find_default_run_directory(run_name, make_record).path.name


def _restore_stored_holdout(data: Dataset, run_directory: RunDirectory) -> Dataset:
    """Returns `data` with the holdout of the run in `run_directory`, if that run has started."""
    if not distributed.run_on_primary(
        lambda: run_directory.has_run() and any(list_steps(run_directory))
    ):
        return data
    restored = restore_holdout(data, run_directory.read_record())
    if restored is not data and _get_holdout_ids(restored) != _get_holdout_ids(data):
        log.warning(
            "%s keeps the %d held-out videos that it started with. To use the data's current "
            "groups and holdout, choose another %s.",
            run_directory.path,
            len(restored.eval),
            format_parameter("workdir"),
        )
    return restored


def _get_holdout_ids(data: Dataset) -> set[str]:
    assert isinstance(data.eval, ExampleSource)
    return set(data.eval.get_ids(np.arange(len(data.eval))))


def _make_valid_folds(
    config: Config, data: Dataset, warm_start: WarmStartSource | None
) -> list[Dataset]:
    """Returns the dataset of each cross-validation fold, so that errors precede any training."""
    folds = list(make_folds(data, config.eval.fold_count)) if config.eval.fold_count else []
    if warm_start and any(
        warm_start.record.training_digests.find_leaked_ids(fold.eval) for fold in folds
    ):
        raise InputError(
            f"{warm_start.path} trained on the labels of videos that "
            f"{format_config_key('eval.fold_count')} would hold out, so the metrics would be "
            f"invalid. Unset it, or choose an {format_parameter('init')} run that used no labels "
            "of this data."
        )
    return folds


def _train_run(
    config: Config,
    data: Dataset,
    run_directory: RunDirectory,
    warm_start: WarmStartSource | None,
    folds: Sequence[Dataset] = (),
) -> dict[str, Any]:
    """Trains or resumes a run and then each of `folds`, writes the report, and returns results."""
    method = config.method(config, data.info)
    training_digests = TrainingDigests.from_dataset(data, method.uses_labels)
    if warm_start:
        warm_start.check_inputs(method.model)
        training_digests |= warm_start.record.training_digests
    warm_start_record = warm_start.warm_start_record if warm_start else None
    record = make_run_record(config, data, warm_start_record, training_digests)
    check_same_run_across_processes(record)
    run_backend = backend.get_backend()
    if config.deterministic:
        run_backend = backend.make_deterministic(run_backend)
    is_primary = distributed.is_primary_process()
    with (
        backend.use_backend(run_backend),
        backend.use_precision(backend.get_compute_dtype(config.precision)),
        run_directory.acquire_lock() if is_primary else contextlib.nullcontext() as lock,
    ):
        results = run_training(config, method, data, record, run_directory, warm_start, lock)
        if folds:
            summary = _cross_validate(config, folds, run_directory, warm_start)
            if lock and not summary.items() <= results.items():
                run_directory.delete_report()
                run_directory.write_results(results | summary, {})
            results |= summary
        if lock and config.report and not (run_directory.path / REPORT_FILE_NAME).exists():
            write_run_report(run_directory, config, method, data)
    return results


def _cross_validate(
    config: Config,
    folds: Sequence[Dataset],
    run_directory: RunDirectory,
    warm_start: WarmStartSource | None,
) -> dict[str, Any]:
    """Trains or resumes a run per fold, inside `run_directory`, and summarizes their results."""
    fold_config = copy.deepcopy(config)
    fold_config.report = False
    fold_config.eval.update(fold_count=None, final=True)
    fold_results = []
    for number, fold in enumerate(folds, start=1):
        log.info("Fold %d of %d, holding out %d videos.", number, len(folds), len(fold.eval))
        directory = RunDirectory(run_directory.path / "folds" / f"{number}-of-{len(folds)}")
        fold_results.append(_train_run(fold_config, fold, directory, warm_start))
    return summarize_folds(fold_results)


def check_training_setup(config: Config, workdir: PathLike | None) -> None:
    """Validates `config` and `workdir` before the data is prepared, which can take hours.

    Args:
        config: The training config.
        workdir: The run directory, or None to skip checking it.

    Raises:
        InputError: If a config value is invalid, or a run cannot be written to `workdir`.
    """
    check_config(config)
    check_optimizer(config)
    parse_profile_steps(config.profile_steps)
    list_microbatch_counts(config.batch_size, config.microbatches)
    if workdir is not None:
        RunDirectory(to_absolute_path(workdir)).check_writable()
    if find_built_in_method(config.to_flat_dict()["method"]):
        config.method(config, get_config_family(config).make_placeholder_info())
