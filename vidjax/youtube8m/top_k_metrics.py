"""The YouTube-8M metrics that need only each video's top classes: GAP, Hit@k, PERR and mAP@20."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from data_pipelines.youtube8m.ragged import PADDING_LABEL
from data_pipelines.youtube8m.submission_format import TOP_CLASS_COUNT
from vidjax.evaluation.metrics import average_precision, average_precision_per_class
from vidjax.interfaces.evaluator import Table


class TopKMetrics:
    """Accumulates the top-k metrics, using about 220 bytes per video."""

    def __init__(self, categories: Sequence[str] = ()) -> None:
        """Initializes an empty accumulator.

        Args:
            categories: Each class's top-level category, for the per-category table.
        """
        self._categories = categories
        self._batches: list[tuple[np.ndarray, ...]] = []

    def add(self, classes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> None:
        """Accumulates a batch of videos, each of which must have at least one label.

        Args:
            classes: Predicted class indices of shape [B, K], by descending score, padded with
                `PADDING_LABEL`.
            scores: The scores of `classes`, of shape [B, K].
            labels: True class indices of shape [B, L], padded with `PADDING_LABEL`.
        """
        padding = ((0, 0), (0, max(TOP_CLASS_COUNT - classes.shape[1], 0)))
        classes = np.pad(classes, padding, constant_values=PADDING_LABEL)
        scores = np.pad(scores, padding)
        hits = (classes[..., None] == labels[:, None]).any(2) & (classes != PADDING_LABEL)
        label_counts = (labels != PADDING_LABEL).sum(1, dtype=np.int32)
        # Precision at equal recall rate: the precision of as many predictions as there are labels.
        perr = (hits & (np.arange(hits.shape[1]) < label_counts[:, None])).sum(1) / label_counts
        top_columns = (
            array[:, :TOP_CLASS_COUNT].copy() for array in (classes.astype(np.int32), scores, hits)
        )
        self._batches.append((*top_columns, perr, label_counts, labels[labels != PADDING_LABEL]))

    def result(self) -> dict[str, Any]:
        """Returns the metrics by name, with a "per_category" table if categories are known."""
        self._batches = [tuple(map(np.concatenate, zip(*self._batches, strict=True)))]
        classes, scores, hits, perr, label_counts, labels = self._batches[0]
        is_predicted = classes != PADDING_LABEL
        positive_counts = np.bincount(labels, minlength=len(self._categories))
        class_average_precisions = average_precision_per_class(
            classes[is_predicted], scores[is_predicted], hits[is_predicted], positive_counts
        )

        def compute_metrics(
            video_indices: np.ndarray | slice,
            prediction_mask: np.ndarray,
            class_indices: np.ndarray | slice,
        ) -> dict[str, float]:
            positive_count = int(positive_counts[class_indices].sum())
            return {
                "gap": average_precision(
                    scores[prediction_mask], hits[prediction_mask], positive_count
                ),
                "hit_at_1": float(hits[video_indices, 0].mean()),
                "hit_at_5": float(hits[video_indices, :5].any(1).mean()),
                "perr": float(perr[video_indices].mean()),
                "map_at_20": float(np.nanmean(class_average_precisions[class_indices])),
            }

        metrics: dict[str, Any] = compute_metrics(slice(None), is_predicted, slice(None))
        video_by_label = np.repeat(np.arange(len(label_counts)), label_counts)
        rows = []
        for category in sorted(set(self._categories) - {""}):
            class_indices = np.flatnonzero(np.equal(self._categories, category))
            video_indices = np.unique(video_by_label[np.isin(labels, class_indices, kind="table")])
            if len(video_indices):
                prediction_mask = np.isin(classes, class_indices, kind="table")
                values = compute_metrics(video_indices, prediction_mask, class_indices).values()
                rows.append((category, len(video_indices), *(round(value, 6) for value in values)))
        if rows:
            metrics["per_category"] = Table(("category", "videos", *metrics), rows)
        return metrics | {"scored_classes": int(np.count_nonzero(positive_counts))}
