"""Tests the command line when standard output or standard error is a file."""

import contextlib
import os

import pytest

from vidjax.cli import main


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="requires /dev/full")
def test_main_prints_one_message_when_stdout_is_full(capsys):
    with open("/dev/full", "w") as full_file, contextlib.redirect_stdout(full_file):
        assert main(["recipes"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert message.startswith("vidjax: Standard output: No space left on device. Free some space.")


def test_usage_error_has_no_escape_codes_when_help_is_colored(capsys, monkeypatch):
    monkeypatch.setenv("PYTHON_COLORS", "1")  # As if only standard output were a terminal.
    assert main(["predict"]) == 2
    assert capsys.readouterr().err.endswith("See `vidjax predict --help`.\n")
