"""The HTML report that compares several runs."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from etils import epath

from vidjax.reporting.comparison import (
    ComparedRun,
    group_metrics_by_experiment,
    make_comparison_rows,
)
from vidjax.reporting.html import write_page
from vidjax.reporting.images import PALETTE
from vidjax.reporting.metric_descriptions import describe_metric
from vidjax.reporting.plots import Plot, PlotLine, make_line_plot
from vidjax.reporting.sections.curves import EVAL_PREFIX, list_eval_metrics, read_metric_series

_MAX_PANEL_COUNT = 12
_MAX_BARS_PER_PANEL = 40
_MAX_PLOT_COUNT = 6


def write_comparison_report(path: epath.Path, runs: Sequence[ComparedRun]) -> None:
    """Writes a page with the runs' metrics, learning curves and config differences.

    Args:
        path: The .html file to write.
        runs: The runs to compare.
    """
    panels = []
    for name, values_by_label in list(group_metrics_by_experiment(runs).items())[:_MAX_PANEL_COUNT]:
        bars = [
            (label, statistics.mean(values), values) for label, values in values_by_label.items()
        ]
        bars.sort(key=lambda bar: -bar[1])
        max_value = max(1.0, *(value for values in values_by_label.values() for value in values))
        omitted_count = len(bars[_MAX_BARS_PER_PANEL:])
        panels.append(
            (name, describe_metric(name), bars[:_MAX_BARS_PER_PANEL], omitted_count, max_value)
        )
    columns, rows = _make_config_table(runs)
    plots, legend = _make_learning_curves(runs)
    write_page(
        path,
        "comparison",
        panels=panels,
        has_same_eval_set=_have_same_eval_set(runs),
        columns=columns,
        rows=rows,
        plots=plots,
        legend=legend,
    )


def _have_same_eval_set(runs: Sequence[ComparedRun]) -> bool:
    """Compares the held-out videos' digests. Ignores adaptations, which store no video list."""
    video_lists = (run.record.data.videos.values() for run in runs if run.record.data.videos)
    eval_sets = {
        frozenset(digest for role, _, digest in videos if role == "eval") for videos in video_lists
    }
    return len(eval_sets) < 2


def _make_config_table(runs: Sequence[ComparedRun]) -> tuple[list[str], list[list[str]]]:
    """Returns the column names and rows of the config keys that differ."""
    rows = make_comparison_rows(runs)
    result_keys = {key for run in runs for key in run.results}
    config_keys = (key for row in rows for key in row if key not in result_keys)
    columns = list(dict.fromkeys([*config_keys, "steps", "eval_videos", "eval_split"]))
    # Cells are strings, because the three decimals of a metric would round a learning rate to 0.
    return columns, [
        ["" if value is None else str(value) for value in map(row.get, columns)] for row in rows
    ]


def _make_learning_curves(runs: Sequence[ComparedRun]) -> tuple[list[Plot], list[tuple[str, str]]]:
    """Returns plots and (run name, color) pairs, for at most one run per color of `PALETTE`."""
    logged_runs = (
        (run.name, series) for run in runs if (series := read_metric_series(run.directory))
    )
    lines_by_metric: dict[str, list[PlotLine]] = defaultdict(list)
    legend = []
    for color, (run_name, series) in zip(PALETTE, logged_runs, strict=False):
        legend.append((run_name, color))
        for name in "loss", *(EVAL_PREFIX + metric for metric in list_eval_metrics(series)):
            steps, values = series[name]
            lines_by_metric[name].append(PlotLine(run_name, steps, values, color=color))
    metric_names = list(lines_by_metric)[:_MAX_PLOT_COUNT]
    return [make_line_plot(name, lines_by_metric[name]) for name in metric_names], legend
