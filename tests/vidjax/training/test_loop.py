"""Signal handling in the training loop."""

import itertools
import signal
import sys
from unittest import mock

import jax.numpy as jnp
import pytest

import vidjax
from vidjax.training.loop import TrainingLoop
from vidjax.training.metrics import MetricAccumulator


def make_interrupting_tracer(event_count):
    """Returns a trace function that raises SIGINT after `event_count` trace events."""
    counter = itertools.count()

    def trace(*_):
        if next(counter) == event_count:
            signal.raise_signal(signal.SIGINT)
        return trace

    return trace


def test_loop_saves_completed_steps_when_interrupted_at_any_line():
    config = vidjax.load_config("finetune")
    metrics = {"loss": jnp.zeros(())}
    for event_count in range(250):

        def train_step(state, _, event_count=event_count):
            if state == 2:
                sys.settrace(make_interrupting_tracer(event_count))
            return state + 1, metrics

        writer = mock.Mock(is_checkpoint_due=lambda _: False)
        loop = TrainingLoop(
            config,
            mock.Mock(),
            writer,
            accumulator=MetricAccumulator(1),
            state=0,
            current_step=0,
            final_step=40,
        )
        try:
            loop.run(train_step, itertools.repeat(None))
        except KeyboardInterrupt:  # Checked here, since a save by a finalizer would be too late.
            writer.save_checkpoint.assert_called_once_with(
                loop.current_step, loop.current_step, loop.accumulator
            )
        else:
            pytest.fail("The loop did not raise KeyboardInterrupt.")
        finally:
            sys.settrace(None)


def test_joint_loop_defers_a_signal_when_evaluation_is_empty():
    """Saving immediately would start a gather that the other hosts do not join."""
    writer = mock.Mock()
    evaluation = mock.Mock(is_empty=True)
    config = vidjax.load_config("finetune")
    loop = TrainingLoop(
        config,
        evaluation,
        writer,
        accumulator=MetricAccumulator(1),
        state=0,
        current_step=10,
        final_step=40,
        is_joint=True,
    )
    loop._signal_handler(signal.SIGTERM)
    loop._log_metrics(should_evaluate=True)
    writer.save_checkpoint.assert_not_called()
    writer.write_metrics.assert_called_once()
