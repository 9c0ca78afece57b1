"""Builds PyTorch layers from the weights of Linen modules."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from natsort import natsorted
from torch import nn

from vidjax.numerics.types import AnyArray, PyTree

_CONV_CLASSES = {1: nn.Conv1d, 2: nn.Conv2d, 3: nn.Conv3d}
_BATCH_NORM_CLASSES = {1: nn.BatchNorm1d, 2: nn.BatchNorm2d, 3: nn.BatchNorm3d}


@dataclass(frozen=True)
class Weights:
    """A Linen module's parameters and running statistics. Indexing returns a submodule's."""

    params: Mapping[str, PyTree]
    statistics: Mapping[str, PyTree]
    path: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> "Weights":
        return Weights(self.params[name], self.statistics.get(name, {}), (*self.path, name))

    def __contains__(self, name: str) -> bool:
        return name in self.params

    def list_children(self, prefix: str) -> list[str]:
        """Returns the names of the submodules that start with `prefix`, in natural order."""
        return natsorted(name for name in self.params if name.startswith(prefix))


def make_parameter(array: AnyArray) -> nn.Parameter:
    """Copies an array into a contiguous parameter."""
    return nn.Parameter(torch.from_numpy(np.array(array, order="C")))


def make_linear(weights: Weights) -> nn.Linear:
    """Converts a `Dense` layer."""
    layer = nn.Linear(*weights.params["kernel"].shape, device="meta")
    layer.weight = make_parameter(weights.params["kernel"].T)
    layer.bias = make_parameter(weights.params["bias"]) if "bias" in weights else None
    return layer


def make_batch_norm(weights: Weights, spatial_rank: int, epsilon: float = 1e-5) -> nn.Module:
    """Converts a `BatchNorm` layer, and records its Linen path in the attribute `path`."""
    layer = _BATCH_NORM_CLASSES[spatial_rank](len(weights.params["scale"]), epsilon)
    layer.path = "/".join(weights.path)
    layer.running_mean = torch.tensor(np.array(weights.statistics["mean"]))
    layer.running_var = torch.tensor(np.array(weights.statistics["var"]))
    return _set_affine_parameters(layer, weights)


def make_layer_norm(weights: Weights) -> nn.Module:
    """Converts a `LayerNorm` layer."""
    return _set_affine_parameters(nn.LayerNorm(len(weights.params["scale"])), weights)


def make_conv_norm(
    conv_weights: Weights, norm_weights: Weights, strides: tuple[int, ...]
) -> nn.Module:
    """Converts a 1D, 2D or 3D convolution and the BatchNorm that follows it."""
    kernel = conv_weights.params["kernel"]
    *kernel_size, input_channels, output_channels = kernel.shape
    spatial_rank = len(kernel_size)
    layer = _CONV_CLASSES[spatial_rank](
        input_channels,
        output_channels,
        kernel_size,
        stride=strides,
        padding=[size // 2 for size in kernel_size],
        bias=False,
        device="meta",
    )
    layer.weight = make_parameter(np.moveaxis(np.asarray(kernel), (-1, -2), (0, 1)))
    return nn.Sequential(layer, make_batch_norm(norm_weights, spatial_rank))


def _set_affine_parameters(layer: nn.Module, weights: Weights) -> nn.Module:
    layer.weight = make_parameter(weights.params["scale"])
    layer.bias = make_parameter(weights.params["bias"])
    return layer
