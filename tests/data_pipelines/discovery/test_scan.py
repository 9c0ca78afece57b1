"""Tests that a scan accounts for every file, and reads few of them."""

import os

import pytest
from PIL import Image

from data_pipelines.datasets.inference_inputs import find_inputs, report_skipped_videos
from data_pipelines.discovery.discover import list_videos
from data_pipelines.discovery.scan import scan_tree
from data_pipelines.metadata import Entry
from tests.helpers.videos import (
    DecodedVideo,
    make_indexed_frame,
    touch_files,
    write_indexed_animation,
    write_indexed_images,
    write_indexed_video,
)


@pytest.mark.parametrize("suffix", [".gif", ".webp", ".png", ".avif", ".WEBP"])
def test_numbered_animations_are_separate_videos(tmp_path, suffix):
    for index in range(3):
        write_indexed_animation(tmp_path / f"clip_{index}{suffix}", [40, 40])
    assert [video.id for video in scan_tree(str(tmp_path)).videos] == [
        f"clip_{index}{suffix}" for index in range(3)
    ]


def test_animation_is_not_a_frame_of_a_sequence(tmp_path):
    directory = write_indexed_images(tmp_path / "clip", 3)
    write_indexed_animation(directory / "frame_4.png", [40, 40], first_index=3)
    frame_names = ("frame_1.png", "frame_2.png", "frame_3.png")
    assert [(video.id, video.frame_names) for video in scan_tree(str(tmp_path)).videos] == [
        ("clip", frame_names),
        ("clip/frame_4.png", ()),
    ]
    decoded = DecodedVideo(Entry("a", str(directory), frame_names=(*frame_names, "frame_4.png")))
    assert decoded.frame_indices == [0, 1, 2]
    assert decoded.corruption_reason == "an animated image is not a frame (frame_4.png)"


def test_every_file_is_a_video_or_is_listed(tmp_path, caplog):
    write_indexed_video(tmp_path / "a.mp4").rename(tmp_path / "recording.cam")
    write_indexed_images(tmp_path / "frames", 3)
    Image.fromarray(make_indexed_frame(1)).save(tmp_path / "photo", "JPEG")
    touch_files(
        tmp_path, "frames/cover.jpg", "1.jpg", "2.jpg", "README.md", "notes.txt", ".a/b.mp4"
    )
    touch_files(tmp_path, "train.tfrecord")
    (tmp_path / "data.xyz").write_text("Not a video.")
    (tmp_path / "link").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe")
    expected_reasons = {
        ".a/": "hidden",
        "1.jpg": "a still image",
        "2.jpg": "a still image",
        "README.md": "not a video",
        "data.xyz": "not a video file, or its header is missing",
        "frames/cover.jpg": "an image that is not part of its directory's frame sequence",
        "link": "No such file or directory",
        "notes.txt": "not a video",
        "photo": "a still image, not a video",
        "pipe": "not a regular file",
        "train.tfrecord": "not a video",
    }
    listing = list_videos(str(tmp_path))
    for videos, skipped_videos in (
        (listing.entries, listing.skipped_videos),
        find_inputs(tmp_path, 48),
    ):
        assert [video.id for video in videos] == ["frames", "recording.cam"]
        assert sorted(skipped_videos) == [
            (name, f"ignored: {reason}") for name, reason in expected_reasons.items()
        ]
    caplog.clear()
    report_skipped_videos(skipped_videos, 2)
    assert "1.jpg, 2.jpg: ignored: a still image" in caplog.messages


def test_scan_finds_small_videos_among_many_unknown_files(tmp_path):
    names = [f"{name}.dat" for name in ("avi", "flv", "h264", "mkv", "mp4", "ts")]
    for name in names:
        write_indexed_video(tmp_path / f"a.{name.removesuffix('.dat')}").rename(tmp_path / name)
    size = 1 + max(path.stat().st_size for path in tmp_path.iterdir())
    for index in range(260):
        (tmp_path / f"{index}.dat").write_bytes(b"?" * size)
    tree = scan_tree(str(tmp_path))
    assert ([video.id for video in tree.videos], len(tree.skipped_videos)) == (names, 260)


@pytest.mark.parametrize(("name", "other_name"), [("preview.png", "a.txt"), ("40.png", "a.mp4")])
def test_scan_finds_small_animation_among_many_images(tmp_path, name, other_name):
    size = write_indexed_animation(tmp_path / name, [40, 40]).stat().st_size
    touch_files(tmp_path, other_name)
    for index in range(40):
        (tmp_path / f"{index}.png").write_bytes(bytes(size + 1))
    assert name in [video.id for video in scan_tree(str(tmp_path)).videos]


def test_remote_scan_reads_only_a_sample_of_files(bucket, tmp_path):
    for index in range(100):
        bucket.put(f"sampled/frames/{index}.png", b"An image.")
        bucket.put(f"sampled/sensors/{index}.xyz", b"A measurement.")
    for index in range(3):
        write_indexed_animation(tmp_path / f"animations/{index}.webp", [40, 40])
    root = bucket.upload(tmp_path, "sampled")
    bucket.requests.clear()
    tree = scan_tree(root)
    assert (len(tree.videos), len(tree.skipped_videos)) == (4, 100)
    assert bucket.requests["read"] == 1 + 32 + 3
