"""Entries of `cuda_vmm`, with a pseudo-terminal's fd in place of each that a GPU's driver gives.

They are alike in all that the daemon sees: an opening of a character device, with no size and the
same inode as every other, which a second opening does not reach.
"""

import fcntl
import os
import select
import socket

import msgpack

from shmtensor._os import libc
from tests.daemon.raw_client import SEALS, RawClient

GPU = "cuda:GPU-00000000-0000-0000-0000-000000000000"
ROUNDED = 2 << 20
_TIOCGPTN = 0x80045430


def _number_of(fd):
    return fcntl.ioctl(fd, _TIOCGPTN, bytes(4))


class Memory:
    """`fd` is its publisher's, who closes it once it is sent."""

    def __init__(self):
        self.fd, self._terminal = os.openpty()
        self._number = _number_of(self.fd)

    def is_behind(self, fd):
        return _number_of(fd) == self._number

    def is_freed(self):
        poller = select.poll()
        poller.register(self._terminal, select.POLLHUP)
        return bool(poller.poll(0))

    def __del__(self):
        os.close(self._terminal)


class GpuClient(RawClient):
    def ok(self, op, **fields):
        reply = self.call(op, **fields)
        assert not reply.get("error"), reply
        return reply

    def begin_on_gpu(self, name="w", count=1, **terms):
        self.draft = self.ok("begin", name=name, **terms)["id"]
        return self.call("allocate", version_id=self.draft, sizes=[16] * count, device=GPU)

    def provide(self, fds, **fields):
        request = os.urandom(12).hex()
        if fds:
            socket.send_fds(self.side, [msgpack.packb({"id": request})], fds)
        fields = {"draft": self.draft, "segment": 0, "nbytes": ROUNDED} | fields
        return self.call("provide", id=request, **fields)

    def provide_new(self, segment=0):
        memory = Memory()
        assert not self.provide([memory.fd], segment=segment).get("error")
        os.close(memory.fd)
        return memory

    def add_host_segment(self):
        (kind,) = self.ok("allocate", version_id=self.draft, sizes=[16])["kinds"]
        os.pwrite(self.fds[-1], b"on the host", 0)
        if kind == "file_descriptor":
            fcntl.fcntl(self.fds[-1], libc.F_ADD_SEALS, SEALS)

    def put_on_gpu(self, name="w", *, with_host=False, **terms):
        assert self.begin_on_gpu(name, **terms)["kinds"] == ["cuda_vmm"]
        memory = self.provide_new()
        if with_host:
            self.add_host_segment()
        assert self.commit().get("entry")
        return memory

    def reads(self, memory, name="w", **selection):
        """Whether a lease on the name leads to this memory. The lease and its fds then end."""
        reply = self.ok("get", name=name, **selection)
        fds = [self.fds.pop() for _ in range(reply["handles"])]
        try:
            return memory.is_behind(fds[-1])
        finally:
            for fd in fds:
                os.close(fd)
            self.ok("stats", release=[reply["id"]])

    def names(self):
        return [entry["name"] for entry in self.ok("list", pattern="*")["entries"]]
