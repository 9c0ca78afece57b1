"""Measures search accuracy on a task that `benchmarks.copy_task` built.

python -m benchmarks.copy_detection TASK [RUN...]

The untrained model uses the view protocol of the first run.
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

import vidjax
from data_pipelines.datasets.inference_inputs import find_inputs
from vidjax.evaluation.metrics import average_precision
from vidjax.inference.view_protocol import WHOLE_FRAME
from vidjax.visil.index.ingestion import encode_videos
from vidjax.visil.index.store import IndexStore
from vidjax.visil.model import SimilarityModel, to_similarity_model

GroundTruth = dict[str, dict[str, Any]]
"""The "query", "edit" and "span" of each library video."""

_MIN_SPAN_IOU = 0.5
_SHORT_SIDE_PIXELS = 256


def compute_mean_average_precision(
    scores: dict[str, dict[str, float]], ground_truth: GroundTruth
) -> float:
    """Returns the mAP of `{query: {video: score}}`. A copy without a score counts as missed."""
    copies_per_query = len(ground_truth) // len(scores)
    precisions = []
    for query, video_scores in scores.items():
        is_copy = np.array([ground_truth[video]["query"] == query for video in video_scores])
        values = np.array(list(video_scores.values()))
        precisions.append(average_precision(values, is_copy, copies_per_query))
    return float(np.mean(precisions))


def evaluate_search(
    index: vidjax.Index, query_directory: Path, ground_truth: GroundTruth, *, exact: bool
) -> str:
    """Returns a summary of the retrieval and localization accuracy of `Index.search_each`."""
    results = index.search_each(query_directory, exact=exact)
    scores = {
        result["query"]: {match["video"]: match["score"] for match in result["matches"]}
        for result in results
    }
    span_ious = defaultdict(float)
    for result in results:
        for match in result["matches"]:
            expected = ground_truth[match["video"]]
            if expected["query"] == result["query"]:
                starts, ends = zip(match["video_span"], expected["span"], strict=True)
                span_ious[match["video"]] = (min(ends) - max(starts)) / (max(ends) - min(starts))
    recall = np.mean([span_ious[video] >= _MIN_SPAN_IOU for video in ground_truth])
    mean_precision = compute_mean_average_precision(scores, ground_truth)
    return f"mAP {mean_precision:.3f}, span recall at IoU {_MIN_SPAN_IOU} {recall:.3f}"


def evaluate_ablations(
    index: vidjax.Index, query_directory: Path, ground_truth: GroundTruth
) -> dict[str, float]:
    """Returns the exact mAP of mean vectors, ViSiL_f and ViSiL_v, on the index's codes."""
    store = IndexStore(index.path)
    whitening = store.whitening
    inputs, _ = find_inputs(query_directory, _SHORT_SIDE_PIXELS)
    queries = [query for _, query in encode_videos(index.model, inputs, store, index_by_digest={})]
    codes_by_id = {
        store.items[video_index].id: store.get_rows("codes", video_index)
        for video_index in store.live_indices.values()
    }

    def compute_score_matrix(model: SimilarityModel) -> list[np.ndarray]:
        targets = [model.prepare_target(codes, whitening) for codes in codes_by_id.values()]
        return [
            model.compute_scores(model.prepare_query(query.codes, whitening), targets)
            for query in queries
        ]

    headless_model = SimilarityModel(index.model.spec, {}, index.model.state)
    mean_vectors = np.array(
        [headless_model.compute_mean_vector(codes, whitening) for codes in codes_by_id.values()]
    )
    score_matrices = {
        "mean vector": [
            mean_vectors @ headless_model.compute_mean_vector(query.codes, whitening)
            for query in queries
        ],
        "ViSiL_f": compute_score_matrix(headless_model),
    }
    if index.model.is_trained:
        score_matrices["ViSiL_v"] = compute_score_matrix(index.model)
    metrics = {}
    for name, score_matrix in score_matrices.items():
        scores = {
            query.item.id: dict(zip(codes_by_id, row, strict=True))
            for query, row in zip(queries, score_matrix, strict=True)
        }
        metrics[name] = compute_mean_average_precision(scores, ground_truth)
    return metrics


def main(task_path: str, *run_paths: str) -> None:
    task_directory = Path(task_path)
    ground_truth = json.loads((task_directory / "truth.json").read_text())
    query_directory = task_directory / "queries"
    models = {Path(path).name: to_similarity_model(vidjax.load(path)) for path in run_paths}
    view = next((model.extractor.view for model in models.values()), WHOLE_FRAME)
    untrained_model = SimilarityModel.create_untrained().with_view(view)
    for name, model in {f"untrained_{view}": untrained_model, **models}.items():
        print(name)
        index = vidjax.Index(task_directory / f"{name}.idx", model)
        index.add(task_directory / "library")
        for title, exact in ("default search", False), ("--exact", True):
            print(f"  {title}:", evaluate_search(index, query_directory, ground_truth, exact=exact))
        for variant, value in evaluate_ablations(index, query_directory, ground_truth).items():
            print(f"  {variant}, over the full ranking: mAP {value:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
