"""Tests that decoding with packet skipping yields the same pixels as decoding every frame."""

import itertools

import av
import numpy as np
import pytest
from av.packet import PacketSideData, packet_sidedata_type_from_literal

from data_pipelines.datasets.inference_inputs import find_inputs, make_entry_input
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.metadata import Entry
from data_pipelines.sampling.clips import sample_evenly_spaced_clips
from data_pipelines.sampling.fixed_rate import resample_frames
from data_pipelines.video_reader import iter_frame_chunks, open_reader
from tests.helpers.videos import encode_video

TEXTURE = np.random.default_rng(0).integers(0, 256, (8, 40, 3), np.uint8).repeat(4, 0).repeat(4, 1)
PANNING_FRAMES = [TEXTURE[:, n : n + 32].copy() for n in range(120)]
VARIABLE_TIMES = np.cumsum(np.random.default_rng(0).choice([0.02, 0.04, 0.07], 120))


def select_frames(times, _end_time=None):
    return sample_evenly_spaced_clips(times, 2, 3, 0.2)


def assert_selected_frames_match_full_decode(entry):
    video = make_entry_input(entry, 32)
    with open_reader(entry) as reader:
        all_jpegs = [jpeg for chunk in iter_frame_chunks(reader, 32) for jpeg in chunk.jpegs]
    frame_indices, jpegs = video.read_frames(select_frames)
    assert frame_indices.max() == len(all_jpegs) - 1
    assert jpegs == {index: all_jpegs[index] for index in frame_indices.ravel().tolist()}


def assert_resampled_frames_match_full_decode(entry, intervals=(1.0, 0.3)):
    all_frames = list(make_entry_input(entry, 32).iter_frames())
    sparse_frames = list(make_entry_input(entry, 32).iter_frames(*intervals))
    assert [frame.time for frame in sparse_frames] == [frame.time for frame in all_frames]
    for interval in intervals:
        np.testing.assert_equal(
            *(
                [frame.render() for frame in resample_frames(frames, interval)]
                for frames in (all_frames, sparse_frames)
            )
        )


@pytest.mark.parametrize(
    ("name", "x264_params", "times", "time_range", "min_skipped_count"),
    [
        ("a.mp4", "keyint=20", None, {}, 70),
        ("a.mkv", "keyint=20:bframes=0", None, {}, 60),
        ("a.mp4", "keyint=20", VARIABLE_TIMES, {}, 60),
        ("a.mp4", "keyint=20", None, {"start": 1.7, "end": 3.9}, 20),
        ("a.mp4", "keyint=20:open-gop=1:b-adapt=0", None, {}, 30),
        ("a.mp4", "keyint=20:intra-refresh=1:bframes=0", None, {}, 0),
        ("a.mp4", "keyint=20:repeat-headers=1", None, {}, 60),
        ("a.mp4", "bframes=16:b-adapt=0", None, {}, 90),
        ("a.mp4", "keyint=20:interlaced=1", None, {}, 0),
    ],
)
def test_packet_skipping_matches_full_decode(
    tmp_path, name, x264_params, times, time_range, min_skipped_count
):
    path = encode_video(
        tmp_path / name, PANNING_FRAMES, options={"x264-params": x264_params}, times=times
    )
    entry = Entry(name, str(path), **time_range)
    with open_reader(entry) as reader:
        assert len(reader.plan_decoding(select_frames).skipped_pts) >= min_skipped_count
    assert_selected_frames_match_full_decode(entry)
    assert_resampled_frames_match_full_decode(entry)


@pytest.mark.parametrize("corruption", ["truncated", "overwritten"])
def test_packet_skipping_matches_full_decode_when_file_is_corrupt(tmp_path, corruption):
    path = encode_video(tmp_path / "a.mp4", PANNING_FRAMES, muxer={"movflags": "faststart"})
    content = path.read_bytes()
    offset = len(content) * 3 // 4
    path.write_bytes(
        content[:offset]
        + (b"" if corruption == "truncated" else b"\xff" * 200 + content[offset + 200 :])
    )
    assert_selected_frames_match_full_decode(entry := Entry("a", str(path)))
    assert_resampled_frames_match_full_decode(entry)


@pytest.mark.parametrize("frame_index", [25, 40, 50, 75])
def test_packet_skipping_matches_full_decode_when_slice_data_is_corrupt(tmp_path, frame_index):
    # x264's SIMD rate control can give other bytes on each call, and so another corruption.
    options = {"x264-params": "keyint=40:cpu-independent=1"}
    path = encode_video(tmp_path / "a.mp4", PANNING_FRAMES, options=options)
    with av.open(path) as file:
        packet_positions = sorted(
            (packet.pts, packet.pos) for packet in file.demux() if packet.size
        )
    content = bytearray(path.read_bytes())
    offset = packet_positions[frame_index][1] + 5
    content[offset : offset + 8] = b"\0\0\3\0\0\3\0\1"
    path.write_bytes(content)
    assert_resampled_frames_match_full_decode(Entry("a", str(path)), [1.0])


def test_threaded_decode_matches_single_thread_when_file_is_truncated(tmp_path):
    path = encode_video(tmp_path / "a.mp4", PANNING_FRAMES, muxer={"movflags": "faststart"})
    with av.open(path) as file:
        (last_packet,) = itertools.islice(file.demux(), 60, 61)
    path.write_bytes(path.read_bytes()[: last_packet.pos + last_packet.size // 2])

    def decode_all(thread_count):
        with open_reader(Entry("a", str(path)), thread_count) as reader:
            return [
                jpeg for chunk in iter_frame_chunks(reader, 32) for jpeg in chunk.jpegs
            ], reader.corruption_reason

    assert decode_all(4) == decode_all(1)


def test_packet_skipping_keeps_parameter_sets_when_recordings_are_concatenated(tmp_path):
    first, second = (
        encode_video(
            tmp_path / f"{crf}.mp4", frames, options={"x264-params": f"keyint=12:crf={crf}"}
        )
        for crf, frames in [(23, PANNING_FRAMES[:60]), (20, PANNING_FRAMES[60:])]
    )
    with (
        av.open(first) as first_container,
        av.open(second) as second_container,
        av.open(tmp_path / "a.mp4", "w") as output,
    ):
        stream = output.add_stream_from_template(first_container.streams.video[0])
        first_packets, second_packets = (
            [packet for packet in file.demux() if packet.size]
            for file in (first_container, second_container)
        )
        header = second_container.streams.video[0].codec_context.extradata
        pts_offset = first_container.streams.video[0].duration
        parameters = PacketSideData(packet_sidedata_type_from_literal("new_extradata"), len(header))
        parameters.update(header)
        second_packets[0].set_sidedata(parameters)
        for packet in second_packets:
            packet.pts, packet.dts = packet.pts + pts_offset, packet.dts + pts_offset
        for packet in first_packets + second_packets:
            packet.stream = stream
            output.mux(packet)
    assert_selected_frames_match_full_decode(entry := Entry("a", str(tmp_path / "a.mp4")))
    assert_resampled_frames_match_full_decode(entry, [1.0])


def test_packet_skipping_matches_full_decode_on_real_files(real_data_directory):
    for video in find_inputs(real_data_directory / "awkward", 32)[0]:
        if video.id.endswith(".mp3"):
            with pytest.raises(UnreadableVideoError):
                video.read_frames(select_frames)
        elif video.id.endswith((".mp4", ".mov")):
            assert_selected_frames_match_full_decode(video.source)
            assert_resampled_frames_match_full_decode(video.source)
