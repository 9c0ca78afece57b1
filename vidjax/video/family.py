"""The `ModelFamily` of video classifiers and encoders."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, override

from vidjax.configuration import Config
from vidjax.distributed import devices
from vidjax.evaluation.classification import make_classification_evaluators, make_ensemble_evaluator
from vidjax.evaluation.defaults import make_classifier_evaluators, make_encoder_evaluators
from vidjax.evaluation.labels import has_known_labels
from vidjax.inference.predictions import check_class_count
from vidjax.inference.text_embedding import TextEmbedder
from vidjax.inference.video_model import Model, predict_ensemble
from vidjax.inference.view_protocol import WHOLE_FRAME, ViewProtocol
from vidjax.interfaces.model_family import EvaluationRequest, Exporter, ModelFamily
from vidjax.models import BACKBONES, MODALITIES, ModelSpec
from vidjax.pretrained.hub_models import HubModel
from vidjax.runs.activation_statistics import SourceMoments

if TYPE_CHECKING:
    from data_pipelines.datasets.dataset import Dataset
    from data_pipelines.datasets.inference_inputs import Videos
    from data_pipelines.storage.paths import PathLike
    from vidjax.interfaces.evaluator import Evaluator, HostEvaluator
    from vidjax.numerics.types import PyTree
    from vidjax.reporting.run_report import RunReport
    from vidjax.runs.saved_model import SavedModel


class VideoFamily(ModelFamily[Model]):
    """A backbone from `BACKBONES` with any heads, on clips of video."""

    name = "video"
    secondary_metrics = (
        "top_1_(low|high|still|shuffled)",
        "(center_crop_)?top_5",
        "majority_baseline",
        r"(center_crop_)?recall_at_(5|\d\d)",
        "(ranking_accuracy|speed_score|speed_order)_.*",
    )

    @override
    def matches_config(self, config: Config) -> bool:
        return True

    @override
    def matches_spec(self, spec: ModelSpec) -> bool:
        return spec.input is not None and spec.backbone in BACKBONES

    @override
    def load_model(self, stored: SavedModel, weights: PathLike | None) -> Model:
        check_class_count(stored.spec)
        state = {"batch_stats": {}, **stored.state}  # A LayerNorm network stores none.
        params, state = devices.replicate((stored.params, state))
        moment_arrays = stored.activation_statistics
        eval_config = Config.from_flat_dict(stored.config).eval
        protocol = ViewProtocol.from_config(eval_config)
        text_source = stored.text_encoder_source
        model = Model(
            spec=stored.spec,
            params=params,
            state=state,
            clip_count=protocol.clip_count,
            # Format version 1 has no `eval.views`, and its center crops apply only to its scores.
            crop_count=protocol.fixed_crop_count if eval_config.get("views") else None,
            precision=stored.config["precision"],
            source_moments=SourceMoments.from_arrays(moment_arrays) if moment_arrays else None,
            squeeze=protocol.squeeze,
            text_embedder=TextEmbedder(HubModel.open(text_source)) if text_source else None,
        )
        input_spec = stored.spec.input
        assert input_spec
        sizes = (
            input_spec.frames,
            input_spec.interval,
            input_spec.size,
            model.clip_count,
            protocol.count_crops((1, 1)),
        )
        if (
            min(sizes) <= 0
            or input_spec.size > input_spec.short_side
            or input_spec.modality not in MODALITIES
        ):
            raise ValueError(
                f"invalid input spec {input_spec} with eval.clips={model.clip_count} and "
                f"eval.crops={protocol.fixed_crop_count}"
            )
        model.trace_network()
        return model

    @override
    def make_evaluators(
        self, request: EvaluationRequest[Model], dataset: Dataset, is_original_data: bool
    ) -> Sequence[Evaluator | HostEvaluator]:
        network = request.models[0].network
        if not network.spec.classes and request.make_method:
            return request.make_method(request.config, dataset.info).evaluators
        has_labels = has_known_labels(dataset, network.spec.classes)
        if len(request.models) > 1:
            return _make_ensemble_evaluators(request, is_original_data) if has_labels else []
        evaluators = make_encoder_evaluators(network, request.config, dataset.info)
        if not has_labels:
            return evaluators
        return [*make_classifier_evaluators(network, request.config, is_original_data), *evaluators]

    @override
    def predict_ensemble(
        self,
        models: Sequence[Model],
        videos: Videos,
        *,
        fps: float | None,
        top: int,
        window: float | None,
        stride: float | None,
    ) -> list[dict[str, Any]]:
        return predict_ensemble(
            models, videos, fps=fps, top=top, window=window, stride=stride, skip_explicit=True
        )

    @override
    def get_exporter(self) -> Exporter[Model]:
        from vidjax.video import exporter

        return exporter

    @override
    def select_export_state(self, state: Mapping[str, PyTree]) -> Mapping[str, PyTree]:
        """Drops the teachers and queues, which only training uses."""
        return {"batch_stats": state.get("batch_stats", {})}

    @override
    def add_report_sections(self, report: RunReport) -> None:
        from vidjax.video.report import add_sections

        add_sections(report)


def _make_ensemble_evaluators(
    request: EvaluationRequest[Model], include_train_split: bool
) -> list[Evaluator]:
    """Evaluates each run on its own views, or on the whole frame if their protocols differ."""
    protocols = [
        ViewProtocol.from_config(
            {**Config.from_flat_dict(record.config).eval, **request.view_overrides}
        )
        for record in request.records
    ]
    if len({protocol.name for protocol in protocols}) > 1:
        protocols = [ViewProtocol(WHOLE_FRAME, protocol.clip_count) for protocol in protocols]
    evaluators_by_model = [
        make_classification_evaluators(model.network, protocol, include_train_split)
        for model, protocol in zip(request.models, protocols, strict=True)
    ]
    return [make_ensemble_evaluator(members) for members in zip(*evaluators_by_model, strict=True)]


FAMILY = VideoFamily()
