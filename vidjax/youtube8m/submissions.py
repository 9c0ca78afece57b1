"""Writes Kaggle submissions from a YouTube-8M model or an ensemble."""

from collections.abc import Iterator, Sequence

import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.youtube8m import submission_format
from data_pipelines.youtube8m.schema import FRAMES_PER_SEGMENT
from data_pipelines.youtube8m.source import FeatureSource
from data_pipelines.youtube8m.submission_format import TOP_SEGMENT_COUNT
from vidjax.inference.predictions import find_top_indices
from vidjax.youtube8m.model import FeatureModel, iter_mean_probabilities


def write_video_predictions(
    models: Sequence[FeatureModel], source: FeatureSource, path: epath.Path, top: int
) -> dict[str, int]:
    """Writes a video-level submission, and returns the count of "videos".

    Args:
        models: The models whose probabilities are averaged.
        source: The videos to classify.
        path: The file to write.
        top: The number of classes per video.
    """
    batches = _iter_top_classes(models, source, top)
    predictions = (prediction for batch in batches for prediction in zip(*batch, strict=True))
    rows = (
        (video_id, classes, scores)
        for video_id, (classes, scores) in zip(source.get_ids(), predictions, strict=True)
    )
    submission_format.write_video_submission(path, rows)
    return {"videos": len(source)}


def write_segment_predictions(
    models: Sequence[FeatureModel],
    source: FeatureSource,
    path: epath.Path,
    classes: Sequence[int],
    top: int,
) -> dict[str, int]:
    """Writes a segment-level submission, and returns the "videos", "segments" and "classes" counts.

    Args:
        models: The models whose probabilities are averaged.
        source: The frame-level videos, which are split into five-second segments.
        path: The file to write.
        classes: The indices of the classes to rank segments for.
        top: As in the starter code, a segment is a candidate only for this many of `classes`.

    Raises:
        InputError: If an index in `classes` is out of range for the models.
    """
    class_count = len(models[0].spec.classes)
    if max(classes) >= class_count:
        raise InputError(
            f"{format_parameter('classes')} lists {max(classes)}, but the run has only "
            f"{class_count:,} classes."
        )
    windows = source.to_windows(FRAMES_PER_SEGMENT, FRAMES_PER_SEGMENT)
    batches = _iter_top_classes(models, windows, top, np.array(classes))
    top_classes, top_scores = map(np.concatenate, zip(*batches, strict=True))
    class_order = np.argsort(top_classes.ravel(), kind="stable")
    class_ends = np.bincount(top_classes.ravel(), minlength=len(classes)).cumsum()

    def rank_segments(flat_indices: np.ndarray) -> list[str]:
        """Formats one class's entries of `top_scores` as `id:start`, by descending score."""
        order = np.argsort(-top_scores.ravel()[flat_indices], kind="stable")[:TOP_SEGMENT_COUNT]
        window_indices = flat_indices[order] // top_classes.shape[1]
        video_ids = windows.get_ids(window_indices)
        return [
            f"{submission_format.escape_video_id(video_id)}:{start}"
            for video_id, start in zip(
                video_ids, windows.starts[window_indices].tolist(), strict=True
            )
        ]

    rankings = map(rank_segments, np.split(class_order, class_ends[:-1]))
    submission_format.write_segment_submission(path, zip(classes, rankings, strict=True))
    return {"videos": len(source), "segments": len(windows), "classes": len(classes)}


def _iter_top_classes(
    models: Sequence[FeatureModel],
    source: FeatureSource,
    top_count: int,
    class_subset: np.ndarray | None = None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields batches of top indices [B, K] (into `class_subset`, if any) and scores [B, K]."""
    for probabilities in iter_mean_probabilities(models, source):
        scores = probabilities if class_subset is None else probabilities[:, class_subset]
        top_indices = find_top_indices(scores, top_count)
        yield top_indices.astype(np.int32), np.take_along_axis(scores, top_indices, axis=1)
