"""Tests the default compilation cache. Other tests use `tests.helpers.compilation_cache`."""

import os
import subprocess
import sys

from data_pipelines.storage import cache

COMPILE_SCRIPT = """
import jax
from vidjax.runtime import backend

backend.MIN_CACHED_COMPILE_SECONDS = 0
backend.enable_compilation_cache()
print(jax.jit(lambda value: 2 * value)(21))
"""


def test_default_cache_is_in_vidjax_cache_and_rebuilds_truncated_entries(tmp_path):
    environment = os.environ | {"VIDJAX_CACHE": str(tmp_path)}
    del environment["JAX_COMPILATION_CACHE_DIR"]
    del environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"]
    command = [sys.executable, "-c", COMPILE_SCRIPT]
    assert subprocess.check_output(command, env=environment) == b"42\n"
    entry_paths = list((tmp_path / "compiled").iterdir())
    assert entry_paths
    for path in entry_paths:
        os.truncate(path, path.stat().st_size // 2)
    process = subprocess.run(command, env=environment, capture_output=True, check=True)
    assert process.stdout == b"42\n"
    assert b"compilation cache" not in process.stderr
    assert all(map(cache.read_entry, entry_paths))
