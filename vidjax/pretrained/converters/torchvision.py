"""Converts video network weights to and from the state dicts of `torchvision.models.video`."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

import jax
import numpy as np

from data_pipelines.common.arithmetic import ceil_divide
from data_pipelines.common.types import ArrayMapping, Arrays
from vidjax.models.backbones.swin import PATCH_SIZE, WINDOW_SIZE, compute_relative_position_index
from vidjax.models.layers.norm import BatchNorm
from vidjax.models.spec import HeadSpec, InputSpec, ModelSpec
from vidjax.models.video_network import VideoNetwork
from vidjax.numerics.types import Variables
from vidjax.pretrained.converters.torch import from_torch, get_torch_shapes, to_torch


class Architecture(NamedTuple):
    """A torchvision video model.

    Attributes:
        name: The name of its builder function in torchvision.
        head_name: The name of its classification layer.
        input_spec: The clip format with which its Kinetics-400 weights were evaluated.
        eval_clip_count: The number of clips per video in that evaluation.
    """

    name: str
    head_name: str
    input_spec: InputSpec
    eval_clip_count: int


_RESNET_INPUT = InputSpec(frames=16, interval=1 / 15, size=112, short_side=128, modality="rgb")
_SWIN_INPUT = InputSpec(frames=32, interval=1 / 15, size=224, short_side=256, modality="rgb")
ARCHITECTURES = {
    "r3d_18": Architecture("r3d_18", "fc", _RESNET_INPUT, eval_clip_count=5),
    "r2plus1d_18": Architecture("r2plus1d_18", "fc", _RESNET_INPUT, eval_clip_count=5),
    "swin_t": Architecture("swin3d_t", "head", _SWIN_INPUT, eval_clip_count=4),
    "swin_s": Architecture("swin3d_s", "head", _SWIN_INPUT, eval_clip_count=4),
    "swin_b": Architecture("swin3d_b", "head", _SWIN_INPUT, eval_clip_count=4),
}
"""torchvision's models, by vidjax backbone name."""

_TORCHVISION_OPTIONS = {"stem": "torchvision", "width": 64}
_SWIN_B_STEM_CHANNELS = 128
_RESNET_STEM_KEY = "stem.0.weight"
_SWIN_STEM_KEY = "patch_embed.proj.weight"
_BIAS_TABLE_SUFFIX = "relative_position_bias_table"
_POSITION_INDEX_SUFFIX = "relative_position_index"
_IGNORED_BUFFER_SUFFIXES = ("num_batches_tracked", _POSITION_INDEX_SUFFIX)
_FINAL_NORM_BIAS_PATTERN = r"stage4_(norm|block2\.layer2\.(time\.)?norm)\.bias"
_NAME_SUBSTITUTIONS: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    # ResNets.
    (r"^stem\.(space\.)?conv", "stem.0"),
    (r"^stem\.(space\.)?norm", "stem.1"),
    (r"^stem\.time\.conv", "stem.3"),
    (r"^stem\.time\.norm", "stem.4"),
    (r"\.layer(\d)\.conv", r".conv\1.0"),
    (r"\.layer(\d)\.space\.conv", r".conv\1.0.0"),
    (r"\.layer(\d)\.space\.norm", r".conv\1.0.1"),
    (r"\.layer(\d)\.time\.conv", r".conv\1.0.3"),
    (r"\.layer(\d)\.(time\.)?norm", r".conv\1.1"),
    (r"\.shortcut\.conv", ".downsample.0"),
    (r"\.shortcut\.norm", ".downsample.1"),
    (
        r"^stage(\d)_block(\d+)(?=\.(conv|down))",
        lambda match: f"layer{match[1]}.{int(match[2]) - 1}",
    ),
    # Swin.
    (r"^stem\.(?=weight|bias)", "patch_embed.proj."),
    (r"^stem_norm", "patch_embed.norm"),
    (
        r"^stage(\d)_block(\d+)",
        lambda match: f"features.{2 * int(match[1]) - 2}.{int(match[2]) - 1}",
    ),
    (r"^stage(\d)_merge", lambda match: f"features.{2 * int(match[1]) - 1}"),
    (r"^stage\d_norm", "norm"),
    (r"\.attention\.", ".attn."),
    (r"position_bias", _BIAS_TABLE_SUFFIX),
    (r"\.hidden\.", ".mlp.0."),
    (r"\.out\.", ".mlp.3."),
]
"""Regular expression substitutions from vidjax's names to torchvision's, applied in order."""


class ImportedModel(NamedTuple):
    """A model converted from a torchvision state dict.

    Attributes:
        spec: The model. Its class names are indices, since a state dict stores no names.
        variables: The Flax collections.
        skipped_names: The state dict's unused keys.
    """

    spec: ModelSpec
    variables: Variables
    skipped_names: list[str]


def find_architecture(spec: ModelSpec) -> Architecture | None:
    """Returns the equivalent torchvision model, or None if the backbone, width or stem has none.

    Args:
        spec: A vidjax model.
    """
    option_names = ["width"] if spec.backbone.startswith("swin") else _TORCHVISION_OPTIONS
    has_standard_options = all(
        spec.options.get(name, _TORCHVISION_OPTIONS[name]) == _TORCHVISION_OPTIONS[name]
        for name in option_names
    )
    return ARCHITECTURES.get(spec.backbone) if has_standard_options else None


def to_torchvision(spec: ModelSpec, variables: Variables) -> Arrays:
    """Converts a model to a torchvision state dict of NumPy arrays.

    Args:
        spec: A model for which `find_architecture` succeeds.
        variables: The model's Flax collections.

    Returns:
        The backbone's arrays and, if the "classes" head is linear, the head's.
    """
    backbone_arrays = to_torch(
        {collection: tree.get("backbone", {}) for collection, tree in variables.items()}
    )
    state_dict = {_to_torchvision_name(name): array for name, array in backbone_arrays.items()}
    for name, array in list(state_dict.items()):
        if name == _SWIN_STEM_KEY:
            state_dict[name] = np.moveaxis(array.reshape(-1, *PATCH_SIZE, 3), -1, 1)
        elif name.endswith(_BIAS_TABLE_SUFFIX) and spec.input:
            stage_index = int(name.split(".")[1]) // 2
            state_dict[name] = array.T
            index_name = name.replace(_BIAS_TABLE_SUFFIX, _POSITION_INDEX_SUFFIX)
            state_dict[index_name] = _make_position_index(spec.input, stage_index)
    if linear_head := _fold_linear_head(spec.heads.get("classes"), variables):
        head_name = ARCHITECTURES[spec.backbone].head_name
        state_dict[f"{head_name}.weight"], state_dict[f"{head_name}.bias"] = linear_head
    return {name: np.ascontiguousarray(array) for name, array in state_dict.items()}


def from_torchvision(state_dict: ArrayMapping) -> ImportedModel:
    """Detects the architecture of a torchvision state dict, and converts its weights.

    Args:
        state_dict: NumPy arrays by torchvision name, with an optional common prefix.

    Raises:
        ValueError: If the arrays match no supported architecture. The message gives the reason.
    """
    prefix, backbone = _detect_prefix_and_backbone(state_dict)
    architecture = ARCHITECTURES[backbone]
    skipped_names = [name for name in state_dict if not name.startswith(prefix)]
    unused_arrays = {
        name.removeprefix(prefix): _convert_swin_layout(name, array)
        for name, array in state_dict.items()
        if name.startswith(prefix) and not name.endswith(_IGNORED_BUFFER_SUFFIXES)
    }
    options = {**_TORCHVISION_OPTIONS, "dropout_rate": 0.0}
    spec = ModelSpec(backbone, options, architecture.input_spec)
    clips = jax.ShapeDtypeStruct((1, 2, 8, 8, 3), "float32")
    network_template = jax.eval_shape(VideoNetwork(spec).init, jax.random.key(0), clips)
    template = {collection: tree["backbone"] for collection, tree in network_template.items()}
    shapes = get_torch_shapes(template)
    expected_shapes = {_to_torchvision_name(name): shape for name, shape in shapes.items()}
    _check_shapes(architecture, unused_arrays, expected_shapes)
    backbone_arrays = {name: unused_arrays.pop(_to_torchvision_name(name)) for name in shapes}
    variables = {
        collection: {"backbone": tree}
        for collection, tree in from_torch(backbone_arrays, template).items()
    }

    feature_dim = next(
        shape[0] for name, shape in shapes.items() if re.match(_FINAL_NORM_BIAS_PATTERN, name)
    )
    if head_params := _pop_linear_head(unused_arrays, architecture.head_name, feature_dim):
        classes = tuple(map(str, range(len(head_params["bias"]))))
        spec = dataclasses.replace(spec, heads={"classes": HeadSpec(len(classes))}, classes=classes)
        variables["params"]["classes_head"] = {"out": head_params}
    skipped_names += [prefix + name for name in unused_arrays]
    return ImportedModel(spec, variables, sorted(skipped_names))


def _to_torchvision_name(name: str) -> str:
    for pattern, replacement in _NAME_SUBSTITUTIONS:
        name = re.sub(pattern, replacement, name)
    return name


def _detect_prefix_and_backbone(state_dict: ArrayMapping) -> tuple[str, str]:
    """Returns the key prefix of a wrapper such as DataParallel, and the most likely backbone."""
    stem_suffixes = (f".{_RESNET_STEM_KEY}", f".{_SWIN_STEM_KEY}")
    stem_keys = [name for name in state_dict if f".{name}".endswith(stem_suffixes)]
    if not stem_keys:
        names = ", ".join(architecture.name for architecture in ARCHITECTURES.values())
        raise ValueError(f"its arrays match none of torchvision's {names}")
    if len(stem_keys) > 1:
        raise ValueError(
            f"it contains multiple networks, at {stem_keys[0]} and {stem_keys[1]}. Save only one"
        )
    stem_key = stem_keys[0]
    prefix = stem_key.removesuffix(_RESNET_STEM_KEY).removesuffix(_SWIN_STEM_KEY)
    if stem_key.endswith(_RESNET_STEM_KEY):
        return prefix, "r2plus1d_18" if f"{prefix}stem.3.weight" in state_dict else "r3d_18"
    if state_dict[stem_key].shape[:1] == (_SWIN_B_STEM_CHANNELS,):
        return prefix, "swin_b"
    return prefix, "swin_s" if f"{prefix}features.4.6.norm1.weight" in state_dict else "swin_t"


def _convert_swin_layout(name: str, array: np.ndarray) -> np.ndarray:
    """Prepares the two Swin arrays for which `from_torch`'s kernel transpose is insufficient.

    The patch embedding is a dense layer in vidjax. The bias table is not a kernel, so it is
    transposed here to cancel that transpose.
    """
    if name.endswith(_SWIN_STEM_KEY) and array.shape[1:] == (3, *PATCH_SIZE):
        return np.moveaxis(array, 1, -1).reshape(len(array), -1)
    return array.T if name.endswith(_BIAS_TABLE_SUFFIX) else array


def _check_shapes(
    architecture: Architecture, arrays: ArrayMapping, expected_shapes: Mapping[str, tuple[int, ...]]
) -> None:
    """Raises ValueError if backbone arrays are missing, have the wrong shape or are unexpected.

    Unexpected arrays in the backbone's modules indicate a deeper network, which must not be
    truncated silently.
    """
    module_names = {name.partition(".")[0] for name in expected_shapes}
    names_by_error: dict[str, Collection[str]] = {
        "missing": expected_shapes.keys() - arrays.keys(),
        "with the wrong shape": [
            name
            for name, array in arrays.items()
            if array.shape != expected_shapes.get(name, array.shape)
        ],
        "unexpected": [
            name
            for name in arrays.keys() - expected_shapes.keys()
            if name.partition(".")[0] in module_names
        ],
    }
    descriptions = [
        f"{len(names)} {error}, such as {min(names)}"
        for error, names in names_by_error.items()
        if names
    ]
    if descriptions:
        raise ValueError(
            f"its arrays do not match the closest architecture, {architecture.name}: "
            f"{'; '.join(descriptions)}"
        )


def _pop_linear_head(arrays: Arrays, head_name: str, feature_dim: int) -> Arrays | None:
    """Removes and returns a single linear layer, which may follow dropout in a Sequential."""
    names = sorted(name for name in arrays if name.startswith(f"{head_name}."))
    if [name.rpartition(".")[2] for name in names] != ["bias", "weight"]:
        return None
    bias_shape, weight_shape = (arrays[name].shape for name in names)
    if len(bias_shape) != 1 or weight_shape != (*bias_shape, feature_dim):
        return None
    bias, weight = (arrays.pop(name).astype(np.float32) for name in names)
    return {"kernel": weight.T, "bias": bias}


def _fold_linear_head(
    head: HeadSpec | None, variables: Variables
) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns a linear head's weight and bias, with any input BatchNorm folded in, or None."""
    if head is None or head.hidden or "output" in head.norms or head.source != "embedding":
        return None
    params = variables["params"]["classes_head"]
    kernel, bias = params["out"]["kernel"], params["out"]["bias"]
    if "input" in head.norms:
        norm_params = params["input_norm"]
        statistics = variables["batch_stats"]["classes_head"]["input_norm"]
        gain = norm_params["scale"] / np.sqrt(statistics["var"] + BatchNorm.epsilon)
        bias = bias + (norm_params["bias"] - statistics["mean"] * gain) @ kernel
        kernel = kernel * gain[:, None]
    return kernel.T, bias


def _make_position_index(input_spec: InputSpec, stage_index: int) -> np.ndarray:
    """Returns a `relative_position_index` buffer with which torchvision matches vidjax.

    For a feature map smaller than the window, torchvision slices the buffer's top-left corner,
    which by default holds the offsets of other tokens. This writes the correct offsets there.
    """
    total_strides = np.multiply(PATCH_SIZE, (1, 2**stage_index, 2**stage_index))
    clip_size = np.array([input_spec.frames, input_spec.size, input_spec.size])
    map_size = ceil_divide(clip_size, total_strides)
    full_index = compute_relative_position_index(WINDOW_SIZE)
    corner_index = compute_relative_position_index(tuple(np.minimum(map_size, WINDOW_SIZE)))
    full_index[: len(corner_index), : len(corner_index)] = corner_index
    return full_index
