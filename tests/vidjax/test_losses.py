"""Tests for the losses, against values derived by hand."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vidjax import losses

LABELS = jnp.arange(3)
SCORES = jnp.array([[1.0, 0.2, 0.0], [0.8, 0.9, 0.3], [-1.0, 1.0, 0.3]])


def test_ranking_loss_and_accuracy_match_worked_example():
    # Margins per column: (0.2, 2.0), (0.7, -0.1), (0.3, 0.0). Hinge losses: 0.3, 0.6, 0.2 and 0.5.
    assert losses.ranking_loss(SCORES, LABELS, margin=0.5) == pytest.approx(1.6 / 6)
    assert losses.ranking_accuracy(SCORES, LABELS) == pytest.approx(4.5 / 6)


def test_ranking_loss_equals_margin_and_accuracy_is_chance_when_scores_are_constant():
    scores = jnp.full((2, 3, 3), 7.0)
    actual_loss = losses.ranking_loss(scores, LABELS, margin=0.3)
    np.testing.assert_allclose(actual_loss, [0.3, 0.3], rtol=1e-6)
    np.testing.assert_allclose(losses.ranking_accuracy(scores, LABELS), [0.5, 0.5])


def test_ranking_loss_is_invariant_to_per_video_column_bias():
    def compute_loss(bias):
        return losses.ranking_loss(SCORES + bias, LABELS)

    assert compute_loss(jnp.array([5.0, -2.0, 0.5])) == pytest.approx(1.6 / 6, abs=1e-6)
    np.testing.assert_allclose(jax.grad(compute_loss)(jnp.zeros(3)), 0, atol=1e-7)


def test_ranking_loss_and_gradient_are_zero_when_all_labels_are_equal():
    loss, gradient = jax.value_and_grad(losses.ranking_loss)(SCORES, jnp.ones(3, int))
    assert loss == 0
    np.testing.assert_array_equal(gradient, 0)


@settings(max_examples=25)
@given(st.integers(0, 2**32 - 1))
def test_ranking_loss_matches_paper_formula(seed):
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(2, 5, 4))
    labels = rng.integers(4, size=(2, 5))
    expected = []
    for video_scores, video_labels in zip(scores, labels, strict=True):
        hinge_losses = [
            max(0, video_scores[j, video_labels[i]] - video_scores[i, video_labels[i]] + 0.5)
            for i, j in itertools.product(range(5), repeat=2)
            if video_labels[i] != video_labels[j]
        ]
        expected.append(np.mean(hinge_losses or 0))
    actual = losses.ranking_loss(jnp.array(scores), jnp.array(labels))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_classification_loss_normalizes_each_row():
    scores = jnp.log(jnp.array([[0.5, 0.5], [0.75, 0.25]])) + jnp.array([[3.0], [-1.0]])
    expected = (np.log(2) + np.log(4)) / 2
    assert losses.classification_loss(scores, jnp.arange(2)) == pytest.approx(expected)


def test_order_loss_and_accuracy_match_worked_example():
    scores = jnp.array([0.0, 1.0, 0.8])
    targets = jnp.array([-0.2, 0.1, 0.3])
    # The margins of the clips with the larger targets are 1.0, 0.8 and -0.2.
    assert losses.order_loss(scores, targets, margin=0.5) == pytest.approx(0.7 / 3)
    assert losses.order_accuracy(scores, targets) == pytest.approx(2 / 3)


def test_info_nce_loss_matches_worked_example():
    negatives = jnp.array([[0.5, -jnp.inf, 0.0]])
    actual = losses.info_nce_loss(jnp.array([0.5]), negatives, temperature=0.5)
    assert actual[0] == pytest.approx(-np.log(np.e / (np.e + np.e + 1)))


def test_triplet_loss_uses_unsquared_distances_and_has_finite_gradient_at_zero():
    anchors = jnp.zeros((3, 2))
    positives = jnp.array([[3.0, 4], [0, 1], [0, 0]])
    negatives = jnp.array([[0.0, 2], [0, 9], [0, 0]])
    np.testing.assert_allclose(losses.triplet_loss(anchors, positives, negatives), [3.5, 0, 0.5])
    gradient = jax.grad(lambda x: losses.triplet_loss(x, positives, negatives).sum())(anchors)
    assert np.isfinite(gradient).all()


def test_simsiam_loss_pairs_opposite_views_and_stops_target_gradient():
    predictions = jnp.array([[[2.0, 0], [0, 1]]])
    projections = jnp.array([[[3.0, 4], [5, 0]]])
    compute_loss_and_gradient = jax.value_and_grad(lambda x: losses.simsiam_loss(predictions, x)[0])
    loss, gradient = compute_loss_and_gradient(projections)
    assert loss == pytest.approx(-(1 + 0.8) / 2)
    np.testing.assert_array_equal(gradient, 0)


@pytest.mark.parametrize(
    ("labels", "multi_label", "smoothing", "expected"),
    [
        ([True, False], False, 0.0, -np.log(0.75)),
        ([True, False], False, 0.2, -0.9 * np.log(0.75) - 0.1 * np.log(0.25)),
        ([True, True], True, 0.0, -np.log(0.75 * 0.5)),
    ],
)
def test_cross_entropy_loss_matches_worked_example(labels, multi_label, smoothing, expected):
    scores = jnp.log(jnp.array([3.0, 1.0]))
    actual = losses.cross_entropy_loss(scores, jnp.array(labels), multi_label, smoothing=smoothing)
    assert actual == pytest.approx(expected)


def test_embedding_std_ranges_from_zero_to_one():
    collinear = jnp.array([[1.0, 2], [2, 4]])
    isotropic = jnp.array([[1.0, 0], [-5, 0], [0, 2], [0, -1]])
    assert losses.compute_embedding_std(collinear) == pytest.approx(0, abs=1e-6)
    assert losses.compute_embedding_std(isotropic) == pytest.approx(1)
