"""Ranking metrics and confidence intervals in NumPy. Tied items all get their worst rank."""

import numpy as np

_Z_SCORE_95 = 1.959964


def count_at_or_above(sorted_scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Counts the scores that are greater than or equal to each threshold.

    Args:
        sorted_scores: Scores in ascending order, of shape [N].
        thresholds: Score thresholds of shape [K].

    Returns:
        Counts of shape [K].
    """
    return len(sorted_scores) - np.searchsorted(sorted_scores, thresholds)


def compute_precisions(positive_scores: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Computes the precision at the rank of each positive item.

    Args:
        positive_scores: The positives' scores in ascending order, of shape [P].
        ranks: The positives' 1-based ranks among all items, of shape [P].

    Returns:
        Precisions of shape [P].
    """
    true_positive_counts = count_at_or_above(positive_scores, positive_scores)
    return true_positive_counts / np.maximum(ranks, true_positive_counts)


def average_precision(
    scores: np.ndarray, is_relevant: np.ndarray, relevant_count: int | None = None
) -> float:
    """Computes the mean precision at the ranks of the relevant items.

    Args:
        scores: The retrieved items' scores, of shape [N].
        is_relevant: Whether each retrieved item is relevant, of shape [N].
        relevant_count: The number of relevant items, including those that were not retrieved,
            whose precision is zero. None counts only the retrieved ones.

    Returns:
        The average precision, or NaN if there is no relevant item.
    """
    positive_scores = np.sort(scores[is_relevant.astype(bool)])
    ranks = count_at_or_above(np.sort(scores), positive_scores)
    precision_sum = compute_precisions(positive_scores, ranks).sum()
    if relevant_count is None:
        relevant_count = len(positive_scores)
    return float(precision_sum / relevant_count) if relevant_count else float("nan")


def average_precision_per_class(
    class_indices: np.ndarray,
    scores: np.ndarray,
    is_relevant: np.ndarray,
    relevant_counts: np.ndarray,
) -> np.ndarray:
    """Computes each class's `average_precision` from a flat list of predictions.

    Args:
        class_indices: Each prediction's class, of shape [N].
        scores: Each prediction's score, of shape [N].
        is_relevant: Whether each prediction is correct, of shape [N].
        relevant_counts: The number of relevant items per class, of shape [C].

    Returns:
        An array of shape [C], with NaN for classes without relevant items.
    """
    class_count = len(relevant_counts)
    group_ends = np.bincount(class_indices, minlength=class_count).cumsum()
    groups = np.split(np.argsort(class_indices, kind="stable"), group_ends[:class_count])
    return np.array(
        [
            average_precision(scores[indices], is_relevant[indices], relevant_count)
            for indices, relevant_count in zip(groups, relevant_counts, strict=False)
        ]
    )


def wilson_interval(proportion: float, trial_count: int) -> tuple[float, float]:
    """Returns the lower and upper bound of the 95% Wilson score interval.

    Args:
        proportion: The observed fraction of successes.
        trial_count: The number of independent trials.
    """
    correction = _Z_SCORE_95**2 / trial_count
    half_width = np.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4)
    bounds = (proportion + correction / 2 + np.array([-half_width, half_width])) / (1 + correction)
    low, high = bounds.clip(0, 1).tolist()
    return low, high
