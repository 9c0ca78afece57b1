"""Tests atomic file replacement on a full disk."""

import errno
import os

import av
import pytest
from etils import epath

from data_pipelines.storage import atomic


@pytest.mark.parametrize("error_type", [OSError, av.error.OSError])
def test_replace_file_keeps_content_and_raises_original_error(tmp_path, error_type):
    (path := epath.Path(tmp_path, "out.mp4")).write_text("earlier")
    with pytest.raises(error_type, match=r"out\.mp4"), atomic.replace_file(path) as temporary_path:
        temporary_path.write_text("half")
        raise error_type(errno.ENOSPC, "No space left on device", str(temporary_path))
    assert os.listdir(tmp_path) == ["out.mp4"]
    assert path.read_text() == "earlier"
