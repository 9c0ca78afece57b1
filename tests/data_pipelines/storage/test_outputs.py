"""Tests of the overwrite check for output files and directories."""

import os

import pytest
from etils import epath

from data_pipelines.common.errors import InputError
from data_pipelines.storage import outputs


def check_table_path(path):
    return outputs.check_output_file(
        path,
        description="a table",
        suffixes=[".csv"],
        is_replaceable=lambda file: file.read_text() == "table",
        parameter_name="out",
    )


def check_index_directory(directory):
    outputs.check_output_directory(
        epath.Path(directory),
        description="an index",
        is_replaceable=lambda path: (path / "manifest").exists(),
        marker_name=".marker",
    )


@pytest.mark.parametrize("name", ["earlier.csv", "new.CSV", "missing/new.csv"])
def test_check_output_file_returns_path_when_absent_or_replaceable(tmp_path, name):
    (tmp_path / "earlier.csv").write_text("table")
    assert check_table_path(tmp_path / name) == epath.Path(tmp_path, name)


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("new.txt", "expected a file with the suffix .csv"),
        ("directory.csv", "expected a file with the suffix .csv"),
        ("unrelated.csv", "is not a table. Move it, or choose another `out`"),
        ("unrelated.csv/new.csv", "unrelated.csv exists, and is not a directory"),
    ],
)
def test_check_output_file_raises_when_path_is_not_replaceable(tmp_path, name, expected_message):
    (tmp_path / "directory.csv").mkdir()
    (tmp_path / "unrelated.csv").write_text("notes")
    with pytest.raises(InputError, match=expected_message):
        check_table_path(tmp_path / name)


@pytest.mark.parametrize("names", [[], [".hidden"], [".marker", "shard"], ["manifest", "shard"]])
def test_check_output_directory_passes_when_empty_or_earlier_output(tmp_path, names):
    for name in names:
        (tmp_path / name).touch()
    check_index_directory(tmp_path)


@pytest.mark.parametrize("name", ["", "unrelated"])
def test_check_output_directory_raises_when_path_has_unrelated_content(tmp_path, name):
    (tmp_path / "unrelated").touch()
    with pytest.raises(InputError, match="is not an index"):
        check_index_directory(tmp_path / name)


def test_check_output_names_raises_only_when_a_new_name_exists(tmp_path):
    directory = epath.Path(tmp_path)
    (directory / "unrelated").touch()
    outputs.check_output_names(directory, ["new"], description="an export")
    with pytest.raises(InputError, match="unrelated exists, and is not an export"):
        outputs.check_output_names(directory, ["new", "unrelated"], description="an export")


def test_check_output_file_returns_target_when_path_is_symbolic_link(tmp_path):
    (tmp_path / "earlier.csv").write_text("table")
    (tmp_path / "link.csv").symlink_to("earlier.csv")
    assert check_table_path(tmp_path / "link.csv") == epath.Path(tmp_path, "earlier.csv")


@pytest.mark.parametrize("create_path", [os.mkfifo, lambda path: path.symlink_to("missing.csv")])
def test_check_output_file_raises_when_path_is_not_a_regular_file(tmp_path, create_path):
    create_path(tmp_path / "out.csv")
    with pytest.raises(InputError, match="is not a table"):
        check_table_path(tmp_path / "out.csv")


def test_check_output_file_raises_when_directory_is_read_only(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # Permissions do not apply to root.
    with pytest.raises(InputError, match="is not writable"):
        check_table_path(tmp_path / "missing" / "out.csv")
