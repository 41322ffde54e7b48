"""The daemon that a process below `run` uses."""

import functools
import time
from pathlib import Path

from shmtensor._hf import patching
from shmtensor._run.options import OPTIONS
from shmtensor._session.connection import Connection
from shmtensor._wire import address
from shmtensor.client import Client


def client() -> Client:
    """One whose daemon answers. The first call waits for it, for as long as `--wait` says."""
    while time.monotonic() < _deadline() and not address.is_served(_path()):
        time.sleep(0.05)
    return patching.connected(None)


def connection() -> Connection:
    """The same connection, which may not be open. This neither waits nor starts a daemon."""
    return patching.connection_at(_path())


def _path() -> Path:
    return address.given(None) or address.find()


@functools.cache
def _deadline() -> float:
    return time.monotonic() + OPTIONS.wait
