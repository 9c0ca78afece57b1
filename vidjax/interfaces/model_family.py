"""The interface through which shared code loads, evaluates, exports and reports a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.datasets.dataset import DataInfo, Dataset, open_dataset
from data_pipelines.synthetic.videos import ensure_demo_videos

if TYPE_CHECKING:
    import numpy as np

    from data_pipelines.datasets.inference_inputs import Videos
    from data_pipelines.storage.paths import PathLike
    from vidjax.configuration import Config
    from vidjax.exporters.functions import StandaloneFunction
    from vidjax.exporters.verification import VerificationCase
    from vidjax.inference.predictions import Embeddings
    from vidjax.interfaces.evaluator import Evaluator, HostEvaluator
    from vidjax.interfaces.method import Method
    from vidjax.models import ModelSpec
    from vidjax.numerics.types import PyTree
    from vidjax.reporting.run_report import RunReport
    from vidjax.runs.run_directory import RunRecord
    from vidjax.runs.saved_model import SavedModel


class TrainedModel(Protocol):
    """A model that `vidjax.load` returns. Only `vidjax.embed` needs the two methods.

    Attributes:
        spec: The architecture, input format and class names.
        params: The parameters.
        state: The non-trainable state.
    """

    spec: ModelSpec
    params: PyTree
    state: PyTree

    def embed(self, videos: Videos, fps: float | None = None) -> np.ndarray:
        """Returns float32 embeddings of shape [video_count, D].

        Args:
            videos: Paths, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate, in frames per second, of inputs without timestamps.
        """

    def embed_with_ids(
        self, videos: Videos, fps: float | None = None, skip_explicit: bool = True
    ) -> Embeddings:
        """Returns the embeddings with their video ids and the videos that were skipped.

        Args:
            videos: Paths, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate, in frames per second, of inputs without timestamps.
            skip_explicit: Whether to skip an unreadable file that is listed explicitly. If False,
                it raises `InputError`.
        """


@dataclass(frozen=True, kw_only=True)
class EvaluationRequest[ModelT]:
    """The arguments of `vidjax.evaluate` from which a family builds its evaluators.

    Attributes:
        config: The first run's config, which `configure_evaluation` updates in place.
        records: The record of each run.
        models: The model of each run. More than one is an ensemble.
        clip_count: Clips per video, or None for the run's own value.
        crop_count: Center crops per clip, or None for the run's own views.
        is_original_path: Whether the data is at the path that the first run trained on.
        make_method: The run's `make_method` if it is built in, else None.
        view_protocol_name: A value of `eval.views`, or None for the run's own views.
    """

    config: Config
    records: Sequence[RunRecord]
    models: Sequence[ModelT]
    clip_count: int | None
    crop_count: int | None
    is_original_path: bool
    make_method: Callable[[Config, DataInfo], Method] | None
    view_protocol_name: str | None = None

    @property
    def view_overrides(self) -> dict[str, Any]:
        """The keys of `config.eval` that the caller has set, with their values."""
        counts = {"clips": self.clip_count, "crops": self.crop_count}
        overrides = {key: count for key, count in counts.items() if count is not None}
        if self.view_protocol_name is None:
            return overrides
        return {"views": self.view_protocol_name, "crops": None, **overrides}


class Exporter[ModelT](Protocol):
    """The family-specific steps of `vidjax.export`. A module with these functions satisfies it."""

    def make_functions(self, model: ModelT) -> dict[str, StandaloneFunction]:
        """Returns the float32 functions to serialize, by name.

        Args:
            model: The result of `ModelFamily.load_model`.
        """

    def make_test_cases(
        self, model: ModelT, rng: np.random.Generator
    ) -> dict[str, VerificationCase]:
        """Returns generated inputs and the model's outputs for each function, by name.

        Args:
            model: The result of `ModelFamily.load_model`.
            rng: The random generator for the inputs.
        """

    def describe_sampling(self, model: ModelT) -> dict[str, Any]:
        """Returns the "sampling" entry of config.json, which says how to build the inputs.

        Args:
            model: The result of `ModelFamily.load_model`.
        """


class ModelFamily[ModelT](Protocol):
    """Everything that differs between types of model, apart from the training `Method`.

    Subclass it, define `name` and the first four methods, and pass an instance to
    `vidjax.register_family`. The other members default to a model that takes video.

    Attributes:
        name: The family's key in the registry.
        input_description: The input type's name in errors. A warm start requires the same value
            in the source's and the target's family.
        inherited_keys: Prefixes of the config keys that `init` inherits and an export keeps.
        asset_prefixes: Prefixes of the `Method.setup` arrays that `load_model` receives in
            `stored.setup_arrays`, and that an export keeps.
        secondary_metrics: Regular expressions for the metrics that summaries omit.
    """

    name: str
    input_description: str = "video"
    inherited_keys: tuple[str, ...] = ("model.", "input.")
    asset_prefixes: tuple[str, ...] = ()
    secondary_metrics: tuple[str, ...] = ()

    def matches_config(self, config: Config) -> bool:
        """Returns whether `config` trains a model of this family.

        Args:
            config: A training config of any family.
        """

    def matches_spec(self, spec: ModelSpec) -> bool:
        """Returns whether `spec` describes a model of this family.

        Args:
            spec: A model spec of any family.
        """

    def load_model(self, stored: SavedModel, weights: PathLike | None) -> ModelT:
        """Builds a model and validates its spec against its parameters.

        Args:
            stored: The spec, arrays and config of a run or an export.
            weights: A local file of a frozen feature extractor's weights, if the caller gave one.

        Returns:
            An object with the attributes `spec`, `params` and `state`.
        """

    def make_evaluators(
        self, request: EvaluationRequest[ModelT], dataset: Dataset, is_original_data: bool
    ) -> Sequence[Evaluator | HostEvaluator]:
        """Builds the evaluators of `vidjax.evaluate`.

        Args:
            request: The runs to evaluate. An ensemble's evaluators get lists of params and states.
            dataset: The result of `align_dataset`.
            is_original_data: Whether `dataset` has the first run's own examples and split.

        Returns:
            The evaluators that apply to `dataset`.
        """

    def open_dataset(self, config: Config, path: PathLike) -> Dataset:
        """Opens a dataset for training or evaluation.

        Args:
            config: The training config, which sets the input format and the `data.*` options.
            path: The path of the data.
        """
        return open_dataset(path, config.input.short_side, **config.data)

    def make_demo_data(self) -> PathLike:
        """Generates the demo data for a run without `data`, and returns its path."""
        return ensure_demo_videos()

    def make_placeholder_info(self) -> DataInfo:
        """Returns a `DataInfo` with which a method validates its config before data is opened."""
        return DataInfo(
            classes=("a", "b"),
            train_size=2,
            eval_size=2,
            labelled=True,
            class_counts={"a": 1, "b": 1},
        )

    def configure_evaluation(self, request: EvaluationRequest[ModelT]) -> None:
        """Updates `request.config` so that the opened data suits every run in `request`.

        Args:
            request: The runs to evaluate.
        """
        request.config.eval.update(request.view_overrides)
        short_sides = [record.config["input.short_side"] for record in request.records]
        request.config.input.short_side = max(short_sides)

    def align_dataset(self, dataset: Dataset, specs: Sequence[ModelSpec]) -> Dataset:
        """Returns `dataset` with its labels in the form that the models of `specs` predict.

        Args:
            dataset: The result of `open_dataset`.
            specs: The spec of each model to evaluate.
        """
        return dataset

    def check_has_classes(self, spec: ModelSpec) -> None:
        """Raises InputError unless `spec` describes a classifier.

        Args:
            spec: The spec of a model to predict with.
        """
        if not spec.classes:
            raise InputError(
                "A model that was pre-trained without labels, or saved without its head, has no "
                "classes to predict. Train one from it on labeled videos, with "
                f"{format_parameter('config', 'finetune')} and {format_parameter('init', 'RUN')}."
            )

    def has_same_classes(self, spec: ModelSpec, other_spec: ModelSpec) -> bool:
        """Returns whether the class outputs of `spec` and `other_spec` have the same meaning.

        Args:
            spec: The spec of a classifier of this family.
            other_spec: The spec of a classifier to average it with.
        """
        has_same_names = tuple(spec.classes) == tuple(other_spec.classes)
        return has_same_names and spec.multi_label == other_spec.multi_label

    def predict_ensemble(
        self,
        models: Sequence[ModelT],
        videos: Videos,
        *,
        fps: float | None,
        top: int,
        window: float | None,
        stride: float | None,
    ) -> list[dict[str, Any]]:
        """Predicts from the mean probabilities of `models`, and skips unreadable videos.

        Args:
            models: The results of `load_model`.
            videos: Paths, or uint8 arrays of shape [T, H, W, 3].
            fps: The frame rate, in frames per second, of inputs without timestamps.
            top: The number of classes to return per video or window.
            window: The length of a sliding window in seconds, or None for whole videos.
            stride: The time between the starts of consecutive windows, in seconds.

        Returns:
            One dict per video or window, as from `vidjax.predict`.
        """
        raise InputError(f"The model family '{self.name}' does not implement predict_ensemble.")

    def check_supports_warm_start(self) -> None:
        """Raises InputError if this family can be neither the source nor the target of `init`."""
        return

    def check_warm_start_inputs(self, source_spec: ModelSpec, target_spec: ModelSpec) -> None:
        """Raises InputError if `source_spec`'s weights do not apply to `target_spec`'s inputs.

        Args:
            source_spec: The spec of the `init` model.
            target_spec: The spec of the model to train.
        """
        return

    def transfer_head(
        self,
        *,
        source_spec: ModelSpec,
        source_params: PyTree,
        target_spec: ModelSpec,
        target_params: PyTree,
    ) -> PyTree:
        """Reuses part of a head in a warm start in which no complete head could be loaded.

        Args:
            source_spec: The spec of the `init` model.
            source_params: The `init` model's parameters, in host memory.
            target_spec: The spec of the model to train.
            target_params: The target model's parameters, with the backbone already loaded.

        Returns:
            The parameters to start from, with the structure of `target_params`.
        """
        return target_params

    def get_exporter(self) -> Exporter[ModelT]:
        """Returns the functions that `vidjax.export` calls."""
        raise InputError(f"The model family '{self.name}' does not implement get_exporter.")

    def select_export_state(self, state: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
        """Returns the entries of a model's `state` that inference needs.

        Args:
            state: The model's non-trainable state, by name.
        """
        return state

    def add_report_sections(self, report: RunReport) -> None:
        """Adds to `report` the sections that follow the scores and the learning curves.

        Args:
            report: The report of a finished run.
        """
        return
