"""Returns to the operating system the temporary memory that CPU steps have freed."""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import psutil

_MARGIN_BYTES = 2**28


def add_heap_trimming[Result](
    step: Callable[..., Result], temp_bytes: int
) -> Callable[..., Result]:
    """Wraps a step so that it calls `malloc_trim` when resident memory grows or runs low.

    The command line configures glibc to retain freed blocks. Occasionally a small allocation
    splits the previous step's block, and the next step then allocates a new one.

    Args:
        step: The compiled step. It is returned unchanged if the C library is not glibc.
        temp_bytes: The temporary memory that one call of `step` allocates.
    """
    if platform.libc_ver()[0] != "glibc":
        return step
    process = psutil.Process()
    malloc_trim = ctypes.CDLL(None).malloc_trim
    max_growth_bytes = 3 * temp_bytes // 2 + _MARGIN_BYTES
    max_resident_bytes = process.memory_info().rss + max_growth_bytes

    def run_step(*arguments: Any) -> Result:
        nonlocal max_resident_bytes
        if (
            process.memory_info().rss > max_resident_bytes
            or psutil.virtual_memory().available < 2 * temp_bytes
        ):
            malloc_trim(0)
            max_resident_bytes = process.memory_info().rss + max_growth_bytes
        return step(*arguments)

    return run_step
