"""Tests the public Python API as a whole: side effects, documentation and composability."""

import inspect
import json
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from etils import epath

import vidjax
from data_pipelines.synthetic.youtube8m import write_shards
from tests.helpers.recipes import SHALLOW_BACKBONE
from vidjax.cli import main
from vidjax.cli.commands import make_parser

GLOBAL_STATE_SCRIPT = """
import functools, logging, os, signal, sys, warnings
import jax, matplotlib, numpy
import joblib  # It sets an environment variable on import.

def get_global_state():
    root_logger, vidjax_logger = logging.getLogger(), logging.getLogger("vidjax")
    return {
        "environment": dict(os.environ),
        "logging": [
            (logger.level, logger.handlers[:], logger.propagate)
            for logger in (root_logger, vidjax_logger)
        ],
        "jax": dict(jax.config.values),
        "devices": jax._src.xla_bridge.backends_are_initialized(),
        "warnings": warnings.filters[:],
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "numpy": (numpy.geterr(), numpy.get_printoptions()),
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "hooks": (sys.excepthook, sys.stdout, sys.stderr, sys.getrecursionlimit()),
    }

before = get_global_state()
import vidjax
assert get_global_state() == before
for name in vidjax.__all__:
    getattr(vidjax, name)
for name, after in get_global_state().items():
    if isinstance(after, dict) and name != "environment":  # A library may register new options.
        after = {key: after[key] for key in before[name]}
    assert after == before[name], (name, [key for key in after if key not in before[name]] or after)

run, videos, tmp_path = sys.argv[1:]
config = vidjax.load_config("yt8m_logistic:small")
config.steps = 2
config.report = False
features_run = vidjax.train(config, f"{tmp_path}/shards", f"{tmp_path}/run")
vidjax.export(features_run, f"{tmp_path}/export")
vidjax.models.BACKBONES["shallow"] = functools.partial(vidjax.models.ResNet3D, "basic", (1, 1))
vidjax.predict(run, videos)
"""


def test_library_changes_no_global_state_and_prints_nothing(
    classifier_run, moving_videos, tmp_path
):
    (tmp_path / "shards").mkdir()
    write_shards(
        epath.Path(tmp_path / "shards"),
        (40, 8),
        class_count=4,
        feature_dims=(8, 2),
        frame_count_range=(3, 4),
    )
    command = [
        sys.executable,
        "-c",
        GLOBAL_STATE_SCRIPT,
        classifier_run,
        moving_videos / "test",
        tmp_path,
    ]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.stderr, process.stdout, process.returncode) == ("", "", 0)


def test_public_api_covers_subcommands_and_has_docstrings_and_annotations():
    function_names = {"report": "write_report", "models": "list_pretrained_models"}
    for subcommand in make_parser().subcommands:
        assert callable(getattr(vidjax, function_names.get(subcommand, subcommand)))
    for name in vidjax.__all__:
        definition = getattr(vidjax, name)
        assert definition.__doc__ and not definition.__doc__.startswith(f"{name}("), name
        if inspect.isfunction(definition):
            assert {*inspect.signature(definition).parameters, "return"} == {
                *definition.__annotations__
            }


def test_public_components_train_classifier_without_trainer(moving_videos):
    data = vidjax.open_dataset(moving_videos, short_side=20)
    input_spec = vidjax.models.InputSpec(4, 0.12, 16, 20, "diff")
    spec = vidjax.ModelSpec(
        SHALLOW_BACKBONE, {"width": 8}, input_spec, {"classes": vidjax.HeadSpec(3)}
    )
    network = vidjax.models.VideoNetwork(spec)
    optimizer = optax.adam(0.01)

    def sample(source, index, rng):
        video = source[index]
        transforms = [vidjax.sampling.IDENTITY_TRANSFORM]
        frame_indices = vidjax.sampling.sample_video_clips(
            video, transforms, 5, input_spec.interval, 0, rng
        )
        return {
            **source.clips(index, frame_indices, rng),
            "label": data.classes.index(video.labels[0]),
        }

    def compute_loss(params, batch_stats, batch, key):
        def crop_clip(key, clips, size):
            box = vidjax.augment.sample_crop_box(key, size, 0.5, 1.2)
            return vidjax.augment.crop_and_resize(clips[0], size, box, input_spec.size) / 255

        views = jax.vmap(crop_clip)(jax.random.split(key, 12), batch["frames"], batch["size"])
        variables = {"params": params, "batch_stats": batch_stats}
        outputs, _ = network.apply(variables, views, True, mutable="batch_stats")
        return vidjax.losses.cross_entropy_loss(
            outputs["classes"], jax.nn.one_hot(batch["label"], 3), False
        ).mean()

    @jax.jit
    def train_step(params, optimizer_state, batch, key):
        loss, gradients = jax.value_and_grad(compute_loss)(
            params, variables["batch_stats"], batch, key
        )
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(params, updates), optimizer_state, loss

    variables = jax.jit(network.init)(jax.random.key(0), np.zeros((1, 5, 16, 16, 3)))
    params = variables["params"]
    optimizer_state = optimizer.init(params)
    losses = []
    for step, batch in enumerate(vidjax.training_batches(data.train, sample, 12, range(40))):
        params, optimizer_state, loss = train_step(
            params, optimizer_state, batch, jax.random.key(step)
        )
        losses.append(float(loss))
    assert np.mean(losses[-10:]) < 0.5 * np.log(3)


def test_recipes_lists_variants_that_load(capsys):
    assert main(["recipes", "--json"]) == 0
    recipes = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert recipes == vidjax.recipes() and {"transrank", "visil"} < {
        recipe["recipe"] for recipe in recipes
    }
    for recipe in recipes:
        assert "small" in recipe["variants"] and recipe["summary"].endswith(".")
        for variant in recipe["variants"]:
            assert vidjax.config(f"{recipe['recipe']}:{variant}")["batch_size"] > 0


@pytest.mark.parametrize("recipe", ["transrank:small", "yt8m_moe", "visil"])
def test_config_output_round_trips_as_overrides(recipe, capsys):
    assert main(["config", recipe, "--config.steps=7"]) == 0
    rows = (line.partition(" ") for line in capsys.readouterr().out.splitlines())
    printed_values = {name: text.strip() for name, _, text in rows}
    assert (printed_values["steps"], printed_values["epochs"], printed_values.pop("recipe")) == (
        "7",
        "none",
        recipe,
    )
    del printed_values["method"], printed_values["pinned"]
    assert vidjax.config(recipe, printed_values) == vidjax.config(recipe, {"steps": 7})
    assert main(["config", recipe, "--config.batch_size=0"]) == 2
