"""Writes the fixtures and records the scenarios. `generate_fixtures.py` runs it in release 0.1.0.

The internal names below are the release's, so they do not follow later renames.
"""

import inspect
import json
import pkgutil
import re
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from etils import epath
from safetensors.numpy import save_file

import vidjax
from data_pipelines.demo import write_video
from data_pipelines.youtube8m.demo import write_shards
from tests.compatibility import scenarios, workspace
from tests.recipes import drifting
from tests.visil import making
from vidjax.inference import extractor, regions
from vidjax.models.torch_layout import to_torch
from vidjax.training.meter import Meter

_RELEASE_DIRECTORY = workspace.GENERATION_DIRECTORY / "release"
_CLASSES = "red", "green", "blue"
_DOCUMENTED_MEMBERS = {
    "Adapter": "step stream save restore reset",
    "FeatureModel": "predict embed",
    "Index": "add search search_each duplicates",
    "Model": "predict embed",
    "SimilarityModel": "compare embed",
    "losses": "classification_loss",
    "methods.video": "make_network random_views training_outputs pretraining clip_sampler",
}
_CLASSES_WITH_UNDOCUMENTED_CONSTRUCTOR = "Model", "FeatureModel", "SimilarityModel", "Run"


def write_tinted_videos(directory, seeds, brightness=1.0):
    """Writes a video of three seconds for each class and seed. The class is the tint."""
    for channel, label in enumerate(_CLASSES):
        Path(directory, label).mkdir(parents=True)
        for seed in seeds:
            gains = brightness * np.where(np.arange(3) == channel, 1.0, 0.5)
            frames = drifting(100 * channel + seed, 12, (24, 32)) * gains
            write_video(Path(directory, label, f"{seed}.mp4"), frames.astype(np.uint8), fps=4)


def write_inputs():
    write_tinted_videos("videos", range(7))
    write_tinted_videos("new_videos", [7])
    write_tinted_videos("shifted_videos/first", range(8, 12), brightness=0.15)
    write_tinted_videos("shifted_videos/second", [12], brightness=0.15)
    scenes = [making.scene(seed) for seed in range(4)]
    making.write(Path("library"), crf=26, a=scenes[0], b=scenes[1], c=scenes[2])
    making.write(Path("new_library"), crf=30, a_copy=scenes[0], d=scenes[3])
    making.write(Path("queries"), crf=28, b_excerpt=scenes[1][20:])
    write_shards(epath.Path("shards"), (48, 6), classes=4, sizes=(8, 2), frames=(3, 8))
    shutil.rmtree("shards/frame")

    weight_paths = [
        Path("cache/weights", name, "model.safetensors")
        for name in (regions.RESNET, extractor.WEIGHTS)
    ]
    for path in weight_paths:
        path.parent.mkdir(parents=True)
    making.write_weights(weight_paths[0])
    variables = workspace.TinyInception().init(jax.random.key(0), np.zeros((1, 299, 299, 3), "f4"))
    save_file(to_torch(variables), weight_paths[1])

    Path("recipes").mkdir()
    for recipe in vidjax.recipes():
        shutil.copy(recipe["file"], "recipes")
    manual_page = (_RELEASE_DIRECTORY / "docs/extending.md").read_text()
    Path("swap.py").write_text(re.search(r"```python\n(.*?)```", manual_page, re.DOTALL)[1])


def write_unfinished_run():
    """Sends SIGTERM during `INTERRUPTED_STEP`, as a preemption would."""
    add_metrics = Meter.add

    def add_metrics_and_terminate(meter, metrics):
        add_metrics(meter, metrics)
        if spy.call_count == scenarios.INTERRUPTED_STEP:
            signal.raise_signal(signal.SIGTERM)

    with mock.patch.object(
        Meter, "add", autospec=True, side_effect=add_metrics_and_terminate
    ) as spy:
        try:
            scenarios.train_run("unfinished")
        except vidjax.endings.Terminated:
            return
    raise RuntimeError("SIGTERM did not stop the run.")


def write_fixtures():
    write_inputs()
    workspace.reset_modification_times(Path.cwd())
    vidjax.prepare("videos", "prepared", short_side=24, workers=1)
    vidjax.extract("videos", "extracted")
    for run_name in scenarios.TRAINING_COMMANDS:
        if run_name == "unfinished":
            write_unfinished_run()
        else:
            scenarios.train_run(run_name)
    vidjax.export("runs/finished", "export")
    vidjax.index("library", "index", run=making.small_model(regions.RESNET))
    adapter = vidjax.Adapter("runs/finished")
    adapter.stream("shifted_videos/first")
    adapter.save("adapter.npz")

    def ignore_regenerated_files(directory, names):
        if Path(directory).name == "cache":
            return set(names) - {"weights"}
        return {_RELEASE_DIRECTORY.name}

    shutil.copytree(Path.cwd(), workspace.FIXTURE_DIRECTORY, ignore=ignore_regenerated_files)


def record_scenario(name):
    with (
        tempfile.TemporaryDirectory() as directory,
        workspace.enter_workspace(Path(directory), extractor),
    ):
        workspace.install_fixtures(Path(directory))
        return scenarios.run_scenario(name)


def record_recipe_configs():
    """Returns each recipe's config, and the keys that each of its variants changes."""
    configs = {}
    for recipe in vidjax.recipes():
        base_config = vidjax.config(name := recipe["recipe"])
        configs[name] = {"": base_config}
        for variant in recipe["variants"]:
            configs[name][variant] = {
                key: value
                for key, value in vidjax.config(f"{name}:{variant}").items()
                if key not in base_config or base_config[key] != value
            }
    return configs


def describe_parameters(function):
    """Returns the names of the positional parameters, and the names of the required ones."""
    parameters = inspect.signature(function).parameters.values()
    positional = [x for x in parameters if x.kind == x.POSITIONAL_OR_KEYWORD]
    return [x.name for x in positional], [x.name for x in positional if x.default is x.empty]


def record_signatures():
    """Returns the parameters of each public name, or None where they are not public."""
    names = [f"vidjax:{name}" for name in vidjax.__all__]
    for owner, members in _DOCUMENTED_MEMBERS.items():
        prefix = f"vidjax:{owner}." if owner[0].isupper() else f"vidjax.{owner}:"
        names += [prefix + member for member in members.split()]
    for path in (workspace.FIXTURE_DIRECTORY / "recipes").glob("*.py"):
        source = path.read_text()
        for package, module in re.findall(r"^from (vidjax\.\w+) import (\w+)$", source, re.M):
            members = re.findall(rf"[ =]{module}\.(?!md\b)(\w+)", source)
            names += [f"{package}.{module}:{member}" for member in members]
    signatures = {}
    for name in sorted(set(names)):
        value = pkgutil.resolve_name(name)
        is_exception = inspect.isclass(value) and issubclass(value, Exception)
        is_private = name.removeprefix("vidjax:") in _CLASSES_WITH_UNDOCUMENTED_CONSTRUCTOR
        has_signature = callable(value) and not is_exception and not is_private
        signatures[name] = describe_parameters(value) if has_signature else None
    return signatures


def format_json(value, depth):
    """Returns JSON with a line for each key of the outermost `depth` levels."""
    if not depth:
        return json.dumps(value)
    lines = (f"{json.dumps(key)}: {format_json(item, depth - 1)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + "\n}"


def main():
    if not Path(vidjax.__file__).is_relative_to(_RELEASE_DIRECTORY):
        raise RuntimeError(f"Expected vidjax in {_RELEASE_DIRECTORY}, got {vidjax.__file__}.")
    if not workspace.FIXTURE_DIRECTORY.exists():
        with workspace.enter_workspace(workspace.GENERATION_DIRECTORY, extractor):
            write_fixtures()
    outputs = {
        "signatures": record_signatures(),
        "recipes": record_recipe_configs(),
        "scenarios": {name: record_scenario(name) for name in scenarios.SCENARIOS},
    }
    workspace.EXPECTED_OUTPUTS_PATH.write_text(format_json(outputs, depth=2) + "\n")


if __name__ == "__main__":
    main()
