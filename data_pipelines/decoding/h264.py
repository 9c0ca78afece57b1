"""Skips the H.264 packets that no selected frame depends on. Selected frames decode identically.

This applies only to H.264 in MP4 or Matroska, where each packet is one frame and declares whether
other frames reference it. An HEVC frame may be referenced from a higher temporal layer regardless
of what it declares.
"""

import bisect
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import av
import numpy as np

MAX_B_FRAME_COUNT = 16

_PROGRESSIVE_FIELD_ORDER = 1
_NAL_LENGTH_BYTES = 4
_NAL_TYPE_MASK = 0b0001_1111
_NAL_REF_IDC_MASK = 0b0110_0000
_NON_IDR_SLICE_TYPE = 1
_IDR_SLICE_TYPE = 5
_SLICE_TYPES = (_NON_IDR_SLICE_TYPE, _IDR_SLICE_TYPE)
_PARAMETER_SET_TYPES = (7, 8)  # Sequence and picture parameter sets.


class PacketInfo(NamedTuple):
    """The properties of a packet that determine whether other packets depend on it.

    Attributes:
        pts: The presentation timestamp, in the stream's time base.
        is_reference: Whether other frames may reference this frame.
        is_idr: Whether this is an IDR frame: no later packet references an earlier one.
        has_parameter_sets: Whether the packet carries sequence or picture parameter sets.
    """

    pts: int
    is_reference: bool
    is_idr: bool
    has_parameter_sets: bool


def can_skip_packets(stream: av.VideoStream) -> bool:
    """Returns whether `stream` is progressive H.264 with 4-byte NAL length prefixes.

    Interlaced streams are excluded because the deinterlacer needs each frame's neighbors.

    Args:
        stream: A video stream of an MP4 or Matroska file.
    """
    codec = stream.codec_context
    header = codec.extradata or b""
    # In an avcC header, the low two bits of byte 4 are the prefix length minus one.
    has_length_prefixes = (
        len(header) > 4 and header[0] == 1 and header[4] & 0b11 == _NAL_LENGTH_BYTES - 1
    )
    is_progressive = codec.field_order == _PROGRESSIVE_FIELD_ORDER
    return codec.name == "h264" and has_length_prefixes and is_progressive


def parse_packet(packet: av.Packet) -> PacketInfo | None:
    """Parses a packet's NAL unit headers. Returns None if it is corrupt or contains no frame.

    Args:
        packet: A packet of a stream for which `can_skip_packets` is true.
    """
    content = memoryview(packet)
    offset = 0
    nal_types = set()
    is_reference = False
    while offset + _NAL_LENGTH_BYTES < len(content):
        nal_header = content[offset + _NAL_LENGTH_BYTES]
        nal_type = nal_header & _NAL_TYPE_MASK
        nal_types.add(nal_type)
        if nal_type in _SLICE_TYPES and nal_header & _NAL_REF_IDC_MASK:
            is_reference = True
        offset += _NAL_LENGTH_BYTES + int.from_bytes(content[offset : offset + _NAL_LENGTH_BYTES])
    is_valid = offset == len(content) and not packet.is_corrupt
    if not is_valid or packet.pts is None or nal_types.isdisjoint(_SLICE_TYPES):
        return None
    # In concatenated recordings, a later recording's parameter sets are packet side data.
    has_inline_parameter_sets = not nal_types.isdisjoint(_PARAMETER_SET_TYPES)
    return PacketInfo(
        pts=packet.pts,
        is_reference=is_reference,
        is_idr=_IDR_SLICE_TYPE in nal_types,
        has_parameter_sets=has_inline_parameter_sets or packet.has_sidedata("new_extradata"),
    )


def find_skippable_pts(
    stream: av.VideoStream, packets: Sequence[PacketInfo | None], unselected_pts: set[int]
) -> list[int]:
    """Returns the sorted subset of `unselected_pts` that no other frame depends on.

    Returns an empty list if the stream is irregular in any way.

    Args:
        stream: The stream that contains the packets.
        packets: The results of `parse_packet`, in file order. More packets may follow in the file.
        unselected_pts: The timestamps of the frames that the caller does not need.
    """
    valid_packets = [packet for packet in packets if packet]
    timestamps = [packet.pts for packet in valid_packets]
    # A raw stream that was muxed into a container may have its timestamps in decoding order.
    has_decode_order_pts = stream.codec_context.has_b_frames and timestamps == sorted(timestamps)
    # A stray timestamp would put the frames that fill in for skipped ones at other positions.
    max_reorder_count = MAX_B_FRAME_COUNT if stream.codec_context.has_b_frames else 0
    reorder_counts = np.abs(np.argsort(timestamps) - np.arange(len(timestamps)))
    if (
        not valid_packets
        or reorder_counts.max() > max_reorder_count
        or len(set(timestamps)) < len(packets)
        or has_decode_order_pts
        or not valid_packets[0].is_idr
    ):
        return []
    skippable_pts = []
    has_dependents = True  # Whether a packet is decoded between this one and the next IDR frame.
    for packet in reversed(valid_packets):
        if packet.pts not in unselected_pts or packet.has_parameter_sets:
            has_dependents = True
        elif not (packet.is_reference and has_dependents):
            skippable_pts.append(packet.pts)
        if packet.is_idr:
            has_dependents = False
    return sorted(skippable_pts)


def fill_skipped_frames(
    frames: Iterable[av.VideoFrame], skipped_pts: Sequence[int]
) -> Iterator[av.VideoFrame]:
    """Yields `frames`, repeating the previous frame at each skipped timestamp.

    Args:
        frames: Decoded frames in display order.
        skipped_pts: The sorted timestamps of the packets that were not decoded.
    """
    previous = None
    stop = 0
    for frame in frames:
        if previous is not None and skipped_pts and None not in (previous.pts, frame.pts):
            start = bisect.bisect(skipped_pts, previous.pts or 0, lo=stop)
            stop = bisect.bisect(skipped_pts, frame.pts or 0, lo=start)
            for pts in skipped_pts[start:stop]:
                previous.pts = pts
                yield previous
        previous = frame
        yield frame
