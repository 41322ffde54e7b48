"""A small file system for the daemon's runtime folder, which the run fills up now and then."""

import ctypes
import errno
import os
import time

_CLONE_NEWNS = 0x20000
_MS_REC_PRIVATE = 0x4000 | 0x40000
_SECONDS_FULL = 0.4

_libc = ctypes.CDLL(None)


class RuntimeFolder:
    """It is mounted for this process and its descendants alone, and so ends with them."""

    def __init__(self, folder):
        path = folder / "runtime"
        path.mkdir()
        self.can_fill = not (  # only root may mount
            _libc.unshare(_CLONE_NEWNS)
            or _libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC_PRIVATE), None)
            or _libc.mount(b"tmpfs", bytes(path), b"tmpfs", ctypes.c_ulong(0), b"size=16m")
        )
        self.address = path / "daemon"
        (path / "daemon.log").symlink_to(folder / "daemon.log")
        self.is_full = False
        self._path = path
        self._ballast = path / "ballast"
        self._until = 0  # when it last had room again, or will have

    def fill(self):
        self.is_full = True
        self._until = time.monotonic() + _SECONDS_FULL
        self.poll()

    def poll(self):
        """Take whatever the daemon has freed, or give all back when the time is up."""
        if not self.is_full:
            return
        if time.monotonic() > self._until:
            self._ballast.unlink(missing_ok=True)
            self.is_full = False
            self._until = time.monotonic()
            return
        with self._ballast.open("ab", buffering=0) as ballast:
            try:
                while True:
                    ballast.write(bytes(1 << 18))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise

    def was_full_since(self, moment):
        return self.is_full or self._until > moment

    def close(self):
        if self.can_fill:
            _libc.umount2(os.fsencode(self._path), 2)  # MNT_DETACH
