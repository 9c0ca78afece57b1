"""Scores a Kaggle submission against labeled shards or a label file."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.youtube8m import submission_format
from data_pipelines.youtube8m.ragged import PADDING_LABEL, RaggedArray
from data_pipelines.youtube8m.source import FeatureSource
from data_pipelines.youtube8m.vocabulary import MAX_EXCERPT_LENGTH
from vidjax.evaluation.metrics import average_precision
from vidjax.youtube8m.top_k_metrics import TopKMetrics

_VIDEOS_PER_BATCH = 1024

_Prediction = tuple[int, np.ndarray, np.ndarray]
"""A video's index in the ground truth, its ranked class indices and their scores."""
_Segment = tuple[str, int]
"""A video id and a start time in seconds."""


class GroundTruth(NamedTuple):
    """The labels of N videos.

    Attributes:
        ids: The video ids.
        labels: Each video's class indices.
        splits: Each video's split, of shape [N]. A submission must cover only the splits in which
            it has at least one video.
        categories: Each class's top-level category, if known.
    """

    ids: Sequence[str]
    labels: RaggedArray
    splits: np.ndarray
    categories: Sequence[str] = ()


def read_ground_truth(path: str) -> GroundTruth:
    """Reads a label file, omitting videos without labels.

    Args:
        path: A file such as validate_labels.csv, whose lines have an id, a comma and class indices.

    Raises:
        InputError: If a line is malformed, or contradicts an earlier line.
    """
    labels_by_id: dict[str, list[int]] = {}
    for line in submission_format.read_lines(path):
        labels = sorted(set(submission_format.parse_class_indices(line, line.tokens)))
        if labels_by_id.setdefault(line.key, labels) != labels:
            raise InputError(
                f"{line.location}: the labels of {line.key} differ from those on an earlier line."
            )
    labels_by_id = {video_id: labels for video_id, labels in labels_by_id.items() if labels}
    values = np.fromiter(itertools.chain(*labels_by_id.values()), np.int32)
    counts = np.fromiter(map(len, labels_by_id.values()), np.int32)
    return GroundTruth(
        ids=list(labels_by_id),
        labels=RaggedArray.from_counts(values, counts),
        splits=np.zeros(len(labels_by_id)),
    )


def score_video_submission(path: str, ground_truth: GroundTruth) -> dict[str, Any]:
    """Returns the metrics of `TopKMetrics`, and the evaluated, missing and unlabeled video counts.

    Args:
        path: A video-level submission file.
        ground_truth: The labels. A video that the submission omits counts as having no hits.

    Raises:
        InputError: If the submission is malformed, repeats a video, or has no labeled video.
    """
    index_by_id = {video_id: index for index, video_id in enumerate(ground_truth.ids)}
    max_label_count = int(ground_truth.labels.counts.max(initial=1))
    top_count = max(submission_format.TOP_CLASS_COUNT, max_label_count)
    metrics = TopKMetrics(ground_truth.categories)
    is_submitted = np.zeros(len(ground_truth.ids), bool)
    unlabeled_ids = []

    def add_predictions(predictions: Iterable[_Prediction]) -> None:
        for batch in itertools.batched(predictions, _VIDEOS_PER_BATCH):
            padded_classes = np.full((len(batch), top_count), PADDING_LABEL)
            padded_scores = np.zeros((len(batch), top_count))
            for row, (_, classes, scores) in enumerate(batch):
                count = min(len(classes), top_count)
                padded_classes[row, :count] = classes[:count]
                padded_scores[row, :count] = scores[:count]
            labels = ground_truth.labels.take(np.array([index for index, _, _ in batch]))
            metrics.add(padded_classes, padded_scores, labels.to_padded(max_label_count))

    def iter_labeled_predictions() -> Iterator[_Prediction]:
        for line, classes, scores in submission_format.read_video_submission(path):
            index = index_by_id.get(line.key)
            if index is None:
                unlabeled_ids.append(line.key)
            elif is_submitted[index]:
                raise InputError(f"{line.location} lists {line.key} a second time. Keep one line.")
            else:
                is_submitted[index] = True
                yield index, classes, scores

    add_predictions(iter_labeled_predictions())
    if not is_submitted.any():
        raise _make_no_overlap_error(path, unlabeled_ids, ground_truth.ids)
    if unlabeled_ids:
        log.warning(
            "Ignoring %d videos that have no labels: %s.",
            len(unlabeled_ids),
            format_truncated_list(unlabeled_ids),
        )

    is_last_occurrence = np.zeros_like(is_submitted)
    is_last_occurrence[list(index_by_id.values())] = True  # A repeated id counts once.
    is_in_submitted_split = np.isin(ground_truth.splits, ground_truth.splits[is_submitted])
    is_missing = is_last_occurrence & ~is_submitted & is_in_submitted_split
    missing_indices = np.flatnonzero(is_missing).tolist()
    if missing_indices:
        log.warning(
            "%d labeled videos are missing from the submission, and count as incorrect: %s.",
            len(missing_indices),
            format_truncated_list([ground_truth.ids[index] for index in missing_indices]),
        )
        add_predictions((index, np.empty(0), np.empty(0)) for index in missing_indices)
    return metrics.result() | {
        "eval_videos": int(is_submitted.sum()) + len(missing_indices),
        "missing_videos": len(missing_indices),
        "unlabelled_videos": len(unlabeled_ids),
    }


def score_segment_submission(path: str, rated_segments: FeatureSource) -> dict[str, Any]:
    """Returns the segment mAP, and the scored and missing class counts.

    The mean is over the submitted classes that have a positive rating. A class's ranking ignores
    the segments that are not rated for it.

    Args:
        path: A segment-level submission file.
        rated_segments: The result of `FeatureSource.to_rated_segments`.

    Raises:
        InputError: If the submission is malformed, repeats a class, or has no rated segment.
    """
    ratings_by_class = _group_ratings_by_class(rated_segments)
    precision_by_class: dict[int, float] = {}
    matched_count = 0
    example_ids: list[str] = []
    for line, class_index, segments in submission_format.read_segment_submission(path):
        if class_index in precision_by_class:
            raise InputError(
                f"{line.location} lists class {class_index} a second time. Keep one line."
            )
        ratings = ratings_by_class.get(class_index, {})
        hits = np.array(
            [ratings[segment] for segment in dict.fromkeys(segments) if segment in ratings], bool
        )
        precision_by_class[class_index] = average_precision(
            -np.arange(len(hits)), hits, sum(ratings.values())
        )
        matched_count += len(hits)
        example_ids = example_ids or [video_id for video_id, _ in segments[:1]]
    precisions = [precision for precision in precision_by_class.values() if not np.isnan(precision)]
    if not matched_count or not precisions:
        raise _make_no_overlap_error(path, example_ids, rated_segments.get_ids())
    missing_classes = [
        str(class_index)
        for class_index, ratings in sorted(ratings_by_class.items())
        if class_index not in precision_by_class and any(ratings.values())
    ]
    if missing_classes:
        log.warning(
            "%d rated classes are missing from the submission, and are not scored: %s.",
            len(missing_classes),
            format_truncated_list(missing_classes),
        )
    return {
        "segment_map": float(np.mean(precisions)),
        "scored_classes": len(precisions),
        "missing_classes": len(missing_classes),
    }


def _group_ratings_by_class(source: FeatureSource) -> dict[int, dict[_Segment, bool]]:
    """Maps each class index and rated segment to whether the rating is positive."""
    segments = list(zip(source.get_ids(), source.starts.tolist(), strict=True))
    ratings_by_class: dict[int, dict[_Segment, bool]] = {}
    for is_positive, classes in (True, source.labels), (False, source.rejected or source.labels):
        rows = np.repeat(np.arange(len(source)), classes.counts).tolist()
        for row, class_index in zip(rows, classes.flatten().tolist(), strict=True):
            ratings_by_class.setdefault(class_index, {})[segments[row]] = is_positive
    return ratings_by_class


def _make_no_overlap_error(
    path: str, submitted_ids: Sequence[str], labeled_ids: Sequence[str]
) -> InputError:
    if not submitted_ids:
        return InputError(f"{path} contains no predictions.")
    labeled_example = f"labeled id: '{labeled_ids[0]}'" if labeled_ids else "no labeled ids"
    return InputError(
        f"No prediction in {path} has labels (submitted id: "
        f"'{submitted_ids[0][:MAX_EXCERPT_LENGTH]}', {labeled_example}). Check that "
        f"{format_parameter('labels')} is the same split of the same release."
    )
