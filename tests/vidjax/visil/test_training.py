"""Tests the `visil` recipe, from unlabeled files to an index."""

import json
import shutil

import numpy as np
import pytest

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from tests.helpers.recipes import read_latest_weights, read_logged_metric
from tests.helpers.visil import FPS, RESNET_WIDTH, make_scene, write_videos
from vidjax.visil.copy_augmentation import apply_temporal_transform, sample_frame_transform
from vidjax.visil.triplet_sampler import TripletSampler


def make_visil_config(weights, **visil_overrides):
    config = vidjax.load_config("visil:small")
    config.update(steps=150, batch_size=8, log_every=10, report=False)
    config.model.width = RESNET_WIDTH
    config.input.update(frames=8, size=66, short_side=72)
    config.visil.update({"weights": weights, "grid": 2, "dimensions": 32, **visil_overrides})
    return config


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    train_videos = {f"v{seed}": make_scene(seed, 3 + seed % 9) for seed in range(30)}
    test_videos = {f"v{seed}": make_scene(seed, 5) for seed in range(30, 50)}
    write_videos(directory / "train", **train_videos, one=make_scene(99)[:1])
    write_videos(directory / "test", **test_videos)
    return directory


@pytest.fixture(scope="module")
def run(cache_directory, weights, data_directory, tmp_path_factory):
    config = make_visil_config(weights)
    return vidjax.train(config, data_directory, tmp_path_factory.mktemp("visil"))


def test_train_reduces_loss_without_labels_and_keeps_attention_normalized(run):
    losses = list(read_logged_metric(run.path, "triplet_loss").values())
    assert np.mean(losses[-3:]) < 0.8 * losses[0]
    assert run.results["retrieval_queries"] == 20
    assert run.results["map"] > 0.4  # A random ranking scores 0.18.
    assert np.linalg.norm(read_latest_weights(run)["params"]["attention"]) == pytest.approx(1)


def test_run_supports_evaluate_embed_compare_and_standalone_index(run, data_directory, tmp_path):
    run_path = shutil.copytree(run.path, tmp_path / "moved")
    assert vidjax.evaluate(run_path)["map"] == run.results["map"]
    assert vidjax.embed(run_path, data_directory / "test").embeddings.shape == (20, 32)
    query = make_scene(31, 5)
    scores = vidjax.load(run_path).compare(query, [query, make_scene(32, 5)], fps=FPS)
    assert 1 >= scores[0, 0] > scores[0, 1] >= -1
    with pytest.raises(vidjax.InputError, match="no classes"):
        vidjax.predict(run_path, data_directory)
    with pytest.raises(vidjax.InputError, match="`init` is not supported to or from a ViSiL run"):
        vidjax.train("finetune:small", data_directory, tmp_path / "other", init=run_path)
    vidjax.index(data_directory / "test", tmp_path / "index", run_path)
    shutil.rmtree(run_path)
    matches = vidjax.Index(tmp_path / "index").search(make_scene(33, 5), fps=FPS)
    assert matches[0]["video"] == "v33.mp4"


def test_run_reports_the_center_crop_score_next_to_that_of_the_whole_frame(run, tmp_path):
    center_results = vidjax.evaluate(
        shutil.copytree(run.path, tmp_path / "run"), views="center_crop"
    )
    assert run.results["test_views"] == "whole_frame"
    assert run.results["center_crop_map"] == center_results["map"] != run.results["map"]


def test_version_1_run_is_scored_on_the_center_crop_and_compares_whole_frames(
    run, weights, data_directory, tmp_path
):
    run_path = shutil.copytree(run.path, tmp_path / "run")
    config_file, model_file = (
        json.loads((run_path / name).read_text()) for name in ("config.json", "model.json")
    )
    del config_file["config"]["eval.views"], config_file["config"]["eval.paper_crops"]
    config_file["config"]["eval.crops"] = 1
    del model_file["options"]["extractor"]["view"]
    (run_path / "config.json").write_text(json.dumps(config_file))
    (run_path / "model.json").write_text(json.dumps(model_file))
    assert vidjax.evaluate(run_path)["map"] == run.results["center_crop_map"]
    assert vidjax.load(run_path).extractor.view == "whole_frame"
    config = make_visil_config(weights)
    config.steps = 151
    assert vidjax.train(config, data_directory, run_path).results["test_views"] == "center_crop"


def test_train_resumes_when_cached_pool_is_deleted(
    run, cache_directory, weights, data_directory, tmp_path
):
    for pool_directory in (cache_directory / "regions").glob("pool-*"):
        shutil.rmtree(pool_directory)
    config = make_visil_config(weights)
    config.update(steps=152, eval={"final": False})
    run_path = shutil.copytree(run.path, tmp_path / "run")
    assert vidjax.train(config, data_directory, run_path).results["steps"] == 152


def test_train_accepts_video_network_run_as_extractor(
    classifier_run, moving_videos, weights, tmp_path
):
    extractor_path = str(classifier_run.path)
    config = make_visil_config(weights, extractor=extractor_path, comparator=False, copies=1)
    config.steps = 2
    run = vidjax.train(config, moving_videos, tmp_path)
    assert list(read_latest_weights(run)["params"]) == ["attention"]
    assert vidjax.load(run).embed(make_scene(1), fps=FPS).shape[0] == 1


def test_train_creates_valid_run_when_all_components_are_disabled(
    weights, data_directory, tmp_path
):
    config = make_visil_config(weights, dimensions=0, attention=False, comparator=False)
    config.steps = 1
    run = vidjax.train(config, data_directory, tmp_path)
    assert run.results["map"] == run.results["map_frames"] == vidjax.evaluate(run)["map"]


def test_triplet_sampler_uses_group_members_as_positives_and_never_negatives(model, tmp_path):
    videos = {f"v{seed}": make_scene(seed, 20, camera=seed // 2) for seed in range(8)}
    write_videos(tmp_path, **videos)
    rows = "".join(
        f"v{seed}.mp4,{seed // 2},{'train' if seed < 6 else 'test'}\n" for seed in range(8)
    )
    (tmp_path / "table.csv").write_text(f"path,group,split\n{rows}")
    source = open_dataset(tmp_path / "table.csv", short_side=72).train
    sampler = TripletSampler(
        extractor=model.extractor,
        snippet_length=8,
        whitened_dim=16,
        copy_count=0,
        max_video_count=99,
        negative_count=4,
        annotated_probability=1.0,
        distractor_probability=0.0,
    )
    assets = sampler.setup(source)
    assert (assets["negatives"] // 2 != np.arange(6)[:, None] // 2).all()
    margins = []
    for seed in range(24):
        example = sampler.sample(source, seed % 6, np.random.default_rng(seed), assets)
        anchor, positive, negative = example["vectors"].astype("f").sum(1).reshape(3, -1)
        assert example["lengths"].min() >= 4
        margins.append(anchor @ positive - anchor @ negative)
    assert np.mean(np.greater(margins, 0)) > 0.8


@pytest.mark.parametrize("size", [(9, 9), (72, 96)])
def test_augmentations_change_frames_and_keep_some_content(size):
    (frame,) = make_scene(0, 0.1, size=size)
    for seed in range(60):
        rng = np.random.default_rng(seed)
        augmented_frame = sample_frame_transform(rng)(frame)
        assert augmented_frame.dtype == np.uint8
        assert augmented_frame.shape[2] == 3
        assert augmented_frame.any()
        assert not np.array_equal(augmented_frame, frame)
        frame_indices = apply_temporal_transform(np.arange(seed % 7 + 1), np.array([-1, -2]), rng)
        assert (frame_indices >= 0).any()
