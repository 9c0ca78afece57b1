"""Aligns one video's motion signature within another's, and measures their similarity."""

import functools
import itertools
from typing import NamedTuple

import numpy as np

from vidjax.visil.deduplication.motion_signature import (
    DCT_SIZE,
    PIXEL_CENTERS,
    SAMPLES_PER_SECOND,
    THUMBNAIL_SIZE,
    decode_motion,
    make_dct_basis,
)
from vidjax.visil.deduplication.thresholds import THRESHOLDS

_MAX_OVERHANG_SAMPLES = SAMPLES_PER_SECOND // 2
_FRACTIONAL_OFFSETS_SAMPLES = np.array([0, -0.33, 0.33, -0.67, 0.67])
_FULL_CONFIDENCE_GRAY_LEVELS = 4 * THRESHOLDS.static_change_gray_levels
_FREQUENCIES = np.hypot(*np.indices((DCT_SIZE, DCT_SIZE))).ravel().astype(np.float32)
# The DC coefficient follows the lighting, and the lowest frequencies would dominate the rest.
_FREQUENCY_WEIGHTS = np.sqrt(_FREQUENCIES / 2)


class MotionSignature(NamedTuple):
    """A video's motion, as an index stores it.

    Attributes:
        codes: An int8 array of shape [T, SAMPLES_PER_SECOND, DCT_SIZE**2].
        duration_seconds: The video's duration.
        content_fractions: The fractions of the height and the width inside the borders.
    """

    codes: np.ndarray
    duration_seconds: float
    content_fractions: tuple[float, float]


class Alignment(NamedTuple):
    """A mapping from a shorter video into a longer one.

    Attributes:
        start_seconds: The time in the longer video at which the shorter starts.
        rate: Seconds of the longer video per second of the shorter.
        is_mirrored: Whether one video is flipped horizontally.
        content_scales: The longer video's `content_fractions` divided by the shorter's.
        similarities: The cosine similarity of the changes at each sample of the shorter video, of
            shape [S]. NaN where both videos are static.
        confidences: Weights of shape [S], which reach 1 well above the compression noise.
    """

    start_seconds: float
    rate: float
    is_mirrored: bool
    content_scales: tuple[float, float]
    similarities: np.ndarray
    confidences: np.ndarray

    @property
    def score(self) -> float:
        """The motion score: the mean similarity of the samples that are not static."""
        valid_similarities = self.similarities[~np.isnan(self.similarities)]
        return float(valid_similarities.mean()) if len(valid_similarities) else 0.0


def align_motion(shorter: MotionSignature, longer: MotionSignature) -> Alignment:
    """Returns the best alignment of all of one video within another.

    Args:
        shorter: The video to locate, at its own speed or stretched to the duration of `longer`.
        longer: The video to search in.
    """
    shorter_changes = _decode_valid_samples(shorter)
    longer_changes = _decode_valid_samples(longer)
    rates = [1.0]
    duration_ratio = longer.duration_seconds / max(shorter.duration_seconds, 1e-3)
    if THRESHOLDS.min_speed_ratio < duration_ratio <= THRESHOLDS.max_speed_ratio:
        rates.append(duration_ratio)
    content_scales = tuple(np.divide(longer.content_fractions, shorter.content_fractions).tolist())
    alignments = []
    for scales, is_mirrored in itertools.product({(1.0, 1.0), content_scales}, (False, True)):
        # The video that fills more of its frame is downscaled, so no shared content is cropped.
        query, target = shorter_changes, longer_changes
        if scales[0] * scales[1] <= 1:
            query = query @ _make_scaling_matrix(scales[0], scales[1], is_mirrored)
        else:
            target = target @ _make_scaling_matrix(1 / scales[0], 1 / scales[1], is_mirrored)
        query = _smooth_changes(query * _FREQUENCY_WEIGHTS)
        target = _smooth_changes(target * _FREQUENCY_WEIGHTS)
        for rate in rates:
            integer_offset = _find_best_offset(query, target) if rate == 1 else 0
            for offset in integer_offset + _FRACTIONAL_OFFSETS_SAMPLES:
                similarities, confidences = _compare_changes(
                    query, target, offset=offset, rate=rate
                )
                alignment = Alignment(
                    start_seconds=offset / SAMPLES_PER_SECOND,
                    rate=rate,
                    is_mirrored=is_mirrored,
                    content_scales=content_scales,
                    similarities=similarities,
                    confidences=confidences,
                )
                alignments.append(alignment)
                if alignment.score < THRESHOLDS.min_refinement_motion_score:
                    break
    return max(alignments, key=_compute_penalized_score)


def _decode_valid_samples(signature: MotionSignature) -> np.ndarray:
    sample_count = max(int(signature.duration_seconds * SAMPLES_PER_SECOND) - 1, 1)
    return decode_motion(signature.codes)[:sample_count]


def _compute_penalized_score(alignment: Alignment) -> float:
    return alignment.score - (0 if alignment.rate == 1 else THRESHOLDS.speed_change_penalty)


def _smooth_changes(changes: np.ndarray) -> np.ndarray:
    """Sums adjacent changes, which reduces the effect of a cut between two samples."""
    return changes + np.concatenate([changes[1:], np.zeros_like(changes[:1])])


def _compute_norms(changes: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("tc,tc->t", changes, changes))


def _find_best_offset(query: np.ndarray, target: np.ndarray) -> int:
    """Returns the offset, in samples, that maximizes the normalized cross-correlation."""
    fft_size = 1 << (len(target) + 2 * _MAX_OVERHANG_SAMPLES).bit_length()
    min_norm = THRESHOLDS.static_change_gray_levels
    query_spectrum, target_spectrum = (
        np.fft.rfft(changes.T / np.maximum(_compute_norms(changes), min_norm), fft_size)
        for changes in (query, target)
    )
    correlations = np.fft.irfft((query_spectrum.conj() * target_spectrum).sum(0), fft_size)
    correlations = np.roll(correlations, _MAX_OVERHANG_SAMPLES)
    offset_count = max(len(target) - len(query), 0) + 2 * _MAX_OVERHANG_SAMPLES + 1
    return int(correlations[:offset_count].argmax()) - _MAX_OVERHANG_SAMPLES


def _compare_changes(
    query: np.ndarray, target: np.ndarray, *, offset: float, rate: float
) -> tuple[np.ndarray, np.ndarray]:
    """Returns `Alignment.similarities` and `Alignment.confidences` at an `offset` in samples."""
    positions = offset + (np.arange(len(query)) + 1) * rate - 1
    floor_indices = np.floor(positions).astype(int)
    fractions = (positions - floor_indices).astype(np.float32)[:, None]
    earlier, later = (target.take(floor_indices + step, 0, mode="clip") for step in (0, 1))
    interpolated = earlier + fractions * (later - earlier)
    query_norms = _compute_norms(query)
    target_norms = _compute_norms(interpolated)
    max_norms = np.maximum(query_norms, target_norms)
    is_moving = max_norms > THRESHOLDS.static_change_gray_levels
    is_valid = is_moving & (positions > -1) & (positions < len(target) - 1)
    dot_products = np.einsum("tc,tc->t", query, interpolated)
    similarities = dot_products / np.maximum(query_norms * target_norms, 1e-9)
    confidences = (max_norms / _FULL_CONFIDENCE_GRAY_LEVELS).clip(0, 1) ** 2
    return np.where(is_valid, similarities, np.nan), confidences


@functools.lru_cache(256)
def _make_scaling_matrix(height_scale: float, width_scale: float, is_mirrored: bool) -> np.ndarray:
    """Returns the linear map on DCT coefficients that scales a frame about its center."""
    basis = make_dct_basis(PIXEL_CENTERS)
    row_matrix, column_matrix = (
        make_dct_basis(0.5 + (PIXEL_CENTERS - 0.5) / scale) @ basis.T / THUMBNAIL_SIZE
        for scale in (height_scale, -width_scale if is_mirrored else width_scale)
    )
    return np.kron(row_matrix, column_matrix)
