"""Converts between whitened feature values and their 8-bit codes."""

from typing import Any

import numpy as np

_STEP_SIZE = 4 / 255
_MIN_VALUE = 4 / 512 - 2
ZERO_CODE = 127
"""The code whose value is closest to 0. It is the fill value for missing audio."""


def dequantize(codes: Any) -> Any:
    """Converts codes to float32 values with the official formula.

    Args:
        codes: A scalar, or a NumPy or JAX array of any shape, with values in [0, 255].
    """
    return codes * np.float32(_STEP_SIZE) + np.float32(_MIN_VALUE)


def quantize(values: np.ndarray) -> np.ndarray:
    """Returns the nearest uint8 codes.

    The starter code's quantizer is not used: it is offset from its inverse by half a step.

    Args:
        values: Whitened feature values of any shape.
    """
    return np.rint((values - _MIN_VALUE) / _STEP_SIZE).clip(0, 255).astype(np.uint8)
