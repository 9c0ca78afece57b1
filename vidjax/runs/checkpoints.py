"""Saves and restores checkpoints. No other module uses Orbax.

If the primary process holds the full state, it saves alone. Otherwise every process writes its own
shards. The stored arrays are global, so any mesh can restore them and one process can read them.
"""

import contextlib
import errno
import glob
import os
import re
import signal
from collections.abc import Callable, Iterator, Mapping
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from data_pipelines.common.errors import InputError, TransientError, is_transient_error
from data_pipelines.common.logging import log
from data_pipelines.common.parameter_names import format_parameter
from data_pipelines.storage import filesystem
from data_pipelines.storage.paths import is_local
from vidjax import distributed
from vidjax.distributed.agreement import Channel
from vidjax.distributed.sharding import is_prng_key
from vidjax.distributed.transfer import copy_to_host, put_array, spans_processes
from vidjax.numerics.trees import flatten_by_path
from vidjax.numerics.types import PyTree
from vidjax.runs.checksums import combine_checksums, compute_checksum
from vidjax.runs.duplicate_tracebacks import suppress_duplicate_tracebacks
from vidjax.runs.run_directory import RunDirectory
from vidjax.runtime import exit_status, signals

CheckpointItem = dict[str, Any]
"""Arrays by dotted path, so that the stored format does not depend on any library's classes.

Each is a NumPy array, or a `jax.Array` that spans processes.
"""
ItemShapes = dict[str, jax.ShapeDtypeStruct]
ITEM_NAMES = "model", "training"
"""The items of a checkpoint. Inference needs only "model"."""
_KEPT_CHECKPOINT_COUNT = 2
_CHECKSUM_KEY = "checksum"
_MAX_CAUSE_LENGTH = 200
_SLOW_WRITE_SECONDS = 30
_STORAGE_ERRNOS = errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.EIO


class CorruptCheckpointError(InputError):
    """Raised when a checkpoint's stored data cannot be loaded or fails its checksum."""


class CheckpointSaver:
    """Writes checkpoints in a background thread, one at a time."""

    def __init__(
        self, run_directory: RunDirectory, pool: ThreadPoolExecutor, is_joint: bool
    ) -> None:
        """Creates a saver.

        Args:
            run_directory: The run that receives the checkpoints.
            pool: The executor that runs the writes.
            is_joint: If True, every process has a saver and writes its own shards.
        """
        self._run_directory = run_directory
        self._pool = pool
        self._channel = Channel() if is_joint else None
        self._pending_write: Future[None] | None = None

    def save(self, step: int, items: Mapping[str, CheckpointItem]) -> None:
        """Waits for the previous write, and starts writing a checkpoint.

        Args:
            step: The checkpoint's step.
            items: The result of `flatten_to_item` for each of `ITEM_NAMES`.
        """
        self.wait()
        self._pending_write = self._pool.submit(
            _write_checkpoint, self._run_directory, step, items, self._channel
        )

    def raise_if_failed(self) -> None:
        """Raises the error of a write that has failed. Does not block."""
        if self._pending_write and self._pending_write.done():
            self.wait()

    def wait(self) -> None:
        """Blocks until the pending write finishes, and raises its error if it failed."""
        pending_write, self._pending_write = self._pending_write, None
        if not pending_write:
            return
        if not futures.wait([pending_write], _SLOW_WRITE_SECONDS).done:
            log.warning(
                "A checkpoint is still being written to %s. Failed bucket requests are retried "
                "for about 15 minutes. Ctrl-C abandons this checkpoint and keeps the previous one.",
                self._run_directory.path,
            )
            with signals.handle_signals(signals.raise_interrupt, signal.SIGINT):
                futures.wait([pending_write])
        pending_write.result()


@contextlib.contextmanager
def open_saver(run_directory: RunDirectory, is_joint: bool = False) -> Iterator[CheckpointSaver]:
    """Yields a `CheckpointSaver`, and waits for its pending write on exit.

    Args:
        run_directory: The run that receives the checkpoints.
        is_joint: If True, every process must open a saver, and writes its own shards.
    """
    pool = ThreadPoolExecutor(1)
    saver = CheckpointSaver(run_directory, pool, is_joint)
    try:
        yield saver
    finally:
        pool.shutdown(wait=False)
        saver.wait()


def flatten_to_item(tree: PyTree) -> CheckpointItem:
    """Copies arrays to host memory by dotted path, since the next step overwrites device buffers.

    Args:
        tree: Device arrays of any shape. A PRNG key is stored as its key data.
    """
    item = {
        path: copy_to_host(jax.random.key_data(array) if is_prng_key(array) else array)
        for path, array in flatten_by_path(tree).items()
    }
    return jax.block_until_ready(item)


def unflatten_item(item: CheckpointItem, target: PyTree) -> PyTree:
    """Inverts `flatten_to_item`, and puts the arrays on the devices.

    Args:
        item: The stored arrays by dotted path.
        target: `jax.ShapeDtypeStruct`s with the expected structure, shapes and shardings.

    Raises:
        InputError: If an array of `target` is missing from `item`, or has a different shape.
    """
    leaves = []
    for path, expected in flatten_by_path(target).items():
        is_key = is_prng_key(expected)
        if path not in item or (item[path].shape != expected.shape and not is_key):
            raise InputError(
                f"The checkpoint does not match the model at {path}. If the method's code has "
                f"changed, revert the change, or choose another {format_parameter('workdir')}."
            )
        array = put_array(item[path], expected.sharding)
        leaves.append(jax.random.wrap_key_data(array) if is_key else array)
    return jax.tree.unflatten(jax.tree.structure(target), leaves)


def list_steps(run_directory: RunDirectory) -> list[int]:
    """Returns the steps that have a complete checkpoint, in ascending order.

    Args:
        run_directory: The run to list.
    """
    filesystem.invalidate_listings(run_directory.path)
    return sorted(
        int(path.name)
        for path in filesystem.list_children(run_directory.checkpoint_directory)
        # Locally, an incomplete checkpoint has a temporary name. A bucket has no atomic rename.
        if path.name.isdecimal() and (is_local(path) or (path / "commit_success.txt").exists())
    )


def get_latest_step(run_directory: RunDirectory) -> int:
    """Returns the step of the newest complete checkpoint, or 0 if there is none.

    Args:
        run_directory: The run to list.
    """
    return max(list_steps(run_directory), default=0)


def require_latest_step(run_directory: RunDirectory) -> int:
    """Returns the step of the newest complete checkpoint. Raises InputError if there is none.

    Args:
        run_directory: The run to list.
    """
    if not (step := get_latest_step(run_directory)):
        raise InputError(f"{run_directory.path} has no checkpoint yet. Train it for longer first.")
    return step


def read_checkpoint_item(run_directory: RunDirectory, step: int, name: str) -> CheckpointItem:
    """Returns one item as NumPy arrays, with its checksum verified. Involves no other process.

    Args:
        run_directory: The run to read.
        step: The checkpoint's step.
        name: One of `ITEM_NAMES`.

    Raises:
        CorruptCheckpointError: If the item cannot be loaded or fails its checksum.
    """
    path = run_directory.checkpoint_directory / str(step)
    with _translate_read_errors(path):
        return _read_arrays(path / name, _read_shapes(path / name))[0]


def read_checkpoint_items(
    run_directory: RunDirectory,
    step: int,
    add_shardings: Callable[[dict[str, ItemShapes]], dict[str, ItemShapes]],
) -> dict[str, CheckpointItem]:
    """Returns all items, verified. Every process must call it, and reads only its own shards.

    Args:
        run_directory: The run to read.
        step: The checkpoint's step.
        add_shardings: Maps the stored shapes, by item name, to the same shapes with shardings.

    Raises:
        CorruptCheckpointError: On every process, if any process finds the checkpoint corrupt.
    """
    path = run_directory.checkpoint_directory / str(step)
    filesystem.invalidate_listings(run_directory.path)
    items: dict[str, CheckpointItem] = {}
    residuals: dict[str, int] = {}
    cause = None
    try:
        with _translate_read_errors(path):
            shapes = add_shardings({name: _read_shapes(path / name) for name in ITEM_NAMES})
            for name in ITEM_NAMES:
                items[name], residuals[name] = _read_arrays(path / name, shapes[name])
    except CorruptCheckpointError as error:
        cause = describe_cause(error.__cause__)
    causes, residuals_by_host = zip(
        *distributed.gather_json_values((cause, residuals)), strict=True
    )
    with _translate_read_errors(path):
        if failure_causes := [cause for cause in causes if cause is not None]:
            raise ValueError(failure_causes[0])
        for name in ITEM_NAMES:
            _check_residual(combine_checksums(host[name] for host in residuals_by_host))
    return items


def restore_model(run_directory: RunDirectory, step: int) -> dict[str, PyTree]:
    """Returns a checkpoint's "params" and "state" as nested NumPy arrays, without the method.

    Args:
        run_directory: The run to read.
        step: The checkpoint's step.
    """
    model: dict[str, Any] = {"params": {}, "state": {}}
    for path, array in read_checkpoint_item(run_directory, step, "model").items():
        *parents, key = path.split(".")
        subtree = model
        for parent in parents:
            subtree = subtree.setdefault(parent, {})
        subtree[key] = array
    return model


def rename_corrupt_checkpoint(run_directory: RunDirectory, step: int) -> str:
    """Renames a checkpoint and returns its new name. It is kept, as the error may be temporary.

    Args:
        run_directory: The run that contains the checkpoint.
        step: The checkpoint's step.
    """
    name = f"{step}.damaged"
    while (run_directory.checkpoint_directory / name).exists():
        name += "-again"
    (run_directory.checkpoint_directory / str(step)).rename(
        run_directory.checkpoint_directory / name
    )
    return name


def _read_shapes(path: epath.Path) -> ItemShapes:
    metadata = _make_handler(path, _make_process_options()).metadata(path).tree
    return {
        key: jax.ShapeDtypeStruct(tuple(array.shape), array.dtype)
        for key, array in metadata.items()
    }


def _read_arrays(path: epath.Path, shapes: ItemShapes) -> tuple[CheckpointItem, int]:
    """Returns an item and this process's checksum residual. All residuals must combine to zero."""
    restore_args = {
        key: ocp.ArrayRestoreArgs(jax.Array, sharding=shape.sharding)
        if spans_processes(shape)
        else ocp.RestoreArgs(np.ndarray)
        for key, shape in shapes.items()
    }
    handler = _make_handler(path, _make_process_options())
    item = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=restore_args))
    expected = int(item.pop(_CHECKSUM_KEY))
    is_distributed = any(map(spans_processes, item.values()))
    is_primary = distributed.is_primary_process() or not is_distributed
    residual = compute_checksum(item, is_primary) ^ (expected if is_primary else 0)
    if not is_distributed:
        _check_residual(residual)
    return item, residual


def _check_residual(residual: int) -> None:
    if residual:
        raise ValueError("checksum mismatch")


@contextlib.contextmanager
def _translate_read_errors(path: epath.Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many exception types.
        is_from_xla = isinstance(error, jax.errors.JaxRuntimeError)
        if is_from_xla or exit_status.is_out_of_memory(error):  # The stored bytes are not at fault.
            raise
        if is_transient_error(error) or isinstance(error, PermissionError):
            raise TransientError(
                f"The checkpoint {path} is not accessible ({describe_cause(error)}). Check the "
                "network and your permissions, and try again."
            ) from error
        raise CorruptCheckpointError(
            f"The checkpoint {path} is corrupt ({describe_cause(error)}). Rerun the training "
            "command to recreate it from the previous checkpoint."
        ) from error


def _write_checkpoint(
    run_directory: RunDirectory,
    step: int,
    items: Mapping[str, CheckpointItem],
    channel: Channel | None = None,
) -> None:
    """Writes a checkpoint: jointly with `channel`, or else from the primary process alone."""
    path = run_directory.checkpoint_directory / str(step)
    local_checksums = {
        name: compute_checksum(item, distributed.is_primary_process())
        for name, item in items.items()
    }
    contributions = channel.gather(local_checksums) if channel else [local_checksums]
    save_args = {}
    for name, item in items.items():
        checksum = np.array(
            combine_checksums(checksums[name] for checksums in contributions), np.uint32
        )
        save_args[name] = ocp.args.PyTreeSave({**item, _CHECKSUM_KEY: checksum})
    try:
        _prune_checkpoints(run_directory)
        with _make_manager(run_directory, step, is_joint=channel is not None) as manager:
            manager.save(step, args=ocp.args.Composite(**save_args), force=True)
    except Exception as error:
        error_type = InputError if is_local(path) else TransientError
        raise error_type(
            f"The checkpoint {path} could not be written ({describe_cause(error)}). Fix the cause, "
            "and rerun the same command to resume from the previous checkpoint."
        ) from error
    finally:
        with contextlib.suppress(Exception):  # The next save tries again.
            _prune_checkpoints(run_directory)


def _prune_checkpoints(run_directory: RunDirectory) -> None:
    """Deletes old checkpoints and partially written ones, on the primary process."""
    if not distributed.is_primary_process():
        filesystem.invalidate_listings(run_directory.path)
        return
    kept_names = {str(step) for step in list_steps(run_directory)[-_KEPT_CHECKPOINT_COUNT:]}
    for path in filesystem.list_children(run_directory.checkpoint_directory):
        if (
            re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", path.name)
            and path.name not in kept_names
        ):
            if is_local(path):
                _truncate_files(Path(path))
            path.rmtree()


def _truncate_files(directory: Path) -> None:
    """Empties the files, since Google Drive counts deleted files in its trash against the quota.

    Skips symbolic links and files with a second hard link, which may belong to a backup.
    """
    for parent, _, names in directory.walk() if not directory.is_symlink() else ():
        for path in (parent / name for name in names):
            with contextlib.suppress(OSError):
                if not path.is_symlink() and path.stat().st_nlink == 1:
                    os.truncate(path, 0)


class _UnlistedStepFormat(ocp.step.NameFormat[ocp.step.Metadata]):
    """Names steps, and leaves listing and retention to `list_steps` and `_prune_checkpoints`.

    Orbax's own listing queries the Storage Control API, which needs other permissions and ignores
    an emulator's address. Orbax's deletion also does not truncate the files first.
    """

    def build_name(self, step: int) -> str:
        return str(step)

    def find_all(self, base_path: epath.PathLike) -> Iterator[ocp.step.Metadata]:
        return iter(())

    def find_step(self, base_path: epath.PathLike, step: int) -> ocp.step.Metadata:
        return ocp.step.Metadata(step, epath.Path(base_path) / self.build_name(step))


def _make_manager(run_directory: RunDirectory, step: int, is_joint: bool) -> ocp.CheckpointManager:
    process_options = _make_process_options()
    if is_joint:
        # Naming the hosts makes Orbax's barriers use the coordinator. They would otherwise be
        # collectives, which a background thread must not interleave with the training step's.
        all_processes = set(range(distributed.get_process_count()))
        process_options = ocp.options.MultiprocessingOptions(0, all_processes, f"vidjax-{step}")
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    for name in ITEM_NAMES:
        registry.add(name, ocp.args.PyTreeSave, _make_handler(run_directory.path, process_options))
    options = ocp.CheckpointManagerOptions(
        enable_async_checkpointing=False,  # `CheckpointSaver` already uses a background thread.
        multiprocessing_options=process_options,
        save_root_metadata=False,
        step_name_format=_UnlistedStepFormat(),
    )
    return ocp.CheckpointManager(
        run_directory.checkpoint_directory, options=options, handler_registry=registry
    )


def _make_process_options() -> ocp.options.MultiprocessingOptions:
    """Returns options for this process alone. Orbax's v1 API would still wait for every process."""
    return ocp.options.MultiprocessingOptions(
        distributed.get_process_index(), {distributed.get_process_index()}
    )


def _make_handler(
    path: epath.Path, process_options: ocp.options.MultiprocessingOptions
) -> ocp.PyTreeCheckpointHandler:
    suppress_duplicate_tracebacks()
    # Orbax finds its OCDBT files with an unescaped glob.
    is_glob_safe = not glob.has_magic(str(path))
    # The arrays are in host memory already, and no record of their mesh is stored.
    array_handler = ocp.type_handlers.ArrayHandler(
        use_replica_parallel=False, enable_write_sharding_file=False
    )
    return ocp.PyTreeCheckpointHandler(
        use_ocdbt=is_glob_safe,
        use_zarr3=True,
        multiprocessing_options=process_options,
        enable_pinned_host_transfer=False,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, ocp.type_handlers.NumpyHandler()), (jax.Array, array_handler)
        ),
    )


def describe_cause(error: BaseException | None) -> str:
    """Returns the operating system's message in an error, or else the start of its first line.

    Args:
        error: A storage error. TensorStore puts the system's message far into a long line.
    """
    message = str(error) or type(error).__name__
    reasons = (reason for reason in map(os.strerror, _STORAGE_ERRNOS) if reason in message)
    return next(reasons, message.partition("\n")[0][:_MAX_CAUSE_LENGTH])
