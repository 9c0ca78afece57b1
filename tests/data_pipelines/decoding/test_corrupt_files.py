"""Tests that corrupt files keep their decodable frames, and unreadable files are skipped."""

import csv

import av
import numpy as np
import pytest

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.discovery.discover import list_videos
from tests.helpers.videos import DecodedVideo, write_indexed_images, write_indexed_video


def prepare_with_valid_video(directory):
    """Adds a valid video and prepares the directory. Returns the counts and the skip reasons."""
    write_indexed_video(directory / "valid.mp4")
    counts = vidjax.prepare(directory, directory / "out", short_side=48)
    with (directory / "out" / "skipped.csv").open() as file:
        return counts, {row["id"]: row["reason"] for row in csv.DictReader(file)}


def truncate_file(path, fraction):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * fraction)])
    return path


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"muxer": {"movflags": "faststart"}}),
        ("a.mkv", {}),
        ("a.avi", {"codec": "mpeg4"}),
    ],
)
def test_prepare_keeps_leading_frames_and_reports_file_when_truncated(tmp_path, name, options):
    path = truncate_file(write_indexed_video(tmp_path / name, 200, **options), 0.7)
    frame_indices = DecodedVideo(path).frame_indices
    assert 50 < len(frame_indices) < 200
    assert frame_indices[:-4] == list(range(len(frame_indices) - 4))
    counts, skip_reasons = prepare_with_valid_video(tmp_path)
    assert (counts["videos"], counts["damaged"], counts["skipped"]) == (2, 1, 0)
    assert skip_reasons[name].startswith(f"damaged, kept {len(frame_indices)} frames: ")


def test_reader_keeps_later_frames_when_middle_packet_is_corrupt(tmp_path):
    path = write_indexed_video(tmp_path / "a.mp4", 60, options={"g": "10", "bf": "0"})
    with av.open(path) as container:
        packet = list(container.demux())[25]
    content = bytearray(path.read_bytes())
    content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    path.write_bytes(content)
    decoded = DecodedVideo(path)
    assert decoded.frame_indices[:25] + decoded.frame_indices[-30:] == [*range(25), *range(30, 60)]
    assert decoded.corruption_reason


def test_prepare_skips_files_without_video_and_reports_reasons(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "text.mp4").write_text("These are notes, not a video.\n" * 200)
    (tmp_path / "playlist.mp4").write_text("ffconcat version 1.0\nfile valid.mp4\n")
    (tmp_path / "link.mp4").symlink_to("nowhere.mp4")
    truncate_file(write_indexed_video(tmp_path / "headless.mp4", 100), 0.5)
    with av.open(tmp_path / "audio.mp4", "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(stream.encode(silence) + stream.encode())

    counts, skip_reasons = prepare_with_valid_video(tmp_path)
    assert skip_reasons == {
        "audio.mp4": "no video stream",
        "empty.mp4": "the file is empty",
        "headless.mp4": "not a video file, or its header is missing",
        "link.mp4": "No such file or directory",
        "playlist.mp4": "not a video file, or its header is missing",
        "text.mp4": "not a video file, or its header is missing",
    }
    assert (counts["videos"], counts["skipped"]) == (1, 6)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_prepare_accounts_for_every_file_when_randomly_corrupted(tmp_path, name):
    content = write_indexed_video(tmp_path / name, 20).read_bytes()
    rng = np.random.default_rng(0)
    for index in range(12):
        corrupt_content = np.frombuffer(content, np.uint8).copy()
        corrupt_content[rng.integers(len(corrupt_content), size=20)] = rng.integers(256, size=20)
        (tmp_path / f"corrupt{index}{name}").write_bytes(corrupt_content)
        (tmp_path / f"truncated{index}{name}").write_bytes(content[: len(content) * index // 12])
    counts, _ = prepare_with_valid_video(tmp_path)
    assert counts["videos"] + counts["skipped"] == 26


def test_image_sequence_preserves_frame_times_when_one_image_is_corrupt(tmp_path):
    directory = write_indexed_images(tmp_path / "clip", 5)
    (directory / "frame_3.png").write_bytes(b"not an image")
    decoded = DecodedVideo(list_videos(str(directory), fps=1).entries[0])
    assert decoded.frame_indices == decoded.times == [0, 1, 3, 4]
    assert decoded.corruption_reason == "an image does not decode (frame_3.png)"


def test_open_dataset_finds_videos_when_file_names_are_unusual(tmp_path):
    names = ["clip:1.mp4", "no_suffix", "vidéo 動画.MOV", "100%d.mp4"]
    for index, name in enumerate(names):
        write_indexed_video(tmp_path / "temporary.mp4", first_index=index).rename(tmp_path / name)
    data = open_dataset(tmp_path, 48)
    assert {video.id for video in (*data.train, *data.eval)} == set(names)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_reader_reports_damage_when_download_ends_in_zeros(tmp_path, name):
    muxer = {"movflags": "faststart"} if name == "a.mp4" else {}
    path = write_indexed_video(tmp_path / name, 200, muxer=muxer)
    content = path.read_bytes()
    path.write_bytes(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))
    decoded = DecodedVideo(path)
    assert decoded.corruption_reason
    assert decoded.end_time == pytest.approx(len(decoded.frames) / 25, abs=0.2)
