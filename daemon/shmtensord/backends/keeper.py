"""A keeper: the process that owns one GPU's `cuda_ipc` segments, so that the daemon needs no torch.

It answers each message from the daemon, in order, and exits when the daemon hangs up.
"""

import os
import signal
import socket
import sys

import torch
from torch import UntypedStorage

from shmtensor._segments import cuda
from shmtensor._units import format_size
from shmtensor._wire import codec
from shmtensor.errors import DeviceError, OutOfSpaceError, ShmTensorError
from shmtensord.backends.keeper_files import KeeperFiles
from shmtensord.backends.keeper_messages import KeeperAnswer, KeeperOrder


class Keeper:
    """One GPU's segments by their ids, and the handles to them that each lease has been given."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._storages: dict[str, UntypedStorage] = {}
        self._counters: dict[str, list[cuda.Counter]] = {}  # by lease

    def answer(self, order: KeeperOrder) -> KeeperAnswer:
        """Carry out an order. A failure becomes the answer, since dying would lose all."""
        try:
            match order.op:
                case "export":
                    return self._export(order.segment, order.size, order.lease)
                case "release":
                    while self._counters.get(order.lease):
                        cuda.return_counter(self._counters[order.lease].pop())
                    self._counters.pop(order.lease, None)
                case "free" if self._storages.pop(order.segment, None) is not None:
                    torch.cuda.ipc_collect()
                    torch.cuda.empty_cache()
            return KeeperAnswer()
        except ShmTensorError as error:
            return KeeperAnswer.of_error(error)
        except RuntimeError as error:
            if "out of memory" in str(error):
                cause = f"{self._device} has no room for a CUDA context; free some of its memory"
                return KeeperAnswer.of_error(OutOfSpaceError(cause))
            if "busy or unavailable" in str(error):
                cause = (
                    f"{self._device} admits no further process, as in exclusive-process mode, and "
                    "sharing takes several; change its mode with 'sudo nvidia-smi -c DEFAULT -i "
                    f"{self._device.removeprefix('cuda:')}'"
                )
                return KeeperAnswer.of_error(DeviceError(cause))
            return KeeperAnswer.of_error(DeviceError(f"the GPU's keeper failed: {error!s:.2000}"))

    def _export(self, segment: str, size: int, lease: str) -> KeeperAnswer:
        """The first export of a segment is its publisher's, and allocates it."""
        if segment not in self._storages:
            if cuda.visible() != [self._device]:
                raise DeviceError(
                    f"the daemon cannot see {self._device}; give it access to that GPU"
                )
            try:
                zeros = torch.zeros(size, dtype=torch.uint8, device="cuda:0")
                self._storages[segment] = zeros.untyped_storage()
            except torch.OutOfMemoryError:
                free = torch.cuda.mem_get_info(0)[0]
                error = OutOfSpaceError(
                    f"{format_size(size)} is needed, and {self._device} has {format_size(free)} "
                    "free; free some with 'shmtensor-ctl rm', or use a smaller dtype"
                )
                answer = KeeperAnswer.of_error(error)
                answer.shortfall = max(size - free, 1)
                return answer
            cuda.synchronize(0)
        handle, counter = cuda.export(self._storages[segment])
        self._counters.setdefault(lease, []).append(counter)
        return KeeperAnswer(handle)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the daemon decides when its keepers stop
    files = KeeperFiles(os.getpid())
    keeper = Keeper(sys.argv[1])
    with socket.socket(fileno=int(sys.argv[2])) as daemon:
        try:
            while data := daemon.recv(1 << 16):
                order = codec.decode(data, KeeperOrder)
                daemon.send(codec.encode(keeper.answer(order)))
        except ConnectionError:
            pass
    files.remove()  # the daemon cannot, if it has crashed
    os._exit(0)  # or torch would try to remove its own files, and fail


if __name__ == "__main__":
    main()
