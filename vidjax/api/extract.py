"""Implements `vidjax.extract`."""

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import Arrays, PathLike
from data_pipelines.datasets.inference_inputs import make_entry_input, report_skipped_videos
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.discovery.discover import list_videos
from data_pipelines.metadata import DEFAULT_FPS, UNUSED, Entry, SkippedVideo, Video
from data_pipelines.preparation.manifest import make_origin
from data_pipelines.preparation.scene_signatures import compute_entry_signatures
from data_pipelines.preparation.shard_writer import compute_digest_with_fps, compute_source_range
from data_pipelines.splits.holdout import (
    AUTOMATIC_HOLDOUT_NAME,
    check_holdout_fraction,
    find_holdout_name,
)
from data_pipelines.storage import cache, filesystem, locks
from data_pipelines.storage.paths import is_local, to_absolute_path
from data_pipelines.youtube8m import shard_writer
from data_pipelines.youtube8m.extraction_split import split_extracted_videos
from vidjax import distributed
from vidjax.models.backbones.inception import INCEPTION_INPUT_SIZE
from vidjax.youtube8m.feature_extractor import FeatureExtractor, compute_codes

_MIN_PCA_FRAME_COUNT = 2
_MAX_PCA_FRAME_COUNT = 50_000
_DAMAGE_CACHE = cache.ArrayCache("features", "damage")
"""The reason for each truncated or corrupt video, by digest. Intact videos have no entry."""


@distributed.monitor_failures()
def extract(
    videos: PathLike,
    out: PathLike,
    pca: PathLike | None = None,
    weights: PathLike | None = None,
    split: int | None = None,
    fps: float = DEFAULT_FPS,
    subset: PathLike | None = None,
    holdout_fraction: float | None = None,
) -> dict[str, int]:
    """Extracts Inception features from videos into frame-level and video-level YouTube-8M records.

    Features are cached, so a repeated call runs the network only on new and changed videos.

    Args:
        videos: Raw videos: a directory of videos or frames, a directory per class, a dataset with
            official split lists, or a table.
        out: The output directory to create or update.
        pca: An output directory of `extract`, or a run directory, whose PCA to reuse. If None, fits
            a PCA on the training videos.
        weights: A local safetensors file with Inception's weights. If None, downloads them.
        split: The number of the official split. If None, uses 1.
        fps: The frame rate, in frames per second, of inputs without timestamps. The default is 25.
        subset: A file with the ids of the videos to keep. If None, keeps all videos.
        holdout_fraction: The fraction of each class in the automatic holdout, which `train` then
            uses too. If None, keeps the value of an existing directory, or else uses 0.1.

    Returns:
        The counts "videos", "frames", "classes", "dimensions" (of the PCA), "damaged" (truncated or
        corrupt videos, whose frames that decode are kept) and "skipped".

    Raises:
        InputError: If no video is readable, or there are too few training frames to fit a PCA.
    """
    check_holdout_fraction(holdout_fraction)
    origin = make_origin(videos, split, fps, subset)
    output_directory = to_absolute_path(out)
    shard_writer.check_destination(output_directory, origin.path)
    listing = list_videos(origin.path, split, fps).select_subset(origin.subset)
    log.info("Found %d videos, as %s.", len(listing.entries), listing.format_description)
    provided_pca = None if pca is None else shard_writer.read_pca(pca)
    extractor = FeatureExtractor(weights, provided_pca)
    entries = [entry for entry in listing.entries if entry.split != UNUSED]
    ids_fingerprint = cache.compute_fingerprint([entry.id for entry in entries])
    distributed.check_same_across_processes(
        {"the videos": ids_fingerprint, format_parameter("weights"): extractor.weights.digest}
    )
    digests_by_id = _compute_digests(entries)
    errors_by_digest = _cache_features(extractor, entries, digests_by_id)
    signatures = _compute_signatures(entries, digests_by_id)

    def write_records() -> dict[str, int]:
        extracted_videos = []
        skipped_videos = list(listing.skipped_videos)
        for entry in entries:
            digest = digests_by_id[entry.id]
            if digest in errors_by_digest:
                skipped_videos.append(SkippedVideo(entry.id, errors_by_digest[digest]))
            else:
                extracted_videos.append(
                    _make_video_metadata(extractor, entry, digest, signatures.get(digest, ""))
                )
        skipped_videos.sort()
        report_skipped_videos(skipped_videos, len(extracted_videos))
        damaged_videos = _find_damaged_videos(extracted_videos)
        if damaged_videos:
            log.warning(
                "%d truncated or corrupt in total: %s. See %s.",
                len(damaged_videos),
                format_truncated_list([video.id for video in damaged_videos]),
                output_directory / "skipped.csv",
            )
        filesystem.make_directory(output_directory)
        with locks.lock_directory(output_directory, wait=True):
            dataset_split, group_index = split_extracted_videos(
                output_directory, extracted_videos, holdout_fraction
            )
            pca_arrays = provided_pca or _load_or_fit_pca(
                extractor, dataset_split.train, output_directory
            )
            shard_writer.write_extracted_dataset(
                output_directory,
                source=origin.path,
                videos=extracted_videos,
                split=dataset_split,
                group_index=group_index,
                classes=listing.classes,
                skipped_videos=sorted(skipped_videos + damaged_videos),
                pca=pca_arrays,
                get_codes=functools.partial(_compute_video_codes, extractor, pca_arrays),
            )
        return {
            "videos": len(extracted_videos),
            "frames": sum(video.frame_count for video in extracted_videos),
            "classes": len(listing.classes),
            "dimensions": len(pca_arrays["variances"]),
            "damaged": len(damaged_videos),
            "skipped": len(skipped_videos),
        }

    return distributed.run_on_primary(write_records)


def get_feature_cache(weights_digest: str) -> cache.ArrayCache:
    """Returns the cache of Inception features, keyed by video digest.

    Args:
        weights_digest: The digest of the weights that compute the features.
    """
    return cache.ArrayCache("features", weights_digest)


def _compute_digests(entries: Sequence[Entry]) -> dict[str, str]:
    """Returns each video's digest by id. Hashing reads whole files, so processes split the work."""
    local_entries = entries[distributed.get_process_index() :: distributed.get_process_count()]
    is_remote = not all(is_local(entry.path) for entry in local_entries)
    local_digests = dict(
        filesystem.map_requests(
            lambda entry: (entry.id, compute_digest_with_fps(entry)), local_entries, is_remote
        )
    )
    return {
        video_id: digest
        for process_digests in distributed.gather_json_values(local_digests)
        for video_id, digest in process_digests.items()
    }


def _compute_signatures(
    entries: Sequence[Entry], digests_by_id: Mapping[str, str]
) -> dict[str, str]:
    """Returns each video's scene signature by digest, if the holdout is automatic."""
    if find_holdout_name(entries) != AUTOMATIC_HOLDOUT_NAME:
        return {}
    local_entries = entries[distributed.get_process_index() :: distributed.get_process_count()]
    local_signatures = compute_entry_signatures(
        {digests_by_id[entry.id]: entry for entry in local_entries}
    )
    return {
        digest: signature
        for signatures in distributed.gather_json_values(local_signatures)
        for digest, signature in signatures.items()
    }


def _cache_features(
    extractor: FeatureExtractor, entries: Sequence[Entry], digests_by_id: Mapping[str, str]
) -> dict[str, str]:
    """Extracts the uncached features, and returns each unreadable video's error by digest.

    The primary process caches each video's features by digest, so an interrupted call loses none.
    """
    feature_cache = get_feature_cache(extractor.weights.digest)
    entries_by_digest = {digests_by_id[entry.id]: entry for entry in entries}
    missing_digests = distributed.run_on_primary(
        lambda: feature_cache.find_missing_keys(entries_by_digest)
    )
    inputs = [
        make_entry_input(entries_by_digest[digest], INCEPTION_INPUT_SIZE, len(missing_digests))
        for digest in missing_digests
    ]
    errors_by_digest = {}
    with distributed.enable_work_sharding():
        for video, features in extractor.extract_features(inputs):
            if isinstance(features, UnreadableVideoError):
                errors_by_digest[digests_by_id[video.id]] = str(features)
            elif distributed.is_primary_process():
                # The damage goes first, so that no interruption leaves the features without it.
                _cache_damage({digests_by_id[video.id]: video.damage.reason})
                feature_cache.write_array(digests_by_id[video.id], features)
    local_reasons = {
        digests_by_id[video.id]: video.damage.reason for video in inputs if video.damage.reason
    }
    for reasons in distributed.gather_json_values(local_reasons)[1:]:
        if distributed.is_primary_process():
            _cache_damage(reasons)
    return errors_by_digest


def _cache_damage(reasons_by_digest: Mapping[str, str | None]) -> None:
    for digest, reason in reasons_by_digest.items():
        if reason:
            _DAMAGE_CACHE.write_array(digest, np.array(reason))


def _find_damaged_videos(videos: Sequence[Video]) -> list[SkippedVideo]:
    """Returns the truncated or corrupt videos, including those whose features were cached."""
    intact_digests = set(_DAMAGE_CACHE.find_missing_keys(video.digest for video in videos))
    return [
        SkippedVideo(video.id, str(np.load(_DAMAGE_CACHE.get_path(video.digest))))
        for video in videos
        if video.digest not in intact_digests
    ]


def _make_video_metadata(
    extractor: FeatureExtractor, entry: Entry, digest: str, scene_signature: str
) -> Video:
    features_path = get_feature_cache(extractor.weights.digest).get_path(digest)
    return Video(
        entry.id,
        frame_count=len(np.load(features_path, mmap_mode="r")),
        fps=1.0,
        size=(INCEPTION_INPUT_SIZE, INCEPTION_INPUT_SIZE),
        stored_size=(INCEPTION_INPUT_SIZE, INCEPTION_INPUT_SIZE),
        digest=digest,
        records=(),
        source_range=compute_source_range(entry),
        labels=entry.labels,
        split=entry.split,
        group=entry.group,
        scene_signature=scene_signature,
    )


def _compute_video_codes(extractor: FeatureExtractor, pca: Arrays, video: Video) -> np.ndarray:
    """Returns the video's whitened and quantized features, of shape [T, D]."""
    features = np.load(get_feature_cache(extractor.weights.digest).get_path(video.digest))
    return compute_codes(pca, features)


def _load_or_fit_pca(
    extractor: FeatureExtractor, train_videos: Sequence[Video], output_directory: epath.Path
) -> Arrays:
    """Returns the stored PCA if it was fitted on exactly `train_videos`, or else fits a new one."""
    digests = sorted({video.digest for video in train_videos})
    frame_count = sum(video.frame_count for video in train_videos)
    if frame_count < _MIN_PCA_FRAME_COUNT:
        raise InputError(
            f"There are too few training frames to fit a PCA: got {frame_count}, need "
            f"{_MIN_PCA_FRAME_COUNT}. Pass an existing PCA as {format_parameter('pca')}."
        )
    fingerprint = cache.compute_fingerprint([extractor.weights.digest, digests])
    if (output_directory / shard_writer.PCA_FILENAME).exists():
        stored_pca = shard_writer.read_pca(output_directory)
        if stored_pca.get("fitted_on") == fingerprint:
            return stored_pca
        log.warning(
            "The output directory's PCA was not fitted on these training videos, so a new one is "
            "fitted. Earlier runs will reject these records. To keep a run's feature space, "
            f"extract with {format_parameter('pca', 'RUN')}."
        )
    stride = math.ceil(frame_count / _MAX_PCA_FRAME_COUNT)
    sampled_features = []
    frame_offset = 0
    for digest in digests:
        features = np.load(get_feature_cache(extractor.weights.digest).get_path(digest))
        sampled_features.append(features[-frame_offset % stride :: stride].copy())
        frame_offset += len(features)
    fitted_pca = extractor.fit_pca(np.concatenate(sampled_features))
    return fitted_pca | {"fitted_on": np.array(fingerprint)}
