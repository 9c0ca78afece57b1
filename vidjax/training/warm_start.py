"""Initializes a run from the weights of another run, an export or a published model."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import jax
from etils import epath

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.sampling.clips import WHOLE_VIDEO_INTERVAL
from vidjax.configuration import Config
from vidjax.configuration.transformer_defaults import apply_transformer_defaults
from vidjax.inference.load import read_saved_model, read_training_digests
from vidjax.inference.registry import get_config_family, get_spec_family
from vidjax.models import ModelSpec
from vidjax.models.backbones.registry import VISION_TRANSFORMERS
from vidjax.models.backbones.vit import VisionTransformer
from vidjax.numerics.trees import compute_tree_digest
from vidjax.numerics.types import ModelState, Params
from vidjax.runs import checkpoints
from vidjax.runs.compatibility import make_warm_start_record
from vidjax.runs.run_directory import DataRecord, RunDirectory, RunRecord, WarmStartRecord, is_run
from vidjax.runs.saved_model import SavedModel, read_run_model

_ARCHITECTURE_KEYS = ("model.backbone", "model.width")
_NON_INHERITED_KEYS = ("model.dropout_rate", "model.noise")
_MAX_LOGGED_NAME_COUNT = 6


@dataclass(frozen=True)
class WarmStartSource:
    """The pretrained model that the `init` argument of `vidjax.train` refers to.

    Attributes:
        path: The run, export or weight file.
        spec: The source model's specification.
        record: The source run's record. For other sources it has no steps and no data.
        warm_start_record: Identifies the source in the new run's config.json.
        read_model: Reads the weights, so that a checkpoint is read only when it is needed.
    """

    path: epath.Path
    spec: ModelSpec
    record: RunRecord
    warm_start_record: WarmStartRecord
    read_model: Callable[[], SavedModel]

    @classmethod
    def open(cls, path: PathLike) -> "WarmStartSource":
        """Opens a warm-start source.

        Args:
            path: A run, an export or a weight file: anything that `vidjax.load` accepts.
        """
        if not is_run(path):
            model = read_saved_model(path)
            digest = compute_tree_digest(model.variables)
            record = RunRecord(
                config=model.config,
                step_count=0,
                data=DataRecord(origin=None, classes=[], train_size=0, eval_size=0, videos={}),
                training_digests=read_training_digests(model),
            )
            return cls(
                path=model.path,
                spec=model.spec,
                record=record,
                warm_start_record=WarmStartRecord(
                    str(model.path), fingerprint=digest, experiment_id=digest
                ),
                read_model=lambda: model,
            )
        run_directory = RunDirectory.open(path)
        record = run_directory.read_record()
        step = checkpoints.require_latest_step(run_directory)
        if step < record.step_count:
            log.warning(
                "%s is unfinished: at step %d of %d.", run_directory.path, step, record.step_count
            )
        return cls(
            path=run_directory.path,
            spec=run_directory.read_model_spec(),
            record=record,
            warm_start_record=make_warm_start_record(run_directory, record, step),
            read_model=partial(read_run_model, run_directory, step),
        )

    def inherit_config(self, config: Config, explicit_keys: set[str]) -> Config:
        """Returns a copy of `config` with the source's backbone and input values.

        Args:
            config: The new run's config. Keys that a variant has pinned are not inherited.
            explicit_keys: The dotted keys that the user has set, which are not inherited.

        Raises:
            InputError: If the source has a different input type, or an explicit or pinned key
                selects a different architecture.
        """
        config = copy.deepcopy(config)
        source_config = self.record.config
        source_family = get_spec_family(self.spec)
        target_family = get_config_family(config)
        source_family.check_supports_warm_start()
        target_family.check_supports_warm_start()
        if source_family.input_description != target_family.input_description:
            raise InputError(
                f"{self.path} takes {source_family.input_description}, and this recipe takes "
                f"{target_family.input_description}."
            )
        if (
            "classifier" not in config
            and source_config.get("input.interval") == WHOLE_VIDEO_INTERVAL
        ):
            # A pretext task is defined by the recipe's playback speed.
            explicit_keys = {*explicit_keys, "input.interval"}
        common_keys = [
            key
            for key in config.to_flat_dict()
            if key in source_config and key not in _NON_INHERITED_KEYS
        ]
        for key in (key for key in common_keys if key.startswith(target_family.inherited_keys)):
            if key not in explicit_keys and key not in config.pinned:
                if config[key] != source_config[key]:
                    log.info(
                        "From %s: %s is %s, not %s.",
                        format_parameter("init"),
                        key,
                        source_config[key],
                        config[key],
                    )
                config[key] = source_config[key]
            elif key in _ARCHITECTURE_KEYS and config[key] != source_config[key]:
                raise InputError(
                    f"The backbone of {self.path} cannot be loaded: its {key} is "
                    f"{source_config[key]}, not {config[key]}. Remove the option or variant that "
                    "sets it."
                )
        if self.spec.backbone in VISION_TRANSFORMERS:
            self._inherit_transformer_config(config, explicit_keys)
        return config

    def _inherit_transformer_config(self, config: Config, explicit_keys: set[str]) -> None:
        """Adds the backbone options that recipes lack, and defaults that protect its weights."""
        with config.unlocked():
            for name, value in self.spec.options.items():
                if name not in config.model:
                    config.model[name] = value
            if "classifier" in config and "eval.clips" not in explicit_keys:
                config.eval.clips = self.record.config["eval.clips"]
            depth = self.spec.options.get("depth", VisionTransformer.depth)
            apply_transformer_defaults(config, depth, explicit_keys)

    def load_into(
        self, spec: ModelSpec, params: Params, state: ModelState
    ) -> tuple[Params, ModelState]:
        """Loads the backbone and each matching head, into every copy such as a teacher's.

        Args:
            spec: The target model's specification.
            params: The target model's initial parameters.
            state: The target model's initial state.

        Returns:
            `params` and `state`, with the loaded arrays as NumPy arrays.

        Raises:
            InputError: If the backbones differ in an array's name or shape.
        """
        source_spec = self.spec
        family = get_spec_family(spec)
        is_same_family = family is get_spec_family(source_spec)
        has_same_classes = is_same_family and family.has_same_classes(spec, source_spec)
        matching_heads = [
            name
            for name in spec.heads
            if has_same_classes and source_spec.heads.get(name) == spec.heads[name]
        ]
        module_names = {"backbone", *(f"{name}_head" for name in matching_heads)}

        def get_array_name(path: jax.tree_util.KeyPath) -> str:
            """Returns the path from the module name onward, equal in teacher and student."""
            keys = jax.tree_util.keystr(path, simple=True, separator=".").split(".")
            module_index = next((index for index, key in enumerate(keys) if key in module_names), 1)
            return ".".join(keys[module_index:])

        source_variables = jax.device_get(self.read_model().variables)
        source_arrays = {
            get_array_name(path): x for path, x in jax.tree.leaves_with_path(source_variables)
        }
        target_shapes = {
            get_array_name(path): x.shape for path, x in jax.tree.leaves_with_path((params, state))
        }
        loaded_names = {
            name
            for name, shape in target_shapes.items()
            if name.split(".")[0] in module_names
            and name in source_arrays
            and source_arrays[name].shape == shape
        }
        backbone_names = {
            name for name in (*source_arrays, *target_shapes) if name.split(".")[0] == "backbone"
        }
        if not backbone_names or backbone_names - loaded_names:
            raise InputError(
                f"The backbone of {self.path} does not match this model: they differ at "
                f"{format_truncated_list(sorted(backbone_names - loaded_names)) or 'backbone'}. "
                "Start from a run with the same backbone."
            )
        log.info(
            "Loaded %d arrays from %s, %d of them the backbone's. Left %s Skipped %s",
            len(loaded_names),
            self.path,
            len(backbone_names),
            _format_names(target_shapes.keys() - loaded_names, "new"),
            _format_names(source_arrays.keys() - loaded_names, "unused"),
        )
        params, state = jax.tree.map_with_path(
            # The arrays stay in host memory, so that each device receives only its shard.
            lambda path, x: (
                source_arrays[name] if (name := get_array_name(path)) in loaded_names else x
            ),
            (params, state),
        )
        if is_same_family and not matching_heads:
            params = family.transfer_head(
                source_spec=source_spec,
                source_params=source_variables["params"],
                target_spec=spec,
                target_params=params,
            )
        return params, state

    def check_inputs(self, spec: ModelSpec) -> None:
        """Raises InputError if the source's weights do not apply to the target model's inputs.

        Args:
            spec: The target model's specification.
        """
        if (family := get_spec_family(spec)) is get_spec_family(self.spec):
            family.check_warm_start_inputs(self.spec, spec)


def _format_names(names: set[str], label: str) -> str:
    if not names:
        return f"0 {label}."
    return f"{len(names)} {label}: {format_truncated_list(sorted(names), _MAX_LOGGED_NAME_COUNT)}."
