"""A two-layer network on the toy data. It is wide enough to shard, and uses every hook."""

import dataclasses
import functools
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vidjax
from tests.helpers import toy_method
from tests.helpers.recipes import read_logged_metric
from vidjax.evaluation import HostEvaluator
from vidjax.runs import checkpoints
from vidjax.runs.run_directory import RunDirectory
from vidjax.training.loop import TrainingLoop

WIDTH = 128
STEP_COUNT = 12


def predict(params, x):
    """Returns predictions of shape [B] for inputs of shape [B, 4]."""
    weights = params["backbone"]
    return (jnp.tanh(jnp.tanh(x @ weights["input"]) @ weights["hidden"]) @ weights["output"]).sum(1)


def make_method(config, data):
    """Returns the wide method, which has a momentum teacher and a PRNG key in its state."""

    def init(key, batch, assets):
        # One kernel is sharded by row, one by column, and one is replicated.
        shapes = {"input": (4, WIDTH), "hidden": (WIDTH, 2 * WIDTH), "output": (2 * WIDTH, 32)}
        keys = jax.random.split(key, 3)
        weights = {
            name: jax.random.normal(key, shape) / math.sqrt(math.prod(shape))
            for key, (name, shape) in zip(keys, shapes.items(), strict=True)
        }
        params = {"backbone": weights}
        return params, {"teacher": params, "mean": jnp.asarray(assets["mean"]), "key": key}

    def start(params, state, assets):
        weights = params["backbone"]
        weights = weights | {"hidden": 8 * np.asarray(weights["hidden"])}
        return {"backbone": weights}, state

    def loss(params, state, batch, key):
        x = batch["x"] + config.noise * jax.random.normal(key, batch["x"].shape)
        targets = batch["y"] + 0.1 * predict(state["teacher"], batch["x"])
        return jnp.square(predict(params, x) - targets).mean(), vidjax.Aux(state)

    def update(params, state, _):
        return params, state | {"teacher": optax.incremental_update(params, state["teacher"], 0.1)}

    def score_examples(params, state, rows):
        return {"error": jnp.abs(predict(params, rows[:, :4] - state["mean"]) - rows[:, 4])}

    def score_on_host(params, state, source):
        return {"teacher_norm": float(np.linalg.norm(state["teacher"]["backbone"]["hidden"]))}

    return dataclasses.replace(
        toy_method.make_method(config, data),
        init=init,
        start=start,
        loss=loss,
        update=update,
        trainable=None,
        finish=lambda params, state, source: {"hidden": np.asarray(params["backbone"]["hidden"])},
        evaluators=(
            vidjax.Evaluator(lambda source, index, rng: source[index], score_examples),
            HostEvaluator(score_on_host),
        ),
    )


def add_sampler_hook(hook):
    """Returns `make_method`, under the same name, calling `hook` before it loads each example."""

    @functools.wraps(make_method)
    def make_hooked_method(config, data):
        method = make_method(config, data)

        def sample(*args, **kwargs):
            hook()
            return method.sample(*args, **kwargs)

        return dataclasses.replace(method, sample=sample)

    return make_hooked_method


def train(workdir, **overrides):
    """Trains the wide method with AdamW."""
    defaults = {
        "method": make_method,
        "steps": STEP_COUNT,
        "log_every": 2,
        "eval__every": 10,
        "optimizer__name": "adamw",
        "optimizer__learning_rate": 1e-3,
        "optimizer__clip_norm": 1.0,
    }
    return toy_method.train(workdir, **(defaults | overrides))


def train_until_stopped(workdir, step, **overrides):
    """Leaves a run whose newest checkpoint is at `step`, as if it had been killed later."""
    run = train(workdir, checkpoint_every=step, eval__every=0, **overrides)
    if jax.process_index() == 0:
        (run.path / "checkpoints" / str(STEP_COUNT)).rmtree()
        (run.path / "results.json").unlink()


def measure_state_fraction(run_training):
    """Returns the largest fraction of the state's bytes that a device holds during training."""
    fractions, run_loop = [], TrainingLoop.run

    def run_and_measure(loop, *arguments):
        state = run_loop(loop, *arguments)
        arrays = jax.tree.leaves(state)
        for device in jax.local_devices():
            shards = [s for array in arrays for s in array.addressable_shards if s.device == device]
            fractions.append(count_bytes([shard.data for shard in shards]) / count_bytes(arrays))
        return state

    with mock.patch.object(TrainingLoop, "run", run_and_measure):
        run_training()
    return max(fractions)


def count_bytes(arrays):
    """Returns the total size of `arrays` in bytes."""
    return sum(array.size * array.dtype.itemsize for array in arrays)


def read_arrays(workdir):
    """Returns the newest checkpoint's weights and optimizer state, by path."""
    run_directory = RunDirectory.open(workdir)
    step = checkpoints.get_latest_step(run_directory)
    model, training = (
        checkpoints.read_checkpoint_item(run_directory, step, name)
        for name in checkpoints.ITEM_NAMES
    )
    del training["meter"]
    return model | training


def assert_runs_match(actual, expected, atol=1e-5):
    """Asserts that two runs have nearly equal losses, results and checkpoint arrays."""
    actual, expected = (RunDirectory.open(workdir) for workdir in (actual, expected))
    assert read_logged_metric(actual.path, "loss") == pytest.approx(
        read_logged_metric(expected.path, "loss"), rel=1e-4
    )
    timings = {"videos_per_second": 0, "input_wait": 0}
    assert actual.read_results() | timings == pytest.approx(
        expected.read_results() | timings, abs=1e-3
    )
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=atol)
    jax.tree.map(assert_close, read_arrays(actual.path), read_arrays(expected.path))
