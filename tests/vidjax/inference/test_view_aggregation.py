"""Tests the geometry of whole-frame views, and how their outputs are combined."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from data_pipelines.datasets.video_source import choose_crops
from tests.helpers.recipes import make_drifting_frames
from vidjax.evaluation.summary import select_comparable_metrics
from vidjax.inference.view_aggregation import combine_crop_logits, combine_crops, measure_activity
from vidjax.inference.view_protocol import WHOLE_FRAME, ViewProtocol
from vidjax.models import InputSpec

PROTOCOL = ViewProtocol(WHOLE_FRAME, clip_count=1)
MOVING = make_drifting_frames(0, 4, (16, 16)) / np.float32(255)
TEXTURED = MOVING[[0] * 4]
GRAY = np.full_like(MOVING, 0.5)


def measure_crops(modality, *crops):
    return np.asarray(measure_activity(InputSpec(4, 0.1, 16, 16, modality), np.stack(crops)))


@pytest.mark.parametrize(
    ("size", "expected_count"),
    [((56, 56), 1), ((240, 320), 3), ((56, 100), 3), ((1920, 1080), 5), ((128, 384), 7)],
)
def test_crop_count_follows_aspect_ratio(size, expected_count):
    assert PROTOCOL.count_crops(size) == expected_count


@given(st.integers(8, 500), st.integers(8, 5000))
def test_crops_span_frame_include_center_and_overlap_by_half(height, width):
    size = height, width
    (side, _), corners = choose_crops(size, 1, None, PROTOCOL.count_crops(size))
    offsets = corners[0].sum(1)
    assert (offsets[0], offsets[-1] + side) == (0, max(size))
    assert offsets[len(offsets) // 2] == (max(size) - side) // 2
    assert (np.diff(offsets) <= side / 2).all()


@pytest.mark.parametrize(
    ("modality", "crops", "expected_weights"),
    [
        ("diff", (GRAY, TEXTURED, MOVING), [0, 0, 1]),
        ("rgb", (MOVING, TEXTURED, GRAY), [1, 0, 0]),
        ("rgb", (GRAY, TEXTURED, GRAY), [0, 1, 0]),
        ("rgb", (MOVING, GRAY, MOVING), [0.5, 0, 0.5]),
        ("rgb", (GRAY, GRAY, GRAY), [1 / 3] * 3),
        ("diff", (GRAY, TEXTURED, GRAY), [1 / 3] * 3),
    ],
)
def test_crops_are_weighted_by_motion_and_otherwise_by_content(modality, crops, expected_weights):
    weights = combine_crops(np.eye(3), measure_crops(modality, *crops))
    np.testing.assert_allclose(weights, expected_weights, atol=1e-4)


@pytest.mark.parametrize(
    ("modality", "expected"), [("rgb", [0.9, 0.8, 0.2]), ("diff", [0.9, 0.1, 0.1])]
)
def test_multi_label_class_is_present_when_any_crop_with_content_has_it(modality, expected):
    probabilities = np.array([[0.9, 0.1, 0.1], [0.1, 0.8, 0.2], [0.3, 0.3, 0.99]])
    activity = measure_crops(modality, MOVING, TEXTURED, GRAY)
    np.testing.assert_allclose(combine_crops(probabilities, activity, True), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("is_multi_label", "activation"), [(False, jax.nn.softmax), (True, jax.nn.sigmoid)]
)
def test_combined_logits_match_combined_probabilities(is_multi_label, activation):
    logits = np.float32([[2, -1, 30], [0, 3, -30], [-4, 1, 5]])
    activity = np.float32([[1e-3, 1], [9e-4, 0.5], [0, 1e-6]])
    np.testing.assert_allclose(
        activation(combine_crop_logits(logits, activity, is_multi_label)),
        combine_crops(activation(logits), activity, is_multi_label),
        atol=1e-5,
    )
    single_crop_logits = combine_crop_logits(logits[:1], activity[:1], is_multi_label)
    np.testing.assert_allclose(single_crop_logits, logits[0], atol=1e-4)


def test_center_crop_scores_are_renamed_only_next_to_whole_frame_scores():
    center_crop = {"top_1": 0.5, "probe_sync": 0.2, "test_crops": 1}
    whole_frame = {"top_1": 0.7, "center_crop_top_1": 0.6, "test_views": "whole_frame"}
    assert select_comparable_metrics([center_crop]) == [{"top_1": 0.5, "probe_sync": 0.2}]
    assert select_comparable_metrics([center_crop, whole_frame, {"map": 0.1}]) == [
        {"center_crop_top_1": 0.5, "probe_sync": 0.2},
        {"top_1": 0.7, "center_crop_top_1": 0.6},
        {"map": 0.1},
    ]
