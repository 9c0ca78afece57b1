"""NeXtVLAD (Lin, Xiao and Fan, 2018), with squeeze-and-excitation context gating."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from data_pipelines.common.arithmetic import ceil_divide
from vidjax.models.layers.norm import BatchNorm
from vidjax.models.youtube8m.aggregators import NORM_EPSILON, WeightedSteps, apply_dense
from vidjax.numerics.vectors import l2_normalize

_EXPANSION_FACTOR = 2
_GATE_REDUCTION_FACTOR = 8


class GroupedVLAD(nn.Module):
    """Sums each cluster's residuals over frames and groups, weighted by attention and assignment.

    Attributes:
        cluster_count: The number of clusters.
        group_count: The number of groups into which each expanded frame is split.
    """

    cluster_count: int
    group_count: int

    @nn.compact
    def __call__(self, x: Array, mask: Array, use_batch_stats: bool) -> Array:
        """Returns descriptors of shape [B, ceil(2 * D / group_count) * cluster_count].

        Args:
            x: Frame features of shape [B, T, D].
            mask: A boolean array of shape [B, T] that is False for padding.
            use_batch_stats: Whether batch normalization uses the statistics of this batch.
        """
        batch_size = x.shape[0]
        group_dim = ceil_divide(_EXPANSION_FACTOR * x.shape[-1], self.group_count)
        x = apply_dense(x, group_dim * self.group_count, "expansion", use_bias=True)
        attention = nn.sigmoid(apply_dense(x, self.group_count, "attention", use_bias=True))
        attention = attention * mask[..., None]
        logits = apply_dense(x, self.group_count * self.cluster_count, "assignment")
        logits = BatchNorm(name="assignment_norm")(logits, use_batch_stats, mask)
        assignments = nn.softmax(logits.reshape(batch_size, -1, self.cluster_count))
        assignments *= attention.reshape(batch_size, -1, 1)
        centers = self.param(
            "centres", nn.initializers.lecun_normal(), (group_dim, self.cluster_count)
        )
        sums = jnp.einsum("bnd,bnk->bdk", x.reshape(batch_size, -1, group_dim), assignments)
        residuals = sums - assignments.sum(1, jnp.float32, keepdims=True) * centers
        descriptors = l2_normalize(residuals, NORM_EPSILON, axis=1).reshape(batch_size, -1)
        return BatchNorm(name="norm")(descriptors.astype(x.dtype), use_batch_stats)


class NeXtVLAD(nn.Module):
    """A `GroupedVLAD` per modality, followed by a hidden layer and a context gate.

    Attributes:
        cluster_count: The number of RGB clusters. Audio has half as many.
        group_count: The number of RGB groups. Audio has half as many.
        hidden_dim: The dimension of the hidden layer.
        rgb_dim: The number of leading input features that are RGB. The rest are audio.
        dropout_rate: The dropout rate before the hidden layer.
    """

    cluster_count: int
    group_count: int
    hidden_dim: int
    rgb_dim: int
    dropout_rate: float

    @nn.compact
    def __call__(
        self, x: Array, mask: Array, use_batch_stats: bool, use_dropout: bool
    ) -> WeightedSteps:
        """Returns one step, with features of shape [B, 1, hidden_dim].

        Args:
            x: Frame features of shape [B, T, D].
            mask: A boolean array of shape [B, T] that is False for padding.
            use_batch_stats: Whether batch normalization uses the statistics of this batch.
            use_dropout: Whether to apply dropout.
        """
        rgb_vlad = GroupedVLAD(self.cluster_count, self.group_count, name="rgb")
        descriptors = [rgb_vlad(x[..., : self.rgb_dim], mask, use_batch_stats)]
        if x.shape[-1] > self.rgb_dim:
            audio_vlad = GroupedVLAD(
                ceil_divide(self.cluster_count, 2), ceil_divide(self.group_count, 2), name="audio"
            )
            descriptors.append(audio_vlad(x[..., self.rgb_dim :], mask, use_batch_stats))
        x = jnp.concatenate(descriptors, axis=1)
        x = nn.Dropout(self.dropout_rate, deterministic=not use_dropout)(x)
        x = apply_dense(x, self.hidden_dim, "hidden")
        x = BatchNorm(name="hidden_norm")(x, use_batch_stats)
        gate = apply_dense(x, ceil_divide(self.hidden_dim, _GATE_REDUCTION_FACTOR), "squeeze")
        gate = nn.relu(BatchNorm(name="squeeze_norm")(gate, use_batch_stats))
        return WeightedSteps.from_pooled(x * nn.sigmoid(apply_dense(gate, self.hidden_dim, "gate")))
