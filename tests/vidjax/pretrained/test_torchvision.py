"""Tests the conversion of weights to and from torchvision, against torchvision's modules."""

import argparse
import json
import logging
import pathlib
import sys
import types

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import vidjax
from tests.helpers.exports import (
    assert_close,
    call_exported_function,
    make_random_weights,
    write_random_export,
)
from tests.helpers.recipes import make_drifting_frames, make_tiny_config
from vidjax import InputError
from vidjax.cli import main
from vidjax.inference.registry import get_config_family
from vidjax.models import HeadSpec, InputSpec, ModelSpec, VideoNetwork, visil
from vidjax.pretrained.converters.torch import to_torch
from vidjax.pretrained.converters.torchvision import ARCHITECTURES, from_torchvision, to_torchvision
from vidjax.pretrained.state_dict import read_weights
from vidjax.training.warm_start import WarmStartSource

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def torchvision_models():
    """`torchvision.models`, without the compiled operators, which may not match PyTorch's build."""
    name = "torchvision._meta_registrations"
    sys.modules.setdefault(name, types.ModuleType(name))
    return pytest.importorskip("torchvision").models


def make_random_torchvision_model(torchvision_models, name, **options):
    with torch.device("meta"):  # PyTorch's default initialization takes seconds.
        module = torchvision_models.get_model(name, **options).eval()
    module.to_empty(device="cpu")
    generator = torch.Generator().manual_seed(0)
    for key, x in module.state_dict().items():
        if x.is_floating_point():
            is_gain = x.ndim == 1 and key.endswith(("weight", "running_var"))
            bound = 0.5 if x.ndim == 1 or key.endswith("table") else (3 / x[0].numel()) ** 0.5
            mean = 1 if is_gain else 0
            x.uniform_(mean - bound, mean + bound, generator=generator)
    for submodule in module.modules():
        if hasattr(submodule, "define_relative_position_index"):
            submodule.define_relative_position_index()
    return module


def run_torch_module(module, pixels):
    with torch.no_grad():
        return module(torch.from_numpy(np.moveaxis(pixels, -1, 1).astype(np.float32))).numpy()


@pytest.fixture(scope="module")
def r3d_checkpoint(torchvision_models, tmp_path_factory):
    """A random R3D-18, and its weights file in the format of torchvision's downloads."""
    module = make_random_torchvision_model(torchvision_models, "r3d_18")
    path = tmp_path_factory.mktemp("torchvision") / "r3d_18.pth"
    torch.save(module.state_dict(), path)
    return module, path


@pytest.mark.parametrize(
    ("name", "shape"),
    [("r3d_18", (5, 32, 32)), ("r2plus1d_18", (5, 32, 32)), ("swin3d_t", (4, 224, 224))],
)
def test_imported_weights_reproduce_torchvision_outputs(torchvision_models, name, shape):
    module = make_random_torchvision_model(torchvision_models, name)
    preset = torchvision_models.get_model_weights(name).DEFAULT.transforms()
    arrays = {key: x.numpy() for key, x in module.state_dict().items()}
    spec, variables, skipped_names = from_torchvision(arrays)
    clips = np.random.default_rng(0).random((1, *shape, 3), np.float32)
    actual = jax.jit(VideoNetwork(spec).apply)(variables, clips)["classes"]
    assert_close(actual, run_torch_module(module, (clips - preset.mean) / preset.std))
    assert not skipped_names
    assert actual.std() > 0.1


@pytest.mark.parametrize("backbone", ARCHITECTURES)
def test_from_torchvision_detects_backbone_and_kinetics_clip_format(torchvision_models, backbone):
    name = ARCHITECTURES[backbone].name
    with torch.device("meta"):
        shapes = {
            key: x.shape for key, x in torchvision_models.get_model(name).state_dict().items()
        }
    spec = from_torchvision({key: np.zeros(x, np.float32) for key, x in shapes.items()}).spec
    weights = torchvision_models.get_model_weights(name).DEFAULT
    preset = weights.transforms()
    input_spec = spec.input
    assert (spec.backbone, len(spec.classes)) == (backbone, 400)
    assert (input_spec.size, input_spec.short_side) == (preset.crop_size[0], preset.resize_size[0])
    assert f"`frame_rate={1 / input_spec.interval:g}`" in weights.meta["_docs"]
    assert f"`clip_len={input_spec.frames}`" in weights.meta["_docs"]


def test_load_predicts_kinetics_class_names_when_given_torchvision_file(
    torchvision_models, r3d_checkpoint, caplog
):
    module, path = r3d_checkpoint
    with caplog.at_level(logging.INFO, "vidjax"):
        model = vidjax.load(path)
    assert "torchvision's r3d_18. Loaded 102 arrays, with none missing" in caplog.text
    model.clip_count = model.crop_count = 1  # As torchvision crops.
    weights = torchvision_models.video.R3D_18_Weights.DEFAULT
    frames = make_drifting_frames(0, 16, (128, 170))
    clip = weights.transforms()(torch.from_numpy(frames).permute(0, 3, 1, 2))
    expected = module(clip[None])[0].softmax(0).detach().numpy()
    labels = model.predict(frames, fps=15, top=400)[0]["labels"]
    scores = {entry["label"]: entry["score"] for entry in labels}
    # vidjax encodes the frames as JPEG, and torchvision resizes them one pixel wider.
    assert_close([scores[name] for name in weights.meta["categories"]], expected, 0.05)


def test_warm_start_loads_backbone_and_clip_format_and_logs_unused_arrays(r3d_checkpoint, caplog):
    module, path = r3d_checkpoint
    warm_start = WarmStartSource.open(path)
    config = warm_start.inherit_config(vidjax.load_config("linear_probe:small"), set())
    method = config.method(config, get_config_family(config).make_placeholder_info())
    assert method.model.input == InputSpec(
        frames=16, interval=1 / 15, size=112, short_side=128, modality="rgb"
    )
    assert (config.model.stem, config.model.width) == ("torchvision", 64)
    with caplog.at_level(logging.INFO, "vidjax"):
        _, state = warm_start.load_into(
            method.model, *jax.eval_shape(method.init, jax.random.key(0))
        )
    assert "100 of them the backbone's. Left 6 new" in caplog.text
    assert "Skipped 2 unused: classes_head.out.bias" in caplog.text
    variance = state["batch_stats"]["backbone"]["stem"]["norm"]["var"]
    np.testing.assert_array_equal(variance, module.stem[1].running_var)
    with pytest.raises(InputError, match=r"its model\.width is 64, not 4"):
        vidjax.train(make_tiny_config("finetune"), init=path)


def test_load_reads_checkpoint_when_keys_are_prefixed_and_head_is_custom(r3d_checkpoint, tmp_path):
    state_dict = {
        f"module.{key}": x.bfloat16() for key, x in r3d_checkpoint[0].state_dict().items()
    }
    for name in "weight", "bias":
        state_dict[f"module.fc.1.{name}"] = state_dict.pop(f"module.fc.{name}")[:2]
    torch.save({"model": state_dict, "args": argparse.Namespace(lr=1)}, tmp_path / "custom.pt")
    assert vidjax.load(tmp_path / "custom.pt").spec.classes == ("0", "1")

    pytest.importorskip("safetensors.torch").save_file(state_dict, tmp_path / "custom.safetensors")
    (tmp_path / "custom.classes.txt").write_bytes("\ufeffcafé\r\ndog\r\n\r\n".encode())
    model = vidjax.load(tmp_path / "custom.safetensors")
    assert model.spec.classes == ("café", "dog")
    bias = model.params["classes_head"]["out"]["bias"]
    np.testing.assert_array_equal(bias, state_dict["module.fc.1.bias"].float())
    (tmp_path / "custom.classes.txt").write_text("a\nb\nc\n")
    with pytest.raises(InputError, match=r"has 3 names, but the head of custom\.safetensors has 2"):
        vidjax.load(tmp_path / "custom.safetensors")


def test_from_torchvision_reports_mismatch_when_architecture_is_unsupported(
    torchvision_models, r3d_checkpoint
):
    state_dict = {key: x.numpy() for key, x in r3d_checkpoint[0].state_dict().items()}
    with torch.device("meta"):
        mc3_state_dict = {
            key: np.zeros(x.shape, "f")
            for key, x in torchvision_models.video.mc3_18().state_dict().items()
        }
    for arrays, message in [
        (mc3_state_dict, "12 with the wrong shape, such as layer2.0.conv1.0.weight"),
        (
            {key: x for key, x in state_dict.items() if "layer4" not in key},
            "25 missing, such as layer4.0",
        ),
        (state_dict | {"layer1.2.conv1.0.weight": np.ones(1)}, "1 unexpected"),
        (
            {f"{prefix}.{key}": x for key, x in state_dict.items() for prefix in "qk"},
            "multiple networks",
        ),
        ({"conv1.weight": np.ones(1)}, "none of torchvision's r3d_18"),
    ]:
        with pytest.raises(ValueError, match=message):
            from_torchvision(arrays)
    deep_head = state_dict | {"fc.2.weight": np.ones((3, 400)), "fc.2.bias": np.ones(3)}
    spec, _, skipped_names = from_torchvision(deep_head)
    assert not spec.classes
    assert skipped_names == ["fc.2.bias", "fc.2.weight", "fc.bias", "fc.weight"]


class FileCreatingPayload:
    """Creates the file `path` when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


@pytest.mark.parametrize("use_zip_format", [True, False])
def test_predict_rejects_pickled_code_without_executing_it(use_zip_format, tmp_path, capsys):
    content = {"stem.0.weight": FileCreatingPayload(tmp_path / "executed")}
    torch.save(content, tmp_path / "a.pth", _use_new_zipfile_serialization=use_zip_format)
    assert main(["predict", str(tmp_path / "a.pth"), "clip.mp4"]) == 2
    assert "could execute code, so it was rejected" in capsys.readouterr().err
    assert not (tmp_path / "executed").exists()


def test_load_raises_when_file_is_invalid_or_pytorch_is_missing(tmp_path, monkeypatch):
    torch.save({"a": torch.ones(999)}, tmp_path / "valid.pth")
    torch.save([torch.ones(1)], tmp_path / "list.pth")
    (tmp_path / "truncated.pth").write_bytes((tmp_path / "valid.pth").read_bytes()[:2000])
    (tmp_path / "empty.pth").touch()
    (tmp_path / "page.safetensors").write_text("<html>Not found</html>")
    for name in "list.pth", "truncated.pth", "empty.pth", "page.safetensors":
        with pytest.raises(InputError, match=f"{name} is corrupt"):
            vidjax.load(tmp_path / name)
    with pytest.raises(InputError, match=r"Did you mean .*valid\.pth"):
        vidjax.load(tmp_path / "vald.pth")
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"requires PyTorch.*pip install"):
        read_weights(tmp_path / "valid.pth")


def test_exported_difference_probe_matches_in_torchvision(torchvision_models, tmp_path):
    input_spec = InputSpec(frames=4, interval=0.1, size=16, short_side=16, modality="diff")
    heads = {"classes": HeadSpec(3, norms=("input",))}
    spec = ModelSpec("r3d_18", input=input_spec, heads=heads, classes=("a", "b", "c"))
    clips = make_drifting_frames(0, 5, (16, 16))[None]
    run = write_random_export(tmp_path / "run", VideoNetwork(spec), clips / 255)
    paths = vidjax.export(run, tmp_path / "out")
    exported_config = json.loads(pathlib.Path(paths["config"]).read_text())["torchvision"]
    module = make_random_torchvision_model(
        torchvision_models, exported_config["model"], num_classes=exported_config["num_classes"]
    )
    module.load_state_dict(
        {key: torch.from_numpy(x) for key, x in load_file(paths["torchvision"]).items()}
    )
    actual = run_torch_module(module, np.diff(clips / 255, axis=1) / exported_config["std"])
    assert_close(actual, call_exported_function(paths["function"], clips)["logits"])
    reloaded_spec = vidjax.load(paths["torchvision"]).spec
    assert (reloaded_spec.input, reloaded_spec.classes) == (input_spec, spec.classes)


def test_exported_swin_matches_in_torchvision_when_clip_is_smaller_than_window(torchvision_models):
    input_spec = InputSpec(frames=18, interval=0.1, size=36, short_side=36, modality="rgb")
    spec = ModelSpec("swin_t", input=input_spec, heads={"classes": HeadSpec(3)})
    network = VideoNetwork(spec)
    name = "swin3d_t"
    clips = np.random.default_rng(0).random((1, 18, 36, 36, 3), np.float32)
    variables = make_random_weights(jax.eval_shape(network.init, jax.random.key(0), clips))
    variables = jax.tree.map_with_path(
        lambda path, x: 60 * x if path[-1].key == "position_bias" else x, variables
    )
    module = make_random_torchvision_model(torchvision_models, name, num_classes=3)
    module.load_state_dict(
        {key: torch.tensor(x) for key, x in to_torchvision(spec, variables).items()}
    )
    preset = torchvision_models.get_model_weights(name).DEFAULT.transforms()
    expected = jax.jit(network.apply)(variables, clips)["classes"]
    assert_close(run_torch_module(module, (clips - preset.mean) / preset.std), expected)


def test_import_visil_reads_official_pytorch_files(tmp_path):
    comparator = make_random_weights(visil.get_comparator_shapes())
    head = {f"video_comperator.{name}": x for name, x in to_torch({"": comparator}).items()}
    head["attention.context_vector.weight"] = np.float32([[0.6, 0.8]])
    pca = {"mean": np.full(3840, 0.5), "d": np.array([0.25, 1e-3, 4]), "V": np.eye(3840, 3)}
    for name, arrays in ("visil", head), ("pca", pca):
        torch.save({key: torch.tensor(x) for key, x in arrays.items()}, tmp_path / f"{name}.pth")
        save_file(arrays, tmp_path / f"{name}.safetensors")
    actual, expected = (
        vidjax.import_visil(tmp_path / f"visil.{suffix}", tmp_path / f"pca.{suffix}")
        for suffix in ("pth", "safetensors")
    )
    jax.tree.map(np.testing.assert_array_equal, actual.params["comparator"], comparator)
    jax.tree.map(assert_close, actual.state, expected.state)
