"""Two hosts with two devices each give the same results as one process."""

import functools
import json
import os
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from etils import epath
from safetensors.numpy import save_file

import vidjax
from data_pipelines.synthetic.youtube8m import write_shards
from tests.helpers import toy_method
from tests.helpers.launcher import ProcessResult, run_on_hosts
from tests.helpers.recipes import (
    SHALLOW_BACKBONE,
    make_shallow_config,
    read_latest_weights,
    read_logged_metric,
)
from tests.helpers.youtube8m import make_quick_config, open_shard_dataset
from tests.vidjax.youtube8m.test_extraction import IMAGE, KEY, SmallInception
from vidjax import distributed
from vidjax.models import BACKBONES, ResNet3D
from vidjax.pretrained.converters.torch import to_torch
from vidjax.youtube8m import feature_extractor

RUN_NAMES = "moco", "finetune", "yt8m", "toy"
TIMING_KEYS = "videos_per_second", "input_wait"


class Outcome(NamedTuple):
    root: Path
    host_results: list[ProcessResult]
    resume_step: int


def run_all_commands(input_directory, output_directory):
    """Runs every multi-host command. Only the batch sizes are divisible by the device count, 4."""
    input_directory, output_directory = Path(input_directory), Path(output_directory)
    overrides = {"steps": 4, "batch_size": 8, "log_every": 1, "optimizer__name": "sgd"}
    vidjax.train(
        make_shallow_config("moco", **overrides),
        input_directory / "videos",
        output_directory / "moco",
    )
    config = make_shallow_config("finetune", microbatches=2, remat=True, **overrides)
    vidjax.train(
        config,
        input_directory / "videos",
        output_directory / "finetune",
        init=output_directory / "moco",
    )
    config = make_quick_config("yt8m_moe", steps=6, eval__every=3, eval__videos=9, log_every=1)
    vidjax.train(config, input_directory / "shards", output_directory / "yt8m")
    toy_method.train(output_directory / "toy")
    vidjax.evaluate(output_directory / "yt8m", input_directory / "other_shards")
    vidjax.embed(
        output_directory / "finetune", input_directory / "videos", output_directory / "videos.npz"
    )
    vidjax.embed(
        output_directory / "yt8m", input_directory / "shards", output_directory / "shards.npz"
    )
    vidjax.extract(
        input_directory / "videos",
        output_directory / "records",
        weights=input_directory / "small.safetensors",
    )


def run_host(input_directory, output_directory, stopped_run):
    BACKBONES[SHALLOW_BACKBONE] = functools.partial(ResNet3D, "basic", (1, 1))
    feature_extractor.InceptionV3 = SmallInception
    read_indices = []
    run_all_commands(input_directory, output_directory)

    def record_indices(sample):
        return lambda source, index, rng, assets: (
            read_indices.append(index) or sample(source, index, rng, assets)
        )

    run = toy_method.train(stopped_run, method=toy_method.wrap_sampler(record_indices))
    Path("report.json").write_text(
        json.dumps({"read_count": len(read_indices), "results": run.results})
    )
    toy_method.train(f"{output_directory}/mismatched", seed=distributed.get_process_index())


@pytest.fixture(scope="module")
def outcome(cache_directory, moving_videos, tmp_path_factory):
    root = tmp_path_factory.mktemp("hosts")
    videos = shutil.copytree(moving_videos, root / "videos")
    (videos / "test" / "still" / "8.mp4").write_text("broken")
    for name, record_counts in ("shards", (301, 43)), ("other_shards", (10, 27)):
        (root / name).mkdir()
        write_shards(
            epath.Path(root / name),
            record_counts,
            class_count=8,
            feature_dims=(32, 8),
            frame_count_range=(3, 8),
        )
    save_file(to_torch(SmallInception().init(KEY, IMAGE)), root / "small.safetensors")
    interrupted_method = toy_method.inject_at_example(
        30 * 8, lambda: os.kill(os.getpid(), signal.SIGINT)
    )
    with pytest.raises(KeyboardInterrupt):
        toy_method.train(root / "stopped", method=interrupted_method)
    resume_step = max(map(int, os.listdir(root / "stopped" / "checkpoints")))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feature_extractor, "InceptionV3", SmallInception)
        run_all_commands(root, root / "one_host")
    host_results = run_on_hosts(root, run_host, root, root / "two_hosts", root / "stopped")
    return Outcome(root, host_results, resume_step)


def read_untimed_results(path):
    return {
        name: value
        for name, value in json.loads(path.read_text()).items()
        if name not in TIMING_KEYS
    }


def assert_runs_match(actual, expected):
    assert read_logged_metric(actual, "loss") == pytest.approx(
        read_logged_metric(expected, "loss"), rel=1e-3
    )
    assert read_untimed_results(actual / "results.json") == pytest.approx(
        read_untimed_results(expected / "results.json"), abs=1e-3
    )
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)
    jax.tree.map(assert_close, read_latest_weights(actual), read_latest_weights(expected))


@pytest.mark.parametrize("name", RUN_NAMES)
def test_train_matches_one_host(outcome, name):
    root, host_results, _ = outcome
    assert (root / "two_hosts" / name / "results.json").exists(), host_results
    assert_runs_match(root / "two_hosts" / name, root / "one_host" / name)
    assert read_untimed_results(root / "two_hosts" / name / "results.json")["eval_videos"] % 4
    assert len([*(root / "two_hosts" / name).glob("events.*")]) == 1


def test_evaluate_matches_one_host(outcome):
    (actual,), (expected,) = (
        (outcome.root / layout / "yt8m").glob("results-*") for layout in ("two_hosts", "one_host")
    )
    assert read_untimed_results(actual) == pytest.approx(read_untimed_results(expected), abs=1e-3)
    assert read_untimed_results(actual)["eval_videos"] == 27


@pytest.mark.parametrize(("name", "expected_count"), [("videos", 35), ("shards", 344)])
def test_embed_matches_one_host(outcome, name, expected_count):
    actual, expected = (
        np.load(outcome.root / layout / f"{name}.npz") for layout in ("two_hosts", "one_host")
    )
    assert actual["videos"].tolist() == expected["videos"].tolist()
    assert len(actual["videos"]) == expected_count
    np.testing.assert_allclose(actual["embeddings"], expected["embeddings"], atol=1e-3)


def test_extract_matches_one_host(outcome):
    actual, expected = (
        open_shard_dataset(outcome.root / layout / "records", audio=False).train
        for layout in ("two_hosts", "one_host")
    )
    assert actual.get_ids() == expected.get_ids()
    indices = np.arange(len(expected))
    np.testing.assert_allclose(
        actual.read_means(indices, False), expected.read_means(indices, False), atol=0.05
    )
    assert "8.mp4" in (outcome.root / "two_hosts" / "records" / "skipped.csv").read_text()


def test_each_host_reads_half_of_the_examples_when_resuming_single_host_run(outcome):
    root, _, resume_step = outcome
    assert_runs_match(root / "stopped", root / "one_host" / "toy")
    reports = [json.loads((root / f"host{host}" / "report.json").read_text()) for host in (0, 1)]
    assert reports[0] == reports[1]
    assert reports[0]["read_count"] == (60 - resume_step) * 8 // 2 > 0


def test_train_raises_on_every_host_when_configs_differ(outcome):
    for result in outcome.host_results:
        assert result.status == 2
        assert "Host 1 differs from host 0 in seed" in result.stderr
