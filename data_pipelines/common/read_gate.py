"""Serializes threads' small reads while the page cache serves them."""

import contextlib
import threading
from collections.abc import Callable, Iterator

_STALL_SECONDS = 0.005


class ReadGate:
    """A lock that other threads bypass when its holder stalls.

    Each read releases the GIL, and passing the GIL to another thread costs more than a cached read.
    So one thread is faster than several, unless it waits for a disk or a network.
    """

    def __init__(self, stall_seconds: float = _STALL_SECONDS) -> None:
        """Initializes an unlocked gate.

        Args:
            stall_seconds: How long the holder may report no progress before others bypass it.
        """
        self._stall_seconds = stall_seconds
        self._lock = threading.Lock()
        self._progress_count = 0

    @contextlib.contextmanager
    def enter(self) -> Iterator[Callable[[], None]]:
        """Acquires or bypasses the lock. Yields a function to call after each chunk of reads."""
        while True:
            progress_count = self._progress_count
            if self._lock.acquire(timeout=self._stall_seconds):
                break
            if self._progress_count == progress_count:
                yield lambda: None
                return
        try:
            yield self._report_progress
        finally:
            self._lock.release()

    def _report_progress(self) -> None:
        self._progress_count += 1
