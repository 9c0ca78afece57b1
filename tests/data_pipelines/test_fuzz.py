"""Tests that every parser returns a result or raises `InputError`, for any input."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.discover import list_videos
from data_pipelines.records import tfrecord
from data_pipelines.sampling.clips import parse_transform
from tests.helpers.fuzzing import encode_tfrecord
from tests.helpers.videos import touch_files

WORDS = [
    *"path label split group start end youtube_id time_start time_end train test".split(),
    *"a.avi A/a.avi A . .. ~ ~nobody 0 1 2 1.5 1e99 1:2:3 ٣ ² nan".split(),
    *",;\t|\"' /\\\n\r\0\x85\ufeff",
    "9" * 5000,
]
texts = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=12).map("".join)
cells = st.sampled_from(WORDS) | texts
rows = st.lists(st.lists(cells, max_size=5).map(",".join), max_size=4).map("\n".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["a", "1", "[a]"]),
    lambda children: (
        st.lists(children, max_size=3)
        | st.dictionaries(st.sampled_from(["id", "template", "a"]), children)
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def make_directory(tmp_path_factory):
    return lambda: touch_files(tmp_path_factory.mktemp("fuzz"), "A/a.avi")


def check_listing(path):
    try:
        listing = list_videos(str(path))
    except InputError as error:
        assert str(path) in str(error) or "a.avi" in str(error)
        return
    assert all(isinstance(name, str) for name in listing.classes)
    assert len({entry.id for entry in listing.entries}) == len(listing.entries)
    for entry in listing.entries:
        assert set(entry.labels) <= set(listing.classes)
        assert entry.end is None or 0 <= (entry.start or 0) < entry.end < float("inf")


@settings(max_examples=300)
@given(st.sampled_from(["", "path\n", "path,start,end\n", "path,label,split,group\n"]), rows)
def test_list_videos_returns_or_raises_input_error_when_table_is_random(
    make_directory, header, body
):
    path = make_directory() / "table.csv"
    path.write_bytes((header + body).encode())
    check_listing(path)


@pytest.mark.parametrize(
    ("name", "prefix", "sibling_files"),
    [
        ("trainlist01.txt", "A/a.avi", {}),
        ("classInd.txt", "1 ", {"testlist01.txt": "A/a.avi"}),
        ("A_test_split1.txt", "a.avi ", {}),
        ("val.csv", "youtube_id,time_start,time_end,label\na,", {}),
        ("test-answers.csv", "1;", {"test.json": '[{"id": "a"}]'}),
    ],
)
@settings(max_examples=60)
@given(content=rows.map(str.encode) | st.binary(max_size=20))
def test_list_videos_returns_or_raises_input_error_when_text_list_is_random(
    make_directory, name, prefix, sibling_files, content
):
    directory = make_directory()
    for sibling_name, text in sibling_files.items():
        (directory / sibling_name).write_text(text)
    (directory / name).write_bytes(prefix.encode() + content)
    check_listing(directory)


@given(st.sampled_from(["train.json", "labels.json"]), json_values.map(json.dumps) | texts)
def test_list_videos_returns_or_raises_input_error_when_json_list_is_random(
    make_directory, name, content
):
    directory = make_directory()
    (directory / "train.json").write_text('[{"id": "a", "template": "[a]"}]')
    (directory / name).write_bytes(content.encode())
    check_listing(directory)


@st.composite
def splice_bytes(draw, content):
    """Replaces a random range of `content` with up to four random bytes."""
    offsets = st.integers(0, len(content))
    start = draw(offsets)
    replacement = draw(st.binary(max_size=4))
    removed_length = draw(st.integers(0, 4) | offsets)
    return content[:start] + replacement + content[start + removed_length :]


@given(splice_bytes(encode_tfrecord(b"one", b"", b"three")) | st.binary())
def test_scan_records_round_trips_or_raises_input_error(make_directory, content):
    path = make_directory() / "a.tfrecord"
    path.write_bytes(content)
    try:
        assert encode_tfrecord(*(payload for _, payload in tfrecord.scan_records(path))) == content
    except InputError as error:
        assert str(path) in str(error)


@given(st.lists(st.sampled_from(["rev", "shuffle", *"-x.02٣\n"]) | st.text()).map("".join))
def test_parse_transform_returns_valid_speed_or_raises_input_error(name):
    try:
        assert 0 < parse_transform(name).speed < 100
    except InputError as error:
        assert name in str(error)


def test_parsers_stay_within_memory_and_time_limits(pytestconfig):
    command = [sys.executable, "-m", "tests.helpers.fuzzing", "60"]
    result = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
