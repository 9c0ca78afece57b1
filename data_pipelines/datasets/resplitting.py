"""Moves examples between a dataset's training and held-out sources."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_config_key
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.preparation.scene_signatures import add_missing_signatures
from data_pipelines.splits.grouping import group_videos
from data_pipelines.splits.holdout import AUTOMATIC_HOLDOUT_NAME
from data_pipelines.splits.stratification import assign_group_folds

FOLD_SPLIT_NAME = "fold"
"""The `eval_split` of a cross-validation fold."""


def assign_folds(source: VideoSource, fold_count: int) -> np.ndarray:
    """Assigns videos to stratified folds that keep the clips of each recording together.

    For one validation fold, use `source.take(np.flatnonzero(folds == 0))`.

    Args:
        source: N videos, such as a dataset's `train`.
        fold_count: The number of folds.

    Returns:
        Each video's fold index, of shape [N]. It does not depend on the order of the videos.

    Raises:
        InputError: If the videos form fewer groups than `fold_count`.
    """
    grouping = group_videos(add_missing_signatures(source.to_collection()).videos)
    return assign_group_folds(grouping.groups, source.get_label_sets(), fold_count)


def merge_sources(data: Dataset) -> Any:
    """Returns one source of the training and the held-out examples.

    Args:
        data: A dataset of videos or of features.
    """
    train_source: Any = data.train
    return train_source.merge(data.eval)


def make_folds(data: Dataset, fold_count: int) -> Iterator[Dataset]:
    """Returns a dataset for each fold, which holds out that fold and trains on the others.

    The folds cover an automatic holdout too, but never the data's own validation or test split.

    Args:
        data: The dataset.
        fold_count: The number of folds.

    Raises:
        InputError: If the examples cannot be grouped, or form fewer groups than `fold_count`.
    """
    is_automatic = data.eval_split == AUTOMATIC_HOLDOUT_NAME
    source: Any = merge_sources(data) if is_automatic else data.train
    if isinstance(source, VideoSource) and not (is_automatic and data.group_index):
        folds = assign_folds(source, fold_count)
    elif data.group_index:
        groups = data.group_index.find_grouping(source.digests).groups
        folds = assign_group_folds(groups, source.get_label_sets(), fold_count)
    else:
        raise InputError(
            f"{format_config_key('eval.fold_count')} needs videos or feature shards, but the "
            f"training source is a {type(source).__name__}."
        )
    return (
        dataclasses.replace(
            split_source(data, source, folds == fold_index), eval_split=FOLD_SPLIT_NAME
        )
        for fold_index in range(fold_count)
    )


def split_source(data: Dataset, source: Any, is_held_out: np.ndarray) -> Dataset:
    """Returns `data` with the examples of `source`, divided by a mask.

    Args:
        data: The dataset.
        source: N of its examples.
        is_held_out: A mask of shape [N].
    """
    return dataclasses.replace(
        data,
        train=source.take(np.flatnonzero(~is_held_out)),
        eval=source.take(np.flatnonzero(is_held_out)),
    )
