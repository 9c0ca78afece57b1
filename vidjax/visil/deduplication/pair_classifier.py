"""Decides whether one video is fully contained in another, by motion, appearance and pixels."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from data_pipelines.decoding.base import UnreadableVideoError
from vidjax.models.visil import NORM_EPSILON
from vidjax.numerics.vectors import l2_normalize
from vidjax.visil.deduplication.frame_matching import FrameMapping
from vidjax.visil.deduplication.motion_signature import SAMPLES_PER_SECOND, decode_motion
from vidjax.visil.deduplication.pixel_verification import (
    NO_MATCH,
    PixelMatch,
    read_thumbnails,
    verify_frames,
)
from vidjax.visil.deduplication.temporal_alignment import Alignment, MotionSignature, align_motion
from vidjax.visil.deduplication.thresholds import THRESHOLDS
from vidjax.visil.index.ingestion import make_entry
from vidjax.visil.index.store import IndexItem, IndexStore
from vidjax.visil.model import SimilarityModel, compute_frame_vectors

_SEGMENT_SECONDS = 4
_SEGMENT_MARGIN_SECONDS = 0.4
_SECONDS_PER_EXTRA_SEGMENT = 6
_MAX_SEGMENT_COUNT = 3
_FRAMES_PER_CHUNK = 512


class Containment(NamedTuple):
    """A pair of videos of which the shorter is fully contained in the longer.

    Attributes:
        shorter_index: The video index of the shorter video.
        longer_index: The video index of the longer video.
        score: The pixel score, or the motion score if either video has no file.
        span: The start and end of the shorter video within the longer, in seconds.
        is_full_duplicate: Whether `span` covers the longer video.
        mapping: The approximate mapping from the shorter video to the longer.
    """

    shorter_index: int
    longer_index: int
    score: float
    span: tuple[float, float]
    is_full_duplicate: bool
    mapping: FrameMapping


def classify_pair(
    model: SimilarityModel, store: IndexStore, shorter_index: int, longer_index: int
) -> Containment | None:
    """Returns how the longer video contains the shorter, or None if it does not.

    Args:
        model: The model that the index was created with.
        store: The index.
        shorter_index: The video index of the shorter video.
        longer_index: The video index of the longer video.
    """
    shorter = store.items[shorter_index]
    longer = store.items[longer_index]
    shorter_signature = _get_motion_signature(store, shorter_index)
    alignment = align_motion(shorter_signature, _get_motion_signature(store, longer_index))
    if not _has_matching_motion(alignment) or not _has_matching_appearance(
        model, store, shorter_index=shorter_index, longer_index=longer_index, alignment=alignment
    ):
        return None

    if shorter.path and longer.path:
        pixel_match = _verify_segments(
            shorter, longer, motion_codes=shorter_signature.codes, alignment=alignment
        )
    elif alignment.score >= THRESHOLDS.min_unverified_motion_score:
        pixel_match = PixelMatch(alignment.score)  # An array cannot be read again.
    else:
        pixel_match = NO_MATCH
    is_cropped = any(map(_is_cropped, (shorter, longer), pixel_match.overlap_fractions))
    if not _has_sufficient_scores(
        shorter, longer, alignment=alignment, pixel_match=pixel_match, is_cropped=is_cropped
    ):
        return None

    start = alignment.start_seconds
    end = start + shorter.duration_seconds * alignment.rate
    uncovered_seconds = max(start, 0) + max(longer.duration_seconds - end, 0)
    return Containment(
        shorter_index=shorter_index,
        longer_index=longer_index,
        score=round(pixel_match.score, 4),
        span=(max(start, 0.0), min(end, longer.duration_seconds)),
        is_full_duplicate=bool(uncovered_seconds <= THRESHOLDS.max_uncovered_seconds),
        mapping=pixel_match.mapping,
    )


def _get_motion_signature(store: IndexStore, video_index: int) -> MotionSignature:
    item = store.items[video_index]
    codes = store.get_rows("motion", video_index)
    return MotionSignature(codes, item.duration_seconds, item.content_fractions)


def _is_cropped(reference: IndexItem, overlap_fraction: float) -> bool:
    """Returns whether a video that shows `overlap_fraction` of `reference`'s frame is cropped."""
    content_fraction = math.prod(reference.content_fractions)
    return overlap_fraction < THRESHOLDS.min_uncropped_overlap * content_fraction


def _has_sufficient_scores(
    shorter: IndexItem,
    longer: IndexItem,
    *,
    alignment: Alignment,
    pixel_match: PixelMatch,
    is_cropped: bool,
) -> bool:
    if is_cropped or alignment.rate != 1 or pixel_match.is_resampled:
        return pixel_match.score >= THRESHOLDS.min_transformed_pixel_score
    if _is_recompressed(shorter, longer, alignment):
        return (
            pixel_match.score >= THRESHOLDS.min_recompressed_pixel_score
            and alignment.score >= THRESHOLDS.min_recompressed_motion_score
        )
    return (
        pixel_match.score >= THRESHOLDS.min_pixel_score
        and pixel_match.score + alignment.score >= THRESHOLDS.min_combined_score
    )


def _is_recompressed(shorter: IndexItem, longer: IndexItem, alignment: Alignment) -> bool:
    """Returns whether the videos have the same timing and very different file sizes."""
    duration_gap = longer.duration_seconds - shorter.duration_seconds
    min_bytes, max_bytes = sorted((shorter.byte_count, longer.byte_count))
    return (
        duration_gap < THRESHOLDS.max_recompressed_duration_gap_seconds
        and abs(alignment.start_seconds) < THRESHOLDS.max_recompressed_offset_seconds
        and max_bytes > THRESHOLDS.min_recompressed_size_ratio * min_bytes > 0
    )


def _has_matching_motion(alignment: Alignment) -> bool:
    """Returns whether there is a second or more of motion, and it matches in every second."""
    is_moving = ~np.isnan(alignment.similarities)
    if is_moving.sum() < SAMPLES_PER_SECOND or alignment.score < THRESHOLDS.min_motion_score:
        return False
    errors = ((1 - alignment.similarities) * alignment.confidences)[is_moving]
    box_filter = np.full(SAMPLES_PER_SECOND, 1 / SAMPLES_PER_SECOND)
    return bool(np.convolve(errors, box_filter, "valid").max() < THRESHOLDS.max_local_motion_error)


def _verify_segments(
    shorter: IndexItem, longer: IndexItem, *, motion_codes: np.ndarray, alignment: Alignment
) -> PixelMatch:
    """Verifies the segment with the most motion in each third, and returns the worst match."""
    sample_energies = np.sqrt(np.abs(decode_motion(motion_codes)).sum(1))
    second_energies = sample_energies.reshape(-1, SAMPLES_PER_SECOND).sum(1)
    box_filter = np.ones(min(_SEGMENT_SECONDS, len(second_energies)))
    energies = np.convolve(second_energies, box_filter, "valid")
    segment_count = min(len(energies) // _SECONDS_PER_EXTRA_SEGMENT + 1, _MAX_SEGMENT_COUNT)
    matches = []
    for candidate_starts in np.array_split(np.arange(len(energies)), segment_count):
        start = int(candidate_starts[energies[candidate_starts].argmax()])
        if energies[start] < energies.max() / 2:
            continue
        end = start + _SEGMENT_SECONDS
        longer_start = alignment.start_seconds + start * alignment.rate - _SEGMENT_MARGIN_SECONDS
        longer_end = alignment.start_seconds + end * alignment.rate + _SEGMENT_MARGIN_SECONDS
        try:
            shorter_segment = read_thumbnails(
                dataclasses.replace(make_entry(shorter), start=start, end=end)
            )
            longer_segment = read_thumbnails(
                dataclasses.replace(make_entry(longer), start=max(longer_start, 0), end=longer_end)
            )
            matches.append(verify_frames(shorter_segment, longer_segment, alignment))
        except UnreadableVideoError:
            return NO_MATCH
    return min(matches)


def _has_matching_appearance(
    model: SimilarityModel,
    store: IndexStore,
    *,
    shorter_index: int,
    longer_index: int,
    alignment: Alignment,
) -> bool:
    """Compares aligned frames, since motion cannot distinguish static content such as slides."""

    def compute_unit_vectors(video_index: int, frame_indices: np.ndarray) -> np.ndarray:
        codes = store.get_rows("codes", video_index)[frame_indices]
        regions = model.decode_regions(codes, store.whitening)
        return l2_normalize(compute_frame_vectors(regions), NORM_EPSILON)

    nonblank_indices = np.flatnonzero(store.get_rows("weights", shorter_index).any(1))
    frame_count = len(nonblank_indices)
    if not frame_count or not store.get_rows("weights", longer_index).any():
        return False
    last_index = store.items[longer_index].frame_count - 1
    similarities: list[float] = []
    for indices in np.array_split(nonblank_indices, frame_count // _FRAMES_PER_CHUNK + 1):
        aligned_indices = np.floor(alignment.start_seconds + indices * alignment.rate).astype(int)
        vectors = compute_unit_vectors(shorter_index, indices)
        neighbors = (
            compute_unit_vectors(longer_index, (aligned_indices + offset).clip(0, last_index))
            for offset in (0, 1)
        )
        similarities.extend(np.max([(vectors * neighbor).sum(1) for neighbor in neighbors], 0))
    reference = np.quantile(similarities, THRESHOLDS.reference_similarity_quantile)
    is_mismatch = np.less(similarities, THRESHOLDS.min_relative_similarity * reference)
    max_mismatch_count = 1 + frame_count // THRESHOLDS.frames_per_extra_mismatch
    has_consecutive_mismatches = (is_mismatch[1:] & is_mismatch[:-1]).any()
    return bool(is_mismatch.sum() <= max_mismatch_count and not has_consecutive_mismatches)
