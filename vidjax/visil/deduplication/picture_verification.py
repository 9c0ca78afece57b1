"""Verifies, frame by frame, that deleting one file loses no picture that another file lacks."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from data_pipelines.metadata import Entry
from vidjax.visil.deduplication.difference_model import DifferenceModel
from vidjax.visil.deduplication.frame_matching import (
    FrameMapping,
    FramePair,
    get_overlap_sizes,
    iter_frame_pairs,
    resample_overlap,
)
from vidjax.visil.deduplication.frame_sample import FrameSample, limit_size
from vidjax.visil.deduplication.image_filters import blur_images, convert_to_ycbcr
from vidjax.visil.deduplication.thresholds import THRESHOLDS
from vidjax.visil.deduplication.watermarks import find_watermarks, is_on_slide

_MAX_SHORT_SIDE_PIXELS = 540
_EDGE_PIXELS = 3
_MAX_WINDOW_FRAME_COUNT = 4
_MAX_WINDOW_SECONDS = 0.25


class PictureComparison:
    """What a sample of frames reveals about the difference of a source video from a target video.

    Attributes:
        mapping: The mapping from the source to the target.
        size: The height and width at which frames are compared.
        model: The tolerated differences.
        differing_mask: Where the content differs in any sampled frame, of shape `size`.
        watermark_mask: Where only the source has a watermark, of shape `size`.
        margin_content_fraction: The mean fraction of the source that the target has cropped away.
        has_extra_color: Whether the source has color and the target is nearly grayscale.
    """

    def __init__(self, sample: FrameSample) -> None:
        """Analyzes a pair of videos.

        Args:
            sample: Corresponding frames of the two videos.
        """
        self.mapping = sample.mapping
        smaller_size = min(get_overlap_sizes(sample.pairs[0], self.mapping), key=math.prod)
        self.size = limit_size(smaller_size, _MAX_SHORT_SIDE_PIXELS)
        source, target = sample.resample_planes(self.size)
        self.model = DifferenceModel.fit(source, target)
        deviations = self.model.compute_deviations(source, target)
        self.differing_mask = deviations.max(0) > 1
        self.watermark_mask = find_watermarks(source[0], target[0], deviations)
        self._ignores_watermarks = self.watermark_mask.any() and not is_on_slide(
            target[0], self.watermark_mask
        )
        source_chroma, target_chroma = (_measure_chroma(planes) for planes in (source, target))
        self.has_extra_color = source_chroma > THRESHOLDS.min_chroma_ratio * target_chroma + 1
        self.margin_content_fraction = float(
            np.mean([_measure_margin_content(pair.source, self.mapping) for pair in sample.pairs])
        )
        self._mean_lumas = source[0].mean(0), target[0].mean(0)

    def measure_deviation(self, window: Sequence[FramePair]) -> float:
        """Returns the largest deviation in the mean of a few consecutive frames.

        Averaging suppresses noise and dither. Above 1, the content differs.

        Args:
            window: Consecutive source frames, with their target frames.
        """
        _, source_frames, target_frames = zip(*window, strict=True)
        images = resample_overlap(
            _average_frames(source_frames), _average_frames(target_frames), self.mapping, self.size
        )
        source, target = map(convert_to_ycbcr, images)
        _, first_target = resample_overlap(*window[0][1:], self.mapping, self.size)
        motion = target[0] - convert_to_ycbcr(first_target)[0]
        deviations = self.model.compute_deviations(source, target, motion)
        if self._ignores_watermarks:
            # A watermark is constant, so the source changes there no more than the target does.
            source_change, target_change = (
                np.abs(planes[0] - mean)
                for planes, mean in zip((source, target), self._mean_lumas, strict=True)
            )
            excess = blur_images(source_change - target_change, 2) / self.model.tolerances[0, -1]
            deviations = np.where(self.watermark_mask, np.minimum(deviations, excess), deviations)
        if any(self.mapping.shifts):  # Resampling blends a border into the outermost pixels.
            deviations = deviations[_EDGE_PIXELS:-_EDGE_PIXELS, _EDGE_PIXELS:-_EDGE_PIXELS]
        return float(deviations.max(initial=0))


def compare_pictures(kept: Entry, other: Entry, comparison: PictureComparison) -> str | None:
    """Compares every frame of `other` with `kept`, and stops at the first difference in content.

    Args:
        kept: The file to keep.
        other: The file to delete.
        comparison: The comparison of `other`, as the source, with `kept`.

    Returns:
        None if `kept` shows everything that `other` does. Otherwise, the reason.

    Raises:
        UnreadableVideoError: If either file does not decode.
    """
    if comparison.has_extra_color:
        return "it has color that the first file lacks"
    mapping = comparison.mapping
    pairs = iter_frame_pairs(other, kept, mapping, short_side=_MAX_SHORT_SIDE_PIXELS)
    for window in _iter_windows(pairs):
        time = f"{window[0].time:.1f} s"
        if (
            _measure_margin_content(window[0].source, mapping)
            > THRESHOLDS.max_margin_content_fraction
        ):
            return f"it shows margins that the first file has cropped, at {time}"
        if comparison.measure_deviation(window) > 1:
            return f"its picture differs from the first file's at {time}"
    return None


def _measure_margin_content(image: np.ndarray, mapping: FrameMapping) -> float:
    """Returns the fraction of a source frame that the target lacks, excluding plain borders."""
    tolerance = np.maximum(THRESHOLDS.max_cropped_fraction * np.array(image.shape[:2]), 2)
    bounds = (mapping.get_overlap() + 0.5) * image.shape[:2] + [-tolerance, tolerance]
    (top, left), (bottom, right) = bounds.round().clip(0).astype(int)
    margins = image[:top], image[bottom:], image[:, :left], image[:, right:]
    content_pixel_count = 0
    for margin in margins:
        if margin.size:
            luma = blur_images(convert_to_ycbcr(margin)[0])
            is_content = np.abs(luma - np.median(luma)) > THRESHOLDS.min_margin_content_gray_levels
            content_pixel_count += int(is_content.sum())
    return content_pixel_count / image[..., 0].size


def _iter_windows(pairs: Iterable[FramePair]) -> Iterator[Sequence[FramePair]]:
    """Groups consecutive frames. A frame that is displayed for long is its own window."""
    window: list[FramePair] = []
    for pair in pairs:
        if window and (
            len(window) == _MAX_WINDOW_FRAME_COUNT
            or pair.time - window[0].time > _MAX_WINDOW_SECONDS
        ):
            yield window
            window = []
        window.append(pair)
    yield window


def _average_frames(frames: Sequence[np.ndarray]) -> np.ndarray:
    total = np.sum(frames, axis=0, dtype=np.uint16)
    return ((total + len(frames) // 2) // len(frames)).astype(np.uint8)


def _measure_chroma(planes: np.ndarray) -> float:
    """Returns the spatial variation of the chroma, so that neither a tint nor dither is color."""
    return float(blur_images(planes[1:, :, ::2, ::2]).std((2, 3)).mean())
