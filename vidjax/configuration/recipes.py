"""Loads recipes, by name or from a file, with their variants."""

import copy
import importlib
import inspect
import os
import runpy
from collections.abc import Callable
from pathlib import Path

from data_pipelines.common.errors import (
    InputError,
    check_choice,
    format_suggestion,
    make_not_found_error,
)
from data_pipelines.storage.paths import to_path_string
from vidjax.configuration.config import Config


def load_config(recipe: str | os.PathLike[str]) -> Config:
    """Loads a recipe's config, with its variants applied.

    A recipe file is Python code, and is executed.

    Args:
        recipe: A built-in recipe's name or a Python file that defines `get_config`, optionally
            followed by comma-separated variants. Examples are "transrank",
            "transrank:small,transcls" and "my/recipe.py:small".

    Returns:
        The config. It is locked, so assigning a misspelled key raises an error.

    Raises:
        InputError: If the recipe or a variant is unknown, or the file is not a recipe.
    """
    name, variants = split_variants(to_path_string(recipe))
    path = _find_recipe_file(name)
    get_config = runpy.run_path(str(path), run_name="recipe").get("get_config")
    if not callable(get_config):
        raise InputError(f"{path} is not a recipe: it has no get_config() function.")
    if variants and not inspect.signature(get_config).parameters:
        raise InputError(f"{path} has no variants. Remove ':{variants}'.")
    config = get_config(variants) if variants else get_config()
    if not isinstance(config, Config):
        raise InputError(f"get_config() in {path} must return a config from vidjax.base_config().")
    with config.unlocked():
        config.recipe = f"{path.stem}:{variants}" if variants else path.stem
    config.lock()
    return config


def apply_variants(config: Config, variants: str, **known: Callable[[Config], None]) -> Config:
    """Applies variants to a config, in order. A recipe's `get_config` calls it last.

    Args:
        config: The config to update in place.
        variants: The comma-separated names of the variants to apply. It may be empty.
        **known: The recipe's variants by name. Each is a function that updates a config in place.

    Returns:
        `config`.

    Raises:
        InputError: If a name in `variants` is not in `known`.
    """
    for variant in filter(None, map(str.strip, variants.split(","))):
        check_choice("variant", variant, list(known))
        known[variant](config)
    return config


def make_demo_config(config: Config) -> Config:
    """Returns a copy of a config at its recipe's demo size.

    Args:
        config: A recipe's config. The fields that the user has assigned keep their values.
    """
    demo_config = copy.deepcopy(config)
    if config.demo is not None:
        with demo_config.unlocked():
            config.demo(demo_config)
            for key, value in config.get_assigned_fields().items():
                demo_config[key] = value
    return demo_config


def split_variants(recipe: str) -> tuple[str, str]:
    """Splits "NAME:VARIANTS" into the name and the variants, which may be empty.

    Args:
        recipe: A recipe or sweep. A colon is part of the path if a .py or .toml file follows it.
    """
    name, separator, variants = recipe.rpartition(":")
    has_variants = separator and not variants.endswith((".py", ".toml"))
    return (name, variants) if has_variants else (recipe, "")


def get_recipe_directory() -> Path:
    """Returns the directory of the built-in recipes."""
    return Path(importlib.import_module("vidjax.recipes").__path__[0])


def _find_recipe_file(name: str) -> Path:
    built_in_paths = {path.stem: path for path in sorted(get_recipe_directory().glob("[!_]*.py"))}
    if not name.endswith(".py") and os.sep not in name:
        check_choice("recipe", name, built_in_paths)
        return built_in_paths[name]
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.exists():
        raise InputError(f"{path} is a directory, not a recipe.")
    message = str(make_not_found_error("config file", path))
    if "Did you mean" not in message:
        message += format_suggestion(path.stem, built_in_paths)
    raise InputError(message)
