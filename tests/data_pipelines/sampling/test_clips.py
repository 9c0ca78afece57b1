"""Tests that clips are sampled by time, and that no sampling artifact reveals their transform."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from data_pipelines.common.errors import InputError
from data_pipelines.metadata import Video, infer_frame_timing
from data_pipelines.sampling.clips import (
    parse_transform,
    sample_evenly_spaced_clips,
    sample_time_range,
    sample_transformed_clips,
)

TRANSFORM_NAMES = ["1x", "2x", "4x", "rev", "rev-2x", "shuffle", "palindrome"]
seeds = st.integers(0, 2**32 - 1)
lengths = st.integers(1, 40) | st.integers(1, 2000)


@st.composite
def frame_times(draw):
    """Draws frame times at a constant rate, exact or rounded to 1 ms, or at a variable rate."""
    video_length = draw(lengths)
    constant_rate_times = np.arange(video_length) / draw(
        st.sampled_from([1, 7.5, 10, 15, 25, 30000 / 1001, 30, 240])
    )
    gaps = np.random.default_rng(draw(seeds)).choice([1e-4, 1 / 60, 1 / 30, 0.1, 3], video_length)
    return (
        draw(st.sampled_from([0, 3600]))
        + [constant_rate_times, constant_rate_times.round(3), gaps.cumsum()][
            draw(st.integers(0, 2))
        ]
    )


def sample_clips(times, names, frame_count=8, interval=0.1, jitter=0.0, seed=0):
    transforms = [parse_transform(name) for name in names]
    rng = np.random.default_rng(seed)
    return sample_transformed_clips(times, transforms, frame_count, interval, jitter, rng)


@given(seeds, st.sampled_from([0.0, 0.2]))
def test_samplers_select_same_times_at_any_frame_rate(seed, jitter):
    variable_rate_times = np.cumsum([0, *np.random.default_rng(seed).uniform(1 / 60, 1 / 15, 200)])
    videos = [
        np.linspace(0, 10, 151),
        np.linspace(0, 10, 601),
        variable_rate_times * 10 / variable_rate_times[-1],
    ]
    dense_times = np.linspace(0, 10, 100_001)
    for select_frames in (
        lambda times: sample_clips(
            times, TRANSFORM_NAMES, jitter=jitter, interval=0.125, seed=seed
        ),
        lambda times: sample_evenly_spaced_clips(times, 3, 8, 0.125),
    ):
        for times in videos:
            tolerance = np.diff(times).max() / 2 + 1e-3
            np.testing.assert_allclose(
                times[select_frames(times)], dense_times[select_frames(dense_times)], atol=tolerance
            )


def test_transforms_produce_expected_frame_steps():
    steps = dict(
        zip(
            TRANSFORM_NAMES,
            np.diff(sample_clips(np.arange(300) / 30, TRANSFORM_NAMES)).tolist(),
            strict=True,
        )
    )
    shuffled = np.cumsum([0, *steps.pop("shuffle")])
    assert set(np.diff(np.sort(shuffled))) == {3} != set(np.abs(np.diff(shuffled)))
    assert steps == {
        "1x": [3] * 7,
        "2x": [6] * 7,
        "4x": [12] * 7,
        "rev": [-3] * 7,
        "rev-2x": [-6] * 7,
        "palindrome": [3] * 4 + [-3] * 3,
    }


@settings(max_examples=500)
@given(
    frame_times(),
    st.lists(st.sampled_from([*TRANSFORM_NAMES, "0.5x", "1.5x"]), min_size=2, unique=True),
    st.integers(3, 32),
    st.sampled_from([1 / 30, 1 / 25, 1 / 15, 0.1, 0.12]),
    st.sampled_from([0.0, 0.2, 0.9]),
    seeds,
)
def test_transformed_clips_never_loop_and_repeat_frames_at_same_positions(
    times, names, frame_count, interval, jitter, seed
):
    clips = sample_clips(times, names, frame_count, interval, jitter, seed)
    assert clips.shape == (len(names), frame_count)
    assert 0 <= clips.min() <= clips.max() < len(times)
    is_repeated = np.diff(clips) == 0
    assert (is_repeated == is_repeated[0]).all()
    for name, clip in zip(names, clips, strict=True):
        if name != "palindrome":
            assert len(set(clip)) == frame_count - is_repeated[0].sum()
        if name.endswith("x") or name == "rev":
            assert (np.diff(clip) * (-1 if "rev" in name else 1) >= 0).all()


@given(st.integers(16, 400), st.sampled_from([2, 15, 30, 60]), seeds)
def test_transformed_clips_preserve_speed_ratio_when_video_is_short_or_low_rate(
    video_length, fps, seed
):
    normal_speed_span, double_speed_span = np.ptp(
        sample_clips(np.arange(video_length) / fps, ["1x", "2x"], seed=seed), axis=1
    )
    assert normal_speed_span >= 7
    assert abs(double_speed_span - 2 * normal_speed_span) <= 2


@pytest.mark.parametrize("video_length", [1, 2])
def test_transformed_clips_are_static_when_video_has_one_or_two_frames(video_length):
    clips = sample_clips(np.arange(video_length) / 25, TRANSFORM_NAMES, jitter=0.2)
    assert clips.max() < video_length
    assert not np.diff(clips).any()


@given(frame_times(), st.integers(1, 5), st.integers(2, 16))
@example(np.arange(1.0), 3, 8)
@example(np.arange(2) / 25, 3, 8)
def test_evenly_spaced_clips_run_forward_and_cover_video(times, clip_count, frame_count):
    frame_indices = sample_evenly_spaced_clips(times, clip_count, frame_count, 0.1)
    assert frame_indices.shape == (clip_count, frame_count)
    assert (np.diff(frame_indices) >= 0).all()
    assert 0 <= frame_indices.min() <= frame_indices.max() < len(times)
    if clip_count > 1:
        assert (frame_indices.min(), frame_indices.max()) == (0, len(times) - 1)


@pytest.mark.parametrize("fps", [10, 25, 30000 / 1001, 30])
@pytest.mark.parametrize("video_length", [20, 21, 108_000, 108_001])
def test_samplers_select_consecutive_frames_when_interval_equals_frame_period(video_length, fps):
    times = np.arange(video_length) / fps
    assert (np.diff(sample_evenly_spaced_clips(times, 3, 8, 1 / fps)) == 1).all()
    assert (np.diff(sample_clips(times, ["1x", "2x"], interval=1 / fps)).T == [1, 2]).all()


@given(frame_times(), seeds)
def test_sample_time_range_stays_within_video(times, seed):
    fps, variable_frame_times = infer_frame_timing(times)
    video = Video(
        "a", len(times), fps, (8, 8), (8, 8), "", (), variable_frame_times=variable_frame_times
    )
    first_index, range_times = sample_time_range(video, 2.0, 16, np.random.default_rng(seed))
    assert len(range_times) >= min(16, len(times))
    expected = times[first_index : first_index + len(range_times)] - times[0]
    np.testing.assert_allclose(range_times, expected, atol=0.26 / fps)


def test_parse_transform_accepts_aliases_and_suggests_corrections():
    assert parse_transform("Reversed") == (1, "rev")
    assert parse_transform("shuffle-0.5x") == (0.5, "shuffle")
    with pytest.raises(InputError, match="Did you mean 'shuffle'"):
        parse_transform("shufle")


@pytest.mark.parametrize("name", ["", "0x", "rev-", "2", "2x-rev", "-2x"])
def test_parse_transform_raises_when_name_is_invalid(name):
    with pytest.raises(InputError, match="Unknown temporal transformation"):
        parse_transform(name)


@pytest.mark.parametrize("seconds", [70, 7000])
def test_sample_evenly_spaced_clips_spans_any_video_at_the_maximum_interval(seconds):
    frame_indices = sample_evenly_spaced_clips(np.arange(seconds + 1.0), 1, 8, 60.0)
    assert frame_indices.tolist() == [list(range(0, seconds + 1, seconds // 7))]
