"""Implements `vidjax.evaluate`."""

import contextlib
import dataclasses
import functools
import operator
import os
from typing import Any

from data_pipelines.common.errors import InputError, check_choice
from data_pipelines.common.logging import log
from data_pipelines.common.types import PathLike
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.splits.holdout import AUTOMATIC_HOLDOUT_NAME
from data_pipelines.storage import cache, locks
from data_pipelines.storage.paths import is_tfds_name
from vidjax import distributed
from vidjax.api.datasets import open_config_dataset
from vidjax.configuration import Config
from vidjax.configuration.defaults import VIEW_PROTOCOL_NAMES, check_config_values
from vidjax.evaluation import Table
from vidjax.evaluation.runner import EvaluationRunner
from vidjax.inference.load import load_model_at_step
from vidjax.inference.predictions import get_ensemble_classes
from vidjax.inference.registry import get_spec_family
from vidjax.interfaces.model_family import EvaluationRequest
from vidjax.methods import find_built_in_method
from vidjax.runs.checkpoints import require_latest_step
from vidjax.runs.compatibility import (
    check_same_run_across_processes,
    list_data_differences,
    make_data_record,
)
from vidjax.runs.holdout import select_evaluation_holdout
from vidjax.runs.run_directory import RunDirectory, RunPaths, RunRecord, to_run_list
from vidjax.runtime import backend

_PROTOCOL_KEYS = ("eval.clips", "eval.views", "eval.crops", "data.fps")
_FINGERPRINT_LENGTH = 8
_MAX_DATA_NAME_LENGTH = 40


@distributed.monitor_failures()
def evaluate(
    run: RunPaths,
    data: PathLike | None = None,
    split: int | None = None,
    fps: float | None = None,
    subset: PathLike | None = None,
    clips: int | None = None,
    crops: int | None = None,
    video_feature: str | None = None,
    views: str | None = None,
) -> dict[str, Any]:
    """Evaluates a run's latest checkpoint on held-out videos, with every applicable protocol.

    Evaluating one finished run on its own data, with its own views and `fps`, updates its
    results.json. Any other evaluation writes `results-DATA-HASH.json` next to that file. If the run
    directory is read-only, the results are only returned.

    Args:
        run: A run directory, or several classifiers' directories to average their probabilities.
        data: The data to evaluate on, in any format that `train` accepts. If None, uses the run's
            own data.
        split: The number of the official split. If None, uses the run's value on its own data, and
            otherwise 1.
        fps: The frame rate, in frames per second, of inputs without timestamps. If None, uses the
            run's value.
        subset: A file with the ids of the videos to keep. If None, uses the run's value on its own
            data, and otherwise all videos.
        clips: The number of clips per video. If None, uses the run's `eval.clips`.
        crops: If set, evaluates this many center crops per clip instead of the run's views.
        video_feature: The video feature to read from a TFDS dataset that has several.
        views: The view protocol, "whole_frame" or "center_crop". If None, uses the run's.

    Returns:
        The metrics and the protocol's parameters, by name.

    Raises:
        InputError: If no protocol applies to the data, the run trained on the labels of held-out
            videos, or the runs cannot be averaged.
    """
    if views is not None:
        check_choice("view protocol", views, VIEW_PROTOCOL_NAMES)
    run_directories = [RunDirectory.open(path) for path in to_run_list(run)]
    records = [directory.read_record() for directory in run_directories]
    steps = distributed.run_on_primary(
        lambda: [require_latest_step(directory) for directory in run_directories]
    )
    models = [
        load_model_at_step(directory, step)
        for directory, step in zip(run_directories, steps, strict=True)
    ]
    is_ensemble = len(models) > 1
    if is_ensemble:
        get_ensemble_classes([model.spec for model in models])  # Validates the ensemble.
    family = get_spec_family(models[0].spec)
    config = Config.from_flat_dict(records[0].config)
    # The stored batch size may not suit this machine's devices.
    config.eval.update(thorough=True, batch_size=None)
    request = EvaluationRequest(
        config=config,
        records=records,
        models=models,
        clip_count=clips,
        crop_count=crops,
        is_original_path=records[0].data.matches_path(data),
        make_method=find_built_in_method(config.method),
        view_protocol_name=views,
    )
    family.configure_evaluation(request)
    check_config_values(config)
    training_digests = functools.reduce(
        operator.or_, (record.training_digests for record in records)
    )

    dataset = _open_evaluation_dataset(
        run_directories[0],
        records[0],
        config,
        data=data,
        split=split,
        fps=fps,
        subset=subset,
        video_feature=video_feature,
    )
    dataset = select_evaluation_holdout(dataset, records[0], request.is_original_path)
    data_record = make_data_record(dataset)
    check_same_run_across_processes(
        dataclasses.replace(records[0], config=config.to_flat_dict(), data=data_record)
    )
    is_original_data = not list_data_differences(records[0].data, data_record)
    dataset = family.align_dataset(dataset, [model.spec for model in models])
    # Hold out all of an unsplit dataset that has the model's classes and no training video.
    if (
        dataset.eval_split == AUTOMATIC_HOLDOUT_NAME
        and set(dataset.classes) & set(models[0].spec.classes)
        and not training_digests.find_leaked_ids(dataset.train)
    ):
        dataset = dataset.hold_out_all()
    unlabeled_overlap_count = training_digests.check_leakage(dataset, "The run")
    evaluators = family.make_evaluators(request, dataset, is_original_data)
    runner = EvaluationRunner(evaluators, dataset, config)
    if runner.is_empty:
        raise InputError(
            "No evaluation protocol applies to this data. Evaluation needs held-out videos, and "
            "an ensemble also needs labels."
        )

    params = [model.params for model in models] if is_ensemble else models[0].params
    state = [model.state for model in models] if is_ensemble else models[0].state
    with backend.use_precision(backend.get_compute_dtype(config.precision)):
        results, tables = runner.evaluate_all(params, state)
    results |= {
        "steps": steps[0],
        "train_videos": records[0].data.train_size,
        "eval_videos_seen_unlabelled": unlabeled_overlap_count,
    }
    other_run_paths = [str(directory.path) for directory in run_directories[1:]]
    if other_run_paths:
        results |= {"averaged_with": ",".join(other_run_paths)}

    protocol_values = [config.to_flat_dict().get(key) for key in _PROTOCOL_KEYS]
    stored_protocol_values = [records[0].config.get(key) for key in _PROTOCOL_KEYS]
    is_original_protocol = not is_ensemble and protocol_values == stored_protocol_values
    is_final = is_original_data and is_original_protocol and steps[0] == records[0].step_count
    fingerprint = cache.compute_fingerprint(
        [data_record.videos, protocol_values, other_run_paths, steps]
    )
    data_path = dataset.origin.path if dataset.origin else ""
    data_path = data_path.replace(":", "-") if is_tfds_name(data_path) else data_path
    data_name = os.path.basename(data_path)[:_MAX_DATA_NAME_LENGTH]
    suffix = f"{data_name}-{fingerprint[:_FINGERPRINT_LENGTH]}"
    return distributed.run_on_primary(
        lambda: _save_results(run_directories[0], results, tables, suffix=suffix, is_final=is_final)
    )


def _save_results(
    run_directory: RunDirectory,
    results: dict[str, Any],
    tables: dict[str, Table],
    *,
    suffix: str,
    is_final: bool,
) -> dict[str, Any]:
    """Merges final results into results.json, and writes others to a file named with `suffix`.

    Final results also get a separate file if another command has locked or extended the run.
    """
    try:
        if is_final and (merged_results := _merge_final_results(run_directory, results, tables)):
            return merged_results
        log.info("Wrote %s", run_directory.write_results(results, tables, suffix))
    except OSError as error:
        log.warning("The results were not saved in %s: %s.", run_directory.path, error)
    return results


def _merge_final_results(
    run_directory: RunDirectory, results: dict[str, Any], tables: dict[str, Table]
) -> dict[str, Any] | None:
    """Updates results.json and returns it, or returns None if the run is locked or extended."""
    step = results["steps"]
    with contextlib.suppress(TimeoutError), locks.lock_directory(run_directory.path, wait=False):
        if require_latest_step(run_directory) == step:
            stored_results = run_directory.read_results() or {}
            if stored_results.get("steps") == step:
                results = stored_results | results
            run_directory.write_results(results, tables)
            return results
    return None


def _open_evaluation_dataset(
    run_directory: RunDirectory,
    record: RunRecord,
    config: Config,
    *,
    data: PathLike | None,
    split: int | None,
    fps: float | None,
    subset: PathLike | None,
    video_feature: str | None,
) -> Dataset:
    """Opens `data`, with unset arguments taken from the run. Updates `config.data` in place."""
    video_feature = record.data.get_video_feature(data, video_feature)
    config.data.infer_annotations = record.infers_annotations(data)
    data, split, subset = record.data.resolve_data_arguments(data, split, subset)
    subset = None if subset is None else os.fspath(subset)
    with config.ignore_type():
        config.data.update(split=split, subset=subset, fps=config.data.fps if fps is None else fps)
        config.data.video_feature = video_feature
    return open_config_dataset(config, data, run_directory.path)
