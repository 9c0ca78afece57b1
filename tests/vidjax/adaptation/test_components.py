"""Tests the components of adaptation that need no trained model."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers.visil import make_scene
from vidjax import losses
from vidjax.adaptation.class_balance import (
    compute_discrepancy,
    compute_normalized_entropy,
    init_statistics,
    is_stream_balanced,
    update_statistics,
)
from vidjax.adaptation.config import SAMPLING_STRATEGIES, make_adaptation_config
from vidjax.adaptation.corruptions import CORRUPTION_STRENGTHS, FrameSequence, corrupt_frames
from vidjax.adaptation.moment_matching import compute_transport_matrix
from vidjax.adaptation.shift_detector import ShiftDetector
from vidjax.adaptation.source_statistics import list_normalization_layers
from vidjax.adaptation.stream import make_stream
from vidjax.adaptation.views import sample_view_indices
from vidjax.adaptation.vitta import compute_prediction_diversity
from vidjax.inference.activation_moments import get_stage_index, pool_moments
from vidjax.models import InputSpec, ModelSpec, VideoNetwork
from vidjax.models.backbones.swin import WindowAttention


def apply_corruption(frames, name, severity=5, frame_indices=(20, 21, 29), seed=0):
    sequence = FrameSequence(frames.__getitem__, len(frames), 25.0)
    return np.array(list(corrupt_frames(sequence, list(frame_indices), name, severity, [seed])))


@pytest.mark.parametrize("name", CORRUPTION_STRENGTHS)
def test_corruption_is_deterministic_and_increases_with_severity(name):
    frames = make_scene(0, 3, size=(121, 161))
    outputs = [apply_corruption(frames, name, severity) for severity in (1, 3, 5)]
    errors = [np.abs(x.astype(float) - frames[[20, 21, 29]]).mean() for x in outputs]
    assert outputs[0].dtype == np.uint8 and 0 < errors[0] < errors[1] < errors[2]
    np.testing.assert_array_equal(apply_corruption(frames, name), outputs[2])
    np.testing.assert_array_equal(
        apply_corruption(frames, name, frame_indices=[21])[0], outputs[2][1]
    )
    assert apply_corruption(frames[:1, :9, :11], name, frame_indices=[0]).shape == (1, 9, 11, 3)


def test_h265_keeps_heap_intact_when_frames_are_narrow():
    script = """
import numpy as np
from vidjax.adaptation.corruptions import FrameSequence, corrupt_frames
for size in (9, 11), (24, 32), (40, 48), (100, 40):
    frames = np.random.default_rng(0).integers(0, 255, (30, *size, 3), np.uint8)
    list(corrupt_frames(FrameSequence(frames.__getitem__, 30, 25.0), [29], "h265_abr", 5, [0]))
"""
    heap_checks = {"LD_PRELOAD": "libc_malloc_debug.so.0", "MALLOC_CHECK_": "3"}
    result = subprocess.run([sys.executable, "-c", script], env=os.environ | heap_checks)
    assert result.returncode == 0


def test_corruptions_have_expected_strength_when_severity_is_five():
    gray = np.full((30, 64, 64, 3), 128, np.uint8)
    assert np.mean(apply_corruption(gray, "pepper") == 0) == pytest.approx(0.5, abs=0.02)
    assert np.mean(apply_corruption(gray, "salt") == 255) == pytest.approx(0.5, abs=0.02)
    assert np.mean(apply_corruption(gray, "impulse") != 128) == pytest.approx(0.27, abs=0.02)
    assert np.mean(np.abs(apply_corruption(gray, "gauss") - 128.0) < 97) == pytest.approx(
        0.683, abs=0.02
    )
    assert apply_corruption(gray, "shot").std() == pytest.approx(255 * (0.5 / 15) ** 0.5, rel=0.05)
    ramp = gray * 0 + np.arange(30, dtype=np.uint8)[:, None, None, None] * 8
    assert apply_corruption(ramp, "motion", frame_indices=[15]).mean() == 8 * np.mean(range(4, 26))
    assert (apply_corruption(gray, "gauss") != apply_corruption(gray, "gauss", seed=1)).any()


def test_losses_match_hand_computed_values():
    assert losses.alignment_loss(jnp.array([[1, -1], [2, 5]]), np.array([[0, 2], [2, 4]])) == 2.5
    assert losses.consistency_loss(jnp.array([[0.75, 0.25], [0.25, 0.75]])) == 0.5
    np.testing.assert_allclose(pool_moments(np.float32([[[0], [1]], [[4], [3]]])), [[2], [6]])


def test_transport_matrix_produces_target_covariance():
    covariance, target_covariance = (
        np.cov(x) for x in np.random.default_rng(0).standard_normal((2, 6, 30))
    )
    matrix = compute_transport_matrix(jnp.asarray(covariance), target_covariance)
    np.testing.assert_allclose(matrix.T @ covariance @ matrix, target_covariance, atol=0.03)
    np.testing.assert_allclose(
        compute_transport_matrix(jnp.asarray(covariance), covariance), np.eye(6), atol=1e-4
    )


def test_prediction_diversity_is_zero_when_one_class_dominates():
    class_counts = [0] * 10, [11, 1] + [0] * 8, [3, 3, 2, 2, 1, 1] + [0] * 4, [12, 0], [7, 5]
    assert [compute_prediction_diversity(jnp.array(counts, float)) for counts in class_counts] == [
        0,
        0,
        1,
        0,
        1,
    ]


def accumulate_statistics(means, variances):
    statistics = init_statistics(variances.shape[1])
    for video_count, (mean, variance) in enumerate(zip(means, variances, strict=True), 1):
        statistics = update_statistics(statistics, mean, variance, 1 / video_count)
    return statistics


def accumulate_stream(labels, gain=1.0, outlier_gain=1.0):
    """Each of 4 classes doubles the variance of its own 50 channels. The source variance is 1."""
    is_selected = np.arange(200) % 4 == np.array(labels)[:, None]
    noise = np.random.default_rng(0).uniform(0.7, 1.3, is_selected.shape)
    variances = gain * noise * (1 + is_selected) / 1.25
    variances[-1, :20] *= outlier_gain
    return accumulate_statistics(0 * variances, variances)


def compute_stream_discrepancy(labels, **options):
    return compute_discrepancy(accumulate_stream(labels, **options))


def test_update_statistics_pools_moments_of_all_videos():
    values = np.random.default_rng(0).normal(np.arange(7)[:, None, None], 2, (7, 11, 3))
    statistics = accumulate_statistics(values.mean(1), values.var(1))
    np.testing.assert_allclose(statistics["mean"], values.mean((0, 1)))
    np.testing.assert_allclose(statistics["variance"], values.var((0, 1)))


def test_discrepancy_grows_with_class_imbalance_and_ignores_common_gain():
    balanced, two_classes, one_class = (
        compute_stream_discrepancy(labels * 25) for labels in ([0, 1, 2, 3], [0, 1] * 2, [0] * 4)
    )
    assert balanced < 0.01 and 0.25 < two_classes < one_class
    assert compute_stream_discrepancy([0, 1, 2, 3] * 25, gain=0.1) == pytest.approx(balanced)


def test_serial_correlation_separates_class_ordered_from_shuffled_stream():
    labels = np.repeat(np.arange(4), 25)
    shuffled_labels = np.random.default_rng(0).permutation(labels)
    assert accumulate_stream(labels)["serial_correlation"] > 0.4
    assert abs(accumulate_stream(shuffled_labels)["serial_correlation"]) < 0.15


CONFIDENT_PREDICTIONS = 0.02 + 0.92 * np.eye(4)


@pytest.mark.parametrize(
    ("discrepancy", "serial_correlation", "predictions", "expected"),
    [
        (0.4, 0.0, CONFIDENT_PREDICTIONS, True),
        (0.4, 0.2, CONFIDENT_PREDICTIONS, False),  # The classes come one after another.
        (0.6, 0.0, CONFIDENT_PREDICTIONS, False),
        (0.4, 0.0, CONFIDENT_PREDICTIONS[:2], False),  # Half of the classes are missing.
        (0.1, 0.0, CONFIDENT_PREDICTIONS[:2], True),
        (0.1, 0.0, 0.24 + 0.04 * np.eye(4), False),  # Matching has removed the class.
    ],
)
def test_is_stream_balanced_combines_variances_and_predictions(
    discrepancy, serial_correlation, predictions, expected
):
    def make_statistics(discrepancy):
        variance = np.exp(np.sqrt(discrepancy) * np.array([-1, 1]))
        return {"variance": variance, "scatter": 1.0, "serial_correlation": serial_correlation}

    memory = {
        "videos": 100,
        "unmatched": make_statistics(3.0),
        "matched": make_statistics(discrepancy),
        "predictions": {
            "probabilities": predictions.mean(0),
            "entropy": compute_normalized_entropy(predictions[0]),
        },
    }
    assert is_stream_balanced(memory) == expected


def test_discrepancy_stays_large_when_single_class_stream_has_outlier():
    assert compute_stream_discrepancy([0] * 100, outlier_gain=100) > 1


def test_view_indices_match_paper_when_clip_spans_video():
    spec = InputSpec(16, 60.0, 8, 8, "rgb")
    rng = np.random.default_rng(0)
    indices = sample_view_indices(spec, np.arange(100) / 25, 2, "even", rng)
    np.testing.assert_array_equal(indices[:, [0, 1, 15]], [[0, 6, 93], [5, 11, 98]])
    for sampling, length in np.ndindex(len(SAMPLING_STRATEGIES), 20):
        indices = sample_view_indices(
            spec, np.arange(length + 1) / 25, 3, SAMPLING_STRATEGIES[sampling], rng
        )
        assert indices.shape == (3, 16) and 0 <= indices.min() <= indices.max() <= length


@pytest.mark.parametrize(("backbone", "aligned_layer_count"), [("tanet_50", 29), ("swin_b", 42)])
def test_aligned_layer_count_matches_paper(backbone, aligned_layer_count):
    network = VideoNetwork(ModelSpec(backbone, {}, InputSpec(16, 1.0, 224, 256, "rgb")))
    shapes = jax.eval_shape(network.init, jax.random.key(0), jnp.zeros((1, 16, 224, 224, 3)))
    names = list_normalization_layers(
        network, shapes["params"], {"batch_stats": shapes.get("batch_stats", {})}
    )
    assert sum(get_stage_index(name) in (3, 4) for name in names) == aligned_layer_count


def test_swin_attention_stays_within_shifted_windows():
    x = jax.random.normal(jax.random.key(0), (1, 2, 14, 10, 8))
    attention = WindowAttention(is_shifted=True)
    variables = attention.init(jax.random.key(1), x)
    for row, rows in (0, range(3)), (3, range(3, 10)), (13, range(10, 14)):
        gradient = jax.grad(lambda x, row=row: attention.apply(variables, x)[0, 0, row, 0, 0])(x)
        expected = np.zeros((2, 14, 10), bool)
        expected[:, rows, :3] = True
        np.testing.assert_array_equal(np.abs(gradient[0]).sum(-1) > 0, expected)


def assign_clusters(means, seed=0):
    detector = ShiftDetector.create_empty(64)
    rng = np.random.default_rng(seed)
    return [detector.assign_cluster(mean + rng.standard_normal(64) / 8, 1.5) for mean in means]


def test_shift_detector_ignores_clean_videos_and_separates_shifts():
    clean, first_shift, second_shift = np.zeros(64), *(3 * np.eye(64)[:2])
    assert assign_clusters([clean] * 3000) == [None] * 3000
    assignments = assign_clusters([first_shift, clean, second_shift] * 20)
    assert not any(assignments[1::3]) and all(assignments[::3])
    assert (
        len({assignment.cluster_index for assignment in assignments[::3]})
        == len({assignment.cluster_index for assignment in assignments[2::3]})
        == 1
    )
    assert assignments[0].cluster_index != assignments[2].cluster_index


def test_shift_detector_activates_slowly_and_deactivates_quickly_when_shift_is_subtle():
    assignments = assign_clusters([0.8 * np.eye(64)[0]] * 60 + [np.zeros(64)] * 60)
    assert not any(assignments[:8]) and all(assignments[20:60])
    assert sum(map(bool, assignments[60:])) <= 3


def test_make_stream_shuffles_orders_repeats_and_switches():
    class Video:
        def __init__(self, index):
            self.id, self.labels = f"v{5 * index}", (str(index % 2),)

    def make_columns(corruption="jpeg", **overrides):
        overrides = {
            f"stream.{key}": value
            for key, value in (overrides | {"corruption": corruption}).items()
        }
        items = make_stream(
            [*map(Video, range(6))], corruption, make_adaptation_config("vitta", overrides)
        )
        return [list(column) for column in zip(*items, strict=True)]

    assert sorted(make_columns()[0]) == make_columns(order="name")[0] != make_columns()[0]
    assert make_columns(order="class")[0] == [0, 2, 4, 1, 3, 5]
    assert make_columns(switch=2)[1] == ["jpeg", "jpeg", "none", "none", "jpeg", "jpeg"]
    videos, names = make_columns("random", videos=120)
    assert np.bincount(videos).tolist() == [20] * 6 and set(names) == set(CORRUPTION_STRENGTHS)
