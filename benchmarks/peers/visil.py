"""A PyTorch implementation of ViSiL's scoring."""

from collections.abc import Mapping

import torch
from torch.nn import functional

Weights = Mapping[str, torch.Tensor]


@torch.inference_mode()
def compute_scores(query: torch.Tensor, targets: torch.Tensor, comparator: Weights) -> torch.Tensor:
    """Scores a [Tq, R, D] query against [B, Tt, R, D] targets. Without `comparator`, as ViSiL_f."""
    dot_products = targets.flatten(0, 2) @ query.flatten(0, 1).T
    x = dot_products.view(*targets.shape[:3], *query.shape[:2]).amax(2).mean(3).mT[:, None]
    if comparator:
        for name in "conv1", "conv2", "conv3":
            x = functional.pad(x, (1, 1, 1, 1), "replicate")
            x = functional.conv2d(x, comparator[f"{name}.weight"], comparator[f"{name}.bias"])
            x = x.relu_() if name == "conv3" else functional.max_pool2d(x, 2).relu_()
        x = functional.conv2d(x, comparator["fconv.weight"], comparator["fconv.bias"]).clamp(-1, 1)
    return x[:, 0].amax(2).float().mean(1)
