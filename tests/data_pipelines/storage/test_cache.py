"""Tests of cache entries that are computed on first use."""

import os

import numpy as np
import pytest

from data_pipelines.storage import cache


@pytest.fixture(autouse=True)
def use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VIDJAX_CACHE", str(tmp_path))


def test_ensure_files_creates_only_missing_files():
    requested_names = []

    def create_files(directory, names):
        requested_names.append(names)
        for name in names:
            (directory / name).touch()

    directory = cache.ensure_files("entry", ["a", "b"], create_files)
    cache.ensure_files("entry", ["a", "b"], create_files)
    (directory / "b").unlink()
    cache.ensure_files("entry", ["a", "b"], create_files)
    assert requested_names == [["a", "b"], ["b"]]


def test_array_cache_stores_one_file_per_key(tmp_path):
    array_cache = cache.ArrayCache("features", "model")
    array_cache.write_array("abcd", np.arange(3))
    assert array_cache.find_missing_keys(["abcd", "abce"]) == ["abce"]
    assert np.load(tmp_path / "features/1-model/ab/abcd.npy").tolist() == [0, 1, 2]


CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[:-1],
    "zero-filled": lambda content: bytes(len(content)),
    "bit flip": lambda content: content[:-6] + bytes([content[-6] ^ 1]) + content[-5:],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_find_missing_keys_includes_corrupt_entry(corruption):
    array_cache = cache.ArrayCache("features", "model")
    array_cache.write_array("abcd", np.arange(3))
    path = array_cache.get_path("abcd")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    assert array_cache.find_missing_keys(["abcd"]) == ["abcd"]


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("corrupt_name", ["a", ".versions"])
def test_ensure_files_recreates_corrupt_file(corruption, corrupt_name):
    created_names = []

    def create_files(directory, names):
        created_names.extend(names)
        for name in names:
            (directory / name).write_bytes(b"the content")
            os.utime(directory / name, (1, 1))  # Independent of the clock's resolution.

    path = cache.ensure_files("entry", ["a"], create_files) / corrupt_name
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    directory = cache.ensure_files("entry", ["a"], create_files)
    assert created_names == ["a", "a"]
    assert (directory / "a").read_bytes() == b"the content"
