"""A video model: input normalization, a backbone and heads."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from vidjax.models.backbones.common import KINETICS_PIXEL_STATISTICS
from vidjax.models.backbones.registry import make_backbone
from vidjax.models.layers.norm import BatchNorm
from vidjax.models.spec import HeadSpec, ModelSpec
from vidjax.numerics.vectors import l2_normalize
from vidjax.runtime import backend

_NORM_EPSILON = 1e-12


class Head(nn.Module):
    """A linear layer or an MLP.

    Attributes:
        spec: The layer sizes and the positions of BatchNorm.
    """

    spec: HeadSpec

    @nn.compact
    def __call__(self, x: Array, use_batch_stats: bool = False) -> Array:
        """Applies the head.

        Args:
            x: Shape [..., D].
            use_batch_stats: Whether BatchNorm uses the batch's statistics.

        Returns:
            An array of shape [..., spec.outputs].
        """

        def apply_optional_norm(x: Array, position: str, layer_name: str) -> Array:
            if position not in self.spec.norms:
                return x
            return BatchNorm(name=f"{layer_name}_norm")(x, use_batch_stats)

        if "l2" in self.spec.norms:
            x = l2_normalize(x, _NORM_EPSILON)
        x = apply_optional_norm(x, position="input", layer_name="input")
        hidden_layer_count = self.spec.depth if self.spec.hidden else 0
        for index in range(hidden_layer_count):
            name = f"hidden{index + 1}"
            x = nn.Dense(self.spec.hidden, name=name)(x)
            x = nn.relu(apply_optional_norm(x, position="hidden", layer_name=name))
        # Small initial weights keep the first, random outputs from destabilizing the backbone.
        x = nn.Dense(self.spec.outputs, kernel_init=nn.initializers.normal(0.01), name="out")(x)
        return apply_optional_norm(x, position="output", layer_name="out")


class VideoNetwork(nn.Module):
    """Maps RGB clips to a pooled embedding and the outputs of its heads.

    Attributes:
        spec: The backbone, the input format and the heads.
        dtype: The backbone's compute dtype.
        is_backbone_frozen: Whether the backbone uses its running statistics even in training.
    """

    spec: ModelSpec
    dtype: DTypeLike = jnp.float32
    is_backbone_frozen: bool = False

    @nn.nowrap
    def without_heads(self) -> "VideoNetwork":
        """Returns a copy that computes only "embedding"."""
        return self.clone(spec=dataclasses.replace(self.spec, heads={}, classes=()))

    @nn.compact
    def __call__(
        self, clips: Array, use_batch_stats: bool = False, use_dropout: bool = False
    ) -> dict[str, Array]:
        """Applies the network to all clips as one batch, so they share batch statistics.

        Args:
            clips: RGB values in [0, 1], of shape [..., T, H, W, 3].
            use_batch_stats: Whether BatchNorm uses the batch's statistics.
            use_dropout: Whether to apply dropout.

        Returns:
            Float32 arrays by name: "embedding", of shape [..., C], and each head's output, of
            shape [..., outputs].
        """
        with backend.use_precision(self.dtype):
            return self._compute_outputs(clips, use_batch_stats, use_dropout)

    @nn.nowrap
    def _compute_outputs(
        self, clips: Array, use_batch_stats: bool, use_dropout: bool
    ) -> dict[str, Array]:
        x = clips.reshape(-1, *clips.shape[-4:])
        uses_differences = self.spec.input and self.spec.input.modality == "diff"
        backbone = make_backbone(self.spec.backbone, name="backbone", **self.spec.options)
        mean, std = getattr(backbone, "pixel_statistics", KINETICS_PIXEL_STATISTICS)
        x = (jnp.diff(x, axis=1) if uses_differences else x - mean) / std
        use_backbone_batch_stats = use_batch_stats and not self.is_backbone_frozen
        pooled = backbone(x.astype(self.dtype), use_backbone_batch_stats, use_dropout).pooled
        outputs = {"embedding": pooled.reshape(*clips.shape[:-4], -1)}
        for name, head_spec in self.spec.heads.items():
            head = Head(head_spec, name=f"{name}_head")
            outputs[name] = head(outputs[head_spec.source], use_batch_stats)
        return outputs
