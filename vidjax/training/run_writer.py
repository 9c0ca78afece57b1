"""Writes a run's metrics and checkpoints, and restores the training state from a checkpoint.

The primary process has a writer. If the state spans hosts, every process has one for its shards.
"""

import contextlib
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from data_pipelines.common.errors import InputError
from data_pipelines.common.parameter_names import format_config_key, format_parameter
from data_pipelines.storage.locks import DirectoryLock
from vidjax import distributed
from vidjax.numerics.types import PyTree
from vidjax.runs import checkpoints
from vidjax.runs.run_directory import RunDirectory, RunRecord
from vidjax.training.metric_writers import MetricWriter, open_metric_writer
from vidjax.training.metrics import MetricAccumulator
from vidjax.training.sharding_mode import ShardingChoice
from vidjax.training.train_step import TrainState

_ACCUMULATOR_KEY = "meter"
_SECONDS_PER_MINUTE = 60


class RunWriter:
    """Writes metrics and checkpoints, and decides when a checkpoint is due."""

    def __init__(
        self,
        run_directory: RunDirectory,
        record: RunRecord,
        *,
        lock: DirectoryLock | None,
        metric_writer: MetricWriter | None,
        saver: checkpoints.CheckpointSaver,
        step: int,
        is_joint: bool,
    ) -> None:
        """Creates a writer.

        Args:
            run_directory: The run to write.
            record: The run's record, which is stored with the first new checkpoint.
            lock: The lock on `run_directory`. None except on the primary process.
            metric_writer: Writes the metric files. None except on the primary process.
            saver: Writes the checkpoints.
            step: The step that training resumes from.
            is_joint: Whether the state spans hosts, so that all must save it at the same step.
        """
        self._run_directory = run_directory
        self._record = record
        self._lock = lock
        self._metric_writer = metric_writer
        self._saver = saver
        self._is_joint = is_joint
        self._first_step = step
        self._saved_step = step
        self._last_save_time = time.monotonic()

    def is_checkpoint_due(self, step: int) -> bool:
        """Returns whether to save now. Also raises the error of a failed background write.

        Args:
            step: The number of completed steps.
        """
        self._saver.raise_if_failed()
        if step % self._record.config["checkpoint_every"] == 0 or step == self._record.step_count:
            return True
        # The hosts' timers would disagree, so `JointSaveCoordinator` handles timed joint saves.
        return not self._is_joint and self.is_checkpoint_overdue()

    def is_checkpoint_overdue(self) -> bool:
        """Returns whether `config.checkpoint_minutes` have passed since the last checkpoint."""
        return (
            time.monotonic() - self._last_save_time
            >= _SECONDS_PER_MINUTE * self._record.config["checkpoint_minutes"]
        )

    def write_metrics(self, step: int, metrics: Mapping[str, float]) -> None:
        """Appends one record of metrics, on the primary process only.

        Args:
            step: The number of completed steps.
            metrics: The values by metric name.
        """
        if self._metric_writer:
            self._check_lock()
            self._metric_writer.write(step, metrics)

    def check_finite(self, step: int, mean_metrics: Mapping[str, float]) -> None:
        """Raises InputError if the loss or the gradient norm is NaN or infinite.

        Args:
            step: The number of completed steps.
            mean_metrics: The means over the current logging interval.
        """
        if not math.isfinite(
            mean_metrics.get("loss", 0.0) + mean_metrics.get("gradient_norm", 0.0)
        ):
            raise self._make_divergence_error("loss or gradient", step)

    def save_checkpoint(self, step: int, state: TrainState, accumulator: MetricAccumulator) -> None:
        """Starts writing a checkpoint in the background, unless `step` is already saved.

        Args:
            step: The number of completed steps.
            state: The training state, which is copied to host memory.
            accumulator: The metric accumulator, whose state is stored with the checkpoint.

        Raises:
            InputError: If the metrics or weights are not finite, or the lock has been lost.
        """
        if step == self._saved_step:
            return
        with accumulator.pause() as mean_metrics:
            self.check_finite(step, mean_metrics)
            self.wait()  # Limits host memory to one copy of the state at a time.
            items = {
                name: checkpoints.flatten_to_item(tree)
                for name, tree in _split_state(state).items()
            }
            host_status = _are_weights_finite(items["model"]), json.dumps(accumulator.get_state())
            host_statuses = (
                distributed.gather_json_values(host_status) if self._is_joint else [host_status]
            )
            if not all(is_finite for is_finite, _ in host_statuses):
                raise self._make_divergence_error("weights", step)
            items["training"][_ACCUMULATOR_KEY] = np.frombuffer(
                host_statuses[0][1].encode(), np.uint8
            )
            if self._metric_writer:
                self._check_lock()
                if self._saved_step == self._first_step:
                    # Deferred, so that an extension that fails early leaves the run unchanged.
                    self._run_directory.write_record(self._record)
                self._metric_writer.flush()
            self._saver.save(step, items)
        self._saved_step = step
        self._last_save_time = time.monotonic()

    def wait(self) -> None:
        """Blocks until the pending checkpoint is written, and raises its error if it failed."""
        self._saver.wait()

    def _check_lock(self) -> None:
        assert self._lock is not None
        if not self._lock.is_locked:
            raise InputError(
                f"Another process has taken over the lock on {self._run_directory.path} while the "
                "directory was unreachable. This process has stopped writing to it."
            )

    def _make_divergence_error(self, quantity: str, step: int) -> InputError:
        self.wait()
        checkpoint_status = "No checkpoint was saved"
        workdir_advice = ""
        if self._saved_step:
            checkpoint_status = f"The checkpoint at step {self._saved_step} is kept"
            workdir_advice = f", with a new {format_parameter('workdir')}"
        return InputError(
            f"Non-finite {quantity} detected at step {step}. {checkpoint_status}. Try a lower "
            f"{format_config_key('optimizer.learning_rate')}, or set "
            f"{format_config_key('optimizer.clip_norm')}{workdir_advice}."
        )


@contextlib.contextmanager
def open_run_writer(
    run_directory: RunDirectory,
    record: RunRecord,
    *,
    lock: DirectoryLock | None,
    step: int,
    accumulator: MetricAccumulator,
    is_joint: bool,
) -> Iterator[RunWriter]:
    """Yields a `RunWriter`, and waits for its pending checkpoint on exit.

    Args:
        run_directory: The run to write.
        record: The run's record.
        lock: The lock on `run_directory`. None except on the primary process.
        step: The step that training resumes from.
        accumulator: The restored accumulator. If it has unlogged steps, a stored record for `step`
            is dropped, since the training loop writes it again.
        is_joint: Whether the state spans hosts, so that all must save it at the same step.
    """
    with contextlib.ExitStack() as stack:
        metric_writer = None
        if distributed.is_primary_process():
            last_logged_step = step - 1 if accumulator.has_unlogged_steps else step
            metric_writer = stack.enter_context(
                open_metric_writer(run_directory.path, last_logged_step)
            )
        saver = stack.enter_context(checkpoints.open_saver(run_directory, is_joint))
        yield RunWriter(
            run_directory,
            record,
            lock=lock,
            metric_writer=metric_writer,
            saver=saver,
            step=step,
            is_joint=is_joint,
        )


def add_shardings(
    choose_sharding: Callable[[PyTree, PyTree], ShardingChoice],
    shapes: dict[str, checkpoints.ItemShapes],
) -> dict[str, checkpoints.ItemShapes]:
    """Returns a checkpoint's shapes with the shardings that training will use.

    Args:
        choose_sharding: Maps the shapes of the parameters and of the other state to a plan.
        shapes: The stored shapes, by item name and dotted path.
    """
    model, training = shapes["model"], shapes["training"]
    params = [shape for path, shape in model.items() if path.startswith("params")]
    model_state = [shape for path, shape in model.items() if path.startswith("state")]
    optimizer_state = {
        path: shape for path, shape in training.items() if path.startswith("optimizer")
    }
    plan = choose_sharding(params, (model_state, optimizer_state)).plan
    return {
        "model": plan.make_abstract_tree(model),
        "training": training | plan.make_abstract_tree(optimizer_state),
    }


def restore_train_state(
    items: dict[str, checkpoints.CheckpointItem], target: TrainState
) -> tuple[TrainState, dict[str, Any]]:
    """Returns the training state on the devices, and the stored `MetricAccumulator` state.

    Args:
        items: The checkpoint's items. The dict is emptied, to free their host memory.
        target: `jax.ShapeDtypeStruct`s with the expected shapes and shardings.
    """
    accumulator_state = json.loads(items["training"][_ACCUMULATOR_KEY].tobytes())
    model, training = (
        checkpoints.unflatten_item(items.pop(name), tree)
        for name, tree in _split_state(target).items()
    )
    state = TrainState(
        step=training["step"],
        params=model["params"],
        model_state=model["state"],
        optimizer_state=training["optimizer"],
    )
    return state, accumulator_state


def _split_state(state: TrainState) -> dict[str, PyTree]:
    return {
        "model": {"params": state.params, "state": state.model_state},
        "training": {"step": state.step, "optimizer": state.optimizer_state},
    }


def _are_weights_finite(model: checkpoints.CheckpointItem) -> bool:
    """Checks the parameters and batch statistics. Other state may hold intentional infinities."""
    weights = (
        array for path, array in model.items() if path.startswith(("params", "state.batch_stats"))
    )
    return all(np.isfinite(shard).all() for array in weights for shard in _list_local_shards(array))


def _list_local_shards(array: np.ndarray | jax.Array) -> list[np.ndarray]:
    if isinstance(array, np.ndarray):
        return [array]
    return [np.asarray(shard.data) for shard in array.addressable_shards]
