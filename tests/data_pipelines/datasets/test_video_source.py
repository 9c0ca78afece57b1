"""Tests reading clips from stored videos, video files and arrays."""

import functools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from data_pipelines.common.errors import InputError
from data_pipelines.datasets.dataset import open_collection
from data_pipelines.datasets.inference_inputs import decode_square_clips, find_inputs
from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.loader import training_batches
from data_pipelines.preparation.manifest import Origin
from data_pipelines.records import stored_frames
from data_pipelines.sampling.clips import sample_evenly_spaced_clips
from tests.helpers.videos import (
    DecodedVideo,
    encode_video,
    read_frame_index,
    write_indexed_images,
    write_indexed_video,
)

select_frames = functools.partial(
    sample_evenly_spaced_clips, clip_count=2, frame_count=4, interval=0.1
)


def open_source(path, short_side=48, stored_short_side=None):
    origin = Origin(path=str(path), split=None, fps=25, subset=None)
    collection = open_collection(origin, stored_short_side or short_side)
    return VideoSource(collection, collection.videos, short_side)


def test_clips_reads_only_required_records_when_video_is_long(tmp_path, monkeypatch):
    source = open_source(
        write_indexed_video(tmp_path / "a.mp4", 1500, options={"preset": "ultrafast"})
    )
    reads = []
    read_frames = stored_frames.read_frames
    monkeypatch.setattr(
        stored_frames,
        "read_frames",
        lambda *arguments: reads.append(arguments) or read_frames(*arguments),
    )
    for frame_indices, record_count in [([1499, 1200, 1200], 1), ([598, 599, 600, 601], 2)]:
        reads.clear()
        clips = source.clips(0, np.array([frame_indices]), np.random.default_rng(0))
        assert [read_frame_index(frame) for frame in clips["frames"][0]] == frame_indices
        assert len(reads) == record_count
    assert len(source[0].records) == 5


def test_frame_table_matches_full_record_and_detects_corruption(tmp_path):
    source = open_source(write_indexed_video(tmp_path / "a.mp4", 310))
    frame_indices = np.arange(310)
    frames = source.read_encoded_frames(0, frame_indices)
    records = tuple(record._replace(frame_table_offset=None) for record in source[0].records)
    assert (
        source.replace_videos([replace(source[0], records=records)]).read_encoded_frames(
            0, frame_indices
        )
        == frames
    )

    record = source[0].records[0]
    shard = Path(source.directory, record.file)
    content = shard.read_bytes()
    for offset in [
        *range(record.frame_table_offset, record.frame_table_offset + 12),
        content.index(frames[7]) + 99,
    ]:
        shard.write_bytes(
            content[:offset] + bytes([content[offset] ^ 0x80]) + content[offset + 1 :]
        )
        with pytest.raises(InputError, match="is corrupt at byte 0"):
            source.read_encoded_frames(0, frame_indices)


def test_clips_pads_to_common_size_when_video_sizes_differ(tmp_path):
    sizes = [(48, 64), (128, 96), (24, 32), (48, 48)]
    for video_index, size in enumerate(sizes):
        write_indexed_video(
            tmp_path / f"{video_index}.mp4", 2, first_index=100 + video_index, size=size
        )

    def sample(source, index, rng):
        return {"index": index, **source.clips(index, np.array([[0]]), rng)}

    (batch,) = training_batches(open_source(tmp_path), sample, 4, range(1))
    assert batch["frames"].shape == (4, 1, 1, 64, 64, 3)
    for index, frames, size in zip(batch["index"], batch["frames"], batch["size"], strict=True):
        assert tuple(size) == [(48, 64), (64, 48), (24, 32), (48, 48)][index]
        image = frames[0, 0, : size[0], : size[1]]
        assert read_frame_index(image) == 100 + index
        assert image.sum() == frames.sum()


def test_clips_uses_center_crop_or_one_random_crop_per_clip_when_video_is_wide(tmp_path):
    ramp = np.broadcast_to(np.arange(200, dtype=np.uint8)[:, None], (32, 200, 3)).copy()
    source = open_source(encode_video(tmp_path / "a.mp4", [ramp] * 2))
    frame_indices = np.array([[0, 1]] * 20)
    center_crops = source.clips(0, frame_indices)["frames"]
    assert center_crops.shape[2:4] == (32, 32)
    assert center_crops.mean() == pytest.approx(100, abs=3)
    frame_means = source.clips(0, frame_indices, np.random.default_rng(0))["frames"].mean((2, 3, 4))
    assert np.ptp(frame_means[:, 0]) > 100
    np.testing.assert_allclose(frame_means[:, 0], frame_means[:, 1], atol=1)


def test_clips_decodes_at_reduced_size_when_stored_frames_are_large(tmp_path):
    source = open_source(
        write_indexed_video(tmp_path / "a.mp4", first_index=77, size=(98, 130)),
        24,
        stored_short_side=98,
    )
    frames = source.clips(0, np.array([[0]]), np.random.default_rng(0))["frames"]
    assert (frames.shape[2:4], read_frame_index(frames[0, 0])) == ((25, 33), 77)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi", "a.h264", "frames"])
def test_path_input_matches_prepared_clips(tmp_path, name):
    path = (write_indexed_images if name == "frames" else write_indexed_video)(tmp_path / name, 30)
    source = open_source(path, 24)
    (video,), _ = find_inputs(path, 24)
    expected = source.clips(0, select_frames(source[0].get_frame_times()))
    np.testing.assert_equal(decode_square_clips(video.read_frames(select_frames), 24, 24), expected)


def test_array_input_matches_file_input(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", 30)
    videos, _ = find_inputs([path, np.stack(DecodedVideo(path).frames)], 48, fps=25)
    np.testing.assert_equal(
        *(decode_square_clips(video.read_frames(select_frames), 48, 48) for video in videos)
    )


def test_find_inputs_prefixes_ids_only_when_they_collide(tmp_path):
    for name in ("x/same.mp4", "x/cat/own.mp4", "y/same.mp4"):
        write_indexed_video(tmp_path / name, 1)
    videos, _ = find_inputs([tmp_path / "x", tmp_path / "y"], 48)
    prefixed_ids = [str(tmp_path / directory / "same.mp4") for directory in "xy"]
    assert [video.id for video in videos] == ["cat/own.mp4", *prefixed_ids]


@pytest.mark.parametrize(
    ("shape", "dtype", "fps", "message"),
    [
        ((2, 8, 8, 3), np.float32, 25, "must be uint8"),
        ((2, 3, 8, 8), np.uint8, 25, "must be uint8"),
        ((0, 8, 8, 3), np.uint8, 25, "must be uint8"),
        ((2, 8, 8, 3), np.uint8, None, "as fps="),
        ((2, 8, 8, 3), np.uint8, -1, "fps must be a positive"),
    ],
)
def test_find_inputs_raises_when_array_or_fps_is_invalid(shape, dtype, fps, message):
    with pytest.raises(InputError, match=message):
        find_inputs(np.zeros(shape, dtype), 48, fps)
