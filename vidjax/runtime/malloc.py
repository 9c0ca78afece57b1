"""Tunes the allocator and garbage collector.

Only the command line calls these functions, since they affect the whole process.
"""

import atexit
import ctypes
import gc
import importlib.util
import platform

# Parameter numbers from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4
_M_ARENA_MAX = -8
_FULL_COLLECTION_THRESHOLD = 100


def retain_freed_memory() -> None:
    """Makes glibc reuse large freed blocks. Call this before any thread starts.

    On a CPU, XLA allocates its temporary memory for every step. By default that is a new mapping
    each time, and its page faults take a third of the step.
    """
    has_accelerator = any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))
    if platform.libc_ver()[0] == "glibc" and not has_accelerator:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_ARENA_MAX, 1)


def reduce_gc_frequency() -> None:
    """Makes full garbage collections rare, and skips the collection at exit.

    Traversing all of JAX's objects during import and again at exit takes half a second.
    """
    gc.set_threshold(*gc.get_threshold()[:2], _FULL_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)
