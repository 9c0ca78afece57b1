"""Training methods. Each method's module defines `make_method(config, data)`."""

import importlib
import pkgutil
from collections.abc import Callable

from vidjax.interfaces.method import Aux, Method

__all__ = ["Aux", "Method", "find_built_in_method"]


def find_built_in_method(name: str) -> Callable[..., Method] | None:
    """Looks up a `make_method` function, without importing anything outside this package.

    Args:
        name: The qualified name in a run's config, such as "vidjax.methods.dsm.make_method".

    Returns:
        The function, or None if `name` is not a built-in method.
    """
    for module in pkgutil.iter_modules(__path__, f"{__name__}."):
        if name == f"{module.name}.make_method":
            return getattr(importlib.import_module(module.name), "make_method", None)
    return None
