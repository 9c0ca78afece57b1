"""An expiring lock in a bucket, which cannot otherwise detect that a lock's holder has died."""

import contextlib
import os
import secrets
import threading
import time
from typing import Self

import tensorstore
from etils import epath

from data_pipelines.common.errors import TransientError
from data_pipelines.common.logging import log
from data_pipelines.storage import filesystem

EXPIRY_SECONDS = 30.0
"""A lease that is not renewed for this long may be acquired by another process."""
_RENEWALS_PER_EXPIRY = 10


class Lease:
    """A context manager that acquires a lease and renews it in a background thread.

    Each write is conditional on the last observed generation, so host clocks need not agree.

    Attributes:
        is_locked: Whether this process held the lease at its last write.
    """

    def __init__(self, path: epath.Path, wait: bool) -> None:
        """Initializes the lease without acquiring it.

        Args:
            path: The `gs://` path of the lease object.
            wait: If False, entering raises TimeoutError when another process holds the lease.
        """
        _, _, bucket, self._object_name = str(path).split("/", 3)
        # Orbax selects the driver for checkpoints in the same way.
        driver = os.environ.get("TENSORSTORE_GCS_BACKEND") or (
            "gcs_grpc" if filesystem.is_zonal_bucket(str(path)) else "gcs"
        )
        self._store = tensorstore.KvStore.open({"driver": driver, "bucket": bucket}).result()
        self._path = path
        self._should_wait = wait
        self.is_locked = False
        self._token = secrets.token_hex(8).encode()
        self._release_event = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_until_released, daemon=True)

    def __enter__(self) -> Self:
        try:
            while not self._try_acquire():
                if not self._should_wait:
                    raise TimeoutError(f"{self._path} is held by another process.")
        except ValueError as error:  # TensorStore raises no other exception type.
            cause = str(error).partition(" [")[0]
            raise TransientError(f"{self._path.parent} cannot be written: {cause}") from None
        self._renewal_thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._release_event.set()
        self._renewal_thread.join()
        with contextlib.suppress(ValueError):  # If the deletion fails, the lease expires.
            self._write_if_unchanged(None)
        self.is_locked = False

    def _try_acquire(self) -> bool:
        result = self._store.read(self._object_name).result()
        self._generation = result.stamp.generation
        if result.state == "value":
            log.info(
                "Waiting up to %.0f s to see whether %s is still held.", EXPIRY_SECONDS, self._path
            )
            for _ in range(_RENEWALS_PER_EXPIRY):
                time.sleep(EXPIRY_SECONDS / _RENEWALS_PER_EXPIRY)
                result = self._store.read(self._object_name).result()
                if result.state != "value":
                    self._generation = result.stamp.generation
                    break
                if result.stamp.generation != self._generation:
                    return False
        return self._write_if_unchanged(self._token)

    def _renew_until_released(self) -> None:
        while self.is_locked and not self._release_event.wait(
            EXPIRY_SECONDS / _RENEWALS_PER_EXPIRY
        ):
            with contextlib.suppress(ValueError):  # The next write detects a lost lease.
                self._write_if_unchanged(self._token)

    def _write_if_unchanged(self, content: bytes | None) -> bool:
        """Writes the lease, or deletes it if `content` is None. Returns whether that succeeded."""
        stamp = self._store.write(self._object_name, content, if_equal=self._generation).result()
        if not stamp.generation:  # The client may have retried a write that had succeeded.
            result = self._store.read(self._object_name).result()
            stamp = result.stamp if result.value == self._token else stamp
        self.is_locked = bool(stamp.generation)
        self._generation = stamp.generation or self._generation
        return self.is_locked
