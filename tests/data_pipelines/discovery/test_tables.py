"""Tests reading a table of video paths in the formats that editors and spreadsheets produce."""

import unicodedata

import pytest
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.discovery.discover import list_videos
from data_pipelines.preparation.manifest import make_origin
from data_pipelines.preparation.pipeline import prepare_videos
from tests.helpers.videos import touch_files, write_indexed_video

TABLE = "path,label,split,start\nclips/a.mp4,cat,train,1.5\nclips/b.mp4,big dog,val,\n"


@pytest.fixture
def list_table(tmp_path):
    touch_files(tmp_path, "clips/a.mp4", "clips/b.mp4", "clips/c, d.mp4")

    def list_table(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list_videos(str(tmp_path / name))

    return list_table


def test_table_reads_every_column(list_table, tmp_path):
    listing = list_table(
        "path,label,split,group,start,end\n"
        "clips/a.mp4,cat,training,monday,1.5,0:01:02\n"
        f"{tmp_path}/clips/b.mp4,,Validation,,,\n"
    )
    assert [
        (entry.id, entry.labels, entry.split, entry.group, entry.start, entry.end)
        for entry in listing.entries
    ] == [
        ("clips/a.mp4@1.5-62", ("cat",), "train", "monday", 1.5, 62),
        ("clips/b.mp4", (), "val", None, None, None),
    ]
    assert listing.entries[0].path == str(tmp_path / "clips/a.mp4")
    assert listing.classes == ("cat",)


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", ";").replace("1.5", "1,5"),
        TABLE.replace(",", " , "),
        TABLE.replace("/", "\\"),
        TABLE.replace("path,label", '"Path",LABEL'),
        TABLE.replace("\n", ",,\n,,,\n\n"),
        "Our clips\n\n" + TABLE,
        TABLE + TABLE,
        TABLE.rstrip(",\n"),
        "Videos\nName,Ann\n" + TABLE,
        TABLE.replace("path,label,split,start", "File Name,Class,Subset,Start time (s)"),
        TABLE.replace("path,label,split,start", "videoPath,action,partition,time_start"),
        TABLE.replace("path,label,split,start", "clip,tags,set,begin"),
        TABLE.replace("start", "start_ms").replace("1.5", "1500"),
        "start,category,split,filename\n1.5,cat,train,clips/a.mp4\n,big dog,val,clips/b.mp4\n",
        'label split file start\ncat train clips/a.mp4 1.5\n"big dog" val clips/b.mp4\n',
        TABLE.replace("path,label,split", "url,label,phase"),
        TABLE.replace("label", "ground_truth"),
        TABLE.replace("label", "annotation"),
        "video,filename,label,split,start\nA,clips/a.mp4,cat,train,1.5\nB,clips/b.mp4,big dog,val,",
        TABLE.replace("clips/", ""),
        TABLE.replace("clips/", "").replace(".mp4", ""),
    ],
)
def test_table_is_independent_of_text_format(list_table, variant):
    assert list_table(variant) == list_table(TABLE)


@pytest.mark.parametrize("name", ["filename", "sample", "source"])
def test_table_reads_label_column_before_file_name(list_table, name):
    entries = list_table(f"label,{name}\ncat,clips/a.mp4\ndog,clips/b.mp4\n").entries
    assert [(entry.id, entry.labels) for entry in entries] == [
        ("clips/a.mp4", ("cat",)),
        ("clips/b.mp4", ("dog",)),
    ]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("data_name", ["labels.csv", ""], ids=["file", "directory"])
def test_headerless_table_reads_repeated_labels_before_paths(tmp_path, separator, data_name):
    labels = {"a.mp4": "cat", "b.mp4": "big dog", "c.mp4": "cat", "d.mp4": "big dog"}
    touch_files(tmp_path, *labels)
    lines = [f"{label}{separator}{name}\n" for name, label in labels.items()]
    (tmp_path / "labels.csv").write_text("".join(lines))
    entries = list_videos(str(tmp_path / data_name)).entries
    assert {entry.id: entry.labels[0] for entry in entries} == labels


def test_table_prefers_exact_name_and_logs_other_column(list_table, caplog):
    (entry,) = list_table("category,Label,path,subject\nanimal,cat,clips/a.mp4,ann\n").entries
    assert (entry.labels, entry.group) == (("cat",), "ann")
    assert "ignoring the columns category." in caplog.text


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("start,duration", "1,2.5", (1, 3.5)),
        ("length,begin", "0.2,0.1", (0.1, 0.3)),
        ("start,duration", ",2", (None, 2)),
        ("start,duration", "1,", (1, None)),
        ("start,end,duration", "1,2,60", (1, 2)),
        ("duration", "2", (None, None)),
        ("duration_frames", "50", (None, None)),
        ("end,duration", "2,60", (None, 2)),
        ("start_ms,duration_ms", "500,1000", (0.5, 1.5)),
        ("Start [min],Stop [sec]", "1,90", (60, 90)),
        ("start_timestamp,stop_timestamp,start_frame,stop_frame", "0:01,0:02,25,50", (1, 2)),
        ("from,to", "1,2", (1, 2)),
        ("onset,offset", "1,3", (1, 3)),
        ("offset,duration", "1,3", (1, 4)),
        ("offset,length", "1,3", (1, 4)),
        ("start_date", "2024-01-02", (None, None)),
    ],
)
def test_table_reads_time_range_in_seconds(list_table, header, cells, expected):
    (entry,) = list_table(f"path,{header}\nclips/a.mp4,{cells}\n").entries
    assert (entry.start, entry.end) == expected


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("cat; big dog;", ("cat", "big dog")),
        ("['cat', \"it's, wet\"]", ("cat", "it's, wet")),
        ("['cat' 'dog'\n 'eel']", ("cat", "dog", "eel")),
        ("[1, 3]", ("1", "3")),
        ("1 3", ("1", "3")),
        ("[]", ()),
        ("rock, paper, scissors", ("rock, paper, scissors",)),
        ("[Something] falling like [a rock]", ("[Something] falling like [a rock]",)),
        ("'=1;b", ("=1", "b")),
        ("'tis", ("'tis",)),
    ],
)
@pytest.mark.parametrize("separator", ",;")
def test_table_reads_several_labels_in_one_cell(list_table, separator, cell, expected):
    quoted_cell = cell.replace('"', '""')
    (entry,) = list_table(f'path{separator}labels\nclips/a.mp4{separator}"{quoted_cell}"').entries
    assert entry.labels == expected


def test_json_lines_table_equals_csv_table(list_table):
    text = (
        '{"file_name": "clips/a.mp4", "label": ["cat"], "split": "train", "start": 1.5}\n\n'
        '{"file_name": "clips/b.mp4", "label": "big dog", "split": "val", "start": null, "a": {}}'
    )
    assert list_table(text, "metadata.jsonl") == list_table(TABLE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"file_name": "a"}\n[1]', "line 2 is not a valid JSON object"),
        ('{"file_name": "a", "label": "\\ud800"}', "line 1 is not a valid JSON object"),
        ('{"file_name": "a", "label": {"b": 1}}', "line 1: the label must be text or a number"),
        ('{"text": "a"}', "no 'path' column"),
    ],
)
def test_json_lines_table_raises_when_content_is_invalid(list_table, text, message):
    with pytest.raises(InputError, match=message):
        list_table(text, "metadata.jsonl")


def test_videos_csv_of_prepared_directory_round_trips(tmp_path):
    for index, name in enumerate(["-a.mp4", "b, c.mp4"]):
        write_indexed_video(tmp_path / "raw" / name, 5, first_index=10 * index)
    (tmp_path / "raw/t.csv").write_text(
        'path,label,split,start,end\n-a.mp4,+1;dog,train\n"b, c.mp4","x, y",val,0.04,0.12\n'
    )
    original = list_videos(str(tmp_path / "raw/t.csv"))
    origin = make_origin(tmp_path / "raw/t.csv", split=None, fps=25, subset=None)
    prepare_videos(original, origin, epath.Path(tmp_path / "out"), short_side=8, workers=1)
    assert "'-a.mp4,train,'+1;dog," in (tmp_path / "out/videos.csv").read_text()
    assert list_videos(str(tmp_path / "out/videos.csv")) == original


def test_table_does_not_replace_missing_video_with_one_of_same_name(list_table):
    listing = list_table("path\nclips/a.mp4\nb.mp4\n")
    assert [video.id for video in listing.skipped_videos] == ["b.mp4"]


def test_table_raises_when_name_matches_several_videos(list_table, tmp_path):
    touch_files(tmp_path, "cat/a.mp4")
    assert list_table("file,label\na.mp4,cat\n").entries[0].id == "cat/a.mp4"
    with pytest.raises(InputError, match=r"a.mp4 matches several videos \(cat/a.mp4, clips/a.mp4"):
        list_table("file,label\na.mp4,dog\n")


def test_table_allows_commas_when_path_is_only_column(list_table):
    assert list_table("path\nclips/c, d.mp4\n").entries[0].id == "clips/c, d.mp4"


def test_table_merges_labels_of_repeated_rows(list_table):
    (entry,) = list_table("path,label\nclips/a.mp4,dog\n./clips/a.mp4,cat\n").entries
    assert entry.labels == ("dog", "cat")


def test_table_groups_time_ranges_of_one_file(list_table):
    entries = list_table("path,start,end\nclips/a.mp4,0,1\nclips/a.mp4,1,2\n").entries
    assert [entry.group for entry in entries] == ["clips/a.mp4"] * 2


def test_table_skips_missing_file_and_keeps_its_class(list_table):
    listing = list_table("path,label\nclips/a.mp4,cat\nclips/missing.mp4,dog\n")
    assert [video.id for video in listing.skipped_videos] == ["clips/missing.mp4"]
    assert (len(listing.entries), listing.classes) == (1, ("cat", "dog"))


def test_table_is_not_parsed_as_kinetics_list(list_table):
    listing = list_table("path,youtube_id\nclips/a.mp4,0wR5jVB-WPk\n", name="train.csv")
    assert [entry.id for entry in listing.entries] == ["clips/a.mp4"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no 'path' column"),
        ("ptah,label\na,b\n", "Should it replace 'ptah'"),
        ("path,label\n", "no rows"),
        ("path,lable\na,b\n", "'lable' but none called 'label'"),
        ("path,start_frame\na,1\n", "'start_frame', whose unit is not supported"),
        ("path,StartFrame\na,1\n", "'startframe', whose unit is not supported"),
        ("path,begin,frame_stop\na,1,2\n", "'frame_stop', whose unit is not supported"),
        ("path,start,length (frames)\na,1,2\n", "whose unit is not supported"),
        ("path,first_frame\na,1\n", "'first_frame', whose unit is not supported"),
        ("path,start_ms,end\na,1,2\n", "'start_ms', but none in 'end'"),
        ("path,end,duration\na,5,2\n", "line 2 has an end and a shorter duration"),
        ("path,start,duration\na,5,0\n", "not after the start"),
        ("path,class,category\na,b,c\n", "'class' and 'category', and either could be the label"),
        ("file,video\na,b\n", "either could be the path"),
        ("path,subset\na,kitchen\n", "the subset 'kitchen' is not train"),
        ("path,label\na,cat|dog\nb,cat\nc,dog\n", "could be one class or several"),
        ('path,tags\na,"cat, dog"\nb,cat\n', "could be one class or several"),
        ("path;label\na;cat;dog\n", "Quote any value that contains ';'"),
        ("path,label,label\na,b,c\n", "two 'label' columns"),
        ("path,label\na,b,c\n", "line 2 has more cells"),
        ("path,label\n,b\n", "line 2: the path is blank"),
        ("path,split\na,trian\n", "line 2: .* Did you mean 'train'"),
        ("path,split\na,train\na,test\n", "line 3: clips/a.mp4 is listed above"),
        ("path,label\na,cat\0\n", "line 2 contains a null"),
        ('path,label\na,"cat\nb,dog"\n', "line 2: a quote is not closed on this line"),
        ("path,start\na,soon\n", "'soon' is not a time"),
        ("path,start\na,-1\n", "'-1' is not a time"),
        ('path,start\na,"1,250"\n', "could be 1.250 or 1250"),
        ("path,start,end\na,2,2\n", "not after the start"),
        ("path,label\na,Cat\nb,cat\n", "'Cat' and 'cat'"),
        ('path,label\na,"cat\nb,dog\n', "line 2: a quote is never closed"),
        ('path,note\na,"5 inch\nb,none\n', "line 2: a quote is never closed"),
        ("path\nvidéo.mp4\n".encode("cp1252"), "not UTF-8"),
        ("path\na.mp4\n".encode("utf-16"), "not UTF-8"),
    ],
)
def test_table_raises_when_content_is_invalid(list_table, content, message):
    with pytest.raises(InputError, match=f"table.csv.*{message}"):
        list_table(content)


@pytest.mark.parametrize(("disk_form", "table_form"), [("NFC", "NFD"), ("NFD", "NFC")])
def test_paths_and_labels_match_across_unicode_normalization_forms(tmp_path, disk_form, table_form):
    disk_name, table_name = (
        unicodedata.normalize(form, "été 한글") for form in (disk_form, table_form)
    )
    touch_files(
        tmp_path, f"train/{disk_name}/{disk_name}.mp4", f"test/{table_name}/a.mp4", "test/b/b.mp4"
    )
    assert list_videos(str(tmp_path)).classes == ("b", "été 한글")
    texts = {
        "t.csv": f"path,label\ntrain/{table_name}/{table_name}.mp4,{table_name}\n"
        f"test/b/b.mp4,{disk_name}\n",
        "ids.txt": table_name,
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    table = list_videos(str(tmp_path / "t.csv"))
    assert (len(table.entries), table.classes) == (2, ("été 한글",))
    assert table.select_subset(str(tmp_path / "ids.txt")).entries == table.entries[:1]
    (tmp_path / "trainlist01.txt").write_text(f"A/{table_name}.mp4", encoding="utf-8")
    assert list_videos(str(tmp_path)).entries[0].path == table.entries[0].path
