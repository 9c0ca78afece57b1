"""Reads and writes the files of a run directory."""

import contextlib
import csv
import dataclasses
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError, make_not_found_error
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.common.types import PathLike
from data_pipelines.storage import filesystem, outputs, serialization
from data_pipelines.storage.locks import DirectoryLock
from data_pipelines.storage.paths import normalize_data_path, to_absolute_path
from vidjax.models.spec import ModelSpec
from vidjax.runs.leakage import TrainingDigests

FORMAT_VERSION = 2
RunPaths = PathLike | Sequence[PathLike]
REPORT_FILE_NAME = "report.html"
METRICS_FILE_NAME = "metrics.jsonl"
_MARKER_FILE_NAME = ".vidjax-run"
_INSPECTED_HEADER_BYTES = 256


@dataclass(frozen=True)
class DataRecord:
    """Identifies the data that a run is trained and evaluated on.

    Attributes:
        origin: The path, split and subset of the data. None for data passed as Python objects.
        classes: The class names.
        train_size: The number of training examples.
        eval_size: The number of held-out examples.
        videos: `[role, labels, digest]` by video id, where the role is "train" or "eval". A
            sharded source has one entry per shard.
        holdout_digests: For a sharded source, the uint64 digests of its automatic holdout.
    """

    origin: Mapping[str, Any] | None
    classes: list[str]
    train_size: int
    eval_size: int
    videos: Mapping[str, list[Any]]
    holdout_digests: np.ndarray = dataclasses.field(
        default_factory=lambda: np.empty(0, np.uint64), compare=False
    )

    def matches_path(self, data: PathLike | None) -> bool:
        """Returns whether `data` refers to the recorded data, which may have moved.

        Args:
            data: A data path. None refers to the recorded data.
        """
        if data is None or self.origin is None:
            return data is None
        path, original_path = normalize_data_path(data), self.origin["path"]
        has_same_name = os.path.basename(path) == os.path.basename(original_path)
        return path == original_path or (has_same_name and not filesystem.may_exist(original_path))

    def get_video_feature(self, data: PathLike | None, requested: str | None) -> str | None:
        """Returns `requested`, or else the recorded video feature if `data` is the recorded data.

        Args:
            data: A data path. None refers to the recorded data.
            requested: An explicit video feature name, or None.
        """
        if requested is None and self.origin and self.matches_path(data):
            return self.origin.get("video_feature")
        return requested

    def resolve_data_arguments(
        self, data: PathLike | None, split: int | None, subset: PathLike | None
    ) -> tuple[PathLike, int | None, PathLike | None]:
        """Returns `(data, split, subset)`. For the recorded data, None becomes the recorded value.

        Args:
            data: A data path. None refers to the recorded data.
            split: The index of an official split, or None.
            subset: The path of a subset file, or None.

        Raises:
            InputError: If `data` is None and the recorded data has no existing path.
        """
        origin = self.origin
        if data is None and (origin is None or not filesystem.may_exist(origin["path"])):
            reason = f"is no longer at {origin['path']}" if origin else "was not read from files"
            raise InputError(
                f"The run's data {reason}. Specify its location with {format_parameter('data')}."
            )
        if origin is None or not self.matches_path(data):
            return data or "", split, subset
        resolved_split = origin["split"] if split is None else split
        return data or origin["path"], resolved_split, subset or origin["subset"]


class WarmStartRecord(msgspec.Struct, frozen=True):
    """Identifies the warm-start source of a run.

    Attributes:
        path: The source's path when the run started.
        fingerprint: Identifies the source's weights, even if its directory is moved.
        experiment_id: Equal for sources that differ only in their seed or split.
    """

    path: str = msgspec.field(name="path")
    fingerprint: str = msgspec.field(name="fingerprint")
    experiment_id: str = msgspec.field(name="family")


@dataclass(frozen=True)
class RunRecord:
    """The definition of a run, as stored in config.json and assets/.

    Attributes:
        config: Every config value, by dotted key.
        step_count: The total number of training steps.
        data: The training and evaluation data.
        microbatch_count: `config.microbatches`, or the count chosen to fit device memory.
        warm_start: The warm-start source, or None.
        training_digests: The training videos of this run and of its warm-start sources.
        use_remat: `config.remat`, or the value chosen to fit device memory.
    """

    config: Mapping[str, Any]
    step_count: int
    data: DataRecord
    microbatch_count: int | None = None
    warm_start: WarmStartRecord | None = None
    training_digests: TrainingDigests = dataclasses.field(default_factory=TrainingDigests)
    use_remat: bool | None = None

    def infers_annotations(self, data: PathLike | None) -> bool:
        """Returns the `data.infer_annotations` that opens the run's own data as it was trained on.

        Args:
            data: A data path. None refers to the recorded data. Any other data gives True.
        """
        # Version 1 runs lack the key, and inferred nothing.
        return not self.data.matches_path(data) or self.config.get("data.infer_annotations", False)


class _DataSection(msgspec.Struct, frozen=True):
    """The stored form of `DataRecord`. `videos` is stored in assets/videos.json."""

    origin: Mapping[str, Any] | None = msgspec.field(name="origin")
    classes: list[str] = msgspec.field(name="classes")
    train_size: int = msgspec.field(name="train_size")
    eval_size: int = msgspec.field(name="eval_size")


class _ConfigFile(msgspec.Struct, frozen=True):
    """The stored form of `RunRecord`, without the fields that are in assets/."""

    config: dict[str, Any] = msgspec.field(name="config")
    step_count: int = msgspec.field(name="steps")
    microbatch_count: int | None = msgspec.field(name="microbatches")
    use_remat: bool | None = msgspec.field(name="remat")
    data: _DataSection = msgspec.field(name="data")
    warm_start: WarmStartRecord | None = msgspec.field(name="init")


def is_run(path: PathLike) -> bool:
    """Returns whether `path` is a run directory.

    Args:
        path: A local path or a gs:// URL, which need not exist.
    """
    return RunDirectory(to_absolute_path(path)).has_run()


def is_report(path: epath.Path) -> bool:
    """Returns whether vidjax generated an HTML file.

    Args:
        path: An existing file.
    """
    with path.open("rb") as file:
        return b'<meta name="generator" content="vidjax">' in file.read(_INSPECTED_HEADER_BYTES)


def read_metric_records(directory: epath.Path) -> Iterator[dict[str, Any]]:
    """Yields the records of metrics.jsonl, each with a "step". Skips lines that a crash corrupted.

    Args:
        directory: The run directory. If it has no metrics file, nothing is yielded.
    """
    path = directory / METRICS_FILE_NAME
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("step"), int):
            yield record


def to_run_list(run: RunPaths) -> list[PathLike]:
    """Returns `run` as a list of paths. Raises InputError if the list is empty.

    Args:
        run: One run, or a sequence of runs.
    """
    runs = list(run) if isinstance(run, Iterable) and not isinstance(run, str) else [run]
    if not runs:
        raise InputError("Expected at least one run, got an empty list.")
    return runs


@dataclass(frozen=True)
class RunDirectory:
    """The directory that holds a run's config, checkpoints, metrics and results.

    Attributes:
        path: The absolute path or gs:// URL, which need not exist.
    """

    path: epath.Path

    @classmethod
    def open(cls, path: PathLike) -> "RunDirectory":
        """Returns an existing run directory. Raises InputError if `path` holds no run.

        Args:
            path: A local path or a gs:// URL.
        """
        run_directory = cls(to_absolute_path(path))
        filesystem.invalidate_listings(run_directory.path)
        if not run_directory.path.exists():
            raise make_not_found_error("run directory", path)
        if not run_directory.has_run() and (run_directory.path / "model.safetensors").exists():
            raise InputError(f"{path} holds exported weights. Pass the run that they came from.")
        if not run_directory.has_run():
            child_run_names = [
                child.name
                for child in filesystem.list_children(run_directory.path)
                if is_run(child)
            ]
            hint = (
                f" Did you mean '{epath.Path(path) / min(child_run_names)}'?"
                if child_run_names
                else ""
            )
            raise InputError(
                f"{path} is not a run directory: it lacks config.json or model.json.{hint}"
            )
        run_directory._check_path()
        return run_directory

    @property
    def checkpoint_directory(self) -> epath.Path:
        """The directory with one subdirectory per saved step."""
        return self.path / "checkpoints"

    def has_run(self) -> bool:
        """Returns whether config.json and model.json both exist."""
        return all((self.path / name).exists() for name in ("config.json", "model.json"))

    def is_unused(self) -> bool:
        """Returns whether the directory is empty, or its run stopped before writing config.json."""
        has_marker = (self.path / _MARKER_FILE_NAME).exists()
        is_abandoned = has_marker and not (self.path / "config.json").exists()
        return outputs.is_empty_directory(self.path) or (
            is_abandoned and not self.checkpoint_directory.exists()
        )

    def check_writable(self) -> None:
        """Raises InputError if the directory holds files that are not a vidjax run."""
        self._check_path()
        outputs.check_output_directory(
            self.path,
            description="a run",
            # `read_model_spec` raises for another program's config.json and model.json.
            is_replaceable=lambda _: self.has_run() and self.read_model_spec() is not None,
            marker_name=_MARKER_FILE_NAME,
            parameter_name="workdir",
        )
        # The hidden marker outlives `rm DIRECTORY/*`, after which the user may add these names.
        if (self.path / "config.json").exists():
            self.read_config()  # Raises for another program's file.
        elif not self.checkpoint_directory.exists():
            names = "model.json", "results.json", METRICS_FILE_NAME
            outputs.check_output_names(self.path, names, description="a file of this run")

    @contextlib.contextmanager
    def acquire_lock(self) -> Iterator[DirectoryLock]:
        """Creates and locks the directory. Raises InputError if another process holds the lock."""
        self.check_writable()
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context(
                    outputs.lock_output_directory(self.path, _MARKER_FILE_NAME, wait=False)
                )
            except TimeoutError:
                raise InputError(
                    f"{self.path} is locked by another process. Wait for it, or choose another "
                    f"{format_parameter('workdir')}."
                ) from None
            yield lock

    def read_config(self) -> dict[str, Any]:
        """Returns the config values by dotted key."""
        with self._open_json("config.json") as fields:
            return dict(fields["config"])

    def read_step_count(self) -> int:
        """Returns the step at which the run finishes."""
        with self._open_json("config.json") as fields:
            return serialization.decode_record(fields, _ConfigFile).step_count

    def read_record(self) -> RunRecord:
        """Returns the run's record. Raises InputError if one of its files is corrupt."""
        with self._open_json("config.json") as fields:
            stored = serialization.decode_record(fields, _ConfigFile)
        with _translate_parse_errors(path := self.path / "assets" / "videos.json"):
            rows = serialization.read_json(path)
            videos = {name: [role, labels, digest] for name, (role, labels, digest) in rows.items()}
        with _translate_parse_errors(path := self.get_asset_path("seen")):
            training_digests = TrainingDigests.from_arrays(serialization.read_arrays(path))
        data = DataRecord(
            origin=stored.data.origin,
            classes=stored.data.classes,
            train_size=stored.data.train_size,
            eval_size=stored.data.eval_size,
            videos=videos,
        )
        with _translate_parse_errors(self.get_asset_path("holdout")):
            if arrays := self.read_arrays("holdout"):
                data = dataclasses.replace(data, holdout_digests=arrays["digests"])
        return RunRecord(
            config=stored.config,
            step_count=stored.step_count,
            data=data,
            microbatch_count=stored.microbatch_count,
            warm_start=stored.warm_start,
            training_digests=training_digests,
            use_remat=stored.use_remat,
        )

    def write_record(self, record: RunRecord) -> None:
        """Writes config.json. The per-video data goes to assets/, to keep config.json readable.

        Args:
            record: The record to store.
        """
        assets_directory = self.path / "assets"
        assets_directory.mkdir(exist_ok=True)
        serialization.write_json(assets_directory / "videos.json", record.data.videos, indent=None)
        self.write_arrays("seen", record.training_digests.to_arrays())
        if len(record.data.holdout_digests):
            self.write_arrays("holdout", {"digests": record.data.holdout_digests})
        data = _DataSection(
            origin=record.data.origin,
            classes=record.data.classes,
            train_size=record.data.train_size,
            eval_size=record.data.eval_size,
        )
        stored = _ConfigFile(
            config=dict(record.config),
            step_count=record.step_count,
            microbatch_count=record.microbatch_count,
            use_remat=record.use_remat,
            data=data,
            warm_start=record.warm_start,
        )
        serialization.write_record(self.path / "config.json", stored, version=FORMAT_VERSION)

    def read_model_spec(self) -> ModelSpec:
        """Returns the specification in model.json."""
        with self._open_json("model.json") as fields:
            return ModelSpec.from_json(fields)

    def write_model_spec(self, spec: ModelSpec) -> None:
        """Writes model.json.

        Args:
            spec: The specification to store.
        """
        serialization.write_json(
            self.path / "model.json", {"version": FORMAT_VERSION, **spec.to_json()}
        )

    def read_results(self) -> dict[str, Any] | None:
        """Returns the contents of results.json, or None if it does not exist."""
        path = self.path / "results.json"
        return serialization.read_json(path) if path.exists() else None

    def write_results(
        self, results: Mapping[str, Any], tables: Mapping[str, Any], name: str | None = None
    ) -> epath.Path:
        """Writes results.json and one CSV file per table, and returns the JSON file's path.

        Args:
            results: JSON-serializable values by metric name.
            tables: `(header, rows)` by table name.
            name: A suffix for the file names, so that the run's own results are not overwritten.
        """
        suffix = f"-{name}" if name else ""
        for table_name, (header, rows) in tables.items():
            path = self.path / f"{table_name}{suffix}.csv"
            if path.exists() and not _is_result_table(path, header):
                log.warning("Not writing %s, which holds another table. Move it.", path)
            else:
                serialization.write_csv(path, header, rows)
        serialization.write_json(path := self.path / f"results{suffix}.json", results)
        return path

    def delete_results(self) -> None:
        """Deletes results.json and the generated report, so a crash leaves no stale results."""
        self.delete_report()
        (self.path / "results.json").unlink(missing_ok=True)

    def delete_report(self) -> None:
        """Deletes report.html if vidjax generated it."""
        if (report := self.path / REPORT_FILE_NAME).exists() and is_report(report):
            report.unlink()

    def get_asset_path(self, name: str) -> epath.Path:
        """Returns the path of an .npz file in assets/.

        Args:
            name: The file name without its extension.
        """
        return self.path / "assets" / f"{name}.npz"

    def read_arrays(self, name: str) -> dict[str, np.ndarray] | None:
        """Returns the arrays of an .npz file in assets/, or None if it does not exist.

        Args:
            name: The file name without its extension.
        """
        path = self.get_asset_path(name)
        return serialization.read_arrays(path) if path.exists() else None

    def write_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        """Writes an .npz file in assets/.

        Args:
            name: The file name without its extension.
            arrays: Arrays of any shape, by name.
        """
        serialization.write_arrays(self.get_asset_path(name), arrays)

    def _check_path(self) -> None:
        """Rejects backslashes, which TensorStore treats as separators when it writes weights."""
        if os.sep == "/" and "\\" in str(self.path):
            raise InputError(
                f"A run directory's path must not contain a backslash, got {self.path}. Use /."
            )

    @contextlib.contextmanager
    def _open_json(self, name: str) -> Iterator[dict[str, Any]]:
        with _translate_parse_errors(self.path / name):
            yield serialization.read_versioned_json(self.path / name, FORMAT_VERSION)


def _is_result_table(path: epath.Path, header: Sequence[str]) -> bool:
    """Compares only the first column's name, since the others depend on the classes and metrics."""
    with filesystem.open_file(path) as file:
        first_line = file.readline(_INSPECTED_HEADER_BYTES).decode(errors="replace")
    return next(csv.reader(first_line.splitlines()), [])[:1] == [header[0]]


@contextlib.contextmanager
def _translate_parse_errors(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is corrupt: {cause}. Restore it from a backup.") from None
