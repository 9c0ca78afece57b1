"""Integer arithmetic."""

from typing import overload

import numpy as np


@overload
def ceil_divide(dividend: int, divisor: int) -> int: ...
@overload
def ceil_divide(
    dividend: np.ndarray, divisor: int | tuple[int, ...] | np.ndarray
) -> np.ndarray: ...
def ceil_divide(
    dividend: int | np.ndarray, divisor: int | tuple[int, ...] | np.ndarray
) -> int | np.ndarray:
    """Divides and rounds up, without a conversion to floating point.

    Args:
        dividend: An integer, or a signed integer array of any shape.
        divisor: A nonzero integer, or integers that broadcast against `dividend`.

    Returns:
        The smallest integer that is at least `dividend / divisor`, elementwise.
    """
    return -(-dividend // divisor)  # type: ignore[operator]
