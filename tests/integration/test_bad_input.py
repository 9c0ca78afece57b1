"""Runs each command on a directory of irregular files, and checks each result or skip reason."""

import csv
import os
import shutil
import socket
import struct

import av
import numpy as np
import pytest

import vidjax
from data_pipelines.records import dmvr
from tests.helpers.fuzzing import encode_image
from tests.helpers.recipes import make_shallow_config
from tests.helpers.videos import write_indexed_video, write_records
from tests.helpers.visil import make_small_model, write_resnet_weights
from tests.helpers.youtube8m import open_shard_dataset
from tests.vidjax.youtube8m.test_extraction import weights  # noqa: F401

CLASSES = '=cat, "big"', "犬"
FILE_STEMS = ["a b", "c,d", "e\"f'", "動画 é", "=1+1", "new\nline", "-x", "[a]*", "100%d#?"]
TRAIN_IDS = [f"train/{CLASSES[n % 2]}/{name}.mp4" for n, name in enumerate(FILE_STEMS)]
TEST_IDS = [f"test/{CLASSES[0]}/a.mp4", "test/unseen/a.mp4", "test/犬/a.mp4"]
IRREGULAR_IDS = ["train/犬/cut.mkv", "train/犬/grows.ts", "train/犬/matroska.mp4"]
LEAKED_ID = "train/犬/copy.mp4"
READABLE_IDS = sorted([*TRAIN_IDS, *TEST_IDS, *IRREGULAR_IDS, LEAKED_ID])
SKIP_REASONS = {
    "train/犬/empty.mp4": "the file is empty",
    "train/犬/loop.mp4": "Too many levels of symbolic links",
    "train/犬/photo.mp4": "a still image, not a video",
    "train/犬/pipe.mp4": "ignored: not a regular file",
    "train/犬/.hidden.mp4": "ignored: hidden",
    ".trash/": "ignored: hidden",
    "train/犬/up/": "a link to a directory that contains it",
    "train/犬/same/": "the same directory as test/犬/",
}


@pytest.fixture(scope="module")
def irregular_dataset(tmp_path_factory):
    root = tmp_path_factory.mktemp("irregular")
    temporary_directory = tmp_path_factory.mktemp("temporary")
    class_directory = root / "train/犬"
    for video_index, name in enumerate(
        [*TRAIN_IDS, *TEST_IDS, "train/犬/.hidden.mp4", ".trash/a.mp4"]
    ):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_indexed_video(temporary_directory / "a.mp4", 6, first_index=100 * video_index).rename(
            root / name
        )
    write_indexed_video(temporary_directory / "a.mkv", 6, first_index=2000).rename(
        class_directory / "matroska.mp4"
    )
    content = write_indexed_video(temporary_directory / "a.mkv", 100, first_index=2100).read_bytes()
    (class_directory / "cut.mkv").write_bytes(content[: len(content) * 7 // 10])
    segment_paths = (
        write_indexed_video(temporary_directory / f"{n}.ts", 20, first_index=n, size=(48 + n, 64))
        for n in (0, 20)
    )
    (class_directory / "grows.ts").write_bytes(
        b"".join(segment_path.read_bytes() for segment_path in segment_paths)
    )
    shutil.copy(root / TEST_IDS[2], root / LEAKED_ID)
    (class_directory / "empty.mp4").touch()
    (class_directory / "photo.mp4").write_bytes(encode_image(0, "JPEG"))
    for name, target in ("loop.mp4", "loop.mp4"), ("up", ".."), ("same", "../../test/犬"):
        (class_directory / name).symlink_to(target)
    os.mkfifo(class_directory / "pipe.mp4")
    (root / "train/bird").mkdir()
    return root


def read_csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_prepare_lists_every_file_as_stored_or_skipped(irregular_dataset, tmp_path, caplog):
    counts = vidjax.prepare(irregular_dataset, tmp_path, short_side=48)
    assert (counts["videos"], counts["damaged"], counts["skipped"]) == (len(READABLE_IDS), 1, 8)
    videos = {row["id"]: row for row in read_csv_rows(tmp_path / "videos.csv")}
    assert sorted(videos) == READABLE_IDS
    assert videos[TRAIN_IDS[0]]["label"] == f"'{CLASSES[0]}"
    assert [videos["train/犬/grows.ts"][key] for key in ("frames", "height")] == ["40", "48"]
    skipped = {row["id"]: row["reason"] for row in read_csv_rows(tmp_path / "skipped.csv")}
    assert skipped.pop("train/犬/cut.mkv").startswith("damaged, kept")
    assert skipped == SKIP_REASONS
    assert "No videos in train/bird/" in caplog.text


def test_train_excludes_leaked_video_and_scores_unseen_class(irregular_dataset, tmp_path, caplog):
    results = vidjax.train(make_shallow_config("finetune"), irregular_dataset, tmp_path).results
    assert (results["train_videos"], results["eval_videos"]) == (
        len(TRAIN_IDS) + len(IRREGULAR_IDS),
        3,
    )
    assert results["labelled_videos"] == 3
    assert f"Not training on {LEAKED_ID}" in caplog.text
    assert "No training video has the label unseen. 1 held-out videos have such" in caplog.text
    classes = [row["class"] for row in read_csv_rows(tmp_path / "per_class.csv")]
    assert classes == [f"'{CLASSES[0]}", "unseen", "犬"]


def test_predict_and_embed_match_each_id_to_its_video(irregular_dataset, classifier_run, tmp_path):
    result = vidjax.embed(classifier_run, irregular_dataset, tmp_path / "e.npz")
    assert np.load(tmp_path / "e.npz")["videos"].tolist() == READABLE_IDS
    assert dict(result.skipped) == SKIP_REASONS
    assert [video.id for video in result.damaged] == ["train/犬/cut.mkv"]
    predictions = vidjax.predict(classifier_run, irregular_dataset)
    assert [prediction["video"] for prediction in predictions] == READABLE_IDS
    assert [
        (row["video"], row["damaged"]) for row in predictions if "damaged" in row
    ] == result.damaged

    for video_index, name in enumerate(READABLE_IDS):
        shutil.copy(irregular_dataset / name, tmp_path / f"{video_index:02d}.mp4")
    np.testing.assert_array_equal(
        vidjax.embed(classifier_run, tmp_path).embeddings, result.embeddings
    )
    assert len(np.unique(result.embeddings, axis=0)) == len(READABLE_IDS) - 1


def test_index_preserves_video_ids(irregular_dataset, tmp_path):
    model = make_small_model(write_resnet_weights(tmp_path / "w.safetensors"))
    index = vidjax.Index(tmp_path / "index", model)
    counts = index.add(irregular_dataset)
    assert (counts["added"], counts["skipped"]) == (len(READABLE_IDS), len(SKIP_REASONS))
    for name in TRAIN_IDS[4:6]:
        assert index.search(irregular_dataset / name, 1)[0]["video"] == name


def test_extract_preserves_video_ids(irregular_dataset, weights, tmp_path):  # noqa: F811
    vidjax.extract(irregular_dataset, tmp_path, weights=weights)
    skipped = {row["id"]: row["reason"] for row in read_csv_rows(tmp_path / "skipped.csv")}
    assert skipped.pop("train/犬/cut.mkv").startswith("damaged, kept")
    assert skipped == SKIP_REASONS
    data = open_shard_dataset(tmp_path)
    assert data.classes == (CLASSES[0], "unseen", "犬")
    assert (sorted(data.train.get_ids()), sorted(data.eval.get_ids())) == (
        sorted(TRAIN_IDS + IRREGULAR_IDS),
        TEST_IDS,
    )


def test_table_resolves_unusual_names_and_reports_missing_files(irregular_dataset, tmp_path):
    with open(tmp_path / "t.csv", "w", newline="", encoding="utf-8") as file:
        names = [name for name in TRAIN_IDS if "\n" not in name]
        csv.writer(file).writerows(
            [["path"], *([irregular_dataset / name] for name in [*names, "missing.mp4"])]
        )
    vidjax.prepare(tmp_path / "t.csv", tmp_path / "out", short_side=8)
    assert {row["id"] for row in read_csv_rows(tmp_path / "out/videos.csv")} == {
        f"{irregular_dataset}/{name}" for name in names
    }
    assert [row["id"] for row in read_csv_rows(tmp_path / "out/skipped.csv")] == [
        f"{irregular_dataset}/missing.mp4"
    ]


@pytest.mark.parametrize("window", [None, 1])
def test_predict_skips_only_affected_video_when_record_frame_is_corrupt(
    classifier_run, tmp_path, window, caplog
):
    valid_jpeg = encode_image(5, "JPEG")
    times = [0, 0.1, 0.2]
    videos = {"bad": [valid_jpeg, valid_jpeg[:300], valid_jpeg[:300]], "good": [valid_jpeg] * 3}
    records = (dmvr.encode_record(name, {}, 0, jpegs, times)[0] for name, jpegs in videos.items())
    predictions = vidjax.predict(
        classifier_run, write_records(tmp_path / "a.tfrecord", records), window=window
    )
    assert [prediction["video"] for prediction in predictions] == ["good"]
    assert "bad: an image does not decode" in caplog.text


PLAYLISTS = {
    "concat": "ffconcat version 1.0\nfile '{}'\n",
    "hls": "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:1,\n{}\n"
    "#EXT-X-ENDLIST\n",
    "dash": '<?xml version="1.0"?><MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011" '
    'type="static"><Period><AdaptationSet contentType="video"><Representation id="0"><BaseURL>{}'
    "</BaseURL></Representation></AdaptationSet></Period></MPD>",
}


def write_reference_movie(path, target):
    """Writes a QuickTime file whose data reference points to `target`. Its index is at the end."""
    content = bytearray(write_indexed_video(path, format="mov").read_bytes())
    alias = bytearray(150) + struct.pack(">hH", 2, len(target) + 1) + b":" + os.fsencode(target)
    alias[130:134] = struct.pack(">hh", 1, 1)
    alias += bytes(len(alias) % 2) + b"\xff\xff\0\0"
    entry = content.rindex(b"url ")
    for box in b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref", b"url ":
        offset = content.rindex(box, 0, entry + 4) - 4
        struct.pack_into(">I", content, offset, int.from_bytes(content[offset:][:4]) + len(alias))
    content[entry : entry + 8] = b"alis" + bytes(4) + alias
    content[:] = content.replace(b"mdat", b"free")
    path.write_bytes(content)


def test_playlist_opens_no_other_file_or_url(tmp_path):
    """A read would update the sentinel's access time, and a connection would be left pending."""
    sentinel = write_indexed_video(tmp_path / "sentinel.ts")
    os.utime(sentinel, (0, sentinel.stat().st_mtime))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        targets = sentinel.name, sentinel, f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        paths = [tmp_path / "reference.mov"]
        write_reference_movie(paths[0], sentinel.name)
        for target_index, target in enumerate(targets):
            for playlist_type, text in PLAYLISTS.items():
                for suffix in ".mp4", ".m3u8", ".mpd":
                    paths.append(tmp_path / f"{playlist_type}{target_index}{suffix}")
                    paths[-1].write_text(text.format(target))
        for path in paths:
            with pytest.raises(vidjax.InputError, match="No video in"):
                vidjax.prepare(path, tmp_path / "out")
        with pytest.raises(BlockingIOError):
            server.accept()
    assert sentinel.stat().st_atime == 0

    for name, options in ("concat0.mp4", {}), ("reference.mov", {"enable_drefs": "1"}):
        with av.open(tmp_path / name, options=options):  # Unrestricted, FFmpeg opens it.
            if sentinel.stat().st_atime == 0:
                pytest.skip("this file system does not record access times")
        os.utime(sentinel, (0, sentinel.stat().st_mtime))
