"""Writes an export to a staging directory, verifies it, and then copies it to its destination."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Sequence
from typing import Any

import jax
import safetensors.numpy
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.storage import atomic, filesystem, outputs
from vidjax.exporters import metadata, verification
from vidjax.exporters.functions import standalone_functions
from vidjax.exporters.jax_export import PLATFORMS, serialize_function
from vidjax.inference.load import read_training_digests
from vidjax.inference.registry import get_spec_family
from vidjax.interfaces.model_family import TrainedModel
from vidjax.models import BACKBONES
from vidjax.pretrained.converters.torchvision import find_architecture, to_torchvision
from vidjax.pretrained.torchvision_files import make_safetensors_metadata
from vidjax.runs.export_directory import CONFIG_FILE_NAME, WEIGHTS_FILE_NAME, ExportDirectory
from vidjax.runs.saved_model import SavedModel

_TORCHVISION_FILE_NAME = "torchvision.safetensors"
_INFERENCE_KEYS = ("eval.clips", "eval.views", "eval.crops", "eval.squeeze", "precision")


def check_destination(
    output_directory: epath.Path,
    file_names: Sequence[str] = (CONFIG_FILE_NAME, WEIGHTS_FILE_NAME, "model.jaxexport"),
) -> None:
    """Raises InputError if the export would overwrite a file that no earlier export wrote.

    Args:
        output_directory: The export's destination.
        file_names: The files that will be written.
    """
    exported_names = ExportDirectory(output_directory).list_exported_files()
    new_names = [name for name in file_names if name not in exported_names]
    outputs.check_output_names(output_directory, new_names, description="a file of a vidjax export")


def write_export(
    saved_model: SavedModel, model: TrainedModel, output_directory: epath.Path
) -> dict[str, str]:
    """Writes and verifies an export.

    Args:
        saved_model: The spec, weights and config to export.
        model: The model built from `saved_model`.
        output_directory: The export's destination.

    Returns:
        Each file's path by its role, such as "weights" or "function".

    Raises:
        InputError: If the export would overwrite its source, or fails verification.
    """
    source_path = saved_model.path
    is_exported_file = (
        source_path.parent == output_directory
        and source_path.name in ExportDirectory(output_directory).list_exported_files()
    )
    if source_path == output_directory or is_exported_file:
        raise InputError(
            f"The export would overwrite its source, {source_path}. "
            "Choose another output directory."
        )
    family = get_spec_family(saved_model.spec)
    # The other keys describe the training, and may contain the user's private paths.
    key_prefixes = (*family.inherited_keys, *_INFERENCE_KEYS)
    config = {
        key: value for key, value in saved_model.config.items() if key.startswith(key_prefixes)
    }
    saved_model = dataclasses.replace(
        saved_model, state=family.select_export_state(saved_model.state), config=config
    )
    with tempfile.TemporaryDirectory(prefix="vidjax-") as temporary_path:
        staging_directory = epath.Path(temporary_path)
        file_names = _write_and_verify(saved_model, model, staging_directory)
        _copy_export(staging_directory, output_directory)
    return {role: str(output_directory / name) for role, name in file_names.items()}


def _write_and_verify(
    saved_model: SavedModel, model: TrainedModel, directory: epath.Path
) -> dict[str, str]:
    """Returns the written files' names by role."""
    spec = saved_model.spec
    cases = verification.make_verification_cases(model)
    relative_errors = {}
    file_names = {"weights": WEIGHTS_FILE_NAME, "config": CONFIG_FILE_NAME}
    description: dict[str, Any] = {
        "sampling": get_spec_family(spec).get_exporter().describe_sampling(model),
        "jax": {"version": jax.__version__, "platforms": PLATFORMS},
        "functions": {},
    }
    for name, standalone in standalone_functions(model).items():
        path = directory / f"{name}.jaxexport"
        case = cases[name]
        log.info("Writing and verifying %s.", path.name)
        path.write_bytes(serialize_function(standalone))
        relative_errors[path.name] = verification.verify_function(path, case)
        file_names["function" if name == "model" else name] = path.name
        description["functions"][path.name] = metadata.describe_function(standalone, case.outputs)

    if architecture := find_architecture(spec):
        path = directory / _TORCHVISION_FILE_NAME
        arrays = to_torchvision(spec, jax.device_get(saved_model.variables))
        path.write_bytes(safetensors.numpy.save(arrays, make_safetensors_metadata(spec)))
        relative_errors[path.name] = verification.verify_torchvision(
            path, cases["model"], saved_model.config
        )
        file_names["torchvision"] = path.name
        description["torchvision"] = metadata.describe_torchvision(
            architecture.name, spec, has_head=f"{architecture.head_name}.bias" in arrays
        )
    elif spec.backbone in BACKBONES:
        log.info(
            "Skipping the torchvision file: torchvision has no %s with this width and stem.",
            spec.backbone,
        )

    description |= {"errors": relative_errors, "multi_label": spec.multi_label}
    ExportDirectory(directory).write(saved_model, read_training_digests(saved_model), description)
    verification.verify_weights(directory / WEIGHTS_FILE_NAME, saved_model)
    log.info(
        "The exported outputs match the model's, with a relative error of %.1g.",
        max(relative_errors.values()),
    )
    return file_names


def _copy_export(staging_directory: epath.Path, output_directory: epath.Path) -> None:
    """Replaces any earlier export in `output_directory`.

    Every file is first copied under a temporary name, so a full disk leaves the earlier export
    intact. Its files are then deleted, so none is mistaken for a new one. The config lists every
    file and is renamed first, so a retry may overwrite the files of an interrupted call.
    """
    file_names = sorted(
        ExportDirectory(staging_directory).list_exported_files(),
        key=lambda name: name == CONFIG_FILE_NAME,
    )
    check_destination(output_directory, file_names)
    filesystem.make_directory(output_directory)
    stale_names = ExportDirectory(output_directory).list_exported_files() - {CONFIG_FILE_NAME}
    with contextlib.ExitStack() as stack:  # Renames the files in reverse order.
        for name in file_names:
            temporary_path = stack.enter_context(atomic.replace_file(output_directory / name))
            temporary_path.write_bytes((staging_directory / name).read_bytes())
        for path in filesystem.list_children(output_directory):
            if path.name in stale_names:
                path.unlink()
