"""Describes the processes that open one dataset together and can shard the work."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from etils import epath


@dataclasses.dataclass(frozen=True)
class Cluster:
    """A group of cooperating processes. The default is a single process.

    Every process must make the same collective calls in the same order.

    Attributes:
        process_index: The index of this process.
        process_count: The number of processes.
        shared_cache: A directory visible to every process: the hosts' cache if they share it,
            otherwise `run_cache`.
        run_cache: A directory that outlives the hosts' local disks.
        gather: Returns a JSON value from every process. Blocks until every process has called.
        run_leader_first: Returns a context that one process runs before the others, among the
            processes that see the given directory.
    """

    process_index: int = 0
    process_count: int = 1
    shared_cache: epath.Path | None = None
    run_cache: epath.Path | None = None
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    run_leader_first: Callable[[epath.Path], contextlib.AbstractContextManager[object]] = (
        contextlib.nullcontext
    )

    @property
    def supports_work_sharding(self) -> bool:
        """Whether there are several processes and a cache in which they can exchange results."""
        return self.process_count > 1 and self.shared_cache is not None

    def select_local_items[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Returns this process's round-robin shard of `items`.

        Args:
            items: The work items, in the same order in every process.
        """
        return items[self.process_index :: self.process_count]

    def wait_for_all(self) -> None:
        """Blocks until every process has called this method."""
        self.gather(None)


_cluster = contextvars.ContextVar[Cluster]("cluster")


def get_cluster() -> Cluster:
    """Returns the cluster that `use_cluster` set, or a single-process cluster."""
    return _cluster.get(Cluster())


@contextlib.contextmanager
def use_cluster(cluster: Cluster) -> Iterator[None]:
    """Sets the result of `get_cluster` within the context.

    Args:
        cluster: The cooperating processes.
    """
    token = _cluster.set(cluster)
    try:
        yield
    finally:
        _cluster.reset(token)
