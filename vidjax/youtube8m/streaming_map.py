"""The exact mAP over all videos and classes, in bounded memory.

A class's average precision depends only on the ranks of its positives. The first pass stores the
positives' scores, and the second pass counts the scores at or above each of them.
"""

import numpy as np

from data_pipelines.youtube8m.ragged import PADDING_LABEL
from vidjax.evaluation.metrics import compute_precisions, count_at_or_above

_BUCKET_COUNT = 10_000
_MAX_BUFFERED_SCORE_COUNT = 2**26


class StreamingMeanAveragePrecision:
    """Accumulates the exact mAP and the paper's bucketed mAP, in up to two passes."""

    def __init__(self) -> None:
        self._positive_batches: list[tuple[np.ndarray, np.ndarray]] = []
        self._score_buffer: list[np.ndarray] = []
        self._has_buffered_all = True
        # After the first pass, for each class with P positives: their sorted scores, of shape [P],
        # and their exact and bucketed ranks, of shape [2, P].
        self._positive_scores: list[np.ndarray] = []
        self._ranks: list[np.ndarray] = []

    def add(self, scores: np.ndarray, labels: np.ndarray) -> None:
        """Accumulates a batch in the current pass.

        Args:
            scores: Probabilities of shape [B, C].
            labels: Class indices of shape [B, L], padded with `PADDING_LABEL`.
        """
        is_first_pass = not self._positive_scores
        if is_first_pass:
            rows, columns = np.nonzero(labels != PADDING_LABEL)
            classes = labels[rows, columns]
            self._positive_batches.append((classes, scores[rows, classes]))
        if not is_first_pass or self._has_buffered_all:
            self._score_buffer.append(scores)
            if len(self._score_buffer) * self._score_buffer[0].size > _MAX_BUFFERED_SCORE_COUNT:
                self._has_buffered_all = False
                self._flush_buffer()

    def finish_first_pass(self) -> bool:
        """Ends the first pass, and returns whether all batches must be added again.

        A second pass is unnecessary if all scores fit in the buffer.
        """
        classes, scores = map(np.concatenate, zip(*self._positive_batches, strict=True))
        order = np.lexsort((scores, classes))
        class_ends = np.bincount(classes).cumsum()
        self._positive_scores = np.split(scores[order], class_ends[:-1])
        self._ranks = [
            np.zeros((2, len(positives)), np.int64) for positives in self._positive_scores
        ]
        return not self._has_buffered_all

    def result(self) -> dict[str, float]:
        """Returns "map" and "map_bucketed", averaged over the classes that have a positive."""
        self._flush_buffer()
        exact_average_precisions = []
        bucketed_average_precisions = []
        for positives, ranks in zip(self._positive_scores, self._ranks, strict=True):
            if len(positives):
                exact_average_precisions.append(compute_precisions(positives, ranks[0]).mean())
                buckets = _to_buckets(positives)
                # The paper discards scores that round to zero.
                precisions = compute_precisions(buckets, ranks[1]) * (buckets > 0)
                bucketed_average_precisions.append(precisions.mean())
        return {
            "map": float(np.mean(exact_average_precisions)),
            "map_bucketed": float(np.mean(bucketed_average_precisions)),
        }

    def _flush_buffer(self) -> None:
        """Empties the buffer. After the first pass, its scores are first added to the ranks."""
        batches = self._score_buffer
        self._score_buffer = []
        if not batches or not self._positive_scores:
            return
        scores_by_class = np.concatenate([batch.T for batch in batches], axis=1)
        for positives, ranks, class_scores in zip(
            self._positive_scores, self._ranks, scores_by_class, strict=False
        ):
            if len(positives):
                sorted_scores = np.sort(class_scores)
                ranks[0] += count_at_or_above(sorted_scores, positives)
                ranks[1] += count_at_or_above(_to_buckets(sorted_scores), _to_buckets(positives))


def _to_buckets(scores: np.ndarray) -> np.ndarray:
    return np.rint(scores.astype(np.float64) * _BUCKET_COUNT)
