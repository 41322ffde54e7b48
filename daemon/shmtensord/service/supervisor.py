"""Plays systemd's part where there is none: holds the sockets and the fd store, and restarts.

It does nothing else, so that nothing a client sends can crash it.
"""

import logging
import os
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import NoReturn

from shmtensor._os import handles, libc
from shmtensor._os.handles import Handle
from shmtensord.net.listeners import NOTIFY_SOCKET, Listeners
from shmtensord.service import manager

log = logging.getLogger("shmtensord")

_SPARE_FDS = 32


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT] + ([] if under_nohup else [signal.SIGHUP])


class Supervisor:
    def __init__(self, listeners: Listeners, serve: Callable[[], int], argv: Sequence[str]) -> None:
        self._listeners, self._serve, self._argv = listeners, serve, argv
        self._outer = manager.Manager()  # such as a systemd unit with no fd store
        self._notices = listeners.bind(NOTIFY_SOCKET, socket.SOCK_DGRAM, None)
        self._stored: dict[str, Handle] = {}
        self._ready = self._stopping = False

    def run(self) -> int:
        wake, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        signal.set_wakeup_fd(self._waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in stop_signals():
            signal.signal(number, lambda *_: setattr(self, "_stopping", True))
        first = True
        while True:
            status = self._watch(self._spawn(first), wake)
            failed_to_start = first and not self._ready and status > 0
            if (
                not status
                or failed_to_start
                or self._stopping
                or not self._listeners.are_reachable()
            ):
                break
            if status != manager.EXIT_RESTART:
                how = signal.Signals(-status).name if status < 0 else f"status {status}"
                log.error("the serving process ended with %s, and is restarted", how)
            if not (self._ready or first):
                time.sleep(1)
            first = False
        if status < 0:  # it was killed, so it could not remove the sockets itself
            self._listeners.close()
        return 0 if self._stopping else abs(status)

    def _watch(self, pid: int, wake: socket.socket) -> int:
        self._ready, told = False, False
        while True:
            if self._stopping and not told:
                os.kill(pid, signal.SIGTERM)
                told = True
            ended, status = os.waitpid(pid, os.WNOHANG)
            self._read_notices()  # also after its death: it may have stored an fd just before
            if ended:
                return os.waitstatus_to_exitcode(status)
            if wake in select.select([wake, self._notices], [], [])[0]:
                wake.recv(4096)

    def _read_notices(self) -> None:
        while packet := handles.receive(self._notices):
            fields = dict(line.partition("=")[::2] for line in packet.data.decode().splitlines())
            if "FDSTORE" in fields and packet.handles:
                self._stored[fields["FDNAME"]] = packet.handles[0]
            elif "FDSTOREREMOVE" in fields:
                self._stored.pop(fields["FDNAME"], None)
            else:
                self._ready |= "READY" in fields
                self._outer.tell(packet.data.decode())

    def _spawn(self, first: bool) -> int:
        supervisor = os.getpid()
        # The child starts with our handlers, which would swallow a stop signal. So the signals are
        # blocked across the fork, and the child unblocks them once it has its own handlers.
        signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals())
        if pid := os.fork():
            signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
            return pid
        try:
            libc.die_with_parent()
            if os.getppid() == supervisor:
                self._become_server(first)
        except BaseException:
            log.exception("the serving process failed")
        finally:
            os._exit(1)

    def _become_server(self, first: bool) -> NoReturn:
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
