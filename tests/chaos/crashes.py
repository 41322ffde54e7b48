"""kill -9 of the serving process: at once, or just as it next changes one of its files."""

import contextlib
import fcntl
import os
import signal
import time

from tests.chaos import processes

_CHANGES = {
    "created a file": fcntl.DN_CREATE,
    "wrote to a file": fcntl.DN_MODIFY,
    "renamed a file": fcntl.DN_RENAME,
    "removed a file": fcntl.DN_DELETE,
}
_LONGEST_WAIT = 0.3


class Crashes:
    def __init__(self, daemon, random):
        self._daemon, self._random = daemon, random
        self._past = []  # when each was begun, and when it was over
        self._victim = self._folder = None

    def serving(self):
        """None while a crash is under way, or no process has taken over yet."""
        return None if self._victim else next(iter(processes.children(self._pid)), None)

    @property
    def _pid(self):
        return self._daemon.process.pid

    @property
    def under_way(self):
        return self._victim is not None

    def begin(self, victim):
        self._victim, self._began, self._moment = victim, time.monotonic(), "at once"
        if self._random.random() < 0.7:
            with contextlib.suppress(OSError):  # a kernel without dnotify
                self._kill_on(self._random.choice(list(_CHANGES)))
                return
        victim.signal(signal.SIGKILL)

    def _kill_on(self, change):
        """The kernel sends the signal from within the system call, so the moment is exact."""
        folders = [self._daemon.address / "state", self._daemon.data_dir]
        folders += self._daemon.shm_dir.iterdir()
        self._folder = os.open(self._random.choice(folders), os.O_RDONLY)
        fcntl.fcntl(self._folder, fcntl.F_SETOWN, self._victim.pid)
        if not self._victim.is_dead():  # so the owner is that process, whoever gets its pid later
            fcntl.fcntl(self._folder, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self._folder, fcntl.F_NOTIFY, _CHANGES[change])
            self._moment = f"as it {change}"

    def poll(self):
        """When the victim died, if it just has."""
        if self._victim and self._victim.is_dead():
            if self._folder is not None:
                os.close(self._folder)
            self._victim = self._folder = None
            self._past.append((self._began, time.monotonic()))
            return self._moment
        if self._victim and time.monotonic() > self._began + _LONGEST_WAIT:
            self._moment = "at once"
            self._victim.signal(signal.SIGKILL)
        return None

    def __len__(self):
        return len(self._past)

    def since(self, moment):
        """The age of the first crash that may have come after `moment`, or 0."""
        began = [began for began, ended in self._past if ended > moment]
        began += [self._began] if self._victim else []
        return time.monotonic() - began[0] if began else 0
