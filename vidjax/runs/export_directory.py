"""Reads and writes the files of an export directory that vidjax can load again."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy
from etils import epath
from flax.traverse_util import unflatten_dict

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import Arrays
from data_pipelines.storage import serialization
from vidjax.models import ModelSpec
from vidjax.numerics.trees import compute_tree_digest, flatten_by_path
from vidjax.runs.leakage import TrainingDigests
from vidjax.runs.saved_model import SavedModel

FORMAT_VERSION = 2
CONFIG_FILE_NAME = "config.json"
WEIGHTS_FILE_NAME = "model.safetensors"
_FORMAT_NAME = "vidjax export"


@dataclass(frozen=True)
class ExportDirectory:
    """A directory that `vidjax.export` writes.

    Attributes:
        path: The directory, which need not exist.
    """

    path: epath.Path

    def has_export(self) -> bool:
        """Returns whether the directory's config.json is that of a vidjax export."""
        try:
            config = serialization.read_json(self.path / CONFIG_FILE_NAME)
        except InputError:
            return False
        return isinstance(config, dict) and config.get("format") == _FORMAT_NAME

    def list_exported_files(self) -> set[str]:
        """Returns the file names that config.json lists, or an empty set if there is no export."""
        file_names = self._read_config().get("files") if self.has_export() else None
        return set(map(str, file_names)) if isinstance(file_names, list) else set()

    def write(
        self, model: SavedModel, training_digests: TrainingDigests, description: Mapping[str, Any]
    ) -> None:
        """Writes the weights, the arrays and config.json, which lists all files. Call it last.

        Args:
            model: The model to export.
            training_digests: The videos that the model was trained on.
            description: Additional JSON fields for config.json.
        """
        weights = {"params": model.params, "state": model.state}
        arrays = {name: np.array(x, order="C") for name, x in flatten_by_path(weights).items()}
        (self.path / WEIGHTS_FILE_NAME).write_bytes(safetensors.numpy.save(arrays))
        array_files = {
            "features": model.setup_arrays,
            "moments": model.activation_statistics,
            "seen": training_digests.to_arrays(),
        }
        for name, file_arrays in array_files.items():
            if any(array.size for array in file_arrays.values()):
                serialization.write_arrays(self.path / f"{name}.npz", file_arrays)
        spec_json = model.spec.to_json()
        config = {
            "format": _FORMAT_NAME,
            "version": FORMAT_VERSION,
            "files": sorted({CONFIG_FILE_NAME, *(child.name for child in self.path.iterdir())}),
            "weights_digest": compute_tree_digest(weights),
            "step": model.step,
            "step_count": model.step_count,
            **description,
            "classes": spec_json.pop("classes"),
            "settings": dict(model.config),
            "model": spec_json,
        }
        serialization.write_json(self.path / CONFIG_FILE_NAME, config)

    def read(self) -> SavedModel:
        """Returns the exported model. Raises InputError if one of its files is corrupt."""
        config = self._read_config()
        try:
            spec = ModelSpec.from_json({**config["model"], "classes": config["classes"]})
            model_config = dict(config["settings"])
            step, step_count = (
                msgspec.convert(config.get(key), int | None) for key in ("step", "step_count")
            )
        except (ValueError, KeyError, TypeError) as error:
            raise self._make_corruption_error(CONFIG_FILE_NAME, error) from None
        try:
            tree = unflatten_dict(
                safetensors.numpy.load((self.path / WEIGHTS_FILE_NAME).read_bytes()), "."
            )
        except (OSError, safetensors.SafetensorError) as error:
            raise self._make_corruption_error(WEIGHTS_FILE_NAME, error) from None
        if compute_tree_digest(tree) != config.get("weights_digest"):
            raise self._make_corruption_error(
                WEIGHTS_FILE_NAME, f"its digest does not match weights_digest in {CONFIG_FILE_NAME}"
            )
        return SavedModel(
            path=self.path,
            spec=spec,
            params=tree.get("params", {}),
            state=tree.get("state", {}),
            config=model_config,
            setup_arrays=self._read_arrays("features"),
            activation_statistics=self._read_arrays("moments"),
            step=step,
            step_count=step_count,
        )

    def read_training_digests(self) -> TrainingDigests:
        """Returns the digests of the training videos, which are empty if none were exported."""
        arrays = self._read_arrays("seen")
        try:
            return TrainingDigests.from_arrays(arrays) if arrays else TrainingDigests()
        except KeyError as error:
            raise self._make_corruption_error("seen.npz", f"{error} is missing") from None

    def _read_config(self) -> dict[str, Any]:
        return serialization.read_versioned_json(self.path / CONFIG_FILE_NAME, FORMAT_VERSION)

    def _read_arrays(self, name: str) -> Arrays:
        path = self.path / f"{name}.npz"
        try:
            return (
                serialization.read_arrays(path)
                if path.name in self.list_exported_files() and path.exists()
                else {}
            )
        except Exception as error:  # NumPy and zipfile raise many exception types.
            raise self._make_corruption_error(path.name, error) from None

    def _make_corruption_error(self, name: str, cause: object) -> InputError:
        return InputError(f"{self.path / name} is corrupt: {cause}. Export the run again.")
