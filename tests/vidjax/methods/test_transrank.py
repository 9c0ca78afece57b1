"""Tests for TransRank pretraining."""

import json
import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.loader import training_batches
from tests.helpers.recipes import (
    TINY_FLAGS,
    make_shallow_config,
    make_tiny_config,
    read_logged_metric,
)

pytestmark = pytest.mark.slow


def read_losses(run_directory):
    return list(read_logged_metric(run_directory, "loss").values())


@pytest.mark.usefixtures("optimized_compilation")
def test_demo_learns_playback_direction_and_speed(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    config = vidjax.load_config("transrank")
    config.steps = 120
    config.eval.every = 0
    config.eval.clips = 2
    run = vidjax.train(config)
    assert "this is a demo" in caplog.text
    assert run.path == tmp_path / "runs" / "transrank-demo"
    assert run.results["ranking_accuracy"] > 0.9  # Ranking only the speeds would give 0.83.
    assert (run.results["steps"], run.results["retrieval_clips"]) == (120, 2)

    results = vidjax.evaluate(run)
    assert results["speed_score_0.5x"] < results["speed_score_1x"] == 0 < results["speed_score_2x"]
    assert results["speed_order_1x_2x"] > 0.9
    assert results["probe_motion"] > 0.35  # Chance is 0.25.


def test_training_scores_every_eval_video_when_videos_have_mixed_formats(tiny_run):
    results = tiny_run.results
    assert (results["train_videos"], results["eval_videos"]) == (10, 6)
    assert (results["retrieval_gallery"], results["retrieval_queries"]) == (10, 6)
    assert results["recall_at_1"] <= results["recall_at_5"] <= results["recall_at_10"] == 1
    assert np.isfinite(read_losses(tiny_run.path)).all()


def test_training_losses_match_single_device_when_using_four_devices(
    tiny_run, mixed_format_videos, tmp_path
):
    command = [sys.executable, "-m", "vidjax.main", "--config", "transrank:small", *TINY_FLAGS]
    command += [
        "--config.log_every=1",
        "--data",
        mixed_format_videos,
        "--workdir",
        tmp_path,
        "--json",
    ]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "on 4 x cpu" in process.stderr
    rtol = 1e-3 if jax.default_backend() == "cpu" else 5e-2
    np.testing.assert_allclose(read_losses(tmp_path), read_losses(tiny_run.path), rtol=rtol)
    assert json.loads(process.stdout)["retrieval_queries"] == 6


@pytest.mark.parametrize(
    ("overrides", "task_count"),
    [
        ({"temporal": "direct", "rotation": "rank", "aspect": "direct"}, 3),
        ({"transforms": ("1x", "2x", "4x", "rev", "shuffle", "palindrome"), "aspect": "rank"}, 3),
        ({"rotation": "off", "head": "fc"}, 1),
    ],
)
def test_each_task_has_chance_loss_when_weights_are_zero(
    mixed_format_videos, overrides, task_count
):
    config = make_shallow_config("transrank", input__modality="rgb", transrank__rotation="direct")
    config.transrank.update(overrides)
    dataset = open_dataset(mixed_format_videos, 20)
    method = config.method(config, dataset.info)
    (batch,) = training_batches(dataset.train, method.sample, batch_size=10, steps=range(1))
    key = jax.random.key(0)
    params, state = jax.tree.map(
        lambda x: np.zeros(x.shape), jax.eval_shape(method.init, key, batch)
    )
    loss, aux = jax.jit(method.loss)(params, state, batch, key)

    transrank_config = config.transrank
    metrics = jax.tree.map(float, aux.metrics)
    assert len(params) == 1 + task_count
    assert ("hidden1" in params["temporal_head"]) == (transrank_config.head == "mlp")
    assert batch["frames"].shape[1] == len(transrank_config.transforms)
    assert batch["moves"].sum() == 8  # All videos except those with a single frame.
    chance_losses = {
        "temporal": {"rank": 0.5, "direct": np.log(3)},
        "rotation": {"rank": 0.5, "direct": np.log(4), "off": 0},
        "aspect": {"rank": 0.5, "direct": 1 / 3, "off": 0},
    }
    task_losses = {task: metrics.get(f"{task}_loss", 0) for task in chance_losses}
    expected_losses = {task: chance_losses[task][transrank_config[task]] for task in chance_losses}
    assert task_losses == pytest.approx(expected_losses, abs=0.11)
    spatial_loss = task_losses["rotation"] + task_losses["aspect"]
    assert float(loss) == pytest.approx(
        task_losses["temporal"] + transrank_config.spatial_weight * spatial_loss
    )


def test_training_succeeds_when_factorized_network_uses_bfloat16_and_no_labels(
    mixed_format_videos, tmp_path
):
    config = make_tiny_config(
        "transrank:small", precision="bfloat16", model__backbone="r2plus1d_18"
    )
    run = vidjax.train(config, mixed_format_videos / "train" / "cat", tmp_path)
    assert np.isfinite(read_losses(run.path)).all()
    assert (run.results["train_videos"], run.results["eval_split"]) == (4, "tenth")
    assert "recall_at_1" not in run.results
