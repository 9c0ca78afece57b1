"""Tests discovery and preparation on unmodified third-party files."""

import csv
import json
from collections import Counter

import vidjax
from data_pipelines.discovery.discover import list_videos
from data_pipelines.discovery.official_splits import read_official_splits


def read_splits_in(directory):
    return read_official_splits([str(path) for path in directory.iterdir()])


def test_prepare_matches_ffprobe_frame_counts_and_sizes(real_data_directory, tmp_path):
    vidjax.prepare(real_data_directory / "awkward", tmp_path, short_side=16)
    with (tmp_path / "videos.csv").open() as file:
        actual = {
            row["id"]: [int(row[column]) for column in ("frames", "width", "height")]
            for row in csv.DictReader(file)
        }
    with (tmp_path / "skipped.csv").open() as file:
        skipped = [row["id"] for row in csv.DictReader(file)]
    expected = json.loads((real_data_directory / "parity" / "awkward.json").read_text())
    assert actual.pop("frames_unpadded_numbers")[0] == 10
    assert actual == {
        name: [video["frames"], video["display_width"], video["display_height"]]
        for name, video in expected.items()
        if video
    }
    assert skipped == [name for name, video in expected.items() if not video]


def test_ucf101_lists_have_published_sizes_and_classes(real_data_directory):
    splits = read_splits_in(real_data_directory / "lists" / "ucf101")
    assert Counter(video.split for video in splits.videos) == {"train": 9537, "test": 3783}
    assert (len(splits.classes), splits.classes[0], splits.classes[-1]) == (
        101,
        "ApplyEyeMakeup",
        "YoYo",
    )


def test_hmdb51_lists_have_published_sizes_and_classes(real_data_directory):
    splits = read_splits_in(real_data_directory / "lists" / "hmdb51")
    counts = Counter((video.label, video.split) for video in splits.videos)
    assert splits.classes == ("brush_hair", "cartwheel", "ride_bike", "shoot_gun", "wave")
    assert {(counts[name, "train"], counts[name, "test"]) for name in splits.classes} == {(70, 30)}


def test_kinetics_lists_yield_one_video_per_row(real_data_directory):
    directory = real_data_directory / "lists" / "kinetics400"
    videos = read_splits_in(directory).videos
    assert len(videos) == sum(
        len(path.read_text().splitlines()) - 1 for path in directory.iterdir()
    )
    assert ("0wR5jVB-WPk", "abseiling", "val", (417, 427)) in videos
    assert ("--6bJUbfpnQ", None, "test", (17, 27)) in videos


def test_something_something_lists_have_published_classes(real_data_directory):
    splits = read_splits_in(real_data_directory / "lists" / "ssv2")
    assert len(splits.classes) == 174
    assert splits.classes[1] == "Attaching something to something"
    assert ("74225", "Spinning something that quickly stops spinning", "val", None) in splits.videos
    assert ("1420", None, "test", None) in splits.videos


def test_list_videos_applies_official_split_to_ucf101_subset(real_data_directory):
    listing = list_videos(str(real_data_directory / "ucf101_10"))
    assert Counter(entry.split for entry in listing.entries) == {"train": 528, "test": 212}
    assert (len(listing.classes), listing.skipped_videos) == (10, ())
