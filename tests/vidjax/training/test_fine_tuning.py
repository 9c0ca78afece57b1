"""Tests layer-wise rate decay, frozen blocks and weight averaging against worked examples."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import vidjax
from vidjax.training.fine_tuning import (
    assign_layer_indices,
    finish_at_weight_average,
    freeze_early_blocks,
    scale_by_layer,
)

MODULE_NAMES = ["stem", "positions", "stage1_block1", "stage2_block2", "stage4_block10"]
PARAMS = {
    "backbone": {name: jnp.ones(()) for name in [*MODULE_NAMES, "stage4_norm", "temporal"]},
    "classes_head": {"bias": jnp.ones(())},
}


def test_assign_layer_indices_orders_blocks_naturally():
    names = ["stage3_block10", "stage3_block9", "stage3_merge", "stem_norm", "class_token"]
    assert assign_layer_indices(names) == dict(zip(names, [2, 1, 2, 0, 0], strict=True))


def test_scale_by_layer_halves_updates_per_later_block():
    transform = scale_by_layer(0.5)
    updates, _ = transform.update(PARAMS, transform.init(PARAMS))
    assert [float(updates["backbone"][name]) for name in PARAMS["backbone"]] == [
        *(0.125, 0.125, 0.25, 0.5),
        *(1, 1, 1),
    ]
    assert updates["classes_head"]["bias"] == 1


@pytest.mark.parametrize("is_head_trainable", [True, False])
def test_freeze_early_blocks_combines_with_method_mask(is_head_trainable):
    method = vidjax.Method(
        model=types.SimpleNamespace(),
        sample=None,
        init=None,
        loss=None,
        trainable=lambda _: {"backbone": True, "classes_head": is_head_trainable},
    )
    mask = freeze_early_blocks(method, 2).trainable(PARAMS)
    trainable_names = {name for name, is_trainable in mask["backbone"].items() if is_trainable}
    assert trainable_names == {"stage4_block10", "stage4_norm", "temporal"}
    assert mask["classes_head"] == {"bias": is_head_trainable}


def test_last_update_moves_weights_to_their_average():
    transform = finish_at_weight_average(decay=0.15, step_count=3)
    weight = jnp.zeros(())
    state = transform.init(jnp.full((), 99.0))  # Warm starts replace the weights after `init`.
    weights = []
    for _ in range(3):
        update, state = jax.jit(transform.update)(jnp.ones(()), state, weight)
        weight = optax.apply_updates(weight, update)
        weights.append(weight)
    # The decays are 0, 1/10 and min(2/11, 0.15), so the averages are 1, 1.9 and 2.835.
    np.testing.assert_allclose(weights, [1, 2, 2.835], rtol=1e-6)
