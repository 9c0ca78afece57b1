"""Opens a dataset in any supported format as a training source and an evaluation source."""

import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, Self, runtime_checkable

import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.discovery.discover import find_files, list_tree
from data_pipelines.discovery.listing import Listing
from data_pipelines.discovery.skipped_files import (
    MAX_LOGGED_VIDEO_COUNT,
    list_damaged_stored_videos,
    log_skipped_videos,
)
from data_pipelines.discovery.subset import select_listed_videos
from data_pipelines.metadata import DEFAULT_FPS, Entry, VideoCollection
from data_pipelines.preparation.manifest import (
    Origin,
    is_prepared,
    make_origin,
    open_prepared,
    read_manifest,
)
from data_pipelines.preparation.pipeline import prepare_on_cluster
from data_pipelines.preparation.scene_signatures import split_collection
from data_pipelines.records.detection import contains_features
from data_pipelines.records.external_datasets import check_no_video_feature, open_dmvr, open_tfds
from data_pipelines.records.tfds_catalog import resolve_data_path
from data_pipelines.splits.group_index import GroupIndex
from data_pipelines.splits.holdout import DatasetSplit, check_holdout_fraction, log_split
from data_pipelines.storage import cache, filesystem
from data_pipelines.storage.paths import is_tfds_name

if TYPE_CHECKING:
    from data_pipelines.loader import Source

_MAX_CACHE_PREFIX_LENGTH = 40


@runtime_checkable
class ExampleSource(Protocol):
    """A source whose examples can be identified, so that leakage into held-out data is detected."""

    def __len__(self) -> int: ...

    @property
    def digests(self) -> np.ndarray:
        """Each example's uint64 content digest, of shape [N]."""

    @property
    def has_labels(self) -> np.ndarray:
        """Whether each example has a label, of shape [N]."""

    def get_ids(self, indices: np.ndarray) -> list[str]:
        """Returns the ids of the selected examples.

        Args:
            indices: Example indices of shape [K].
        """

    def take(self, indices: np.ndarray) -> Self:
        """Returns a source of the selected examples.

        Args:
            indices: Example indices of shape [K].
        """


@runtime_checkable
class ShardedSource(Protocol):
    """A source that a run records per shard, since it has too many examples to list."""

    def compute_fingerprints(self) -> dict[str, str]:
        """Returns a hash of each shard's examples, by shard name."""


@dataclass(frozen=True)
class FeatureInfo:
    """Metadata of a dataset of features in the YouTube-8M format.

    Attributes:
        space: Identifies the feature space. Features are compatible if their spaces are equal.
        release: The year of the YouTube-8M release whose class indices the labels use, or 0.
        rgb: The dimension of the RGB features.
        audio: The dimension of the audio features.
        categories: The top-level category of each class, if known.
        pca: The arrays of the PCA that produced the features, if available.
    """

    space: str
    release: int
    rgb: int
    audio: int
    categories: tuple[str, ...] = ()
    pca: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)


@dataclass(frozen=True)
class DataInfo:
    """The dataset metadata that a method receives before training.

    Attributes:
        classes: The class names, in index order.
        train_size: The number of training examples.
        eval_size: The number of evaluation examples.
        labelled: Whether both the training and the evaluation split have labels.
        class_counts: The number of training videos with each label.
        multi_label: Whether any video has more than one label.
        features: The metadata of a feature dataset, or None for other data.
    """

    classes: tuple[str, ...]
    train_size: int
    eval_size: int
    labelled: bool
    class_counts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    multi_label: bool = False
    features: FeatureInfo | None = None


@dataclass(frozen=True)
class Dataset:
    """A training source and a held-out evaluation source. A source is any object with a length.

    Attributes:
        train: The training examples.
        eval: The held-out examples.
        classes: The class names, in index order.
        eval_split: The name of the held-out split, as reported in results.
        origin: The path and options that the dataset was opened with, if any.
        features: The metadata of a feature dataset, or None for other data.
        group_index: The groups of related videos, which `open_dataset` sets.
    """

    train: "Source"
    eval: "Source" = ()
    classes: tuple[str, ...] = ()
    eval_split: str = "given"
    origin: Origin | None = None
    features: FeatureInfo | None = None
    group_index: GroupIndex | None = None

    @property
    def info(self) -> DataInfo:
        """The metadata that a method receives."""
        train_size, eval_size = len(self.train), len(self.eval)
        if not isinstance(self.train, VideoSource) or not isinstance(self.eval, VideoSource):
            return DataInfo(
                classes=self.classes,
                train_size=train_size,
                eval_size=eval_size,
                labelled=bool(self.classes and train_size and eval_size),
                features=self.features,
            )
        class_counts = Counter(label for video in self.train.videos for label in video.labels)
        all_videos = self.train.videos + self.eval.videos
        return DataInfo(
            classes=self.classes,
            train_size=train_size,
            eval_size=eval_size,
            labelled=bool(class_counts) and any(video.labels for video in self.eval.videos),
            class_counts=class_counts,
            multi_label=any(len(video.labels) > 1 for video in all_videos),
        )

    def count_shared_scene_videos(self) -> int:
        """Returns the number of held-out videos with the recording or scene of a training video."""
        sources = [item for item in (self.train, self.eval) if isinstance(item, ExampleSource)]
        if not self.group_index or not len(self.group_index.digests) or len(sources) < 2:
            return 0
        digests = np.concatenate([source.digests for source in sources])
        return self.group_index.find_grouping(digests).count_shared_scene_videos(len(self.train))

    def hold_out_all(self) -> "Dataset":
        """Returns a dataset with all videos in `eval` and an empty `train`."""
        train_source: Any = self.train
        merged_source = train_source.merge(self.eval)
        log.info("Scoring all %d videos.", len(merged_source))
        return dataclasses.replace(
            self, train=merged_source.take(np.arange(0)), eval=merged_source, eval_split="all"
        )


def open_dataset(
    path: PathLike,
    short_side: int,
    split: int | None = None,
    fps: float = DEFAULT_FPS,
    subset: PathLike | None = None,
    workers: int = 0,
    video_feature: str | None = None,
    holdout_fraction: float | None = None,
    infer_annotations: bool = True,
) -> Dataset:
    """Opens a video dataset. Raw videos are first prepared into the cache.

    Args:
        path: A directory of videos or records, a prepared directory, a table, a video file, or
            "tfds:NAME[/CONFIG][:VERSION]".
        short_side: The required length of the frames' shorter side, in pixels.
        split: The number of the official split, for datasets that have several.
        fps: The frame rate of videos that declare none, such as image sequences.
        subset: The path of a file that lists the ids of the videos to keep.
        workers: The number of workers that prepare videos. 0 means one per core.
        video_feature: The feature to read, for a TFDS dataset with several video features.
        holdout_fraction: The fraction of each class to hold out, if the data has no validation or
            test split. If None, uses a prepared directory's value, or else 0.1.
        infer_annotations: Whether to use the annotation files in a directory, and to match a
            table's columns by their synonyms.

    Raises:
        InputError: If the data is missing or invalid, or has no readable video.
    """
    check_holdout_fraction(holdout_fraction)
    origin = make_origin(path, split=split, fps=fps, subset=subset, video_feature=video_feature)
    collection = open_collection(origin, short_side, workers, infer_annotations=infer_annotations)
    dataset_split, group_index = split_collection(collection, holdout_fraction)
    if dataset_split.leaked_videos:
        log.warning(
            "Not training on %s: identical to held-out videos, or overlapping them.",
            format_truncated_list([video.id for video in dataset_split.leaked_videos]),
        )
    _warn_about_missing_classes(collection.classes, dataset_split)
    log_split(
        len(dataset_split.train),
        len(collection.classes),
        len(dataset_split.holdout),
        dataset_split.holdout_name,
    )
    return Dataset(
        train=VideoSource(collection, dataset_split.train, short_side),
        eval=VideoSource(collection, dataset_split.holdout, short_side),
        classes=collection.classes,
        eval_split=dataset_split.holdout_name,
        origin=origin,
        group_index=group_index,
    )


def open_collection(
    origin: Origin,
    short_side: int,
    workers: int = 0,
    filter_entries: Callable[[Sequence[Entry]], Sequence[Entry]] | None = None,
    infer_annotations: bool = True,
) -> VideoCollection:
    """Opens all videos of a dataset without splitting them. Raw videos are first prepared.

    Args:
        origin: The dataset's path and options.
        short_side: The required length of the frames' shorter side, in pixels.
        workers: The number of workers that prepare videos. 0 means one per core.
        filter_entries: Selects the raw videos to prepare. Not applied to stored videos.
        infer_annotations: Whether to use the annotation files in a directory, and to match a
            table's columns by their synonyms.
    """
    if is_prepared(epath.Path(origin.path)):
        return _select_subset(_open_prepared_directory(origin, short_side, workers), origin.subset)
    tree = find_files(resolve_data_path(origin.path, origin.split), origin.fps)
    if not tree.tfds_info_paths:
        check_no_video_feature(origin.path, origin.video_feature)
    if tree.is_record_dataset and not tree.tfds_info_paths and contains_features(tree.record_files):
        raise InputError(
            f"{origin.path} contains YouTube-8M features, but video is required. Use features with "
            "the yt8m recipes, such as yt8m_moe, and their runs."
        )
    if tree.is_record_dataset:
        collection = (
            open_tfds(tree.tfds_info_paths, origin.split, origin.fps, origin.video_feature)
            if tree.tfds_info_paths
            else open_dmvr(tree.root, tree.record_files, origin.fps)
        )
        for video_id, reason in collection.skipped_videos:
            log.warning("Skipping %s: %s.", video_id, reason)
        return _select_subset(collection, origin.subset)
    listing = list_tree(tree, origin.split, origin.fps, infer_annotations)
    listing = listing.select_subset(origin.subset)
    log.info("Found %d videos, as %s.", len(listing.entries), listing.format_description)
    cache_name = _get_cache_name(origin, short_side)
    if filter_entries:
        entries = tuple(filter_entries(listing.entries))
        if len(entries) < len(listing.entries):
            listing = dataclasses.replace(listing, entries=entries)
            cache_name = f"{cache_name}-part"
    return _prepare_in_cache(listing, origin, cache_name, short_side=short_side, workers=workers)


def _warn_about_missing_classes(classes: Sequence[str], dataset_split: DatasetSplit) -> None:
    train_classes = {label for video in dataset_split.train for label in video.labels}
    if train_classes and (absent_names := [name for name in classes if name not in train_classes]):
        affected_count = sum(
            1 for video in dataset_split.holdout if not train_classes.issuperset(video.labels)
        )
        detail = f" {affected_count:,} held-out videos have such a label, and are still scored."
        log.warning(
            "No training video has the label %s.%s",
            format_truncated_list(absent_names),
            detail if affected_count else "",
        )
    holdout_classes = {label for video in dataset_split.holdout for label in video.labels}
    if holdout_classes and (unscored_names := sorted(train_classes - holdout_classes)):
        log.warning(
            "No held-out video has the label %s, so the metrics exclude it.",
            format_truncated_list(unscored_names),
        )


def _select_subset(collection: VideoCollection, id_list_path: str | None) -> VideoCollection:
    if id_list_path is None:
        return collection
    videos, classes = select_listed_videos(collection.videos, collection.classes, id_list_path)
    return dataclasses.replace(collection, videos=videos, classes=classes)


def _open_prepared_directory(requested: Origin, short_side: int, workers: int) -> VideoCollection:
    """Opens a prepared directory. If its frames are too small, prepares its source in the cache."""
    directory = epath.Path(requested.path)
    manifest = read_manifest(directory)
    collection = open_prepared(directory)
    origin = manifest.origin
    if requested.split not in (None, origin.split or 1):
        raise InputError(
            f"{directory} was prepared with split {origin.split or 1}. Prepare it again with "
            f"{format_parameter('split', requested.split)}."
        )
    if requested.video_feature not in (None, origin.video_feature):
        raise InputError(
            f"{directory} was not prepared with video_feature '{requested.video_feature}'. Leave "
            "it unset, or prepare that feature into another directory."
        )
    if all(min(video.stored_size) >= min(short_side, *video.size) for video in collection.videos):
        log_skipped_videos(list_damaged_stored_videos(collection.videos), MAX_LOGGED_VIDEO_COUNT)
        return collection

    mismatch = (
        f"{directory} has frames of {manifest.short_side} px, but {short_side} px are needed."
    )
    remedy = (
        "Prepare the videos again, or set "
        f"{format_config_key('input.short_side', manifest.short_side)}."
    )
    if not is_tfds_name(origin.path) and not filesystem.exists(origin.path):
        raise InputError(f"{mismatch} Its source, {origin.path}, no longer exists. {remedy}")
    log.info("%s Preparing its videos again from %s.", mismatch, origin.path)
    resized = open_collection(origin, short_side, workers)
    resized_by_id = {video.id: video for video in resized.videos}
    if missing_ids := [video.id for video in collection.videos if video.id not in resized_by_id]:
        raise InputError(
            f"{mismatch} {origin.path} no longer has {format_truncated_list(missing_ids)}. {remedy}"
        )
    videos = tuple(
        dataclasses.replace(
            resized_by_id[video.id], labels=video.labels, split=video.split, group=video.group
        )
        for video in collection.videos
    )
    return dataclasses.replace(
        collection, directory=resized.directory, frames_key=resized.frames_key, videos=videos
    )


def _prepare_in_cache(
    listing: Listing, origin: Origin, cache_name: str, short_side: int, workers: int
) -> VideoCollection:
    """Caches the frames without labels or splits, so that relabeling rewrites no shard."""
    unlabeled_entries = tuple(
        dataclasses.replace(entry, labels=(), split=None, group=None) for entry in listing.entries
    )
    unlabeled_listing = dataclasses.replace(listing, entries=unlabeled_entries, classes=())
    collection = prepare_on_cluster(
        unlabeled_listing, origin, cache_name, short_side=short_side, workers=workers
    )
    entries_by_id = {entry.id: entry for entry in listing.entries}
    videos = []
    for video in collection.videos:
        entry = entries_by_id[video.id]
        videos.append(
            dataclasses.replace(video, labels=entry.labels, split=entry.split, group=entry.group)
        )
    return dataclasses.replace(collection, videos=tuple(videos), classes=listing.classes)


def _get_cache_name(origin: Origin, short_side: int) -> str:
    prefix = os.path.basename(origin.path)[:_MAX_CACHE_PREFIX_LENGTH]
    fingerprint = cache.compute_fingerprint([origin.path, origin.subset])
    return f"clips/{prefix}-{fingerprint}/{short_side}px"
