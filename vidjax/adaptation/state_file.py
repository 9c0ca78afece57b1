"""The .npz file of a saved adapter: a JSON header, and the state's arrays by tree path."""

import json
import zipfile
from typing import Any

import msgspec
import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError, make_not_found_error
from data_pipelines.common.types import Arrays, PathLike
from data_pipelines.storage import filesystem, outputs, serialization
from data_pipelines.storage.paths import to_absolute_path
from vidjax.numerics.trees import flatten_by_path
from vidjax.numerics.types import PyTree

FORMAT_VERSION = 2


class AdapterHeader(msgspec.Struct, frozen=True):
    """The JSON object that an adapter file stores beside its arrays.

    Attributes:
        model_digest: The digest of the source model's parameters.
        config: The flat adaptation config, without the "stream." keys.
        video_count: The number of videos processed.
        shift_indices: The shifts that have a stored memory.
        guarded_shift_indices: The shifts that have stored class balance statistics.
    """

    model_digest: str = msgspec.field(name="model")
    config: dict[str, Any] = msgspec.field(name="settings")
    video_count: int = msgspec.field(name="videos")
    shift_indices: list[int] = msgspec.field(name="shifts")
    guarded_shift_indices: list[int] = msgspec.field(name="guards")


def write_adapter(path: PathLike, header: AdapterHeader, state: PyTree) -> None:
    """Writes an adapter file.

    Args:
        path: The .npz file to write.
        header: The adapter's metadata.
        state: The arrays to store.
    """
    file_path = check_adapter_file(path)
    filesystem.make_directory(file_path.parent)
    header_json = json.dumps({"version": FORMAT_VERSION, **serialization.encode_record(header)})
    arrays = {name: np.asarray(x) for name, x in flatten_by_path(state).items()}
    serialization.write_arrays(file_path, {"adapter": np.array(header_json)} | arrays)


def read_adapter(path: PathLike) -> tuple[AdapterHeader, Arrays]:
    """Returns an adapter file's header, and its arrays by tree path.

    Args:
        path: A file written by `write_adapter`.

    Raises:
        InputError: If the file is missing, corrupt or in a newer format.
    """
    file_path = to_absolute_path(path)
    if not file_path.is_file():
        raise make_not_found_error("adapter file", path)
    try:
        arrays = serialization.read_arrays(file_path)
        header_json = json.loads(str(arrays["adapter"]))
        if header_json["version"] == 1:
            header_json["guards"] = []
        if header_json["version"] <= FORMAT_VERSION:
            return serialization.decode_record(header_json, AdapterHeader), arrays
    except (KeyError, ValueError, TypeError, EOFError, zipfile.BadZipFile):
        raise InputError(f"{path} is not a saved adapter, or is corrupt.") from None
    raise InputError(f"{path} was saved by a newer version of vidjax. Upgrade vidjax.")


def check_adapter_file(path: PathLike) -> epath.Path:
    """Checks that an adapter may be saved at `path`, and returns the absolute path.

    Args:
        path: The output file.

    Raises:
        InputError: If the suffix is not .npz, or the file exists and is not a saved adapter.
    """
    return outputs.check_output_file(
        path,
        description="a saved adapter",
        suffixes=[".npz"],
        is_replaceable=lambda existing_path: read_adapter(existing_path) is not None,
    )
