"""The stored checksum, and the deletion of old checkpoints."""

import contextlib
import itertools
import os
import shutil
import zlib

import numpy as np
import pytest
from etils import epath
from google.api_core.exceptions import ServiceUnavailable
from requests.exceptions import ProxyError

from data_pipelines.common.errors import TransientError
from data_pipelines.storage import filesystem
from tests.helpers import toy_method
from vidjax.runs import checkpoints
from vidjax.runs.checksums import compute_checksum
from vidjax.runs.run_directory import RunDirectory


def list_files(directory):
    return sorted(path for path in directory.rglob("*") if path.is_file())


def test_checksum_is_crc32_of_sorted_paths_and_bytes():
    arrays = {"params.w": np.uint8([[1, 2], [3, 4]]).T, "params.b": np.array(5, np.uint8)}
    assert compute_checksum(arrays) == zlib.crc32(b"params.b\x05params.w\x01\x03\x02\x04")


def test_old_checkpoint_is_truncated_before_deletion_unless_hard_linked(tmp_path):
    workdir = tmp_path / "run"
    toy_method.train(workdir, steps=2, checkpoint_every=1, eval__final=False)
    backup = shutil.copytree(workdir / "checkpoints/1", tmp_path / "backup", copy_function=os.link)
    expected = [path.read_bytes() for path in list_files(backup)]
    # An open descriptor keeps a deleted file's content, as Drive's trash does.
    with max(list_files(workdir / "checkpoints/2"), key=os.path.getsize).open("rb") as deleted:
        toy_method.train(workdir, steps=4, checkpoint_every=1, eval__final=False)
        assert deleted.read() == b""
    assert sorted(os.listdir(workdir / "checkpoints")) == ["3", "4"]
    assert [path.read_bytes() for path in list_files(backup)] == expected


@pytest.mark.parametrize("error", [ProxyError(), ServiceUnavailable("down")])
def test_read_checkpoint_item_raises_transient_error_when_any_request_fails(
    bucket, monkeypatch, error
):
    bucket.latency = 0
    run_directory = RunDirectory(epath.Path("gs://mock/run"))
    bucket.put("run/config.json", b"")
    with checkpoints.open_saver(run_directory) as saver:
        saver.save(1, {name: {"x": np.arange(3)} for name in checkpoints.ITEM_NAMES})
    client = filesystem.fsspec_backend.fs("gs://mock")
    send_request = client._request

    async def fail_after_limit(*args, **kwargs):
        if next(request_counter) >= request_limit:
            raise error
        return await send_request(*args, **kwargs)

    monkeypatch.setattr(client, "_request", fail_after_limit)
    for request_limit in range(100):  # noqa: B007
        request_counter = itertools.count()
        client.invalidate_cache()
        with contextlib.suppress(TransientError):
            item = checkpoints.read_checkpoint_item(run_directory, 1, "model")
            break
    assert request_limit > 0
    assert item["x"].tolist() == [0, 1, 2]
