"""Tests for evaluation metrics, reducers and probe sampling."""

import numpy as np
import pytest

from data_pipelines.metadata import Video
from vidjax.evaluation.classification import AccuracyReducer
from vidjax.evaluation.collapse import CollapseReducer
from vidjax.evaluation.metrics import average_precision, wilson_interval
from vidjax.evaluation.temporal_probes import ProbeReducer, sample_probe_frames
from vidjax.models import InputSpec, ModelSpec


def test_average_precision_matches_worked_examples():
    is_relevant = np.array([1, 0, 1, 0])
    scores = np.array([4.0, 3, 2, 1])
    assert average_precision(scores, is_relevant) == pytest.approx((1 + 2 / 3) / 2)
    assert average_precision(np.zeros(4), is_relevant) == 0.5


def test_wilson_interval_matches_reference_values():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(1.0, 10) == pytest.approx((0.7225, 1), abs=1e-4)


def test_accuracy_reducer_matches_worked_example():
    def make_outputs(predictions, labels):
        return 0.1 + 0.7 * np.eye(3)[predictions], np.eye(4, 3, dtype=bool)[labels]

    reducer = AccuracyReducer(ModelSpec("any", classes=("a", "b", "c")))
    reducer.add("train", make_outputs(predictions=[0, 1], labels=[0, 1]))
    reducer.add("eval", make_outputs(predictions=[0, 0, 0], labels=[0, 0, 0]))
    reducer.add("eval", make_outputs(predictions=[2, 1], labels=[1, 3]))  # 3 means unlabeled.
    metrics = reducer.result()
    expected = {
        "top_1": 0.75,
        "top_5": 1,
        "balanced_accuracy": 0.5,
        "majority_baseline": 0.75,
        "generalisation_gap": 0.25,
        "labelled_videos": 4,
    }
    assert metrics.items() >= expected.items()
    assert metrics["confusion"].rows == [("a", 3, 0, 0), ("b", 0, 0, 1), ("c", 0, 0, 0)]
    assert [row[:3] for row in metrics["per_class"].rows] == [("a", 3, 1), ("b", 1, 0)]


def test_collapse_reducer_distinguishes_distinct_from_collapsed_embeddings():
    def compute_metrics(embedding_pairs):
        reducer = CollapseReducer()
        reducer.add("eval", embedding_pairs)
        return list(reducer.result().values())

    assert compute_metrics(np.eye(4)[:, None].repeat(2, 1)) == pytest.approx([1, 0.75**0.5])
    assert compute_metrics(np.full((4, 2, 4), 0.5)) == pytest.approx([0, 0], abs=1e-6)


def test_probe_reducer_exceeds_chance_only_when_features_are_informative():
    rng = np.random.default_rng(0)
    reducer = ProbeReducer()
    for split in "train", "eval":
        noise = rng.normal(size=(200, 4, 16)).astype(np.float32)
        reducer.add(split, {"informative": 1e-3 * (noise + 6 * np.eye(4, 16)), "noise": noise})
    assert reducer.result() == pytest.approx({"informative": 1, "noise": 0.25}, abs=0.05)


def test_sample_probe_frames_returns_motion_sync_and_order_clips():
    video = Video("a", 500, 25.0, (8, 8), (8, 8), "", ())
    spec = InputSpec(frames=8, interval=0.08, size=8, short_side=8, modality="rgb")
    clips = sample_probe_frames(video, spec, np.random.default_rng(0))
    uniform, palindromic, shuffled, irregular, anchor, *shifted, earlier, later = clips
    assert set(np.diff(uniform)) == {4}
    assert np.diff(palindromic).tolist() == [4] * 4 + [-4] * 3
    assert sorted(shuffled) == uniform.tolist() != shuffled.tolist()
    assert 0 < np.diff(irregular).min() < np.diff(irregular).max()
    assert [set(clip - anchor) for clip in shifted] == [{shift} for shift in range(-6, 7, 2)]
    assert earlier.max() < later.min()
