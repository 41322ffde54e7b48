"""A client written from `docs/protocol.md` alone."""

import os
import socket

import msgpack
import zmq

from shmtensor._os import libc
from tests.harness import PATIENCE

SEALS = libc.F_SEAL_WRITE | libc.F_SEAL_SHRINK | libc.F_SEAL_GROW | libc.F_SEAL_SEAL


class RawClient:
    def __init__(self, folder, protocol=2, **greeting):
        self.folder = os.open(folder, os.O_RDONLY)
        self.side = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.side.settimeout(PATIENCE)
        self.side.connect(f"/proc/self/fd/{self.folder}/handles.sock")
        self.side.send(msgpack.packb({"protocol": protocol, **greeting}))
        self.welcome = msgpack.unpackb(self.side.recv(4096))
        self.context = zmq.Context()
        self.dealer = self.context.socket(zmq.DEALER)
        self.dealer.rcvtimeo = PATIENCE * 1000
        self.dealer.connect(f"ipc:///proc/self/fd/{self.folder}/requests.sock")
        self.fds = []

    def exchange(self, *frames):
        self.dealer.send_multipart(frames)
        return msgpack.unpackb(self.dealer.recv())

    def send(self, op, **fields):
        envelope = {"op": op, "id": os.urandom(12).hex(), "token": self.welcome["token"]}
        self.dealer.send(msgpack.packb(envelope | fields))

    def call(self, op, **fields):
        self.send(op, **fields)
        return self.receive()

    def leave_waiting(self, op, **fields):
        """Send a request, and see that the daemon has read it and not answered it."""
        self.send(op, **{"wait": None} | fields)
        assert "stats" in self.call("stats")

    def receive(self):
        reply = msgpack.unpackb(self.dealer.recv())
        if reply.get("handles"):
            self.fds += socket.recv_fds(self.side, 4096, 253)[1]
        return reply

    def begin(self, size=16, **terms):
        self.draft = self.call("begin", **{"name": "w"} | terms)["id"]
        self.call("allocate", version_id=self.draft, sizes=[size])
        return self.fds[-1]

    def commit(self, packed=None, reuse=None, **changes):
        manifest = {
            "format": 1,
            "tree": 0,
            "layouts": [["int32", [4], [1], False, False]],
            "storage_segments": [0],
            "storage_offsets": [0],
            "storage_sizes": [16],
            "view_layouts": [0],
            "view_storages": [0],
            "view_offsets": [0],
        }
        packed = packed or msgpack.packb(manifest | changes)
        return self.call("commit", version_id=self.draft, manifest=packed, **reuse or {})

    def close(self):
        self.side.close()
        self.context.destroy(0)
        for fd in [*self.fds, self.folder]:
            os.close(fd)
