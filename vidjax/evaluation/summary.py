"""Selects the metrics that logs, reports and comparisons show first."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from vidjax.evaluation.paper_protocol import CENTER_CROP_PREFIX
from vidjax.inference.registry import iter_families
from vidjax.inference.view_protocol import CENTER_CROP, WHOLE_FRAME

_TRAINING_METRIC_PATTERNS = (
    "train_.*",
    ".*_fold_std",
    "majority_baseline_fold_mean",
    "videos_per_second",
    "input_wait",
    "model_flops_utilization",
)
_VIEW_DEPENDENT_PATTERN = re.compile(
    r"(top_.*|recall_at_\d+|map|balanced_accuracy|generalisation_gap)(_fold_mean)?"
)


def select_headline_metrics(results: Mapping[str, object]) -> list[str]:
    """Returns the names of the float metrics that no model family marks as secondary.

    Args:
        results: A run's results by name.
    """
    # A comparison can mix runs of several families.
    patterns = [pattern for family in iter_families() for pattern in family.secondary_metrics]
    secondary_pattern = re.compile("|".join([*_TRAINING_METRIC_PATTERNS, *patterns]))
    return [
        name
        for name, value in results.items()
        if isinstance(value, float) and not secondary_pattern.fullmatch(name)
    ]


def select_comparable_metrics(all_results: Sequence[Mapping[str, Any]]) -> list[dict[str, float]]:
    """Returns each run's headline metrics, under names that are equal only for equal protocols.

    Next to whole-frame scores, a center-crop score is named as a paper's score is.

    Args:
        all_results: Each run's results by name.
    """
    protocol_names = [get_protocol_name(results) for results in all_results]
    all_metrics = []
    for results, protocol_name in zip(all_results, protocol_names, strict=True):
        metrics = {}
        is_renamed = protocol_name == CENTER_CROP and WHOLE_FRAME in protocol_names
        for name in select_headline_metrics(results):
            has_prefix = is_renamed and _VIEW_DEPENDENT_PATTERN.fullmatch(name)
            metrics[CENTER_CROP_PREFIX + name if has_prefix else name] = results[name]
        all_metrics.append(metrics)
    return all_metrics


def get_protocol_name(results: Mapping[str, Any]) -> str | None:
    """Returns the view protocol of a run's scores, or None if they have no views.

    Args:
        results: A run's results by name. In format version 1, they have no "test_views".
    """
    if WHOLE_FRAME in (results.get("test_views"), results.get("retrieval_crop")):
        return WHOLE_FRAME
    return CENTER_CROP if results.keys() & {"test_crops", "retrieval_crop"} else None
