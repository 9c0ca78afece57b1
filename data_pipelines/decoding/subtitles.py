"""Reads the subtitle tracks that are embedded in a video file."""

import hashlib

import av
from av.subtitles.subtitle import AssSubtitle

from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.decoding.container import open_container


def read_subtitle_cues(path: str) -> list[set[bytes]]:
    """Returns each subtitle track's cues: their plain text, or a digest if they have no text form.

    Args:
        path: A local or `gs://` video file.

    Raises:
        UnreadableVideoError: If the file cannot be opened, or a track does not decode.
    """
    with open_container(path) as container:
        streams = container.streams.subtitles
        if not streams:
            return []
        cues_by_stream: dict[int, set[bytes]] = {stream.index: set() for stream in streams}
        try:
            for packet in container.demux(streams):
                if packet.size:
                    cues_by_stream[packet.stream_index].update(_decode_cues(packet))
        except av.FFmpegError as error:
            raise UnreadableVideoError(f"subtitles do not decode ({error.strerror})") from None
    return [cues - {b""} for cues in cues_by_stream.values()]


def _decode_cues(packet: av.Packet) -> list[bytes]:
    codec = packet.stream and packet.stream.codec_context
    if not codec or not codec.codec.text_sub:
        return [hashlib.sha256(packet).digest()]
    cues = (cue for cue in packet.decode() if isinstance(cue, AssSubtitle))
    return [b" ".join(cue.dialogue.split()) for cue in cues]
