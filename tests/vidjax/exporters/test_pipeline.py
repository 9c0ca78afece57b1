"""Tests `export`, and loading its output."""

import dataclasses
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vidjax
from data_pipelines.datasets.inference_inputs import decode_square_clips, find_inputs
from tests.helpers.exports import (
    assert_close,
    call_exported_function,
    make_random_weights,
    write_export_directory,
    write_random_export,
)
from tests.helpers.recipes import make_drifting_frames, make_shallow_config, read_latest_weights
from tests.helpers.visil import FPS, RESNET_WIDTH, make_scene, write_resnet_weights
from vidjax import InputError
from vidjax.cli import main
from vidjax.configuration.features import feature_config
from vidjax.exporters import pipeline
from vidjax.models import (
    FeatureNetwork,
    FeatureSpec,
    HeadSpec,
    InputSpec,
    ModelSpec,
    VideoNetwork,
    visil,
)
from vidjax.numerics.vectors import l2_normalize
from vidjax.sampling import sample_evenly_spaced_clips
from vidjax.visil.model import make_similarity_spec
from vidjax.visil.region_extractor import ExtractorSpec

JAX_ONLY_SCRIPT = """
import json, sys
import jax, numpy as np
sys.modules.update(dict.fromkeys(["vidjax", "flax"]))
function = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
rows = function.call(np.load(sys.argv[2]))["probabilities"].tolist()
print(json.dumps([function.platforms, rows]))
"""


@pytest.fixture(scope="module")
def export_directory(classifier_run, tmp_path_factory):
    """A read-only export of `classifier_run`."""
    vidjax.export(classifier_run, directory := tmp_path_factory.mktemp("export"))
    return directory


def test_exported_function_matches_predict_when_only_jax_is_installed(
    classifier_run, export_directory, tmp_path
):
    config = json.loads((export_directory / "config.json").read_text())
    video = make_drifting_frames(7, 30, (20, 20))
    sampling = config["sampling"]
    frame_indices = sample_evenly_spaced_clips(
        np.arange(30) / 25, sampling["clips"], sampling["frames"], sampling["interval"]
    )
    # `predict` encodes frames as JPEG, so the test input must be encoded too.
    selected_frames = find_inputs(video, 20, 25)[0][0].read_frames(lambda _: frame_indices)
    np.save(tmp_path / "clips.npy", decode_square_clips(selected_frames, 20, 20)["frames"])
    command = [
        sys.executable,
        "-c",
        JAX_ONLY_SCRIPT,
        export_directory / "model.jaxexport",
        "clips.npy",
    ]
    platforms, rows = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert platforms == ["cpu", "cuda", "tpu"]
    probabilities = dict(zip(config["classes"], np.mean(rows, 0), strict=True))
    for prediction in vidjax.predict(classifier_run, video, 25)[0]["labels"]:
        assert probabilities[prediction["label"]] == pytest.approx(prediction["score"], abs=1e-4)


def test_exported_function_accepts_any_batch_and_frame_size(export_directory):
    clip = make_drifting_frames(3, 5, (20, 20))[None]
    larger = np.pad(clip.repeat(3, 2).repeat(3, 3), [(0, 0)] * 3 + [(9, 9), (0, 0)])
    single_outputs, batch_outputs = (
        call_exported_function(export_directory / "model.jaxexport", x)
        for x in (clip, larger[[0] * 5])
    )
    assert batch_outputs["logits"].shape == (5, 3)
    assert_close(batch_outputs["embedding"], single_outputs["embedding"][np.zeros(5, int)], 0.1)


def test_export_replaces_run_in_predict_load_and_train(
    classifier_run, export_directory, moving_videos, tmp_path
):
    videos = moving_videos / "test"
    assert vidjax.predict(export_directory, videos) == vidjax.predict(classifier_run, videos)
    run, export = vidjax.load(classifier_run), vidjax.load(export_directory / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, run.source_moments, export.source_moments)
    assert str(moving_videos) not in (export_directory / "config.json").read_text()

    config = make_shallow_config("finetune", model__width=8, eval__final=False)
    config.optimizer.learning_rate = 0.0
    initialized_run = vidjax.train(
        config, moving_videos, tmp_path / "started", init=export_directory
    )
    jax.tree.map(
        np.testing.assert_array_equal, read_latest_weights(initialized_run)["params"], run.params
    )
    shutil.copytree(moving_videos / "train", tmp_path / "swapped" / "test")
    shutil.copytree(moving_videos / "test", tmp_path / "swapped" / "train")
    with pytest.raises(InputError, match="trained on the labels"):
        vidjax.train(config, tmp_path / "swapped", tmp_path / "leak", init=export_directory)


@pytest.mark.parametrize("backbone", ["r2plus1d_18", "c3d", "i3d", "tanet_18", "swin_t"])
def test_standalone_function_accepts_symbolic_batch_and_frame_size(backbone):
    input_spec = InputSpec(8, 0.1, 32, 36, "rgb")
    spec = ModelSpec(backbone, {"width": 4}, input_spec, {"classes": HeadSpec(2)}, ("a", "b"), True)
    variables = jax.eval_shape(
        VideoNetwork(spec).init, jax.random.key(0), np.zeros((1, 8, 32, 32, 3), "f")
    )
    model = vidjax.Model(
        spec, variables["params"], {"batch_stats": variables.get("batch_stats", {})}
    )
    standalone = vidjax.standalone_functions(model)["model"]
    clips = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 8, h, w, 3"), "uint8")
    outputs = jax.eval_shape(standalone.function, standalone.weights, clips)
    assert outputs["probabilities"].shape == (clips.shape[0], 2)


@pytest.mark.parametrize(
    ("backbone", "sampling"),
    [
        ("mean", "mean"),
        ("statistics", "all"),
        ("frames", "sample"),
        ("dbof", "random"),
        ("lstm", "run"),
        ("nextvlad", "all"),
    ],
)
def test_youtube8m_export_accepts_variable_lengths(backbone, sampling, tmp_path):
    options = feature_config().model.to_dict() | {"width": 8, "hidden": 8, "groups": 2}
    heads = {"classes": HeadSpec(3, experts=2)}
    features = FeatureSpec(
        space="own",
        rgb=6,
        audio=2,
        sampling=sampling,
        frames=7,
        release=0,
        categories=(),
        pre_pca_dim=0,
    )
    spec = ModelSpec(backbone, options, None, heads, ("a", "b", "c"), True, features)
    frames = np.random.default_rng(0).standard_normal((2, 9, 8), np.float32)
    run = write_random_export(tmp_path / "run", FeatureNetwork(spec), frames, np.ones((2, 9), bool))
    function = vidjax.export(run, tmp_path / "out")["function"]
    padded = call_exported_function(function, frames, np.int32([9, 2]))["probabilities"]
    assert_close(
        call_exported_function(function, frames[1:, :2], np.int32([2]))["probabilities"], padded[1:]
    )
    assert np.abs(padded[0] - padded[1]).max() > 1e-3
    if sampling == "random":
        long_frames = np.random.default_rng(1).standard_normal((1, 600, 8), np.float32)
        actual, expected = (
            call_exported_function(function, values, np.int32([values.shape[1]]))["probabilities"]
            for values in (long_frames, long_frames[:, ::2])
        )
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_visil_exported_functions_match_model_scores(tmp_path):
    weights = write_resnet_weights(tmp_path / "resnet.safetensors")
    extractor = ExtractorSpec(weights, grid=2, width=RESNET_WIDTH, size=66, short_side=72)
    params = {
        "attention": l2_normalize(np.ones(240, "f"), visil.NORM_EPSILON),
        "comparator": visil.get_comparator_shapes(),
    }
    params["comparator"] = make_random_weights(params["comparator"])
    run = write_export_directory(
        tmp_path / "run", make_similarity_spec(extractor, True, True, False), params, {}
    )
    paths = vidjax.export(run, tmp_path / "out")
    videos = [make_scene(1, 3), make_scene(2, 6)]
    regions = call_exported_function(paths["regions"], np.concatenate(videos)[::FPS, None])[
        "regions"
    ][None]
    lengths = np.int32([3]), np.int32([6])
    score = call_exported_function(
        paths["similarity"], regions[:, :3], lengths[0], regions[:, 3:], lengths[1]
    )
    expected = vidjax.load(tmp_path / "out").compare(*videos, fps=FPS)
    assert score["score"][0] == pytest.approx(expected[0, 0], abs=0.005)
    assert abs(expected[0, 0]) < 0.99
    (run / "config.json").write_text(
        (run / "config.json").read_text().replace('"grid": 2', '"grid": "2"')
    )
    with pytest.raises(InputError, match=r"Expected `int`, got `str` - at `\$\.grid`"):
        vidjax.load(run)


def test_export_overwrites_only_files_of_earlier_export(
    classifier_run, export_directory, tmp_path, capsys
):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "model.safetensors").write_text("mine")
    for output_path in tmp_path / "file", tmp_path, classifier_run.path:
        with pytest.raises(InputError, match=r"exists, and is not a .* another output path"):
            vidjax.export(classifier_run, output_path)
    assert (tmp_path / "model.safetensors").read_text() == "mine"

    output_path = shutil.copytree(export_directory, tmp_path / "out")
    with pytest.raises(InputError, match="would overwrite its source"):
        vidjax.export(output_path, output_path)
    spec = ModelSpec("shallow", {"width": 4}, InputSpec(2, 0.1, 8, 8, "rgb"), {"a": HeadSpec(2)})
    other_export = write_random_export(
        tmp_path / "other", VideoNetwork(spec), np.ones((1, 2, 8, 8, 3))
    )
    (output_path / "notes.txt").write_text("mine")
    assert main(["export", str(other_export), str(output_path), "--json"]) == 0
    paths = json.loads(capsys.readouterr().out)
    assert list(call_exported_function(paths["function"], np.ones((1, 2, 9, 9, 3), "u1"))) == [
        "embedding"
    ]
    assert {child.name for child in output_path.iterdir()} == {
        *("config.json", "model.jaxexport", "model.safetensors", "notes.txt")
    }


def test_export_writes_nothing_when_verification_fails(classifier_run, tmp_path, monkeypatch):
    def serialize_perturbed(standalone, serialize_function=pipeline.serialize_function):
        weights = jax.tree.map(lambda x: x * 1.02, standalone.weights)
        return serialize_function(dataclasses.replace(standalone, weights=weights))

    monkeypatch.setattr(pipeline, "serialize_function", serialize_perturbed)
    with pytest.raises(InputError, match="Nothing was exported"):
        vidjax.export(classifier_run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "moments.npz"])
def test_load_names_file_when_export_is_corrupt(name, export_directory, tmp_path):
    path = shutil.copytree(export_directory, tmp_path / "out") / name
    content = path.read_bytes()
    for corrupt_content in content[:-99], content[:-999] + bytes(999):
        path.write_bytes(corrupt_content)
        with pytest.raises(InputError, match=f"{name} is corrupt"):
            vidjax.load(path.parent)


def _iter_key_paths(value, path=()):
    if isinstance(value, dict):
        for key, child in value.items():
            yield (*path, key)
            yield from _iter_key_paths(child, (*path, key))


@settings(max_examples=60)
@given(st.data(), st.sampled_from([..., None, "x", -1, 2.5, True, [], [1], {}]))
def test_load_succeeds_or_raises_input_error_when_export_config_is_edited(
    export_directory, tmp_path_factory, data, value
):
    directory = shutil.copytree(
        export_directory, tmp_path_factory.mktemp("edited"), dirs_exist_ok=True
    )
    config = json.loads((directory / "config.json").read_text())
    *parents, key = data.draw(st.sampled_from([*_iter_key_paths(config["model"], ("model",))]))
    section = config
    for parent in parents:
        section = section[parent]
    section.pop(key) if value is ... else section.update({key: value})
    (directory / "config.json").write_text(json.dumps(config))
    try:
        model = vidjax.load(directory)
    except InputError as error:
        assert str(directory) in str(error)
    else:
        clips = np.zeros((1, model.spec.input.sampled_frame_count, 20, 20, 3), np.uint8)
        jax.eval_shape(vidjax.standalone_functions(model)["model"], clips)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"multi_label"', '"multilabel"', "model.json is corrupt: .* missing .* `multi_label`"),
        ('"frames": 4', '"frames": "4"', r"Expected `int`, got `str` - at `\$\.input\.frames`"),
        ('"width": 8', '"width": 16', "does not match its weights"),
    ],
)
def test_load_raises_input_error_when_model_json_is_edited(
    old, new, message, classifier_run, tmp_path
):
    path = shutil.copytree(classifier_run.path, tmp_path / "run") / "model.json"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        vidjax.load(path.parent)
