"""The daemon's side of its keepers: one process per GPU, from first use until it holds nothing."""

import contextlib
import logging
import os
import re
import select
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from shmtensor._wire import protocol
from shmtensor._wire.protocol import Message
from shmtensor.errors import DeviceError
from shmtensord.state.model import Segment

log = logging.getLogger("shmtensord")

DEVICE = re.compile(r"cuda:GPU-[0-9a-f-]{36}")
_MAX_KEEPERS = 32
_EXIT_SECONDS = 10

OnAnswer = Callable[[Message], None]


class _Keeper:
    def __init__(self, device: str) -> None:
        self.device = device
        self.segments: set[str] = set()
        self.leases: set[str] = set()
        self.unsent: deque[bytes] = deque()
        self.unanswered: deque[OnAnswer | None] = deque()
        self.socket, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.socket.setblocking(False)
        # Expandable segments are shared through pidfd_getfd, which containers deny.
        allocator = "backend:native,expandable_segments:False"
        settings = {
            "CUDA_VISIBLE_DEVICES": device.removeprefix("cuda:"),
            "PYTORCH_CUDA_ALLOC_CONF": allocator,
            "PYTORCH_ALLOC_CONF": allocator,
        }
        inherited = {k: v for k, v in os.environ.items() if k != "PYTORCH_NO_CUDA_MEMORY_CACHING"}
        with theirs:
            self.process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "shmtensord.backends.keeper",
                    device,
                    str(theirs.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=inherited | settings,
            )

    def ask(self, message: Message, on_answer: OnAnswer | None = None) -> None:
        self.unsent.append(protocol.encode(message))
        self.unanswered.append(on_answer)
        self.flush()

    def flush(self) -> None:
        with contextlib.suppress(OSError):  # it is busy, and will answer; or dead, and has hung up
            while self.unsent:
                self.socket.send(self.unsent[0], socket.MSG_NOSIGNAL)
                self.unsent.popleft()


class Keepers:
    def __init__(self, epoll: select.epoll, on_death: Callable[[str], None]) -> None:
        self._epoll, self._on_death = epoll, on_death
        self._running: dict[str, _Keeper] = {}
        self._leaving: dict[subprocess.Popen[bytes], float] = {}  # and when to kill it
        self.allocated: set[str] = set()

    def __len__(self) -> int:
        return len(self._running)

    def export(self, segment: Segment, lease_id: str, on_answer: OnAnswer) -> None:
        keeper = self._running.get(segment.device) or self._start(segment.device)
        keeper.segments.add(segment.id)
        keeper.leases.add(lease_id)

        def answered(answer: Message) -> None:
            if "handle" in answer and segment.id in keeper.segments:
                self.allocated.add(segment.id)
            on_answer(answer)

        message = {"op": "export", "segment": segment.id, "size": segment.size, "lease": lease_id}
        keeper.ask(message, answered)

    def release(self, lease_id: str) -> None:
        for keeper in self._running.values():
            if lease_id in keeper.leases:
                keeper.leases.remove(lease_id)
                keeper.ask({"op": "release", "lease": lease_id})

    def free(self, segment: Segment) -> None:
        self.allocated.discard(segment.id)
        if (keeper := self._running.get(segment.device)) and segment.id in keeper.segments:
            keeper.segments.remove(segment.id)
            keeper.ask({"op": "free", "segment": segment.id})

    def on_ready(self, fd: int) -> None:
        for keeper in [each for each in self._running.values() if each.socket.fileno() == fd]:
            try:
                while data := keeper.socket.recv(1 << 16):
                    if on_answer := keeper.unanswered.popleft():
                        on_answer(protocol.decode(data))
            except BlockingIOError:
                keeper.flush()
                return
            except OSError:
                pass
            log.error("the keeper of %s died, and its entries are lost", keeper.device)
            self._dismiss(keeper)
            self._on_death(keeper.device)
            failure = DeviceError(f"the keeper of {keeper.device} died; see the daemon's log")
            for on_answer in filter(None, keeper.unanswered):
                on_answer(protocol.encode_error(failure))

    def tick(self) -> None:
        for keeper in list(self._running.values()):
            if not keeper.segments and not keeper.unanswered:
                self._dismiss(keeper)
        for process, deadline in list(self._leaving.items()):
            if os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                # torch's counter files. Not yet reaped, so the pid can be no one else's.
                for file in Path("/dev/shm").glob(f"torch_{process.pid}_*"):
                    with contextlib.suppress(OSError):
                        file.unlink()
                process.wait()
                del self._leaving[process]
            elif time.monotonic() > deadline:
                os.kill(process.pid, 9)

    def close(self) -> None:
        for keeper in list(self._running.values()):
            self._dismiss(keeper)
        while self._leaving:
            time.sleep(0.01)
            self.tick()

    def _start(self, device: str) -> _Keeper:
        if len(self._running) + len(self._leaving) >= _MAX_KEEPERS:
            raise DeviceError(f"the daemon runs at most {_MAX_KEEPERS} keepers; try again")
        try:
            keeper = self._running[device] = _Keeper(device)
        except OSError as error:
            raise DeviceError(f"the daemon cannot start a keeper for {device}: {error}") from None
        self._epoll.register(keeper.socket, select.EPOLLIN)
        return keeper

    def _dismiss(self, keeper: _Keeper) -> None:
        del self._running[keeper.device]
        self._epoll.unregister(keeper.socket)
        keeper.socket.close()
        self._leaving[keeper.process] = time.monotonic() + _EXIT_SECONDS
