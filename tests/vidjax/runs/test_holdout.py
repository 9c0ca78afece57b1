"""Tests that a run keeps its holdout, passes it on through `init`, and cross-validates."""

import dataclasses
import json
import shutil
import statistics

import jax.numpy as jnp
import numpy as np
import pytest

import vidjax
from data_pipelines.datasets.resplitting import merge_sources, split_source
from tests.helpers.recipes import make_shallow_config
from tests.helpers.recordings import get_ids, get_scenes, write_recordings
from tests.helpers.toy_method import make_config, make_data
from tests.helpers.youtube8m import make_quick_config, open_shard_dataset, write_video_level_shard
from vidjax.runs.compatibility import make_run_record
from vidjax.runs.holdout import inherit_holdout, restore_holdout
from vidjax.runs.leakage import TrainingDigests
from vidjax.runs.run_directory import RunDirectory

SHORT_SIDE = 20


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("recordings"), range(8))


@pytest.fixture(scope="module")
def data(recordings):
    return vidjax.open_dataset(recordings, SHORT_SIDE)


@pytest.fixture(scope="module")
def leaky_data(data):
    """The data with a holdout that ignores recordings, as those of version 1 runs do."""
    source = merge_sources(data)
    is_held_out = np.array([video.id in ("a/0x0.mp4", "b/1x0.mp4") for video in source.videos])
    return split_source(data, source, is_held_out)


@pytest.fixture(scope="module")
def extended_data(recordings, tmp_path_factory):
    directory = shutil.copytree(recordings, tmp_path_factory.mktemp("extended") / "videos")
    return vidjax.open_dataset(
        write_recordings(directory, range(8, 20)), SHORT_SIDE, holdout_fraction=0.5
    )


def make_record(data, uses_labels=True):
    digests = TrainingDigests.from_dataset(data, uses_labels)
    return make_run_record(make_config(), data, None, digests)


def read_holdout_ids(run_path):
    videos = RunDirectory.open(run_path).read_record().data.videos
    return {video_id for video_id, (role, _, _) in videos.items() if role == "eval"}


def make_constant_method(config, data):
    """Returns a method that compiles at once, and whose "scene" is the mean held-out scene."""

    def sample(source, index, rng):
        return {"scene": np.float32(*get_scenes([source[index].id]))}

    return vidjax.Method(
        model=vidjax.ModelSpec("toy"),
        sample=sample,
        init=lambda key, batch: ({"backbone": {"w": jnp.ones(1)}}, {}),
        loss=lambda params, state, batch, key: (params["backbone"]["w"][0], vidjax.Aux(state)),
        evaluators=(vidjax.Evaluator(sample, lambda params, state, batch: batch),),
        uses_labels=True,
    )


def train_constant_method(data, workdir, **overrides):
    config = make_config(**{"method": make_constant_method, "steps": 2} | overrides)
    return vidjax.train(config, data, workdir)


def test_restore_holdout_returns_recorded_videos_in_order_when_files_were_added(
    leaky_data, extended_data
):
    reordered = dataclasses.replace(leaky_data, train=leaky_data.train.take(np.arange(22)[::-1]))
    restored = restore_holdout(extended_data, make_record(reordered), keep_new_videos=False)
    assert [video.id for video in restored.train] == [video.id for video in reordered.train]
    assert get_ids(restored.eval) == get_ids(leaky_data.eval)


def test_restore_holdout_matches_renamed_videos_but_not_other_data_with_equal_ids(data, leaky_data):
    def edit_videos(edit):
        train, held_out = (
            source.replace_videos([edit(video) for video in source.videos])
            for source in (data.train, data.eval)
        )
        return dataclasses.replace(data, train=train, eval=held_out)

    record = make_record(leaky_data)
    renamed = edit_videos(lambda video: dataclasses.replace(video, id=f"new/{video.id}"))
    assert get_ids(restore_holdout(renamed, record).eval) == {"new/a/0x0.mp4", "new/b/1x0.mp4"}
    other = edit_videos(lambda video: dataclasses.replace(video, digest=video.digest[::-1]))
    assert restore_holdout(other, record) is other


def test_restore_holdout_holds_out_nothing_when_the_run_did_not(data, extended_data):
    source = merge_sources(data)
    record = make_record(split_source(data, source, np.zeros(len(source), bool)))
    restored = restore_holdout(data, record)
    assert (len(restored.train), len(restored.eval)) == (24, 0)
    assert restore_holdout(extended_data, record) is extended_data


def test_holdout_is_unchanged_when_caller_replaced_a_source(data, leaky_data, extended_data):
    record = make_record(leaky_data)
    for sources in {"train": list(data.train)}, {"eval": []}, {"eval": extended_data.eval}:
        custom_data = dataclasses.replace(data, **sources)
        assert restore_holdout(custom_data, record) is custom_data
        assert inherit_holdout(custom_data, record) is custom_data


def test_restore_holdout_returns_recorded_features_when_shards_were_added(tmp_path):
    write_video_level_shard(tmp_path / "train0.tfrecord", 50)
    original = open_shard_dataset(tmp_path)
    write_video_level_shard(tmp_path / "train1.tfrecord", 50)
    restored = restore_holdout(open_shard_dataset(tmp_path), make_record(original), False)
    assert restored.eval.get_ids() == original.eval.get_ids()
    assert restored.train.get_ids() == original.train.get_ids()


@pytest.mark.parametrize("uses_labels", [False, True])
def test_inherited_holdout_has_no_training_video_when_files_were_added(
    data, extended_data, uses_labels
):
    inherited = inherit_holdout(extended_data, make_record(data, uses_labels))
    assert get_ids(extended_data.eval) & get_ids(data.train)
    assert not get_ids(inherited.eval) & get_ids(data.train)
    assert get_ids(inherited.eval) > get_ids(data.eval)
    assert (len(inherited.eval), inherited.count_shared_scene_videos()) == (30, 0)


def test_leaky_holdout_is_inherited_only_when_labels_were_trained_on(data, leaky_data):
    inherited = inherit_holdout(data, make_record(leaky_data))
    assert get_ids(inherited.eval) == get_ids(leaky_data.eval)
    assert inherited.count_shared_scene_videos() == 2
    regrouped = inherit_holdout(data, make_record(leaky_data, uses_labels=False))
    assert (len(regrouped.eval), regrouped.count_shared_scene_videos()) == (6, 0)


@pytest.mark.parametrize("workdir", ["run", None])
def test_run_is_extended_on_its_own_holdout(
    data, leaky_data, tmp_path, monkeypatch, caplog, workdir
):
    monkeypatch.chdir(tmp_path)
    first_run = train_constant_method(leaky_data, workdir)
    run = train_constant_method(data, workdir, steps=4 if workdir else 2)
    assert run.path == first_run.path
    assert "keeps the 2 held-out videos that it started with" in caplog.text
    assert read_holdout_ids(run.path) == get_ids(leaky_data.eval)
    assert (run.results["scene"], run.results["eval_videos_sharing_scene"]) == (0.5, 2)
    with pytest.raises(vidjax.InputError, match=r"data\.holdout_fraction"):
        train_constant_method(data, run.path, steps=4, data__holdout_fraction=0.5)


def test_cross_validation_holds_out_each_recording_once_and_resumes(data, tmp_path):
    plain_results = train_constant_method(data, tmp_path).results
    results = train_constant_method(data, tmp_path, eval__fold_count=2).results
    assert results == json.loads((tmp_path / "results.json").read_text())
    assert results.items() > plain_results.items()
    fold_paths = sorted(tmp_path.glob("folds/*"))
    fold_scenes = [get_scenes(read_holdout_ids(path)) for path in fold_paths]
    assert sorted([*fold_scenes[0], *fold_scenes[1]]) == list(range(8))
    expected = [statistics.mean(scenes) for scenes in fold_scenes]
    assert [fold["scene"] for fold in results["folds"]] == pytest.approx(expected)
    assert results["scene_fold_mean"] == pytest.approx(3.5)
    assert results["scene_fold_std"] == pytest.approx(statistics.stdev(expected))

    shutil.rmtree(fold_paths[1])
    finish_time = (fold_paths[0] / "results.json").stat().st_mtime_ns
    assert train_constant_method(data, tmp_path, eval__fold_count=2).results == results
    assert (fold_paths[0] / "results.json").stat().st_mtime_ns == finish_time
    assert fold_paths[1].exists()


def test_cross_validation_never_reads_the_datas_own_validation_shards(tmp_path):
    write_video_level_shard(tmp_path / "shards/train0.tfrecord", 40)
    write_video_level_shard(tmp_path / "shards/validate0.tfrecord", 15)
    config = make_quick_config("yt8m_logistic", steps=2, eval__fold_count=2)
    results = vidjax.train(config, tmp_path / "shards", tmp_path / "run").results
    assert [fold["eval_videos"] for fold in (results, *results["folds"])] == [15, 20, 20]


@pytest.mark.parametrize(
    ("fold_count", "message"), [(1, "must be from 2"), (9, "24 videos form 8. Use fewer folds")]
)
def test_train_raises_before_training_when_fold_count_is_invalid(
    data, tmp_path, fold_count, message
):
    with pytest.raises(vidjax.InputError, match=message):
        train_constant_method(data, tmp_path / "run", eval__fold_count=fold_count)
    assert not (tmp_path / "run").exists()


def test_cross_validation_raises_when_examples_are_not_videos(tmp_path):
    with pytest.raises(vidjax.InputError, match="needs videos or feature shards"):
        vidjax.train(make_config(eval__fold_count=2), make_data(), tmp_path)


@pytest.mark.slow
def test_evaluate_and_report_use_the_runs_holdout_when_files_were_added(tmp_path):
    videos = write_recordings(tmp_path / "videos", range(8))
    config = make_shallow_config("finetune", eval__fold_count=2)
    run = vidjax.train(config, videos, tmp_path / "run")
    with pytest.raises(vidjax.InputError, match="would hold out"):
        vidjax.train(config, videos, tmp_path / "second", init=run)
    write_recordings(videos, range(8, 20))
    results = vidjax.evaluate(run)
    assert (results["eval_videos"], results["folds"]) == (6, run.results["folds"])
    assert results["top_1"] == run.results["top_1"]
    vidjax.write_report(run)
    assert "each of 2 folds" in (run.path / "report.html").read_text()
