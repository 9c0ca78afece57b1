"""PyTorch versions of the backbones, with a vidjax model's weights and [B, 3, T, H, W] inputs."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers.layers import (
    Weights,
    make_batch_norm,
    make_conv_norm,
    make_linear,
    make_parameter,
)
from benchmarks.peers.swin import VideoSwin
from vidjax.models import ModelSpec, make_backbone
from vidjax.models.backbones.common import KINETICS_PIXEL_STATISTICS
from vidjax.numerics.types import Variables

_FOLDABLE_NORM_CLASSES = (nn.BatchNorm2d, nn.BatchNorm3d)


class Network(nn.Module):
    """Maps normalized clips to "embedding" and each head's output, in float32."""

    def __init__(self, spec: ModelSpec, variables: Variables) -> None:
        super().__init__()
        weights = Weights(variables["params"], variables.get("batch_stats", {}))
        self.spec = spec
        self.backbone = make_peer_backbone(spec.backbone, spec.options, weights["backbone"])
        self.dropout = nn.Dropout(spec.options.get("dropout_rate", 0.0))
        self.heads = nn.ModuleDict(
            {name: _make_head(weights[f"{name}_head"]) for name in spec.heads}
        )

    def forward(self, clips: Tensor) -> dict[str, Tensor]:
        pooled = self.dropout(self.backbone(clips).mean((2, 3, 4), dtype=torch.float32))
        head_outputs = {name: head(pooled).float() for name, head in self.heads.items()}
        return {"embedding": pooled} | head_outputs

    def normalize_clips(self, clips: Tensor) -> Tensor:
        """Converts [B, T, H, W, 3] clips in [0, 1] to `forward`'s channels-last input."""
        pixel_statistics = getattr(
            make_backbone(self.spec.backbone), "pixel_statistics", KINETICS_PIXEL_STATISTICS
        )
        mean, std = (torch.tensor(x, device=clips.device) for x in pixel_statistics)
        clips = clips.diff(dim=1) if self.spec.input.modality == "diff" else clips - mean
        return (clips / std).permute(0, 4, 1, 2, 3)

    def to_channels_last(self) -> "Network":
        """Converts the convolution kernels to channels-last layout, in place."""
        formats_by_rank = {4: torch.channels_last, 5: torch.channels_last_3d}
        for parameter in self.parameters():
            memory_format = formats_by_rank.get(parameter.ndim, torch.preserve_format)
            parameter.data = parameter.data.to(memory_format=memory_format)
        return self

    def fold_batch_norms(self) -> "Network":
        """Folds each BatchNorm into its convolution, in place. For inference only."""
        for module in list(self.eval().modules()):
            if isinstance(module, nn.Sequential) and isinstance(module[-1], _FOLDABLE_NORM_CLASSES):
                module[0], module[1] = nn.utils.fuse_conv_bn_eval(*module), nn.Identity()
        return self


def make_peer_backbone(name: str, options: Mapping[str, Any], weights: Weights) -> nn.Module:
    """Builds the PyTorch equivalent of the vidjax backbone `name`."""
    if name.startswith("swin"):
        return VideoSwin(weights)
    if name.startswith("tanet"):
        return _TANet(weights)
    if name.startswith("r"):
        return _make_resnet(weights, has_pooled_stem=options.get("stem") == "pooled")
    return {"c3d": _make_c3d, "i3d": _make_i3d}[name](weights)


def _make_head(weights: Weights) -> nn.Module:
    hidden_layers = [make_linear(weights[name]) for name in weights.list_children("hidden")]
    return nn.Sequential(*map(_append_relu, hidden_layers), make_linear(weights["out"]))


def _append_relu(*layers: nn.Module) -> nn.Module:
    return nn.Sequential(*layers, nn.ReLU(inplace=True))


def _make_conv_block(weights: Weights, strides: tuple[int, ...] = (1, 1, 1)) -> nn.Module:
    """Converts a `ConvNorm` or a `FactorizedConvNorm`, without the final ReLU."""
    if "space" not in weights:
        return make_conv_norm(weights["conv"], weights["norm"], strides)
    spatial_conv = _make_conv_block(weights["space"], (1, *strides[1:]))
    temporal_conv = _make_conv_block(weights["time"], (strides[0], 1, 1))
    return nn.Sequential(_append_relu(spatial_conv), temporal_conv)


class _ResidualBlock(nn.Module):
    def __init__(self, layers: list[nn.Module], shortcut: nn.Module | None) -> None:
        super().__init__()
        self.layers = nn.Sequential(*layers)
        self.shortcut = shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x).add_(self.shortcut(x)).relu_()


def _make_resnet_block(weights: Weights, stride: int) -> nn.Module:
    strides = (stride, stride, stride)
    names = weights.list_children("layer")
    # In both basic and bottleneck blocks, the second to last convolution has the stride.
    *hidden_layers, last_layer = (
        _make_conv_block(weights[name], strides if name == names[-2] else (1, 1, 1))
        for name in names
    )
    shortcut = _make_conv_block(weights["shortcut"], strides) if "shortcut" in weights else None
    return _ResidualBlock([*map(_append_relu, hidden_layers), last_layer], shortcut)


def _make_resnet(weights: Weights, has_pooled_stem: bool) -> nn.Module:
    stem_layers = [_make_conv_block(weights["stem"], (1, 2, 2))]
    if has_pooled_stem:
        stem_layers.append(nn.MaxPool3d(3, stride=2, padding=1))
    blocks = []
    for name in weights.list_children("stage"):
        is_downsampling = name.endswith("block1") and name != "stage1_block1"
        blocks.append(_make_resnet_block(weights[name], stride=2 if is_downsampling else 1))
    return nn.Sequential(_append_relu(*stem_layers), *blocks)


def _make_c3d(weights: Weights) -> nn.Module:
    layers: list[nn.Module] = []
    for name in weights.list_children("stage"):
        if layers and name.endswith("layer1"):
            layers.append(nn.MaxPool3d((1 if name == "stage2_layer1" else 2, 2, 2), ceil_mode=True))
        layers.append(_append_relu(_make_conv_block(weights[name])))
    return nn.Sequential(*layers)


class _InceptionBlock(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        layers = [
            _append_relu(_make_conv_block(weights[name])) for name in weights.list_children("layer")
        ]
        pooling_branch = [nn.MaxPool3d(3, stride=1, padding=1), layers[5]]
        branches = [layers[:1], layers[1:3], layers[3:5], pooling_branch]
        self.branches = nn.ModuleList(nn.Sequential(*branch) for branch in branches)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


def _make_i3d(weights: Weights) -> nn.Module:
    spatial_pool = nn.MaxPool3d((1, 3, 3), stride=(1, 2, 2), padding=(0, 1, 1))
    pools = [spatial_pool, nn.MaxPool3d(3, stride=2, padding=1), nn.MaxPool3d(2, ceil_mode=True)]
    layers = [_append_relu(_make_conv_block(weights["stem"], (2, 2, 2))), spatial_pool]
    layers += [
        _append_relu(_make_conv_block(weights[name])) for name in weights.list_children("stage2")
    ]
    for stage, pool in enumerate(pools, start=3):
        block_names = weights.list_children(f"stage{stage}")
        layers += [pool, *(_InceptionBlock(weights[name]) for name in block_names)]
    return nn.Sequential(*layers)


class _TemporalAdaptiveModule(nn.Module):
    """TANet's temporal module, for inputs of shape [B * T, C, H, W]."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.local = _append_relu(make_conv_norm(weights["local_in"], weights["local_norm"], (1,)))
        self.whole = _append_relu(  # The global branch.
            make_linear(weights["global_in"]),
            make_batch_norm(weights["global_norm"], spatial_rank=1),
        )
        self.gates = make_linear(weights["local_out"])
        self.logits = make_linear(weights["global_out"])
        self.taps = make_parameter(weights.params["taps"].reshape(-1, 3))
        self.frame_count = len(weights.params["global_in"]["kernel"])

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1).unflatten(0, (-1, self.frame_count))
        pooled = x.mean((2, 3)).mT
        gates = self.gates(self.local(pooled).mT).sigmoid()[:, :, None, None]
        tap_logits = self.logits(self.whole(pooled.flatten(0, 1))).view(len(x), 1, 1, 1, -1, 3)
        tap_weights = (tap_logits + self.taps).softmax(-1).to(x.dtype).movedim(-1, 0).contiguous()
        padded = functional.pad(x * gates, (0,) * 6 + (1, 1))
        filtered = padded[:, 1:-1] * tap_weights[1]
        filtered.addcmul_(padded[:, :-2], tap_weights[0]).addcmul_(padded[:, 2:], tap_weights[2])
        return filtered.flatten(0, 1).permute(0, 3, 1, 2)


def _make_tanet_block(weights: Weights, stride: int) -> nn.Module:
    strides = [(1, 1)] * len(weights.list_children("conv"))
    strides[-2] = (stride, stride)
    first_layer, *middle_layers, last_layer = (
        make_conv_norm(weights[f"conv{index}"], weights[f"bn{index}"], layer_strides)
        for index, layer_strides in enumerate(strides, start=1)
    )
    shortcut = None
    if "downsample" in weights:
        downsample = weights["downsample"]
        shortcut = make_conv_norm(downsample["0"], downsample["1"], (stride, stride))
    layers = [
        _append_relu(first_layer),
        _TemporalAdaptiveModule(weights["mixer"]),
        *map(_append_relu, middle_layers),
        last_layer,
    ]
    return _ResidualBlock(layers, shortcut)


class _TANet(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        stem = make_conv_norm(weights["conv1"], weights["bn1"], (2, 2))
        blocks = (
            _make_tanet_block(
                weights[stage_name][block_name],
                stride=2 if block_name == "0" and stage_name != "layer1" else 1,
            )
            for stage_name in weights.list_children("layer")
            for block_name in weights[stage_name].list_children("")
        )
        pool = nn.MaxPool2d(3, stride=2, padding=1)
        self.layers = nn.Sequential(_append_relu(stem, pool), *blocks)

    def forward(self, clips: Tensor) -> Tensor:
        frame_features = self.layers(clips.transpose(1, 2).flatten(0, 1))
        return frame_features.unflatten(0, (len(clips), -1)).transpose(1, 2)
