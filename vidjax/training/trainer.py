"""Trains a run from its latest checkpoint to its final step, and writes its results."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.datasets.dataset import Dataset
from data_pipelines.loader import Workers
from data_pipelines.storage import filesystem, serialization
from data_pipelines.storage.locks import DirectoryLock
from vidjax import distributed
from vidjax.configuration import Config
from vidjax.distributed import devices
from vidjax.distributed.sharding import ShardingPlan
from vidjax.distributed.transfer import gather_to_process, put_tree, spans_processes
from vidjax.evaluation import Table
from vidjax.evaluation.runner import EvaluationRunner
from vidjax.input_pipeline.batch_source import BatchGetter, open_cached_batches
from vidjax.input_pipeline.planning import BatchStream
from vidjax.interfaces.method import Method
from vidjax.numerics.types import ModelState, Params, PyTree
from vidjax.runs.checkpoints import CheckpointItem
from vidjax.runs.run_directory import RunDirectory, RunRecord
from vidjax.runtime import backend, exit_status
from vidjax.runtime.heap_trimming import add_heap_trimming
from vidjax.training import run_writer
from vidjax.training.fine_tuning import freeze_early_blocks
from vidjax.training.loop import TrainingLoop, get_evaluation_interval
from vidjax.training.memory import (
    CompiledStep,
    compile_step,
    format_memory_advice,
    get_memory_budget,
    initialize_state,
)
from vidjax.training.metrics import UTILIZATION_KEY, MetricAccumulator
from vidjax.training.optimizer import make_optimizer, make_schedule
from vidjax.training.profiling import StepProfiler, parse_profile_steps
from vidjax.training.resume import ResumeState, prepare_run_directory, read_latest_checkpoint
from vidjax.training.sharding_mode import ShardingChoice, choose_sharding
from vidjax.training.time_estimate import log_time_estimate
from vidjax.training.train_step import Learner, TrainState
from vidjax.training.utilization import compute_peak_step_seconds
from vidjax.training.warm_start import WarmStartSource


def run_training(
    config: Config,
    method: Method,
    data: Dataset,
    record: RunRecord,
    run_directory: RunDirectory,
    warm_start: WarmStartSource | None,
    lock: DirectoryLock | None,
) -> dict[str, Any]:
    """Trains, resumes or extends a run. Every process must call it.

    Args:
        config: The run's final config.
        method: The training method.
        data: The training and evaluation data.
        record: The record that `config` and `data` define.
        run_directory: The run to write.
        warm_start: The source of the initial weights, or None for random initialization.
        lock: The lock on `run_directory`. None except on the primary process.

    Returns:
        The contents of results.json.
    """
    unlabeled_overlap_count = 0
    if warm_start:
        unlabeled_overlap_count = warm_start.record.training_digests.check_leakage(
            data, f"The {format_parameter('init')} run"
        )
    evaluation = EvaluationRunner(method.evaluators, data, config)
    choose_run_sharding = functools.partial(
        choose_sharding, config.sharding, devices.get_mesh(all_hosts=True), get_memory_budget()
    )
    checkpoint = read_latest_checkpoint(run_directory, choose_run_sharding)
    # With several processes, `run_on_primary` returns the tuple as a list.
    resume_state = ResumeState(
        *distributed.run_on_primary(
            lambda: prepare_run_directory(run_directory, record, method.model, checkpoint)
        )
    )
    if resume_state.results:
        return resume_state.results
    method = _attach_setup_arrays(method, data, run_directory, is_resumed=resume_state.step > 0)
    trainer = _Trainer(
        config=config,
        method=method,
        data=data,
        evaluation=evaluation,
        record=_copy_memory_options(resume_state, record),
        run_directory=run_directory,
        warm_start=warm_start,
        lock=lock,
        checkpoint_items=checkpoint.items,
        choose_sharding=choose_run_sharding,
    )
    state, accumulator = trainer.train(resume_state.step)
    weights = state.params, state.model_state
    del state  # Frees the optimizer's state.

    if method.finish:
        _run_finish_hook(
            method.finish, weights, data, run_directory=run_directory, step=record.step_count
        )
    metrics = {"eval_videos": 0}
    tables: dict[str, Table] = {}
    if config.eval.final:
        metrics, tables = evaluation.evaluate_all(*weights)

    def write_results() -> dict[str, Any]:
        results: dict[str, Any] = {
            **metrics,
            "steps": record.step_count,
            "train_videos": len(data.train),
            "eval_videos_seen_unlabelled": unlabeled_overlap_count,
            **accumulator.get_rates(accumulator.total_timing),
        }
        if UTILIZATION_KEY in results:
            log.info("Model FLOPs utilization: %.1f%%.", 100 * results[UTILIZATION_KEY])
        run_directory.delete_results()
        run_directory.write_record(_copy_memory_options(run_directory.read_record(), record))
        run_directory.write_results(results, tables)
        return results

    return distributed.run_on_primary(write_results)


def _run_finish_hook(
    finish: Callable[..., Any],
    weights: tuple[Params, ModelState],
    data: Dataset,
    run_directory: RunDirectory,
    step: int,
) -> None:
    """Stores the result of `Method.finish`. All processes call it to gather the weights."""
    params, state = gather_to_process(weights)

    def write_assets() -> None:
        run_directory.write_arrays(
            "finish", {**finish(params, state, data.train), "step": np.array(step)}
        )

    distributed.run_on_primary(write_assets)


def _run_on_gathered_batch(
    step: Callable[..., Any], state: TrainState, get_batch: BatchGetter
) -> Any:
    """Gathers the batch just before the step, so that all hosts launch collectives in one order."""
    return step(state, get_batch())


def _copy_memory_options(
    source: ResumeState | CompiledStep | RunRecord, record: RunRecord
) -> RunRecord:
    """Returns `record` with the `microbatch_count` and `use_remat` of `source`."""
    return dataclasses.replace(
        record, microbatch_count=source.microbatch_count, use_remat=source.use_remat
    )


def _attach_setup_arrays(
    method: Method, data: Dataset, run_directory: RunDirectory, is_resumed: bool
) -> Method:
    """Runs `Method.setup` once per run, and binds its stored arrays to the method."""
    if (setup := method.setup) is None:
        return method
    if not is_resumed:
        distributed.run_on_primary(lambda: run_directory.write_arrays("setup", setup(data.train)))
        filesystem.invalidate_listings(run_directory.path)
    return method.with_assets(serialization.read_arrays(run_directory.get_asset_path("setup")))


@dataclasses.dataclass(frozen=True)
class _Trainer:
    """Sets up the input pipeline, the state and the compiled step, and runs the training loop."""

    config: Config
    method: Method
    data: Dataset
    evaluation: EvaluationRunner
    record: RunRecord
    run_directory: RunDirectory
    warm_start: WarmStartSource | None
    lock: DirectoryLock | None
    checkpoint_items: dict[str, CheckpointItem]
    """The items to resume from. Empty for a new run."""
    choose_sharding: Callable[[PyTree, PyTree], ShardingChoice]

    def train(self, start_step: int) -> tuple[TrainState, MetricAccumulator]:
        """Trains from `start_step` to the final step, and returns the state and the timing."""
        config = self.config
        final_step = self.record.step_count
        schedule = make_schedule(config, final_step)
        learner = Learner(
            freeze_early_blocks(self.method, config.optimizer.frozen_blocks),
            make_optimizer(config, schedule, final_step),
            schedule,
            seed=config.seed,
        )
        stream = BatchStream(
            source=self.data.train,
            sample=self.method.sample,
            batch_size=config.batch_size,
            seed=config.seed,
            rows=devices.get_local_rows(config.batch_size),
            workers=Workers(config.loader.threads, config.loader.processes),
        )
        # Even a finished run needs one batch, for its shapes.
        host_batches = stream.load_batches(range(start_step, max(final_step, start_step + 1)))
        with contextlib.ExitStack() as stack:
            stack.enter_context(
                exit_status.translate_out_of_memory("starting", format_memory_advice(config))
            )
            batches = devices.prefetch_to_devices(host_batches, all_hosts=True)
            first_batch = next(stack.enter_context(contextlib.closing(batches)))
            # A collective would time out while another host is still filling its data cache.
            distributed.barrier()
            shapes = jax.eval_shape(learner.init, first_batch)
            learner = dataclasses.replace(learner, plan=self._choose_plan(shapes))
            state, accumulator = self._restore_or_initialize(learner, shapes, first_batch)
            accumulator.peak_step_seconds = compute_peak_step_seconds(learner, shapes, first_batch)
            if start_step == final_step:
                return state, accumulator

            compiled = self._compile_step(learner, state, first_batch, final_step - start_step)
            stack.enter_context(
                exit_status.translate_out_of_memory(
                    "training", format_memory_advice(config, compiled)
                )
            )
            train_step: Callable[..., Any] = compiled.run
            if backend.get_backend().is_cpu:
                train_step = add_heap_trimming(train_step, compiled.temp_bytes)
            inputs: Iterator[Any] = itertools.chain([first_batch], batches)
            remaining_steps = range(start_step, final_step)
            if batch_getters := open_cached_batches(
                stream, remaining_steps, config.loader.cache, first_batch, compiled.free_bytes
            ):
                batches.close()
                inputs = stack.enter_context(contextlib.closing(batch_getters))
                train_step = functools.partial(_run_on_gathered_batch, train_step)

            writer = None
            is_joint = any(map(spans_processes, jax.tree.leaves(state)))
            if distributed.is_primary_process() or is_joint:
                writer = stack.enter_context(
                    run_writer.open_run_writer(
                        self.run_directory,
                        _copy_memory_options(compiled, self.record),
                        lock=self.lock,
                        step=start_step,
                        accumulator=accumulator,
                        is_joint=is_joint,
                    )
                )
            jax.block_until_ready(state)  # Keeps initialization out of the first step's timing.
            distributed.barrier()
            loop = TrainingLoop(
                config=config,
                evaluation=self.evaluation,
                writer=writer,
                accumulator=accumulator,
                state=state,
                current_step=start_step,
                final_step=final_step,
                is_joint=is_joint,
            )
            profiled_steps = parse_profile_steps(
                config.profile_steps if distributed.is_primary_process() else None
            )
            profiler = StepProfiler(profiled_steps, self.run_directory.path)
            stack.callback(profiler.close)
            if profiled_steps:
                train_step = jax.profiler.annotate_function(train_step, "train_step")
            return loop.run(train_step, inputs, profiler), accumulator

    def _restore_or_initialize(
        self, learner: Learner, shapes: TrainState, batch: PyTree
    ) -> tuple[TrainState, MetricAccumulator]:
        assert learner.plan
        if self.checkpoint_items:
            state, accumulator_state = run_writer.restore_train_state(
                self.checkpoint_items, learner.plan.make_abstract_tree(shapes)
            )
            return state, MetricAccumulator(self.config.batch_size, accumulator_state)
        state = initialize_state(learner, batch)
        load_weights = self.method.start
        if self.warm_start:
            load_weights = functools.partial(self.warm_start.load_into, self.method.model)
        if load_weights:
            weights = load_weights(*gather_to_process((state.params, state.model_state)))
            params, model_state = put_tree(weights, learner.plan)
            state = state._replace(params=params, model_state=model_state)
        return state, MetricAccumulator(self.config.batch_size)

    def _choose_plan(self, shapes: TrainState) -> ShardingPlan:
        plan, reason = self.choose_sharding(
            shapes.params, (shapes.model_state, shapes.optimizer_state)
        )
        if plan.mesh.size > 1:
            log.info("%s", reason)
        return plan

    def _compile_step(
        self, learner: Learner, state: TrainState, batch: PyTree, step_count: int
    ) -> CompiledStep:
        """Compiles the step, and logs the size of the remaining work."""
        config = self.config
        parameter_count = sum(leaf.size for leaf in jax.tree.leaves(state.params))
        log.info(
            "Training %s parameters for %s steps of %d on %s, in %s",
            f"{parameter_count:,}",
            f"{step_count:,}",
            config.batch_size,
            devices.describe_devices(),
            self.run_directory.path,
        )
        compiled = compile_step(
            learner,
            state,
            batch,
            microbatch_count=self.record.microbatch_count,
            use_remat=self.record.use_remat,
        )
        if backend.get_backend().is_cpu and distributed.get_process_count() == 1:
            count_flops = functools.partial(
                self.evaluation.count_flops, state.params, state.model_state
            )
            evaluation_flops = count_flops() if config.eval.final else 0.0
            evaluation_interval = get_evaluation_interval(config, self.record.step_count)
            if evaluation_count := (step_count - 1) // evaluation_interval:
                evaluation_flops += evaluation_count * count_flops(config.eval.videos)
            log_time_estimate(
                config.recipe,
                step_count,
                step_flops=compiled.flops,
                evaluation_flops=evaluation_flops,
            )
        return compiled
