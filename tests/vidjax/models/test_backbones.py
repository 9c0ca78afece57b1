"""Tests for the backbones and their layers."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from vidjax.models import (
    BACKBONES,
    BatchNorm,
    HeadSpec,
    InputSpec,
    ModelSpec,
    VideoNetwork,
    make_backbone,
)
from vidjax.models.layers import cpu_conv, winograd
from vidjax.models.layers.conv import conv3d
from vidjax.models.layers.pooling import max_pool
from vidjax.runtime import backend

KEY = jax.random.key(0)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def convolve_reference(x, kernel, strides):
    padding = [(size // 2, size // 2) for size in kernel.shape[:3]]
    layout = ("NDHWC", "DHWIO", "NDHWC")
    return lax.conv_general_dilated(x, kernel, strides, padding, dimension_numbers=layout)


def assert_outputs_and_gradients_close(optimized_fn, reference_fn, *inputs, tolerance=1e-5):
    def compute_output_and_gradients(function, *inputs):
        y, pullback = jax.vjp(function, *inputs)
        return y, *pullback(sample_normal(*y.shape, seed=2))

    run_optimized = backend.jit(functools.partial(compute_output_and_gradients, optimized_fn))
    run_reference = backend.jit(functools.partial(compute_output_and_gradients, reference_fn))
    for actual, expected in zip(run_optimized(*inputs), run_reference(*inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.parametrize(
    ("clip_size", "kernel_size", "strides"),
    [
        ((4, 6, 7), (3, 3, 3), (1, 1, 1)),
        ((5, 7, 6), (3, 3, 3), (2, 2, 2)),
        ((1, 2, 2), (3, 3, 3), (1, 1, 1)),
        ((1, 1, 1), (3, 3, 3), (2, 2, 2)),
        ((4, 12, 10), (3, 7, 7), (1, 2, 2)),
        ((4, 11, 10), (3, 7, 7), (1, 2, 2)),
        ((3, 8, 8), (1, 7, 7), (1, 2, 2)),
        ((6, 12, 10), (7, 7, 7), (2, 2, 2)),
        ((2, 4, 3), (3, 3, 3), (1, 1, 1)),
        ((5, 4, 4), (3, 1, 1), (2, 1, 1)),
        ((4, 5, 5), (1, 1, 1), (2, 2, 2)),
    ],
)
def test_conv3d_matches_reference_convolution(clip_size, kernel_size, strides):
    optimized_fn = functools.partial(conv3d, strides=strides)
    reference_fn = functools.partial(convolve_reference, strides=strides)
    assert_outputs_and_gradients_close(
        optimized_fn,
        reference_fn,
        sample_normal(2, *clip_size, 3),
        sample_normal(*kernel_size, 3, 5, seed=1),
    )


@pytest.mark.parametrize(
    ("clip_shape", "kernel_shape", "tile_sizes"),
    [
        ((5, 7, 6, 3), (3, 3, 3, 3, 5), (4, 4, 4)),
        ((2, 5, 9, 3), (3, 3, 3, 3, 5), (2, 1, 3)),
        ((3, 6, 5, 3), (1, 3, 3, 3, 5), (1, 4, 4)),
        ((6, 5, 5, 3), (3, 1, 1, 3, 5), (4, 1, 1)),
    ],
)
def test_winograd_convolution_matches_reference_convolution(
    monkeypatch, clip_shape, kernel_shape, tile_sizes
):
    selector_calls = []

    def select_tile_sizes(*args):
        selector_calls.append(args)
        return tile_sizes

    monkeypatch.setattr(cpu_conv, "_MIN_WINOGRAD_MULTIPLICATIONS", 1)
    monkeypatch.setattr(cpu_conv, "_MAX_NARROW_CHANNELS", 0)
    monkeypatch.setattr(winograd, "select_tile_sizes", select_tile_sizes)
    padding = tuple((size // 2,) * 2 for size in kernel_shape[:3])
    optimized_fn = functools.partial(cpu_conv.convolve, strides=(1, 1, 1), padding=padding)
    reference_fn = functools.partial(convolve_reference, strides=(1, 1, 1))
    assert_outputs_and_gradients_close(
        optimized_fn,
        reference_fn,
        sample_normal(2, *clip_shape),
        sample_normal(*kernel_shape, seed=1),
    )
    assert selector_calls


@pytest.mark.parametrize(
    ("input_shape", "kernel_shape", "strides"),
    [
        ((5, 7, 14, 14, 64), (3, 3, 3, 64, 48), (1, 1, 1)),
        ((8, 9, 32, 32, 3), (3, 7, 7, 3, 16), (1, 2, 2)),
    ],
)
def test_conv3d_matches_reference_convolution_when_inputs_are_large(
    input_shape, kernel_shape, strides
):
    optimized_fn = functools.partial(conv3d, strides=strides)
    reference_fn = functools.partial(convolve_reference, strides=strides)
    assert_outputs_and_gradients_close(
        optimized_fn,
        reference_fn,
        sample_normal(*input_shape),
        sample_normal(*kernel_shape, seed=1),
        tolerance=3e-5,
    )


def test_conv3d_matches_reference_convolution_when_dtype_is_bfloat16():
    def optimized_fn(x, kernel):
        return conv3d(x.astype("bfloat16"), kernel.astype("bfloat16"), (1, 2, 2)).astype("f")

    reference_fn = functools.partial(convolve_reference, strides=(1, 2, 2))
    inputs = sample_normal(2, 3, 9, 8, 6), sample_normal(3, 3, 3, 6, 5, seed=1)
    assert_outputs_and_gradients_close(optimized_fn, reference_fn, *inputs, tolerance=2e-2)


@pytest.mark.parametrize(
    ("window", "strides"),
    [((3, 3, 3), (2, 2, 2)), ((3, 3, 3), (1, 1, 1)), ((1, 2, 2), (1, 2, 2))],
)
def test_max_pool_matches_flax_and_conserves_gradient_on_ties(window, strides):
    optimized_fn = functools.partial(max_pool, window=window, strides=strides)
    padding = [((size - 1) // 2, size // 2) for size in window]
    reference_fn = functools.partial(
        nn.max_pool, window_shape=window, strides=strides, padding=padding
    )
    assert_outputs_and_gradients_close(optimized_fn, reference_fn, sample_normal(2, 5, 6, 7, 3))

    tied_input = np.zeros((2, 5, 6, 7, 3), "f")
    gradient = jax.jit(jax.grad(lambda x: optimized_fn(x).sum()))(tied_input)
    assert gradient.sum() == jax.eval_shape(optimized_fn, tied_input).size


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_conv3d_lowers_to_one_native_convolution_on_accelerators(platform):
    x = jnp.ones((1, 4, 8, 8, 3), jnp.bfloat16)
    kernel = jnp.ones((3, 3, 3, 3, 4), jnp.bfloat16)
    traced = jax.jit(functools.partial(conv3d, strides=(1, 1, 1))).trace(x, kernel)
    stablehlo = traced.lower(lowering_platforms=(platform,)).as_text()
    assert stablehlo.count("stablehlo.convolution") == 1
    assert "[b, 0, 1, 2, f]" in stablehlo


@pytest.mark.parametrize(
    ("name", "stem", "parameter_count", "last_stage_shape"),
    [
        ("r3d_18", "torchvision", 33_166_272, (2, 7, 7, 512)),
        ("r3d_18", "pooled", 33_166_272, (1, 4, 4, 512)),
        ("r3d_34", "torchvision", 63_475_904, (2, 7, 7, 512)),
        ("r3d_50", "pooled", 46_161_344, (1, 4, 4, 2048)),
        ("c3d", "torchvision", 27_658_688, (2, 7, 7, 512)),
        # The published 12,697,264, minus its 400-way classifier.
        ("i3d", "torchvision", 12_697_264 - 1025 * 400, (2, 4, 4, 1024)),
        # torchvision's 31,505,325, minus its 400-way classifier.
        ("r2plus1d_18", "torchvision", 31_505_325 - 513 * 400, (2, 7, 7, 512)),
    ],
)
def test_backbone_has_published_parameter_count_and_output_shape(
    name, stem, parameter_count, last_stage_shape
):
    backbone = make_backbone(name, stem=stem)
    x = jax.ShapeDtypeStruct((1, 16, 112, 112, 3), jnp.float32)
    features, variables = jax.eval_shape(backbone.init_with_output, KEY, x)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == parameter_count
    assert [*features.stages.values()][-1].shape == (1, *last_stage_shape)
    assert features.pooled.shape == (1, last_stage_shape[-1])


@pytest.mark.parametrize("name", BACKBONES)
def test_backbone_keeps_float32_variables_and_pooled_features_when_input_is_bfloat16(name):
    x = jax.ShapeDtypeStruct((2, 8, 32, 32, 3), jnp.bfloat16)
    init_with_output = functools.partial(
        make_backbone(name, width=4).init_with_output, use_batch_stats=True
    )
    features, variables = jax.eval_shape(init_with_output, KEY, x)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(variables)} == {"float32"}
    assert {stage.dtype.name for stage in features.stages.values()} == {"bfloat16"}
    assert features.pooled.dtype == jnp.float32


def test_batch_norm_follows_pytorch_conventions():
    x = jnp.array([[1.0], [3.0]])
    variables = BatchNorm().init(KEY, x, use_batch_stats=True)
    y, updated = BatchNorm().apply(variables, x, use_batch_stats=True, mutable="batch_stats")
    np.testing.assert_allclose(y, [[-1], [1]], atol=1e-4)
    # The statistics move 10% from (0, 1) toward the batch mean and unbiased variance, (2, 2).
    np.testing.assert_allclose(jax.tree.leaves(updated["batch_stats"]), [[0.2], [1.1]], rtol=1e-6)
    np.testing.assert_allclose(BatchNorm().apply(variables, x, use_batch_stats=False), x, atol=1e-4)


@pytest.fixture(scope="module")
def difference_network():
    """A jitted network on frame differences with its variables bound, and clips for it."""
    options = {"width": 4, "stem": "pooled", "dropout_rate": 0.5}
    input_spec = InputSpec(frames=4, interval=0.1, size=16, short_side=16, modality="diff")
    spec = ModelSpec("shallow", options, input=input_spec, heads={"a": HeadSpec(3, hidden=8)})
    network = VideoNetwork(spec)
    clips = sample_normal(2, 5, 16, 16, 3)
    apply_network = jax.jit(network.apply, static_argnames=("use_batch_stats", "use_dropout"))
    return functools.partial(apply_network, jax.jit(network.init)(KEY, clips)), clips


def test_video_network_ignores_static_background_when_modality_is_diff(difference_network):
    apply_network, clips = difference_network
    expected = apply_network(clips)["embedding"]
    actual = apply_network(clips + sample_normal(16, 16, 3, seed=5))["embedding"]
    assert np.abs(expected).max() > 0.01
    np.testing.assert_allclose(expected, actual, atol=1e-4)


def test_video_network_controls_batch_stats_and_dropout_independently(difference_network):
    apply_network, clips = difference_network
    baseline = apply_network(clips)["embedding"]
    dropped = apply_network(clips, use_dropout=True, rngs={"dropout": KEY})["embedding"]
    assert ((dropped == 0) & (baseline != 0)).any()
    np.testing.assert_allclose(dropped, np.where(dropped == 0, 0, 2 * baseline), atol=1e-5)
    assert not np.allclose(apply_network(clips, use_batch_stats=True)["embedding"], baseline)
