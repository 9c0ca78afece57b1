"""The package of built-in recipes. Calling it lists them.

A wheel has the recipe files in `vidjax/recipes/`. A checkout has them in `configs/`, and its
`vidjax/` shadows any installed copy, so the location cannot be left to the installer.
"""

import importlib
import sys
import types
from pathlib import Path
from typing import Any

_INSTALLED_DIRECTORY = Path(__file__).with_suffix("")
_CHECKOUT_DIRECTORY = Path(__file__).parents[1] / "configs"
__path__ = [str(_INSTALLED_DIRECTORY if _INSTALLED_DIRECTORY.is_dir() else _CHECKOUT_DIRECTORY)]


class _CallableModule(types.ModuleType):
    """Importing this module replaces the function `vidjax.recipes`, so it forwards the call."""

    def __call__(self) -> list[dict[str, Any]]:
        return importlib.import_module("vidjax.api.recipes").recipes()


sys.modules[__name__].__class__ = _CallableModule
