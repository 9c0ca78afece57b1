"""A classifier's per-class results, and its most confident correct and incorrect predictions."""

import csv
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from etils import epath

from data_pipelines.storage import filesystem, serialization
from vidjax.inference import Model
from vidjax.reporting.images import overlay_heatmap
from vidjax.reporting.sections.activation_maps import compute_activation_maps
from vidjax.reporting.sections.sample_predictions import SamplePredictions, SampleVideo

_MAX_MATRIX_CLASS_COUNT = 16
_MAX_TABLE_ROW_COUNT = 30
_MAX_INCORRECT_EXAMPLE_COUNT = 8
_MAX_CORRECT_EXAMPLE_COUNT = 4


def read_confusion_matrix(run_path: epath.Path, classes: Sequence[str]) -> dict[str, Any] | None:
    """Reads confusion.csv, restricted to the classes of the most frequently confused pairs.

    Args:
        run_path: The run directory.
        classes: All class names, in the matrix's order.

    Returns:
        The `confusion` variable of run_classes.html, or None if the file does not exist.
    """
    csv_rows = _read_csv(run_path / "confusion.csv")
    if not csv_rows:
        return None
    counts = np.array([row[1:] for row in csv_rows[1:]], int)
    error_counts = counts - np.diag(counts.diagonal())
    top_cells = np.argsort(-error_counts, axis=None, kind="stable")[: _MAX_MATRIX_CLASS_COUNT**2]
    class_pairs = np.column_stack(np.unravel_index(top_cells, error_counts.shape))
    indices = sorted(list(dict.fromkeys(class_pairs.ravel().tolist()))[:_MAX_MATRIX_CLASS_COUNT])
    return {
        "names": [classes[index] for index in indices],
        "counts": counts[np.ix_(indices, indices)].tolist(),
        "row_totals": counts.sum(1)[indices].tolist(),
        "class_count": len(classes),
    }


def read_per_class_table(path: epath.Path) -> dict[str, Any] | None:
    """Reads the rows of a per-class table that have the lowest value of its first metric.

    Args:
        path: A CSV file whose columns are a name, a count and one or more metrics.

    Returns:
        The `table` variable of run_classes.html, or None if the file does not exist.
    """
    csv_rows = _read_csv(path)
    if not csv_rows:
        return None
    rows = [
        (serialization.unescape_formula(name), int(count), *map(float, metrics))
        for name, count, *metrics in sorted(csv_rows[1:], key=lambda row: float(row[2]))
    ]
    return {
        "header": csv_rows[0],
        "rows": rows[:_MAX_TABLE_ROW_COUNT],
        "row_count": len(rows),
        "file_name": path.name,
    }


def make_misclassifications_section(
    sample: SamplePredictions, model: Model | None
) -> dict[str, Any] | None:
    """Selects the most confident errors, and the most confident correct video of a few classes.

    Args:
        sample: The model's outputs on a sample of videos.
        model: The video model whose activation maps to show. If None, no clips are shown.

    Returns:
        The variables of run_misclassifications.html, or None if no prediction can be checked.
    """
    evaluated_videos = [
        video
        for video in sample.held_out_examples
        if video.predictions and (video.labels or video.is_misclassified)
    ]
    evaluated_videos.sort(key=lambda video: -video.predictions[0]["score"])
    if not evaluated_videos:
        return None
    misclassified_videos = [video for video in evaluated_videos if video.is_misclassified]
    correct_by_class: dict[str, SampleVideo] = {}
    for video in evaluated_videos:
        if (label := video.predictions[0]["label"]) in video.labels:
            correct_by_class.setdefault(label, video)
    incorrect = misclassified_videos[:_MAX_INCORRECT_EXAMPLE_COUNT]
    correct = list(correct_by_class.values())[:_MAX_CORRECT_EXAMPLE_COUNT]
    return {
        "incorrect_examples": incorrect,
        "correct_examples": correct,
        "clips": _render_activation_clips(model, [*incorrect, *correct]) if model else {},
        "evaluated_count": len(evaluated_videos),
        "error_count": len(misclassified_videos),
        "note": sample.note,
    }


def _render_activation_clips(
    model: Model, videos: Sequence[SampleVideo]
) -> dict[SampleVideo, list[np.ndarray]]:
    """Returns each video's clip, without and with the activation map of its top class."""
    sources, indices = zip(*(video.source_and_index or () for video in videos), strict=True)
    class_names = [video.predictions[0]["label"] for video in videos]
    maps = compute_activation_maps(model, sources[0], indices, class_names=class_names)
    return {
        video: [clip, overlay_heatmap(clip, heatmap)]
        for video, (clip, heatmap) in zip(videos, maps, strict=True)
    }


def _read_csv(path: epath.Path) -> list[list[str]]:
    return list(csv.reader(io.StringIO(filesystem.read_text(path), ""))) if path.exists() else []
