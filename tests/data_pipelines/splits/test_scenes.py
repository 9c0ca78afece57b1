"""Tests scene signatures, and the grouping of videos by content."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines.splits import scenes
from data_pipelines.splits.components import find_components, partition_by_key
from data_pipelines.splits.scenes import find_scene_groups
from data_pipelines.splits.signatures import (
    FrameSampler,
    compute_signature,
    select_signature_frames,
)
from tests.helpers.recordings import make_clip_frames


def add_black_bars(frames):
    return np.pad(frames[:, :, ::2], ((0, 0), (0, 0), (16, 16), (0, 0)))


@pytest.mark.parametrize(
    "make_frames",
    [
        make_clip_frames,
        lambda scene, clip: make_clip_frames(scene, clip, is_gray=True),
        lambda scene, clip: make_clip_frames(scene, clip, pan_speed=12, is_gray=True),
        lambda scene, clip: add_black_bars(make_clip_frames(scene, clip)),
    ],
    ids=["static", "grayscale", "panning", "pillarboxed"],
)
def test_clips_are_grouped_by_scene(make_frames):
    clips = [(scene, clip) for clip in range(4) for scene in range(12)]
    groups = find_scene_groups([compute_signature(make_frames(*clip)) for clip in clips])
    assert groups.same_view.tolist() == groups.similar.tolist() == [scene for scene, _ in clips]


def test_flat_and_missing_signatures_match_nothing():
    noise = np.random.default_rng(0).integers(3, size=(6, 4, 48, 64, 3), dtype=np.uint8)
    signatures = [
        compute_signature(frames + 100 * (index % 2)) for index, frames in enumerate(noise)
    ]
    groups = find_scene_groups([*signatures, "", "", "corrupt", "corrupt"])
    assert groups.similar.tolist() == list(range(10))


def test_large_input_is_compared_in_blocks_and_cached(monkeypatch):
    monkeypatch.setattr(scenes, "_MAX_PAIR_COUNT", 0)
    monkeypatch.setattr(scenes, "_MIN_BLOCK_SIZE", 32)
    monkeypatch.setattr(scenes, "_MIN_CACHED_VIDEO_COUNT", 0)
    block_sizes = []
    link_block = scenes._link_block
    monkeypatch.setattr(
        scenes, "_link_block", lambda block: block_sizes.append(len(block[0])) or link_block(block)
    )
    clips = [(scene, clip) for clip in range(3) for scene in range(70)]
    signatures = [compute_signature(make_clip_frames(*clip)) for clip in clips]
    for _ in range(2):
        assert find_scene_groups(signatures).same_view.tolist() == [scene for scene, _ in clips]
    assert (max(block_sizes), sum(block_sizes)) == (32, 5 * len(clips))


@given(st.integers(1, 600))
def test_streamed_and_stored_videos_sample_the_same_frames(frame_count):
    sampler = FrameSampler()
    for index in range(frame_count):
        sampler.add_frame(lambda index=index: index)
    assert sampler.get_samples() == select_signature_frames(frame_count).tolist()
    assert len(sampler.get_samples()) <= 9


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 11)), max_size=14))
def test_find_components_matches_transitive_closure(edges):
    sources, targets = np.array(edges, int).reshape(-1, 2).T
    adjacency = np.eye(12)
    adjacency[sources, targets] = adjacency[targets, sources] = 1
    is_reachable = np.linalg.matrix_power(adjacency, 12) > 0
    expected = partition_by_key(map(bytes, is_reachable))
    np.testing.assert_array_equal(find_components(12, sources, targets), expected)
