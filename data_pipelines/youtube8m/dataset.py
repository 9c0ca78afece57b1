"""Splits feature shards into a training set and a holdout set."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.discovery.subset import find_listed_indices
from data_pipelines.metadata import TEST, TRAIN, VALIDATION
from data_pipelines.preparation.manifest import Origin
from data_pipelines.records.detection import contains_features
from data_pipelines.records.external_datasets import check_no_video_feature
from data_pipelines.splits.group_index import GroupIndex
from data_pipelines.splits.holdout import (
    AUTOMATIC_HOLDOUT_NAME,
    DEFAULT_HOLDOUT_FRACTION,
    log_split,
)
from data_pipelines.storage.paths import is_local, to_absolute_path
from data_pipelines.storage.traversal import expand_glob
from data_pipelines.youtube8m.holdout import group_by_name, read_group_index, select_feature_holdout
from data_pipelines.youtube8m.shard_collection import (
    RecordRequirements,
    load_feature_metadata,
    open_records,
)
from data_pipelines.youtube8m.shard_discovery import (
    collect_shards,
    find_enclosing_directory,
    find_shards,
    infer_shard_split,
)
from data_pipelines.youtube8m.shard_writer import find_manifest
from data_pipelines.youtube8m.source import FeatureSource


@dataclass(frozen=True)
class ShardOptions:
    """The fields of `config.shards`.

    Attributes:
        train: Comma-separated globs of the training shards, absolute or relative to the data.
        eval: Comma-separated globs of the evaluation shards, in the same format.
        vocabulary: The path of a vocabulary file that names the classes.
        pca: The path of the PCA that produced the features.
    """

    train: str | None = None
    eval: str | None = None
    vocabulary: str | None = None
    pca: str | None = None


def open_feature_dataset(
    origin: Origin,
    requirements: RecordRequirements,
    options: ShardOptions,
    segments: bool = False,
    holdout_fraction: float | None = None,
) -> Dataset:
    """Opens feature shards as a dataset, excluding unlabeled videos.

    The holdout is the labeled validation shards, else the labeled test shards, else an
    automatic holdout.

    Args:
        origin: The path of the shards and an optional subset of video ids.
        requirements: The record level and modalities that the model reads.
        options: Overrides for the splits, the vocabulary and the PCA.
        segments: If True, the examples are rated segments instead of videos.
        holdout_fraction: The size of the automatic holdout. If None, uses an extracted directory's
            holdout, or else 0.1.

    Raises:
        InputError: If no example is labeled, or a glob in `options` selects none.
    """
    if origin.split not in (None, 1):
        raise InputError(
            f"{format_parameter('split')} does not apply to feature shards. Select shards with "
            f"{format_config_key('shards.train', flag='train_shards')} and "
            f"{format_config_key('shards.eval', flag='eval_shards')}."
        )
    check_no_video_feature(origin.path, origin.video_feature)
    root = find_enclosing_directory(origin.path)
    split_by_shard = _assign_shard_splits(origin.path, root, options)
    source = open_records(
        list(split_by_shard),
        requirements._replace(requires_frames=requirements.requires_frames or segments),
    )
    classes, feature_info = load_feature_metadata(source, root, options.vocabulary, options.pca)
    if origin.subset:
        source = source.take(find_listed_indices(source.get_ids(), origin.subset))
    if segments:
        source = source.to_rated_segments()
    source = source.take(np.flatnonzero(source.has_labels))
    if not len(source):
        annotation = "segment ratings (the 2019 validation shards do)" if segments else "labels"
        raise InputError(
            f"No video in {origin.path} has {annotation}. `vidjax predict` accepts unlabeled data."
        )

    holdout_name, train_mask, holdout_mask = _split_examples(source, split_by_shard, options)
    extraction = find_manifest(source.records.paths[0])
    group_index = read_group_index(extraction[0]) if extraction else None
    stored_fraction = group_index.holdout_fraction if group_index else DEFAULT_HOLDOUT_FRACTION
    fraction = holdout_fraction or stored_fraction
    if group_index:
        group_index = dataclasses.replace(group_index, holdout_fraction=fraction)
    if holdout_name == AUTOMATIC_HOLDOUT_NAME:
        indices = np.flatnonzero(train_mask | holdout_mask)
        group_index = group_index or group_by_name(source.take(indices), classes, fraction)
        if not holdout_mask.any() or fraction != stored_fraction:
            holdout_mask[indices] = select_feature_holdout(source.take(indices), group_index)
            train_mask[indices] = ~holdout_mask[indices]
    leak_mask = train_mask & np.isin(source.digests, source.digests[holdout_mask])
    if leak_mask.any():
        leaked_ids = format_truncated_list(source.get_ids(np.flatnonzero(leak_mask)))
        log.warning("Excluding %s from training: identical to held-out videos.", leaked_ids)
    train = source.take(np.flatnonzero(train_mask & ~leak_mask))
    holdout = source.take(np.flatnonzero(holdout_mask)).deduplicate()
    log.info("Found %d shards of %s.", len(source.records.paths), source.records.schema)
    unit = "segments" if segments else "videos"
    log_split(len(train), len(classes), len(holdout), holdout_name, unit)
    return Dataset(
        train,
        holdout,
        classes,
        holdout_name,
        origin,
        feature_info,
        group_index or GroupIndex(fraction),
    )


def find_feature_shards(path: str) -> list[str]:
    """Returns the paths of the feature shards at `path`.

    Args:
        path: A shard, a directory or a glob.

    Raises:
        InputError: If `path` contains no YouTube-8M records.
    """
    shards = find_shards(path)
    if not contains_features(shards):
        raise InputError(
            f"{path} contains no YouTube-8M records. To use raw videos, run "
            f"`vidjax extract {path} OUT` first, and pass OUT."
        )
    return shards


def _split_examples(
    source: FeatureSource, split_by_shard: dict[str, str], options: ShardOptions
) -> tuple[str, np.ndarray, np.ndarray]:
    """Returns the holdout's name, and the training and holdout masks, each of shape [N].

    The holdout mask is empty if the automatic holdout has yet to be selected.
    """
    shard_splits = np.array([split_by_shard[path] for path in source.records.paths])
    shard_indices = source.records.shard_indices[source.record_indices]
    masks = {split: (shard_splits == split)[shard_indices] for split in set(shard_splits)}
    masks = {split: mask for split, mask in masks.items() if mask.any()}
    for pattern, split in (options.train, TRAIN), (options.eval, VALIDATION):
        if pattern and split not in masks:
            raise InputError(
                f"The glob '{pattern}' selects no labeled video among the {source.records.schema}."
            )

    holdout_name = next(
        (split for split in (VALIDATION, TEST) if split in masks), AUTOMATIC_HOLDOUT_NAME
    )
    if holdout_name == AUTOMATIC_HOLDOUT_NAME or not (TRAIN in masks or options.eval):
        # Without training shards, as in the 2019 release, the other split is used for training.
        candidate_mask = masks[TRAIN if TRAIN in masks else holdout_name]
        return AUTOMATIC_HOLDOUT_NAME, candidate_mask, np.zeros_like(candidate_mask)

    holdout_mask = masks[holdout_name]
    train_mask = masks.get(TRAIN, np.zeros_like(holdout_mask))
    if not options.eval and (extraction := find_manifest(source.records.paths[0])):
        _, manifest = extraction
        if manifest.holdout_name == AUTOMATIC_HOLDOUT_NAME:
            holdout_name = AUTOMATIC_HOLDOUT_NAME
    return holdout_name, train_mask, holdout_mask


def _assign_shard_splits(path: str, root: str, options: ShardOptions) -> dict[str, str]:
    """Maps each shard to its split. A glob in `options` replaces the shards named for its split."""
    splits = {shard: infer_shard_split(shard, root) or TRAIN for shard in find_feature_shards(path)}
    if options.eval and TRAIN not in splits.values():
        # As in the 2019 release, the remaining shards are the only training data.
        splits = dict.fromkeys(splits, TRAIN)
    for patterns, replaced_splits in (options.train, [TRAIN]), (options.eval, [VALIDATION, TEST]):
        if patterns:
            splits = {
                shard: split for shard, split in splits.items() if split not in replaced_splits
            }
    for patterns, split in (options.train, TRAIN), (options.eval, VALIDATION):
        for pattern in filter(None, map(str.strip, (patterns or "").split(","))):
            splits |= dict.fromkeys(_match_shards(pattern, root), split)
    return dict(sorted(splits.items()))


def _match_shards(pattern: str, root: str) -> list[str]:
    """Matches `pattern` at any depth below `root`, else relative to the working directory."""
    is_absolute = pattern.startswith("/") or not is_local(pattern)
    matches = [] if is_absolute else expand_glob(f"**/{pattern}", root)
    shards = collect_shards(matches or expand_glob(str(to_absolute_path(pattern))))
    if not shards:
        raise InputError(f"No shard in {root} matches '{pattern}'.")
    return shards
