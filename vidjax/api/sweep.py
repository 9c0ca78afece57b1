"""Implements `vidjax.sweep`."""

import os
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath
from ml_collections.config_dict import placeholder

from data_pipelines.common.errors import InputError, check_choice, make_not_found_error
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.records.tfds_catalog import check_tfds_name
from data_pipelines.storage import cache, filesystem
from data_pipelines.storage.paths import is_tfds_name, normalize_data_path, to_absolute_path
from vidjax.adaptation.config import (
    check_adaptation_config,
    get_method_name,
    make_adaptation_config,
)
from vidjax.adaptation.output_directory import AdaptationDirectory
from vidjax.api.adapt import adapt, get_stream_origin
from vidjax.api.compare import compare
from vidjax.api.train import check_training_setup, train
from vidjax.configuration import (
    Config,
    apply_override,
    base_config,
    format_config_value,
    load_config,
)
from vidjax.configuration.defaults import RESUME_MUTABLE_KEYS
from vidjax.configuration.recipes import split_variants
from vidjax.configuration.sweeps import Job, find_sweep_file, read_sweep
from vidjax.reporting.comparison import check_comparison_directory
from vidjax.reporting.html import check_report_path
from vidjax.runs.run_directory import RunDirectory

_FINGERPRINT_LENGTH = 6


def sweep(
    study: PathLike,
    data: PathLike | None = None,
    workdir: PathLike | None = None,
    stage_data: Mapping[str, PathLike] | None = None,
    settings: Mapping[str, Any] | None = None,
    report: PathLike | None = None,
) -> list[dict[str, Any]]:
    """Runs the unfinished runs of a sweep in sequence, and compares all of them.

    Args:
        study: A built-in sweep's name or a TOML file, optionally followed by variants for every
            recipe, as in "methods:small".
        data: The data of every stage that names none. If no stage has data, each run is its
            recipe's demo on generated data.
        workdir: The directory for the runs and their comparison. If None, uses `runs/SWEEP-HASH`.
        stage_data: Data paths by stage name. They take precedence over the sweep file and `data`.
        settings: Config overrides by dotted key. Each applies to every run that has the key.
        report: An .html file to write, with the metrics and learning curves.

    Returns:
        One dict per run, as from `compare`.

    Raises:
        InputError: If the sweep file, a data path or a config is invalid. All are checked before
            the first run starts.
    """
    report_path = None if report is None else check_report_path(report)
    sweep_name, variants = split_variants(os.fspath(study))
    sweep_path = find_sweep_file(sweep_name)
    jobs = read_sweep(sweep_path)
    stage_data = stage_data or {}
    for stage in stage_data:
        check_choice("stage", stage, list(dict.fromkeys(job.stage for job in jobs)))
    shared_overrides = {key: format_config_value(value) for key, value in (settings or {}).items()}
    configs = _make_configs(jobs, variants, shared_overrides)
    data_paths = [stage_data.get(job.stage) or job.data or data for job in jobs]
    if not any(data_paths):
        variants = "demo"
    for job, config, data_path in zip(jobs, configs, data_paths, strict=True):
        if data_path is None and any(data_paths):
            raise InputError(
                f"The stage '{job.stage}' has no data. Set {format_parameter('data')} for it too."
            )
        _check_inputs_exist(job, config, data_path, shared_overrides)

    # Different data or overrides get a different directory, so that their runs do not collide.
    input_paths = sorted({normalize_data_path(path) for path in (sweep_path, *data_paths) if path})
    stage_paths = {stage: normalize_data_path(path) for stage, path in stage_data.items()}
    immutable_overrides = {
        key: text
        for key, text in shared_overrides.items()
        if key.split(".")[0] not in RESUME_MUTABLE_KEYS
    }
    fingerprint = cache.compute_fingerprint([input_paths, stage_paths, immutable_overrides])
    name_prefix = "-".join([sweep_path.stem, *filter(None, variants.split(","))])
    default_directory = f"runs/{name_prefix}-{fingerprint[:_FINGERPRINT_LENGTH]}"
    sweep_directory = to_absolute_path(workdir or default_directory)
    check_comparison_directory(sweep_directory)
    for job in jobs:
        directory_type = AdaptationDirectory if job.is_adaptation else RunDirectory
        directory_type(sweep_directory / job.name).check_writable()
    for index, (job, config, data_path) in enumerate(zip(jobs, configs, data_paths, strict=True)):
        log.info("Run %d of %d: %s", index + 1, len(jobs), job.name)
        init = sweep_directory / job.init.name if isinstance(job.init, Job) else job.init
        job_directory = sweep_directory / job.name
        if job.is_adaptation:
            assert init is not None  # `_load_job_config` rejects an adaptation without `init`.
            _run_adaptation(
                config,
                run=init,
                data=data_path,
                data_options=_get_data_options(job, shared_overrides),
                output_directory=job_directory,
            )
        else:
            train(config, data_path, job_directory, init)
        jax.clear_caches()  # Otherwise, every run's compiled programs would stay in memory.
    return compare([sweep_directory / job.name for job in jobs], sweep_directory, report_path)


def _check_inputs_exist(
    job: Job, config: Config, data_path: PathLike | None, shared_overrides: Mapping[str, str]
) -> None:
    """Raises InputError if the job's data, `init` run or subset file is missing."""
    if data_path and is_tfds_name(data_path):
        check_tfds_name(os.fspath(data_path))
    elif data_path and not filesystem.may_exist(str(to_absolute_path(data_path))):
        raise make_not_found_error("data", data_path)
    if isinstance(job.init, str):
        RunDirectory.open(job.init)
    data_options = _get_data_options(job, shared_overrides) if job.is_adaptation else config.data
    if data_options.subset and not to_absolute_path(data_options.subset).exists():
        raise make_not_found_error("id list", data_options.subset)


def _run_adaptation(
    config: Config,
    *,
    run: PathLike,
    data: PathLike | None,
    data_options: Config,
    output_directory: epath.Path,
) -> None:
    """Runs an unfinished adaptation from the start. Adaptation is too short to need checkpoints."""
    run_directory = RunDirectory.open(run)
    origin = get_stream_origin(run_directory.read_record(), data, **data_options)
    if not AdaptationDirectory(output_directory).matches_request(config, run_directory, origin):
        overrides = {key: value for key, value in config.to_flat_dict().items() if key != "recipe"}
        adapt(
            run,
            data,
            method=get_method_name(config),
            settings=overrides,
            out=output_directory,
            **data_options,
        )


def _get_data_options(job: Job, shared_overrides: Mapping[str, str]) -> Config:
    """Returns the `data.*` overrides as arguments of `adapt`. None selects the run's value."""
    config = base_config()
    del config.data.fps
    config.data.fps = placeholder(float)
    for key, text in {**job.overrides, **shared_overrides}.items():
        if key.startswith("data."):
            apply_override(config, key, text)
    del config.data.holdout_fraction, config.data.infer_annotations  # These apply to training.
    return config.data


def _make_configs(
    jobs: list[Job], variants: str, shared_overrides: Mapping[str, str]
) -> list[Config]:
    """Builds and validates every job's config, so that errors are raised before any job starts."""
    configs = [_load_job_config(job, variants) for job in jobs]
    all_keys = {key for config in configs for key in config.to_flat_dict()}
    has_training_jobs = not all(job.is_adaptation for job in jobs)
    for job, config in zip(jobs, configs, strict=True):
        ignored_keys = all_keys - config.to_flat_dict().keys()
        if job.is_adaptation and has_training_jobs:
            ignored_keys.add("batch_size")  # A shared batch_size is meant for the training stages.
        overrides = {key: text for key, text in shared_overrides.items() if key not in ignored_keys}
        if conflicting_keys := overrides.keys() & job.varied_keys:
            raise InputError(
                f"The sweep varies {min(conflicting_keys)}, so it cannot be set for all runs."
            )
        try:
            for key, text in (job.overrides | overrides).items():
                if not (job.is_adaptation and key.startswith("data.")):
                    apply_override(config, key, text)
            if job.is_adaptation:
                check_adaptation_config(config)
            else:
                check_training_setup(config, None)
        except InputError as error:
            raise InputError(f"{job.name}: {error}") from None
    return configs


def _load_job_config(job: Job, sweep_variants: str) -> Config:
    """Returns the job's config before any overrides."""
    recipe, job_variants = split_variants(job.recipe)
    if not job.is_adaptation:
        return load_config(f"{recipe}:{','.join(filter(None, (job_variants, sweep_variants)))}")
    if job.init is None:
        raise InputError(
            f"The stage '{job.stage}' runs adaptation, so its init must name a classifier."
        )
    return make_adaptation_config(job_variants or "vitta")
