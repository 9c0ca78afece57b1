"""Maps signals and expected errors to exit statuses and messages."""

import contextlib
import errno
from collections.abc import Iterator
from typing import NamedTuple

from data_pipelines.common.errors import (
    InputError,
    TransientError,
    format_cause,
    is_transient_error,
)
from vidjax.runtime.signals import SIGTERM_EXIT_CODE, Terminated

_TRANSIENT_ERROR_EXIT_CODE = 1
_INPUT_ERROR_EXIT_CODE = 2
_SIGINT_EXIT_CODE = 130
_RESUME_HINT = "Run the same command to resume from the saved state."
_NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WRITE_ERRNOS = (*_NO_SPACE_ERRNOS, errno.EACCES, errno.EROFS)
_OUT_OF_MEMORY_MARKERS = ("RESOURCE_EXHAUSTED", "Out of memory")


class HostError(RuntimeError):
    """Another host has failed. Retrying the command may succeed."""


class ExitStatus(NamedTuple):
    """How a failed command exits.

    Attributes:
        code: The process exit code.
        message: The explanation to print instead of a traceback.
    """

    code: int
    message: str


def get_exit_status(error: BaseException) -> ExitStatus | None:
    """Returns the exit status for an error, or None for a bug, which needs its traceback.

    Args:
        error: The exception that ended the command.
    """
    if isinstance(error, KeyboardInterrupt):
        code = SIGTERM_EXIT_CODE if isinstance(error, Terminated) else _SIGINT_EXIT_CODE
        return ExitStatus(code, f"Stopped. {_RESUME_HINT}")
    if isinstance(error, TransientError):
        return ExitStatus(_TRANSIENT_ERROR_EXIT_CODE, str(error))
    if isinstance(error, InputError):
        return ExitStatus(_INPUT_ERROR_EXIT_CODE, str(error))
    if isinstance(error, HostError):
        return ExitStatus(_TRANSIENT_ERROR_EXIT_CODE, f"{error} {_RESUME_HINT}")
    if is_transient_error(error):
        message = (
            f"A storage or network request failed: {format_cause(error)}. Check the network and "
            f"your credentials (`gcloud auth application-default login`). {_RESUME_HINT}"
        )
        return ExitStatus(_TRANSIENT_ERROR_EXIT_CODE, message)
    if isinstance(error, OSError):
        return ExitStatus(_INPUT_ERROR_EXIT_CODE, _describe_os_error(error))
    if is_out_of_memory(error):
        message = "Out of memory. Stop other programs that use memory, or use a smaller model."
        return ExitStatus(_INPUT_ERROR_EXIT_CODE, message)
    return None


def _describe_os_error(error: OSError) -> str:
    from data_pipelines.storage.cache import is_cache_path  # Deferred to keep `--help` fast.

    location = f"{error.filename}: " if error.filename else ""
    sentences = [f"{location}{format_cause(error)}."]
    if error.errno in _NO_SPACE_ERRNOS:
        sentences += ["Free some space.", _RESUME_HINT]
    if error.errno in _WRITE_ERRNOS and error.filename and is_cache_path(str(error.filename)):
        sentences.append("VIDJAX_CACHE selects another cache directory.")
    return " ".join(sentences)


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an error reports exhausted host or device memory.

    Args:
        error: Any exception. XLA has no class for this error, so its message is inspected.
    """
    may_be_from_xla = isinstance(error, RuntimeError | ValueError) and not isinstance(
        error, InputError
    )
    return isinstance(error, MemoryError) or (
        may_be_from_xla and any(marker in str(error) for marker in _OUT_OF_MEMORY_MARKERS)
    )


@contextlib.contextmanager
def translate_out_of_memory(activity: str, remedy: str) -> Iterator[None]:
    """Converts an out-of-memory error within the context to an InputError.

    Args:
        activity: What the context does, such as "training".
        remedy: The sentence that ends the error message.
    """
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"Out of memory while {activity}. {remedy}") from error
