"""Summarizes the results of the folds of a cross-validation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vidjax.evaluation.summary import select_headline_metrics

_BASELINE_NAME = "majority_baseline"
_COUNT_NAMES = ("eval_videos", "eval_videos_sharing_scene")


def summarize_folds(fold_results: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Returns the keys that cross-validation adds to results.json.

    Args:
        fold_results: The results of each of at least two folds.

    Returns:
        "fold_count"; "NAME_fold_mean" and "NAME_fold_std", the sample standard deviation, of each
        headline metric; and "folds", a record of each fold's values.
    """
    metric_names = [
        name
        for name in (*select_headline_metrics(fold_results[0]), _BASELINE_NAME)
        if all(isinstance(results.get(name), float) for results in fold_results)
    ]
    count_names = [name for name in _COUNT_NAMES if any(name in item for item in fold_results)]
    summary: dict[str, Any] = {"fold_count": len(fold_results)}
    for name in metric_names:
        values = [results[name] for results in fold_results]
        summary[f"{name}_fold_mean"] = float(np.mean(values))
        summary[f"{name}_fold_std"] = float(np.std(values, ddof=1))
    summary["folds"] = [
        {"fold": number} | {name: results.get(name, 0) for name in (*count_names, *metric_names)}
        for number, results in enumerate(fold_results, start=1)
    ]
    return summary
