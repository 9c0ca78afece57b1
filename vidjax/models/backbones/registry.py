"""The registry of backbones by name.

Each backbone is called as `backbone(x, use_batch_stats, use_dropout)` and returns `Features`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import flax.linen as nn

from vidjax.models.backbones.c3d import C3D
from vidjax.models.backbones.i3d import I3D
from vidjax.models.backbones.resnet2d import ImageResNet
from vidjax.models.backbones.resnet3d import ResNet3D
from vidjax.models.backbones.swin import VideoSwin
from vidjax.models.backbones.tanet import TemporalAdaptiveModule
from vidjax.models.backbones.vit import VisionTransformer

STEMS = ("torchvision", "pooled")
VISION_TRANSFORMERS: dict[str, Callable[..., nn.Module]] = {
    "xclip": partial(VisionTransformer, has_messages=True),
    "dinov2": partial(VisionTransformer, has_layer_scale=True),
    "vjepa2": partial(VisionTransformer, tubelet_size=2),
}
"""The families of the Hub's models. A model's config.json provides the other options."""
BACKBONES: dict[str, Callable[..., nn.Module]] = {
    "r3d_18": partial(ResNet3D, "basic", depths=(2, 2, 2, 2)),
    "r3d_34": partial(ResNet3D, "basic", depths=(3, 4, 6, 3)),
    "r3d_50": partial(ResNet3D, "bottleneck", depths=(3, 4, 6, 3)),
    "r2plus1d_18": partial(ResNet3D, "factorised", depths=(2, 2, 2, 2)),
    "c3d": C3D,
    "i3d": I3D,
    "tanet_18": partial(
        ImageResNet,
        use_bottleneck=False,
        depths=(2, 2, 2, 2),
        temporal_mixer=TemporalAdaptiveModule,
    ),
    "tanet_50": partial(
        ImageResNet,
        use_bottleneck=True,
        depths=(3, 4, 6, 3),
        temporal_mixer=TemporalAdaptiveModule,
    ),
    "swin_t": partial(VideoSwin, depths=(2, 2, 6, 2), width_multiplier=1.5, drop_path_rate=0.1),
    "swin_s": partial(VideoSwin, depths=(2, 2, 18, 2), width_multiplier=1.5, drop_path_rate=0.1),
    "swin_b": partial(VideoSwin, depths=(2, 2, 18, 2), width_multiplier=2.0, drop_path_rate=0.2),
    **VISION_TRANSFORMERS,
}


def make_backbone(backbone: str, **options: Any) -> nn.Module:
    """Creates a backbone by name.

    Args:
        backbone: A key of `BACKBONES`.
        **options: The module's attributes: `width`, `dropout_rate` and `stem`. Only 3D ResNets
            use `stem`. A Vision Transformer accepts all attributes of `VisionTransformer`.

    Raises:
        ValueError: If `backbone` or `stem` is unknown.
    """
    if backbone not in BACKBONES:
        raise ValueError(f"Unknown backbone '{backbone}'. Choose from: {', '.join(BACKBONES)}.")
    if options.get("stem", STEMS[0]) not in STEMS:
        raise ValueError(f"Unknown stem '{options['stem']}'. Choose from: {', '.join(STEMS)}.")
    if getattr(BACKBONES[backbone], "func", None) is not ResNet3D:
        options.pop("stem", None)
    return BACKBONES[backbone](**options)
