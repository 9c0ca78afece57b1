"""Checkpoints store arrays by Linen path, so every network keeps the paths of release 0.1.0."""

import functools
import hashlib

import jax
import pytest

from vidjax.models import HeadSpec, ModelSpec, VideoNetwork
from vidjax.models.spec import FeatureSpec
from vidjax.models.visil import Comparator
from vidjax.models.youtube8m.network import FeatureNetwork
from vidjax.numerics.trees import flatten_by_path

VIDEO_NETWORK_DIGESTS = {
    "r3d_18": "40b85c43d7e1a64d",
    "r3d_34": "0d1b27ac70f23c52",
    "r3d_50": "752c93e30f33e60e",
    "r2plus1d_18": "2fb682030e101927",
    "c3d": "94c3c8d6d215f509",
    "i3d": "0d5491399c31abf3",
    "tanet_18": "3936d25419d16772",
    "tanet_50": "578d3867d6431d11",
    "swin_t": "75800284b50dfefd",
    "swin_s": "6d2b97ee94828350",
    "swin_b": "6d2b97ee94828350",
}
FEATURE_NETWORK_DIGESTS = {
    "mean": "78ce8ef66c976267",
    "statistics": "7a2a2bc74b1ab10b",
    "frames": "78ce8ef66c976267",
    "dbof": "6b94cc7552a115ad",
    "lstm": "effe681aeb54909c",
    "nextvlad": "43b49296af720ed2",
}


def compute_path_digest(network, *inputs):
    variables = jax.eval_shape(functools.partial(network.init, jax.random.key(0)), *inputs)
    return hashlib.sha256("\n".join(sorted(flatten_by_path(variables))).encode()).hexdigest()[:16]


def make_input(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def compute_video_network_digest(backbone):
    heads = {"classes": HeadSpec(3, hidden=4, depth=2, norms=("input", "hidden", "output"))}
    network = VideoNetwork(ModelSpec(backbone, {"width": 64}, heads=heads))
    return compute_path_digest(network, make_input(1, 8, 32, 32, 3))


def compute_feature_network_digest(aggregator):
    options = {
        "normalise": "l2",
        "width": 8,
        "hidden": 8,
        "layers": 2,
        "groups": 2,
        "activation": "relu",
        "pooling": "max",
        "every_step": False,
        "dropout_rate": 0.0,
        "noise": 0.0,
    }
    features = FeatureSpec(
        space="test",
        rgb=8,
        audio=4,
        sampling="all",
        frames=6,
        release=0,
        categories=(),
        pre_pca_dim=16,
    )
    heads = {"classes": HeadSpec(3, experts=2, learns_absent_gate=True)}
    network = FeatureNetwork(ModelSpec(aggregator, options, heads=heads, features=features))
    return compute_path_digest(network, make_input(1, 6, 12), make_input(1, 6, dtype="bool"))


@pytest.mark.parametrize("backbone", VIDEO_NETWORK_DIGESTS)
def test_video_network_keeps_released_paths(backbone):
    assert compute_video_network_digest(backbone) == VIDEO_NETWORK_DIGESTS[backbone]


@pytest.mark.parametrize("aggregator", FEATURE_NETWORK_DIGESTS)
def test_feature_network_keeps_released_paths(aggregator):
    assert compute_feature_network_digest(aggregator) == FEATURE_NETWORK_DIGESTS[aggregator]


def test_comparator_keeps_released_paths():
    inputs = make_input(1, 8, 8), make_input(1, 2, dtype="int32")
    assert compute_path_digest(Comparator(), *inputs) == "42d2c1192f9a3f8b"
