"""Decides which of two copies has more of the picture's real detail, from their cross-spectrum.

Every lossy encoder attenuates the middle frequencies, whereas dither and block edges add energy
mostly above them. So the file with more energy there is closer to the original, unless its excess
has the signature of added noise or of sharpening.
"""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from vidjax.visil.deduplication.frame_matching import get_overlap_sizes, resample_overlap
from vidjax.visil.deduplication.frame_sample import FrameSample
from vidjax.visil.deduplication.image_filters import convert_to_ycbcr
from vidjax.visil.deduplication.thresholds import THRESHOLDS

_TILE_SIZE = 32
_MAX_TILES_PER_FRAME = 400
_BAND_EDGES = (0.05, 0.15, 0.3, 0.5, 0.75, 1.001)  # Fractions of the lower Nyquist frequency.
_LOW, _LOW_MIDDLE, _MIDDLE, _HIGH, _TOP = range(len(_BAND_EDGES) - 1)
_ATTENUATION_WEIGHTS = np.array([1, 1, 0.5, 0, 0])
_MIN_POWER = 1e-3


class Preference(NamedTuple):
    """Which of two files is better.

    Attributes:
        margin: Positive if the first is better, negative if the second is, and 0 for a tie.
        is_certain: Whether the evidence is clear and consistent.
    """

    margin: float
    is_certain: bool

    def invert(self) -> "Preference":
        """Returns the preference with the files exchanged."""
        return Preference(-self.margin, self.is_certain)


TIE = Preference(0.0, is_certain=False)


class _CrossSpectrum(NamedTuple):
    """The spectra of two videos' corresponding tiles.

    Attributes:
        first: The first video's power, of shape [bands, tiles].
        second: The second video's power, of the same shape.
        cross: Their cross power, of the same shape.
        contrast_ratio: The first video's contrast divided by the second's.
        size_ratio: The first video's side length divided by the second's.
    """

    first: np.ndarray
    second: np.ndarray
    cross: np.ndarray
    contrast_ratio: float
    size_ratio: float

    @property
    def residual(self) -> np.ndarray:
        return np.maximum(self.first + self.second - 2 * self.cross, _MIN_POWER)

    def invert(self) -> "_CrossSpectrum":
        return _CrossSpectrum(
            self.second, self.first, self.cross, 1 / self.contrast_ratio, 1 / self.size_ratio
        )

    def sum_tiles(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the three powers per band, at equal contrast, since contrast is not detail."""
        first, second, cross = self.first.sum(1), self.second.sum(1), self.cross.sum(1)
        # A change in contrast scales both the tiles' means and the lowest band.
        gain = float(np.median([1, self.contrast_ratio, np.sqrt(first[_LOW] / second[_LOW])]))
        if abs(math.log(self.contrast_ratio)) < THRESHOLDS.min_contrast_change:
            gain = 1.0
        return first, gain**2 * second, gain * cross.clip(_MIN_POWER)


def compare_detail(sample: FrameSample, excluded_mask: np.ndarray) -> Preference:
    """Returns whether the source has more real detail than the target.

    Args:
        sample: Corresponding frames of the two videos.
        excluded_mask: A boolean array of shape [H, W] that spans the shared area, and is True where
            the content differs.
    """
    spectrum = _compute_cross_spectrum(sample, excluded_mask)
    if spectrum is None:
        return TIE
    for detect_artifacts in _detect_noise, _detect_sharpening:
        if preference := detect_artifacts(spectrum):
            return preference
        if preference := detect_artifacts(spectrum.invert()):
            return preference.invert()

    source_power, target_power, _ = spectrum.sum_tiles()
    log_ratios = np.log(source_power / target_power)
    size_ratio = spectrum.size_ratio
    margin = float(log_ratios @ _ATTENUATION_WEIGHTS)
    if max(size_ratio, 1 / size_ratio) < THRESHOLDS.min_resolution_ratio:
        return Preference(margin, abs(margin) >= THRESHOLDS.min_certain_margin)
    # Downscaling removes the top band. If the larger file has no more there, it is upscaled.
    min_log_ratio = math.copysign(THRESHOLDS.min_downscaling_log_ratio, size_ratio - 1)
    resolution_margin = THRESHOLDS.resolution_weight * float(log_ratios[_TOP] - min_log_ratio)
    is_consistent = margin * resolution_margin >= 0 or abs(margin) < abs(resolution_margin) / 2
    margin += resolution_margin
    return Preference(margin, is_consistent and abs(margin) >= THRESHOLDS.min_certain_margin)


def _detect_noise(spectrum: _CrossSpectrum) -> Preference | None:
    """Prefers the second video if the first is the second plus a uniform, independent signal."""
    excess = spectrum.first - spectrum.second
    residual = spectrum.residual
    high_residual = residual[_HIGH]
    # An independent signal adds as much power as the residual has. Amplified detail adds more.
    excess_error = np.median(excess[_HIGH] / high_residual) - 1
    # An original with grain also has more of the structure that both videos share.
    structure_excess = float(excess[:_MIDDLE].sum() / residual[:_MIDDLE].sum())
    is_certain = structure_excess < THRESHOLDS.max_certain_structure_excess
    # Encoding a noisy copy also removes some detail, which offsets a part of the excess.
    min_excess_error = -THRESHOLDS.max_noise_excess_error * (2 if is_certain else 1)
    is_noise = (
        np.median(high_residual) > THRESHOLDS.min_noise_gray_levels**2
        and np.quantile(high_residual, 0.25)
        > THRESHOLDS.min_noise_uniformity * high_residual.mean()
        and min_excess_error < excess_error < THRESHOLDS.max_noise_excess_error
        and structure_excess < THRESHOLDS.max_structure_excess
    )
    return Preference(-THRESHOLDS.large_margin, is_certain) if is_noise else None


def _detect_sharpening(spectrum: _CrossSpectrum) -> Preference | None:
    """Prefers the second video if the first is the second with its high frequencies amplified.

    A blurred copy has the same relation to its original. But the gain of a sharpening filter levels
    off, whereas the loss of a blur keeps growing with the frequency. Quantization also weakens
    sharp edges, but its gain does not grow, and it adds an independent error.
    """
    first, second, cross = spectrum.sum_tiles()
    coherent_gain, high_gain = np.log(cross / second)[[_MIDDLE, _HIGH]]
    middle_loss, top_loss = np.log(first / cross)[[_MIDDLE, _TOP]]
    is_smaller = spectrum.size_ratio * THRESHOLDS.min_resolution_ratio < 1  # Upscaling blurs too.
    min_gain = THRESHOLDS.min_sharpening_log_gain * (4 if is_smaller else 1)
    is_quantized = (
        high_gain < THRESHOLDS.min_sharpening_gain_growth * coherent_gain
        and coherent_gain < THRESHOLDS.min_sharpening_coherence * middle_loss
    )
    if coherent_gain < min_gain or is_quantized:
        return None
    for max_growth, max_top_loss, margin, is_certain in THRESHOLDS.sharpening_rules:
        if top_loss < min(max_growth * middle_loss, max_top_loss):
            return Preference(
                margin * THRESHOLDS.large_margin, is_certain and bool(coherent_gain > 2 * min_gain)
            )
    return None


def _compute_cross_spectrum(
    sample: FrameSample, excluded_mask: np.ndarray
) -> _CrossSpectrum | None:
    """Returns None if the shared area has no tile with the same content."""
    sizes = get_overlap_sizes(sample.pairs[0], sample.mapping)
    size = max(sizes, key=math.prod)
    size_ratio = math.sqrt(math.prod(sizes[0]) / math.prod(sizes[1]))
    is_excluded = _split_tiles(np.asarray(Image.fromarray(excluded_mask).resize(size[::-1]))).any(
        (1, 2)
    )
    tile_indices = np.random.default_rng(0).permutation(np.flatnonzero(~is_excluded))[
        :_MAX_TILES_PER_FRAME
    ]
    if not len(tile_indices):
        return None
    tiles = np.concatenate(
        [
            [
                convert_to_ycbcr(_split_tiles(image)[tile_indices])[0]
                for image in resample_overlap(pair.source, pair.target, sample.mapping, size)
            ]
            for pair in sample.pairs
        ],
        axis=1,
    )
    means = tiles.mean((2, 3), keepdims=True)
    tiles -= means
    source_std, target_std = means.std((1, 2, 3)) + 1  # Encoders preserve the tiles' means.
    window = np.outer(np.hanning(_TILE_SIZE), np.hanning(_TILE_SIZE))
    source, target = np.fft.rfft2(tiles * (window / np.linalg.norm(window)).astype(np.float32))
    frequencies = np.maximum(
        np.abs(np.fft.fftfreq(_TILE_SIZE))[:, None], np.fft.rfftfreq(_TILE_SIZE)
    )
    band_indices = (
        np.digitize(frequencies.ravel() * 2 * max(size_ratio, 1 / size_ratio), _BAND_EDGES) - 1
    )
    is_in_band = band_indices == np.arange(len(_BAND_EDGES) - 1)[:, None]
    band_weights = is_in_band / np.maximum(is_in_band.sum(1, keepdims=True), 1)
    first, second, cross = (
        band_weights @ (left * right.conj()).real.reshape(len(left), -1).T + _MIN_POWER
        for left, right in ((source, source), (target, target), (source, target))
    )
    return _CrossSpectrum(
        first,
        second,
        cross,
        contrast_ratio=float(source_std / target_std),
        size_ratio=size_ratio,
    )


def _split_tiles(image: np.ndarray) -> np.ndarray:
    """Splits an image of shape [H, W, ...] into tiles of shape [N, 32, 32, ...]."""
    row_count, column_count = np.array(image.shape[:2]) // _TILE_SIZE
    grid = image[: row_count * _TILE_SIZE, : column_count * _TILE_SIZE].reshape(
        row_count, _TILE_SIZE, column_count, _TILE_SIZE, *image.shape[2:]
    )
    return grid.swapaxes(1, 2).reshape(-1, _TILE_SIZE, _TILE_SIZE, *image.shape[2:])
