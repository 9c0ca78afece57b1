"""Rematerialization: the backward pass recomputes a block's activations from its input."""

import contextlib
from typing import Any

import flax.linen as nn
import jax

from vidjax.models.hooks import ModuleCall, intercept_calls
from vidjax.numerics.types import PyTree


def rematerialize_blocks() -> contextlib.AbstractContextManager[Any]:
    """Returns a context that applies `nn.remat` to each direct child of a module named "backbone".

    Custom backbones therefore need no change to support rematerialization.
    """
    is_inside_block = False

    def rematerialize_block(call: ModuleCall) -> PyTree:
        nonlocal is_inside_block
        args, kwargs = call.args, call.kwargs
        if is_inside_block or not (args and isinstance(args[0], jax.Array)):
            return call.run()
        is_inside_block = True
        try:
            # Closing over the other arguments keeps flags such as `use_batch_stats` static.
            return nn.remat(lambda block, x: block(x, *args[1:], **kwargs))(call.module, args[0])
        finally:
            is_inside_block = False

    return intercept_calls(lambda module: module.path[-2:-1] == ("backbone",), rematerialize_block)
