"""After a fault on one host, every host exits with the cause, and the run can be resumed."""

import os
import signal
import time

import jax
import numpy as np
import pytest

import vidjax
from data_pipelines.storage import cache as storage_cache
from tests.helpers import toy_method
from tests.helpers.launcher import launch_hosts, run_on_hosts
from tests.helpers.recipes import read_latest_weights, read_logged_metric
from vidjax import distributed
from vidjax.distributed import failure_detection
from vidjax.runs import checkpoints
from vidjax.runs.run_directory import RunDirectory

pytestmark = pytest.mark.slow

STEP_COUNT = 120


def raise_input_error():
    raise vidjax.InputError("A record is corrupt.")


def train_with_fault(workdir, host, fault):
    def inject_fault():
        if distributed.get_process_index() == host:
            if fault == "record":
                raise_input_error()
            os.kill(os.getpid(), getattr(signal, fault))
            time.sleep(3)  # Otherwise the run could end before the other host sees the fault.

    toy_method.train(
        workdir,
        steps=STEP_COUNT,
        checkpoint_every=25,
        method=toy_method.inject_at_example(60 * 4, inject_fault),
    )


def fail_with_swapped_indices():
    """Makes the coordinator process 1, as the topology of a TPU slice may."""
    jax.process_index = lambda index=jax.process_index(): 1 - index  # noqa: B008
    with distributed.monitor_failures():
        if not distributed.is_primary_process():
            raise_input_error()
        distributed.barrier()


def fill_shared_cache():
    cache = storage_cache.get_cache_directory()
    with distributed.monitor_failures(), distributed.run_leader_first(cache):
        print("reused" if (cache / "prepared").exists() else "created")
        time.sleep(1)
        (cache / "prepared").touch()


def exit_while_primary_waits():
    failure_detection.HEARTBEAT_TIMEOUT_SECONDS = 3
    with distributed.monitor_failures():
        distributed.barrier()
        if not distributed.is_primary_process():
            os._exit(9)


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    return toy_method.train(tmp_path_factory.mktemp("uninterrupted"), steps=STEP_COUNT)


@pytest.mark.parametrize(
    ("host", "fault", "statuses", "message"),
    [
        (1, "SIGTERM", [143, 143], "Stopped. Run the same command to resume"),
        (1, "record", [2, 2], "Host 1: A record is corrupt."),
        (1, "SIGKILL", [-9, 1], "A host has died"),
        (0, "SIGKILL", [-9, -6, 1], "died"),  # JAX may abort the host before vidjax exits it.
    ],
)
def test_all_hosts_exit_and_run_resumes_when_one_host_fails(
    tmp_path, uninterrupted_run, host, fault, statuses, message
):
    run = tmp_path / "run"
    results = run_on_hosts(tmp_path, train_with_fault, run, host, fault, device_count=1)
    assert results[host].status == statuses[0], results
    assert results[1 - host].status in statuses[1:], results
    assert message in "".join(result.stderr for result in results)
    saved_step = checkpoints.get_latest_step(RunDirectory.open(run))
    assert 50 < saved_step < STEP_COUNT if fault == "SIGTERM" else saved_step in (25, 50)
    toy_method.train(run, steps=STEP_COUNT)
    assert read_logged_metric(run, "loss") == pytest.approx(
        read_logged_metric(uninterrupted_run.path, "loss"), rel=1e-2
    )
    actual, expected = (
        read_latest_weights(path)["params"]["backbone"]["w"] for path in (run, uninterrupted_run)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_hosts_exit_cleanly_when_coordinator_is_not_primary(tmp_path):
    results = run_on_hosts(tmp_path, fail_with_swapped_indices)
    assert [result.status for result in results] == [2, 2], results


def test_one_host_prepares_when_cache_is_shared(tmp_path):
    results = run_on_hosts(tmp_path, fill_shared_cache, use_shared_cache=True)
    assert [result.stdout for result in results] == ["created\n", "reused\n"], results
    assert os.listdir(tmp_path / "cache") == ["prepared"]


def test_primary_exits_when_heartbeat_times_out(tmp_path):
    primary_result, _ = run_on_hosts(tmp_path, exit_while_primary_waits)
    assert primary_result.status == 1
    assert "Host 1 has died" in primary_result.stderr


def test_train_raises_before_preparing_when_run_directory_is_not_shared(tmp_path, moving_videos):
    command = ["train", "--config", "finetune:small", "--data", moving_videos, "--workdir", "run"]
    for result in launch_hosts(tmp_path, ["-m", "vidjax", *command]):
        assert result.status == 2
        assert "not shared between host 0 and host 1" in result.stderr
        assert "Traceback" not in result.stderr
    assert not [*tmp_path.glob("*/run/*"), *tmp_path.glob("*/cache/clips")]
