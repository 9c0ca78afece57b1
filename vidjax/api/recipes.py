"""Implements `vidjax.recipes` and `vidjax.config`."""

import ast
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_pipelines.common.types import PathLike
from vidjax.configuration import apply_override, check_config, format_config_value, load_config
from vidjax.configuration.recipes import get_recipe_directory


def recipes() -> list[dict[str, Any]]:
    """Lists the built-in recipes.

    Returns:
        One dict per recipe, with "recipe" (its name), "summary", "variants" (their names) and
        "file" (its path).
    """
    return [_describe_recipe(path) for path in sorted(get_recipe_directory().glob("[!_]*.py"))]


def config(recipe: PathLike, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns a recipe's config values by dotted key, after its variants and `overrides`.

    The result is for inspection. Use `load_config` for a config to modify and train.

    Args:
        recipe: A recipe's name or Python file, optionally followed by comma-separated variants, as
            in "transrank:small".
        overrides: Values by dotted key, as Python values or as command-line text.

    Raises:
        InputError: If the recipe, a variant or a key is unknown, or a value is invalid.
    """
    recipe_config = load_config(recipe)
    for key, value in (overrides or {}).items():
        apply_override(recipe_config, key, format_config_value(value))
    check_config(recipe_config)
    return {key: value for key, value in recipe_config.to_flat_dict().items() if key != "demo"}


def _describe_recipe(path: Path) -> dict[str, Any]:
    """Describes a recipe from its syntax tree, since executing the file would import JAX."""
    tree = ast.parse(path.read_bytes())
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    variant_calls = [call for call in calls if ast.unparse(call.func).endswith("apply_variants")]
    return {
        "recipe": path.stem,
        "summary": (ast.get_docstring(tree) or "").partition("\n")[0],
        "variants": [keyword.arg for call in variant_calls for keyword in call.keywords],
        "file": str(path),
    }
