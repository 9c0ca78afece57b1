"""Handles SIGTERM and SIGINT, immediately or at the next safe point."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

SIGTERM_EXIT_CODE = 143


class Terminated(SystemExit, KeyboardInterrupt):
    """Raised on SIGTERM. It propagates like Ctrl-C and, if uncaught, exits with code 143."""


def raise_interrupt(signal_number: int) -> NoReturn:
    """Raises `Terminated` for SIGTERM, and `KeyboardInterrupt` for any other signal.

    Args:
        signal_number: The received signal.
    """
    raise Terminated(SIGTERM_EXIT_CODE) if signal_number == signal.SIGTERM else KeyboardInterrupt()


@contextlib.contextmanager
def handle_signals(handler: Callable[[int], None], *signal_numbers: int) -> Iterator[None]:
    """Installs a signal handler within the context.

    It has no effect outside the main thread, where Python does not allow installing handlers.

    Args:
        handler: Called with the number of the received signal.
        *signal_numbers: The signals to handle. The default is SIGINT and SIGTERM.
    """
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal_numbers or (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(
                    signal_number, lambda received_signal, _: handler(received_signal)
                )
                stack.callback(signal.signal, signal_number, previous_handler or signal.SIG_DFL)
        yield


class DeferredSignalHandler:
    """A signal handler that raises only within `allow_interrupt` or `raise_if_pending`."""

    def __init__(self) -> None:
        self._pending_signal = 0
        self._is_interruptible = False

    def __call__(self, signal_number: int) -> None:
        """Records the first signal, and raises immediately if interrupts are allowed.

        Args:
            signal_number: The received signal.
        """
        self._pending_signal = self._pending_signal or signal_number
        if self._is_interruptible:
            self.raise_if_pending()

    @contextlib.contextmanager
    def allow_interrupt(self) -> Iterator[None]:
        """Raises for a pending signal, and for any signal that arrives within the context."""
        try:
            self._is_interruptible = True
            self.raise_if_pending()
            yield
        finally:
            self._is_interruptible = False

    def raise_if_pending(self) -> None:
        """Raises the exception of the recorded signal, if there is one."""
        if self._pending_signal:
            self._is_interruptible = False  # A second signal must not interrupt the cleanup.
            raise_interrupt(self._pending_signal)
