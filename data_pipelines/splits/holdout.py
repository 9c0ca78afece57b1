"""Splits videos into a training set and a holdout set, or into folds."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.metadata import TEST, TRAIN, VALIDATION, Entry, Video
from data_pipelines.splits.grouping import Grouping, group_videos
from data_pipelines.splits.overlap import compute_overlap_mask
from data_pipelines.splits.stratification import select_holdout

DEFAULT_HOLDOUT_FRACTION = 0.1
AUTOMATIC_HOLDOUT_NAME = "tenth"
"""The name of the automatic holdout, whatever its size. Runs and results store this string."""


class DatasetSplit(NamedTuple):
    """The training and holdout videos of a dataset.

    Attributes:
        train: The T training videos.
        holdout: The H evaluation videos.
        holdout_name: "val" or "test" if the data defines the split, else `AUTOMATIC_HOLDOUT_NAME`.
        leaked_videos: The videos removed from `train` because they overlap a holdout video.
        grouping: The groups of `train + holdout`, of shape [T + H].
    """

    train: tuple[Video, ...]
    holdout: tuple[Video, ...]
    holdout_name: str
    leaked_videos: tuple[Video, ...]
    grouping: Grouping

    def count_shared_scene_videos(self) -> int:
        """Returns the number of held-out videos with the recording or scene of a training video."""
        return self.grouping.count_shared_scene_videos(len(self.train))


def check_holdout_fraction(fraction: float | None) -> None:
    """Raises InputError unless `fraction` is None or strictly between 0 and 1.

    Args:
        fraction: The requested size of the automatic holdout.
    """
    if fraction is not None and not 0 < fraction < 1:
        raise InputError(
            f"{format_parameter('holdout_fraction')} must be above 0 and below 1, such as 0.2, "
            f"not {fraction}."
        )


def find_holdout_name(videos: Sequence[Entry | Video]) -> str:
    """Returns the labeled validation split, else the test split, else `AUTOMATIC_HOLDOUT_NAME`.

    An unlabeled split is used only if the training videos are unlabeled too.

    Args:
        videos: The videos of all splits. Videos without a split count as training videos.
    """
    labeled_splits = {video.split or TRAIN for video in videos if video.labels}
    other_splits = set() if TRAIN in labeled_splits else {video.split for video in videos}
    names = (
        name
        for splits in (labeled_splits, other_splits)
        for name in (VALIDATION, TEST)
        if name in splits
    )
    return next(names, AUTOMATIC_HOLDOUT_NAME)


def split_videos(
    videos: Sequence[Video], holdout_fraction: float = DEFAULT_HOLDOUT_FRACTION
) -> DatasetSplit:
    """Holds out the split that `find_holdout_name` names, or else whole groups of each class.

    Args:
        videos: The videos of all splits. Videos without a split count as training videos.
        holdout_fraction: The size of the automatic holdout.
    """
    holdout_name = find_holdout_name(videos)
    train = [video for video in videos if video.split in (TRAIN, None)]
    if holdout_name == AUTOMATIC_HOLDOUT_NAME:
        grouping = group_videos(train)
        label_sets = [video.labels for video in train]
        is_held_out = select_holdout(grouping.groups, label_sets, holdout_fraction)
        return DatasetSplit(
            train=tuple(itertools.compress(train, ~is_held_out)),
            holdout=tuple(itertools.compress(train, is_held_out)),
            holdout_name=holdout_name,
            leaked_videos=(),
            grouping=grouping.take(np.argsort(is_held_out, kind="stable")),
        )
    holdout = tuple(video for video in videos if video.split == holdout_name)
    is_leaked = compute_overlap_mask(train, (video.source_interval for video in holdout))
    kept_videos = tuple(itertools.compress(train, np.logical_not(is_leaked)))
    return DatasetSplit(
        train=kept_videos,
        holdout=holdout,
        holdout_name=holdout_name,
        leaked_videos=tuple(itertools.compress(train, is_leaked)),
        grouping=group_videos(kept_videos + holdout),
    )


def assign_splits(videos: Sequence[Video], split: DatasetSplit) -> list[Video]:
    """Returns the videos with `split` set. The automatic holdout, if any, becomes validation.

    Args:
        videos: The videos of all splits. Videos without a split default to training.
        split: The result of `split_videos(videos)`.
    """
    is_automatic = split.holdout_name == AUTOMATIC_HOLDOUT_NAME
    holdout_ids = {video.id for video in split.holdout if is_automatic}
    return [
        dataclasses.replace(
            video, split=VALIDATION if video.id in holdout_ids else video.split or TRAIN
        )
        for video in videos
    ]


def log_split(
    train_count: int, class_count: int, holdout_count: int, holdout_name: str, unit: str = "videos"
) -> None:
    """Logs the split sizes and the origin of the holdout set.

    Args:
        train_count: The number of training examples.
        class_count: The number of classes.
        holdout_count: The number of holdout examples.
        holdout_name: A value of `DatasetSplit.holdout_name`.
        unit: The plural noun for the examples.
    """
    holdout_description = {
        AUTOMATIC_HOLDOUT_NAME: "an automatic holdout, as the data has no usable validation or "
        "test split",
        VALIDATION: "the validation split",
        TEST: "the test split",
    }[holdout_name]
    log.info(
        "%d %s to train on, %d classes. Holding out %d: %s.",
        train_count,
        unit,
        class_count,
        holdout_count,
        holdout_description,
    )


def warn_about_shared_scenes(shared_count: int, holdout_count: int, holdout_name: str) -> None:
    """Says what the scores mean if any held-out video shares a scene with a training video.

    Args:
        shared_count: The result of `Grouping.count_shared_scene_videos`.
        holdout_count: The number of holdout examples.
        holdout_name: A value of `DatasetSplit.holdout_name`.
    """
    if shared_count:
        log.warning(
            "%d of the %d held-out videos have the same recording or scene as a training video. "
            "Their scores measure accuracy on that scene, and overstate it for a new camera or "
            "location. %s",
            shared_count,
            holdout_count,
            "The data's own split is used as it is."
            if holdout_name in (VALIDATION, TEST)
            else "To measure that, train a new run with several recordings of each class.",
        )
