"""Compares runs: the config keys in which they differ, and their metrics."""

import io
import math
import os
import statistics
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath
from matplotlib.figure import Figure

from data_pipelines.storage import atomic, filesystem, outputs, serialization
from vidjax.configuration import format_config_value
from vidjax.evaluation.summary import select_comparable_metrics
from vidjax.runs.compatibility import compute_experiment_id, get_immutable_config
from vidjax.runs.run_directory import RunRecord

_MARKER_FILE_NAME = ".vidjax-comparison"
_OUTPUT_FILE_NAMES = ("comparison.csv", "summary.csv", "comparison.png")
_SUMMARY_HEADER = ("experiment", "score", "runs", "mean", "stdev")
_TABLE_PREFIXES = {
    "comparison.csv": "run,recipe,",
    "summary.csv": f"{','.join(_SUMMARY_HEADER)}\r\n",
}
_MAX_FIGURE_HEIGHT_INCHES = 300
_MAX_LABEL_LENGTH = 70

GroupedMetrics = dict[str, dict[str, list[float]]]
"""One value per run, by metric name and then by experiment label."""


class ComparedRun(NamedTuple):
    """A finished run or adaptation.

    Attributes:
        name: The name to display.
        directory: The run's directory.
        record: The run's config and data.
        results: The contents of the run's results.json.
    """

    name: str
    directory: epath.Path
    record: RunRecord
    results: Mapping[str, Any]


def make_comparison_rows(runs: Sequence[ComparedRun]) -> list[dict[str, Any]]:
    """Returns a row per run: its name, the config keys that vary within a recipe, and its results.

    Args:
        runs: The runs to compare.
    """
    configs = [_get_comparable_config(run.record) for run in runs]
    distinct_values: dict[tuple[str, str], set[str]] = defaultdict(set)
    for config in configs:
        for key, value in config.items():
            distinct_values[config["recipe"].partition(":")[0], key].add(repr(value))
    varying_keys = {"recipe"}
    varying_keys |= {key for (_, key), values in distinct_values.items() if len(values) > 1}
    varying_keys |= {
        key for key in ("data", "init") if len({config[key] for config in configs}) > 1
    }
    return [
        {
            "run": run.name,
            **{key: value for key, value in config.items() if key in varying_keys},
            **{name: value for name, value in run.results.items() if name != "folds"},
        }
        for run, config in zip(runs, configs, strict=True)
    ]


def check_comparison_directory(directory: epath.Path) -> None:
    """Raises InputError if a comparison would overwrite a file that `compare` did not write.

    Args:
        directory: The output directory.
    """
    # The directory may be shared, so the user may have replaced a file since the last comparison.
    replaceable_names = set()
    if (directory / _MARKER_FILE_NAME).exists():
        for name, header in _TABLE_PREFIXES.items():
            if outputs.has_prefix(directory / name, header.encode()):
                replaceable_names |= {name, "comparison.png"}
    new_names = [name for name in _OUTPUT_FILE_NAMES if name not in replaceable_names]
    outputs.check_output_names(directory, new_names, description="an output of `compare`")


def write_comparison(directory: epath.Path, runs: Sequence[ComparedRun]) -> None:
    """Writes comparison.csv, by run, and summary.csv and comparison.png, by experiment.

    Args:
        directory: The output directory.
        runs: The runs to compare.
    """
    rows = make_comparison_rows(runs)
    columns = list(dict.fromkeys(name for row in rows for name in row))
    check_comparison_directory(directory)
    filesystem.make_directory(directory)
    (directory / _MARKER_FILE_NAME).write_bytes(b"")
    serialization.write_csv(
        directory / "comparison.csv", columns, ([*map(row.get, columns)] for row in rows)
    )

    metrics = group_metrics_by_experiment(runs)
    summary_rows = (
        (
            label,
            metric_name,
            len(values),
            statistics.mean(values),
            statistics.stdev(values) if len(values) > 1 else None,
        )
        for metric_name, values_by_label in metrics.items()
        for label, values in values_by_label.items()
    )
    serialization.write_csv(directory / "summary.csv", _SUMMARY_HEADER, summary_rows)
    atomic.write_bytes(directory / "comparison.png", _render_bar_charts(metrics))


def _get_comparable_config(record: RunRecord) -> dict[str, Any]:
    """Returns the recipe, dataset, initial weights and config keys that determine the results."""
    origin = record.data.origin or {}
    config = get_immutable_config(record) | {
        "data.split": origin.get("split") or 1,
        "data.subset": origin.get("subset"),
    }
    return {
        "recipe": record.config["recipe"],
        "data": origin.get("path"),
        "init": record.warm_start and os.path.basename(record.warm_start.path),
        **{
            key: format_config_value(value) if isinstance(value, list) else value
            for key, value in config.items()
        },
    }


def group_metrics_by_experiment(runs: Sequence[ComparedRun]) -> GroupedMetrics:
    """Groups the headline metrics of runs that differ only in their seed or split.

    Args:
        runs: The runs to compare.
    """
    runs_by_experiment = defaultdict(list)
    all_metrics = select_comparable_metrics([run.results for run in runs])
    for run, run_metrics in zip(runs, all_metrics, strict=True):
        runs_by_experiment[compute_experiment_id(run.record)].append((run.name, run_metrics))
    metrics: GroupedMetrics = defaultdict(lambda: defaultdict(list))
    for named_metrics in runs_by_experiment.values():
        (first_name, _), *other_runs = named_metrics
        label = f"{first_name} and {len(other_runs)} more" if other_runs else first_name
        for _, run_metrics in named_metrics:
            for name, value in run_metrics.items():
                metrics[name][label].append(value)
    return metrics


def _render_bar_charts(metrics: GroupedMetrics) -> bytes:
    """Returns a PNG with a panel per metric, a bar per experiment's mean, and a dot per run."""
    column_count = 2 if len(metrics) > 1 else 1
    panels = sorted(metrics.items(), key=lambda panel: -len(panel[1]))
    row_heights = [0.9 + 0.25 * len(bars) for _, bars in panels[::column_count]] or [1]
    height = min(sum(row_heights), _MAX_FIGURE_HEIGHT_INCHES)
    figure = Figure((7.5 * column_count, height), layout="constrained")
    row_count = max(math.ceil(len(panels) / column_count), 1)
    grid = figure.add_gridspec(row_count, column_count, height_ratios=row_heights)
    for panel_index, (metric_name, values_by_label) in enumerate(panels):
        axes = figure.add_subplot(grid[panel_index])
        for row, values in enumerate(values_by_label.values()):
            axes.barh(row, statistics.mean(values), color="#8fb8de")
            axes.plot(values, [row] * len(values), "o", color="#1b3a57", markersize=3)
        labels = [
            label[-_MAX_LABEL_LENGTH:].encode(errors="backslashreplace").decode()
            for label in values_by_label
        ]
        axes.set_yticks(range(len(labels)), labels, parse_math=False, fontsize=8)
        axes.set_title(metric_name, parse_math=False, loc="left")
        axes.invert_yaxis()
        axes.grid(axis="x", alpha=0.3)
    buffer = io.BytesIO()
    with warnings.catch_warnings():  # A glyph that the font lacks is drawn as a box.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(buffer, format="png", dpi=100)
    return buffer.getvalue()
