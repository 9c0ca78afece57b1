"""Type aliases for paths, JSON values and host arrays."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

PathLike = str | os.PathLike[str]
"""A local path or a gs:// URL."""

type JsonValue = bool | int | float | str | Sequence[JsonValue] | Mapping[str, JsonValue] | None
"""A value that `json.dumps` accepts."""

JsonObject = dict[str, JsonValue]
"""A JSON object."""

Arrays = dict[str, np.ndarray]
"""Host arrays by name, such as the contents of an .npz file."""

ArrayMapping = Mapping[str, np.ndarray]
"""A read-only `Arrays`."""

HostBatch = Any
"""A pytree of host arrays with a leading example axis."""
