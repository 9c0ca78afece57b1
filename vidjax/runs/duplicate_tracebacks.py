"""Silences the tracebacks that repeat a failed checkpoint operation once per array."""

import functools
import logging
import sys


@functools.cache
def suppress_duplicate_tracebacks() -> None:
    """Installs two filters. They are permanent, since the threads outlive the failed call.

    Each Orbax thread logs an error that is also raised. Orbax then closes its event loop, and
    TensorStore prints a traceback for each pending operation that completes afterward.
    """
    logging.getLogger("absl").addFilter(lambda record: "_SignalingThread" not in str(record.msg))
    previous_hook = sys.unraisablehook

    def handle_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        # TensorStore passes no object, unlike a destructor.
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            previous_hook(unraisable)

    sys.unraisablehook = handle_unraisable
