"""Loads, resumes and extends what release 0.1.0 stored, and compares outputs with the release's."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import vidjax
from tests.compatibility import scenarios
from tests.compatibility.workspace import enter_workspace, install_fixtures, read_expected_outputs
from tests.helpers.recipes import make_drifting_frames
from vidjax.youtube8m import feature_extractor

EXPECTED_OUTPUTS = read_expected_outputs("scenarios")
TOLERANCE = 2e-3
"""Relative and absolute for a scalar, and relative to the L2 norm for an array."""
PARAMETER_UPDATE_TOLERANCE = 0.05
"""An update is a difference of nearly equal float32 values, and follows gradients through ReLUs."""
DECODING_TOLERANCE = 0.03
"""For outputs on video files. FFmpeg's color conversion rounds differently on each instruction set,
which changes them by up to 0.015. It also covers an image network that runs in bfloat16."""


@pytest.fixture(autouse=True)
def workspace(tmp_path):
    install_fixtures(tmp_path)
    with enter_workspace(tmp_path, feature_extractor):
        yield


def assert_outputs_match(actual, expected, tolerance, path):
    """Compares JSON values. `actual` may have additional dictionary keys."""
    if isinstance(expected, dict):
        assert expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_outputs_match(actual[key], value, tolerance, f"{path}.{key}")
    elif path.endswith((".embeddings", ".parameter_update")):
        assert np.shape(actual) == np.shape(expected), path
        relative_error = np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)
        is_update = path.endswith(".parameter_update")
        assert relative_error < (PARAMETER_UPDATE_TOLERANCE if is_update else tolerance), path
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_outputs_match(actual[index], value, tolerance, f"{path}[{index}]")
    elif isinstance(expected, float):
        absolute_tolerance = 0 if path.endswith(".learning_rate") else tolerance
        assert actual == pytest.approx(expected, rel=tolerance, abs=absolute_tolerance), path
    else:
        assert actual == expected, path


def check_scenario(name, tolerance=TOLERANCE):
    assert_outputs_match(scenarios.run_scenario(name), EXPECTED_OUTPUTS[name], tolerance, name)


def read_files(directory, pattern="*"):
    return {path: path.read_bytes() for path in Path(directory).rglob(pattern) if path.is_file()}


def test_finished_run_gives_released_predictions_and_is_not_modified():
    stored_files = read_files("runs/finished")
    check_scenario("load_finished_run", DECODING_TOLERANCE)
    assert read_files("runs/finished") == stored_files


@pytest.mark.parametrize("run_name", sorted(scenarios.TRAINING_COMMANDS.keys() - {"unfinished"}))
def test_train_returns_stored_results_when_run_is_finished(run_name):
    run_path = Path("runs", run_name)
    stored_results = json.loads((run_path / "results.json").read_text())
    stored_checkpoints = read_files(run_path / "checkpoints")
    assert scenarios.train_run(run_name).results == stored_results
    assert read_files(run_path / "checkpoints") == stored_checkpoints


@pytest.mark.parametrize("model_path", ["runs/finished", "export"])
def test_predict_covers_whole_frame_unless_crops_is_set(model_path):
    frames = np.full((12, 24, 72, 3), 128, np.uint8)
    frames_with_subject = frames.copy()
    frames_with_subject[:, :, :16] = make_drifting_frames(0, 12, (24, 16))
    videos = [frames, frames_with_subject]
    empty, with_subject = vidjax.predict(model_path, videos, fps=25)
    assert empty["labels"] != with_subject["labels"]
    empty, with_subject = vidjax.predict(model_path, videos, fps=25, crops=1)
    assert empty["labels"] == with_subject["labels"]


def test_evaluate_reproduces_stored_scores_and_keeps_them_when_views_differ():
    results_path = Path("runs/finished/results.json")
    stored_results = json.loads(results_path.read_text())
    assert vidjax.evaluate("runs/finished", views="whole_frame")["test_views"] == "whole_frame"
    assert json.loads(results_path.read_text()) == stored_results
    results = vidjax.evaluate("runs/finished")
    assert (results["test_views"], results["test_crops"]) == ("center_crop", 1)
    for name in "top_1", "map", "top_1_still", "train_top_1":
        assert results[name] == pytest.approx(stored_results[name], abs=TOLERANCE)


def test_train_rescores_finished_run_when_views_is_set():
    overrides = scenarios.TRAINING_COMMANDS["finished"].overrides | {"eval.views": "whole_frame"}
    stored_top_1 = json.loads(Path("runs/finished/results.json").read_text())["top_1"]
    results = scenarios.train_run("finished", overrides=overrides).results
    assert (results["test_views"], results["center_crop_top_1"]) == ("whole_frame", stored_top_1)
    assert scenarios.train_run("finished").results == results


def test_finished_run_extends_as_in_release():
    check_scenario("extend_finished_run")
    assert vidjax.load("runs/finished").view_protocol.name == "whole_frame"


def test_unfinished_run_resumes_as_in_release():
    check_scenario("resume_unfinished_run")


def test_train_raises_when_config_differs_from_stored_run():
    with pytest.raises(vidjax.InputError, match=r"transrank\.temporal"):
        scenarios.train_run("unfinished", recipe="transrank:small,transcls")


def test_custom_method_run_extends_as_in_release():
    check_scenario("extend_custom_method_run")


def test_train_raises_when_custom_method_differs_from_stored_digest():
    recipe_path = Path("swap.py")
    recipe_path.write_text(recipe_path.read_text().replace("swapaxes(3, 4)", "swapaxes(4, 3)"))
    with pytest.raises(vidjax.InputError, match="method_code"):
        scenarios.train_run("custom_method")


def test_youtube8m_run_gives_released_predictions():
    check_scenario("load_youtube8m_run")


def test_youtube8m_run_extends_as_in_release():
    check_scenario("extend_youtube8m_run")


def test_export_gives_released_predictions():
    shutil.rmtree("runs")
    check_scenario("load_export")


def test_export_initializes_training_as_in_release():
    check_scenario("train_from_export")


def test_prepared_directory_gives_released_labels_and_predictions():
    shutil.rmtree("videos")
    check_scenario("load_prepared_directory")


def test_prepare_keeps_stored_shards_when_videos_are_added():
    stored_shards = read_files("prepared", "*.tfrecord")
    check_scenario("extend_prepared_directory")
    assert read_files("prepared", "*.tfrecord").items() > stored_shards.items()


def test_run_on_extracted_directory_extends_as_in_release():
    check_scenario("extend_run_on_extracted_directory")


def test_extract_keeps_feature_space_when_videos_are_added():
    name = "extend_extracted_directory"
    actual, expected = scenarios.run_scenario(name), EXPECTED_OUTPUTS[name]
    # The rows are in shard order, and the extended directory has a grouped holdout.
    embeddings_by_id = dict(zip(actual["scores"], actual["embeddings"], strict=True))
    actual["embeddings"] = [embeddings_by_id[video_id] for video_id in expected["scores"]]
    assert_outputs_match(actual, expected, DECODING_TOLERANCE, name)


def test_index_gives_released_matches():
    check_scenario("load_index", DECODING_TOLERANCE)


def test_index_extends_as_in_release():
    check_scenario("extend_index", DECODING_TOLERANCE)


def test_adapter_resumes_as_in_release(monkeypatch):
    model = vidjax.load("runs/finished")
    model.crop_count = 1
    adapter = vidjax.Adapter(model, guard=False)  # The release's views and method.
    monkeypatch.setattr(vidjax, "Adapter", lambda _: adapter)
    check_scenario("resume_adapter", DECODING_TOLERANCE)


def test_released_adapter_is_guarded_when_it_resumes_with_defaults():
    outputs = scenarios.run_scenario("resume_adapter")
    assert outputs["video_count"] == 15 and outputs["scores"] == outputs["unadapted_scores"]
