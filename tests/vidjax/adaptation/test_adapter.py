"""Tests adaptation of trained classifiers, from Python and from the command line."""

import csv
import json
import shutil
from collections import OrderedDict
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.synthetic.videos import write_video
from tests.helpers.recipes import (
    make_drifting_frames,
    make_shallow_config,
    make_tiny_config,
    read_latest_weights,
)
from tests.helpers.videos import encode_video
from vidjax import InputError
from vidjax.cli import main
from vidjax.inference.activation_moments import hook_normalization_layers
from vidjax.inference.video_forward import apply_to_center_crops, select_evenly_spaced_clips
from vidjax.models import ImageResNet
from vidjax.pretrained.converters.torch import to_torch

pytestmark = pytest.mark.slow


def make_video(seed, contrast=1.0):
    """Returns a video that moves horizontally if `seed` is even, and vertically otherwise."""
    frames = make_drifting_frames(seed, 30, (24, 24))
    frames = frames.swapaxes(1, 2) if seed % 2 else frames
    return np.ascontiguousarray(127 + contrast * (frames - 127.0), np.uint8)


def make_banded_video(seed):
    """Returns a video overlaid with moving bands, as under a flickering light."""
    bands = np.sin(0.8 * (np.arange(24) + np.arange(30)[:, None]))[:, None, :, None]
    return (make_video(seed, 0.35) + bands * [80, 10, -60]).astype(np.uint8)


SHIFTED_VIDEOS = [make_banded_video(seed) for seed in range(1000, 1040)]
"""The early layers cannot correct this shift, so it fails the class balance test."""
FAINT_VIDEOS = [make_video(seed, 0.15) for seed in range(1000, 1040)]


@pytest.fixture(scope="module")
def moving_videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("drifting")
    for seed in range(56):
        class_directory = (
            directory / ("train" if seed < 48 else "test") / ("across", "down")[seed % 2]
        )
        class_directory.mkdir(parents=True, exist_ok=True)
        write_video(class_directory / f"{seed}.mp4", make_video(seed))
    return directory


@pytest.fixture(scope="module")
def classifier_run(cache_directory, moving_videos, tmp_path_factory):
    config = make_shallow_config("finetune", steps=200, batch_size=8, model__width=8)
    config.optimizer.learning_rate = 0.01
    config.eval.every = 0
    return vidjax.train(config, moving_videos, tmp_path_factory.mktemp("classifier"))


@pytest.fixture(scope="module")
def model(classifier_run):
    return vidjax.load(classifier_run)


@pytest.fixture(scope="module")
def shared_adapter(model):
    return vidjax.Adapter(model)


@pytest.fixture
def adapter(shared_adapter):
    shared_adapter.reset()
    return shared_adapter


@pytest.fixture(scope="module")
def unguarded_adapter(model):
    return vidjax.Adapter(model, guard=False)


def compute_accuracy(predictions, key):
    return np.mean(
        [
            prediction[key][0]["label"] == ("across", "down")[index % 2]
            for index, prediction in enumerate(predictions)
        ]
    )


def compute_late_accuracy_gain(predictions):
    """Uses the second half, because convergence speed depends on the CPU that trained the model."""
    second_half = predictions[len(predictions) // 2 :]
    return compute_accuracy(second_half, "labels") - compute_accuracy(second_half, "unadapted")


def test_adapter_recovers_accuracy_and_leaves_model_unchanged(unguarded_adapter, model):
    unguarded_adapter.reset()
    before = model.predict(SHIFTED_VIDEOS[0], 25)
    predictions = unguarded_adapter.stream(SHIFTED_VIDEOS, 25)
    assert compute_late_accuracy_gain(predictions) >= 0.2
    assert model.predict(SHIFTED_VIDEOS[0], 25) == before
    assert predictions[0]["unadapted"][0] == pytest.approx(before[0]["labels"][0], abs=1e-5)


@pytest.mark.parametrize("label", ["across", "down"])
@pytest.mark.parametrize("make_shifted_video", [make_banded_video, lambda x: make_video(x, 0.15)])
def test_adapter_keeps_accuracy_when_stream_has_one_class(adapter, make_shifted_video, label):
    seeds = range(2000 + (label == "down"), 2100, 2)
    predictions = adapter.stream([make_shifted_video(seed) for seed in seeds], 25)
    adapted, unadapted = (
        np.mean([prediction[key][0]["label"] == label for prediction in predictions])
        for key in ("labels", "unadapted")
    )
    assert adapted >= unadapted - 0.02
    assert not any(prediction["adapted"] for prediction in predictions)


def test_adapter_adapts_after_enough_videos_when_stream_spans_classes(adapter):
    predictions = adapter.stream(FAINT_VIDEOS, 25)
    is_adapted = [prediction["adapted"] for prediction in predictions]
    assert not any(is_adapted[:7]) and all(is_adapted[30:])
    assert all(x["labels"] == x["unadapted"] for x in predictions[:7])
    scores = np.array(
        [[x[key][0]["score"] for key in ("labels", "unadapted")] for x in predictions]
    )
    assert scores[30:, 0].mean() > scores[30:, 1].mean()
    assert compute_late_accuracy_gain(predictions) >= 0


def test_adapter_keeps_accuracy_when_stream_is_ordered_by_class(adapter):
    order = np.r_[0:40:2, 1:40:2]
    predictions = adapter.stream([FAINT_VIDEOS[index] for index in order], 25)
    predictions = [predictions[position] for position in np.argsort(order)]
    assert compute_accuracy(predictions, "labels") >= compute_accuracy(predictions, "unadapted")


def test_adapter_matches_predict_when_batch_mixes_aspect_ratios(model):
    wide_video = np.full((30, 24, 32, 3), 127, np.uint8)
    wide_video[:, :, :4] = make_video(1)[:, :, :4]  # The central square is blank.
    videos = [wide_video, make_video(2)]
    adapter = vidjax.Adapter(model, "t3a", batch_size=2)
    for actual, expected in zip(adapter.stream(videos, 25), model.predict(videos, 25), strict=True):
        assert actual["unadapted"][0] == pytest.approx(expected["labels"][0], abs=1e-5)
        assert actual["adapted"]


def test_adapter_and_adapt_report_truncated_video(adapter, classifier_run, tmp_path, caplog):
    (directory := tmp_path / "videos").mkdir()
    write_video(directory / "whole.mp4", make_video(300))
    path = encode_video(directory / "truncated.mkv", make_drifting_frames(77, 60), 10)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    truncated, whole = adapter.stream(directory)
    assert "kept" in truncated["damaged"] and "damaged" not in whole
    for _ in range(2):  # The second call reads the cached frames.
        caplog.clear()
        assert vidjax.adapt(classifier_run, directory, out=tmp_path / "out")["damaged"] == 1
        assert "truncated.mkv" in caplog.text


def test_adapter_mostly_returns_source_predictions_when_clean_videos_follow_shift(
    unguarded_adapter,
):
    unguarded_adapter.reset()
    unguarded_adapter.stream(SHIFTED_VIDEOS[:10], 25)
    predictions = unguarded_adapter.stream([make_video(seed) for seed in range(100, 130)], 25)
    assert (
        np.mean([prediction["labels"] == prediction["unadapted"] for prediction in predictions])
        >= 0.75
    )
    assert (
        compute_accuracy(predictions, "labels") >= compute_accuracy(predictions, "unadapted") - 0.05
    )


def test_adapter_continues_stream_after_save_reset_and_restore(adapter, model, tmp_path):
    expected = [adapter.step(video, 25) for video in FAINT_VIDEOS]
    assert expected[30]["adapted"]
    adapter.reset()
    assert adapter.stream(FAINT_VIDEOS[:1], 25) == expected[:1]
    adapter.stream(FAINT_VIDEOS[1:30], 25)
    adapter.save(tmp_path / "adapter.npz")
    adapter.reset()
    adapter.restore(tmp_path / "adapter.npz")
    assert [adapter.step(video, 25) for video in FAINT_VIDEOS[30:]] == expected[30:]
    with pytest.raises(InputError, match="saved with views=2"):
        vidjax.Adapter(model, views=3).restore(tmp_path / "adapter.npz")
    np.savez(tmp_path / "mine.npz", x=1)
    with pytest.raises(InputError, match="not a saved adapter"):
        adapter.save(tmp_path / "mine.npz")


def test_adapter_state_is_unchanged_when_video_is_unreadable_or_blank(adapter, tmp_path, caplog):
    expected = [prediction["labels"] for prediction in adapter.stream(FAINT_VIDEOS, 25)]
    adapter.reset()
    (unreadable_path := tmp_path / "bad.mp4").write_bytes(b"nothing")
    with pytest.raises(InputError, match=r"bad\.mp4 cannot be read"):
        adapter.step(unreadable_path)
    predictions = adapter.stream(
        [*FAINT_VIDEOS[:3], unreadable_path, FAINT_VIDEOS[0] * 0, *FAINT_VIDEOS[3:]], 25
    )
    assert not predictions.pop(3)["adapted"] and "bad.mp4" in caplog.text
    assert [prediction["labels"] for prediction in predictions] == expected


def test_adapter_predictions_ignore_history_when_episodic(model):
    adapter = vidjax.Adapter(model, episodic=True, updates=2, learning_rate=1e-3, gate=False)
    first, _, repeated = adapter.stream(
        [SHIFTED_VIDEOS[0], SHIFTED_VIDEOS[1], SHIFTED_VIDEOS[0]], 25
    )
    assert first["labels"] == repeated["labels"] != first["unadapted"]


def test_adapter_discards_step_when_it_diverges(model):
    adapter = vidjax.Adapter(model, "official", learning_rate=10, alignment=1e6, batch_size=2)
    predictions = adapter.stream(SHIFTED_VIDEOS[:9], 25)
    assert np.isfinite([prediction["labels"][0]["score"] for prediction in predictions]).all()
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(adapter.params))


def test_source_moments_pool_all_training_videos(model, moving_videos):
    source = open_dataset(moving_videos, 20).train
    spec = model.spec.input
    clips = [
        source.clips(index, select_evenly_spaced_clips(spec, 2, video.get_frame_times()))
        for index, video in enumerate(source.videos)
    ]

    @jax.jit
    def compute_activations(batch):
        with hook_normalization_layers((outputs := OrderedDict()).setdefault):
            apply_to_center_crops(model.network, model.params, model.state, batch)
        return outputs

    outputs = compute_activations(jax.tree.map(lambda *x: np.stack(x), *clips))
    assert list(outputs) == list(model.source_moments.layers)
    for name, output in outputs.items():
        rows = np.reshape(output, (-1, output.shape[-1]))
        expected = [rows.mean(0), rows.var(0)]
        np.testing.assert_allclose(
            model.source_moments.layers[name], expected, rtol=2e-3, atol=1e-4
        )


def test_adapter_uses_running_statistics_when_run_has_no_source_moments(classifier_run, tmp_path):
    (shutil.copytree(classifier_run.path, tmp_path / "run") / "assets" / "finish.npz").unlink()
    predictions = vidjax.Adapter(tmp_path / "run", guard=False).stream(SHIFTED_VIDEOS, 25)
    assert compute_late_accuracy_gain(predictions) >= 0.2


def test_adapt_command_reports_every_method(classifier_run, tmp_path, capsys):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in Path(classifier_run).rglob("*")}

    before = get_modification_times()
    arguments = f"adapt {classifier_run.path} --json --out {tmp_path} --config.guard=false".split()
    assert (
        main([*arguments, "--corruption", "salt,contrast", "--method", "all", "--videos=36"]) == 0
    )
    results = json.loads(capsys.readouterr().out)
    salt = results["per_corruption"][0]
    assert results["top_1"] > results["top_1_unadapted"] < results["top_1_norm"]
    assert {f"top_1_{name}" for name in ("official", "tent", "dua", "shot", "t3a")} < set(results)
    with (tmp_path / "predictions.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 72 and (tmp_path / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert float(rows[35]["running_top_1"]) == pytest.approx(salt["top_1"], abs=1e-4)
    assert get_modification_times() == before


def test_adapt_matches_run_accuracy_when_stream_is_clean(classifier_run, moving_videos, tmp_path):
    results = vidjax.adapt(classifier_run, moving_videos, out=tmp_path / "a")
    assert results["top_1_unadapted"] == classifier_run.results["top_1"] <= results["top_1"] + 0.02
    unlabeled_results = vidjax.adapt(
        classifier_run, moving_videos / "test" / "down", out=tmp_path / "b"
    )
    assert unlabeled_results["videos"] == 4 and "top_1" not in unlabeled_results


def test_adapt_excludes_only_training_videos(classifier_run, moving_videos, tmp_path):
    shutil.copytree(moving_videos / "test" / "down", tmp_path / "new")
    shutil.copy(training_video := moving_videos / "train" / "down" / "1.mp4", tmp_path / "new")
    assert (
        vidjax.adapt(classifier_run, tmp_path / "new", method="t3a", out=tmp_path / "a")["videos"]
        == 4
    )
    with pytest.raises(InputError, match="trained on every video"):
        vidjax.adapt(classifier_run, training_video, method="t3a", out=tmp_path / "a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--corruption gaus", "Did you mean 'gauss'"),
        ("--corruption gauss --severity 6", "from 1 to 5"),
        ("--method tint", "Did you mean 'tent'"),
        ("--config.stage=7", "Did you mean"),
        ("--config.updates=2", "episodic"),
        ("--switch 5", "Specify one"),
        ("--out {}/adapted", "is inside the run directory"),
        ("--corruption all --save a.npz", "one stream"),
    ],
)
def test_adapt_command_explains_error_when_arguments_are_invalid(
    classifier_run, arguments, message, capsys
):
    assert (
        main(["adapt", str(classifier_run.path), *arguments.format(classifier_run.path).split()])
        == 2
    )
    assert message in capsys.readouterr().err


def test_sweep_compares_adaptations_and_reuses_finished_ones(
    classifier_run, moving_videos, tmp_path
):
    (tmp_path / "study.toml").write_text(
        f'[a]\nconfig = "adapt:t3a"\ninit = "{classifier_run.path}"\nvary.supports = [1, 20]\n'
    )
    rows = vidjax.sweep(tmp_path / "study.toml", moving_videos, tmp_path / "out")
    assert [row["supports"] for row in rows] == [1, 20] and all("top_1" in row for row in rows)
    plot = next((tmp_path / "out").glob("*/accuracy.png"))
    plot.unlink()
    assert vidjax.sweep(tmp_path / "study.toml", moving_videos, tmp_path / "out") == rows
    assert not plot.exists()


def test_adapter_updates_layer_norms_when_backbone_is_swin(moving_videos, tmp_path, monkeypatch):
    shallow = lambda **options: vidjax.models.VideoSwin((2, 1), 2.0, 0.1, **options)  # noqa: E731
    monkeypatch.setitem(vidjax.models.BACKBONES, "swin", shallow)
    config = make_tiny_config("finetune:small", model__backbone="swin", eval__final=False)
    run = vidjax.train(config, moving_videos, tmp_path)
    prediction = vidjax.Adapter(run, gate=False, learning_rate=1e-4).step(SHIFTED_VIDEOS[0], 25)
    assert prediction["adapted"] and prediction["labels"] != prediction["unadapted"]
    with pytest.raises(InputError, match="only BatchNorm"):
        vidjax.Adapter(run, "tent")


@pytest.fixture(scope="module")
def tanet(cache_directory, moving_videos, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tanet")
    rng = np.random.default_rng(0)
    images = ImageResNet(False, (2, 2, 2, 2), 4)
    abstract_variables = jax.eval_shape(images.init, jax.random.key(0), np.ones((1, 1, 8, 8, 3)))
    weights = jax.tree.map(
        lambda x: (rng.normal(x.ndim == 1, 0.15, x.shape)).astype("f"), abstract_variables
    )
    save_file(to_torch(weights), directory / "images.safetensors")
    config = make_tiny_config("tanet:small", optimizer__learning_rate=0.0, eval__final=False)
    config.classifier.image_weights = str(directory / "images.safetensors")
    return vidjax.train(config, moving_videos, directory / "run"), weights


def test_tanet_initializes_from_image_weights(tanet):
    block = read_latest_weights(tanet[0])["params"]["backbone"]["layer2"]["0"]
    expected = tanet[1]["params"]["layer2"]["0"]
    np.testing.assert_array_equal(block["conv1"]["kernel"], expected["conv1"]["kernel"])
    assert set(block) - set(expected) == {"mixer"}


def test_official_method_matches_pytorch(tanet):
    pytest.importorskip("torch")
    from benchmarks.speed.adaptation import compute_peer_errors, make_official_adapter

    model = vidjax.load(tanet[0])
    model.crop_count = 1  # The PyTorch implementation predicts from the center crop.
    adapter = make_official_adapter(model, learning_rate=1e-3)
    for seed in range(6):  # For some clips, rounding flips a subgradient between the libraries.
        adapter.reset()
        update_error, probability_error = compute_peer_errors(adapter, make_video(seed), 3)
        assert update_error < 0.1 and probability_error < 1e-5
        if update_error < 1e-4:
            break
    assert update_error < 1e-4
