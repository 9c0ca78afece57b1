"""Implements `vidjax.index`, `vidjax.search`, `vidjax.write_results` and `vidjax.duplicates`."""

from typing import Any

from data_pipelines.common.types import PathLike
from data_pipelines.datasets.inference_inputs import Videos
from data_pipelines.storage import filesystem, outputs
from vidjax.reporting.html import check_report_path, write_page
from vidjax.visil.benchmark_annotations import is_replaceable_results_file, write_results_file
from vidjax.visil.index.index import Index
from vidjax.visil.index.visualization import VisualizingIndex
from vidjax.visil.model import SimilarityModel


def index(
    videos: Videos,
    index: PathLike,
    run: PathLike | SimilarityModel | None = None,
    fps: float | None = None,
    weights: PathLike | None = None,
    prune: bool = False,
) -> dict[str, int]:
    """Creates or updates a search index. Only new and changed videos are read.

    Args:
        videos: Video files, directories, tables, or uint8 arrays of shape [T, H, W, 3].
        index: The local index directory.
        run: The model that compares videos: a `SimilarityModel`, or the run directory of the
            `visil` recipe or of a video network. If None, an existing index uses its stored model,
            and a new one uses ImageNet ResNet-50 features.
        fps: The frame rate, in frames per second, of inputs without timestamps. Required for
            arrays. For frame directories, None means 25.
        weights: A local safetensors file with ResNet-50's weights. If None, downloads them.
        prune: Whether to also remove the indexed videos whose whole directory is missing or empty.

    Returns:
        The index's totals "videos" and "frames", and the counts of videos "added", "changed",
        "moved", "removed", "unchanged" and "skipped".

    Raises:
        InputError: If the index was created with a model other than `run`.
    """
    return Index(index, run, weights).add(videos, fps, prune)


def search(
    index: PathLike,
    queries: Videos,
    top: int = 10,
    exact: bool = False,
    run: PathLike | SimilarityModel | None = None,
    fps: float | None = None,
    weights: PathLike | None = None,
    report: PathLike | None = None,
) -> list[dict[str, Any]]:
    """Finds the indexed videos that contain each query. Unreadable queries are skipped.

    Args:
        index: The index directory.
        queries: Video files, directories, tables, or uint8 arrays of shape [T, H, W, 3].
        top: The number of matches per query.
        exact: Whether to score every indexed video instead of a shortlist of candidates.
        run: The model that created the index. If None, uses the copy that the index stores.
        fps: The frame rate, in frames per second, of inputs without timestamps. Required for
            arrays. For frame directories, None means 25.
        weights: A local safetensors file with ResNet-50's weights. If None, downloads them.
        report: An .html file to write, with the frames of the best matches side by side.

    Returns:
        One dict per query, with "query" (its id) and "matches" (the result of `Index.search`).
    """
    if report is None:
        return Index(index, run, weights).search_each(queries, top=top, exact=exact, fps=fps)
    report_path = check_report_path(report)
    search_index = VisualizingIndex(index, run, weights)
    results = search_index.search_each(queries, top=top, exact=exact, fps=fps)
    match_details = search_index.visualize_matches(results)
    write_page(
        report_path, "search", index=search_index, results=results, details_by_query=match_details
    )
    return results


def write_results(
    index: PathLike,
    queries: Videos,
    out: PathLike,
    top: int | None = None,
    exact: bool = False,
    run: PathLike | SimilarityModel | None = None,
    fps: float | None = None,
    weights: PathLike | None = None,
) -> dict[str, int]:
    """Writes search scores in the retrieval benchmarks' JSON format, `{query: {video: score}}`.

    Args:
        index: The index directory.
        queries: Video files, directories, tables, or uint8 arrays of shape [T, H, W, 3].
        out: The .json file to write.
        top: The number of matches per query. If None, writes the score of every indexed video.
        exact: With `top`, whether to score every indexed video instead of a shortlist.
        run: The model that created the index. If None, uses the copy that the index stores.
        fps: The frame rate, in frames per second, of inputs without timestamps. Required for
            arrays. For frame directories, None means 25.
        weights: A local safetensors file with ResNet-50's weights. If None, downloads them.

    Returns:
        The counts "queries" and "pairs".

    Raises:
        InputError: If `out` would overwrite another type of file.
    """
    search_index = Index(index, run, weights)
    output_path = outputs.check_output_file(
        out,
        description="a file of search results",
        suffixes=[".json"],
        is_replaceable=lambda path: is_replaceable_results_file(path, search_index.videos),
        parameter_name="out",
    )
    filesystem.make_directory(output_path.parent)
    if top is None:
        scores = search_index.compute_scores(queries, fps)
    else:
        scores = {
            result["query"]: {match["video"]: match["score"] for match in result["matches"]}
            for result in search_index.search_each(queries, top=top, exact=exact, fps=fps)
        }
    write_results_file(output_path, scores)
    return {"queries": len(scores), "pairs": sum(map(len, scores.values()))}


def duplicates(
    index: PathLike,
    run: PathLike | SimilarityModel | None = None,
    report: PathLike | None = None,
) -> list[dict[str, Any]]:
    """Groups the indexed videos that are full duplicates of each other.

    Args:
        index: The index directory.
        run: The model that created the index. If None, uses the copy that the index stores.
        report: An .html file to write, with the frames of each group side by side.

    Returns:
        One dict per group, as from `Index.duplicates`. The file to keep is listed first.
    """
    if report is None:
        return Index(index, run).duplicates()
    report_path = check_report_path(report)
    search_index = VisualizingIndex(index, run)
    groups = search_index.duplicates()
    match_details = search_index.visualize_duplicates(groups)
    write_page(
        report_path, "duplicates", index=search_index, groups=groups, details_by_group=match_details
    )
    return groups
