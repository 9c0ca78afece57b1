"""Tests that heap trimming bounds the resident memory of a sequence of steps."""

import platform
import subprocess
import sys

import pytest

TEMP_BYTES = 2**27
MEASUREMENT_SCRIPT = f"""
import numpy as np, psutil
from vidjax.runtime.malloc import retain_freed_memory
from vidjax.runtime.heap_trimming import add_heap_trimming

retain_freed_memory()
blocks = [np.empty({TEMP_BYTES}, np.uint8) for _ in range(12)]
# Each step writes to a new block and frees it.
step = add_heap_trimming(lambda: blocks.pop(0).fill(1), {TEMP_BYTES})
initial_bytes = psutil.Process().memory_info().rss
growth_bytes = []
while blocks:
    step()
    growth_bytes.append(psutil.Process().memory_info().rss - initial_bytes)
print(max(growth_bytes))
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="requires glibc's allocator")
def test_heap_trimming_bounds_resident_memory_growth():
    peak_growth_bytes = int(subprocess.check_output([sys.executable, "-c", MEASUREMENT_SCRIPT]))
    assert peak_growth_bytes < 5 * TEMP_BYTES
