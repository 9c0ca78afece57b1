"""Tests that frames are read in display order with correct times."""

import av
import numpy as np
import pytest
from PIL import Image

from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.discovery.discover import list_videos
from data_pipelines.metadata import Entry
from data_pipelines.video_reader import make_strictly_increasing, open_reader
from tests.helpers.videos import (
    DecodedVideo,
    make_indexed_frame,
    write_indexed_images,
    write_indexed_video,
)

B_FRAME_OPTIONS = {"x264-params": "bframes=3:b-adapt=0:scenecut=0:keyint=12"}
ENCODINGS = {
    "h264.mp4": {"options": B_FRAME_OPTIONS},
    "h264.mkv": {"options": B_FRAME_OPTIONS},
    "h264.avi": {"options": B_FRAME_OPTIONS},
    "h264.ts": {"options": B_FRAME_OPTIONS},
    "h264.flv": {"options": B_FRAME_OPTIONS},
    "raw.h264": {"options": B_FRAME_OPTIONS},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"bf": "2", "g": "12"}},
    "mpeg2.mpg": {"codec": "mpeg2video", "options": {"bf": "2", "g": "12"}},
}


def prepare_single_video(path):
    return open_dataset(path, 48).train[0]


def test_b_frame_options_store_packets_out_of_order(tmp_path):
    with av.open(write_indexed_video(tmp_path / "a.mp4", 30, options=B_FRAME_OPTIONS)) as container:
        timestamps = [packet.pts for packet in container.demux() if packet.size]
    assert timestamps != sorted(timestamps)


@pytest.mark.parametrize("name", ENCODINGS)
def test_reader_yields_display_order_at_declared_rate(tmp_path, name):
    path = write_indexed_video(tmp_path / name, 40, fps=30, **ENCODINGS[name])
    assert DecodedVideo(path).frame_indices == list(range(40))
    video = prepare_single_video(path)
    assert video.decode_error is None
    np.testing.assert_allclose(video.get_frame_times(), np.arange(40) / 30, atol=0.002)


@pytest.mark.parametrize("name", ENCODINGS)
def test_time_range_includes_start_and_excludes_end(tmp_path, name):
    path = write_indexed_video(tmp_path / name, 75, **ENCODINGS[name])
    for start, end, expected_indices in [
        (1.2, 2.0, range(30, 50)),
        (0.92, 1.0, range(23, 25)),
        (None, 0.4, range(10)),
        (2.6, None, range(65, 75)),
        (2.6, 99.0, range(65, 75)),
    ]:
        decoded = DecodedVideo(path, start=start, end=end)
        first, last = decoded.frame_indices[0], decoded.frame_indices[-1]
        assert (decoded.frame_indices, decoded.corruption_reason) == (
            list(range(first, last + 1)),
            None,
        )
        assert (first, last) == (expected_indices[0], expected_indices[-1])


def test_reader_raises_when_time_range_is_past_end(tmp_path):
    with pytest.raises(UnreadableVideoError, match="no frames from 5 s to 6 s"):
        DecodedVideo(write_indexed_video(tmp_path / "a.mp4"), start=5.0, end=6.0)


def test_reader_ignores_time_range_when_kinetics_file_is_already_trimmed(tmp_path):
    time_range = {"start": 2.0, "end": 3.0, "may_be_trimmed": True}
    assert DecodedVideo(
        write_indexed_video(tmp_path / "a.mp4", 25), **time_range
    ).frame_indices == list(range(25))
    assert DecodedVideo(
        write_indexed_video(tmp_path / "b.mp4", 100), **time_range
    ).frame_indices == list(range(50, 75))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_prepare_preserves_frame_times_when_rate_is_variable(tmp_path, name):
    times = np.cumsum([0, *[0.02] * 10, *[0.1] * 5, 1.5, *[0.04] * 5])
    video = prepare_single_video(
        write_indexed_video(tmp_path / name, len(times), times=times, options={"bf": "0"})
    )
    np.testing.assert_allclose(video.get_frame_times(), times, atol=0.002)
    assert video.decode_error is None


def test_reader_reports_no_corruption_when_last_frame_is_long(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", options={"bf": "0"})
    with av.open(path) as source, av.open(tmp_path / "extended.mp4", "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        packets[-1].duration *= 50
        for packet in packets:
            packet.stream = stream
            output.mux(packet)
    assert DecodedVideo(tmp_path / "extended.mp4").corruption_reason is None


@pytest.mark.parametrize("starts", [(0, 0), (0, 600), (600, 0)])
def test_reader_yields_continuous_times_when_transport_streams_are_concatenated(tmp_path, starts):
    segment_paths = [
        write_indexed_video(
            tmp_path / f"{index}.ts", 20, first_index=20 * index, times=start + np.arange(20) / 25
        )
        for index, start in enumerate(starts)
    ]
    path = tmp_path / "joined.ts"
    path.write_bytes(b"".join(segment_path.read_bytes() for segment_path in segment_paths))
    assert DecodedVideo(path).frame_indices == list(range(40))
    with open_reader(Entry("joined", str(path))) as reader:
        assert reader.estimate_frame_count() == 40  # The disk space estimate uses this.
    video = prepare_single_video(path)
    np.testing.assert_allclose(video.get_frame_times(), np.arange(40) / 25, atol=0.002)
    assert video.decode_error is None


@pytest.mark.parametrize(
    "options", [{}, {"flags": "+ildct+ilme"}], ids=["progressive", "interlaced"]
)
def test_reader_keeps_first_frame_size_when_resolution_changes(tmp_path, options):
    small = write_indexed_video(tmp_path / "small.h264", 5, options=options)
    large = write_indexed_video(
        tmp_path / "large.h264", 5, first_index=5, size=(96, 160), options=options
    )
    (tmp_path / "a.h264").write_bytes(small.read_bytes() + large.read_bytes())
    decoded = DecodedVideo(tmp_path / "a.h264")
    assert decoded.frame_indices == list(range(10))
    assert {image.shape for image in decoded.frames} == {(48, 64, 3)}


def test_make_strictly_increasing_fixes_repeated_and_unordered_times():
    times = make_strictly_increasing([0.1, 0.4, 0.3, 0.3, 0.0], after=0.05)
    assert (np.diff([0.05, *times]) > 0).all()
    np.testing.assert_allclose(times, [0.05, 0.1, 0.3, 0.3, 0.4], atol=0.001)


def test_image_sequence_is_read_in_natural_order_at_requested_fps(tmp_path):
    directory = write_indexed_images(tmp_path / "clip", 12)
    write_indexed_images(directory, 13, name="flow_x_{}.jpg")
    Image.fromarray(make_indexed_frame(99)).save(directory / "cover.png")
    (entry,) = list_videos(str(directory), fps=10).entries
    decoded = DecodedVideo(entry)
    assert decoded.frame_indices == list(range(12))
    np.testing.assert_allclose(decoded.times, np.arange(12) / 10)


def test_table_selects_time_range_of_image_sequence(tmp_path):
    write_indexed_images(tmp_path / "clip", 12)
    (tmp_path / "t.csv").write_text("path,start,end\nclip,0.3,0.7\n")
    (entry,) = list_videos(str(tmp_path / "t.csv"), fps=10).entries
    assert DecodedVideo(entry).frame_indices == [3, 4, 5, 6]
