"""What a failed run leaves in its folder, so that the cause can be found without another run."""

import contextlib
import os
import shutil
import signal
import time
from collections import deque
from datetime import datetime

import psutil

from shmtensor import ShmTensorError
from tests.chaos import processes

_EVENTS_KEPT = 10_000  # a few rounds


class History:
    def __init__(self):
        self._events = deque(maxlen=_EVENTS_KEPT)

    def note(self, *words):
        self._events.append((time.time(), words))

    def save(self, folder, daemon):
        """Call it while the processes still live."""
        with (folder / "history.log").open("w") as log:
            for moment, words in self._events:
                print(datetime.fromtimestamp(moment), *words, file=log)  # as in the daemon's log
        _log_stacks(folder, os.getpid(), spared=daemon.process.pid)
        with contextlib.suppress(OSError):  # the daemon may be changing it
            shutil.copytree(daemon.address / "state", folder / "state")
        with (folder / "entries.log").open("w") as log:
            try:
                with daemon.connect(timeout=5) as client:
                    print(client.stats(), *client.list(all=True), sep="\n", file=log)
            except ShmTensorError as error:
                print(error, file=log)


def _log_stacks(folder, parent, spared):
    """Of each actor and each of its workers, one after another."""
    for child in processes.children(parent):
        if child.pid != spared:
            with (folder / "actors.log").open("a") as log:
                print(f"\npid {child.pid}, a child of {parent}:", file=log)
            child.signal(signal.SIGUSR1)
            time.sleep(0.05)
            with contextlib.suppress(psutil.NoSuchProcess):
                _log_stacks(folder, child.pid, spared)
