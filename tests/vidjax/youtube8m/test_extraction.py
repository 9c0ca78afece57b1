"""Tests `extract` with a small substitute for Inception, whose layout is tested separately."""

import errno
import fractions
import io
import itertools
import os
import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

import vidjax
from benchmarks.fault_injection import read_file_contents
from data_pipelines.datasets.inference_inputs import find_inputs
from data_pipelines.datasets.resplitting import make_folds
from data_pipelines.decoding.base import Frame
from data_pipelines.sampling.fixed_rate import iter_frames_per_second
from data_pipelines.storage import atomic
from data_pipelines.youtube8m.shard_writer import find_manifest, read_pca
from tests.helpers.recipes import make_drifting_frames, write_video
from tests.helpers.recordings import get_ids, get_scenes, write_recordings
from tests.helpers.videos import encode_video
from tests.helpers.youtube8m import make_quick_config, open_shard_dataset
from vidjax.api.datasets import open_config_dataset
from vidjax.models import InceptionV3
from vidjax.pretrained.converters.torch import from_torch, to_torch
from vidjax.youtube8m import feature_extractor

KEY = jax.random.key(0)
IMAGE = np.zeros((1, 299, 299, 3), "f4")


class SmallInception(nn.Module):
    """A fast substitute for `InceptionV3`, with 24 output features."""

    @nn.compact
    def __call__(self, x):
        return nn.relu(nn.Conv(24, (5, 3), 16, name="conv")(x)).mean((1, 2))


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """The weights file of `SmallInception`, which replaces `InceptionV3` while in use."""
    path = tmp_path_factory.mktemp("weights") / "small.safetensors"
    save_file(to_torch(SmallInception().init(KEY, IMAGE)), path)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(feature_extractor, "InceptionV3", SmallInception)
        yield path


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """A directory of 5-second videos whose class is their tint, plus one unreadable file."""
    directory = tmp_path_factory.mktemp("tinted")
    for split, seeds in ("train", range(6)), ("test", range(6, 8)):
        for channel, label in enumerate(("=red", "green", "blue")):
            (directory / split / label).mkdir(parents=True)
            for seed in seeds:
                frames = make_drifting_frames(10 * seed + channel, 23) // np.where(
                    np.arange(3) == channel, 1, 3
                )
                write_video(directory / split / label / f"{seed}.mp4", frames.astype(np.uint8), 5)
    (directory / "train" / "blue" / "broken.mp4").write_text("no")
    return directory


@pytest.fixture(scope="module")
def records(cache_directory, videos, weights, tmp_path_factory):
    """The output directory of `extract` for `videos`."""
    output_directory = tmp_path_factory.mktemp("records")
    counts = vidjax.extract(videos, output_directory, weights=weights)
    assert (counts["videos"], counts["frames"], counts["skipped"]) == (24, 120, 1)
    return output_directory


@pytest.fixture(scope="module")
def run(records, tmp_path_factory):
    config = make_quick_config(
        "yt8m_logistic:statistics", model__width=4, optimizer__learning_rate=0.1
    )
    return vidjax.train(config, records, tmp_path_factory.mktemp("run"))


def test_inception_matches_torchvision_layout_and_converts_both_ways():
    shapes = jax.eval_shape(InceptionV3().init, KEY, IMAGE)
    assert sum(x.size for x in jax.tree.leaves(shapes["params"])) == 21_785_568
    variables = jax.tree.map(lambda x: np.arange(x.size, dtype="f4").reshape(x.shape), shapes)
    arrays = to_torch(variables)
    assert arrays["Mixed_6b.branch7x7_2.conv.weight"].shape == (128, 128, 1, 7)
    assert arrays["Mixed_7c.branch_pool.bn.running_var"].shape == (192,)
    assert jax.tree.all(jax.tree.map(np.array_equal, from_torch(arrays, shapes), variables))


@pytest.mark.parametrize(
    ("times", "expected_indices"),
    [
        (
            np.arange(3000) * 1001 / 30000,
            [0, 30, *(int(second * 30000 / 1001 + 0.06) for second in range(2, 101))],
        ),
        ([7.0, 7.5, 10.2, 10.3], [0, 1, 1, 1]),
        ([0.0], [0]),
        (np.arange(400.0), list(range(400))),
    ],
)
def test_iter_frames_per_second_follows_one_second_grid(times, expected_indices):
    def make_decoder(index):
        return lambda: np.uint8([[[index // 256, index % 256, 0]]])

    frames = list(
        iter_frames_per_second(
            (Frame(time, make_decoder(index)) for index, time in enumerate(times)),
            (2, 2),
        )
    )
    assert [int(frame[0, 0, 0]) * 256 + int(frame[0, 0, 1]) for frame in frames] == expected_indices


def test_extract_writes_whitened_labeled_features_at_both_levels(records):
    frame_dataset = open_shard_dataset(records, frames=True)
    video_dataset = open_shard_dataset(records)
    assert (video_dataset.classes, video_dataset.eval_split) == (("=red", "blue", "green"), "test")
    indices = np.arange(18)
    np.testing.assert_allclose(
        frame_dataset.train.read_means(indices, audio=True),
        video_dataset.train.read_means(indices, audio=True),
        atol=1e-5,
    )
    labels = [video_dataset.classes[index] for index in video_dataset.train.labels.flatten()]
    assert labels == [video_id.split("/")[1] for video_id in video_dataset.train.get_ids()]
    codes = frame_dataset.train.read_frames(indices, np.tile(np.arange(5), (18, 1)), audio=False)
    first_component = codes[..., 0] / 255 * 4 - 2
    assert (first_component.mean(), first_component.std()) == pytest.approx((0, 1), abs=0.05)
    assert "broken.mp4" in (records / "skipped.csv").read_text()


def test_predict_on_raw_video_matches_extracted_records(run, records, videos, tmp_path):
    assert run.results["hit_at_1"] == 1
    moved_run = shutil.copytree(run.path, tmp_path / "moved")
    video_predictions = vidjax.predict(moved_run, videos / "test")
    record_predictions = {
        prediction["video"]: prediction
        for prediction in vidjax.predict(moved_run, records / "frame" / "test*")
    }
    assert [prediction["labels"] for prediction in video_predictions] == [
        record_predictions[f"test/{prediction['video']}"]["labels"]
        for prediction in video_predictions
    ]
    green_frames = make_drifting_frames(1, 4) * np.uint8([0, 1, 0])
    assert vidjax.load(moved_run).predict(green_frames, fps=2)[0]["labels"][0]["label"] == "green"


def test_extract_and_predict_use_the_seconds_after_the_first_300(run, tmp_path):
    green, blue = (make_drifting_frames(1, 4) * np.uint8(tint) for tint in ([0, 1, 0], [0, 0, 1]))
    # Each frame lasts 100 s, so the first 300 s are green and the other 400 s are blue.
    frames = np.concatenate([green[:3], blue])
    path = encode_video(tmp_path / "videos" / "long.mkv", frames, fractions.Fraction(1, 100))
    assert vidjax.extract(path.parent, tmp_path / "out", pca=run)["frames"] == 700
    (prediction,) = vidjax.predict(run, path.parent)
    assert [prediction] == vidjax.predict(run, tmp_path / "out" / "frame")
    first_window, *_, last_window = vidjax.predict(run, tmp_path / "out" / "frame", window=300)
    assert last_window["end"] == 700
    assert prediction["labels"] != first_window["labels"]


def test_segment_submission_ranks_each_segment_for_its_top_classes(run, records, tmp_path):
    for top in 1, 2:
        path = tmp_path / f"{top}.csv"
        counts = vidjax.write_submission(run, records / "frame", path, segments=True, top=top)
        assert path.read_text().count(":0") == top * counts["segments"] == top * 24


def test_extract_fits_pca_on_training_videos_only_and_reuses_cached_features(
    records, videos, weights, tmp_path, monkeypatch
):
    video_directory = shutil.copytree(videos, tmp_path / "videos")
    shutil.rmtree(video_directory / "test" / "green")
    monkeypatch.setattr(
        feature_extractor, "_apply_inception", lambda *_: pytest.fail("The network ran.")
    )
    assert vidjax.extract(video_directory, tmp_path / "out", weights=weights)["videos"] == 22
    assert read_pca(tmp_path / "out")["space"] == read_pca(records)["space"]
    shutil.rmtree(video_directory / "test")
    vidjax.extract(video_directory, tmp_path / "out", weights=weights)
    assert not list((tmp_path / "out").glob("*/test*"))
    assert read_pca(tmp_path / "out")["space"] != read_pca(records)["space"]


def test_run_rejects_other_feature_spaces_and_accepts_features_from_its_pca(
    run, moe_run, records, shards, videos, weights, tmp_path
):
    vidjax.extract(videos / "test", tmp_path / "refitted", weights=weights)
    with pytest.raises(vidjax.InputError, match="PCAs differ"):
        vidjax.evaluate(run, tmp_path / "refitted")
    for call in (
        lambda: vidjax.predict(run, shards),
        lambda: vidjax.evaluate(moe_run, records),
        lambda: vidjax.train("yt8m_moe", records, tmp_path / "run", init=moe_run),
    ):
        with pytest.raises(vidjax.InputError, match="released features"):
            call()
    two_class_videos = shutil.copytree(
        videos / "test", tmp_path / "two", ignore=shutil.ignore_patterns("=red")
    )
    vidjax.extract(two_class_videos, tmp_path / "shared", pca=run)
    results = vidjax.evaluate(run, tmp_path / "shared")
    assert (results["hit_at_1"], results["eval_videos"]) == (1, 4)


def test_extract_raises_when_weights_pca_or_destination_is_invalid(
    records, videos, weights, tmp_path
):
    save_file(
        to_torch(SmallInception().init(jax.random.key(1), IMAGE)), tmp_path / "other.safetensors"
    )
    save_file({"x": np.zeros(1)}, tmp_path / "unrelated.safetensors")
    for options, message in [
        ({"weights": tmp_path / "other.safetensors", "pca": records}, "contains other weights"),
        ({"weights": tmp_path / "unrelated.safetensors"}, "no array 'conv.bias'"),
        ({"weights": tmp_path / "absent.safetensors"}, "does not exist"),
        ({"weights": weights, "pca": videos}, "contains no PCA"),
        ({"weights": weights, "out": tmp_path}, "is not an output of `extract`"),
        (
            {"weights": weights, "out": records, "videos": videos / "test"},
            "contains features extracted from",
        ),
    ]:
        with pytest.raises(vidjax.InputError, match=message):
            vidjax.extract(**{"videos": videos, "out": tmp_path / "out"} | options)


def test_extracted_directories_are_not_mixed_when_class_indices_differ(
    run, records, videos, tmp_path
):
    two_class_videos = shutil.copytree(
        videos / "test", tmp_path / "two", ignore=shutil.ignore_patterns("=red")
    )
    vidjax.extract(two_class_videos, two_class_videos / "out", pca=run)
    with pytest.raises(vidjax.InputError, match=r"class indices of .* differ from the run's"):
        vidjax.write_submission(run, two_class_videos / "out", tmp_path / "predictions.csv")
    with pytest.raises(vidjax.InputError, match="have different class indices"):
        open_shard_dataset(records, eval=str(two_class_videos / "out" / "video" / "*"))
    shutil.copy(videos / "test" / "=red" / "6.mp4", two_class_videos / "new.mp4")
    assert len(vidjax.predict(run, two_class_videos)) == 5


def test_extract_completes_on_retry_when_disk_fills_at_any_file(
    records, videos, weights, tmp_path, monkeypatch
):
    replace_file = atomic.replace_file
    for failing_index in range(9):
        write_counter = itertools.count()
        output_directory = tmp_path / str(failing_index)

        def replace_or_fail(path, *args, write_counter=write_counter, failing_index=failing_index):
            if next(write_counter) == failing_index:
                raise OSError(errno.ENOSPC, "No space")
            return replace_file(path, *args)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(atomic, "replace_file", replace_or_fail)
            vidjax.extract(videos, output_directory, weights=weights)
        if list(output_directory.glob("video/*")):
            with pytest.raises(vidjax.InputError, match="did not finish"):
                open_shard_dataset(output_directory)
        vidjax.extract(videos, output_directory, weights=weights)
        assert read_file_contents(output_directory) == read_file_contents(records)


def test_extract_raises_when_user_file_has_shard_name(videos, weights, tmp_path):
    source = shutil.copytree(videos / "train", tmp_path / "videos" / "train").parent
    vidjax.extract(source, tmp_path / "out", weights=weights)
    (user_file := tmp_path / "out" / "frame" / "test0000.tfrecord").write_text("user data")
    shutil.copytree(videos / "test", source / "test")
    with pytest.raises(vidjax.InputError, match=r"test0000.tfrecord exists"):
        vidjax.extract(source, tmp_path / "out", weights=weights)
    assert user_file.read_text() == "user data"


def test_extract_reports_a_truncated_video_when_decoded_and_when_cached(records, tmp_path, caplog):
    path = encode_video(tmp_path / "videos" / "cut.mkv", make_drifting_frames(77, 60), 10)
    os.truncate(path, path.stat().st_size * 2 // 3)
    for name in "decoded", "cached":
        caplog.clear()
        counts = vidjax.extract(path.parent, tmp_path / name, pca=records)
        assert (counts["videos"], counts["damaged"], counts["skipped"]) == (1, 1, 0)
        assert "cut.mkv" in caplog.text
        assert "damaged, kept" in (tmp_path / name / "skipped.csv").read_text()


@pytest.mark.parametrize("columns", [slice(0, 32), slice(-32, None)])
def test_extract_features_cover_the_sides_of_a_wide_frame(weights, columns):
    frames = np.full((2, 1, 64, 256, 3), 128, np.uint8)
    frames[1, :, :, columns] = 255
    inputs, _ = find_inputs(frames, 299, fps=1)
    results = feature_extractor.FeatureExtractor(weights).extract_features(inputs)
    plain, marked = (features for _, features in results)
    assert np.abs(marked - plain).max() > 0.05


def test_find_manifest_sends_no_request_above_bucket(bucket):
    assert find_manifest("gs://mock/train0.tfrecord") is None
    assert not bucket.requests["unknown"]


def test_extract_to_bucket_matches_local_output_and_provides_pca(
    records, videos, weights, bucket, tmp_path
):
    for _ in range(2):
        vidjax.extract(videos, "gs://mock/records", weights=weights)
    remote_files = bucket.get_contents("records")
    local_files = read_file_contents(records)
    assert remote_files.keys() == local_files.keys()
    for name, content in local_files.items():
        if name.endswith(".npz"):  # A zip file's layout depends on whether its stream can seek.
            remote_arrays = dict(np.load(io.BytesIO(remote_files[name])))
            np.testing.assert_equal(remote_arrays, dict(np.load(records / name)))
        else:
            assert remote_files[name] == content, name
    vidjax.extract(videos, tmp_path / "again", pca="gs://mock/records")
    assert read_file_contents(tmp_path / "again" / "frame") == read_file_contents(records / "frame")


def test_extract_holds_out_the_same_recordings_as_training_on_video(weights, tmp_path):
    videos = write_recordings(tmp_path / "videos", range(8))
    vidjax.extract(videos, tmp_path / "out", weights=weights, holdout_fraction=0.5)
    dataset = open_shard_dataset(tmp_path / "out")
    expected_ids = get_ids(vidjax.open_dataset(videos, 16, holdout_fraction=0.5).eval)
    assert (set(dataset.eval.get_ids()), len(expected_ids)) == (expected_ids, 12)
    for fold in make_folds(dataset, 2):
        assert not get_scenes(fold.train.get_ids()) & get_scenes(fold.eval.get_ids())
    config = make_quick_config("yt8m_logistic", data__holdout_fraction=0.25)
    smaller_holdout_ids = open_config_dataset(config, tmp_path / "out").eval.get_ids()
    assert (len(smaller_holdout_ids), len(get_scenes(smaller_holdout_ids))) == (6, 2)
