"""Repairs stray presentation timestamps at the end of a stream from its decoding timestamps."""

from collections.abc import Callable, Iterable, Iterator

import av

from data_pipelines.decoding.h264 import MAX_B_FRAME_COUNT
from data_pipelines.decoding.timestamps import MAX_EDGE_STRAY_COUNT


def repair_trailing_pts(
    packets: Iterable[av.Packet], on_repair: Callable[[], None]
) -> Iterator[av.Packet]:
    """Yields `packets`, with `pts` set to `dts` in the last few if only they have a later `pts`.

    By `pts` alone, these look like frames after a pause. But a pause delays `dts` too, and the two
    are equal in a stream without B-frames.

    Args:
        packets: A stream's packets, ending with the empty one that flushes the decoder.
        on_repair: Called before the repaired packets are yielded.
    """
    equal_count = 0
    delayed_packets: list[av.Packet] = []
    for packet in packets:
        pts, dts = packet.pts, packet.dts
        if equal_count > MAX_B_FRAME_COUNT and len(delayed_packets) < MAX_EDGE_STRAY_COUNT:
            max_reorder_ticks = MAX_B_FRAME_COUNT * (packet.duration or 0)
            if pts is not None and dts is not None and pts - dts > max_reorder_ticks:
                delayed_packets.append(packet)
                continue
        if delayed_packets:
            if not packet.size:
                on_repair()
                for delayed_packet in delayed_packets:
                    delayed_packet.pts = delayed_packet.dts
            yield from delayed_packets
            delayed_packets.clear()
        equal_count = equal_count + 1 if pts == dts else 0
        yield packet
    yield from delayed_packets
