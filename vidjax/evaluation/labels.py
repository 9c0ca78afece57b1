"""Checks a dataset's labels against a trained model's classes."""

from collections.abc import Sequence

from data_pipelines.common.errors import InputError, format_suggestion, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.datasets.video_source import VideoSource


def has_known_labels(dataset: Dataset, classes: Sequence[str]) -> bool:
    """Returns whether the evaluation videos have labels, and all of them are in `classes`.

    Args:
        dataset: A dataset of videos.
        classes: The model's class names.

    Raises:
        InputError: If the labels overlap `classes` only partly, which suggests a typo. A disjoint
            label set only logs a warning.
    """
    assert isinstance(dataset.eval, VideoSource)
    labels = {label for video in dataset.eval.videos for label in video.labels}
    unknown_labels = sorted(labels.difference(classes))
    common_names = {name.casefold() for name in labels} & {name.casefold() for name in classes}
    if unknown_labels and common_names:
        check_known_classes(unknown_labels, classes)
    if unknown_labels and classes:
        log.warning("The dataset has none of the run's classes, so predictions are not scored.")
    return bool(labels) and not unknown_labels


def check_known_classes(labels: Sequence[str], classes: Sequence[str]) -> None:
    """Raises InputError if any of `labels` is not in `classes`.

    Args:
        labels: The dataset's label names.
        classes: The model's class names.
    """
    known_classes = set(classes)
    if unknown_labels := [label for label in labels if label not in known_classes]:
        raise InputError(
            f"The run has no class {format_truncated_list(unknown_labels)}."
            f"{format_suggestion(unknown_labels[0], classes)} Rename these labels, or exclude "
            f"their videos with {format_parameter('subset')}."
        )
