"""Implements `vidjax.score`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.datasets.inference_inputs import to_video_list
from data_pipelines.records.readers import is_record_file
from data_pipelines.storage import filesystem
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.youtube8m.dataset import find_feature_shards
from data_pipelines.youtube8m.shard_collection import (
    RecordRequirements,
    load_feature_metadata,
    open_records,
)
from data_pipelines.youtube8m.shard_discovery import find_enclosing_directory, infer_shard_split
from data_pipelines.youtube8m.submission_format import is_segment_submission
from data_pipelines.youtube8m.vocabulary import read_vocabulary
from vidjax.interfaces.evaluator import Table
from vidjax.visil.benchmark_annotations import is_results_file, read_labels, read_results
from vidjax.visil.benchmarks import score_results
from vidjax.youtube8m.submission_scoring import (
    GroundTruth,
    read_ground_truth,
    score_segment_submission,
    score_video_submission,
)


def score(
    predictions: PathLike,
    labels: PathLike | Sequence[PathLike],
    vocabulary: PathLike | None = None,
) -> dict[str, Any]:
    """Computes the official metrics of a YouTube-8M submission or of retrieval results.

    Args:
        predictions: A Kaggle submission in the video or segment format, or a JSON file of retrieval
            results of the form `{query: {video: score}}`.
        labels: The ground truth. For a submission: YouTube-8M shards (files, directories or globs),
            or one file such as validate_labels.csv. For retrieval results: the benchmark's
            annotation file, and optionally lists of the videos to include.
        vocabulary: YouTube-8M's vocabulary file. If None, uses the vocabulary.csv next to the
            shards, if it exists.

    Returns:
        Metrics by name. If the vocabulary has categories, "per_category" lists the metrics of each.

    Raises:
        InputError: If a file is malformed, or `labels` has no ground truth for this format.
    """
    predictions_path = str(to_absolute_path(predictions))
    label_paths = [str(to_absolute_path(path)) for path in to_video_list(labels)]
    for path in predictions_path, *label_paths:
        filesystem.invalidate_listings(path)
    if filesystem.is_file(predictions_path) and is_results_file(predictions_path):
        results = read_results(predictions_path)
        return score_results(results, [read_labels(path) for path in label_paths])

    label_files = [
        path for path in label_paths if filesystem.is_file(path) and not is_record_file(path)
    ]
    if not label_paths or (label_files and len(label_paths) > 1):
        raise InputError(f"{format_parameter('labels')} takes shards, or one labels file.")
    labels_path = label_paths[0]
    vocabulary_path = None if vocabulary is None else str(to_absolute_path(vocabulary))
    shards = []
    if not label_files:
        shards = list(
            dict.fromkeys(shard for path in label_paths for shard in find_feature_shards(path))
        )
    if is_segment_submission(predictions_path):
        requirements = RecordRequirements(requires_frames=True, uses_audio=False)
        source = None if label_files else open_records(shards, requirements)
        if source is None or not len(rated_segments := source.to_rated_segments()):
            raise InputError(
                f"{labels_path} has no segment ratings. Pass the 2019 validation shards."
            )
        return score_segment_submission(predictions_path, rated_segments)

    if label_files:
        ground_truth = read_ground_truth(labels_path)._replace(
            categories=read_vocabulary(vocabulary_path)[1] if vocabulary_path else ()
        )
    else:
        root_directory = find_enclosing_directory(labels_path)
        ground_truth = _read_shard_ground_truth(shards, root_directory, vocabulary_path)
    if not ground_truth.ids:
        raise InputError(
            f"No video in {labels_path} has labels. The test shards were published without labels."
        )
    return {
        name: _convert_table_to_dicts(value) if isinstance(value, Table) else value
        for name, value in score_video_submission(predictions_path, ground_truth).items()
    }


def _convert_table_to_dicts(table: Table) -> list[dict[str, Any]]:
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def _read_shard_ground_truth(
    shards: list[str], root_directory: str, vocabulary_path: str | None
) -> GroundTruth:
    source = open_records(shards, RecordRequirements(requires_frames=False, uses_audio=False))
    source = source.take(np.flatnonzero(source.has_labels))
    shard_splits = np.array(
        [infer_shard_split(shard, root_directory) or "" for shard in source.records.paths]
    )
    video_splits = shard_splits[source.records.shard_indices[source.record_indices]]
    categories = load_feature_metadata(source, root_directory, vocabulary_path)[1].categories
    return GroundTruth(source.get_ids(), source.labels, video_splits, categories)
