"""Tests that input above a limit is rejected before it is read, and input below it is not."""

import os
import pickle
import struct

import numpy as np
import pytest

import vidjax
from data_pipelines.common.errors import InputError
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.datasets.inference_inputs import find_inputs
from data_pipelines.decoding.base import UnreadableVideoError
from data_pipelines.discovery.discover import list_videos
from data_pipelines.records import dmvr, tfrecord
from data_pipelines.storage import limits
from tests.helpers.fuzzing import encode_image
from tests.helpers.videos import (
    DecodedVideo,
    encode_video,
    make_indexed_frame,
    touch_files,
    write_indexed_images,
    write_indexed_video,
    write_records,
)
from vidjax.visil.benchmark_annotations import read_labels

SECONDS_PER_HOUR = 3600


def make_jpeg_with_declared_size(side):
    """Returns a small JPEG whose header declares a size of `side` by `side` pixels."""
    jpeg = encode_image(0, "JPEG")
    offset = jpeg.index(b"\xff\xc0") + 5
    return jpeg[:offset] + struct.pack(">HH", side, side) + jpeg[offset + 4 :]


def write_sparse_video(path, hours):
    """Writes a video with one frame at each of the given times in hours."""
    frames = [make_indexed_frame(index) for index in range(len(hours))]
    return encode_video(
        path, frames, times=np.multiply(hours, SECONDS_PER_HOUR), codec="mjpeg", pix_fmt="yuvj420p"
    )


def test_decoder_raises_when_header_exceeds_pixel_limit(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W8200 H8200 F25:1 C420\nFRAME\n")
    with pytest.raises(UnreadableVideoError, match="8200x8200 is past the limit"):
        DecodedVideo(tmp_path / "a.y4m")


def test_decoder_raises_when_display_width_exceeds_limit(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W64 H8 F25:1 A2000:1 Cmono\nFRAME\n" + bytes(512))
    with pytest.raises(UnreadableVideoError, match="128000x8 is past the limit"):
        DecodedVideo(tmp_path / "a.y4m")


@pytest.mark.parametrize("side", [8200, 60000])
def test_image_sequence_skips_oversized_image(tmp_path, side):
    (write_indexed_images(tmp_path, 3) / "frame_1.png").write_bytes(
        make_jpeg_with_declared_size(side)
    )
    decoded = DecodedVideo(list_videos(str(tmp_path)).entries[0])
    assert decoded.frame_indices == [1, 2]
    assert (
        "past the limit" in decoded.corruption_reason and "frame_1.png" in decoded.corruption_reason
    )


def test_open_dataset_reports_records_that_exceed_size_or_duration_limit(tmp_path, caplog):
    small_jpeg = encode_image(0, "JPEG")
    videos = {
        "huge": ([make_jpeg_with_declared_size(9000), small_jpeg], [0, 1]),
        "later": ([small_jpeg, make_jpeg_with_declared_size(9000)], [0, 1]),
        "endless": ([small_jpeg, small_jpeg], [0, 25 * SECONDS_PER_HOUR]),
    }
    records = (dmvr.encode_record(name, {}, 0, *video)[0] for name, video in videos.items())
    source = open_dataset(write_records(tmp_path / "a.tfrecord", records), 8).train
    assert source.get_ids(range(len(source))) == ["later"]
    assert "a.tfrecord#0: 9000x9000 is past" in caplog.text
    assert "endless: it runs past the limit of 24 hours" in caplog.text
    with pytest.raises(InputError, match=r"later in .* 9000x9000 is past the limit"):
        source.clips(0, np.array([[0, 1]]))


def test_duration_limit_applies_to_decoded_time_range(tmp_path):
    assert DecodedVideo(write_sparse_video(tmp_path / "a.mkv", [0, 12, 23.9])).frame_indices == [
        0,
        1,
        2,
    ]
    path = write_sparse_video(tmp_path / "b.mkv", [0, 12, 25, 26])
    (video,), _ = find_inputs(path, 8)
    with pytest.raises(UnreadableVideoError, match="limit of 24 hours"):
        next(video.iter_frames())
    assert DecodedVideo(path, start=12 * SECONDS_PER_HOUR).frame_indices == [1, 2, 3]
    with pytest.raises(UnreadableVideoError, match="limit of 24 hours"):
        DecodedVideo(list_videos(str(write_indexed_images(tmp_path / "c", 3)), fps=1e-5).entries[0])


@pytest.mark.parametrize(
    ("declared_duration", "should_raise"), [(b"99:00:00", False), (b"00:00:01", True)]
)
def test_duration_limit_uses_frame_times_when_header_is_wrong(
    tmp_path, declared_duration, should_raise
):
    path = (
        write_sparse_video(tmp_path / "a.mkv", [0, 25])
        if should_raise
        else write_indexed_video(tmp_path / "a.mkv", 25)
    )
    content = path.read_bytes()
    offset = content.index(b":00:0", content.index(b"DURATION")) - 2
    path.write_bytes(content[:offset] + declared_duration + content[offset + 8 :])
    if should_raise:
        with pytest.raises(UnreadableVideoError, match="limit of 24 hours"):
            DecodedVideo(path)
    else:
        decoded = DecodedVideo(path)
        assert (decoded.frame_indices, decoded.corruption_reason) == (list(range(25)), None)


@pytest.mark.parametrize(
    ("shape", "fps", "message"), [((1, 8, 20000), 25, "past the limit"), ((3, 8, 8), 1e-5, "24 h")]
)
def test_find_inputs_raises_when_array_exceeds_limits(shape, fps, message):
    with pytest.raises(InputError, match=message):
        find_inputs(np.zeros((*shape, 3), np.uint8), 8, fps)


@pytest.mark.parametrize(("length", "message"), [(2**31, "limit is 2 GiB"), (2**30, "truncated")])
def test_open_dataset_checks_declared_record_length_before_reading(tmp_path, length, message):
    header = struct.pack("<Q", length)
    (tmp_path / "a.tfrecord").write_bytes(
        header + struct.pack("<I", tfrecord._compute_masked_crc(header))
    )
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path, 8)


@pytest.mark.parametrize("name", ["t.csv", "trainlist01.txt", "train.json", "ids.txt"])
def test_open_dataset_raises_when_list_file_is_oversized(tmp_path, name):
    os.truncate(touch_files(tmp_path, "a.mp4", name) / name, limits.MAX_LIST_BYTES + 1)
    data_path = tmp_path / name if name == "t.csv" else tmp_path
    with pytest.raises(InputError, match=f"{name} has 256 MiB, and the limit"):
        open_dataset(data_path, 8, subset=tmp_path / "ids.txt")


def test_score_raises_when_line_exceeds_length_limit(tmp_path):
    os.truncate(touch_files(tmp_path, "p.csv", "l.csv") / "p.csv", 1 << 34)
    with pytest.raises(InputError, match="line 1 exceeds the limit"):
        vidjax.score(tmp_path / "p.csv", tmp_path / "l.csv")


@pytest.mark.parametrize(
    "content",
    [pickle.dumps([[[["a"] * 300] * 300] * 300] * 300), b"\x80\x02]r\xff\xff\xff\x01."],
    ids=["shared lists", "a huge memo"],
)
def test_read_labels_raises_when_small_pickle_expands_to_large_value(tmp_path, content):
    (tmp_path / "l.pickle").write_bytes(content)
    with pytest.raises(InputError, match="not a pickle of plain data"):
        read_labels(str(tmp_path / "l.pickle"))
