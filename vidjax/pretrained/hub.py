"""Loads pretrained image network weights from the Hugging Face Hub or from a file."""

import functools
import os
from typing import NamedTuple

import flax.linen as nn
import jax
from safetensors import SafetensorError
from safetensors.numpy import load_file

from data_pipelines.common.errors import InputError, make_not_found_error
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.storage import filesystem
from data_pipelines.storage.paths import to_absolute_path
from vidjax.numerics.trees import compute_tree_digest
from vidjax.numerics.types import Variables
from vidjax.pretrained.converters.torch import from_torch
from vidjax.pretrained.download import REPOSITORY_ID_PATTERN, WEIGHTS_FILE_NAME, fetch_from_hub


class ImageWeights(NamedTuple):
    """The weights of a pretrained image network.

    Attributes:
        variables: The Flax collections.
        source: A Hub repository ID or an absolute path.
        digest: The digest of `variables`.
    """

    variables: Variables
    source: str
    digest: str


def load_image_weights(
    source: PathLike,
    network: nn.Module,
    input_shape: tuple[int, ...],
    config_key: str | None = None,
) -> ImageWeights:
    """Loads an image network's weights, and downloads them if necessary.

    Args:
        source: A Hub repository ID such as "timm/resnet50.tv_in1k", a safetensors file, or a
            directory that contains model.safetensors.
        network: The network that defines the weights' structure.
        input_shape: Any input shape that `network` accepts.
        config_key: The config key that sets `source`, for error messages. None refers to the
            `weights` parameter.

    Raises:
        InputError: If the weights cannot be found or downloaded, or do not match `network`.
    """
    source = os.fspath(source)
    local_path = str(to_absolute_path(source))
    if os.path.exists(local_path):
        source = local_path
        path = os.path.join(source, WEIGHTS_FILE_NAME) if os.path.isdir(source) else source
    elif REPOSITORY_ID_PATTERN.fullmatch(source):
        alternative = f"pass the file's path with {format_weights_parameter(config_key)}"
        paths = fetch_from_hub(source, [WEIGHTS_FILE_NAME], alternative=alternative)
        path = str(paths[WEIGHTS_FILE_NAME])
    else:
        raise make_not_found_error("weights file", source)
    try:
        file_version = filesystem.get_size_and_mtime(path)
        variables, digest = _read_variables(path, file_version, network, input_shape)
    except (SafetensorError, OSError, TypeError, ValueError) as error:
        raise InputError(
            f"{source} is not a safetensors file of {type(network).__name__}'s weights: {error}."
        ) from None
    return ImageWeights(variables, source, digest)


@functools.lru_cache(1)
def _read_variables(
    path: str, _file_version: object, network: nn.Module, input_shape: tuple[int, ...]
) -> tuple[Variables, str]:
    """Returns the variables and their digest.

    The last result is cached, since each call of `search` or `extract` would reread the file.
    `_file_version` invalidates the cache when the file changes.
    """
    key = jax.eval_shape(jax.random.key, 0)
    images = jax.ShapeDtypeStruct(input_shape, "float32")
    variables = from_torch(load_file(path), jax.eval_shape(network.init, key, images))
    return variables, compute_tree_digest(variables)


def format_weights_parameter(config_key: str | None) -> str:
    """Formats the name of the option that selects image weights, for a message.

    Args:
        config_key: A config key, or None for the `weights` parameter.
    """
    return format_parameter("weights") if config_key is None else format_config_key(config_key)
