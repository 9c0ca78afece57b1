"""Averages training metrics, and measures throughput and the time spent waiting for input."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import jax
import msgspec

from data_pipelines.storage.serialization import decode_record, encode_record

UTILIZATION_KEY = "model_flops_utilization"
_MIN_SECONDS = 1e-9


class Timing(msgspec.Struct):
    """Totals over training steps, excluding compilation, evaluation and checkpoints.

    Attributes:
        example_count: The number of examples processed.
        seconds: The wall-clock time.
        input_wait_seconds: The part of `seconds` in which the devices waited for a batch.
    """

    example_count: float = msgspec.field(name="examples", default=0.0)
    seconds: float = msgspec.field(name="seconds", default=0.0)
    input_wait_seconds: float = msgspec.field(name="waited", default=0.0)

    def compute_rates(self) -> dict[str, float]:
        """Returns the throughput, and the fraction of the time spent waiting for input."""
        seconds = max(self.seconds, _MIN_SECONDS)
        return {
            "videos_per_second": self.example_count / seconds,
            "input_wait": self.input_wait_seconds / seconds,
        }


class MetricAccumulator:
    """Collects each step's metrics on the device, so that the host can run one step ahead.

    Checkpoints store `get_state()`, so the logged means do not depend on where a run was stopped.

    Attributes:
        total_timing: The timing of the entire run.
        peak_step_seconds: The time of one step at the devices' peak FLOP/s, or None if unknown.
    """

    def __init__(self, batch_size: int, state: dict[str, Any] | None = None) -> None:
        """Creates an accumulator and starts its timer.

        Args:
            batch_size: The global batch size.
            state: The result of `get_state` to resume from, or None.
        """
        self.total_timing = decode_record(state["total"], Timing) if state else Timing()
        self._interval_timing = decode_record(state["line"], Timing) if state else Timing()
        self._metric_sums: dict[str, float] = state["sums"] if state else {}
        self._batch_size = batch_size
        self.peak_step_seconds: float | None = None
        self._pending_metrics: list[dict[str, Any]] = []
        self.restart_timer()

    def get_state(self) -> dict[str, Any]:
        """Returns the JSON-serializable state. Call it inside `pause` to include all steps."""
        return {
            "total": encode_record(self.total_timing),
            "line": encode_record(self._interval_timing),
            "sums": self._metric_sums,
        }

    @property
    def has_unlogged_steps(self) -> bool:
        """Whether any step has been added since `reset_interval`."""
        return bool(self._pending_metrics or self._metric_sums)

    def get_rates(self, timing: Timing) -> dict[str, float]:
        """Returns the throughput, the input wait fraction and, if known, the FLOPs utilization.

        Args:
            timing: The totals to compute the rates from.
        """
        rates = timing.compute_rates()
        if self.peak_step_seconds:
            steps_per_second = rates["videos_per_second"] / self._batch_size
            rates[UTILIZATION_KEY] = steps_per_second * self.peak_step_seconds
        return rates

    def restart_timer(self) -> None:
        """Starts timing from now, and discards the time not yet added to the totals."""
        self._start_time = time.perf_counter()
        self._input_wait_seconds = 0.0

    def fetch_batch(self, batches: Iterator[Any]) -> Any:
        """Returns the next batch. The full wait counts as input wait if the devices became idle.

        Args:
            batches: The training batches.
        """
        start_time = time.perf_counter()
        batch = next(batches)
        if not self._pending_metrics or self._pending_metrics[-1]["loss"].is_ready():
            self._input_wait_seconds += time.perf_counter() - start_time
        return batch

    def add_step_metrics(self, metrics: dict[str, jax.Array]) -> None:
        """Records a step's metrics, after waiting for the previous step to finish.

        Args:
            metrics: Scalar device arrays by name, including "loss".
        """
        if self._pending_metrics:
            self._pending_metrics[-1]["loss"].block_until_ready()
        self._pending_metrics.append(metrics)

    @contextlib.contextmanager
    def pause(self) -> Iterator[dict[str, float]]:
        """Waits for the devices, stops the timer, and yields the interval's means and rates."""
        if step_metrics := jax.device_get(self._pending_metrics):
            self._pending_metrics = []
            seconds = time.perf_counter() - self._start_time
            for timing in self.total_timing, self._interval_timing:
                timing.example_count += len(step_metrics) * self._batch_size
                timing.seconds += seconds
                timing.input_wait_seconds += self._input_wait_seconds
        for metrics in step_metrics:
            self._metric_sums = {
                name: self._metric_sums.get(name, 0.0) + float(value)
                for name, value in metrics.items()
            }
        step_count = self._interval_timing.example_count / self._batch_size
        means = {name: total / step_count for name, total in self._metric_sums.items()}
        yield means | self.get_rates(self._interval_timing)
        self.restart_timer()

    def reset_interval(self) -> None:
        """Starts a new logging interval."""
        self._interval_timing = Timing()
        self._metric_sums = {}
