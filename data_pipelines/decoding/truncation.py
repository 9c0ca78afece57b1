"""Detects truncation from a file's structure, for the formats whose demuxer just ends early."""

import os
import struct
from collections.abc import Callable
from typing import IO

import av

from data_pipelines.decoding.video_stream import get_format_name

_TAIL_BYTES = 1 << 18  # Holds the last packet of MPEG-PS and the last tag of most FLV files.
_HEADER_BYTES = 1024
_MAX_REORDER_SECONDS = 0.25
_RIFF_HEADER_BYTES = 8
_AVI_INDEX_ENTRY_BYTES = 16
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_MATROSKA_CLUSTER_ID = b"\x1f\x43\xb6\x75"
_FIRST_CLUSTER_CHILD_IDS = (b"\xe7", b"\xbf")  # The timestamp, or the checksum.
_MAX_CLUSTER_BYTES = 1 << 23
_MATROSKA_TRAILER_BYTES = 256
_CUE_POINT_BYTES = 32
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_Y4M_MARKER = b"FRAME\n"
_OGG_HEADER_BYTES = 27
_TS_SYNC_BYTE = 0x47
_TS_PACKET_BYTES = (188, 204)  # M2TS's additional 4 bytes precede the sync byte.
_PS_START_CODE = b"\0\0\1"
_PS_END_ID, _PS_PACK_ID = 0xB9, 0xBA
_FLV_TAG_TYPES = (8, 9, 18)


def is_truncated(file: IO[bytes], format_name: str) -> bool:
    """Returns whether a file ends within a packet or lacks its trailer. False if that is unknown.

    Args:
        file: The open file. Its position is preserved.
        format_name: The name of its demuxer.
    """
    if format_name == "matroska":
        size = _read_matroska_size(file)
        return _has_partial_matroska_element(file) if size is None else size > _get_file_size(file)
    if format_name == "asf":
        return _read_asf_size(file) > _get_file_size(file)
    if format_name == "yuv4mpegpipe":
        return _has_partial_y4m_frame(file)
    has_valid_end = _END_CHECKS.get(format_name)
    return has_valid_end is not None and not has_valid_end(_read_tail(file))


def has_all_declared_frames(
    file: IO[bytes],
    container: av.container.InputContainer,
    stream: av.VideoStream,
    last_time: float,
) -> bool:
    """Returns whether an MP4, Matroska, AVI or FLV file is provably complete.

    The time between its last frame and its declared end is then that frame's duration.

    Args:
        file: The open file.
        container: Its demuxer, which has been read to the end.
        stream: Its video stream.
        last_time: The timestamp of the last frame that decoded, in seconds.
    """
    format_name, file_size = get_format_name(stream), _get_file_size(file)
    if format_name == "flv":  # The metadata holds the size as a big-endian double.
        size_field = b"filesize\0" + struct.pack(">d", file_size)
        return size_field in _read_range(file, 0, _HEADER_BYTES)
    entry_count = len(stream.index_entries)
    if not entry_count:
        return False
    last_entry = stream.index_entries[entry_count - 1]
    if format_name == "matroska":
        is_complete = _read_matroska_size(file) == file_size
        return is_complete and _is_last_cluster_readable(container, stream, file_size)
    if last_entry.timestamp * (stream.time_base or 0) > last_time + _MAX_REORDER_SECONDS:
        return False
    if format_name == "avi":
        riff_bytes = int.from_bytes(_read_range(file, 4, 4), "little")
        # A download that was preallocated has the right size, and ends in zeros.
        is_filled = any(_read_tail(file)[-_AVI_INDEX_ENTRY_BYTES:])
        return is_filled and file_size == _RIFF_HEADER_BYTES + riff_bytes
    # A fragmented MP4's header does not count the frames of its fragments.
    has_full_index = format_name == "mov" and entry_count <= stream.frames
    return has_full_index and last_entry.pos + last_entry.size <= file_size


def _is_last_cluster_readable(
    container: av.container.InputContainer, stream: av.VideoStream, file_size: int
) -> bool:
    """Returns whether only the index is left unread, since a corrupt cluster raises no error."""
    entry_count = len(stream.index_entries)
    try:
        container.seek(stream.index_entries[entry_count - 1].timestamp, stream=stream)
        end_offset = max((packet.pos or 0) + packet.size for packet in container.demux())
    except av.FFmpegError:
        return False
    return file_size - end_offset < _MATROSKA_TRAILER_BYTES + _CUE_POINT_BYTES * entry_count


def _read_matroska_size(file: IO[bytes]) -> int | None:
    """Returns the offset at which the segment ends, or None for a live stream."""
    header = _read_range(file, 0, _HEADER_BYTES)
    offset = header.find(_MATROSKA_SEGMENT_ID) + len(_MATROSKA_SEGMENT_ID)
    size, offset = _parse_ebml_integer(header, offset)
    return offset + size if _MATROSKA_SEGMENT_ID in header and size is not None else None


def _has_partial_matroska_element(file: IO[bytes]) -> bool:
    """Follows the element sizes from the last cluster of a live stream, as browsers record."""
    tail = _read_tail(file, _MAX_CLUSTER_BYTES)
    offset = tail.rfind(_MATROSKA_CLUSTER_ID)
    _, child_offset = _parse_ebml_integer(tail, offset + len(_MATROSKA_CLUSTER_ID))
    # A frame's data may contain the id by chance.
    if offset < 0 or not tail.startswith(_FIRST_CLUSTER_CHILD_IDS, child_offset):
        return False
    while offset < len(tail) and tail[offset]:
        _, size_offset = _parse_ebml_integer(tail, offset)
        size, content_offset = _parse_ebml_integer(tail, size_offset)
        offset = content_offset + (size or 0)  # Enters an element of unknown size.
    return offset > len(tail)


def _parse_ebml_integer(content: bytes, offset: int) -> tuple[int | None, int]:
    """Returns the integer at `offset`, or None if it means "unknown", and the offset after it."""
    # The number of leading zeros gives the integer's length. All ones mean that it is unknown.
    length = 9 - int.from_bytes(content[offset : offset + 1]).bit_length()
    mask = (1 << 7 * length) - 1
    value = int.from_bytes(content[offset : offset + length]) & mask
    return None if value == mask else value, offset + length


def _read_asf_size(file: IO[bytes]) -> int:
    """Returns the file size that the header states, or 0 for a live stream."""
    _, _, properties = _read_range(file, 0, _TAIL_BYTES).partition(_ASF_FILE_PROPERTIES_GUID)
    is_broadcast = int.from_bytes(properties[72:73]) & 1
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")


def _has_partial_y4m_frame(file: IO[bytes]) -> bool:
    """All frames have the size of the first, which extends to the second frame marker."""
    first_offset = _read_range(file, 0, _HEADER_BYTES).find(_Y4M_MARKER)
    for offset in range(first_offset + 1, _get_file_size(file), _TAIL_BYTES):
        block = _read_range(file, offset, _TAIL_BYTES + len(_Y4M_MARKER))
        if first_offset >= 0 and _Y4M_MARKER in block:
            frame_bytes = offset + block.index(_Y4M_MARKER) - first_offset
            return (_get_file_size(file) - first_offset) % frame_bytes > 0
    return False


def _get_file_size(file: IO[bytes]) -> int:
    position = file.tell()
    size = file.seek(0, os.SEEK_END)
    file.seek(position)
    return size


def _read_range(file: IO[bytes], start: int, length: int) -> bytes:
    position = file.tell()
    file.seek(start)
    content = file.read(length)
    file.seek(position)
    return content


def _read_tail(file: IO[bytes], length: int = _TAIL_BYTES) -> bytes:
    return _read_range(file, max(_get_file_size(file) - length, 0), length)


def _ends_with_transport_packet(tail: bytes) -> bool:
    return any(tail[-size:][0] == _TS_SYNC_BYTE for size in _TS_PACKET_BYTES)


def _ends_with_program_packet(tail: bytes) -> bool:
    """Follows the packet lengths from the last pack header."""
    offset = tail.rfind(_PS_START_CODE + bytes([_PS_PACK_ID]))
    while offset >= 0 and tail.startswith(_PS_START_CODE, offset):
        header = tail[offset : offset + 14].ljust(14, b"\xff")
        if header[3] == _PS_END_ID:
            return True
        if header[3] == _PS_PACK_ID:
            is_mpeg2 = header[4] >> 6 == 1
            offset += 14 + (header[13] & 0b111) if is_mpeg2 else 12
        else:
            offset += 6 + int.from_bytes(header[4:6])
    return offset <= len(tail)


def _ends_with_flv_tag(tail: bytes) -> bool:
    """Each tag is followed by its size."""
    offset = len(tail) - 4 - (size := int.from_bytes(tail[-4:]))
    return size < 1 << 24 and (offset < 0 or tail[offset] & 0x1F in _FLV_TAG_TYPES)


def _ends_with_ogg_page(tail: bytes) -> bool:
    """A page's header ends with the number of its segments, and is followed by their sizes."""
    page = tail[tail.rfind(b"OggS\0") :]
    table_end = _OGG_HEADER_BYTES + int.from_bytes(page[_OGG_HEADER_BYTES - 1 : _OGG_HEADER_BYTES])
    return table_end + sum(page[_OGG_HEADER_BYTES:table_end]) <= len(page)


def _ends_with_jpeg(tail: bytes) -> bool:
    """Returns whether the last start-of-scan marker is followed by an end-of-image marker."""
    return tail.rfind(b"\xff\xd9") > max(tail.rfind(b"\xff\xda"), tail.rfind(b"\xff\xd8"))


_END_CHECKS: dict[str, Callable[[bytes], bool]] = {
    "mpegts": _ends_with_transport_packet,
    "mpeg": _ends_with_program_packet,
    "flv": _ends_with_flv_tag,
    "ogg": _ends_with_ogg_page,
    "gif": lambda tail: b"\0;" in tail.rstrip(b"\0")[-4:],
    "dhav": lambda tail: tail.rfind(b"dhav") > tail.rfind(b"DHAV"),
    "apng": lambda tail: b"IEND" in tail,
    **dict.fromkeys(("jpeg_pipe", "mjpeg", "mpjpeg"), _ends_with_jpeg),
}
