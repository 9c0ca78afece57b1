"""Opens TFDS and DMVR datasets in place. TFDS's own reader would require TensorFlow."""

import dataclasses
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from natsort import natsorted

from data_pipelines.common.errors import InputError, check_choice, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from data_pipelines.metadata import SPLIT_NAMES, UNUSED, VideoCollection
from data_pipelines.records.frame_index import FrameIndex, RecordLayout, index_files
from data_pipelines.records.readers import TFDS_INFO_NAME
from data_pipelines.records.tfds_catalog import select_split_configs
from data_pipelines.storage import filesystem, serialization
from data_pipelines.storage.limits import check_file_size, read_list_file

_TFDS_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_DEFAULT_VIDEO_KEYS = ("video", "video/frames", "image_main")
"""The video keys of most datasets, of DAVIS and of BAIR. They select among several features."""


def open_dmvr(root: str, record_files: Sequence[str], fps: float) -> VideoCollection:
    """Opens a DMVR dataset. A shard's split is the last split name in its relative path.

    Args:
        root: The dataset's directory, or its only record file.
        record_files: The paths of the shards.
        fps: The frame rate of videos whose records specify none.
    """
    directory = root if filesystem.is_dir(root) else os.path.dirname(root)
    splits_by_path: dict[str, str | None] = {}
    for path in record_files:
        words = re.split(r"[^a-z]+", os.path.relpath(path, directory).lower())
        splits = [UNUSED if word == UNUSED else SPLIT_NAMES.get(word) for word in words]
        splits_by_path[path] = next(filter(None, reversed(splits)), None)
    index = index_files(directory, splits_by_path, RecordLayout(fps))
    return VideoCollection(
        directory=directory,
        videos=tuple(index.videos),
        classes=_list_classes(index),
        skipped_videos=tuple(index.skipped_videos),
    )


def open_tfds(
    info_paths: Sequence[str], split: int | None, fps: float, video_feature: str | None = None
) -> VideoCollection:
    """Opens the latest version of a prepared TFDS dataset.

    Args:
        info_paths: The `dataset_info.json` path of each candidate config and version.
        split: The official split number, which selects a config such as ucf101_2.
        fps: The frame rate of the videos.
        video_feature: The key of the video feature, or None for the default.

    Raises:
        InputError: If the dataset or feature is ambiguous, or the dataset is incomplete.
    """
    directory = _choose_tfds_directory(info_paths, split)
    try:
        splits_by_path = dict(_iter_tfds_shards(directory))
        feature_types = dict(_iter_tfds_features(_read_json(directory, "features.json")))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{directory} is not a valid TFDS dataset ({error!r}).") from None
    missing_names = [
        os.path.basename(path) for path in splits_by_path if not filesystem.is_file(path)
    ]
    if missing_names:
        raise InputError(
            f"{directory} is missing {format_truncated_list(missing_names)}. "
            "Download or build it again."
        )

    frames_key = _choose_video_feature(feature_types, video_feature, directory)
    label_key = _choose_label_feature(feature_types, directory)
    index = index_files(directory, splits_by_path, RecordLayout(fps, frames_key, label_key))

    names_by_label = _read_class_names(directory, label_key)

    def get_class_names(labels: Sequence[str]) -> tuple[str, ...]:
        return tuple(names_by_label.get(label, label) for label in labels)

    videos = tuple(
        dataclasses.replace(video, labels=get_class_names(video.labels)) for video in index.videos
    )
    classes = dict.fromkeys([*names_by_label.values(), *get_class_names(_list_classes(index))])
    return VideoCollection(
        directory=directory,
        videos=videos,
        classes=tuple(classes),
        skipped_videos=tuple(index.skipped_videos),
        frames_key=frames_key,
    )


def check_no_video_feature(path: str, video_feature: str | None) -> None:
    """Raises InputError if `video_feature` is set for data that is not a TFDS dataset.

    Args:
        path: The data path, for the error message.
        video_feature: The requested feature key, which must be None.
    """
    if video_feature is not None:
        raise InputError(
            f"video_feature is '{video_feature}', but it applies to TFDS datasets only, and "
            f"{path} is not one. Leave it unset."
        )


def _read_json(directory: str, name: str) -> Any:
    return serialization.read_json(check_file_size(os.path.join(directory, name)))


def _read_class_names(directory: str, label_key: str) -> dict[str, str]:
    """Returns the class names by label index in decimal, or {} if the dataset lists none."""
    path = os.path.join(directory, f"{label_key.replace('/', '-')}.labels.txt")
    lines = read_list_file(path).splitlines() if filesystem.is_file(path) else []
    return {str(index): name for index, name in enumerate(filter(None, map(str.strip, lines)))}


def _list_classes(index: FrameIndex) -> tuple[str, ...]:
    return tuple(sorted(index.label_indices, key=lambda name: (index.label_indices[name], name)))


def _choose_tfds_directory(info_paths: Sequence[str], split: int | None) -> str:
    """Returns the latest version of the config that `split` selects, such as ucf101_2."""
    version_directories = natsorted(os.path.dirname(path) for path in info_paths)
    latest_by_config = {os.path.dirname(directory): directory for directory in version_directories}
    configs = list(latest_by_config)
    if len(configs) > 1 or split not in (None, 1):
        configs = select_split_configs(configs, split or 1)
    if len(configs) != 1:
        raise InputError(
            f"Specify one TFDS dataset directory, without {format_parameter('split')}: "
            f"{format_truncated_list(list(latest_by_config.values()), 6)}."
        )
    return latest_by_config[configs[0]]


def _iter_tfds_shards(directory: str) -> Iterator[tuple[str, str | None]]:
    """Yields each shard's path and split."""
    info = _read_json(directory, TFDS_INFO_NAME)
    file_format = info.get("fileFormat", "tfrecord")
    if file_format not in ("tfrecord", "array_record"):
        raise InputError(
            f"{directory} has the unsupported file format {file_format}. "
            "Build it as tfrecord or array_record."
        )
    # A nonstandard split, such as "all" or "extra", is used for training if there is no "train".
    has_train = any(split["name"] == "train" for split in info["splits"])
    for split in info["splits"]:
        shard_count = len(split.get("shardLengths", ()))
        for shard_index in range(shard_count):
            fields = {
                "DATASET": info["name"],
                "SPLIT": split["name"],
                "FILEFORMAT": file_format,
                "SHARD_INDEX": f"{shard_index:05d}",
                "NUM_SHARDS": f"{shard_count:05d}",
                "SHARD_X_OF_Y": f"{shard_index:05d}-of-{shard_count:05d}",
            }
            name = split.get("filepathTemplate", _TFDS_TEMPLATE)
            for field, value in fields.items():
                name = name.replace(f"{{{field}}}", value)
            if name.startswith("/") or ".." in name.split("/"):
                raise InputError(
                    f"{directory} lists a shard outside its directory, {name}. Build it again."
                )
            split_name = SPLIT_NAMES.get(split["name"].lower(), UNUSED if has_train else None)
            yield os.path.join(directory, name), split_name


def _iter_tfds_features(
    feature: dict[str, Any], key: str = "", sequence_depth: int = 0
) -> Iterator[tuple[str, str]]:
    """Yields each leaf's key and type from features.json. A sequence of images is a video."""
    feature_type = feature.get("pythonClassName", feature.get("type", "")).rsplit(".", 1)[-1]
    content = feature.get("content")  # Present in the older of TFDS's two formats.
    if feature_type == "FeaturesDict":
        for name, child in (content or feature["featuresDict"]["features"]).items():
            yield from _iter_tfds_features(child, f"{key}/{name}".lstrip("/"), sequence_depth)
    elif feature_type in ("Sequence", "Dataset"):
        child = (content or feature["sequence"])["feature"]
        yield from _iter_tfds_features(child, key, sequence_depth + 1)
    elif feature_type == "Image" and sequence_depth == 1:
        yield key, "Video"
    else:  # A sequence of videos is stored as a ragged tensor, under other keys.
        yield key, "Sequence" if feature_type == "Video" and sequence_depth else feature_type


def _choose_video_feature(
    feature_types: dict[str, str], requested_key: str | None, directory: str
) -> str:
    keys = sorted(key for key, feature_type in feature_types.items() if feature_type == "Video")
    if not keys:
        raise InputError(
            f"{directory} has no video feature, only "
            f"{format_truncated_list(list(feature_types), 6)}."
        )
    if requested_key is not None:
        check_choice("video feature", requested_key, keys)
        return requested_key
    if key := _find_default_key(keys, _DEFAULT_VIDEO_KEYS):
        return key
    raise InputError(
        f"{directory} has several video features: {format_truncated_list(keys, 12)}. "
        f"Choose one with {format_parameter('video_feature')}, "
        f"or {format_config_key('data.video_feature')}."
    )


def _choose_label_feature(feature_types: dict[str, str], directory: str) -> str:
    keys = sorted(
        key for key, feature_type in feature_types.items() if feature_type == "ClassLabel"
    )
    if not (key := _find_default_key(keys, ["label"])) and keys:
        log.warning(
            "Ignoring the labels in %s, since none of %s is named 'label'.", directory, keys
        )
    return key or "label"


def _find_default_key(keys: Sequence[str], default_keys: Sequence[str]) -> str | None:
    if len(keys) == 1:
        return keys[0]
    return next((key for key in default_keys if key in keys), None)
