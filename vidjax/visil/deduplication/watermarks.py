"""Finds the watermarks that one video adds to another, and distinguishes them from content.

A watermark is present from start to end, is small, and is either near a corner or translucent.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from vidjax.visil.deduplication.image_filters import blur_images, compute_local_range, dilate_images
from vidjax.visil.deduplication.thresholds import THRESHOLDS

_Box = tuple[slice, slice]

_MERGE_RADIUS_FRACTION = 0.03  # Joins the letters and words of one text.
_BLUR_RADIUS_PIXELS = 3
_FLAT_RANGE_GRAY_LEVELS = 4
_MIN_PATCH_CONTRAST_GRAY_LEVELS = 32
_MIN_FLAT_FRACTION = 0.4
_MIN_SLIDE_BACKGROUND_FRACTION = 1 / 3
_MAX_BORDER_GRAY_LEVEL = 24
_STROKE_BLUR_PASS_COUNT = 6
_MIN_STROKE_CONTRAST_RATIO = 0.6
_MIN_STROKE_PIXEL_COUNT = 4


def find_watermarks(source: np.ndarray, target: np.ndarray, deviations: np.ndarray) -> np.ndarray:
    """Returns a boolean mask of shape [H, W] that covers the watermarks that only `source` has.

    Args:
        source: Luma frames from all of a video, of shape [N, H, W].
        target: The corresponding frames of another video, of the same shape.
        deviations: The result of `DifferenceModel.compute_deviations`, of shape [N, H, W].
    """
    median_deviations = np.median(deviations, axis=0)
    is_persistent = median_deviations > THRESHOLDS.min_watermark_deviation
    radius = max(round(_MERGE_RADIUS_FRACTION * min(is_persistent.shape)), 2)
    mask = np.zeros_like(is_persistent)
    full_frame = slice(0, mask.shape[0]), slice(0, mask.shape[1])
    for box in _iter_boxes(dilate_images(is_persistent, radius), full_frame):
        if median_deviations[box].max() <= 1:
            continue
        source_area, target_area = source[:, *box], target[:, *box]
        is_graphic = _is_graphic(target_area)
        is_positioned = _is_near_corner(box, mask.shape, radius, is_graphic=is_graphic)
        is_translucent = not is_graphic and _is_translucent(
            source_area, target_area, is_persistent[box]
        )
        if (is_positioned or is_translucent) and _is_added(
            source_area, target_area, radius, is_graphic=is_graphic
        ):
            mask[box] = True
    return mask if mask.mean() <= THRESHOLDS.max_watermark_area_fraction else np.zeros_like(mask)


def is_on_slide(target: np.ndarray, mask: np.ndarray) -> bool:
    """Returns whether overlays are on a plain area of a slide, where they may be titles or notes.

    Args:
        target: Luma frames without the overlays, of shape [N, H, W].
        mask: The result of `find_watermarks`, of shape [H, W].
    """
    if not mask.any() or not _is_graphic(target[:, mask]):
        return False
    is_nonblack = target.max(0) > _MAX_BORDER_GRAY_LEVEL
    rows, columns = (
        np.maximum.accumulate(line_mask) & np.maximum.accumulate(line_mask[::-1])[::-1]
        for line_mask in (is_nonblack.any(1), is_nonblack.any(0))
    )
    content = target[:, rows][:, :, columns]  # Black borders are not a slide's background.
    histogram, _ = np.histogram(content, 256, (0, 256))
    background_pixel_count = np.convolve(histogram, np.ones(2 * _FLAT_RANGE_GRAY_LEVELS)).max()
    return bool(background_pixel_count > _MIN_SLIDE_BACKGROUND_FRACTION * content.size)


def _iter_boxes(mask: np.ndarray, box: _Box) -> Iterator[_Box]:
    """Yields the bounding boxes of the regions that empty rows and columns separate."""
    runs = []
    for axis, bounds in enumerate(box):
        edges = np.flatnonzero(np.diff(mask[box].any(1 - axis), prepend=False, append=False))
        runs.append([slice(*pair) for pair in (edges + bounds.start).reshape(-1, 2).tolist()])
    for inner_box in itertools.product(runs[0], runs[1]):
        yield from [box] if inner_box == box else _iter_boxes(mask, inner_box)


def _is_graphic(frames: np.ndarray) -> bool:
    """Returns whether an area is mostly one constant color, as on a slide or a screen."""
    return bool(
        np.mean(np.abs(frames - np.median(frames)) < _FLAT_RANGE_GRAY_LEVELS) > _MIN_FLAT_FRACTION
    )


def _is_near_corner(box: _Box, size: tuple[int, ...], padding: int, *, is_graphic: bool) -> bool:
    """Returns whether a box is at the top or bottom, and is not centered as a subtitle is."""
    (top, bottom), (left, right) = (
        np.array([bounds.start + padding, bounds.stop - padding]) / length
        for bounds, length in zip(box, size, strict=True)
    )
    max_depth = THRESHOLDS.max_watermark_depth_fractions[is_graphic]
    is_centered = abs((left + right) / 2 - 0.5) < THRESHOLDS.min_watermark_center_distance
    return bool(min(bottom, 1 - top) <= max_depth and not is_centered)


def _is_translucent(source: np.ndarray, target: np.ndarray, is_covered: np.ndarray) -> bool:
    """Returns whether the covered pixels are only partly blended toward white or black."""
    source, target = source[:, is_covered], target[:, is_covered]
    opacities = np.abs(source - target) / (np.where(source > target, 255 - target, target) + 8)
    return bool(np.quantile(opacities, 0.95) < THRESHOLDS.max_translucent_opacity)


def _is_solid_patch(image: np.ndarray, padding: int) -> bool:
    """Returns whether an area has one color inside its `padding`, and other colors at its edge."""
    inset = padding + _BLUR_RADIUS_PIXELS
    interior = image[inset:-inset, inset:-inset]
    if not interior.size:
        return False
    edge = np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]])
    color = np.median(interior)
    return bool(
        np.quantile(np.abs(interior - color), 0.8) < 2 * _FLAT_RANGE_GRAY_LEVELS
        and np.median(np.abs(edge - color)) > _MIN_PATCH_CONTRAST_GRAY_LEVELS
    )


def _is_added(source: np.ndarray, target: np.ndarray, padding: int, *, is_graphic: bool) -> bool:
    """Returns whether the outline of the difference is in `source`, and replaces no other text."""
    source, target = source.mean(0), target.mean(0)
    is_source_patch, is_target_patch = (_is_solid_patch(x, padding) for x in (source, target))
    if is_source_patch or is_target_patch:
        return not is_target_patch
    source_edges, target_edges, difference_edges = (
        compute_local_range(image, 1) for image in (source, target, (source - target) / 2 + 128)
    )
    is_outline = difference_edges >= np.quantile(difference_edges, 0.98) / 2
    added_fraction = np.mean(source_edges[is_outline] > target_edges[is_outline])
    # Text that replaces or continues other text is content, such as the digit of a page number.
    text_level = source.flat[np.abs(source - target).argmax()]
    level_distances = np.abs(target - text_level)
    is_text = level_distances < 0.3 * np.median(level_distances)
    if not is_graphic:  # A camera's picture has that gray level too, but rarely in thin strokes.
        source_contrasts, target_contrasts = (
            np.sign(text_level - np.median(target))
            * (image - blur_images(image, _STROKE_BLUR_PASS_COUNT))
            for image in (source, target)
        )
        is_text &= (
            target_contrasts > _MIN_STROKE_CONTRAST_RATIO * source_contrasts[is_outline].max()
        )
    has_other_text = is_text.sum() >= (1 if is_graphic else _MIN_STROKE_PIXEL_COUNT)
    return bool(added_fraction >= THRESHOLDS.min_added_outline_fraction and not has_other_text)
