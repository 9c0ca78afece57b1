"""A run of release 0.1.0 keeps ignoring the annotation files in its data directory."""

import json
from pathlib import Path

import pytest

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from tests.compatibility import scenarios
from tests.compatibility.workspace import enter_workspace, install_fixtures
from vidjax.youtube8m import feature_extractor


@pytest.fixture(autouse=True)
def workspace(tmp_path):
    install_fixtures(tmp_path)
    (tmp_path / "videos/val.txt").write_text("red/0.mp4 x\nblue/0.mp4 y\n")
    with enter_workspace(tmp_path, feature_extractor):
        yield


def test_stored_run_resumes_and_evaluates_without_annotation_files():
    assert len(open_dataset("videos", short_side=16).eval) == 2
    stored_results = json.loads(Path("runs/custom_method/results.json").read_text())
    assert scenarios.train_run("custom_method").results == stored_results
    stored_config = json.loads(Path("runs/custom_method/config.json").read_text())
    results = vidjax.evaluate("runs/custom_method")
    assert results["eval_videos"] == stored_config["data"]["eval_size"] == 3


def test_table_is_read_by_exact_names_when_inference_is_off():
    table = Path("videos/t.csv")
    table.write_text("path,label,subset,start,duration\nred/0.mp4,a;b,val,0,0.1\n")
    dataset = open_dataset(table, short_side=16, infer_annotations=False)
    assert [(video.id, video.labels) for video in dataset.train.videos] == [
        ("red/0.mp4@0-", ("a;b",))
    ]
