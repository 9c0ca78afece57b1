"""Writes metrics to metrics.jsonl and to a TensorBoard event file."""

import contextlib
import io
import json
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath
from tensorboard.compat.proto.event_pb2 import Event, SessionLog

from data_pipelines.common.errors import is_transient_error
from data_pipelines.common.logging import log
from data_pipelines.records import tfrecord
from data_pipelines.storage import atomic
from data_pipelines.storage.paths import is_local
from vidjax.runs.run_directory import METRICS_FILE_NAME, read_metric_records

_FLUSH_INTERVAL_SECONDS = 60


class MetricWriter:
    """Appends metrics to local files, and uploads copies to a bucket, whose objects are immutable.

    TensorBoard's own writer uses a background thread, where a full disk would go unnoticed.
    """

    def __init__(self, directory: epath.Path, local_directory: epath.Path, step: int) -> None:
        """Truncates the metrics after `step`, and starts a new event file.

        Args:
            directory: The run directory.
            local_directory: `directory` if that is local, or else a temporary directory.
            step: The last step whose metrics are kept.
        """
        self._directory = directory
        self._local_directory = local_directory
        self._last_flush_time = time.monotonic()
        # TensorBoard reads event files in name order.
        self._event_file_name = f"events.out.tfevents.{time.time():.6f}"
        records = (record for record in read_metric_records(directory) if record["step"] <= step)
        content = "".join(f"{json.dumps(record)}\n" for record in records)
        atomic.write_bytes(local_directory / METRICS_FILE_NAME, content.encode())
        self._append_event(file_version="brain.Event:2")
        # This event makes TensorBoard discard earlier files' events from `step + 1` on.
        self._append_event(step=step + 1, session_log={"status": SessionLog.START})

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        """Appends one record, and flushes periodically.

        Args:
            step: The training step.
            metrics: The values by metric name.
        """
        self._append_bytes(METRICS_FILE_NAME, f"{json.dumps({'step': step, **metrics})}\n".encode())
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._append_event(step=step, summary={"value": values})
        if time.monotonic() - self._last_flush_time > _FLUSH_INTERVAL_SECONDS:
            try:
                self.flush()
            except Exception as error:
                if not is_transient_error(error):
                    raise
                log.warning("The metrics will be uploaded later: %s", error)
                self._last_flush_time = time.monotonic()

    def flush(self) -> None:
        """Makes the written metrics durable, by syncing the local files or uploading them."""
        for name in METRICS_FILE_NAME, self._event_file_name:
            if self._local_directory == self._directory:
                with (
                    atomic.attach_filename_to_errors(self._local_directory / name),
                    open(self._local_directory / name, "ab") as file,
                ):
                    os.fsync(file.fileno())
            else:
                atomic.write_bytes(
                    self._directory / name, (self._local_directory / name).read_bytes()
                )
        self._last_flush_time = time.monotonic()

    def _append_event(self, **fields: Any) -> None:
        record = io.BytesIO()
        tfrecord.write_record(record, Event(wall_time=time.time(), **fields).SerializeToString())
        self._append_bytes(self._event_file_name, record.getvalue())

    def _append_bytes(self, name: str, content: bytes) -> None:
        with (
            atomic.attach_filename_to_errors(self._local_directory / name),
            open(self._local_directory / name, "ab") as file,
        ):
            file.write(content)


@contextlib.contextmanager
def open_metric_writer(directory: epath.Path, step: int) -> Iterator[MetricWriter]:
    """Yields a `MetricWriter` for a local or remote run directory.

    Args:
        directory: The run directory.
        step: The last step whose metrics are kept. An interrupted run's later records are dropped.
    """
    with tempfile.TemporaryDirectory(prefix="vidjax-") as temporary_directory:
        local_directory = directory if is_local(directory) else epath.Path(temporary_directory)
        yield MetricWriter(directory, local_directory, step)
