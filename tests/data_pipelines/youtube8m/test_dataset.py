"""Tests opening feature shards and loading batches from them."""

import contextlib
import functools
import os
import pickle
import resource
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines.common import open_files
from data_pipelines.common.errors import InputError
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.loader import BatchSampler, Workers, training_batches
from data_pipelines.records import protos, tfrecord
from data_pipelines.records.detection import is_feature_record
from data_pipelines.youtube8m import shard_index as youtube8m_shard_index
from data_pipelines.youtube8m.frame_sampling import load_feature_batch
from data_pipelines.youtube8m.quantization import ZERO_CODE, dequantize, quantize
from data_pipelines.youtube8m.schema import encode_record
from data_pipelines.youtube8m.vocabulary import read_vocabulary
from tests.helpers.youtube8m import (
    make_random_codes,
    make_record,
    open_shard_dataset,
    write,
    write_video_level_shard,
)


def load_batch(source, sampling="mean", frames=300, draw=None, audio=True):
    """Loads all examples of `source` as one batch."""
    indices = np.arange(len(source))
    return load_feature_batch(source, indices, draw, sampling=sampling, frames=frames, audio=audio)


def test_quantize_inverts_dequantize_over_official_range():
    all_codes = np.arange(256, dtype=np.uint8)
    assert dequantize(all_codes)[[0, -1]].tolist() == pytest.approx([-1.9921875, 2.0078125])
    assert (quantize(dequantize(all_codes)) == all_codes).all()
    assert abs(dequantize(ZERO_CODE)) < 1e-3


@pytest.mark.parametrize(("year", "class_count"), [(2016, 4800), (2017, 4716), (2018, 3862)])
def test_open_feature_dataset_reads_each_release_with_its_class_count(tmp_path, year, class_count):
    for name in "trainab", "validateEZ":
        write_video_level_shard(tmp_path / f"{name}.tfrecord", 3, year, has_audio=year > 2016)
    write_video_level_shard(
        tmp_path / "testa0.tfrecord", 2, year, has_labels=False, has_audio=year > 2016
    )
    dataset = open_shard_dataset(tmp_path)
    assert (len(dataset.classes), len(dataset.train), dataset.eval_split) == (class_count, 3, "val")
    assert dataset.eval.get_ids() == [f"validateEZ-{index}" for index in range(3)]
    batch = load_batch(dataset.eval)
    assert batch["frames"][2, 0].tolist() == [2, 2, 2, 2] + ([-2, -2] if year > 2016 else [])
    assert batch["labels"].tolist() == [[0], [1], [2]]


@pytest.fixture
def frame_level_fixture(tmp_path):
    """A function that opens three videos, and the first video's codes of shape [400, 208].

    The videos have 400 frames, 3 frames without audio, and no frames.
    """
    rgb, audio = make_random_codes(400, 200), make_random_codes(400, 8, seed=1)
    ratings = [(5, 7, 1.0), (0, 7, 0.0), (5, 9, 0.0), (398, 3, 1.0)]
    videos = [
        make_record("long", [9, 3, 3], rgb, audio, ratings=ratings),
        make_record("no_audio", [1], rgb[:3]),
        make_record("empty", [2], rgb[:0], audio[:0]),
    ]
    write(tmp_path / "validate0.tfrecord", videos)
    open_fixture_dataset = functools.partial(open_shard_dataset, tmp_path, frames=True, eval="val*")
    return open_fixture_dataset, np.hstack([rgb, audio])


def test_load_feature_batch_truncates_pads_and_averages_frames(frame_level_fixture):
    open_fixture_dataset, codes = frame_level_fixture
    source = open_fixture_dataset().eval
    batch = load_batch(source, "all")
    assert batch["mask"].sum(1).tolist() == [300, 3, 0]
    assert (batch["frames"][0] == codes[:300]).all()
    assert (batch["frames"][1, :3, :200] == codes[:3, :200]).all()
    assert (batch["frames"][1, :, 200:] == ZERO_CODE).all()
    assert batch["labels"].tolist() == [[3, 9], [1, -1], [2, -1]]
    mean = load_batch(source, audio=False)["frames"][0, 0]
    np.testing.assert_allclose(mean, dequantize(codes[:, :200]).mean(0), atol=1e-5)


@pytest.mark.parametrize(("sampling", "frames"), [("all", 300), ("random", 20), ("run", 60)])
def test_load_feature_batch_subsamples_only_a_long_video(frame_level_fixture, sampling, frames):
    open_fixture_dataset, codes = frame_level_fixture
    options = {"sampling": sampling, "frames": frames, "audio": True, "should_subsample": True}
    batch = load_feature_batch(open_fixture_dataset().eval, np.arange(3), None, **options)
    assert batch["mask"].sum(1).tolist() == [300, 3, 0]
    assert (batch["frames"][0] == np.delete(codes, np.s_[3::4], axis=0)).all()
    assert (batch["frames"][1, :3, :200] == codes[:3, :200]).all()


def test_load_feature_batch_samples_randomly_in_training_and_evenly_in_evaluation(
    frame_level_fixture,
):
    open_fixture_dataset, codes = frame_level_fixture
    source = open_fixture_dataset().eval

    def draw(count):
        return np.tile(np.linspace(0.5, 0.999, count), (3, 1))

    assert (load_batch(source, "sample", 4)["frames"][0] == codes[[50, 150, 250, 350]]).all()
    assert (load_batch(source, "sample", 2, draw)["frames"][0] == codes[[200, 399]]).all()
    assert (load_batch(source, "run", 60, draw)["frames"][0] == codes[170:230]).all()
    assert load_batch(source, "run", 60)["mask"].sum(1).tolist() == [300, 3, 0]


def test_to_rated_segments_merges_ratings_when_starts_are_equal(frame_level_fixture):
    open_fixture_dataset, codes = frame_level_fixture
    batch = load_batch(open_fixture_dataset(segments=True).eval, "all")
    assert batch["labels"].tolist() == [[-1], [7], [3]]
    assert batch["rejected"].tolist() == [[7], [9], [-1]]
    assert batch["mask"].sum(1).tolist() == [5, 5, 2]
    assert (batch["frames"][1] == codes[5:10]).all()


def test_to_windows_tiles_video_and_keeps_short_last_window(frame_level_fixture):
    open_fixture_dataset, _ = frame_level_fixture
    windows = open_fixture_dataset().eval.to_windows(150, 150)
    assert windows.starts.tolist() == [0, 150, 300, 0, 0]
    assert windows.lengths.tolist() == [150, 150, 100, 3, 0]


def test_training_batches_shuffle_globally_regardless_of_hosts_workers_and_restarts(tmp_path):
    for shard_index in range(4):
        write_video_level_shard(tmp_path / f"train{shard_index}.tfrecord", 25)
    write_video_level_shard(tmp_path / "validate.tfrecord", 2)
    source = open_shard_dataset(tmp_path).train
    sampler = BatchSampler(lambda _, indices, draw: np.column_stack([indices, draw(1)]))
    all_batches = np.array([*training_batches(source, sampler, 40, range(5))])
    first_epoch, second_epoch = all_batches[..., 0].reshape(2, 100)
    assert (
        sorted(first_epoch)
        == sorted(second_epoch)
        == list(range(100))
        != first_epoch.tolist()
        != second_epoch.tolist()
    )
    assert len(set(first_epoch[:10] // 25)) > 2
    resumed_batches = training_batches(
        source, sampler, 40, range(2, 5), rows=slice(20, 40), workers=Workers(3)
    )
    assert (np.array([*resumed_batches]) == all_batches[2:, 20:]).all()


def test_open_feature_dataset_selects_videos_by_glob_and_subset(tmp_path):
    for shard_index in range(4):
        write_video_level_shard(tmp_path / "deep" / f"train{shard_index}.tfrecord", shard_index + 1)
    write_video_level_shard(tmp_path / "deep" / "validate0.tfrecord", 9)

    def get_split_sizes(*path_segments, **options):
        dataset = open_shard_dataset(tmp_path.joinpath(*path_segments), **options)
        return len(dataset.train), len(dataset.eval)

    assert get_split_sizes() == (10, 9)
    assert get_split_sizes(train="train[01]*") == (3, 9)
    assert get_split_sizes(eval="train3*") == (6, 4)
    assert get_split_sizes(train="train0*,val*", eval="train1*") == (10, 2)
    assert get_split_sizes("deep", "*[03].tfrecord") == (5, 9)
    (tmp_path / "ids.txt").write_text("train3-1\nvalidate0-2\nvalidate0-3\n")
    assert get_split_sizes(subset=tmp_path / "ids.txt") == (1, 2)
    assert get_split_sizes(eval="train3*, ") == (6, 4)
    with pytest.raises(InputError, match="matches 'trian"):
        get_split_sizes(train="trian*")
    write_video_level_shard(tmp_path / "test0.tfrecord", 2, has_labels=False)
    for option in "train", "eval":
        with pytest.raises(InputError, match="selects no labeled video"):
            get_split_sizes(**{option: "test*"})


def test_digests_match_across_levels_and_duplicates_are_held_out_once(shards, tmp_path):
    assert (
        open_shard_dataset(shards).eval.digests
        == open_shard_dataset(shards, frames=True).eval.digests
    ).all()
    for name in "a/validate0", "b/validate0", "validate1":
        write_video_level_shard(tmp_path / f"{name}.tfrecord", 3)
    dataset = open_shard_dataset(tmp_path, eval="validate0*")
    assert (dataset.train.get_ids()[0], len(dataset.train), len(dataset.eval)) == (
        "validate1-0",
        3,
        3,
    )


def test_open_feature_dataset_holds_out_tenth_without_leaks_when_one_split_exists(tmp_path):
    shard = write_video_level_shard(tmp_path / "validate0.tfrecord", 300)
    dataset = open_shard_dataset(tmp_path)
    assert (dataset.eval_split, len(dataset.train) + len(dataset.eval)) == ("tenth", 300)
    assert 15 < len(dataset.eval) < 50
    assert dataset.hold_out_all().eval.get_ids() == [f"validate0-{index}" for index in range(300)]
    (tmp_path / "train0.tfrecord").write_bytes(shard.read_bytes())
    write_video_level_shard(tmp_path / "train1.tfrecord", 7)
    assert len(open_shard_dataset(tmp_path).train) == 7


def test_open_feature_dataset_indexes_once_when_shards_exceed_descriptor_limit(
    tmp_path, monkeypatch
):
    for shard_index in range(400):
        write_video_level_shard(tmp_path / f"train{shard_index}.tfrecord", 2)
    original_filenames = sorted(os.listdir(tmp_path))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 50, limits[1]))
    try:
        first_batch = load_batch(open_shard_dataset(tmp_path).train)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    monkeypatch.setattr(youtube8m_shard_index, "build_shard_index", None)
    assert (load_batch(open_shard_dataset(tmp_path).train)["frames"] == first_batch["frames"]).all()
    assert sorted(os.listdir(tmp_path)) == original_filenames


@pytest.mark.parametrize("cause", ["truncated", "corrupt"])
def test_corruption_error_names_shard_and_offset_before_and_after_indexing(tmp_path, cause):
    shard = write_video_level_shard(tmp_path / "validate0.tfrecord", 4)
    source = open_shard_dataset(tmp_path, eval="*").eval
    offset = [position for position, _ in tfrecord.scan_records(shard)][-1]
    content = shard.read_bytes()
    shard.write_bytes(content[:-9] if cause == "truncated" else content[:-9] + b"\xee" * 9)
    for read_shard in (lambda: load_batch(source)), (lambda: open_shard_dataset(tmp_path)):
        with pytest.raises(InputError, match=f"validate0.tfrecord is {cause} at byte {offset}"):
            read_shard()


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (make_record("x", [1], np.ones(4), np.ones(2), year=2017), "2017.*2018|2018.*2017"),
        (make_record("x", [1], np.ones(4)), "input.audio=False"),
        (make_record("x", [3862], np.ones(4), np.ones(2)), "byte 0 has the label 3862"),
        (make_record("x", [-1], np.ones(4), np.ones(2)), "out of range"),
        (make_record("x", [1], np.full(4, np.nan), np.ones(2)), "not all finite"),
        (make_record("", [1], np.ones(4), np.ones(2)), "no 'id'"),
    ],
    ids=["year", "audio", "too_large", "negative", "nan", "id"],
)
def test_open_feature_dataset_raises_when_record_is_invalid_or_incompatible(
    tmp_path, record, message
):
    write_video_level_shard(tmp_path / "train0.tfrecord", 3)
    write(tmp_path / "validate0.tfrecord", [record])
    with pytest.raises(InputError, match=message):
        open_shard_dataset(tmp_path)


def test_open_feature_dataset_selects_required_level_or_raises(shards, moving_videos):
    assert [
        open_shard_dataset(shards, requires_frames).train.records.schema.has_frames
        for requires_frames in (False, True)
    ] == [0, 1]
    frame_level_batch, video_level_batch = (
        load_batch(open_shard_dataset(shards / level).eval) for level in ("frame", "video")
    )
    np.testing.assert_allclose(frame_level_batch["frames"], video_level_batch["frames"], atol=1e-5)
    with pytest.raises(InputError, match="needs frame-level"):
        open_shard_dataset(shards / "video", frames=True)
    with pytest.raises(InputError, match="vidjax extract"):
        open_shard_dataset(moving_videos)
    with pytest.raises(InputError, match="yt8m recipes"):
        open_dataset(shards, 32)


@given(st.booleans(), st.integers(0, 400), st.binary(max_size=4), st.integers(0, 4))
def test_mutated_record_loads_or_raises_input_error(
    tmp_path_factory, has_frames, offset, inserted_bytes, deleted_count
):
    valid_payload = encode_record(
        "a",
        [1],
        make_random_codes(9, 20),
        make_random_codes(9, 4),
        has_frames=has_frames,
        ratings=[(0, 1, 1)],
    )
    payload = (
        valid_payload[: offset % len(valid_payload)]
        + inserted_bytes
        + valid_payload[offset % len(valid_payload) + deleted_count :]
    )
    shard = write(tmp_path_factory.mktemp("fuzz") / "validate0.tfrecord", [payload])
    assert is_feature_record(valid_payload)
    with contextlib.suppress(InputError):
        assert np.isfinite(load_batch(open_shard_dataset(shard, eval="*").eval)["frames"]).all()


@pytest.mark.parametrize(
    "text",
    [
        "Index,Name,Vertical1\n2,Car,Autos\n0,Game,Games\n1,,Games\n",
        "\ufeffMy classes\r\n\r\nLABEL_ID;label name\r\n0;Game\r\n1;\r\n2;Car\r\n;\r\n",
        "NumTrainVideos,LabelName,FirstVertical\n9,Game,Games\n8,,Games\n7,Car,Autos\n",
    ],
)
def test_read_vocabulary_parses_each_release_format(tmp_path, text):
    (tmp_path / "v.csv").write_text(text)
    names, categories = read_vocabulary(str(tmp_path / "v.csv"))
    assert names == ("Game", "1", "Car")
    assert categories in ((), ("Games", "Games", "Autos"))


def test_vocabulary_extends_to_release_class_count_when_indices_have_gaps(tmp_path):
    write_video_level_shard(tmp_path / "train0.tfrecord", 9)
    (tmp_path / "vocabulary.csv").write_text("Index,Name\n3,Jaguar\n7,Jaguar\n")
    classes = open_shard_dataset(tmp_path).classes
    assert (len(classes), classes[2:4], classes[7]) == (3862, ("2", "Jaguar (3)"), "Jaguar (7)")


def test_load_feature_batch_matches_protobuf_on_real_shards(real_data_directory):
    dataset = open_shard_dataset(real_data_directory / "youtube8m" / "2018")
    assert (len(dataset.train), len(dataset.eval), len(set(dataset.classes))) == (7719, 1742, 3862)
    assert (dataset.classes[0], len(set(dataset.features.categories))) == ("Game", 25)
    source_2017 = open_shard_dataset(real_data_directory / "youtube8m" / "2017").hold_out_all().eval
    for source in dataset.eval, source_2017:
        batch = load_batch(source)
        first_shard = source.records.paths[source.records.shard_indices[source.record_indices[0]]]
        for row, (_, payload) in enumerate(tfrecord.scan_records(first_shard)):
            features = protos.parse_example(payload).features.feature
            values = [
                *features["mean_rgb"].float_list.value,
                *features["mean_audio"].float_list.value,
            ]
            assert batch["frames"][row, 0].tolist() == values
            assert set(batch["labels"][row]) - {-1} == set(features["labels"].int64_list.value)


@pytest.mark.parametrize("can_keep_files_open", [True, False])
def test_read_means_matches_records_when_order_is_shuffled_and_audio_is_partly_absent(
    tmp_path, monkeypatch, can_keep_files_open
):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(300, 6)).astype(np.float32)
    expected[5::7, 4:] = 0
    records = [
        make_record("v" * (1 + index % 9) + str(index), [1], row[:4], row[4:] if row[4] else None)
        for index, row in enumerate(expected)
    ]
    for shard_index in range(3):
        write(tmp_path / f"validate{shard_index}.tfrecord", records[100 * shard_index :][:100])
    monkeypatch.setattr(open_files, "_reserve_descriptors", lambda _: can_keep_files_open)
    source = open_shard_dataset(tmp_path, eval="*").eval
    indices = rng.integers(300, size=200)
    np.testing.assert_array_equal(source.read_means(indices, audio=True), expected[indices])
    unpickled_source = pickle.loads(pickle.dumps(source))
    del source
    np.testing.assert_array_equal(
        unpickled_source.read_means(indices, audio=False), expected[indices, :4]
    )
    assert unpickled_source.read_means(indices[:0], audio=True).shape == (0, 6)


def test_open_files_reads_when_hard_limit_is_below_file_count(tmp_path):
    for value in range(100):
        (tmp_path / str(value)).write_bytes(bytes([0, value]))
    program = """
import resource, numpy as np
from data_pipelines.common.open_files import OpenFiles
resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30))
ones = np.ones(100, int)
print(b"".join(OpenFiles([*map(str, range(100))]).read_ranges(np.arange(100), ones, ones)).hex())
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert bytes.fromhex(output.decode()) == bytes(range(100))
