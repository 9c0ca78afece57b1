"""The entries of an export's config.json that explain how to use it without vidjax."""

from typing import Any

from data_pipelines.common.types import ArrayMapping
from vidjax.exporters.functions import StandaloneFunction
from vidjax.models import InputSpec, ModelSpec, make_backbone
from vidjax.models.backbones.common import KINETICS_PIXEL_STATISTICS


def describe_function(standalone: StandaloneFunction, outputs: ArrayMapping) -> dict[str, Any]:
    """Returns the names and shapes of a function's inputs and outputs.

    Args:
        standalone: The function.
        outputs: The function's outputs for any batch, each of shape [B, ...].
    """
    return {
        "inputs": [
            {"name": name, "dtype": spec.dtype, "shape": spec.shape}
            for name, spec in standalone.inputs.items()
        ],
        "outputs": {name: ["batch", *x.shape[1:]] for name, x in outputs.items()},
    }


def describe_torchvision(architecture_name: str, spec: ModelSpec, has_head: bool) -> dict[str, Any]:
    """Returns the "torchvision" entry: the model to construct, and its preprocessing.

    Args:
        architecture_name: The model's name in torchvision.
        spec: The exported model's spec.
        has_head: Whether the torchvision file includes the classification head.
    """
    assert spec.input
    backbone = make_backbone(spec.backbone)
    mean, std = getattr(backbone, "pixel_statistics", KINETICS_PIXEL_STATISTICS)
    uses_differences = spec.input.modality == "diff"
    centering = "take each frame from the next" if uses_differences else "subtract `mean`"
    return {
        "model": architecture_name,
        "num_classes": len(spec.classes) if has_head else None,
        "how": f"Resize the shorter side to `short_side` with antialiasing, cut out the central "
        f"`size`, divide by 255, {centering}, divide by `std`, and order the axes B, C, T, H, W. "
        "To cover the whole frame, use the squares that `sampling.views_how` describes.",
        "mean": [round(value, 6) for value in mean.tolist()],
        "std": [round(value, 6) for value in std.tolist()],
    }


def describe_clip_sampling(instructions: str, spec: InputSpec, interval: float) -> dict[str, Any]:
    """Returns the "sampling" entry of a model whose input is clips.

    Args:
        instructions: Sentences that say where in a video to sample clips.
        spec: The model's input spec.
        interval: The time between a clip's frames, in seconds.
    """
    return {
        "how": "A clip is `frames` RGB frames, `interval` seconds apart or nearest. "
        + instructions,
        "frames": spec.sampled_frame_count,
        "interval": interval,
        "short_side": spec.short_side,
        "size": spec.size,
    }
