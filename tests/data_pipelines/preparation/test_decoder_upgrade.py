"""Tests that `prepare` decodes again only the videos that release 0.1.0 may have misread."""

import dataclasses

import pytest

import vidjax
from data_pipelines.datasets.dataset import open_collection
from data_pipelines.metadata import infer_frame_timing
from data_pipelines.preparation import pipeline, shard_writer
from data_pipelines.preparation.manifest import make_origin
from tests.helpers.videos import retime_video, write_indexed_video


def make_unversioned_task(*arguments):
    task = shard_writer.make_task(*arguments)
    return dataclasses.replace(task, source_fingerprint=task.unversioned_fingerprint)


@pytest.mark.parametrize("is_cache_entry", [False, True])
def test_frames_are_rebuilt_when_last_frame_duration_was_lost(
    tmp_path, monkeypatch, is_cache_entry
):
    videos = tmp_path / "videos"
    source_path = write_indexed_video(videos / "even.mp4", 25, options={"bf": "0"})
    retime_video(source_path, videos / "held.mp4", last_duration=5.04)

    def store_videos():
        if not is_cache_entry:
            vidjax.prepare(videos, tmp_path / "out", short_side=48, workers=1)
        origin = make_origin(videos if is_cache_entry else tmp_path / "out", None, 25.0, None)
        return open_collection(origin, 48, workers=1).videos

    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "make_task", make_unversioned_task)
        patch.setattr(
            shard_writer, "infer_frame_timing", lambda times, **_: infer_frame_timing(times)
        )
        old_even, old_held = store_videos()
    even, held = store_videos()
    assert (old_held.duration, held.duration, even.duration) == pytest.approx((1, 6, 1))
    assert (even.records == old_even.records) != is_cache_entry
