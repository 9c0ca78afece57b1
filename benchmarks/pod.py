"""Lowers each recipe's full-size step for TPU, and partitions it over 64 devices.

    python -m benchmarks.pod [RECIPES...] [--sharding fsdp] [--json]

Nothing is run, and no batch or weight is allocated. The program exported for TPU is compiled on
virtual CPU devices. It fails if a device would hold the full batch. The gather from a training set
that is sharded over the devices is lowered for TPU too.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import humanize
import jax
from jax import export
from jax.sharding import AbstractMesh, Mesh

from benchmarks import hlo
from benchmarks.full_size import RECIPES, FullSizeStep, make_full_size_step, write_placeholder_data
from data_pipelines.loader import Workers
from vidjax.distributed import devices
from vidjax.distributed.sharding import ShardingMode, ShardingPlan
from vidjax.input_pipeline.device_cache import DeviceCache
from vidjax.input_pipeline.planning import BatchStream, make_planner
from vidjax.numerics.types import Batch, PyTree
from vidjax.runtime import backend
from vidjax.training.memory import jit_step

DEVICE_COUNT = 64
MAX_UNSHARDED_FRACTION = 0.01
"""Relative to the input batch's bytes. Embeddings gathered as negatives stay well below it."""


def main() -> None:
    """Partitions and reports the recipes named on the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=RECIPES)
    parser.add_argument("--sharding", choices=("replicated", "fsdp"), default="replicated")
    parser.add_argument("--json", action="store_true", help="print one JSON line per recipe")
    arguments = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", DEVICE_COUNT)
    jax.config.update("jax_enable_compilation_cache", False)  # A cached program is not dumped.
    failed_recipes = []
    with tempfile.TemporaryDirectory() as directory:
        write_placeholder_data(Path(directory))
        for recipe in arguments.recipes:
            report = measure_device_bytes(
                make_full_size_step(recipe, Path(directory)), arguments.sharding
            )
            print(json.dumps(report) if arguments.json else _format_report(report), flush=True)
            if report["whole"] > MAX_UNSHARDED_FRACTION * report["input"]:
                failed_recipes.append(recipe)
    if failed_recipes:
        raise SystemExit(f"A device holds a full-batch array in: {', '.join(failed_recipes)}.")


def export_step(
    step: FullSizeStep, batch_size: int, mesh: Mesh | AbstractMesh, mode: ShardingMode
) -> tuple[export.Exported, tuple[PyTree, Batch]]:
    """Returns the training step exported for TPU, and its arguments."""
    with backend.use_backend(backend.TPU):
        state, batch = step.get_input_shapes(batch_size)
        function, arguments = jit_step(step.learner, batch, mesh, mode, state=state)
        any_platform = [export.DisabledSafetyCheck.platform()]
        exporter = export.export(function, platforms=["tpu"], disabled_checks=any_platform)
        return exporter(*arguments), arguments


def export_resident_batch_gather(
    step: FullSizeStep, batch_size: int, mesh: Mesh
) -> export.Exported:
    """Returns the gather of a batch from tables that are striped over all of `mesh`."""
    assert step.data
    sample = step.learner.method.sample
    stream = BatchStream(step.data.train, sample, batch_size, 0, slice(None), Workers(1))
    planner = make_planner(stream, batch_bytes_per_device=2**24)
    cache = DeviceCache(mesh, stripe_count=mesh.size)
    arrays = {name: cache.make_abstract_table(table) for name, table in planner.tables.items()}
    exporter = export.export(cache.gather, platforms=["tpu"])
    return exporter(arrays, planner.example_references, planner.steps_per_gather)


def measure_device_bytes(step: FullSizeStep, mode: ShardingMode) -> dict[str, Any]:
    """Returns byte counts per device. The batch size is rounded up to divide over the devices."""
    examples_per_device = math.ceil(step.config.batch_size / DEVICE_COUNT)
    batch_size = examples_per_device * DEVICE_COUNT
    plan = ShardingPlan(devices.get_mesh(), mode)
    exported, (state, batch) = export_step(step, batch_size, plan.mesh, mode)
    if step.data:
        export_resident_batch_gather(step, batch_size, plan.mesh)
    shardings = plan.infer_shardings(state), plan.replicated
    lowered = jax.jit(exported.call, out_shardings=shardings, donate_argnums=0).lower(state, batch)
    partitioned_hlo, memory_bytes = _compile_partitioned(lowered)
    with backend.use_backend(backend.TPU):
        single_device_step = jax.jit(step.learner.step).lower(
            *step.get_input_shapes(examples_per_device)
        )
    # An array that the single-device step lacks spans the full batch.
    local_arrays = _find_arrays(single_device_step.as_text("hlo"))
    unsharded_arrays = (_find_arrays(lowered.as_text("hlo")) - local_arrays) & _find_arrays(
        partitioned_hlo
    )
    collective_bytes = dict.fromkeys(("reduced", "moved"), 0)
    for kernel in hlo.Module(partitioned_hlo).iter_kernels():
        if kernel.collective:
            report_key = "reduced" if "reduce" in kernel.collective else "moved"
            collective_bytes[report_key] += kernel.launch_count * kernel.instruction.output_bytes
        if kernel.collective == "all-gather":  # FSDP gathers weights, which are not batch arrays.
            unsharded_arrays |= _find_arrays(kernel.instruction.shape) - (
                local_arrays if mode == "fsdp" else set()
            )
    return {
        "recipe": step.config.recipe,
        "batch_size": batch_size,
        "input": sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(batch)),
        "whole": max(map(hlo.count_bytes, unsharded_arrays), default=0),
        **collective_bytes,
        "state": plan.count_bytes_per_device(state),
        "memory": memory_bytes,
    }


def _compile_partitioned(lowered: jax.stages.Lowered) -> tuple[str, int]:
    """Returns one device's HLO, before CPU passes widen its dtypes, and its memory in bytes."""
    with tempfile.TemporaryDirectory() as directory:
        options = {"xla_dump_to": directory, "xla_dump_hlo_pass_re": "spmd-partitioning"}
        usage = lowered.compile(options | {"xla_backend_optimization_level": 0}).memory_analysis()
        (dump,) = Path(directory).glob("*after_spmd-partitioning*")
        return dump.read_text(), usage.argument_size_in_bytes + usage.temp_size_in_bytes


def _find_arrays(program: str) -> set[hlo.ArrayType]:
    return set(hlo.find_arrays(program))


def _format_report(report: dict[str, Any]) -> str:
    sizes = (f"{name} {humanize.naturalsize(size)}" for name, size in [*report.items()][2:])
    return f"{report['recipe']}, batch size {report['batch_size']}: {', '.join(sizes)}"


if __name__ == "__main__":
    main()
