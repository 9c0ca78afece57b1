"""Shortens XLA compilation, which is most of the tests' time, here and in every subprocess."""

import contextlib
import os

import jax

_DISABLE_OPTIMIZATIONS = "jax_disable_most_optimizations"


def disable_optimizations():
    """Turns LLVM's optimizations off, unless JAX_DISABLE_MOST_OPTIMIZATIONS is already set."""
    if _DISABLE_OPTIMIZATIONS.upper() not in os.environ:
        _set_jax_option(_DISABLE_OPTIMIZATIONS, True)


@contextlib.contextmanager
def enable_optimizations():
    """Compiles new programs as they are compiled for a user, in subprocesses too."""
    previous_value = jax.config.values[_DISABLE_OPTIMIZATIONS]
    _set_jax_option(_DISABLE_OPTIMIZATIONS, False)
    try:
        yield
    finally:
        _set_jax_option(_DISABLE_OPTIMIZATIONS, previous_value)


def share_compilation_cache(pytest_config):
    """Gives all xdist workers and subprocesses one cache, which stores every program.

    The cache is in pytest's cache directory unless JAX_COMPILATION_CACHE_DIR is set. It has no
    lock, since JAX's lock comes with a scan of all entries per write. A process that reads a partly
    written entry fails to decompress it, warns, and compiles the program itself.
    """
    if not (cache_directory := os.environ.get("JAX_COMPILATION_CACHE_DIR")):
        cache_directory = pytest_config.rootpath / pytest_config.getini("cache_dir") / "d" / "jax"
    _set_jax_option("jax_compilation_cache_dir", os.path.abspath(cache_directory))
    _set_jax_option("jax_persistent_cache_min_compile_time_secs", 0)


def _set_jax_option(name, value):
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)
