"""Tests that videos are decoded once, and that a prepared directory tracks its source."""

import json
import logging
import os
import re
import shutil

import numpy as np
import pytest

import vidjax
from data_pipelines.common.errors import InputError
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.preparation import pipeline, shard_writer, source_verification
from tests.helpers.videos import read_frame_index, set_fixed_size_and_mtime, write_indexed_video

VIDEO_IDS = ["test/cat/c.mp4", "train/cat/a.mp4", "train/dog/b.mp4"]


@pytest.fixture
def videos(tmp_path):
    for index, name in enumerate(VIDEO_IDS):
        write_indexed_video(tmp_path / "videos" / name, 5, first_index=10 * index)
    return tmp_path / "videos"


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def decoded_ids(monkeypatch):
    """The ids of the videos that have been decoded."""
    ids = []
    open_reader = shard_writer.open_reader

    def record_and_open(entry, thread_count):
        ids.append(entry.id)
        return open_reader(entry, thread_count)

    monkeypatch.setattr(shard_writer, "open_reader", record_and_open)
    return ids


def read_first_frame_indices(path, short_side=48):
    data = open_dataset(path, short_side)
    return {
        video.id: read_frame_index(
            source.clips(index, np.array([[0]]), np.random.default_rng(0))["frames"][0, 0]
        )
        for source in (data.train, data.eval)
        for index, video in enumerate(source.videos)
    }


def read_shard_bytes(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.tfrecord")}


def test_prepare_writes_csv_summaries_with_displayed_sizes(videos, output_directory):
    write_indexed_video(
        videos / "train/dog/up.mov", 4, fps=10, setup=lambda stream: stream.set_display_rotation(90)
    )
    (videos / "train/dog/=1+1.mp4").touch()
    (videos / "=1+1.mp4").touch()
    counts = vidjax.prepare(videos, output_directory, short_side=24)
    assert counts == {"videos": 4, "frames": 19, "classes": 2, "damaged": 0, "skipped": 2}
    assert (output_directory / "videos.csv").read_text().splitlines() == [
        "id,split,label,frames,width,height,fps",
        "test/cat/c.mp4,test,cat,5,64,48,25.0",
        "train/cat/a.mp4,train,cat,5,64,48,25.0",
        "train/dog/b.mp4,train,dog,5,64,48,25.0",
        "train/dog/up.mov,train,dog,4,48,64,10.0",
    ]
    assert (output_directory / "skipped.csv").read_text().splitlines() == [
        "id,reason",
        "'=1+1.mp4,the file is empty",
        "train/dog/=1+1.mp4,the file is empty",
    ]


def test_prepare_decodes_nothing_when_rerun(videos, output_directory, decoded_ids):
    counts = vidjax.prepare(videos, output_directory)
    before = read_shard_bytes(output_directory)
    assert vidjax.prepare(videos, output_directory) == counts
    assert (sorted(decoded_ids), read_shard_bytes(output_directory)) == (VIDEO_IDS, before)


@pytest.mark.parametrize("uses_cache", [False, True])
def test_prepare_detects_added_changed_and_removed_files(
    videos, output_directory, decoded_ids, uses_cache
):
    def update_and_read():
        if uses_cache:
            return read_first_frame_indices(videos)
        vidjax.prepare(videos, output_directory)
        return read_first_frame_indices(output_directory)

    update_and_read()
    decoded_ids.clear()
    write_indexed_video(videos / "train/ant/new.mp4", first_index=100)
    write_indexed_video(videos / "train/cat/a.mp4", first_index=200)
    (videos / "train/dog/b.mp4").unlink()
    assert update_and_read() == {
        "train/ant/new.mp4": 100,
        "train/cat/a.mp4": 200,
        "test/cat/c.mp4": 0,
    }
    assert sorted(decoded_ids) == ["train/ant/new.mp4", "train/cat/a.mp4"]
    assert len(read_shard_bytes(output_directory)) == (0 if uses_cache else 3)


@pytest.mark.parametrize("shard_count", [1, 64])
def test_cache_decodes_a_replacement_with_the_same_size_and_modification_time(
    videos, decoded_ids, monkeypatch, shard_count
):
    monkeypatch.setattr(pipeline, "_TARGET_SHARD_COUNT", shard_count)
    path = videos / "train/cat/a.mp4"
    set_fixed_size_and_mtime(path)
    expected = read_first_frame_indices(videos) | {"train/cat/a.mp4": 200}
    decoded_ids.clear()
    set_fixed_size_and_mtime(write_indexed_video(path, 5, first_index=200))
    assert read_first_frame_indices(videos) == read_first_frame_indices(videos) == expected
    assert decoded_ids == ["train/cat/a.mp4"]


def test_prepare_hashes_once_and_decodes_nothing_when_sources_are_restored_from_a_copy(
    videos, output_directory, decoded_ids, monkeypatch
):
    counts = vidjax.prepare(videos, output_directory)
    shutil.copytree(videos.rename(videos.with_name("backup")), videos)
    assert vidjax.prepare(videos, output_directory) == counts
    monkeypatch.setattr(source_verification, "compute_source_digest", None)
    assert vidjax.prepare(videos, output_directory) == counts
    assert sorted(decoded_ids) == VIDEO_IDS


def test_prepare_decodes_nothing_when_only_labels_change(videos, output_directory, decoded_ids):
    table = videos / "table.csv"
    for label in ("cat", "kitten"):
        table.write_text(f"path,label\n{VIDEO_IDS[0]},{label}\n")
        vidjax.prepare(table, output_directory)
        assert open_dataset(output_directory, 48).train[0].labels == (label,)
        assert open_dataset(table, 48).train[0].labels == (label,)
    assert decoded_ids == [VIDEO_IDS[0]] * 2  # Once for the output, and once for the cache.


def interrupt_preparation(videos, output_directory, monkeypatch):
    """Interrupts `prepare` during its third video."""
    iter_frame_chunks = shard_writer.iter_frame_chunks
    readers = []

    def iter_chunks_then_interrupt(reader, short_side, on_frame):
        readers.append(reader)
        yield from iter_frame_chunks(reader, short_side, on_frame=on_frame)
        if len(readers) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shard_writer, "iter_frame_chunks", iter_chunks_then_interrupt)
        vidjax.prepare(videos, output_directory, workers=1)


def test_prepare_resumes_when_interrupted(videos, output_directory, decoded_ids, monkeypatch):
    interrupt_preparation(videos, output_directory, monkeypatch)
    with pytest.raises(InputError, match="did not finish"):
        open_dataset(output_directory, 48)
    decoded_ids.clear()
    vidjax.prepare(videos, output_directory)
    assert len(decoded_ids) == 1
    vidjax.prepare(videos, output_directory.with_name("uninterrupted"))
    assert read_shard_bytes(output_directory) == read_shard_bytes(
        output_directory.with_name("uninterrupted")
    )


def test_prepare_raises_and_leaves_directory_reusable_when_no_video_is_readable(
    videos, output_directory, monkeypatch
):
    (videos.parent / "bad.mp4").touch()
    with pytest.raises(InputError, match=r"No video in .* can be read.\n.*the file is empty"):
        vidjax.prepare(videos.parent / "bad.mp4", output_directory)
    interrupt_preparation(videos, output_directory, monkeypatch)
    assert vidjax.prepare(videos, output_directory)["videos"] == 3


def test_truncated_shard_is_rejected_and_rewritten(videos, output_directory):
    vidjax.prepare(videos, output_directory)
    before = read_shard_bytes(output_directory)
    (output_directory / min(before)).write_bytes(before[min(before)][:100])
    with pytest.raises(InputError, match="Run `vidjax prepare` again"):
        open_dataset(output_directory, 48)
    vidjax.prepare(videos, output_directory)
    assert read_shard_bytes(output_directory) == before


@pytest.mark.parametrize("pattern", ["prepared.json", "clips-*.json", "clips-*.tfrecord"])
@pytest.mark.parametrize(
    "corrupt", [lambda content: content[:20], lambda content: content[:20] + content[:19:-1]]
)
def test_open_dataset_rebuilds_corrupt_cache_entry(videos, tmp_path, monkeypatch, pattern, corrupt):
    monkeypatch.setenv("VIDJAX_CACHE", str(tmp_path / "cache"))
    expected = read_first_frame_indices(videos)
    path = min((tmp_path / "cache").rglob(pattern))
    original_content = path.read_bytes()
    path.write_bytes(corrupt(original_content))
    os.utime(path, (path.stat().st_mtime + 1,) * 2)  # Independent of the clock's resolution.
    assert read_first_frame_indices(videos) == expected
    assert path.read_bytes() == original_content


def test_corrupt_shard_is_rewritten_when_deleted(videos, output_directory):
    vidjax.prepare(videos, output_directory)
    shard = min(output_directory.glob("*.tfrecord"))
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(InputError, match=f"{shard.name} is corrupt .* Delete it"):
        read_first_frame_indices(output_directory)
    shard.unlink()
    vidjax.prepare(videos, output_directory)
    assert sorted(read_first_frame_indices(output_directory)) == VIDEO_IDS


def test_prepare_raises_when_output_directory_has_other_contents(videos, output_directory):
    before = sorted(videos.rglob("*"))
    for destination in (videos, videos / VIDEO_IDS[0]):
        with pytest.raises(InputError, match="is not a prepared directory"):
            vidjax.prepare(videos, destination)
    assert sorted(videos.rglob("*")) == before
    vidjax.prepare(videos, output_directory)
    with pytest.raises(InputError, match="contains the videos of"):
        vidjax.prepare(videos / "train", output_directory)


def test_prepared_directory_opens_when_moved_and_source_is_deleted(videos, output_directory):
    vidjax.prepare(videos, output_directory)
    shutil.rmtree(videos)
    assert read_first_frame_indices(
        output_directory.rename(output_directory.with_name("moved"))
    ) == dict(zip(VIDEO_IDS, [0, 10, 20], strict=True))


@pytest.mark.parametrize(
    ("fields", "message"), [({"version": 99}, "Upgrade vidjax"), ({"origin": 1}, "is corrupt")]
)
def test_open_dataset_raises_when_manifest_is_invalid(videos, output_directory, fields, message):
    vidjax.prepare(videos, output_directory)
    manifest = json.loads((output_directory / "prepared.json").read_text())
    (output_directory / "prepared.json").write_text(json.dumps(manifest | fields))
    with pytest.raises(InputError, match=message):
        open_dataset(output_directory, 48)


def test_open_dataset_prepares_again_when_stored_frames_are_too_small(
    videos, output_directory, decoded_ids
):
    vidjax.prepare(videos, output_directory, short_side=24)
    assert open_dataset(output_directory, 16).train[0].stored_size == (24, 32)
    assert len(decoded_ids) == 3
    data = open_dataset(output_directory, 48)
    assert (data.train[0].stored_size, data.train[0].labels) == ((48, 64), ("cat",))
    assert read_first_frame_indices(output_directory) == dict(
        zip(VIDEO_IDS, [0, 10, 20], strict=True)
    )
    shutil.rmtree(videos)
    with pytest.raises(
        InputError, match=r"frames of 24 px, but 36 px are needed.* no longer exists"
    ):
        open_dataset(output_directory, 36)


def test_process_pool_writes_same_shards_as_thread_pool(videos, tmp_path):
    for index in range(2):
        write_indexed_video(videos / f"train/dog/{index}.mp4", first_index=index)
    vidjax.prepare(videos, tmp_path / "threads", workers=2)
    vidjax.prepare(videos, tmp_path / "processes", workers=5)
    assert len(read_shard_bytes(tmp_path / "threads")) == 5
    assert read_shard_bytes(tmp_path / "threads") == read_shard_bytes(tmp_path / "processes")


def test_prepare_estimates_output_size_and_raises_when_disk_is_too_small(
    videos, output_directory, caplog, monkeypatch
):
    usage = shutil.disk_usage(videos)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="Free some space"):
        patch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
        vidjax.prepare(videos, output_directory)
    assert not read_shard_bytes(output_directory)
    with caplog.at_level(logging.INFO, "vidjax"):
        vidjax.prepare(videos, output_directory)
    estimate = 1000 * float(re.search(r"about ([\d.]+) kB", caplog.text)[1])
    assert 0.5 < estimate / sum(map(len, read_shard_bytes(output_directory).values())) < 3


@pytest.mark.parametrize("short_side", [0, -5, 10_000])
def test_prepare_raises_when_short_side_is_out_of_range(videos, output_directory, short_side):
    with pytest.raises(InputError, match="short side"):
        vidjax.prepare(videos, output_directory, short_side=short_side)
