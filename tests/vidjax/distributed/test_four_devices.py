"""One process with four devices shards the state over them, and matches one device's results."""

import functools
import json
import logging
import re
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import vidjax
from tests.helpers import toy_method, wide_method
from tests.helpers.launcher import run_on_hosts
from tests.helpers.recipes import SHALLOW_BACKBONE, make_shallow_config
from tests.helpers.wide_method import assert_runs_match, measure_state_fraction
from vidjax.distributed.sharding import make_mesh
from vidjax.models import BACKBONES, ResNet3D
from vidjax.runtime import backend
from vidjax.training import memory
from vidjax.training.optimizer import make_optimizer, make_schedule
from vidjax.training.train_step import Learner

pytestmark = pytest.mark.slow


def train_moco(videos, workdir, sharding):
    """Trains MoCo, which covers convolutions, BatchNorm, a teacher and a queue."""
    overrides = {"steps": 3, "batch_size": 8, "log_every": 1, "model__width": 16}
    config = make_shallow_config("moco", sharding=sharding, eval__final=False, **overrides)
    config.optimizer.name = "sgd"
    return vidjax.train(config, videos, workdir)


def list_collectives(mesh, microbatch_count):
    """Returns each collective of the FSDP step, with the dimensions of its results."""
    config = toy_method.make_config(optimizer__name="adamw")
    method = wide_method.make_method(config, None).with_assets({"mean": np.zeros(4, "float32")})
    schedule = make_schedule(config, 10)
    learner = Learner(method, make_optimizer(config, schedule), schedule, seed=0)
    batch = {"x": np.empty((24, 4), "float32"), "y": np.empty(24, "float32")}
    return find_collectives(
        memory.lower_step(learner, batch, mesh, "fsdp", microbatch_count=microbatch_count)
    )


def list_convolution_collectives(mesh):
    """Returns the FSDP step's collectives for a 3D ResNet on the GPU backend, with 28 videos."""
    config = make_shallow_config("speednet", model__width=16, model__stem="torchvision")
    schedule = make_schedule(config, 10)
    method = config.method(config, vidjax.DataInfo((), 28, 0, labelled=False))
    learner = Learner(method, make_optimizer(config, schedule), schedule, seed=0)
    batch = {
        "frames": np.empty((28, 2, 5, 20, 20, 3), "uint8"),
        "size": np.empty((28, 2), "int32"),
        "moves": np.empty(28, bool),
    }
    with backend.use_backend(backend.GPU):
        return find_collectives(memory.lower_step(learner, batch, mesh, "fsdp"))


def find_collectives(lowered):
    pattern = r" = (.+?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)\("
    return [
        (name, dimensions)
        for results, name in re.findall(pattern, lowered.compile().as_text())
        for dimensions in re.findall(r"\[([\d,]*)\]", results)
    ]


def train_on_four_devices(root, videos):
    BACKBONES[SHALLOW_BACKBONE] = functools.partial(ResNet3D, "basic", (1, 1))
    root = Path(root)
    logging.basicConfig()
    logging.getLogger("vidjax").setLevel(logging.INFO)
    with mock.patch.object(memory, "_get_local_memory_budget", lambda: 1e6):
        train_with_auto = functools.partial(wide_method.train, root / "auto", microbatches=2)
        fractions = {"auto": measure_state_fraction(train_with_auto)}
    fractions["moco"] = measure_state_fraction(lambda: train_moco(videos, root / "moco", "fsdp"))
    fractions["to_fsdp"] = measure_state_fraction(
        lambda: wide_method.train(root / "to_fsdp", sharding="fsdp")
    )
    wide_method.train_until_stopped(root / "from_fsdp", 7, sharding="fsdp")
    collectives = [
        list_collectives(make_mesh(jax.devices()), microbatch_count=1),
        list_collectives(make_mesh(jax.devices()[2:]), microbatch_count=2),
        list_convolution_collectives(make_mesh(jax.devices())),
    ]
    print(json.dumps({"fractions": fractions, "collectives": collectives}))


@pytest.fixture(scope="module")
def outcome(cache_directory, moving_videos, tmp_path_factory):
    root = tmp_path_factory.mktemp("four_devices")
    wide_method.train_until_stopped(root / "to_fsdp", 7)
    (result,) = run_on_hosts(
        root, train_on_four_devices, root, moving_videos, host_count=1, device_count=4
    )
    assert result.status == 0, result.stderr
    return {"root": root, "log": result.stderr, **json.loads(result.stdout.splitlines()[-1])}


def test_auto_shards_and_logs_reason_when_replicated_state_does_not_fit(outcome, tmp_path):
    assert re.search(
        r"over 4 devices \(sharding=auto\).* 82[89]\.\d kB if replicated", outcome["log"]
    )
    assert_runs_match(outcome["root"] / "auto", wide_method.train(tmp_path, microbatches=2))


def test_fsdp_matches_replicated_training_of_a_video_network(outcome, moving_videos, tmp_path):
    assert_runs_match(outcome["root"] / "moco", train_moco(moving_videos, tmp_path, "replicated"))


@pytest.mark.parametrize("name", ["auto", "moco", "to_fsdp"])
def test_each_device_holds_under_a_third_of_the_state(outcome, name):
    assert 1 / 4 <= outcome["fractions"][name] < 1 / 3


def test_fsdp_resumes_a_replicated_checkpoint(outcome, replicated_run):
    assert "to_fsdp at step 7" in outcome["log"]
    assert_runs_match(outcome["root"] / "to_fsdp", replicated_run)


def test_one_device_resumes_an_fsdp_checkpoint(outcome, replicated_run, caplog):
    with caplog.at_level(logging.INFO, "vidjax"):
        run = wide_method.train(outcome["root"] / "from_fsdp")
    assert "from_fsdp at step 7" in caplog.text
    assert_runs_match(run, replicated_run)


@pytest.mark.parametrize("case_index", [0, 1])
def test_lowered_step_gathers_weights_and_moves_no_activation(outcome, case_index):
    collectives = outcome["collectives"][case_index]
    assert {dimensions for name, dimensions in collectives if "reduce" not in name} == {
        "128,256",
        "256,32",
    }
    assert {name for name, _ in collectives} <= {"all-gather", "all-reduce", "reduce-scatter"}
    sizes = {size for _, dimensions in collectives for size in dimensions.split(",")}
    assert not sizes & {"24", "12", "6"}  # The batch, a microbatch and a device's rows.


def test_convolution_gradients_move_no_activation(outcome):
    sizes = {size for _, dimensions in outcome["collectives"][2] for size in dimensions.split(",")}
    assert "3" in sizes  # The kernel size.
    assert not sizes & {"56", "14"}  # The clips per batch and per device.
