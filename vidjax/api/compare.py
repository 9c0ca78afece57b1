"""Implements `vidjax.compare`."""

import itertools
from collections import defaultdict
from typing import Any

from etils import epath

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.common.types import PathLike
from data_pipelines.storage import cache, filesystem
from data_pipelines.storage.paths import to_absolute_path
from vidjax.adaptation.output_directory import AdaptationDirectory
from vidjax.evaluation.summary import get_protocol_name
from vidjax.inference.view_protocol import CENTER_CROP, WHOLE_FRAME
from vidjax.reporting.comparison import ComparedRun, make_comparison_rows, write_comparison
from vidjax.reporting.comparison_page import write_comparison_report
from vidjax.reporting.html import check_report_path
from vidjax.runs.run_directory import RunDirectory, RunPaths, to_run_list

_FINGERPRINT_LENGTH = 8


def compare(
    runs: RunPaths, out: PathLike | None = None, report: PathLike | None = None
) -> list[dict[str, Any]]:
    """Compares the metrics of finished runs, and writes them as tables and a plot.

    Args:
        runs: Run directories, output directories of `adapt`, or directories that contain them.
            Unfinished runs are skipped with a warning.
        out: The output directory for comparison.csv, summary.csv and comparison.png. If None, uses
            `runs/comparison-HASH`.
        report: An .html file to write, with the metrics and learning curves.

    Returns:
        One dict per finished run, with its name under "run", the config values that differ between
        the runs, and its metrics.

    Raises:
        InputError: If a path contains no run, or no run is finished.
    """
    report_path = None if report is None else check_report_path(report)
    directories = list(
        dict.fromkeys(directory for path in to_run_list(runs) for directory in _find_runs(path))
    )
    parent_parts = zip(*(directory.path.parent.parts for directory in directories), strict=False)
    common_parts = list(itertools.takewhile(lambda names: len(set(names)) == 1, parent_parts))
    compared_runs = []
    for directory in directories:
        if (results := directory.read_results()) is None:
            log.warning("Skipping %s, which is not finished.", directory.path)
        else:
            name = "/".join(directory.path.parts[len(common_parts) :])
            record = directory.read_record()
            compared_runs.append(ComparedRun(name, directory.path, record, results))
    if not compared_runs:
        raise InputError("None of the runs is finished. Rerun their commands first.")
    _warn_if_protocols_differ(compared_runs)
    paths = [str(directory.path) for directory in directories]
    fingerprint = cache.compute_fingerprint(paths)[:_FINGERPRINT_LENGTH]
    output_directory = to_absolute_path(out or f"runs/comparison-{fingerprint}")
    write_comparison(output_directory, compared_runs)
    log.info("Wrote comparison.csv, summary.csv and comparison.png in %s", output_directory)
    if report_path:
        write_comparison_report(report_path, compared_runs)
    return make_comparison_rows(compared_runs)


def _warn_if_protocols_differ(runs: list[ComparedRun]) -> None:
    names_by_protocol = defaultdict(list)
    for run in runs:
        names_by_protocol[get_protocol_name(run.results)].append(run.name)
    if names_by_protocol[CENTER_CROP] and names_by_protocol[WHOLE_FRAME]:
        log.warning(
            "The scores of %s are from center crops, and the others from the whole frame, so they "
            "are ranked separately, as center_crop_*. To rescore a run, repeat its training "
            "command with %s.",
            format_truncated_list(names_by_protocol[CENTER_CROP]),
            format_config_key("eval.views", WHOLE_FRAME),
        )


def _find_runs(path: PathLike) -> list[RunDirectory | AdaptationDirectory]:
    """Returns the run at `path`, or else the runs in its direct subdirectories."""
    root = to_absolute_path(path)
    runs = _find_runs_at(root)
    if not runs:
        runs = [run for child in filesystem.list_children(root) for run in _find_runs_at(child)]
    return runs or [RunDirectory.open(path)]


def _find_runs_at(path: epath.Path) -> list[RunDirectory | AdaptationDirectory]:
    candidates: list[RunDirectory | AdaptationDirectory] = [
        RunDirectory(path),
        AdaptationDirectory(path),
    ]
    return [candidate for candidate in candidates if path.is_dir() and candidate.has_run()]
