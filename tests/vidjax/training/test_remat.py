"""Rematerialization stores fewer residuals for the backward pass, and changes no gradient."""

import contextlib
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers.recipes import SHALLOW_BACKBONE
from vidjax.models import make_backbone
from vidjax.runtime import backend
from vidjax.training.remat import rematerialize_blocks

KEY = jax.random.key(0)


class Network(nn.Module):
    backbone: str

    @nn.compact
    def __call__(self, x):
        backbone = make_backbone(self.backbone, width=16, dropout_rate=0.5)
        return backbone.copy(parent=self, name="backbone")(x, True, True).pooled


def compute_loss(name, remat, params, collections, x):
    with rematerialize_blocks() if remat else contextlib.nullcontext():
        pooled, state = Network(name).apply(
            {"params": params, **collections}, x, rngs={"dropout": KEY}, mutable="batch_stats"
        )
    return jnp.square(pooled - 1).mean(), state


@pytest.mark.parametrize("name", ["r2plus1d_18", "c3d", "tanet_18", "swin_t"])
def test_remat_stores_fewer_residuals_for_each_backbone(name):
    x = jax.ShapeDtypeStruct((32, 16, 64, 64, 3), jnp.float32)
    collections = dict(jax.eval_shape(Network(name).init, KEY, x))
    params = collections.pop("params")

    def count_residuals(remat):
        def make_vjp(params, collections, x):
            return jax.vjp(
                lambda p: compute_loss(name, remat, p, collections, x), params, has_aux=True
            )[1]

        return sum(
            array.size
            for array in jax.tree.leaves(jax.eval_shape(make_vjp, params, collections, x))
        )

    assert count_residuals(True) < 2 / 3 * count_residuals(False)


def test_remat_uses_less_memory_with_same_gradients_and_statistics():
    x = np.random.default_rng(0).normal(size=(8, 4, 32, 32, 3)).astype("f4")
    shapes = jax.eval_shape(Network(SHALLOW_BACKBONE).init, KEY, x)
    collections = jax.tree.map(
        lambda array: np.random.default_rng(array.size).normal(size=array.shape), dict(shapes)
    )
    arguments = collections.pop("params"), collections, x
    without_remat, with_remat = (
        backend.jit(
            jax.grad(functools.partial(compute_loss, SHALLOW_BACKBONE, remat), has_aux=True)
        )
        .lower(*arguments)
        .compile()
        for remat in (False, True)
    )
    assert (
        with_remat.memory_analysis().temp_size_in_bytes
        < without_remat.memory_analysis().temp_size_in_bytes
    )
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(assert_close, with_remat(*arguments), without_remat(*arguments))
