"""Video Swin in PyTorch, with fused attention and without stochastic depth."""

import functools

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.peers.layers import Weights, make_layer_norm, make_linear, make_parameter
from data_pipelines.common.arithmetic import ceil_divide
from vidjax.models.backbones.swin import PATCH_SIZE, WINDOW_SIZE, compute_relative_position_index


class VideoSwin(nn.Module):
    """Maps [B, 3, T, H, W] clips to the last stage's [B, C, T', H', W'] feature map."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        layers = [make_linear(weights["stem"]), make_layer_norm(weights["stem_norm"])]
        for name in weights.list_children("stage"):
            if "block" in name:
                layers.append(_SwinBlock(weights[name], is_shifted=int(name[-1]) % 2 == 0))
            elif "merge" in name:
                layers.append(_PatchMerging(weights[name]))
            else:
                layers.append(make_layer_norm(weights[name]))
        self.layers = nn.Sequential(*layers)

    def forward(self, clips: Tensor) -> Tensor:
        patches = _partition_blocks(clips.movedim(1, -1), PATCH_SIZE).flatten(4)
        return self.layers(patches).movedim(-1, 1)


class _PatchMerging(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            make_layer_norm(weights["norm"]), make_linear(weights["reduction"])
        )

    def forward(self, x: Tensor) -> Tensor:
        blocks = _partition_blocks(x, (1, 2, 2))
        return self.layers(blocks.unflatten(4, (2, 2)).transpose(4, 5).flatten(4))


class _SwinBlock(nn.Module):
    def __init__(self, weights: Weights, is_shifted: bool) -> None:
        super().__init__()
        attention_weights = weights["attention"]
        self.is_shifted = is_shifted
        self.norm = make_layer_norm(weights["norm1"])
        self.table = make_parameter(attention_weights.params["position_bias"])
        self.qkv = make_linear(attention_weights["qkv"])
        self.proj = make_linear(attention_weights["proj"])
        self.mlp = nn.Sequential(
            make_layer_norm(weights["norm2"]),
            make_linear(weights["hidden"]),
            nn.GELU(),
            make_linear(weights["out"]),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._apply_attention(self.norm(x))
        return x + self.mlp(x)

    def _apply_attention(self, x: Tensor) -> Tensor:
        lengths = tuple(x.shape[1:4])
        head_count = self.table.shape[1]
        window_size, shift, position_index, mask_bias = _compute_window_layout(
            lengths, self.is_shifted, x.device
        )
        x = _pad_to_multiple(x, window_size)
        shifted = x.roll([-offset for offset in shift], (1, 2, 3)) if any(shift) else x
        windows = _partition_blocks(shifted, window_size)
        qkv = self.qkv(windows.flatten(1, 3)).unflatten(-1, (3, head_count, -1))
        bias = self.table[position_index].permute(2, 0, 1) + mask_bias
        bias = bias.expand(qkv.shape[1], -1, -1, -1)
        qkv = qkv.permute(3, 0, 1, 4, 2, 5).flatten(2, 3)
        y = functional.scaled_dot_product_attention(*qkv, bias.flatten(0, 1)[None].to(qkv))
        y = self.proj(y.unflatten(1, (-1, head_count)).transpose(2, 3).flatten(3))
        y = y.view(*windows.shape[:4], *window_size, -1)
        y = y.permute(0, 1, 4, 2, 5, 3, 6, 7).reshape(x.shape)
        if any(shift):
            y = y.roll(shift, (1, 2, 3))
        return y[:, : lengths[0], : lengths[1], : lengths[2]]


@torch.compiler.assume_constant_result
@functools.cache
def _compute_window_layout(
    lengths: tuple[int, ...], is_shifted: bool, device: torch.device
) -> tuple[tuple[int, ...], list[int], Tensor, Tensor]:
    """Returns the window size, the shift, the bias table index and the additive attention mask."""
    window = np.minimum(lengths, WINDOW_SIZE)
    window_size = tuple(window.tolist())
    shift = np.where(is_shifted & (lengths > window), window // 2, 0)
    padded_lengths = ceil_divide(np.array(lengths), window) * window
    is_wrapped = np.indices(padded_lengths).transpose(1, 2, 3, 0) >= padded_lengths - shift
    region_ids = torch.tensor(is_wrapped @ [1, 2, 4])[None, ..., None]
    region_ids = _partition_blocks(region_ids, window_size).flatten(0, 3)
    if not shift.any():  # All windows have the same, empty mask.
        region_ids = region_ids[:1]
    mask_bias = torch.where(region_ids == region_ids.mT, 0.0, -torch.inf)[:, None].to(device)
    position_index = torch.tensor(compute_relative_position_index(window_size), device=device)
    return window_size, shift.tolist(), position_index, mask_bias


def _pad_to_multiple(x: Tensor, block_size: tuple[int, ...]) -> Tensor:
    widths = [-length % size for length, size in zip(x.shape[1:4], block_size, strict=True)]
    return functional.pad(x, (0, 0, 0, widths[2], 0, widths[1], 0, widths[0])) if any(widths) else x


def _partition_blocks(x: Tensor, block_size: tuple[int, ...]) -> Tensor:
    """Pads and reshapes [B, T, H, W, C] to [B, T / t, H / h, W / w, t * h * w, C]."""
    x = _pad_to_multiple(x, block_size)
    x = x.unflatten(3, (-1, block_size[2])).unflatten(2, (-1, block_size[1]))
    return x.unflatten(1, (-1, block_size[0])).permute(0, 1, 3, 5, 2, 4, 6, 7).flatten(4, 6)
