"""Tests loading a run, embedding videos with it, and evaluating it again."""

import functools
import json
import shutil
import sys

import av
import jax
import numpy as np
import pytest

import vidjax
from data_pipelines.datasets.dataset import open_dataset
from vidjax.evaluation.knn_retrieval import RecallReducer, make_retrieval_evaluator
from vidjax.inference.batching import group_indices, map_examples


@pytest.fixture(scope="module")
def model(tiny_run):
    return vidjax.load(tiny_run)


@pytest.fixture
def copied_run(tiny_run, tmp_path):
    return shutil.copytree(tiny_run.path, tmp_path / "moved")


def test_embed_matches_evaluation_embeddings(model, mixed_format_videos):
    source = open_dataset(mixed_format_videos, 20).train
    evaluator = make_retrieval_evaluator(model.encoder, model.view_protocol)

    def compute_embeddings(batch):
        return evaluator.apply(model.params, model.state, batch)[0]

    embeddings_by_index = {}
    count_crops = functools.partial(evaluator.count_crops, source)
    for indices in group_indices(range(len(source)), count_crops).values():
        batches = map_examples(jax.jit(compute_embeddings), source, evaluator.sample, indices, 4)
        embeddings_by_index.update(zip(indices, np.concatenate(list(batches)), strict=True))
    expected = [embeddings_by_index[index] for index in range(len(source))]
    actual = model.embed([mixed_format_videos / video.id for video in source.videos])
    # The two one-frame videos have all-zero frame differences, so they share an embedding.
    assert len(np.unique(actual.round(4), axis=0)) == 9
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_embed_gives_similar_vectors_for_array_and_its_file(model, mixed_format_videos):
    paths = [mixed_format_videos / "train" / label / "1.mp4" for label in ("cat", "dog")]
    with av.open(paths[0]) as container:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in container.decode()])
    same_video_distance, other_video_distance = np.linalg.norm(
        model.embed(paths) - model.embed(frames, fps=60), axis=1
    )
    assert same_video_distance < other_video_distance / 4


@pytest.mark.parametrize(
    ("video", "fps", "message"),
    [
        (np.zeros((4, 8, 8, 3), np.uint8), None, "fps="),
        (np.zeros((4, 8, 8, 3)), 25, "must be uint8"),
        (np.zeros((4, 3, 8, 8), np.uint8), 25, "height, width, 3"),
        ([], None, "no readable video"),
        (__file__, None, "cannot be read"),
    ],
)
def test_embed_raises_when_input_is_invalid(model, video, fps, message):
    with pytest.raises(vidjax.InputError, match=message):
        model.embed(video, fps)


def test_embed_writes_ids_and_embeddings_and_skips_corrupt_file(
    model, copied_run, mixed_format_videos, tmp_path
):
    videos = shutil.copytree(mixed_format_videos / "test", tmp_path / "videos")
    (videos / "cat" / "1.mp4").write_text("broken")
    result = vidjax.embed(copied_run, videos, tmp_path / "out" / "e.npz")
    stored = np.load(tmp_path / "out" / "e.npz")
    assert stored["videos"].tolist() == [
        "cat/0.mp4",
        "cat/2.mp4",
        *(f"dog/{index}.mp4" for index in range(3)),
    ]
    assert [video.id for video in result.skipped] == ["cat/1.mp4"]
    np.testing.assert_allclose(
        stored["embeddings"][1], model.embed(videos / "cat/2.mp4")[0], atol=1e-5
    )


def test_evaluate_reproduces_results_and_writes_other_data_to_separate_file(
    tiny_run, copied_run, mixed_format_videos, tmp_path
):
    results = vidjax.evaluate(copied_run)
    # Approximate, since the evaluation batch size differs from the run's.
    assert results == pytest.approx(results | tiny_run.results)
    assert {"probe_motion", "probe_sync", "probe_order", "speed_score_4x"} < results.keys()
    swapped_data = tmp_path / "swapped"
    shutil.copytree(mixed_format_videos / "train", swapped_data / "test")
    shutil.copytree(mixed_format_videos / "test", swapped_data / "train")
    other_results = vidjax.evaluate(copied_run, swapped_data)
    assert (other_results["eval_videos"], other_results["eval_videos_seen_unlabelled"]) == (10, 10)
    (other_results_path,) = copied_run.glob("results-swapped-*.json")
    assert json.loads(other_results_path.read_text()) == other_results
    assert json.loads((copied_run / "results.json").read_text()) == results


def test_evaluate_does_not_import_method_named_in_run(copied_run):
    record = json.loads((copied_run / "config.json").read_text())
    record["config"]["method"] = "tabnanny.make_method"
    (copied_run / "config.json").write_text(json.dumps(record))
    results = vidjax.evaluate(copied_run)
    assert "recall_at_1" in results
    assert "tabnanny" not in sys.modules


def test_load_raises_when_checkpoint_is_corrupt_or_format_is_newer(copied_run):
    shutil.rmtree(copied_run / "checkpoints" / "2" / "model")
    with pytest.raises(vidjax.InputError, match="checkpoints/2 is corrupt"):
        vidjax.load(copied_run)
    (copied_run / "model.json").write_text('{"version": 99}')
    with pytest.raises(vidjax.InputError, match="Upgrade vidjax"):
        vidjax.load(copied_run)


def test_recall_reducer_matches_hand_computed_example():
    def make_outputs(degrees, labels):
        angles = np.radians(degrees)
        lengths = np.arange(1, len(angles) + 1)[:, None]  # Cosine similarity ignores them.
        embeddings = np.stack([np.cos(angles), np.sin(angles)], 1) * lengths
        return embeddings, np.eye(4, 3, dtype=bool)[labels]

    reducer = RecallReducer()
    reducer.add("train", make_outputs([0, 10, 20, 30], [0, 0, 0, 3]))
    reducer.add("train", make_outputs([40, 50, 60], [0, 0, 1]))
    # Queries that first match at rank 1, 2 and 6, one with no match, and one with no label.
    reducer.add("eval", make_outputs([1, 52, 2, 3, 4], [0, 1, 1, 2, 3]))
    result = reducer.result()
    assert [result[f"recall_at_{k}"] for k in (1, 5, 10, 50)] == [0.25, 0.5, 0.75, 0.75]
    assert (result["retrieval_queries"], result["retrieval_gallery"]) == (4, 6)
