"""Compares the throughput of exact ViSiL scoring with PyTorch's, for one query and many targets.

The peer stores 3,840 floats per region, like the official ViSiL. Here they are an orthonormal
embedding of the index's 512 int8 values, so both implementations must compute the same scores.
"""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch

from benchmarks.peers import visil as peer
from benchmarks.timing import (
    BenchmarkOptions,
    ComparisonRow,
    format_number,
    make_rate_measure,
    measure_interleaved,
)
from vidjax.models.visil import NORM_EPSILON, init_comparator
from vidjax.numerics.vectors import l2_normalize
from vidjax.pretrained.converters.torch import to_torch
from vidjax.visil.model import SimilarityModel, make_similarity_spec
from vidjax.visil.region_extractor import ExtractorSpec

_REGION_COUNT = 9
_INDEX_DIM = 512
_OFFICIAL_DIM = 3840


def measure_rows(options: BenchmarkOptions) -> Iterator[ComparisonRow]:
    """Yields the comparisons for ViSiL_f and ViSiL_v."""
    rng = np.random.default_rng(0)
    device = "cuda" if options.has_gpu else "cpu"
    seconds, video_count, peer_target_count = options.select_size(
        smoke_test=(12, 4, 2), cpu=(100, 128, 8), gpu=(100, 4096, 64)
    )
    video_codes = _make_video_codes(rng, video_count, seconds)
    embedding = np.linalg.qr(rng.standard_normal((_OFFICIAL_DIM, _INDEX_DIM), "f"))[0].T
    unit_vectors = l2_normalize(np.array(video_codes[: peer_target_count + 1], "f"), NORM_EPSILON)
    reduced_vectors = torch.tensor(unit_vectors, device=device)
    official_vectors = reduced_vectors @ torch.tensor(embedding, device=device)
    spec = make_similarity_spec(
        ExtractorSpec(), symmetric=False, is_trained=True, uses_library_whitening=False
    )

    for name in "ViSiL_f", "ViSiL_v":
        params = {"comparator": init_comparator(jax.random.key(0))} if name == "ViSiL_v" else {}
        model = SimilarityModel(spec, params, {})
        query = model.prepare_query(video_codes[0])
        targets = [model.prepare_target(codes) for codes in video_codes[1:]]
        compute_scores = functools.partial(model.compute_scores, query, targets)
        head = to_torch({"params": params.get("comparator", {})})
        peer_scorers = {
            "float32": _make_peer_scorer(official_vectors, head, batch_size=1),
            "float32 reduced": _make_peer_scorer(reduced_vectors, head, batch_size=1),
        }
        comparisons = [("a pair at a time", "float32", 10)]
        if options.has_gpu_rows:
            for key, vectors in ("float16", official_vectors), ("float16 reduced", reduced_vectors):
                peer_scorers[key] = _make_peer_scorer(vectors.half(), head, peer_target_count)
            comparisons.append(("batched, half precision", "float16", 2))

        for scorer in peer_scorers.values():
            np.testing.assert_allclose(compute_scores()[:peer_target_count], scorer(), atol=3e-3)
        measures = {"vidjax": make_rate_measure(compute_scores, len(targets))}
        for key, scorer in peer_scorers.items():
            measures[key] = make_rate_measure(scorer, peer_target_count, round_seconds=1)
        rates = measure_interleaved(measures, options)
        for title, key, target_ratio in comparisons:
            reduced_rate = format_number(float(np.median(rates[f"{key} reduced"])))
            yield ComparisonRow(
                workload=f"{name} exact scoring, {seconds} s videos",
                unit="pairs per second",
                vidjax_rates=rates["vidjax"],
                peer_name=f"PyTorch, {title}",
                peer_rates=rates[key],
                target_ratio=target_ratio,
                note=f"with {_INDEX_DIM} dimensions, the peer reaches {reduced_rate}",
            )


def _make_video_codes(rng: np.random.Generator, video_count: int, seconds: int) -> list[np.ndarray]:
    """Returns random codes that share content to varying degrees, so that their scores differ."""
    shared_content = rng.standard_normal((seconds, _REGION_COUNT, _INDEX_DIM), "f")
    video_codes = []
    for weight in rng.random(video_count) * 3:
        vectors = weight * shared_content + rng.standard_normal(shared_content.shape, "f")
        scaled_vectors = l2_normalize(vectors, NORM_EPSILON) * 500
        video_codes.append(scaled_vectors.round().clip(-127, 127).astype("i1"))
    return video_codes


def _make_peer_scorer(
    videos: torch.Tensor, head: dict[str, np.ndarray], batch_size: int
) -> Callable[[], np.ndarray]:
    """Scores `videos[0]` against the rest. Unlike vidjax's, the inputs are on the device."""
    weights = {name: torch.tensor(array).to(videos) for name, array in head.items()}
    batches = videos[1:].split(batch_size)

    def compute_scores() -> np.ndarray:
        scores = [peer.compute_scores(videos[0], batch, weights) for batch in batches]
        return torch.cat(scores).cpu().numpy()

    return compute_scores
