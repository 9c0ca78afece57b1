"""Reads the labels of retrieval benchmarks, and reads and writes results in ViSiL's format."""

import io
import itertools
import json
import math
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Collection, Iterator
from typing import Any

from etils import epath

from data_pipelines.common.errors import InputError, TransientError
from data_pipelines.discovery.id_path_list import parse_id_lines
from data_pipelines.storage import atomic, filesystem, serialization
from data_pipelines.storage.limits import MAX_RESULTS_BYTES, check_file_size, read_list_file

RetrievalResults = dict[str, dict[str, float]]
"""`{query id: {video id: score}}`."""

_ALLOWED_PICKLE_MODULES = "builtins", "__builtin__", "collections"
_ALLOWED_PICKLE_CLASSES = {"set": set, "frozenset": frozenset, "OrderedDict": OrderedDict}
_MAX_ITEMS_PER_BYTE = 100
_MAX_NESTING_DEPTH = 5
_PREFIX_BYTES = 1024
_RESULTS_TRAILER = b" \t \t\n"
"""JSON parsers ignore it. The benchmarks' scripts would read an additional key as a query."""


def is_results_file(path: str) -> bool:
    """Returns whether a file starts like a JSON object.

    Args:
        path: The file to inspect. A byte order mark and leading whitespace are ignored.
    """
    prefix = filesystem.read_range(path, 0, _PREFIX_BYTES)
    return prefix.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{")


def read_results(path: str) -> RetrievalResults:
    """Reads and validates retrieval results, preserving their order.

    Args:
        path: A JSON file of the form `{query id: {video id: score}}`.
    """
    results = serialization.read_json(check_file_size(path, MAX_RESULTS_BYTES))
    for query, scores in results.items():
        if not isinstance(scores, dict):
            raise InputError(f"In {path}, query '{query}' must map to an object of video scores.")
        for video, score in scores.items():
            if type(score) not in (int, float) or not -math.inf <= score <= math.inf:
                raise InputError(
                    f"In {path}, the score of query '{query}' and video '{video}' is not a number."
                )
    return results


def write_results_file(path: epath.Path, results: RetrievalResults) -> None:
    """Atomically writes retrieval results, followed by whitespace that identifies the file.

    Args:
        path: The .json file to write.
        results: The scores.
    """
    atomic.write_bytes(path, json.dumps(results).encode() + _RESULTS_TRAILER)


def is_replaceable_results_file(path: epath.Path, indexed_ids: Collection[str]) -> bool:
    """Returns whether a file is an earlier output of `vidjax.write_results`.

    Any table of numbers has the structure of results. A file without the trailer, as release 0.1.0
    wrote, must therefore match that release's formatting and score a video of the index.

    Args:
        path: An existing file.
        indexed_ids: The ids of the videos in the index that is searched.
    """
    if not is_results_file(str(path)):
        return False
    trailer_offset = max(path.stat().length - len(_RESULTS_TRAILER), 0)
    if filesystem.read_range(path, trailer_offset, len(_RESULTS_TRAILER)) == _RESULTS_TRAILER:
        return True
    try:
        results = read_results(str(path))
    except TransientError:
        raise
    except InputError:
        return False
    return (
        not set(indexed_ids).isdisjoint(itertools.chain.from_iterable(results.values()))
        and all(type(score) is float for scores in results.values() for score in scores.values())
        and filesystem.read_bytes(path) == f"{json.dumps(results)}\n".encode()
    )


def read_labels(path: str) -> Any:
    """Reads a benchmark's labels as JSON values, without running code from a pickle.

    Args:
        path: A JSON file or a pickle. A file with any other extension is read as a list of the
            available videos, and returned as `{"database": ids}`.
    """
    filesystem.check_exists("labels file", path)
    if not path.lower().endswith((".json", ".pickle", ".pkl", ".pk")):
        return {"database": [video_id for _, video_id, _ in parse_id_lines(read_list_file(path))]}
    if path.lower().endswith(".json"):
        return serialization.read_json(check_file_size(path))
    content = filesystem.read_bytes(check_file_size(path))
    try:
        # The unpickler would allocate as much memory as a corrupt length or memo index requests.
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
                raise pickle.UnpicklingError("corrupt memo index")
        item_budget = itertools.repeat(True, _MAX_ITEMS_PER_BYTE * len(content))
        return _to_json_value(_RestrictedUnpickler(io.BytesIO(content)).load(), item_budget)
    except Exception as error:  # A corrupt pickle can raise many types of exception.
        raise InputError(f"{path} is not a pickle of plain data ({error}).") from None


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves only three container classes, since a pickle can call any global that it names."""

    def find_class(self, module: str, name: str) -> type:
        if module not in _ALLOWED_PICKLE_MODULES or name not in _ALLOWED_PICKLE_CLASSES:
            raise pickle.UnpicklingError(f"it references {module}.{name}")
        return _ALLOWED_PICKLE_CLASSES[name]


def _to_json_value(value: object, item_budget: Iterator[bool], depth: int = 0) -> object:
    """Converts containers. `item_budget` bounds the exponential expansion of shared references."""
    if depth > _MAX_NESTING_DEPTH or not next(item_budget, False):
        raise pickle.UnpicklingError("it is nested too deeply or expands to too many items")
    if isinstance(value, dict):
        return {
            str(key): _to_json_value(item, item_budget, depth + 1) for key, item in value.items()
        }
    if isinstance(value, list | tuple | set | frozenset):
        return [_to_json_value(item, item_budget, depth + 1) for item in value]
    return value
