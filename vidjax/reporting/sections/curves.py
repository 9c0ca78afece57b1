"""The learning curves section: plots of the values in metrics.jsonl."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from etils import epath

from vidjax.evaluation.summary import select_headline_metrics
from vidjax.reporting.images import get_color
from vidjax.reporting.metric_descriptions import describe_metric
from vidjax.reporting.plots import Plot, PlotLine, make_line_plot
from vidjax.runs.run_directory import read_metric_records

EVAL_PREFIX = "eval/"
_DIAGNOSTIC_NAMES = (
    "learning_rate",
    "gradient_norm",
    "videos_per_second",
    "input_wait",
    "model_flops_utilization",
)
_MAX_PLOT_COUNT = 12

MetricSeries = dict[str, tuple[list[int], list[float]]]
"""Each metric's steps and values, by name."""


def read_metric_series(run_path: epath.Path) -> MetricSeries:
    """Reads a run's logged metrics.

    Args:
        run_path: The run directory.
    """
    series: MetricSeries = defaultdict(lambda: ([], []))
    for record in read_metric_records(run_path):
        step = record.pop("step")
        for name, value in record.items():
            steps, values = series[name]
            steps.append(step)
            values.append(value)
    return dict(series)


def list_eval_metrics(series: MetricSeries) -> list[str]:
    """Returns the headline metrics that were evaluated at least twice, without `EVAL_PREFIX`.

    Args:
        series: The result of `read_metric_series`.
    """
    first_values = {
        name.removeprefix(EVAL_PREFIX): values[0]
        for name, (_, values) in series.items()
        if name.startswith(EVAL_PREFIX) and len(values) > 1
    }
    return select_headline_metrics(first_values)


def make_curves_section(run_path: epath.Path, results: Mapping[str, Any]) -> dict[str, list[Plot]]:
    """Returns the variables of run_curves.html: plots of the metrics and of the diagnostics.

    Args:
        run_path: The run directory.
        results: The contents of results.json, whose final values are marked in the plots.
    """
    series = read_metric_series(run_path)
    loss_names = ["loss"] if "loss" in series else []
    train_names = [
        name for name in series if EVAL_PREFIX not in name and name not in _DIAGNOSTIC_NAMES
    ]
    metric_names = list(dict.fromkeys([*loss_names, *list_eval_metrics(series), *train_names]))

    def plot_metric(name: str) -> Plot:
        lines = []
        if name in series:
            lines.append(PlotLine("training batches", *series[name], color=get_color(0)))
        if (eval_name := EVAL_PREFIX + name) in series:
            lines.append(PlotLine("held-out sample", *series[eval_name], color=get_color(1)))
        if name not in _DIAGNOSTIC_NAMES and isinstance(results.get(name), float):
            lines.append(
                PlotLine("final value", [results["steps"]], [results[name]], color=get_color(2))
            )
        return make_line_plot(name, lines, caption=describe_metric(name))

    return {
        "metric_plots": [plot_metric(name) for name in metric_names[:_MAX_PLOT_COUNT]],
        "diagnostic_plots": [plot_metric(name) for name in _DIAGNOSTIC_NAMES if name in series],
    }
