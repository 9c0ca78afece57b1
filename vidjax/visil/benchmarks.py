"""The official mean average precision (mAP) of FIVR, CC_WEB_VIDEO, EVVE and ActivityNet.

Unlike vidjax's other metrics, these rank tied videos in their input order.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from data_pipelines.common.errors import InputError, format_truncated_list
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from vidjax.evaluation.metrics import average_precision
from vidjax.visil.benchmark_annotations import RetrievalResults

_FIVR_LABELS_BY_TASK = {
    "DSVR": ("ND", "DS"),
    "CSVR": ("ND", "DS", "CS"),
    "ISVR": ("ND", "DS", "CS", "IS"),
}
_CC_WEB_POSITIVE_LABELS = frozenset("ESLMV")


def score_results(results: RetrievalResults, documents: Sequence[Any]) -> dict[str, Any]:
    """Computes a benchmark's metrics. The benchmark is inferred from the structure of its labels.

    Args:
        results: Each query's scores.
        documents: Outputs of `read_labels`: one benchmark's labels, and any number of subsets that
            list the "database" videos, and optionally the "queries", to restrict it to.

    Returns:
        The mAP of each of the benchmark's tasks, and the number of "queries".
    """
    subsets = [document for document in documents if _is_subset(document)]
    label_documents = [document for document in documents if not _is_subset(document)]
    if len(label_documents) != 1:
        raise InputError(
            f"{format_parameter('labels')} must be the labels of exactly one benchmark, optionally "
            f"followed by lists of the videos to count. Got {len(label_documents)} label files."
        )
    databases = [set(subset["database"]) for subset in subsets]
    database = set.intersection(*databases) if databases else None
    for subset in subsets:
        if "queries" in subset:
            results = {query: results[query] for query in subset["queries"] if query in results}
    try:
        return _score_benchmark(results, label_documents[0], database)
    except InputError:
        raise
    except (KeyError, TypeError, AttributeError, ValueError, IndexError):
        raise InputError(
            f"{format_parameter('labels')} must be in the format of FIVR, CC_WEB_VIDEO, EVVE or "
            "ActivityNet, or map each query to a list of its relevant videos."
        ) from None


def _is_subset(document: object) -> bool:
    return (
        isinstance(document, dict)
        and "database" in document
        and document.keys() <= {"queries", "database"}
        and all(
            isinstance(ids, list) and all(type(video) is str for video in ids)
            for ids in document.values()
        )
    )


def _score_benchmark(
    results: RetrievalResults, labels: Any, database: set[str] | None
) -> dict[str, Any]:
    if "ground_truth" in labels:
        return _score_cc_web(results, labels)
    available_videos = database or _infer_available_videos(results)
    if "events" in labels or "database" in labels:
        return _score_evve(results, labels, available_videos)
    return _score_relevance_lists(results, labels.get("annotation", labels), available_videos)


def _score_relevance_lists(
    results: RetrievalResults, labels: Any, available_videos: set[str] | None
) -> dict[str, Any]:
    """Scores FIVR, or labels that map each query to its relevant videos, such as ActivityNet's."""
    queries = _select_queries_with_results(results, labels)
    if all(isinstance(labels[query], dict) for query in queries):
        relevance_by_task = {
            task: {
                query: {video for name in names for video in _to_ids(labels[query].get(name, []))}
                for query in queries
            }
            for task, names in _FIVR_LABELS_BY_TASK.items()
        }
    else:
        relevance_by_task = {"map": {query: set(_to_ids(labels[query])) for query in queries}}
    rankings = {
        query: [
            video
            for video in _rank_videos(results[query])
            if video != query and (available_videos is None or video in available_videos)
        ]
        for query in queries
    }
    metrics: dict[str, Any] = {}
    for task, relevance in relevance_by_task.items():
        available_relevance = {
            query: videos if available_videos is None else videos & available_videos
            for query, videos in relevance.items()
        }
        precisions = [
            _compute_average_precision(rankings[query], videos)
            for query, videos in available_relevance.items()
            if videos
        ]
        if not precisions:
            raise InputError(f"The results contain none of the relevant videos of metric {task}.")
        metrics[task] = float(np.mean(precisions))
    # The last task's relevant videos include those of the other tasks.
    missing_videos = set().union(*relevance.values()) - set().union(*available_relevance.values())
    if missing_videos:
        log.warning(
            "Ignoring %d relevant videos that are not in the database.", len(missing_videos)
        )
    return metrics | {"queries": len(queries)}


def _to_ids(value: Any) -> list[str]:
    """Returns string ids. Some tools write a one-item list as its item, and ids as integers."""
    return [str(item) for item in ([value] if isinstance(value, str | int) else value[:])]


def _infer_available_videos(results: RetrievalResults) -> set[str] | None:
    """Returns the ranked videos if every query ranks the same ones, apart from itself."""
    all_videos = set().union(*results.values())
    if all(all_videos.difference(scores) <= {query} for query, scores in results.items()):
        return all_videos
    log.warning(
        "The queries rank different videos, so every labeled video is assumed to be in the "
        f"database. Add a list of the indexed videos to {format_parameter('labels')}."
    )
    return None


def _select_queries_with_results(results: RetrievalResults, queries: Collection[str]) -> list[str]:
    selected_queries = [query for query in queries if query in results]
    if not selected_queries:
        raise InputError(
            "No query has labels. The results have query ids such as "
            f"{format_truncated_list(list(results), 1) or 'none'}, and the labels have ids such as "
            f"{format_truncated_list(list(queries), 1)}. Assign ids with an id<TAB>path list."
        )
    if missing_count := len(queries) - len(selected_queries):
        log.warning("%d of the %d queries have no results.", missing_count, len(queries))
    return selected_queries


def _rank_videos(scores: Mapping[str, float]) -> list[str]:
    return sorted(scores, key=scores.__getitem__, reverse=True)


def _compute_average_precision(ranking: Sequence[str], relevant_ids: Collection[str]) -> float:
    hits = np.array([video in relevant_ids for video in ranking], bool)
    return average_precision(-np.arange(len(hits)), hits, len(relevant_ids))


def _score_cc_web(results: RetrievalResults, labels: Any) -> dict[str, Any]:
    queries = _select_queries_with_results(results, labels["queries"])
    label_ids = {video: str(label_id) for video, label_id in labels["index"].items()}
    precisions = defaultdict(list)
    for query in queries:
        query_index = labels["queries"].index(query)
        annotations = labels["ground_truth"][query_index]
        excluded_ids = set(map(str, labels["excluded"][query_index]))
        ranking = [label_ids[video] for video in _rank_videos(results[query]) if video in label_ids]
        positives = {
            video for video in annotations if annotations[video] in _CC_WEB_POSITIVE_LABELS
        }
        for name, ignored_ids in ("cc_web", set()), ("cc_web_clean", excluded_ids):
            relevant_ids = positives - ignored_ids
            full_ranking = [video for video in ranking if video not in ignored_ids]
            annotated_ranking = [video for video in full_ranking if video in annotations]
            precisions[name].append(_compute_average_precision(annotated_ranking, relevant_ids))
            precisions[f"{name}_star"].append(
                _compute_average_precision(full_ranking, relevant_ids)
            )
    metrics = {name: float(np.mean(values)) for name, values in precisions.items()}
    return metrics | {"queries": len(queries)}


def _score_evve(
    results: RetrievalResults, labels: Any, available_videos: set[str] | None
) -> dict[str, Any]:
    queries = set(_select_queries_with_results(results, _to_ids(labels["queries"])))
    database = set(_to_ids(labels["database"]))
    database = database.union(_to_ids(labels["queries"])).intersection(available_videos or database)
    precisions_by_event = {}
    for name, event in sorted(labels.get("events", labels.get("annotation")).items()):
        event_queries, positives = map(
            _to_ids,
            (event["queries"], event["positives"]) if isinstance(event, dict) else event[:2],
        )
        relevant_ids = database.intersection(positives)
        rankings = (
            [video for video in _rank_videos(results[query]) if video in database]
            for query in event_queries
            if query in queries
        )
        precisions_by_event[name] = [
            _compute_trapezoidal_average_precision(ranking, relevant_ids) for ranking in rankings
        ]
    event_metrics = [
        {"event": name, "queries": len(precisions), "map": float(np.mean(precisions))}
        for name, precisions in precisions_by_event.items()
        if precisions
    ]
    if not event_metrics:
        raise InputError("None of the queries belongs to an event in the labels.")
    all_precisions = [value for values in precisions_by_event.values() for value in values]
    overall_map = float(np.mean(all_precisions))
    return {"map": overall_map, "queries": len(queries), "per_event": event_metrics}


def _compute_trapezoidal_average_precision(
    ranking: Sequence[str], relevant_ids: Collection[str]
) -> float:
    ranks = np.flatnonzero([video in relevant_ids for video in ranking])
    earlier_hits = np.arange(len(ranks))
    precisions_before = np.divide(earlier_hits, ranks, out=np.ones(len(ranks)), where=ranks > 0)
    precisions_after = (earlier_hits + 1) / (ranks + 1)
    return float((precisions_before + precisions_after).sum() / max(2 * len(relevant_ids), 1))
