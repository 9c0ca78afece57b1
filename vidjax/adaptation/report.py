"""The predictions table, accuracy plot and HTML report of an adaptation."""

import io
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath
from matplotlib.figure import Figure

from data_pipelines.storage import atomic, serialization
from vidjax.adaptation.output_directory import UNADAPTED, StreamResults, VideoResult
from vidjax.reporting.html import write_page
from vidjax.reporting.images import GRAY, get_color
from vidjax.reporting.metric_descriptions import describe_metric
from vidjax.reporting.plots import PlotLine, make_line_plot

_MAX_EXAMPLES_PER_GROUP = 5
_MAX_PLOT_COLUMN_COUNT = 4
_METHOD_COLUMNS = ("prediction", "score", "running_top_1")


def write_adaptation_outputs(directory: epath.Path, streams: StreamResults) -> None:
    """Writes predictions.csv and accuracy.png.

    Args:
        directory: The output directory.
        streams: The results by corruption.
    """
    methods = list(next(iter(streams.values()))[0].predictions)
    suffixes = ["", *(f"_{method}" for method in methods[1:])]
    header = ["stream", "video", "corruption", "label", "adapted"]
    header += [column + suffix for suffix in suffixes for column in _METHOD_COLUMNS]

    def iter_rows() -> Iterator[list[object]]:
        for stream_name, results in streams.items():
            accuracies = {
                method: _compute_running_accuracy(results, method).round(4) for method in methods
            }
            for position, result in enumerate(results):
                row: list[object] = [
                    stream_name,
                    result.video_id,
                    result.corruption,
                    ";".join(result.labels),
                    result.is_adapted,
                ]
                for method in methods:
                    accuracy = accuracies[method][position]
                    row += [*result.predictions[method], None if np.isnan(accuracy) else accuracy]
                yield row

    serialization.write_csv(directory / "predictions.csv", header, iter_rows())
    atomic.write_bytes(directory / "accuracy.png", _render_accuracy_png(streams))


def write_adaptation_report(
    path: epath.Path,
    run_name: str,
    streams: StreamResults,
    summary: Mapping[str, Any],
    read_clip: Callable[[VideoResult], np.ndarray],
) -> None:
    """Writes the HTML report: metrics, running accuracy, and the predictions that changed.

    Args:
        path: The .html file to write.
        run_name: The name of the source model's run.
        streams: The results by corruption.
        summary: The result of `summarize_streams`.
        read_clip: Returns a result's video as a uint8 clip of shape [T, H, W, 3].
    """
    plots = []
    for corruption, results in streams.items():
        metric_name, curves = _compute_curves(results)
        video_counts = np.arange(len(results)) + 1
        lines = []
        for index, (method, curve) in enumerate(curves.items()):
            is_baseline = method == UNADAPTED
            color = GRAY if is_baseline else get_color(index)
            lines.append(PlotLine(method, video_counts, curve, color=color, is_dashed=is_baseline))
        plots.append(make_line_plot(_get_title(corruption), lines, "video", is_fraction=True))
    metrics = [
        (name, value, describe_metric(name))
        for name, value in summary.items()
        if isinstance(value, float)
    ]
    groups = [
        (title, len(group), [(result, read_clip(result)) for result in _select_examples(group)])
        for title, group in _group_by_change(streams, summary["method"]).items()
        if group
    ]
    write_page(
        path,
        "adaptation",
        run_name=run_name,
        summary=summary,
        corruptions=list(streams),
        metrics=metrics,
        metric_name=metric_name,
        plots=plots,
        groups=groups,
    )


def _group_by_change(streams: StreamResults, method: str) -> dict[str, list[VideoResult]]:
    """Groups the changed predictions by effect. If none changed, all videos form one group."""
    results = [result for stream in streams.values() for result in stream]
    changed_results = [
        result
        for result in results
        if result.predictions[method][0] != result.predictions[UNADAPTED][0]
    ]
    is_fully_labeled = all(result.labels for result in results)
    other_title = "Changed, but still incorrect" if is_fully_labeled else "Changed"
    return {
        "Corrected": [result for result in changed_results if result.is_correct(method)],
        "Became incorrect": [
            result
            for result in changed_results
            if result.is_correct(UNADAPTED) and not result.is_correct(method)
        ],
        other_title: [
            result
            for result in changed_results
            if not (result.is_correct(method) or result.is_correct(UNADAPTED))
        ],
        "Unchanged": [] if changed_results else results,
    }


def _select_examples(results: Sequence[VideoResult]) -> list[VideoResult]:
    positions = np.linspace(0, len(results) - 1, min(len(results), _MAX_EXAMPLES_PER_GROUP))
    return [results[round(position)] for position in positions]


def _get_title(corruption: str) -> str:
    return "no corruption" if corruption == "none" else corruption


def _compute_curves(results: Sequence[VideoResult]) -> tuple[str, dict[str, np.ndarray]]:
    """Returns a metric's name and each method's curve: accuracy, or confidence without labels."""
    methods = results[0].predictions
    if any(result.labels for result in results):
        accuracies = {method: _compute_running_accuracy(results, method) for method in methods}
        return "running top-1 accuracy", accuracies
    video_counts = np.arange(len(results)) + 1
    confidences = {
        method: np.cumsum([result.predictions[method][1] for result in results]) / video_counts
        for method in methods
    }
    return "mean top-1 probability", confidences


def _compute_running_accuracy(results: Sequence[VideoResult], method: str) -> np.ndarray:
    """Returns the cumulative accuracy on labeled videos, which is NaN before the first one."""
    labeled_counts = np.cumsum([bool(result.labels) for result in results])
    correct_counts = np.cumsum([result.is_correct(method) for result in results])
    return correct_counts / np.where(labeled_counts, labeled_counts, np.nan)


def _render_accuracy_png(streams: StreamResults) -> bytes:
    column_count = min(len(streams), _MAX_PLOT_COLUMN_COUNT)
    row_count = math.ceil(len(streams) / column_count)
    figure = Figure((2 + 4 * column_count, 0.6 + 3 * row_count), layout="constrained")
    for subplot_index, (corruption, results) in enumerate(streams.items(), start=1):
        axes = figure.add_subplot(row_count, column_count, subplot_index)
        video_counts = np.arange(len(results)) + 1
        metric_name, curves = _compute_curves(results)
        for method, curve in curves.items():
            style: Any = {"color": "black", "linestyle": "--"} if method == UNADAPTED else {}
            axes.plot(video_counts, curve, label=method, **style)
        is_adapted = [result.is_adapted for result in results]
        axes.fill_between(
            video_counts, 0, 0.03, where=is_adapted, step="mid", alpha=0.4, label="adapted videos"
        )
        axes.set(title=_get_title(corruption), ylim=(0, 1.02))
        axes.set(xlabel="videos", ylabel=metric_name)
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
