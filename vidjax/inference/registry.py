"""Finds the `ModelFamily` of a config or a model spec.

Only the import strings in this module are imported. A stored run is matched against the families
that are already known, so loading a run never imports a module that its files name.
"""

import pkgutil
from collections.abc import Iterator
from typing import Any

from vidjax.configuration import Config
from vidjax.interfaces.model_family import ModelFamily
from vidjax.models import ModelSpec

_DEFAULT_FAMILY_NAME = "video"
# In lookup order. The default family matches every config, so it is last.
_BUILT_IN_FAMILIES = {
    "visil": "vidjax.visil.family:FAMILY",
    "youtube8m": "vidjax.youtube8m.family:FAMILY",
    _DEFAULT_FAMILY_NAME: "vidjax.video.family:FAMILY",
}
_registered_families: dict[str, ModelFamily[Any]] = {}


def register_family(family: ModelFamily[Any]) -> None:
    """Adds a model family for the rest of this process.

    Call it before training, loading or evaluating a model of that family.

    Args:
        family: An instance of a `ModelFamily` subclass. It is matched before the built-in
            families, and replaces a registered family that has the same `name`.

    Raises:
        ValueError: If `family.name` is the name of a built-in family.
    """
    if family.name in _BUILT_IN_FAMILIES:
        raise ValueError(f"family.name '{family.name}' is built in. Choose another name.")
    _registered_families[family.name] = family


def iter_families() -> Iterator[ModelFamily[Any]]:
    """Yields every family in lookup order, and imports a built-in one when it is reached."""
    yield from _registered_families.values()
    yield from map(pkgutil.resolve_name, _BUILT_IN_FAMILIES.values())


def get_config_family(config: Config) -> ModelFamily[Any]:
    """Returns the family of the model that a config trains.

    Args:
        config: A training config.
    """
    return next(family for family in iter_families() if family.matches_config(config))


def get_spec_family(spec: ModelSpec) -> ModelFamily[Any]:
    """Returns the family that matches `spec`, or the default family if none does.

    A method may train a network that no family can load. Its run still gets a report and serves
    as `init`, through the default family.

    Args:
        spec: A model's spec.
    """
    for family in iter_families():
        if family.matches_spec(spec):
            return family
    return pkgutil.resolve_name(_BUILT_IN_FAMILIES[_DEFAULT_FAMILY_NAME])
