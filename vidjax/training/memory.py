"""Compiles the training step, choosing microbatches and rematerialization to fit device memory."""

import dataclasses
import functools
from typing import Any, NamedTuple

import humanize
import jax
from jax.sharding import Mesh

from data_pipelines.common import resources
from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_config_key
from vidjax import distributed
from vidjax.configuration import Config
from vidjax.distributed import devices
from vidjax.distributed.sharding import ShardingMode, ShardingPlan, make_abstract_array
from vidjax.numerics.types import PyTree
from vidjax.runtime import backend, exit_status
from vidjax.training.train_step import Learner, TrainState

_REMAT_MEMORY_REDUCTION = 2
"""The approximate factor by which rematerialization reduces a 3D ResNet's memory."""
_FAILED_COMPILE_MEMORY_RATIO = 2.0
"""The assumed ratio of required to available memory when compilation runs out of memory."""
_ACCELERATOR_MEMORY_FRACTION = 0.9
_CPU_MEMORY_FRACTION = 0.4


class CompiledStep(NamedTuple):
    """A compiled training step and its memory use.

    Attributes:
        run: Maps `(state, batch)` to the next state and metrics. It donates `state`.
        microbatch_count: The number of microbatches over which the gradient is accumulated.
        use_remat: Whether the backward pass recomputes each block's activations.
        flops: XLA's FLOP count for one step on a CPU. 0 on accelerators.
        temp_bytes: The step's temporary memory on each device.
        free_bytes: The memory on each device that remains for resident data.
    """

    run: jax.stages.Compiled
    microbatch_count: int
    use_remat: bool
    flops: float
    temp_bytes: int
    free_bytes: float


def initialize_state(learner: Learner, batch: PyTree) -> TrainState:
    """Returns the state at step 0, created directly in its planned shardings.

    Args:
        learner: The method, its optimizer and the sharding plan.
        batch: An example global batch, of shape [B, ...].
    """
    options = dict(backend.get_backend().init_compiler_options)
    shardings = _get_plan(learner).infer_shardings(jax.eval_shape(learner.init, batch))
    return jax.jit(learner.init, out_shardings=shardings, compiler_options=options)(batch)


def jit_step(
    learner: Learner,
    batch: PyTree,
    mesh: Mesh,
    mode: ShardingMode = "replicated",
    *,
    microbatch_count: int = 1,
    use_remat: bool = False,
    state: TrainState | None = None,
) -> tuple[Any, tuple[TrainState, PyTree]]:
    """Returns the trainer's jitted step, and the shapes and shardings of its two arguments.

    It allocates nothing, and uses no device other than those of `mesh`.

    Args:
        learner: The method and its optimizer.
        batch: Arrays or `jax.ShapeDtypeStruct`s of the global batch.
        mesh: From `make_mesh`. Its devices may be compile-only.
        mode: How the state is sharded.
        microbatch_count: The number of microbatches over which the gradient is accumulated.
        use_remat: If True, the backward pass recomputes each block's activations.
        state: Arrays or shapes of the state. Defaults to the shapes that `learner.init` returns.
    """
    plan = ShardingPlan(mesh, mode)
    learner = dataclasses.replace(learner, use_remat=use_remat, plan=plan)
    batch = jax.tree.map(lambda array: make_abstract_array(array, plan.batch_sharding), batch)
    state = jax.eval_shape(learner.init, batch) if state is None else state
    step = backend.jit(
        functools.partial(learner.step, microbatch_count=microbatch_count),
        out_shardings=(plan.infer_shardings(state), plan.replicated),
        donate_argnums=0,
    )
    return step, (plan.make_abstract_tree(state), batch)


def lower_step(
    learner: Learner, batch: PyTree, mesh: Mesh, mode: ShardingMode = "replicated", **options: Any
) -> jax.stages.Lowered:
    """Lowers the trainer's step from shapes alone.

    Args:
        learner: The method and its optimizer.
        batch: Arrays or `jax.ShapeDtypeStruct`s of the global batch, of shape [B, ...].
        mesh: From `make_mesh`. Its devices may be compile-only.
        mode: How the state is sharded.
        **options: The keyword arguments of `jit_step`.
    """
    step, arguments = jit_step(learner, batch, mesh, mode, **options)
    return step.lower(*arguments)


def compile_step(
    learner: Learner,
    state: TrainState,
    batch: PyTree,
    microbatch_count: int | None,
    use_remat: bool | None = None,
) -> CompiledStep:
    """Compiles the step for all devices, choosing the unset options so that it fits in memory.

    Rematerialization is preferred where it suffices, since it does not change the result.

    Args:
        learner: The method, its optimizer and the sharding plan.
        state: Arrays or shapes of the training state.
        batch: An example global batch, of shape [B, ...].
        microbatch_count: The number of microbatches, or None to choose it.
        use_remat: Whether to rematerialize activations, or None to choose.

    Raises:
        MemoryError: If compilation runs out of memory with every permitted choice.
    """
    batch_size = len(jax.tree.leaves(batch)[0])
    count, *larger_counts = list_microbatch_counts(batch_size, microbatch_count)
    budget_bytes = get_memory_budget()
    is_remat_enabled = bool(use_remat)
    while True:
        step, memory_ratio = _try_compile(
            learner,
            state,
            batch,
            microbatch_count=count,
            use_remat=is_remat_enabled,
            budget_bytes=budget_bytes,
        )
        memory_ratio = max(distributed.gather_json_values(memory_ratio))
        can_enable_remat = use_remat is None and not is_remat_enabled
        if step and (memory_ratio <= 1 or not (can_enable_remat or larger_counts)):
            return step
        if can_enable_remat and (memory_ratio <= _REMAT_MEMORY_REDUCTION or not larger_counts):
            is_remat_enabled = True
        elif larger_counts:
            min_count = count * memory_ratio
            sufficient_counts = [candidate for candidate in larger_counts if candidate >= min_count]
            count, *larger_counts = sufficient_counts or larger_counts[-1:]
        else:
            raise MemoryError
        log.info(
            "The step does not fit in %s of memory. Trying it with microbatches=%d and remat=%s.",
            humanize.naturalsize(budget_bytes),
            count,
            str(is_remat_enabled).lower(),
        )


def format_memory_advice(config: Config, step: CompiledStep | None = None) -> str:
    """Returns the config changes that reduce memory, starting with those that allow resuming.

    Args:
        config: The run's config.
        step: The compiled step, whose `microbatch_count` and `use_remat` override `config`.
    """
    current_count = step.microbatch_count if step else config.microbatches or 1
    valid_counts = list_microbatch_counts(config.batch_size, None)
    resumable_changes = []
    if larger_counts := [count for count in valid_counts if count > current_count]:
        resumable_changes.append(format_config_key("microbatches", larger_counts[0]))
    if not (step.use_remat if step else config.remat):
        resumable_changes.append(format_config_key("remat", True))
    if jax.device_count() > 1 and config.sharding != "fsdp":
        resumable_changes.append(format_config_key("sharding", "fsdp"))
    size_keys = [
        format_config_key(key)
        for key in ("batch_size", "input.frames", "input.size", "model.width")
        if key in config.to_flat_dict()
    ]
    advice = "Lower"
    if resumable_changes:
        advice = f"Set {' or '.join(resumable_changes)}. Otherwise lower"
    return f"{advice} one of {', '.join(size_keys)}, or stop other programs that use the memory."


def _try_compile(
    learner: Learner,
    state: TrainState,
    batch: PyTree,
    *,
    microbatch_count: int,
    use_remat: bool,
    budget_bytes: float,
) -> tuple[CompiledStep | None, float]:
    """Returns the step (None if out of memory) and the ratio of temporary to available memory."""
    plan = _get_plan(learner)
    lowered = lower_step(
        learner,
        batch,
        plan.mesh,
        plan.mode,
        microbatch_count=microbatch_count,
        use_remat=use_remat,
        state=state,
    )
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:  # Accelerator compilers check the memory limit.
        if not exit_status.is_out_of_memory(error):
            raise
        return None, _FAILED_COMPILE_MEMORY_RATIO
    usage = compiled.memory_analysis()
    available_bytes = max(budget_bytes - usage.argument_size_in_bytes, 1) if usage else 1
    temp_bytes = usage.temp_size_in_bytes if usage else 0
    is_cpu = backend.get_backend().is_cpu
    # On a CPU, `budget_bytes` is far below host memory. Only `loader.cache=device` uses the rest.
    free_bytes = (
        resources.get_available_memory() / jax.local_device_count() if is_cpu else available_bytes
    )
    cost = lowered.cost_analysis() if is_cpu else None
    flops = (cost or {}).get("flops", 0.0) * microbatch_count  # XLA counts a loop's body once.
    step = CompiledStep(
        run=compiled,
        microbatch_count=microbatch_count,
        use_remat=use_remat,
        flops=flops,
        temp_bytes=temp_bytes,
        free_bytes=free_bytes - temp_bytes,
    )
    return step, temp_bytes / available_bytes


def list_microbatch_counts(batch_size: int, requested: int | None) -> list[int]:
    """Returns the microbatch counts that divide each device's examples evenly, in ascending order.

    Args:
        batch_size: The global batch size.
        requested: If set, the result holds only this count.

    Raises:
        InputError: If `batch_size` is not divisible by the device count, or `requested` is invalid.
    """
    devices.check_batch_size_divisible("batch_size", batch_size)
    examples_per_device = batch_size // jax.device_count()
    valid_counts = [
        count for count in range(1, examples_per_device + 1) if examples_per_device % count == 0
    ]
    if requested and requested not in valid_counts:
        raise InputError(
            f"{examples_per_device} examples per device cannot be split into {requested} equal "
            f"microbatches. Set {format_config_key('microbatches')} to one of "
            f"{', '.join(map(str, valid_counts))}."
        )
    return [requested] if requested else valid_counts


def _get_plan(learner: Learner) -> ShardingPlan:
    return learner.plan or ShardingPlan(devices.get_mesh(all_hosts=True))


def get_memory_budget() -> float:
    """Returns the bytes that the step may use on each device, as the minimum over all hosts."""
    return min(distributed.gather_json_values(_get_local_memory_budget()))


def _get_local_memory_budget() -> float:
    """Returns the step's bytes per device. The rest is for prefetched batches and evaluation."""
    statistics = jax.local_devices()[0].memory_stats()
    if statistics and "bytes_limit" in statistics:
        return _ACCELERATOR_MEMORY_FRACTION * statistics["bytes_limit"]
    return _CPU_MEMORY_FRACTION * resources.get_memory_limit() / jax.local_device_count()
