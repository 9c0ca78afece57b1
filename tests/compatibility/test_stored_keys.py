"""Reading a file of release 0.1.0 and writing it again gives the same bytes."""

import json
import shutil

import numpy as np
import pytest
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.preparation import manifest
from data_pipelines.storage import serialization
from data_pipelines.youtube8m import shard_writer
from tests.compatibility.workspace import FIXTURE_DIRECTORY
from vidjax.adaptation import state_file
from vidjax.adaptation.output_directory import AdaptationDirectory
from vidjax.adaptation.shift_detector import ShiftDetector
from vidjax.numerics.trees import flatten_by_path
from vidjax.runs.activation_statistics import SourceMoments
from vidjax.runs.run_directory import RunDirectory
from vidjax.training.metrics import MetricAccumulator
from vidjax.visil.index import store
from vidjax.visil.model import SimilarityModel

FIXTURES = epath.Path(FIXTURE_DIRECTORY)
RUN_NAMES = sorted(path.parent.name for path in FIXTURE_DIRECTORY.glob("runs/*/model.json"))


def assert_same_bytes(expected_directory, actual_directory, *names):
    for name in names:
        assert (actual_directory / name).read_bytes() == (expected_directory / name).read_bytes()


@pytest.mark.parametrize("run_name", RUN_NAMES)
def test_run_files_round_trip(run_name, tmp_path, monkeypatch):
    monkeypatch.setattr("vidjax.runs.run_directory.FORMAT_VERSION", 1)
    source = RunDirectory(FIXTURES / "runs" / run_name)
    target = RunDirectory(epath.Path(tmp_path))
    target.write_record(source.read_record())
    target.write_model_spec(source.read_model_spec())
    assert_same_bytes(source.path, target.path, "config.json", "model.json", "assets/videos.json")
    np.testing.assert_equal(target.read_arrays("seen"), source.read_arrays("seen"))


def test_prepared_files_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr(manifest, "VERSION", 1)
    source = FIXTURES / "prepared"
    target = epath.Path(tmp_path)
    record = manifest.read_manifest(source)
    manifest.write_manifest(target, record)
    shard = source / record.shards[0]
    manifest.write_index(target / shard.name, shard.stat().length, manifest.read_index(shard))
    assert_same_bytes(source, target, "prepared.json", manifest.get_index_path(shard).name)


def test_extracted_manifest_round_trips(tmp_path):
    source, record = shard_writer.find_manifest(str(FIXTURES / "extracted/video/train0.tfrecord"))
    serialization.write_record(epath.Path(tmp_path, "extracted.json"), record, version=1)
    assert_same_bytes(source, tmp_path, "extracted.json")


def test_index_files_round_trip(tmp_path):
    source = FIXTURE_DIRECTORY / "index"
    index = store.IndexStore(source)
    store._write_manifest(tmp_path, index.manifest)
    lines = [
        store._encode_catalog_line(video_index, item, is_removed=False)
        for video_index, item in enumerate(index.items)
    ]
    (tmp_path / "videos-0.jsonl").write_bytes(b"".join(lines))
    assert_same_bytes(source, tmp_path, "index.json", "videos-0.jsonl")


def test_similarity_model_keeps_stored_identity_and_spec():
    arrays = serialization.read_arrays(FIXTURES / "index" / "model.npz")
    model = SimilarityModel.from_arrays(arrays)
    assert model.identity == store.IndexStore(FIXTURE_DIRECTORY / "index").manifest.model_identity
    expected_spec = json.loads(str(arrays["spec"]))
    expected_spec["options"]["extractor"]["view"] = "center_crop"
    assert json.loads(str(model.to_arrays()["spec"])) == expected_spec


def test_adapter_header_and_shift_keys_round_trip(tmp_path):
    header, expected = state_file.read_adapter(FIXTURES / "adapter.npz")
    state_file.write_adapter(tmp_path / "adapter.npz", header, {})
    _, actual = state_file.read_adapter(tmp_path / "adapter.npz")
    expected_header = json.loads(str(expected["adapter"])) | {"version": 2, "guards": []}
    assert str(actual["adapter"]) == json.dumps(expected_header)
    shift_keys = [key for key in expected if key.startswith("shifts.")]
    assert (
        list(flatten_by_path({"shifts": ShiftDetector.create_empty(1).to_arrays()})) == shift_keys
    )


def test_source_moments_round_trip():
    expected = serialization.read_arrays(FIXTURES / "export" / "moments.npz")
    del expected["step"]  # The trainer adds it.
    actual = SourceMoments.from_arrays(expected).to_arrays()
    assert list(actual) == list(expected)
    np.testing.assert_equal(actual, expected)


def test_metric_accumulator_state_keeps_stored_keys():
    timing = {"examples": 8.0, "seconds": 2.0, "waited": 0.5}
    state = {"total": timing, "line": timing, "sums": {"loss": 1.5}}
    assert json.dumps(MetricAccumulator(4, state).get_state()) == json.dumps(state)


def test_adaptation_record_reads_stored_keys(tmp_path):
    origin = {"path": "/videos", "split": None, "fps": 25, "subset": None}
    init = {"path": "/run", "fingerprint": "0a", "family": "0b"}
    content = {"version": 1, "config": {"seed": 0}, "data": origin, "init": init}
    (tmp_path / "adaptation.json").write_text(json.dumps(content))
    record = AdaptationDirectory(epath.Path(tmp_path)).read_record()
    assert json.dumps(record.data.origin) == json.dumps(origin)
    assert serialization.encode_record(record.warm_start) == init


def test_manifest_round_trips_path_that_is_not_utf8(tmp_path):
    origin = manifest.Origin(path="/caf\udce9", split=None, fps=np.float64(25), subset=None)
    record = manifest.Manifest(origin, 24, classes=("\udce9",))
    manifest.write_manifest(epath.Path(tmp_path), record)
    assert manifest.read_manifest(epath.Path(tmp_path)) == record


def test_read_manifest_names_file_and_key_when_key_with_default_is_missing(tmp_path):
    path = shutil.copy(FIXTURE_DIRECTORY / "prepared" / "prepared.json", tmp_path / "prepared.json")
    content = json.loads(path.read_text())
    del content["classes"]
    path.write_text(json.dumps(content))
    with pytest.raises(InputError, match=r"prepared\.json is corrupt: .* `classes`"):
        manifest.read_manifest(epath.Path(tmp_path))
