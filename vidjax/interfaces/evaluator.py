"""The types that define an evaluation protocol."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from data_pipelines.common.types import HostBatch
from data_pipelines.loader import BatchSampler, Sampler
from vidjax.numerics.types import ModelState, Params, PyTree


class Table(NamedTuple):
    """A tabular result, such as a confusion matrix. It is stored apart from the scalar metrics.

    Attributes:
        header: The column names.
        rows: The rows, each with one value per column.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Reducer(Protocol):
    """Accumulates per-example outputs into metrics, on the host.

    A reducer may also define `wants_another_pass()`. The data is then read again for as long as
    that method returns True.
    """

    def add(self, split: str, outputs: HostBatch) -> None:
        """Accumulates the outputs of one batch.

        Args:
            split: The split that the batch is from: "train" or "eval".
            outputs: The result of `Evaluator.apply`, as NumPy arrays of shape [B, ...], without
                padding.
        """

    def result(self) -> Mapping[str, float | Table]:
        """Returns the metrics by name."""


class MeanReducer:
    """A `Reducer` that averages each named output over the examples, and ignores NaN values."""

    def __init__(self) -> None:
        self._sums_and_counts: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))

    def add(self, split: str, outputs: Mapping[str, np.ndarray]) -> None:
        """Accumulates the outputs of one batch.

        Args:
            split: The split that the batch is from. It is ignored.
            outputs: Per-example values by name, each of shape [B]. NaN excludes an example.
        """
        for name, values in outputs.items():
            self._sums_and_counts[name] += np.nansum(values, dtype=float), np.sum(~np.isnan(values))

    def result(self) -> dict[str, float]:
        """Returns the mean of each output that had at least one value other than NaN."""
        return {
            name: float(total / count)
            for name, (total, count) in self._sums_and_counts.items()
            if count
        }


@dataclass(frozen=True)
class Evaluator:
    """An evaluation protocol that consists of a sampler, a device function and a reducer.

    Attributes:
        sample: Loads an example on the host, as `Method.sample` does.
        apply: Maps `(params, state, batch)` to a pytree of arrays of shape [B, ...]. It is jitted.
        reducer: Creates the `Reducer` that accumulates the outputs of `apply` into metrics.
        splits: The splits to read, in order: "train", "eval", or both.
        protocol: The protocol's parameters, which are recorded with its metrics.
        when: "always" for periodic and final evaluation, "final" for only after training, or
            "thorough" for only in `vidjax.evaluate` and with `eval.thorough`.
        most_train: The maximum number of training examples to read. If None, there is no limit.
        examples_a_device: The batch size per device. If None, uses the batch size for video clips.
        count_crops: Maps `(source, index)` to an example's crops per clip, if that varies.
            The examples of a batch then have equal counts, and are not in the source's order.
    """

    sample: Sampler | BatchSampler
    apply: Callable[[Params, ModelState, PyTree], PyTree]
    reducer: Callable[[], Reducer] = MeanReducer
    splits: tuple[str, ...] = ("eval",)
    protocol: Mapping[str, Any] = field(default_factory=dict)
    when: Literal["always", "final", "thorough"] = "always"
    most_train: int | None = None
    examples_a_device: int | None = None
    count_crops: Callable[[Any, int], int] | None = None


@dataclass(frozen=True)
class HostEvaluator:
    """An evaluation protocol that receives the whole held-out source, and does its own batching.

    Attributes:
        score: Maps `(params, state, source)` to metrics by name. It runs on the host.
        protocol: The protocol's parameters, which are recorded with its metrics.
        most: The maximum number of videos in `source`. If None, there is no limit.
    """

    score: Callable[[Params, ModelState, Any], Mapping[str, Any]]
    protocol: Mapping[str, Any] = field(default_factory=dict)
    most: int | None = None
