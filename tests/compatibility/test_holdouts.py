"""Tests that what release 0.1.0 stored keeps its automatic holdout."""

import json
import shutil
from pathlib import Path

import pytest

import vidjax
from tests.compatibility.workspace import enter_workspace, install_fixtures
from tests.helpers.youtube8m import open_shard_dataset
from vidjax.runs.holdout import select_evaluation_holdout
from vidjax.runs.run_directory import RunDirectory
from vidjax.youtube8m import feature_extractor


@pytest.fixture(autouse=True)
def workspace(tmp_path):
    install_fixtures(tmp_path)
    with enter_workspace(tmp_path, feature_extractor):
        yield


def test_run_keeps_its_holdout_when_prepared_directory_is_extended():
    stored_videos = json.loads(Path("runs/finished/assets/videos.json").read_text())
    shutil.copytree("new_videos", "videos", dirs_exist_ok=True)
    vidjax.prepare("videos", "prepared", short_side=24, workers=1)
    record = RunDirectory.open("runs/finished").read_record()
    data = select_evaluation_holdout(vidjax.open_dataset("prepared", 24), record, True)
    assert [video.id for video in (*data.train, *data.eval)] == list(stored_videos)
    assert {stored_videos[video.id][0] for video in data.eval} == {"eval"}
    assert len(data.eval) == record.data.eval_size


def test_run_keeps_its_holdout_when_extracted_directory_is_updated():
    stored = open_shard_dataset("extracted", frames=True)
    stored_ids, stored_space = stored.eval.get_ids(), stored.features.space
    assert stored.eval_split == "tenth"
    vidjax.extract("videos", "extracted")
    unchanged = open_shard_dataset("extracted", frames=True)
    assert (unchanged.eval.get_ids(), unchanged.features.space) == (stored_ids, stored_space)

    shutil.copytree("new_videos", "videos", dirs_exist_ok=True)
    vidjax.extract("videos", "extracted", pca="runs/youtube8m_dbof")
    record = RunDirectory.open("runs/youtube8m_dbof").read_record()
    data = select_evaluation_holdout(open_shard_dataset("extracted", frames=True), record, True)
    assert sorted(data.eval.get_ids()) == sorted(stored_ids)
