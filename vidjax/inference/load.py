"""Loads a model from a run directory, an export directory, the Hub or a torchvision file."""

from etils import epath

from data_pipelines.common.errors import InputError, make_not_found_error
from data_pipelines.common.logging import log
from data_pipelines.common.types import PathLike
from data_pipelines.storage.paths import to_absolute_path
from vidjax.inference.registry import get_spec_family
from vidjax.interfaces.model_family import TrainedModel
from vidjax.pretrained import state_dict
from vidjax.pretrained.hub_models import HubModel, is_hub_model
from vidjax.pretrained.inference_config import make_inference_config
from vidjax.pretrained.torchvision_files import read_torchvision_file
from vidjax.runs.checkpoints import require_latest_step
from vidjax.runs.export_directory import WEIGHTS_FILE_NAME, ExportDirectory
from vidjax.runs.leakage import TrainingDigests
from vidjax.runs.run_directory import RunDirectory, is_run
from vidjax.runs.saved_model import SavedModel, read_run_model
from vidjax.runtime import backend

_MAX_CAUSE_LENGTH = 160


def load(run: PathLike, weights: PathLike | None = None) -> TrainedModel:
    """Loads a trained model for inference. No code that its files name is imported or executed.

    Args:
        run: A run directory, whose latest checkpoint is loaded, an export directory, a Hub name
            such as "microsoft/xclip-base-patch32" or a directory of that model's files, or a
            torchvision weights file (.pth or .safetensors).
        weights: A local safetensors file with the weights of the frozen image network: ResNet-50
            for ViSiL, or Inception for a run on extracted features. If None, they are downloaded
            when needed.

    Returns:
        A `Model` for a video network, a `FeatureModel` for YouTube-8M, a `SimilarityModel` for
        ViSiL, or the model of a registered family.

    Raises:
        InputError: If `run` is not a model, or its files are corrupt.
    """
    return build_model(read_saved_model(run), weights)


def load_model_at_step(
    run_directory: RunDirectory, step: int, weights: PathLike | None = None
) -> TrainedModel:
    """Loads the model of one checkpoint.

    Args:
        run_directory: The run.
        step: The step of the checkpoint.
        weights: A local file with the weights of the frozen image network, as for `load`.
    """
    return build_model(_read_checkpoint(run_directory, step), weights)


def is_model_path(path: PathLike) -> bool:
    """Returns whether a path is a model rather than a video, judging only by file names.

    Args:
        path: A file or directory.
    """
    is_export = _get_export_directory(path).has_export()
    return is_run(path) or is_export or _is_weights_path(path) or is_hub_model(path)


def read_saved_model(path: PathLike) -> SavedModel:
    """Reads a model's spec, arrays and config, without building the model.

    Args:
        path: A run directory, an export directory, a Hub model, or a torchvision weights file.

    Raises:
        InputError: If `path` is none of these.
    """
    absolute_path = to_absolute_path(path)
    if (export_directory := _get_export_directory(path)).has_export():
        return export_directory.read()
    if _is_weights_path(path):
        if not absolute_path.exists():
            raise make_not_found_error("weights file", path)
        spec, variables, flat_config = read_torchvision_file(absolute_path)
        return SavedModel(
            path=absolute_path,
            spec=spec,
            params=variables["params"],
            state={"batch_stats": variables.get("batch_stats", {})},
            config=flat_config,
        )
    if is_hub_model(path):
        return _read_hub_model(HubModel.open(path))
    if absolute_path.is_file():
        raise InputError(
            f"{path} is not a model. Pass a run directory, an export directory, or a torchvision "
            "weights file that ends in .pth or .safetensors."
        )
    run_directory = RunDirectory.open(path)
    return _read_checkpoint(run_directory, require_latest_step(run_directory))


def read_training_digests(saved_model: SavedModel) -> TrainingDigests:
    """Returns the digests of a model's training videos, which are empty for external weights.

    Args:
        saved_model: The result of `read_saved_model`.
    """
    if is_run(saved_model.path):
        return RunDirectory(saved_model.path).read_record().training_digests
    export_directory = ExportDirectory(saved_model.path)
    if export_directory.has_export():
        return export_directory.read_training_digests()
    return TrainingDigests()


def build_model(saved_model: SavedModel, weights: PathLike | None = None) -> TrainedModel:
    """Builds a model through the family that matches its spec.

    Args:
        saved_model: The result of `read_saved_model`.
        weights: A local file with the weights of the frozen image network, as for `load`.

    Raises:
        InputError: If no family matches the spec, or the spec does not match the arrays.
    """
    spec = saved_model.spec
    family = get_spec_family(spec)
    if not family.matches_spec(spec):
        raise InputError(
            f"'{spec.backbone}' in {saved_model.path} is not a vidjax video network. If it belongs "
            "to your own model family, call vidjax.register_family first."
        )
    _warn_if_unfinished(saved_model)
    backend.enable_compilation_cache()
    try:
        return family.load_model(saved_model, weights)
    except InputError:
        raise
    except Exception as error:  # An edited spec can fail anywhere in Flax or JAX.
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        first_line = cause.partition("\n")[0][:_MAX_CAUSE_LENGTH]
        raise InputError(
            f"The model spec in {saved_model.path} is corrupt, or does not match its weights "
            f"({first_line}). Restore its JSON files from a backup."
        ) from None


def _warn_if_unfinished(saved_model: SavedModel) -> None:
    step, step_count = saved_model.step, saved_model.step_count
    if step is not None and step_count is not None and step < step_count:
        log.warning(
            "%s is unfinished: its weights are from step %d of %d. Repeat the run's training "
            "command to finish it.",
            saved_model.path,
            step,
            step_count,
        )


def _read_hub_model(hub_model: HubModel) -> SavedModel:
    spec = hub_model.read_spec()
    return SavedModel(
        path=epath.Path(hub_model.source),
        spec=spec,
        params={"backbone": hub_model.read_backbone_params()},
        state={},
        config=make_inference_config(spec, clip_count=1) | {"eval.squeeze": True},
        text_encoder_source=hub_model.source if hub_model.has_text_encoder else None,
    )


def _read_checkpoint(run_directory: RunDirectory, step: int) -> SavedModel:
    family = get_spec_family(run_directory.read_model_spec())
    return read_run_model(run_directory, step, family.asset_prefixes)


def _get_export_directory(path: PathLike) -> ExportDirectory:
    """Returns the export at `path`, which may be the directory or its weights file."""
    absolute_path = to_absolute_path(path)
    is_weights_file = absolute_path.name == WEIGHTS_FILE_NAME
    return ExportDirectory(absolute_path.parent if is_weights_file else absolute_path)


def _is_weights_path(path: PathLike) -> bool:
    absolute_path = to_absolute_path(path)
    has_weights_suffix = absolute_path.suffix.lower() in state_dict.WEIGHT_FILE_SUFFIXES
    return has_weights_suffix and not absolute_path.is_dir()
