"""The config of a published model, which has no run to store one."""

from typing import Any

from data_pipelines.storage.serialization import encode_record
from vidjax.models import ModelSpec


def make_inference_config(spec: ModelSpec, clip_count: int) -> dict[str, Any]:
    """Returns the config values, by dotted key, that loading and `init` read.

    Args:
        spec: A video model's spec.
        clip_count: The number of clips per video.
    """
    assert spec.input
    return {
        "model.backbone": spec.backbone,
        **{f"model.{name}": value for name, value in spec.options.items()},
        **{f"input.{name}": value for name, value in encode_record(spec.input).items()},
        "precision": "auto",
        "eval.clips": clip_count,
        "eval.views": "whole_frame",
        "eval.crops": None,
    }
