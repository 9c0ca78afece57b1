"""Tests that `prepare` recovers from kills, full disks and worker failures, also on Beam."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from unittest import mock

import psutil
import pytest
from etils import epath

import vidjax
from benchmarks import fault_injection
from benchmarks.fault_injection import read_file_contents
from data_pipelines.common import concurrency
from data_pipelines.common.errors import InputError, TransientError
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.discovery.discover import list_videos
from data_pipelines.preparation import beam, pipeline, shard_writer
from data_pipelines.preparation.manifest import make_origin
from data_pipelines.records import tfrecord
from data_pipelines.storage import locks
from tests.helpers.videos import write_indexed_video
from vidjax.cli import main

VIDEO_COUNT = 70
"""Yields shards of two videos, whereas replanning only the remainder would yield shards of one."""


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    for index in range(VIDEO_COUNT):
        write_indexed_video(directory / str(index % 2) / f"{index}.mp4", 2, first_index=index)
    for index in range(8):
        (directory / "0" / f"empty{index}.mp4").touch()
    return directory


@pytest.fixture(scope="module")
def expected_files(videos, tmp_path_factory):
    vidjax.prepare(videos, output_directory := tmp_path_factory.mktemp("unbroken"))
    return read_file_contents(output_directory)


def simulate_full_disk(monkeypatch, record_limit):
    write_record = tfrecord.write_record
    record_counter = itertools.count()

    def write_until_full(file, payload):
        if next(record_counter) >= record_limit:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_record(file, payload)

    monkeypatch.setattr(tfrecord, "write_record", write_until_full)


@pytest.mark.parametrize("record_limit", [0, 25, VIDEO_COUNT - 1])
def test_prepare_reports_full_disk_and_resumes_to_identical_files(
    videos, expected_files, tmp_path, monkeypatch, capsys, record_limit
):
    command = ["prepare", str(videos), str(tmp_path), "--workers=1"]
    with monkeypatch.context() as patch:
        simulate_full_disk(patch, record_limit)
        assert main(command) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert str(tmp_path) in message and "space" in message
    simulate_full_disk(
        monkeypatch, VIDEO_COUNT - record_limit + 1
    )  # Only the unfinished shard is written again.
    assert main(command) == 0
    assert read_file_contents(tmp_path) == expected_files


def test_prepare_keeps_previous_contents_when_update_fails(videos, tmp_path, monkeypatch):
    source = shutil.copytree(videos, tmp_path / "videos")
    vidjax.prepare(source, tmp_path / "out")
    shutil.copytree(tmp_path / "out", tmp_path / "uninterrupted")
    for index in range(0, 20, 2):
        write_indexed_video(source / "0" / f"{index}.mp4", 3)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        simulate_full_disk(patch, 7)
        vidjax.prepare(source, tmp_path / "out", workers=1)
    assert {video.frame_count for video in open_dataset(tmp_path / "out", 48).train.videos} == {2}
    for name in "out", "uninterrupted":
        vidjax.prepare(source, tmp_path / name)
    assert read_file_contents(tmp_path / "out") == read_file_contents(tmp_path / "uninterrupted")


def test_prepare_resumes_to_identical_files_when_killed(tmp_path):
    job = fault_injection.JOBS["prepare"]._replace(
        write_data=fault_injection.make_video_writer(12, 4, 64)
    )
    assert [
        is_same for *_, is_same in fault_injection.run_kill_trials(job, tmp_path, 1, seed=0)
    ] == [True]


def test_map_shards_raises_when_worker_dies():
    jobs = [(signal.SIGKILL,)] * 2
    with pytest.raises(TransientError, match="A worker process died"):
        list(concurrency.map_shards(signal.raise_signal, jobs, 2, use_processes=True))


def test_workers_exit_when_parent_is_killed():
    script = (
        "import time; from data_pipelines.common.concurrency import map_shards\n"
        "for _ in map_shards(time.sleep, [(0,), (600,), (600,)], 2, True): print(flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) >= 2
        parent.kill()
        parent.communicate(timeout=60)  # The pipe closes when the last worker exits.


def test_worker_threads_abort_long_video_when_interrupted(videos, tmp_path, monkeypatch):
    iter_frame_chunks = shard_writer.iter_frame_chunks
    call_counter = itertools.count()
    has_ended = threading.Event()
    has_started = threading.Event()

    def iter_chunks_forever(reader, short_side, on_frame):
        chunk = next(iter_frame_chunks(reader, short_side, on_frame=on_frame))
        if call_index := next(call_counter):
            has_started.wait()
            raise (
                KeyboardInterrupt if call_index == 1 else UnreadableVideoError("simulated failure")
            )
        try:
            while True:
                has_started.set()
                yield chunk
                time.sleep(0.01)
        finally:
            has_ended.set()

    monkeypatch.setattr(shard_writer, "iter_frame_chunks", iter_chunks_forever)
    with pytest.raises(KeyboardInterrupt):
        vidjax.prepare(videos, tmp_path, workers=2)
    assert has_ended.wait(60)


def test_prefetch_streams_closes_when_stream_is_blocked(monkeypatch):
    monkeypatch.setattr(concurrency, "_SHUTDOWN_TIMEOUT_SECONDS", 0.0)
    is_released = threading.Event()
    finished_calls = []
    streams = concurrency.prefetch_streams(
        lambda _: [finished_calls.append(is_released.wait(60))], [0], 2
    )
    next(streams)
    streams.close()
    assert not finished_calls
    is_released.set()


def test_prepare_raises_when_another_source_was_written_during_lock_wait(
    videos, tmp_path, monkeypatch
):
    lock_directory = locks.lock_directory

    def prepare_other_source_then_lock(directory, wait):
        monkeypatch.undo()
        vidjax.prepare(videos / "0", tmp_path)
        return lock_directory(directory, wait)

    monkeypatch.setattr(locks, "lock_directory", prepare_other_source_then_lock)
    with pytest.raises(InputError, match="contains the videos of"):
        vidjax.prepare(videos / "1", tmp_path)
    assert open_dataset(tmp_path, 48).train[0].id[-5] in "02468"


def test_prepare_raises_before_finalizing_when_lease_is_lost(videos, tmp_path, monkeypatch):
    expired_lock = contextlib.nullcontext(mock.Mock(is_locked=False))
    monkeypatch.setattr(locks, "lock_directory", lambda *_, **__: expired_lock)
    with pytest.raises(InputError, match="has taken over"):
        vidjax.prepare(videos / "1" / "1.mp4", tmp_path)
    assert not (tmp_path / "videos.csv").exists()


def test_prepare_deletes_stale_files_and_keeps_user_files(videos, tmp_path):
    vidjax.prepare(videos, tmp_path)
    user_files = dict.fromkeys(
        ("notes.json", "train-mine.tfrecord", ".my.tfrecord.partial"), b"mine"
    )
    stem = "clips-0123456789abcdef"
    for name in *user_files, f"{stem}.json", f".{stem}.tfrecord.0a1b2c3d.partial":
        (tmp_path / name).write_bytes(b"mine")
    min(tmp_path.glob("clips-[!0]*.json")).write_text('{"version": 1, "keys": 7}')
    with pytest.raises(InputError, match=r"json is corrupt"):
        open_dataset(tmp_path, 48)
    assert vidjax.prepare(videos, tmp_path)["videos"] == VIDEO_COUNT
    assert user_files.items() <= read_file_contents(tmp_path).items()
    assert not list(tmp_path.glob(f"*{stem}*"))


def test_bucket_output_matches_local_output_when_video_fails_midway(bucket, tmp_path, monkeypatch):
    for index in range(4):
        write_indexed_video(tmp_path / "videos" / f"{index}.mp4", 2 + index)
    iter_frame_chunks = shard_writer.iter_frame_chunks

    def iter_chunks_then_fail(reader, short_side, on_frame):
        yield (chunk := next(iter_frame_chunks(reader, short_side, on_frame=on_frame)))
        if len(chunk.jpegs) == 3:
            raise UnreadableVideoError("simulated failure")

    monkeypatch.setattr(shard_writer, "iter_frame_chunks", iter_chunks_then_fail)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        simulate_full_disk(patch, 3)
        vidjax.prepare(tmp_path / "videos", "gs://mock/out", workers=1)
    for output_directory in "gs://mock/out", tmp_path / "out":
        assert vidjax.prepare(tmp_path / "videos", output_directory)["skipped"] == 1
    assert bucket.get_contents("out") == read_file_contents(tmp_path / "out")


def test_write_shard_is_safe_when_two_workers_write_same_shard(videos, expected_files, tmp_path):
    def write_each_shard_twice(directory, plan, short_side):
        jobs = [
            (directory / name, tasks, short_side, 1) for name, tasks in plan.items() for _ in "ab"
        ]
        yield from dict(concurrency.map_shards(shard_writer.write_shard, jobs, 4)).items()

    listing, origin = list_videos(str(videos)), make_origin(videos, None, 25.0, None)
    pipeline.prepare_videos(listing, origin, epath.Path(tmp_path), 128, write_each_shard_twice)
    assert read_file_contents(tmp_path) == expected_files


@pytest.mark.parametrize("option", ["--beam", "--beam=--runner=FnApiRunner --direct_num_workers 2"])
def test_beam_writes_identical_files_without_network_access(
    videos, expected_files, tmp_path, monkeypatch, option
):
    pytest.importorskip("apache_beam")
    for owner, name in (socket, "getaddrinfo"), (socket.socket, "connect"), (subprocess, "Popen"):
        monkeypatch.setattr(
            owner,
            name,
            lambda *_, **__: pytest.fail("Beam opened a connection or started a process."),
        )
    monkeypatch.setattr(pipeline, "map_shards", None)
    assert main(["prepare", str(videos), str(tmp_path), option]) == 0
    assert read_file_contents(tmp_path) == expected_files


def test_beam_raises_when_worker_cannot_access_videos(videos, tmp_path, monkeypatch):
    pytest.importorskip("apache_beam")
    monkeypatch.setattr(beam, "stat_source_files", lambda entry: [])
    with pytest.raises(InputError, match=r"pipeline failed: .*A worker cannot access .*mp4"):
        vidjax.prepare(videos, tmp_path, beam=[])


def test_beam_propagates_keyboard_interrupt(videos, tmp_path, monkeypatch):
    pytest.importorskip("apache_beam")
    monkeypatch.setattr(shard_writer, "iter_frame_chunks", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        vidjax.prepare(videos, tmp_path, beam=[])


@pytest.mark.parametrize("options", ["--runner=Nonesuch", "FnApiRunner", "--job_name='open"])
def test_beam_raises_before_writing_when_options_are_invalid(videos, tmp_path, options):
    pytest.importorskip("apache_beam")
    with pytest.raises(InputError, match="The options of `beam`"):
        vidjax.prepare(videos, tmp_path / "out", beam=options)
    assert not os.listdir(tmp_path)


def test_prepare_names_extra_when_beam_is_not_installed(videos, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "apache_beam", None)
    with pytest.raises(InputError, match=r"\[beam\] extra"):
        vidjax.prepare(videos, tmp_path, beam=[])
