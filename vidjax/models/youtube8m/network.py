"""The YouTube-8M network: feature normalization, temporal aggregation and a class head."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from vidjax.models.spec import FeatureSpec, ModelSpec
from vidjax.models.youtube8m.aggregators import (
    NORM_EPSILON,
    StackedLSTM,
    WeightedSteps,
    compute_statistics,
    weighted_mean,
)
from vidjax.models.youtube8m.dbof import BagOfFrames
from vidjax.models.youtube8m.moe_head import ClassHead
from vidjax.models.youtube8m.nextvlad import NeXtVLAD
from vidjax.numerics.vectors import l2_normalize
from vidjax.runtime import backend

AGGREGATORS = ("mean", "statistics", "frames", "dbof", "lstm", "nextvlad")
NORMALIZATIONS = ("none", "l2", "standard", "unwhiten")


def get_feature_spec(spec: ModelSpec) -> FeatureSpec:
    """Returns `spec.features`.

    Args:
        spec: The spec of a YouTube-8M model.

    Raises:
        ValueError: If the model does not accept frame features.
    """
    if spec.features is None:
        raise ValueError(f"The model '{spec.backbone}' does not accept frame features.")
    return spec.features


def compute_frame_statistics(
    x: Array, mask: Array, pca_inverse: Array | None, pca_mean: Array | None
) -> Array:
    """Computes the paper's video-level statistics, optionally after inverting the RGB PCA.

    Args:
        x: Frame features of shape [B, T, D_rgb + D_audio].
        mask: A boolean array of shape [B, T] that is False for padding.
        pca_inverse: The inverse of the whitening projection, of shape [D_rgb, F], or None.
        pca_mean: The mean that the PCA subtracted, of shape [F], or None.

    Returns:
        An array of shape [B, 7 * (F + D_audio)], where F is D_rgb without a PCA.
    """
    if pca_inverse is not None and pca_mean is not None:
        rgb_dim = len(pca_inverse)
        x = jnp.concatenate([x[..., :rgb_dim] @ pca_inverse + pca_mean, x[..., rgb_dim:]], -1)
    return compute_statistics(x, mask)


class Aggregator(nn.Module):
    """Normalizes frame features and aggregates them over time, as `spec.backbone` selects.

    Constants that are fitted before training are stored in the "batch_stats" collection, so that
    they are saved, exported and transferred with the module.

    Attributes:
        spec: The model's spec.
        dtype: The compute dtype.
    """

    spec: ModelSpec
    dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: Array, mask: Array, use_batch_stats: bool, use_dropout: bool
    ) -> WeightedSteps:
        """Returns features of shape [B, S, E] and weights of shape [B, S].

        Args:
            x: Frame features of shape [B, T, D].
            mask: A boolean array of shape [B, T] that is False for padding.
            use_batch_stats: Whether batch normalization uses the statistics of this batch.
            use_dropout: Whether to apply dropout and input noise.
        """
        backbone = self.spec.backbone
        options = self.spec.options
        features = get_feature_spec(self.spec)

        def get_constant(name: str, fill_value: float, *shape: int) -> Array:
            return self.variable(
                "batch_stats", name, jnp.full, shape, fill_value, jnp.float32
            ).value

        x = jnp.where(mask[..., None], x, 0)
        if backbone == "statistics":
            pca_inverse = pca_mean = None
            if features.pre_pca_dim:
                pca_inverse = get_constant("frame_inverse", 0, features.rgb, features.pre_pca_dim)
                pca_mean = get_constant("frame_mean", 0, features.pre_pca_dim)
            x = compute_frame_statistics(x, mask, pca_inverse, pca_mean)[:, None]
            x -= get_constant("statistics_mean", 0, x.shape[-1])
            x @= get_constant("statistics_whitening", 0, x.shape[-1], options["width"])
            mask = jnp.ones((x.shape[0], 1), bool)
        x = (x - get_constant("centre", 0, x.shape[-1])) * get_constant("scale", 1, x.shape[-1])
        if options["normalise"] == "l2":
            x = l2_normalize(x, NORM_EPSILON)
        elif options["normalise"] == "standard":  # Scales RGB and audio to unit variance each.
            modalities = [x] if backbone == "statistics" else jnp.split(x, [features.rgb], axis=-1)
            scaled = [
                l2_normalize(modality, NORM_EPSILON) * modality.shape[-1] ** 0.5
                for modality in modalities
            ]
            x = jnp.concatenate(scaled, axis=-1)
        if use_dropout and options["noise"]:
            x += options["noise"] * jax.random.normal(self.make_rng("dropout"), x.shape)
        x = x.astype(self.dtype)

        if backbone == "nextvlad":  # NeXtVLAD applies dropout before its hidden layer.
            vlad = NeXtVLAD(
                cluster_count=options["width"],
                group_count=options["groups"],
                hidden_dim=options["hidden"],
                rgb_dim=features.rgb,
                dropout_rate=options["dropout_rate"],
                name=backbone,
            )
            return vlad(x, mask, use_batch_stats, use_dropout)
        if backbone == "frames":
            steps = WeightedSteps(x, mask)
        elif backbone in ("dbof", "lstm"):
            steps = _make_sequence_model(backbone, options)(x, mask, use_batch_stats)
        else:
            steps = WeightedSteps.from_pooled(weighted_mean(x, mask).astype(self.dtype))
        dropout_layer = nn.Dropout(options["dropout_rate"], deterministic=not use_dropout)
        return WeightedSteps(dropout_layer(steps.features), steps.weights)


def _make_sequence_model(backbone: str, options: Mapping[str, Any]) -> nn.Module:
    if backbone == "lstm":
        return StackedLSTM(
            width=options["width"],
            layer_count=options["layers"],
            return_sequences=options["every_step"],
            name=backbone,
        )
    return BagOfFrames(
        width=options["width"],
        hidden_dim=options["hidden"],
        activation=options["activation"],
        pooling=options["pooling"],
        # Batch normalization would whiten the input again.
        use_input_norm=options["normalise"] != "unwhiten",
        name=backbone,
    )


class FeatureNetwork(nn.Module):
    """A classifier on frame features. Masked frames never affect its outputs.

    Attributes:
        spec: The model's spec, with `features` and a "classes" head.
        dtype: The compute dtype.
    """

    spec: ModelSpec
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, frames: Array, mask: Array, use_batch_stats: bool = False, use_dropout: bool = False
    ) -> dict[str, Array]:
        """Classifies a batch of videos.

        Args:
            frames: Dequantized frame features of shape [B, T, D].
            mask: A boolean array of shape [B, T] that is False for padding.
            use_batch_stats: Whether batch normalization uses the statistics of this batch.
            use_dropout: Whether to apply dropout and input noise.

        Returns:
            Per-step logits "scores" [B, S, C] and "weights" [B, S], and per-video
            "probabilities" [B, C] and "embedding" [B, E].
        """
        backbone = Aggregator(self.spec, self.dtype, name="backbone")
        head_spec = self.spec.heads["classes"]
        head = ClassHead(
            class_count=head_spec.outputs,
            expert_count=head_spec.experts,
            use_absent_gate_kernel=head_spec.learns_absent_gate,
            name="classes_head",
        )
        with backend.use_precision(self.dtype):
            features, weights = backbone(frames, mask, use_batch_stats, use_dropout)
            logits = head(features.reshape(-1, features.shape[-1])).reshape(*weights.shape, -1)
        activation = nn.sigmoid if self.spec.multi_label else nn.softmax
        return {
            "scores": logits,
            "weights": weights,
            "probabilities": weighted_mean(activation(logits), weights),
            "embedding": weighted_mean(features, weights),
        }
