"""Confirms a match: decodes a few seconds of both files and compares pixels.

A movement that is repeated in front of a fixed camera has the same coarse motion each time. The
fine detail of the moving content is the same only in a copy.
"""

from typing import NamedTuple

import numpy as np
from PIL import Image

from data_pipelines.metadata import Entry
from data_pipelines.video_reader import make_strictly_increasing, open_reader
from vidjax.visil.deduplication.frame_matching import FrameMapping
from vidjax.visil.deduplication.image_filters import fit_robust_regression
from vidjax.visil.deduplication.temporal_alignment import Alignment
from vidjax.visil.deduplication.thresholds import THRESHOLDS

_THUMBNAIL_SIZE = 64
_PIXEL_CENTERS = (np.arange(_THUMBNAIL_SIZE) + 0.5) / _THUMBNAIL_SIZE - 0.5
_MAX_FPS = 64
_MIN_FRAME_COUNT = 4
_MAX_OFFSET_SECONDS = 0.2  # The error of the motion alignment.
_OFFSET_STEP_SECONDS = 0.01
_DIFFERENCE_SECONDS = 0.3  # The interval of a temporal difference, which spans two probe frames.
_JITTER_FRAME_PERIODS = 0.55
_UNIT_SCALES = (1.0, 1.0)
_INITIAL_SCALES = (_UNIT_SCALES, (0.8, 0.8), (1.25, 1.25))
_MIN_OVERLAP_EXTENT = 0.05
_MIN_OVERLAP_PIXELS = 8
_SHARP_SIGMA_PIXELS = 0.6
_BLURRED_SIGMA_PIXELS = 1.2
_TONE_RESIDUAL_GRAY_LEVELS = 8
_REGISTRATION_SIGMAS_PIXELS = (3.0, 2.0, 1.0)
_REGISTRATION_STEPS_PER_SIGMA = 4
_MIN_REGISTRATION_GAIN = 0.1
_MAX_REGISTRATION_STEP = 0.08
_MAX_SHIFT = 0.25
_MAX_SCALE = 4


class Thumbnails(NamedTuple):
    """Consecutive frames of a video, as small grayscale images.

    Attributes:
        times: Strictly increasing timestamps in seconds, of shape [T].
        images: A float32 array of shape [T, 64, 64].
    """

    times: np.ndarray
    images: np.ndarray

    @property
    def period_seconds(self) -> float:
        """The median interval between frames."""
        return float(np.median(np.diff(self.times)))


class PixelMatch(NamedTuple):
    """The result of pixel verification. Instances are ordered by `score`.

    Attributes:
        score: The correlation of the two videos' high-frequency temporal differences.
        overlap_fractions: The fraction of the shorter video's frame that the longer shows, and
            vice versa.
        is_resampled: Whether the videos have different frame rates.
        mapping: The mapping from the shorter video to the longer.
    """

    score: float
    overlap_fractions: tuple[float, float] = (1.0, 1.0)
    is_resampled: bool = False
    mapping: FrameMapping = FrameMapping()


NO_MATCH = PixelMatch(0.0)


class _Transform(NamedTuple):
    """Maps source coordinates to target coordinates. Each field has shape [2], for y and x."""

    scales: np.ndarray
    shifts: np.ndarray


def read_thumbnails(entry: Entry) -> Thumbnails:
    """Decodes a video into thumbnails, at up to 64 frames per second.

    Args:
        entry: The file and the time range to decode.
    """
    times: list[float] = []
    images = []
    with open_reader(entry) as reader:
        for frame in reader.iter_frames(2 * _THUMBNAIL_SIZE):
            if not times or abs(frame.time - times[-1]) >= 1 / _MAX_FPS:
                image = Image.fromarray(frame.render()).convert("L")
                size = _THUMBNAIL_SIZE, _THUMBNAIL_SIZE
                images.append(image.resize(size, Image.Resampling.BILINEAR))
                times.append(frame.time)
    return Thumbnails(make_strictly_increasing(times), np.array(images, np.float32))


def verify_frames(shorter: Thumbnails, longer: Thumbnails, alignment: Alignment) -> PixelMatch:
    """Compares the fine temporal changes of two aligned segments.

    A frame rate conversion drops or repeats frames, so the frames of the video with the lower rate
    are searched for in the other.

    Args:
        shorter: A segment of the shorter video.
        longer: The corresponding segment of the longer video, with a margin at both ends.
        alignment: The alignment of the two videos' motion.
    """
    if min(len(shorter.times), len(longer.times)) < _MIN_FRAME_COUNT:
        return NO_MATCH
    period_ratio = longer.period_seconds / alignment.rate / shorter.period_seconds
    is_resampled = abs(period_ratio - 1) > THRESHOLDS.max_frame_rate_deviation
    if period_ratio < 1 or not is_resampled:
        return _find_best_match(shorter, longer, alignment)._replace(is_resampled=is_resampled)
    mapped_times = (longer.times - alignment.start_seconds) / alignment.rate
    is_shared = (mapped_times >= shorter.times[0]) & (mapped_times <= shorter.times[-1])
    if not is_shared.any():
        return NO_MATCH
    inverse_alignment = alignment._replace(
        start_seconds=-alignment.start_seconds / alignment.rate,
        rate=1 / alignment.rate,
        content_scales=(1 / alignment.content_scales[0], 1 / alignment.content_scales[1]),
    )
    shared_segment = Thumbnails(longer.times[is_shared], longer.images[is_shared])
    match = _find_best_match(shared_segment, shorter, inverse_alignment)
    return PixelMatch(
        match.score, match.overlap_fractions[::-1], is_resampled, match.mapping.invert()
    )


def _find_best_match(source: Thumbnails, target: Thumbnails, alignment: Alignment) -> PixelMatch:
    """Compares the frames unregistered, and then registered from several initial scales."""
    time_bins = (source.times - source.times[0]) // (_DIFFERENCE_SECONDS / 2)
    probe_indices = np.unique(time_bins, return_index=True)[1]
    if len(probe_indices) < _MIN_FRAME_COUNT:
        return NO_MATCH
    mapped_times = alignment.start_seconds + source.times[probe_indices] * alignment.rate
    source_images = source.images[probe_indices]
    target_images = target.images[:, :, ::-1] if alignment.is_mirrored else target.images
    frame_boundaries = (target.times[1:] + target.times[:-1]) / 2
    # A copy preserves timing, so a single offset must fit every frame, to within one frame.
    offsets = np.arange(-_MAX_OFFSET_SECONDS, _MAX_OFFSET_SECONDS, _OFFSET_STEP_SECONDS)
    jitter = target.period_seconds * _JITTER_FRAME_PERIODS
    candidate_indices = frame_boundaries.searchsorted(
        mapped_times[:, None] + offsets[:, None, None] + np.array([-jitter, 0, jitter])
    )

    def compare_with_transform(transform: _Transform) -> PixelMatch:
        match = _compare_frames(
            source_images, target_images, candidate_indices, transform=transform
        )
        signs = 1, -1 if alignment.is_mirrored else 1
        scales, shifts = (tuple((values * signs).tolist()) for values in transform)
        return match._replace(
            mapping=FrameMapping(float(alignment.start_seconds), alignment.rate, scales, shifts)
        )

    best_match = compare_with_transform(_Transform(np.ones(2), np.zeros(2)))
    if alignment.content_scales != _UNIT_SCALES:
        border_transform = _Transform(np.array(alignment.content_scales), np.zeros(2))
        best_match = max(best_match, compare_with_transform(border_transform))
    source_mean = source_images.mean(0)
    target_mean = target_images[np.unique(candidate_indices)].mean(0)
    for scales in dict.fromkeys([alignment.content_scales, *_INITIAL_SCALES]):
        if best_match.score < THRESHOLDS.conclusive_pixel_score:
            transform = _register_images(source_mean, target_mean, np.array(scales))
            best_match = max(best_match, compare_with_transform(transform))
    return best_match


def _compare_frames(
    source_images: np.ndarray,
    target_images: np.ndarray,
    candidate_indices: np.ndarray,
    *,
    transform: _Transform,
) -> PixelMatch:
    """Correlates the temporal differences of two sequences, at their best time offset.

    Args:
        source_images: Thumbnails of shape [Ts, 64, 64].
        target_images: Thumbnails of shape [Tt, 64, 64].
        candidate_indices: The target frames that each source frame may match at each offset, of
            shape [offsets, Ts, 3].
        transform: The spatial registration of the two sequences.
    """
    # Both sequences are resampled to the lower of the two resolutions, within their overlap.
    scales, shifts = transform
    low, high = np.clip([(-0.5 - shifts) / scales, (0.5 - shifts) / scales], -0.5, 0.5)
    extents = (high - low).clip(_MIN_OVERLAP_EXTENT)
    centers = (high + low) / 2
    shape = np.rint(_THUMBNAIL_SIZE * extents * np.minimum(scales, 1)).astype(int)
    shape = shape.clip(_MIN_OVERLAP_PIXELS)
    source_crops, source_detail = _extract_detail(
        source_images, extents=extents, centers=centers, shape=shape
    )
    target_crops, target_detail = _extract_detail(
        target_images, extents=extents * scales, centers=centers * scales + shifts, shape=shape
    )
    source_detail = source_detail - source_detail.mean(0)
    target_detail = target_detail - target_detail[np.unique(candidate_indices)].mean(0)

    similarities = source_detail @ target_detail.T / (np.linalg.norm(target_detail, axis=1) + 1e-6)
    source_indices = np.arange(len(source_detail))
    candidate_scores = similarities[source_indices[:, None], candidate_indices]
    offset_index = candidate_scores.max(2).sum(1).argmax()
    best_candidates = candidate_scores[offset_index].argmax(1)
    matched_indices = candidate_indices[offset_index, source_indices, best_candidates]

    source_changes = _compute_compressed_changes(source_detail)
    target_changes = _compute_compressed_changes(target_detail[matched_indices])
    norm_product = np.linalg.norm(source_changes) * np.linalg.norm(target_changes)
    correlation = float((source_changes * target_changes).sum() / (norm_product + 1e-6))
    score = correlation if _has_same_scene(source_crops, target_crops[matched_indices]) else 0.0
    return PixelMatch(score, (float(extents.prod()), float((extents * scales).prod())))


def _compute_compressed_changes(detail: np.ndarray) -> np.ndarray:
    """Returns about the square root of each change, so that one strong edge cannot dominate."""
    changes = detail[2:] - detail[:-2]
    return changes / np.sqrt(np.abs(changes) + 2)


def _has_same_scene(source_images: np.ndarray, target_images: np.ndarray) -> bool:
    """Returns False if the shared motion is only a clock or an inset beside differing content."""
    source_images = source_images[:, 1:-1, 1:-1]
    target_images = target_images[:, 1:-1, 1:-1]
    shared_std = np.minimum(source_images.std(0), target_images.std(0))
    moving_fraction = np.mean(shared_std > THRESHOLDS.moving_pixel_gray_levels)
    # Fits a quadratic tone curve between the mean frames.
    source_mean = source_images.mean(0).ravel()
    design_matrix = np.vander(target_images.mean(0).ravel(), 3) / [255, 1, 1 / 255]
    coefficients = fit_robust_regression(design_matrix, source_mean, _TONE_RESIDUAL_GRAY_LEVELS)
    residuals = np.abs(coefficients @ design_matrix.T - source_mean)
    differing_fraction = np.mean(residuals > THRESHOLDS.differing_pixel_gray_levels)
    return bool(
        moving_fraction >= THRESHOLDS.min_moving_fraction
        and differing_fraction <= THRESHOLDS.max_differing_fraction
        and differing_fraction <= THRESHOLDS.max_differing_to_moving_ratio * moving_fraction
    )


def _make_resampling_matrix(extent: float, center: float, size: int, *, sigma: float) -> np.ndarray:
    """Returns Gaussian weights of shape [size, 64] that resample an interval of one axis."""
    sample_centers = ((np.arange(size) + 0.5) / size - 0.5) * extent + center
    distances = (sample_centers[:, None] - _PIXEL_CENTERS) * size / extent / sigma
    weights = np.exp(-np.square(distances) / 2) + 1e-30
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _resample_images(
    images: np.ndarray, *, extents: np.ndarray, centers: np.ndarray, shape: np.ndarray, sigma: float
) -> np.ndarray:
    """Crops [..., 64, 64] images, and resizes them to `shape` with a blur of `sigma` pixels."""
    row_matrix, column_matrix = (
        _make_resampling_matrix(extent, center, size, sigma=sigma)
        for extent, center, size in zip(extents, centers, shape, strict=True)
    )
    return row_matrix @ images @ column_matrix.T


def _extract_detail(
    images: np.ndarray, *, extents: np.ndarray, centers: np.ndarray, shape: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns crops of shape [T, H, W], and their difference of Gaussians, of shape [T, H * W]."""
    sharp, blurred = (
        _resample_images(images, extents=extents, centers=centers, shape=shape, sigma=sigma)
        for sigma in (_SHARP_SIGMA_PIXELS, _BLURRED_SIGMA_PIXELS)
    )
    return sharp, (sharp - blurred).reshape(len(images), -1)


def _register_images(source: np.ndarray, target: np.ndarray, scales: np.ndarray) -> _Transform:
    """Estimates the transform between two [64, 64] images, coarse to fine, from initial scales."""
    shifts = np.zeros(2)
    shape = np.full(2, _THUMBNAIL_SIZE)
    for sigma in np.repeat(_REGISTRATION_SIGMAS_PIXELS, _REGISTRATION_STEPS_PER_SIGMA):
        reference = _resample_images(
            source, extents=np.ones(2), centers=np.zeros(2), shape=shape, sigma=sigma
        )
        warped = _resample_images(target, extents=scales, centers=shifts, shape=shape, sigma=sigma)
        gradient_y, gradient_x = (gradient * _THUMBNAIL_SIZE for gradient in np.gradient(warped))
        max_coordinate = 0.5 - sigma / _THUMBNAIL_SIZE
        is_inside = np.abs(_PIXEL_CENTERS * scales[:, None] + shifts[:, None]) < max_coordinate
        is_inside &= np.abs(_PIXEL_CENTERS) < max_coordinate
        mask = is_inside[0][:, None] & is_inside[1]
        # The unknowns are two scale updates, two shift updates, a gain and a bias.
        regressors = [
            gradient_y * _PIXEL_CENTERS[:, None],
            gradient_x * _PIXEL_CENTERS,
            gradient_y,
            gradient_x,
            warped,
            np.ones_like(warped),
        ]
        design_matrix = np.stack(regressors, -1)[mask]
        coefficients = fit_robust_regression(design_matrix, reference[mask], 4 * sigma**2)
        updates = coefficients[:4] / max(coefficients[4], _MIN_REGISTRATION_GAIN)
        updates = updates.clip(-_MAX_REGISTRATION_STEP, _MAX_REGISTRATION_STEP)
        shifts = (shifts + updates[2:] * scales).clip(-_MAX_SHIFT, _MAX_SHIFT)
        scales = (scales * (1 + updates[:2])).clip(1 / _MAX_SCALE, _MAX_SCALE)
    return _Transform(scales, shifts)
