"""Tests background downloads to the cache."""

import errno
import itertools
from unittest import mock

from data_pipelines.storage import mirror


def test_downloads_stop_with_one_warning_when_disk_is_full(monkeypatch, caplog):
    download = mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    monkeypatch.setattr(mirror, "ensure_mirrored", download)
    failure_counter = itertools.count()
    for _ in range(2):  # Each call stands for a thread that has already started a download.
        mirror._mirror_queued_files(["gs://mock/a", "gs://mock/b"], failure_counter)
    assert download.call_count == 2
    assert len(caplog.records) == 1
