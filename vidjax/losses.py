"""Losses and their accuracy metrics, as pure functions of arrays.

The losses do not reduce over the batch: they return one value per video.
"""

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import ArrayLike

from vidjax.numerics.vectors import l2_normalize

MULTI_LABEL_LOSS_TYPES = ("logistic", "hinge", "softmax")
NORM_EPSILON = 1e-6
"""The `epsilon` of `l2_normalize` for embeddings and projections in a loss."""

_SQUARED_NORM_EPSILON = 1e-12
"""Keeps the gradient of the Euclidean norm finite at zero."""


def ranking_loss(scores: Array, labels: Array, margin: float = 0.5) -> Array:
    """Computes TransRank's margin ranking loss.

    In the column of its own transformation, each clip must outscore every clip with a different
    label. Only clips of the same video are compared, so the video's intrinsic speed cancels.

    Args:
        scores: The scores of N clips for M transformations, of shape [..., N, M].
        labels: Each clip's transformation index, of shape [..., N].
        margin: The score difference at which a pair's loss reaches zero.

    Returns:
        The mean hinge loss over pairs, of shape [...]. It is zero if all labels are equal.
    """
    margins, pair_mask = compute_pairwise_margins(scores, labels)
    return _pairwise_hinge_loss(margins, pair_mask, margin)


def ranking_accuracy(scores: Array, labels: Array) -> Array:
    """Computes the fraction of the pairs of `ranking_loss` that are ordered correctly.

    Args:
        scores: The scores of N clips for M transformations, of shape [..., N, M].
        labels: Each clip's transformation index, of shape [..., N].

    Returns:
        An array of shape [...]. A tie counts as 0.5, which is also the chance level.
    """
    margins, pair_mask = compute_pairwise_margins(scores, labels)
    return _average_over_pairs(compute_pairwise_accuracy(margins), pair_mask, default=0.5)


def order_loss(scores: Array, targets: Array, margin: float = 0.5) -> Array:
    """Computes a pairwise hinge loss that orders scores as continuous targets are ordered.

    Args:
        scores: One score per clip, of shape [..., N].
        targets: One target per clip, of shape [..., N].
        margin: The score difference at which a pair's loss reaches zero.

    Returns:
        The mean loss over pairs, of shape [...].
    """
    return _pairwise_hinge_loss(_subtract_pairwise(scores), _subtract_pairwise(targets) > 0, margin)


def order_accuracy(scores: Array, targets: Array) -> Array:
    """Computes the fraction of the pairs of `order_loss` that are ordered correctly.

    Args:
        scores: One score per clip, of shape [..., N].
        targets: One target per clip, of shape [..., N].

    Returns:
        An array of shape [...]. A tie counts as 0.5.
    """
    accuracies = compute_pairwise_accuracy(_subtract_pairwise(scores))
    return _average_over_pairs(accuracies, _subtract_pairwise(targets) > 0, default=0.5)


def classification_loss(scores: Array, labels: Array) -> Array:
    """Computes the softmax cross-entropy of each clip against an integer label (TransCls).

    Args:
        scores: The logits of N clips for M classes, of shape [..., N, M].
        labels: Class indices that broadcast to shape [..., N].

    Returns:
        The mean loss over clips, of shape [...].
    """
    labels = jnp.broadcast_to(labels, scores.shape[:-1])
    return -jnp.take_along_axis(jax.nn.log_softmax(scores), labels[..., None], -1).mean((-2, -1))


def cross_entropy_loss(
    scores: Array, labels: Array, multi_label: bool, smoothing: float = 0.0
) -> Array:
    """Computes the cross-entropy against multi-hot or soft labels.

    Args:
        scores: Logits of shape [..., C].
        labels: Multi-hot or soft labels of shape [..., C].
        multi_label: If True, sums a binary cross-entropy per class instead of using a softmax.
        smoothing: The label smoothing factor.

    Returns:
        An array of shape [...].
    """
    labels = labels.astype(scores.dtype)
    if multi_label:
        targets = labels + smoothing * (1 / labels.shape[-1] - labels)
        return optax.sigmoid_binary_cross_entropy(scores, targets).sum(-1)
    return optax.softmax_cross_entropy(scores, optax.smooth_labels(labels, smoothing))


def multi_label_loss(
    loss_type: str, scores: Array, labels: Array, class_mask: Array | None = None
) -> Array:
    """Computes one of the YouTube-8M losses.

    Args:
        loss_type: One of `MULTI_LABEL_LOSS_TYPES`. "logistic" and "hinge" sum a binary loss over
            the classes. "softmax" divides the target probability equally among the labels.
        scores: Logits of shape [..., C].
        labels: Multi-hot labels of shape [..., C].
        class_mask: Shape [..., C], True for the classes that "logistic" and "hinge" include.
            None includes all.

    Returns:
        An array of shape [...].
    """
    if loss_type == "softmax":
        return optax.softmax_cross_entropy(scores, labels / labels.sum(-1, keepdims=True).clip(1))
    margins = jnp.where(labels, scores, -scores)
    class_losses = jax.nn.relu(1 - margins) if loss_type == "hinge" else jax.nn.softplus(-margins)
    if class_mask is not None:
        class_losses = jnp.where(class_mask, class_losses, 0)
    return class_losses.sum(-1)


def info_nce_loss(positives: Array, negatives: Array, temperature: float) -> Array:
    """Computes the InfoNCE contrastive loss.

    Args:
        positives: Each query's similarity to its positive, of shape [B].
        negatives: Each query's similarities to K negatives, of shape [B, K]. -inf masks one.
        temperature: The softmax temperature.

    Returns:
        An array of shape [B].
    """
    logits = jnp.concatenate([positives[:, None], negatives], axis=1) / temperature
    return jax.nn.logsumexp(logits, axis=1) - logits[:, 0]


def triplet_loss(anchors: Array, positives: Array, negatives: Array, margin: float = 0.5) -> Array:
    """Computes the triplet margin loss on Euclidean distances.

    Args:
        anchors: Embeddings of shape [..., D].
        positives: Embeddings of shape [..., D].
        negatives: Embeddings of shape [..., D].
        margin: How much closer to the anchor the positive must be than the negative.

    Returns:
        An array of shape [...].
    """
    positive_distances = _compute_safe_norm(anchors - positives)
    negative_distances = _compute_safe_norm(anchors - negatives)
    return jax.nn.relu(positive_distances - negative_distances + margin)


def similarity_triplet_loss(positives: Array, negatives: Array, margin: float = 0.5) -> Array:
    """Computes ViSiL's triplet loss on similarities.

    Args:
        positives: Each anchor's similarity to its positive, of shape [B].
        negatives: Each anchor's similarity to its negative, of shape [B].
        margin: The similarity difference at which the loss reaches zero.

    Returns:
        An array of shape [B].
    """
    return jax.nn.relu(negatives - positives + margin)


def similarity_regularization_loss(outputs: Array, valid_shapes: Array) -> Array:
    """Sums the amounts by which ViSiL's unclipped similarities exceed the range [-1, 1].

    Args:
        outputs: Padded similarity matrices of shape [B, X, Y].
        valid_shapes: Each matrix's unpadded row and column counts, of shape [B, 2].

    Returns:
        An array of shape [B].
    """
    row_mask, column_mask = (
        jnp.arange(size) < valid_shapes[:, axis, None]
        for axis, size in enumerate(outputs.shape[1:])
    )
    excess = jax.nn.relu(jnp.abs(outputs) - 1)
    return excess.sum((1, 2), where=row_mask[:, :, None] & column_mask[:, None])


def alignment_loss(moments: Array, source_moments: ArrayLike) -> Array:
    """Computes ViTTA's feature alignment loss for one layer.

    Args:
        moments: The test data's per-channel means and variances, of shape [2, C].
        source_moments: The training data's per-channel means and variances, of shape [2, C].

    Returns:
        A scalar: the sum of the mean absolute errors of the means and of the variances.
    """
    return jnp.abs(moments - source_moments).mean(-1).sum(-1)


def consistency_loss(probabilities: Array) -> Array:
    """Computes ViTTA's prediction consistency loss.

    Args:
        probabilities: The class probabilities of V views, of shape [..., V, C].

    Returns:
        The mean L1 distance of a view from the mean over views, of shape [...].
    """
    return jnp.abs(probabilities - probabilities.mean(-2, keepdims=True)).sum(-1).mean(-1)


def simsiam_loss(predictions: Array, projections: Array) -> Array:
    """Computes the negative cosine between each view's prediction and the other's projection.

    Args:
        predictions: The predictor's outputs for two views, of shape [B, 2, D].
        projections: The projector's outputs, of shape [B, 2, D]. They receive no gradient.

    Returns:
        The mean over both views, of shape [B].
    """
    targets = jax.lax.stop_gradient(l2_normalize(projections[:, ::-1], NORM_EPSILON))
    return -(l2_normalize(predictions, NORM_EPSILON) * targets).sum(-1).mean(-1)


def compute_embedding_std(embeddings: Array) -> Array:
    """Computes the root mean square distance of L2-normalized embeddings from their mean.

    Args:
        embeddings: Shape [..., D].

    Returns:
        A scalar in [0, 1]. Zero indicates representation collapse.
    """
    unit_vectors = l2_normalize(embeddings, NORM_EPSILON).reshape(-1, embeddings.shape[-1])
    return jnp.sqrt(unit_vectors.var(0).sum())


def compute_pairwise_margins(scores: Array, labels: Array) -> tuple[Array, Array]:
    """Computes the score difference of every pair of clips.

    Args:
        scores: The scores of N clips for M transformations, of shape [..., N, M].
        labels: Each clip's transformation index, broadcastable to shape [..., N].

    Returns:
        The margins and the pair mask, both of shape [..., N, N]. Entry (i, j) holds
        `scores[i, labels[i]] - scores[j, labels[i]]`, and whether `labels[i] != labels[j]`.
    """
    labels = jnp.broadcast_to(labels, scores.shape[:-1])
    column_scores = jnp.take_along_axis(scores.swapaxes(-1, -2), labels[..., None], -2)
    target_scores = jnp.diagonal(column_scores, axis1=-2, axis2=-1)
    return target_scores[..., None] - column_scores, _subtract_pairwise(labels) != 0


def compute_pairwise_accuracy(margins: Array) -> Array:
    """Maps positive margins to 1, negative margins to 0 and ties to 0.5.

    Args:
        margins: Score differences of any shape, which the result also has.
    """
    return (jnp.sign(margins) + 1) / 2


def _compute_safe_norm(vectors: Array) -> Array:
    return jnp.sqrt(jnp.square(vectors).sum(-1) + _SQUARED_NORM_EPSILON)


def _subtract_pairwise(values: Array) -> Array:
    return values[..., :, None] - values[..., None, :]


def _pairwise_hinge_loss(margins: Array, pair_mask: Array, target_margin: float) -> Array:
    return _average_over_pairs(jax.nn.relu(target_margin - margins), pair_mask, default=0.0)


def _average_over_pairs(values: Array, pair_mask: Array, default: float) -> Array:
    """Returns the masked mean over the last two axes, or `default` where the mask is empty."""
    pair_count = pair_mask.sum((-2, -1))
    mean = jnp.where(pair_mask, values, 0).sum((-2, -1)) / pair_count.clip(1)
    return jnp.where(pair_count, mean, default)
