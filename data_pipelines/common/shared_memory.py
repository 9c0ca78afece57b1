"""Batches and pickles in memory that several processes map."""

import dataclasses
import math
import mmap
import os
import pickle
import tempfile
from collections.abc import Sequence
from typing import IO, Any, Self

import cloudpickle
import jax
import numpy as np

from data_pipelines.common.types import HostBatch

_ALIGNMENT_BYTES = 4096


def create_shared_file() -> IO[bytes]:
    """Returns an anonymous file, which is freed when the last process that holds it exits.

    A memfd is not subject to the size of /dev/shm, which is 64 MB under Docker's defaults.
    """
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("vidjax-loader"), "r+b")
    return tempfile.TemporaryFile()


def dump_shared(value: object, file: IO[bytes]) -> list[tuple[int, int]]:
    """Pickles a value into a file, with its arrays stored out of band.

    Args:
        value: Any value that cloudpickle accepts.
        file: The destination, from `create_shared_file`.

    Returns:
        The start and stop offsets of the pickle, followed by those of each array.
    """
    buffers: list[pickle.PickleBuffer] = []
    content = cloudpickle.dumps(value, protocol=5, buffer_callback=buffers.append)
    ranges = []
    for chunk in content, *(buffer.raw() for buffer in buffers):
        start = file.seek(_align_offset(file.tell()))
        ranges.append((start, start + file.write(chunk)))
    file.flush()
    return ranges


def load_shared(descriptor: int, ranges: Sequence[tuple[int, int]]) -> Any:
    """Loads what `dump_shared` wrote. Arrays are mapped copy-on-write, so processes share them.

    Args:
        descriptor: The file's descriptor.
        ranges: The result of `dump_shared`.
    """
    memory = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    content, *buffers = (memory[start:stop] for start, stop in ranges)
    return pickle.loads(content, buffers=buffers)


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """The position of each array of a batch within a buffer.

    Attributes:
        structure: The batch's pytree structure.
        shapes: The shape of each leaf.
        dtypes: The dtype of each leaf.
    """

    structure: Any
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def from_batch(cls, batch: HostBatch) -> Self | None:
        """Returns the layout of a batch, or None unless it is a pytree of plain NumPy arrays.

        Args:
            batch: Any value that a sampler returned.
        """
        try:
            leaves, structure = jax.tree.flatten(batch)
        except (TypeError, ValueError):  # The keys of a dict cannot be sorted.
            return None
        if not leaves or any(type(x) is not np.ndarray or x.dtype.hasobject for x in leaves):
            return None
        return cls(structure, tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves))

    @property
    def byte_count(self) -> int:
        """The buffer size for one batch, including alignment padding."""
        return self._get_offsets()[-1]

    def make_views(self, buffer: np.ndarray) -> list[np.ndarray]:
        """Returns each leaf as a view of `buffer`, with the corresponding entry of `shapes`.

        Args:
            buffer: A uint8 array of shape [byte_count].
        """
        leaves = zip(self.shapes, self.dtypes, self._get_offsets(), strict=False)
        return [np.ndarray(shape, dtype, buffer, offset) for shape, dtype, offset in leaves]

    def _get_offsets(self) -> list[int]:
        offsets = [0]
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            offsets.append(_align_offset(offsets[-1] + max(math.prod(shape) * dtype.itemsize, 1)))
        return offsets


def _align_offset(offset: int) -> int:
    return math.ceil(offset / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
