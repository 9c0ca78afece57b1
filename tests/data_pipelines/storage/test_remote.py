"""Tests that data in a bucket gives the same results as on a disk, with few requests."""

import shutil

import numpy as np
import pytest
from etils import epath

import vidjax
from data_pipelines.common.errors import InputError, TransientError
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.datasets.inference_inputs import make_stored_input
from data_pipelines.discovery.discover import list_videos
from data_pipelines.metadata import Entry
from data_pipelines.storage import filesystem
from data_pipelines.synthetic.youtube8m import write_shards
from tests.data_pipelines.records.test_external_datasets import (  # noqa: F401
    convert_to_tfrecord,
    decode_contents,
    tfds_data_path,
)
from tests.data_pipelines.youtube8m.test_dataset import load_batch
from tests.helpers.videos import (
    DecodedVideo,
    make_dmvr_record,
    read_frame_index,
    write_indexed_images,
    write_indexed_video,
    write_records,
)
from tests.helpers.visil import make_scene, make_small_model, write_resnet_weights, write_videos
from tests.helpers.youtube8m import open_shard_dataset, write_video_level_shard


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    root = tmp_path_factory.mktemp("raw")
    names = ["train/cat/a b.mp4", "train/犬/#1?.mkv", "train/犬/[x]%20.mp4", "test/cat/c.mp4"]
    for index, name in enumerate(names):
        write_indexed_video(root / name, 5, first_index=10 * index)
    write_indexed_images(root / "train/cat/frames", 4, first_index=50)
    (root / "train/cat/empty.mp4").touch()
    write_indexed_video(root / "train/cat/.hidden.mp4")
    (root / "t.csv").write_text(
        "path,label,split,end\ntrain/cat/a b.mp4,x,train,0.1\ntrain\\cat\\frames,y,train\n"
        "./test/../test/cat/c.mp4,x,test\ngone.mp4,x,test\n"
    )
    (root / "ids.txt").write_text("one\ttrain/cat/frames\ntwo\ttest/cat/c.mp4\n")
    return root


def summarize_dataset(data):
    sources = data.train, data.eval
    ids = [[(video.id, video.digest) for video in source.videos] for source in sources]
    return data.classes, ids, [decode_contents(source) for source in sources]


@pytest.mark.parametrize("name", ["", "t.csv", "ids.txt", "test/cat/c.mp4", "train/cat/frames"])
def test_open_dataset_matches_local_when_videos_are_remote(bucket, videos, name, request):
    root = bucket.upload(videos, f"raw/{request.node.name}")
    assert summarize_dataset(open_dataset(f"{root}/{name}", 48)) == summarize_dataset(
        open_dataset(videos / name, 48)
    )


def test_open_dataset_applies_remote_official_list_and_subset(bucket, videos, tmp_path):
    shutil.copytree(videos, tmp_path, dirs_exist_ok=True)
    (tmp_path / "val.csv").write_text("label,youtube_id,time_start,time_end\nx,c,0,9\nx,a b,0,9\n")
    (tmp_path / "keep.txt").write_text("c\n")
    root = bucket.upload(tmp_path, "kinetics")
    data = open_dataset(root, 48, subset=f"{root}/keep.txt")
    assert [video.id for video in data.eval.videos] == ["test/cat/c.mp4@0-9"]


def test_open_dataset_reuses_cache_and_detects_remote_changes(bucket, videos, tmp_path):
    root = bucket.upload(videos, "changing")
    initial_count = len(open_dataset(root, 48).train)
    bucket.requests.clear()
    open_dataset(root, 48)
    # The two possible annotation files, and one header per PNG directory to detect animations.
    assert bucket.requests["read"] == 3
    bucket.put(
        "changing/train/new/a.mp4",
        write_indexed_video(tmp_path / "a.mp4", first_index=900).read_bytes(),
    )
    bucket.put(
        "changing/test/cat/c.mp4",
        write_indexed_video(tmp_path / "b.mp4", 2, first_index=70).read_bytes(),
    )
    data = open_dataset(root, 48)
    assert (len(data.train), decode_contents(data.eval)) == (
        initial_count + 1,
        [(("cat",), [70, 71])],
    )


@pytest.mark.parametrize("name", ["", "/t.csv"])
def test_list_videos_uses_paginated_requests(bucket, name):
    names = [f"{index % 2}/{index}.mp4" for index in range(2400)]
    for video_name in names:
        bucket.put(f"many/{video_name}", b"x")
    bucket.put("many/t.csv", "\n".join(["path", *names]).encode())
    entries = list_videos(f"gs://mock/many{name}").entries
    assert {filesystem.get_size_and_mtime(entry.path)[0] for entry in entries} == {1}
    assert len(entries) == 2400
    assert bucket.requests.total() < 30


def test_remote_video_decodes_when_it_spans_many_blocks(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(filesystem, "_BLOCK_BYTES", 1000)
    bucket.put("a.mp4", write_indexed_video(tmp_path / "a.mp4", 200).read_bytes())
    assert DecodedVideo(Entry("a", "gs://mock/a.mp4")).frame_indices == list(range(200))


def test_prepared_frames_need_two_requests_per_clip_or_record(bucket, tmp_path):
    write_indexed_video(tmp_path / "in/a.mp4", 310, options={"preset": "ultrafast"})
    vidjax.prepare(tmp_path / "in", tmp_path / "out", short_side=48)
    remote = open_dataset(bucket.upload(tmp_path / "out", "prepared"), 48).train
    bucket.requests.clear()
    bucket.bytes_sent = 0
    frame_indices = np.arange(100, 132, 2)
    frames = remote.read_encoded_frames(0, frame_indices)
    assert frames == open_dataset(tmp_path / "out", 48).train.read_encoded_frames(0, frame_indices)
    assert bucket.requests == {"read": 2}
    assert bucket.bytes_sent < 2.2 * sum(map(len, frames.values()))

    bucket.requests.clear()
    images = [frame.render() for frame in make_stored_input(remote, 0).iter_frames()]
    assert list(map(read_frame_index, images)) == list(range(310))
    assert bucket.requests == {"read": 4}


@pytest.mark.parametrize("record_format", ["dmvr", "tfrecord", "array_record"])
def test_open_dataset_indexes_remote_records_once(
    bucket,
    tfds_data_path,  # noqa: F811
    tmp_path,
    record_format,
):
    if record_format == "dmvr":
        for index, split in enumerate(["train", "train", "val"]):
            write_records(tmp_path / f"{split}-{index}-of-3", [make_dmvr_record(9 * index, index)])
    else:
        shutil.copytree(tfds_data_path, tmp_path / "indexed_frames/1.0.0")
    if record_format == "tfrecord":
        convert_to_tfrecord(tmp_path / "indexed_frames/1.0.0")
    root = bucket.upload(tmp_path, record_format)
    assert summarize_dataset(open_dataset(root, 48)) == summarize_dataset(
        open_dataset(tmp_path, 48)
    )
    bucket.requests.clear()
    open_dataset(root, 48)
    assert bucket.requests["read"] <= 5  # The first record, and TFDS's three small files.


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    directory = tmp_path_factory.mktemp("shards")
    write_shards(
        epath.Path(directory), (30, 8), class_count=4, feature_dims=(8, 4), frame_count_range=(3, 9)
    )
    return directory


@pytest.mark.parametrize("has_frames", [False, True])
@pytest.mark.parametrize(("name", "options"), [("", {}), ("**/*.tfrecord", {"eval": "val*"})])
def test_youtube8m_dataset_matches_local_when_shards_are_remote(
    bucket, shards, has_frames, name, options
):
    data = open_shard_dataset(f"{bucket.upload(shards, 'yt8m')}/{name}", has_frames, **options)
    local = open_shard_dataset(shards / name, has_frames, **options)
    assert (data.classes, data.eval.get_ids()) == (local.classes, local.eval.get_ids())
    assert data.train.compute_fingerprints() == local.train.compute_fingerprints()
    bucket.requests.clear()
    sampling = "all" if has_frames else "mean"
    np.testing.assert_equal(load_batch(data.train, sampling), load_batch(local.train, sampling))
    # Video-level shards are mirrored locally.
    assert bucket.requests.total() == (len(data.train) if has_frames else 0)


def test_youtube8m_dataset_reopens_without_per_shard_requests(bucket, tmp_path):
    for index in range(100):
        write_video_level_shard(tmp_path / f"train{index}.tfrecord", 2)
    open_shard_dataset(pattern := f"{bucket.upload(tmp_path, 'many')}/train*")
    bucket.requests.clear()
    assert len(open_shard_dataset(pattern).hold_out_all().eval) == 200
    assert bucket.requests.total() < 30


def test_error_names_remote_path_when_mirrored_shard_is_truncated(bucket, tmp_path):
    bucket.put(
        "cut/train0.tfrecord", write_video_level_shard(tmp_path / "a.tfrecord", 3).read_bytes()[:-5]
    )
    with pytest.raises(InputError, match=r"^gs://mock/cut/train0\.tfrecord is truncated"):
        open_shard_dataset("gs://mock/cut")


def test_predict_and_embed_match_local_when_videos_are_remote(bucket, videos, classifier_run):
    root = bucket.upload(videos, "inference")
    assert vidjax.predict(classifier_run, root) == vidjax.predict(classifier_run, videos)
    name = "train/cat/a b.mp4"
    result = vidjax.embed(classifier_run, [f"{root}/{name}", videos / name])
    assert result.videos[0] == f"{root}/{name}"
    np.testing.assert_array_equal(*result.embeddings)


def test_open_dataset_raises_when_remote_path_is_missing(bucket):
    for read in (lambda path: open_dataset(path, 8)), open_shard_dataset:
        with pytest.raises(InputError, match="gs://mock/absent does not exist"):
            read("gs://mock/absent")


@pytest.mark.parametrize("name", ["test/cat/c.mp4", "train/cat/frames"])
def test_decoder_raises_transient_error_when_bucket_fails(bucket, videos, monkeypatch, name):
    (entry,) = list_videos(f"{bucket.upload(videos, 'failing')}/{name}").entries
    monkeypatch.setattr(filesystem, "_BLOCK_BYTES", 500)
    client = filesystem.fsspec_backend.fs(entry.path)
    calls = iter(range(99))
    cat_file = client.cat_file

    def fail_after_two_reads(*arguments):
        if next(calls) > 1:
            raise OSError("Forbidden")
        return cat_file(*arguments)

    monkeypatch.setattr(client, "cat_file", fail_after_two_reads)
    with pytest.raises(TransientError, match="cannot be read: Forbidden"):
        DecodedVideo(entry)


def test_score_reads_current_remote_files(bucket):
    bucket.put("p.csv", b"a,1 0.9 2 0.1\nb,1 0.8\n")
    bucket.put("l.csv", b"a,1\nb,2\n")
    filesystem.prefetch_listings(["gs://mock"])
    assert vidjax.score("gs://mock/p.csv", "gs://mock/l.csv")["hit_at_1"] == 0.5
    bucket.put("p.csv", b"a,1 0.9 2 0.1\nb,1 0.8 2 0.9\n")  # Larger than its cached size.
    assert vidjax.score("gs://mock/p.csv", "gs://mock/l.csv")["hit_at_1"] == 1
    filesystem.invalidate_listings("gs://mock")


def test_list_videos_raises_when_table_has_http_url(bucket, tmp_path):
    (tmp_path / "t.csv").write_text(f"path\nhttp://127.0.0.1:{bucket.server_port}/a.mp4\n")
    with pytest.raises(InputError, match="neither a local path nor a gs:// one"):
        list_videos(str(tmp_path / "t.csv"))
    assert not bucket.requests


def test_index_add_detects_unchanged_and_removed_remote_videos(bucket, tmp_path):
    videos = write_videos(tmp_path / "videos", a=make_scene(1, 3), b=make_scene(2, 3))
    shutil.copy(videos / "a.mp4", videos / "a2.mp4")
    index = vidjax.Index(
        tmp_path / "index", make_small_model(write_resnet_weights(tmp_path / "w.safetensors"))
    )
    root = bucket.upload(videos, "library")
    assert index.add(root)["added"] == 3
    assert index.search(f"{root}/b.mp4", 1)[0]["video"] == "b.mp4"
    assert [sorted(group["videos"]) for group in index.duplicates()] == [["a.mp4", "a2.mp4"]]
    del bucket.objects["library/a2.mp4"]
    counts = index.add(root)
    assert (counts["unchanged"], counts["removed"]) == (2, 1)
