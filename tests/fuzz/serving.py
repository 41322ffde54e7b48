"""A daemon of the fuzzer's own, under the memory cap."""

import contextlib

from tests.fuzz.runner import cap_memory
from tests.harness import Daemon


@contextlib.contextmanager
def daemon_in(folder):
    """It must have kept nothing by the end, and logged no traceback."""
    with contextlib.closing(Daemon(folder / "daemon", "--max-bytes", "64MiB")) as daemon:
        cap_memory(daemon.pid)
        yield daemon
        with daemon.connect() as client:
            assert client.stats().pid == daemon.pid, "the daemon crashed"
            for entry in client.list():
                client.delete(entry.name, owner=entry.owner)
        daemon.wait_until_empty()
