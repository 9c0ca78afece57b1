"""Checks that the Python names and the recipes of release 0.1.0 still work."""

import inspect
import json
import pkgutil

import pytest

import vidjax
from tests.compatibility.workspace import FIXTURE_DIRECTORY, read_expected_outputs

RELEASED_SIGNATURES = read_expected_outputs("signatures")
RELEASED_RECIPES = read_expected_outputs("recipes")


@pytest.mark.parametrize(("name", "released_parameters"), RELEASED_SIGNATURES.items())
def test_released_name_accepts_released_calls(name, released_parameters):
    value = pkgutil.resolve_name(name)
    if released_parameters is None:
        assert inspect.isclass(value) or inspect.ismodule(value)
        return
    positional_names, required_names = released_parameters
    signature = inspect.signature(value)
    arguments = signature.bind(*positional_names).arguments
    assert arguments == {parameter: parameter for parameter in positional_names}
    signature.bind(**dict.fromkeys(required_names))


@pytest.mark.parametrize("recipe", RELEASED_RECIPES)
def test_copied_recipe_gives_released_config_for_each_variant(recipe):
    recipe_path = FIXTURE_DIRECTORY / "recipes" / f"{recipe}.py"
    for variant, overrides in RELEASED_RECIPES[recipe].items():
        expected = RELEASED_RECIPES[recipe][""] | overrides
        if expected.get("eval.crops") == 1:
            expected["eval.crops"] = None  # The default covers the whole frame.
        actual = json.loads(json.dumps(vidjax.config(f"{recipe_path}:{variant}")))
        assert {key: actual.get(key, "missing") for key in expected} == expected, variant


@pytest.mark.parametrize("recipe", RELEASED_RECIPES)
def test_built_in_recipe_keeps_released_variants_and_config_keys(recipe):
    for variant, overrides in RELEASED_RECIPES[recipe].items():
        assert overrides.keys() <= vidjax.config(f"{recipe}:{variant}").keys(), variant
