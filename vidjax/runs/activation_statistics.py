"""The activation statistics of the training set, which a classifier stores for adaptation."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np


class SourceMoments(NamedTuple):
    """Statistics of the normalization layers' outputs on the training set.

    A video's signature holds the log variances of the first layers' channels, with shape [S].

    Attributes:
        layers: Each layer's mean and variance, of shape [2, C], in execution order.
        covariance: The covariance of the first layer's channels, of shape [C, C].
        signature_mean: The mean signature of clean videos, of shape [S].
        signature_scaling: A whitening matrix of shape [S, S]. It gives the centered signature of a
            typical clean video norm 1.
        clean_radius: The scaled signature norm that few clean videos exceed.
    """

    layers: dict[str, np.ndarray]
    covariance: np.ndarray | None
    signature_mean: np.ndarray
    signature_scaling: np.ndarray
    clean_radius: float

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the arrays by stored key."""
        return {
            "layers": np.array(list(self.layers)),
            "sizes": np.array([moments.shape[1] for moments in self.layers.values()]),
            "moments": np.hstack(list(self.layers.values())),
            "covariance": np.asarray(self.covariance),
            "centre": np.asarray(self.signature_mean),
            "scaling": np.asarray(self.signature_scaling),
            "radius": np.asarray(self.clean_radius),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "SourceMoments":
        """Inverts `to_arrays`.

        Args:
            arrays: The arrays by stored key.
        """
        layer_moments = np.split(arrays["moments"], arrays["sizes"].cumsum()[:-1], axis=1)
        layers = dict(zip(arrays["layers"].tolist(), layer_moments, strict=True))
        return cls(
            layers=layers,
            covariance=arrays["covariance"],
            signature_mean=arrays["centre"],
            signature_scaling=arrays["scaling"],
            clean_radius=float(arrays["radius"]),
        )
