"""Fingerprints the source code of a custom method, so that resuming detects an edited method."""

import ast
import inspect
import textwrap
from collections.abc import Callable
from typing import Any

from data_pipelines.storage import cache


def compute_source_digest(method: Callable[..., Any]) -> str | None:
    """Hashes `method` and the globals of its module that it uses, ignoring comments and formatting.

    Args:
        method: The function in `config.method`.

    Returns:
        The digest, or None for a built-in method or if the source code is unavailable.
    """
    function = inspect.unwrap(method)
    if not inspect.isfunction(function) or function.__module__.startswith("vidjax."):
        return None
    sources = {"": ""}  # Source code by global name. The empty name is `method` itself.
    pending_definitions = [("", function)]
    while pending_definitions:
        name, value = pending_definitions.pop()
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(value)))
        except (OSError, SyntaxError, TypeError):
            continue
        sources[name] = ast.unparse(tree)
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        for name in (names & function.__globals__.keys()) - sources.keys():
            value = function.__globals__[name]
            sources[name] = repr(value) if _is_constant(value) else ""
            if callable(value) and getattr(value, "__module__", None) == function.__module__:
                methods = vars(value).items() if inspect.isclass(value) else [("", value)]
                pending_definitions += [
                    (f"{name}.{key}", member) for key, member in methods if callable(member)
                ]
    return cache.compute_fingerprint(sources) if sources[""] else None


def _is_constant(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, bool | int | float | str)
