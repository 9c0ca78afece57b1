"""The command-line interface. Results go to stdout, and all other output to stderr."""

import contextlib
import io
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from data_pipelines.common.parameter_names import use_command_line_names
from vidjax.cli.commands import make_parser
from vidjax.cli.options import MULTI_HOST_OPTIONS
from vidjax.cli.output import print_json
from vidjax.cli.parser import parse_arguments
from vidjax.runtime import exit_status, signals
from vidjax.runtime.malloc import reduce_gc_frequency, retain_freed_memory

_BROKEN_PIPE_EXIT_STATUS = 141  # 128 + SIGPIPE


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a subcommand.

    Args:
        argv: The command line without the program name. If None, uses `sys.argv[1:]`.

    Returns:
        The exit status: 0 on success, 2 for a user error, 1 for a transient failure, or 128 plus
        the number of the signal that stopped the command.
    """
    retain_freed_memory()
    reduce_gc_frequency()
    # Otherwise, epath would access gs:// through TensorFlow if that is installed.
    os.environ.setdefault("EPATH_USE_TF", "0")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A file name may not be valid UTF-8.
        sys.stdout.reconfigure(errors="surrogateescape")
    try:
        with use_command_line_names():
            _run_subcommand(parse_arguments(make_parser(), sys.argv[1:] if argv is None else argv))
    except BrokenPipeError:  # The consumer, such as `head`, has closed the pipe.
        return _BROKEN_PIPE_EXIT_STATUS
    except BaseException as error:
        if (status := exit_status.get_exit_status(error)) is None:
            raise
        # An interrupt leaves the cursor on the progress bar's line.
        prefix = "\n" if isinstance(error, KeyboardInterrupt) and sys.stderr.isatty() else ""
        with contextlib.suppress(OSError):  # The log file may be on the disk that is full.
            print(f"{prefix}vidjax: {status.message}", file=sys.stderr)
        return status.code
    finally:
        _flush_standard_streams()
    return 0


def _flush_standard_streams() -> None:
    """Discards output that cannot be written, for which Python would exit with status 120."""
    for stream in sys.stdout, sys.stderr:
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _run_subcommand(arguments: Namespace) -> None:
    from data_pipelines.common.logging import show_progress
    from data_pipelines.storage.atomic import attach_filename_to_errors

    logging.basicConfig(format="%(message)s")  # Otherwise, absl would set the format.
    show_progress(not arguments.quiet)
    with contextlib.ExitStack() as stack:
        is_primary = True
        host_options = {name: getattr(arguments, name, None) for name in MULTI_HOST_OPTIONS}
        is_auto_detected = host_options.pop("distributed")
        if is_auto_detected or any(value is not None for value in host_options.values()):
            from vidjax import distributed

            stack.enter_context(_redirect_stdout_to_stderr())
            distributed.connect(**host_options)
            stack.enter_context(distributed.monitor_failures())
            is_primary = distributed.is_primary_process()
            show_progress(is_primary and not arguments.quiet)
        else:
            stack.enter_context(signals.handle_signals(signals.raise_interrupt))
        result = arguments.handler(arguments)
    if is_primary:
        print_result = print_json if arguments.json else arguments.print_result
        with attach_filename_to_errors("Standard output"):
            print_result(result)
            sys.stdout.flush()


@contextlib.contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Keeps the logs of the CPU collectives library out of stdout, which is for results."""
    with os.fdopen(os.dup(1), "w") as original_stdout:
        os.dup2(2, 1)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(original_stdout.fileno(), 1)
