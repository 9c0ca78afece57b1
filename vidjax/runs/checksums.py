"""The CRC-32 of a checkpoint item. TensorStore verifies its index, but not the array data.

The checksum covers each path and its array's bytes in sorted order, independently of sharding.
CRC-32 is affine over XOR. Each process therefore hashes zeros in place of the bytes that it does
not own, and the XOR of the results is the checksum, with no array sent between processes.
"""

import functools
import operator
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from vidjax.distributed.transfer import assemble_local_shards, spans_processes

_CRC_INVERSION = 0xFFFFFFFF
"""zlib's initial and final XOR mask. Only one process's contribution may include the mask."""


def compute_checksum(arrays: Mapping[str, Any], is_primary: bool = True) -> int:
    """Returns this process's contribution, which is the checksum if no array spans processes.

    Args:
        arrays: NumPy arrays, and `jax.Array`s that span processes, by path.
        is_primary: If True, this process owns the paths and the NumPy arrays.
    """
    inversion = 0 if is_primary else _CRC_INVERSION
    checksum = inversion
    for path, array in sorted(arrays.items()):
        if spans_processes(array):
            array = _assemble_owned_shards(array)
        elif not is_primary:
            array = np.zeros(array.shape, array.dtype)
        path_bytes = path.encode() if is_primary else bytes(len(path.encode()))
        checksum = zlib.crc32(np.ravel(array).view(np.uint8).data, zlib.crc32(path_bytes, checksum))
    return checksum ^ inversion


def combine_checksums(contributions: Iterable[int]) -> int:
    """Returns the checksum of an item whose arrays span processes.

    Args:
        contributions: The result of `compute_checksum` on each process.
    """
    return functools.reduce(operator.xor, contributions)


def _assemble_owned_shards(array: jax.Array) -> np.ndarray:
    """Zeroes the shards that this process does not own. Each shard is owned by its replica 0."""
    values = assemble_local_shards(array)
    owned_indices = {shard.index for shard in array.addressable_shards if shard.replica_id == 0}
    for index in {shard.index for shard in array.addressable_shards} - owned_indices:
        values[index] = 0
    return values
