"""Tests that output options replace vidjax's earlier outputs, and no file that resembles one."""

import errno
import itertools
import json
import os

import numpy as np
import pytest
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.youtube8m import submission_format
from vidjax.adaptation.output_directory import AdaptationDirectory
from vidjax.exporters.pipeline import _copy_export
from vidjax.inference.embedding_file import check_embedding_path, write_embeddings
from vidjax.inference.predictions import Embeddings
from vidjax.reporting.comparison import check_comparison_directory
from vidjax.runs.run_directory import RunDirectory
from vidjax.visil.benchmark_annotations import is_replaceable_results_file, write_results_file

VIDEO_IDS = np.array(["a", "b"])
VECTORS = np.ones((2, 4), np.float32)


@pytest.fixture
def directory(tmp_path):
    return epath.Path(tmp_path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"query": {"a": 0.5, "deleted": 0.25}}\n', True),  # As release 0.1.0 wrote it.
        ('{"resnet18": {"top1": 0.71}}\n', False),
        ('{"query": {"a": 0.5}}', False),
        ('{\n "query": {"a": 0.5}\n}\n', False),
        ('{"query": {"a": 1}}\n', False),
        ('{"query": ["a"]}\n', False),
        ("{}\n", False),
        ("[]\n", False),
    ],
)
def test_is_replaceable_results_file_accepts_only_released_format(directory, content, expected):
    (path := directory / "results.json").write_text(content)
    assert is_replaceable_results_file(path, ["a", "b"]) == expected


@pytest.mark.parametrize("results", [{}, {"query": {"of another index": 0.5}}])
def test_results_file_is_valid_json_and_replaceable(directory, results):
    write_results_file(path := directory / "results.json", results)
    assert json.loads(path.read_text()) == results
    assert is_replaceable_results_file(path, ["a"])


@pytest.mark.parametrize(
    "content",
    [
        "VideoId,LabelConfidencePairs\na,3 5 17\n",
        "VideoId,LabelConfidencePairs\na,3 1\nb,4 0\n",
        "VideoId,LabelConfidencePairs\na,3 0.5 4 0.25\n",
        "VideoId,LabelConfidencePairs\na,3 0.912345 4 0.123456\n",
        "VideoId,LabelConfidencePairs\r\na,3 0.899999976\r\n",
        "VideoId,LabelConfidencePairs\na,cat\n",
        "Class,Segments\ncat,a:5\n",
        "Class,Segments\n3,a:7\n",
        "Class,Segments\n3,a:5",
    ],
)
def test_submission_is_not_replaceable_when_rows_differ(directory, content):
    (path := directory / "table.csv").write_bytes(content.encode())
    assert not submission_format.is_replaceable(path)


def test_written_submissions_are_replaceable(directory):
    path = directory / "submission.csv"
    scores = np.array([1, 0.9, 1e-30, 0], np.float32)
    rows = [(video_id, np.arange(4), scores) for video_id in ("a", 'b, "é"', "=c")]
    submission_format.write_video_submission(path, rows)
    assert submission_format.is_replaceable(path)
    segment = f"{submission_format.escape_video_id('a b/é.mp4')}:15"
    submission_format.write_segment_submission(path, [(3, [segment, "b:0"]), (4, [])])
    assert submission_format.is_replaceable(path)


@pytest.mark.parametrize(
    "write_file",
    [
        lambda path: np.savez(path, videos=VIDEO_IDS, embeddings=VECTORS[:, :3]),
        lambda path: np.savez(path, videos=VIDEO_IDS, embeddings=VECTORS.astype(float)),
        lambda path: np.savez(path, videos=VIDEO_IDS, embeddings=VECTORS[:1]),
        lambda path: np.savez(path, videos=VIDEO_IDS.astype(object), embeddings=VECTORS),
        lambda path: np.savez(path, videos=np.arange(2), embeddings=VECTORS),
        lambda path: np.savez(path, embeddings=VECTORS, videos=VIDEO_IDS),
        lambda path: np.savez(path, videos=VIDEO_IDS, embeddings=VECTORS, labels=[0, 1]),
        lambda path: np.savez_compressed(path, videos=VIDEO_IDS, embeddings=VECTORS),
        lambda path: path.write_text("notes"),
    ],
)
def test_check_embedding_path_raises_when_file_is_foreign(tmp_path, write_file):
    write_file(path := tmp_path / "embeddings.npz")
    with pytest.raises(InputError, match="is not a file of embeddings"):
        check_embedding_path(path, get_width=lambda: 4)


def test_check_embedding_path_accepts_current_and_released_outputs(directory):
    write_embeddings(path := directory / "embeddings.npz", Embeddings(["a", "b"], VECTORS, []))
    arrays = dict(np.load(path))
    np.testing.assert_equal(arrays, {"videos": VIDEO_IDS, "embeddings": VECTORS})
    assert check_embedding_path(path, get_width=lambda: 512) == path
    np.savez(path, **arrays)
    assert check_embedding_path(path, get_width=lambda: 4) == path


@pytest.mark.parametrize("name", ["summary.csv", "comparison.csv", "comparison.png"])
def test_check_comparison_directory_raises_when_marker_is_stale(directory, name):
    (directory / ".vidjax-comparison").touch()
    (directory / name).write_text("run,notes\n")
    with pytest.raises(InputError, match=f"{name} exists"):
        check_comparison_directory(directory)


@pytest.mark.parametrize(
    "names",
    [
        ["adaptation.json"],
        [".vidjax-adaptation", "results.json"],
        [".vidjax-adaptation", "predictions.csv"],
    ],
)
def test_adaptation_directory_is_not_writable_when_files_are_foreign(directory, names):
    for name in names:
        (directory / name).write_text("{}")
    with pytest.raises(InputError, match=names[-1]):
        AdaptationDirectory(directory).check_writable()


@pytest.mark.parametrize("name", ["config.json", "model.json", "results.json", "metrics.jsonl"])
def test_run_directory_is_not_writable_when_marker_is_stale(directory, name):
    (directory / ".vidjax-run").touch()
    (directory / name).write_text("{}")
    with pytest.raises(InputError, match=name):
        RunDirectory(directory).check_writable()


def test_write_results_replaces_only_result_tables(directory):
    (directory / "per_class.csv").write_text("label,notes\n")
    for recall in 0, 1:
        table = ("class", "recall"), [("cat", recall)]
        RunDirectory(directory).write_results({}, {"per_class": table, "other": table})
    assert (directory / "per_class.csv").read_text() == "label,notes\n"
    assert (directory / "other.csv").read_text().split() == ["class,recall", "cat,1"]


@pytest.mark.parametrize("file_limit", [0, 1])
def test_copy_export_keeps_earlier_export_when_disk_is_full(directory, monkeypatch, file_limit):
    config = {"format": "vidjax export", "version": 1, "files": ["config.json", "weights"]}
    for name in "staging", "out":
        (directory / name).mkdir()
        (directory / name / "config.json").write_text(json.dumps(config))
        (directory / name / "weights").write_text(name)
    write_bytes = type(directory).write_bytes
    file_counter = itertools.count()

    def write_until_full(path, content):
        if next(file_counter) == file_limit:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_bytes(path, content)

    monkeypatch.setattr(type(directory), "write_bytes", write_until_full)
    with pytest.raises(OSError, match="No space"):
        _copy_export(directory / "staging", directory / "out")
    assert sorted(os.listdir(directory / "out")) == config["files"]
    assert (directory / "out/weights").read_text() == "out"
    _copy_export(directory / "staging", directory / "out")
    assert (directory / "out/weights").read_text() == "staging"
