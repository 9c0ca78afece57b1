"""Evaluates a ViSiL run: each held-out video retrieves its augmented copy among all the copies."""

import functools

import numpy as np

from data_pipelines.datasets.video_source import VideoSource
from data_pipelines.splits.grouping import find_linked_groups
from vidjax.configuration import Config
from vidjax.evaluation.metrics import average_precision
from vidjax.inference.view_protocol import CENTER_CROP, ViewProtocol
from vidjax.interfaces.evaluator import HostEvaluator
from vidjax.models import ModelSpec
from vidjax.numerics.types import ModelState, Params, ScalarMetrics
from vidjax.visil.copy_augmentation import apply_temporal_transform
from vidjax.visil.model import SimilarityModel, quantize_vectors, replace_view
from vidjax.visil.region_cache import VideoVariant, ensure_regions_cached, get_snippet_start

_MAX_VIDEO_COUNT = 1000


def make_copy_retrieval_evaluators(spec: ModelSpec, config: Config) -> list[HostEvaluator]:
    """Returns the evaluators of retrieval mAP. Copies of the query's group are relevant too.

    Args:
        spec: The spec of the similarity model.
        config: The run's config. `input.frames` limits the length of a query or a copy.

    Returns:
        An evaluator for the view that `config.eval` selects. If that is the whole frame and
        `eval.paper_crops` is set, a second one reports the paper's protocol as "center_crop_map".
    """
    snippet_length = config.input.frames
    view = ViewProtocol.from_config(config.eval).name
    protocol = {"retrieval_snippet": snippet_length, "test_views": view}
    compute_metrics = functools.partial(_compute_metrics, replace_view(spec, view), snippet_length)
    evaluators = [HostEvaluator(compute_metrics, protocol, _MAX_VIDEO_COUNT)]
    if view != CENTER_CROP and config.eval.get("paper_crops"):
        compute_paper_metrics = functools.partial(_compute_paper_metrics, spec, snippet_length)
        evaluators.append(HostEvaluator(compute_paper_metrics, most=_MAX_VIDEO_COUNT))
    return evaluators


def _compute_paper_metrics(
    spec: ModelSpec, snippet_length: int, params: Params, state: ModelState, source: VideoSource
) -> ScalarMetrics:
    center_spec = replace_view(spec, CENTER_CROP)
    metrics = _compute_metrics(center_spec, snippet_length, params, state, source)
    return {"center_crop_map": metrics["map"]} if metrics else {}


def _compute_metrics(
    spec: ModelSpec, snippet_length: int, params: Params, state: ModelState, source: VideoSource
) -> ScalarMetrics:
    groups = np.array(list(find_linked_groups(source.videos).values()))
    if len(set(groups)) < 2:
        return {}
    model = SimilarityModel(spec, params, state)
    queries, copies = _load_queries_and_copies(model, source, snippet_length)
    whitening = model.fit_library_whitening(copies)

    def compute_score_matrix(model: SimilarityModel) -> np.ndarray:
        targets = [model.prepare_target(codes, whitening) for codes in copies]
        prepared_queries = (model.prepare_query(codes, whitening) for codes in queries)
        return np.array([model.compute_scores(query, targets) for query in prepared_queries])

    headless_model = SimilarityModel(spec, {}, state)
    query_means, copy_means = (
        np.array([headless_model.compute_mean_vector(codes, whitening) for codes in videos])
        for videos in (queries, copies)
    )
    # Other time ranges of a file belong to its group, but are not copies.
    file_ids = np.array([video.source_interval[0] for video in source.videos], np.uint64)
    digests = source.digests
    is_relevant = (groups[:, None] == groups) & (
        (file_ids[:, None] != file_ids) | (digests[:, None] == digests)
    )
    score_matrices = {
        "map": compute_score_matrix(model),
        "map_frames": compute_score_matrix(headless_model),
        "map_mean_vector": query_means @ copy_means.T,
    }
    metrics = {
        name: float(np.mean(list(map(average_precision, scores, is_relevant))))
        for name, scores in score_matrices.items()
    }
    return metrics | {"retrieval_queries": len(queries)}


def _load_queries_and_copies(
    model: SimilarityModel, source: VideoSource, snippet_length: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the codes of a snippet of each video, and those of the snippet's augmented copy."""
    variants = [
        VideoVariant(video_index, copy_index)
        for video_index in range(len(source))
        for copy_index in (0, 1)
    ]
    paths = ensure_regions_cached(model.extractor, source, variants, snippet_length)
    whitening = model.state.get("whitening")
    queries = []
    copies = []
    for index, video in enumerate(source.videos):
        original, copy = (np.load(path) for path in paths[2 * index : 2 * index + 2])
        start = min(round(get_snippet_start(video, 1, snippet_length)), len(original) - 1)
        rng = np.random.default_rng(index)
        frame_indices = apply_temporal_transform(np.arange(len(copy)), np.empty(0, int), rng)
        queries.append(quantize_vectors(original[start : start + snippet_length], whitening))
        copies.append(quantize_vectors(copy, whitening)[frame_indices])
    return queries, copies
