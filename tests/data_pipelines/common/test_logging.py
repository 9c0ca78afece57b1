"""Tests progress output when standard error is redirected."""

import sys

from data_pipelines.common.logging import log, make_progress_bar, show_progress


def test_progress_bars_write_plain_lines_when_redirected(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    show_progress()
    with make_progress_bar("Outer", 2, "step") as outer_bar:
        for _ in make_progress_bar("Inner", 3, "video", iterable=range(3)):
            pass
        log.warning("A warning.")
        outer_bar.update(2)
    output = capsys.readouterr().err
    assert output.replace("\n", "").isprintable()
    assert [line.partition(" [")[0].split() for line in output.splitlines()] == [
        ["Outer:", "0%", "0/2"],
        ["Inner:", "0%", "0/3"],
        ["Inner:", "100%", "3/3"],
        ["A", "warning."],
        ["Outer:", "100%", "2/2"],
    ]


def test_progress_bar_is_silent_by_default(capsys):
    with make_progress_bar("Outer", 2, "step") as bar:
        bar.update(2)
    assert not capsys.readouterr().err
