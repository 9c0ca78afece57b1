"""Tests that batches gathered from device memory equal streamed batches, byte for byte."""

import logging
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import vidjax
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.loader import BatchSampler, Workers
from tests.helpers.launcher import run_on_hosts
from tests.helpers.recipes import make_tiny_config
from tests.helpers.videos import write_records
from tests.helpers.youtube8m import (
    make_random_codes,
    make_record,
    open_shard_dataset,
    write_video_level_shard,
)
from vidjax.distributed import devices
from vidjax.input_pipeline import batch_source, device_cache
from vidjax.input_pipeline.batch_source import open_cached_batches
from vidjax.input_pipeline.planning import BatchStream
from vidjax.models import FeatureSpec
from vidjax.runtime import backend
from vidjax.youtube8m.batches import make_feature_sampler

STEPS = range(3, 40)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Makes chunk boundaries fall inside frames and records."""
    monkeypatch.setattr(device_cache, "_CHUNK_BYTES_PER_HOST", 100_003)


def make_stream(source, sample, batch_size=4):
    return BatchStream(
        source, sample, batch_size, 7, devices.get_local_rows(batch_size), Workers(1)
    )


def make_video_stream(videos, recipe="transrank:small"):
    config = make_tiny_config(recipe)
    data = vidjax.open_dataset(videos, config.input.short_side)
    method = config.method(config, data.info)
    method = method.with_assets(method.setup(data.train)) if method.setup else method
    return make_stream(data.train, method.sample)


def open_stream(stream, mode="device", steps=STEPS, free_bytes=1e9):
    (example,) = stream.load_batches(range(1))
    return open_cached_batches(stream, steps, mode, example, free_bytes)


def copy_local_rows(array):
    shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
    return np.concatenate([shard.data for shard in shards])


def assert_batches_equal_stream(getters, stream, steps=STEPS):
    for get_batch, expected in zip(getters, stream.load_batches(steps), strict=True):
        actual = jax.tree.map(copy_local_rows, get_batch())
        jax.tree.map(
            lambda *arrays: np.testing.assert_array_equal(*arrays, strict=True), actual, expected
        )


def write_frame_records(directory):
    records = [
        make_record(
            f"v{index}",
            list(range(index % 4)),
            make_random_codes(length, 8, index),
            make_random_codes(length, 2, index) if index % 3 else None,
            ratings=[(start, start % 3, start % 2) for start in range(0, length + 5, 5)],
        )
        for index, length in enumerate([9, 1, 0, 30, 4, 17, 6, 11, 2])
    ]
    write_records(directory / "train0.tfrecord", records[:-1])
    write_records(directory / "validate0.tfrecord", records[-1:])
    return directory


def make_feature_stream(source, sampling, audio_dim=2):
    features = FeatureSpec(
        space="a",
        rgb=8,
        audio=audio_dim,
        sampling=sampling,
        frames=6,
        release=0,
        categories=(),
        pre_pca_dim=0,
    )
    return make_stream(source, make_feature_sampler(features))


@pytest.mark.parametrize("recipe", ["transrank:small", "dsm:small", "finetune:small"])
def test_cached_clips_equal_streamed_clips_for_mixed_sizes(recipe, mixed_format_videos):
    stream = make_video_stream(mixed_format_videos, recipe)
    assert_batches_equal_stream(open_stream(stream), stream)


def test_cached_batches_decode_no_frames(mixed_format_videos):
    getters = open_stream(make_video_stream(mixed_format_videos))
    with mock.patch.object(VideoSource, "read_encoded_frames") as read_frames:
        assert len([get_batch() for get_batch in getters]) == len(STEPS)
    read_frames.assert_not_called()


@pytest.mark.parametrize("crop_count", [1, 3])
def test_cached_central_crops_equal_streamed_crops(crop_count, mixed_format_videos):
    def sample(source, index, rng):
        frame_indices = rng.integers(source[index].frame_count, size=(2, 3))
        return [source.clips(index, frame_indices, crop_count=crop_count), np.int32(index)]

    stream = make_stream(make_video_stream(mixed_format_videos).source, sample)
    assert_batches_equal_stream(open_stream(stream), stream)


def test_batch_is_streamed_when_sampler_occasionally_uses_pixels(mixed_format_videos):
    inverted_indices = []

    def sample(source, index, rng):
        clips = source.clips(index, np.zeros((1, 2), int), rng)
        if index in inverted_indices:
            clips["frames"] = 255 - clips["frames"]
        return clips

    stream = make_stream(make_video_stream(mixed_format_videos).source, sample)
    getters = open_stream(stream)
    inverted_indices.append(3)
    assert_batches_equal_stream(getters, stream)


@pytest.mark.parametrize("sampling", ["mean", "sample", "random", "run", "all"])
@pytest.mark.parametrize("segments", [False, True])
def test_cached_frame_records_equal_streamed_records(sampling, segments, tmp_path):
    source = open_shard_dataset(write_frame_records(tmp_path), frames=True, segments=segments).train
    stream = make_feature_stream(source, sampling, audio_dim=0 if segments else 2)
    assert_batches_equal_stream(open_stream(stream), stream)


def test_cached_video_records_equal_streamed_records(tmp_path):
    write_video_level_shard(tmp_path / "train0.tfrecord", 23)
    stream = make_feature_stream(open_shard_dataset(tmp_path).train, "mean")
    assert_batches_equal_stream(open_stream(stream), stream)


def load_pixels(source, index, rng):
    return np.asarray(source.clips(index, np.zeros((1, 2), int), rng)["frames"])


@pytest.mark.parametrize(
    ("sample", "options", "reason"),
    [
        (None, {"free_bytes": 1e6}, "do not fit in the 800.0 kB"),
        (load_pixels, {}, "uses the frames on the host"),
        (lambda source, index, rng: np.int32(index), {}, "does not return the source's frames"),
        (BatchSampler(lambda source, indices, draw: np.int32(indices)), {}, "own source or batch"),
    ],
)
def test_auto_streams_and_device_raises_when_data_is_uncacheable(
    sample, options, reason, mixed_format_videos, caplog
):
    stream = make_video_stream(mixed_format_videos)
    stream = make_stream(stream.source, sample or stream.sample)
    with caplog.at_level(logging.INFO, "vidjax"), backend.use_backend(backend.GPU):
        assert open_stream(stream, "auto", **options) is None
    assert reason in caplog.text
    with pytest.raises(vidjax.InputError, match=reason):
        open_stream(stream, "device", **options)


@pytest.mark.parametrize(
    ("defaults", "step_count", "message"),
    [
        (backend.GPU, 100, "Keeping the training set in device memory"),
        (backend.GPU, 2, "the remaining 2 steps read less"),
        (backend.CPU, 100, "a CPU's device memory"),
    ],
)
def test_auto_mode_logs_whether_it_caches(
    defaults, step_count, message, mixed_format_videos, caplog
):
    stream = make_video_stream(mixed_format_videos)
    with caplog.at_level(logging.INFO, "vidjax"), backend.use_backend(defaults):
        open_stream(stream, "auto", range(step_count))
    assert message in caplog.text


def check_sharded_cache(videos, records):
    """Runs on two hosts of two devices."""
    device_cache._CHUNK_BYTES_PER_HOST = 100_003
    streams = [
        make_video_stream(videos),
        make_feature_stream(open_shard_dataset(Path(records), frames=True).train, "sample"),
    ]
    for stream, stripe_count in zip(streams * 2, [4, 2, 2, 4], strict=True):
        with (
            mock.patch.object(batch_source, "choose_stripe_count", return_value=stripe_count),
            mock.patch.object(
                device_cache, "_read_chunk", wraps=device_cache._read_chunk
            ) as read_chunk,
        ):
            steps = range(3, 9)
            cache, planner = batch_source._fill_cache(stream, steps, "device", np.zeros(1), 1e9)
        row_count = sum(table.row_count for table in planner.tables.values())
        read_row_count = sum(
            call.args[1].stop - call.args[1].start for call in read_chunk.mock_calls
        )
        assert read_row_count < 0.55 * row_count
        local_row_count = sum(
            array.addressable_shards[0].data.shape[1] for array in cache.arrays.values()
        )
        assert local_row_count < 1.1 * row_count / stripe_count
        getters = batch_source._gather_batches(stream, steps, cache, planner)
        assert_batches_equal_stream(getters, stream, steps)


def test_cache_is_sharded_and_each_host_reads_its_own_rows(mixed_format_videos, tmp_path):
    (tmp_path / "records").mkdir()
    records = write_frame_records(tmp_path / "records")
    for host in run_on_hosts(
        tmp_path, check_sharded_cache, mixed_format_videos, records, use_shared_cache=True
    ):
        assert host.status == 0, host.stderr


@pytest.mark.parametrize(("free_bytes", "expected"), [(4e6, 1), (1.5e6, 2), (0.6e6, 6)])
def test_stripe_count_is_the_smallest_divisor_that_fits(free_bytes, expected):
    table = device_cache.Table(3000, 1000, np.dtype("uint8"), None)
    planner = batch_source.Planner({"frames": table}, 1, None, {}, 1.0)
    assert batch_source.choose_stripe_count(planner, 0, free_bytes, 6) == expected
