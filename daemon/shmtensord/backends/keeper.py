"""A keeper: the process that owns one GPU's segments, so that the daemon needs no torch.

It answers each message from the daemon, in order, and exits when the daemon hangs up.
"""

import signal
import socket
import sys

import torch
from torch import UntypedStorage

from shmtensor._segments import cuda as cuda_ipc
from shmtensor._wire import protocol
from shmtensor._wire.protocol import Message
from shmtensor.errors import DeviceError, OutOfSpaceError, ShmTensorError
from shmtensor.sizes import format_size


class Keeper:
    def __init__(self, device: str) -> None:
        self._device, self._backend = device, cuda_ipc.backend()
        self._storages: dict[str, UntypedStorage] = {}
        self._counters: dict[str, list[object]] = {}  # by lease

    def answer(self, message: Message) -> Message:
        try:
            match message["op"]:
                case "export":
                    return self._export(message["segment"], message["size"], message["lease"])
                case "release":
                    while self._counters.get(message["lease"]):
                        self._backend.return_counter(self._counters[message["lease"]].pop())
                    self._counters.pop(message["lease"], None)
                case "free" if self._storages.pop(message["segment"], None) is not None:
                    self._backend.collect()
            return {}
        except ShmTensorError as error:
            return protocol.encode_error(error)
        except RuntimeError as error:
            if "out of memory" in str(error):
                cause = f"{self._device} has no room for a CUDA context; free some of its memory"
                return protocol.encode_error(OutOfSpaceError(cause))
            return protocol.encode_error(DeviceError(f"the GPU's keeper failed: {error!s:.2000}"))

    def _export(self, segment: str, size: int, lease: str) -> Message:
        """The first export of a segment is its publisher's, and allocates it."""
        if segment not in self._storages:
            if self._backend.visible() != [self._device]:
                raise DeviceError(
                    f"the daemon cannot see {self._device}; give it access to that GPU"
                )
            try:
                self._storages[segment] = self._backend.allocate(size)
            except torch.OutOfMemoryError:
                free = self._backend.free_bytes(0)
                error = OutOfSpaceError(
                    f"{format_size(size)} is needed, and {self._device} has {format_size(free)} "
                    "free; free some with 'shmtensor-ctl rm', or use a smaller dtype"
                )
                return protocol.encode_error(error) | {"shortfall": max(size - free, 1)}
            self._backend.synchronize(0)
        handle, counter = self._backend.export(self._storages[segment])
        self._counters.setdefault(lease, []).append(counter)
        return {"handle": handle}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the daemon decides when its keepers stop
    keeper = Keeper(sys.argv[1])
    with socket.socket(fileno=int(sys.argv[2])) as daemon:
        try:
            while data := daemon.recv(1 << 16):
                daemon.send(protocol.encode(keeper.answer(protocol.decode(data))))
        except ConnectionError:
            pass


if __name__ == "__main__":
    main()
