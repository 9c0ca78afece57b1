"""Logging and progress bars. Both are silent until the `vidjax` logger is set to INFO."""

import contextlib
import io
import logging
import sys
from typing import Any, override

import tqdm.std
from tqdm.auto import tqdm as interactive_tqdm

log = logging.getLogger("vidjax")

_INTERACTIVE_REFRESH_SECONDS = 0.2
_LOG_FILE_REFRESH_SECONDS = 10  # Each refresh adds a line to a log file.


class LineProgressBar(tqdm.std.tqdm):
    """Reports progress as complete lines, with no carriage return or escape code, for log files."""

    def __init__(self, **options: Any) -> None:
        """Creates a bar, which is disabled unless the logger is enabled for INFO.

        Args:
            **options: Passed to `tqdm`.
        """
        self._printed_count: float | None = None
        fixed_options: dict[str, Any] = {
            "disable": not log.isEnabledFor(logging.INFO),
            "file": io.StringIO(),  # Receives tqdm's cursor movements.
            "mininterval": _LOG_FILE_REFRESH_SECONDS,
            "ncols": 0,  # Selects the statistics without the bar.
        }
        super().__init__(**options | fixed_options)

    @override
    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.n != self._printed_count:
            self._printed_count = self.n
            write_to_stderr(str(self))


def is_interactive() -> bool:
    """Returns whether standard error is a terminal or a notebook, which can redraw a line."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def make_progress_bar(
    description: str, total: int | None, unit: str, **options: Any
) -> tqdm.std.tqdm:
    """Returns a progress bar, which is disabled unless the logger is enabled for INFO.

    Args:
        description: The label in front of the bar.
        total: The expected number of units, or None if it is unknown.
        unit: The name of one unit, such as "video".
        **options: Passed to `tqdm`.
    """
    options |= {"desc": description, "total": total, "unit": unit}
    if not is_interactive():
        return LineProgressBar(**options)
    return interactive_tqdm(
        disable=not log.isEnabledFor(logging.INFO),
        mininterval=_INTERACTIVE_REFRESH_SECONDS,
        dynamic_ncols=True,
        **options,
    )


def write_to_stderr(line: str) -> None:
    """Writes a line above the active progress bars. A log file on a full disk is not an error.

    Args:
        line: The text, without a final newline.
    """
    with contextlib.suppress(OSError):
        interactive_tqdm.write(line, file=sys.stderr)


class _TqdmHandler(logging.Handler):
    """Writes log records with `write_to_stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        write_to_stderr(self.format(record))


_handler = _TqdmHandler()


def show_progress(show: bool = True) -> None:
    """Turns progress bars and INFO logging on standard error on or off.

    Args:
        show: If False, restores the default, under which only warnings are logged.
    """
    log.setLevel(logging.INFO if show else logging.NOTSET)
    log.propagate = not show
    if show:
        log.addHandler(_handler)
    else:
        log.removeHandler(_handler)
