"""Input size limits. Each is far above real data, and rejects a corrupt file before it is read."""

from data_pipelines.common.errors import InputError
from data_pipelines.storage import filesystem
from data_pipelines.storage.filesystem import read_text

MAX_PIXEL_COUNT = 8192 * 8192
MAX_SIDE_PIXELS = 16384
MAX_DURATION_SECONDS = 24 * 3600
MAX_RECORD_BYTES = 2**31 - 1  # Protobuf's own limit.
MAX_LIST_BYTES = 256 << 20
MAX_RESULTS_BYTES = 2 << 30
MAX_LINE_LENGTH = 32 << 20
MAX_HEADER_SEARCH_LINES = 50
"""Titles and notes may precede a table's header."""
FRAME_LIMIT_MESSAGE = (
    f"past the limit of {MAX_PIXEL_COUNT:,} pixels, or {MAX_SIDE_PIXELS:,} on a side"
)
DURATION_LIMIT_MESSAGE = f"it runs past the limit of {MAX_DURATION_SECONDS // 3600} hours"


def describe_size_violation(height: int, width: int) -> str | None:
    """Returns why a frame size exceeds the limits, or None if it does not.

    Args:
        height: The frame's height in pixels.
        width: The frame's width in pixels.
    """
    if height * width <= MAX_PIXEL_COUNT and max(height, width) <= MAX_SIDE_PIXELS:
        return None
    return f"{width}x{height} is {FRAME_LIMIT_MESSAGE}"


def check_file_size(path: str, max_bytes: int = MAX_LIST_BYTES) -> str:
    """Returns `path`, or raises InputError if the file is too large.

    Args:
        path: A file that will be loaded into memory.
        max_bytes: The size limit.
    """
    if (size := filesystem.get_size_and_mtime(path)[0]) > max_bytes:
        raise InputError(
            f"{path} has {size >> 20:,} MiB, and the limit for such a file is "
            f"{max_bytes >> 20:,} MiB. Check that it is the right file, or split it."
        )
    return path


def read_list_file(path: str) -> str:
    """Returns the text of a list or table, after checking its size against `MAX_LIST_BYTES`.

    Args:
        path: A local or `gs://` UTF-8 file.
    """
    return read_text(check_file_size(path))
