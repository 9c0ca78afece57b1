"""Intercepts calls of Flax modules, to read or replace their inputs and outputs."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
from flax.linen.module import InterceptorContext

from vidjax.numerics.types import PyTree


@dataclasses.dataclass(frozen=True)
class ModuleCall:
    """A pending call of a module's `__call__`.

    Attributes:
        module: The bound module. `module.path` locates it in the network.
        args: The call's positional arguments.
        kwargs: The call's keyword arguments.
        method: The intercepted method, bound to `module`.
    """

    module: nn.Module
    args: tuple[PyTree, ...]
    kwargs: dict[str, PyTree]
    method: Callable[..., PyTree]

    def run(self) -> PyTree:
        """Runs the call unchanged and returns its output."""
        return self.method(*self.args, **self.kwargs)


def intercept_calls(
    select: Callable[[nn.Module], bool], hook: Callable[[ModuleCall], PyTree]
) -> contextlib.AbstractContextManager[None]:
    """Replaces the calls of selected modules, in the order in which they run.

    Args:
        select: Returns whether to intercept a bound module's `__call__`.
        hook: Returns the output to continue with, usually from `ModuleCall.run`.

    Returns:
        A context manager. It applies to networks that are traced or run inside it.
    """

    def intercept_method(
        method: Callable[..., PyTree],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        context: InterceptorContext,
    ) -> PyTree:
        if context.method_name == "__call__" and select(context.module):
            return hook(ModuleCall(module=context.module, args=args, kwargs=kwargs, method=method))
        return method(*args, **kwargs)

    return nn.intercept_methods(intercept_method)
