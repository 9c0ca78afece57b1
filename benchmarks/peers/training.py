"""PyTorch losses for TransRank, DSM and classification, and a default or tuned training step."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.peers.backbones import Network
from benchmarks.timing import BenchmarkOptions

_RANKING_MARGIN = 0.5


@dataclass(frozen=True)
class Tuning:
    """PyTorch performance options.

    Attributes:
        device: "cpu" or "cuda".
        is_tuned: Whether to use the channels-last layout, `torch.compile` and a fused optimizer.
        use_bfloat16: Whether to autocast to bfloat16.
        compiler: The backend of `torch.compile`.
    """

    device: str
    is_tuned: bool = False
    use_bfloat16: bool = False
    compiler: str | Callable[..., Any] = "inductor"

    def synchronize(self) -> None:
        """Blocks until the device has finished all queued work."""
        if self.device == "cuda":
            torch.cuda.synchronize()


def make_default_tuning(options: BenchmarkOptions) -> Tuning:
    """Returns the options of eager float32 PyTorch."""
    return Tuning("cuda" if options.has_gpu else "cpu")


def make_optimized_tuning(options: BenchmarkOptions) -> Tuning:
    """Returns the options of compiled PyTorch, with bfloat16 for the GPU benchmarks."""
    device = make_default_tuning(options).device
    return Tuning(device, is_tuned=True, use_bfloat16=options.has_gpu_rows)


class TrainStep:
    """Runs optimizer steps on a module whose output is its loss."""

    def __init__(
        self,
        method: nn.Module,
        make_optimizer: Callable[..., torch.optim.Optimizer],
        tuning: Tuning,
        clip_norm: float = 0.0,
    ) -> None:
        torch.backends.cudnn.benchmark = True
        torch.compiler.reset()  # Otherwise the recompilation limit is hit after a few networks.
        method.to(tuning.device)
        self._tuning = tuning
        self._clip_norm = clip_norm
        if tuning.is_tuned:
            for network in method.children():
                network.to_channels_last()
        self._trainable_parameters = [
            parameter for parameter in method.parameters() if parameter.requires_grad
        ]
        self._optimizer = make_optimizer(self._trainable_parameters, fused=tuning.is_tuned or None)
        self._compute_loss = torch.compile(
            method, backend=tuning.compiler, dynamic=False, disable=not tuning.is_tuned
        )

    def __call__(self, *batch: Tensor) -> Tensor:
        """Runs one step and returns its loss."""
        self._optimizer.zero_grad()
        with torch.autocast(self._tuning.device, torch.bfloat16, enabled=self._tuning.use_bfloat16):
            loss = self._compute_loss(*batch)
        loss.backward()
        if self._clip_norm:
            nn.utils.clip_grad_norm_(self._trainable_parameters, self._clip_norm)
        self._optimizer.step()
        return loss.detach()


def count_flops(method: nn.Module, *batch: Tensor) -> float:
    """Counts the FLOPs of matmuls and direct convolutions in a forward and a backward pass."""
    method = copy.deepcopy(method).to("meta")
    with FlopCounterMode(display=False) as counter:
        method(*(x.to("meta") for x in batch)).backward()
    return counter.get_total_flops()


class Classifier(nn.Module):
    """Computes the cross-entropy with label smoothing."""

    def __init__(self, network: Network, smoothing: float = 0.0) -> None:
        super().__init__()
        self.network = network
        self.smoothing = smoothing

    def forward(self, clips: Tensor, targets: Tensor) -> Tensor:
        logits = self.network(clips)["classes"]
        return functional.cross_entropy(logits, targets, label_smoothing=self.smoothing)


class TransRank(nn.Module):
    """Computes the ranking loss over each video's clips, plus a weighted rotation loss."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.rotation_weight = 0.5

    def forward(self, clips: Tensor, quarter_turns: Tensor) -> Tensor:
        outputs = self.network(clips)
        clip_count = quarter_turns.shape[1]
        scores = outputs["temporal"].reshape(-1, clip_count, clip_count)
        target_scores = scores.diagonal(dim1=1, dim2=2)[:, None]
        hinge_losses = functional.relu(scores - target_scores + _RANKING_MARGIN)
        pair_mask = 1 - torch.eye(clip_count, device=scores.device)
        pair_count = clip_count * (clip_count - 1)
        ranking_loss = (hinge_losses * pair_mask).sum((1, 2)).mean() / pair_count
        rotation_loss = functional.cross_entropy(outputs["rotation"], quarter_turns.flatten())
        return ranking_loss + self.rotation_weight * rotation_loss


class Dsm(nn.Module):
    """Computes InfoNCE against a momentum encoder's keys, their queue and one hard negative."""

    def __init__(
        self, network: Network, queue_size: int, temperature: float, momentum: float
    ) -> None:
        super().__init__()
        self.network = network
        self.teacher = copy.deepcopy(network).requires_grad_(False)
        self.temperature = temperature
        self.momentum = momentum
        projection_dim = network.spec.heads["projection"].outputs
        self.register_buffer("keys", torch.zeros(queue_size, projection_dim))
        self.register_buffer("videos", torch.full((queue_size,), -1))

    def forward(self, online_clips: Tensor, anchors: Tensor, video_indices: Tensor) -> Tensor:
        """Returns the loss. `online_clips` interleaves each video's positive and negative."""
        projections = functional.normalize(self.network(online_clips)["projection"])
        positives, negatives = projections.unflatten(0, (-1, 2)).unbind(1)
        with torch.no_grad():
            torch._foreach_lerp_(
                list(self.teacher.parameters()), list(self.network.parameters()), 1 - self.momentum
            )
            keys = functional.normalize(self.teacher(anchors)["projection"])
            candidates = torch.cat([keys, self.keys])
            candidate_videos = torch.cat([video_indices, self.videos])
            self.keys.copy_(candidates[: len(self.keys)])
            self.videos.copy_(candidate_videos[: len(self.keys)])
        is_masked = (candidate_videos == video_indices[:, None]) | (candidate_videos < 0)
        same_video_scores = (positives * torch.stack([keys, negatives])).sum(-1).T
        candidate_scores = (positives @ candidates.T).masked_fill(is_masked, -torch.inf)
        logits = torch.cat([same_video_scores, candidate_scores], 1)
        return functional.cross_entropy(logits / self.temperature, torch.zeros_like(video_indices))
