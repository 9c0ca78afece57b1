"""Tests that stray timestamps move no other frame, and that pauses and clock resets survive."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines.datasets.inference_inputs import make_entry_input
from data_pipelines.decoding.timestamps import Timed, TimestampRepairer
from data_pipelines.metadata import Entry
from data_pipelines.video_reader import open_reader
from tests.helpers.videos import DecodedVideo, retime_video, write_indexed_video

REGULAR_TIMES = np.arange(60) / 25


def repair_times(times, durations=0.04, **options):
    durations = np.broadcast_to(durations, len(times))
    frames = map(Timed, times, durations, range(len(times)))
    repaired = list(TimestampRepairer(frames, 0.04, **options))
    assert [frame.item for frame in repaired] == list(range(len(times)))
    return np.array([frame.time for frame in repaired])


@given(
    st.integers(1, 6),
    st.integers(7, 40),
    st.sampled_from([-36000, -3, -0.5, 0.5, 3, 36000]),
    st.booleans(),
)
def test_repairer_restores_run_of_stray_timestamps(count, start, shift, may_be_concatenated):
    times = REGULAR_TIMES.copy()
    times[start : start + count] += shift
    actual = repair_times(times, may_be_concatenated=may_be_concatenated)
    np.testing.assert_allclose(actual, REGULAR_TIMES, atol=1e-6)


@pytest.mark.parametrize("shift", [-36000, -600, 600, 36000])
@pytest.mark.parametrize("indices", [[0], [0, 1], [1], [2], [57], [58], [59], [58, 59], [9, 11]])
def test_repairer_restores_stray_timestamps_at_either_end(indices, shift):
    times = REGULAR_TIMES.copy()
    times[indices] += shift
    np.testing.assert_allclose(repair_times(times), REGULAR_TIMES, atol=1e-6)


@pytest.mark.parametrize("shift", [-0.12, -0.1, -0.04, 0.04, 0.1, 0.12])
def test_repairer_restores_timestamp_that_strays_by_few_frames(shift):
    times = REGULAR_TIMES.copy()
    times[30] += shift
    np.testing.assert_allclose(repair_times(times), REGULAR_TIMES, atol=1e-6)


@given(st.lists(st.sampled_from([0.001, 0.04, 0.1, 7.0, 290.0]), max_size=50))
def test_repairer_keeps_increasing_times(gaps):
    times = np.cumsum([0, *gaps])
    np.testing.assert_allclose(repair_times(times), times, atol=1e-6)


@pytest.mark.parametrize(("index", "has_duration"), [(30, False), (1, True), (59, True)])
def test_repairer_keeps_long_pause(index, has_duration):
    times = REGULAR_TIMES + 900 * (np.arange(60) >= index)
    durations = np.diff(times, append=times[-1] + 0.04) if has_duration else 0.04
    np.testing.assert_allclose(repair_times(times, durations), times)


@pytest.mark.parametrize("rewind_seconds", [0.2, 1.2, 2**33 / 90000])
def test_repairer_continues_after_clock_reset(rewind_seconds):
    times = REGULAR_TIMES - rewind_seconds * (np.arange(60) >= 30)
    np.testing.assert_allclose(repair_times(times), REGULAR_TIMES, atol=1e-6)


def test_repairer_resumes_clock_after_run_longer_than_lookahead():
    times = REGULAR_TIMES.copy()
    times[10:40] -= 500
    np.testing.assert_allclose(repair_times(times), REGULAR_TIMES, atol=1e-6)


def test_repairer_sorts_timestamps_that_are_in_decoding_order():
    times = REGULAR_TIMES.reshape(-1, 4)[:, [0, 3, 2, 1]].ravel()
    np.testing.assert_allclose(repair_times(times), REGULAR_TIMES, atol=1e-6)


@given(st.lists(st.floats(-1e5, 1e5) | st.sampled_from([0, 0.04, math.nan]), max_size=40))
def test_repairer_returns_increasing_times_for_any_timestamps(times):
    actual = repair_times(times)
    assert np.isfinite(actual).all()
    assert (np.diff(actual) > 0).all()


@pytest.fixture(scope="module", params=["0", "2"], ids=["no_b_frames", "b_frames"])
def clean_video(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "clean.mp4"
    return write_indexed_video(path, 100, options={"bf": request.param, "g": "20"})


@pytest.mark.parametrize("suffix", [".mkv", ".mp4", ".ts"])
@pytest.mark.parametrize("indices", [[0], [40], [50], [50, 51, 52], [99]])
def test_reader_ignores_stray_timestamps(clean_video, tmp_path, suffix, indices):
    offsets = dict.fromkeys(indices, 7200)
    # An edit list would define the time 0 as that of the second frame.
    muxer = {"use_editlist": "0"} if (suffix, indices) == (".mp4", [0]) else {}
    path = retime_video(clean_video, tmp_path / f"a{suffix}", pts_offsets=offsets, muxer=muxer)
    decoded = DecodedVideo(path)
    assert (decoded.frame_indices, decoded.corruption_reason) == (list(range(100)), None)
    np.testing.assert_allclose([*decoded.times, decoded.end_time], np.arange(101) / 25, atol=0.002)
    assert DecodedVideo(path, start=1.8, end=2.6).frame_indices == list(range(45, 65))
    assert DecodedVideo(path, start=3.6).end_time == pytest.approx(4, abs=0.002)

    entry = Entry("a", str(path))
    sparse_times = [frame.time for frame in make_entry_input(entry, 32).iter_frames(1.0)]
    np.testing.assert_allclose(sparse_times, decoded.times, atol=0.002)
    with open_reader(entry) as reader:
        assert reader.estimate_frame_count() == 100


def test_reader_keeps_all_frames_when_edit_list_starts_at_stray_timestamp(clean_video, tmp_path):
    decoded = DecodedVideo(retime_video(clean_video, tmp_path / "a.mp4", pts_offsets={0: 7200}))
    assert decoded.frame_indices == list(range(100))
    np.testing.assert_allclose(np.diff([*decoded.times, decoded.end_time]), 0.04, atol=0.002)


@pytest.mark.parametrize("shift", [3, 60])
def test_repairer_restores_penultimate_timestamp(shift):
    times = REGULAR_TIMES + shift * (np.arange(60) == 58)
    np.testing.assert_allclose(repair_times(times), REGULAR_TIMES, atol=1e-6)


@pytest.mark.parametrize(
    ("suffix", "offsets"),
    [
        (".mp4", {0: 60}),
        (".mp4", {49: 60}),
        (".mp4", {48: 3, 49: 3}),
        (".ts", {49: 3}),
        (".flv", {49: 60}),
        (".flv", {0: 7200}),
        (".flv", {25: 7200}),
    ],
)
def test_reader_ignores_stray_pts_when_dts_is_regular(tmp_path, suffix, offsets):
    source_path = write_indexed_video(tmp_path / "source.mp4", 50, options={"bf": "0"})
    decoded = DecodedVideo(retime_video(source_path, tmp_path / f"a{suffix}", pts_offsets=offsets))
    assert (decoded.frame_indices, decoded.corruption_reason) == (list(range(50)), None)
    np.testing.assert_allclose([*decoded.times, decoded.end_time], np.arange(51) / 25, atol=0.002)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv"])
@pytest.mark.parametrize("b_frame_count", ["0", "2"])
def test_reader_keeps_pause_before_last_frame(tmp_path, name, b_frame_count):
    times = np.append(np.arange(49) / 25, 60)
    path = write_indexed_video(tmp_path / name, 50, times=times, options={"bf": b_frame_count})
    np.testing.assert_allclose(DecodedVideo(path).times, times, atol=0.002)
