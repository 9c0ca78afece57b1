"""Opens a media file with FFmpeg, such that it cannot refer to any other file or address."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import IO

import av

from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.storage import filesystem

# Their content is in other files or at network addresses.
_REFERENCING_FORMATS = frozenset(
    "avisynth concat dash hls image2 imf rtp rtsp sap sdp vapoursynth vobsub "
    "webm_dash_manifest".split()
)
# These render any text or binary file as the screen of a terminal.
_TEXT_FORMATS = frozenset(("adf", "bin", "idf", "tty", "xbin"))


class _DemuxerInput:
    """A file whose `seek` fails by returning -1, since demuxers try invalid offsets and go on."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.name = getattr(file, "name", "")

    def read(self, size: int) -> bytes:
        return self._file.read(size)

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError):
            return -1


@functools.cache
def list_accepted_formats() -> tuple[str, ...]:
    """Returns the names of FFmpeg's demuxers that read a self-contained file."""
    formats = map(av.ContainerFormat, sorted(av.formats_available))
    return tuple(
        candidate.name
        for candidate in formats
        if candidate.is_input
        and not av.ContainerFormat(candidate.name, "r").no_file  # A device, or a filter graph.
        and candidate.name not in _REFERENCING_FORMATS | _TEXT_FORMATS
    )


@contextlib.contextmanager
def open_container(path: str) -> Iterator[av.container.InputContainer]:
    """Yields the demuxer of a file, and closes both afterward.

    Args:
        path: A local or `gs://` file.

    Raises:
        UnreadableVideoError: If the file cannot be opened, or has no accepted format.
    """
    with open_media_file(path) as file, open_demuxer(file) as container:
        yield container


def open_media_file(path: str) -> IO[bytes]:
    """Opens a file for reading.

    Args:
        path: A local or `gs://` file.

    Raises:
        UnreadableVideoError: If the file cannot be opened.
    """
    try:
        return filesystem.open_file(path)
    except OSError as error:
        raise UnreadableVideoError(error.strerror or str(error)) from None


def open_demuxer(file: IO[bytes], **options: str) -> av.container.InputContainer:
    """Detects a file's format from its content, and reads its header.

    FFmpeg reads through `file`, and is allowed no protocol. So even a demuxer that is missing from
    `_REFERENCING_FORMATS`, or a QuickTime data reference, can open nothing else.

    Args:
        file: A seekable file. The caller closes it.
        **options: Options of the file's demuxer.

    Raises:
        UnreadableVideoError: If the file is empty, or has no accepted format.
    """
    options |= {"protocol_whitelist": "none", "format_whitelist": ",".join(list_accepted_formats())}
    try:
        file.seek(0)
        if not file.read(1):
            raise UnreadableVideoError("the file is empty")
        file.seek(0)
        return av.open(_DemuxerInput(file), "r", container_options=options)
    except av.FFmpegError:
        raise UnreadableVideoError("not a video file, or its header is missing") from None
    except OSError as error:
        raise UnreadableVideoError(error.strerror or str(error)) from None
