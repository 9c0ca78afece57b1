"""The output directory of `adapt`, which `compare` and `sweep` read like a finished run."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec
from etils import epath

from data_pipelines.preparation.manifest import Origin
from data_pipelines.storage import outputs, serialization
from vidjax.configuration import Config
from vidjax.runs.checkpoints import get_latest_step
from vidjax.runs.compatibility import make_warm_start_record
from vidjax.runs.run_directory import DataRecord, RunDirectory, RunRecord, WarmStartRecord

FORMAT_VERSION = 1
RECORD_FILE_NAME = "adaptation.json"
UNADAPTED = "unadapted"
"""The method name under which the source model's predictions are recorded."""
_RESULTS_FILE_NAME = "results.json"
_PREDICTIONS_PREFIX = b"stream,video,corruption,label,adapted,"
_MARKER_FILE_NAME = ".vidjax-adaptation"


class VideoResult(NamedTuple):
    """The predictions for one video of a stream.

    Attributes:
        video_id: The video's ID.
        corruption: The corruption that was applied, or "none".
        labels: The true classes. Empty if they are unknown.
        predictions: The top class and its probability, by method name.
        is_adapted: Whether the first method adapted to this video.
    """

    video_id: str
    corruption: str
    labels: tuple[str, ...]
    predictions: Mapping[str, tuple[str, float]]
    is_adapted: bool

    def is_correct(self, method: str) -> bool:
        """Returns whether a method's top class is one of `labels`.

        Args:
            method: A key of `predictions`.
        """
        return self.predictions[method][0] in self.labels


StreamResults = Mapping[str, Sequence[VideoResult]]
"""Each stream's results in stream order, by corruption name."""


class _AdaptationFile(msgspec.Struct, frozen=True):
    """The content of adaptation.json."""

    config: dict[str, Any] = msgspec.field(name="config")
    origin: Origin = msgspec.field(name="data")
    warm_start: WarmStartRecord = msgspec.field(name="init")


@dataclass(frozen=True)
class AdaptationDirectory:
    """Reads and writes the record and the results of an adaptation.

    Attributes:
        path: The directory, which need not exist.
    """

    path: epath.Path

    def has_run(self) -> bool:
        """Returns whether the directory holds a finished adaptation."""
        return (self.path / RECORD_FILE_NAME).exists()

    def check_writable(self) -> None:
        """Raises InputError if the directory holds anything but the output of `adapt`."""
        outputs.check_output_directory(
            self.path,
            description="an output of `adapt`",
            # `_read_file` raises for another program's adaptation.json.
            is_replaceable=lambda _: self.has_run() and self._read_file() is not None,
            marker_name=_MARKER_FILE_NAME,
            parameter_name="out",
        )
        # The hidden marker outlives `rm DIRECTORY/*`, after which the user may add these names.
        if not outputs.has_prefix(self.path / "predictions.csv", _PREDICTIONS_PREFIX):
            new_names = ["predictions.csv"]
            if not self.has_run():
                new_names += [_RESULTS_FILE_NAME, "accuracy.png"]
            outputs.check_output_names(self.path, new_names, description="an output of `adapt`")

    def acquire_lock(self) -> contextlib.AbstractContextManager[object]:
        """Returns a context manager that waits for the directory's write lock and holds it."""
        self.check_writable()
        return outputs.lock_output_directory(self.path, _MARKER_FILE_NAME, wait=True)

    def write(
        self, config: Config, run: RunDirectory, origin: Origin, results: Mapping[str, Any]
    ) -> None:
        """Writes results.json and then adaptation.json, which marks the adaptation as finished.

        Args:
            config: The adaptation config.
            run: The run of the source model.
            origin: The dataset that was streamed.
            results: The result of `summarize_streams`.
        """
        serialization.write_json(self.path / _RESULTS_FILE_NAME, results)
        warm_start = make_warm_start_record(run, run.read_record(), get_latest_step(run))
        record = _AdaptationFile(config=config.to_flat_dict(), origin=origin, warm_start=warm_start)
        serialization.write_record(self.path / RECORD_FILE_NAME, record, version=FORMAT_VERSION)

    def matches_request(self, config: Config, run: RunDirectory, origin: Origin) -> bool:
        """Returns whether the directory holds a finished adaptation with these inputs.

        Args:
            config: The adaptation config.
            run: The run of the source model.
            origin: The dataset to stream.
        """
        if not self.has_run() or (record := self._read_file()).origin != origin:
            return False
        warm_start = make_warm_start_record(run, run.read_record(), get_latest_step(run))
        is_same_run = record.warm_start.fingerprint == warm_start.fingerprint
        return is_same_run and all(
            record.config.get(key) == value for key, value in config.to_flat_dict().items()
        )

    def read_record(self) -> RunRecord:
        """Returns adaptation.json as the record of a run with no training steps."""
        record = self._read_file()
        config = record.config | {"data.subset": record.origin.subset}
        origin = serialization.encode_record(record.origin)
        data = DataRecord(origin=origin, classes=[], train_size=0, eval_size=0, videos={})
        return RunRecord(config=config, step_count=0, data=data, warm_start=record.warm_start)

    def read_results(self) -> dict[str, Any] | None:
        """Returns the scalar entries of results.json, or None if the adaptation is unfinished."""
        if not self.has_run():
            return None
        results = serialization.read_json(self.path / _RESULTS_FILE_NAME)
        return results and {
            name: value for name, value in results.items() if not isinstance(value, list)
        }

    def _read_file(self) -> _AdaptationFile:
        return serialization.read_record(
            self.path / RECORD_FILE_NAME,
            _AdaptationFile,
            version=FORMAT_VERSION,
            remedy="Delete it, and run `vidjax adapt` again.",
        )
