"""Tests `tfds:NAME` data. TFDS builds generated videos, with network access disabled."""

import dataclasses
import io
import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
import tensorflow_datasets as tfds

import vidjax
from data_pipelines.common.errors import InputError
from data_pipelines.datasets.dataset import open_dataset
from data_pipelines.decoding.jpeg import encode_jpeg
from tests.data_pipelines.records.test_external_datasets import decode_contents
from tests.helpers.recipes import make_shallow_config
from tests.helpers.videos import make_indexed_frame, write_indexed_video
from tests.helpers.youtube8m import make_quick_config
from vidjax.cli import main
from vidjax.runs.compatibility import compute_experiment_id, get_immutable_config
from vidjax.runs.run_directory import RunDirectory

FRAME_COUNT = 4
SPLIT_FIRST_FRAMES = {"train": (0, 10, 20, 30), "test": (40, 50)}
SECOND_CAMERA_OFFSET = 100


def encode_frames(first_index):
    return [
        io.BytesIO(encode_jpeg(make_indexed_frame(first_index + index)))
        for index in range(FRAME_COUNT)
    ]


def make_jpeg_feature():
    return tfds.features.Image(encoding_format="jpeg")


class TwoCameras(tfds.core.GeneratorBasedBuilder):
    """Two nested video features with nonstandard names, and a config for each of two splits."""

    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=f"fold_{n}") for n in (1, 2)]  # noqa: RUF012
    code_path = None

    def _info(self):
        cameras = tfds.features.Sequence(
            {"left": make_jpeg_feature(), "right": make_jpeg_feature()}
        )
        features = {"cameras": cameras, "label": tfds.features.ClassLabel(names=["a", "b"])}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, _):
        return {
            name: self._generate_examples(indices) for name, indices in SPLIT_FIRST_FRAMES.items()
        }

    def _generate_examples(self, first_frames):
        for index, first_index in enumerate(first_frames):
            first_index += 5 * (self.builder_config.name == "fold_2")
            right_frames = encode_frames(first_index + SECOND_CAMERA_OFFSET)
            yield (
                first_index,
                {
                    "cameras": {"left": encode_frames(first_index), "right": right_frames},
                    "label": index % 2,
                },
            )


class RobotPushing(tfds.core.GeneratorBasedBuilder):
    """The layout of bair_robot_pushing_small: one sequence at the top, and no labels."""

    VERSION = tfds.core.Version("2.0.0")
    code_path = None

    def _info(self):
        frame = {"image_main": make_jpeg_feature(), "image_aux1": make_jpeg_feature()}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.Sequence(frame))

    _split_generators = TwoCameras._split_generators

    def _generate_examples(self, first_frames):
        for first_index in first_frames:
            auxiliary = encode_frames(first_index + SECOND_CAMERA_OFFSET)
            yield first_index, {"image_main": encode_frames(first_index), "image_aux1": auxiliary}


class NeedsTensorflow(RobotPushing):
    def _info(self):
        features = tfds.features.FeaturesDict({"video": tfds.features.Video((None, 8, 8, 3))})
        return tfds.core.DatasetInfo(builder=self, features=features)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("tensorflow_datasets")


@pytest.fixture(autouse=True)
def isolate_tfds(monkeypatch, data_directory):
    attempts = []

    def reject_connection(*arguments, **_):
        attempts.append(arguments)
        raise OSError("The network is off in tests.")

    monkeypatch.setenv("TFDS_DATA_DIR", str(data_directory))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(data_directory))
    monkeypatch.setattr(socket, "getaddrinfo", reject_connection)
    monkeypatch.setattr(socket.socket, "connect", reject_connection)
    yield
    assert attempts == []


def get_first_frames(source):
    return sorted(frames[0] for _, frames in decode_contents(source))


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("tfds:two_cameras", {"video_feature": "cameras/left"}, [40, 50]),
        ("tfds:two_cameras/fold_1:1.0.0", {"video_feature": "cameras/right"}, [140, 150]),
        ("tfds:two_cameras", {"video_feature": "cameras/left", "split": 2}, [45, 55]),
        ("tfds:two_cameras/fold_2:1.*.*", {"video_feature": "cameras/left"}, [45, 55]),
        ("tfds:robot_pushing", {}, [40, 50]),
        ("tfds:robot_pushing:2.0.0", {"video_feature": "image_aux1"}, [140, 150]),
    ],
)
def test_open_dataset_builds_once_and_returns_requested_feature(
    name, options, expected, monkeypatch, capsys
):
    data = open_dataset(name, 48, **options)
    assert (get_first_frames(data.eval), len(data.train), data.origin.path) == (expected, 4, name)
    assert capsys.readouterr().out == ""
    monkeypatch.setattr(tfds, "builder_cls", None)
    assert open_dataset(name, 48, **options).eval.videos == data.eval.videos


def test_open_dataset_selects_latest_version_without_importing_tfds(data_directory, tmp_path):
    open_dataset("tfds:robot_pushing", 48)
    for version in "9.0.0", "10.0.0", "incomplete.A1_11.0.0":
        shutil.copytree(data_directory / "robot_pushing/2.0.0", tmp_path / "no_builder" / version)
    program = """
import sys
from data_pipelines.datasets.dataset import open_dataset
for name in "tfds:no_builder", "tfds:no_builder:9.0.0":
    print(open_dataset(name, 48).train.directory)
assert "tensorflow_datasets" not in sys.modules
"""
    environment = os.environ | {"TFDS_DATA_DIR": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert output.split() == [
        str(tmp_path / "no_builder" / version) for version in ("10.0.0", "9.0.0")
    ]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tfds:two_cameras", {}, "several video features: cameras/left, cameras/right"),
        ("tfds:two_cameras", {"video_feature": "cameras/lift"}, "Did you mean 'cameras/left'"),
        ("tfds:two_cameras", {"split": 3}, "no single config for split 3"),
        ("tfds:two_cameras/fold_9", {}, "cannot build .*fold_9"),
        ("tfds:two_cameras:7.0.0", {}, r"cannot build .*7\.0\.0"),
        ("tfds:two_camera", {}, "no builder named 'two_camera'. Did you mean 'two_cameras'"),
        ("tfds:", {}, "Invalid TFDS name"),
        ("tfds:huggingface:ucf101", {}, "Invalid TFDS name"),
        ("tfds:two_cameras/../x", {}, "Invalid TFDS name"),
    ],
)
def test_open_dataset_raises_when_name_or_feature_is_wrong(name, options, message):
    with pytest.raises(InputError, match=message):
        open_dataset(name, 48, **options)


def test_error_names_extra_when_builder_needs_tensorflow(monkeypatch):
    if "tensorflow" in sys.modules:
        pytest.skip("TFDS may already hold the imported TensorFlow")
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(InputError, match=r"needs TensorFlow.*install '\.\[tensorflow\]'"):
        open_dataset("tfds:needs_tensorflow", 48)


def test_video_feature_and_tfds_name_raise_when_not_applicable(tmp_path):
    write_indexed_video(tmp_path / "a.mp4")
    with pytest.raises(InputError, match="applies to TFDS datasets only"):
        open_dataset(tmp_path, 48, video_feature="video")
    with pytest.raises(InputError, match="is a TFDS name"):
        vidjax.train(make_quick_config("yt8m_moe"), "tfds:robot_pushing", tmp_path / "run")


def test_prepare_stores_smaller_frames_of_chosen_feature(tmp_path):
    options = ["--short_side", "24", "--video_feature"]
    assert not main(["prepare", "tfds:two_cameras", str(tmp_path), *options, "cameras/left"])
    assert get_first_frames(open_dataset(tmp_path, 24).eval) == [40, 50]
    assert not main(["prepare", "tfds:two_cameras", str(tmp_path), *options, "cameras/right"])
    source = open_dataset("tfds:two_cameras", 48, video_feature="cameras/right")
    for short_side in 24, 48:  # Frames that are too small are read from the source again.
        data = open_dataset(tmp_path, short_side)
        assert min(data.train[0].stored_size) == short_side
        assert decode_contents(data.train) == decode_contents(source.train)
        assert sorted(data.eval.digests) == sorted(source.eval.digests)
    with pytest.raises(InputError, match="not prepared with video_feature 'cameras/left'"):
        open_dataset(tmp_path, 24, video_feature="cameras/left")


def test_run_keeps_its_name_and_feature_for_resume_evaluate_and_sweep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = make_shallow_config(
        "finetune", steps=2, batch_size=2, data__video_feature="cameras/right"
    )
    run = vidjax.train(config, "tfds:two_cameras", "run")
    origin = json.loads((run.path / "config.json").read_text())["data"]["origin"]
    assert (origin["path"], origin["video_feature"]) == ("tfds:two_cameras", "cameras/right")
    assert vidjax.train(config, "tfds:two_cameras", "run").results == run.results
    assert vidjax.evaluate(run)["top_1"] == run.results["top_1"]
    assert not list(run.path.glob("results-*"))
    assert vidjax.evaluate(run, video_feature="cameras/left")["eval_videos"] == 2
    assert len(list(run.path.glob("results-tfds-two_cameras-*.json"))) == 1

    stage = 'config = "adapt:norm"\ninit = "./run"\ndata = "tfds:two_cameras"\n'
    (tmp_path / "study.toml").write_text(f"[adapted]\n{stage}")
    vidjax.sweep("study.toml", workdir="study")
    (adaptation,) = (tmp_path / "study").glob("*/adaptation.json")
    assert json.loads(adaptation.read_text())["data"] == origin

    config.data.video_feature = "cameras/left"
    with pytest.raises(InputError, match=r"data\.video_feature: cameras/right, now cameras/left"):
        vidjax.train(config, "tfds:two_cameras", "run")


def test_run_without_video_feature_key_equals_run_with_it_unset(pytestconfig):
    path = pytestconfig.rootpath / "tests/compatibility/fixtures/runs/finished"
    released = RunDirectory.open(path).read_record()
    assert "data.video_feature" not in released.config
    current = dataclasses.replace(released, config={**released.config, "data.video_feature": None})
    assert (compute_experiment_id(current), get_immutable_config(current)) == (
        compute_experiment_id(released),
        get_immutable_config(released),
    )
