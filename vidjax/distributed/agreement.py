"""Agreement between processes from a background thread, through the JAX coordinator."""

import contextlib
import itertools
import json
import threading
from collections.abc import Iterator
from typing import Any

import jax

from vidjax.distributed import coordination

_GATHER_POLL_SECONDS = 0.02
_REQUEST_POLL_SECONDS = 0.2
_channel_ids = itertools.count()


class Channel:
    """Gathers JSON values in rounds, independently of the main thread's `gather_json_values`.

    Every process must create its channels in the same order. Each round overwrites the
    previous round's values, so the processes must pass a barrier between two rounds.

    Attributes:
        closed: Setting this event makes a blocked `gather` return.
    """

    def __init__(self) -> None:
        self._topic = f"channels/{next(_channel_ids)}"
        self._round_id = 0
        self.closed = threading.Event()

    def is_round_started(self) -> bool:
        """Returns whether any process has called `gather` for the next round."""
        return bool(self._read_values())

    def gather(self, value: Any) -> list[Any]:
        """Returns the values of all processes in any order, or fewer if the channel is closed.

        Args:
            value: This process's JSON-serializable value.
        """
        coordination.set_value(
            self._topic, coordination.get_process_index(), json.dumps([self._round_id, value])
        )
        while len(values := self._read_values()) < coordination.get_process_count():
            if self.closed.wait(_GATHER_POLL_SECONDS):
                break
        self._round_id += 1
        return values

    def _read_values(self) -> list[Any]:
        messages = map(json.loads, coordination.get_topic_entries(self._topic).values())
        return [value for round_id, value in messages if round_id == self._round_id]


class StepAgreement:
    """Chooses a step at which all processes pause. Without a request, a step costs only a lock.

    After a `request`, each process reports the highest step that it has committed to reach, and
    commits to no further step until it knows the maximum. A background thread sends the report,
    since the main thread may be blocked in a collective that the requester has not entered.
    """

    def __init__(self, step: int) -> None:
        """Creates the agreement.

        Args:
            step: The number of steps already completed.
        """
        self._channel = Channel()
        self._condition = threading.Condition()
        self._committed_step = step
        self._agreed_step: int | None = None
        self._has_reported = False
        self._is_requested = False

    @contextlib.contextmanager
    def listen(self) -> Iterator[None]:
        """Serves pause requests in a background thread while the context is active."""
        thread = threading.Thread(target=self._serve_requests, daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._condition:
                self._channel.closed.set()
                self._condition.notify_all()
            thread.join()

    def request(self) -> None:
        """Requests a pause, or joins one already agreed, and blocks until its step is known."""
        with self._condition:
            self._is_requested = True
            self._condition.notify_all()
            self._condition.wait_for(lambda: self._agreed_step is not None)

    def should_pause(self, step: int) -> bool:
        """Returns whether all processes pause at `step`. If not, commits to `step + 1`.

        Args:
            step: The number of steps that this process has dispatched.
        """
        with self._condition:
            self._condition.wait_for(
                lambda: not self._has_reported or self._agreed_step is not None
            )
            if step == self._agreed_step:
                return True
            self._committed_step = step + 1
            return False

    def end_pause(self) -> None:
        """Resets the agreement. Every process must call it after a barrier at the agreed step."""
        with self._condition:
            self._agreed_step = None
            self._has_reported = False
            self._is_requested = False
            self._condition.notify_all()

    def _serve_requests(self) -> None:
        is_closed = self._channel.closed.is_set
        # If the coordinator is lost, `monitor_failures` reports that and exits the process.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            while not is_closed():
                with self._condition:
                    is_requested = self._condition.wait_for(
                        lambda: self._is_requested or is_closed(), _REQUEST_POLL_SECONDS
                    )
                if is_closed() or not (is_requested or self._channel.is_round_started()):
                    continue
                with self._condition:
                    self._has_reported = True
                    committed_step = self._committed_step
                agreed_step = max(self._channel.gather(committed_step))
                with self._condition:
                    self._agreed_step = agreed_step
                    self._condition.notify_all()
                    self._condition.wait_for(lambda: self._agreed_step is None or is_closed())
