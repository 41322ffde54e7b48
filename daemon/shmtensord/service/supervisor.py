"""Plays systemd's part where there is none: holds the sockets and the fd store, and restarts.

It does nothing else, so that nothing a client sends can crash it.
"""

import logging
import math
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from shmtensor._os import handles, libc
from shmtensor._os.handles import Handle
from shmtensord.net.listeners import NOTIFY_SOCKET, Listeners
from shmtensord.service import manager

log = logging.getLogger("shmtensord")

_SPARE_FDS = 32  # of our limit, which the store leaves for our own use
_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGHUP)

# Waking for each notice would cost a small `put` more than its copy does. So after one, others may
# gather for this many seconds, unless `Manager.hurry` is called. An fd that waits in the socket is
# as safe from a crash as one in the store.
_GATHERING = 0.005

# A serving process that crashes before it has been ready for _SHORT_LIFE seconds had a short life.
# After _PROMPT_RESTARTS of those in a row, each restart waits twice as long as the one before.
_SHORT_LIFE = 2.0
_PROMPT_RESTARTS = 10
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 4.0  # less than a client's default timeout


def stop_signals() -> list[signal.Signals]:
    """Leaves out those that this process ignores, as it does SIGHUP under nohup."""
    heeded = [each for each in _TERMINAL_SIGNALS if signal.getsignal(each) != signal.SIG_IGN]
    return [signal.SIGTERM, *heeded]


def leave_terminal_signals_to_supervisor() -> None:
    """Ignore SIGINT and SIGHUP in a serving process, so that a stray one costs no entries.

    A terminal sends them to the supervisor too, which then stops this process with SIGTERM.
    """
    for number in _TERMINAL_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _pauses() -> Iterator[float]:
    """How long to wait after each crash of a run."""
    yield from [0.0] * _PROMPT_RESTARTS
    pause = _FIRST_PAUSE
    while True:
        yield pause
        pause = min(2 * pause, _LONGEST_PAUSE)


def _ending(status: int) -> str:
    """How a process ended, in words for the log."""
    try:
        return signal.Signals(-status).name if status < 0 else f"status {status}"
    except ValueError:  # most realtime signals have no name
        return f"signal {-status}"


class Supervisor:
    """Runs one serving process after another, until a full stop.

    The first is a fork that calls `serve`. Each later one is a new interpreter, given `argv`.
    """

    def __init__(self, listeners: Listeners, serve: Callable[[], int], argv: Sequence[str]) -> None:
        self._listeners = listeners
        self._serve = serve
        self._argv = argv
        self._outer = manager.Manager()  # such as a systemd unit with no fd store
        self._notices = listeners.bind(NOTIFY_SOCKET, socket.SOCK_DGRAM, None)
        self._wake, self._waker = socket.socketpair()  # through which a signal ends `_sleep`
        # A shell script starts a background job with SIGINT ignored, yet may stop it with one.
        self._stop_signals = {signal.SIGINT, *stop_signals()}
        self._stored: dict[str, Handle] = {}  # the fd store, by name
        self._ready_at = math.inf  # when the present serving process said that it was ready
        self._has_served = False
        self._stopping = False

    def run(self) -> int:
        """Returns the status with which the supervisor should exit."""
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in self._stop_signals:
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        status = self._one_life(first=True)
        pauses = _pauses()
        while self._should_restart(status):
            asked = status == manager.EXIT_RESTART
            if asked or time.monotonic() - self._ready_at >= _SHORT_LIFE:
                pauses = _pauses()
            if not asked:
                self._back_off(status, next(pauses))
            # Even after a stop signal, since only a serving process can tidy up its files.
            status = self._one_life(first=False)
        if status not in (0, manager.EXIT_CONFIGURATION):  # with those, it removed the sockets
            self._listeners.close()
        return 0 if self._stopping else abs(status)

    def _should_restart(self, status: int) -> bool:
        """Once any process has served, we never give up, since the store may hold entries."""
        self._has_served |= status == manager.EXIT_RESTART or self._ready_at < math.inf
        failed_to_start = status > 0 and not self._has_served
        if not status or failed_to_start or self._stopping:
            return False
        return self._listeners.are_reachable()

    def _back_off(self, status: int, pause: float) -> None:
        when = f" in {pause:g} s, since it keeps crashing" if pause else ""
        log.error("the serving process ended with %s, and is restarted%s", _ending(status), when)
        deadline = time.monotonic() + pause
        while not self._stopping:
            left = deadline - time.monotonic()
            if left <= 0:
                break
            self._sleep(left)

    def _one_life(self, first: bool) -> int:
        """Run a serving process. Returns its exit status, or minus the signal that killed it."""
        self._ready_at = math.inf
        told = False  # to stop
        try:
            pid = self._spawn(first)
        except OSError as error:  # what killed the last one may have left no memory or pids
            log.error("cannot start a serving process: %s", error)
            return 1
        while True:
            if self._stopping and not told:
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGCONT)  # if it is suspended, it would never act on that
                told = True
            ended, status = os.waitpid(pid, os.WNOHANG)
            # Also after its death: it may have stored an fd just before.
            is_busy = self._read_notices()
            if ended:
                return os.waitstatus_to_exitcode(status)
            if is_busy:
                self._sleep(_GATHERING)
            else:
                self._sleep(None, self._notices)

    def _sleep(self, seconds: float | None, *sockets: socket.socket) -> None:
        """Ends early for a signal, or when one of the sockets can be read."""
        if self._wake in select.select([self._wake, *sockets], [], [], seconds)[0]:
            self._wake.recv(4096)

    def _read_notices(self) -> bool:
        """Store and discard fds as asked, and pass other notices on. False if there were none."""
        found_any = False
        while True:
            packet = handles.receive(self._notices)
            if not packet:
                return found_any
            found_any = True
            fields = dict(line.partition("=")[::2] for line in packet.data.decode().splitlines())
            if "FDSTORE" in fields and packet.handles:
                self._stored[fields["FDNAME"]] = packet.handles[0]
            elif "FDSTOREREMOVE" in fields:
                self._stored.pop(fields["FDNAME"], None)
            else:
                if "READY" in fields:
                    self._ready_at = time.monotonic()
                self._outer.tell(packet.data.decode())

    def _spawn(self, first: bool) -> int:
        """Start a serving process, and return its pid."""
        supervisor = os.getpid()
        # The child starts with our handlers, which would swallow a stop signal. So the signals are
        # blocked across the fork, and the child unblocks them once it has its own handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, self._stop_signals)
        try:
            pid = os.fork()
            if pid:
                return pid
        finally:
            if os.getpid() == supervisor:
                signal.pthread_sigmask(signal.SIG_UNBLOCK, self._stop_signals)
        try:
            libc.die_with_parent()
            if os.getppid() == supervisor:  # or else it died before that call took effect
                self._become_server(first)
        except BaseException:
            log.exception("the serving process failed")
        finally:
            os._exit(1)

    def _become_server(self, first: bool) -> NoReturn:
        """In the child: lay out the fds and the environment as systemd would, and serve."""
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        named = self._listeners.fds() | {name: handle.fd for name, handle in self._stored.items()}
        names = sorted(named, key=named.__getitem__)
        # The fds must be numbered from 3 on, with no gaps. Taken in rising order, each moves down
        # onto a number that none of the remaining ones has.
        for target, name in enumerate(names, manager.FIRST_FD):
            os.dup2(named[name], target)
            os.set_inheritable(target, True)
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        os.closerange(manager.FIRST_FD + len(names), limit)
        folder = manager.FIRST_FD + names.index("folder")
        os.environ.update(
            LISTEN_PID=str(os.getpid()),
            LISTEN_FDS=str(len(names)),
            LISTEN_FDNAMES=":".join(names),
            NOTIFY_SOCKET=f"/proc/self/fd/{folder}/{NOTIFY_SOCKET}",
            FDSTORE=str(limit - _SPARE_FDS),
        )
        if first:  # the code is loaded already; a restart loads what is installed by then
            os._exit(self._serve())
        os.execv(sys.executable, [sys.executable, "-P", "-m", "shmtensord", *self._argv])
