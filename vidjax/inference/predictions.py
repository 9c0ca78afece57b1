"""Result types, validation and top-k selection that all model families share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.metadata import SkippedVideo
from vidjax.inference.registry import get_spec_family
from vidjax.models import ModelSpec

_MIN_WINDOW_SECONDS = 0.01
_MAX_WINDOW_SECONDS = 1_000_000
_SCORE_DECIMALS = 6


class _EmbeddingsTuple(NamedTuple):
    videos: list[str]
    embeddings: np.ndarray
    skipped: list[SkippedVideo]


class Embeddings(_EmbeddingsTuple):
    """The embeddings of N videos. Unpacks to `videos`, `embeddings` and `skipped`.

    Attributes:
        videos: The id of each embedded video.
        embeddings: A float32 array of shape [N, D], in the order of `videos`.
        skipped: The unreadable videos and the files that are not videos, each with the reason.
        damaged: The truncated or corrupt videos among `videos`, each with the reason.
    """

    damaged: Sequence[SkippedVideo] = ()


def make_embeddings(
    ids: list[str],
    embeddings: np.ndarray,
    skipped: list[SkippedVideo],
    damaged: Sequence[SkippedVideo],
) -> Embeddings:
    """Returns `Embeddings` with all of its attributes set.

    Args:
        ids: The id of each embedded video.
        embeddings: A float32 array of shape [N, D].
        skipped: The files that have no embedding.
        damaged: The videos whose embedding covers only the frames that decode.
    """
    result = Embeddings(ids, embeddings, skipped)
    result.damaged = list(damaged)
    return result


def mark_damaged(
    predictions: list[dict[str, Any]], damaged: Sequence[SkippedVideo]
) -> list[dict[str, Any]]:
    """Returns `predictions`, with the reason under the key "damaged" for each damaged video.

    Args:
        predictions: Results with a "video" id.
        damaged: The truncated or corrupt videos.
    """
    reasons = {video.id: {"damaged": video.reason} for video in damaged}
    return [prediction | reasons.get(prediction["video"], {}) for prediction in predictions]


def check_prediction_options(top: int, window: float | None, stride: float | None) -> None:
    """Validates the options of `predict`.

    Args:
        top: The number of classes per prediction.
        window: The window length in seconds, if any.
        stride: The time between the starts of consecutive windows in seconds, if any.

    Raises:
        InputError: If a value is out of range, or `stride` is set without `window`.
    """
    if top < 1:
        raise InputError(f"{format_parameter('top')} must be at least 1, not {top}.")
    if stride is not None and window is None:
        raise InputError(
            f"{format_parameter('stride')} is the time between windows, so it requires "
            f"{format_parameter('window')}."
        )
    for name, seconds in (format_parameter("window"), window), (format_parameter("stride"), stride):
        if seconds is not None and not _MIN_WINDOW_SECONDS <= seconds <= _MAX_WINDOW_SECONDS:
            raise InputError(
                f"{name} must be from {_MIN_WINDOW_SECONDS} to {_MAX_WINDOW_SECONDS:,} seconds, "
                f"not {seconds}."
            )


def find_top_indices(scores: np.ndarray, count: int) -> np.ndarray:
    """Finds the highest scores along the last axis.

    Args:
        scores: An array of shape [..., C].
        count: The number of indices to return.

    Returns:
        Indices of shape [..., min(count, C)], by descending score. Ties go to the lower index.
    """
    count = min(count, scores.shape[-1])
    rows = scores.reshape(-1, scores.shape[-1])
    thresholds = np.partition(rows, -count, axis=1)[:, -count, None]
    row_indices, column_indices = np.nonzero(~(rows < thresholds))  # Sort only the top scores.
    order = np.lexsort((-rows[row_indices, column_indices], row_indices))
    row_starts = np.searchsorted(row_indices, np.arange(len(rows)))
    top_positions = row_starts[:, None] + np.arange(count)
    return column_indices[order][top_positions].reshape(*scores.shape[:-1], count)


def get_top_labels(scores: np.ndarray, classes: Sequence[str], top: int) -> list[dict[str, Any]]:
    """Returns `{"label", "score"}` for the top classes, by descending score.

    Args:
        scores: One score per class, of shape [C].
        classes: The C class names.
        top: The number of classes to return.
    """
    return [
        {"label": classes[index], "score": round(float(scores[index]), _SCORE_DECIMALS)}
        for index in find_top_indices(scores, top)
    ]


def get_ensemble_classes(specs: Sequence[ModelSpec]) -> Sequence[str]:
    """Returns the class names that an ensemble's models share.

    Args:
        specs: The spec of each model.

    Raises:
        InputError: Unless all models are classifiers of one family, with the same classes.
    """
    if not specs:
        raise InputError("No run was provided. Pass at least one.")
    families = [get_spec_family(spec) for spec in specs]
    for family, spec in zip(families, specs, strict=True):
        family.check_has_classes(spec)
    for family, spec in zip(families[1:], specs[1:], strict=True):
        if family is not families[0]:
            raise InputError(
                f"A run on {families[0].input_description} and a run on "
                f"{family.input_description} cannot be averaged."
            )
        if not family.has_same_classes(spec, specs[0]):
            unshared_classes = sorted(set(spec.classes) ^ set(specs[0].classes))
            difference = format_truncated_list(unshared_classes) or "order or label type"
            raise InputError(
                f"Runs to average need the same classes, and these differ in {difference}."
            )
    return specs[0].classes


def check_class_count(spec: ModelSpec) -> None:
    """Validates that a classifier has one class name per output.

    Args:
        spec: The model's spec.

    Raises:
        ValueError: If `spec.classes` and the "classes" head differ in size.
    """
    if spec.classes and len(spec.classes) != spec.heads["classes"].outputs:
        raise ValueError(
            f"its head has {spec.heads['classes'].outputs} outputs for {len(spec.classes)} classes"
        )
