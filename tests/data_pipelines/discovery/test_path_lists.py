"""Tests reading `path label` lists, as PyTorchVideo and MMAction2 write them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.discover import list_videos
from tests.helpers.videos import touch_files

LIST = "clip 1.mp4 0\nMr. B, 2.mp4 1\n"


def read_labels(directory, text, name="list.txt"):
    (directory / name).parent.mkdir(exist_ok=True)
    (directory / name).write_bytes(text.encode())
    return {entry.id: entry.labels for entry in list_videos(str(directory / name)).entries}


@pytest.fixture
def flat_directory(tmp_path):
    return touch_files(tmp_path, "clip 1.mp4", "Mr. B, 2.mp4")


@pytest.fixture
def frame_directory(tmp_path):
    names = [f"rawframes/{name}/img_{index}.jpg" for name in ("a 1", "b") for index in range(9)]
    return touch_files(tmp_path, *names)


@pytest.mark.parametrize(
    "variant",
    [
        LIST,
        "\ufeff" + LIST.replace("\n", " \r\n\r\n"),
        *(LIST.replace("mp4 ", f"mp4{separator}") for separator in (",", ";", "\t", " | ", "   ")),
        "Clips of 2024\n# A comment 3\npath label\n" + LIST,
        '"clip 1.mp4","0"\n"Mr. B, 2.mp4","1"',
        'clip 1.mp4 0\n"Mr. B, 2.mp4 1"',
        LIST.replace(".mp4", ""),
        LIST.replace(".mp4", ".avi"),
        LIST.replace(" 0\n", " 0.0\n") + "missing.mp4 7\n",
    ],
)
def test_path_list_is_independent_of_text_format(flat_directory, variant):
    assert read_labels(flat_directory, variant) == {"clip 1.mp4": ("0",), "Mr. B, 2.mp4": ("1",)}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 3 5", ("1", "3", "5")),
        ("1,3", ("1", "3")),
        ("pull up", ("pull up",)),
        ("video", ("video",)),
        ("rock, paper;100 meter dash", ("rock, paper", "100 meter dash")),
        ("-1", ()),
        ("", ()),
    ],
)
def test_path_list_reads_labels_after_path(flat_directory, text, expected):
    assert read_labels(flat_directory, f"clip 1.mp4 {text}\n") == {"clip 1.mp4": expected}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("clip 1.mp4 1.5 3 cat", "line 1 has more than a path and labels"),
        ("clip 1.mp4,cat,train", "line 1 has more than a path and labels"),
        ("clip 1.mp4 0,checked", "line 1 has more than a path and labels"),
        ("uri,label\nclip 1,cat", "no 'path' column"),
        ("clip 1.mp4 cat train", "could be labels, or columns"),
        ("clip 1.mp4,0,5", "could be labels, or columns"),
        ("clip 1.mp4 300 0\nMr. B, 2.mp4 250 1", "could be labels, or columns"),
        ("clip 1.mp4 a b\nMr. B, 2.mp4 a\nclip 1.mp4 b", "could be one class or several"),
        ("other.mp4 1", "None of the videos .* such as other.mp4"),
    ],
)
def test_path_list_raises_when_content_is_ambiguous(flat_directory, text, message):
    with pytest.raises(InputError, match=message):
        read_labels(flat_directory, text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a 1 9 0\nb 8 1 2\n", [("0",), ("1", "2")]),
        ("a 1 9 cat\nb 9 dog\n", [("cat",), ("dog",)]),
        ("a 1 0\nb 9\n", [("0",), ("9",)]),
        ("a 1 9\nb 9\n", [(), ()]),
    ],
)
def test_rawframe_list_does_not_read_frame_count_as_label(frame_directory, text, expected):
    labels = read_labels(frame_directory, text)
    assert labels == dict(zip(["rawframes/a 1", "rawframes/b"], expected, strict=True))


def test_rawframe_list_raises_when_it_has_offsets(frame_directory):
    with pytest.raises(InputError, match="clips at an offset"):
        read_labels(frame_directory, "b 2 5 0\n")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("label_map_k400.txt", "swim\nbig dive\n"),
        ("classInd.txt", "1 swim\n2 big dive\n"),
        ("classes.txt", "big dive 1\nswim 0\n"),
        ("kinetics_400_labels.csv", "id,name\n0,swim\n1,big dive\n"),
        ("class_names.csv", "Name;Index;Notes\nswim;0.0;a\nbig dive;1.0;b\n"),
        ("labels.json", '["swim", "big dive"]'),
        ("kinetics_classnames.json", '{"\\"big dive\\"": 1, "swim": 0}'),
        ("id2label.json", '{"0": "swim", "1": "big dive"}'),
    ],
)
@pytest.mark.parametrize("data_name", ["", "train.txt"])
def test_label_map_names_integer_labels(flat_directory, name, text, data_name, caplog):
    (flat_directory / name).write_text(text)
    (flat_directory / "train.txt").write_text(LIST)
    listing = list_videos(str(flat_directory / data_name))
    labels = {entry.id: entry.labels for entry in listing.entries}
    assert labels == {"clip 1.mp4": ("swim",), "Mr. B, 2.mp4": ("big dive",)}
    assert listing.classes == ("swim", "big dive")
    assert not caplog.messages


def test_label_map_raises_when_it_lacks_an_index(flat_directory):
    (flat_directory / "classes.txt").write_text("swim\ndive\n")
    with pytest.raises(InputError, match=r"label 5, but .*classes.txt names no such class"):
        read_labels(flat_directory, "clip 1.mp4 5\n")


def test_class_directories_name_integer_labels_only_when_they_correspond(tmp_path):
    touch_files(tmp_path, "videos/cat/a.mp4", "videos/cat/b.mp4", "videos/dog/c.mp4")
    text = "cat/a.mp4 1\ncat/b.mp4 {}\ndog/c.mp4 0\n"
    labels = read_labels(tmp_path, text.format(1), "annotations/list.txt")
    assert [*labels.values()] == [("cat",), ("cat",), ("dog",)]
    labels = read_labels(tmp_path, text.format(0), "annotations/list.txt")
    assert [*labels.values()] == [("1",), ("0",), ("0",)]


@settings(max_examples=50)
@given(
    st.dictionaries(
        st.from_regex(r"[a-z][a-z0-9 ,.()]{0,8}\.mp4", fullmatch=True),
        st.lists(st.integers(0, 20), max_size=3, unique=True).map(sorted),
        min_size=1,
        max_size=4,
    )
)
def test_path_list_round_trips_any_names_and_indices(tmp_path_factory, indices_by_name):
    directory = touch_files(tmp_path_factory.mktemp("list"), *indices_by_name)
    expected = {name: tuple(map(str, indices)) for name, indices in indices_by_name.items()}
    text = "".join(f"{name} {' '.join(labels)}\n" for name, labels in expected.items())
    assert read_labels(directory, text) == expected
