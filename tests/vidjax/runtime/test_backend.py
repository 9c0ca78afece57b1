"""Tests that accelerator code paths match the reference values and gradients."""

import dataclasses
import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vidjax
from benchmarks.weights import make_random_variables
from tests.helpers.recipes import make_drifting_frames
from vidjax.augment import Box, apply_thin_plate_warp, crop_and_resize, scale_motion
from vidjax.augment.warp import resample_bilinear
from vidjax.models import ImageResNet, ResNet3D, make_backbone
from vidjax.models.layers.attention import attend_in_windows
from vidjax.models.layers.conv import conv3d
from vidjax.runtime import backend
from vidjax.runtime.flops import count_flops

GPU = dataclasses.replace(backend.GPU, fused_attention="xla")
"""The GPU backend without cuDNN attention, which cannot run on a CPU."""


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def run_with_backend(defaults, function, *inputs):
    with backend.use_backend(defaults), backend.assume_reverse_mode():
        return jax.jit(function)(*inputs)


def assert_trees_close(actual, expected, tolerance):
    def assert_close(actual, expected):
        actual, expected = np.float32(actual), np.float32(expected)
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())

    jax.tree.map(assert_close, actual, expected)


def assert_gradients_match_reference(defaults, function, *inputs, tolerance=1e-5):
    def compute_value_and_gradients(*inputs):
        output, pullback = jax.vjp(function, *inputs)
        return output, pullback(
            jax.tree.map(lambda x: draw_normal(*x.shape).astype(x.dtype), output)
        )

    expected = run_with_backend(backend.REFERENCE, compute_value_and_gradients, *inputs)
    assert_trees_close(
        run_with_backend(defaults, compute_value_and_gradients, *inputs), expected, tolerance
    )


def test_only_backend_module_queries_platform():
    sources = [*Path(vidjax.__file__).parent.rglob("*.py")]
    pattern = r"default_backend\(|device\w*(\(\))?(\[0\])?\.platform"
    assert [path.name for path in sources if re.search(pattern, path.read_text())] == ["backend.py"]


@pytest.mark.parametrize(
    ("clip", "kernel", "strides"),
    [
        ((4, 6, 7, 8), (3, 3, 3), (1, 1, 1)),
        ((5, 7, 6, 8), (3, 3, 3), (2, 2, 2)),
        ((4, 12, 10, 3), (3, 7, 7), (1, 2, 2)),
        ((4, 5, 6, 8), (1, 1, 1), (2, 2, 2)),
        ((4, 5, 6, 20), (3, 1, 1), (1, 1, 1)),
    ],
)
def test_gpu_convolution_matches_reference(clip, kernel, strides):
    inputs = draw_normal(2, *clip), draw_normal(*kernel, clip[-1], 5, seed=1)
    assert_gradients_match_reference(GPU, functools.partial(conv3d, strides=strides), *inputs)


@pytest.mark.parametrize(
    "network",
    [
        ResNet3D("basic", (2, 1), width=4),
        ResNet3D("factorised", (1, 1), width=4),
        ImageResNet(depths=(1, 1), width=2),
    ],
    ids=["basic", "factorised", "bottleneck"],
)
def test_fused_batch_norm_matches_reference(network):
    clips = draw_normal(3, 4, 12, 12, 3)
    variables = make_random_variables(network, clips)

    def apply(params, clips):
        features, statistics = network.apply(
            {**variables, "params": params}, clips, True, mutable="batch_stats"
        )
        return features.pooled, jax.lax.stop_gradient(statistics)

    assert_gradients_match_reference(GPU, apply, variables["params"], clips, tolerance=2e-4)


def test_custom_gradients_apply_only_when_reverse_mode_is_assumed():
    network = ResNet3D("basic", (1, 1), width=4)
    clips = draw_normal(2, 4, 12, 12, 3)
    variables = make_random_variables(network, clips)

    def apply(clips):
        return network.apply(variables, clips, True, mutable="batch_stats")[0].pooled

    with backend.use_backend(GPU):
        assert jax.eval_shape(lambda x: jax.jvp(apply, [x], [x])[1], clips).shape == (2, 8)
        with backend.assume_reverse_mode():
            assert "fused_batch_norm_relu" in str(jax.make_jaxpr(apply)(clips))


@pytest.mark.parametrize("has_mask", [False, True])
def test_fused_attention_matches_reference(has_mask):
    region_ids = np.random.default_rng(0).integers(2, size=(3, 6, 1))
    attend = functools.partial(
        attend_in_windows, mask=region_ids == region_ids.mT if has_mask else None
    )
    inputs = [jnp.bfloat16(draw_normal(2, 3, 6, 4, 8, seed=seed)) for seed in range(3)]
    assert_gradients_match_reference(GPU, attend, *inputs, draw_normal(4, 6, 6), tolerance=2e-2)


@pytest.mark.parametrize(("dtype", "expected"), [("bfloat16", {"cudnn"}), ("float32", set())])
def test_swin_uses_cudnn_attention_only_when_dtype_is_bfloat16(dtype, expected, monkeypatch):
    implementations = set()

    def record_call(queries, *_, implementation, **options):
        implementations.add(implementation)
        return queries

    monkeypatch.setattr(jax.nn, "dot_product_attention", record_call)
    clips = jax.ShapeDtypeStruct((1, 4, 64, 64, 3), dtype)
    with backend.use_backend(backend.GPU):
        jax.eval_shape(make_backbone("swin_t").init, jax.random.key(0), clips)
    assert implementations == expected


def test_resampling_by_products_matches_gathers_beyond_the_border():
    points = np.random.default_rng(0).uniform(-3, 14, (2, 40, 30)).astype(np.float32)
    inputs = draw_normal(9, 12, 3), points
    assert_trees_close(
        run_with_backend(backend.TPU, resample_bilinear, *inputs), resample_bilinear(*inputs), 1e-5
    )


@pytest.mark.parametrize("augment", [apply_thin_plate_warp, scale_motion])
def test_tpu_augmentations_match_reference_without_gathers(augment):
    inputs = (
        jax.random.key(0),
        np.float32(make_drifting_frames(0, frame_count=3, size=(40, 40)) / 255),
    )
    with backend.use_backend(backend.TPU):
        assert "stablehlo.gather" not in jax.jit(augment).lower(*inputs).as_text()
    assert_trees_close(
        run_with_backend(backend.TPU, augment, *inputs), jax.jit(augment)(*inputs), 1e-3
    )


def test_gpu_crop_is_within_half_a_level_and_exact_in_float32():
    def crop(clip):
        return crop_and_resize(clip, jnp.array([32, 48]), Box(1.5, 3.2, 25.0, 40.0), 16)

    def crop_in_float32(clip):
        with backend.use_precision("float32"):
            return crop(clip)

    clip = make_drifting_frames(0, frame_count=2)
    assert 0 < np.abs(run_with_backend(GPU, crop, clip) - crop(clip)).max() < 0.5
    np.testing.assert_allclose(run_with_backend(GPU, crop_in_float32, clip), crop(clip), atol=1e-3)


def test_count_flops_counts_products_loops_and_convolution_gradients():
    def multiply_five_times(x):
        return jax.lax.scan(lambda carry, _: (carry @ x, None), x[:2], length=5)[0]

    assert count_flops(multiply_five_times, np.ones((3, 3))) == 5 * 2 * (2 * 3 * 3)
    inputs = np.ones((1, 4, 4, 4, 8), "f"), np.ones((3, 3, 3, 8, 5), "f")
    gradients = jax.value_and_grad(lambda *x: conv3d(*x, (2, 2, 2)).sum(), (0, 1))
    assert count_flops(gradients, *inputs) == 3 * 2 * (2 * 2 * 2 * 5) * (27 * 8)
