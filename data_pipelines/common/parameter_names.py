"""Formats parameter names in messages for the interface in use: Python or the command line.

The result is plain text, so it survives pickling, logging and transfer between hosts. Call these
functions where the message is built: at import time, the interface is not yet known.
"""

import contextlib
import os
from collections.abc import Iterator

# An environment variable, so that worker processes inherit the interface.
_INTERFACE_VARIABLE = "_VIDJAX_INTERFACE"
_COMMAND_LINE_INTERFACE = "cli"

ParameterValue = bool | int | float | str


@contextlib.contextmanager
def use_command_line_names() -> Iterator[None]:
    """Formats parameters as flags, in every thread and in the processes started meanwhile."""
    is_outermost = not is_command_line()
    os.environ[_INTERFACE_VARIABLE] = _COMMAND_LINE_INTERFACE
    try:
        yield
    finally:
        if is_outermost:
            os.environ.pop(_INTERFACE_VARIABLE, None)


def is_command_line() -> bool:
    """Returns whether messages are formatted for the command line."""
    return os.environ.get(_INTERFACE_VARIABLE) == _COMMAND_LINE_INTERFACE


def format_parameter(name: str, value: ParameterValue | None = None) -> str:
    """Formats a parameter of the Python API that has a flag of the same name.

    Args:
        name: The parameter's name, such as "split".
        value: The value to show with it. If None, only the name is shown.

    Returns:
        Text such as `split=2` or `prune=True` under Python, and `--split 2` or `--prune` on the
        command line. Under Python, a name without a value is enclosed in backticks.
    """
    if not is_command_line():
        return f"`{name}`" if value is None else f"{name}={value!r}"
    if value is None or value is True:
        return f"--{name}"
    return f"--no-{name}" if value is False else f"--{name} {value}"


def format_config_key(
    key: str, value: ParameterValue | None = None, *, flag: str | None = None
) -> str:
    """Formats a config key, or an assignment to it.

    Args:
        key: The dotted key, such as "input.audio".
        value: The value to assign. If None, only the key is shown.
        flag: The name of a dedicated flag that sets the key, such as "train_shards".

    Returns:
        Text such as `config.input.audio=False` under Python, and `--config.input.audio=false` on
        the command line.
    """
    if not is_command_line():
        return f"config.{key}" if value is None else f"config.{key}={value!r}"
    if flag is not None:
        return format_parameter(flag, value)
    if value is None:
        return f"--config.{key}"
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return f"--config.{key}={text or repr(text)}"
