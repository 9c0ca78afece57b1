"""Tests `Config`, recipe loading and overrides."""

import contextlib
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import vidjax
from tests.helpers.paths import PROJECT_DIRECTORY
from vidjax.configuration import Config, apply_override, check_config, make_demo_config
from vidjax.configuration.overrides import format_config_value
from vidjax.configuration.recipes import get_recipe_directory

CONFIG_KEYS = sorted(vidjax.load_config("transrank").to_flat_dict())


def test_load_config_composes_variants_of_recipe_file(tmp_path):
    recipe_path = shutil.copy(PROJECT_DIRECTORY / "configs" / "transrank.py", tmp_path / "a.py")
    config = vidjax.load_config(f"{recipe_path}:small,transcls")
    assert (config.model.stem, config.transrank.temporal) == ("pooled", "direct")


def test_config_clears_epochs_when_steps_is_set_and_vice_versa():
    config = vidjax.load_config("transrank")
    config.steps = 5
    assert (config.steps, config.epochs) == (5, None)
    config.epochs = 2
    assert (config.steps, config.epochs) == (None, 2)


def test_config_raises_when_key_is_misspelled():
    with pytest.raises(AttributeError, match="learning_rate"):
        vidjax.load_config("transrank").optimizer.learning_rte = 1


def test_make_demo_config_keeps_assigned_values_when_equal_to_recipe_default():
    config = vidjax.load_config("transrank")
    config.epochs = 3
    config.model.width = 64
    demo_config = make_demo_config(config)
    assert (
        demo_config.epochs,
        demo_config.steps,
        demo_config.model.width,
        demo_config.model.stem,
    ) == (3, None, 64, "pooled")
    assert config.model.stem == "torchvision"


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("steps", "1e3", 1000),
        ("epochs", "2", 2.0),
        ("eval.final", "False", False),
        ("eval.final", None, True),
        ("eval.every", "none", None),
        ("transrank.transforms", "1x, 4x", ("1x", "4x")),
        ("transrank.transforms", "('1x','rev')", ("1x", "rev")),
    ],
)
def test_apply_override_parses_text_as_field_type(key, text, value):
    config = vidjax.load_config("transrank")
    apply_override(config, key, text)
    assert (config[key], type(config[key])) == (value, type(value))


@given(
    st.sampled_from(CONFIG_KEYS) | st.text(max_size=8),
    st.none() | st.text(max_size=8) | st.sampled_from(["inf", "nan", "-1", "1e400", "none", "()"]),
)
def test_apply_override_raises_input_error_or_gives_serializable_config(key, text):
    config = vidjax.load_config("transrank")
    with contextlib.suppress(vidjax.InputError):
        apply_override(config, key, text)
        check_config(config)
        config.method(config, vidjax.DataInfo((), 100, 10, labelled=False))
        assert Config.from_flat_dict(config.to_flat_dict()).to_flat_dict() == config.to_flat_dict()


RECIPES = sorted(path.stem for path in get_recipe_directory().glob("[!_]*.py"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_apply_override_round_trips_every_value_and_types_unset_fields(recipe):
    config = vidjax.load_config(recipe)
    original_values = config.to_flat_dict()
    for key in original_values.keys() - {"method", "demo", "recipe", "pinned"}:
        apply_override(config, key, format_config_value(original_values[key]))
    assert config.to_flat_dict() == original_values
    if "augment" in config:
        apply_override(config, "augment.flip", "0")
        assert config.augment.flip == 0


@pytest.mark.parametrize(
    ("key", "suggestion"), [("optimizer.learningrate", "learning_rate"), ("epoch", "epochs")]
)
def test_train_raises_when_recipe_has_misspelled_key(key, suggestion):
    config = vidjax.load_config("moco")
    with config.unlocked():
        config[key] = 1
    with pytest.raises(vidjax.InputError, match=f"Did you mean .*{suggestion}"):
        vidjax.train(config)


@pytest.mark.parametrize("protocol", ["transrank", "dsm"])
def test_small_variant_keeps_optimizer_of_paper_protocol(protocol):
    small_config, full_config = (
        vidjax.load_config(f"finetune:{prefix}{protocol}") for prefix in ("small,", "")
    )
    for key in "name", "learning_rate", "schedule", "warmup":
        assert small_config.optimizer[key] == full_config.optimizer[key]
