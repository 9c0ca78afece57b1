"""Full runs with resident data, the GPU code paths, profiling and a known peak FLOP/s."""

import gc
import logging
import re
import weakref
from unittest import mock

import jax
import numpy as np
import pytest

import vidjax
from tests.helpers import toy_method
from tests.helpers.recipes import make_shallow_config, read_latest_weights, read_logged_metric
from tests.helpers.youtube8m import make_quick_config, write_video_level_shard
from vidjax.cli import main
from vidjax.input_pipeline.device_cache import DeviceCache
from vidjax.runtime import backend
from vidjax.training import utilization


def assert_same_weights(actual_run, expected_run):
    jax.tree.map(
        np.testing.assert_array_equal,
        read_latest_weights(actual_run),
        read_latest_weights(expected_run),
    )


def test_gpu_backend_matches_cpu_when_clips_are_resident(mixed_format_videos, tmp_path, caplog):
    def train(name, **overrides):
        config = make_shallow_config(
            "transrank", steps=3, log_every=1, precision="float32", **overrides
        )
        config.optimizer.name, config.eval.final = "sgd", False
        return vidjax.train(config, mixed_format_videos, tmp_path / name)

    expected = train("cpu")
    with backend.use_backend(backend.GPU), caplog.at_level(logging.INFO, "vidjax"):
        actual = train("gpu", loader__cache="device", deterministic=True)
    assert "Keeping the training set in device memory" in caplog.text
    for metric in "loss", "gradient_norm":
        assert read_logged_metric(actual.path, metric) == pytest.approx(
            read_logged_metric(expected.path, metric), rel=1e-3
        )


def test_train_gives_identical_weights_when_records_are_resident(tmp_path):
    (tmp_path / "shards").mkdir()
    write_video_level_shard(tmp_path / "shards" / "train0.tfrecord", 50)

    def train(name, cache_mode, step_count):
        config = make_quick_config("yt8m_moe", steps=step_count, loader__cache=cache_mode)
        return vidjax.train(config, tmp_path / "shards", tmp_path / name)

    for name, modes in {"streamed": ["off", "off"], "resident": ["device", "device"]}.items():
        for mode, step_count in zip(modes, [37, 45], strict=True):
            train(name, mode, step_count)
    assert_same_weights(tmp_path / "resident", tmp_path / "streamed")


def test_resident_data_is_freed_when_training_ends(tmp_path):
    (tmp_path / "shards").mkdir()
    write_video_level_shard(tmp_path / "shards" / "train0.tfrecord", 50)
    tables, load_table = [], DeviceCache.load_table

    def record_table(cache, name, *arguments):
        load_table(cache, name, *arguments)
        tables.append(weakref.ref(cache.arrays[name]))

    gc.disable()
    try:
        with mock.patch.object(DeviceCache, "load_table", record_table):
            config = make_quick_config("yt8m_moe", steps=3, loader__cache="device")
            vidjax.train(config, tmp_path / "shards", tmp_path / "run")
        assert [table() for table in tables] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("recipe", ["transrank", "dsm", "yt8m_dbof"])
def test_every_product_uses_highest_precision_when_precision_is_float32(
    recipe, mixed_format_videos, tmp_path
):
    programs = []

    def record_program(lowered, *_):
        if "gradient_norm" in (text := lowered.as_text()):
            programs.append(text)
            raise vidjax.InputError("Recorded.")
        return compile_program(lowered)

    compile_program = jax.stages.Lowered.compile
    is_video = recipe != "yt8m_dbof"
    config = make_shallow_config(recipe) if is_video else make_quick_config(f"{recipe}:small")
    config.precision = "float32"
    with (
        backend.use_backend(backend.GPU),
        mock.patch.object(jax.stages.Lowered, "compile", record_program),
        pytest.raises(vidjax.InputError, match="Recorded"),
    ):
        vidjax.train(config, mixed_format_videos if is_video else None, tmp_path)
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", programs[0])
    assert products and all(line.count("HIGHEST") == 2 for line in products)
    assert "f16>" not in programs[0]


def test_profile_steps_traces_only_the_requested_steps(tmp_path):
    run = vidjax.train(
        toy_method.make_config(steps=8, profile_steps=(3, 5)), toy_method.make_data(), tmp_path
    )
    (path,) = tmp_path.glob("plugins/profile/*/*.xplane.pb")
    planes = jax.profiler.ProfileData.from_file(str(path)).planes
    names = [event.name for plane in planes for line in plane.lines for event in line.events]
    assert names.count("train_step") == 3
    assert run.results["steps"] == 8


@pytest.mark.parametrize("text", ["5", "0,3", "6,5", "a,b", "1,2,3"])
def test_profile_steps_is_rejected_when_not_a_valid_range(text, capsys):
    assert main(["train", "--config=transrank", f"--config.profile_steps={text}"]) == 2
    assert "profile_steps must be the first and the last step" in capsys.readouterr().err


def test_run_reports_utilization_when_the_peak_is_known(tmp_path, monkeypatch):
    unknown_peak_run = vidjax.train(
        toy_method.make_config(steps=4), toy_method.make_data(), tmp_path / "unknown"
    )
    assert "model_flops_utilization" not in unknown_peak_run.results
    monkeypatch.setattr(utilization, "get_peak_flops", lambda _: 1e9)
    config = toy_method.make_config(steps=4)
    run = vidjax.train(config, toy_method.make_data(), tmp_path / "known")
    flops_per_example = 2 * 2 * 4  # A matmul with 4 weights, and its weight gradient.
    expected = run.results["videos_per_second"] * flops_per_example / 1e9
    assert run.results["model_flops_utilization"] == pytest.approx(expected)
    assert (
        read_logged_metric(run.path, "model_flops_utilization").keys()
        == read_logged_metric(run.path, "loss").keys()
    )


@pytest.mark.parametrize(
    ("device_kind", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-40GB", 312e12),
        ("NVIDIA L4", 121e12),
        ("Tesla T4", 65e12),
        ("TPU v5 lite", 197e12),
        ("TPU v5", 459e12),
        ("NVIDIA RTX A1000", None),
        ("NVIDIA L40", None),
    ],
)
def test_get_peak_flops_distinguishes_similar_device_kinds(device_kind, expected):
    assert utilization.get_peak_flops(device_kind) == expected
