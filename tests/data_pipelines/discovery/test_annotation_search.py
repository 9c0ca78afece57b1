"""Tests which annotation files in a directory are used, and that the others are named."""

import pytest

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.discover import list_videos
from tests.helpers.videos import touch_files

CLASS_VIDEOS = ["cat/a.mp4", "cat/b.mp4", "dog/c.mp4", "dog/d.mp4"]
TRAIN_LIST = "cat/a.mp4 0\ndog/c.mp4 1\n"
VALIDATION_LIST = "cat/b.mp4 0\ndog/d.mp4 1\n"
TABLE = "file,class\ncat/a.mp4,x\ncat/b.mp4,y\ndog/c.mp4,x\ndog/d.mp4,y\n"
SPLIT_ROWS = [("cat", "train"), ("cat", "val"), ("dog", "train"), ("dog", "val")]
DIRECTORY_ROWS = [("cat", None), ("cat", None), ("dog", None), ("dog", None)]


@pytest.fixture
def list_directory(tmp_path):
    def list_directory(texts, videos=CLASS_VIDEOS, **options):
        touch_files(tmp_path, *videos, *texts)
        for name, text in texts.items():
            (tmp_path / name).write_text(text)
        return list_videos(str(tmp_path), **options)

    return list_directory


def get_rows(listing):
    return [(";".join(entry.labels), entry.split) for entry in listing.entries]


@pytest.mark.parametrize(
    "texts",
    [
        {"train.csv": TRAIN_LIST, "val.csv": VALIDATION_LIST},
        {"train.csv": TRAIN_LIST, "val.csv": VALIDATION_LIST, "test.csv": VALIDATION_LIST},
        {"TrainList.TXT": TRAIN_LIST, "validation_list.txt": VALIDATION_LIST},
        {"annotations/k_train_videos.txt": TRAIN_LIST, "annotations/k_val.txt": VALIDATION_LIST},
        {"splits/train.txt": "a\nc\n", "splits/val.txt": "b\nd\n"},
        {"train.txt": TRAIN_LIST, "val.txt": VALIDATION_LIST, "trainval.txt": TRAIN_LIST},
        {"train.tsv": "video\tlabel\na.mp4\tcat\nc.mp4\tdog", "dev.csv": "file\nb.mp4\nd.mp4"},
        {"train.txt": TRAIN_LIST.replace("cat/", "/old/cat/").replace("dog/", "/old/dog/")}
        | {"val.txt": VALIDATION_LIST},
        {"my clips.csv": "Set,Clip\ntrain,a.mp4\nval,b.mp4\ntrain,c.mp4\nval,d.mp4"},
    ],
)
@pytest.mark.parametrize("prefix", ["", "videos/"])
def test_lists_in_directory_define_splits(list_directory, texts, prefix, caplog):
    listing = list_directory(texts, [prefix + name for name in CLASS_VIDEOS])
    assert get_rows(listing) == SPLIT_ROWS
    assert (listing.skipped_videos, caplog.messages) == ((), [])


def test_split_argument_selects_numbered_lists(list_directory, caplog):
    texts = {
        "u_train_split_1_videos.txt": VALIDATION_LIST,
        "u_val_split_1_videos.txt": TRAIN_LIST,
        "u_train_split_2_videos.txt": TRAIN_LIST,
        "u_val_split_2_videos.txt": VALIDATION_LIST,
    }
    assert get_rows(list_directory(texts, split=2)) == SPLIT_ROWS
    assert "Not using u_train_split_1_videos.txt, u_val_split_1_videos.txt" in caplog.text
    assert get_rows(list_directory(texts))[0] == ("cat", "val")
    with pytest.raises(InputError, match="Choose from: 1, 2"):
        list_directory(texts, split=3)


def test_lists_select_split_directory_when_names_repeat(list_directory):
    videos = [f"videos_{split}/{name}.mp4" for split in ("train", "val") for name in "ab"]
    texts = {"train_list.txt": "a.mp4 0\nb.mp4 1", "val_list.txt": "a.mp4 1\nb.mp4 0"}
    rows = get_rows(list_directory(texts, videos))
    assert rows == [("0", "train"), ("1", "train"), ("1", "val"), ("0", "val")]


@pytest.mark.parametrize("validation_list", ["b.mp4 0\nd.mp4 1", "b.mp4 0"])
def test_integer_labels_get_same_names_in_every_list(list_directory, validation_list):
    videos = ["train/cat/a.mp4", "train/dog/c.mp4", "val/cat/b.mp4", "val/dog/d.mp4"]
    if "d.mp4" in validation_list:
        videos[2:] = ["val/b.mp4", "val/d.mp4"]
    listing = list_directory({"train.txt": TRAIN_LIST, "val.txt": validation_list}, videos)
    assert (listing.classes, get_rows(listing)[2]) == (("cat", "dog"), ("cat", "val"))


def test_video_list_takes_precedence_over_rawframe_list(list_directory):
    videos = ["videos/a.mp4", "rawframes/a/1.jpg", "rawframes/a/2.jpg"]
    texts = {"train_videos.txt": "a.mp4 0", "train_rawframes.txt": "a 2 0"}
    assert [entry.id for entry in list_directory(texts, videos).entries] == ["videos/a.mp4"]


def test_hugging_face_metadata_is_read_per_split_directory(list_directory, caplog):
    texts = {
        "data/train/metadata.jsonl": '{"file_name": "a.mp4", "labels": ["x", "y"]}\n',
        "data/validation/metadata.csv": "file_name,label,quality_score\na.mp4,y,3\n",
    }
    videos = ["data/test/a.mp4", "data/train/a.mp4", "data/validation/a.mp4"]
    assert get_rows(list_directory(texts, videos)) == [("", "test"), ("x;y", "train"), ("y", "val")]
    assert "Unlabeled, since not in" in caplog.text


def test_table_in_root_keeps_splits_of_directories(list_directory):
    texts = {"metadata.csv": "file_name,label\ntrain/a.mp4,x\ntest/b.mp4,y\n"}
    listing = list_directory(texts, ["train/a.mp4", "test/b.mp4"])
    assert get_rows(listing) == [("y", "test"), ("x", "train")]


@pytest.mark.parametrize(
    "texts",
    [
        {"speed_test.csv": "file,label\ndriving_test/a.mp4,x\nwalk/b.mp4,y"},
        {
            "driving_test/labels.csv": "file,label\na.mp4,x",
            "walk/labels.csv": "file,label\nb.mp4,y",
        },
    ],
)
def test_name_that_only_mentions_a_split_assigns_none(list_directory, texts):
    listing = list_directory(texts, ["driving_test/a.mp4", "walk/b.mp4"])
    assert get_rows(listing) == [("x", None), ("y", None)]


@pytest.mark.parametrize(
    ("labels", "is_used"), [("0110", True), ("xyxy", True), ("5775", False), ("wxyz", False)]
)
def test_list_of_any_name_is_used_when_its_values_are_classes(list_directory, labels, is_used):
    videos = [f"{name}.mp4" for name in "abcd"]
    text = "".join(f"{video} {label}\n" for video, label in zip(videos, labels, strict=True))
    rows = get_rows(list_directory({"data.txt": text}, videos))
    assert "".join(label for label, _ in rows) == (labels if is_used else "")


def test_table_overrides_directory_names(list_directory):
    assert get_rows(list_directory({"t.csv": TABLE})) == [("x", None), ("y", None)] * 2


def test_split_lists_apply_to_time_ranges_of_table(list_directory):
    texts = {
        "labels.csv": "file,label,start,end\na.mp4,x,0,1\na.mp4,y,1,2\nb.mp4,x,0,1\n",
        "train.txt": "a.mp4",
        "val.txt": "b.mp4",
    }
    listing = list_directory(texts, ["a.mp4", "b.mp4"])
    assert get_rows(listing) == [("x", "train"), ("y", "train"), ("x", "val")]
    assert [entry.group for entry in listing.entries] == ["a.mp4", "a.mp4", "b.mp4"]


def test_unlisted_videos_are_training_videos_when_there_is_no_training_list(list_directory):
    rows = get_rows(list_directory({"val.txt": VALIDATION_LIST}))
    assert rows == [("cat", None), ("cat", "val"), ("dog", None), ("dog", "val")]


def test_unlisted_and_missing_videos_are_reported_when_there_is_a_training_list(list_directory):
    listing = list_directory({"train.txt": TRAIN_LIST + "cat/e.mp4 0", "val.txt": "cat/b.mp4"})
    assert get_rows(listing) == SPLIT_ROWS[:3]
    assert sorted(video.id for video in listing.skipped_videos) == ["cat/e.mp4", "dog/d.mp4"]


@pytest.mark.parametrize(
    ("texts", "reason"),
    [
        ({"hard.csv": "path,label\ncat/a.mp4,x\n"}, "lists only 1 of 4 videos"),
        ({"predictions.csv": TABLE}, "seems to hold predictions"),
        ({"t.csv": TABLE.replace("class", "class,score")}, "seems to hold predictions"),
        ({"labels.csv": TABLE, "labels2.csv": TABLE.replace("x", "z")}, "different labels"),
        ({"metadata.csv": TABLE.replace("class", "species")}, "one of species, name it label"),
        ({"t.csv": TABLE.replace("class", "lable")}, "'lable' but none called 'label'"),
        ({"t.csv": TABLE.replace("mp4", "jpg")}, "add a header row"),
        ({"sizes.txt": TRAIN_LIST + VALIDATION_LIST}, "it has no header"),
        ({"classes.txt": "cat\ndog\n"}, "class names apply only to"),
        ({"labels.xlsx": "", "metadata.parquet": "", "gt.json": "{}"}, "Save it as a CSV table"),
        ({"cat/a.json": "{}", "cat/b.mp4.txt": "x"}, "belongs to a single video"),
    ],
)
def test_unused_annotation_file_is_named_with_reason(list_directory, texts, reason, caplog):
    listing = list_directory(texts)
    assert get_rows(listing) == DIRECTORY_ROWS
    (message,) = caplog.messages
    assert reason in message and all(name in message for name in texts)
    assert sorted(video.id for video in listing.skipped_videos) == sorted(texts)


def test_official_lists_take_precedence_and_other_table_is_named(list_directory, caplog):
    texts = {"trainlist01.txt": TRAIN_LIST, "testlist01.txt": VALIDATION_LIST, "t.csv": TABLE}
    assert list_directory(texts).classes == ("cat", "dog")
    assert "Not using t.csv" in caplog.text


def test_other_split_list_is_named_when_training_list_is_passed(list_directory, tmp_path, caplog):
    list_directory({"train.txt": TRAIN_LIST, "val.txt": VALIDATION_LIST})
    assert get_rows(list_videos(str(tmp_path / "train.txt"))) == [("cat", None), ("dog", None)]
    assert "Not using val.txt" in caplog.text


@pytest.mark.parametrize(
    ("validation_list", "message"),
    [
        (TRAIN_LIST, "put cat/a.mp4 in both the train and the val split"),
        ("path,start\ncat/b.mp4,soon", "val.txt, line 2: .* To ignore this file"),
    ],
)
def test_list_videos_raises_when_split_list_is_invalid(list_directory, validation_list, message):
    with pytest.raises(InputError, match=message):
        list_directory({"train.txt": TRAIN_LIST, "val.txt": validation_list})
