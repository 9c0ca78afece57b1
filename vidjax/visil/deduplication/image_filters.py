"""Color conversion, local filters and robust regression, for comparing decoded frames."""

import numpy as np

_RGB_TO_YCBCR = np.array(
    [[0.299, 0.587, 0.114], [-0.1687, -0.3313, 0.5], [0.5, -0.4187, -0.0813]], np.float32
)
_REWEIGHTING_STEP_COUNT = 3
_RIDGE_PENALTY = 1e-3


def convert_to_ycbcr(rgb: np.ndarray) -> np.ndarray:
    """Returns float32 planes of shape [3, ...]: luma, and two chroma planes that are 0 for gray.

    Args:
        rgb: Pixels of shape [..., 3], from 0 to 255.
    """
    pixels = rgb.reshape(-1, 3).astype(np.float32)
    return (_RGB_TO_YCBCR @ pixels.T).reshape(3, *rgb.shape[:-1])


def blur_images(images: np.ndarray, pass_count: int = 1) -> np.ndarray:
    """Applies a 3x3 binomial filter. The standard deviation is `sqrt(pass_count / 2)` pixels.

    Args:
        images: A float array of shape [..., H, W].
        pass_count: The number of times to apply the filter.
    """
    images = _pad_images(images, pass_count)
    for _ in range(2 * pass_count):
        images = images[..., 1:, :] + images[..., :-1, :]
        images = images[..., 1:] + images[..., :-1]
    return images / 16**pass_count


def dilate_images(images: np.ndarray, radius: int) -> np.ndarray:
    """Returns the maximum of each pixel's square neighborhood.

    Args:
        images: An array of shape [..., H, W].
        radius: The neighborhood's radius in pixels.
    """
    images = _pad_images(images, radius)
    for _ in range(2 * radius):
        images = np.maximum(images[..., 1:, :], images[..., :-1, :])
        images = np.maximum(images[..., 1:], images[..., :-1])
    return images


def compute_local_range(images: np.ndarray, radius: int) -> np.ndarray:
    """Returns the maximum minus the minimum of each pixel's square neighborhood.

    Args:
        images: A float array of shape [..., H, W], whose values are truncated to 8 bits.
        radius: The neighborhood's radius in pixels.
    """
    images = images.clip(0, 255).astype(np.uint8)
    return dilate_images(images, radius) - ~dilate_images(~images, radius)


def fit_robust_regression(
    design_matrix: np.ndarray, targets: np.ndarray, residual_scale: float
) -> np.ndarray:
    """Solves iteratively reweighted least squares, so that a logo or caption has little effect.

    Args:
        design_matrix: The regressors, of shape [N, K].
        targets: The values to fit, of shape [N].
        residual_scale: The residual at which a row's weight is halved.

    Returns:
        The coefficients, of shape [K].
    """
    weights = np.ones(len(targets))
    for _ in range(_REWEIGHTING_STEP_COUNT):
        weighted_transpose = design_matrix.T * weights
        ridge = _RIDGE_PENALTY * np.eye(len(weighted_transpose))
        coefficients = np.linalg.solve(
            weighted_transpose @ design_matrix + ridge, weighted_transpose @ targets
        )
        weights = 1 / (1 + np.square((design_matrix @ coefficients - targets) / residual_scale))
    return coefficients


def _pad_images(images: np.ndarray, width: int) -> np.ndarray:
    return np.pad(images, [(0, 0)] * (images.ndim - 2) + [(width, width)] * 2, "edge")
