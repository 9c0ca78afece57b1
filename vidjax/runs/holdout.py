"""Makes an automatic holdout agree with the one that a stored run was trained with."""

import itertools
import math
from collections.abc import Hashable

import numpy as np

from data_pipelines.common.logging import log
from data_pipelines.datasets.dataset import Dataset, ExampleSource
from data_pipelines.datasets.resplitting import merge_sources, split_source
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.splits.holdout import AUTOMATIC_HOLDOUT_NAME, DEFAULT_HOLDOUT_FRACTION
from data_pipelines.splits.stratification import LabelSets, select_holdout
from vidjax.runs.run_directory import DataRecord, RunRecord

# The order in which `inherit_holdout` holds out videos, by what the source run did with them.
_HELD_OUT_RANK, _UNSEEN_RANK, _UNLABELED_RANK, _LABELED_RANK = 0, 1, 2, math.inf


def restore_holdout(data: Dataset, record: RunRecord, keep_new_videos: bool = True) -> Dataset:
    """Returns `data` with the held-out videos of a run in place of its automatic holdout.

    Data with a split of its own, or that lacks the run's training or held-out videos, is returned
    unchanged.

    Args:
        data: The data as it is now.
        record: The stored run.
        keep_new_videos: Whether videos that the run has never read go to `train`, or are dropped.
    """
    if not _can_change_holdout(data):
        return data
    source = merge_sources(data)
    if isinstance(source, VideoSource):
        source, is_training, is_held_out = _match_recorded_videos(source, record.data)
    else:
        is_training, is_held_out = _match_recorded_digests(data, source, record)
    # A version 1 run on a single group, such as the segments of one file, held out nothing.
    has_empty_holdout = not record.data.eval_size and is_training.all()
    if not (is_training.any() and (is_held_out.any() or has_empty_holdout)):
        return data
    if not keep_new_videos and not (is_known := is_training | is_held_out).all():
        source, is_held_out = source.take(np.flatnonzero(is_known)), is_held_out[is_known]
    return split_source(data, source, is_held_out)


def select_evaluation_holdout(data: Dataset, record: RunRecord, is_original_path: bool) -> Dataset:
    """Returns `data` with the automatic holdout on which to evaluate a run.

    Args:
        data: The data to evaluate on.
        record: The run.
        is_original_path: Whether `data` is the run's own data, whose newer videos are ignored.
            Other data with additional videos gets a holdout from `inherit_holdout`.
    """
    restored = restore_holdout(data, record, keep_new_videos=False)
    new_count = len(data.train) + len(data.eval) - len(restored.train) - len(restored.eval)
    if not is_original_path and (new_count or restored is data):
        return inherit_holdout(data, record)
    if new_count:
        log.info("Ignoring %d videos that were added after training.", new_count)
    return restored


def inherit_holdout(data: Dataset, source_record: RunRecord) -> Dataset:
    """Returns `data` with an automatic holdout that another run has not trained on.

    That run's holdout is reused if it covers the classes and keeps every group whole. Otherwise,
    videos whose labels it used are never held out, and those that it used without labels come last.

    Args:
        data: The data to fine-tune or evaluate on.
        source_record: The record of the run or export whose weights are used.
    """
    if not _can_change_holdout(data) or data.group_index is None:
        return data
    assert isinstance(data.eval, ExampleSource)
    source = merge_sources(data)
    digests, training_digests = source.digests, source_record.training_digests
    ranks = np.full(len(source), _UNSEEN_RANK, float)
    ranks[np.isin(digests, _get_holdout_digests(data, source_record))] = _HELD_OUT_RANK
    ranks[np.isin(digests, training_digests.unlabeled)] = _UNLABELED_RANK
    ranks[training_digests.compute_leak_mask(source)] = _LABELED_RANK
    is_trained = ranks > _UNSEEN_RANK
    is_requested = np.isin(digests, data.eval.digests)
    if not (is_trained & is_requested).any():
        return data

    groups = data.group_index.find_grouping(digests).groups
    label_sets = source.get_label_sets()
    fraction = data.group_index.holdout_fraction
    source_fraction = source_record.config.get("data.holdout_fraction") or DEFAULT_HOLDOUT_FRACTION
    is_held_out = ranks == _HELD_OUT_RANK
    is_reusable = (
        is_held_out.any()
        and (is_held_out | is_trained).all()
        and fraction == source_fraction
        and _get_labels(label_sets, is_held_out) >= _get_labels(label_sets, is_requested)
        and _get_labels(label_sets, is_trained) >= _get_labels(label_sets, is_held_out)
        and not np.isin(groups[is_held_out], groups[is_trained]).any()
    )
    if not is_reusable:
        is_held_out = _select_ranked_holdout(groups, label_sets, fraction, ranks)
    if not is_held_out.any():  # The leakage check explains why this data cannot be evaluated.
        return data
    log.info(
        "Holding out %d other videos instead, since the weights were trained on some of those.",
        is_held_out.sum(),
    )
    return split_source(data, source, is_held_out)


def _can_change_holdout(data: Dataset) -> bool:
    """Returns whether the holdout is automatic, and the caller has replaced neither source."""
    if isinstance(data.train, VideoSource) and isinstance(data.eval, VideoSource):
        can_merge = data.train.directory == data.eval.directory
    else:
        can_merge = isinstance(data.train, ExampleSource) and isinstance(data.eval, ExampleSource)
    return can_merge and data.eval_split == AUTOMATIC_HOLDOUT_NAME


def _select_ranked_holdout(
    groups: np.ndarray, label_sets: LabelSets, fraction: float, ranks: np.ndarray
) -> np.ndarray:
    """Holds out whole groups, and for a class that has no eligible one, its unused videos."""
    is_held_out = select_holdout(groups, label_sets, fraction, ranks)
    covered_labels = _get_labels(label_sets, is_held_out)
    is_uncovered = np.array([not covered_labels.issuperset(labels) for labels in label_sets])
    is_in_trained_group = np.isin(groups, groups[ranks == _LABELED_RANK])
    has_recorded_holdout = (ranks == _HELD_OUT_RANK).any()
    is_unused = ranks == (_HELD_OUT_RANK if has_recorded_holdout else _UNSEEN_RANK)
    return is_held_out | (is_uncovered & is_in_trained_group & is_unused)


def _get_labels(label_sets: LabelSets, mask: np.ndarray) -> set[Hashable]:
    return {label for labels in itertools.compress(label_sets, mask) for label in labels}


def _match_recorded_videos(
    source: VideoSource, record: DataRecord
) -> tuple[VideoSource, np.ndarray, np.ndarray]:
    """Returns the videos in the recorded order, and masks of the training and held-out ones.

    A video matches by its id, or by its digest if it was renamed.
    """
    current_ids = {video.id for video in source.videos}
    missing_ids = {
        digest: video_id
        for video_id, (_, _, digest) in record.videos.items()
        if video_id not in current_ids
    }
    recorded_ids = [
        video.id if video.id in record.videos else missing_ids.pop(video.digest, "")
        for video in source.videos
    ]
    rows = [record.videos.get(video_id, ["", [], ""]) for video_id in recorded_ids]
    roles = np.array([role for role, _, _ in rows], str)
    # Unrelated data may have the same ids.
    if not any(row[2] == video.digest for row, video in zip(rows, source.videos, strict=True)):
        roles[:] = ""
    # The order of the training videos determines the batches.
    positions = {video_id: position for position, video_id in enumerate(record.videos)}
    order = np.argsort(
        [positions.get(video_id, len(positions)) for video_id in recorded_ids], kind="stable"
    )
    return source.take(order), roles[order] == "train", roles[order] == "eval"


def _match_recorded_digests(
    data: Dataset, source: ExampleSource, record: RunRecord
) -> tuple[np.ndarray, np.ndarray]:
    """Returns masks of the run's training and held-out examples, each of shape [N]."""
    digests = source.digests
    is_training = np.isin(digests, record.training_digests.labeled)
    holdout_digests = _get_holdout_digests(data, record)
    # A version 1 run on feature shards lists only its training videos.
    is_listed = np.isin(digests, holdout_digests) if len(holdout_digests) else True
    return is_training, is_listed & ~is_training


def _get_holdout_digests(data: Dataset, record: RunRecord) -> np.ndarray:
    """Returns the uint64 digests of the run's held-out videos, as far as they are known."""
    if isinstance(data.train, VideoSource):
        rows = record.data.videos.values()
        return np.array(
            [int(digest[:16], 16) for role, _, digest in rows if role == "eval"], np.uint64
        )
    if len(record.data.holdout_digests) or data.group_index is None:
        return record.data.holdout_digests
    return data.group_index.version_1_holdout
