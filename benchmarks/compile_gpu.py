"""Compiles full-size training steps for H100s with XLA's GPU compiler, on a machine with no GPU.

    python -m benchmarks.compile_gpu [RECIPES...] [--devices 8] [--sharding fsdp] [--json]

It needs the `cuda` extra. Nothing is run or autotuned, so it reports layouts, launches, bytes and
memory per device, but no speed. It fails if a 3D convolution is channels-first.
"""

import argparse
import collections
import dataclasses
import json
import math
import re
import tempfile
from pathlib import Path
from typing import Any

import humanize
from jax.sharding import Mesh

from benchmarks import hlo
from benchmarks.full_size import RECIPES, FullSizeStep, make_full_size_step, write_placeholder_data
from benchmarks.gpu_targets import H100, make_compile_only_mesh
from vidjax.distributed.sharding import ShardingMode
from vidjax.runtime import backend
from vidjax.runtime.flops import count_flops
from vidjax.training.memory import lower_step

_LISTED_KERNEL_COUNT = 8


def main() -> None:
    """Compiles and reports the recipes named on the command line."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.compile_gpu",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("recipes", nargs="*", default=RECIPES, help="default: all")
    parser.add_argument("--devices", type=int, choices=(1, 2, 4, 8), default=1)
    parser.add_argument("--sharding", choices=("replicated", "fsdp"), default="replicated")
    parser.add_argument("--precision", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument("--deterministic", action="store_true", help="set config.deterministic")
    parser.add_argument("--backbone", help="overrides the backbone of a video recipe")
    parser.add_argument("--hlo", type=Path, help="a directory for each optimized program's text")
    parser.add_argument("--json", action="store_true", help="print one JSON line per recipe")
    arguments = parser.parse_args()
    mesh = make_compile_only_mesh(H100, arguments.devices)
    overrides = {"model.backbone": arguments.backbone} if arguments.backbone else {}
    defaults = (
        backend.make_deterministic(H100.defaults) if arguments.deterministic else H100.defaults
    )
    failed_recipes = []
    with tempfile.TemporaryDirectory() as directory:
        write_placeholder_data(Path(directory))
        for recipe in arguments.recipes:
            step = make_full_size_step(recipe, Path(directory), arguments.precision, overrides)
            report, text = compile_step(step, mesh, arguments.sharding, defaults)
            if arguments.hlo:
                arguments.hlo.mkdir(parents=True, exist_ok=True)
                (arguments.hlo / f"{step.config.recipe}.txt").write_text(text)
            print(json.dumps(report) if arguments.json else _format_report(report), flush=True)
            if report["channels_first_convolution_count"]:
                failed_recipes.append(recipe)
    if failed_recipes:
        raise SystemExit(f"3D convolutions are channels-first in: {', '.join(failed_recipes)}.")


def compile_step(
    step: FullSizeStep, mesh: Mesh, mode: ShardingMode, defaults: backend.BackendDefaults
) -> tuple[dict[str, Any], str]:
    """Returns the report and the HLO text. The batch size is rounded up to divide over `mesh`."""
    batch_size = math.ceil(step.config.batch_size / mesh.size) * mesh.size
    with backend.use_backend(defaults), backend.use_precision(step.config.precision):
        state, batch = step.get_input_shapes(batch_size)
        compiled = lower_step(step.learner, batch, mesh, mode, state=state).compile()
    memory = compiled.memory_analysis()
    text = compiled.as_text()
    report = {
        "recipe": step.config.recipe,
        "device_count": mesh.size,
        "sharding": mode,
        "batch_size": batch_size,
        "model_flops": count_flops(step.learner.step, state, batch) / mesh.size,
        **dataclasses.asdict(summarize_kernels(text)),
        "argument_bytes": memory.argument_size_in_bytes,
        "temp_bytes": memory.temp_size_in_bytes,
    }
    return report, text


@dataclasses.dataclass
class KernelSummary:
    """Kernel counts and memory traffic for one call of a program."""

    launch_count: int = 0
    convolution_count: int = 0
    channels_first_convolution_count: int = 0
    """Counts only 3D convolutions."""
    convolution_bytes: int = 0
    non_convolution_bytes: int = 0
    collective_bytes: dict[str, int] = dataclasses.field(default_factory=dict)
    """The output bytes of each type of collective."""
    bytes_by_kernel: dict[str, int] = dataclasses.field(default_factory=dict)


def summarize_kernels(hlo_text: str) -> KernelSummary:
    """Returns the kernel counts and memory traffic of an optimized HLO module."""
    summary = KernelSummary()
    collective_bytes = collections.Counter()
    bytes_by_kernel = collections.Counter()
    for kernel in hlo.Module(hlo_text).iter_kernels():
        moved_bytes = kernel.launch_count * kernel.moved_bytes
        summary.launch_count += kernel.launch_count
        bytes_by_kernel[re.sub(r"[_.]\d+", "", kernel.instruction.name)] += moved_bytes
        if kernel.convolution:
            summary.convolution_count += 1
            summary.convolution_bytes += moved_bytes
            if is_channels_first(kernel.convolution):
                summary.channels_first_convolution_count += 1
        else:
            summary.non_convolution_bytes += moved_bytes
        if kernel.collective:
            collective_bytes[kernel.collective] += (
                kernel.launch_count * kernel.instruction.output_bytes
            )
    summary.collective_bytes = dict(collective_bytes)
    summary.bytes_by_kernel = dict(bytes_by_kernel.most_common(_LISTED_KERNEL_COUNT))
    return summary


def is_channels_first(convolution: hlo.Instruction) -> bool:
    """Returns whether the minor axis of a 3D convolution's output layout is spatial."""
    labels = re.search(r"dim_labels=\w+->(\w+)", convolution.attributes)
    if not labels or len(labels[1]) < 5:
        return False
    minor_axis = int(re.findall(r"\]\{(\d)", convolution.shape)[0])
    return labels[1][minor_axis].isdigit()


def _format_report(report: dict[str, Any]) -> str:
    def format_bytes(byte_count: int) -> str:
        return humanize.naturalsize(byte_count)

    def format_sizes(sizes: dict[str, int]) -> str:
        return ", ".join(f"{name} {format_bytes(size)}" for name, size in sizes.items()) or "none"

    return (
        f"{report['recipe']}, batches of {report['batch_size']} on {report['device_count']} x "
        f"H100, {report['sharding']}. On each device:\n"
        f"  work: {humanize.metric(report['model_flops'], 'FLOP')} in "
        f"{report['launch_count']:,} launches\n"
        f"  convolutions: {report['convolution_count']}, of which "
        f"{report['channels_first_convolution_count']} are 3D and channels-first\n"
        f"  moved: {format_bytes(report['convolution_bytes'])} by convolutions, "
        f"{format_bytes(report['non_convolution_bytes'])} by other kernels\n"
        f"  largest kernels: {format_sizes(report['bytes_by_kernel'])}\n"
        f"  collectives: {format_sizes(report['collective_bytes'])}\n"
        f"  memory: {format_bytes(report['argument_bytes'])} of arguments, "
        f"{format_bytes(report['temp_bytes'])} temporary"
    )


if __name__ == "__main__":
    main()
