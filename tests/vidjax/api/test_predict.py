"""Tests `predict`: agreement with evaluation, ensembles and sliding windows."""

import json
import shutil

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vidjax
from data_pipelines.sampling.sliding_window import iter_windows
from data_pipelines.synthetic.videos import write_video
from data_pipelines.video_reader import FrameChunk
from tests.helpers.recipes import make_drifting_frames, make_shallow_config
from vidjax.cli import main
from vidjax.evaluation.metrics import average_precision


@pytest.fixture(scope="module")
def model(classifier_run):
    return vidjax.load(classifier_run)


@pytest.fixture(scope="module")
def rgb_run(moving_videos, tmp_path_factory):
    config = make_shallow_config("finetune", input__modality="rgb", eval__crops=3)
    return vidjax.train(config, moving_videos, tmp_path_factory.mktemp("rgb"))


def get_score_matrix(predictions):
    sorted_labels = [
        sorted(prediction["labels"], key=lambda label: label["label"]) for prediction in predictions
    ]
    return np.array([[label["score"] for label in labels] for labels in sorted_labels])


def compute_mean_average_precision(predictions):
    true_classes = np.array([prediction["video"].split("/")[0] for prediction in predictions])
    columns = zip(get_score_matrix(predictions).T, ("across", "down", "still"), strict=True)
    return np.mean([average_precision(scores, true_classes == name) for scores, name in columns])


def test_predict_matches_evaluation_metrics(classifier_run, model, rgb_run, moving_videos):
    predictions = model.predict(moving_videos / "test")
    is_correct = [
        prediction["video"].startswith(prediction["labels"][0]["label"])
        for prediction in predictions
    ]
    assert np.mean(is_correct) == classifier_run.results["top_1"]
    np.testing.assert_allclose(get_score_matrix(predictions).sum(1), 1, atol=1e-5)
    untrained_predictions = vidjax.predict(rgb_run, moving_videos / "test")
    assert compute_mean_average_precision(untrained_predictions) == pytest.approx(
        rgb_run.results["map"]
    )


def test_predict_and_evaluate_average_probabilities_when_given_several_runs(
    classifier_run, rgb_run, moving_videos, tmp_path, capsys
):
    runs = [str(shutil.copytree(rgb_run.path, tmp_path / "rgb")), str(classifier_run.path)]
    assert main(["predict", *runs, str(moving_videos / "test"), "--json"]) == 0
    ensemble_predictions = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    run_scores = [get_score_matrix(vidjax.predict(run, moving_videos / "test")) for run in runs]
    np.testing.assert_allclose(
        get_score_matrix(ensemble_predictions), np.mean(run_scores, axis=0), atol=2e-6
    )
    assert vidjax.evaluate(runs)["map"] == pytest.approx(
        compute_mean_average_precision(ensemble_predictions)
    )
    assert json.loads((tmp_path / "rgb" / "results.json").read_text()) == rgb_run.results


def test_predict_windows_cover_video_and_match_table_segments(model, tmp_path):
    frames = make_drifting_frames(1000, 200, (24, 24))
    segments = [frames, frames[[0] * 200], frames.swapaxes(1, 2)[:130]]
    write_video(tmp_path / "long.mp4", np.concatenate(segments))
    predictions = model.predict(tmp_path / "long.mp4", window=4)
    spans = [(prediction["start"], prediction["end"]) for prediction in predictions]
    assert spans == [(0, 4), (4, 8), (8, 12), (12, 16), (16, 20), (17.2, 21.2)]
    assert [prediction["labels"][0]["label"] for prediction in predictions[::2]] == [
        "across",
        "still",
        "down",
    ]
    rows = [f"long.mp4,{start},{end}" for start, end in spans]
    (tmp_path / "t.csv").write_text("\n".join(["path,start,end", *rows]))
    np.testing.assert_allclose(
        get_score_matrix(predictions),
        get_score_matrix(model.predict(tmp_path / "t.csv")),
        atol=1e-5,
    )


def test_model_does_not_recompile_when_lengths_and_sizes_vary(model, mixed_format_videos, caplog):
    clip = make_drifting_frames(0)
    model.predict(clip, fps=25)
    model.embed(clip, fps=25)
    with jax.log_compiles():
        assert (
            len(model.predict(mixed_format_videos)) == len(model.embed(mixed_format_videos)) == 16
        )
        assert len(model.predict([clip[:3, :9], clip], fps=10, window=1, stride=0.5)) == 1 + 7
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [({"top": 0}, "`top`"), ({"window": 0}, "`window`"), ({"stride": 1}, "requires `window`")],
)
def test_predict_raises_when_option_is_invalid(model, options, message):
    with pytest.raises(vidjax.InputError, match=message):
        model.predict(make_drifting_frames(0), fps=25, **options)


def test_predict_suggests_finetuning_when_run_has_no_classes(tiny_run):
    with pytest.raises(vidjax.InputError, match="config='finetune'"):
        vidjax.predict(tiny_run, make_drifting_frames(0), fps=25)


@given(
    st.lists(st.sampled_from([0.01, 0.04, 0.5, 7.0]), max_size=60),
    st.sampled_from([0.03, 1.0, 2.5]),
    st.sampled_from([0.4, 1.0]),
    st.integers(1, 20),
)
def test_iter_windows_covers_every_frame_for_any_chunk_size(
    gaps, window_seconds, stride_fraction, chunk_size
):
    times = 3 + np.cumsum([0, *gaps])
    end_times = np.append(times[1:], times[-1] + (gaps[0] if gaps else 0.04))

    def list_windows(size):
        index_ranges = [
            range(start, min(start + size, len(times))) for start in range(0, len(times), size)
        ]
        windows = iter_windows(
            (
                FrameChunk(indices[0], list(indices), times[indices], end_times[indices[-1]])
                for indices in index_ranges
            ),
            window_seconds,
            stride_fraction * window_seconds,
        )
        return [(window.start, window.end, window.jpegs) for window in windows]

    assert list_windows(chunk_size) == list_windows(len(times))
    assert all(frames for _, _, frames in list_windows(chunk_size))
    assert {frame for _, _, frames in list_windows(chunk_size) for frame in frames} == set(
        range(len(times))
    )
