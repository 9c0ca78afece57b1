"""Formats benchmark results as Markdown tables, with a description of the hardware."""

import importlib.metadata
import platform
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.timing import (
    BenchmarkOptions,
    ComparisonRow,
    TableRow,
    format_median_and_range,
    format_number,
)
from data_pipelines.common.resources import get_core_count

_PACKAGES = "jax flax torch tensorflow-cpu av decord torchcodec opencv-python-headless".split()
_COMPARISON_TITLE = "Comparison with the fastest peer"


def format_page(
    rows: Sequence[ComparisonRow | TableRow], device_kind: str, options: BenchmarkOptions
) -> str:
    """Returns the hardware description, followed by one table per distinct title."""
    tables: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        title = row.table_title if isinstance(row, TableRow) else _COMPARISON_TITLE
        tables.setdefault(title, []).append(format_cells(row))
    paragraphs = [describe_hardware(device_kind)]
    if options.is_smoke_test:
        paragraphs.append("This was a smoke test, so its measurements are not meaningful.")
    else:
        paragraphs.append(
            f"A rate is the median of {options.round_count} rounds ± half their range."
        )
    if not options.has_gpu_rows:
        paragraphs.append("There is no GPU, so the GPU rows and targets were not measured.")
    paragraphs += [f"## {title}\n\n{_format_table(table)}" for title, table in tables.items()]
    return "\n\n".join(paragraphs)


def format_cells(row: ComparisonRow | TableRow) -> dict[str, str]:
    """Returns the text of a row's cells, by column name."""
    if isinstance(row, TableRow):
        return row.cells
    target = row.target_ratio
    return {
        "Workload": row.workload,
        "Unit": row.unit,
        "vidjax": format_median_and_range(row.vidjax_rates),
        "Peer": row.peer_name,
        "Peer rate": format_median_and_range(row.peer_rates),
        "Ratio": f"{format_number(row.ratio)}x",
        "Target": f"{target:g}x, {'met' if row.ratio >= target else 'missed'}" if target else "",
        "Notes": row.note,
    }


def describe_hardware(device_kind: str) -> str:
    """Returns one sentence with the processor, the accelerator and the library versions."""
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    versions = ", ".join(f"{name} {installed[name]}" for name in _PACKAGES if name in installed)
    accelerator = "" if device_kind == "cpu" else f", and {device_kind}"
    return f"{get_core_count()} cores of {_get_processor_name()}{accelerator}; {versions}."


def _get_processor_name() -> str:
    cpu_info_path = Path("/proc/cpuinfo")
    match = cpu_info_path.exists() and re.search(r"model name\s*: (.*)", cpu_info_path.read_text())
    return match[1] if match else platform.processor() or platform.machine()


def _format_table(rows: list[dict[str, str]]) -> str:
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
