"""Converts Transformers' checkpoints of X-CLIP, DINOv2 and V-JEPA 2 to `VisionTransformer`.

Each family has a function that maps its config.json to the module's options, and one that maps
its arrays to the module's parameters.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vidjax.models.backbones.vit import list_block_names
from vidjax.models.layers.transformer import BlockSpec
from vidjax.models.text_encoder import TextEncoder
from vidjax.numerics.types import Params

HubConfig = Mapping[str, Any]
_DINOV2_INPUT_SIZE = 224
"""The size that DINOv2 is evaluated at. Its config has the size of its position embeddings."""
_DINOV2_FRAME_COUNT = 8
_VJEPA2_FRAME_COUNT = 16
"""The clip length of V-JEPA 2's frozen evaluations. Its config has the longest in training."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The arrays of a checkpoint whose names start with a prefix.

    Attributes:
        read_array: Returns an array by its full name, or raises `KeyError`.
        prefix: The name of a module, with a trailing dot, or empty for the whole checkpoint.
    """

    read_array: Callable[[str], np.ndarray]
    prefix: str = ""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.read_array(self.prefix + name)

    def select(self, module: str) -> "Checkpoint":
        """Returns the arrays of a submodule.

        Args:
            module: The submodule's dotted name.
        """
        return Checkpoint(self.read_array, f"{self.prefix}{module}.")

    def read_dense(self, *modules: str) -> Params:
        """Returns the parameters of linear layers, concatenated along their outputs.

        Args:
            *modules: The layers' names.
        """
        layers = [self.select(module) for module in modules]
        return {
            "kernel": _concatenate([layer["weight"] for layer in layers]).T,
            "bias": _concatenate([layer["bias"] for layer in layers]),
        }

    def read_norm(self, module: str) -> Params:
        """Returns the parameters of a LayerNorm.

        Args:
            module: The layer's name.
        """
        return {"scale": self[f"{module}.weight"], "bias": self[f"{module}.bias"]}


class Architecture(NamedTuple):
    """The description of a backbone that a config.json determines.

    Attributes:
        options: The attributes of `VisionTransformer`.
        frame_count: The number of frames per clip.
        input_size: The side of a frame in pixels.
    """

    options: dict[str, Any]
    frame_count: int
    input_size: int


class Converter(NamedTuple):
    """The conversion of one model family.

    Attributes:
        read_architecture: Interprets the family's config.json.
        convert_weights: Maps a checkpoint and the backbone's options to the backbone's parameters.
    """

    read_architecture: Callable[[HubConfig], Architecture]
    convert_weights: Callable[[Checkpoint, Mapping[str, Any]], Params]


def _concatenate(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _read_common_options(config: HubConfig) -> dict[str, Any]:
    return {
        "width": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "head_size": config["hidden_size"] // config["num_attention_heads"],
        "activation": config["hidden_act"],
        "epsilon": config["layer_norm_eps"],
        "patch_size": config["patch_size"],
    }


def _flatten_patch_kernel(weight: np.ndarray) -> np.ndarray:
    """Converts a convolution's [outputs, 3, ...] to a dense layer's [pixels * 3, outputs]."""
    return np.moveaxis(weight, 1, -1).reshape(len(weight), -1).T


def _split_positions(positions: np.ndarray, class_token: np.ndarray) -> Params:
    """Folds the first of [1 + side * side, C] position embeddings into the class token."""
    side = math.isqrt(len(positions) - 1)
    return {
        "class_token": class_token.ravel() + positions[0],
        "positions": positions[1:].reshape(side, side, -1),
    }


def _read_xclip_architecture(config: HubConfig) -> Architecture:
    vision = config["vision_config"]
    options = _read_common_options(vision) | {
        "mlp_ratio": vision["intermediate_size"] / vision["hidden_size"],
        "position_side": vision["image_size"] // vision["patch_size"],
        "temporal_width": vision["mit_hidden_size"],
        "temporal_depth": vision["mit_num_hidden_layers"],
        "temporal_head_count": vision["mit_num_attention_heads"],
        "temporal_mlp_dim": vision["mit_intermediate_size"],
        "temporal_position_count": vision["num_frames"],
    }
    return Architecture(options, vision["num_frames"], vision["image_size"])


def _convert_clip_attention(attention: Checkpoint) -> Params:
    return {
        "qkv": attention.read_dense("q_proj", "k_proj", "v_proj"),
        "proj": attention.read_dense("out_proj"),
    }


def _convert_clip_block(layer: Checkpoint) -> Params:
    return {
        "norm1": layer.read_norm("layer_norm1"),
        "attention": _convert_clip_attention(layer.select("self_attn")),
        "norm2": layer.read_norm("layer_norm2"),
        "hidden": layer.read_dense("mlp.fc1"),
        "out": layer.read_dense("mlp.fc2"),
    }


def _convert_clip_encoder(encoder: Checkpoint, depth: int) -> Params:
    return {
        f"block{index + 1}": _convert_clip_block(encoder.select(f"encoder.layers.{index}"))
        for index in range(depth)
    }


def _convert_xclip(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Params:
    vision = checkpoint.select("vision_model")
    params = {
        "stem": {
            "kernel": _flatten_patch_kernel(vision["embeddings.patch_embedding.weight"]),
            "bias": np.zeros(options["width"], np.float32),
        },
        **_split_positions(
            vision["embeddings.position_embedding.weight"], vision["embeddings.class_embedding"]
        ),
        "stem_norm": vision.read_norm("pre_layernorm"),
        "stage4_norm": vision.read_norm("post_layernorm"),
        "temporal": {
            "projection": {"kernel": checkpoint["visual_projection.weight"].T},
            "positions": checkpoint["mit.position_embedding"][0],
            **_convert_clip_encoder(checkpoint.select("mit"), options["temporal_depth"]),
        },
    }
    for index, name in enumerate(list_block_names(options["depth"])):
        layer = vision.select(f"encoder.layers.{index}")
        params[name] = {
            **_convert_clip_block(layer),
            "message": layer.read_dense("message_fc"),
            "message_norm": layer.read_norm("message_ln"),
            "message_attention": _convert_clip_attention(layer.select("message_attn")),
        }
    return params


def convert_text_encoder(config: HubConfig, checkpoint: Checkpoint) -> tuple[TextEncoder, Params]:
    """Converts X-CLIP's text encoder.

    Args:
        config: The content of config.json.
        checkpoint: The arrays of the whole model.

    Returns:
        The module and its parameters.
    """
    text_config = config["text_config"]
    encoder = TextEncoder(
        width=text_config["hidden_size"],
        depth=text_config["num_hidden_layers"],
        block=BlockSpec(
            head_count=text_config["num_attention_heads"],
            mlp_dim=text_config["intermediate_size"],
            activation=text_config["hidden_act"],
            epsilon=text_config["layer_norm_eps"],
        ),
        vocabulary_size=text_config["vocab_size"],
        max_token_count=text_config["max_position_embeddings"],
        embedding_dim=config["projection_dim"],
    )
    text = checkpoint.select("text_model")
    return encoder, {
        "tokens": {"embedding": text["embeddings.token_embedding.weight"]},
        "positions": text["embeddings.position_embedding.weight"],
        **_convert_clip_encoder(text, encoder.depth),
        "norm": text.read_norm("final_layer_norm"),
        "projection": {"kernel": checkpoint["text_projection.weight"].T},
    }


def _read_dinov2_architecture(config: HubConfig) -> Architecture:
    options = _read_common_options(config) | {
        "mlp_ratio": float(config["mlp_ratio"]),
        "position_side": config["image_size"] // config["patch_size"],
    }
    if config["use_swiglu_ffn"]:
        # The gate and the values each have two thirds of the channels, in a multiple of 8.
        gate_dim = math.ceil(int(options["width"] * config["mlp_ratio"]) * 2 // 3 / 8) * 8
        options |= {"activation": "swiglu", "mlp_ratio": 2 * gate_dim / options["width"]}
    return Architecture(options, _DINOV2_FRAME_COUNT, min(config["image_size"], _DINOV2_INPUT_SIZE))


def _convert_dinov2(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Params:
    embeddings = checkpoint.select("embeddings")
    params = {
        "stem": {
            "kernel": _flatten_patch_kernel(embeddings["patch_embeddings.projection.weight"]),
            "bias": embeddings["patch_embeddings.projection.bias"],
        },
        **_split_positions(embeddings["position_embeddings"][0], embeddings["cls_token"]),
        "stage4_norm": checkpoint.read_norm("layernorm"),
    }
    is_gated = options["activation"] == "swiglu"
    for index, name in enumerate(list_block_names(options["depth"])):
        layer = checkpoint.select(f"encoder.layer.{index}")
        params[name] = {
            "norm1": layer.read_norm("norm1"),
            "attention": {
                "qkv": layer.select("attention.attention").read_dense("query", "key", "value"),
                "proj": layer.read_dense("attention.output.dense"),
            },
            "attention_scale": layer["layer_scale1.lambda1"],
            "norm2": layer.read_norm("norm2"),
            "hidden": layer.read_dense("mlp.weights_in" if is_gated else "mlp.fc1"),
            "out": layer.read_dense("mlp.weights_out" if is_gated else "mlp.fc2"),
            "mlp_scale": layer["layer_scale2.lambda1"],
        }
    return params


def _read_vjepa2_architecture(config: HubConfig) -> Architecture:
    options = _read_common_options(config) | {
        # Transformers truncates the product, which the module would round.
        "mlp_ratio": int(config["mlp_ratio"] * config["hidden_size"]) / config["hidden_size"],
        "tubelet_size": config["tubelet_size"],
    }
    return Architecture(
        options, min(config["frames_per_clip"], _VJEPA2_FRAME_COUNT), config["crop_size"]
    )


def _convert_vjepa2(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Params:
    encoder = checkpoint.select("encoder")
    params = {
        "stem": {
            "kernel": _flatten_patch_kernel(encoder["embeddings.patch_embeddings.proj.weight"]),
            "bias": encoder["embeddings.patch_embeddings.proj.bias"],
        },
        "stage4_norm": encoder.read_norm("layernorm"),
    }
    for index, name in enumerate(list_block_names(options["depth"])):
        layer = encoder.select(f"layer.{index}")
        params[name] = {
            "norm1": layer.read_norm("norm1"),
            "attention": {
                "qkv": layer.select("attention").read_dense("query", "key", "value"),
                "proj": layer.read_dense("attention.proj"),
            },
            "norm2": layer.read_norm("norm2"),
            "hidden": layer.read_dense("mlp.fc1"),
            "out": layer.read_dense("mlp.fc2"),
        }
    return params


CONVERTERS = {
    "xclip": Converter(_read_xclip_architecture, _convert_xclip),
    "dinov2": Converter(_read_dinov2_architecture, _convert_dinov2),
    "vjepa2": Converter(_read_vjepa2_architecture, _convert_vjepa2),
}
"""By the `model_type` of config.json, which is also the backbone's name."""
