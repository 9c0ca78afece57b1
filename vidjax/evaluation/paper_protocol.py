"""Scores under a paper's center-crop protocol, reported next to those of the whole frame."""

import dataclasses
import re
from collections.abc import Callable

from data_pipelines.common.types import HostBatch
from vidjax.configuration import Config
from vidjax.inference.view_protocol import CENTER_CROP, ViewProtocol
from vidjax.interfaces.evaluator import Evaluator, Reducer, Table

CENTER_CROP_PREFIX = "center_crop_"
_PUBLISHED_METRIC_PATTERN = re.compile(r"top_[15]|recall_at_\d+")


def make_paper_evaluators(
    config: Config, make_evaluator: Callable[[ViewProtocol], Evaluator]
) -> list[Evaluator]:
    """Creates the evaluator of `eval.paper_crops` center crops, for the final evaluation.

    Args:
        config: The run's config.
        make_evaluator: Creates the evaluator for a protocol.

    Returns:
        One evaluator, whose metrics are prefixed with "center_crop_". The list is empty if the
        recipe follows no paper, or if the run's own scores use center crops.
    """
    crop_count = config.eval.get("paper_crops")
    if not crop_count or ViewProtocol.from_config(config.eval).name == CENTER_CROP:
        return []
    evaluator = make_evaluator(ViewProtocol(CENTER_CROP, config.eval.clips, crop_count))
    return [
        dataclasses.replace(
            evaluator,
            reducer=lambda: _PrefixReducer(evaluator.reducer()),
            protocol={},
            when="final",
        )
    ]


class _PrefixReducer:
    """Keeps the metrics that papers publish, and prefixes their names."""

    def __init__(self, reducer: Reducer) -> None:
        self._reducer = reducer

    def add(self, split: str, outputs: HostBatch) -> None:
        self._reducer.add(split, outputs)

    def result(self) -> dict[str, float | Table]:
        return {
            CENTER_CROP_PREFIX + name: value
            for name, value in self._reducer.result().items()
            if _PUBLISHED_METRIC_PATTERN.fullmatch(name)
        }
