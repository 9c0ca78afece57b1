"""PCA whitening."""

from typing import Any, NamedTuple

import numpy as np

from vidjax.numerics.vectors import l2_normalize

_VARIANCE_EPSILON = 1e-4
"""The value that YouTube-8M's feature extractor uses."""
_MIN_ROWS_PER_COMPONENT = 2
_RANK_TOLERANCE = 1e-6
"""Eigenvalues below this fraction of the largest count as zero."""
_MIN_SHRINKAGE = 0.03
"""The shrinkage with unlimited data, relative to the mean eigenvalue."""
_SHRINKAGE_PRIOR_SCENES = 20.0
"""The scene count at which the additional shrinkage equals the mean eigenvalue."""


class Whitening(NamedTuple):
    """A PCA whitening transform. The fields and arguments may be NumPy or JAX arrays.

    Attributes:
        mean: The data's mean, of shape [D].
        components: The principal axes by decreasing variance, of shape [D, K].
        variances: The variance along each axis, of shape [K].
    """

    mean: Any
    components: Any
    variances: Any

    def apply(self, x: Any) -> Any:
        """Whitens vectors.

        Args:
            x: Shape [..., D].

        Returns:
            An array of shape [..., K].
        """
        return (x - self.mean) @ self.components / self.scales

    def invert(self, whitened: Any) -> Any:
        """Maps whitened vectors back to the input space.

        Args:
            whitened: Shape [..., K].

        Returns:
            An array of shape [..., D].
        """
        return (whitened * self.scales) @ self.components.T + self.mean

    def to_projection(self, epsilon: float) -> dict[str, np.ndarray]:
        """Converts the transform to the form `(x - mean) @ projection`.

        Args:
            epsilon: Added to the variances, in place of the default that `scales` uses.

        Returns:
            The float32 arrays "mean", of shape [D], and "projection", of shape [D, K].
        """
        projection = self.components / (self.variances + epsilon) ** 0.5
        return {"mean": self.mean.astype(np.float32), "projection": projection.astype(np.float32)}

    @property
    def scales(self) -> Any:
        """The regularized standard deviation along each component, of shape [K]."""
        return (self.variances + _VARIANCE_EPSILON) ** 0.5


def fit_whitening(rows: np.ndarray, max_components: int) -> Whitening:
    """Fits a PCA whitening transform.

    Keeps at most one component per two rows. Further components would fit noise, and whitening
    would amplify new data along them.

    Args:
        rows: Samples of shape [N, D].
        max_components: The maximum number of components to keep.
    """
    mean = rows.mean(0, np.float64).astype(np.float32)
    centered = rows.astype(np.float32) - mean
    # Both Gram matrices have the same nonzero eigenvalues, so decompose the smaller one.
    is_tall = len(rows) >= rows.shape[1]
    gram_matrix = centered.T @ centered if is_tall else centered @ centered.T
    eigenvalues, eigenvectors = np.linalg.eigh(gram_matrix.astype(np.float64))
    rank = int((eigenvalues > _RANK_TOLERANCE * eigenvalues[-1]).sum())
    component_count = max(min(max_components, len(rows) // _MIN_ROWS_PER_COMPONENT, rank), 1)
    eigenvalues = eigenvalues[::-1][:component_count].clip(1e-30)
    components = eigenvectors[:, ::-1][:, :component_count]
    if not is_tall:
        components = centered.T @ (components / np.sqrt(eigenvalues)).astype(np.float32)
    # LAPACK's signs are arbitrary, so make each component's largest entry positive.
    largest_indices = np.abs(components).argmax(0)
    components = components * np.sign(components[largest_indices, np.arange(component_count)])
    variances = (eigenvalues / len(rows)).astype(np.float32)
    return Whitening(mean, components.astype(np.float32), variances)


def fit_regularized_whitening_matrix(rows: np.ndarray, scene_count: float) -> np.ndarray:
    """Fits a ZCA whitening matrix to L2-normalized rows, with shrinkage toward the identity.

    The statistics of a few scenes describe their content, which must be preserved. With a low
    `scene_count`, the matrix therefore attenuates only strongly dominant directions. The mean is
    not subtracted: it is attenuated like any other dominant direction.

    Args:
        rows: Samples of shape [N, D].
        scene_count: The effective number of independent scenes that `rows` come from.

    Returns:
        A symmetric float32 matrix of shape [D, D].
    """
    vectors = l2_normalize(rows.astype(np.float32), epsilon=1e-12)
    second_moment = (vectors.T @ vectors / len(vectors)).astype(np.float64)
    eigenvalues, eigenvectors = np.linalg.eigh(second_moment)
    shrinkage = (_MIN_SHRINKAGE + _SHRINKAGE_PRIOR_SCENES / scene_count) / len(eigenvalues)
    gains = np.sqrt(shrinkage / (eigenvalues.clip(0) + shrinkage))
    return ((eigenvectors * gains) @ eigenvectors.T).astype(np.float32)
