"""Caches the region vectors of stored videos and of their augmented copies."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import humanize
import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log, make_progress_bar
from data_pipelines.datasets.inference_inputs import make_stored_input
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.decoding.base import DECODER_VERSION, UnreadableVideoError
from data_pipelines.decoding.timestamps import Timed, select_time_range
from data_pipelines.metadata import Video
from data_pipelines.storage import cache
from vidjax.visil.copy_augmentation import sample_frame_transform
from vidjax.visil.region_extractor import RegionExtractor

MAX_TRAINING_SECONDS = 300
"""Training uses at most this many leading seconds of a video."""

_START_RNG_STREAM = 0
_TRANSFORM_RNG_STREAM = 1
_FLOAT16_BYTES = 2


class VideoVariant(NamedTuple):
    """A video, or one of its augmented copies.

    Attributes:
        video_index: The video's index in its source.
        copy_index: 0 for the original. Each other value selects a snippet and a frame transform.
    """

    video_index: int
    copy_index: int


def get_snippet_start(video: Video, copy_index: int, snippet_length: int) -> float:
    """Returns the time in seconds at which a copy starts in its video.

    The time is fractional, so that the copy's sampled frames differ from the original's.

    Args:
        video: The original video.
        copy_index: The index of the copy. The original, 0, starts at 0.
        snippet_length: The maximum length of a copy, in frames at one per second.
    """
    if not copy_index:
        return 0.0
    duration_seconds = min(video.get_frame_times(video.frame_count - 1)[0], MAX_TRAINING_SECONDS)
    max_start = max(duration_seconds - snippet_length, min(duration_seconds / 4, 1))
    return float(_make_rng(video, copy_index, _START_RNG_STREAM).random() * max_start)


def get_cache_path(
    extractor: RegionExtractor, source: VideoSource, snippet_length: int, variant: VideoVariant
) -> epath.Path:
    """Returns the path of a variant's region vectors, which may not exist yet.

    Args:
        extractor: The network that computes the vectors.
        source: The videos that `variant` refers to.
        snippet_length: The maximum number of frames in a copy.
        variant: The video and the copy.
    """
    return _get_cache(extractor).get_path(_compute_key(source, snippet_length, variant))


def iter_variant_clips(
    extractor: RegionExtractor, source: VideoSource, snippet_length: int, variant: VideoVariant
) -> Iterator[np.ndarray]:
    """Yields the extractor's input for each second of a variant, as uint8 of shape [T, H, W, 3].

    Args:
        extractor: The network that the clips are for.
        source: The videos that `variant` refers to.
        snippet_length: The maximum number of clips of a copy.
        variant: The video and the copy.
    """
    video_index, copy_index = variant
    video = source[video_index]
    start_seconds = get_snippet_start(video, copy_index, snippet_length)
    all_frames = make_stored_input(source, video_index).iter_frames()
    timed_frames = (Timed(frame.time, frame.duration, frame) for frame in all_frames)
    frames = (
        frame._replace(time=time, duration=duration)
        for time, duration, frame in select_time_range(timed_frames, start_seconds, math.inf)
    )
    transform = None
    if copy_index:
        transform = sample_frame_transform(_make_rng(video, copy_index, _TRANSFORM_RNG_STREAM))
    clips = extractor.iter_clips(frames, transform)
    return itertools.islice(clips, _get_max_length(copy_index, snippet_length))


def ensure_regions_cached(
    extractor: RegionExtractor,
    source: VideoSource,
    variants: Sequence[VideoVariant],
    snippet_length: int,
) -> list[epath.Path]:
    """Extracts the region vectors that the cache lacks.

    Args:
        extractor: The network that computes the vectors.
        source: The videos that `variants` refer to.
        variants: The videos and copies to extract.
        snippet_length: The maximum number of frames in a copy.

    Returns:
        For each variant, the path of an .npy file of float16 vectors, of shape [T, R, D].
    """
    array_cache = _get_cache(extractor)
    keys = [_compute_key(source, snippet_length, variant) for variant in variants]
    variants_by_key = dict(zip(keys, variants, strict=True))
    missing_keys = array_cache.find_missing_keys(variants_by_key)
    missing_variants = [variants_by_key[key] for key in missing_keys]
    if missing_variants:
        frame_count = sum(
            min(
                source[index].frame_count / source[index].fps, _get_max_length(copy, snippet_length)
            )
            for index, copy in missing_variants
        )
        byte_count = frame_count * _FLOAT16_BYTES * math.prod(extractor.spec.region_shape)
        log.info(
            "Extracting region vectors of %.0f frames, about %s, into %s",
            frame_count,
            humanize.naturalsize(byte_count),
            array_cache.directory,
        )
    read_clips = functools.partial(iter_variant_clips, extractor, source, snippet_length)
    with make_progress_bar("Extracting", len(missing_variants), "video", delay=1) as bar:
        for variant, regions in extractor.extract_regions(missing_variants, read_clips):
            if isinstance(regions, UnreadableVideoError):
                raise InputError(f"{source[variant.video_index].id} cannot be read: {regions}.")
            array_cache.write_array(_compute_key(source, snippet_length, variant), regions)
            bar.update()
    return [array_cache.get_path(key) for key in keys]


def _get_max_length(copy_index: int, snippet_length: int) -> int:
    return snippet_length if copy_index else MAX_TRAINING_SECONDS


def _get_cache(extractor: RegionExtractor) -> cache.ArrayCache:
    return cache.ArrayCache("regions", extractor.spec.identity)


def _compute_key(source: VideoSource, snippet_length: int, variant: VideoVariant) -> str:
    video = source[variant.video_index]
    copy_length = snippet_length if variant.copy_index else 0
    fingerprint = cache.compute_fingerprint(
        [video.digest, video.stored_size, video.fps, copy_length, DECODER_VERSION]
    )
    return f"{fingerprint}-{variant.copy_index}"


def _make_rng(video: Video, copy_index: int, stream_index: int) -> np.random.Generator:
    """Seeds a generator from the video and not the run, so that all runs share the cache."""
    return np.random.default_rng([int(video.digest, 16), copy_index, stream_index])
