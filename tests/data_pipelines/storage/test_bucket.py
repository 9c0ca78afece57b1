"""Tests atomic writes, listing caches, permissions, failures and leases in a mock bucket."""

from unittest import mock

import pytest
import requests
import tensorstore
from gcsfs.extended_gcsfs import ExtendedGcsFileSystem
from google.api_core import exceptions as api_exceptions
from google.cloud import storage_control_v2

from data_pipelines.common.errors import InputError, TransientError
from data_pipelines.storage import atomic, filesystem, lease, locks, outputs, paths, serialization
from data_pipelines.storage.paths import to_absolute_path
from vidjax.runtime.exit_status import get_exit_status


@pytest.fixture
def client():
    return filesystem.fsspec_backend.fs("gs://mock")


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 1.0)


def test_client_is_default_class_and_opens_no_grpc_channel(bucket, client):
    serialization.write_arrays(to_absolute_path("gs://mock/run/a.npz"), {"x": [1]})
    assert not filesystem.is_zonal_bucket("gs://mock/run")
    assert type(client) is ExtendedGcsFileSystem
    assert client._storage_control_client is client._grpc_client is None


@pytest.mark.parametrize("status", [401, 403])
def test_storage_functions_need_no_buckets_get_permission(bucket, monkeypatch, status):
    monkeypatch.setattr(bucket, "bucket_get_status", status)
    paths._check_bucket.cache_clear()
    with outputs.lock_output_directory(to_absolute_path("gs://mock/run"), ".marker", wait=False):
        serialization.write_json(to_absolute_path("gs://mock/run/a.json"), [1])
    assert filesystem.is_dir("gs://mock")
    assert not outputs.is_empty_directory(to_absolute_path("gs://mock"))
    assert serialization.read_json("gs://mock/run/a.json") == [1]
    assert not bucket.requests["bucket"]


def test_read_bytes_succeeds_when_listing_is_denied(bucket, monkeypatch):
    bucket.put("a.mp4", b"video")
    monkeypatch.setattr(bucket, "forbidden", "maxResults")
    paths._check_bucket.cache_clear()
    assert filesystem.read_bytes(to_absolute_path("gs://mock/a.mp4")) == b"video"


def test_is_empty_directory_ignores_placeholder_object(bucket):
    bucket.put("run/", b"")
    directory = to_absolute_path("gs://mock/run")
    assert outputs.is_empty_directory(directory)
    bucket.put("run/run", b"")
    assert filesystem.list_children(directory) == [directory / "run"]
    assert not outputs.is_empty_directory(directory)
    assert not outputs.is_empty_directory(directory / "run")


@pytest.mark.parametrize(
    "operation",
    [
        serialization.read_json,
        filesystem.read_bytes,
        outputs.is_empty_directory,
        lambda path: path.exists(),
        lambda path: atomic.write_bytes(path, b""),
    ],
)
def test_exit_status_is_1_when_bucket_returns_502(bucket, client, monkeypatch, operation):
    path = to_absolute_path("gs://mock/run/a.json")
    monkeypatch.setattr(bucket, "forbidden", "mock")
    monkeypatch.setattr(bucket, "forbidden_status", 502)
    monkeypatch.setattr("gcsfs.retry.is_retriable", lambda _: False)
    with pytest.raises((TransientError, requests.exceptions.ProxyError)) as error_info:
        operation(path)
    status = get_exit_status(error_info.value)
    assert status.code == 1
    assert "ProxyError" in status.message


@pytest.mark.parametrize(
    "error",
    [
        api_exceptions.ServiceUnavailable("down"),
        api_exceptions.ResourceExhausted("RESOURCE_EXHAUSTED"),
        api_exceptions.RetryError("timeout", cause=None),
    ],
)
def test_exit_status_is_1_when_grpc_request_fails(error):
    assert get_exit_status(error).code == 1


@pytest.mark.parametrize(("location_type", "driver"), [("zone", "gcs_grpc"), ("region", "gcs")])
def test_lease_selects_driver_by_storage_layout(client, monkeypatch, location_type, driver):
    control_client = mock.AsyncMock()
    layout = storage_control_v2.StorageLayout(location_type=location_type)
    control_client.get_storage_layout.return_value = layout
    monkeypatch.setattr(client, "_storage_control_client", control_client)
    monkeypatch.setattr(client, "_serves_control_api", lambda: True)
    monkeypatch.setattr(client, "_storage_layout_cache", {})
    monkeypatch.delenv("TENSORSTORE_GCS_BACKEND")
    store_future = tensorstore.KvStore.open("memory://")
    with mock.patch.object(lease, "tensorstore") as mock_tensorstore:
        mock_tensorstore.KvStore.open.return_value = store_future
        with locks.lock_directory(to_absolute_path("gs://mock/run"), wait=False) as lock:
            assert lock.is_locked
    mock_tensorstore.KvStore.open.assert_called_once_with({"driver": driver, "bucket": "mock"})


def test_bucket_writes_are_atomic(bucket):
    directory = to_absolute_path("gs://mock/a b")
    serialization.write_json(directory / "é.json", {"a": 1})
    serialization.write_arrays(directory / "large.npz", {"x": bytearray(12 << 20)})
    with pytest.raises(KeyError), atomic.replace_file(directory / "cut") as temporary_path:
        temporary_path.write_bytes(b"half")
        raise KeyError
    assert sorted(bucket.get_contents("a b")) == ["large.npz", "é.json"]
    assert serialization.read_json(directory / "é.json") == {"a": 1}
    assert serialization.read_arrays(directory / "large.npz")["x"].size == 12 << 20


def test_invalidate_listings_refreshes_list_names(bucket):
    bucket.put("run/a", b"")
    assert filesystem.list_names("gs://mock/run") == ["a"]
    bucket.put("run/b", b"")
    filesystem.invalidate_listings("gs://mock")
    assert filesystem.list_names("gs://mock/run") == ["a", "b"]


def test_invalidate_listings_refreshes_epath_iterdir(bucket):
    bucket.put("run/a", b"")
    directory = to_absolute_path("gs://mock/run")
    assert [path.name for path in directory.iterdir()] == ["a"]
    bucket.put("run/b", b"")
    filesystem.invalidate_listings(directory)
    assert [path.name for path in directory.iterdir()] == ["a", "b"]


@pytest.mark.parametrize(
    ("path", "message"),
    [("gs://typo/run", "gs://typo cannot be reached"), ("https://127.0.0.1/a.mp4", "neither")],
)
def test_to_absolute_path_raises_input_error_when_url_is_invalid(path, message):
    with pytest.raises(InputError, match=message) as error_info:
        to_absolute_path(path)
    assert not isinstance(error_info.value, TransientError)


def test_to_absolute_path_raises_transient_error_when_connection_fails(monkeypatch):
    def raise_connection_reset(*_, **__):
        raise ConnectionResetError("reset")

    monkeypatch.setattr(filesystem.fsspec_backend.fs("gs://mock"), "call", raise_connection_reset)
    with pytest.raises(TransientError, match="gs://down cannot be reached"):
        to_absolute_path("gs://down/run")


def test_lease_is_exclusive_and_deleted_on_release(bucket, short_lease):
    directory = to_absolute_path("gs://mock/run")
    with locks.lock_directory(directory, wait=False) as lock:
        with pytest.raises(TimeoutError), locks.lock_directory(directory, wait=False):
            pass
        assert lock.is_locked
    assert not bucket.objects


def test_lease_expires_when_not_renewed(bucket, short_lease):
    bucket.put("run/.vidjax-lock", b"held")
    with locks.lock_directory(to_absolute_path("gs://mock/run"), wait=False) as lock:
        assert lock.is_locked


def test_lease_unlocks_without_deleting_when_taken_over(bucket, short_lease):
    with locks.lock_directory(to_absolute_path("gs://mock/run"), wait=False) as lock:
        bucket.put("run/.vidjax-lock", b"another's")
        lock._renewal_thread.join(30)
        assert not lock.is_locked
    assert bucket.get_contents("run") == {".vidjax-lock": b"another's"}
