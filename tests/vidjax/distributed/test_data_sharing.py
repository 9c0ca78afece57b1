"""Hosts divide the work of opening data, and a host that has lost its cache repeats none of it."""

import collections
import json
import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from etils import epath

import vidjax
from data_pipelines.common.cluster import Cluster, use_cluster
from data_pipelines.storage import filesystem, mirror
from data_pipelines.synthetic.youtube8m import write_shards
from data_pipelines.youtube8m import shard_index as youtube8m_shard_index
from tests.data_pipelines.records.test_external_datasets import convert_to_tfrecord, tfds_data_path  # noqa: F401
from tests.data_pipelines.youtube8m.test_dataset import load_batch
from tests.helpers.launcher import run_on_hosts
from tests.helpers.videos import make_dmvr_record, write_indexed_video, write_records
from tests.helpers.youtube8m import (
    make_quick_config,
    make_random_codes,
    make_record,
    open_shard_dataset,
    write,
    write_video_level_shard,
)
from vidjax import distributed
from vidjax.api.datasets import open_config_dataset
from vidjax.runs.compatibility import make_data_record

SHARD_COUNT = 8
RECORDS_PER_SHARD = 40
RECIPES = {
    "video_level": "yt8m_moe",
    "frame_level": "yt8m_dbof",
    "dmvr": "transrank",
    "tfds_tfrecord": "transrank",
    "tfds_array_record": "transrank",
    "raw": "transrank",
}


def write_datasets(root, tfds_directory):
    for shard_index in range(SHARD_COUNT):
        name = f"train{shard_index}.tfrecord"
        write_video_level_shard(root / "video_level" / name, RECORDS_PER_SHARD)
        ids = [f"{shard_index}-{i}" for i in range(RECORDS_PER_SHARD)]
        write(
            root / "frame_level" / name,
            [make_record(i, [1], make_random_codes(4, 8), make_random_codes(4, 2)) for i in ids],
        )
        write_records(
            root / "dmvr" / name, [make_dmvr_record(20 * shard_index + i) for i in range(12)]
        )
        write_indexed_video(root / "raw" / f"{shard_index}.mp4", 4, first_index=10 * shard_index)
    shutil.copytree(tfds_directory, root / "tfds_array_record" / "1.0.0")
    convert_to_tfrecord(shutil.copytree(tfds_directory, root / "tfds_tfrecord" / "1.0.0"))


def read_video_records(name, root, run_directory=None):
    data = open_config_dataset(vidjax.load_config(RECIPES[name]), f"{root}/{name}", run_directory)
    return make_data_record(data).videos


def open_all_and_count_bytes():
    """Opens each dataset twice with a new host cache, and writes its videos and the bytes read."""
    file_system, byte_counts = filesystem.fsspec_backend.fs("gs://mock"), collections.Counter()
    read = file_system.cat_file

    def read_and_count(path, *arguments):
        content = read(path, *arguments)
        byte_counts[path] += len(content)
        return content

    file_system.cat_file = read_and_count
    with distributed.monitor_failures():
        for attempt in "first", "restarted":
            os.environ["VIDJAX_CACHE"] = os.path.abspath(f"{attempt}-cache")
            videos = {
                name: read_video_records(name, "gs://mock/data", "gs://mock/run")
                for name in RECIPES
            }
            Path(f"{attempt}.json").write_text(json.dumps([videos, byte_counts]))
            byte_counts.clear()


@pytest.fixture(scope="module")
def two_hosts(gcs_server, tfds_data_path, tmp_path_factory):  # noqa: F811
    root = tmp_path_factory.mktemp("sharing")
    write_datasets(root / "data", tfds_data_path)
    gcs_server.objects.clear()
    gcs_server.upload(root / "data", "data")
    results = run_on_hosts(root, open_all_and_count_bytes, device_count=1)
    assert [result.status for result in results] == [0, 0], results
    return root


def read_report(root, host, attempt):
    return json.loads((root / f"host{host}" / f"{attempt}.json").read_text())


def list_fully_read_files(root, name, host, attempt):
    _, byte_counts = read_report(root, host, attempt)
    return {
        path
        for path in list_data_files(root, name)
        if byte_counts.get(f"gs://mock/{path.relative_to(root)}", 0) >= path.stat().st_size
    }


def list_data_files(root, name):
    paths = (root / "data" / name).rglob("*.*")
    return {path for path in paths if path.is_file() and path.suffix not in (".json", ".txt")}


@pytest.mark.parametrize("name", RECIPES)
def test_each_host_reads_half_of_the_files_when_no_index_exists(two_hosts, name):
    first, second = (list_fully_read_files(two_hosts, name, host, "first") for host in (0, 1))
    all_files = list_data_files(two_hosts, name)
    assert first | second == all_files
    assert len(first) == len(second) == len(all_files) / 2


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("host", [0, 1])
def test_restarted_host_reads_no_file_and_finds_same_videos(two_hosts, name, host):
    assert list_fully_read_files(two_hosts, name, host, "restarted") == set()
    expected = read_video_records(name, two_hosts / "data")
    for attempt in "first", "restarted":
        assert read_report(two_hosts, host, attempt)[0][name] == expected


@pytest.fixture
def clear_host_cache(monkeypatch, tmp_path_factory):
    return lambda: monkeypatch.setenv("VIDJAX_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def indexed_names(monkeypatch):
    names, build_shard_index = [], youtube8m_shard_index.build_shard_index
    monkeypatch.setattr(
        youtube8m_shard_index,
        "build_shard_index",
        lambda path: names.append(Path(path).name) or build_shard_index(path),
    )
    return names


def test_index_is_rebuilt_only_when_shard_changed_or_index_is_corrupt(
    tmp_path, clear_host_cache, indexed_names
):
    for name in "train0", "validate0":
        write_video_level_shard(tmp_path / "data" / f"{name}.tfrecord", 3)
    open_shard_dataset(tmp_path / "data")
    indexed_names.clear()
    with use_cluster(Cluster(run_cache=epath.Path(tmp_path / "shared"))):
        open_shard_dataset(tmp_path / "data")  # This shares the indexes that the host's cache has.
        clear_host_cache()
        write_video_level_shard(tmp_path / "data" / "train0.tfrecord", 5)
        assert len(open_shard_dataset(tmp_path / "data").train) == 5
        assert indexed_names == ["train0.tfrecord"]
        for corrupt in (lambda x: x[:-1]), (lambda x: bytes(4)), (lambda x: x[:-1] + b"\x7f"):
            for path in (tmp_path / "shared" / "indexes").iterdir():
                path.write_bytes(corrupt(path.read_bytes()))
            clear_host_cache()
            indexed_names.clear()
            assert len(open_shard_dataset(tmp_path / "data").train) == 5
            assert sorted(indexed_names) == ["train0.tfrecord", "validate0.tfrecord"]


def test_data_opens_with_warning_when_run_cache_is_not_writable(tmp_path, caplog):
    write_video_level_shard(tmp_path / "data" / "train0.tfrecord", 30)
    (tmp_path / "file").touch()
    with use_cluster(Cluster(run_cache=epath.Path(tmp_path / "file"))):
        assert len(open_shard_dataset(tmp_path / "data").hold_out_all().eval) == 30
    assert "Cannot store shard indexes" in caplog.text


def test_records_are_read_from_bucket_until_background_copies_finish(
    bucket, tmp_path, clear_host_cache, monkeypatch
):
    for name in "train0", "train1", "validate0":
        write_video_level_shard(tmp_path / f"{name}.tfrecord", 5)
    root, expected = (
        bucket.upload(tmp_path, "mirrored"),
        load_batch(open_shard_dataset(tmp_path).train),
    )
    copy_allowed = threading.Event()
    completed_copies = threading.Semaphore(0)
    ensure_mirrored = mirror.ensure_mirrored

    def copy_when_allowed(path):
        copy_allowed.wait()
        ensure_mirrored(path)
        completed_copies.release()

    with use_cluster(Cluster(run_cache=epath.Path("gs://mock/run/.cache"))):
        open_shard_dataset(root)
        clear_host_cache()
        source = open_shard_dataset(root).train
    monkeypatch.setattr(mirror, "ensure_mirrored", copy_when_allowed)
    source_in_worker = pickle.loads(pickle.dumps(source))
    bucket.requests.clear()
    np.testing.assert_equal(load_batch(source), expected)
    assert bucket.requests == {"read": 10}
    copy_allowed.set()
    assert all(completed_copies.acquire(timeout=120) for _ in range(3))
    bucket.requests.clear()
    np.testing.assert_equal(
        [load_batch(source), load_batch(source_in_worker)], [expected, expected]
    )
    assert not bucket.requests


def test_train_and_evaluate_reuse_indexes_in_run_directory(
    bucket, tmp_path, clear_host_cache, indexed_names
):
    write_shards(
        epath.Path(tmp_path), (30, 8), class_count=4, feature_dims=(8, 4), frame_count_range=(3, 9)
    )
    config = make_quick_config("yt8m_logistic", steps=2)
    run = vidjax.train(config, tmp_path, "gs://mock/run")
    assert indexed_names
    indexed_names.clear()
    clear_host_cache()
    assert vidjax.train(config, tmp_path, "gs://mock/run").results == run.results
    clear_host_cache()
    assert vidjax.evaluate(run)["gap"] == pytest.approx(run.results["gap"])
    assert indexed_names == []
