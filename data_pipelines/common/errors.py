"""User-facing error types, and helpers that format their messages."""

import difflib
import re
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

_TRANSIENT_STATUS_PATTERN = re.compile(
    "Forbidden|ABORTED|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE"
)
# gcsfs raises `requests.ProxyError` for HTTP 502, and `google.api_core` errors for gRPC requests.
_STORAGE_CLIENT_MODULES = ("gcsfs", "aiohttp", "requests", "grpc", "google.auth", "google.api_core")
_MIN_SUGGESTION_SIMILARITY = 0.6
_MAX_LISTED_CHOICES = 12


class InputError(ValueError):
    """An error that the user can fix. The message names the input, the cause and the remedy."""


class TransientError(InputError):
    """A storage or worker failure. Unlike after other input errors, a launcher may retry."""


def is_transient_error(error: BaseException | None) -> bool:
    """Returns whether an error, or any of its causes, is a storage, network or worker failure.

    Args:
        error: Any exception. The storage clients have no common exception class.
    """
    if error is None or isinstance(error, FileNotFoundError):
        return False
    is_from_client = type(error).__module__.startswith(_STORAGE_CLIENT_MODULES)
    has_transient_status = isinstance(error, OSError | ValueError) and bool(
        _TRANSIENT_STATUS_PATTERN.match(str(error))
    )
    has_transient_type = isinstance(error, TransientError | ConnectionError | TimeoutError)
    return (
        has_transient_type
        or is_from_client
        or has_transient_status
        or is_transient_error(error.__cause__)
    )


def format_cause(error: BaseException) -> str:
    """Returns an error's message without a final period, or its class name if it has no message.

    Args:
        error: Any exception. For an OSError, the result omits the error number and the file name.
    """
    message = getattr(error, "strerror", None) or str(error)
    return message.strip().rstrip(".") or type(error).__name__


def format_suggestion(name: str, options: Iterable[str]) -> str:
    """Returns " Did you mean 'OPTION'?" for the closest option, or "" if none is close.

    Args:
        name: The unknown name. Case is ignored.
        options: The valid names.
    """
    options_by_lowercase = {option.lower(): option for option in options}
    matches = difflib.get_close_matches(
        name.lower(), options_by_lowercase, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY
    )
    return f" Did you mean '{options_by_lowercase[matches[0]]}'?" if matches else ""


def make_unknown_name_error(description: str, name: str, options: Collection[str]) -> InputError:
    """Returns the error for an unknown name, with a suggestion and the valid choices.

    Args:
        description: What the name identifies, such as "backbone".
        name: The unknown name.
        options: The valid names. They are listed only if there are few.
    """
    should_list = 0 < len(options) <= _MAX_LISTED_CHOICES
    choices = f" Choose from: {', '.join(options)}." if should_list else ""
    return InputError(f"Unknown {description} '{name}'.{format_suggestion(name, options)}{choices}")


def check_choice(description: str, name: str, options: Collection[str]) -> None:
    """Raises InputError unless `name` is one of `options`.

    Args:
        description: What the name identifies, such as "backbone".
        name: The name to check.
        options: The valid names.
    """
    if name not in options:
        raise make_unknown_name_error(description, name, options)


def make_not_found_error(description: str, path: object) -> InputError:
    """Returns the error for a missing path, which suggests the closest existing path.

    Args:
        description: What the path identifies, such as "labels file".
        path: The missing path.
    """
    suggested_path = Path()
    for component in Path(str(path)).parts:
        if not (suggested_path / component).exists():
            sibling_names = [child.name for child in suggested_path.glob("*")]
            matches = difflib.get_close_matches(
                component, sibling_names, n=1, cutoff=_MIN_SUGGESTION_SIMILARITY
            )
            if not matches:
                return InputError(f"The {description} {path} does not exist.")
            component = matches[0]
        suggested_path /= component
    return InputError(f"The {description} {path} does not exist. Did you mean '{suggested_path}'?")


def format_truncated_list(items: Sequence[str], max_count: int = 3) -> str:
    """Returns text such as "a, b, c and 5 more".

    Args:
        items: The items to list.
        max_count: The maximum number of items shown.
    """
    suffix = f" and {len(items) - max_count:,} more" if len(items) > max_count else ""
    return ", ".join(items[:max_count]) + suffix
