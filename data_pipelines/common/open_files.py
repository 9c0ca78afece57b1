"""Random reads from many local files."""

import contextlib
import functools
import itertools
import os
import resource
import weakref
from collections.abc import Iterator, Sequence

import numpy as np


class OpenFiles:
    """Reads byte ranges from files, which it keeps open if the descriptor limit allows.

    A shuffled batch has about one record per shard, and opening a shard costs more than reading a
    small record.
    """

    def __init__(self, paths: Sequence[str]) -> None:
        """Initializes the reader. The files are opened on the first read.

        Args:
            paths: The local files.
        """
        self._paths = paths

    def __reduce__(self) -> tuple[object, ...]:
        return OpenFiles, (self._paths,)

    def read_ranges(
        self, file_indices: np.ndarray, starts: np.ndarray, lengths: np.ndarray
    ) -> Iterator[bytes]:
        """Returns the bytes of each range, lazily. A range is truncated at the end of its file.

        Args:
            file_indices: Indices into `paths`, of shape [N].
            starts: Byte offsets, of shape [N].
            lengths: Byte counts, of shape [N].
        """
        if self._descriptors is None:
            return self._open_and_read(file_indices.tolist(), starts.tolist(), lengths.tolist())
        descriptors = self._descriptors[file_indices]
        return map(os.pread, descriptors.tolist(), lengths.tolist(), starts.tolist())

    @functools.cached_property
    def _descriptors(self) -> np.ndarray | None:
        if not _reserve_descriptors(len(self._paths)):
            return None
        descriptors: list[int] = []
        weakref.finalize(self, _close_descriptors, descriptors)
        descriptors.extend(os.open(path, os.O_RDONLY) for path in self._paths)
        return np.array(descriptors)

    def _open_and_read(
        self, file_indices: list[int], starts: list[int], lengths: list[int]
    ) -> Iterator[bytes]:
        byte_ranges = zip(file_indices, starts, lengths, strict=True)
        for file_index, ranges in itertools.groupby(byte_ranges, lambda byte_range: byte_range[0]):
            descriptor = os.open(self._paths[file_index], os.O_RDONLY)
            try:
                yield from (os.pread(descriptor, length, start) for _, start, length in ranges)
            finally:
                os.close(descriptor)


def _reserve_descriptors(file_count: int) -> bool:
    """Returns whether the soft limit could be raised to 2 * (open files + `file_count`)."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # The hard limit is below `required_limit`.
        required_limit = 2 * (len(os.listdir("/dev/fd")) + file_count)
        if soft_limit != resource.RLIM_INFINITY and soft_limit < required_limit:
            resource.setrlimit(resource.RLIMIT_NOFILE, (required_limit, hard_limit))
        return True
    return False


def _close_descriptors(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
