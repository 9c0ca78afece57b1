"""Samples corresponding frames from two files, and registers them to a fraction of a pixel."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_pipelines.decoding.base import Size
from data_pipelines.metadata import Entry
from vidjax.visil.deduplication.frame_matching import (
    FrameMapping,
    FramePair,
    get_overlap_sizes,
    iter_frame_pairs,
    resample_overlap,
)
from vidjax.visil.deduplication.image_filters import (
    blur_images,
    convert_to_ycbcr,
    fit_robust_regression,
)

_SAMPLE_FRAME_COUNT = 8
_MAX_SEQUENTIAL_SECONDS = 30  # In a longer video, seeking is faster than decoding every frame.
_MAX_SHORT_SIDE_PIXELS = 2160
_REGISTRATION_SHORT_SIDES_PIXELS = (64, 128, 128, 360)
_REGISTRATION_FRAME_COUNT = 3
_MAX_REGISTRATION_ROW_COUNT = 20_000
_MAX_IDENTITY_ERROR_PIXELS = 0.15


class FrameSample(NamedTuple):
    """Corresponding frames of a source video and a target video.

    Attributes:
        pairs: The frames, evenly spaced in time.
        mapping: The precise mapping from the source to the target.
    """

    pairs: Sequence[FramePair]
    mapping: FrameMapping

    def invert(self) -> "FrameSample":
        """Returns the sample with the source and the target exchanged."""
        pairs = [
            FramePair(self.mapping.map_time(time), target, source)
            for time, source, target in self.pairs
        ]
        return FrameSample(pairs, self.mapping.invert())

    def resample_planes(self, size: Size) -> tuple[np.ndarray, np.ndarray]:
        """Returns the shared area of the source frames and of the target frames, in YCbCr.

        Args:
            size: The height and width of the results, whose shape is [3, N, *size].
        """
        images = [resample_overlap(*pair[1:], self.mapping, size) for pair in self.pairs]
        source_planes, target_planes = (
            convert_to_ycbcr(np.array(x)) for x in zip(*images, strict=True)
        )
        return source_planes, target_planes


def read_frame_sample(
    source: Entry, target: Entry, mapping: FrameMapping, duration_seconds: float
) -> FrameSample:
    """Decodes a few corresponding frames, and refines `mapping` on them.

    Args:
        source: The source file.
        target: The target file.
        mapping: An approximate mapping from `source` to `target`.
        duration_seconds: The source's duration.

    Raises:
        UnreadableVideoError: If either file does not decode.
    """
    interval_seconds = duration_seconds / _SAMPLE_FRAME_COUNT
    ranges = [source]
    if duration_seconds > _MAX_SEQUENTIAL_SECONDS:
        starts = np.arange(_SAMPLE_FRAME_COUNT) * interval_seconds
        ranges = [dataclasses.replace(source, start=start) for start in starts.tolist()]
    pairs: list[FramePair] = []
    for entry in ranges:
        range_pairs = iter_frame_pairs(
            entry,
            target,
            mapping,
            short_side=_MAX_SHORT_SIDE_PIXELS,
            interval_seconds=interval_seconds,
        )
        pairs += itertools.islice(range_pairs, _SAMPLE_FRAME_COUNT // len(ranges))
    return FrameSample(pairs, _refine_mapping(pairs, mapping))


def limit_size(size: Size, short_side: int) -> Size:
    """Returns `size`, scaled down if its shorter side exceeds `short_side`.

    Args:
        size: A height and width.
        short_side: The maximum length of the shorter side.
    """
    factor = min(short_side / min(size), 1)
    return round(size[0] * factor), round(size[1] * factor)


def _refine_mapping(pairs: Sequence[FramePair], mapping: FrameMapping) -> FrameMapping:
    """Takes Gauss-Newton steps on the scales and the shifts, from coarse to fine."""
    pairs = pairs[:: -(-len(pairs) // _REGISTRATION_FRAME_COUNT)]
    for short_side in _REGISTRATION_SHORT_SIDES_PIXELS:
        size = limit_size(min(get_overlap_sizes(pairs[0], mapping), key=math.prod), short_side)
        source, target = (
            blur_images(planes[0], 2)
            for planes in FrameSample(pairs, mapping).resample_planes(size)
        )
        low, high = mapping.get_overlap()
        y, x = (np.linspace(low[axis], high[axis], size[axis]) for axis in range(2))
        gradient_y, gradient_x = np.gradient(target, y[1] - y[0], x[1] - x[0], axis=(1, 2))
        regressors = [gradient_y * y[:, None], gradient_x * x, gradient_y, gradient_x]
        regressors += [target, np.ones_like(target), source]
        step = source.size // _MAX_REGISTRATION_ROW_COUNT | 1
        rows = np.stack([values[:, 2:-2, 2:-2].ravel()[::step] for values in regressors], 1)
        coefficients = fit_robust_regression(rows[:, :-1], rows[:, -1], 3)
        updates = (coefficients[:4] / max(coefficients[4], 0.1)).clip(-0.02, 0.02)
        y_scale, x_scale = (mapping.scales * (1 + updates[:2])).tolist()
        y_shift, x_shift = (mapping.shifts + updates[2:] * mapping.scales).tolist()
        mapping = mapping._replace(scales=(y_scale, x_scale), shifts=(y_shift, x_shift))
    # Most copies have the same framing, and resampling them would only blur them.
    errors = (np.abs(np.abs(mapping.scales) - 1) / 2 + np.abs(mapping.shifts)) * size
    if errors.max() > _MAX_IDENTITY_ERROR_PIXELS:
        return mapping
    return mapping._replace(scales=(1.0, math.copysign(1, x_scale)), shifts=(0.0, 0.0))
