"""Tests that every recipe's full-size step lowers for TPU and shards its batch over 64 devices."""

import json
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType

from benchmarks import pod
from benchmarks.full_size import RECIPES, make_full_size_step, write_placeholder_data
from vidjax.distributed import devices
from vidjax.distributed.sharding import BATCH_AXES
from vidjax.models.youtube8m import aggregators

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def placeholder_directory(cache_directory, tmp_path_factory):
    write_placeholder_data(directory := tmp_path_factory.mktemp("placeholder_data"))
    return directory


@pytest.mark.parametrize("recipe", RECIPES)
def test_step_lowers_for_tpu_with_fsdp_and_resident_data(recipe, placeholder_directory):
    step = make_full_size_step(recipe, placeholder_directory)
    mesh = AbstractMesh((2, 4), BATCH_AXES, axis_types=(AxisType.Auto,) * 2)
    exported, _ = pod.export_step(step, step.config.batch_size, mesh, "fsdp")
    assert exported.nr_devices == 8
    if recipe != "visil":  # ViSiL trains on cached features, which are streamed.
        (actual, *_) = pod.export_resident_batch_gather(
            step, 2, devices.get_mesh()
        ).out_tree.children()
        assert actual == jax.tree.structure(step.example)
    program = exported.mlir_module()
    # DSM resamples with matrix multiplications, so it emits no image gather.
    # The remaining gathers read one value per example.
    assert not re.search(r"stablehlo\.gather.*-> tensor<[\dx]*x(56x56|112x112)x", program)
    convolution_dtypes = set(
        re.findall(r"stablehlo\.convolution.*-> tensor<(?:\d+x){5}(\w+)>", program)
    )
    if recipe.startswith("yt8m"):
        assert re.search(r"stablehlo\.dot_general.*xbf16>", program)
    else:  # The regex matches only 3D convolutions, which a CPU lowering would not have.
        assert ("f32" if recipe == "visil" else "bf16") in convolution_dtypes


def test_partitioned_step_shards_batch_and_reduces_gradients_once():
    """Covers two recipes that compile quickly. `benchmarks.pod` checks every recipe."""
    command = [sys.executable, "-m", "benchmarks.pod", "--json", "visil", "yt8m_lstm"]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    assert len(lines) == 2
    for report in map(json.loads, lines):
        assert report["whole"] == report["moved"] == 0 < report["reduced"] < report["state"]


def test_lstm_custom_gradient_matches_scan_gradient():
    rng = np.random.default_rng(0)
    mask = np.arange(5) < np.array([[5], [2], [0]])
    inputs = rng.normal(size=(3, 5, 8))
    kernel = rng.normal(size=(2, 8))
    output_weights = rng.normal(size=(3, 5, 2))

    def compute_gradients(run_lstm):
        def compute_loss(inputs, kernel):
            return (run_lstm(inputs, mask, kernel) * output_weights).sum()

        return jax.jit(jax.grad(compute_loss, (0, 1)))(inputs, kernel)

    actual = compute_gradients(aggregators._run_lstm)
    expected = compute_gradients(aggregators._scan_lstm)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), actual, expected)
