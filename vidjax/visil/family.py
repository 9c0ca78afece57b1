"""The `ModelFamily` of ViSiL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, override

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from vidjax.configuration import Config
from vidjax.inference.view_protocol import WHOLE_FRAME, ViewProtocol
from vidjax.interfaces.model_family import EvaluationRequest, Exporter, ModelFamily
from vidjax.models import ModelSpec
from vidjax.models.visil import BACKBONE_NAME
from vidjax.visil.evaluator import make_copy_retrieval_evaluators
from vidjax.visil.model import SimilarityModel, replace_view

if TYPE_CHECKING:
    from data_pipelines.datasets.dataset import Dataset
    from data_pipelines.datasets.inference_inputs import Videos
    from data_pipelines.storage.paths import PathLike
    from vidjax.interfaces.evaluator import HostEvaluator
    from vidjax.reporting.run_report import RunReport
    from vidjax.runs.saved_model import SavedModel

_NO_CLASSES_MESSAGE = "A ViSiL run has no classes. To compare videos with it, use `vidjax index`."


class VisilFamily(ModelFamily[SimilarityModel]):
    """A similarity head on a frozen region extractor."""

    name = "visil"

    @override
    def matches_config(self, config: Config) -> bool:
        return "visil" in config

    @override
    def matches_spec(self, spec: ModelSpec) -> bool:
        return spec.backbone == BACKBONE_NAME

    @override
    def load_model(self, stored: SavedModel, weights: PathLike | None) -> SimilarityModel:
        # Format version 1 has no `eval.views`, and its center crop applies only to its scores.
        view = WHOLE_FRAME
        if stored.config.get("eval.views"):
            view = ViewProtocol.from_config(Config.from_flat_dict(stored.config).eval).name
        spec = replace_view(stored.spec, view)
        model = SimilarityModel(spec, stored.params, stored.state, weights=weights)
        # Only the options are validated, since tracing would download the extractor's weights.
        if not isinstance(model.symmetric, bool):
            raise ValueError(f"`symmetric` must be true or false, got {model.symmetric!r}")
        return model

    @override
    def make_evaluators(
        self, request: EvaluationRequest[SimilarityModel], dataset: Dataset, is_original_data: bool
    ) -> list[HostEvaluator]:
        return make_copy_retrieval_evaluators(request.models[0].spec, request.config)

    @override
    def check_has_classes(self, spec: ModelSpec) -> None:
        raise InputError(_NO_CLASSES_MESSAGE)

    @override
    def predict_ensemble(
        self, models: Sequence[SimilarityModel], videos: Videos, **options: float | None
    ) -> list[dict[str, Any]]:
        raise InputError(_NO_CLASSES_MESSAGE)

    @override
    def check_supports_warm_start(self) -> None:
        raise InputError(
            f"{format_parameter('init')} is not supported to or from a ViSiL run. To train ViSiL "
            f"on a trained backbone, set {format_config_key('visil.extractor', 'RUN')}."
        )

    @override
    def get_exporter(self) -> Exporter[SimilarityModel]:
        from vidjax.visil import exporter

        return exporter

    @override
    def add_report_sections(self, report: RunReport) -> None:
        from vidjax.visil.report import CachedVideos

        with report.record_failure("examples"):
            model = report.model.with_view(ViewProtocol.from_config(report.config.eval).name)
            videos = CachedVideos.from_dataset(model, report.dataset, report.config.input.frames)
            report.add_section("triplets", videos.make_triplet_section)
            report.add_sample_sections(videos.sample_predictions)


FAMILY = VisilFamily()
