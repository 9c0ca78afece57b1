"""Separates the differences in content between two registered frames from a copy's artifacts.

A tone curve, blur and sharpening are fitted and removed. What remains is compared with the pair's
own compression noise, which grows with the local contrast.
"""

from typing import NamedTuple

import numpy as np

from vidjax.visil.deduplication.image_filters import (
    blur_images,
    compute_local_range,
    dilate_images,
    fit_robust_regression,
)
from vidjax.visil.deduplication.thresholds import THRESHOLDS

_BLUR_PASS_COUNT = 2
_CONTRAST_RADIUS_PIXELS = 3
_CONTRAST_BIN_EDGES_GRAY_LEVELS = np.array([0, 2, 8, 24, 64, 256])
_FIT_PIXEL_COUNT = 10_000
_FIT_RESIDUAL_GRAY_LEVELS = 4
_MIN_BIN_PIXEL_COUNT = 30


class DifferenceModel(NamedTuple):
    """Predicts a source video's pixels from a target video's, within a tolerance.

    Attributes:
        coefficients: For each YCbCr plane, the weights of its regressors.
        tolerances: The largest residual that is noise, for each plane and each local
            contrast, of shape [3, 256].
    """

    coefficients: list[np.ndarray]
    tolerances: np.ndarray

    @classmethod
    def fit(cls, source: np.ndarray, target: np.ndarray) -> "DifferenceModel":
        """Fits the model to registered YCbCr frames, of which most pixels have the same content.

        Args:
            source: Planes of shape [3, N, H, W].
            target: Planes of the same shape.
        """
        pixel_indices = np.random.default_rng(0).integers(source[0].size, size=_FIT_PIXEL_COUNT)

        def sample_pixels(values: np.ndarray) -> np.ndarray:
            return values.ravel()[pixel_indices]

        blurred_target = blur_images(target, _BLUR_PASS_COUNT)
        coefficients = []
        tolerances = []
        for plane in range(3):
            # The blur is linear, so these terms are those of `compute_deviations`.
            regressors = _make_regressors(blurred_target, plane)
            design_matrix = np.stack(
                [*map(sample_pixels, regressors), np.ones(_FIT_PIXEL_COUNT)], 1
            )
            changes = sample_pixels(blur_images(source[plane] - target[plane], _BLUR_PASS_COUNT))
            weights = fit_robust_regression(design_matrix, changes, _FIT_RESIDUAL_GRAY_LEVELS)
            coefficients.append(weights.astype(np.float32))
            residuals = np.abs(changes - design_matrix @ weights)
            contrasts = sample_pixels(_compute_contrast(blurred_target[plane], plane))
            tolerances.append(_estimate_tolerances(residuals, contrasts, plane))
        return cls(coefficients, np.array(tolerances, np.float32))

    def compute_deviations(
        self, source: np.ndarray, target: np.ndarray, motion: np.ndarray | None = None
    ) -> np.ndarray:
        """Returns each pixel's residual divided by its tolerance. Above 1, the content differs.

        Args:
            source: YCbCr planes of shape [3, ..., H, W].
            target: Planes of the same shape.
            motion: The change of the target's luma around these frames, of shape [..., H, W].
                Encoders spend less on the regions that move.

        Returns:
            The largest ratio among the planes, of shape [..., H, W].
        """
        deviations = np.zeros_like(source[0])
        for plane, (*weights, bias) in enumerate(self.coefficients):
            residuals = source[plane] - target[plane] - bias
            for weight, values in zip(weights, _make_regressors(target, plane), strict=True):
                residuals -= weight * values
            residuals = np.abs(blur_images(residuals, _BLUR_PASS_COUNT))
            if plane and residuals.max() < self.tolerances[plane, 0]:
                continue
            contrasts = _compute_contrast(blur_images(target[plane], _BLUR_PASS_COUNT), plane)
            tolerances = self.tolerances[plane].take(contrasts)
            if motion is not None:
                extra = (THRESHOLDS.motion_tolerance_fraction * np.abs(motion)).clip(
                    max=THRESHOLDS.max_motion_tolerance_gray_levels
                )
                tolerances += dilate_images(extra.astype(np.uint8), _CONTRAST_RADIUS_PIXELS)
            np.maximum(deviations, residuals / tolerances, out=deviations)
        return deviations


def _make_regressors(planes: np.ndarray, plane: int) -> list[np.ndarray]:
    """Returns the terms that explain a plane's change. None can map one hue to another."""
    if plane:
        return [planes[plane]]
    luma, blue, red = planes
    return [luma, luma * luma / 255, luma - blur_images(luma, _BLUR_PASS_COUNT), blue, red]


def _compute_contrast(values: np.ndarray, plane: int) -> np.ndarray:
    return compute_local_range(values + 128 if plane else values, _CONTRAST_RADIUS_PIXELS)


def _estimate_tolerances(residuals: np.ndarray, contrasts: np.ndarray, plane: int) -> np.ndarray:
    """Returns the tolerance at each of 256 contrasts, from a quantile that ignores outliers."""
    edges = _CONTRAST_BIN_EDGES_GRAY_LEVELS
    bin_indices = np.digitize(contrasts, edges[1:-1])
    noise_levels = np.zeros(len(edges) - 1)
    for bin_index in range(len(noise_levels)):
        if len(values := residuals[bin_indices == bin_index]) >= _MIN_BIN_PIXEL_COUNT:
            noise_levels[bin_index] = np.quantile(values, THRESHOLDS.noise_quantile)
    levels = np.arange(256)
    noise = np.interp(levels, (edges[1:] + edges[:-1]) / 2, np.maximum.accumulate(noise_levels))
    noise = np.maximum(
        THRESHOLDS.noise_multiple * noise, THRESHOLDS.contrast_tolerance_fraction * levels
    )
    return (THRESHOLDS.min_tolerances_gray_levels[plane] + noise).clip(
        max=THRESHOLDS.max_tolerance_gray_levels
    )
