"""Tests the collections that inference accepts, and how it reports damaged videos."""

import numpy as np
import pytest

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.datasets.inference_inputs import find_inputs, list_damaged_videos
from tests.helpers.videos import touch_files, write_indexed_video


@pytest.mark.parametrize(
    "make_collection",
    [
        tuple,
        iter,
        np.array,
        lambda paths: np.array(paths, object),
        lambda paths: np.array(paths, bytes),
        lambda paths: np.array(paths, np.dtypes.StringDType()),
        lambda paths: np.array(paths)[:, None],
    ],
)
def test_find_inputs_accepts_any_collection_of_paths(tmp_path, make_collection):
    touch_files(tmp_path, "a.mp4", "b.mp4")
    paths = [str(tmp_path / "b.mp4"), str(tmp_path / "a.mp4")]
    inputs, _ = find_inputs(make_collection(paths), 48)
    assert [(type(video.id), video.id) for video in inputs] == [(str, path) for path in paths]


@pytest.fixture
def truncated_path(tmp_path):
    path = write_indexed_video(tmp_path / "videos/a.mp4", 100, muxer={"movflags": "faststart"})
    path.write_bytes(path.read_bytes()[:-500])
    return path


@pytest.mark.parametrize(
    "read_video",
    [
        lambda video: video.read_frames(lambda _: np.array([0])),
        lambda video: list(video.iter_chunks()),
        lambda video: list(video.iter_frames()),
        lambda video: list(video.iter_frames(1.0)),
    ],
)
def test_input_reports_truncation_once_as_prepare_does(truncated_path, caplog, read_video):
    open_dataset(truncated_path, 48)
    (expected_reason,) = (text[7:] for text in caplog.messages if text.startswith("a.mp4: damaged"))
    caplog.clear()
    (video,), _ = find_inputs(truncated_path, 48)
    read_video(video)
    read_video(video)
    assert caplog.messages == [f"{truncated_path}: {expected_reason}"]
    assert list_damaged_videos([video]) == [(str(truncated_path), expected_reason)]


def test_stored_frames_report_truncation_each_time_they_are_opened(
    truncated_path, tmp_path, caplog
):
    vidjax.prepare(truncated_path.parent, tmp_path / "prepared", short_side=48)
    for path in truncated_path.parent, truncated_path.parent, tmp_path / "prepared":
        caplog.clear()
        open_dataset(path, 48)
        assert caplog.text.count("a.mp4: damaged, kept") == 1
    caplog.clear()
    inputs, skipped_videos = find_inputs(tmp_path / "prepared", 48)
    assert ([video.id for video in list_damaged_videos(inputs)], skipped_videos) == (["a.mp4"], [])
    assert caplog.text.count("a.mp4: damaged, kept") == 1
