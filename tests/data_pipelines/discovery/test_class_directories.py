"""Tests deriving labels and splits from directory names."""

import itertools

import pytest

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.discover import list_videos
from data_pipelines.youtube8m.shard_discovery import find_shards
from tests.helpers.videos import touch_files

LAYOUTS = {
    "flat": {"a.mp4": (None, None), "b.MOV": (None, None)},
    "single directory": {"videos/a.mp4": (None, None), "videos/b.mp4": (None, None)},
    "classes": {"cat/a.mp4": ("cat", None), "dog/day1/b.avi": ("dog", None)},
    "classes below a common directory": {
        "all/cat/a.mp4": ("cat", None),
        "all/dog/a.mp4": ("dog", None),
    },
    "video outside class directories": {
        "cat/a.mp4": ("cat", None),
        "dog/a.mp4": ("dog", None),
        "x.mp4": (None,) * 2,
    },
    "splits above classes": {
        "Train/cat/a.mp4": ("cat", "train"),
        "validation/dog/a.mp4": ("dog", "val"),
        "test/a.mp4": (None, "test"),
    },
    "classes above splits": {
        "cat/train/a.mp4": ("cat", "train"),
        "dog/test/a.mp4": ("dog", "test"),
    },
    "splits only": {"train/a.mp4": (None, "train"), "val/a.mp4": (None, "val")},
    "class named train": {"bus/a.mp4": ("bus", None), "train/a.mp4": ("train", None)},
    "class named train within a split": {
        "train/bus/a.mp4": ("bus", "train"),
        "train/train/a.mp4": ("train", "train"),
        "test/train/a.mp4": ("train", "test"),
    },
}


def list_labels_and_splits(root):
    entries = list_videos(str(root)).entries
    return {entry.id: (";".join(entry.labels) or None, entry.split) for entry in entries}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_list_videos_derives_labels_and_splits_from_directories(tmp_path, layout):
    assert list_labels_and_splits(touch_files(tmp_path, *layout)) == layout


def test_list_videos_finds_image_sequences_and_ignores_thumbnails(tmp_path):
    frames = [f"train/{clip}/img_{n}.jpg" for clip in ("cat/a", "dog/b") for n in (1, 2)]
    touch_files(tmp_path, *frames, "test/cat/c.mp4", "test/cat/1.jpg", "test/cat/2.jpg")
    assert list_labels_and_splits(tmp_path) == {
        "train/cat/a": ("cat", "train"),
        "train/dog/b": ("dog", "train"),
        "test/cat/c.mp4": ("cat", "test"),
    }


def test_list_videos_ignores_hidden_files_and_vidjax_outputs(tmp_path):
    touch_files(
        tmp_path, "a.mp4", "._a.mp4", ".git/b.mp4", "__MACOSX/a.mp4", "notes.txt", "Thumbs.db"
    )
    touch_files(tmp_path, "run/config.json", "run/model.json", "run/clip.gif")
    touch_files(tmp_path, "out/prepared.json", "out/train-0.tfrecord")
    assert list(list_labels_and_splits(tmp_path)) == ["a.mp4"]
    assert dict(list_videos(str(tmp_path)).skipped_videos) == {
        **dict.fromkeys(("._a.mp4", ".git/", "__MACOSX/"), "ignored: hidden"),
        **dict.fromkeys(("notes.txt", "Thumbs.db"), "ignored: not a video"),
        **dict.fromkeys(("out/", "run/"), "ignored: an output directory of vidjax"),
    }


def test_list_videos_follows_symlinks_without_looping(tmp_path):
    touch_files(tmp_path, "data/cat/a.mp4", "elsewhere/b.mp4")
    (tmp_path / "data/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/cat/again").symlink_to(tmp_path / "data")
    assert list(list_labels_and_splits(tmp_path / "data")) == ["cat/a.mp4", "dog/b.mp4"]


def test_list_videos_groups_ucf101_clips_by_source_video(tmp_path):
    touch_files(tmp_path, "A/v_A_g01_c01.avi", "A/v_A_g01_c02.avi", "A/v_A_g02_c01.avi")
    groups = [entry.group for entry in list_videos(str(tmp_path)).entries]
    assert groups == ["v_A_g01", "v_A_g01", "v_A_g02"]


@pytest.mark.parametrize(
    ("names", "relative_path", "options", "message"),
    [
        (["clips/a.mp4"], "clps", {}, "does not exist. Did you mean .*clips"),
        (["notes.txt"], "", {}, "no videos in"),
        (
            ["train/a.mp4", "test/a.mp4", "extra/a.mp4"],
            "",
            {},
            r"next to other directories \(extra\)",
        ),
        (["labels.xlsx"], "labels.xlsx", {}, "Save the sheet as CSV"),
        (["a.mp4"], "", {"split": 2}, "official lists"),
        (["a/1.jpg", "a/2.jpg"], "", {"fps": 0}, "fps must be a positive"),
        (["a/1.jpg", "a/2.jpg"], "", {"fps": float("nan")}, "fps must be a positive"),
    ],
)
def test_list_videos_raises_when_input_is_invalid(tmp_path, names, relative_path, options, message):
    with pytest.raises(InputError, match=message):
        list_videos(str(touch_files(tmp_path, *names) / relative_path), **options)


def test_traversal_reads_each_directory_once_when_all_are_cross_linked(tmp_path):
    names = "abcdefghijkl"
    touch_files(
        tmp_path, *(f"{name}/{name}.{suffix}" for name in names for suffix in ("mp4", "tfrecord"))
    )
    for name, other in itertools.permutations(names, 2):
        (tmp_path / name / other).symlink_to(tmp_path / other)
    assert list_labels_and_splits(tmp_path) == {
        f"{name}/{name}.mp4": (name, None) for name in names
    }
    for data_path in tmp_path, tmp_path / "**/*.tfrecord":
        assert find_shards(data_path) == [f"{tmp_path}/{name}/{name}.tfrecord" for name in names]


def test_list_videos_warns_when_class_directory_is_empty(tmp_path, caplog):
    touch_files(tmp_path, "cat/a.mp4", "dog/.DS_Store", "notes/a.txt")
    assert list_labels_and_splits(tmp_path) == {"cat/a.mp4": (None, None)}
    assert caplog.messages == ["No videos in dog/. Empty directories do not define classes."]
