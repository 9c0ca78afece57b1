"""Measures the rates of several implementations in interleaved rounds."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

# The target ratios on a GPU: for a training step, and for training from files against PyTorch
# with default and with tuned options.
STEP_GPU_TARGET = 1.3
USUAL_GPU_TARGET = 5
TUNED_GPU_TARGET = 2

MeasureFn = Callable[[], float]
"""Runs one round of a workload, and returns its rate."""


@dataclass(frozen=True)
class BenchmarkOptions:
    """The options of one group of benchmarks.

    Attributes:
        temporary_directory: An empty directory for this group only.
        round_count: The number of timed rounds per implementation.
        has_gpu: Whether a GPU is available. If so, vidjax and the peers all use it.
        is_smoke_test: If True, every row, including the GPU rows, runs once at a tiny size. That
            checks only that the implementations run and agree.
        data_path: The user's labeled videos, for the rows that accept them.
    """

    temporary_directory: Path
    round_count: int = 3
    has_gpu: bool = False
    is_smoke_test: bool = False
    data_path: str | None = None

    @property
    def has_gpu_rows(self) -> bool:
        """Whether to run the rows that are meant for a GPU."""
        return self.has_gpu or self.is_smoke_test

    def select_size(self, smoke_test: Any, cpu: Any, gpu: Any) -> Any:
        """Returns the workload size that applies to this run."""
        return smoke_test if self.is_smoke_test else gpu if self.has_gpu else cpu

    def select_target(self, cpu: float | None, gpu: float | None) -> float | None:
        """Returns the target ratio that applies to this device."""
        return gpu if self.has_gpu else cpu


@dataclass(frozen=True)
class ComparisonRow:
    """The rates of vidjax and of one peer on a workload, one rate per round."""

    workload: str
    unit: str
    vidjax_rates: list[float]
    peer_name: str
    peer_rates: list[float]
    target_ratio: float | None
    note: str = ""

    @property
    def ratio(self) -> float:
        """vidjax's median rate divided by the peer's. Higher is better."""
        return statistics.median(self.vidjax_rates) / statistics.median(self.peer_rates)

    def with_note(self, note: str) -> "ComparisonRow":
        """Returns a copy with `note` appended."""
        return replace(self, note="; ".join(filter(None, [self.note, note])))


@dataclass(frozen=True)
class TableRow:
    """A row of a table without a peer. All rows of one table have the same columns."""

    table_title: str
    cells: dict[str, str] = field(default_factory=dict)


def measure_interleaved(
    measures: Mapping[str, MeasureFn], options: BenchmarkOptions
) -> dict[str, list[float]]:
    """Returns the rates after a warm-up round. Interleaving spreads background load evenly."""
    rounds = [[measure() for measure in measures.values()] for _ in range(options.round_count + 1)]
    return dict(zip(measures, map(list, zip(*rounds[1:], strict=True)), strict=True))


def compare_with_fastest_peer(
    workload: str,
    unit: str,
    vidjax_measure: MeasureFn,
    peer_measures: Mapping[str, MeasureFn],
    target_ratio: float | None,
    options: BenchmarkOptions,
) -> ComparisonRow:
    """Returns a row for the fastest peer, whose note lists the rates of the slower peers."""
    rates = measure_interleaved({"": vidjax_measure, **peer_measures}, options)
    fastest, *slower = sorted(peer_measures, key=lambda name: -statistics.median(rates[name]))
    note = "; ".join(f"{name}: {format_number(statistics.median(rates[name]))}" for name in slower)
    return ComparisonRow(
        workload=workload,
        unit=unit,
        vidjax_rates=rates[""],
        peer_name=fastest,
        peer_rates=rates[fastest],
        target_ratio=target_ratio,
        note=note,
    )


def make_rate_measure(
    run: Callable[[], object],
    item_count: int,
    synchronize: Callable[[], object] = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
    round_seconds: float = 1.5,
) -> MeasureFn:
    """Returns a function that measures items per second, where `run` processes `item_count`.

    Each round calls `run` as often as fits in `round_seconds` at the previous round's rate.
    """
    call_count = 1

    def measure() -> float:
        nonlocal call_count
        start_time = clock()
        for _ in range(call_count):
            run()
        synchronize()
        seconds_per_call = (clock() - start_time) / call_count
        call_count = max(round(round_seconds / seconds_per_call), 1)
        return item_count / seconds_per_call

    return measure


def format_number(value: float) -> str:
    """Formats `value` with three significant digits and no exponent."""
    return f"{float(f'{value:.3g}'):,g}" if value < 1e5 else f"{round(value, -3):,.0f}"


def format_median_and_range(values: list[float]) -> str:
    """Formats the median, and half the range as a percentage of the median."""
    median = statistics.median(values)
    return f"{format_number(median)} ± {(max(values) - min(values)) / 2 / median:.0%}"
