"""Tests that self-contained formats are read, and that no file can refer to another."""

import io
import re
import socket
import struct

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.datasets.inference_inputs import find_inputs
from data_pipelines.decoding import container, truncation
from data_pipelines.decoding.animation import is_animation_header
from data_pipelines.decoding.base import UnreadableVideoError
from tests.helpers.videos import (
    DecodedVideo,
    encode_video,
    make_indexed_frame,
    write_indexed_animation,
    write_indexed_video,
)

JPEG = {"codec": "mjpeg", "pix_fmt": "yuvj420p"}
ENCODINGS = {
    "a.nut": {},
    "a.ts": {},
    "a.m2ts": {},
    "a.flv": {},
    "a.mkv": {},
    "a.h264": {},
    "a.mpg": {"codec": "mpeg2video"},
    "a.vob": {"codec": "mpeg2video"},
    "a.mxf": {"codec": "mpeg2video"},
    "a.wtv": {"codec": "mpeg2video"},
    "a.ivf": {"codec": "libvpx"},
    "a.ogv": {"codec": "libvpx"},
    "a.rm": {"codec": "rv10"},
    "a.swf": {"codec": "flv"},
    "a.wmv": {"codec": "wmv2"},
    "a.y4m": {"codec": "rawvideo"},
    "a.mjpeg": JPEG,
    "a.mpjpeg": JPEG | {"format": "mpjpeg"},
    "a.apng": {"codec": "apng", "pix_fmt": "rgb24"},
    "a.gif": {"codec": "gif", "pix_fmt": "rgb8"},
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_reader_detects_format_without_suffix(tmp_path, name):
    path = write_indexed_video(tmp_path / name, 30, **ENCODINGS[name]).rename(tmp_path / "video")
    decoded = DecodedVideo(path)
    assert (decoded.frame_indices, decoded.corruption_reason) == (list(range(30)), None)
    assert decoded.end_time == pytest.approx(1.2, abs=0.002)


@pytest.mark.parametrize("name", sorted(ENCODINGS.keys() - {"a.wtv"}))  # Its index is at the end.
def test_reader_reports_truncation(tmp_path, name):
    frames = np.random.default_rng(0).integers(256, size=(30, 48, 64, 3), dtype=np.uint8)
    path = encode_video(tmp_path / name, frames, **ENCODINGS[name])
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 61 // 100])
    decoded = DecodedVideo(path)
    assert 0 < len(decoded.frames) < 30
    assert decoded.corruption_reason


@pytest.mark.parametrize("has_cluster_sizes", [True, False], ids=["ffmpeg", "browser"])
def test_reader_reports_truncation_of_live_matroska(tmp_path, has_cluster_sizes):
    frames = np.random.default_rng(0).integers(256, size=(30, 48, 64, 3), dtype=np.uint8)
    path = encode_video(tmp_path / "a.mkv", frames, muxer={"live": "1", "write_crc32": "0"})
    content = bytearray(path.read_bytes())
    if not has_cluster_sizes:
        for match in re.finditer(b"\x1f\x43\xb6\x75", bytes(content)):
            length = 9 - content[match.end()].bit_length()
            content[match.end() : match.end() + length] = ((2 << 7 * length) - 1).to_bytes(length)
    path.write_bytes(content)
    decoded = DecodedVideo(path)
    assert (len(decoded.frames), decoded.corruption_reason) == (30, None)
    path.write_bytes(content[: len(content) * 61 // 100])
    assert DecodedVideo(path).corruption_reason == "the file is cut short"


def test_reader_reads_dahua_recording(tmp_path):
    raw_path = write_indexed_video(tmp_path / "a.h264", 30, options={"bf": "0"})
    with av.open(raw_path) as source, (tmp_path / "a.dav").open("wb") as file:
        for index, packet in enumerate(packet for packet in source.demux() if packet.size):
            # The extension states the size in units of 8 pixels, the codec and the frame rate.
            extension = bytes([0x80, 0, 8, 6, 0x81, 0, 8, 25]) if packet.is_keyframe else b""
            size = 32 + len(extension) + packet.size
            frame_type, date = 0xFD if extension else 0xFC, 1 << 22 | 1 << 17 | index // 25
            fields = frame_type, index, size, date, index * 40, len(extension), 0
            file.write(b"DHAV" + struct.pack("<IIIIHBB", *fields) + extension + bytes(packet))
            file.write(b"dhav" + struct.pack("<I", size))
    decoded = DecodedVideo(tmp_path / "a.dav")
    assert (decoded.frame_indices, decoded.corruption_reason) == (list(range(30)), None)
    np.testing.assert_allclose(decoded.times, np.arange(30) / 25, atol=0.002)
    (tmp_path / "cut.dav").write_bytes((tmp_path / "a.dav").read_bytes()[:-10])
    assert DecodedVideo(tmp_path / "cut.dav").corruption_reason


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png", ".avif"])
def test_reader_uses_delays_of_animated_image(tmp_path, suffix):
    path = write_indexed_animation(tmp_path / f"a{suffix}", [100, 700, 100, 2000])
    decoded = DecodedVideo(path)
    assert (decoded.frame_indices, decoded.corruption_reason) == ([0, 1, 2, 3], None)
    np.testing.assert_allclose(
        [*decoded.times, decoded.end_time], [0, 0.1, 0.8, 0.9, 2.9], atol=0.002
    )


@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "TIFF", "ICO"])
def test_reader_rejects_still_image(tmp_path, image_format):
    Image.fromarray(make_indexed_frame(1)).save(tmp_path / "photo", image_format)
    with pytest.raises(UnreadableVideoError, match="a still image"):
        DecodedVideo(tmp_path / "photo")


@pytest.mark.parametrize("suffix", [".txt", ".nfo", ".ans", ".bin", ".adf", ".idf"])
def test_reader_rejects_text(tmp_path, suffix):
    (path := tmp_path / f"notes{suffix}").write_text("These are notes.    " * 400)
    with pytest.raises(UnreadableVideoError, match="not a video file"):
        DecodedVideo(path)


@pytest.mark.parametrize(
    ("name", "options", "expected_fps"),
    [
        (
            "a.h265",
            {"codec": "libx265", "options": {"x265-params": "log-level=none:vui-timing-info=0"}},
            12,
        ),
        ("a.mjpeg", JPEG, 12),
        ("a.h264", {}, 30),
        ("a.m2v", {"codec": "mpeg2video"}, 30),
        ("a.mp4", {}, 30),
    ],
)
def test_fps_applies_only_to_stream_that_states_no_rate(tmp_path, name, options, expected_fps):
    path = write_indexed_video(tmp_path / name, 10, fps=30, **options)
    open_dataset(tmp_path, 48)  # Caches the frames at the default rate.
    assert open_dataset(tmp_path, 48, fps=12).train[0].fps == pytest.approx(expected_fps)
    for videos in path, tmp_path:
        (video,), _ = find_inputs(videos, 48, fps=12)
        times = [frame.time for frame in video.iter_frames()]
        np.testing.assert_allclose(times, np.arange(10) / expected_fps, atol=0.002)


REFERENCES = {
    "list.mp4": "ffconcat version 1.0\nfile target.ts\n",
    "local.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{path}\n#EXT-X-ENDLIST\n",
    "remote.m3u8": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
    "master.m3u8": "#EXTM3U\n#EXT-X-STREAM-INF:BANDWIDTH=1\n{url}\n",
    "a.mpd": '<MPD profiles="urn:mpeg:dash:profile:isoff-live:2011"><BaseURL>{url}</BaseURL></MPD>',
    "a.sdp": "v=0\nc=IN IP4 127.0.0.1\nm=video {port} RTP/AVP 96\na=rtpmap:96 H264/90000\n",
    "a.idx": "# VobSub index file, v7\n",
    "frame%d.png": "An image2 pattern.",
}


@pytest.mark.parametrize("name", REFERENCES)
@pytest.mark.parametrize("is_format_excluded", [True, False])
def test_reader_follows_no_reference(tmp_path, monkeypatch, name, is_format_excluded):
    if not is_format_excluded:  # As for a referencing format that a later FFmpeg adds.
        formats = (*container.list_accepted_formats(), "concat", "hls", "image2", "sdp", "vobsub")
        monkeypatch.setattr(container, "list_accepted_formats", lambda: formats)
    target_path = write_indexed_video(tmp_path / "target.ts")
    for index in range(5):
        Image.fromarray(make_indexed_frame(index)).save(tmp_path / f"frame{index}.png")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        text = REFERENCES[name].format(
            path=target_path, url=f"http://127.0.0.1:{port}/a.ts", port=port
        )
        (tmp_path / name).write_text(text)
        with pytest.raises(UnreadableVideoError):
            DecodedVideo(tmp_path / name)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_reader_does_not_follow_quicktime_data_reference(tmp_path):
    target_path = write_indexed_video(tmp_path / "target.mov")
    content = bytearray(target_path.read_bytes())
    start = content.index(b"mdat") + 4
    content[start : content.index(b"moov") - 4] = bytes(content.index(b"moov") - 4 - start)
    # Replaces the self-reference with an alias record, whose field 2 is an absolute path.
    path_bytes = b"/" + target_path.name.encode() + b"\0"
    alias = bytes(130) + struct.pack(">HH", 1, 1) + bytes(16)
    alias += struct.pack(">HH", 2, len(path_bytes)) + path_bytes + b"\xff\xff\0\0"
    offset = content.index(b"url ") - 4
    content[offset : offset + 12] = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    for box_type in b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref":
        offset = content.index(box_type) - 4
        struct.pack_into(
            ">I", content, offset, int.from_bytes(content[offset : offset + 4]) + len(alias)
        )
    (tmp_path / "reference.mov").write_bytes(content)
    with pytest.raises(UnreadableVideoError):
        DecodedVideo(tmp_path / "reference.mov")


def test_accepted_formats_exclude_devices_and_filter_graphs():
    assert {"lavfi", "x11grab", "rtsp", "tty"}.isdisjoint(container.list_accepted_formats())


SIGNATURES = [
    b"\x1f\x43\xb6\x75\xff\xe7",
    *(b"\x89PNG\r\n\x1a\n", b"acTL", b"RIFF\0\0\0\0WEBPVP8X", b"\0\0\0\x20ftyp", b"\0\0\1\xba"),
    *(b"\0\0\1\xe0", b"\x18\x53\x80\x67", b"FRAME\n", b"OggS\0", b"\xff\xd9", bytes(4)),
]


@given(st.lists(st.sampled_from(SIGNATURES) | st.binary(min_size=1, max_size=8), min_size=1))
def test_structure_parsers_accept_any_bytes(parts):
    content = b"".join(parts)
    assert is_animation_header(content) in (True, False)
    for format_name in "asf dhav matroska yuv4mpegpipe mpegts mpeg flv ogg gif apng mjpeg".split():
        file = io.BytesIO(content)
        assert truncation.is_truncated(file, format_name) in (True, False)
        assert file.tell() == 0
