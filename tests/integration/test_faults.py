"""Signals, kills, corrupt files and resource exhaustion during training on one host."""

import dataclasses
import itertools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import vidjax
from data_pipelines.storage import lease
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.synthetic.youtube8m import write_shards
from tests.helpers import toy_method
from tests.helpers.paths import PROJECT_DIRECTORY
from tests.helpers.recipes import make_shallow_config, read_latest_weights, read_logged_metric
from tests.helpers.youtube8m import make_quick_config
from vidjax.evaluation.runner import EvaluationRunner
from vidjax.runs import checkpoints
from vidjax.runs.run_directory import RunDirectory
from vidjax.runtime import exit_status, signals
from vidjax.training.metrics import MetricAccumulator

INTERVALS = {"checkpoint_every": 20, "eval__every": 25}


def list_saved_steps(run):
    return checkpoints.list_steps(RunDirectory.open(run))


def read_untimed_metrics(run):
    records = map(
        json.loads, (RunDirectory.open(run).path / "metrics.jsonl").read_text().splitlines()
    )
    return [record | {"videos_per_second": None, "input_wait": None} for record in records]


def assert_runs_identical(actual, expected):
    assert read_untimed_metrics(actual) == read_untimed_metrics(expected)
    jax.tree.map(
        np.testing.assert_array_equal, read_latest_weights(actual), read_latest_weights(expected)
    )


def inject_before_call(patch, owner, name, call_count, action):
    """Patches `owner.name` to call `action` just before its `call_count`th call."""
    original = getattr(owner, name)
    call_counter = itertools.count(1)

    def call_with_action(*arguments):
        if next(call_counter) == call_count:
            action()
        return original(*arguments)

    patch.setattr(owner, name, call_with_action)


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return toy_method.train(tmp_path_factory.mktemp("uninterrupted"), **INTERVALS)


@pytest.mark.parametrize(
    ("signal_number", "owner", "name", "call_count", "expected_step"),
    [
        (signal.SIGTERM, MetricAccumulator, "add_step_metrics", 33, 33),
        (signal.SIGINT, MetricAccumulator, "fetch_batch", 8, 7),
        (signal.SIGTERM, EvaluationRunner, "evaluate_subset", 2, 50),
    ],
)
def test_train_saves_checkpoint_and_stops_when_signaled(
    tmp_path, uninterrupted_run, signal_number, owner, name, call_count, expected_step
):
    handler = signal.getsignal(signal_number)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt) as error:
        inject_before_call(
            patch, owner, name, call_count, lambda: signal.raise_signal(signal_number)
        )
        toy_method.train(tmp_path, **INTERVALS)
    assert getattr(error.value, "code", 130) == 128 + signal_number
    assert signal.getsignal(signal_number) == handler
    assert list_saved_steps(tmp_path)[-1] == expected_step
    assert_runs_identical(toy_method.train(tmp_path, **INTERVALS), uninterrupted_run)


@pytest.mark.parametrize("recipe", ["transrank", "dsm", "yt8m_dbof"])
def test_recipe_gives_identical_run_when_interrupted_and_resumed(tmp_path, moving_videos, recipe):
    overrides = {"steps": 9, "log_every": 2, "eval__final": False}
    if recipe.startswith("yt8m"):
        config, data = make_quick_config(f"{recipe}:small", model__width=16, **overrides), tmp_path
        write_shards(
            to_absolute_path(data),
            (60, 8),
            class_count=8,
            feature_dims=(32, 8),
            frame_count_range=(3, 8),
        )
    else:
        config, data = make_shallow_config(recipe, **overrides), moving_videos
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_before_call(
            patch,
            MetricAccumulator,
            "add_step_metrics",
            5,
            lambda: signal.raise_signal(signal.SIGINT),
        )
        vidjax.train(config, data, tmp_path / "stopped")
    assert_runs_identical(
        *(vidjax.train(config, data, tmp_path / name) for name in ("stopped", "uninterrupted"))
    )


def test_train_resumes_identically_when_killed_during_save(tmp_path, uninterrupted_run):
    script = f"""
import os, orbax.checkpoint as ocp
from tests.helpers import toy_method as toy
finalize = ocp.PyTreeCheckpointHandler.finalize
ocp.PyTreeCheckpointHandler.finalize = lambda self, path: (
    os.kill(os.getpid(), 9) if "/40." in str(path) else finalize(self, path)
)
toy.train({str(tmp_path)!r}, **{INTERVALS})"""
    assert subprocess.run([sys.executable, "-c", script], cwd=PROJECT_DIRECTORY).returncode == -9
    assert list_saved_steps(tmp_path) == [20]
    assert_runs_identical(toy_method.train(tmp_path, **INTERVALS), uninterrupted_run)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["40", "60"]
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert {event.step: event.value for event in events} == pytest.approx(
        read_logged_metric(tmp_path, "loss")
    )
    assert len(events) == len(read_untimed_metrics(tmp_path))


def test_timed_checkpoints_are_saved_and_do_not_change_the_run(tmp_path):
    timed = toy_method.train(tmp_path / "timed", steps=12, checkpoint_minutes=0.0)
    assert list_saved_steps(timed) == [11, 12]
    assert_runs_identical(timed, toy_method.train(tmp_path / "plain", steps=12))


def corrupt_one_weight(path):
    """Changes one stored value and keeps the old checksum. Orbax alone would not detect this."""
    run_directory = RunDirectory.open(path.parents[1])
    items = {
        name: checkpoints.read_checkpoint_item(run_directory, 60, name)
        for name in checkpoints.ITEM_NAMES
    }
    checksum = checkpoints.compute_checksum(items["model"])
    items["model"]["params.fixed"] = items["model"]["params.fixed"] + 1
    (run_directory.checkpoint_directory / "60").rmtree()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "compute_checksum", lambda *_: checksum)
        checkpoints._write_checkpoint(run_directory, 60, items)


def truncate_files(path):
    for file in (file for file in path.rglob("*") if file.is_file()):
        file.write_bytes(file.read_bytes()[:20])


@pytest.mark.parametrize("corrupt", [truncate_files, corrupt_one_weight])
def test_train_recreates_newest_checkpoint_when_it_is_corrupt(
    tmp_path, uninterrupted_run, corrupt, caplog
):
    toy_method.train(tmp_path, **INTERVALS)
    corrupt(tmp_path / "checkpoints" / "60")
    with pytest.raises(vidjax.InputError, match=r"checkpoints/60 is corrupt"):
        read_latest_weights(tmp_path)
    assert_runs_identical(toy_method.train(tmp_path, **INTERVALS), uninterrupted_run)
    assert "Falling back to step 40" in caplog.text
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["40", "60", "60.damaged"]


def test_train_raises_when_every_checkpoint_is_corrupt(tmp_path):
    toy_method.train(tmp_path, steps=2)
    truncate_files(tmp_path / "checkpoints")
    with pytest.raises(vidjax.InputError, match="Every checkpoint"):
        toy_method.train(tmp_path, steps=2)
    assert list_saved_steps(tmp_path) == [2]


@pytest.mark.parametrize("name", ["config.json", "assets/seen.npz", "assets/videos.json"])
@pytest.mark.parametrize("content", [b"", b'{"version": 1}', b"[1]"])
def test_error_names_file_when_run_record_is_corrupt(tmp_path, uninterrupted_run, name, content):
    run = shutil.copytree(uninterrupted_run.path, tmp_path / "run")
    (run / name).write_bytes(content)
    with pytest.raises(vidjax.InputError, match=name):
        toy_method.train(run, **INTERVALS)


@pytest.mark.parametrize(
    ("injection_point", "expected_path"),
    [
        ((checkpoints, "_write_checkpoint", 2), "checkpoints/40"),
        ((MetricAccumulator, "add_step_metrics", 29), "metrics.jsonl"),
    ],
)
def test_train_keeps_last_checkpoint_when_disk_is_full(
    tmp_path, uninterrupted_run, injection_point, expected_path, caplog
):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))

    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises((vidjax.InputError, OSError)) as error,
    ):
        patch.setattr(
            checkpoints.CheckpointSaver, "raise_if_failed", checkpoints.CheckpointSaver.wait
        )
        inject_before_call(patch, *injection_point, limit_file_size)
        try:
            toy_method.train(tmp_path, **INTERVALS)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert expected_path in str(error.value)
    assert "File too large" in str(error.value)
    assert "Traceback" not in caplog.text
    assert os.listdir(tmp_path / "checkpoints") == ["20"]
    assert_runs_identical(toy_method.train(tmp_path, **INTERVALS), uninterrupted_run)


@pytest.mark.parametrize("hook_name", ["loss", "update"])
def test_train_skips_checkpoint_when_loss_or_weights_are_not_finite(tmp_path, hook_name):
    def make_method(config, data):
        method = toy_method.make_method(config, data)

        def get_nan_factor(state):
            return jax.numpy.where(state["calls"] >= 40, np.nan, 1.0)

        def loss(params, state, batch, key):
            value, aux = method.loss(params, state, batch, key)
            return value * get_nan_factor(aux.state), aux

        def update(params, state, _):
            return jax.tree.map(lambda x: x * get_nan_factor(state), params), state

        return dataclasses.replace(
            method, **{hook_name: {"loss": loss, "update": update}[hook_name]}
        )

    with pytest.raises(
        vidjax.InputError, match=r"Non-finite .* at step 40\. The checkpoint at step 20 is"
    ):
        toy_method.train(tmp_path, method=make_method, **INTERVALS)
    assert list_saved_steps(tmp_path) == [20]


def test_train_saves_checkpoint_and_raises_when_loader_process_dies(tmp_path):
    def kill_worker():
        children = psutil.Process().children()
        next(child for child in children if "worker_process" in str(child.cmdline())).kill()

    with pytest.MonkeyPatch.context() as patch, pytest.raises(vidjax.InputError, match="loader"):
        inject_before_call(patch, MetricAccumulator, "add_step_metrics", 5, kill_worker)
        toy_method.train(tmp_path, steps=5000, loader__processes=1)
    assert list_saved_steps(tmp_path)[-1] >= 5


def test_error_names_config_keys_when_out_of_memory(tmp_path):
    def make_method(config, data):
        method = toy_method.make_method(config, data)

        def loss(params, state, batch, key):
            value, aux = method.loss(params, state, batch, key)
            factors = jax.random.normal(key, (999_983, 2))
            huge_matrix = jax.numpy.tanh(factors @ factors.T)  # 4 TB.
            return value, aux._replace(
                metrics={"trace": jax.numpy.trace(huge_matrix @ huge_matrix)}
            )

        return dataclasses.replace(method, loss=loss)

    advice = r"Out of memory while training. Set config.microbatches=4 or config.remat=True"
    with pytest.raises(vidjax.InputError, match=advice):
        toy_method.train(tmp_path, method=make_method, microbatches=2, remat=False)


def test_train_locks_stops_and_resumes_when_run_is_in_bucket(
    bucket, uninterrupted_run, monkeypatch
):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.0)
    bucket.latency = 0.003
    run = "gs://mock/runs/a b"

    def check_locked_and_terminate():
        with pytest.raises(vidjax.InputError, match="is locked by another process"):
            toy_method.train(run, **INTERVALS)
        signal.raise_signal(signal.SIGTERM)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        inject_before_call(
            patch, MetricAccumulator, "add_step_metrics", 33, check_locked_and_terminate
        )
        toy_method.train(run, **INTERVALS)
    bucket.put("runs/a b/checkpoints/40/model/_METADATA", b"incomplete checkpoint")
    bucket.put("runs/a b/.vidjax-lock", b"stale lease")
    assert list_saved_steps(run) == [20, 33]
    assert_runs_identical(toy_method.train(run, **INTERVALS), uninterrupted_run)
    names = bucket.get_contents("runs/a b")
    assert {
        name.split("/")[1] for name in names if name.startswith("checkpoints/") and name[12:]
    } == {"40", "60"}
    assert [name for name in names if name.startswith(".")] == [".vidjax-run"]


@pytest.mark.parametrize("forbidden_name", ["_METADATA", "metrics.jsonl"])
def test_train_reports_transient_error_when_bucket_denies_access(
    bucket, forbidden_name, monkeypatch
):
    bucket.latency = 0.0
    run = "gs://mock/run"
    toy_method.train(run, steps=2)
    monkeypatch.setattr(bucket, "forbidden", forbidden_name)
    with pytest.raises((vidjax.InputError, OSError)) as error:
        toy_method.train(run, steps=3)
    assert exit_status.get_exit_status(error.value).code == 1
    monkeypatch.setattr(bucket, "forbidden", None)
    assert list_saved_steps(run) == [2]
    assert toy_method.train(run, steps=3).results["steps"] == 3


def test_sigint_abandons_checkpoint_when_write_is_slow(tmp_path, monkeypatch, caplog):
    def block_until_interrupted():
        while "still being written" not in caplog.text:
            time.sleep(0.01)
        time.sleep(0.5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        finished.wait()
        raise OSError

    finished = threading.Event()
    monkeypatch.setattr(checkpoints, "_SLOW_WRITE_SECONDS", 0.1)
    monkeypatch.setattr(checkpoints, "_write_checkpoint", lambda *_: block_until_interrupted())
    with pytest.raises(KeyboardInterrupt):
        toy_method.train(tmp_path, steps=2)
    finished.set()
    assert list_saved_steps(tmp_path) == []


def test_train_reuses_default_directory_when_interrupted_before_config_is_written(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        inject_before_call(
            patch, RunDirectory, "write_arrays", 1, lambda: signals.raise_interrupt(signal.SIGINT)
        )
        toy_method.train(None, steps=2)
    assert toy_method.train(None, steps=2).path.name == "run"
