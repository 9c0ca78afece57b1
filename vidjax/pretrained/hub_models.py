"""Reads X-CLIP, DINOv2 and V-JEPA 2 models, by Hub name or from a directory of their files."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import ml_dtypes  # noqa: F401  Registers bfloat16 with NumPy.
import numpy as np
from safetensors import SafetensorError, safe_open

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import PathLike
from data_pipelines.sampling.clips import WHOLE_VIDEO_INTERVAL
from data_pipelines.storage import serialization
from data_pipelines.storage.paths import is_local, to_absolute_path
from vidjax.models import InputSpec, ModelSpec, make_backbone
from vidjax.numerics.types import Params
from vidjax.pretrained.catalog import CATALOG
from vidjax.pretrained.converters.transformers import CONVERTERS, Checkpoint, HubConfig
from vidjax.pretrained.download import REPOSITORY_ID_PATTERN, WEIGHTS_FILE_NAME, fetch_from_hub

CONFIG_FILE_NAME = "config.json"
TOKENIZER_FILE_NAME = "tokenizer.json"
_TEXT_FAMILY = "xclip"


def is_hub_model(source: PathLike) -> bool:
    """Returns whether `source` is a Hub name or a directory of Transformers' files.

    A name must mention a supported family, so that a mistyped run is not requested from the Hub.

    Args:
        source: A name such as "facebook/dinov2-small", or a path.
    """
    name = os.fspath(source)
    path = to_absolute_path(name)
    if not is_local(path):
        return False
    if path.exists():
        with contextlib.suppress(InputError):
            config = serialization.read_json(path / CONFIG_FILE_NAME)
            return isinstance(config, dict) and "model_type" in config
        return False
    return name in CATALOG or (
        bool(REPOSITORY_ID_PATTERN.fullmatch(name))
        and any(family in path.name.lower() for family in CONVERTERS)
        and not path.parent.exists()
    )


@dataclasses.dataclass(frozen=True)
class HubModel:
    """The local files of a model in Transformers' format.

    Attributes:
        source: The Hub name, or the absolute path of the directory.
        paths: The files by name.
        config: The content of config.json.
    """

    source: str
    paths: dict[str, Path]
    config: HubConfig

    @classmethod
    def open(cls, source: PathLike) -> "HubModel":
        """Finds a model's files, and downloads them if necessary.

        Args:
            source: A name or a directory for which `is_hub_model` is true.

        Raises:
            InputError: If the files are unavailable, or the model's family is not supported.
        """
        name = os.fspath(source)
        directory = Path(to_absolute_path(name))
        file_names = [CONFIG_FILE_NAME, WEIGHTS_FILE_NAME, TOKENIZER_FILE_NAME]
        if directory.exists():
            name = str(directory)
            paths = {file_name: directory / file_name for file_name in file_names}
        else:
            if _TEXT_FAMILY not in directory.name.lower():
                file_names.remove(TOKENIZER_FILE_NAME)
            paths = fetch_from_hub(
                name,
                file_names,
                revision=CATALOG[name].revision if name in CATALOG else "main",
                alternative="into any directory, and pass its path instead of the name",
            )
        config = serialization.read_json(paths[CONFIG_FILE_NAME])
        model_type = config.get("model_type") if isinstance(config, dict) else None
        if not isinstance(model_type, str) or model_type not in CONVERTERS:
            raise InputError(
                f"{name} has the model_type '{model_type}'. The supported types are "
                f"{', '.join(CONVERTERS)}."
            )
        return cls(name, paths, config)

    @property
    def has_text_encoder(self) -> bool:
        """Whether the model embeds text in the space of its video embeddings."""
        return bool(self.config["model_type"] == _TEXT_FAMILY)

    def read_spec(self) -> ModelSpec:
        """Returns the spec of the video backbone, whose one clip spans the video."""
        family = self.config["model_type"]
        with self._translate_errors():
            options, frame_count, size = CONVERTERS[family].read_architecture(self.config)
        input_spec = InputSpec(
            frames=frame_count,
            interval=WHOLE_VIDEO_INTERVAL,
            size=size,
            short_side=size,
            modality="rgb",
        )
        return ModelSpec(backbone=family, options=options, input=input_spec)

    def read_backbone_params(self) -> Params:
        """Returns the float32 parameters of the backbone that `read_spec` describes."""
        spec = self.read_spec()
        assert spec.input
        clips = jax.ShapeDtypeStruct(
            (1, spec.input.frames, spec.input.size, spec.input.size, 3), "float32"
        )
        with self.open_checkpoint() as checkpoint:
            params = CONVERTERS[spec.backbone].convert_weights(checkpoint, spec.options)
            backbone = make_backbone(spec.backbone, **spec.options)
            check_shapes(params, backbone.init, clips)
        return params

    @contextlib.contextmanager
    def open_checkpoint(self) -> Iterator[Checkpoint]:
        """Opens the weights file, and reports any failure to convert it as an `InputError`."""
        with self._translate_errors(), safe_open(self.paths[WEIGHTS_FILE_NAME], "numpy") as file:
            # A checkpoint with a classification head has the backbone under the family's name.
            prefix = f"{self.config['model_type']}."
            names = {name.removeprefix(prefix): name for name in file.keys()}  # noqa: SIM118
            yield Checkpoint(lambda name: np.asarray(file.get_tensor(names[name]), np.float32))

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (
            ArithmeticError,
            KeyError,
            OSError,
            SafetensorError,
            TypeError,
            ValueError,
        ) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(
                f"{self.source} cannot be loaded: {cause}. Check that its {CONFIG_FILE_NAME} and "
                f"{WEIGHTS_FILE_NAME} in {self.paths[WEIGHTS_FILE_NAME].parent} are complete and "
                "belong to the same model."
            ) from None


def check_shapes(params: Params, init: Any, *inputs: jax.ShapeDtypeStruct) -> None:
    """Raises ValueError unless converted parameters have the shapes that a module expects.

    Args:
        params: The converted parameters.
        init: The module's `init` method.
        *inputs: The shapes of the module's inputs.
    """

    def check_shape(path: jax.tree_util.KeyPath, expected: Any, actual: np.ndarray) -> None:
        if expected.shape != actual.shape:
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            raise ValueError(f"{name} has the shape {actual.shape}, not {expected.shape}")

    key = jax.eval_shape(jax.random.key, 0)
    jax.tree.map_with_path(check_shape, jax.eval_shape(init, key, *inputs)["params"], params)
