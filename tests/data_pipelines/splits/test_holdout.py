"""Tests the selection of holdout videos."""

import csv
import dataclasses
import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.datasets.resplitting import assign_folds
from data_pipelines.splits.holdout import split_videos
from data_pipelines.splits.overlap import compute_overlap_mask
from data_pipelines.storage.cache import compute_fingerprint
from tests.helpers.recordings import (
    get_ids,
    get_scenes,
    make_clip_frames,
    make_video,
    write_recordings,
)
from tests.helpers.videos import write_indexed_video


def get_labels(videos):
    return {label for video in videos for label in video.labels}


def test_holdout_is_ten_percent_and_seldom_moves_videos_when_others_are_added():
    videos = [make_video(index) for index in range(2000)]
    split = split_videos(videos)
    assert (split.holdout_name, len(split.train), len(split.holdout)) == ("tenth", 1800, 200)
    assert len(get_ids(split_videos(videos[:1800]).holdout) - get_ids(split.holdout)) < 15


def test_holdout_keeps_transitively_linked_videos_together():
    # In each block of four videos, 0-1 and 2-3 share a group, and 1-2 share a digest.
    digests = [compute_fingerprint([index // 4, (index % 4 + 1) // 2]) for index in range(400)]
    videos = [
        make_video(index, group=f"g{index // 2}", digest=digests[index]) for index in range(400)
    ]
    split = split_videos(videos)
    train, holdout = ({int(video.id) // 4 for video in subset} for subset in split[:2])
    assert holdout and not train & holdout
    assert get_ids(split_videos(videos[::-1]).holdout) == get_ids(split.holdout)


@pytest.mark.parametrize("video_count", range(2, 8))
def test_split_videos_leaves_no_split_empty(video_count):
    split = split_videos([make_video(index) for index in range(video_count)])
    assert split.train and split.holdout


@pytest.mark.parametrize(("class_size", "expected_size"), [(2, 200), (5, 200), (15, 300)])
def test_both_splits_contain_every_class_when_classes_are_small(class_size, expected_size):
    videos = [
        make_video(f"{class_index}x{index}", f"class {class_index}")
        for class_index in range(200)
        for index in range(class_size)
    ]
    split = split_videos(videos)
    assert [len(get_labels(subset)) for subset in split[:2]] == [200, 200]
    assert len(split.holdout) == expected_size


def test_split_videos_has_empty_holdout_when_there_is_one_video():
    assert [len(subset) for subset in split_videos([make_video("a")])[:2]] == [1, 0]


@pytest.mark.parametrize("outlier_count", [0, 1])
def test_one_scene_is_still_split_and_reported(outlier_count):
    videos = [
        make_video(index, "ab"[index % 2], make_clip_frames(int(index < outlier_count), index))
        for index in range(60)
    ]
    split = split_videos(videos)
    assert sorted(video.labels[0] for video in split.holdout) == list("aaabbb")
    assert split.count_shared_scene_videos() >= 6 - outlier_count


def test_one_scene_is_split_by_recording_names():
    videos = [
        make_video(f"day{index // 6}_{index}.mp4", "ab"[index % 2], make_clip_frames(0, index))
        for index in range(60)
    ]
    split = split_videos(videos)
    assert len({video.id.partition("_")[0] for video in split.holdout}) == 1
    assert len(split.holdout) == split.count_shared_scene_videos() == 6


def test_class_with_one_recording_is_split_without_splitting_other_recordings():
    videos = [
        make_video(f"day{index // 10}_{index}.mp4", "a" if index < 10 else "b")
        for index in range(50)
    ]
    split = split_videos(videos)
    assert sorted(video.labels[0] for video in split.holdout) == ["a"] + ["b"] * 10
    assert split.count_shared_scene_videos() == 1


def test_explicit_group_stays_whole_even_when_it_is_a_whole_class():
    videos = [make_video(index, "a", group="only") for index in range(10)]
    videos += [make_video(index, "b", group=f"g{index // 2}") for index in range(10, 30)]
    assert [video.labels for video in split_videos(videos).holdout] == [("b",), ("b",)]


def test_time_ranges_of_one_file_are_split_where_they_do_not_overlap():
    starts = [10 * pair + offset for pair in range(10) for offset in (0, 2)]
    videos = [
        make_video(start, "a", group="long.mp4", source_range=("1", start, start + 5))
        for start in starts
    ]
    split = split_videos(videos)
    assert len({int(video.id) // 10 for video in split.holdout}) == 1
    assert len(split.holdout) == split.count_shared_scene_videos() == 2


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ({"train": "a", "val": "a", "test": "a"}, "val"),
        ({"train": "a", "val": None, "test": "a"}, "test"),
        ({"train": "a", "test": "a", "unused": "a"}, "test"),
        ({"train": None, "val": None, "test": None}, "val"),
        ({"train": "a", "test": None}, "tenth"),
    ],
)
def test_split_videos_prefers_labeled_validation_to_test(labels, expected):
    videos = [
        make_video(f"{name}{index}", label, split=name)
        for name, label in labels.items()
        for index in range(3)
    ]
    split = split_videos(videos)
    assert split.holdout_name == expected
    assert {video.split for video in split.train} == {"train"}
    assert {video.split for video in split.holdout} == {expected.replace("tenth", "train")}


def test_explicit_split_is_kept_and_its_shared_scenes_are_counted():
    videos = [
        make_video(index, "a", make_clip_frames(scene, index), split=name)
        for index, (name, scene) in enumerate([("train", 0), ("train", 1), ("val", 1), ("val", 2)])
    ]
    split = split_videos(videos)
    assert (get_ids(split.train), split.count_shared_scene_videos()) == ({"0", "1"}, 1)


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return write_recordings(tmp_path_factory.mktemp("recordings"), range(16))


@pytest.fixture(scope="module")
def prepared(recordings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("prepared")
    vidjax.prepare(recordings, directory, short_side=32, holdout_fraction=0.25)
    return directory


def test_prepare_and_training_hold_out_the_same_recordings_at_any_frame_size(recordings, prepared):
    rows = csv.DictReader((prepared / "videos.csv").read_text().splitlines())
    expected_ids = {row["id"] for row in rows if row["split"] == "val"}
    assert (len(expected_ids), len(get_scenes(expected_ids))) == (12, 4)
    raw_data = open_dataset(recordings, 8, holdout_fraction=0.25)
    prepared_data = open_dataset(prepared, 32)
    assert get_ids(raw_data.eval) == get_ids(prepared_data.eval) == expected_ids
    assert raw_data.eval[0].scene_signature == prepared_data.eval[0].scene_signature != ""
    assert len(open_dataset(prepared, 32, holdout_fraction=0.5).eval) == 24


@pytest.mark.parametrize("is_dmvr", [False, True])
def test_records_without_signatures_are_grouped_by_their_frames(prepared, tmp_path, is_dmvr):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    for path in tmp_path.glob("clips-*.json"):
        index = json.loads(path.read_text())
        for video in index["videos"]:
            del video["scene_signature"]
        path.write_text(json.dumps(index | {"version": 1}))
    if is_dmvr:
        for path in [*tmp_path.glob("*.json"), *tmp_path.glob("*.csv")]:
            path.unlink()
    data = open_dataset(tmp_path, 32, holdout_fraction=0.25)
    assert get_ids(data.eval) == get_ids(open_dataset(prepared, 32).eval)


def test_assign_folds_keeps_recordings_together(prepared):
    source = open_dataset(prepared, 32).train
    folds = assign_folds(source, 3)
    for fold_index in range(3):
        scenes = get_scenes(source.get_ids(np.flatnonzero(folds == fold_index)))
        assert sorted(scene % 2 for scene in scenes) == [0, 0, 1, 1]


@pytest.mark.parametrize("fraction", [0, 1, 20, -0.1, float("nan")])
def test_open_dataset_raises_when_holdout_fraction_is_out_of_range(prepared, fraction):
    with pytest.raises(vidjax.InputError, match="must be above 0 and below 1"):
        open_dataset(prepared, 32, holdout_fraction=fraction)


def test_open_dataset_excludes_duplicate_of_holdout_video_from_training(tmp_path, caplog):
    write_indexed_video(tmp_path / "train/unique.mp4")
    shutil.copy(
        write_indexed_video(tmp_path / "test/a.mp4", first_index=50), tmp_path / "train/copy.mp4"
    )
    data = open_dataset(tmp_path, 48)
    assert (get_ids(data.train), get_ids(data.eval)) == ({"train/unique.mp4"}, {"test/a.mp4"})
    assert "Not training on train/copy.mp4" in caplog.text


time_ranges = st.lists(
    st.tuples(st.integers(0, 1), st.integers(0, 9), st.integers(1, 4)), max_size=6
)
"""Lists of a file digest, a start second and a duration."""


@given(time_ranges, time_ranges)
def test_compute_overlap_mask_is_true_when_a_second_is_shared(video_ranges, holdout_ranges):
    videos = [
        dataclasses.replace(make_video(0), source_range=(str(digest), start, start + duration))
        for digest, start, duration in video_ranges
    ]
    intervals = [(digest, start, start + duration) for digest, start, duration in holdout_ranges]
    holdout_seconds = {
        (digest, second) for digest, start, end in intervals for second in range(start, end)
    }
    expected = [
        any((digest, start + offset) in holdout_seconds for offset in range(duration))
        for digest, start, duration in video_ranges
    ]
    assert compute_overlap_mask(videos, intervals) == expected
