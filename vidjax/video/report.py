"""The report sections of a video classifier or encoder."""

from data_pipelines.datasets.video_source import VideoSource
from vidjax.inference.view_protocol import ViewProtocol
from vidjax.reporting.run_report import RunReport, TemplateValues
from vidjax.reporting.sections import augmentations, classification
from vidjax.reporting.sections.sample_predictions import predict_video_sample


def add_sections(report: RunReport) -> None:
    """Adds the training views, the per-class results and the sample predictions.

    Args:
        report: The report to extend.
    """
    report.add_section("views", _make_views_section, report)
    report.add_section("classes", _make_classes_section, report)
    with report.record_failure("examples"):
        if report.model and isinstance(report.dataset.train, VideoSource):
            protocol = ViewProtocol.from_config(report.config.eval)
            report.add_sample_sections(
                predict_video_sample(report.model, protocol, report.dataset), report.model
            )


def _make_views_section(report: RunReport) -> TemplateValues | None:
    method = report.method
    model = report.model
    if method is None or model is None:
        return None
    if method.setup:
        method = method.with_assets(report.run_directory.read_arrays("setup") or {})
    return augmentations.make_views_section(
        report.config, method, report.dataset.train, params=model.params, state=model.state
    )


def _make_classes_section(report: RunReport) -> TemplateValues | None:
    if "labelled_videos" not in report.results:
        return None
    run_path = report.run_directory.path
    return {
        "confusion": classification.read_confusion_matrix(
            run_path, report.run_directory.read_model_spec().classes
        ),
        "table": classification.read_per_class_table(run_path / "per_class.csv"),
    }
