"""The evaluation protocols of YouTube-8M models, on videos and on rated segments."""

import functools
from collections.abc import Sequence

import numpy as np
from jax import Array

from data_pipelines.common.types import Arrays
from data_pipelines.loader import BatchSampler
from data_pipelines.youtube8m.ragged import PADDING_LABEL
from data_pipelines.youtube8m.source import FeatureSource
from data_pipelines.youtube8m.submission_format import TOP_CLASS_COUNT
from vidjax.evaluation.metrics import average_precision_per_class
from vidjax.inference.predictions import find_top_indices
from vidjax.interfaces.evaluator import Evaluator, Table
from vidjax.models import FeatureNetwork
from vidjax.models.youtube8m.network import get_feature_spec
from vidjax.numerics.types import Batch, ModelState, Params
from vidjax.youtube8m.batches import apply_network, get_examples_per_device, make_feature_sampler
from vidjax.youtube8m.streaming_map import StreamingMeanAveragePrecision
from vidjax.youtube8m.top_k_metrics import TopKMetrics


def make_feature_evaluator(networks: Sequence[FeatureNetwork], use_segments: bool) -> Evaluator:
    """Creates an evaluator that scores the mean probabilities of `networks`.

    Args:
        networks: The networks. With more than one, the evaluator's `params` and `state` are lists.
        use_segments: If True, scores rated segments instead of videos.
    """
    specs = [get_feature_spec(network.spec) for network in networks]

    def load_batches(source: FeatureSource, indices: np.ndarray, _: None) -> list[Arrays]:
        return [make_feature_sampler(spec).load(source, indices, None) for spec in specs]

    def predict_batch(
        params: Params, state: ModelState, batches: list[Batch]
    ) -> tuple[Array | float, Batch]:
        if len(networks) == 1:
            params, state = [params], [state]
        all_outputs = map(apply_network, networks, params, state, batches)
        targets = {name: batches[0][name] for name in ("labels", "rejected") if name in batches[0]}
        return sum(outputs["probabilities"] for outputs in all_outputs) / len(networks), targets

    make_video_reducer = functools.partial(VideoMetricsReducer, specs[0].categories)
    return Evaluator(
        sample=BatchSampler(load_batches),
        apply=predict_batch,
        reducer=SegmentMetricsReducer if use_segments else make_video_reducer,
        protocol={"eval_unit": "segment" if use_segments else "video"},
        examples_a_device=min(map(get_examples_per_device, specs)),
    )


class VideoMetricsReducer:
    """A `Reducer` for GAP, Hit@k, PERR and mAP. The exact mAP may need a second pass."""

    def __init__(self, categories: Sequence[str] = ()) -> None:
        """Initializes an empty reducer.

        Args:
            categories: Each class's top-level category, for the per-category table.
        """
        self._top_k_metrics = TopKMetrics(categories)
        self._streaming_map = StreamingMeanAveragePrecision()
        self._is_first_pass = True

    def add(self, split: str, outputs: tuple[np.ndarray, Arrays]) -> None:
        """Accumulates a batch.

        Args:
            split: Unused.
            outputs: Probabilities of shape [B, C], and targets with "labels" of shape [B, L].
        """
        scores, targets = outputs
        labels = targets["labels"]
        self._streaming_map.add(scores, labels)
        if self._is_first_pass:
            top_classes = find_top_indices(scores, max(TOP_CLASS_COUNT, labels.shape[1]))
            top_scores = np.take_along_axis(scores, top_classes, axis=1)
            self._top_k_metrics.add(top_classes, top_scores, labels)

    def wants_another_pass(self) -> bool:
        """Ends the current pass, and returns whether all batches must be added again."""
        was_first_pass = self._is_first_pass
        self._is_first_pass = False
        return was_first_pass and self._streaming_map.finish_first_pass()

    def result(self) -> dict[str, float | Table]:
        """Returns the metrics by name."""
        return {**self._top_k_metrics.result(), **self._streaming_map.result()}


class SegmentMetricsReducer:
    """A `Reducer` for the segment mAP. Each class ranks only the segments rated for it."""

    def __init__(self) -> None:
        self._rating_batches: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add(self, split: str, outputs: tuple[np.ndarray, Arrays]) -> None:
        """Accumulates a batch.

        Args:
            split: Unused.
            outputs: Probabilities of shape [B, C], and targets with "labels" and "rejected", each
                of shape [B, L].
        """
        scores, targets = outputs
        for name, padded_classes in targets.items():
            rows, columns = np.nonzero(padded_classes != PADDING_LABEL)
            classes = padded_classes[rows, columns]
            is_positive = np.full(len(rows), name == "labels")
            self._rating_batches.append((classes, scores[rows, classes], is_positive))

    def result(self) -> dict[str, float]:
        """Returns "segment_map" and "scored_classes", or no metrics if no rating is positive."""
        classes, scores, is_positive = map(np.concatenate, zip(*self._rating_batches, strict=True))
        if not is_positive.any():
            return {}
        positive_counts = np.bincount(classes[is_positive])
        class_average_precisions = average_precision_per_class(
            classes, scores, is_positive, positive_counts
        )
        return {
            "segment_map": float(np.nanmean(class_average_precisions)),
            "scored_classes": int(np.count_nonzero(positive_counts)),
        }
