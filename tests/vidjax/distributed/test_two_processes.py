"""FSDP over two processes of two devices each, where neither holds the full state."""

import functools
import itertools
import json
import logging
import os
import resource
import shutil
import signal
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from jax.experimental import multihost_utils

import vidjax
from tests.helpers import wide_method
from tests.helpers.launcher import run_on_hosts
from tests.helpers.recipes import SHALLOW_BACKBONE, make_shallow_config
from tests.helpers.wide_method import STEP_COUNT, assert_runs_match, measure_state_fraction
from vidjax import distributed
from vidjax.evaluation.runner import EvaluationRunner
from vidjax.models import BACKBONES, ResNet3D
from vidjax.runs import checkpoints
from vidjax.runs.run_directory import RunDirectory
from vidjax.training import memory
from vidjax.training.distributed_checkpoints import LookaheadIterator
from vidjax.training.metrics import MetricAccumulator

pytestmark = pytest.mark.slow

BUCKET_RUN = "gs://mock/sharded"


def train_classifier(videos, workdir, init=None, **overrides):
    defaults = {"steps": 2, "batch_size": 8, "log_every": 1, "model__width": 16}
    config = make_shallow_config("finetune", optimizer__name="sgd", **defaults | overrides)
    return vidjax.train(config, videos, workdir, init)


def write_corrupt_checkpoint(workdir):
    """Trains a run in which process 1 contributes a wrong checksum to the last checkpoint."""
    write, compute_checksum = checkpoints._write_checkpoint, checkpoints.compute_checksum

    def write_with_wrong_checksum(run_directory, step, *arguments):
        error = int(step == STEP_COUNT and not distributed.is_primary_process())
        with mock.patch.object(
            checkpoints, "compute_checksum", lambda *args: compute_checksum(*args) ^ error
        ):
            write(run_directory, step, *arguments)

    with mock.patch.object(checkpoints, "_write_checkpoint", write_with_wrong_checksum):
        wide_method.train(workdir, sharding="fsdp")


def train_on_two_processes(root, videos):
    BACKBONES[SHALLOW_BACKBONE] = functools.partial(ResNet3D, "basic", (1, 1))
    multihost_utils.sync_global_devices = None  # Orbax's thread must run no collective.
    logging.basicConfig()
    logging.getLogger("vidjax").setLevel(logging.INFO)
    root = Path(root)
    train_with_fsdp = functools.partial(wide_method.train, sharding="fsdp")
    with mock.patch.object(memory, "_get_local_memory_budget", lambda: 1e6):
        fractions = {"hybrid": measure_state_fraction(lambda: wide_method.train(root / "hybrid"))}
    fractions["fsdp"] = measure_state_fraction(lambda: train_with_fsdp(root / "fsdp"))
    train_with_fsdp(root / "to_fsdp")
    train_with_fsdp(root / "timed", checkpoint_minutes=0.0, eval__every=0)
    wide_method.train_until_stopped(root / "from_fsdp", 7, sharding="fsdp")
    write_corrupt_checkpoint(root / "corrupt")
    train_with_fsdp(root / "corrupt")
    train_with_fsdp(BUCKET_RUN, steps=1)
    train_with_fsdp(BUCKET_RUN, steps=2)
    train_classifier(videos, root / "classifier", root / "initial", sharding="fsdp", report=True)
    print(json.dumps(fractions))


@pytest.fixture(scope="module")
def outcome(cache_directory, gcs_server, moving_videos, tmp_path_factory):
    root = tmp_path_factory.mktemp("two_processes")
    wide_method.train_until_stopped(root / "to_fsdp", 7)
    train_classifier(moving_videos, root / "initial", eval__final=False)
    gcs_server.latency = 0.0
    results = run_on_hosts(root, train_on_two_processes, root, moving_videos, use_shared_cache=True)
    assert [result.status for result in results] == [0, 0], [result.stderr for result in results]
    return {
        "root": root,
        "log": results[0].stderr,
        "fractions": [json.loads(result.stdout.splitlines()[-1]) for result in results],
        "bucket_arrays": wide_method.read_arrays(BUCKET_RUN),
    }


@pytest.mark.parametrize("name", ["fsdp", "hybrid", "timed", "to_fsdp", "corrupt"])
def test_sharded_training_matches_one_device(outcome, replicated_run, name):
    workdir = outcome["root"] / name
    assert_runs_match(workdir, replicated_run)
    actual, expected = (np.load(run / "assets" / "finish.npz") for run in (workdir, replicated_run))
    np.testing.assert_allclose(actual["hidden"], expected["hidden"], atol=1e-5)


def test_each_device_holds_its_fraction_of_the_state(outcome):
    for fractions in outcome["fractions"]:
        assert 1 / 4 <= fractions["fsdp"] < 1 / 3
        assert fractions["hybrid"] == pytest.approx(1 / 2, abs=0.01)


def test_each_process_writes_its_own_shards(outcome):
    item = outcome["root"] / "fsdp" / "checkpoints" / str(STEP_COUNT) / "training"
    byte_counts = [
        sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
        for directory in item.glob("ocdbt.process_*")
    ]
    assert len(byte_counts) == 2
    assert min(byte_counts) > 0.4 * sum(byte_counts)


def test_checkpoints_resume_in_both_directions(outcome, replicated_run, tmp_path):
    assert "to_fsdp at step 7" in outcome["log"]
    workdir = shutil.copytree(outcome["root"] / "from_fsdp", tmp_path / "run")
    assert checkpoints.list_steps(RunDirectory.open(workdir)) == [7]
    assert_runs_match(wide_method.train(workdir), replicated_run)


def test_processes_agree_on_timed_checkpoints(outcome):
    assert len(checkpoints.list_steps(RunDirectory.open(outcome["root"] / "timed"))) == 2


def test_resume_falls_back_when_checksum_of_one_process_differs(outcome):
    assert "was renamed to 12.damaged. Falling back to step 10." in outcome["log"]


def test_sharded_run_resumes_from_a_bucket(outcome):
    assert f"Resuming {BUCKET_RUN} at step 1" in outcome["log"]
    assert outcome["bucket_arrays"]["step"] == 2


def test_init_finish_and_report_work_with_sharded_state(outcome, moving_videos, tmp_path):
    workdir = outcome["root"] / "classifier"
    expected = train_classifier(moving_videos, tmp_path, outcome["root"] / "initial").path
    assert_runs_match(workdir, expected)
    moments = [np.load(run / "assets" / "finish.npz")["moments"] for run in (workdir, expected)]
    np.testing.assert_allclose(*moments, atol=1e-4)
    assert (workdir / "report.html").exists()
    assert "Omitting the report section" not in outcome["log"]


def train_with_fault(workdir, fault):
    """Trains with `fault` injected on process 1 after step 6."""
    example_counter, step_counter = itertools.count(), itertools.count(1)
    add_metrics, write = MetricAccumulator.add_step_metrics, checkpoints._write_checkpoint

    def raise_input_error(*_):
        raise vidjax.InputError("A record is corrupt.")

    def fail_at_seventh_batch():
        if next(example_counter) == 6 * 4:
            raise_input_error()

    def signal_after_sixth_step(accumulator, metrics):
        add_metrics(accumulator, metrics)
        if next(step_counter) == 6:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(3)  # Otherwise the run could end before process 0 gets the signal.

    def fill_disk(run_directory, step, *arguments):
        if step == 6:
            limit = 16_000  # Bytes: smaller than a shard, and larger than the log.
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        write(run_directory, step, *arguments)

    overrides = {"eval__every": 0, "loader__threads": 1}
    if fault == "evaluation":
        overrides["eval__every"] = 6
    if fault == "disk":
        overrides["checkpoint_every"] = 2
    if not distributed.is_primary_process():
        match fault:
            case "read":
                overrides["method"] = wide_method.add_sampler_hook(fail_at_seventh_batch)
            case "signal":
                MetricAccumulator.add_step_metrics = signal_after_sixth_step
            case "evaluation":
                EvaluationRunner.evaluate_subset = raise_input_error
            case "disk":
                checkpoints._write_checkpoint = fill_disk
    wide_method.train(workdir, sharding="fsdp", **overrides)


@pytest.mark.parametrize(
    ("fault", "status", "message", "expected_steps"),
    [
        # Process 0 may be two steps ahead at the signal, and process 1 may then lead by two steps.
        ("signal", 143, "Stopped. Run the same command to resume", range(6, 11)),
        ("read", 2, "Host 1: A record is corrupt.", range(5, 7)),
        ("evaluation", 2, "Host 1: A record is corrupt.", [6]),
        ("disk", 2, "checkpoints/6 could not be written (File too large)", [4]),
    ],
)
def test_both_processes_exit_with_checkpoint_when_one_fails(
    tmp_path, replicated_run, fault, status, message, expected_steps
):
    workdir = tmp_path / "run"
    results = run_on_hosts(tmp_path, train_with_fault, workdir, fault, device_count=1)
    assert [result.status for result in results] == [status, status], results
    assert message in "".join(result.stderr for result in results)
    assert checkpoints.get_latest_step(RunDirectory.open(workdir)) in expected_steps
    assert_runs_match(wide_method.train(workdir), replicated_run)


def test_lookahead_reports_a_failed_read_two_batches_early():
    lookahead = LookaheadIterator(1 / divisor for divisor in (1, 2, 4, 0, 8))
    assert (next(lookahead), lookahead.error) == (1, None)
    assert next(lookahead) == 1 / 2
    assert isinstance(lookahead.error, ZeroDivisionError)
    assert next(lookahead) == 1 / 4
    with pytest.raises(ZeroDivisionError):
        next(lookahead)
