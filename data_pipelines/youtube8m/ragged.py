"""A ragged array, which stores millions of short lists in three NumPy arrays."""

from typing import NamedTuple

import numpy as np

PADDING_LABEL = -1


class RaggedArray(NamedTuple):
    """N rows of variable length.

    Attributes:
        values: The elements of all rows, of shape [M, ...].
        starts: The offset of each row in `values`, of shape [N].
        counts: The length of each row, of shape [N].
    """

    values: np.ndarray
    starts: np.ndarray
    counts: np.ndarray

    @classmethod
    def from_counts(cls, values: np.ndarray, counts: np.ndarray) -> "RaggedArray":
        """Creates an array whose rows are contiguous in `values`.

        Args:
            values: The concatenated rows, of shape [M, ...].
            counts: The length of each row, of shape [N].
        """
        counts = counts.astype(np.int32)
        return cls(values, counts.cumsum(dtype=np.int64) - counts, counts)

    def take(self, indices: np.ndarray) -> "RaggedArray":
        """Selects rows without copying `values`.

        Args:
            indices: Row indices of shape [K].
        """
        return RaggedArray(self.values, self.starts[indices], self.counts[indices])

    def flatten(self) -> np.ndarray:
        """Returns the concatenated rows, of shape [sum(counts), ...]."""
        return self.values[np.repeat(self.starts, self.counts) + concatenate_ranges(self.counts)]

    def to_padded(self, width: int) -> np.ndarray:
        """Returns an int32 array of shape [N, width], padded with `PADDING_LABEL`.

        Args:
            width: The number of columns, at least the length of the longest row.
        """
        padded = np.full((len(self.counts), width), PADDING_LABEL, np.int32)
        padded[np.arange(width) < self.counts[:, None]] = self.flatten()
        return padded


def concatenate_ranges(counts: np.ndarray) -> np.ndarray:
    """Concatenates `arange(count)` for each count, into shape [sum(counts)].

    Args:
        counts: The lengths of the ranges, of shape [N].
    """
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
