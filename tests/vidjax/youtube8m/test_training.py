"""Tests training YouTube-8M models, and inference with the resulting runs."""

import json
import shutil

import numpy as np
import pytest
from etils import epath

import vidjax
from data_pipelines.synthetic.youtube8m import write_shards
from tests.helpers.recipes import read_latest_weights, read_logged_metric
from tests.helpers.youtube8m import (
    make_quick_config,
    make_random_codes,
    make_record,
    write,
    write_video_level_shard,
)
from vidjax.cli import main
from vidjax.methods.youtube8m import compute_noise_std


@pytest.mark.parametrize(
    "recipe",
    [
        "yt8m_hinge",
        "yt8m_logistic:paper",
        "yt8m_moe:starter,statistics",
        "yt8m_frame_logistic:small",
        "yt8m_lstm:paper,small",
        "yt8m_nextvlad:small",
    ],
)
def test_each_recipe_generalizes_to_held_out_videos(recipe, shards, tmp_path):
    config = make_quick_config(recipe, model__width=16, model__hidden=32, model__dropout_rate=0.1)
    if config.optimizer.name == "adamw":
        config.optimizer.update(learning_rate=0.03, reference_batch=32)
    results = vidjax.train(config, shards, tmp_path).results
    assert results["map"] > 0.7  # The chance level is 0.27.
    assert (results["eval_videos"], results["train_videos"]) == (80, 400)


# Without XLA's optimizations, the full-size DBoF step gives a non-finite result.
@pytest.mark.usefixtures("optimized_compilation")
@pytest.mark.parametrize(
    "recipe", ["yt8m_frame_logistic", "yt8m_dbof", "yt8m_lstm", "yt8m_nextvlad"]
)
def test_full_size_recipe_trains_on_300_frames_and_3862_classes(recipe, tmp_path):
    for split, seeds in ("train", (0, 1)), ("validate", (2,)):
        records = (
            make_record(
                f"v{seed}",
                [3861, seed],
                make_random_codes(300 - seed, 1024, seed),
                make_random_codes(300 - seed, 128),
            )
            for seed in seeds
        )
        write(tmp_path / "data" / f"{split}0.tfrecord", records)
    config = make_quick_config(recipe, steps=2, batch_size=2, eval__batch_size=1, log_every=1)
    run = vidjax.train(config, tmp_path / "data", tmp_path / "run")
    assert read_logged_metric(run.path, "loss")[2] < read_logged_metric(run.path, "loss")[1]
    assert len(json.loads((run.path / "model.json").read_text())["classes"]) == 3862
    shutil.rmtree(run.path)


def test_submission_score_matches_evaluation(moe_run, dbof_run, shards, tmp_path, capsys):
    holdout_shard = shards / "frame" / "validate0000.tfrecord"
    path = tmp_path / "submission.csv"
    for runs in [moe_run], [dbof_run, moe_run]:
        assert (
            main(
                [
                    "predict",
                    *(str(run.path) for run in runs),
                    str(holdout_shard),
                    "--out",
                    str(path),
                ]
            )
            == 0
        )
        assert path.read_text().startswith("VideoId,LabelConfidencePairs\nvalidate0,")
        assert main(["score", str(path), "--labels", str(shards), "--json"]) == 0
        actual = json.loads(capsys.readouterr().out.splitlines()[-1])
        expected = vidjax.evaluate(runs)
        for name in "gap", "hit_at_1", "perr", "map_at_20", "eval_videos":
            assert actual[name] == pytest.approx(expected[name], abs=1e-4)
        assert actual["gap"] > 0.85
        assert [row["category"] for row in actual["per_category"]] == [
            f"group {index}" for index in range(3)
        ]


def test_feature_model_predicts_per_video_and_window_and_embeds(dbof_run, shards):
    model = vidjax.load(dbof_run)
    holdout_shard = shards / "frame" / "validate*"
    predictions = model.predict(holdout_shard, top=2)
    windows = model.predict(holdout_shard, window=5)
    assert predictions == model.predict(holdout_shard, top=2)
    assert (len(predictions), predictions[3]["video"], len(predictions[3]["labels"])) == (
        80,
        "validate3",
        2,
    )
    assert predictions[0]["labels"][0]["label"].startswith("topic ")
    assert {window["start"] for window in windows} == {0, 5, 10, 15}
    assert model.embed(holdout_shard).shape == (80, 32)


def test_segment_fine_tuning_learns_and_matches_submission_score(dbof_run, shards, tmp_path):
    config = make_quick_config("yt8m_dbof:segments", optimizer__learning_rate=0.01)
    run = vidjax.train(config, shards, tmp_path / "run", init=dbof_run)
    assert run.results["segment_map"] > 0.9
    assert vidjax.load(run).spec.heads == vidjax.load(dbof_run).spec.heads
    holdout_shard = shards / "frame" / "validate0000.tfrecord"
    path = tmp_path / "segments.csv"
    assert vidjax.write_submission(run, holdout_shard, path)["classes"] == 8
    assert path.read_text().startswith("Class,Segments\n0,validate")
    segment_map = vidjax.score(path, holdout_shard)["segment_map"]
    assert segment_map == pytest.approx(run.results["segment_map"], abs=1e-3)
    (tmp_path / "ids.csv").write_text("Index\n2\n5\n")
    vidjax.write_submission(dbof_run, holdout_shard, path, classes=tmp_path / "ids.csv")
    assert [line[:2] for line in path.read_text().splitlines()[1:]] == ["2,", "5,"]


def test_init_transfers_backbone_and_matching_classifiers_when_classes_differ(
    dbof_run, shards, tmp_path
):
    write_shards(
        epath.Path(tmp_path / "data"),
        video_counts=(30, 10),
        class_count=3,
        feature_dims=(32, 8),
        frame_count_range=(3, 9),
        seed=1,
    )
    (tmp_path / "data" / "vocabulary.csv").write_text("Index,Name\n0,new\n1,topic 6\n2,newer\n")
    config = make_quick_config("yt8m_dbof:small", steps=1, optimizer__learning_rate=0.0)
    run = vidjax.train(config, tmp_path / "data", tmp_path / "run", init=dbof_run)
    target_params, source_params = (
        read_latest_weights(trained_run)["params"] for trained_run in (run, dbof_run)
    )
    assert (
        target_params["backbone"]["dbof"]["hidden"]["kernel"]
        == source_params["backbone"]["dbof"]["hidden"]["kernel"]
    ).all()
    assert target_params["classes_head"]["expert1"].shape == (32, 3)
    assert (
        target_params["classes_head"]["expert1"][:, 1]
        == source_params["classes_head"]["expert1"][:, 6]
    ).all()


def test_api_raises_when_input_is_incompatible_with_run(
    moe_run, dbof_run, shards, moving_videos, tmp_path
):
    shard_without_audio = write(
        tmp_path / "validate0.tfrecord", [make_record("a", [1], np.ones(32))]
    )
    (tmp_path / "user_data.csv").write_text("\nmy,data\n")
    for call, message in [
        (lambda: vidjax.predict(moe_run, moving_videos), "cannot compute from raw video"),
        (lambda: vidjax.predict(moe_run, shard_without_audio), "8 audio features"),
        (lambda: vidjax.predict(dbof_run, shards / "video"), "needs frame-level"),
        (lambda: vidjax.evaluate(moe_run, shards / "video" / "train*"), "trained on the labels"),
        (
            lambda: vidjax.write_submission(moe_run, shards, tmp_path / "user_data.csv"),
            "not a submission",
        ),
        (
            lambda: vidjax.train("finetune", moving_videos, init=moe_run),
            "takes YouTube-8M features",
        ),
    ]:
        with pytest.raises(vidjax.InputError, match=message):
            call()


def test_train_resumes_when_shards_move_and_raises_when_they_change(tmp_path):
    for name in "train0", "validate0":
        write_video_level_shard(tmp_path / "data" / f"{name}.tfrecord", 20)
    vidjax.train(make_quick_config("yt8m_logistic", steps=2), tmp_path / "data", tmp_path / "run")
    moved_directory = (tmp_path / "data").rename(tmp_path / "moved")
    config = make_quick_config("yt8m_logistic", steps=4)
    assert vidjax.train(config, moved_directory, tmp_path / "run").results["steps"] == 4
    write_video_level_shard(moved_directory / "train0.tfrecord", 21)
    with pytest.raises(vidjax.InputError, match=r"changed: train0\.tfrecord"):
        vidjax.train(config, moved_directory, tmp_path / "run")


def test_noise_decreases_with_video_count_and_explicit_epochs_reset_minimum_steps():
    assert [compute_noise_std(video_count, 1.0) for video_count in (10, 8000, 128_000)] == [
        1.2,
        1,
        0.5,
    ]
    config = vidjax.load_config("yt8m_moe")
    assert config.fewest_steps > 1
    config.epochs = 1
    assert config.fewest_steps == 1


@pytest.mark.usefixtures("optimized_compilation")  # Its time is in the steps.
def test_default_logistic_recipe_reaches_target_gap_on_real_shards(real_data_directory, tmp_path):
    run = vidjax.train("yt8m_logistic", real_data_directory / "youtube8m" / "2018", tmp_path)
    assert run.results["gap"] > 0.64
    shards_2017 = real_data_directory / "youtube8m" / "2017"
    with pytest.raises(vidjax.InputError, match="classes of 2018"):
        vidjax.evaluate(run, shards_2017)
    assert len(vidjax.predict(run, shards_2017 / "testa0.tfrecord")) > 100
