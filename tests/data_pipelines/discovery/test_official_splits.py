"""Tests matching official split files to video files."""

import json

import pytest

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.discover import list_videos
from tests.helpers.videos import touch_files

UCF101 = {
    "lists/classInd.txt": "1 Swim\r\n2 Dive\r\n",
    "lists/trainlist01.txt": "Swim/v_Swim_g01_c01.avi 1\r\nDive/v_Dive_g01_c01.avi 2\r\n",
    "lists/testlist01.txt": "Swim/v_Swim_g02_c01.avi\r\n",
    "lists/trainlist02.txt": "Swim/v_Swim_g02_c01.avi 1\r\n",
    "lists/testlist02.txt": "Swim/v_Swim_g01_c01.avi\r\nDive/v_Dive_g01_c01.avi\r\n",
    "UCF-101/Swim/v_Swim_g01_c01.avi": "",
    "UCF-101/Swim/v_Swim_g02_c01.mp4": "",
    "UCF-101/Dive/v_Dive_g01_c01/1.jpg": "",
    "UCF-101/Dive/v_Dive_g01_c01/2.jpg": "",
}
SOMETHING_SOMETHING = {
    "labels/labels.json": json.dumps({"Pushing something": "1", "Turning something": "0"}),
    "labels/train.json": json.dumps([{"id": "1", "template": "Pushing [something]"}]),
    "labels/validation.json": json.dumps([{"id": "2", "template": "Turning [something]"}]),
    "labels/test.json": json.dumps([{"id": "3"}]),
    **{f"videos/{video_id}.webm": "" for video_id in (1, 2, 3)},
}
KINETICS_HEADER = "label,youtube_id,time_start,time_end,split\n"


def write_and_list_dataset(root, contents, split=None):
    touch_files(root, *contents)
    for name, text in contents.items():
        (root / name).write_text(text)
    return list_videos(str(root), split)


def summarize_entries(listing):
    return {(entry.id.split("/")[-1], *entry.labels, entry.split) for entry in listing.entries}


def test_ucf101_matches_any_video_format_and_keeps_class_order(tmp_path):
    listing = write_and_list_dataset(tmp_path, UCF101)
    assert listing.classes == ("Swim", "Dive")
    assert summarize_entries(listing) == {
        ("v_Swim_g01_c01.avi", "Swim", "train"),
        ("v_Dive_g01_c01", "Dive", "train"),
        ("v_Swim_g02_c01.mp4", "Swim", "test"),
    }


def test_ucf101_uses_requested_split(tmp_path):
    assert summarize_entries(write_and_list_dataset(tmp_path, UCF101, split=2)) == {
        ("v_Swim_g01_c01.avi", "Swim", "test"),
        ("v_Dive_g01_c01", "Dive", "test"),
        ("v_Swim_g02_c01.mp4", "Swim", "train"),
    }


def test_ucf101_assigns_groups_when_test_list_is_missing(tmp_path):
    contents = {name: text for name, text in UCF101.items() if "testlist" not in name}
    groups = {entry.group for entry in write_and_list_dataset(tmp_path, contents).entries}
    assert groups == {"v_Swim_g01", "v_Dive_g01"}


def test_listed_video_is_skipped_when_file_is_missing(tmp_path):
    listing = write_and_list_dataset(
        tmp_path, UCF101 | {"lists/testlist01.txt": "Swim/missing.avi\n"}
    )
    assert listing.skipped_videos == (
        ("missing", "in the test list, but not found"),
        ("UCF-101/Swim/v_Swim_g02_c01.mp4", "ignored: not in the lists of UCF101 split 1"),
    )


@pytest.mark.parametrize(
    ("split", "expected_splits"), [(None, "train test unused"), (3, "test unused train")]
)
def test_hmdb51_assigns_labels_and_splits(tmp_path, split, expected_splits):
    names = ["#1_(a).avi", "b 2.avi", "c.avi"]
    contents = {
        "splits/ride_bike_test_split1.txt": "{} 1 \n{} 2 \n{} 0 \n".format(*names),
        "splits/ride_bike_test_split3.txt": "{} 2 \n{} 0 \n{} 1 \n".format(*names),
        **{f"ride_bike/{name}": "" for name in names},
    }
    assert summarize_entries(write_and_list_dataset(tmp_path, contents, split)) == {
        (name, "ride_bike", split_name)
        for name, split_name in zip(names, expected_splits.split(), strict=True)
    }


def test_kinetics_matches_trimmed_clips_and_time_ranges_of_full_videos(tmp_path):
    contents = {
        "kinetics-400_train.csv": KINETICS_HEADER + '"air drumming",-abc,5,15,train\n',
        "validate.csv": KINETICS_HEADER + "archery,def,20,30,val\n",
        "test.csv": "youtube_id,time_start,time_end,split\nghi,0,10,test\n",
        **dict.fromkeys(["train/-abc_000005_000015.mp4", "def.mkv", "ghi_000000_000010.mp4"], ""),
    }
    listing = write_and_list_dataset(tmp_path, contents)
    assert summarize_entries(listing) == {
        ("-abc_000005_000015.mp4", "air drumming", "train"),
        ("def.mkv@20-30", "archery", "val"),
        ("ghi_000000_000010.mp4", "test"),
    }
    assert {(entry.start, entry.end) for entry in listing.entries} == {(None, None), (20, 30)}


def test_something_something_reads_labels_and_test_answers(tmp_path):
    listing = write_and_list_dataset(tmp_path, SOMETHING_SOMETHING)
    assert listing.classes == ("Turning something", "Pushing something")
    assert summarize_entries(listing) == {
        ("1.webm", "Pushing something", "train"),
        ("2.webm", "Turning something", "val"),
        ("3.webm", "test"),
    }
    labeled_listing = write_and_list_dataset(
        tmp_path, {"labels/test-answers.csv": "3;Turning something\n"}
    )
    assert ("3.webm", "Turning something", "test") in summarize_entries(labeled_listing)


@pytest.mark.parametrize(
    ("contents", "split", "message"),
    [
        (UCF101, 3, "Unknown `split` '3'. Choose from: 1, 2"),
        (UCF101, 0, "Unknown `split` '0'"),
        (UCF101 | {"lists/testlist01.txt": "\n"}, None, "testlist01.txt is empty"),
        ({"val.csv": KINETICS_HEADER}, None, "val.csv has a header but no rows"),
        ({"val.csv": KINETICS_HEADER + "Yoga,a,0,9\nyoga,b,0,9"}, None, "'Yoga' and 'yoga'"),
        (SOMETHING_SOMETHING, 2, "split '2'"),
        (UCF101 | SOMETHING_SOMETHING, None, "both UCF101 split 1 and Something-Something"),
        (UCF101 | {"lists/testlist01.txt": "\nnonsense\n"}, None, "testlist01.txt, line 2"),
        (UCF101 | {"lists/testlist01.txt": "Swim/v_Swim_g01_c01.avi"}, None, "in both the"),
        ({"trainlist01.txt": "A/a.avi 1", "b.avi": ""}, None, "none of their videos, such as a"),
        ({"val.csv": KINETICS_HEADER + "a,b,,1,val"}, None, "val.csv, line 2 lacks"),
        ({"val.csv": KINETICS_HEADER + "a,b,9,1,val"}, None, "val.csv, line 2: .* not after"),
        (SOMETHING_SOMETHING | {"labels/train.json": "[{"}, None, "train.json is not valid JSON"),
        (
            SOMETHING_SOMETHING | {"labels/train.json": "[" * 10**5},
            None,
            "train.json is not valid JSON",
        ),
        (SOMETHING_SOMETHING | {"labels/labels.json": "[0]"}, None, "does not map class names"),
        (
            SOMETHING_SOMETHING | {"labels/labels.json": '{"a": 1e999}'},
            None,
            "does not map class names",
        ),
        (
            SOMETHING_SOMETHING
            | {"labels/train.json": '[{"id": "1", "template": "a"}, {"template": "b"}]'},
            None,
            "train.json: item 2 has no id",
        ),
    ],
)
def test_list_videos_raises_when_split_files_are_invalid(tmp_path, contents, split, message):
    with pytest.raises(InputError, match=message):
        write_and_list_dataset(tmp_path, contents, split)


def test_list_videos_raises_when_split_file_is_unreadable(tmp_path):
    (tmp_path / "trainlist01.txt").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"trainlist01\.txt cannot be read"):
        list_videos(str(tmp_path))
