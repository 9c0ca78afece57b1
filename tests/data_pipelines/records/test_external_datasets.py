"""Tests TFRecord framing, and reading DMVR and TFDS datasets in place."""

import gzip
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image

import vidjax
from data_pipelines.common.errors import InputError
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.decoding.jpeg import encode_jpeg
from data_pipelines.records import protos, readers, tfrecord
from tests.helpers.videos import (
    make_dmvr_record,
    make_indexed_frame,
    read_frame_index,
    write_indexed_video,
    write_records,
)


def decode_contents(source):
    """Returns each video's labels and the indices encoded in its frames, sorted."""
    contents = []
    for index, video in enumerate(source.videos):
        clips = source.clips(index, np.arange(video.frame_count)[None], np.random.default_rng(0))
        height, width = clips["size"]
        frame_indices = [read_frame_index(frame[:height, :width]) for frame in clips["frames"][0]]
        contents.append((video.labels, frame_indices))
    return sorted(contents)


def test_write_record_matches_tensorboard_writer(tmp_path):
    from tensorboard.summary.writer.record_writer import RecordWriter

    payloads = [b"first", b"", bytes(range(256))]
    writer = RecordWriter((tmp_path / "expected").open("wb"))
    for payload in payloads:
        writer.write(payload)
    writer.close()
    actual_path = write_records(tmp_path / "actual", payloads)
    assert actual_path.read_bytes() == (tmp_path / "expected").read_bytes()
    assert list(tfrecord.scan_records(actual_path)) == list(zip([0, 21, 37], payloads, strict=True))
    assert tfrecord.read_record(actual_path, 37) == payloads[2]


def test_read_record_raises_when_any_byte_is_changed_or_missing(tmp_path):
    path = write_records(tmp_path / "a.tfrecord", [b"payload"])
    content = path.read_bytes()
    for offset in range(len(content)):
        path.write_bytes(content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :])
        with pytest.raises(InputError, match=r"a\.tfrecord is corrupt at byte 0"):
            tfrecord.read_record(path, 0)
        path.write_bytes(content[:offset])
        with pytest.raises(InputError, match=r"a\.tfrecord is truncated at byte 0"):
            tfrecord.read_record(path, 0)


def test_prepare_writes_dmvr_sequence_examples(tmp_path):
    write_indexed_video(tmp_path / "in/cat/a.mp4", 2)
    write_indexed_video(tmp_path / "in/dog/b.mp4", 3, fps=10, first_index=7)
    vidjax.prepare(tmp_path / "in", tmp_path / "out", short_side=24)
    records = {
        record.context.feature["clip/media_id"].bytes_list.value[0]: record
        for shard in (tmp_path / "out").glob("*.tfrecord")
        for _, payload in tfrecord.scan_records(shard)
        for record in [protos.parse_sequence_example(payload)]
    }
    context = records[b"dog/b.mp4"].context.feature
    feature_lists = records[b"dog/b.mp4"].feature_lists.feature_list
    assert context["clip/label/index"].int64_list.value == [1]
    assert context["clip/label/text"].bytes_list.value == [b"dog"]
    timestamps = [
        feature.int64_list.value[0] for feature in feature_lists["image/timestamp"].feature
    ]
    assert timestamps == [0, 100_000, 200_000]
    jpegs = [feature.bytes_list.value[0] for feature in feature_lists["image/encoded"].feature]
    images = [Image.open(io.BytesIO(jpeg)) for jpeg in jpegs]
    assert {(image.format, image.size) for image in images} == {("JPEG", (32, 24))}
    assert [read_frame_index(np.asarray(image)) for image in images] == [7, 8, 9]


def test_prepared_shards_open_as_dmvr_when_manifest_is_missing(tmp_path):
    write_indexed_video(tmp_path / "in/train/cat/a.mp4", 310)
    write_indexed_video(tmp_path / "in/test/dog/b.mp4", 3, fps=10)
    vidjax.prepare(tmp_path / "in", tmp_path / "out", short_side=24)
    (tmp_path / "out/prepared.json").unlink()
    data = open_dataset(tmp_path / "out", 24)
    assert decode_contents(data.train) == [(("cat",), list(range(310)))]
    assert (data.eval[0].id, data.eval[0].fps) == ("test/dog/b.mp4", 10)


def test_open_dataset_reads_dmvr_in_place(tmp_path):
    train_records = [
        make_dmvr_record(0, 1, b"ant"),
        make_dmvr_record(10, 0, b"bee", size=(96, 128)),
    ]
    write_records(tmp_path / "k400_train-00000-of-00001", train_records)
    write_records(tmp_path / "k400_val-00000-of-00001", [make_dmvr_record(20, 1, b"ant", fps=12)])
    for _ in ("indexed", "from the cached index"):
        data = open_dataset(tmp_path, 48, fps=30)
        assert (data.classes, data.eval_split) == (("bee", "ant"), "val")
        assert decode_contents(data.train) == [
            (("ant",), [0, 1, 2, 3]),
            (("bee",), [10, 11, 12, 13]),
        ]
        assert (data.train[0].fps, data.eval[0].fps) == (30, 12)


def test_open_dataset_reindexes_changed_shard_and_skips_invalid_record(tmp_path, caplog):
    path = write_records(tmp_path / "train.tfrecord", [make_dmvr_record(0, 10)])
    write_records(tmp_path / "test.tfrecord", [make_dmvr_record(8, 2)])
    assert len(open_dataset(tmp_path, 48).train) == 1
    write_records(path, [make_dmvr_record(0, 10), b"\xff nonsense", make_dmvr_record(4, 2)])
    data = open_dataset(tmp_path, 48)
    assert (len(data.train), data.classes) == (2, ("2", "10"))
    assert "train.tfrecord#1: no encoded frames" in caplog.text


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("a.tfrecord", lambda content: content[:-9], "truncated"),
        ("a.tfrecord", lambda content: b"", "no readable video"),
        ("a.tfrecord.gz", gzip.compress, "Gunzip it"),
        ("a.array_record", lambda content: content, r"a\.array_record cannot be read"),
    ],
)
def test_open_dataset_raises_when_shard_is_unreadable(tmp_path, name, corrupt, message):
    path = write_records(tmp_path / name, [make_dmvr_record(0)])
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        open_dataset(tmp_path, 48)


@pytest.fixture(scope="module")
def tfds_data_path(tmp_path_factory):
    import tensorflow_datasets as tfds

    class IndexedFrames(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")
        code_path = None  # Resolving `code_path` needs an undeclared dependency of TFDS.

        def _info(self):
            features = {
                "video": tfds.features.Sequence(tfds.features.Image(encoding_format="jpeg")),
                "label": tfds.features.ClassLabel(names=["swim", "dive", "unseen"]),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            return {"train": self._generate_examples(0, 10), "test": self._generate_examples(20)}

        def _generate_examples(self, *first_indices):
            for label, first_index in enumerate(first_indices):
                frames = [
                    io.BytesIO(encode_jpeg(make_indexed_frame(first_index + offset)))
                    for offset in range(3)
                ]
                yield first_index, {"video": frames, "label": label}

    directory = tmp_path_factory.mktemp("tfds")
    builder = IndexedFrames(data_dir=directory, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return builder.data_path


def convert_to_tfrecord(directory):
    """Rewrites a dataset as TFRecord with a Video feature, which TFDS needs TensorFlow for."""
    for shard in list(directory.glob("*.array_record-*")):
        payloads = [payload for _, payload in readers.scan_records(shard)]
        write_records(directory / shard.name.replace("array_record", "tfrecord"), payloads)
        shard.unlink()
    info = directory / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    features = json.loads((directory / "features.json").read_text())
    features["featuresDict"]["features"]["video"] = {
        "pythonClassName": "tensorflow_datasets.core.features.video_feature.Video",
        "video": {"encodingFormat": "jpeg"},
    }
    (directory / "features.json").write_text(json.dumps(features))


@pytest.mark.parametrize("data_path", ["", "indexed_frames/1.0.0"])
@pytest.mark.parametrize("file_format", ["array_record", "tfrecord"])
def test_open_dataset_reads_tfds_directory_in_place(
    tfds_data_path, tmp_path, file_format, data_path
):
    directory = shutil.copytree(tfds_data_path, tmp_path / "indexed_frames/1.0.0")
    if file_format == "tfrecord":
        convert_to_tfrecord(directory)
    data = open_dataset(tmp_path / data_path, 48)
    assert data.classes == ("swim", "dive", "unseen")
    assert decode_contents(data.train) == [(("dive",), [10, 11, 12]), (("swim",), [0, 1, 2])]
    assert decode_contents(data.eval) == [(("swim",), [20, 21, 22])]


def test_open_dataset_selects_latest_version_of_split_config(tfds_data_path, tmp_path):
    for name in ("ucf101_1/2.0.0", "ucf101_2/2.0.0", "ucf101_2/10.0.0"):
        directory = shutil.copytree(tfds_data_path, tmp_path / name)
        (directory / "label.labels.txt").write_text(f"{name}\nother\n")
    assert open_dataset(tmp_path, 48).classes[0] == "ucf101_1/2.0.0"
    assert open_dataset(tmp_path, 48, split=2).classes[0] == "ucf101_2/10.0.0"
    with pytest.raises(InputError, match="Specify one TFDS dataset"):
        open_dataset(tmp_path, 48, split=3)


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("*-test.*", "is missing indexed_frames-test"), ("features.json", "features.json")],
)
def test_open_dataset_raises_when_tfds_file_is_missing(tfds_data_path, tmp_path, pattern, message):
    directory = shutil.copytree(tfds_data_path, tmp_path / "1.0.0")
    next(directory.glob(pattern)).unlink()
    with pytest.raises(InputError, match=message):
        open_dataset(directory, 48)


def test_prepare_raises_when_input_is_already_records(tfds_data_path, tmp_path):
    write_indexed_video(tmp_path / "in/a.mp4")
    vidjax.prepare(tmp_path / "in", tmp_path / "prepared")
    dmvr_path = write_records(tmp_path / "dmvr/train.tfrecord", [make_dmvr_record(0)])
    for data_path in (tfds_data_path, dmvr_path, dmvr_path.parent, tmp_path / "prepared"):
        with pytest.raises(InputError, match="as `data` directly"):
            vidjax.prepare(data_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()
