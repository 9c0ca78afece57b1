"""Protects pre-trained weights: layer-wise rate decay, frozen blocks and weight averaging."""

import dataclasses
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from natsort import natsorted

from vidjax.interfaces.method import Method
from vidjax.numerics.types import Params, PyTree

_BLOCK_PATTERN = re.compile(r"stage\d+_block\d+|layer\d+")
_OUTPUT_MODULE_NAME = "temporal"
_AVERAGE_WARMUP_STEPS = 9


def assign_layer_indices(module_names: Iterable[str]) -> dict[str, int]:
    """Numbers a backbone's direct children by depth.

    Args:
        module_names: The keys of the backbone's parameters.

    Returns:
        The index of each name: 0 for the stem, and 1 to N for the blocks. Any other module of a
        stage, such as its final norm, has the index of the stage's last block.
    """
    indices = {}
    block_count = 0
    for name in natsorted(module_names):
        is_block = bool(_BLOCK_PATTERN.fullmatch(name))
        block_count += is_block
        follows_blocks = is_block or name.startswith(("stage", _OUTPUT_MODULE_NAME))
        indices[name] = block_count if follows_blocks else 0
    return indices


def freeze_early_blocks(method: Method, block_count: int) -> Method:
    """Returns a method that does not train the backbone's stem and first blocks.

    Args:
        method: The method. The parameters that it freezes stay frozen.
        block_count: The number of blocks to freeze. With zero, the stem is trained too.
    """
    if not block_count:
        return method

    def make_mask(params: Params) -> PyTree:
        method_mask = method.trainable(params) if method.trainable else True
        mask = jax.tree.broadcast(method_mask, params)
        for name, index in assign_layer_indices(params["backbone"]).items():
            if index <= block_count:
                mask["backbone"][name] = False
        return mask

    return dataclasses.replace(method, trainable=make_mask)


def scale_by_layer(decay: float) -> optax.GradientTransformation:
    """Multiplies a backbone module's updates by `decay` once for each later block.

    Args:
        decay: The ratio of the learning rates of consecutive blocks.
    """

    def scale_updates(updates: Any, _params: Any) -> Params:
        indices = assign_layer_indices(updates.get("backbone") or {})
        if not indices:
            return dict(updates)
        last_index = max(indices.values())
        backbone_updates = {
            name: optax.tree.scale(decay ** (last_index - index), updates["backbone"][name])
            for name, index in indices.items()
        }
        return {**updates, "backbone": backbone_updates}

    return optax.stateless(scale_updates)


class _AverageState(NamedTuple):
    step: Array
    average: Params


def finish_at_weight_average(decay: float, step_count: int) -> optax.GradientTransformation:
    """Tracks a moving average of the weights, and makes the last update move the weights to it.

    The decay rises from zero, so the initial weights do not bias a short run's average.

    Args:
        decay: The maximum decay of the exponential moving average.
        step_count: The total number of training steps.
    """

    def init_state(params: Any) -> _AverageState:
        return _AverageState(jnp.zeros((), jnp.int32), optax.tree.zeros_like(params))

    def update_average(updates: Any, state: Any, params: Any = None) -> tuple[Any, _AverageState]:
        step_decay = jnp.minimum(decay, state.step / (state.step + _AVERAGE_WARMUP_STEPS))
        new_params = optax.apply_updates(params, updates)
        average: Any = optax.incremental_update(new_params, state.average, 1 - step_decay)
        is_last_step = state.step == step_count - 1
        updates = optax.tree.where(is_last_step, optax.tree.sub(average, params), updates)
        return updates, _AverageState(state.step + 1, average)

    return optax.GradientTransformation(init_state, update_average)
