"""Readers and writers of versioned JSON, NPZ and CSV files.

A stored record is a `msgspec.Struct` whose every field has `msgspec.field(name=...)`. That name is
the stored key and never changes, whereas the Python name can. msgspec only converts and validates.
The standard library writes the text, since msgspec rejects paths that are not valid UTF-8 and
formats numbers differently, which would change stored digests.
"""

import csv
import io
import json
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import msgspec
import numpy as np
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.common.types import PathLike
from data_pipelines.storage import atomic
from data_pipelines.storage.filesystem import read_text

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def read_json(path: PathLike) -> Any:
    """Returns the parsed content of a JSON file.

    Args:
        path: A local or `gs://` file.

    Raises:
        InputError: If the file is unreadable or is not valid JSON.
    """
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None


def read_versioned_json(path: PathLike, version: int) -> dict[str, Any]:
    """Returns the JSON object in a file that vidjax wrote.

    Args:
        path: A local or `gs://` file.
        version: The latest supported format version.

    Raises:
        InputError: If the file is unreadable, has no version or has a later version.
    """
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("version"), int):
        raise InputError(f"{path} was not written by vidjax. Choose another directory.")
    if content["version"] > version:
        raise InputError(
            f"{path} has format version {content['version']}, and this vidjax reads up to "
            f"{version}. Upgrade vidjax."
        )
    return content


def encode_record(record: msgspec.Struct) -> dict[str, Any]:
    """Returns the JSON values of a record by stored key, in field order.

    Args:
        record: The record. NumPy values in it are converted to Python values.
    """
    return msgspec.to_builtins(record, enc_hook=lambda numpy_value: numpy_value.tolist())


def decode_record[RecordType: msgspec.Struct](
    content: object, record_type: type[RecordType]
) -> RecordType:
    """Validates parsed JSON and converts it to a record.

    Args:
        content: A JSON object by stored key. Unknown keys are ignored.
        record_type: The record's class. Its defaults apply to its constructor only, and never
            replace a missing key, apart from `msgspec.UNSET`, which marks an optional key. Nested
            records must not have defaults for required keys.

    Raises:
        ValueError: If a key is missing or its value has the wrong type. The message names the key.
    """
    record = msgspec.convert(content, record_type)
    for key, value in zip(
        record_type.__struct_encode_fields__, msgspec.structs.astuple(record), strict=True
    ):
        if key not in cast(Mapping[str, object], content) and value is not msgspec.UNSET:
            raise ValueError(f"Object missing required field `{key}`")
    return record


def read_record[RecordType: msgspec.Struct](
    path: PathLike, record_type: type[RecordType], *, version: int, remedy: str
) -> RecordType:
    """Reads a versioned JSON file as a record.

    Args:
        path: The file.
        record_type: The record's class.
        version: The latest supported format version.
        remedy: The sentence that ends the error message for a corrupt file.

    Raises:
        InputError: If the file is unreadable, has a later version or does not match `record_type`.
    """
    content = read_versioned_json(path, version)
    try:
        return decode_record(content, record_type)
    except ValueError as error:
        raise InputError(f"{path} is corrupt: {error}. {remedy}") from None


def write_record(path: epath.Path, record: msgspec.Struct, *, version: int) -> None:
    """Atomically writes a record as a versioned JSON file.

    Args:
        path: The destination.
        record: The record.
        version: The format version to store.
    """
    write_json(path, {"version": version, **encode_record(record)})


def write_json(path: epath.Path, value: object, indent: int | None = 2) -> None:
    """Atomically writes a JSON file.

    Args:
        path: The destination.
        value: Any JSON-serializable value.
        indent: The indentation width, or None for a single line.
    """
    atomic.write_bytes(path, f"{json.dumps(value, indent=indent)}\n".encode())


def read_arrays(path: epath.Path) -> dict[str, np.ndarray]:
    """Returns the arrays of an .npz file by name.

    Args:
        path: A local or `gs://` file.

    Raises:
        InputError: If the file is corrupt or has another format.
    """
    try:
        return dict(np.load(io.BytesIO(path.read_bytes()), allow_pickle=False))
    except (zipfile.BadZipFile, EOFError, TypeError, ValueError) as error:
        raise InputError(f"{path} is corrupt, or is not an .npz file ({error}).") from None


def write_arrays(path: epath.Path, arrays: Mapping[str, Any]) -> None:
    """Atomically writes an .npz file.

    Args:
        path: The destination.
        arrays: Array-like values of any shape, by name.
    """
    with atomic.replace_file(path) as temporary_path, temporary_path.open("wb") as file:
        np.savez(file, **arrays)


def write_csv(path: epath.Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Atomically writes a CSV file. Text that a spreadsheet would evaluate gets a leading "'".

    Args:
        path: The destination.
        header: The column names.
        rows: The cells of each row.
    """
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerows([_escape_formula(cell) for cell in row] for row in (header, *rows))
    atomic.write_bytes(path, text.getvalue().encode(errors="backslashreplace"))


def unescape_formula(cell: str) -> str:
    """Removes the apostrophe that `write_csv` puts before text that looks like a formula.

    Args:
        cell: A cell of a CSV file.
    """
    return cell[1:] if cell[:1] == "'" and cell[1:].startswith(FORMULA_PREFIXES) else cell


def _escape_formula(cell: object) -> object:
    is_formula = isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES)
    return f"'{cell}" if is_formula else cell
