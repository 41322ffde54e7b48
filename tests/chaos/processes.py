"""Signals and messages between the run and its processes. Only a pidfd is ever signalled."""

import contextlib
import ctypes
import errno
import os
import pickle
import select
import signal
import socket

import psutil

from shmtensor._os import libc

_PR_SET_CHILD_SUBREAPER = 36
_SYS_PIDFD_SEND_SIGNAL = 424
_MAX_MESSAGE = 1 << 17

_libc = ctypes.CDLL(None, use_errno=True)


class Process:
    def __init__(self, pid, pidfd):
        self.pid, self._pidfd = pid, pidfd

    def fileno(self):
        return self._pidfd

    def signal(self, number):
        # conda's Pythons have no signal.pidfd_send_signal.
        failed = _libc.syscall(_SYS_PIDFD_SEND_SIGNAL, self._pidfd, int(number), None, 0)
        assert not failed or ctypes.get_errno() == errno.ESRCH

    def is_dead(self):
        poller = select.poll()
        poller.register(self, select.POLLIN)
        return bool(poller.poll(0))

    def __del__(self):
        os.close(self._pidfd)


def children(parent):
    """The living children of a process whose own pid cannot be reused."""
    found = []
    for child in psutil.Process(parent).children():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            process = Process(child.pid, libc.pidfd_open(child.pid))
            # In this order: if it still lives, the pid was its own when its parent was read.
            if psutil.Process(child.pid).ppid() == parent and not process.is_dead():
                found.append(process)
    return found


def adopt_orphans():
    """So that what a killed actor leaves behind can be found, and ended."""
    assert _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def reap():
    """Collect the children that have ended."""
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def end_descendants(spared):
    while left := [child for child in children(os.getpid()) if child.pid != spared]:
        for child in left:
            child.signal(signal.SIGKILL)
            os.waitpid(child.pid, 0)


class Line:
    """A connection to the run. A message arrives whole or not at all, whoever is killed."""

    def __init__(self, sock):
        self.socket = sock

    @classmethod
    def dial(cls, path, *hello):
        line = cls(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        line.socket.connect(str(path))
        me = Process(os.getpid(), libc.pidfd_open(os.getpid()))
        socket.send_fds(line.socket, [pickle.dumps((me.pid, hello))], [me.fileno()])
        return line

    def answer(self):
        """Who has dialled, and their hello. None if they were killed first."""
        data, fds, _, _ = socket.recv_fds(self.socket, _MAX_MESSAGE, 1)
        if not data:
            return None
        pid, hello = pickle.loads(data)
        return Process(pid, *fds), hello

    def fileno(self):
        return self.socket.fileno()

    def send(self, message):
        with contextlib.suppress(ConnectionError):
            self.socket.send(pickle.dumps(message))

    def receive(self):
        """None once the other end has gone."""
        with contextlib.suppress(ConnectionError):
            if data := self.socket.recv(_MAX_MESSAGE):
                return pickle.loads(data)
        return None

    def close(self):
        self.socket.close()
