"""The `ModelFamily` of YouTube-8M's classifiers, with class remapping and head transfer."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, override

import jax
import jax.numpy as jnp
import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.datasets.dataset import DataInfo, Dataset, FeatureInfo
from data_pipelines.preparation.manifest import make_origin
from data_pipelines.synthetic.youtube8m import ensure_demo_shards
from data_pipelines.youtube8m.dataset import ShardOptions, open_feature_dataset
from data_pipelines.youtube8m.ragged import PADDING_LABEL
from data_pipelines.youtube8m.shard_collection import RecordRequirements, remap_labels
from data_pipelines.youtube8m.shard_writer import pca_from_assets
from data_pipelines.youtube8m.source import FeatureSource
from vidjax.distributed import devices
from vidjax.evaluation.labels import check_known_classes
from vidjax.inference.predictions import check_class_count
from vidjax.interfaces.model_family import EvaluationRequest, Exporter, ModelFamily
from vidjax.models import ModelSpec
from vidjax.models.variables import make_variables
from vidjax.models.youtube8m.network import get_feature_spec
from vidjax.youtube8m.batches import check_feature_space
from vidjax.youtube8m.evaluator import make_feature_evaluator
from vidjax.youtube8m.model import FeatureModel, predict_from_features

if TYPE_CHECKING:
    from data_pipelines.datasets.inference_inputs import Videos
    from data_pipelines.storage.paths import PathLike
    from vidjax.configuration import Config
    from vidjax.interfaces.evaluator import Evaluator
    from vidjax.numerics.types import PyTree
    from vidjax.reporting.run_report import RunReport
    from vidjax.runs.saved_model import SavedModel


class Youtube8mFamily(ModelFamily[FeatureModel]):
    """The family of classifiers on feature records. `ModelFamily` documents each method."""

    name = "youtube8m"
    input_description = "YouTube-8M features"
    inherited_keys = ("model.", "input.", "classifier.experts", "classifier.learn_absent_gate")
    asset_prefixes = ("pca/", "rated_classes")
    secondary_metrics = ("hit_at_5", "map_(at_20|bucketed)")

    @override
    def matches_config(self, config: Config) -> bool:
        return "shards" in config

    @override
    def matches_spec(self, spec: ModelSpec) -> bool:
        return spec.features is not None

    @override
    def load_model(self, stored: SavedModel, weights: PathLike | None) -> FeatureModel:
        check_class_count(stored.spec)
        state = {"batch_stats": {}, **stored.state}  # A network without BatchNorm stores none.
        params, state = devices.replicate((stored.params, state))
        model = FeatureModel(
            spec=stored.spec,
            params=params,
            state=state,
            pca=pca_from_assets(stored.setup_arrays),
            precision=stored.config["precision"],
            weights=weights,
        )
        # Tracing on shapes raises here, not at first use, if the parameters do not match the spec.
        variables = make_variables(params, state)
        frames = jax.ShapeDtypeStruct((1, 1, model.features.rgb + model.features.audio), "float32")
        jax.eval_shape(model.network.apply, variables, frames, jax.ShapeDtypeStruct((1, 1), bool))
        return model

    @override
    def make_evaluators(
        self, request: EvaluationRequest[FeatureModel], dataset: Dataset, is_original_data: bool
    ) -> list[Evaluator]:
        networks = [model.network for model in request.models]
        return [make_feature_evaluator(networks, request.config.classifier.segments)]

    @override
    def open_dataset(self, config: Config, path: PathLike) -> Dataset:
        requirements = RecordRequirements(config.input.sampling != "mean", config.input.audio)
        data_options = dict(config.data)
        holdout_fraction = data_options.pop("holdout_fraction", None)
        data_options.pop("infer_annotations", None)
        origin = make_origin(path, **data_options)
        options = ShardOptions(
            train=config.shards.train,
            eval=config.shards.eval,
            vocabulary=config.shards.vocabulary,
            pca=config.shards.pca,
        )
        return open_feature_dataset(
            origin, requirements, options, config.classifier.segments, holdout_fraction
        )

    @override
    def make_demo_data(self) -> PathLike:
        return ensure_demo_shards()

    @override
    def make_placeholder_info(self) -> DataInfo:
        features = FeatureInfo(space="", release=0, rgb=8, audio=0)
        return dataclasses.replace(super().make_placeholder_info(), features=features)

    @override
    def configure_evaluation(self, request: EvaluationRequest[FeatureModel]) -> None:
        if request.view_overrides:
            raise InputError(
                f"{format_parameter('clips')} and {format_parameter('crops')} apply only to runs "
                "on video, but this run takes features."
            )
        config, records = request.config, request.records
        # The shards must contain the features that any of the runs reads.
        config.input.audio = any(record.config["input.audio"] for record in records)
        if any(record.config["input.sampling"] != "mean" for record in records):
            config.input.sampling = "all"
        if not request.is_original_path:  # These keys select among the original path's shards.
            config.shards.update(dict.fromkeys(config.shards))

    @override
    def align_dataset(self, dataset: Dataset, specs: Sequence[ModelSpec]) -> Dataset:
        """Checks the feature space, and maps the labels to the first model's class indices."""
        assert dataset.features
        assert isinstance(dataset.train, FeatureSource) and isinstance(dataset.eval, FeatureSource)
        for spec in specs:
            check_feature_space(
                get_feature_spec(spec), dataset.eval.records.schema, "The run", "the data"
            )
        classes = specs[0].classes
        model_release, data_release = get_feature_spec(specs[0]).release, dataset.features.release
        if model_release == data_release != 0 or dataset.classes == classes:
            return dataclasses.replace(dataset, classes=tuple(classes))
        if model_release and data_release:
            raise InputError(
                f"The run has the classes of {model_release}, but the data has those of "
                f"{data_release}, whose indices differ. Train on it with "
                f"{format_parameter('init', 'RUN')} first."
            )
        index_by_name = {name: index for index, name in enumerate(classes)}
        used_indices = np.unique(
            np.r_[dataset.train.labels.flatten(), dataset.eval.labels.flatten()]
        )
        check_known_classes([dataset.classes[index] for index in used_indices], classes)
        index_map = np.array(
            [index_by_name.get(name, PADDING_LABEL) for name in dataset.classes], np.int32
        )
        return dataclasses.replace(
            dataset,
            train=remap_labels(dataset.train, index_map),
            eval=remap_labels(dataset.eval, index_map),
            classes=tuple(classes),
        )

    @override
    def has_same_classes(self, spec: ModelSpec, other_spec: ModelSpec) -> bool:
        """Treats a release's classes as equal whether or not a vocabulary names them."""
        is_same_release = (
            get_feature_spec(spec).release == get_feature_spec(other_spec).release != 0
        )
        return is_same_release or tuple(spec.classes) == tuple(other_spec.classes)

    @override
    def predict_ensemble(
        self,
        models: Sequence[FeatureModel],
        videos: Videos,
        *,
        fps: float | None,
        top: int,
        window: float | None,
        stride: float | None,
    ) -> list[dict[str, Any]]:
        return predict_from_features(
            models, videos, fps=fps, top=top, window=window, stride=stride, skip_explicit=True
        )

    @override
    def check_warm_start_inputs(self, source_spec: ModelSpec, target_spec: ModelSpec) -> None:
        source_features, target_features = (
            get_feature_spec(source_spec),
            get_feature_spec(target_spec),
        )
        check_feature_space(
            source_features, target_features, f"The {format_parameter('init')} run", "the data"
        )

    @override
    def transfer_head(
        self,
        *,
        source_spec: ModelSpec,
        source_params: PyTree,
        target_spec: ModelSpec,
        target_params: PyTree,
    ) -> PyTree:
        """Copies the classifiers of same-named classes: a video-level model has only a head."""
        if self.has_same_classes(target_spec, source_spec):
            log.warning(
                "Reinitializing the head, since its experts differ from those of the %s run.",
                format_parameter("init"),
            )
            return target_params
        source_head, target_head = source_params["classes_head"], target_params["classes_head"]
        source_index_by_name = {
            name: index for index, name in enumerate(source_spec.classes) if not name.isdigit()
        }
        index_pairs = [
            (source_index_by_name[name], target_index)
            for target_index, name in enumerate(target_spec.classes)
            if name in source_index_by_name
        ]
        if not index_pairs or target_head.keys() != source_head.keys():
            return target_params
        log.info("Transferred the classifiers of %d classes with matching names.", len(index_pairs))
        source_indices, target_indices = np.transpose(index_pairs)

        def copy_columns(source: np.ndarray, target: np.ndarray) -> jax.Array:
            return jnp.asarray(target).at[..., target_indices].set(source[..., source_indices])

        head = jax.tree.map(copy_columns, source_head, target_head)
        return {**target_params, "classes_head": head}

    @override
    def get_exporter(self) -> Exporter[FeatureModel]:
        from vidjax.youtube8m import exporter

        return exporter

    @override
    def add_report_sections(self, report: RunReport) -> None:
        from vidjax.youtube8m.report import add_sections

        add_sections(report)


FAMILY = Youtube8mFamily()
