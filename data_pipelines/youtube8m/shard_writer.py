"""The output directory of `extract`: records at both levels, the PCA and a manifest."""

import dataclasses
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Sequence

import msgspec
import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError, make_not_found_error
from data_pipelines.common.logging import make_progress_bar
from data_pipelines.common.types import Arrays, PathLike
from data_pipelines.metadata import VALIDATION, SkippedVideo, Video
from data_pipelines.records import tfrecord
from data_pipelines.splits.group_index import GroupIndex
from data_pipelines.splits.holdout import DatasetSplit, assign_splits
from data_pipelines.storage import atomic, outputs, serialization
from data_pipelines.storage.paths import to_absolute_path
from data_pipelines.youtube8m.schema import encode_record

FORMAT_VERSION = 2
MANIFEST_FILENAME = "extracted.json"
PCA_FILENAME = "pca.npz"
GROUPS_FILENAME = "groups.npz"
VALIDATION_SHARD_PREFIX = "validate"
_VIDEOS_PER_SHARD = 1000
_LEVELS = ("video", "frame")
_OFFICIAL_COMPONENT_COUNT = 1024
_PCA_ASSET_PREFIX = "pca/"
_OUTPUT_DESCRIPTION = "an output of `extract`"


class ExtractedManifest(msgspec.Struct, frozen=True):
    """The content of extracted.json.

    Attributes:
        source: The path of the videos that were extracted.
        feature_space: The identifier of the feature space.
        classes: The class names, in index order.
        holdout_name: The name of the held-out split.
        is_complete: False while the directory is being written.
        shards: The filenames of the shards, which are the same at both levels.
    """

    source: str = msgspec.field(name="source")
    feature_space: str = msgspec.field(name="space")
    classes: tuple[str, ...] = msgspec.field(name="classes")
    holdout_name: str = msgspec.field(name="held_out")
    is_complete: bool = msgspec.field(name="done")
    shards: tuple[str, ...] = msgspec.field(name="shards")


def check_destination(output_directory: epath.Path, source: str) -> None:
    """Checks that `output_directory` is unused or contains an extraction of `source`.

    Args:
        output_directory: The directory to write.
        source: The path of the videos to extract.

    Raises:
        InputError: If the directory contains other files, or an extraction of other videos.
    """
    outputs.check_output_directory(
        output_directory,
        description=_OUTPUT_DESCRIPTION,
        is_replaceable=lambda directory: (directory / MANIFEST_FILENAME).exists(),
    )
    if (output_directory / MANIFEST_FILENAME).exists():
        previous_source = _read_manifest(output_directory).source
        if previous_source != source:
            raise InputError(
                f"{output_directory} contains features extracted from {previous_source}. "
                "Choose another output directory."
            )


def write_extracted_dataset(
    output_directory: epath.Path,
    source: str,
    videos: Sequence[Video],
    split: DatasetSplit,
    group_index: GroupIndex,
    classes: Sequence[str],
    skipped_videos: Sequence[SkippedVideo],
    pca: Arrays,
    get_codes: Callable[[Video], np.ndarray],
) -> None:
    """Writes an extracted dataset, replacing the output of a previous call.

    The manifest is marked incomplete until the end, so a partial directory cannot be opened.

    Args:
        output_directory: The directory to write. The caller must hold its lock.
        source: The path of the videos that were extracted.
        videos: The videos to write, with their labels and splits.
        split: The training and held-out videos among them.
        group_index: Their groups.
        classes: The class names, in index order.
        skipped_videos: The rows of skipped.csv.
        pca: The PCA that produced the codes, in the format of `read_pca`.
        get_codes: Returns a video's uint8 codes, of shape [T, D].
    """
    # Another process may have written the directory while this one waited for the lock.
    check_destination(output_directory, source)
    manifest_path = output_directory / MANIFEST_FILENAME
    videos_by_shard = _assign_shards(assign_splits(videos, split))
    previous_shards = _read_manifest(output_directory).shards if manifest_path.exists() else ()
    for level in _LEVELS:
        outputs.check_output_names(
            output_directory / level,
            videos_by_shard.keys() - previous_shards,
            description=_OUTPUT_DESCRIPTION,
        )
    feature_space = str(pca["space"])
    index_by_class = {name: index for index, name in enumerate(classes)}
    manifest = ExtractedManifest(
        source=source,
        feature_space=feature_space,
        classes=tuple(classes),
        holdout_name=split.holdout_name,
        is_complete=False,
        shards=tuple(sorted({*previous_shards, *videos_by_shard})),
    )
    serialization.write_record(manifest_path, manifest, version=FORMAT_VERSION)

    with make_progress_bar("Writing", len(_LEVELS) * len(videos), "record", delay=1) as progress:
        for level in _LEVELS:
            level_directory = output_directory / level
            level_directory.mkdir(exist_ok=True)
            for filename in set(previous_shards) - videos_by_shard.keys():
                (level_directory / os.path.basename(filename)).unlink(missing_ok=True)
            for filename, shard_videos in videos_by_shard.items():
                with (
                    atomic.replace_file(level_directory / filename) as temporary_path,
                    temporary_path.open("wb") as file,
                ):
                    for video in shard_videos:
                        payload = encode_record(
                            video.id,
                            [index_by_class[label] for label in video.labels],
                            get_codes(video),
                            has_frames=level == "frame",
                            provenance=(feature_space, video.digest),
                        )
                        tfrecord.write_record(file, payload)
                        progress.update()
    serialization.write_arrays(output_directory / PCA_FILENAME, pca)
    serialization.write_arrays(output_directory / GROUPS_FILENAME, dataclasses.asdict(group_index))
    serialization.write_csv(
        output_directory / "vocabulary.csv", ("Index", "Name"), enumerate(classes)
    )
    serialization.write_csv(output_directory / "skipped.csv", ("id", "reason"), skipped_videos)
    manifest = msgspec.structs.replace(manifest, is_complete=True, shards=tuple(videos_by_shard))
    serialization.write_record(manifest_path, manifest, version=FORMAT_VERSION)


def find_manifest(shard: str) -> tuple[epath.Path, ExtractedManifest] | None:
    """Returns the output directory of `extract` that contains `shard` and its manifest, or None.

    Args:
        shard: The path of a shard.

    Raises:
        InputError: If the extraction is incomplete.
    """
    for directory in epath.Path(shard).parents[:2]:
        is_above_bucket = str(directory).rstrip("/") == "gs:"
        if not is_above_bucket and (directory / MANIFEST_FILENAME).exists():
            manifest = _read_manifest(directory)
            if not manifest.is_complete:
                raise InputError(
                    f"Extracting {directory} did not finish. "
                    "Run its `vidjax extract` command again."
                )
            return directory, manifest
    return None


def find_complete_manifest(directory: epath.Path) -> ExtractedManifest | None:
    """Returns the manifest of a finished extraction, or None.

    Args:
        directory: An output directory of `extract`, which need not exist.
    """
    manifest = _read_manifest(directory) if (directory / MANIFEST_FILENAME).exists() else None
    return manifest if manifest and manifest.is_complete else None


def read_pca(path: PathLike) -> Arrays:
    """Reads a PCA that projects F network features to D components.

    Args:
        path: An output directory of `extract`, a run, a pca.npz file or the official yt8m_pca
            directory.

    Returns:
        "mean" of shape [F], "components" of shape [F, D] and "variances" of shape [D]. A PCA that
        `extract` fitted also has the strings "space", "weights" and "weights_digest".

    Raises:
        InputError: If `path` does not exist or contains no PCA.
    """
    absolute_path = to_absolute_path(path)
    if not absolute_path.exists():
        raise make_not_found_error("PCA", path)
    try:
        if (absolute_path / "eigenvecs.npy").exists():
            return _read_official_pca(absolute_path)
        if absolute_path.is_dir():
            candidates = [absolute_path / PCA_FILENAME, absolute_path / "assets" / "setup.npz"]
        else:
            candidates = [absolute_path]
        arrays = serialization.read_arrays(next(file for file in candidates if file.exists()))
        arrays = pca_from_assets(arrays) or arrays
        if arrays.keys() >= {"mean", "components", "variances"}:
            return arrays
    except (StopIteration, OSError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
        pass
    raise InputError(
        f"{path} contains no PCA. Pass an output directory of `extract`, or a run trained on one."
    )


def pca_to_assets(pca: Arrays) -> Arrays:
    """Returns the arrays of `pca` under their keys in a run's assets.

    Args:
        pca: A PCA in the format of `read_pca`.
    """
    return {f"{_PCA_ASSET_PREFIX}{name}": array for name, array in pca.items()}


def pca_from_assets(assets: Arrays) -> Arrays:
    """Returns the PCA in `assets`, or an empty dict if there is none.

    Args:
        assets: A run's setup assets.
    """
    return {
        name.removeprefix(_PCA_ASSET_PREFIX): array
        for name, array in assets.items()
        if name.startswith(_PCA_ASSET_PREFIX)
    }


def _assign_shards(videos: Sequence[Video]) -> dict[str, list[Video]]:
    """Maps each shard's filename to its videos."""
    videos_by_split = defaultdict(list)
    # Sorting by digest shuffles the classes deterministically.
    for video in sorted(videos, key=lambda video: video.digest):
        prefix = VALIDATION_SHARD_PREFIX if video.split == VALIDATION else video.split
        videos_by_split[prefix].append(video)
    return {
        f"{split}{shard_index:04d}.tfrecord": videos_in_split[start : start + _VIDEOS_PER_SHARD]
        for split, videos_in_split in videos_by_split.items()
        for shard_index, start in enumerate(range(0, len(videos_in_split), _VIDEOS_PER_SHARD))
    }


def _read_manifest(directory: epath.Path) -> ExtractedManifest:
    return serialization.read_record(
        directory / MANIFEST_FILENAME,
        ExtractedManifest,
        version=FORMAT_VERSION,
        remedy="Delete the directory, and extract it again.",
    )


def _read_official_pca(directory: epath.Path) -> Arrays:
    return {
        "mean": np.load(directory / "mean.npy").ravel(),
        "components": np.load(directory / "eigenvecs.npy")[:_OFFICIAL_COMPONENT_COUNT].T,
        "variances": np.load(directory / "eigenvals.npy").ravel()[:_OFFICIAL_COMPONENT_COUNT],
    }
