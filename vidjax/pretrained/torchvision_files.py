"""Loads a file of torchvision video weights as a model, with its clip format and class names."""

import dataclasses
import importlib.util
import json
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
from etils import epath

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.storage import filesystem
from data_pipelines.storage.paths import is_local
from vidjax.models import ModelSpec
from vidjax.numerics.types import Variables
from vidjax.pretrained.converters.torchvision import ARCHITECTURES, from_torchvision
from vidjax.pretrained.inference_config import make_inference_config
from vidjax.pretrained.state_dict import read_metadata, read_weights

VERSION = 1
"""The format version of the metadata that `make_safetensors_metadata` writes."""
_METADATA_KEY = "vidjax"
_KINETICS_CLASS_COUNT = 400
_MAX_LOGGED_NAME_COUNT = 6


def make_safetensors_metadata(spec: ModelSpec) -> dict[str, str]:
    """Returns header metadata that preserves what a state dict lacks, such as the clip format.

    Args:
        spec: The exported model.
    """
    return {"format": "pt", _METADATA_KEY: json.dumps({"version": VERSION, **spec.to_json()})}


def read_torchvision_file(path: epath.Path) -> tuple[ModelSpec, Variables, dict[str, Any]]:
    """Reads and converts a file of torchvision video weights.

    Args:
        path: A local weights file. A ".classes.txt" file with the same stem names the classes.

    Returns:
        The model's spec, its Flax variables and its config values by dotted key.

    Raises:
        InputError: If the file is remote, is unreadable or matches no supported architecture.
    """
    if not is_local(path):
        raise InputError(f"{path} is not a local file. Copy it to this machine first.")
    state_dict = read_weights(path)
    try:
        spec, variables, skipped_names = from_torchvision(state_dict)
        metadata = json.loads(read_metadata(path).get(_METADATA_KEY, "null"))
        if metadata and metadata["version"] > VERSION:
            raise ValueError("it was written by a newer version of vidjax. Upgrade vidjax")
        stored_spec = ModelSpec.from_json(metadata) if metadata else None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} cannot be loaded: {error}.") from None
    architecture = ARCHITECTURES[spec.backbone]
    log.info(
        "%s is torchvision's %s. Loaded %d arrays, with none missing. Skipped %s.",
        path,
        architecture.name,
        len(jax.tree.leaves(variables)),
        format_truncated_list(skipped_names, _MAX_LOGGED_NAME_COUNT) or "none",
    )
    if stored_spec:
        spec = dataclasses.replace(
            spec, input=stored_spec.input, multi_label=stored_spec.multi_label
        )
    if spec.classes:
        stored_names = stored_spec.classes if stored_spec else ()
        class_names = _find_class_names(path, len(spec.classes), stored_names)
        spec = dataclasses.replace(spec, classes=class_names or spec.classes)
    return spec, variables, make_inference_config(spec, architecture.eval_clip_count)


def _find_class_names(
    weights_path: epath.Path, class_count: int, stored_names: Sequence[str]
) -> tuple[str, ...]:
    """Returns the names from the classes file, the metadata or Kinetics-400, in that order."""
    names_path = weights_path.with_suffix(".classes.txt")
    if names_path.exists():
        lines = filesystem.read_text(names_path).splitlines()
        names = tuple(line.strip() for line in lines if line.strip())
        if len(names) != class_count:
            raise InputError(
                f"{names_path} has {len(names)} names, but the head of {weights_path.name} has "
                f"{class_count} outputs. List one name per line, in output order."
            )
        return names
    if len(stored_names) == class_count:
        return tuple(stored_names)
    has_kinetics_size = class_count == _KINETICS_CLASS_COUNT
    if has_kinetics_size and (names := _read_kinetics_class_names()):
        log.info("Assuming Kinetics-400 class names. List other names in %s.", names_path.name)
        return names
    log.info(
        "Using class indices as names. List the names in %s, one per line%s.",
        names_path.name,
        ", or install torchvision for the Kinetics-400 names" if has_kinetics_size else "",
    )
    return ()


def _read_kinetics_class_names() -> tuple[str, ...]:
    """Runs only torchvision's metadata module, since importing the package takes seconds."""
    package_spec = importlib.util.find_spec("torchvision")
    if not (package_spec and package_spec.origin):
        return ()
    metadata_path = Path(package_spec.origin).parent / "models" / "_meta.py"
    if not metadata_path.exists():
        return ()
    return tuple(runpy.run_path(str(metadata_path)).get("_KINETICS400_CATEGORIES", ()))
