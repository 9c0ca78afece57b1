"""The training loop. Every process runs it, and the primary process writes the metrics."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from data_pipelines.common.logging import log, make_progress_bar
from vidjax import distributed
from vidjax.configuration import Config
from vidjax.evaluation.runner import EvaluationRunner
from vidjax.evaluation.summary import select_headline_metrics
from vidjax.numerics.types import ScalarMetrics
from vidjax.runtime import signals
from vidjax.training.distributed_checkpoints import JointSaveCoordinator
from vidjax.training.metrics import UTILIZATION_KEY, MetricAccumulator
from vidjax.training.profiling import StepProfiler
from vidjax.training.run_writer import RunWriter
from vidjax.training.train_step import TrainState

_EVALUATIONS_PER_RUN = 5
_MIN_EVALUATION_INTERVAL_STEPS = 100
_MAX_LOGGED_METRIC_COUNT = 4


def get_evaluation_interval(config: Config, step_count: int) -> int:
    """Returns the number of steps between evaluations during training.

    Args:
        config: Provides `eval.every`. None selects a default, and 0 disables these evaluations.
        step_count: The total number of training steps.
    """
    if config.eval.every is None:
        return max(math.ceil(step_count / _EVALUATIONS_PER_RUN), _MIN_EVALUATION_INTERVAL_STEPS)
    return config.eval.every or step_count


@dataclass
class TrainingLoop:
    """Runs training steps, with periodic logging, evaluation and checkpoints.

    Attributes:
        config: The run's config.
        evaluation: Evaluates the weights on held-out data.
        writer: Writes metrics and checkpoints. None on a process that writes neither.
        accumulator: Averages the steps' metrics and measures throughput.
        state: The current training state.
        current_step: The number of steps that `state` has completed.
        final_step: The step at which the loop ends.
        is_joint: Whether the state spans hosts, so that all must save it at the same step.
    """

    config: Config
    evaluation: EvaluationRunner
    writer: RunWriter | None
    accumulator: MetricAccumulator
    state: TrainState
    current_step: int
    final_step: int
    is_joint: bool = False
    _signal_handler: signals.DeferredSignalHandler = field(
        default_factory=signals.DeferredSignalHandler
    )

    def run(
        self,
        train_step: Callable[..., Any],
        batches: Iterator[Any],
        profiler: StepProfiler | None = None,
    ) -> TrainState:
        """Trains until `final_step`. A signal or a read error saves a checkpoint, then propagates.

        Args:
            train_step: Maps `(state, batch)` to the next state and scalar metrics.
            batches: One input of `train_step` per remaining step.
            profiler: Traces a range of steps, if given.

        Returns:
            The final training state.
        """
        writer = self.writer
        accumulator = self.accumulator
        log_interval = self.config.log_every
        evaluation_interval = get_evaluation_interval(self.config, self.final_step)
        coordinator = None
        if self.is_joint:
            coordinator = JointSaveCoordinator(batches, self.current_step, self._signal_handler)
        with (
            # The other processes keep forwarding their signals to the primary process.
            signals.handle_signals(self._signal_handler)
            if distributed.is_primary_process()
            else contextlib.nullcontext(),
            coordinator.agreement.listen() if coordinator else contextlib.nullcontext(),
            make_progress_bar(
                "Training", self.final_step, "step", initial=self.current_step, smoothing=0
            ) as progress_bar,
        ):
            accumulator.restart_timer()
            while True:
                step = self.current_step
                is_evaluation_step = step % evaluation_interval == 0
                is_log_step = (
                    step in (1, self.final_step) or step % log_interval == 0 or is_evaluation_step
                )
                # A run that was interrupted during an evaluation logs that step upon resuming.
                if is_log_step and accumulator.has_unlogged_steps:
                    mean_metrics = self._log_metrics(is_evaluation_step and step < self.final_step)
                    progress_bar.set_postfix_str(_format_progress(mean_metrics), refresh=False)
                if writer and writer.is_checkpoint_due(step):
                    writer.save_checkpoint(step, self.state, accumulator)
                if step == self.final_step:
                    break
                if profiler and profiler.is_due(step + 1):
                    with accumulator.pause():
                        profiler.toggle()
                if coordinator and writer:
                    batch = coordinator.get_batch(
                        step,
                        is_overdue=writer.is_checkpoint_overdue(),
                        fetch=accumulator.fetch_batch,
                        save=self._save_checkpoint,
                    )
                else:
                    batch = self._run_interruptibly(lambda: accumulator.fetch_batch(batches))
                self.state, metrics = train_step(self.state, batch)
                self.current_step += 1
                accumulator.add_step_metrics(metrics)
                progress_bar.update()
            if writer:
                writer.wait()
                self._signal_handler.raise_if_pending()
        return self.state

    def _run_interruptibly[Result](self, function: Callable[[], Result]) -> Result:
        """Calls `function`, and saves a checkpoint if it raises or a signal interrupts it.

        The state is consistent between steps, so no work is lost. This is not a context manager,
        which would miss a signal that arrives during its entry or exit.
        """
        if not self.writer:
            return function()
        try:
            with self._signal_handler.allow_interrupt():
                return function()
        except BaseException:
            self._save_checkpoint(is_stopping=True)
            raise

    def _save_checkpoint(self, is_stopping: bool) -> None:
        assert self.writer
        self.writer.save_checkpoint(self.current_step, self.state, self.accumulator)
        if is_stopping:
            self.writer.wait()
            log.info("Saved step %d.", self.current_step)

    def _log_metrics(self, should_evaluate: bool) -> ScalarMetrics:
        """Writes and returns the mean metrics since the last log step, with evaluation metrics."""
        should_evaluate = should_evaluate and not self.evaluation.is_empty
        if should_evaluate and self.is_joint:
            # If one host stops during the evaluation, the others are in a collective, and
            # cannot save.
            self._save_checkpoint(is_stopping=False)
        with self.accumulator.pause() as metrics:
            if self.writer:
                self.writer.check_finite(self.current_step, metrics)
            if should_evaluate:
                metrics |= self._run_interruptibly(self._evaluate_subset)
            if self.writer:
                self.writer.write_metrics(self.current_step, metrics)
            self.accumulator.reset_interval()
        return metrics

    def _evaluate_subset(self) -> ScalarMetrics:
        weights = self.state.params, self.state.model_state
        metrics = self.evaluation.evaluate_subset(*weights, self.config.eval.videos)
        if metrics:
            summary = ", ".join(
                f"{name} {metrics[name]:.3f}"
                for name in select_headline_metrics(metrics)[:_MAX_LOGGED_METRIC_COUNT]
            )
            log.info("Step %d, on a held-out sample: %s", self.current_step, summary)
        return {f"eval/{name}": value for name, value in metrics.items()}


def _format_progress(metrics: ScalarMetrics) -> str:
    utilization = f", MFU {metrics[UTILIZATION_KEY]:.0%}" if UTILIZATION_KEY in metrics else ""
    return (
        f"loss {metrics['loss']:.3f}, {metrics['videos_per_second']:.1f} videos/s, "
        f"input wait {metrics['input_wait']:.0%}{utilization}"
    )
