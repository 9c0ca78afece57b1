"""Coordinates checkpoints after a signal, a read error or a timer, when the state spans hosts.

All hosts must then save the same step, although they run up to two steps apart.
"""

import collections
from collections.abc import Callable, Iterator
from typing import Any

from vidjax import distributed
from vidjax.distributed.agreement import StepAgreement
from vidjax.runtime.signals import DeferredSignalHandler

_MAX_STEP_LEAD = 2
"""The maximum number of steps that one host can dispatch ahead of another.

The lead is bounded because each host waits for its previous step to finish.
"""


class LookaheadIterator(Iterator[Any]):
    """Reads ahead, so that a host whose read fails can still run the steps in progress elsewhere.

    Attributes:
        error: The read error, if any. It is raised once the buffered batches are consumed.
    """

    def __init__(self, batches: Iterator[Any]) -> None:
        """Wraps an iterator.

        Args:
            batches: The training batches.
        """
        self._batches = batches
        self._buffer: collections.deque[Any] = collections.deque()
        self.error: Exception | None = None

    def __next__(self) -> Any:
        while len(self._buffer) <= _MAX_STEP_LEAD and self.error is None:
            try:
                self._buffer.append(next(self._batches))
            except StopIteration:
                break
            except Exception as error:
                self.error = error
        if not self._buffer:
            raise self.error or StopIteration
        return self._buffer.popleft()


class JointSaveCoordinator:
    """Makes all hosts save at the same step.

    Every host must call `get_batch` before every step, inside `agreement.listen()`.

    Attributes:
        agreement: Chooses the step at which the hosts pause.
    """

    def __init__(
        self, batches: Iterator[Any], step: int, signal_handler: DeferredSignalHandler
    ) -> None:
        """Creates the coordinator.

        Args:
            batches: This host's training batches.
            step: The number of steps already completed.
            signal_handler: Holds a signal that this host has received.
        """
        self.agreement = StepAgreement(step)
        self._batches = LookaheadIterator(batches)
        self._signal_handler = signal_handler

    def get_batch(
        self,
        step: int,
        *,
        is_overdue: bool,
        fetch: Callable[[Iterator[Any]], Any],
        save: Callable[[bool], None],
    ) -> Any:
        """Returns the next batch. If the hosts have agreed on `step`, it first saves or stops.

        Args:
            step: The number of steps that this host has dispatched.
            is_overdue: If True, requests a checkpoint.
            fetch: Returns the next batch from an iterator.
            save: Saves the state at `step`. Its argument is True if the run is stopping.
        """
        if is_overdue or self._get_stop_reason():
            self.agreement.request()
        while self.agreement.should_pause(step):
            stop_reason = self._get_stop_reason()
            is_stopping = any(distributed.gather_json_values(stop_reason is not None))
            save(is_stopping)
            if stop_reason:
                raise stop_reason
            if is_stopping:
                # `monitor_failures` exits this process with the stopping host's message.
                distributed.barrier()
            self.agreement.end_pause()
        batch = fetch(self._batches)
        if self._batches.error:
            # Requested before this step is dispatched, so that no other host runs past it.
            self.agreement.request()
        return batch

    def _get_stop_reason(self) -> BaseException | None:
        try:
            self._signal_handler.raise_if_pending()
        except KeyboardInterrupt as interrupt:
            return interrupt
        return self._batches.error
