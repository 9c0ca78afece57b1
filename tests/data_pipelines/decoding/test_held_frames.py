"""Tests that a frame lasts until the next one, and the last frame for its own duration."""

import functools
from collections import Counter

import numpy as np
import pytest

from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.datasets.inference_inputs import (
    find_inputs,
    make_stored_input,
    select_window_frames,
)
from data_pipelines.sampling.clips import (
    IDENTITY_TRANSFORM,
    parse_transform,
    sample_evenly_spaced_clips,
    sample_video_clips,
)
from data_pipelines.sampling.fixed_rate import resample_frames
from data_pipelines.sampling.sliding_window import iter_windows
from tests.helpers.videos import (
    DecodedVideo,
    read_frame_index,
    retime_video,
    write_indexed_animation,
    write_indexed_images,
    write_indexed_video,
)

# Frame 24 is displayed from 0.96 s to 5 s, and frame 49 from 5.96 s to 12 s.
TIMES = np.arange(50) / 25 + 4 * (np.arange(50) >= 25)


@pytest.fixture(scope="module", params=["a.mp4", "a.mkv", "b_frames.mp4", "a.gif", "a.webp"])
def recording(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("recording")
    path = directory / request.param
    if path.suffix in (".gif", ".webp"):
        return write_indexed_animation(
            path, np.diff(TIMES * 1000, append=12000).round().astype(int).tolist()
        )
    options = {"bf": "2" if path.stem == "b_frames" else "0"}
    source_path = write_indexed_video(directory / "source.mp4", 50, times=TIMES, options=options)
    return retime_video(source_path, path, last_duration=6.04)


@pytest.fixture(scope="module", params=["raw", "prepared"])
def video(request, recording):
    if request.param == "raw":
        return find_inputs(recording, 48)[0][0]
    return make_stored_input(open_dataset(recording, 48).train, 0)


def test_prepared_duration_includes_last_frame(recording):
    stored = open_dataset(recording, 48).train[0]
    assert (stored.frame_count, stored.decode_error) == (50, None)
    assert stored.duration == pytest.approx(12, abs=0.002)


def test_training_samples_held_frames_unless_clips_are_transformed(recording):
    stored = open_dataset(recording, 48).train[0]
    rng = np.random.default_rng(0)

    def count_static_clips(transforms):
        clips = (sample_video_clips(stored, transforms, 2, 0.08, 0, rng)[0] for _ in range(300))
        return Counter(int(first) for first, second in clips if first == second)

    counts = count_static_clips([IDENTITY_TRANSFORM])
    assert counts == pytest.approx({24: 300 * 4 / 12, 49: 300 * 6 / 12}, abs=25)
    assert not count_static_clips([IDENTITY_TRANSFORM, parse_transform("2x")])


def test_fixed_rate_sampling_repeats_held_frames(video):
    frames = resample_frames(video.iter_frames(1.0), 1.0)
    assert [read_frame_index(frame.render()) for frame in frames] == [0, *[24] * 4, 25, *[49] * 6]


def test_windows_cover_held_frames(video):
    windows = list(iter_windows(video.iter_chunks(), 2, 2))
    assert [(window.start, window.end, len(window.jpegs)) for window in windows] == [
        (0, 2, 25),
        (2, 4, 1),
        (4, 6, 26),
        (6, 8, 1),
        (8, 10, 1),
        (10, 12, 1),
    ]
    select_frames = functools.partial(
        sample_evenly_spaced_clips, clip_count=2, frame_count=2, interval=0.08
    )
    assert select_window_frames(windows[0], select_frames)[0].tolist() == [[0, 2], [24, 24]]


def test_clips_are_evenly_spaced_in_displayed_time(video):
    frame_indices, _ = video.read_frames(
        lambda times: sample_evenly_spaced_clips(times, 5, 2, 0.08)
    )
    assert frame_indices.tolist() == [[0, 2], [24, 24], [49, 49], [49, 49], [49, 49]]


@pytest.mark.parametrize(
    ("start", "end", "expected_indices"),
    [(2, 3, [24]), (4, 5.08, [24, 25, 26]), (0.92, 3, [23, 24]), (8, 9, [49]), (8, None, [49])],
)
def test_time_range_includes_frame_that_started_earlier(recording, start, end, expected_indices):
    decoded = DecodedVideo(recording, start=start, end=end)
    assert decoded.frame_indices == expected_indices
    assert (decoded.times[0], decoded.end_time) == pytest.approx((start, end or 12), abs=0.002)


def test_time_range_within_one_frame_has_that_frame(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4")
    assert DecodedVideo(path, start=0.09, end=0.11).frame_indices == [2]
    directory = write_indexed_images(tmp_path / "slides", 3)
    frame_names = tuple(sorted(path.name for path in directory.iterdir()))
    decoded = DecodedVideo(directory, frame_names=frame_names, fps=0.1, start=12, end=15)
    assert decoded.frame_indices == [1]


def test_last_frame_of_long_mp4_keeps_its_duration(tmp_path):
    source_path = write_indexed_video(tmp_path / "source.mp4", 150, options={"bf": "0"})
    decoded = DecodedVideo(retime_video(source_path, tmp_path / "a.mp4", last_duration=30.04))
    assert (decoded.end_time, decoded.corruption_reason) == (pytest.approx(36), None)


def test_last_frame_of_flv_lasts_until_declared_end(tmp_path):
    source_path = write_indexed_video(tmp_path / "source.mp4", 50, options={"bf": "0"})
    decoded = DecodedVideo(retime_video(source_path, tmp_path / "a.flv", last_duration=6.04))
    assert (decoded.end_time, decoded.corruption_reason) == (pytest.approx(8), None)
