"""ResNet-50 and Inception-v3 in PyTorch for inference: channels-last, with BatchNorm folded."""

import torch
from torch import Tensor
from torch.nn import functional

from data_pipelines.common.types import ArrayMapping
from vidjax.models.backbones.common import IMAGENET_PIXEL_STATISTICS

_RESNET_DEPTHS = (3, 4, 6, 3)
_REGION_WINDOWS_AND_STRIDES = ((28, 14), (14, 7), (6, 3), (3, 2))
"""The max pooling that reduces each ResNet stage to 3x3 regions."""
_INCEPTION_BLOCKS = ("5b", "5c", "5d", "6a", "6b", "6c", "6d", "6e", "7a", "7b", "7c")


class FoldedConvolutions:
    """A network's convolutions by name, each with its BatchNorm folded in."""

    def __init__(
        self, state_dict: ArrayMapping, epsilon: float, device: str, dtype: torch.dtype
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._layers = {}
        norm_names = [
            key.removesuffix(".running_var") for key in state_dict if key.endswith(".running_var")
        ]
        for norm_name in norm_names:
            conv_name = norm_name.replace("bn", "conv").replace("downsample.1", "downsample.0")
            mean, variance, scale, bias = (
                torch.tensor(state_dict[f"{norm_name}.{suffix}"])
                for suffix in ("running_mean", "running_var", "weight", "bias")
            )
            kernel = torch.tensor(state_dict[f"{conv_name}.weight"])
            kernel, bias = torch.nn.utils.fuse_conv_bn_weights(
                kernel, None, mean, variance, epsilon, scale, bias
            )
            kernel = kernel.detach().to(device, dtype, memory_format=torch.channels_last)
            self._layers[conv_name] = kernel, bias.detach().to(device, dtype)

    def __call__(self, x: Tensor, name: str, stride: int = 1, use_padding: bool = True) -> Tensor:
        """Applies the convolution `name`."""
        kernel, bias = self._layers[name]
        padding = [size // 2 if use_padding else 0 for size in kernel.shape[2:]]
        return functional.conv2d(x, kernel, bias, stride=stride, padding=padding)


def compute_region_vectors(conv: FoldedConvolutions, frames: Tensor) -> Tensor:
    """Computes ViSiL's [B, 9, 3840] ResNet-50 region vectors of uint8 [B, 224, 224, 3] frames."""
    mean, std = (
        torch.tensor(255 * x, device=conv.device).float() for x in IMAGENET_PIXEL_STATISTICS
    )
    x = ((frames - mean) / std).to(conv.dtype).permute(0, 3, 1, 2)
    x = functional.max_pool2d(conv(x, "conv1", stride=2), 3, stride=2, padding=1).relu_()
    stage_vectors = []
    for stage, depth in enumerate(_RESNET_DEPTHS, start=1):
        for block_index in range(depth):
            name = f"layer{stage}.{block_index}"
            stride = 2 if stage > 1 and block_index == 0 else 1
            y = conv(conv(x, f"{name}.conv1").relu_(), f"{name}.conv2", stride).relu_()
            shortcut = conv(x, f"{name}.downsample.0", stride) if block_index == 0 else x
            x = conv(y, f"{name}.conv3").add_(shortcut).relu_()
        pooled = functional.max_pool2d(x, *_REGION_WINDOWS_AND_STRIDES[stage - 1])
        stage_vectors.append(functional.normalize(pooled.float(), dim=1))
    return functional.normalize(torch.cat(stage_vectors, 1), dim=1).flatten(2).transpose(1, 2)


def compute_inception_features(conv: FoldedConvolutions, frames: Tensor) -> Tensor:
    """Computes Inception-v3's [B, 2048] features of uint8 [B, 299, 299, 3] frames."""

    def apply_layer(x: Tensor, name: str, stride: int = 1, use_padding: bool = True) -> Tensor:
        return conv(x, f"{name}.conv", stride, use_padding=use_padding and stride == 1).relu_()

    def apply_branch(x: Tensor, name: str, depth: int, last_stride: int = 1) -> Tensor:
        for index in range(1, depth + 1):
            x = apply_layer(x, f"{name}_{index}", stride=last_stride if index == depth else 1)
        return x

    def compute_branches(x: Tensor, block: str) -> list[Tensor]:
        prefix = f"Mixed_{block}.branch"
        if block == "6a":
            return [
                apply_layer(x, f"{prefix}3x3", stride=2),
                apply_branch(x, f"{prefix}3x3dbl", depth=3, last_stride=2),
                functional.max_pool2d(x, 3, stride=2),
            ]
        if block == "7a":
            return [
                apply_branch(x, f"{prefix}3x3", depth=2, last_stride=2),
                apply_branch(x, f"{prefix}7x7x3", depth=4, last_stride=2),
                functional.max_pool2d(x, 3, stride=2),
            ]
        if block.startswith("5"):
            conv_branches = [
                apply_branch(x, f"{prefix}5x5", depth=2),
                apply_branch(x, f"{prefix}3x3dbl", depth=3),
            ]
        elif block.startswith("6"):
            conv_branches = [
                apply_branch(x, f"{prefix}7x7", depth=3),
                apply_branch(x, f"{prefix}7x7dbl", depth=5),
            ]
        else:
            layer_inputs = {
                "3x3_2": apply_branch(x, f"{prefix}3x3", depth=1),
                "3x3dbl_3": apply_branch(x, f"{prefix}3x3dbl", depth=2),
            }
            conv_branches = [
                apply_layer(y, f"{prefix}{name}{suffix}")
                for name, y in layer_inputs.items()
                for suffix in "ab"
            ]
        pooled = functional.avg_pool2d(x, 3, stride=1, padding=1)
        pooling_branch = apply_layer(pooled, f"{prefix}_pool")
        return [apply_layer(x, f"{prefix}1x1"), *conv_branches, pooling_branch]

    x = (frames / 127.5 - 1).to(conv.dtype).permute(0, 3, 1, 2)
    x = apply_layer(x, "Conv2d_1a_3x3", stride=2)
    x = apply_layer(x, "Conv2d_2a_3x3", use_padding=False)
    x = apply_layer(x, "Conv2d_2b_3x3")
    x = functional.max_pool2d(x, 3, stride=2)
    x = apply_layer(x, "Conv2d_3b_1x1")
    x = apply_layer(x, "Conv2d_4a_3x3", use_padding=False)
    x = functional.max_pool2d(x, 3, stride=2)
    for block in _INCEPTION_BLOCKS:
        x = torch.cat(compute_branches(x, block), 1)
    return x.float().mean((2, 3))
