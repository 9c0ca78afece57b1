"""Writes a JAX profiler trace of the steps in `config.profile_steps`."""

import contextlib
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.logging import log
from data_pipelines.storage import atomic


def parse_profile_steps(value: Sequence[object] | None) -> range:
    """Returns the steps to trace, counting from 1. Raises InputError if `value` is invalid.

    Args:
        value: The first and the last step, both inclusive. None or empty traces no step.
    """
    if not value:
        return range(0)
    bounds = [int(str(step)) for step in value if str(step).isdecimal()]
    if not (len(value) == len(bounds) == 2 and 1 <= bounds[0] <= bounds[1]):
        raise InputError(
            "profile_steps must be the first and the last step to trace, such as 10,20. "
            f"Got {','.join(map(str, value))}."
        )
    return range(bounds[0], bounds[1] + 1)


class StepProfiler:
    """Traces a range of steps into the run's plugins/profile directory, which TensorBoard reads."""

    def __init__(self, steps: range, run_directory: epath.Path) -> None:
        """Creates a profiler that is not yet tracing.

        Args:
            steps: The steps to trace, counting from 1.
            run_directory: The run directory, which may be in a bucket.
        """
        self._steps = steps
        self._run_directory = run_directory
        self._trace: contextlib.ExitStack | None = None

    def is_due(self, next_step: int) -> bool:
        """Returns whether `toggle` must be called before the next step.

        Args:
            next_step: The step that is about to run, counting from 1.
        """
        return (next_step in self._steps) != (self._trace is not None)

    def toggle(self) -> None:
        """Starts or stops the trace. The devices must be idle."""
        if self._trace:
            self.close()
            return
        with contextlib.ExitStack() as stack:
            # The profiler writes only to a local disk.
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vidjax-")))
            stack.callback(self._copy_trace, directory)
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # Python tracing would slow down the measured steps.
            stack.enter_context(jax.profiler.trace(directory, profiler_options=options))
            self._trace = stack.pop_all()

    def close(self) -> None:
        """Stops and writes the trace, if one is active."""
        trace, self._trace = self._trace, None
        if trace:
            trace.close()
            log.info("Wrote a profile to %s.", self._run_directory / "plugins" / "profile")

    def _copy_trace(self, directory: Path) -> None:
        for path in filter(Path.is_file, directory.rglob("*")):
            target = self._run_directory / str(path.relative_to(directory))
            target.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_bytes(target, path.read_bytes())
