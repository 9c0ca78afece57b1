"""Tests for supervised training, warm starts and the detection of train/test leakage."""

import csv
import logging
import shutil

import jax
import numpy as np
import pytest

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.loader import training_batches
from tests.helpers.recipes import (
    make_shallow_config,
    make_tiny_config,
    read_latest_weights,
    read_logged_metric,
)
from vidjax.methods.classifier import _resolve_flip_probability

pytestmark = pytest.mark.slow


def write_label_table(path, video_directory, rows):
    lines = [f"{video_directory / name},{label},{split}" for name, label, split in rows]
    path.write_text("\n".join(["path,label,split", *lines]))
    return path


@pytest.fixture(scope="module")
def second_split(moving_videos, tmp_path_factory):
    """A split that tests on renamed copies of the first split's training videos, like UCF101's."""
    directory = tmp_path_factory.mktemp("second")
    shutil.copytree(moving_videos / "train", directory / "val")
    shutil.copytree(moving_videos / "test", directory / "train")
    return directory


@pytest.fixture(scope="module")
def linear_probe_run(classifier_run, moving_videos, tmp_path_factory):
    config = vidjax.load_config("linear_probe:small")
    config.update(steps=40, batch_size=8, report=False)
    return vidjax.train(config, moving_videos, tmp_path_factory.mktemp("probe"), classifier_run)


def test_finetuning_learns_motion_instead_of_scene(classifier_run):
    results = classifier_run.results
    assert (
        results["top_1_low"] < 0.9 < results["top_1"] == pytest.approx(results["balanced_accuracy"])
    )
    assert results["generalisation_gap"] == results["train_top_1"] - results["top_1"]
    assert results["majority_baseline"] == results["top_1_still"] == pytest.approx(1 / 3)
    assert (results["test_clips"], results["test_crops"]) == (2, 3)
    header, *rows = csv.reader((classifier_run.path / "confusion.csv").read_text().splitlines())
    assert header[1:] == [row[0] for row in rows] == ["across", "down", "still"]
    assert np.trace(np.array(rows)[:, 1:].astype(int)) == round(12 * results["top_1"])


def test_linear_probe_inherits_input_spec_and_keeps_backbone_unchanged(
    classifier_run, linear_probe_run
):
    def read_backbone(run):
        weights = read_latest_weights(run)
        return weights["params"]["backbone"], weights["state"]["batch_stats"]["backbone"]

    jax.tree.map(
        np.testing.assert_array_equal,
        read_backbone(linear_probe_run),
        read_backbone(classifier_run),
    )
    assert vidjax.load(linear_probe_run).spec.input == vidjax.load(classifier_run).spec.input
    assert linear_probe_run.results["top_1"] > 0.9


def test_init_logs_loaded_arrays_and_initializes_teacher(
    classifier_run, moving_videos, tmp_path, caplog
):
    config = vidjax.load_config("moco:small")
    config.update(steps=1, batch_size=4, report=False)
    config.input.frames = 6
    config.optimizer.learning_rate = 0.0
    config.eval.final = False
    with caplog.at_level(logging.INFO, "vidjax"):
        run = vidjax.train(config, moving_videos, tmp_path, classifier_run)
    assert "Loaded 30 arrays" in caplog.text
    assert "projection_head.out.kernel" in caplog.text
    teacher_stem = read_latest_weights(run)["state"]["teacher"]["backbone"]["stem"]
    source_stem = read_latest_weights(classifier_run)["params"]["backbone"]["stem"]
    np.testing.assert_allclose(
        teacher_stem["conv"]["kernel"], source_stem["conv"]["kernel"], rtol=1e-5
    )
    assert vidjax.load(run).spec.input.frames == 6
    with pytest.raises(vidjax.InputError, match=r"`init`: .* now None"):
        vidjax.train(make_shallow_config("moco"), moving_videos, tmp_path)


def test_init_raises_when_backbone_width_differs(classifier_run, moving_videos, tmp_path):
    with pytest.raises(vidjax.InputError, match=r"its model.width is 8, not 4"):
        vidjax.train(make_shallow_config("finetune"), moving_videos, tmp_path, classifier_run)


def test_evaluation_raises_when_run_or_its_init_trained_on_eval_labels(
    classifier_run, linear_probe_run, second_split, tmp_path
):
    for run in classifier_run, linear_probe_run:
        with pytest.raises(vidjax.InputError, match="labels of 24 of the 24 held-out"):
            vidjax.evaluate(run, second_split)
    with pytest.raises(vidjax.InputError, match="`init` run trained on the labels of 24"):
        vidjax.train("finetune:small", second_split, tmp_path, classifier_run)


def test_evaluation_counts_videos_that_init_run_trained_on_without_labels(
    moving_videos, second_split, tmp_path
):
    pretraining_run = vidjax.train(
        make_shallow_config("rotnet", eval__final=False), moving_videos, tmp_path / "a"
    )
    run = vidjax.train(
        make_shallow_config("finetune"), second_split, tmp_path / "b", init=pretraining_run
    )
    assert run.results["eval_videos_seen_unlabelled"] == 24
    assert vidjax.evaluate(run)["eval_videos_seen_unlabelled"] == 24


def test_evaluate_matches_classes_by_name_and_scores_all_videos_of_other_dataset(
    classifier_run, moving_videos, tmp_path
):
    run_directory = shutil.copytree(classifier_run.path, tmp_path / "run")
    for label in "down", "still":
        shutil.copytree(moving_videos / "test" / label, tmp_path / "new" / label)
    results = vidjax.evaluate(run_directory, tmp_path / "new")
    assert (results["eval_videos"], results["eval_split"]) == (8, "all")
    assert results["top_1"] > 0.8
    assert "generalisation_gap" not in results
    (tmp_path / "new" / "still").rename(tmp_path / "new" / "Still")
    with pytest.raises(vidjax.InputError, match=r"no class Still. Did you mean 'still'"):
        vidjax.evaluate(run_directory, tmp_path / "new")


def test_finetuning_predicts_multiple_labels_when_dataset_is_multi_label(moving_videos, tmp_path):
    labels = {"across": ("across", "moving"), "down": ("down", "moving"), "still": ("still",)}
    relative_paths = [path.relative_to(moving_videos) for path in moving_videos.glob("*/*/*.mp4")]
    rows = [
        (name, label, name.parts[0]) for name in relative_paths for label in labels[name.parts[1]]
    ]
    config = make_shallow_config("finetune", steps=300, batch_size=8, model__width=8, eval__every=0)
    config.optimizer.learning_rate = 0.01
    run = vidjax.train(
        config, write_label_table(tmp_path / "labels.csv", moving_videos, rows), tmp_path / "run"
    )
    assert run.results["map"] > 0.9
    (prediction,) = vidjax.predict(run, moving_videos / "test" / "down" / "8.mp4")
    predicted_labels = {entry["label"] for entry in prediction["labels"] if entry["score"] > 0.5}
    assert predicted_labels == {"down", "moving"}
    assert np.isfinite(list(read_logged_metric(run.path, "loss").values())).all()


@pytest.mark.parametrize(("balance", "expected_rare_fraction"), [(False, 1 / 8), (True, 1 / 2)])
def test_sampler_draws_only_labeled_videos_at_expected_class_frequency(
    moving_videos, tmp_path, balance, expected_rare_fraction
):
    rows = [
        (f"train/across/{index}.mp4", "common" if index else "rare", "train") for index in range(8)
    ]
    rows += [(f"train/down/{index}.mp4", "", "train") for index in range(8)]
    rows += [("test/down/8.mp4", "rare", "test")]
    dataset = open_dataset(write_label_table(tmp_path / "labels.csv", moving_videos, rows), 20)
    config = make_shallow_config("finetune", classifier__balance=balance)
    method = config.method(config, dataset.info)
    assets = method.setup(dataset.train)

    def sample_labels(*arguments):
        return method.sample(*arguments, assets=assets)["labels"]

    (labels,) = training_batches(dataset.train, sample_labels, batch_size=480, steps=range(1))
    assert labels.any(1).all()
    assert labels[:, 1].mean() == pytest.approx(expected_rare_fraction, abs=0.06)


@pytest.mark.parametrize(
    ("class_name", "expected_probability"),
    [
        ("Pushing something from left to right", 0.0),
        ("SwipeLeft", 0.0),
        ("TURN_RIGHT", 0.0),
        ("stir-anticlockwise", 0.0),
        ("Putting something upright in bright light", 0.5),
    ],
)
def test_flip_probability_is_zero_only_when_class_name_contains_direction(
    class_name, expected_probability
):
    config = vidjax.load_config("finetune")
    resolved_config = _resolve_flip_probability(config, ("other", class_name))
    assert resolved_config.augment.flip == expected_probability
    assert config.augment.flip is None


def test_train_raises_when_dataset_has_fewer_than_two_classes(moving_videos, tmp_path):
    with pytest.raises(vidjax.InputError, match="at least two classes"):
        vidjax.train(make_tiny_config("finetune:small"), moving_videos / "train" / "down", tmp_path)


def test_segment_is_excluded_from_training_and_scoring_when_it_overlaps_other_split(
    classifier_run, moving_videos, tmp_path
):
    training_video = moving_videos / "train" / "down" / "0.mp4"
    rows = [
        f"{training_video},down,{segment}"
        for segment in ("train,0,0.4", "train,0.2,0.6", "test,0.4,1")
    ]
    table_path = tmp_path / "table.csv"
    table_path.write_text("\n".join(["path,label,split,start,end", *rows]))
    training_segments = open_dataset(table_path, 20).train.videos
    assert [video.source_range[1:] for video in training_segments] == [(0, 0.4)]
    with pytest.raises(vidjax.InputError, match="trained on the labels of 1 of the 1"):
        vidjax.evaluate(classifier_run, table_path)
