"""Tests that `predict`, `embed`, `evaluate` and exports cover the whole frame, and agree."""

import errno
import json
import shutil

import numpy as np
import pytest

import vidjax
from data_pipelines.datasets.inference_inputs import find_inputs
from data_pipelines.decoding.jpeg import decode_into
from data_pipelines.synthetic.videos import write_video
from tests.helpers.exports import assert_close, call_exported_function
from tests.helpers.recipes import make_drifting_frames
from vidjax.cli import main
from vidjax.inference.video_forward import select_evenly_spaced_clips
from vidjax.runs.run_directory import RunDirectory

SIDE = 20
FRAME_COUNT = 30
LAYOUTS = [  # (height, width, top, left)
    (SIDE, SIDE, 0, 0),
    (SIDE, 60, 0, 0),
    (SIDE, 60, 0, 30),
    (60, SIDE, 40, 0),
    (36, SIDE, 0, 0),
    (SIDE, 100, 0, 80),
]


def copy_run(run, directory, config_changes=(), **changes):
    """Copies a run, with changes to its stored config values and to config.json's own fields."""
    path = shutil.copytree(run, directory) / "config.json"
    record = json.loads(path.read_text())
    record["config"].update(config_changes)
    path.write_text(json.dumps(record | changes))
    return directory


def compose_video(label, layout, background):
    """Returns a moving square of class `label` on a static background."""
    height, width, top, left = layout
    frames = make_drifting_frames(7, FRAME_COUNT, (height, width))[[0] * FRAME_COUNT]
    if background != "textured":
        frames[:] = {"black": 0, "gray": 128}[background]
    subject = make_drifting_frames(1000, FRAME_COUNT, (SIDE, SIDE))
    frames[:, top : top + SIDE, left : left + SIDE] = (
        subject if label == "across" else subject.swapaxes(1, 2)
    )
    return frames


@pytest.fixture(scope="module")
def run(classifier_run, tmp_path_factory):
    """`classifier_run` with the default views."""
    return copy_run(classifier_run, tmp_path_factory.mktemp("views") / "run", {"eval.crops": None})


@pytest.fixture(scope="module")
def model(run):
    return vidjax.load(run)


@pytest.fixture(scope="module")
def unfinished_export(run, tmp_path_factory):
    directory = tmp_path_factory.mktemp("unfinished")
    vidjax.export(copy_run(run, directory / "run", steps=500), directory / "export")
    return directory / "export"


@pytest.mark.parametrize("background", ["gray", "black", "textured"])
@pytest.mark.parametrize("label", ["across", "down"])
def test_predict_finds_subject_at_any_position(model, label, background):
    videos = [compose_video(label, layout, background) for layout in LAYOUTS]
    predictions = model.predict(videos, fps=25)
    assert [prediction["labels"][0]["label"] for prediction in predictions] == [label] * len(videos)


def test_embedding_follows_subject_and_ignores_other_videos(model):
    videos = [compose_video("across", layout, "textured") for layout in LAYOUTS]
    *embeddings, other_embedding = model.embed(
        [*videos, compose_video("down", LAYOUTS[0], "gray")], fps=25
    )
    distances = np.linalg.norm(embeddings - embeddings[0], axis=1)
    assert distances.max() < np.linalg.norm(other_embedding - embeddings[0]) / 2
    assert_close(model.embed(videos[3], fps=25)[0], embeddings[3])


def test_views_include_margin_that_center_crop_omits(model):
    still = np.full((FRAME_COUNT, 40, 40, 3), 128, np.uint8)
    moving_edge = still.copy()
    moving_edge[::2, :2] = 255
    assert not np.allclose(*model.embed([still, moving_edge], fps=25), atol=0.01)


def test_evaluate_reports_both_protocols_when_frames_are_mixed_and_run_is_read_only(
    run, tmp_path, caplog, monkeypatch
):
    for label in "across", "down":
        (directory := tmp_path / "videos" / label).mkdir(parents=True)
        for index, layout in enumerate([LAYOUTS[1], LAYOUTS[0], LAYOUTS[3]]):
            write_video(directory / f"{index}.mp4", compose_video(label, layout, "gray"))
    (tmp_path / "videos.csv").write_text(
        "path,label,split\n"
        + "".join(f"{path},{path.parent.name},test\n" for path in tmp_path.rglob("*.mp4"))
    )

    def raise_read_only_error(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(RunDirectory, "write_results", raise_read_only_error)
    results = vidjax.evaluate(run, tmp_path / "videos.csv")
    assert (results["test_views"], results["top_1"]) == ("whole_frame", 1)
    assert results["center_crop_top_1"] == pytest.approx(1 / 3)  # Only the square videos.
    assert "not saved" in caplog.text


@pytest.mark.parametrize("layout", [LAYOUTS[0], (SIDE, 45, 0, 22), (27, SIDE, 0, 0)])
def test_exported_function_matches_predict(model, unfinished_export, layout):
    video = compose_video("down", layout, "textured")
    # `predict` encodes frames as JPEG, so the function's input must be encoded too.
    frame_indices, encoded_frames = find_inputs(video, SIDE, 25)[0][0].read_frames(
        lambda times: select_evenly_spaced_clips(model.spec.input, model.clip_count, times)
    )
    decoded = video.copy()
    for index, encoded in encoded_frames.items():
        decode_into(encoded, decoded[index])
    outputs = call_exported_function(unfinished_export / "model.jaxexport", decoded[frame_indices])
    assert_close(outputs["embedding"].mean(0), model.embed(video, fps=25)[0], 1e-3)
    expected = model.predict_probabilities(video, 25, None, None, False).values[0]
    assert_close(outputs["probabilities"].mean(0), expected, 1e-3)


def test_export_records_views_and_step(unfinished_export):
    config = json.loads((unfinished_export / "config.json").read_text())
    assert (config["version"], config["step"], config["step_count"]) == (2, 300, 500)
    assert config["sampling"]["views"] == "whole_frame"


def test_load_warns_only_when_run_or_export_is_unfinished(run, unfinished_export, caplog):
    vidjax.load(run)
    assert "unfinished" not in caplog.text
    for path in unfinished_export, unfinished_export.parent / "run":
        vidjax.load(path)
        assert f"{path} is unfinished: its weights are from step 300 of 500" in caplog.text


def test_center_crop_options_ignore_subject_at_edge(run, tmp_path, capsys):
    video_path = tmp_path / "left.mp4"
    write_video(video_path, compose_video("across", LAYOUTS[1], "gray"))
    assert main(["predict", str(run), str(video_path), "--crops", "1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["labels"][0]["label"] == "still"
    videos = [compose_video(label, LAYOUTS[5], "gray") for label in ("across", "down")]
    assert_close(*vidjax.embed(run, videos, fps=25, center_crop=True).embeddings)
    with pytest.raises(vidjax.InputError, match="from 1 to 9"):
        vidjax.predict(run, video_path, crops=0)


def test_compare_separates_protocols(classifier_run, run, tmp_path, caplog):
    whole_frame_run = copy_run(run, tmp_path / "whole")
    results = classifier_run.results | {"test_views": "whole_frame", "top_1": 0.25}
    (whole_frame_run / "results.json").write_text(json.dumps(results))
    vidjax.compare([classifier_run, whole_frame_run], tmp_path / "out")
    summary = (tmp_path / "out" / "summary.csv").read_text()
    assert ",top_1,1,0.25," in summary
    assert ",center_crop_top_1,1," in summary
    assert "ranked separately" in caplog.text
