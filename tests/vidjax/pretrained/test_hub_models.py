"""Compares the converted X-CLIP, DINOv2 and V-JEPA 2 with Transformers."""

import json
import shutil

import av
import jax
import numpy as np
import pytest

import vidjax
from tests.helpers.hub_models import (
    FRAME_COUNT,
    IMAGE_SIZE,
    make_reference_model,
    save_reference_model,
)
from vidjax.inference.text_embedding import TextEmbedder, to_plain_words
from vidjax.models import make_backbone
from vidjax.pretrained.catalog import CATALOG
from vidjax.pretrained.hub_models import HubModel, is_hub_model

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")


def assert_matches_reference(actual, expected):
    expected = expected.detach().numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())


def make_clips(height=IMAGE_SIZE, width=IMAGE_SIZE):
    return np.random.default_rng(0).standard_normal((2, FRAME_COUNT, height, width, 3), "float32")


def to_torch_clips(clips):
    return torch.from_numpy(clips).permute(0, 1, 4, 2, 3)


def compute_features(source, clips):
    hub_model = HubModel.open(source)
    spec = hub_model.read_spec()
    backbone = make_backbone(spec.backbone, **spec.options)
    return jax.jit(backbone.apply)({"params": hub_model.read_backbone_params()}, clips)


@pytest.fixture(scope="module")
def xclip(tmp_path_factory):
    reference = make_reference_model("xclip")
    return reference, save_reference_model(reference, tmp_path_factory.mktemp("xclip"))


def test_xclip_matches_transformers(xclip):
    reference, directory = xclip
    clips = make_clips()
    features = compute_features(directory, clips)
    expected = reference.get_video_features(to_torch_clips(clips)).pooler_output
    assert_matches_reference(features.pooled, expected)
    class_tokens = reference.vision_model(to_torch_clips(clips).flatten(0, 1)).pooler_output
    assert_matches_reference(features.sequence, class_tokens.unflatten(0, (2, FRAME_COUNT)))


def test_text_embeddings_match_transformers_whatever_the_padding(xclip):
    reference, directory = xclip
    texts = ["Cab", "abcdefghijklmnopqr"] + ["z"] * 16  # The longest has 20 tokens. Two batches.
    embeddings = TextEmbedder(HubModel.open(directory)).embed(texts)
    assert embeddings.shape == (18, 16)
    for index, letter_ids in (0, [2, 0, 1]), (1, range(18)), (17, [25]):
        token_ids = torch.tensor([[26, *letter_ids, 27]])
        expected = reference.get_text_features(token_ids).pooler_output[0]
        assert_matches_reference(embeddings[index], expected)


def test_text_embedder_raises_when_text_exceeds_positions(xclip):
    with pytest.raises(vidjax.InputError, match=r"has 21 tokens, .* at most 20"):
        TextEmbedder(HubModel.open(xclip[1])).embed(["a" * 19])


@pytest.mark.parametrize(
    ("overrides", "frame_size"), [({}, (27, 50)), ({"use_swiglu_ffn": True}, (32, 32))]
)
def test_dinov2_matches_transformers(tmp_path, overrides, frame_size):
    reference = make_reference_model("dinov2", **overrides)
    clips = make_clips(*frame_size)
    features = compute_features(save_reference_model(reference, tmp_path), clips)
    tokens = reference(to_torch_clips(clips).flatten(0, 1)).last_hidden_state
    tokens = tokens.unflatten(0, (2, FRAME_COUNT))
    assert_matches_reference(features.pooled, tokens[:, :, 0].mean(1))
    feature_map = features.stages["stage4"]
    assert_matches_reference(feature_map, tokens[:, :, 1:].reshape(feature_map.shape))


def test_vjepa2_matches_transformers(tmp_path):
    reference = make_reference_model("vjepa2")
    clips = make_clips()
    features = compute_features(save_reference_model(reference, tmp_path), clips)
    tokens = reference.get_vision_features(to_torch_clips(clips))
    assert_matches_reference(features.pooled, tokens.mean(1))
    assert_matches_reference(features.stages["stage4"].reshape(tokens.shape), tokens)


@pytest.mark.usefixtures("optimized_compilation")
def test_released_dinov2_matches_transformers_on_real_frames(real_data_directory):
    name = "facebook/dinov2-small"
    path = real_data_directory / "ucf101_10/JumpRope/v_JumpRope_g01_c03.mp4"
    with av.open(str(path)) as container:
        frames = list(container.decode(video=0))[:60:30]
    pixels = np.stack([frame.to_ndarray(format="rgb24", width=224, height=224) for frame in frames])
    mean, std = make_backbone("dinov2").pixel_statistics
    clips = (pixels[None].astype(np.float32) / 255 - mean) / std
    hub_model = HubModel.open(name)
    reference = transformers.AutoModel.from_pretrained(
        hub_model.paths["config.json"].parent, use_kernels=False
    )
    expected = reference(to_torch_clips(clips)[0]).pooler_output
    assert_matches_reference(compute_features(name, clips).sequence[0], expected)
    size_mb = hub_model.paths["model.safetensors"].stat().st_size / 1e6
    assert CATALOG[name].download_mb == round(size_mb)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda config: config.update(model_type="bert"), "model_type 'bert'.*xclip, dinov2"),
        (lambda config: config["vision_config"].pop("patch_size"), "'patch_size' is missing"),
        (lambda config: config["vision_config"].update(num_hidden_layers=3), "layers.2.*missing"),
        (lambda config: config["vision_config"].update(intermediate_size=8), "has the shape"),
    ],
)
def test_hub_model_raises_when_config_does_not_match_weights(xclip, tmp_path, edit, message):
    directory = shutil.copytree(xclip[1], tmp_path / "model")
    config = json.loads((directory / "config.json").read_text())
    edit(config)
    (directory / "config.json").write_text(json.dumps(config))
    with pytest.raises(vidjax.InputError, match=message):
        HubModel.open(directory).read_backbone_params()


def test_hub_model_raises_when_weights_are_truncated(xclip, tmp_path):
    path = shutil.copytree(xclip[1], tmp_path / "model") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(vidjax.InputError, match=r"cannot be loaded: .* are complete"):
        HubModel.open(path.parent).read_backbone_params()


def test_is_hub_model_rejects_mistyped_run_paths(xclip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    assert all(map(is_hub_model, [*CATALOG, "facebook/dinov2-base", xclip[1]]))
    paths = ["runs", "runs/xclip-finetune", "other/finetune", "a/b/dinov2", "w/dinov2.safetensors"]
    assert not any(map(is_hub_model, paths))


@pytest.mark.parametrize(
    ("label", "expected"),
    [("JumpRope", "Jump Rope"), ("shoot_gun", "shoot gun"), ("an iPhone on TV", "an iPhone on TV")],
)
def test_to_plain_words_separates_class_names(label, expected):
    assert to_plain_words(label) == expected
