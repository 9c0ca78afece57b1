"""The official ViTTA step in PyTorch, implemented from the paper's equations."""

import torch
from torch import Tensor, nn

from benchmarks.peers.backbones import Network
from data_pipelines.common.types import ArrayMapping

_SGD_MOMENTUM = 0.9
_WEIGHT_DECAY = 5e-4
_CONSISTENCY_WEIGHT = 0.1
_MOMENTS_UPDATE_RATE = 0.1
_MOMENTS_DECAY = 0.9


class Classifier:
    """Classifies [N, T, H, W, 3] clips in [0, 1], with BatchNorm's running statistics."""

    def __init__(self, network: Network, device: str, use_bfloat16: bool) -> None:
        self.network = network.eval().to(device).to_channels_last()
        self._autocast = torch.autocast(
            device, torch.bfloat16, enabled=use_bfloat16, cache_enabled=False
        )

    def compute_probabilities(self, clips: Tensor) -> Tensor:
        """Returns each clip's class probabilities, of shape [N, C]."""
        with self._autocast:
            return self.network(self.network.normalize_clips(clips))["classes"].softmax(1)

    @torch.no_grad()
    def predict(self, clips: Tensor) -> Tensor:
        """Returns the mean class probabilities over the clips, of shape [C]."""
        return self.compute_probabilities(clips).mean(0)


class Vitta:
    """ViTTA without dropout and random crops, whose draws would differ between the libraries."""

    def __init__(
        self, model: Classifier, source_moments: ArrayMapping, learning_rate: float
    ) -> None:
        self.model = model
        parameters = list(model.network.parameters())
        self._optimizer = torch.optim.SGD(
            parameters,
            learning_rate,
            momentum=_SGD_MOMENTUM,
            weight_decay=_WEIGHT_DECAY,
            fused=True,
        )
        self._source_moments = {
            name: torch.tensor(moments, device=parameters[0].device)
            for name, moments in source_moments.items()
            if "layer3" in name or "layer4" in name
        }
        self._running_moments = {
            name: torch.zeros_like(moments) for name, moments in self._source_moments.items()
        }
        for layer in model.network.modules():
            if getattr(layer, "path", None) in self._source_moments:
                layer.register_forward_hook(self._update_running_moments)

    def step(self, views: Tensor, clips: Tensor) -> Tensor:
        """Adapts to one video's `views`, then returns the prediction for its `clips`."""
        probabilities = self.model.compute_probabilities(views)
        total_deviation = (probabilities - probabilities.mean(0)).abs().sum()
        loss = _CONSISTENCY_WEIGHT * total_deviation / len(views)
        for name, source_moments in self._source_moments.items():
            loss = loss + (self._running_moments[name] - source_moments).abs().mean(1).sum()
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        return self.model.predict(clips)

    def _update_running_moments(self, layer: nn.Module, _inputs: object, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        variance, mean = torch.var_mean(output.float(), (0, 2, 3), correction=0)
        self._running_moments[layer.path] = (
            _MOMENTS_UPDATE_RATE * torch.stack([mean, variance])
            + _MOMENTS_DECAY * self._running_moments[layer.path].detach()
        )
        return output.clone()  # The following layers modify their input in place.
