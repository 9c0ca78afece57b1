"""A table of rows to keep in device memory, and the references to it that a batch holds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Table(NamedTuple):
    """A two-dimensional array that is read in ranges of rows.

    Attributes:
        row_count: The number of rows.
        row_size: The number of elements per row.
        dtype: The element type.
        read_rows: Maps `(start, stop)` to an array of shape [stop - start, row_size].
    """

    row_count: int
    row_size: int
    dtype: np.dtype[Any]
    read_rows: Callable[[int, int], np.ndarray]

    @property
    def row_bytes(self) -> int:
        """The size of one row, in bytes."""
        return self.row_size * self.dtype.itemsize


@functools.partial(jax.tree_util.register_dataclass, data_fields=["starts"], meta_fields=["table"])
@dataclasses.dataclass(frozen=True)
class RowReference:
    """A reference to table rows, which resolves to an array of shape [*starts.shape, row_size].

    Attributes:
        table: The table's name.
        starts: int32 row indices, of any shape.
    """

    table: str
    starts: Any

    def __getitem__(self, key: Any) -> "RowReference":
        """Indexes the leading axes."""
        return RowReference(self.table, self.starts[key])


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["starts", "crop_layout"],
    meta_fields=["table", "padded_size"],
)
@dataclasses.dataclass(frozen=True)
class FrameReference:
    """A reference that resolves to uint8 frames of shape [..., clips, T, *padded_size, 3].

    A table row is one line of pixels across a frame's short side. So a crop of the long side is a
    range of rows, and frames of every aspect ratio share one table without padding.

    Attributes:
        table: The table's name.
        padded_size: The padded height and width.
        starts: The index of each frame's first row, of shape [..., clips, T].
        crop_layout: The crop's height, the crop's width, and 1 if the table's rows are image
            columns (else 0), of shape [..., 3].
    """

    table: str
    padded_size: tuple[int, int]
    starts: Any
    crop_layout: Any


Reference = RowReference | FrameReference


def is_reference(node: object) -> bool:
    """Returns whether `node` is a reference. Use it as `is_leaf` in `jax.tree` functions.

    Args:
        node: A node of a batch's pytree.
    """
    return isinstance(node, RowReference | FrameReference)
