"""The transfer leases that were claimed lately, kept across restarts.

If the daemon crashes between a claim and the event that tells the sender, the sender takes its
transfer lease again after the restart. No one would claim it a second time, so the version would
stay until the sender exits. With this file, the daemon can tell the sender instead.

That is all that a missing claim costs, so the file has a fixed maximum size, and errors in writing
it are ignored. It is just a row of digests, so it needs no format number.
"""

import contextlib
import hashlib
import os

from shmtensor._os.handles import Handle

_NAME = "claims"
_DIGEST_BYTES = 12
_KEPT = 16_384  # at least; a sender comes back long before so many more are claimed


def _digest(version_id: str, lease_id: str) -> bytes:
    return hashlib.sha256(f"{version_id} {lease_id}".encode()).digest()[:_DIGEST_BYTES]


class Claims:
    """When the file has twice as many digests as it must keep, the older half is dropped."""

    def __init__(self, folder: Handle) -> None:
        self._folder = folder
        self._file: Handle | None = None
        data = b""
        with contextlib.suppress(OSError):
            self._file = Handle(os.open(_NAME, os.O_RDWR | os.O_CREAT, 0o600, dir_fd=folder.fd))
            data = os.pread(self._file.fd, 2 * _KEPT * _DIGEST_BYTES, 0)
        starts = range(0, len(data) - _DIGEST_BYTES + 1, _DIGEST_BYTES)
        self._digests = dict.fromkeys(data[start : start + _DIGEST_BYTES] for start in starts)

    def has(self, version_id: str, lease_id: str) -> bool:
        return _digest(version_id, lease_id) in self._digests

    def add(self, version_id: str, lease_id: str) -> None:
        digest = _digest(version_id, lease_id)
        if digest in self._digests:
            return
        if len(self._digests) >= 2 * _KEPT:
            self._digests = dict.fromkeys(list(self._digests)[-_KEPT:])
            self._write(b"".join(self._digests), 0)
        self._write(digest, len(self._digests) * _DIGEST_BYTES)
        self._digests[digest] = None

    def _write(self, data: bytes, offset: int) -> None:
        """A write at offset 0 replaces the whole file."""
        try:
            if self._file:
                os.pwrite(self._file.fd, data, offset)
                if not offset:
                    os.ftruncate(self._file.fd, len(data))
        except OSError:
            return

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(_NAME, dir_fd=self._folder.fd)
