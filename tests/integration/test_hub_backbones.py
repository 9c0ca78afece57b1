"""Uses a tiny X-CLIP in Transformers' format wherever a run is accepted."""

import json

import jax
import numpy as np
import pytest

import vidjax
from tests.helpers.hub_models import IMAGE_SIZE, make_reference_model, save_reference_model
from vidjax.cli import main
from vidjax.inference.view_protocol import WHOLE_FRAME, ViewProtocol
from vidjax.models.backbones.common import IMAGENET_PIXEL_STATISTICS

torch = pytest.importorskip("torch")

FPS = 10


@pytest.fixture(scope="module")
def reference():
    return make_reference_model("xclip")


@pytest.fixture(scope="module")
def model_directory(reference, tmp_path_factory):
    return save_reference_model(reference, tmp_path_factory.mktemp("xclip"))


@pytest.fixture(scope="module")
def model(model_directory):
    return vidjax.load(model_directory)


def make_gradient_video(width, frame_count=4):
    """Returns smooth frames, which JPEG and resizing barely change."""
    times, rows, columns = np.meshgrid(
        *(np.linspace(0, 1, count) for count in (frame_count, IMAGE_SIZE, width)), indexing="ij"
    )
    return (np.stack([times, rows, columns], -1) * 150 + 50).astype(np.uint8)


def embed_with_reference(reference, video):
    mean, std = IMAGENET_PIXEL_STATISTICS
    clip = torch.from_numpy((video.astype(np.float32) / 255 - mean) / std).permute(0, 3, 1, 2)
    return reference.get_video_features(clip[None]).pooler_output[0].detach().numpy()


def test_embedding_covers_whole_frame_and_whole_duration(reference, model):
    expected = embed_with_reference(reference, make_gradient_video(IMAGE_SIZE))
    wide_and_long = make_gradient_video(width=56, frame_count=301)
    (embedding,) = model.embed(wide_and_long, fps=FPS)
    (cropped_embedding,) = model.embed(wide_and_long[100:200, :, 12:44], fps=FPS)
    assert np.linalg.norm(embedding - expected) < 0.2 * np.linalg.norm(cropped_embedding - expected)


@pytest.mark.parametrize(
    ("frame_size", "expected"),
    [((240, 320), 1), ((1080, 1920), 1), ((1920, 1080), 1), ((90, 270), 3)],
)
def test_squeezing_leaves_one_crop_up_to_widescreen(frame_size, expected):
    assert ViewProtocol(WHOLE_FRAME, 1, squeeze=True).count_crops(frame_size) == expected


def test_zero_shot_scores_are_softmax_of_scaled_cosines(reference, model):
    video = make_gradient_video(IMAGE_SIZE)
    (prediction,) = model.predict(video, fps=FPS, candidate_labels="cat, JumpRope,")
    vectors = np.concatenate([model.embed(video, fps=FPS), model.embed_text(["cat", "jump rope"])])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    expected = jax.nn.softmax(reference.logit_scale.exp().item() * vectors[1:] @ vectors[0])
    scores = {entry["label"]: entry["score"] for entry in prediction["labels"]}
    np.testing.assert_allclose([scores["cat"], scores["JumpRope"]], expected, atol=1e-5)


def test_predict_command_prints_candidate_labels(model_directory, moving_videos, capsys):
    path = next(moving_videos.rglob("*.mp4"))
    main(["predict", str(model_directory), str(path), "--candidate_labels", "a,b", "--json"])
    labels = json.loads(capsys.readouterr().out)["labels"]
    assert {entry["label"] for entry in labels} == {"a", "b"}


@pytest.mark.parametrize(
    ("candidate_labels", "message"),
    [
        (None, "no classes of its own.*candidate_labels"),
        ("cat", "at least two"),
        (["JumpRope", "jump_rope"], "'jump rope' 2 times"),
    ],
)
def test_predict_raises_without_distinct_candidate_labels(model, candidate_labels, message):
    with pytest.raises(vidjax.InputError, match=message):
        model.predict(make_gradient_video(32), fps=FPS, candidate_labels=candidate_labels)


def test_predict_raises_when_run_has_no_text_encoder(tiny_run, moving_videos):
    with pytest.raises(vidjax.InputError, match="no text encoder"):
        vidjax.predict(tiny_run, moving_videos, candidate_labels="a,b")


def test_exported_function_squeezes_frames_as_embed_does(model, model_directory, tmp_path):
    vidjax.export(model_directory, tmp_path / "export")
    function = jax.export.deserialize(bytearray((tmp_path / "export/model.jaxexport").read_bytes()))
    exported_model = vidjax.load(tmp_path / "export")
    for width in 56, 120:
        video = make_gradient_video(width)
        expected = model.embed(video, fps=FPS)
        np.testing.assert_allclose(exported_model.embed(video, fps=FPS), expected, atol=1e-5)
        error = np.linalg.norm(function.call(video[None])["embedding"] - expected)
        assert error < 0.02 * np.linalg.norm(expected)


def test_fine_tuning_trains_only_later_blocks(model, model_directory, moving_videos, tmp_path):
    config = vidjax.load_config("finetune")
    config.update(steps=3, batch_size=2)
    config.optimizer.weight_decay = 0.01
    config.eval.every = 0
    run = vidjax.train(config, moving_videos, tmp_path / "run", init=model_directory)

    stored = json.dumps(json.loads((run.path / "config.json").read_text()))
    for entry in '.name": "adamw"', 'layer_decay": 0.75', 'weight_decay": 0.01':
        assert entry in stored
    initial, trained = model.params["backbone"], vidjax.load(run).params["backbone"]
    changed_names = {
        name
        for name in initial
        if not jax.tree.all(jax.tree.map(np.array_equal, initial[name], trained[name]))
    }
    assert changed_names == {"stage3_block2", "stage4_norm", "temporal"}
    assert "top_1" in run.results
    assert (run.path / "report.html").exists()
    assert (
        vidjax.train(config, moving_videos, run.path, init=model_directory).results == run.results
    )


def test_models_command_lists_license_and_cost(capsys):
    main(["models"])
    output = capsys.readouterr().out
    assert "facebook/dinov2-small" in output
    assert "Apache-2.0" in output
    assert "98 GFLOPs" in output
